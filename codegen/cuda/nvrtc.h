/* Compiles CUDA C with NVRTC. Both functions abandon with the remedy if they cannot. */
#pragma once

#include "codegen/cuda/cuda.h"

/* Adds a cubin for each architecture, and PTX for the GPUs that have no cubin. */
void nvrtc_compile_images(Context *ctx, const char *source, CudaCode *code);
/* The oldest architecture's PTX, without line information. */
const char *nvrtc_compile_ptx(Context *ctx, const char *source);
