#pragma once

#include "codegen/cuda/point.h"

/*
 * Writes a KERNEL_LOOP or a KERNEL_SEQUENCE, from the end of its comment on. A member of a joined
 * kernel is a device function, which is told the number of its block.
 */
Grid write_loop_kernel(Source *s, const Kernel *kernel, bool is_member);
/* Writes the passes over one row and what follows them, once `row` and `lane` are declared. */
void write_row(const KernelWriter *w);
