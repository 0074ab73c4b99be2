#pragma once

#include "codegen/cuda/source.h"

/* Writes a KERNEL_ATTENTION, from the end of its comment on. */
Grid write_attention_kernel(Source *s, const Kernel *kernel);
