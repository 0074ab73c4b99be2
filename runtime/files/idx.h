/* IDX, the format of MNIST: two zeros, a type, a rank, then the sizes and the numbers, big-endian.
 */
#pragma once

#include "runtime/files/array.h"
#include "runtime/files/input.h"

/* Where the numbers start; 0 if the file does not begin as this format does. */
int64_t mlrt_idx_header_bytes(const MlrtFile *file);
/* The array, which gets this name, points into `file` and ends where it does. */
bool mlrt_parse_idx(MlrtArena *arena, const MlrtFile *file, const char *name, MlrtArray *array);
