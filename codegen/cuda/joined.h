#pragma once

#include "codegen/cuda/source.h"

/* Writes a KERNEL_JOINED. `member_blocks`, by kernel, is of the functions that it calls. */
Grid write_joined_kernel(Source *s, const Kernel *kernel, const int64_t *member_blocks);
