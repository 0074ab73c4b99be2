/* Every array is matched with a global and checked before the first one is copied. */
#include "runtime/weights.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* How many names a message lists before it says how many more there are. */
enum { LISTED_NAMES = 5 };

/* One name of a parameter or a buffer. */
typedef struct {
    const char *name, *bare_name; /* the second is without wrappers */
    const MlrtGlobal *global;
} Name;

typedef struct {
    MlrtError text;
    int64_t count;
} NameList;

typedef struct {
    const MlrtModel *model;
    const MlrtWeightSources *sources;
    MlrtArena arena;
    Name *names; /* by bare name */
    int64_t name_count;
    const MlrtArray **arrays; /* for each global: where its value comes from, or NULL */
    bool *is_fresh;           /* for each global */
    bool *was_renamed;        /* for each rename */
    NameList extras;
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

/* The length of the part that DataParallel or torch.compile added at the start of `name`, or 0. */
static size_t wrapper_length(const char *name) {
    static const char *const wrappers[] = {"module.", "_orig_mod."};
    for (int i = 0; i < MLRT_COUNT_OF(wrappers); i++)
        if (!strncmp(name, wrappers[i], strlen(wrappers[i])))
            return strlen(wrappers[i]);
    return 0;
}

/* With the dot after it, if there is one. */
static size_t part_length(const char *name) {
    size_t length = strcspn(name, ".");
    return length + (name[length] == '.');
}

static const char *without_wrappers(MlrtArena *arena, const char *name) {
    char *bare = mlrt_allocate(arena, strlen(name) + 1, 1);
    for (char *out = bare; bare && *name; name += part_length(name))
        if (!wrapper_length(name))
            out = mempcpy(out, name, part_length(name));
    return bare;
}

/* Whether dropping some wrappers from `stored` gives `name`, which may have such parts itself. */
static bool unwraps_to(const char *stored, const char *name) {
    for (; *stored; stored += part_length(stored)) {
        if (!strncmp(stored, name, part_length(stored)))
            name += part_length(stored);
        else if (!wrapper_length(stored))
            return false;
    }
    return !*name;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const Name *)a)->bare_name, ((const Name *)b)->bare_name);
}

static int64_t count_names(const MlrtModel *model) {
    int64_t count = 0;
    for (int64_t i = 0; i < model->global_count; i++)
        if (mlrt_is_weight(&model->globals[i]))
            count += 1 + model->globals[i].alias_count;
    return count;
}

static bool index_names(Loader *loader) {
    const MlrtModel *model = loader->model;
    loader->names = mlrt_allocate(&loader->arena, count_names(model), sizeof(Name));
    for (int64_t i = 0; loader->names && i < model->global_count; i++) {
        const MlrtGlobal *global = &model->globals[i];
        for (int64_t j = 0; mlrt_is_weight(global) && j <= global->alias_count; j++) {
            const char *name = mlrt_global_name(global, j);
            loader->names[loader->name_count++] =
                (Name){name, without_wrappers(&loader->arena, name), global};
        }
    }
    if (loader->arena.error->failed)
        return false;
    qsort(loader->names, loader->name_count, sizeof(Name), compare_names);
    return true;
}

/* The global whose name is `stored` with the fewest wrappers dropped, or NULL. */
static const MlrtGlobal *match(Loader *loader, const char *stored) {
    Name key = {.bare_name = without_wrappers(&loader->arena, stored)};
    const Name *at =
        key.bare_name ? bsearch(&key, loader->names, loader->name_count, sizeof key, compare_names)
                      : NULL;
    if (!at)
        return NULL;
    while (at > loader->names && !compare_names(at - 1, &key))
        at--;
    const Name *best = NULL;
    for (; at < loader->names + loader->name_count && !compare_names(at, &key); at++)
        if (unwraps_to(stored, at->name) && (!best || strlen(at->name) > strlen(best->name)))
            best = at;
    return best ? best->global : NULL;
}

