#include "runtime/weight_names.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

typedef struct MlrtName {
    const char *name, *bare_name; /* the second is without wrappers */
    const MlrtGlobal *global;
} Name;

/* Whole parts of a name, and what takes their place. A list ends with NULL. */
typedef struct {
    const char *from, *to;
} Spelling;

static const Spelling wrappers[] = {{"module.", ""}, {"_orig_mod.", ""}, {0}};

/* From a file's names to those that PyTorch has today. */
static const Spelling modern[] = {
    {"gamma", "weight"},
    {"beta", "bias"},
    {"weight_g", "parametrizations.weight.original0"},
    {"weight_v", "parametrizations.weight.original1"},
    {0},
};

/* From a PEFT model's names to those in its saved adapter, and to those of the model inside it. */
static const Spelling in_adapter[] = {
    {"lora_magnitude_vector.default.weight", "lora_magnitude_vector"},
    {"modules_to_save.default.", ""},
    {"default.", ""},
    {"lora_embedding_A.default", "lora_embedding_A"},
    {"lora_embedding_B.default", "lora_embedding_B"},
    {"ia3_l.default", "ia3_l"},
    {0},
};
static const Spelling in_base_model[] = {
    {"base_model.model.", ""}, {"base_layer.", ""}, {"original_module.", ""}, {0}};

/* With the dot after it, if there is one. */
static size_t part_length(const char *name) {
    size_t length = strcspn(name, ".");
    return length + (name[length] == '.');
}

/* A spelling that has no final dot must end the name. */
static const Spelling *spelling_at(const Spelling *spellings, const char *at) {
    for (; spellings->from; spellings++) {
        size_t length = strlen(spellings->from);
        if (!strncmp(at, spellings->from, length) && (at[length - 1] == '.' || !at[length]))
            return spellings;
    }
    return NULL;
}

/* NULL if there is no memory. Only a spelling that ends the name makes it longer. */
static const char *respelled(MlrtArena *arena, const Spelling *spellings, const char *name) {
    enum { MOST_GROWTH = 32 };
    char *result = mlrt_allocate(arena, strlen(name) + MOST_GROWTH, 1);
    for (char *out = result; result && *name;) {
        const Spelling *spelling = spelling_at(spellings, name);
        size_t length = spelling ? strlen(spelling->from) : part_length(name);
        out = spelling ? stpcpy(out, spelling->to) : mempcpy(out, name, length);
        name += length;
    }
    return result;
}

size_t mlrt_wrapper_length(const char *name) {
    const Spelling *wrapper = spelling_at(wrappers, name);
    return wrapper ? strlen(wrapper->from) : 0;
}

/* Whether dropping some wrappers from `stored` gives `name`, which may have such parts itself. */
static bool unwraps_to(const char *stored, const char *name) {
    for (; *stored; stored += part_length(stored)) {
        if (!strncmp(stored, name, part_length(stored)))
            name += part_length(stored);
        else if (!mlrt_wrapper_length(stored))
            return false;
    }
    return !*name;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const Name *)a)->bare_name, ((const Name *)b)->bare_name);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void add_name(MlrtWeightNames *names, MlrtNameTable *table, const char *name,
                     const MlrtGlobal *global) {
    table->items[table->count++] = (Name){name, respelled(names->arena, wrappers, name), global};
    names->paths[names->path_count++] = name;
}

static void add_names(MlrtWeightNames *names, const char *name, const MlrtGlobal *global) {
    const Spelling *forms[] = {in_adapter, in_base_model};
    add_name(names, &names->own, name, global);
    for (int i = 0; i < MLRT_COUNT_OF(forms); i++) {
        const char *other = respelled(names->arena, forms[i], name);
        if (other && strcmp(other, name) != 0)
            add_name(names, &names->peft, other, global);
    }
}

