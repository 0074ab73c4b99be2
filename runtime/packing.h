/* Converts a weight between float32 in row-major order and the form that inference keeps. */
#pragma once

#include "runtime/files/array.h"

/* Fills the `packing->bytes` at `to`. In float32, that may be where the array itself lies. */
bool mlrt_pack(const MlrtPacking *packing, const MlrtArray *array, char *to, MlrtError *error);
/* The inverse, which may likewise work in place. */
bool mlrt_unpack(const MlrtPacking *packing, const char *from, float *to, MlrtError *error);

static inline bool mlrt_is_quantized(const MlrtGlobal *global) {
    return global->packing && global->packing->form != MLRT_PACKED_F32;
}
