/* The files that a run writes are checked before its first step, and replace no other run's. */
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "runtime/command/run.h"
#include "runtime/command/sources.h"
#include "runtime/files/output.h"

/* In a file's header, for a tensor's type, shape and place; and for the rest of the file. */
enum { ENTRY_BYTES = 80, WEIGHTS_BYTES = 128, CHECKPOINT_BYTES = 1536 };

typedef enum { CHECKPOINT, WEIGHTS, TRAINABLE, LOG } Contents;

typedef struct {
    const char *option, *path;
    Contents contents;
    /* How many need room at once: a file that is rewritten stays until its successor is whole. */
    int copies;
} Output;

static int64_t file_bytes(const MlrtModel *model, Contents contents) {
    int64_t bytes = contents == CHECKPOINT ? CHECKPOINT_BYTES : WEIGHTS_BYTES;
    for (const MlrtGlobal *global = model->globals; global < model->globals + model->global_count;
         global++) {
        if (contents != CHECKPOINT &&
            !(contents == WEIGHTS ? mlrt_is_weight(global) : global->changes_in_training))
            continue;
        for (int64_t i = 0; i <= (contents == CHECKPOINT ? 0 : global->alias_count); i++)
            bytes += mlrt_tensor_bytes(&global->tensor) + ENTRY_BYTES +
                     (int64_t)strlen(mlrt_global_name(global, i));
    }
    return bytes;
}

/* What --save-trainable writes is of no use without the weights that it leaves out. */
static bool check_not_frozen_weights(MlrtCommand *command, const char *option, const char *path) {
    if (access(path, F_OK) != 0)
        return true;
    const MlrtModel *model = command->model;
    MlrtError ignored = {0}; /* wrong weights are reported when they load */
    MlrtArena arena = {.error = &ignored};
    const MlrtArray **arrays =
        mlrt_match_weights(&arena, model, &command->arguments.weights, &(MlrtStateDicts){0});
    for (int64_t i = 0; arrays && i < model->global_count && !command->error.failed; i++)
        if (arrays[i] && !model->globals[i].changes_in_training &&
            mlrt_is_same_file(arrays[i]->path, path))
            mlrt_fail(&command->error,
                      "%s would overwrite the weights in %s, and leave out the frozen `%s`\n"
                      "help: name another file, or write all the weights with --save",
                      option, path, model->globals[i].tensor.name);
    mlrt_arena_free(&arena);
    return !command->error.failed;
}

static bool check_distinct(MlrtCommand *command, const Output *outputs, int index) {
    const char *option = outputs[index].option, *path = outputs[index].path;
    const char *resumed = command->arguments.resume;
    for (int i = 0; i < index; i++)
        if (outputs[i].path && mlrt_is_same_file(outputs[i].path, path))
            return mlrt_fail(&command->error, "%s and %s name one file, %s", outputs[i].option,
                             option, path);
    if (outputs[index].contents != CHECKPOINT && resumed && mlrt_is_same_file(resumed, path))
        return mlrt_fail(&command->error, "%s would overwrite the checkpoint in %s", option, path);
    return mlrt_check_not_data(command, option, path) &&
           (outputs[index].contents != TRAINABLE ||
            check_not_frozen_weights(command, option, path)) &&
           (outputs[index].contents != LOG || mlrt_check_not_weights(command, option, path));
}

