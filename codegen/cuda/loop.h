#pragma once

#include "codegen/cuda/source.h"

/*
 * Writes a KERNEL_LOOP or a KERNEL_SEQUENCE, from the end of its comment on. A member of a joined
 * kernel is a device function, which is told the number of its block.
 */
Grid write_loop_kernel(Source *s, const Kernel *kernel, bool is_member);
