/* NumPy's .npy format: a magic string, a version, a Python dictionary, then one array. */
#pragma once

#include "runtime/files/array.h"
#include "runtime/files/input.h"

/* Where the numbers start; 0 if the file does not begin as this format does. */
int64_t mlrt_npy_header_bytes(const MlrtFile *file);
/* The array, which gets this name, points into `file` and lies within it. */
bool mlrt_parse_npy(MlrtArena *arena, const MlrtFile *file, const char *name, MlrtArray *array);
/* Gives what comes before the numbers of a tensor to be written. */
bool mlrt_lay_out_npy(MlrtArena *arena, const MlrtTensor *tensor, MlrtFile *header);
