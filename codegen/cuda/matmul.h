#pragma once

#include "codegen/cuda/source.h"

/* Writes a KERNEL_MATMUL for tensor cores: in bf16, or in tf32 if its operands are f32. */
Grid write_matmul_kernel(Source *s, const Kernel *kernel, Precision precision);
