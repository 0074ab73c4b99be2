#include "runtime/command/sources.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/files/formats.h"
#include "runtime/files/idx.h"
#include "runtime/files/npy.h"
#include "runtime/files/npz.h"
#include "runtime/files/output.h"
#include "runtime/files/raw.h"
#include "runtime/state_dicts.h"

enum { LISTED_NAMES = 8 };

typedef struct {
    const char *name; /* NULL for a file that names its tensors */
    const char *path;
    const char *type; /* DTYPE[+SKIP] for raw numbers, or else NULL */
    MlrtRawView view;
    struct stat status; /* of a raw file */
    MlrtSafetensors contents;
    MlrtNpz archive;
} Source;

typedef struct {
    MlrtArena *arena;
    const MlrtEntry *widest, *entry;
    Source *sources;
    int count;
    MlrtColumn *columns;
} Reader;

static bool exists(const char *path) {
    return !access(path, F_OK);
}

/* The entry point that has all the inputs and targets, or the one that --entry names. */
static const MlrtEntry *widest_entry(const MlrtCommand *command) {
    const MlrtEntry *widest = mlrt_verb_entry(command, MLRT_INFER);
    MLRT_EACH_ENTRY (entry, command->model)
        if (!command->arguments.entry && entry->kind != MLRT_ENTRY_INFER &&
            entry->input_count > widest->input_count)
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
    MlrtRawView *view = &source->view;
    size_t length = strcspn(source->type, "+");
    const char *plus = source->type + length;
    char *end = NULL;
    if (*plus)
        view->skip = strtoll(plus + 1, &end, 10);
    bool has_good_skip = !*plus || (isdigit((unsigned char)plus[1]) && !*end);
    for (view->dtype = 0; has_good_skip && view->dtype < MLRT_TYPE_COUNT; view->dtype++) {
        const char *name = mlrt_types[view->dtype].name;
        if (strlen(name) == length && !strncmp(name, source->type, length))
            return true;
    }
    mlrt_fail(error, "%s: `%s` is not DTYPE or DTYPE+SKIP\nnote: the types are", source->path,
              source->type);
    for (int dtype = 0; dtype < MLRT_TYPE_COUNT; dtype++)
        mlrt_error_append(error, "%s %s", dtype ? "," : "", mlrt_types[dtype].name);
    return false;
}

static int64_t greatest_divisor(int64_t a, int64_t b) {
    return b ? greatest_divisor(b, a % b) : a;
}

static int64_t common_multiple(int64_t a, int64_t b) {
    int64_t multiple;
    return __builtin_mul_overflow(a / greatest_divisor(a, b), b, &multiple) ? INT64_MAX : multiple;
}

/* Two sources are equal if they read one file as one type. */
static int compare_raw_files(const void *left, const void *right) {
    const Source *a = *(Source *const *)left, *b = *(Source *const *)right;
    if (a->status.st_dev != b->status.st_dev)
        return a->status.st_dev < b->status.st_dev ? -1 : 1;
    if (a->status.st_ino != b->status.st_ino)
        return a->status.st_ino < b->status.st_ino ? -1 : 1;
    return (int)a->view.dtype - (int)b->view.dtype;
}

/* All views of one file are cut to one length, which is whole rows of each. */
static void join_views(const Reader *reader, Source *const *sources, int count) {
    int64_t longest_skip = 0, unit = 1;
    for (int i = 0; i < count; i++) {
        int64_t input = find_input(reader->entry, sources[i]->name);
        longest_skip = MAX(longest_skip, sources[i]->view.skip);
        if (input >= 0)
            unit = common_multiple(unit,
                                   MAX(mlrt_row_elements(&reader->entry->inputs[input].tensor), 1));
    }
    for (int i = 0; i < count; i++) {
        sources[i]->view.longest_skip = longest_skip;
        sources[i]->view.unit = unit;
    }
}

static void join_views_by_file(const Reader *reader) {
    Source **raw = mlrt_allocate(reader->arena, reader->count, sizeof *raw);
    if (!raw)
        return;
    int count = 0;
    for (int i = 0; i < reader->count; i++)
        if (reader->sources[i].type)
            raw[count++] = &reader->sources[i];
    qsort(raw, count, sizeof *raw, compare_raw_files);
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && !compare_raw_files(raw + first, raw + end))
            end++;
        join_views(reader, raw + first, end - first);
    }
}

static bool add_shard(Reader *reader, int64_t input, const MlrtArray *array) {
    MlrtColumn *column = &reader->columns[input];
    column->shards =
        mlrt_grow(reader->arena, column->shards, column->shard_count, sizeof(MlrtShard));
    if (!column->shards || !mlrt_array_check_type(array, reader->entry->inputs[input].tensor.dtype,
                                                  reader->arena->error))
        return false;
    column->shards[column->shard_count++] = (MlrtShard){.array = *array};
    return true;
}

