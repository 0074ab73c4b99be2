/*
 * Each call takes the handle's turn, so threads may share it, and then the lock on the weights, so
 * one handle may change them while its clones infer.
 */
#include "runtime/library.h"
#include "runtime/outputs.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/checkpoint.h"
#include "runtime/ports.h"
#include "runtime/turns.h"
#include "runtime/weights.h"

struct MlrtHandle {
    MlrtEngine *engine; /* NULL if it could not be created */
    MlrtTurns turns;
    int generation; /* of the process that has its threads, as `mlrt_hold_forks` counts */
    MlrtError error;
    MlrtPosition position;
    int64_t inferences; /* so that each draws other random numbers */
    bool is_clone;
    MlrtPorts ports;
};

typedef enum { READS, WRITES } Access;

static void lock_weights(const MlrtHandle *handle, Access access) {
    if (access == WRITES)
        pthread_rwlock_wrlock(&handle->engine->shared->lock);
    else
        pthread_rwlock_rdlock(&handle->engine->shared->lock);
}

/* Other handles may change the weights before it has the lock again. */
static void upgrade_lock(const MlrtHandle *handle) {
    pthread_rwlock_unlock(&handle->engine->shared->lock);
    lock_weights(handle, WRITES);
}

static int leave(MlrtHandle *handle) {
    bool has_failed = handle->error.failed;
    pthread_rwlock_unlock(&handle->engine->shared->lock);
    mlrt_end_turn(&handle->turns);
    mlrt_allow_forks();
    return has_failed;
}

/* A forked child has none of its parent's threads, and CUDA does not work there. */
static bool adopt(MlrtHandle *handle, int generation) {
    if (handle->engine->model->gpu)
        return mlrt_fail(&handle->error, "a forked child cannot use its parent's handle on a GPU");
    handle->generation = generation;
    mlrt_pool_forget_workers(handle->engine->pool);
    return mlrt_pool_start_workers(handle->engine->pool, &handle->error);
}

/* Unless it returns false, `leave` must follow. */
static bool enter(MlrtHandle *handle, Access access) {
    if (!handle || !handle->engine)
        return false;
    int generation = mlrt_hold_forks();
    mlrt_take_turn(&handle->turns);
    lock_weights(handle, access);
    handle->error.failed = false;
    if (generation == handle->generation || adopt(handle, generation))
        return true;
    leave(handle);
    return false;
}

static MlrtHandle *new_handle(uint64_t seed, int generation) {
    MlrtHandle *handle = calloc(1, sizeof *handle);
    if (!handle)
        return NULL;
    handle->turns = MLRT_NEW_TURNS;
    handle->generation = generation;
    handle->position = mlrt_first_position(seed);
    return handle;
}

static bool create_engine(MlrtHandle *handle, const MlrtModel *model, MlrtSettings settings,
                          const MlrtEngine *original) {
    handle->engine = mlrt_engine_create(model, settings, original, &handle->error);
    if (!handle->engine)
        return false;
    handle->engine->sizes = &handle->ports.sizes;
    return mlrt_create_ports(&handle->ports, model, &handle->engine->arena);
}

static int finish_creating(MlrtHandle *handle) {
    if (handle->error.failed) {
        mlrt_engine_destroy(handle->engine);
        handle->engine = NULL;
    }
    return handle->error.failed;
}

int mlrt_create(MlrtHandle **result, const MlrtOptions *options, const MlrtModel *model) {
    bool has_options = options && options->size == sizeof *options;
    MlrtSettings settings = {.threads = has_options ? options->threads : 0,
                             .seed = has_options ? options->seed : 0,
                             .infers = true,
                             .trains = mlrt_entry(model, MLRT_ENTRY_TRAIN) != NULL};
    if (!result)
        return 1;
    int generation = mlrt_hold_forks();
    mlrt_allow_forks();
    MlrtHandle *handle = *result = new_handle(settings.seed, generation);
    if (!handle)
        return 1;
    if (options && !has_options)
        mlrt_fail(&handle->error, "the options' `size` must be sizeof(mlower_options)");
    else if (settings.threads < 0 || settings.threads > MLRT_MAX_THREADS)
        mlrt_fail(&handle->error, "`threads` is %d, but must be from 0 to %d", settings.threads,
                  MLRT_MAX_THREADS);
    else if (create_engine(handle, model, settings, NULL) &&
             mlrt_set_weights(handle->engine, &(MlrtWeightSources){0}))
        mlrt_make_initial_values(handle->engine, MLRT_ENTRY_RESET);
    return finish_creating(handle);
}

