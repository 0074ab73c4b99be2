/*
 * Cuts the default step at its averages, so that the gradients of several batches or ranks meet
 * before the update. One that lacks a gradient gives zeros. A flag, summed as they are, says
 * whether all of them lacked it: then the parameter is left alone.
 */
#include "ir/rewrite.h"
#include "passes/gate/gate.h"
#include "passes/optimizers/trained.h"

/* What one batch or several give a parameter. Only a conditional one has a flag. */
typedef struct {
    Value *gradient, *flag;
} Share;

typedef struct {
    const Optimizers *optimizers;
    Share *shares; /* by global */
} Cut;

static Type flag_type(const Trained *t) {
    return (Type){.dtype = t->parameter->type.dtype};
}

static const Trained *trained_at(const Optimizers *o, const Value *value) {
    bool is_of_parameter =
        op_info(value->op)->form == FORM_GLOBAL && value->attr.global->kind == GLOBAL_PARAMETER;
    return is_of_parameter ? o->of_global[value->attr.global->index] : NULL;
}

static Value *drop_update(const Optimizers *o, Value *value) {
    if (value->op == OP_STORE && trained_at(o, value))
        return NULL;
    return value->op == OP_AVERAGE || value->op == OP_UPDATE ? value->args[0] : value;
}

/* Adds each gradient to its sum, in place of all that follows its average. */
static Value *accumulate_gradient(Builder *b, Value *value, void *state) {
    const Trained *t = trained_at(state, value);
    if (t && value->op == OP_AVERAGE) {
        Builder always = {b->function, value->args[0]->origin, .device = b->device},
                inside = always;
        inside.guard = b->guard;
        Dim has_gradient = guard_condition(b->guard);
        Value *sum = ir_load(&always, t->sum);
        ir_store(&always, t->sum,
                 ir_merge(&always, has_gradient, ir_add(&inside, sum, value->args[0]), sum));
        if (t->flag)
            ir_store(&always, t->flag,
                     ir_merge(&always, has_gradient, ir_full(&inside, flag_type(t), 1),
                              ir_load(&always, t->flag)));
    }
    return drop_update(state, value);
}

/* `shares` is by global. All sums over ranks are asked for before any is used. */
static void append_updates(Optimizers *o, Function *function, Share *shares) {
    VEC_EACH (item, o->trained) {
        Trained *t = *item;
        Builder b = builder_for(o, function, t);
        Share *share = &shares[t->parameter->index];
        share->gradient = ir_average(&b, t->parameter, share->gradient);
        if (share->flag && o->program->is_distributed)
            share->flag = ir_sum_over_ranks(&b, share->flag);
        t->has_gradient = share->flag ? ir_cast(&b, share->flag, DT_BOOL) : NULL;
    }
    VEC_EACH (item, o->trained) {
        const Trained *t = *item;
        Builder b = builder_for(o, function, t);
        Value *weight = ir_load(&b, t->parameter), *gradient = shares[t->parameter->index].gradient;
        ir_store(&b, t->parameter, ir_update(&b, t->parameter, t->group, weight, gradient));
        if (function->kind != ENTRY_UPDATE)
            continue;
        ir_store(&b, t->sum, ir_full(&b, weight->type, 0));
        if (t->flag)
            ir_store(&b, t->flag, ir_full(&b, flag_type(t), 0));
    }
}

static void make_update(Optimizers *o, Function *update) {
    Share *shares = NEW_ARRAY(o->arena, Share, o->program->globals.count);
    VEC_EACH (t, o->trained) {
        Builder b = builder_for(o, update, *t);
        shares[(*t)->parameter->index].gradient = ir_load(&b, (*t)->sum);
        shares[(*t)->parameter->index].flag = (*t)->flag ? ir_load(&b, (*t)->flag) : NULL;
    }
    append_updates(o, update, shares);
    expand_step(o, update);
}

void add_halves(Optimizers *o, Functions steps) {
    VEC_EACH (item, o->trained) {
        Trained *t = *item;
        const char *name = t->parameter->name;
        t->sum =
            add_beside(o, t->parameter, arena_printf(o->arena, "%s.grad", name), GLOBAL_GRADIENT);
        if (t->is_conditional)
            t->flag =
                add_scalar_beside(o, t->parameter, arena_printf(o->arena, "%s.has_grad", name),
                                  GLOBAL_GRADIENT, flag_type(t).dtype);
    }
    VEC_EACH (step, steps) {
        Function *accumulate = clone_function(*step, ENTRY_ACCUMULATE);
        rewrite_function(accumulate, accumulate_gradient, o);
        gate_step(accumulate);
    }
    make_update(o, program_add_function(o->program, ENTRY_UPDATE, 0));
}

static Value *take_share(Builder *b, Value *value, void *state) {
    const Cut *cut = state;
    const Trained *t = trained_at(cut->optimizers, value);
    if (t && value->op == OP_AVERAGE) {
        Builder always = {b->function, b->origin, .device = b->device};
        Share *share = &cut->shares[t->parameter->index];
        share->gradient = ir_merge(&always, guard_condition(b->guard), value->args[0],
                                   ir_full(&always, value->type, 0));
        if (t->is_conditional)
            share->flag = ir_merge_number(&always, ir_full(b, flag_type(t), 1), 0);
    }
    return drop_update(cut->optimizers, value);
}

void update_for_all_ranks(Optimizers *o, Function *step) {
    Cut cut = {o, NEW_ARRAY(o->arena, Share, o->program->globals.count)};
    rewrite_function(step, take_share, &cut);
    VEC_EACH (t, o->trained) {
        Builder b = builder_for(o, step, *t);
        Share *share = &cut.shares[(*t)->parameter->index];
        if (share->gradient)
            continue;
        share->gradient = ir_full(&b, (*t)->parameter->type, 0);
        share->flag = ir_full(&b, flag_type(*t), 0);
    }
    append_updates(o, step, cut.shares);
}