/* Applies the first rename that fits, with or without the wrappers before the name. */
static const char *renamed(Loader *loader, const char *name) {
    const MlrtStrings *renames = &loader->sources->renames;
    for (int i = 0; i < renames->count; i++) {
        const char *rule = renames->items[i], *start = name;
        size_t length = strcspn(rule, "=");
        while (strncmp(start, rule, length) != 0 && wrapper_length(start))
            start += wrapper_length(start);
        if (!strncmp(start, rule, length)) {
            loader->was_renamed[i] = true;
            return mlrt_arena_printf(&loader->arena, "%s%s", rule + length + 1, start + length);
        }
    }
    return name;
}

static bool mark_fresh(Loader *loader, const char *pattern) {
    bool is_used = false;
    for (const Name *name = loader->names; name < loader->names + loader->name_count; name++)
        if (!fnmatch(pattern, name->name, 0))
            is_used = loader->is_fresh[name->global - loader->model->globals] = true;
    return is_used ||
           mlrt_fail(loader->arena.error, "--fresh `%s` matches no parameter or buffer", pattern);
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
    return true;
}

static bool take_array(Loader *loader, const MlrtGlobal *global, const MlrtArray *array) {
    MlrtError *error = loader->arena.error;
    const MlrtTensor *stored = &array->tensor, *wanted = &global->tensor;
    if (!mlrt_same_shape(stored, wanted)) {
        mlrt_fail(error, "%s: `%s` has shape %s, but the model's is %s", array->path, stored->name,
                  mlrt_shape_phrase(stored).text, mlrt_shape_phrase(wanted).text);
        return loader->sources->warn &&
               mlrt_error_append(error, "\nhelp: to keep its initial values, add --fresh '%s'",
                                 wanted->name);
    }
    if (!mlrt_array_check(array, wanted->dtype, error))
        return false;
    const MlrtArray **chosen = &loader->arrays[global - loader->model->globals];
    if (*chosen && (*chosen)->path == array->path &&
        !have_equal_values(*chosen, array, wanted->dtype, error))
        return mlrt_fail(error, "%s: `%s` and `%s` differ, but they are one tensor in the model",
                         array->path, (*chosen)->tensor.name, stored->name);
    *chosen = array;
    return true;
}

static bool read_file(Loader *loader, const MlrtFile *file) {
    MlrtSafetensors contents;
    if (!mlrt_parse_stored(&loader->arena, file, &contents))
        return false;
    for (int64_t i = 0; i < contents.count && !loader->arena.error->failed; i++) {
        const MlrtArray *array = &contents.arrays[i];
        const char *name = renamed(loader, array->tensor.name);
        const MlrtGlobal *global = name ? match(loader, name) : NULL;
        if (global && !loader->is_fresh[global - loader->model->globals])
            take_array(loader, global, array);
        else if (!global && !mlrt_is_checkpoint(&contents))
            list_name(&loader->extras, array->tensor.name);
    }
    return !loader->arena.error->failed;
}

/* PyTorch, too, loads files from before BatchNorm had this buffer. */
static bool is_optional(const MlrtGlobal *global) {
    const char *dot = strrchr(global->tensor.name, '.');
    return global->kind == MLRT_BUFFER &&
           !strcmp(dot ? dot + 1 : global->tensor.name, "num_batches_tracked");
}

static bool check_complete(Loader *loader, const char *files) {
    MlrtError *error = loader->arena.error;
    NameList missing = {0};
    for (int64_t i = 0; i < loader->model->global_count; i++) {
        const MlrtGlobal *global = &loader->model->globals[i];
        if (mlrt_is_weight(global) && !loader->arrays[i] && !loader->is_fresh[i] &&
            !is_optional(global))
            list_name(&missing, global->tensor.name);
    }
    if (!missing.count)
        return true;
    mlrt_fail(error, "%s: missing %s", files, finish_list(&missing));
    if (loader->extras.count)
        mlrt_error_append(error, "\nnote: the model has no %s", finish_list(&loader->extras));
    return loader->sources->warn &&
           mlrt_error_append(error, "\nhelp: --rename OLD=NEW replaces a prefix, and --fresh "
                                    "PATTERN keeps initial values");
}

