/* Every array is matched with a global and checked before the first one is copied. */
#include "runtime/weights.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "runtime/adapter.h"
#include "runtime/packing.h"
#include "runtime/weight_names.h"

/* How many names a message lists before it says how many more there are. */
enum { LISTED_NAMES = 5 };

typedef struct {
    MlrtError text;
    int64_t count;
} NameList;

typedef struct {
    const MlrtModel *model;
    const MlrtWeightSources *sources;
    MlrtArena *arena;
    MlrtStateDicts *opened;
    const MlrtGlobalState *states; /* of the engine's globals, or NULL */
    MlrtWeightNames names;
    /* For each global: where its value comes from, or NULL. */
    const MlrtArray **arrays;
    const MlrtSafetensors **origins;
    bool *is_fresh;    /* for each global */
    bool *was_renamed; /* for each rename */
    bool is_partial;   /* the files leave the other weights as they are */
    NameList extras;
    const MlrtSafetensors *unused; /* the first file of which no name is used */
} Loader;

static void list_name(NameList *list, const char *name) {
    if (list->count++ < LISTED_NAMES)
        mlrt_error_append(&list->text, "%s`%.150s`", list->count > 1 ? ", " : "", name);
}

static const char *finish_list(NameList *list) {
    if (list->count > LISTED_NAMES)
        mlrt_error_append(&list->text, " and %" PRId64 " more", list->count - LISTED_NAMES);
    return list->text.message;
}

/* Applies the first rename that fits, with or without the wrappers before the name. */
static const char *renamed(Loader *loader, const char *name) {
    const MlrtStrings *renames = &loader->sources->renames;
    for (int i = 0; i < renames->count; i++) {
        const char *rule = renames->items[i], *start = name;
        size_t length = strcspn(rule, "=");
        while (strncmp(start, rule, length) != 0 && mlrt_wrapper_length(start))
            start += mlrt_wrapper_length(start);
        if (!strncmp(start, rule, length)) {
            loader->was_renamed[i] = true;
            return mlrt_arena_printf(loader->arena, "%s%s", rule + length + 1, start + length);
        }
    }
    return name;
}

static bool mark_fresh(Loader *loader, const char *pattern) {
    bool is_used = false;
    for (int64_t i = 0; i < loader->model->global_count; i++) {
        const MlrtGlobal *global = &loader->model->globals[i];
        for (int64_t j = 0; mlrt_is_weight(global) && j <= global->alias_count; j++)
            if (!fnmatch(pattern, mlrt_global_name(global, j), 0))
                is_used = loader->is_fresh[i] = true;
    }
    return is_used ||
           mlrt_fail(loader->arena->error, "--fresh `%s` matches no parameter or buffer", pattern);
}

static bool have_equal_values(const MlrtArray *a, const MlrtArray *b, int64_t dtype,
                              MlrtError *error) {
    enum { BLOCK = 512 };
    double first[BLOCK], second[BLOCK]; /* as large as any of a model's types */
    for (int64_t done = 0, count = mlrt_element_count(&a->tensor); done < count; done += BLOCK) {
        int64_t length = MIN(BLOCK, count - done);
        if (!mlrt_array_read(a, done, length, dtype, first, error) ||
            !mlrt_array_read(b, done, length, dtype, second, error) ||
            memcmp(first, second, length * mlrt_types[dtype].bytes) != 0)
            return false;
    }
    mlrt_release_mapped(a->data, mlrt_tensor_bytes(&a->tensor));
    mlrt_release_mapped(b->data, mlrt_tensor_bytes(&b->tensor));
    return true;
}

static bool take_array(Loader *loader, const MlrtSafetensors *contents, const MlrtArray *array,
                       int64_t index) {
    MlrtError *error = loader->arena->error;
    const MlrtTensor *stored = &array->tensor, *wanted = &loader->model->globals[index].tensor;
    if (!mlrt_array_check_type(array, wanted->dtype, error))
        return false;
    if (!mlrt_same_shape(stored, wanted)) {
        mlrt_fail(error, "%s: `%s` has shape %s, but the model's is %s", array->path, stored->name,
                  mlrt_shape_phrase(stored).text, mlrt_shape_phrase(wanted).text);
        return loader->sources->has_options &&
               mlrt_error_append(error, "\nhelp: to keep its initial values, add --fresh %s",
                                 mlrt_shell_word(wanted->name).text);
    }
    if (!mlrt_array_check(array, wanted->dtype, error))
        return false;
    if (loader->origins[index] == contents &&
        !have_equal_values(loader->arrays[index], array, wanted->dtype, error))
        return mlrt_fail(error, "%s: `%s` and `%s` differ, but they are one tensor in the model",
                         contents->path, loader->arrays[index]->tensor.name, stored->name);
    loader->arrays[index] = array;
    loader->origins[index] = contents;
    return true;
}

