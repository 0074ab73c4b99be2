/*
 * `train`. Steps are submitted ahead of their results. Before anything is validated or saved, all
 * of them are collected, so no file ever holds weights from after a step that failed.
 */
#include <inttypes.h>

#include "runtime/checkpoint.h"
#include "runtime/command/log.h"
#include "runtime/command/progress.h"
#include "runtime/command/sources.h"
#include "runtime/files/output.h"

typedef struct {
    MlrtCommand *command;
    const MlrtArguments *arguments;
    MlrtEngine *engine;
    MlrtDataset dataset;
    MlrtEvaluation validation;
    MlrtPosition position; /* after the steps that are submitted */
    int64_t total_steps;
    int64_t milestone; /* the last step that is followed by a validation or a checkpoint */
    double loss_sum;   /* over the batches of the step that is being collected */
    MlrtLog log;
    MlrtProgress progress;
} Run;

static int64_t stored_bytes(const MlrtModel *model, bool is_checkpoint) {
    int64_t bytes = 0;
    for (const MlrtGlobal *global = model->globals; global < model->globals + model->global_count;
         global++)
        if (is_checkpoint || mlrt_is_weight(global))
            bytes +=
                mlrt_tensor_bytes(&global->tensor) * (is_checkpoint ? 1 : 1 + global->alias_count);
    return bytes;
}

/* Finds an output that cannot be written, or that would destroy another file of the run. */
static bool check_outputs(MlrtCommand *command) {
    const MlrtArguments *arguments = &command->arguments;
    int64_t weights_bytes = stored_bytes(command->model, false);
    const struct {
        const char *option, *path;
        int64_t bytes;
    } outputs[] = {
        {"--checkpoint", arguments->checkpoint, stored_bytes(command->model, true)},
        {"--save", arguments->save, weights_bytes},
        {"--save-best", arguments->save_best, weights_bytes},
        {"--log", arguments->log, -1},
    };
    for (int i = 0; i < MLRT_COUNT_OF(outputs) && !command->error.failed; i++) {
        const char *option = outputs[i].option, *path = outputs[i].path;
        if (!path || !mlrt_check_not_data(command, option, path))
            continue;
        for (int j = 0; j < i; j++)
            if (outputs[j].path && mlrt_is_same_file(outputs[j].path, path))
                mlrt_fail(&command->error, "%s and %s name one file, %s", outputs[j].option, option,
                          path);
        if (path != arguments->checkpoint && arguments->resume &&
            mlrt_is_same_file(arguments->resume, path))
            mlrt_fail(&command->error, "%s would overwrite the checkpoint in %s", option, path);
        if (path == arguments->log)
            mlrt_check_not_weights(command, option, path);
        else
            mlrt_output_check(path, outputs[i].bytes, &command->error);
    }
    return !command->error.failed;
}

/* A checkpoint's settings hold unless the command line gives others. */
static void apply_settings(Run *run) {
    const MlrtArguments *arguments = run->arguments;
    MlrtPosition *position = &run->position;
    if (arguments->seed.is_given && (int64_t)arguments->seed.value != position->seed)
        mlrt_warn(mlrt_phrase("ignoring --seed: the checkpoint goes on with its own, %" PRIu64,
                              (uint64_t)position->seed)
                      .text);
    if (position->epoch_batches && position->epoch_batches != run->dataset.batches)
        mlrt_warn(mlrt_phrase("the checkpoint was made on other data: an epoch had %" PRId64
                              " batches, and now has %" PRId64,
                              position->epoch_batches, run->dataset.batches)
                      .text);
    position->epoch_batches = run->dataset.batches;
    position->shuffles |= arguments->shuffle;
    if (arguments->accumulate > 0)
        position->accumulate = arguments->accumulate;
    if (arguments->lr_scale >= 0)
        position->lr_scale = arguments->lr_scale;
}

static bool count_steps(Run *run) {
    const MlrtPosition *position = &run->position;
    int64_t epochs = run->arguments->epochs < 0 ? 1 : run->arguments->epochs, batches;
    if (run->arguments->steps >= 0) {
        run->total_steps = run->arguments->steps;
        return true;
    }
    if (__builtin_mul_overflow(epochs, run->dataset.batches, &batches) || batches > INT64_MAX / 64)
        return mlrt_fail(&run->command->error, "%" PRId64 " epochs are too many steps", epochs);
    run->total_steps =
        position->step + mlrt_ceil_div(batches - position->batch, position->accumulate);
    return true;
}

