/*
 * Expands each OP_AVERAGE and OP_UPDATE of ENTRY_TRAIN, and adds ENTRY_INIT_OPTIMIZER. The default
 * step is also clipped, and is cut in two at its averages: ENTRY_ACCUMULATE and ENTRY_UPDATE.
 * ENTRY_SCHEDULE is inlined and removed.
 */
#include "ir/rewrite.h"
#include "passes/optimizers/factors.h"
#include "passes/optimizers/gate.h"
#include "passes/passes.h"

/* A parameter in a group that updates it. */
typedef struct Trained {
    Global *parameter;
    int group;
    int update_count; /* in one step */
    Global *states[MOST_STATES];
    int state_count;
    struct Trained *next; /* the same parameter in another group */

    /* These are for the entry point that is being expanded. */
    int updates_done;
    Value *state_values[MOST_STATES];
} Trained;

typedef struct {
    Program *program;
    Arena *arena;
    const Function *schedule;
    VEC(Trained *) trained; /* in the order of their first updates */
    Trained **of_global;
    Global **sums;   /* by global: a parameter's gradient, between the two halves */
    Origin *origins; /* by group, and last the clipping's */

    /* These are for the entry point that is being expanded. */
    FactorCache factors;
    Values unclipped; /* its OP_UPDATEs, until their gradients are clipped */
    Value **clipped;  /* then the gradient of the next one */
} Optimizers;

static Builder builder_for(const Optimizers *o, Function *function, const Trained *t) {
    return (Builder){function, &o->origins[t->group], .device = t->parameter->device};
}

static Trained *trained_by(Optimizers *o, const Value *update) {
    Trained **link = &o->of_global[update->attr.global->index];
    while (*link && (*link)->group != update->attr.group)
        link = &(*link)->next;
    if (!*link) {
        *link = NEW(o->arena, Trained);
        **link = (Trained){.parameter = update->attr.global, .group = update->attr.group};
        VEC_PUSH(o->arena, o->trained, *link);
    }
    return *link;
}

static Global *add_beside(Optimizers *o, const Global *parameter, const char *name,
                          GlobalKind kind) {
    Global *global = program_add_global(o->program, name, kind, parameter->type, parameter->device);
    global->is_complex = parameter->is_complex;
    global->span = parameter->span;
    return global;
}

/* `fc.weight.exp_avg`; and in any group but the parameter's first, `group2.fc.weight.exp_avg`. */
static void add_states(Optimizers *o, Function *init, Trained *t) {
    const Global *parameter = t->parameter;
    const OptimizerGroup *group = &o->program->groups.items[t->group];
    const char *names[MOST_STATES];
    const char *prefix =
        t->group == parameter->group ? "" : arena_printf(o->arena, "group%d.", t->group);
    Builder b = builder_for(o, init, t);
    t->state_count = optimizer_states(group, names);
    for (int i = 0; i < t->state_count; i++) {
        const char *name = arena_printf(o->arena, "%s%s.%s", prefix, parameter->name, names[i]);
        t->states[i] = add_beside(o, parameter, name, GLOBAL_OPTIMIZER);
        ir_store(&b, t->states[i], ir_full(&b, parameter->type, optimizer_first_state(group)));
    }
}

/* The factors go before all else, so that the host's are on their way when a GPU starts. */
static void prepend_factors(Optimizers *o, Function *function) {
    Values rest = function->values;
    function->values = (Values){0};
    o->factors = start_factors(function, o->schedule);
    VEC_EACH (item, o->trained) {
        Trained *t = *item;
        t->updates_done = 0;
        for (Turn turn = {0, t->update_count}; turn.index < turn.count; turn.index++)
            factors_for(&o->factors, builder_for(o, function, t), t->group, turn,
                        t->parameter->type.dtype);
    }
    VEC_EACH (value, rest)
        VEC_PUSH(o->arena, function->values, *value);
    renumber_values(function);
}

static Value *added(Builder *b, Value *sum, Value *x) {
    return sum ? ir_add(b, sum, x) : x;
}