int mlrt_clone(MlrtHandle **copy, const MlrtHandle *original) {
    if (!copy)
        return 1;
    MlrtHandle *source = (MlrtHandle *)original; /* only its locks and its threads change */
    if (!enter(source, READS)) {
        *copy = calloc(1, sizeof **copy);
        if (*copy)
            mlrt_fail(&(*copy)->error, "cannot clone a model that %s",
                      source && source->engine ? "this process cannot use" : "was not created");
        return 1;
    }
    const MlrtEngine *engine = original->engine;
    MlrtSettings settings = {.threads = engine->settings.threads,
                             .seed = (uint64_t)original->position.seed,
                             .infers = true};
    MlrtHandle *handle = *copy = new_handle(settings.seed, original->generation);
    if (handle) {
        handle->is_clone = true;
        if (create_engine(handle, engine->model, settings, engine))
            mlrt_make_initial_values(handle->engine, MLRT_ENTRY_RESET);
        handle->ports.sizes = original->ports.sizes;
    }
    leave(source);
    return handle ? finish_creating(handle) : 1;
}

void mlrt_destroy(MlrtHandle *handle) {
    if (handle && handle->engine) {
        bool is_inherited = mlrt_hold_forks() != handle->generation;
        if (is_inherited)
            mlrt_pool_forget_workers(handle->engine->pool);
        /* The GPU's memory is the parent's. */
        if (!is_inherited || !handle->engine->model->gpu)
            mlrt_engine_destroy(handle->engine);
        mlrt_allow_forks();
    }
    free(handle);
}

const char *mlrt_error(const MlrtHandle *handle) {
    return handle ? handle->error.message : "there is no handle: out of memory";
}

static bool check_inputs(MlrtHandle *handle, const MlrtEntry *entry, const void *const *inputs) {
    for (const MlrtInput *input = entry->inputs; input < entry->inputs + entry->input_count;
         input++)
        if (!*inputs++ &&
            mlrt_port_bytes(&input->tensor, input->dims, handle->ports.sizes.values) > 0)
            return mlrt_fail(&handle->error, "`%s` is NULL", input->tensor.name);
    return mlrt_check_values(handle->engine);
}

int mlrt_infer(MlrtHandle *handle, const char *name, const void *const *inputs,
               void *const *outputs) {
    if (!enter(handle, READS))
        return 1;
    MlrtEngine *engine = handle->engine;
    const MlrtEntry *entry =
        mlrt_present_variant(&handle->ports, mlrt_inference_named(engine->model, name));
    if (entry->flags & MLRT_WRITES_WEIGHTS || !engine->shared->is_prepared)
        upgrade_lock(handle);
    engine->control.batch = handle->inferences++;
    const MlrtCall *call =
        check_inputs(handle, entry, inputs) ? mlrt_call_into(engine, entry, inputs, outputs) : NULL;
    mlrt_remember_sizes(&handle->ports, entry, call ? call->sizes : NULL);
    return leave(handle);
}

static bool check_original(MlrtHandle *handle) {
    return !handle->is_clone ||
           mlrt_fail(&handle->error, "a clone only infers: it has no optimizer state");
}

