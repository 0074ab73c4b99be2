/*
 * `train`: the loop of steps. Before anything is validated or saved, all steps are collected, so no
 * file ever holds weights from after one that failed.
 */
#include <inttypes.h>

#include "runtime/command/run.h"

/* Whether validations and checkpoints fall on `step`, which ends with `batch` batches done. */
static bool is_regular_milestone(const MlrtRun *run, int64_t step, int64_t batch) {
    if (run->arguments->every > 0)
        return step % run->arguments->every == 0;
    return batch % run->dataset.batches < run->step_batches;
}

static bool is_milestone(const MlrtRun *run, int64_t step, int64_t batch) {
    return (run->arguments->checkpoint || run->arguments->validate.count) &&
           (step == run->total_steps || is_regular_milestone(run, step, batch));
}

static bool validate(MlrtRun *run) {
    return mlrt_validate_run(run,
                             is_regular_milestone(run, run->position.step, run->position.batch));
}

static bool pass_milestone(MlrtRun *run) {
    bool is_validated = validate(run);
    mlrt_end_log_line(&run->log);
    return is_validated && (!run->arguments->checkpoint || mlrt_checkpoint_run(run));
}

static bool finish_resumed_run(MlrtRun *run) {
    const MlrtArguments *arguments = run->arguments;
    if (arguments->resume && run->position.step > 0)
        mlrt_note(run->command,
                  "nothing is left to do: %s is at step %" PRId64
                  ", and this run ends at step %" PRId64
                  "; --steps and --epochs count from the very start",
                  arguments->resume, run->position.step, MAX(run->total_steps, 0));
    return pass_milestone(run);
}

static bool is_over(const MlrtRun *run) {
    return run->position.step >= run->total_steps || run->command->signal ||
           mlrt_is_out_of_patience(run);
}

static bool train(MlrtRun *run) {
    MlrtPosition *position = &run->position;
    if (position->step >= run->total_steps)
        return finish_resumed_run(run);
    /* A signal may have cut short the validation that belongs to this checkpoint. */
    if (position->step > MAX(position->validations.step, 0) &&
        is_milestone(run, position->step, position->batch) && !validate(run))
        return false;
    while (!is_over(run)) {
        if (is_milestone(run, position->step + 1, position->batch + run->step_batches))
            run->milestone = position->step + 1;
        if (!mlrt_submit_step(run) ||
            (position->step == run->milestone &&
             !(mlrt_collect_steps(run) && pass_milestone(run))) ||
            !mlrt_prepare_rescue(run))
            return false;
    }
    return mlrt_collect_steps(run);
}

static bool save(MlrtRun *run) {
    MlrtCommand *command = run->command;
    const MlrtArguments *arguments = run->arguments;
    mlrt_finish_progress(&run->progress);
    if (mlrt_is_out_of_patience(run))
        mlrt_note(command,
                  "--patience ends the run at step %" PRId64 ", after %" PRId64
                  " validation%s with no gain",
                  run->position.step, run->position.validations.misses,
                  mlrt_plural(run->position.validations.misses, "s"));
    if (run->is_leader && arguments->save)
        mlrt_write_weights(command->engine, arguments->save);
    if (run->is_leader && arguments->save_trainable && !command->error.failed)
        mlrt_write_trainable(command->engine, arguments->save_trainable);
    return mlrt_agree(command, NULL);
}

static bool run_to_end(MlrtRun *run) {
    MlrtCommand *command = run->command;
    bool is_trained = train(run) && !command->signal;
    mlrt_close_log(&run->log);
    if (!is_trained || !save(run)) {
        mlrt_clear_progress(&run->progress);
        if (run->log.error.failed && !command->error.failed)
            mlrt_warn(command, run->log.error.message);
        mlrt_rescue_run(run);
        return false;
    }
    command->is_awaited = false;
    mlrt_forget_rescue(run);
    if (run->log.error.failed)
        command->error = run->log.error;
    return !command->error.failed;
}

bool mlrt_train_command(MlrtCommand *command) {
    MlrtRun run = {.command = command,
                   .arguments = &command->arguments,
                   .is_leader = mlrt_is_leader(command),
                   .milestone = -1};
    mlrt_survive_closed_pipes();
    bool is_done = mlrt_start_run(&run) && run_to_end(&run);
    mlrt_close_log(&run.log);
    mlrt_release_outputs(&run);
    return is_done;
}
