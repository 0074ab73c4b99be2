#pragma once

#include "codegen/cuda/source.h"

/* Writes a KERNEL_MATMUL. It uses tensor cores, but for f32 operands only with PRECISION_TF32. */
Grid write_matmul_kernel(Source *s, const Kernel *kernel, Precision precision);
