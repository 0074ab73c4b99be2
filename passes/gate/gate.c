#include "passes/gate/gate.h"

#include <math.h>

#include "ir/rewrite.h"
#include "passes/flow.h"

Values find_checks(const Function *function) {
    Context *ctx = function->program->ctx;
    const bool *live = find_live_values(function);
    Values checks = {0};
    VEC_EACH (value, function->values)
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

Value *add_checks_to_gate(Function *function, Value *gate, Values checks) {
    Builder b = builder_like(function, gate);
    VEC_EACH (check, checks) {
        Builder always = {function, (*check)->origin, .device = (*check)->device};
        Value *passes = passes_check(function, *check);
        passes = ir_merge(&always, guard_condition((*check)->guard), passes,
                          ir_full(&always, passes->type, 1));
        gate = ir_binary(&b, OP_AND, gate, ir_copy(&b, passes, true));
    }
    return gate;
}

Value *select_by_gate(Builder *b, Value *gate, Value *value, Value *old) {
    Builder always = {b->function, gate->origin, .device = b->device};
    return ir_select(b, ir_broadcast(b, ir_copy(&always, gate, true), old->type.shape), value, old);
}

static Value *take_store(Builder *b, Value *value, void *state) {
    (void)b;
    Value **stored = state;
    if (value->op != OP_STORE || value->attr.global->kind == GLOBAL_RANGES)
        return value;
    stored[value->attr.global->index] = value->args[0];
    return NULL;
}

Value **take_stores(Function *function) {
    const Program *program = function->program;
    Value **stored = NEW_ARRAY(program->ctx->arena, Value *, program->globals.count);
    rewrite_function(function, take_store, stored);
    return stored;
}

/* The condition under which the value may differ from what the global holds. */
static Dim change_condition(const Value *value, const Global *global) {
    Dim changes = DIM(0);
    for (; value->op == OP_MERGE; value = value->args[1])
        changes = dim_or(changes, value->attr.dim);
    return value->op == OP_LOAD && value->attr.global == global ? changes : DIM(1);
}

static bool replaces_rows(const Value *value, const Global *global) {
    return value->op == OP_SCATTER && value->attr.fold == FOLD_REPLACE &&
           value->args[0]->op == OP_LOAD && value->args[0]->attr.global == global;
}

static Value *gated_rows(Builder *b, Value *gate, const Value *scatter) {
    Value *old = scatter->args[0], *index = scatter->args[1];
    Value *rows =
        select_by_gate(b, gate, scatter->args[2], ir_gather(b, old, index, scatter->attr.axis));
    return ir_clone(b, scatter, (Value *[]){old, index, rows});
}

/* The gate is tested only where there is a change, so that an update that is skipped is free. */
void store_if_sound(Function *function, Value *gate, Global *global, Value *value) {
    Builder b = builder_like(function, value), inside = b;
    if (replaces_rows(value, global)) {
        ir_store(&b, global, gated_rows(&b, gate, value));
        return;
    }
    Dim changes = change_condition(value, global);
    if (dim_varies(changes))
        inside.guard = (Guard){changes};
    Value *old = ir_load(&b, global);
    Value *chosen = select_by_gate(&inside, gate, value_under(value, inside.guard), old);
    ir_store(&b, global, ir_merge(&b, guard_condition(inside.guard), chosen, old));
}

/* A program can repeat its steps up to a bad one, so none of its devices waits for the loss. */
static bool needs_gate(const Function *step, Value *const *stored) {
    const Program *program = step->program;
    if (!(step->flags & ENTRY_RUNS_BACKWARD))
        return false;
    Device device = find_loss(step)->args[0]->device;
    VEC_EACH (global, program->globals)
        if (stored[(*global)->index] && (*global)->device != device)
            return program->ctx->options.emit != EMIT_EXE;
    return true;
}

static Value *has_finite_loss(Function *step) {
    Value *loss = find_loss(step)->args[0];
    Builder b = builder_like(step, loss);
    Value *size = ir_unary(&b, OP_ABS, ir_reshape(&b, loss, SCALAR_SHAPE));
    return ir_binary_number(&b, OP_LT, size, INFINITY);
}

Value *gate_step(Function *step) {
    Values checks = find_checks(step);
    Value **stored = take_stores(step);
    Value *gate =
        needs_gate(step, stored) ? add_checks_to_gate(step, has_finite_loss(step), checks) : NULL;
    VEC_EACH (global, step->program->globals) {
        Value *value = stored[(*global)->index];
        if (value && gate) {
            store_if_sound(step, gate, *global, value);
        } else if (value) {
            Builder b = builder_like(step, value);
            ir_store(&b, *global, value);
        }
    }
    return gate;
}
