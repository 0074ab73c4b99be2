/*
 * Reverse-mode differentiation of a placed program. Each backward pass is expanded where it stands,
 * so a later one sees an earlier one's gradients as ordinary values: that gives any order. The
 * markers that steer gradients, such as OP_DETACH, are dropped after the last.
 */
#include "passes/autodiff/gradients.h"
#include "passes/flow.h"
#include "passes/passes.h"

/* Each order multiplies the values, so a few lines could otherwise fill the memory. */
enum { MOST_VALUES_TO_DIFFERENTIATE = 1000000 };

/* Its arrays are by old id, which an OP_BACKWARD or an OP_GRADIENT keeps, as it is not listed. */
typedef struct {
    Function *function;
    Values *wanted;   /* of an OP_BACKWARD: its OP_GRADIENTs */
    Value **expanded; /* of an OP_GRADIENT */
} Expansion;

static Value *expanded(const Expansion *e, Value *value) {
    return value->op == OP_GRADIENT ? e->expanded[value->id] : value;
}

/* A gradient keeps the origin of the operation that it is of, but for the phase. */
static void mark_backward(Function *function, int first) {
    Table marked = {.arena = function->program->ctx->arena};
    for (int i = first; i < function->values.count; i++) {
        Value *value = function->values.items[i];
        Origin **origin = (Origin **)table_slot(&marked, &value->origin, sizeof value->origin);
        if (!*origin) {
            *origin = arena_copy(marked.arena, value->origin, sizeof **origin);
            (*origin)->phase = PHASE_BACKWARD;
        }
        value->origin = *origin;
    }
}

static void expand_backward(Expansion *e, const Value *last) {
    Context *ctx = e->function->program->ctx;
    if (e->function->values.count > MOST_VALUES_TO_DIFFERENTIATE)
        fail_at(ctx, CODE_LIMIT, last->origin->span,
                "this differentiates more than %d operations, with those of earlier gradients",
                MOST_VALUES_TO_DIFFERENTIATE);
    Values wanted = e->wanted[last->id], outputs = {0}, seeds = {0}, inputs = {0};
    for (const Value *link = last; link; link = link->arg_count > 2 ? link->args[2] : NULL) {
        VEC_PUSH(ctx->arena, outputs, link->args[0]);
        VEC_PUSH(ctx->arena, seeds, link->args[1]);
    }
    VEC_EACH (gradient, wanted)
        VEC_PUSH(ctx->arena, inputs, (*gradient)->args[1]);
    Value **gradients = NEW_ARRAY(ctx->arena, Value *, inputs.count);
    Builder b = builder_like(e->function, last);
    int first = e->function->values.count;
    vjp(&b, outputs, seeds, inputs, gradients);
    mark_backward(e->function, first);
    for (int i = 0; i < wanted.count; i++) {
        const Value *gradient = wanted.items[i];
        b = builder_like(e->function, gradient);
        e->expanded[gradient->id] =
            gradients[i] ? value_under(gradients[i], b.guard) : ir_full(&b, gradient->type, 0);
    }
}

static void expand_gradients(Function *function) {
    Arena *arena = function->program->ctx->arena;
    Values old = function->values;
    Expansion e = {function, NEW_ARRAY(arena, Values, old.count),
                   NEW_ARRAY(arena, Value *, old.count)};
    VEC_EACH (value, old)
        if ((*value)->op == OP_GRADIENT)
            VEC_PUSH(arena, e.wanted[(*value)->args[0]->id], *value);
    function->values = (Values){0};
    function->id_limit = 0;
    VEC_EACH (item, old) {
        Value *value = *item;
        for (int i = 0; i < value->arg_count; i++)
            value->args[i] = expanded(&e, value->args[i]);
        if (value->op == OP_BACKWARD && e.wanted[value->id].count) {
            expand_backward(&e, value);
        } else if (value->op != OP_BACKWARD && value->op != OP_GRADIENT) {
            value->id = function->id_limit++;
            VEC_PUSH(arena, function->values, value);
        }
    }
    VEC_EACH (binding, function->bindings) {
        if (binding->value->op == OP_GRADIENT)
            binding->reason = GRADIENT_REASON;
        binding->value = expanded(&e, binding->value);
    }
}

void differentiate(Program *program) {
    check_gradient_flow(program);
    VEC_EACH (function, program->functions) {
        if (has_backward(*function))
            expand_gradients(*function);
        drop_gradient_markers(*function);
    }
    program->stage = STAGE_DIFFERENTIATED;
}
