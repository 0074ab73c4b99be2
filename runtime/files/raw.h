/* Files of raw little-endian numbers, which have no shape of their own. */
#pragma once

#include "runtime/files/array.h"
#include "runtime/files/input.h"

typedef struct {
    int64_t dtype, skip;
    /* Of all views of the file: the longest skip, and a multiple of every row's length. */
    int64_t longest_skip, unit;
} MlrtRawView;

/* Any bytes are numbers. False for a file that is of a known format, unless its header is skipped.
 */
bool mlrt_may_be_raw(const MlrtFile *file, const MlrtRawView *view);
/* Gives rows of the shape that `wanted` has. Only a stream of tokens may end in part of one. */
bool mlrt_cut_raw(MlrtArena *arena, const MlrtFile *file, const MlrtRawView *view,
                  const MlrtTensor *wanted, MlrtArray *array);
