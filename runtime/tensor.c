#include "runtime/tensor.h"

#include <inttypes.h>

const MlrtType mlrt_types[MLRT_TYPE_COUNT + 1] = {
    [MLRT_BOOL] = {"bool", "BOOL", 'b', 1},
    [MLRT_U8] = {"uint8", "U8", 'u', 1},
    [MLRT_U16] = {"uint16", "U16", 'u', 2},
    [MLRT_U32] = {"uint32", "U32", 'u', 4},
    [MLRT_U64] = {"uint64", "U64", 'u', 8},
    [MLRT_I8] = {"int8", "I8", 'i', 1},
    [MLRT_I16] = {"int16", "I16", 'i', 2},
    [MLRT_I32] = {"int32", "I32", 'i', 4},
    [MLRT_I64] = {"int64", "I64", 'i', 8},
    [MLRT_F8_E4M3] = {"float8_e4m3fn", "F8_E4M3", 'V', 1},
    [MLRT_F8_E5M2] = {"float8_e5m2", "F8_E5M2", 'V', 1},
    [MLRT_BFLOAT16] = {"bfloat16", "BF16", 'V', 2},
    [MLRT_F16] = {"float16", "F16", 'f', 2},
    [MLRT_F32] = {"float32", "F32", 'f', 4},
    [MLRT_F64] = {"float64", "F64", 'f', 8},
    [MLRT_C64] = {"complex64", "C64", 'c', 8},
    [MLRT_C128] = {"complex128", "", 'c', 16},
    [MLRT_UNKNOWN_TYPE] = {"an unknown type", "", 'V', 0},
};

int64_t mlrt_element_count(const MlrtTensor *tensor) {
    return mlrt_row_count(tensor) * mlrt_row_elements(tensor);
}

int64_t mlrt_tensor_bytes(const MlrtTensor *tensor) {
    return mlrt_row_count(tensor) * mlrt_row_bytes(tensor);
}

int64_t mlrt_row_count(const MlrtTensor *tensor) {
    return tensor->rank ? tensor->shape[0] : 1;
}

int64_t mlrt_row_elements(const MlrtTensor *tensor) {
    int64_t count = 1;
    for (int64_t axis = 1; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

int64_t mlrt_row_bytes(const MlrtTensor *tensor) {
    return mlrt_row_elements(tensor) * mlrt_types[tensor->dtype].bytes;
}

bool mlrt_same_shape(const MlrtTensor *a, const MlrtTensor *b) {
    return a->rank == b->rank && mlrt_row_count(a) == mlrt_row_count(b) &&
           mlrt_same_row_shape(a, b);
}

bool mlrt_same_row_shape(const MlrtTensor *a, const MlrtTensor *b) {
    if (MAX(a->rank, 1) != MAX(b->rank, 1))
        return false;
    for (int64_t axis = 1; axis < a->rank; axis++)
        if (a->shape[axis] != b->shape[axis])
            return false;
    return true;
}

bool mlrt_shape_as_rows(MlrtArena *arena, MlrtTensor *tensor, int64_t rows,
                        const MlrtTensor *pattern) {
    int64_t rank = MAX(pattern->rank, 1), *shape = mlrt_allocate(arena, rank, sizeof *shape);
    if (!shape)
        return false;
    shape[0] = rows;
    for (int64_t axis = 1; axis < rank; axis++)
        shape[axis] = pattern->shape[axis];
    tensor->rank = rank;
    tensor->shape = shape;
    return true;
}

MlrtPhrase mlrt_shape_phrase(const MlrtTensor *tensor) {
    MlrtPhrase sizes = {""};
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        sizes = mlrt_phrase("%s%s%" PRId64, sizes.text, axis ? ", " : "", tensor->shape[axis]);
    return mlrt_phrase("[%s]", sizes.text);
}

MlrtPhrase mlrt_type_phrase(const MlrtTensor *tensor) {
    return mlrt_phrase("%s %s", mlrt_types[tensor->dtype].name, mlrt_shape_phrase(tensor).text);
}

MlrtPhrase mlrt_device_phrase(int64_t device) {
    return device == MLRT_CPU ? mlrt_phrase("cpu") : mlrt_phrase("cuda:%" PRId64, device - 1);
}