static bool refuse_format(const Reader *reader, const MlrtFile *file, const char *expected) {
    const MlrtEntry *entry = reader->widest;
    mlrt_refuse_format(file, expected, reader->arena->error);
    return mlrt_recognise(file).kind == MLRT_TEXT &&
           mlrt_advise_on_table(
               file, entry->input_count ? entry->inputs[0].tensor.name : "x",
               entry->input_count > 1 ? entry->inputs[entry->input_count - 1].tensor.name : "label",
               reader->arena->error);
}

static bool read_raw(const Reader *reader, const Source *source, const MlrtFile *file,
                     const MlrtTensor *wanted, MlrtArray *array) {
    if (!mlrt_may_be_raw(file, &source->view))
        return refuse_format(reader, file, "raw numbers");
    return mlrt_cut_raw(reader->arena, file, &source->view, wanted, array);
}

/* IDX has no way to say channels or a flat image, so a row takes the model's shape if it can. */
static bool read_idx(MlrtArena *arena, const MlrtFile *file, const MlrtTensor *wanted,
                     MlrtArray *array) {
    if (!mlrt_parse_idx(arena, file, wanted->name, array))
        return false;
    return mlrt_row_elements(&array->tensor) != mlrt_row_elements(wanted) ||
           mlrt_shape_as_rows(arena, &array->tensor, mlrt_row_count(&array->tensor), wanted);
}

static bool read_named(const Reader *reader, const Source *source, const MlrtFile *file,
                       const MlrtTensor *wanted, MlrtArray *array) {
    if (source->type)
        return read_raw(reader, source, file, wanted, array);
    if (mlrt_npy_header_bytes(file))
        return mlrt_parse_npy(reader->arena, file, wanted->name, array);
    if (mlrt_idx_header_bytes(file))
        return read_idx(reader->arena, file, wanted, array);
    MlrtFormatKind kind = mlrt_recognise(file).kind;
    bool is_table = kind == MLRT_TEXT && (mlrt_is_numeric_text(file) || mlrt_is_named_table(file));
    bool may_be_raw = file->bytes && !is_table && (!kind || kind == MLRT_TEXT || kind == MLRT_JSON);
    if (!may_be_raw)
        return refuse_format(reader, file, "a .npy or IDX file");
    return mlrt_fail(reader->arena->error,
                     "%s is not a .npy or IDX file\nhelp: raw numbers need their type, as in "
                     "%s=%s:%s",
                     file->path, source->name, mlrt_shell_word(source->path).text,
                     kind ? "uint8" : "uint16");
}

static bool read_safetensors(Reader *reader, Source *source, const MlrtFile *file) {
    if (!mlrt_safetensors_header_bytes(file))
        return refuse_format(reader, file, "a safetensors or .npz file");
    if (!mlrt_parse_safetensors(reader->arena, file, &source->contents))
        return false;
    for (int64_t i = 0; i < reader->entry->input_count; i++) {
        const MlrtArray *array =
            mlrt_find_array(&source->contents, reader->entry->inputs[i].tensor.name);
        if (array && !add_shard(reader, i, array))
            return false;
    }
    return true;
}

static bool read_npz(Reader *reader, Source *source, const MlrtFile *file) {
    if (!mlrt_parse_npz(reader->arena, file, &source->archive))
        return false;
    for (int64_t i = 0; i < reader->entry->input_count; i++) {
        const MlrtNpzMember *member =
            mlrt_find_member(&source->archive, reader->entry->inputs[i].tensor.name);
        MlrtArray array;
        if (member && !(mlrt_read_member(reader->arena, &source->archive, member, &array) &&
                        add_shard(reader, i, &array)))
            return false;
    }
    return true;
}

static bool reject_name(const MlrtEntry *entry, const Source *source, MlrtError *error) {
    mlrt_fail(error, "the model has no input or target `%s`, for %s\nnote: it has", source->name,
              source->path);
    for (int64_t i = 0; i < entry->input_count; i++)
        mlrt_error_append(error, "%s `%s`", i ? "," : "", entry->inputs[i].tensor.name);
    return false;
}

static bool read_source(Reader *reader, Source *source) {
    int64_t input = source->name ? find_input(reader->entry, source->name) : 0;
    if (input < 0) /* `infer` may be given the targets too */
        return find_input(reader->widest, source->name) >= 0 ||
               reject_name(reader->widest, source, reader->arena->error);
    MlrtFile file;
    MlrtArray array;
    if (!mlrt_map_file(reader->arena, source->path, &file))
        return false;
    if (source->name)
        return read_named(reader, source, &file, &reader->entry->inputs[input].tensor, &array) &&
               add_shard(reader, input, &array);
    return mlrt_is_npz(&file) ? read_npz(reader, source, &file)
                              : read_safetensors(reader, source, &file);
}

