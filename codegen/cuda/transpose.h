/* Elementwise kernels whose tensors are dense along different axes. */
#pragma once

#include "ir/kernel.h"

/*
 * NULL for any other kernel. Otherwise a copy with its axes in a new order: some tensors are dense
 * along the last axis, and the others along the rest.
 */
const Kernel *orient_transposition(Arena *arena, const Kernel *kernel);
/* A copy whose axis i is the axis order[i] of `kernel`. */
Kernel *with_axes_permuted(Arena *arena, const Kernel *kernel, const int *order);
