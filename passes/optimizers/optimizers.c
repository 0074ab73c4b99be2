/*
 * Turns the gradients that ENTRY_TRAIN stores into a step of the optimizers, after clipping. It
 * adds ENTRY_ACCUMULATE and ENTRY_UPDATE, which do the same in two halves, and
 * ENTRY_INIT_OPTIMIZER; ENTRY_SCHEDULE is inlined and removed.
 *
 * All parameters step together, so their step count is CONTROL_STEP, and is stored nowhere else.
 */
#include <math.h>

#include "ir/rewrite.h"
#include "passes/flow.h"
#include "passes/optimizers/updates.h"
#include "passes/passes.h"

/* A parameter that gets a gradient. */
typedef struct {
    Global *parameter, *sum;
    Global *states[MOST_STATES];
    int state_count;
} Trained;

/* What one entry point has made for a group on a device. */
typedef struct {
    Factors exact; /* f64 */
    Factors as[DT_COUNT];
} GroupScalars;

/* Builds the update of one entry point. */
typedef struct {
    Function *function;
    Value **stored;            /* by global: what it is to hold in the end, or NULL */
    Value **rates[DEVICE_END]; /* by group */
    Value *steps[DEVICE_END];
    GroupScalars *scalars; /* by group, then device */
    Values checks;         /* assertions and checks of indices, whose failure stops the stores */
} StepBuilder;

typedef struct {
    Program *program;
    Arena *arena;
    const Function *schedule;
    bool is_library;
    VEC(Trained) trained;
    Origin *origins; /* by group, and last the clipping's */
} Optimizers;

static Builder builder_for(const Optimizers *o, Function *function, const Global *parameter) {
    return (Builder){function, &o->origins[parameter->group], parameter->device};
}

static void add_states(Optimizers *o, Function *init, Trained *t) {
    const Global *parameter = t->parameter;
    const OptimizerGroup *group = &o->program->groups.items[parameter->group];
    const char *names[MOST_STATES];
    Builder b = builder_for(o, init, parameter);
    t->state_count = optimizer_states(group, names);
    for (int i = 0; i < t->state_count; i++) {
        const char *name = arena_printf(o->arena, "%s.%s", parameter->name, names[i]);
        t->states[i] = program_add_global(o->program, name, GLOBAL_OPTIMIZER, parameter->type,
                                          parameter->device);
        t->states[i]->is_complex = parameter->is_complex;
        t->states[i]->span = parameter->span;
        ir_store(&b, t->states[i], ir_full(&b, parameter->type, optimizer_first_state(group)));
    }
}

static void find_trained(Optimizers *o) {
    Program *program = o->program;
    Table sums = {.arena = o->arena};
    VEC_EACH (global, program->globals)
        if ((*global)->kind == GLOBAL_GRADIENT)
            table_set(&sums, (*global)->name, *global);
    VEC_EACH (global, program->globals) {
        if (!is_trainable(*global))
            continue;
        Global *sum = table_get(&sums, arena_printf(o->arena, "%s.grad", (*global)->name));
        if (sum)
            VEC_PUSH(o->arena, o->trained, (Trained){.parameter = *global, .sum = sum});
    }
    Function *init = program_add_function(program, ENTRY_INIT_OPTIMIZER, 0);
    VEC_EACH (t, o->trained)
        add_states(o, init, t);
}

/* Takes the function's stores out of it, until `finish_step` puts them back. */
static StepBuilder start_step(const Optimizers *o, Function *function) {
    StepBuilder m = {
        .function = function,
        .stored = NEW_ARRAY(o->arena, Value *, o->program->globals.count),
        .scalars = NEW_ARRAY(o->arena, GroupScalars, o->program->groups.count * DEVICE_END),
    };
    const bool *live = find_live_values(function);
    int kept = 0;
    VEC_EACH (item, function->values) {
        if ((*item)->op == OP_ASSERT ||
            ((*item)->op == OP_CHECK && live[(*item)->id] && o->is_library))
            VEC_PUSH(o->arena, m.checks, *item);
        if ((*item)->op == OP_STORE)
            m.stored[(*item)->attr.global->index] = (*item)->args[0];
        else
            function->values.items[kept++] = *item;
    }
    function->values.count = kept;
    renumber_values(function);
    return m;
}