/* The sum of the squares of the updates' gradients, in f64, on the device of one of them. */
static Value *total_square(Builder *b, Values updates) {
    Device home = b->function->program->home;
    Value *on[DEVICE_END] = {NULL}, *total = NULL;
    VEC_EACH (update, updates) {
        Value *g = (*update)->args[1];
        b->device = g->device;
        Value *square = ir_reduce(b, ir_mul(b, g, g), ALL_AXES(g->type.shape.rank), FOLD_SUM);
        on[g->device] =
            added(b, on[g->device], ir_cast(b, ir_reshape(b, square, SCALAR_SHAPE), DT_F64));
    }
    if (on[home])
        b->device = home;
    for (Device device = DEVICE_CPU; device < DEVICE_END; device++)
        if (on[device])
            total = added(b, total, ir_copy(b, on[device], true));
    return total;
}

/* Gives the clipped gradient of each update, in their order. */
static Value **clip(const Optimizers *o, Function *function, Values updates) {
    Builder b = {function, .origin = &o->origins[o->program->groups.count]};
    Value *total = total_square(&b, updates);
    Value *norm = ir_binary_number(&b, OP_ADD, ir_unary(&b, OP_SQRT, total), 1e-6);
    Value *ratio = ir_div(&b, ir_full(&b, norm->type, o->program->clip_norm), norm);
    Value *scale = ir_binary_number(&b, OP_MIN, ratio, 1), *on[DEVICE_END] = {NULL};
    Value **clipped = NEW_ARRAY(o->arena, Value *, updates.count);
    for (int i = 0; i < updates.count; i++) {
        Value *g = updates.items[i]->args[1];
        b.device = g->device;
        if (!on[g->device])
            on[g->device] = ir_copy(&b, scale, true);
        Value *factor = ir_cast(&b, on[g->device], g->type.dtype);
        clipped[i] = ir_mul(&b, g, ir_broadcast(&b, factor, g->type.shape));
    }
    return clipped;
}

static void enter_update_phase(const Optimizers *o, Builder *b) {
    Origin *origin = arena_copy(o->arena, b->origin, sizeof *origin);
    origin->is_update = true;
    b->origin = origin;
}

/* Also lists the updates that are to be clipped. */
static Value *expand_average(Builder *b, Value *value, void *state) {
    Optimizers *o = state;
    if (value->op == OP_UPDATE && o->program->clips)
        VEC_PUSH(o->arena, o->unclipped, value);
    if (value->op != OP_AVERAGE)
        return value;
    enter_update_phase(o, b);
    Value *sum = value->args[0];
    Type type = sum->type;
    if (o->program->is_distributed)
        sum = ir_reshape(b, ir_unary(b, OP_AWAIT, ir_all_reduce(b, 1, &sum)), type.shape);
    else if (b->function->kind != ENTRY_UPDATE)
        return sum;
    Value *scale = ir_cast(b, ir_control(b, CONTROL_GRADIENT_SCALE), type.dtype);
    return ir_mul(b, sum, ir_broadcast(b, scale, type.shape));
}

static Value *expand_update(Builder *b, Value *value, void *state) {
    Optimizers *o = state;
    if (value->op != OP_UPDATE)
        return value;
    enter_update_phase(o, b);
    if (o->unclipped.count) {
        o->clipped = clip(o, b->function, o->unclipped);
        o->unclipped.count = 0;
    }
    Value *gradient = o->program->clips ? *o->clipped++ : value->args[1];
    Trained *t = trained_by(o, value);
    Turn turn = {t->updates_done++, t->update_count};
    for (int i = 0; i < t->state_count && turn.index == 0; i++)
        t->state_values[i] = ir_load(b, t->states[i]);
    const Factors *factors = factors_for(&o->factors, *b, t->group, turn, value->type.dtype);
    Value *weight = update_weight(b, &o->program->groups.items[t->group], factors, value->args[0],
                                  gradient, t->state_values);
    for (int i = 0; i < t->state_count && t->updates_done == t->update_count; i++)
        ir_store(b, t->states[i], t->state_values[i]);
    return weight;
}

static void expand_step(Optimizers *o, Function *function) {
    prepend_factors(o, function);
    rewrite_function(function, expand_average, o);
    rewrite_function(function, expand_update, o);
    gate_stores(function);
}