bool mlrt_index_weight_names(MlrtWeightNames *names, MlrtArena *arena, const MlrtModel *model) {
    int64_t count = mlrt_weight_name_count(model);
    *names = (MlrtWeightNames){
        .arena = arena,
        .own.items = mlrt_allocate(arena, count, sizeof(Name)),
        .peft.items = mlrt_allocate(arena, 2 * count, sizeof(Name)),
        .paths = mlrt_allocate(arena, 3 * count + model->layer_count, sizeof(char *))};
    for (int64_t i = 0; i < model->global_count && !arena->error->failed; i++) {
        const MlrtGlobal *global = &model->globals[i];
        for (int64_t j = 0; mlrt_is_weight(global) && j <= global->alias_count; j++)
            add_names(names, mlrt_global_name(global, j), global);
    }
    for (int64_t i = 0; i < model->layer_count && !arena->error->failed; i++)
        names->paths[names->path_count++] =
            mlrt_arena_printf(arena, "%s%s", model->layers[i], *model->layers[i] ? "." : "");
    if (arena->error->failed)
        return false;
    qsort(names->own.items, names->own.count, sizeof(Name), compare_names);
    qsort(names->peft.items, names->peft.count, sizeof(Name), compare_names);
    qsort(names->paths, names->path_count, sizeof(char *), compare_paths);
    return true;
}

static const MlrtGlobal *look_up(MlrtArena *arena, const MlrtNameTable *table, const char *stored) {
    Name key = {.bare_name = stored ? respelled(arena, wrappers, stored) : NULL};
    const Name *at =
        key.bare_name ? bsearch(&key, table->items, table->count, sizeof key, compare_names) : NULL;
    if (!at)
        return NULL;
    while (at > table->items && !compare_names(at - 1, &key))
        at--;
    const Name *best = NULL;
    for (; at < table->items + table->count && !compare_names(at, &key); at++)
        if (unwraps_to(stored, at->name) && (!best || strlen(at->name) > strlen(best->name)))
            best = at;
    return best ? best->global : NULL;
}

const MlrtGlobal *mlrt_match_name(const MlrtWeightNames *names, const char *stored) {
    return look_up(names->arena, &names->own, stored);
}

const MlrtGlobal *mlrt_match_other_spelling(const MlrtWeightNames *names, const char *stored) {
    const char *today = respelled(names->arena, modern, stored);
    const MlrtGlobal *global = look_up(names->arena, &names->peft, stored);
    if (!global)
        global = look_up(names->arena, &names->own, today);
    return global ? global : look_up(names->arena, &names->peft, today);
}

/*
 * Finds the first path that starts with `length` bytes of `name` and goes on with `least` or a
 * later character. Gives what follows those bytes, or NULL.
 */
static const char *rest_of_path(const MlrtWeightNames *names, const char *name, size_t length,
                                char least) {
    int64_t low = 0, high = names->path_count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        const char *path = names->paths[middle];
        int order = strncmp(path, name, length);
        if (order < 0 || (order == 0 && (unsigned char)path[length] < (unsigned char)least))
            low = middle + 1;
        else
            high = middle;
    }
    return low < names->path_count && !strncmp(names->paths[low], name, length)
               ? names->paths[low] + length
               : NULL;
}

/*
 * Follows the name to its first part that the model lacks. If the model has the built-in layers
 * `blocks.0.fc` and `blocks.1.fc`:
 *
 *   blocks.1.fc.scale     stops at `scale`, inside a built-in layer    -> blocks.1.fc.scale
 *   blocks.2.fc.weight    stops at `2`, beside other items             -> blocks.2.
 *   blocks.1.mask         stops at `mask`, in the user's own module    -> NULL
 */
static const char *find_foreign(const MlrtWeightNames *names, const char *name) {
    bool is_in_layer = false;
    for (size_t start = 0; name[start]; start += part_length(name + start)) {
        size_t end = start + part_length(name + start);
        const char *first = rest_of_path(names, name, start, '\0');
        const char *item = rest_of_path(names, name, start, '0');
        /* A model that is one built-in layer has every name inside it, even those set aside. */
        is_in_layer |= first && !*first && (start > 0 || !name[end]);
        if (rest_of_path(names, name, end, '\0') && name[end])
            continue;
        bool is_index = strspn(name + start, "0123456789") == MAX(strcspn(name + start, "."), 1);
        return is_in_layer || (is_index && item && isdigit((unsigned char)*item))
                   ? mlrt_arena_printf(names->arena, "%.*s", (int)end, name)
                   : NULL;
    }
    return NULL;
}

const char *mlrt_foreign_prefix(const MlrtWeightNames *names, const char *stored) {
    const char *bare = respelled(names->arena, wrappers, stored);
    const char *prefix = find_foreign(names, stored);
    return prefix || !bare ? prefix : find_foreign(names, bare);
}