static void warn_of_unused(Loader *loader, const char *files) {
    const MlrtWeightSources *sources = loader->sources;
    MlrtError warning = {0};
    if (loader->extras.count) {
        mlrt_fail(&warning, "%s: ignoring %s, which the model does not have", files,
                  finish_list(&loader->extras));
        sources->warn(sources->context, warning.message);
    }
    for (int i = 0; i < sources->renames.count; i++)
        if (!loader->was_renamed[i])
            sources->warn(
                sources->context,
                mlrt_phrase("--rename `%s` matches no name", sources->renames.items[i]).text);
}

static bool read_files(Loader *loader) {
    const MlrtWeightSources *sources = loader->sources;
    for (int i = 0; i < sources->fresh.count; i++)
        if (!mark_fresh(loader, sources->fresh.items[i]))
            return false;
    MlrtFile file = {"the embedded weights", loader->model->embedded_weights,
                     loader->model->embedded_weights_bytes};
    if (!sources->paths.count && !read_file(loader, &file))
        return false;
    for (int i = 0; i < sources->paths.count; i++)
        if (!mlrt_map_file(&loader->arena, sources->paths.items[i], &file) ||
            !read_file(loader, &file))
            return false;
    const char *files = sources->paths.count > 1 ? "the weights files" : file.path;
    if (!check_complete(loader, files))
        return false;
    if (sources->warn)
        warn_of_unused(loader, files);
    return true;
}

static void apply(MlrtEngine *engine, const MlrtArray **arrays) {
    const MlrtModel *model = engine->model;
    MlrtShared *shared = engine->shared;
    bool needs_initial_values = false;
    shared->lacking_count = 0;
    for (int64_t i = 0; i < model->global_count; i++) {
        bool is_left = mlrt_is_weight(&model->globals[i]) && !arrays[i];
        needs_initial_values |= is_left;
        shared->lacks_value[i] = is_left && model->globals[i].needs_file;
        shared->lacking_count += shared->lacks_value[i];
    }
    if (needs_initial_values)
        mlrt_make_initial_values(engine, MLRT_ENTRY_INIT);
    for (int64_t i = 0; i < model->global_count; i++)
        if (arrays[i])
            mlrt_set_global(engine, &model->globals[i], arrays[i]);
}

static bool match_all(Loader *loader) {
    int64_t count = loader->model->global_count;
    loader->arrays = mlrt_allocate(&loader->arena, count, sizeof *loader->arrays);
    loader->is_fresh = mlrt_allocate(&loader->arena, count, sizeof(bool));
    loader->was_renamed =
        mlrt_allocate(&loader->arena, loader->sources->renames.count, sizeof(bool));
    if (loader->arena.error->failed)
        return false;
    bool has_files = loader->sources->paths.count || loader->model->embedded_weights;
    return !has_files || (index_names(loader) && read_files(loader));
}

bool mlrt_match_weights(const MlrtModel *model, const MlrtWeightSources *sources,
                        MlrtError *error) {
    Loader loader = {.model = model, .sources = sources, .arena.error = error};
    match_all(&loader);
    mlrt_arena_free(&loader.arena);
    return !error->failed;
}

bool mlrt_set_weights(MlrtEngine *engine, const MlrtWeightSources *sources) {
    Loader loader = {.model = engine->model, .sources = sources, .arena.error = engine->error};
    if (match_all(&loader))
        apply(engine, loader.arrays);
    mlrt_arena_free(&loader.arena);
    return !engine->error->failed;
}

bool mlrt_write_weights(MlrtEngine *engine, const char *path) {
    const MlrtModel *model = engine->model;
    MlrtArena arena = {.error = engine->error};
    MlrtSaved *tensors = mlrt_allocate(&arena, count_names(model), sizeof *tensors);
    int64_t count = 0;
    for (int64_t i = 0; tensors && i < model->global_count; i++) {
        const MlrtGlobal *global = &model->globals[i];
        for (int64_t j = 0; mlrt_is_weight(global) && j <= global->alias_count; j++) {
            tensors[count] = (MlrtSaved){.tensor = global->tensor, .global = global};
            tensors[count++].tensor.name = mlrt_global_name(global, j);
        }
    }
    mlrt_save_tensors(engine, path, MLRT_WEIGHTS_KIND, tensors, count);
    mlrt_arena_free(&arena);
    return !engine->error->failed;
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
