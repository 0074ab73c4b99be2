#include "runtime/command/sources.h"

#include <ctype.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/files/npy.h"

enum { LISTED_NAMES = 8 };

typedef struct {
    const char *name; /* NULL for a safetensors file */
    const char *path;
    const char *type; /* DTYPE[+SKIP] for raw numbers, or else NULL */
    int64_t dtype, skip;
    MlrtSafetensors contents;
} Source;

static bool exists(const char *path) {
    return !access(path, F_OK);
}

static bool is_same_inode(const char *a, const char *b) {
    struct stat first, second;
    return !stat(a, &first) && !stat(b, &second) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino && !S_ISCHR(first.st_mode);
}

bool mlrt_is_same_file(const char *a, const char *b) {
    if (exists(a) || exists(b))
        return is_same_inode(a, b);
    const char *a_slash = strrchr(a, '/'), *b_slash = strrchr(b, '/');
    char a_copy[PATH_MAX], b_copy[PATH_MAX];
    snprintf(a_copy, sizeof a_copy, "%s", a);
    snprintf(b_copy, sizeof b_copy, "%s", b);
    return !strcmp(a_slash ? a_slash + 1 : a, b_slash ? b_slash + 1 : b) &&
           is_same_inode(dirname(a_copy), dirname(b_copy));
}

/* The entry point that has all the inputs and targets. */
static const MlrtEntry *widest_entry(const MlrtModel *model) {
    const MlrtEntry *widest = mlrt_entry(model, MLRT_ENTRY_INFER);
    MLRT_EACH_ENTRY (entry, model)
        if (entry->kind != MLRT_ENTRY_INFER && entry->input_count > widest->input_count)
            widest = entry;
    return widest;
}

static int64_t find_input(const MlrtEntry *entry, const char *name) {
    for (int64_t i = 0; i < entry->input_count; i++)
        if (!strcmp(entry->inputs[i].tensor.name, name))
            return i;
    return -1;
}

/* Paths may have `=` and `:` in them, so a file that exists under the whole text is that file. */
static bool split_source(MlrtArena *arena, const char *text, Source *source) {
    *source = (Source){.path = text};
    const char *equals = strchr(text, '=');
    if (!equals || exists(text) || memchr(text, '/', equals - text))
        return true;
    source->name = mlrt_arena_printf(arena, "%.*s", (int)(equals - text), text);
    source->path = equals + 1;
    const char *colon = strrchr(source->path, ':');
    if (colon && !exists(source->path) && !strchr(colon, '/')) {
        source->type = colon + 1;
        source->path = mlrt_arena_printf(arena, "%.*s", (int)(colon - source->path), source->path);
    }
    return !arena->error->failed;
}

static bool parse_raw_type(Source *source, MlrtError *error) {
    size_t length = strcspn(source->type, "+");
    const char *plus = source->type + length;
    char *end = NULL;
    if (*plus)
        source->skip = strtoll(plus + 1, &end, 10);
    bool has_good_skip = !*plus || (isdigit((unsigned char)plus[1]) && !*end);
    for (source->dtype = 0; has_good_skip && source->dtype < MLRT_TYPE_COUNT; source->dtype++) {
        const char *name = mlrt_types[source->dtype].name;
        if (strlen(name) == length && !strncmp(name, source->type, length))
            return true;
    }
    mlrt_fail(error, "%s: `%s` is not DTYPE or DTYPE+SKIP\nnote: the types are", source->path,
              source->type);
    for (int dtype = 0; dtype < MLRT_TYPE_COUNT; dtype++)
        mlrt_error_append(error, "%s %s", dtype ? "," : "", mlrt_types[dtype].name);
    return false;
}

static bool has_extension(const char *path, const char *const *extensions) {
    const char *dot = strrchr(path, '.');
    for (; dot && *extensions; extensions++)
        if (!strcasecmp(dot + 1, *extensions))
            return true;
    return false;
}

/* Any bytes are raw numbers, so a file of another format is known by its name or its magic. */
static bool is_other_format(const MlrtFile *file) {
    static const char *const extensions[] = {"safetensors", "npz", "pt", "pth", "gz", "zip", NULL};
    return file->bytes == 0 || mlrt_file_starts_with(file, "\x93NUMPY") ||
           has_extension(file->path, extensions);
}

/* Views of one file at different skips get equal lengths, so that they hold equal batches. */
static int64_t longest_skip(const Source *sources, int count, const Source *source) {
    int64_t skip = 0;
    for (const Source *other = sources; other < sources + count; other++)
        if (other->type && other->dtype == source->dtype &&
            is_same_inode(other->path, source->path))
            skip = MAX(skip, other->skip);
    return MAX(skip, source->skip);
}

static bool cut_raw(MlrtArena *arena, const MlrtFile *file, const Source *source, int64_t unused,
                    const MlrtTensor *wanted, MlrtArray *array) {
    static const char *const tables[] = {"csv", "tsv", NULL};
    const MlrtType *type = &mlrt_types[source->dtype];
    if (is_other_format(file) || (type->bytes > 1 && has_extension(file->path, tables)))
        return mlrt_refuse_format(file, "raw numbers", arena->error);
    if (file->bytes % type->bytes)
        return mlrt_fail(arena->error, "%s has %" PRId64 " bytes, but each %s takes %d", file->path,
                         file->bytes, type->name, type->bytes);
    int64_t count = file->bytes / type->bytes, rank = MAX(wanted->rank, 1);
    if (unused >= count)
        return mlrt_fail(arena->error, "%s has %" PRId64 " numbers, too few to skip %" PRId64,
                         file->path, count, unused);
    int64_t *shape = mlrt_allocate(arena, rank, sizeof *shape);
    if (!shape)
        return false;
    for (int64_t axis = 1; axis < rank; axis++)
        shape[axis] = wanted->shape[axis];
    shape[0] = (count - unused) / MAX(mlrt_row_elements(wanted), 1);
    *array = (MlrtArray){.tensor = {source->name, source->dtype, rank, shape},
                         .path = file->path,
                         .data = file->data + source->skip * type->bytes};
    return true;
}

