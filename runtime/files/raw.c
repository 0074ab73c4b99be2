#include "runtime/files/raw.h"

#include <inttypes.h>

#include "runtime/files/formats.h"

bool mlrt_may_be_raw(const MlrtFile *file, const MlrtRawView *view) {
    int width = mlrt_types[view->dtype].bytes;
    MlrtFormat format = mlrt_recognise(file);
    if (format.kind == MLRT_TEXT || format.kind == MLRT_JSON)
        /* Read as bytes, text is the data of a language model. */
        return (width == 1 && mlrt_is_integer(view->dtype)) ||
               !(mlrt_is_numeric_text(file) || mlrt_is_named_table(file));
    if (format.kind)
        return format.header_bytes && view->skip >= mlrt_ceil_div(format.header_bytes, width);
    return file->bytes > 0;
}

bool mlrt_cut_raw(MlrtArena *arena, const MlrtFile *file, const MlrtRawView *view,
                  const MlrtTensor *wanted, MlrtArray *array) {
    const MlrtType *type = &mlrt_types[view->dtype];
    if (file->bytes % type->bytes)
        return mlrt_fail(arena->error, "%s has %" PRId64 " bytes, but each %s takes %d", file->path,
                         file->bytes, type->name, type->bytes);
    int64_t count = file->bytes / type->bytes, elements = MAX(mlrt_row_elements(wanted), 1);
    if (view->longest_skip >= count)
        return mlrt_fail(arena->error, "%s has %" PRId64 " numbers, too few to skip %" PRId64,
                         file->path, count, view->longest_skip);
    bool is_stream = mlrt_is_integer(wanted->dtype) || view->longest_skip > 0;
    if (!is_stream && count % elements)
        return mlrt_fail(arena->error,
                         "%s has %" PRId64
                         " numbers of %s, which are not whole rows: a row of `%s` "
                         "has %" PRId64 "\nhelp: check the type, or pass over a header with "
                         "DTYPE+SKIP",
                         file->path, count, type->name, wanted->name, elements);
    int64_t used = is_stream ? (count - view->longest_skip) / view->unit * view->unit : count;
    *array = (MlrtArray){.tensor = {.name = wanted->name, .dtype = view->dtype},
                         .path = file->path,
                         .data = file->data + view->skip * type->bytes};
    return mlrt_shape_as_rows(arena, &array->tensor, used / elements, wanted);
}
