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
    bool is_tracked;   /* a gradient may flow through it to a leaf */
    bool follows_leaf; /* likewise, and through bools and integers, but not through a constant
                          gradient */
    bool is_free;      /* it is made on each device that uses it */
    Device device; /* that it is bound to, or DEVICE_END for several; or that it leans to, if any */
    const Factors *factors; /* of an OP_BACKWARD; or NULL */
} Facts;

/* Of a value of the function that is being built. Valid until the next call. */
Facts *value_facts(Tracer *t, const Value *value);

static inline bool is_tracked(Tracer *t, const Value *value) {
    return value_facts(t, value)->is_tracked;
}

/* Its device, or else that of the first bound values on the ways from it; DEVICE_END for several.
 */
Device device_by_uses(Tracer *t, const Value *value);

/*
 * Sets `reach[i]` to the condition under which a gradient flows from the outputs to input i, other
 * than through `end`, which may be NULL.
 */
void find_reached_inputs(Tracer *t, Values outputs, Values inputs, const Value *end, Dim *reach);
/* Lets a later `find_reached_inputs` see what the gradients of this backward pass depend on. */
void note_factors(Tracer *t, const Value *backward, Values outputs, Values inputs);
/* By input: whether its gradient depends on a leaf, through a seed or a factor on its way. */
bool *find_varying_gradients(Tracer *t, Values outputs, Values seeds, Values inputs);
/*
 * The first input, if any, that a nonlinear call made, where the outputs depend on a gradient that
 * went through that call. Else -1.
 */
int find_differentiated_input(Tracer *t, Values outputs, Values inputs);
