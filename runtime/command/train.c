/*
 * `train`. Steps are submitted ahead of their results. Before anything is validated or saved, all
 * of them are collected, so no file ever holds weights from after a step that failed. Of several
 * ranks, the leader alone validates, prints and writes.
 */
#include <inttypes.h>

#include "runtime/command/log.h"
#include "runtime/command/progress.h"
#include "runtime/command/ranks.h"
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
    int64_t step_batches; /* those accumulated, on all ranks */
    bool is_leader;
    int64_t milestone; /* the last step that is followed by a validation or a checkpoint */
    const MlrtEntry *batch_entry;
    const MlrtEntry *update; /* NULL if `batch_entry` makes the whole step */
    MlrtScalars scalars;     /* of the step that is being collected */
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
        mlrt_warn(run->command,
                  mlrt_phrase("ignoring --seed: the checkpoint goes on with its own, %" PRIu64,
                              (uint64_t)position->seed)
                      .text);
    if (position->epoch_batches && position->epoch_batches != run->dataset.batches)
        mlrt_warn(run->command,
                  mlrt_phrase("the checkpoint was made on other data: an epoch had %" PRId64
                              " batches, and now has %" PRId64,
                              position->epoch_batches, run->dataset.batches)
                      .text);
    position->epoch_batches = run->dataset.batches;
    position->shuffles |= arguments->shuffle;
    if (arguments->accumulate > 0)
        position->accumulate = arguments->accumulate;
    if (arguments->lr_scale >= 0)
        position->lr_scale = arguments->lr_scale;
    position->ranks = run->command->place.count;
    run->step_batches = position->accumulate * position->ranks;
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
    run->total_steps = position->step + mlrt_ceil_div(batches - position->batch, run->step_batches);
    return true;
}

static bool validates(const Run *run) {
    return run->is_leader && run->arguments->validate.count > 0;
}

static bool start_engine(Run *run, MlrtPosition position) {
    run->position = position;
    apply_settings(run);
    const MlrtModel *model = run->command->model;
    bool accumulates = run->position.accumulate > 1;
    run->batch_entry = mlrt_entry(model, accumulates ? MLRT_ENTRY_ACCUMULATE : MLRT_ENTRY_TRAIN);
    if (!run->batch_entry)
        return mlrt_fail(&run->command->error,
                         "--accumulate needs the default step, and the model has a `train_step`\n"
                         "help: loop over parts of the batch there, with a `backward()` for each");
    run->update = accumulates ? mlrt_entry(model, MLRT_ENTRY_UPDATE) : NULL;
    MlrtSettings settings = {.trains = true, .accumulates = accumulates, .infers = validates(run)};
    bool is_started =
        mlrt_create_scalars(&run->scalars, &run->command->arena, run->batch_entry, run->update) &&
        mlrt_start_engine(run->command, settings);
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
    bool is_restored =
        mlrt_map_file(&arena, run->arguments->resume, &file) &&
        mlrt_parse_checkpoint(&arena, &file, command->model, command->place, &checkpoint) &&
        start_engine(run, checkpoint.position) && mlrt_restore_checkpoint(run->engine, &checkpoint);
    mlrt_arena_free(&arena);
    return is_restored;
}

/* All that a rank can do to start on its own. */
static bool prepare(Run *run) {
    MlrtCommand *command = run->command;
    const MlrtArguments *arguments = run->arguments;
    const MlrtPosition *position = &run->position;
    if (!mlrt_verb_entry(command, MLRT_TRAIN))
        return mlrt_fail(&command->error, MLRT_CANNOT_TRAIN);
    if ((run->is_leader && !check_outputs(command)) ||
        !mlrt_open_dataset(&run->dataset, command, &arguments->data, MLRT_TRAIN) ||
        !mlrt_report_short_batch(&run->dataset) ||
        (validates(run) &&
         !mlrt_open_evaluation(&run->validation, command, &arguments->validate)) ||
        !start_model(run) || !mlrt_remember_nonfinite(run->engine) || !count_steps(run) ||
        (position->shuffles && !mlrt_shuffle_dataset(&run->dataset, (uint64_t)position->seed)))
        return false;
    run->engine->control.total_steps = run->total_steps;
    run->engine->control.lr_scale = position->lr_scale;
    run->engine->control.gradient_scale = 1.0 / (double)run->step_batches;
    int64_t steps = MIN(run->total_steps - position->step, run->dataset.batches + 1);
    return mlrt_keep_dataset(&run->dataset, steps * run->step_batches) &&
           (!validates(run) || mlrt_keep_dataset(&run->validation.dataset, INT64_MAX));
}

static bool agree_on_plan(Run *run) {
    const MlrtArguments *arguments = run->arguments;
    const int64_t plan[] = {run->total_steps, arguments->every, arguments->checkpoint != NULL,
                            arguments->validate.count > 0, arguments->save_best != NULL};
    MlrtFact fact;
    mlrt_start_fact(&fact, "the size of its data");
    MLRT_CHECKSUM_VALUE(&fact.checksum, run->dataset.rows);
    if (!mlrt_agree_on(run->command, &fact))
        return false;
    mlrt_start_fact(&fact, "its options or its checkpoint");
    MLRT_CHECKSUM_VALUE(&fact.checksum, plan);
    MLRT_CHECKSUM_VALUE(&fact.checksum, run->position);
    return mlrt_agree_on(run->command, &fact);
}

static bool start(Run *run) {
    MlrtCommand *command = run->command;
    prepare(run);
    if (!agree_on_plan(run) || !mlrt_join_ranks(command))
        return false;
    run->progress = mlrt_start_progress(run->position.step, run->total_steps);
    mlrt_open_log(&run->log, &command->arena, run->is_leader ? run->arguments->log : NULL,
                  run->position.step);
    return mlrt_agree(command, NULL);
}