static void bind_update_counts(Optimizers *o, Function *train) {
    VEC_EACH (item, o->trained) {
        const Trained *t = *item;
        if (t != o->of_global[t->parameter->index])
            continue;
        Builder b = builder_for(o, train, t);
        Value *count = update_count(&o->factors, b, (Turn){t->update_count - 1, t->update_count});
        ir_bind(&b, arena_printf(o->arena, "%s.step", t->parameter->name), count,
                t->parameter->span);
        VEC_LAST(train->bindings).reason = o->program->is_foreach
                                               ? "a foreach group counts steps on the host"
                                               : "a fused group counts steps beside its parameters";
    }
}

/* Adds each gradient to its sum, in place of all that follows its average. */
static Value *accumulate_gradient(Builder *b, Value *value, void *state) {
    const Optimizers *o = state;
    Global *sum =
        op_info(value->op)->form == FORM_GLOBAL ? o->sums[value->attr.global->index] : NULL;
    if (sum && value->op == OP_STORE)
        return NULL;
    if (sum && value->op == OP_AVERAGE) {
        Builder beside = builder_like(b->function, value->args[0]);
        ir_store(&beside, sum, ir_add(&beside, ir_load(&beside, sum), value->args[0]));
    }
    return value->op == OP_AVERAGE || value->op == OP_UPDATE ? value->args[0] : value;
}

static void make_update(Optimizers *o, Function *update) {
    Values averages = {0};
    VEC_EACH (t, o->trained) {
        Builder b = builder_for(o, update, *t);
        Global *parameter = (*t)->parameter;
        VEC_PUSH(o->arena, averages,
                 ir_average(&b, parameter, ir_load(&b, o->sums[parameter->index])));
    }
    for (int i = 0; i < o->trained.count; i++) {
        const Trained *t = o->trained.items[i];
        Builder b = builder_for(o, update, t);
        Value *weight = ir_load(&b, t->parameter);
        ir_store(&b, t->parameter,
                 ir_update(&b, t->parameter, t->group, weight, averages.items[i]));
        ir_store(&b, o->sums[t->parameter->index], ir_full(&b, weight->type, 0));
    }
    expand_step(o, update);
}

static void add_halves(Optimizers *o, const Function *train) {
    o->sums = NEW_ARRAY(o->arena, Global *, o->program->globals.count);
    VEC_EACH (t, o->trained) {
        const Global *parameter = (*t)->parameter;
        const char *name = arena_printf(o->arena, "%s.grad", parameter->name);
        o->sums[parameter->index] = add_beside(o, parameter, name, GLOBAL_GRADIENT);
    }
    Function *accumulate = clone_function(train, ENTRY_ACCUMULATE);
    rewrite_function(accumulate, accumulate_gradient, o);
    gate_stores(accumulate);
    make_update(o, program_add_function(o->program, ENTRY_UPDATE, 0));
}

void add_optimizers(Program *program) {
    Arena *arena = program->ctx->arena;
    Function *train = program_function(program, ENTRY_TRAIN, 0);
    Function *schedule = program_function(program, ENTRY_SCHEDULE, 0);
    if (schedule)
        program_remove_function(program, schedule);
    if (!train || program_function(program, ENTRY_INIT_OPTIMIZER, 0))
        return;
    int count = program->groups.count;
    Optimizers o = {program, arena, schedule,
                    .of_global = NEW_ARRAY(arena, Trained *, program->globals.count),
                    .origins = NEW_ARRAY(arena, Origin, count + 1)};
    for (int i = 0; i <= count; i++)
        o.origins[i] = (Origin){i < count ? program->groups.items[i].span : program->clip_span, "",
                                .is_update = true};
    VEC_EACH (value, train->values)
        if ((*value)->op == OP_UPDATE)
            trained_by(&o, *value)->update_count++;
    Function *init = program_add_function(program, ENTRY_INIT_OPTIMIZER, 0);
    VEC_EACH (t, o.trained)
        add_states(&o, init, *t);
    if (!program->has_written_step)
        add_halves(&o, train);
    expand_step(&o, train);
    bind_update_counts(&o, train);
}
