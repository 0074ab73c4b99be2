#include "runtime/checkpoint.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { LISTED_DIFFERENCES = 5 };
/* Every checkpoint has the first so many of `fields`. A new one goes at the end. */
enum { REQUIRED_FIELDS = 9 };

/* The names of a checkpoint's own tensors start with this. */
#define OWN_PREFIX "mlower."
#define OVERRIDES_NAME OWN_PREFIX "overrides"

static const struct {
    const char *name;
    int64_t dtype;
    size_t offset;
} fields[] = {
    {OWN_PREFIX "step", MLRT_I64, offsetof(MlrtPosition, step)},
    {OWN_PREFIX "batch", MLRT_I64, offsetof(MlrtPosition, batch)},
    {OWN_PREFIX "seed", MLRT_I64, offsetof(MlrtPosition, seed)},
    {OWN_PREFIX "epoch_batches", MLRT_I64, offsetof(MlrtPosition, epoch_batches)},
    {OWN_PREFIX "shuffle", MLRT_I64, offsetof(MlrtPosition, shuffles)},
    {OWN_PREFIX "accumulate", MLRT_I64, offsetof(MlrtPosition, accumulate)},
    {OWN_PREFIX "ranks", MLRT_I64, offsetof(MlrtPosition, ranks)},
    {OWN_PREFIX "lr_scale", MLRT_F64, offsetof(MlrtPosition, lr_scale)},
    {OWN_PREFIX "best_loss", MLRT_F64, offsetof(MlrtPosition, validations.best)},
    {OWN_PREFIX "last_loss", MLRT_F64, offsetof(MlrtPosition, loss)},
    {OWN_PREFIX "monitor", MLRT_I64, offsetof(MlrtPosition, validations.monitor)},
    {OWN_PREFIX "best_checksum", MLRT_I64, offsetof(MlrtPosition, validations.best_checksum)},
    {OWN_PREFIX "validated_step", MLRT_I64, offsetof(MlrtPosition, validations.step)},
    {OWN_PREFIX "misses", MLRT_I64, offsetof(MlrtPosition, validations.misses)},
};

MlrtPosition mlrt_first_position(uint64_t seed) {
    return (MlrtPosition){.seed = (int64_t)seed,
                          .accumulate = 1,
                          .ranks = 1,
                          .lr_scale = 1,
                          .loss = NAN,
                          .validations = {.best = INFINITY, .best_checksum = -1, .step = -1}};
}

static bool is_of_further_size(const MlrtGlobal *global) {
    return global->kind == MLRT_STATE && global->size > 0;
}

/* How much of the list of sizes a name holds. A checkpoint of version 1 may have it cut. */
enum { WHOLE_SIZES = -1, CUT_SIZES = 191 };

/* The state of a further size is kept as `mlower.batch=1.NAME`. A model may gain or lose sizes. */
static const char *stored_name(MlrtArena *arena, const MlrtModel *model, const MlrtGlobal *global,
                               int sizes_bytes) {
    if (!is_of_further_size(global))
        return global->tensor.name;
    const MlrtEntry *entry = mlrt_entry(model, MLRT_ENTRY_INFER);
    while (entry->size != global->size)
        entry = mlrt_next_variant(model, entry);
    return mlrt_arena_printf(arena, OWN_PREFIX "%.*s.%s", sizes_bytes,
                             mlrt_sizes_text(arena, model, entry), global->tensor.name);
}

static const char *name_on_rank(MlrtArena *arena, const MlrtGlobal *global, int rank) {
    return mlrt_arena_printf(arena, OWN_PREFIX "rank%d.%s", rank, global->tensor.name);
}

static const char *name_of_size(MlrtArena *arena, const MlrtModel *model, int64_t size) {
    return mlrt_arena_printf(arena, OWN_PREFIX "size.%s", model->size_names[size]);
}

