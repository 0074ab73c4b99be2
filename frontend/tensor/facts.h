/* What the passes will find out about a value, as far as tracing must know it already. */
#pragma once

#include "frontend/tracer.h"

/* What a backward pass multiplies a gradient by, and the condition under which it does. */
typedef struct {
    Value *value;
    Dim condition;
} Factor;

typedef VEC(Factor) Factors;

typedef struct Facts {
    bool is_tracked; /* a gradient may flow through it to a leaf */
    Device device;   /* that it is bound to; DEVICE_NONE if it is free, DEVICE_END if to several */
    const Factors *factors; /* of an OP_BACKWARD; or NULL */
} Facts;

/* Of a value of the function that is being built. Valid until the next call. */
Facts *value_facts(Tracer *t, const Value *value);

static inline bool is_tracked(Tracer *t, const Value *value) {
    return value_facts(t, value)->is_tracked;
}

/* Whether it, or the first bound value on some way from it, is not plainly on this device. */
bool is_used_away_from(Tracer *t, const Value *value, Device device);

/*
 * Sets `reach[i]` to the condition under which a gradient flows from the outputs to input i, other
 * than through `end`, which may be NULL.
 */
void find_reached_inputs(Tracer *t, Values outputs, Values inputs, const Value *end, Dim *reach);
/* Lets a later `find_reached_inputs` see what the gradients of this backward pass depend on. */
void note_factors(Tracer *t, const Value *backward, Values outputs, Values inputs);
/*
 * The first input, if any, that a nonlinear call made, where the outputs depend on a gradient that
 * went through that call. Else -1.
 */
int find_differentiated_input(Tracer *t, Values outputs, Values inputs);