bool mlrt_claim_outputs(MlrtRun *run) {
    MlrtCommand *command = run->command;
    const MlrtArguments *arguments = run->arguments;
    bool rewrites_resumed = arguments->checkpoint && arguments->resume &&
                            mlrt_is_same_file(arguments->checkpoint, arguments->resume);
    const Output outputs[] = {
        {"--checkpoint", arguments->checkpoint, CHECKPOINT, rewrites_resumed ? 1 : 2},
        {"--save", arguments->save, WEIGHTS, 1},
        {"--save-trainable", arguments->save_trainable, TRAINABLE, 1},
        {"--save-best", arguments->save_best, WEIGHTS, 2},
        {"--log", arguments->log, LOG, 0},
    };
    /* All hold their room at once, since they may share a quota. */
    MlrtOutputFile files[2 * MLRT_COUNT_OF(outputs)];
    int count = 0;
    for (int i = 0; i < MLRT_COUNT_OF(outputs) && !command->error.failed; i++) {
        bool is_sound = outputs[i].path && check_distinct(command, outputs, i);
        for (int copy = 0; is_sound && copy < outputs[i].copies; copy++) {
            MlrtOutputFile *file = &files[count++];
            if (mlrt_output_open(file, outputs[i].path, &command->error))
                mlrt_output_reserve(file, file_bytes(command->model, outputs[i].contents));
        }
    }
    while (count > 0)
        mlrt_output_drop(&files[--count]);

    const char *log = arguments->log && !mlrt_log_is_stream(arguments->log) ? arguments->log : NULL;
    const char *locked[MLRT_LOCKED_OUTPUTS] = {arguments->checkpoint, arguments->save_best, log};
    for (int i = 0; i < MLRT_LOCKED_OUTPUTS && !command->error.failed; i++)
        if (locked[i])
            mlrt_lock_output(&run->locks[i], &command->arena, locked[i]);
    return !command->error.failed;
}

void mlrt_release_outputs(MlrtRun *run) {
    for (int i = 0; i < MLRT_LOCKED_OUTPUTS; i++)
        mlrt_unlock_output(&run->locks[i]);
}

bool mlrt_keep_earlier(MlrtRun *run, const char *path) {
    MlrtCommand *command = run->command;
    const MlrtStrings *weights = &run->arguments->weights.paths;
    int source = 0;
    while (source < weights->count && !mlrt_is_same_file(weights->items[source], path))
        source++;
    const char *old = mlrt_set_aside(&command->arena, path);
    if (!old)
        return !command->error.failed;
    /* A rescue may have to start from those weights again. */
    if (source < weights->count)
        weights->items[source] = old;
    mlrt_note(command, "%s is of %s, and is kept as %s", path,
              run->arguments->resume ? "another run than the one resumed"
                                     : "an earlier run, as there is no --resume",
              old);
    return true;
}

int64_t mlrt_file_checksum(const char *path) {
    MlrtError ignored = {0};
    MlrtArena arena = {.error = &ignored};
    MlrtFile file;
    MlrtChecksum checksum;
    mlrt_checksum_start(&checksum);
    if (mlrt_map_file(&arena, path, &file))
        mlrt_checksum_add(&checksum, file.data, file.bytes);
    mlrt_arena_free(&arena);
    return ignored.failed ? -1 : (int64_t)checksum.value;
}

/* Without the file that goes with it, the best so far must not keep a new one from being written.
 */
static bool open_best(MlrtRun *run, const char *path) {
    MlrtValidations *validations = &run->position.validations;
    int64_t checksum = isfinite(validations->best) ? mlrt_file_checksum(path) : -1;
    if (checksum >= 0 && (validations->best_checksum == checksum || validations->step < 0)) {
        validations->best_checksum = checksum;
        return true;
    }
    validations->best = INFINITY;
    return mlrt_keep_earlier(run, path);
}

static bool open_log(MlrtRun *run, const char *path) {
    return (mlrt_log_is_stream(path) || mlrt_cut_log_back(path, &run->position) ||
            mlrt_keep_earlier(run, path)) &&
           mlrt_open_log(&run->log, &run->command->arena, path);
}

bool mlrt_open_outputs(MlrtRun *run) {
    const MlrtArguments *arguments = run->arguments;
    const char *checkpoint = arguments->checkpoint, *resumed = arguments->resume;
    MlrtArena *arena = &run->command->arena;
    return mlrt_create_rates(&run->log.rates, arena, run->command->model) &&
           (!arguments->tensorboard ||
            mlrt_open_events(&run->log.events, arena, arguments->tensorboard,
                             run->position.step + 1)) &&
           (!arguments->log || open_log(run, arguments->log)) &&
           (!arguments->save_best || open_best(run, arguments->save_best)) &&
           (!checkpoint || (resumed && mlrt_is_same_file(resumed, checkpoint)) ||
            mlrt_keep_earlier(run, checkpoint));
}