/* A checkpoint also holds its place in the run, and an optimizer's state as `NAME.exp_avg`. */
static bool is_state_of_run(MlrtArena *arena, const MlrtSafetensors *contents, const char *name) {
    char *owner = mlrt_arena_printf(arena, "%s", name);
    for (char *dot = owner ? owner + strlen(owner) : NULL;
         dot && (dot = memrchr(owner, '.', dot - owner));) {
        *dot = '\0';
        if (!strcmp(owner, "mlower") || mlrt_find_array(contents, owner))
            return true;
    }
    return false;
}

static bool is_set_aside(const Loader *loader, const char *name) {
    for (int i = 0; i < loader->sources->fresh.count; i++)
        if (!fnmatch(loader->sources->fresh.items[i], name, 0))
            return true;
    return false;
}

/* With part of its weights left out, a deeper model would give plausible but wrong results. */
static bool leave_out(Loader *loader, const MlrtSafetensors *contents, const MlrtArray *array,
                      const char *name) {
    MlrtError *error = loader->arena->error;
    bool is_checkpoint = mlrt_is_checkpoint(contents);
    if (is_checkpoint && is_state_of_run(loader->arena, contents, array->tensor.name))
        return true;
    const char *prefix =
        is_set_aside(loader, name) ? NULL : mlrt_foreign_prefix(&loader->names, name);
    if (!prefix) {
        if (!is_checkpoint)
            list_name(&loader->extras, array->tensor.name);
        return true;
    }
    NameList foreign = {0};
    list_name(&foreign, array->tensor.name);
    for (const MlrtArray *next = array + 1; next < contents->arrays + contents->count; next++) {
        const char *other = renamed(loader, next->tensor.name);
        if (other && strstr(other, prefix))
            list_name(&foreign, next->tensor.name);
    }
    int length = (int)strlen(prefix);
    mlrt_fail(error, "%s is of another model: it has %s\nnote: this model has no `%.*s`",
              contents->path, finish_list(&foreign), length - (prefix[length - 1] == '.'), prefix);
    const char *rule = mlrt_arena_printf(loader->arena, "%s=unused.%s", prefix, prefix);
    return loader->sources->has_options && rule &&
           mlrt_error_append(error, "\nhelp: to set that aside, add --rename %s",
                             mlrt_shell_word(rule).text);
}

/* Another spelling counts only for a weight that the file does not also have by its own name. */
static bool read_state_dict(Loader *loader, const MlrtSafetensors *contents, bool renames) {
    MlrtArena *arena = loader->arena;
    const MlrtGlobal *globals = loader->model->globals;
    const char **others = mlrt_allocate(arena, contents->count, sizeof *others);
    bool *is_named = mlrt_allocate(arena, loader->model->global_count, sizeof(bool));
    if (mlrt_is_adapter(contents) && !mlrt_check_adapter(arena, loader->model, contents->path))
        return false;
    bool is_used = contents->count == 0 && loader->names.own.count == 0;
    for (int64_t i = 0; i < contents->count && !arena->error->failed; i++) {
        const char *stored = contents->arrays[i].tensor.name;
        const char *name = renames ? renamed(loader, stored) : stored;
        const MlrtGlobal *global = name ? mlrt_match_name(&loader->names, name) : NULL;
        if (!global) {
            others[i] = name;
            continue;
        }
        is_used = is_named[global - globals] = true;
        if (!loader->is_fresh[global - globals])
            take_array(loader, contents, &contents->arrays[i], global - globals);
    }
    for (int64_t i = 0; i < contents->count && !arena->error->failed; i++) {
        if (!others[i])
            continue;
        const MlrtGlobal *global = mlrt_match_other_spelling(&loader->names, others[i]);
        is_used |= global != NULL;
        if (!global)
            leave_out(loader, contents, &contents->arrays[i], others[i]);
        else if (is_named[global - globals])
            list_name(&loader->extras, contents->arrays[i].tensor.name);
        else if (!loader->is_fresh[global - globals])
            take_array(loader, contents, &contents->arrays[i], global - globals);
    }
    if (!is_used && !loader->unused)
        loader->unused = contents;
    return !arena->error->failed;
}

/* PyTorch, too, loads files from before BatchNorm had this buffer. */
static bool is_optional(const MlrtGlobal *global) {
    const char *dot = strrchr(global->tensor.name, '.');
    return global->kind == MLRT_BUFFER &&
           !strcmp(dot ? dot + 1 : global->tensor.name, "num_batches_tracked");
}

static bool is_kept(const Loader *loader, int64_t index) {
    return loader->is_partial && loader->states && loader->states[index].is_given;
}