static bool give(MlrtArray *place, const MlrtArray *array, MlrtError *error) {
    if (place->path)
        return mlrt_fail(error,
                         "`%s` is given twice, in %s and in %s\nnote: several files give "
                         "different tensors; they are not joined",
                         array->tensor.name, place->path, array->path);
    *place = *array;
    return true;
}

static bool reject_name(const MlrtEntry *entry, const Source *source, MlrtError *error) {
    mlrt_fail(error, "the model has no input or target `%s`, for %s\nnote: it has", source->name,
              source->path);
    for (int64_t i = 0; i < entry->input_count; i++)
        mlrt_error_append(error, "%s `%s`", i ? "," : "", entry->inputs[i].tensor.name);
    return false;
}

static bool open_source(MlrtCommand *command, Source *sources, int count, Source *source,
                        const MlrtEntry *entry, MlrtArray *arrays) {
    MlrtArena *arena = &command->arena;
    MlrtError *error = &command->error;
    int64_t input = source->name ? find_input(entry, source->name) : 0;
    if (input < 0) /* `infer` may be given the targets too */
        return find_input(widest_entry(command->model), source->name) >= 0 ||
               reject_name(widest_entry(command->model), source, error);
    MlrtFile file;
    MlrtArray array;
    if (!mlrt_map_file(arena, source->path, &file))
        return false;
    if (source->type)
        return cut_raw(arena, &file, source, longest_skip(sources, count, source),
                       &entry->inputs[input].tensor, &array) &&
               give(&arrays[input], &array, error);
    if (source->name) {
        if (mlrt_parse_npy(arena, &file, source->name, &array))
            return give(&arrays[input], &array, error);
        return !mlrt_file_starts_with(&file, "\x93NUMPY") &&
               mlrt_error_append(error, "\nnote: raw numbers need their type, as in %s=%s:uint16",
                                 source->name, source->path);
    }
    if (!mlrt_parse_safetensors(arena, &file, &source->contents))
        return false;
    for (int64_t i = 0; i < entry->input_count; i++) {
        const MlrtArray *found = mlrt_find_array(&source->contents, entry->inputs[i].tensor.name);
        if (found && !give(&arrays[i], found, error))
            return false;
    }
    return true;
}

static bool report_missing(const MlrtInput *input, const Source *sources, int count,
                           MlrtError *error) {
    mlrt_fail(error, "the data has no `%s`, which the model takes as %s of %s", input->tensor.name,
              input->is_target ? "a target" : "an input", mlrt_type_phrase(&input->tensor).text);
    for (const Source *source = sources; source < sources + count; source++) {
        const MlrtSafetensors *contents = &source->contents;
        if (source->name)
            continue;
        mlrt_error_append(error, "\nnote: %s has%s", source->path,
                          contents->count ? "" : " nothing");
        for (int64_t i = 0; i < MIN(contents->count, LISTED_NAMES); i++)
            mlrt_error_append(error, "%s `%s`", i ? "," : "", contents->arrays[i].tensor.name);
        if (contents->count > LISTED_NAMES)
            mlrt_error_append(error, " and more");
    }
    return false;
}

bool mlrt_open_sources(MlrtCommand *command, const MlrtStrings *texts, const MlrtEntry *entry,
                       MlrtArray *arrays) {
    Source *sources = mlrt_allocate(&command->arena, texts->count, sizeof *sources);
    if (!sources)
        return false;
    for (int i = 0; i < texts->count; i++)
        if (!split_source(&command->arena, texts->items[i], &sources[i]) ||
            (sources[i].type && !parse_raw_type(&sources[i], &command->error)))
            return false;
    for (int i = 0; i < texts->count; i++)
        if (!open_source(command, sources, texts->count, &sources[i], entry, arrays))
            return false;
    for (int64_t i = 0; i < entry->input_count; i++)
        if (!arrays[i].path)
            return report_missing(&entry->inputs[i], sources, texts->count, &command->error);
    return true;
}

bool mlrt_check_not_data(MlrtCommand *command, const char *option, const char *output) {
    const MlrtStrings *lists[] = {&command->arguments.data, &command->arguments.validate};
    for (int list = 0; list < MLRT_COUNT_OF(lists); list++)
        for (int i = 0; i < lists[list]->count; i++) {
            Source source;
            if (split_source(&command->arena, lists[list]->items[i], &source) &&
                is_same_inode(source.path, output))
                mlrt_fail(&command->error, "%s would overwrite the data in %s", option, output);
        }
    return !command->error.failed;
}

bool mlrt_check_not_weights(MlrtCommand *command, const char *option, const char *output) {
    const MlrtStrings *paths = &command->arguments.weights.paths;
    for (int i = 0; i < paths->count; i++)
        if (is_same_inode(paths->items[i], output))
            return mlrt_fail(&command->error, "%s would overwrite the weights in %s", option,
                             output);
    return true;
}