/* Takes the oldest call's scalars. At the end of a step, they are merged over the ranks. */
static const MlrtCall *collect_call(Run *run) {
    MlrtEngine *engine = run->engine;
    const MlrtCall *call = mlrt_collect(engine);
    int64_t index = mlrt_faulty_index(engine, call), flags = call->entry->flags;
    /* Then other ranks wait inside a step that this one could not run, and cannot agree. */
    bool is_broken = engine->error->failed && !mlrt_has_fault(engine, call);
    mlrt_add_scalars(&run->scalars, call);
    if (!mlrt_check_loss(engine, flags & MLRT_RUNS_BACKWARD ? call->scalars[0] : 0)) {
        MlrtBatch batch = mlrt_batch_at(&run->dataset, call->control->batch);
        if (!is_broken)
            mlrt_blame_batch(&run->dataset, &batch, index);
        mlrt_error_prepend(engine->error, "step %" PRId64 ": ", call->control->step + 1);
    }
    MlrtScalars *merged = flags & MLRT_ENDS_STEP ? &run->scalars : NULL;
    return !is_broken && mlrt_agree(run->command, merged) ? call : NULL;
}

static bool collect(Run *run) {
    const MlrtCall *call = collect_call(run);
    if (!call || !(call->entry->flags & MLRT_ENDS_STEP))
        return call != NULL;
    int64_t step = call->control->step + 1;
    mlrt_finish_scalars(&run->scalars, run->command->place.count);
    if (run->is_leader)
        mlrt_advance_progress(&run->progress, run->scalars.items[0].value);
    mlrt_log_step(&run->log, step, call->control->epoch + 1, &run->scalars);
    mlrt_clear_scalars(&run->scalars);
    /* A milestone's line stays open for its validation. */
    return step == run->milestone || mlrt_end_log_line(&run->log);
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
    MlrtControl *control = &run->engine->control;
    MlrtPosition *position = &run->position;
    control->step = position->step++;
    control->epoch = position->batch / run->dataset.batches;
    for (int64_t i = 0; i < position->accumulate; i++, position->batch += position->ranks) {
        control->batch = position->batch + run->command->place.rank;
        MlrtBatch batch = mlrt_batch_at(&run->dataset, control->batch);
        const void *const *inputs = mlrt_batch_inputs(&run->dataset, &batch);
        if (!inputs || !submit(run, run->batch_entry, inputs))
            return false;
    }
    return !run->update || submit(run, run->update, NULL);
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
    return batch % run->dataset.batches < run->step_batches;
}

/* A signal cuts it short, which is no failure. */
static bool validate(Run *run) {
    MlrtError *error = &run->command->error;
    if (!validates(run))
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

static bool write_checkpoint(Run *run, const MlrtRankValue *others) {
    if (!mlrt_check_not_spoiled(run->engine))
        return mlrt_error_prepend(&run->command->error, "step %" PRId64 ": ", run->position.step);
    return mlrt_sync_log(&run->log) &&
           mlrt_write_checkpoint(run->engine, run->arguments->checkpoint, &run->position, others);
}

static bool keep_checkpoint(Run *run) {
    if (!run->arguments->checkpoint) {
        mlrt_end_log_line(&run->log);
        return mlrt_agree(run->command, NULL);
    }
    MlrtArena arena = {.error = &run->command->error};
    MlrtRankValue *others;
    bool is_gathered = mlrt_gather_private(run->command, &arena, &others);
    if (is_gathered && run->is_leader)
        write_checkpoint(run, others);
    mlrt_arena_free(&arena);
    return is_gathered && mlrt_agree(run->command, NULL);
}

/* A failure to validate shows when the ranks agree, before any checkpoint is written. */
static bool pass_milestone(Run *run) {
    validate(run);
    return keep_checkpoint(run);
}

static bool train(Run *run) {
    MlrtPosition *position = &run->position;
    if (position->step >= run->total_steps)
        return pass_milestone(run);
    /* A signal may have cut short the validation that belongs to this checkpoint. */
    if (position->step > 0 && run->arguments->save_best &&
        is_milestone(run, position->step, position->batch) && !validate(run))
        return false;
    while (position->step < run->total_steps && !run->command->signal) {
        if (is_milestone(run, position->step + 1, position->batch + run->step_batches))
            run->milestone = position->step + 1;
        if (!submit_step(run))
            return false;
        if (position->step == run->milestone && !(collect_all(run) && pass_milestone(run)))
            return false;
    }
    return collect_all(run) && (position->step == run->milestone || keep_checkpoint(run));
}

static bool save(Run *run) {
    const MlrtArguments *arguments = run->arguments;
    if (run->command->signal) {
        mlrt_note(run->command, "interrupted after step %" PRId64 "%s%s", run->position.step,
                  arguments->checkpoint ? "; to go on, add --resume " : "",
                  arguments->checkpoint ? arguments->checkpoint : "");
        return false;
    }
    if (!arguments->save || !run->is_leader)
        return true;
    return mlrt_write_weights(run->engine, arguments->save);
}

bool mlrt_train_command(MlrtCommand *command) {
    Run run = {.command = command,
               .arguments = &command->arguments,
               .is_leader = mlrt_is_leader(command),
               .milestone = -1};
    bool is_trained = start(&run) && train(&run);
    if (is_trained) {
        command->is_awaited = false;
        mlrt_finish_progress(&run.progress);
    }
    mlrt_clear_progress(&run.progress);
    return mlrt_close_log(&run.log) && is_trained && save(&run);
}