bool mlrt_write_checkpoint(MlrtEngine *engine, const char *path, const MlrtPosition *position,
                           const MlrtRankValue *others) {
    const MlrtModel *model = engine->model;
    MlrtArena arena = {.error = engine->error};
    int64_t count = model->global_count + MLRT_COUNT_OF(fields) + (model->group_count > 0) +
                    __builtin_popcountll(position->given_sizes);
    for (const MlrtRankValue *value = others; value; value = value->next)
        count++;
    MlrtSaved *tensors = mlrt_allocate(&arena, count, sizeof *tensors), *next = tensors;
    for (int64_t i = 0; tensors && i < model->global_count; i++, next++) {
        *next = (MlrtSaved){.tensor = model->globals[i].tensor, .global = &model->globals[i]};
        next->tensor.name = stored_name(&arena, model, next->global, WHOLE_SIZES);
    }
    for (int i = 0; tensors && i < MLRT_COUNT_OF(fields); i++, next++)
        *next = (MlrtSaved){.tensor = {.name = fields[i].name, .dtype = fields[i].dtype},
                            .data = (const char *)position + fields[i].offset};
    for (int64_t i = 0; tensors && i < model->size_name_count; i++)
        if (position->given_sizes & mlrt_size_bit(i))
            *next++ = (MlrtSaved){{name_of_size(&arena, model, i), .dtype = MLRT_I64},
                                  .data = &position->sizes.values[i]};
    const int64_t shape[] = {model->group_count, MLRT_OVERRIDE_COUNT};
    if (tensors && model->group_count)
        *next++ = (MlrtSaved){{OVERRIDES_NAME, MLRT_F64, 2, shape}, .data = engine->overrides};
    for (const MlrtRankValue *value = others; tensors && value; value = value->next, next++) {
        *next = (MlrtSaved){.tensor = value->global->tensor, .data = value->data};
        next->tensor.name = name_on_rank(&arena, value->global, value->rank);
    }
    if (mlrt_start_optimizer(engine))
        mlrt_save_tensors(engine, path, MLRT_CHECKPOINT_KIND, tensors, count);
    mlrt_arena_free(&arena);
    return !engine->error->failed;
}

/* A field that the file lacks, being older than it, keeps the value that a run starts with. */
static bool read_position(const MlrtSafetensors *contents, MlrtPosition *position,
                          MlrtError *error) {
    *position = mlrt_first_position(0);
    for (int i = 0; i < MLRT_COUNT_OF(fields); i++) {
        const MlrtArray *array = mlrt_find_array(contents, fields[i].name);
        if (!array && i >= REQUIRED_FIELDS)
            continue;
        if (!array || array->tensor.rank != 0 || array->tensor.dtype != fields[i].dtype)
            return mlrt_fail(error, "%s is damaged: it lacks `%s`", contents->path, fields[i].name);
        memcpy((char *)position + fields[i].offset, array->data, sizeof(int64_t));
    }
    if (position->step < 0 || position->batch < position->step || position->batch > INT64_MAX / 4 ||
        position->epoch_batches < 0 || position->accumulate < 1 ||
        position->accumulate > INT32_MAX || position->validations.misses < 0 ||
        position->validations.misses > position->step)
        return mlrt_fail(error, "%s is damaged: its place in the run is impossible",
                         contents->path);
    return true;
}

static bool read_sizes(MlrtArena *arena, const MlrtModel *model, const MlrtSafetensors *contents,
                       MlrtPosition *position) {
    for (int64_t i = 0; i < model->size_name_count; i++) {
        const char *name = name_of_size(arena, model, i);
        const MlrtArray *array = name ? mlrt_find_array(contents, name) : NULL;
        if (!array)
            continue;
        if (array->tensor.rank != 0 || array->tensor.dtype != MLRT_I64)
            return mlrt_fail(arena->error, "%s is damaged: `%s` is no size", contents->path, name);
        memcpy(&position->sizes.values[i], array->data, sizeof(int64_t));
        position->given_sizes |= mlrt_size_bit(i);
    }
    return !arena->error->failed;
}

typedef struct {
    MlrtError *error;
    const char *path;
    int64_t count;
} Differences;

static void add_difference(Differences *differences, const char *name, MlrtPhrase difference) {
    mlrt_fail(differences->error, "%s is a checkpoint of another model", differences->path);
    if (differences->count++ < LISTED_DIFFERENCES)
        mlrt_error_append(differences->error, "\nnote: `%.150s` %s", name, difference.text);
}

static void compare(Differences *differences, const MlrtGlobal *global, const MlrtArray *array) {
    const MlrtTensor *wanted = &global->tensor;
    if (!array && !is_of_further_size(global))
        add_difference(differences, wanted->name, mlrt_phrase("is in this model, but not there"));
    if (array && (!mlrt_same_shape(&array->tensor, wanted) || array->tensor.dtype != wanted->dtype))
        add_difference(differences, array->tensor.name,
                       mlrt_phrase("is %s there, but %s in this model",
                                   mlrt_type_phrase(&array->tensor).text,
                                   mlrt_type_phrase(wanted).text));
}

