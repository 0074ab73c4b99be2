/* The types of numbers in models and files, and the shapes of a model's tensors. */
#pragma once

#include "runtime/abi.h"
#include "runtime/base.h"

/* The types that files may hold beyond those of MlrtDType, which come first. */
enum {
    MLRT_I8 = MLRT_C64 + 1,
    MLRT_I16,
    MLRT_U16,
    MLRT_U32,
    MLRT_U64,
    MLRT_F8_E4M3,
    MLRT_F8_E5M2,
    MLRT_F16,
    MLRT_BFLOAT16,
    MLRT_C128,
    MLRT_TYPE_COUNT,
    MLRT_UNKNOWN_TYPE = MLRT_TYPE_COUNT /* of a tensor that can be listed, but not read */
};

typedef struct {
    const char *name;        /* PyTorch's */
    const char *safetensors; /* "" where the format has none */
    char kind;               /* NumPy's b, u, i, f or c; V for the floats that it lacks */
    int bytes;
} MlrtType;

extern const MlrtType mlrt_types[MLRT_TYPE_COUNT + 1];

static inline bool mlrt_is_integer(int64_t dtype) {
    return mlrt_types[dtype].kind == 'i' || mlrt_types[dtype].kind == 'u';
}

int64_t mlrt_element_count(const MlrtTensor *tensor);
int64_t mlrt_tensor_bytes(const MlrtTensor *tensor);
/* The size of the first axis, and the elements for each place on it. A scalar is one row. */
int64_t mlrt_row_count(const MlrtTensor *tensor);
int64_t mlrt_row_elements(const MlrtTensor *tensor);
int64_t mlrt_row_bytes(const MlrtTensor *tensor);
bool mlrt_same_shape(const MlrtTensor *a, const MlrtTensor *b);
/* Whether the shapes are equal but for the number of rows. */
bool mlrt_same_row_shape(const MlrtTensor *a, const MlrtTensor *b);
/* Gives a tensor the shape of so many rows like those of `pattern`. */
bool mlrt_shape_as_rows(MlrtArena *arena, MlrtTensor *tensor, int64_t rows,
                        const MlrtTensor *pattern);

MlrtPhrase mlrt_shape_phrase(const MlrtTensor *tensor); /* "[6, 64]" */
MlrtPhrase mlrt_type_phrase(const MlrtTensor *tensor);  /* "float32 [6, 64]" */
MlrtPhrase mlrt_device_phrase(int64_t device);          /* "cpu", "cuda:0" */