static bool start_engine(Run *run, MlrtPosition position) {
    run->position = position;
    apply_settings(run);
    MlrtSettings settings = {.trains = true,
                             .accumulates = run->position.accumulate > 1,
                             .infers = run->arguments->validate.count > 0};
    bool is_started = mlrt_start_engine(run->command, settings);
    run->engine = run->command->engine;
    return is_started;
}

static bool start_model(Run *run) {
    MlrtCommand *command = run->command;
    if (!run->arguments->resume)
        return start_engine(run, mlrt_first_position(run->arguments->seed.value)) &&
               mlrt_start_model(command);
    MlrtArena arena = {.error = &command->error};
    MlrtFile file;
    MlrtCheckpoint checkpoint;
    bool is_restored = mlrt_map_file(&arena, run->arguments->resume, &file) &&
                       mlrt_parse_checkpoint(&arena, &file, command->model, &checkpoint) &&
                       start_engine(run, checkpoint.position) &&
                       mlrt_restore_checkpoint(run->engine, &checkpoint);
    mlrt_arena_free(&arena);
    return is_restored;
}

static bool start(Run *run) {
    MlrtCommand *command = run->command;
    const MlrtArguments *arguments = run->arguments;
    const MlrtPosition *position = &run->position;
    bool validates = arguments->validate.count > 0;
    if (!command->model->train.driver)
        return mlrt_fail(&command->error, MLRT_CANNOT_TRAIN);
    if (!check_outputs(command) ||
        !mlrt_open_dataset(&run->dataset, command, &arguments->data, MLRT_TRAIN) ||
        !mlrt_report_short_batch(&run->dataset) ||
        (validates && !mlrt_open_evaluation(&run->validation, command, &arguments->validate)) ||
        !start_model(run) || !count_steps(run) ||
        (position->shuffles && !mlrt_shuffle_dataset(&run->dataset, (uint64_t)position->seed)))
        return false;
    mlrt_keep_dataset(&run->dataset, (run->total_steps - position->step) * position->accumulate);
    if (validates)
        mlrt_keep_dataset(&run->validation.dataset, INT64_MAX);
    run->engine->control.total_steps = run->total_steps;
    run->engine->control.lr_scale = position->lr_scale;
    run->engine->control.gradient_scale = 1.0 / (double)position->accumulate;
    run->progress = mlrt_start_progress(position->step, run->total_steps);
    return !command->error.failed &&
           mlrt_open_log(&run->log, &command->arena, arguments->log, position->step);
}

static bool collect(Run *run) {
    MlrtEngine *engine = run->engine;
    const MlrtCall *call = mlrt_collect(engine);
    const MlrtControl *control = call->control;
    bool has_loss = call->entry != &engine->model->update;
    if (engine->error->failed || (has_loss && !mlrt_check_loss(engine, call->scalars[0]))) {
        MlrtBatch batch = mlrt_training_batch(&run->dataset, control->batch);
        mlrt_blame_batch(&run->dataset, &batch, mlrt_faulty_index(engine, call));
        return mlrt_error_prepend(engine->error, "step %" PRId64 ": ", control->step + 1);
    }
    if (has_loss)
        run->loss_sum += call->scalars[0];
    if (call->entry == &engine->model->accumulate)
        return true;
    double loss = run->loss_sum / (double)run->position.accumulate;
    run->loss_sum = 0;
    mlrt_advance_progress(&run->progress, loss);
    mlrt_log_step(&run->log, control->step + 1, control->epoch + 1, loss);
    /* A milestone's line stays open for its validation. */
    return control->step + 1 == run->milestone || mlrt_end_log_line(&run->log);
}

static bool submit(Run *run, const MlrtEntry *entry, const void *const *inputs) {
    mlrt_submit(run->engine, entry, inputs);
    return !(mlrt_is_full(run->engine) || run->engine->error->failed) || collect(run);
}

static bool collect_all(Run *run) {
    while (mlrt_has_pending(run->engine))
        if (!collect(run))
            return false;
    return true;
}

