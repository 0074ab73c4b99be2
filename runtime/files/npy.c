#include "runtime/files/npy.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/files/scanner.h"

enum { VERSION_AT = 6, LENGTH_AT = 8, LAST_VERSION = 3, DATA_ALIGNMENT = 64 };

#define MAGIC "\x93NUMPY"

/* `description` is a byte order, a kind and a size, as in "<f4". */
static bool set_type(MlrtArray *array, const char *description, MlrtError *error) {
    const char *code = description + (*description && strchr("<>|=", *description));
    for (int dtype = 0; dtype < MLRT_TYPE_COUNT; dtype++) {
        const MlrtType *type = &mlrt_types[dtype];
        if (type->kind != 'V' && !strcmp(code, mlrt_phrase("%c%d", type->kind, type->bytes).text)) {
            array->tensor.dtype = dtype;
            array->is_big_endian = *description == '>' && type->bytes > 1;
            return true;
        }
    }
    const char *what = *code == 'O'                   ? "Python objects"
                       : *code == 'U' || *code == 'S' ? "strings"
                                                      : "a type that mlower does not read";
    return mlrt_fail(error,
                     "%s holds %s (`%s`)\nhelp: save an array of numbers, such as "
                     "array.astype(\"float32\")",
                     array->path, what, description);
}

static bool scan_field(MlrtScanner *scanner, const char *key, void *context) {
    MlrtArray *array = context;
    MlrtError *error = scanner->arena->error;
    if (!strcmp(key, "shape"))
        return mlrt_scan_shape(scanner, "(", ")", &array->tensor);
    if (!strcmp(key, "fortran_order")) {
        array->is_column_major = mlrt_scan_word(scanner, "True");
        return array->is_column_major || mlrt_scan_word(scanner, "False");
    }
    if (strcmp(key, "descr") != 0)
        return false;
    if (mlrt_scan_word(scanner, "["))
        return mlrt_fail(error, "%s holds records\nhelp: save each field as an array of its own",
                         array->path);
    const char *description = mlrt_scan_string(scanner);
    return description && set_type(array, description, error);
}

static int length_bytes(const MlrtFile *file) {
    return mlrt_file_number(file, VERSION_AT, 1) == 1 ? 2 : 4;
}

int64_t mlrt_npy_header_bytes(const MlrtFile *file) {
    if (!mlrt_file_has(file, 0, MAGIC))
        return 0;
    return LENGTH_AT + length_bytes(file) +
           (int64_t)mlrt_file_number(file, LENGTH_AT, length_bytes(file));
}

bool mlrt_parse_npy(MlrtArena *arena, const MlrtFile *file, const char *name, MlrtArray *array) {
    MlrtError *error = arena->error;
    int64_t data_start = mlrt_npy_header_bytes(file);
    int version = (int)mlrt_file_number(file, VERSION_AT, 1);
    if (!data_start)
        return mlrt_fail(error, "%s is not a NumPy .npy file", file->path);
    if (data_start > file->bytes)
        return mlrt_fail(error, "%s is cut short: it ends inside its header", file->path);
    if (version < 1 || version > LAST_VERSION)
        return mlrt_fail(error, "%s has version %d of the .npy format; mlower reads 1 to %d",
                         file->path, version, LAST_VERSION);

    *array = (MlrtArray){
        .tensor = {.name = name, .dtype = -1}, .path = file->path, .data = file->data + data_start};
    MlrtScanner scanner = {file->data + LENGTH_AT + length_bytes(file), array->data, arena};
    int64_t bytes, available = file->bytes - data_start;
    if (!mlrt_scan_object(&scanner, scan_field, array) || !mlrt_scan_end(&scanner) ||
        !array->tensor.shape || array->tensor.dtype < 0 ||
        !mlrt_checked_bytes(&array->tensor, &bytes))
        return mlrt_fail(error, "%s is damaged: its header is wrong at byte %td", file->path,
                         scanner.at - file->data);
    if (bytes > available)
        return mlrt_fail(error, "%s is cut short: its %s array ends %s past its end", file->path,
                         mlrt_type_phrase(&array->tensor).text,
                         mlrt_bytes_phrase(bytes - available).text);
    array->is_column_major &= array->tensor.rank > 1;
    return true;
}

bool mlrt_lay_out_npy(MlrtArena *arena, const MlrtTensor *tensor, MlrtFile *header) {
    enum { TEXT_AT = LENGTH_AT + sizeof(uint16_t) };
    const MlrtType *type = &mlrt_types[tensor->dtype];
    const char *shape = "";
    for (int64_t axis = 0; shape && axis < tensor->rank; axis++)
        shape = mlrt_arena_printf(arena, "%s%" PRId64 ",", shape, tensor->shape[axis]);
    const char *text =
        shape
            ? mlrt_arena_printf(arena, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (%s)}",
                                type->kind, type->bytes, shape)
            : NULL;
    int64_t bytes = text ? mlrt_round_up(TEXT_AT + (int64_t)strlen(text) + 1, DATA_ALIGNMENT) : 0;
    char *data = text ? mlrt_allocate(arena, bytes + 1, 1) : NULL;
    if (!data)
        return false;
    uint16_t length = (uint16_t)(bytes - TEXT_AT);
    memcpy(data, MAGIC "\1", LENGTH_AT);
    memcpy(data + LENGTH_AT, &length, sizeof length);
    snprintf(data + TEXT_AT, length + 1, "%-*s\n", length - 1, text);
    *header = (MlrtFile){.data = data, .bytes = bytes};
    return true;
}
