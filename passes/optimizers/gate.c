/* A bad batch changes nothing: one whose loss is not finite, or that fails a check. */
#include "passes/optimizers/gate.h"

#include <math.h>

#include "ir/rewrite.h"
#include "passes/flow.h"

/* Assertions; and in a library, whose caller may go on after a failure, checks of indices. */
static Values find_checks(const Function *step) {
    Context *ctx = step->program->ctx;
    const bool *live = find_live_values(step);
    Values checks = {0};
    VEC_EACH (value, step->values)
        if ((*value)->op == OP_ASSERT ||
            ((*value)->op == OP_CHECK && live[(*value)->id] && ctx->options.emit != EMIT_EXE))
            VEC_PUSH(ctx->arena, checks, *value);
    return checks;
}

static Value *passes_check(Function *function, Value *check) {
    if (check->op == OP_ASSERT)
        return check->args[0];
    Builder b = builder_like(function, check);
    Value *is_kept = ir_binary(&b, OP_EQ, check, check->args[0]);
    return ir_reshape(&b, ir_reduce(&b, is_kept, ALL_AXES(check->type.shape.rank), FOLD_MIN),
                      SCALAR_SHAPE);
}

/* Whether the batch is sound; NULL if a store is on another device, which would have to wait. */
static Value *find_gate(Function *step, Values checks, Value *const *stored) {
    Value *loss = find_loss(step)->args[0];
    VEC_EACH (global, step->program->globals)
        if (stored[(*global)->index] && (*global)->device != loss->device)
            return NULL;
    Builder b = builder_like(step, loss);
    Value *size = ir_unary(&b, OP_ABS, ir_reshape(&b, loss, SCALAR_SHAPE));
    Value *gate = ir_binary_number(&b, OP_LT, size, INFINITY);
    VEC_EACH (check, checks) {
        Builder always = {step, (*check)->origin, .device = (*check)->device};
        Value *passes = passes_check(step, *check);
        passes = ir_merge(&always, guard_condition((*check)->guard), passes,
                          ir_full(&always, passes->type, 1));
        gate = ir_binary(&b, OP_AND, gate, ir_copy(&b, passes, true));
    }
    return gate;
}

static Value *take_store(Builder *b, Value *value, void *state) {
    (void)b;
    Value **stored = state;
    if (value->op != OP_STORE || value->attr.global->kind == GLOBAL_RANGES)
        return value;
    stored[value->attr.global->index] = value->args[0];
    return NULL;
}

/* The condition under which the value may differ from what the global holds. */
static Dim change_condition(const Value *value, const Global *global) {
    Dim changes = DIM(0);
    for (; value->op == OP_MERGE; value = value->args[1])
        changes = dim_or(changes, value->attr.dim);
    return value->op == OP_LOAD && value->attr.global == global ? changes : DIM(1);
}

/* The gate is tested only where there is a change, so that an update that is skipped is free. */
static Value *gated(Builder *b, Value *gate, Global *global, Value *value) {
    Dim changes = change_condition(value, global);
    if (!dim_varies(changes))
        return ir_select(b, ir_broadcast(b, gate, global->type.shape), value, ir_load(b, global));
    Builder inside = *b;
    inside.guard = (Guard){changes};
    Value *old = ir_load(b, global), *passes = ir_broadcast(&inside, gate, global->type.shape);
    return ir_merge(b, changes, ir_select(&inside, passes, value_under(value, inside.guard), old),
                    old);
}

void gate_stores(Function *step) {
    const Program *program = step->program;
    Values checks = find_checks(step);
    Value **stored = NEW_ARRAY(program->ctx->arena, Value *, program->globals.count);
    rewrite_function(step, take_store, stored);
    Value *gate = step->flags & ENTRY_RUNS_BACKWARD ? find_gate(step, checks, stored) : NULL;
    VEC_EACH (item, program->globals) {
        Global *global = *item;
        Value *value = stored[global->index];
        if (!value)
            continue;
        Builder b = builder_like(step, value);
        ir_store(&b, global, gate ? gated(&b, gate, global, value) : value);
    }
}