static void list_names(const Source *source, MlrtError *error) {
    int64_t count = source->contents.count + source->archive.count;
    mlrt_error_append(error, "\nnote: %s has%s", source->path, count ? "" : " nothing");
    for (int64_t i = 0; i < MIN(count, LISTED_NAMES); i++)
        mlrt_error_append(error, "%s `%.150s`", i ? "," : "",
                          source->archive.count ? source->archive.members[i].name
                                                : source->contents.arrays[i].tensor.name);
    if (count > LISTED_NAMES)
        mlrt_error_append(error, " and more");
}

static bool check_complete(const Reader *reader) {
    MlrtError *error = reader->arena->error;
    for (int64_t i = 0; i < reader->entry->input_count; i++) {
        const MlrtInput *input = &reader->entry->inputs[i];
        if (reader->columns[i].shard_count)
            continue;
        mlrt_fail(error, "the data has no `%s`, which the model takes as %s of %s",
                  input->tensor.name, input->is_target ? "a target" : "an input",
                  mlrt_type_phrase(&input->tensor).text);
        for (int j = 0; j < MIN(reader->count, LISTED_NAMES); j++)
            if (!reader->sources[j].name)
                list_names(&reader->sources[j], error);
        return false;
    }
    return true;
}

/* A shard whose tensors have other names would be left out of the run in silence. */
static void warn_if_unused(MlrtCommand *command, const Source *source) {
    const MlrtEntry *entry = widest_entry(command);
    for (int64_t i = 0; i < entry->input_count; i++)
        if (source->name || mlrt_find_array(&source->contents, entry->inputs[i].tensor.name) ||
            mlrt_find_member(&source->archive, entry->inputs[i].tensor.name))
            return;
    MlrtError warning = {0};
    mlrt_fail(&warning, "ignoring %s, which has no input or target of the model", source->path);
    list_names(source, &warning);
    if (entry->input_count)
        mlrt_warn(command, warning.message);
}

MlrtColumn *mlrt_open_sources(MlrtCommand *command, const MlrtStrings *texts,
                              const MlrtEntry *entry) {
    MlrtArena *arena = &command->arena;
    Reader reader = {arena,        widest_entry(command),
                     entry,        mlrt_allocate(arena, texts->count, sizeof(Source)),
                     texts->count, mlrt_allocate(arena, entry->input_count, sizeof(MlrtColumn))};
    for (int i = 0; i < texts->count && !command->error.failed; i++) {
        Source *source = &reader.sources[i];
        if (split_source(arena, texts->items[i], source) && source->type &&
            parse_raw_type(source, &command->error))
            stat(source->path, &source->status);
    }
    if (!command->error.failed)
        join_views_by_file(&reader);
    for (int i = 0; i < texts->count && !command->error.failed; i++)
        read_source(&reader, &reader.sources[i]);
    if (command->error.failed || !check_complete(&reader))
        return NULL;
    for (int i = 0; i < texts->count; i++)
        warn_if_unused(command, &reader.sources[i]);
    return reader.columns;
}

bool mlrt_check_not_data(MlrtCommand *command, const char *option, const char *output) {
    const MlrtStrings *lists[] = {&command->arguments.data, &command->arguments.validate};
    for (int list = 0; list < MLRT_COUNT_OF(lists); list++)
        for (int i = 0; i < lists[list]->count; i++) {
            Source source;
            if (split_source(&command->arena, lists[list]->items[i], &source) &&
                mlrt_is_same_file(source.path, output))
                mlrt_fail(&command->error, "%s would overwrite the data in %s", option, output);
        }
    return !command->error.failed;
}

bool mlrt_check_not_weights(MlrtCommand *command, const char *option, const char *output) {
    if (!exists(output))
        return true;
    /* A path may stand for several files. One that is wrong is reported when the weights load. */
    MlrtError ignored = {0};
    MlrtArena arena = {.error = &ignored};
    MlrtStateDicts opened = {0};
    const MlrtStrings *paths = &command->arguments.weights.paths;
    for (int i = 0; i < paths->count; i++)
        mlrt_open_state_dicts(&arena, paths->items[i], &opened);
    for (int64_t i = 0; i < opened.file_count; i++)
        if (mlrt_is_same_file(opened.files[i].path, output))
            mlrt_fail(&command->error, "%s would overwrite the weights in %s", option, output);
    mlrt_arena_free(&arena);
    return !command->error.failed;
}
