/* A tensor as it lies in a file, and its conversion to what a model takes. */
#pragma once

#include "runtime/tensor.h"

enum { MLRT_MAX_FILE_RANK = 32 };

typedef struct {
    MlrtTensor tensor; /* its dtype is any of `mlrt_types` */
    const char *path;
    const char *data; /* at any alignment */
    bool is_big_endian, is_column_major;
    bool is_packed;        /* it is embedded in the form that inference keeps */
    const char *type_name; /* the file's word for MLRT_UNKNOWN_TYPE */
} MlrtArray;

/* The bytes of a tensor whose shape came from a file; false when they overflow. */
bool mlrt_checked_bytes(const MlrtTensor *tensor, int64_t *bytes);

/* Whether the model can take the array's type as `dtype`, if its values fit. */
bool mlrt_array_check_type(const MlrtArray *array, int64_t dtype, MlrtError *error);
/* Whether a model that takes `dtype` can read the array where it lies. */
bool mlrt_array_is_native(const MlrtArray *array, int64_t dtype);

/*
 * Converts `count` elements, from `first` in row-major order, to `dtype`. It fails, with the row,
 * for a fraction or an overflow on the way to an integer, and for a complex number made real.
 */
bool mlrt_array_read(const MlrtArray *array, int64_t first, int64_t count, int64_t dtype, void *to,
                     MlrtError *error);
/* Whether all of it converts. */
bool mlrt_array_check(const MlrtArray *array, int64_t dtype, MlrtError *error);
