/* Steps are submitted ahead of their results, which are collected in order. */
#include <inttypes.h>

#include "runtime/command/cuts.h"
#include "runtime/command/run.h"

/* Takes the oldest call's scalars. At the end of a step, they are merged over the ranks. */
static const MlrtCall *collect_call(MlrtRun *run) {
    MlrtEngine *engine = run->command->engine;
    const MlrtCall *call = mlrt_collect(engine);
    int64_t flags = call->entry->flags;
    /* Then other ranks wait inside a step that this one could not run, and cannot agree. */
    run->is_broken = engine->error->failed && !mlrt_has_fault(engine, call);
    mlrt_add_scalars(&run->scalars, call);
    if (!mlrt_check_loss(engine, flags & MLRT_RUNS_BACKWARD ? call->scalars[0] : 0)) {
        MlrtBatch batch = mlrt_batch_at(&run->dataset, call->control->batch);
        if (!run->is_broken)
            mlrt_blame_batch(&run->dataset, &batch, mlrt_faulty_index(engine, call));
        mlrt_error_prepend(engine->error, "step %" PRId64 ": ", call->control->step + 1);
    }
    MlrtScalars *merged = flags & MLRT_ENDS_STEP ? &run->scalars : NULL;
    if (!run->is_broken && mlrt_agree(run->command, merged))
        return call;
    run->has_bad_step = true;
    return NULL;
}

static bool collect(MlrtRun *run) {
    const MlrtCall *call = collect_call(run);
    if (!call || !(call->entry->flags & MLRT_ENDS_STEP))
        return call != NULL;
    mlrt_finish_scalars(&run->scalars, run->command->place.count);
    run->good_steps = call->control->step + 1;
    run->position.loss = run->scalars.items[0].value;
    if (run->is_leader && !run->command->is_quiet)
        mlrt_advance_progress(&run->progress, run->position.loss);
    mlrt_log_step(&run->log, run->command->engine, call->control, &run->scalars);
    mlrt_clear_scalars(&run->scalars);
    /* A milestone's line stays open for its validation. */
    if (run->good_steps != run->milestone)
        mlrt_end_log_line(&run->log);
    return true;
}

bool mlrt_collect_steps(MlrtRun *run) {
    while (mlrt_has_pending(run->command->engine))
        if (!collect(run))
            return false;
    return true;
}

static bool submit(MlrtRun *run, const MlrtEntry *entry, const void *const *inputs) {
    MlrtEngine *engine = run->command->engine;
    mlrt_submit(engine, entry, inputs);
    return !(mlrt_is_full(engine) || engine->error->failed) || collect(run);
}

/* The data's entry points are those of whole steps, and give the sizes to one that accumulates. */
static bool submit_batch(MlrtRun *run, const MlrtBatch *batch, const void *const *inputs) {
    const MlrtModel *model = run->command->model;
    MlrtSizes sizes = mlrt_usual_sizes(model, batch->entry);
    run->command->engine->sizes = &sizes;
    bool is_good = submit(run, mlrt_variant_at(model, run->batch_entry, &sizes), inputs);
    run->command->engine->sizes = NULL;
    return is_good;
}

/* After the ranks have agreed not to go on: ends the steps that were under way. Always false. */
static bool stop_between_batches(MlrtRun *run, bool is_within_step) {
    MlrtCommand *command = run->command;
    MlrtError cause = mlrt_suspend_failure(command);
    if (!mlrt_collect_steps(run))
        return false;
    run->has_bad_step = is_within_step && (run->batch_entry->flags & MLRT_WRITES_WEIGHTS ||
                                           mlrt_first_state(command->model));
    return mlrt_resume_failure(command, &cause);
}

/* NULL on all ranks if one has none, or if the log has failed. Then no step has seen it. */
static const void *const *take_batch(MlrtRun *run, const MlrtBatch *batch, bool starts_step) {
    MlrtCommand *command = run->command;
    const void *const *inputs = mlrt_batch_inputs(&run->dataset, batch);
    mlrt_check_uncut(&run->dataset);
    if (starts_step && mlrt_log_is_open(&run->log) && run->log.error.failed &&
        !command->error.failed)
        command->error = run->log.error;
    return mlrt_agree(command, NULL) ? inputs : NULL;
}

bool mlrt_submit_step(MlrtRun *run) {
    MlrtControl *control = &run->command->engine->control;
    MlrtPosition *position = &run->position;
    control->step = position->step;
    control->epoch = position->batch / run->dataset.batches;
    for (int64_t i = 0; i < position->accumulate; i++) {
        control->batch = position->batch + i * position->ranks + run->command->place.rank;
        MlrtBatch batch = mlrt_batch_at(&run->dataset, control->batch);
        const void *const *inputs = take_batch(run, &batch, i == 0);
        if (!inputs)
            return stop_between_batches(run, i > 0);
        if (!submit_batch(run, &batch, inputs))
            return false;
    }
    position->step++;
    position->batch += run->step_batches;
    return !run->update || submit(run, run->update, NULL);
}
