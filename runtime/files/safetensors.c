#include "runtime/files/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/files/formats.h"
#include "runtime/files/scanner.h"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000, DATA_ALIGNMENT = 64 };

#define KIND_KEY "mlower.kind"
#define VERSION_KEY "mlower.version"

typedef struct {
    int64_t begin, end;
    const char *name;
} Range;

typedef struct {
    MlrtSafetensors *contents;
    Range *ranges; /* for each array */
    const char *data;
    int64_t data_bytes;
} Reader;

/* A tensor's entry in the header. */
typedef struct {
    MlrtTensor tensor, offsets;
    const char *dtype;
} Entry;

static bool scan_metadata(MlrtScanner *scanner, const char *key, void *context) {
    MlrtSafetensors *contents = context;
    const char *value = mlrt_scan_string(scanner);
    if (!strcmp(key, KIND_KEY))
        contents->kind = value;
    if (!strcmp(key, VERSION_KEY))
        contents->version = value;
    return value != NULL;
}

static bool scan_field(MlrtScanner *scanner, const char *key, void *context) {
    Entry *entry = context;
    if (!strcmp(key, "shape"))
        return mlrt_scan_shape(scanner, "[", "]", &entry->tensor);
    if (!strcmp(key, "data_offsets"))
        return mlrt_scan_shape(scanner, "[", "]", &entry->offsets);
    if (!strcmp(key, "dtype"))
        return (entry->dtype = mlrt_scan_string(scanner)) != NULL;
    return mlrt_skip_value(scanner);
}

static int64_t find_type(const char *name) {
    for (int64_t dtype = 0; *name && dtype < MLRT_TYPE_COUNT; dtype++)
        if (!strcmp(mlrt_types[dtype].safetensors, name))
            return dtype;
    return MLRT_UNKNOWN_TYPE;
}

static bool check_range(const Reader *reader, const MlrtTensor *tensor, Range range,
                        MlrtError *error) {
    const char *path = reader->contents->path;
    int64_t bytes, length = range.end - range.begin;
    if (!mlrt_checked_bytes(tensor, &bytes) ||
        (tensor->dtype == MLRT_UNKNOWN_TYPE ? length < 0 : length != bytes))
        return mlrt_fail(error, "%s is damaged: `%s` is %s, but has %" PRId64 " bytes", path,
                         tensor->name, mlrt_type_phrase(tensor).text, length);
    if (range.end > reader->data_bytes)
        return mlrt_fail(error, "%s is cut short: `%s` ends %s past its end", path, tensor->name,
                         mlrt_bytes_phrase(range.end - reader->data_bytes).text);
    return true;
}

static bool add_array(Reader *reader, MlrtArena *arena, Entry *entry) {
    MlrtSafetensors *contents = reader->contents;
    Range range = {entry->offsets.shape[0], entry->offsets.shape[1], entry->tensor.name};
    entry->tensor.dtype = find_type(entry->dtype);
    contents->arrays = mlrt_grow(arena, contents->arrays, contents->count, sizeof(MlrtArray));
    reader->ranges = mlrt_grow(arena, reader->ranges, contents->count, sizeof range);
    if (!contents->arrays || !reader->ranges ||
        !check_range(reader, &entry->tensor, range, arena->error))
        return false;
    reader->ranges[contents->count] = range;
    contents->arrays[contents->count++] = (MlrtArray){.tensor = entry->tensor,
                                                      .path = contents->path,
                                                      .data = reader->data + range.begin,
                                                      .type_name = entry->dtype};
    return true;
}

static bool scan_member(MlrtScanner *scanner, const char *key, void *context) {
    Reader *reader = context;
    if (!strcmp(key, "__metadata__"))
        return mlrt_scan_word(scanner, "null") ||
               mlrt_scan_object(scanner, scan_metadata, reader->contents);
    Entry entry = {.tensor.name = key};
    return mlrt_scan_object(scanner, scan_field, &entry) && entry.dtype && entry.tensor.shape &&
           entry.offsets.rank == 2 && add_array(reader, scanner->arena, &entry);
}