/* Each group's learning rate, on the builder's device. */
static Value **inline_schedule(const Optimizers *o, Builder b) {
    Value **rates = NEW_ARRAY(o->arena, Value *, o->program->groups.count);
    for (int i = 0; i < o->program->groups.count; i++)
        rates[i] =
            ir_full(&b, (Type){.dtype = DT_F64}, o->program->groups.items[i].hyper[HYPER_LR]);
    if (!o->schedule)
        return rates;
    Value **clones = NEW_ARRAY(o->arena, Value *, o->schedule->id_limit);
    VEC_EACH (item, o->schedule->values) {
        const Value *value = *item;
        Value **args = NEW_ARRAY(o->arena, Value *, value->arg_count);
        for (int i = 0; i < value->arg_count; i++)
            args[i] = clones[value->args[i]->id];
        b.origin = value->origin;
        if (value->op == OP_OUTPUT)
            rates[value->attr.port] = args[0];
        else
            clones[value->id] = ir_clone(&b, value, args);
    }
    return rates;
}

static const Factors *exact_factors(const Optimizers *o, StepBuilder *m, Builder *b, int group) {
    Factors *factors = &m->scalars[group * DEVICE_END + b->device].exact;
    if (!m->steps[b->device]) {
        Value *done = ir_cast(b, ir_control(b, CONTROL_STEP), DT_F64);
        m->steps[b->device] = ir_binary_number(b, OP_ADD, done, 1);
        m->rates[b->device] = inline_schedule(o, *b);
    }
    if (!factors->of[FACTOR_RATE]) {
        Value *rate = ir_mul(b, m->rates[b->device][group], ir_control(b, CONTROL_LR_SCALE));
        *factors = work_out_factors(b, &o->program->groups.items[group], rate, m->steps[b->device]);
    }
    return factors;
}

/* Moves the factors from the host to the builder's device, in one copy. */
static void pass_in(Builder *b, Factors *factors) {
    Builder host = {b->function, b->origin, DEVICE_CPU};
    Value *parts[FACTOR_COUNT];
    int count = 0;
    for (int i = 0; i < FACTOR_COUNT; i++)
        if (factors->of[i])
            parts[count++] = ir_reshape(&host, factors->of[i], SHAPE(1));
    Value *packed = ir_copy(b, ir_concat(&host, count, parts, 0), true);
    for (int i = FACTOR_COUNT - 1; i >= 0; i--)
        if (factors->of[i])
            factors->of[i] = ir_view(b, packed, (View){.offset = --count});
}

static Device counting_device(const Optimizers *o, const Global *parameter) {
    return o->program->is_foreach ? DEVICE_CPU : parameter->device;
}

static const Factors *factors_for(const Optimizers *o, StepBuilder *m, const Global *parameter) {
    DType dtype = parameter->type.dtype;
    Factors *factors = &m->scalars[parameter->group * DEVICE_END + parameter->device].as[dtype];
    if (factors->of[FACTOR_RATE])
        return factors;
    Builder b = builder_for(o, m->function, parameter), counter = b;
    counter.device = counting_device(o, parameter);
    const Factors *exact = exact_factors(o, m, &counter, parameter->group);
    for (int i = 0; i < FACTOR_COUNT; i++)
        factors->of[i] = exact->of[i] ? ir_cast(&counter, exact->of[i], dtype) : NULL;
    if (counter.device != b.device)
        pass_in(&b, factors);
    return factors;
}

/* The factors go before all else, so that the host's are on their way when a GPU starts. */
static void prepend_factors(const Optimizers *o, StepBuilder *m) {
    Values *values = &m->function->values, rest = *values;
    *values = (Values){0};
    VEC_EACH (t, o->trained)
        factors_for(o, m, t->parameter);
    VEC_EACH (value, rest)
        VEC_PUSH(o->arena, *values, *value);
    renumber_values(m->function);
}

