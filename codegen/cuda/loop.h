#pragma once

#include "codegen/cuda/source.h"

/* Writes a KERNEL_LOOP or a KERNEL_SEQUENCE, from the end of its comment on. */
Grid write_loop_kernel(Source *s, const Kernel *kernel);
