/* Takes a lowered program, and gives each entry point a schedule of kernels over buffers. */
#include "passes/fuse/fuser.h"
#include "passes/passes.h"

static void fuse_function(Sharing *sharing, Function *function, int *segment_count) {
    Context *ctx = sharing->program->ctx;
    Schedule *schedule = function->schedule = NEW(ctx->arena, Schedule);
    for (int i = 0; i < function->outputs.count; i++)
        VEC_PUSH(ctx->arena, schedule->outputs, NULL);

    Arena arena = {0};
    Fuser f = {
        .sharing = sharing,
        .options = &ctx->options,
        .function = function,
        .arena = &arena,
        .facts = NEW_ARRAY(&arena, ValueFacts, function->values.count),
        .layouts = choose_layouts(&arena, function),
        .fixed_buffers = {.arena = &arena},
        .last_stop = ctx->options.emit == EMIT_EXE ? -1 : last_checked_size(function),
        .segment_count = *segment_count,
    };
    choose_roots(&f);
    find_siblings(&f);
    emit_function(&f);
    finish_schedule(&f);
    *segment_count = f.segment_count;
    arena_free(&arena);
}

void fuse_program(Program *program, int *segment_counts) {
    Arena *arena = program->ctx->arena;
    program->plan = NEW(arena, Plan);
    for (Device device = 0; device < DEVICE_END; device++)
        program->plan->constants[device].arena = arena;
    Sharing sharing = {program, {.arena = arena}, {.arena = arena}, {.arena = arena}};
    for (int i = 0; i < program->functions.count; i++)
        fuse_function(&sharing, program->functions.items[i], &segment_counts[i]);
}

void fuse_kernels(Program *program) {
    fuse_program(program, segments_for_budget(program));
    program->stage = STAGE_SCHEDULED;
}
