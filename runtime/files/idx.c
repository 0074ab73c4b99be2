#include "runtime/files/idx.h"

enum { TYPE_AT = 2, RANK_AT = 3, SIZES_AT = 4, SIZE_BYTES = 4 };

static int64_t stored_type(const MlrtFile *file) {
    switch (mlrt_file_number(file, TYPE_AT, 1)) {
    case 0x08: return MLRT_U8;
    case 0x09: return MLRT_I8;
    case 0x0b: return MLRT_I16;
    case 0x0c: return MLRT_I32;
    case 0x0d: return MLRT_F32;
    case 0x0e: return MLRT_F64;
    default: return MLRT_UNKNOWN_TYPE;
    }
}

int64_t mlrt_idx_header_bytes(const MlrtFile *file) {
    int64_t rank = (int64_t)mlrt_file_number(file, RANK_AT, 1);
    bool is_idx = mlrt_file_number(file, 0, TYPE_AT) == 0 &&
                  stored_type(file) != MLRT_UNKNOWN_TYPE && rank > 0 && rank <= MLRT_MAX_FILE_RANK;
    return is_idx ? SIZES_AT + SIZE_BYTES * rank : 0;
}

bool mlrt_parse_idx(MlrtArena *arena, const MlrtFile *file, const char *name, MlrtArray *array) {
    MlrtError *error = arena->error;
    int64_t data_start = mlrt_idx_header_bytes(file), rank = (data_start - SIZES_AT) / SIZE_BYTES;
    if (!data_start)
        return mlrt_fail(error, "%s is not an IDX file", file->path);
    if (data_start > file->bytes)
        return mlrt_fail(error, "%s is cut short: it ends inside its IDX header", file->path);
    int64_t *shape = mlrt_allocate(arena, rank, sizeof *shape), bytes;
    if (!shape)
        return false;
    for (int64_t axis = 0; axis < rank; axis++)
        shape[axis] = __builtin_bswap32(
            (uint32_t)mlrt_file_number(file, SIZES_AT + SIZE_BYTES * axis, SIZE_BYTES));
    int64_t dtype = stored_type(file), available = file->bytes - data_start;
    *array = (MlrtArray){.tensor = {name, dtype, rank, shape},
                         .path = file->path,
                         .data = file->data + data_start,
                         .is_big_endian = mlrt_types[dtype].bytes > 1};
    if (!mlrt_checked_bytes(&array->tensor, &bytes) || bytes != available)
        return mlrt_fail(error, "%s is %s: its IDX header gives %s, and %s follow", file->path,
                         bytes > available ? "cut short" : "damaged",
                         mlrt_type_phrase(&array->tensor).text, mlrt_bytes_phrase(available).text);
    return true;
}