static int compare_ranges(const void *left, const void *right) {
    const Range *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

/* The format gives each byte to exactly one tensor. */
static bool check_coverage(const Reader *reader, MlrtError *error) {
    const char *path = reader->contents->path;
    int64_t count = reader->contents->count, end = 0;
    if (count)
        qsort(reader->ranges, count, sizeof(Range), compare_ranges);
    for (int64_t i = 0; i <= count; i++) {
        int64_t begin = i < count ? reader->ranges[i].begin : reader->data_bytes;
        if (begin < end)
            return mlrt_fail(error, "%s is damaged: `%s` and `%s` overlap", path,
                             reader->ranges[i - 1].name, reader->ranges[i].name);
        if (begin > end)
            return mlrt_fail(error, "%s is damaged: it has %s of no tensor", path,
                             mlrt_bytes_phrase(begin - end).text);
        if (i < count)
            end = reader->ranges[i].end;
    }
    return true;
}

static int compare_arrays(const void *a, const void *b) {
    return strcmp(((const MlrtArray *)a)->tensor.name, ((const MlrtArray *)b)->tensor.name);
}

bool mlrt_sort_arrays(MlrtSafetensors *contents, MlrtError *error) {
    if (contents->count)
        qsort(contents->arrays, contents->count, sizeof(MlrtArray), compare_arrays);
    for (int64_t i = 1; i < contents->count; i++)
        if (!compare_arrays(&contents->arrays[i - 1], &contents->arrays[i]))
            return mlrt_fail(error, "%s is damaged: it has `%s` twice", contents->path,
                             contents->arrays[i].tensor.name);
    return true;
}

int64_t mlrt_safetensors_header_bytes(const MlrtFile *file) {
    uint64_t length = mlrt_file_number(file, 0, LENGTH_BYTES);
    return length <= MAX_HEADER_BYTES && mlrt_file_has(file, LENGTH_BYTES, "{")
               ? LENGTH_BYTES + (int64_t)length
               : 0;
}

bool mlrt_parse_safetensors(MlrtArena *arena, const MlrtFile *file, MlrtSafetensors *contents) {
    *contents = (MlrtSafetensors){.path = file->path};
    int64_t data_start = mlrt_safetensors_header_bytes(file);
    if (!data_start)
        return mlrt_refuse_format(file, "a safetensors file", arena->error);
    if (data_start > file->bytes)
        return mlrt_fail(arena->error, "%s is cut short: it ends inside its header", file->path);
    Reader reader = {.contents = contents,
                     .data = file->data + data_start,
                     .data_bytes = file->bytes - data_start};
    MlrtScanner scanner = {file->data + LENGTH_BYTES, reader.data, arena};
    if (!mlrt_scan_object(&scanner, scan_member, &reader) || !mlrt_scan_end(&scanner))
        return mlrt_fail(arena->error, "%s is damaged: its header is wrong at byte %td", file->path,
                         scanner.at - file->data);
    return mlrt_sort_arrays(contents, arena->error) && check_coverage(&reader, arena->error);
}

const MlrtArray *mlrt_find_array(const MlrtSafetensors *contents, const char *name) {
    MlrtArray key = {.tensor.name = name};
    if (!contents->count)
        return NULL;
    return bsearch(&key, contents->arrays, contents->count, sizeof key, compare_arrays);
}

static int compare_records(const void *a, const void *b) {
    const MlrtTensor *first = &((const MlrtRecord *)a)->tensor;
    const MlrtTensor *second = &((const MlrtRecord *)b)->tensor;
    int wider = mlrt_types[second->dtype].bytes - mlrt_types[first->dtype].bytes;
    return wider ? wider : strcmp(first->name, second->name);
}

static void print_entry(FILE *out, const MlrtRecord *record) {
    const MlrtTensor *tensor = &record->tensor;
    mlrt_print_json_string(out, tensor->name);
    fprintf(out, ":{\"dtype\":\"%s\",\"shape\":[", mlrt_types[tensor->dtype].safetensors);
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        fprintf(out, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
    fprintf(out, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", record->offset,
            record->offset + mlrt_tensor_bytes(tensor));
}

bool mlrt_lay_out_safetensors(MlrtArena *arena, MlrtRecord *records, int64_t count,
                              const char *kind, const char *version, MlrtFile *header) {
    qsort(records, count, sizeof *records, compare_records);
    char *json = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&json, &length);
    if (!out)
        return mlrt_fail(arena->error, "out of memory");
    fprintf(out, "{\"__metadata__\":{\"format\":\"pt\",\"%s\":\"%s\",\"%s\":\"%s\"}", KIND_KEY,
            kind, VERSION_KEY, version);
    for (int64_t i = 0, offset = 0; i < count; offset += mlrt_tensor_bytes(&records[i++].tensor)) {
        records[i].offset = offset;
        fputc(',', out);
        print_entry(out, &records[i]);
    }
    fputc('}', out);
    bool is_whole = !ferror(out);
    is_whole &= !fclose(out);

    int64_t bytes = mlrt_round_up(LENGTH_BYTES + (int64_t)length, DATA_ALIGNMENT);
    int64_t padded = bytes - LENGTH_BYTES;
    char *data = is_whole ? mlrt_allocate(arena, bytes, 1) : NULL;
    if (data) {
        memset(data, ' ', bytes);
        memcpy(data, &padded, LENGTH_BYTES);
        memcpy(data + LENGTH_BYTES, json, length);
    }
    free(json);
    for (int64_t i = 0; i < count; i++)
        records[i].offset += bytes;
    *header = (MlrtFile){.data = data, .bytes = bytes};
    return data || mlrt_fail(arena->error, "out of memory");
}
