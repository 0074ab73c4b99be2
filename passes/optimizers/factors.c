#include "passes/optimizers/factors.h"

FactorCache start_factors(Function *function, const Function *schedule) {
    Arena *arena = function->program->ctx->arena;
    return (FactorCache){function, schedule, .counts.arena = arena, .factors.arena = arena};
}

static Builder counting_builder(Builder b) {
    b.device = b.function->program->is_foreach ? DEVICE_CPU : b.device;
    return b;
}

Value *update_count(FactorCache *cache, Builder b, Turn turn) {
    b = counting_builder(b);
    int key[] = {b.device, turn.index, turn.count};
    void **count = table_slot(&cache->counts, key, sizeof key);
    if (!*count) {
        Value *steps = ir_cast(&b, ir_control(&b, CONTROL_STEP), DT_F64);
        Value *earlier = ir_binary_number(&b, OP_MUL, steps, turn.count);
        *count = ir_binary_number(&b, OP_ADD, earlier, turn.index + 1);
    }
    return *count;
}

/* The outputs of the schedule, on the builder's device. */
static Value **inline_schedule(const Function *schedule, Builder b) {
    Arena *arena = b.function->program->ctx->arena;
    Value **outputs = NEW_ARRAY(arena, Value *, schedule->outputs.count);
    Value **clones = NEW_ARRAY(arena, Value *, schedule->id_limit);
    VEC_EACH (item, schedule->values) {
        const Value *value = *item;
        Value **args = NEW_ARRAY(arena, Value *, value->arg_count);
        for (int i = 0; i < value->arg_count; i++)
            args[i] = clones[value->args[i]->id];
        b.origin = value->origin;
        if (value->op == OP_OUTPUT)
            outputs[value->attr.port] = args[0];
        else
            clones[value->id] = ir_clone(&b, value, args);
    }
    return outputs;
}

/* By group. */
static Schedules *work_out_schedules(const Function *schedule, Builder b) {
    const Program *program = b.function->program;
    Schedules *all = NEW_ARRAY(program->ctx->arena, Schedules, program->groups.count);
    Value **outputs = schedule ? inline_schedule(schedule, b) : NULL;
    int count = schedule ? schedule->outputs.count : 0, next = program->groups.count;
    for (int i = 0; i < program->groups.count; i++) {
        const OptimizerGroup *group = &program->groups.items[i];
        all[i].of[HYPER_LR] =
            i < count ? outputs[i] : ir_full(&b, (Type){.dtype = DT_F64}, group->hyper[HYPER_LR]);
        for (Hyper hyper = 0; hyper < HYPER_COUNT && next < count; hyper++)
            if (is_scheduled(group, hyper))
                all[i].of[hyper] = outputs[next++];
    }
    return all;
}

/* An entry point of its own, so that a step costs no more for them, and a GPU sends nothing. */
void add_rates(Program *program, const Function *schedule) {
    Builder b = {program_add_function(program, ENTRY_RATES, 0), .device = DEVICE_CPU};
    const Schedules *schedules = work_out_schedules(schedule, b);
    Value **rates = NEW_ARRAY(program->ctx->arena, Value *, program->groups.count);
    for (int i = 0; i < program->groups.count; i++) {
        Value *rate = ir_mul(&b, schedules[i].of[HYPER_LR], ir_control(&b, CONTROL_LR_SCALE));
        rates[i] = ir_reshape(&b, rate, SHAPE(1));
    }
    ir_output(&b, "lr", ir_concat(&b, program->groups.count, rates, 0));
}

/* Zeros when they are new. */
static Factors *cached_factors(FactorCache *cache, Device device, int group, Turn turn, int type) {
    int key[] = {device, group, turn.index, turn.count, type};
    void **factors = table_slot(&cache->factors, key, sizeof key);
    if (!*factors)
        *factors = NEW(cache->factors.arena, Factors);
    return *factors;
}

/* In f64. */
static Factors scheduled_factors(FactorCache *cache, Builder *b, int group, Value *count) {
    if (!cache->schedules[b->device])
        cache->schedules[b->device] = work_out_schedules(
            cache->schedule, (Builder){b->function, b->origin, .device = b->device});
    Schedules now = cache->schedules[b->device][group];
    now.of[HYPER_LR] = ir_mul(b, now.of[HYPER_LR], ir_control(b, CONTROL_LR_SCALE));
    return work_out_factors(b, &b->function->program->groups.items[group], &now, count);
}

/* In f64, on the device that counts. */
static const Factors *exact_factors(FactorCache *cache, Builder *b, int group, Turn turn) {
    Factors *factors = cached_factors(cache, b->device, group, turn, DT_COUNT);
    if (!factors->of[FACTOR_RATE])
        *factors = scheduled_factors(cache, b, group, update_count(cache, *b, turn));
    return factors;
}

static Factors cast_factors(Builder *b, Factors factors, DType dtype) {
    for (int i = 0; i < FACTOR_COUNT; i++)
        factors.of[i] = factors.of[i] ? ir_cast(b, factors.of[i], dtype) : NULL;
    return factors;
}

/* Moves the factors from the host to the builder's device, in one copy. */
static void pass_in(Builder *b, Factors *factors) {
    Builder host = {b->function, b->origin, DEVICE_CPU, b->guard};
    Value *parts[FACTOR_COUNT];
    int count = 0;
    for (int i = 0; i < FACTOR_COUNT; i++)
        if (factors->of[i])
            parts[count++] = ir_reshape(&host, factors->of[i], SHAPE(1));
    Value *packed = ir_copy(b, ir_concat(&host, count, parts, 0), true);
    for (int i = FACTOR_COUNT - 1; i >= 0; i--)
        if (factors->of[i])
            factors->of[i] = ir_view(b, packed, (View){.offset = DIM(--count)});
}

const Factors *factors_for(FactorCache *cache, Builder b, int group, Turn turn, DType dtype) {
    Factors *factors = cached_factors(cache, b.device, group, turn, dtype);
    if (factors->of[FACTOR_RATE])
        return factors;
    Builder counter = counting_builder(b);
    *factors = cast_factors(&counter, *exact_factors(cache, &counter, group, turn), dtype);
    if (counter.device != b.device)
        pass_in(&b, factors);
    return factors;
}

Factors factors_at_count(FactorCache *cache, Builder b, int group, Value *count, DType dtype) {
    return cast_factors(&b, scheduled_factors(cache, &b, group, count), dtype);
}
