/*
 * Expands each OP_AVERAGE and OP_UPDATE of ENTRY_TRAIN, and adds ENTRY_INIT_OPTIMIZER. The default
 * step is also clipped, and is cut in two at its averages: ENTRY_ACCUMULATE and ENTRY_UPDATE.
 * ENTRY_SCHEDULE is inlined and removed. For its log, a program gets ENTRY_RATES and `grad_norm`.
 */
#include "ir/rewrite.h"
#include "passes/gate/gate.h"
#include "passes/optimizers/trained.h"
#include "passes/passes.h"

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

Global *add_beside(Optimizers *o, const Global *parameter, const char *name, GlobalKind kind) {
    Global *global = program_add_global(o->program, name, kind, parameter->type, parameter->device);
    global->is_complex = parameter->is_complex;
    global->span = parameter->span;
    return global;
}

Global *add_scalar_beside(Optimizers *o, const Global *parameter, const char *name, GlobalKind kind,
                          DType dtype) {
    Global *global =
        program_add_global(o->program, name, kind, (Type){.dtype = dtype}, parameter->device);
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
    if (!t->is_conditional)
        return;
    const char *name = arena_printf(o->arena, "%s%s.step", prefix, parameter->name);
    Global *count = add_scalar_beside(o, parameter, name, GLOBAL_OPTIMIZER, DT_F64);
    t->states[t->state_count++] = count;
    ir_store(&b, count, ir_full(&b, count->type, 0));
}

static void count_updates(Optimizers *o, const Function *function) {
    VEC_EACH (t, o->trained)
        (*t)->update_count = (*t)->updates_done = 0;
    VEC_EACH (value, function->values) {
        if ((*value)->op != OP_UPDATE)
            continue;
        Trained *t = trained_by(o, *value);
        t->update_count++;
        t->is_conditional |= is_guarded((*value)->guard);
    }
}

/* A parameter is conditional too if the variants of the step differ in how often they update it. */
static void find_trained(Optimizers *o, Functions steps) {
    VEC_EACH (step, steps)
        count_updates(o, *step);
    int *last_counts = NEW_ARRAY(o->arena, int, o->trained.count);
    for (int i = 0; i < o->trained.count; i++)
        last_counts[i] = o->trained.items[i]->update_count;
    VEC_EACH (step, steps) {
        count_updates(o, *step);
        for (int i = 0; i < o->trained.count; i++)
            o->trained.items[i]->is_conditional |=
                o->trained.items[i]->update_count != last_counts[i];
    }
}

/* The factors go before all else, so that the host's are on their way when a GPU starts. */
static void prepend_factors(Optimizers *o, Function *function) {
    Values rest = function->values;
    function->values = (Values){0};
    o->factors = start_factors(function, o->schedule);
    VEC_EACH (item, o->trained) {
        Trained *t = *item;
        if (t->is_conditional)
            continue;
        for (Turn turn = {0, t->update_count}; turn.index < turn.count; turn.index++)
            factors_for(&o->factors, builder_for(o, function, t), t->group, turn,
                        t->parameter->type.dtype);
    }
    VEC_EACH (value, rest)
        VEC_PUSH(o->arena, function->values, *value);
    renumber_values(function);
}

/* An update's gradient; or if that can be sparse, the sums of its rows. */
static Value *choose_gradient(Optimizers *o, Builder b, const Value *update) {
    Trained *t = trained_by(o, update);
    b.device = update->device;
    t->sparse = t->is_conditional || t->update_count > 1 ? NULL : find_sparse_gradient(&b, update);
    return t->sparse ? t->sparse->sums : update->args[1];
}

static Value *added(Builder *b, Value *sum, Value *x) {
    return sum ? ir_add(b, sum, x) : x;
}