static bool check_complete(Loader *loader, const char *files) {
    MlrtError *error = loader->arena->error;
    NameList missing = {0};
    for (int64_t i = 0; i < loader->model->global_count; i++) {
        const MlrtGlobal *global = &loader->model->globals[i];
        if (mlrt_is_weight(global) && !loader->arrays[i] && !loader->is_fresh[i] &&
            !is_optional(global) && !is_kept(loader, i))
            list_name(&missing, global->tensor.name);
    }
    if (!missing.count)
        return true;
    mlrt_fail(error, "%s: missing %s", files, finish_list(&missing));
    if (loader->extras.count)
        mlrt_error_append(error, "\nnote: the model has no %s", finish_list(&loader->extras));
    if (loader->is_partial)
        return mlrt_error_append(error, "\nhelp: these hold only what was trained, so give the "
                                        "model's other weights first");
    return loader->sources->has_options &&
           mlrt_error_append(error, "\nhelp: --rename OLD=NEW replaces a prefix, and --fresh "
                                    "PATTERN keeps initial values");
}

static bool check_used(const Loader *loader) {
    const MlrtSafetensors *contents = loader->unused;
    if (!contents)
        return true;
    MlrtError *error = loader->arena->error;
    NameList names = {0};
    for (int64_t i = 0; i < contents->count; i++)
        list_name(&names, contents->arrays[i].tensor.name);
    mlrt_fail(error, "%s has none of the model's weights\nnote: it has %s", contents->path,
              names.count ? finish_list(&names) : "no tensors");
    return loader->sources->has_options &&
           mlrt_error_append(error, "\nhelp: --rename OLD=NEW replaces a prefix");
}

static void warn_of_unused(Loader *loader, const char *files) {
    const MlrtWeightSources *sources = loader->sources;
    MlrtError warning = {0};
    if (loader->extras.count) {
        mlrt_fail(&warning, "%s: ignoring %s, which the model does not have", files,
                  finish_list(&loader->extras));
        sources->warn(sources->context, warning.message);
    }
    for (int i = 0; i < sources->renames.count; i++) {
        if (loader->was_renamed[i])
            continue;
        warning.failed = false;
        mlrt_fail(&warning, "--rename `%s` matches no name", sources->renames.items[i]);
        sources->warn(sources->context, warning.message);
    }
}

static bool has_given_weights(const Loader *loader) {
    for (int64_t i = 0; i < loader->model->global_count; i++)
        if (mlrt_is_weight(&loader->model->globals[i]) && is_kept(loader, i))
            return true;
    return false;
}

static bool read_embedded(Loader *loader) {
    MlrtStateDicts embedded = {0};
    MlrtFile file = {"the embedded weights", loader->model->embedded_weights,
                     loader->model->embedded_weights_bytes};
    if (!mlrt_add_state_dict(loader->arena, &file, &embedded))
        return false;
    /* A quantized weight is embedded as bytes, which fit no other name. */
    bool renames = loader->opened->count == 0;
    for (int64_t i = 0; i < embedded.items->count; i++) {
        MlrtArray *array = &embedded.items->arrays[i];
        const MlrtGlobal *global = mlrt_match_name(&loader->names, array->tensor.name);
        array->is_packed = global && mlrt_is_quantized(global);
        if (array->is_packed)
            array->tensor = global->tensor;
        renames &= !array->is_packed;
    }
    return read_state_dict(loader, embedded.items, renames);
}

static bool read_files(Loader *loader) {
    const MlrtWeightSources *sources = loader->sources;
    MlrtStateDicts *opened = loader->opened;
    for (int i = 0; i < sources->paths.count; i++)
        if (!mlrt_open_state_dicts(loader->arena, sources->paths.items[i], opened))
            return false;
    loader->is_partial = opened->count > 0;
    for (int64_t i = 0; i < opened->count; i++)
        loader->is_partial &= mlrt_is_partial(&opened->items[i]);
    if (loader->model->embedded_weights && (!opened->count || loader->is_partial) &&
        !has_given_weights(loader) && !read_embedded(loader))
        return false;
    for (int64_t i = 0; i < opened->count; i++)
        if (!read_state_dict(loader, &opened->items[i], true))
            return false;
    const char *files = opened->count > 1 ? "the weights files"
                        : opened->count   ? opened->items->path
                                          : "the embedded weights";
    if (!check_complete(loader, files) || !check_used(loader))
        return false;
    if (sources->warn)
        warn_of_unused(loader, files);
    return true;
}

static bool has_files(const Loader *loader) {
    return loader->sources->paths.count || loader->model->embedded_weights;
}