static bool submit_step(Run *run) {
    const MlrtModel *model = run->engine->model;
    MlrtControl *control = &run->engine->control;
    MlrtPosition *position = &run->position;
    bool accumulates = position->accumulate > 1;
    control->step = position->step++;
    for (int64_t i = 0; i < position->accumulate; i++) {
        control->batch = position->batch++;
        MlrtBatch batch = mlrt_training_batch(&run->dataset, control->batch);
        if (i == 0)
            control->epoch = batch.epoch;
        const void *const *inputs = mlrt_batch_inputs(&run->dataset, &batch);
        if (!inputs || !submit(run, accumulates ? &model->accumulate : &model->train, inputs))
            return false;
    }
    return !accumulates || submit(run, &model->update, NULL);
}

/* Whether a validation and a checkpoint come after `step`, which ends with `batch` batches done. */
static bool is_milestone(const Run *run, int64_t step, int64_t batch) {
    const MlrtArguments *arguments = run->arguments;
    if (!arguments->checkpoint && !arguments->validate.count)
        return false;
    if (step == run->total_steps)
        return true;
    if (arguments->every > 0)
        return step % arguments->every == 0;
    return batch % run->dataset.batches < run->position.accumulate;
}

/* A signal cuts it short, which is no failure. */
static bool validate(Run *run) {
    MlrtError *error = &run->command->error;
    if (!run->arguments->validate.count)
        return true;
    if (!mlrt_validate(&run->validation))
        return !error->failed ||
               mlrt_error_prepend(error, "validation after step %" PRId64 ": ", run->position.step);
    double loss = run->validation.means[0];
    bool is_best = run->arguments->save_best && loss < run->position.best_loss;
    mlrt_log_validation(&run->log, &run->validation);
    mlrt_clear_progress(&run->progress);
    fprintf(stderr, "step %" PRId64 "  validation: ", run->position.step);
    mlrt_print_means(stderr, &run->validation);
    fputs(is_best ? "  (best)\n" : "\n", stderr);
    if (!is_best)
        return true;
    run->position.best_loss = loss;
    return mlrt_write_weights(run->engine, run->arguments->save_best);
}

static bool write_checkpoint(Run *run) {
    if (!run->arguments->checkpoint)
        return mlrt_end_log_line(&run->log);
    /* A finite loss can have a gradient that is not, and only the next loss would show it. */
    const MlrtGlobal *spoiled = mlrt_find_nan(run->engine);
    if (spoiled)
        return mlrt_fail(&run->command->error,
                         "step %" PRId64 ": `%s` has become NaN, so no checkpoint is written",
                         run->position.step, spoiled->tensor.name);
    return mlrt_sync_log(&run->log) &&
           mlrt_write_checkpoint(run->engine, run->arguments->checkpoint, &run->position);
}

static bool train(Run *run) {
    MlrtPosition *position = &run->position;
    if (position->step >= run->total_steps)
        return validate(run) && write_checkpoint(run);
    /* A signal may have cut short the validation that belongs to this checkpoint. */
    if (position->step > 0 && run->arguments->save_best &&
        is_milestone(run, position->step, position->batch) && !validate(run))
        return false;
    while (position->step < run->total_steps && !mlrt_interruption()) {
        if (is_milestone(run, position->step + 1, position->batch + position->accumulate))
            run->milestone = position->step + 1;
        if (!submit_step(run))
            return false;
        if (position->step == run->milestone &&
            !(collect_all(run) && validate(run) && write_checkpoint(run)))
            return false;
    }
    return collect_all(run) && (position->step == run->milestone || write_checkpoint(run));
}

static bool save(Run *run) {
    const MlrtArguments *arguments = run->arguments;
    if (mlrt_interruption()) {
        mlrt_note("interrupted after step %" PRId64 "%s%s", run->position.step,
                  arguments->checkpoint ? "; to go on, add --resume " : "",
                  arguments->checkpoint ? arguments->checkpoint : "");
        return false;
    }
    if (!arguments->save)
        return true;
    const MlrtGlobal *spoiled = mlrt_find_nan(run->engine);
    if (spoiled)
        mlrt_warn(mlrt_phrase("`%s` holds NaN", spoiled->tensor.name).text);
    return mlrt_write_weights(run->engine, arguments->save);
}

bool mlrt_train_command(MlrtCommand *command) {
    Run run = {.command = command, .arguments = &command->arguments, .milestone = -1};
    bool is_trained = start(&run) && train(&run);
    if (is_trained)
        mlrt_finish_progress(&run.progress);
    mlrt_clear_progress(&run.progress);
    return mlrt_close_log(&run.log) && is_trained && save(&run);
}