/* Finds each global's array, and fails with the differences if the models are not the same. */
static bool match_globals(MlrtArena *arena, const MlrtModel *model, const MlrtSafetensors *contents,
                          const MlrtArray **arrays) {
    Differences differences = {.error = arena->error, .path = contents->path};
    bool *is_matched = mlrt_allocate(arena, contents->count, sizeof(bool));
    for (int64_t i = 0; i < model->global_count; i++) {
        const char *name = stored_name(arena, model, &model->globals[i], WHOLE_SIZES);
        if (name && !mlrt_find_array(contents, name) && is_of_further_size(&model->globals[i]))
            name = stored_name(arena, model, &model->globals[i], CUT_SIZES);
        if (!name || !is_matched)
            return false;
        arrays[i] = mlrt_find_array(contents, name);
        compare(&differences, &model->globals[i], arrays[i]);
        if (arrays[i])
            is_matched[arrays[i] - contents->arrays] = true;
    }
    for (int64_t i = 0; is_matched && i < contents->count; i++) {
        const char *name = contents->arrays[i].tensor.name;
        if (!is_matched[i] && strncmp(name, OWN_PREFIX, strlen(OWN_PREFIX)) != 0)
            add_difference(&differences, name, mlrt_phrase("is there, but not in this model"));
    }
    if (differences.count > LISTED_DIFFERENCES)
        mlrt_error_append(arena->error, "\nnote: there are %" PRId64 " more differences",
                          differences.count - LISTED_DIFFERENCES);
    if (differences.count)
        mlrt_error_append(arena->error, "\nhelp: to take only its weights, load it as weights");
    return !arena->error->failed;
}

/* On another number of ranks, all start from the buffers of rank 0. State cannot be dealt anew. */
static bool take_own_values(MlrtArena *arena, const MlrtModel *model,
                            const MlrtSafetensors *contents, MlrtPlace place,
                            MlrtCheckpoint *checkpoint) {
    Differences differences = {.error = arena->error, .path = contents->path};
    int64_t ranks = checkpoint->position.ranks;
    for (int64_t i = 0; i < model->global_count && !arena->error->failed; i++) {
        const MlrtGlobal *global = &model->globals[i];
        if (ranks != place.count && global->kind == MLRT_STATE)
            return mlrt_fail(
                arena->error,
                "%s was written by %" PRId64 " rank%s, and cannot resume on %d: each has "
                "its own `%s`\nhelp: start as many ranks, or load it as weights",
                contents->path, ranks, mlrt_plural(ranks, "s"), place.count, global->tensor.name);
        if (ranks != place.count || place.rank == 0 || !mlrt_is_private(global))
            continue;
        const char *name = name_on_rank(arena, global, place.rank);
        const MlrtArray *own = name ? mlrt_find_array(contents, name) : NULL;
        if (own) {
            compare(&differences, global, own);
            checkpoint->arrays[i] = own;
        }
    }
    return !arena->error->failed;
}

bool mlrt_parse_checkpoint(MlrtArena *arena, const MlrtFile *file, const MlrtModel *model,
                           MlrtPlace place, MlrtCheckpoint *checkpoint) {
    MlrtSafetensors contents;
    checkpoint->arrays = mlrt_allocate(arena, model->global_count, sizeof *checkpoint->arrays);
    if (!checkpoint->arrays || !mlrt_parse_stored(arena, file, &contents))
        return false;
    if (!mlrt_is_checkpoint(&contents))
        return mlrt_fail(arena->error,
                         "%s is not a checkpoint\nhelp: if it holds weights, load it as weights",
                         file->path);
    checkpoint->overrides = mlrt_find_array(&contents, OVERRIDES_NAME);
    return read_position(&contents, &checkpoint->position, arena->error) &&
           read_sizes(arena, model, &contents, &checkpoint->position) &&
           match_globals(arena, model, &contents, checkpoint->arrays) &&
           take_own_values(arena, model, &contents, place, checkpoint);
}

/* Those of a model with other groups mean nothing here. */
static void restore_overrides(MlrtEngine *engine, const MlrtArray *array) {
    int64_t count = mlrt_override_count(engine->model);
    mlrt_clear_overrides(engine);
    if (array && mlrt_element_count(&array->tensor) == count)
        mlrt_array_read(array, 0, count, MLRT_F64, engine->overrides, engine->error);
}

bool mlrt_restore_checkpoint(MlrtEngine *engine, const MlrtCheckpoint *checkpoint) {
    const MlrtModel *model = engine->model;
    engine->control.seed = checkpoint->position.seed;
    /* For the state of a size that the checkpoint lacks. */
    mlrt_make_initial_values(engine, MLRT_ENTRY_RESET);
    for (int64_t i = 0; i < model->global_count; i++)
        if (checkpoint->arrays[i])
            mlrt_set_global(engine, &model->globals[i], checkpoint->arrays[i]);
    restore_overrides(engine, checkpoint->overrides);
    engine->has_optimizer_state = true;
    return !engine->error->failed;
}