static bool match_all(Loader *loader) {
    const MlrtWeightSources *sources = loader->sources;
    MlrtArena *arena = loader->arena;
    int64_t count = loader->model->global_count;
    loader->arrays = mlrt_allocate(arena, count, sizeof *loader->arrays);
    loader->origins = mlrt_allocate(arena, count, sizeof *loader->origins);
    loader->is_fresh = mlrt_allocate(arena, count, sizeof(bool));
    loader->was_renamed = mlrt_allocate(arena, sources->renames.count, sizeof(bool));
    for (int i = 0; i < sources->fresh.count && !arena->error->failed; i++)
        mark_fresh(loader, sources->fresh.items[i]);
    if (arena->error->failed)
        return false;
    return !has_files(loader) ||
           (mlrt_index_weight_names(&loader->names, arena, loader->model) && read_files(loader));
}

/* Initial values are made for all weights at once, and only if one that no file gives needs them.
 */
static void start_over(MlrtEngine *engine, const Loader *loader) {
    const MlrtModel *model = engine->model;
    MlrtShared *shared = engine->shared;
    bool needs_initial_values = false;
    shared->lacking_count = 0;
    shared->is_counted = false;
    for (int64_t i = 0; i < model->global_count; i++) {
        const MlrtGlobal *global = &model->globals[i];
        bool is_left = mlrt_is_weight(global) && !loader->arrays[i];
        bool is_withheld = model->needs_weights && !has_files(loader) && !loader->is_fresh[i];
        shared->states[i] =
            (MlrtGlobalState){.lacks_value = is_left && (global->needs_file || is_withheld)};
        shared->lacking_count += shared->states[i].lacks_value;
        needs_initial_values |= is_left && !is_withheld;
    }
    if (needs_initial_values)
        mlrt_make_initial_values(engine, MLRT_ENTRY_INIT);
}

const MlrtArray **mlrt_match_weights(MlrtArena *arena, const MlrtModel *model,
                                     const MlrtWeightSources *sources, MlrtStateDicts *opened) {
    Loader loader = {.model = model, .sources = sources, .arena = arena, .opened = opened};
    return match_all(&loader) ? loader.arrays : NULL;
}

static void load_global(MlrtEngine *engine, const MlrtGlobal *global, const MlrtArray *array) {
    mlrt_set_global(engine, global, array);
    mlrt_release_mapped(array->data, array->is_packed ? global->packing->bytes
                                                      : mlrt_tensor_bytes(&array->tensor));
}

bool mlrt_set_weights(MlrtEngine *engine, const MlrtWeightSources *sources) {
    const MlrtModel *model = engine->model;
    MlrtArena arena = {.error = engine->error};
    Loader loader = {.model = model,
                     .sources = sources,
                     .arena = &arena,
                     .opened = &(MlrtStateDicts){0},
                     .states = engine->shared->states};
    if (match_all(&loader)) {
        if (!has_given_weights(&loader))
            start_over(engine, &loader);
        for (int64_t i = 0; i < model->global_count; i++)
            if (loader.arrays[i])
                load_global(engine, &model->globals[i], loader.arrays[i]);
    }
    mlrt_arena_free(&arena);
    return !engine->error->failed;
}

static bool write_weights(MlrtEngine *engine, const char *path, bool is_partial) {
    const MlrtModel *model = engine->model;
    MlrtArena arena = {.error = engine->error};
    MlrtSaved *tensors = mlrt_allocate(&arena, mlrt_weight_name_count(model), sizeof *tensors);
    int64_t count = 0;
    for (int64_t i = 0; tensors && i < model->global_count; i++) {
        const MlrtGlobal *global = &model->globals[i];
        if (!mlrt_is_weight(global) || (is_partial && !global->changes_in_training))
            continue;
        for (int64_t j = 0; j <= global->alias_count; j++) {
            tensors[count] = (MlrtSaved){.tensor = global->tensor, .global = global};
            tensors[count++].tensor.name = mlrt_global_name(global, j);
        }
    }
    mlrt_save_tensors(engine, path, is_partial ? MLRT_TRAINABLE_KIND : MLRT_WEIGHTS_KIND, tensors,
                      count);
    mlrt_arena_free(&arena);
    return !engine->error->failed;
}

bool mlrt_write_weights(MlrtEngine *engine, const char *path) {
    return write_weights(engine, path, false);
}

bool mlrt_write_trainable(MlrtEngine *engine, const char *path) {
    return write_weights(engine, path, true);
}

const MlrtGlobal *mlrt_find_weight(const MlrtModel *model, const char *name) {
    for (int64_t i = 0; i < model->global_count; i++) {
        const MlrtGlobal *global = &model->globals[i];
        for (int64_t j = 0; mlrt_is_weight(global) && j <= global->alias_count; j++)
            if (!strcmp(mlrt_global_name(global, j), name))
                return global;
    }
    return NULL;
}
