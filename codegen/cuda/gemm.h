/* Matmuls go to cuBLAS. */
#pragma once

#include "codegen/cuda/cuda.h"

/* The one call that computes a kernel. False if there is none. */
bool describe_call(Context *ctx, const Kernel *kernel, Precision precision, CudaKernel *out);
/* Gives a word of `kernel->launch` its value, which may follow the sizes. */
void set_word(Arena *arena, CudaKernel *kernel, int64_t *word, Dim value);
/* As a comment, for the printed source. */
void print_call(const Kernel *kernel, const MlrtGemm *call, Text *out);