static void train_step(MlrtHandle *handle, const void *const *inputs, float *loss) {
    MlrtEngine *engine = handle->engine;
    const MlrtEntry *entry = mlrt_entry(engine->model, MLRT_ENTRY_TRAIN);
    MlrtPosition *position = &handle->position;
    if (!entry) {
        mlrt_fail(&handle->error, MLRT_CANNOT_TRAIN);
        return;
    }
    entry = mlrt_present_variant(&handle->ports, entry);
    if (!check_original(handle) || !check_inputs(handle, entry, inputs) ||
        !mlrt_start_optimizer(engine) || !mlrt_remember_nonfinite(engine))
        return;
    engine->control.step = position->step;
    engine->control.batch = position->batch++;
    engine->control.lr_scale = position->lr_scale;
    const MlrtCall *call = mlrt_call(engine, entry, inputs);
    if (call && loss)
        *loss = (float)call->scalars[0];
    if (call && mlrt_check_loss(engine, call->scalars[0]))
        position->step++;
    else
        mlrt_error_prepend(&handle->error, "step %" PRId64 ": ", position->step + 1);
}

int mlrt_train_step(MlrtHandle *handle, const void *const *inputs, float *loss) {
    if (!enter(handle, WRITES))
        return 1;
    train_step(handle, inputs, loss);
    return leave(handle);
}

static bool check_given(MlrtHandle *handle, const void *pointer, const char *what) {
    return pointer || mlrt_fail(&handle->error, "`%s` is NULL", what);
}

int mlrt_load_weights(MlrtHandle *handle, const char *path) {
    if (!enter(handle, WRITES))
        return 1;
    if (check_given(handle, path, "path"))
        mlrt_set_weights(handle->engine, &(MlrtWeightSources){.paths = {&path, 1}});
    return leave(handle);
}

int mlrt_save_weights(MlrtHandle *handle, const char *path) {
    if (!enter(handle, READS))
        return 1;
    if (check_given(handle, path, "path") && mlrt_check_values(handle->engine))
        mlrt_write_weights(handle->engine, path);
    return leave(handle);
}

int mlrt_load_checkpoint(MlrtHandle *handle, const char *path) {
    if (!enter(handle, WRITES))
        return 1;
    MlrtArena arena = {.error = &handle->error};
    MlrtFile file;
    MlrtCheckpoint checkpoint;
    if (check_original(handle) && check_given(handle, path, "path") &&
        mlrt_map_file(&arena, path, &file) &&
        mlrt_parse_checkpoint(&arena, &file, handle->engine->model, MLRT_ALONE, &checkpoint) &&
        mlrt_restore_checkpoint(handle->engine, &checkpoint))
        handle->position = checkpoint.position;
    handle->position.ranks = 1;
    mlrt_arena_free(&arena);
    return leave(handle);
}

int mlrt_save_checkpoint(MlrtHandle *handle, const char *path) {
    if (!enter(handle, READS))
        return 1;
    /* Starting the optimizer unpacks the weights in place, which clones may be reading. */
    if (handle->engine->settings.trains && !handle->engine->has_optimizer_state)
        upgrade_lock(handle);
    if (check_original(handle) && check_given(handle, path, "path") &&
        mlrt_check_values(handle->engine))
        mlrt_write_checkpoint(handle->engine, path, &handle->position, NULL);
    return leave(handle);
}

static const MlrtGlobal *find_weight(MlrtHandle *handle, const char *name, const void *data,
                                     size_t bytes) {
    if (!check_given(handle, name, "name") || !check_given(handle, data, "data"))
        return NULL;
    const MlrtGlobal *global = mlrt_find_weight(handle->engine->model, name);
    if (!global)
        mlrt_fail(&handle->error, "the model has no parameter or buffer `%s`", name);
    else if ((size_t)mlrt_tensor_bytes(&global->tensor) != bytes)
        mlrt_fail(&handle->error, "`%s` is %s, which takes %" PRId64 " bytes, not %zu", name,
                  mlrt_type_phrase(&global->tensor).text, mlrt_tensor_bytes(&global->tensor),
                  bytes);
    return handle->error.failed ? NULL : global;
}

