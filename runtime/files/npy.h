/* NumPy's .npy format: a magic string, a version, a Python dictionary, then one array. */
#pragma once

#include "runtime/files/array.h"
#include "runtime/files/input.h"

/* The array, which gets this name, points into `file` and lies within it. */
bool mlrt_parse_npy(MlrtArena *arena, const MlrtFile *file, const char *name, MlrtArray *array);
