/* Starts a run of training: its data, its engine, and where it stands. */
#include <inttypes.h>

#include "runtime/command/run.h"

/* A checkpoint's settings hold unless the command line gives others. */
static void apply_settings(MlrtRun *run) {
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
    position->given_sizes = run->command->given_sizes;
    position->sizes = run->command->sizes;
    position->ranks = run->command->place.count;
    run->step_batches = position->accumulate * position->ranks;
}

static bool count_steps(MlrtRun *run) {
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

static bool validates(const MlrtRun *run) {
    return run->is_leader && run->arguments->validate.count > 0;
}

static bool open_data(MlrtRun *run, const MlrtPosition *position) {
    const MlrtArguments *arguments = run->arguments;
    return mlrt_keep_sizes(run->command, position->given_sizes, &position->sizes) &&
           mlrt_open_dataset(&run->dataset, run->command, &arguments->data, MLRT_TRAIN) &&
           mlrt_report_short_batch(&run->dataset) &&
           (!validates(run) ||
            mlrt_open_evaluation(&run->validation, run->command, &arguments->validate));
}

static bool start_engine(MlrtRun *run, MlrtPosition position) {
    bool is_restart = run->dataset.tables != NULL;
    if (!is_restart && !open_data(run, &position))
        return false;
    run->position = position;
    run->checkpoint_step = run->good_steps = position.step;
    apply_settings(run);
    const MlrtModel *model = run->command->model;
    /* Ranks may run different variants of the step, so they meet only in the update. */
    bool has_variants = mlrt_next_variant(model, mlrt_entry(model, MLRT_ENTRY_TRAIN));
    bool accumulates = run->position.accumulate > 1 || (run->position.ranks > 1 && has_variants);
    run->batch_entry = mlrt_entry(model, accumulates ? MLRT_ENTRY_ACCUMULATE : MLRT_ENTRY_TRAIN);
    run->update = accumulates ? mlrt_entry(model, MLRT_ENTRY_UPDATE) : NULL;
    if (!run->batch_entry)
        return mlrt_fail(&run->command->error,
                         "--accumulate needs the default step, and the model has a `train_step`\n"
                         "help: loop over parts of the batch there, with a `backward()` for each");
    MlrtSettings settings = {.trains = true, .accumulates = accumulates, .infers = validates(run)};
    return mlrt_create_scalars(&run->scalars, &run->command->arena, run->batch_entry,
                               run->update) &&
           mlrt_start_engine(run->command, settings);
}

static bool start_model(MlrtRun *run) {
    MlrtCommand *command = run->command;
    if (!run->checkpoint)
        return start_engine(run, mlrt_first_position(run->arguments->seed.value)) &&
               mlrt_start_model(command);
    MlrtArena arena = {.error = &command->error};
    MlrtFile file;
    MlrtCheckpoint checkpoint;
    bool is_restored =
        mlrt_map_file(&arena, run->checkpoint, &file) &&
        mlrt_parse_checkpoint(&arena, &file, command->model, command->place, &checkpoint) &&
        start_engine(run, checkpoint.position) &&
        mlrt_restore_checkpoint(command->engine, &checkpoint);
    mlrt_arena_free(&arena);
    return is_restored;
}

static bool prepare_engine(MlrtRun *run) {
    MlrtEngine *engine = run->command->engine;
    engine->control.total_steps = run->total_steps;
    engine->control.lr_scale = run->position.lr_scale;
    engine->control.gradient_scale = 1.0 / (double)run->step_batches;
    int64_t steps = MIN(run->total_steps - run->position.step, run->dataset.batches + 1);
    return mlrt_remember_nonfinite(engine) &&
           mlrt_keep_dataset(&run->dataset, steps * run->step_batches);
}

/* All that a rank can do to start on its own. */
static bool prepare(MlrtRun *run) {
    MlrtCommand *command = run->command;
    const MlrtPosition *position = &run->position;
    if (!mlrt_verb_entry(command, MLRT_TRAIN))
        return mlrt_fail(&command->error, MLRT_CANNOT_TRAIN);
    run->checkpoint = run->arguments->resume;
    return (!run->is_leader || mlrt_claim_outputs(run)) && start_model(run) && count_steps(run) &&
           mlrt_choose_monitor(run) &&
           (!position->shuffles || mlrt_shuffle_dataset(&run->dataset, (uint64_t)position->seed)) &&
           prepare_engine(run) &&
           (!validates(run) || mlrt_keep_dataset(&run->validation.dataset, INT64_MAX));
}

static bool agree_on_plan(MlrtRun *run) {
    const MlrtArguments *arguments = run->arguments;
    const int64_t plan[] = {run->total_steps,
                            arguments->every,
                            arguments->patience,
                            arguments->checkpoint != NULL,
                            arguments->validate.count > 0,
                            arguments->save != NULL,
                            arguments->save_trainable != NULL,
                            arguments->save_best != NULL};
    MlrtFact fact;
    mlrt_start_fact(&fact, "the size of its data");
    MLRT_CHECKSUM_VALUE(&fact.checksum, run->dataset.rows);
    MLRT_CHECKSUM_VALUE(&fact.checksum, run->dataset.batches);
    if (!mlrt_agree_on(run->command, &fact))
        return false;
    mlrt_start_fact(&fact, "its options or its checkpoint");
    MLRT_CHECKSUM_VALUE(&fact.checksum, plan);
    MLRT_CHECKSUM_VALUE(&fact.checksum, run->position);
    return mlrt_agree_on(run->command, &fact);
}

bool mlrt_start_run(MlrtRun *run) {
    MlrtCommand *command = run->command;
    prepare(run);
    if (!agree_on_plan(run) || !mlrt_join_ranks(command))
        return false;
    run->progress = mlrt_start_progress(run->position.step, run->total_steps);
    if (run->is_leader)
        mlrt_open_outputs(run);
    mlrt_follow_leader(command, &run->position.validations, sizeof run->position.validations);
    return mlrt_agree(command, NULL);
}

bool mlrt_restart_run(MlrtRun *run) {
    MlrtCommand *command = run->command;
    MlrtValidations validations = run->position.validations;
    mlrt_engine_destroy(command->engine);
    command->engine = NULL;
    run->has_bad_step = false;
    if (start_model(run))
        prepare_engine(run);
    /* The steps are repeated, and their validations are not. */
    run->position.validations = validations;
    return mlrt_join_ranks(command);
}
