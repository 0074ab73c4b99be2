/* The CUDA back end: kernels become CUDA C, which NVRTC compiles, and matmuls cuBLAS calls. */
#pragma once

#include "ir/schedule.h"
#include "runtime/abi.h"

typedef struct {
    int architecture; /* 80 for sm_80 */
    bool is_ptx;      /* then NUL-terminated, and counted so */
    int cuda_version; /* NVRTC's: 13000 for 13.0 */
    Text bytes;
} CudaImage;

/* A word of an MlrtGpuKernel that follows the sizes. */
typedef struct {
    int64_t offset;
    Dim value;
} CudaWord;

typedef struct {
    MlrtGpuKernel launch; /* at the usual sizes */
    VEC(CudaWord) words;
    VEC(Dim) sizes; /* its parameters after the addresses */
} CudaKernel;

typedef struct {
    CudaKernel *kernels; /* by `Kernel.index`; zero for the CPU's */
    VEC(CudaImage) images;
} CudaCode;

/* Needs no CUDA. */
void cuda_print_source(const Program *program, Text *out);
/* These load NVRTC, and abandon with the remedy if it is missing. */
void cuda_print_ptx(const Program *program, Text *out);
CudaCode cuda_compile(const Program *program);

/* Lines for `mlower doctor`: NVRTC, the driver, cuBLAS and the GPUs. */
void cuda_describe_machine(Text *out);