static Value *added(Builder *b, Value *sum, Value *x) {
    return sum ? ir_add(b, sum, x) : x;
}

/* The sum of the squares of all gradients, in f64, gathered on the device of one of them. */
static Value *total_square(const Optimizers *o, Builder *b, Value *const *gradients) {
    Value *on[DEVICE_END] = {NULL}, *total = NULL;
    for (int i = 0; i < o->trained.count; i++) {
        Value *g = gradients[i];
        b->device = g->device;
        Value *square = ir_reduce(b, ir_mul(b, g, g), ALL_AXES(g->type.shape.rank), FOLD_SUM);
        on[g->device] =
            added(b, on[g->device], ir_cast(b, ir_reshape(b, square, SCALAR_SHAPE), DT_F64));
    }
    if (on[o->program->home])
        b->device = o->program->home;
    for (Device device = DEVICE_CPU; device < DEVICE_END; device++)
        if (on[device])
            total = added(b, total, ir_copy(b, on[device], true));
    return total;
}

static void clip(const Optimizers *o, Function *function, Value **gradients) {
    Builder b = {function, &o->origins[o->program->groups.count], DEVICE_NONE};
    Value *total = total_square(o, &b, gradients);
    Value *norm = ir_binary_number(&b, OP_ADD, ir_unary(&b, OP_SQRT, total), 1e-6);
    Value *ratio = ir_div(&b, ir_full(&b, norm->type, o->program->clip_norm), norm);
    Value *scale = ir_binary_number(&b, OP_MIN, ratio, 1), *on[DEVICE_END] = {NULL};
    for (int i = 0; i < o->trained.count; i++) {
        Value *g = gradients[i];
        b.device = g->device;
        if (!on[g->device])
            on[g->device] = ir_copy(&b, scale, true);
        Value *factor = ir_cast(&b, on[g->device], g->type.dtype);
        gradients[i] = ir_mul(&b, g, ir_broadcast(&b, factor, g->type.shape));
    }
}

static void step_parameter(const Optimizers *o, StepBuilder *m, const Trained *t, Value *gradient) {
    Builder b = builder_for(o, m->function, t->parameter);
    Value *states[MOST_STATES], **weight = &m->stored[t->parameter->index];
    for (int i = 0; i < t->state_count; i++)
        states[i] = ir_load(&b, t->states[i]);
    /* Forward may have written to the parameter, under `no_grad`. */
    *weight = update_weight(&b, &o->program->groups.items[t->parameter->group],
                            factors_for(o, m, t->parameter),
                            *weight ? *weight : ir_load(&b, t->parameter), gradient, states);
    for (int i = 0; i < t->state_count; i++)
        m->stored[t->states[i]->index] = states[i];
}

