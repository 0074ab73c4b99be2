/*
 * Meets `--memory`. Only the passes after fusion know the plan, so each trial runs them all, and
 * is then thrown away.
 */
#include <inttypes.h>
#include <limits.h>

#include "passes/fuse/fuser.h"
#include "passes/passes.h"

enum { MIB = 1 << 20, LAST_SEGMENTS = 12 };

/* What a run that only trains allocates, as `info` shows it. */
typedef struct {
    int64_t fixed, total;
    int64_t scratch[DEVICE_END];
} TrainingPlan;

/* Whether its temporaries count. On the host, the initial values give theirs back at once. */
static bool is_planned(const Function *function, Device device, bool prepares) {
    if (function->kind == ENTRY_PREPARE)
        return prepares;
    if (function->kind == ENTRY_INIT)
        return device != DEVICE_CPU;
    int whole_step = ENTRY_RUNS_BACKWARD | ENTRY_ENDS_STEP, part = function->flags & whole_step;
    return !(function->flags & ENTRY_INFERS) && (!part || part == whole_step);
}

static bool trains_on_derived(const Program *program) {
    VEC_EACH (function, program->functions)
        VEC_EACH (buffer, (*function)->schedule->buffers)
            if ((*function)->flags & ENTRY_TRAINS && (*buffer)->region == REGION_DERIVED)
                return true;
    return false;
}

static TrainingPlan measure_plan(const Program *program) {
    TrainingPlan plan = {0};
    bool prepares = trains_on_derived(program);
    for (Device device = 0; device < DEVICE_END; device++) {
        for (Region region = 0; region < REGION_COUNT; region++)
            if (region != REGION_SCRATCH && region != REGION_GRADIENTS &&
                (region != REGION_DERIVED || prepares))
                plan.fixed += program->plan->region_bytes[device][region];
        VEC_EACH (function, program->functions)
            if (is_planned(*function, device, prepares))
                plan.scratch[device] =
                    MAX(plan.scratch[device], (*function)->schedule->scratch_bytes[device]);
        plan.total += plan.scratch[device];
    }
    plan.total += plan.fixed;
    return plan;
}

static TrainingPlan try_counts(Program *program, int *counts) {
    fuse_program(program, counts);
    gather_waves(program);
    join_launches(program);
    plan_memory(program);
    VEC_EACH (global, program->globals)
        (*global)->offset = 0;
    return measure_plan(program);
}

static const char *bytes_text(Arena *arena, int64_t bytes) {
    if (bytes < MIB)
        return arena_printf(arena, "%" PRId64 " bytes", bytes);
    return arena_printf(arena, "%" PRId64 " bytes (%.1f MiB)", bytes, (double)bytes / MIB);
}

static _Noreturn void report_least(Context *ctx, TrainingPlan least) {
    Diagnostic *error = report_error(
        ctx, CODE_LIMIT, (Span){0}, "training needs at least %s, and `--memory` allows %s",
        bytes_text(ctx->arena, least.total), bytes_text(ctx->arena, ctx->options.memory));
    add_help(ctx, error,
             "weights, the optimizers' state and the like take %s; the rest shrinks with the "
             "batch, which `train --accumulate` can make up for",
             bytes_text(ctx->arena, least.fixed));
    context_abandon(ctx);
}

/* Beside the others at their least. */
static bool fits(const Function *function, TrainingPlan least) {
    int64_t total = least.fixed;
    for (Device device = 0; device < DEVICE_END; device++)
        total += MAX(least.scratch[device], function->schedule->scratch_bytes[device]);
    return total <= function->program->ctx->options.memory;
}

/* Plans one entry point by itself. Gives its scratch, over all devices. */
static int64_t try_alone(Function *function, int count) {
    Program alone = *function->program;
    alone.functions = (Functions){&function, 1, 1};
    try_counts(&alone, &count);
    int64_t bytes = 0;
    for (Device device = 0; device < DEVICE_END; device++)
        bytes += function->schedule->scratch_bytes[device];
    return bytes;
}

/* The last segments save so little that the plan's holes may outweigh it. */
static int leanest_count(Function *function, int all) {
    int best = all;
    int64_t least = INT64_MAX;
    for (int count = all; all > 0 && count >= MAX(all - LAST_SEGMENTS, 0); count--) {
        int64_t bytes = try_alone(function, count);
        best = bytes <= least ? count : best;
        least = MIN(least, bytes);
    }
    return best;
}

/* The fewest of `enough` segments with which the entry point fits. */
static int bisect(Function *function, TrainingPlan least, int enough) {
    for (int untried = 0; untried < enough;) {
        int count = (untried + enough) / 2;
        try_alone(function, count);
        if (fits(function, least))
            enough = count;
        else
            untried = count + 1;
    }
    return enough;
}

int *segments_for_budget(Program *program) {
    Context *ctx = program->ctx;
    int count = program->functions.count, *none = NEW_ARRAY(ctx->arena, int, count);
    if (!ctx->options.memory)
        return none;
    if (!program_function(program, ENTRY_TRAIN, 0))
        fail_at(ctx, CODE_BAD_VALUE, (Span){0},
                "`--memory` limits training, and this build has none");
    TrainingPlan plain = try_counts(program, none);
    if (plain.total <= ctx->options.memory)
        return none;

    int *all = NEW_ARRAY(ctx->arena, int, count);
    for (int i = 0; i < count; i++)
        all[i] = program->functions.items[i]->flags & ENTRY_RUNS_BACKWARD ? INT_MAX : 0;
    TrainingPlan least = try_counts(program, all);
    if (least.total > ctx->options.memory) {
        for (int i = 0; i < count; i++)
            all[i] = leanest_count(program->functions.items[i], all[i]);
        least = try_counts(program, all);
    }
    if (least.total > ctx->options.memory)
        report_least(ctx, least.total < plain.total ? least : plain);
    int *fewest = NEW_ARRAY(ctx->arena, int, count);
    for (int i = 0; i < count; i++)
        fewest[i] = bisect(program->functions.items[i], least, all[i]);
    /* Two entry points may each have taken the spare room, on different devices. */
    return try_counts(program, fewest).total <= ctx->options.memory ? fewest : all;
}
