#include "runtime/files/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/files/scanner.h"

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000, DATA_ALIGNMENT = 64 };

#define KIND_KEY "mlower.kind"
#define VERSION_KEY "mlower.version"

typedef struct {
    MlrtSafetensors *contents;
    int64_t capacity;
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
    return false;
}

static bool check_entry(const Reader *reader, Entry *entry, MlrtError *error) {
    const char *path = reader->contents->path;
    MlrtTensor *tensor = &entry->tensor;
    while (tensor->dtype < MLRT_TYPE_COUNT &&
           strcmp(mlrt_types[tensor->dtype].safetensors, entry->dtype) != 0)
        tensor->dtype++;
    if (tensor->dtype == MLRT_TYPE_COUNT || !*entry->dtype)
        return mlrt_fail(error, "%s: `%s` has the type `%s`, which mlower does not read", path,
                         tensor->name, entry->dtype);
    int64_t begin = entry->offsets.shape[0], end = entry->offsets.shape[1], bytes;
    if (!mlrt_checked_bytes(tensor, &bytes) || end - begin != bytes)
        return mlrt_fail(error, "%s is damaged: `%s` is %s, but has %" PRId64 " bytes", path,
                         tensor->name, mlrt_type_phrase(tensor).text, end - begin);
    if (end > reader->data_bytes)
        return mlrt_fail(error, "%s is cut short: `%s` ends %s past its end", path, tensor->name,
                         mlrt_bytes_phrase(end - reader->data_bytes).text);
    return true;
}

static bool add_array(Reader *reader, MlrtArena *arena, MlrtArray array) {
    MlrtSafetensors *contents = reader->contents;
    if (contents->count == reader->capacity) {
        reader->capacity = 2 * reader->capacity + 16;
        MlrtArray *arrays = mlrt_allocate(arena, reader->capacity, sizeof array);
        if (!arrays)
            return false;
        if (contents->count)
            memcpy(arrays, contents->arrays, contents->count * sizeof array);
        contents->arrays = arrays;
    }
    contents->arrays[contents->count++] = array;
    return true;
}

static bool scan_member(MlrtScanner *scanner, const char *key, void *context) {
    Reader *reader = context;
    if (!strcmp(key, "__metadata__"))
        return mlrt_scan_word(scanner, "null") ||
               mlrt_scan_object(scanner, scan_metadata, reader->contents);
    Entry entry = {.tensor.name = key};
    if (!mlrt_scan_object(scanner, scan_field, &entry) || !entry.dtype || !entry.tensor.shape ||
        entry.offsets.rank != 2 || !check_entry(reader, &entry, scanner->arena->error))
        return false;
    return add_array(reader, scanner->arena,
                     (MlrtArray){.tensor = entry.tensor,
                                 .path = reader->contents->path,
                                 .data = reader->data + entry.offsets.shape[0]});
}

static int compare_arrays(const void *a, const void *b) {
    return strcmp(((const MlrtArray *)a)->tensor.name, ((const MlrtArray *)b)->tensor.name);
}

static bool sort_arrays(MlrtSafetensors *contents, MlrtError *error) {
    if (contents->count)
        qsort(contents->arrays, contents->count, sizeof(MlrtArray), compare_arrays);
    for (int64_t i = 1; i < contents->count; i++)
        if (!compare_arrays(&contents->arrays[i - 1], &contents->arrays[i]))
            return mlrt_fail(error, "%s is damaged: it has `%s` twice", contents->path,
                             contents->arrays[i].tensor.name);
    return true;
}

bool mlrt_parse_safetensors(MlrtArena *arena, const MlrtFile *file, MlrtSafetensors *contents) {
    *contents = (MlrtSafetensors){.path = file->path};
    uint64_t length = 0;
    memcpy(&length, file->data, MIN(file->bytes, LENGTH_BYTES));
    if (file->bytes <= LENGTH_BYTES || length > MAX_HEADER_BYTES || file->data[LENGTH_BYTES] != '{')
        return mlrt_refuse_format(file, "a safetensors file", arena->error);
    int64_t data_start = LENGTH_BYTES + (int64_t)length;
    if (data_start > file->bytes)
        return mlrt_fail(arena->error, "%s is cut short: it ends inside its header", file->path);
    Reader reader = {.contents = contents,
                     .data = file->data + data_start,
                     .data_bytes = file->bytes - data_start};
    MlrtScanner scanner = {file->data + LENGTH_BYTES, reader.data, arena};
    if (!mlrt_scan_object(&scanner, scan_member, &reader) || !mlrt_scan_end(&scanner))
        return mlrt_fail(arena->error, "%s is damaged: its header is wrong at byte %td", file->path,
                         scanner.at - file->data);
    return sort_arrays(contents, arena->error);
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