/* Consumes the gradients in `m->stored`. */
static void add_step(const Optimizers *o, StepBuilder *m) {
    prepend_factors(o, m);
    Value **gradients = NEW_ARRAY(o->arena, Value *, o->trained.count);
    for (int i = 0; i < o->trained.count; i++) {
        gradients[i] = m->stored[o->trained.items[i].sum->index];
        m->stored[o->trained.items[i].sum->index] = NULL;
    }
    if (o->program->clips && o->trained.count > 0)
        clip(o, m->function, gradients);
    for (int i = 0; i < o->trained.count; i++)
        step_parameter(o, m, &o->trained.items[i], gradients[i]);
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
static Value *find_gate(const Optimizers *o, const StepBuilder *m) {
    Value *loss = find_loss(m->function)->args[0];
    VEC_EACH (global, o->program->globals)
        if (m->stored[(*global)->index] && (*global)->device != loss->device)
            return NULL;
    Builder b = builder_like(m->function, loss);
    Value *size = ir_unary(&b, OP_ABS, ir_reshape(&b, loss, SCALAR_SHAPE));
    Value *gate = ir_binary_number(&b, OP_LT, size, INFINITY);
    VEC_EACH (check, m->checks)
        gate = ir_binary(&b, OP_AND, gate, ir_copy(&b, passes_check(m->function, *check), true));
    return gate;
}

/* Where there is a gate and it is false, every global keeps what it had. */
static void finish_step(const Optimizers *o, const StepBuilder *m, Value *gate) {
    VEC_EACH (item, o->program->globals) {
        Global *global = *item;
        Value *value = m->stored[global->index];
        if (!value)
            continue;
        Builder b = builder_like(m->function, value);
        if (gate)
            value = ir_select(&b, ir_broadcast(&b, gate, global->type.shape), value,
                              ir_load(&b, global));
        ir_store(&b, global, value);
    }
}

/* Turns the gradients in `m->stored` into means over the batches of a step, on all ranks. */
static void average(const Optimizers *o, StepBuilder *m) {
    VEC_EACH (t, o->trained) {
        Builder b = builder_for(o, m->function, t->parameter);
        Value *sum = m->stored[t->sum->index];
        Type type = sum->type;
        if (o->program->is_distributed)
            sum = ir_reshape(&b, ir_unary(&b, OP_AWAIT, ir_all_reduce(&b, 1, &sum)), type.shape);
        Value *scale = ir_cast(&b, ir_control(&b, CONTROL_GRADIENT_SCALE), type.dtype);
        m->stored[t->sum->index] = ir_mul(&b, sum, ir_broadcast(&b, scale, type.shape));
    }
}

static void make_train(const Optimizers *o, Function *train) {
    StepBuilder m = start_step(o, train);
    if (o->program->is_distributed)
        average(o, &m);
    add_step(o, &m);
    finish_step(o, &m, find_gate(o, &m));
    VEC_EACH (t, o->trained) {
        Builder b = {.function = train};
        ir_bind(&b, arena_printf(o->arena, "%s.step", t->parameter->name),
                m.steps[counting_device(o, t->parameter)], t->parameter->span);
        VEC_LAST(train->bindings).reason = o->program->is_foreach
                                               ? "a foreach group counts steps on the host"
                                               : "a fused group counts steps beside its parameters";
    }
}

static void make_accumulate(const Optimizers *o, Function *accumulate) {
    StepBuilder m = start_step(o, accumulate);
    VEC_EACH (t, o->trained) {
        Value **gradient = &m.stored[t->sum->index];
        Builder b = builder_like(accumulate, *gradient);
        *gradient = ir_add(&b, ir_load(&b, t->sum), *gradient);
    }
    finish_step(o, &m, find_gate(o, &m));
}

static void make_update(const Optimizers *o, Function *update) {
    StepBuilder m = start_step(o, update);
    VEC_EACH (t, o->trained) {
        Builder b = builder_for(o, update, t->parameter);
        m.stored[t->sum->index] = ir_load(&b, t->sum);
    }
    average(o, &m);
    add_step(o, &m);
    VEC_EACH (t, o->trained) {
        Builder b = builder_for(o, update, t->parameter);
        m.stored[t->sum->index] = ir_full(&b, t->sum->type, 0);
    }
    finish_step(o, &m, NULL);
}

void add_optimizers(Program *program) {
    Arena *arena = program->ctx->arena;
    Function *train = program_function(program, ENTRY_TRAIN, 0);
    Function *schedule = program_function(program, ENTRY_SCHEDULE, 0);
    if (schedule)
        program_remove_function(program, schedule);
    if (!train || program_function(program, ENTRY_UPDATE, 0))
        return;
    int count = program->groups.count;
    Optimizers o = {program, arena, schedule, program->ctx->options.emit != EMIT_EXE,
                    .origins = NEW_ARRAY(arena, Origin, count + 1)};
    for (int i = 0; i <= count; i++)
        o.origins[i] = (Origin){i < count ? program->groups.items[i].span : program->clip_span, "",
                                .is_update = true};
    find_trained(&o);
    make_accumulate(&o, clone_function(train, ENTRY_ACCUMULATE));
    make_update(&o, program_add_function(program, ENTRY_UPDATE, 0));
    make_train(&o, train);
}