/* The sum of the squares of the updates' gradients, in f64, on the device of one of them. */
static Value *total_square(Builder *b, Values updates, Value *const *gradients) {
    Device home = b->function->program->home;
    Value *on[DEVICE_END] = {NULL}, *total = NULL;
    for (int i = 0; i < updates.count; i++) {
        Value *g = gradients[i];
        b->device = g->device;
        Builder inside = *b;
        inside.guard = updates.items[i]->guard;
        Value *square = ir_merge_number(
            b, ir_reduce(&inside, ir_mul(&inside, g, g), ALL_AXES(g->type.shape.rank), FOLD_SUM),
            0);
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
static Value **clip(Optimizers *o, Function *function, Values updates) {
    Builder b = {function, .origin = &o->origins[o->program->groups.count]};
    Value **gradients = NEW_ARRAY(o->arena, Value *, updates.count);
    for (int i = 0; i < updates.count; i++)
        gradients[i] = choose_gradient(o, b, updates.items[i]);
    Value *total = total_square(&b, updates, gradients);
    Value *norm = ir_unary(&b, OP_SQRT, total);
    if (o->program->ctx->options.emit == EMIT_EXE)
        ir_output(&b, "grad_norm", norm);
    norm = ir_binary_number(&b, OP_ADD, norm, 1e-6);
    Value *ratio = ir_div(&b, ir_full(&b, norm->type, o->program->clip_norm), norm);
    Value *scale = ir_binary_number(&b, OP_MIN, ratio, 1), *on[DEVICE_END] = {NULL};
    for (int i = 0; i < updates.count; i++) {
        Value *g = gradients[i];
        b.device = g->device;
        if (!on[g->device])
            on[g->device] = ir_copy(&b, scale, true);
        Value *factor = ir_cast(&b, on[g->device], g->type.dtype);
        trained_by(o, updates.items[i])->clip_factor = factor;
        Builder inside = b;
        inside.guard = updates.items[i]->guard;
        gradients[i] = ir_mul(&inside, g, ir_broadcast(&inside, factor, g->type.shape));
    }
    return gradients;
}

static void enter_update_phase(const Optimizers *o, Builder *b) {
    Origin *origin = arena_copy(o->arena, b->origin, sizeof *origin);
    origin->phase = PHASE_UPDATE;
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
        sum = ir_sum_over_ranks(b, sum);
    else if (b->function->kind != ENTRY_UPDATE)
        return sum;
    Value *scale = ir_cast(b, ir_control(b, CONTROL_GRADIENT_SCALE), type.dtype);
    Value *average = ir_mul(b, sum, ir_broadcast(b, scale, type.shape));
    if (o->program->ctx->options.watched.count) {
        const Global *parameter = value->attr.global;
        ir_bind(b, arena_printf(o->arena, "%s.grad", parameter->name), average, parameter->span);
        VEC_LAST(b->function->bindings).reason = "the average over ranks and batches";
    }
    return average;
}

static Value *if_has_gradient(Builder *b, const Trained *t, Value *updated, Value *old) {
    if (!t->has_gradient)
        return updated;
    return ir_select(b, ir_broadcast(b, t->has_gradient, old->type.shape), updated, old);
}

/* The states and the count change only under the builder's guard. Gives the new weight. */
static Value *update_conditionally(Optimizers *o, Builder *b, Trained *t, Value *weight,
                                   Value *gradient) {
    Value *old[MOST_STATES + 1], *states[MOST_STATES + 1];
    for (int i = 0; i < t->state_count; i++)
        states[i] = old[i] = value_under(t->state_values[i], b->guard);
    int last = t->state_count - 1;
    states[last] = ir_binary_number(b, OP_ADD, value_under(t->state_values[last], b->guard), 1);
    Factors factors = factors_at_count(&o->factors, *b, t->group, states[last], weight->type.dtype);
    Value *updated =
        update_weight(b, &o->program->groups.items[t->group], &factors, weight, gradient, states);
    Builder always = {b->function, b->origin, .device = b->device};
    for (int i = 0; i < t->state_count; i++)
        t->state_values[i] = ir_merge(&always, guard_condition(b->guard),
                                      if_has_gradient(b, t, states[i], old[i]), t->state_values[i]);
    return if_has_gradient(b, t, updated, weight);
}

/* Each repeat of a row works out the same new values, so it may write them again. */
static Value *update_rows(Optimizers *o, Builder *b, Trained *t, Value *weight, Value *sums) {
    Value *index = t->sparse->index, *states[MOST_STATES];
    int axis = t->sparse->axis;
    for (int i = 0; i < t->state_count; i++)
        states[i] = ir_gather(b, t->state_values[i], index, axis);
    const Factors *factors =
        factors_for(&o->factors, *b, t->group, (Turn){0, 1}, weight->type.dtype);
    update_idle_row(o, b, t, factors);
    Value *gradient = ir_gather(b, sums, t->sparse->first, axis);
    Value *rows = update_weight(b, &o->program->groups.items[t->group], factors,
                                ir_gather(b, weight, index, axis), gradient, states);
    for (int i = 0; i < t->state_count; i++)
        t->state_values[i] =
            ir_scatter(b, t->state_values[i], index, states[i], axis, FOLD_REPLACE);
    return ir_scatter(b, weight, index, rows, axis, FOLD_REPLACE);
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
    Value *gradient = o->program->clips ? *o->clipped++ : choose_gradient(o, *b, value);
    Trained *t = trained_by(o, value);
    Turn turn = {t->updates_done++, t->update_count};
    for (int i = 0; i < t->state_count && turn.index == 0; i++)
        t->state_values[i] = ir_load(b, t->states[i]);
    Value *weight = value_under(value->args[0], b->guard);
    if (t->is_conditional)
        weight = update_conditionally(o, b, t, weight, value_under(gradient, b->guard));
    else if (t->sparse)
        weight = update_rows(o, b, t, weight, gradient);
    else
        weight = update_weight(b, &o->program->groups.items[t->group],
                               factors_for(&o->factors, *b, t->group, turn, value->type.dtype),
                               weight, gradient, t->state_values);
    b->guard = NO_GUARD;
    for (int i = 0; i < t->state_count && t->updates_done == t->update_count; i++)
        ir_store(b, t->states[i], t->state_values[i]);
    return weight;
}

void expand_step(Optimizers *o, Function *function) {
    count_updates(o, function);
    prepend_factors(o, function);
    rewrite_function(function, expand_average, o);
    rewrite_function(function, expand_update, o);
    spoil_idle_rows(o, function, gate_step(function));
    VEC_EACH (t, o->trained)
        (*t)->has_gradient = NULL;
}

static void bind_update_counts(Optimizers *o, Function *train) {
    VEC_EACH (item, o->trained) {
        const Trained *t = *item;
        if (t->is_conditional || t != o->of_global[t->parameter->index])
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

static bool any_is_conditional(const Optimizers *o) {
    VEC_EACH (t, o->trained)
        if ((*t)->is_conditional)
            return true;
    return false;
}

/* Ranks with different sizes would run different variants, whose all-reduces do not match. */
static void check_variants(const Program *program, Functions steps) {
    if (!program->is_distributed || !program->has_written_step || steps.count == 1)
        return;
    Diagnostic *d = report_error(
        program->ctx, CODE_UNSUPPORTED, steps.items[0]->outputs.items[0].span,
        "with `--distributed`, `train_step` cannot need another program for some values of a size");
    add_help(program->ctx, d, "narrow the size's range, or use the default step");
    context_abandon(program->ctx);
}

void add_optimizers(Program *program) {
    Arena *arena = program->ctx->arena;
    Functions steps = {0};
    VEC_EACH (function, program->functions)
        if ((*function)->kind == ENTRY_TRAIN)
            VEC_PUSH(arena, steps, *function);
    Function *schedule = program_function(program, ENTRY_SCHEDULE, 0);
    if (schedule)
        program_remove_function(program, schedule);
    if (!steps.count || program_function(program, ENTRY_INIT_OPTIMIZER, 0))
        return;
    check_variants(program, steps);
    int count = program->groups.count;
    Optimizers o = {program, arena, schedule,
                    .of_global = NEW_ARRAY(arena, Trained *, program->globals.count),
                    .origins = NEW_ARRAY(arena, Origin, count + 1)};
    for (int i = 0; i <= count; i++)
        o.origins[i] = (Origin){i < count ? program->groups.items[i].span : program->clip_span, "",
                                .phase = PHASE_UPDATE};
    find_trained(&o, steps);
    Function *init = program_add_function(program, ENTRY_INIT_OPTIMIZER, 0);
    VEC_EACH (t, o.trained)
        add_states(&o, init, *t);
    if (!program->has_written_step)
        add_halves(&o, steps);
    VEC_EACH (step, steps) {
        if (program->is_distributed && !program->has_written_step && any_is_conditional(&o))
            update_for_all_ranks(&o, *step);
        expand_step(&o, *step);
        bind_update_counts(&o, *step);
    }
    if (count > 0 && program->ctx->options.emit == EMIT_EXE)
        add_rates(program, schedule);
}
