#pragma once

#include "codegen/cuda/source.h"

/* Writes a KERNEL_SORT, from the end of its comment on. */
Grid write_sort_kernel(Source *s, const Kernel *kernel);
