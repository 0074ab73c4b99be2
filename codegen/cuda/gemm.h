/* Products go to cuBLAS. */
#pragma once

#include "codegen/cuda/cuda.h"

/* The call that computes a KERNEL_PRODUCT. */
MlrtGemm gemm_for_kernel(Context *ctx, const Kernel *kernel, Precision precision);
/* As a comment, for the printed source. */
void print_gemm(const Kernel *kernel, const MlrtGemm *gemm, Text *out);