int mlrt_get(MlrtHandle *handle, const char *name, void *data, size_t bytes) {
    if (!enter(handle, READS))
        return 1;
    const MlrtGlobal *global = find_weight(handle, name, data, bytes);
    if (global && mlrt_check_value(handle->engine, global))
        mlrt_get_global(handle->engine, global, data);
    return leave(handle);
}

int mlrt_set(MlrtHandle *handle, const char *name, const void *data, size_t bytes) {
    if (!enter(handle, WRITES))
        return 1;
    const MlrtGlobal *global = find_weight(handle, name, data, bytes);
    if (global)
        mlrt_set_global(handle->engine, global,
                        &(MlrtArray){.tensor = global->tensor, .data = data});
    return leave(handle);
}

int mlrt_set_size(MlrtHandle *handle, const char *name, int64_t value) {
    if (!enter(handle, READS))
        return 1;
    if (check_given(handle, name, "name"))
        mlrt_choose_size(handle->engine->model, &handle->ports.sizes, name, value, &handle->error);
    return leave(handle);
}

int mlrt_shape(MlrtHandle *handle, const char *name, int64_t *dims) {
    if (!enter(handle, READS))
        return 1;
    if (check_given(handle, name, "name") && check_given(handle, dims, "dims"))
        mlrt_port_shape(&handle->ports, name, dims);
    return leave(handle);
}

int mlrt_set_shapes(MlrtHandle *handle, const char *function, const int64_t *shapes) {
    if (!enter(handle, READS))
        return 1;
    if (check_given(handle, function, "function") && check_given(handle, shapes, "shapes"))
        mlrt_set_input_shapes(&handle->ports, function, shapes);
    return leave(handle);
}

int mlrt_output_shapes(MlrtHandle *handle, const char *function, int64_t *shapes) {
    if (!enter(handle, READS))
        return 1;
    if (check_given(handle, function, "function") && check_given(handle, shapes, "shapes"))
        mlrt_get_output_shapes(&handle->ports, function, shapes);
    return leave(handle);
}

static bool check_group(MlrtHandle *handle, int group) {
    int64_t count = handle->engine->model->group_count;
    return (group >= 0 && group < count) ||
           mlrt_fail(&handle->error, "there is no group %d: the optimizers have %" PRId64, group,
                     count);
}

int mlrt_set_lr(MlrtHandle *handle, int group, double rate) {
    if (!enter(handle, READS))
        return 1;
    if (!isfinite(rate) || rate < 0)
        mlrt_fail(&handle->error, "the learning rate is %g, but must be 0 or more", rate);
    else if (check_group(handle, group))
        handle->engine->overrides[group * MLRT_OVERRIDE_COUNT + MLRT_OVERRIDE_LR] = rate;
    return leave(handle);
}

int mlrt_set_momentum(MlrtHandle *handle, int group, double momentum) {
    if (!enter(handle, READS))
        return 1;
    if (!(momentum >= 0 && momentum < 1))
        mlrt_fail(&handle->error, "the momentum is %g, but must be in [0, 1)", momentum);
    else if (check_group(handle, group) && !handle->engine->model->takes_momentum[group])
        mlrt_fail(&handle->error, "group %d was compiled with no momentum, or with dampening",
                  group);
    else if (!handle->error.failed)
        handle->engine->overrides[group * MLRT_OVERRIDE_COUNT + MLRT_OVERRIDE_MOMENTUM] = momentum;
    return leave(handle);
}

int mlrt_set_lr_scale(MlrtHandle *handle, double scale) {
    if (!enter(handle, READS))
        return 1;
    if (isfinite(scale) && scale >= 0)
        handle->position.lr_scale = scale;
    else
        mlrt_fail(&handle->error, "the learning rate's scale is %g, but must be 0 or more", scale);
    return leave(handle);
}

int mlrt_reset(MlrtHandle *handle) {
    if (!enter(handle, READS))
        return 1;
    mlrt_make_initial_values(handle->engine, MLRT_ENTRY_RESET);
    return leave(handle);
}
