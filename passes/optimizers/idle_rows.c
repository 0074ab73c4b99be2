/*
 * A sparse update leaves out the rows whose gradient is 0. But 0 times a rate or a clipping factor
 * that is not finite is NaN, and then a dense update spoils those rows too. On the CPU, a launch at
 * the end of the step does the same, under a guard that skips it in every other step. A GPU could
 * skip it only if the host waited for each step, so there the step stops.
 */
#include <math.h>

#include "passes/gate/gate.h"
#include "passes/optimizers/trained.h"

static Value *is_nan(Builder *b, Value *x) {
    return ir_binary(b, OP_NE, x, x);
}

void update_idle_row(Optimizers *o, Builder *b, Trained *t, const Factors *factors) {
    Value *zero = ir_full(b, (Type){.dtype = t->parameter->type.dtype}, 0);
    Value *gradient = t->clip_factor ? ir_mul(b, zero, t->clip_factor) : zero;
    for (int i = 0; i < t->state_count; i++)
        t->idle_states[i] = zero;
    Value *weight = update_weight(b, &o->program->groups.items[t->group], factors, zero, gradient,
                                  t->idle_states);
    if (target_of(b->function, weight)->is_host)
        t->idle_weight = weight;
    else
        ir_assert(b, ir_unary(b, OP_NOT, is_nan(b, weight)),
                  "the learning rate is not finite, or the clipped norm is NaN");
}

/* A row that an infinite rate has made infinite stays so. */
static void store_spoiled(Builder always, Dim condition, Global *global, Value *value,
                          Value *idle) {
    Builder b = always;
    b.guard = (Guard){condition};
    Value *is_infinite = ir_binary_number(&b, OP_EQ, ir_unary(&b, OP_ABS, value), INFINITY);
    Value *sum = ir_add(&b, value, ir_broadcast(&b, idle, value->type.shape));
    ir_store(&always, global,
             ir_merge(&always, condition, ir_select(&b, is_infinite, value, sum), value));
}

/* By global: what becomes of a 0 in its idle rows, or NULL. Also gives whether any is NaN. */
static Value **find_idle_values(Optimizers *o, Function *step, Value **any_nan) {
    Value **idle = NEW_ARRAY(o->arena, Value *, o->program->globals.count);
    VEC_EACH (item, o->trained) {
        Trained *t = *item;
        if (!t->idle_weight)
            continue;
        Builder b = builder_for(o, step, t);
        Value *flag = is_nan(&b, t->idle_weight);
        *any_nan = *any_nan ? ir_binary(&b, OP_OR, *any_nan, flag) : flag;
        idle[t->parameter->index] = t->idle_weight;
        for (int i = 0; i < t->state_count; i++)
            idle[t->states[i]->index] = t->idle_states[i];
        t->idle_weight = NULL;
    }
    return idle;
}

void spoil_idle_rows(Optimizers *o, Function *step, Value *gate) {
    Value *any_nan = NULL, **idle = find_idle_values(o, step, &any_nan);
    if (!any_nan)
        return;
    /* No launch passes the reading of a size, so the other stores go before it. */
    Value **stored = take_stores(step);
    VEC_EACH (global, o->program->globals) {
        Value *value = stored[(*global)->index];
        if (value && !idle[(*global)->index]) {
            Builder beside = builder_like(step, value);
            ir_store(&beside, *global, value);
        }
    }
    Builder b = builder_like(step, any_nan);
    if (gate)
        any_nan = ir_binary(&b, OP_AND, any_nan, ir_copy(&b, gate, true));
    Dim condition = add_data_size(step, (SizeRange){0, 1, 0}, NO_GUARD);
    ir_size(&b, ir_cast(&b, any_nan, DT_I64), condition);
    VEC_EACH (global, o->program->globals) {
        int index = (*global)->index;
        if (idle[index])
            store_spoiled(b, condition, *global, stored[index], idle[index]);
    }
}
