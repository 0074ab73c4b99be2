#include "runtime/files/npy.h"

#include <string.h>

#include "runtime/files/scanner.h"

enum { VERSION_AT = 6, LENGTH_AT = 8, LAST_VERSION = 3 };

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

bool mlrt_parse_npy(MlrtArena *arena, const MlrtFile *file, const char *name, MlrtArray *array) {
    MlrtError *error = arena->error;
    if (!mlrt_file_starts_with(file, "\x93NUMPY"))
        return mlrt_refuse_format(file, "a NumPy .npy file", error);
    int version = file->bytes > VERSION_AT ? (unsigned char)file->data[VERSION_AT] : 1;
    if (version < 1 || version > LAST_VERSION)
        return mlrt_fail(error, "%s has version %d of the .npy format; mlower reads 1 to %d",
                         file->path, version, LAST_VERSION);
    int64_t header_at = LENGTH_AT + (version == 1 ? 2 : 4), length = 0;
    if (file->bytes >= header_at)
        memcpy(&length, file->data + LENGTH_AT, header_at - LENGTH_AT);
    if (header_at + length > file->bytes)
        return mlrt_fail(error, "%s is cut short: it ends inside its header", file->path);

    *array = (MlrtArray){.tensor = {.name = name, .dtype = -1},
                         .path = file->path,
                         .data = file->data + header_at + length};
    MlrtScanner scanner = {file->data + header_at, array->data, arena};
    int64_t bytes, available = file->bytes - header_at - length;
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
