/* Products go to cuBLAS. */
#pragma once

#include "codegen/cuda/cuda.h"

/* The one call that computes a KERNEL_PRODUCT. False if there is none: tensor cores must do it. */
bool gemm_for_kernel(Context *ctx, const Kernel *kernel, Precision precision, MlrtGemm *gemm);
/* As a comment, for the printed source. */
void print_gemm(const Kernel *kernel, const MlrtGemm *gemm, Text *out);
