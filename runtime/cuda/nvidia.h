/*
 * NVIDIA's libraries, found at run time. Built models and the compiler share this, so that
 * `mlower doctor` finds exactly what a model will. A library that is loaded stays loaded.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "runtime/error.h"

typedef struct {
    char internal[128];
} ncclUniqueId;

typedef struct {
    uint64_t data[8];
} cublasLtMatmulAlgo_t;

typedef struct {
    cublasLtMatmulAlgo_t algo;
    size_t workspaceSize;
    int state;
    float wavesCount;
    int reserved[4];
} cublasLtMatmulHeuristicResult_t;

#define TYPE(name, type) typedef type name;
#define CONSTANT(name, value) enum { name = (value) };
#define CALL(...)
#include "runtime/cuda/driver.def"

#include "runtime/cuda/cublas.def"
#include "runtime/cuda/nccl.def"
#include "runtime/cuda/nvrtc.def"
#undef CALL
#undef CONSTANT
#undef TYPE

#define TYPE(...)
#define CONSTANT(...)
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are parts of a declaration.
#define CALL(result, name, suffix, parameters) result(*name) parameters;

/* Versions are numbered as the driver has them: 12040 is CUDA 12.4. */
typedef struct {
    int version, gpu_count;
#include "runtime/cuda/driver.def"
} MlrtCudaDriver;

typedef struct {
    const char *path;
#include "runtime/cuda/cublas.def"
} MlrtCublas;

typedef struct {
    const char *path;
    int version;
#include "runtime/cuda/nvrtc.def"
} MlrtNvrtc;

typedef struct {
#include "runtime/cuda/nccl.def"
} MlrtNccl;

#undef CALL
#undef CONSTANT
#undef TYPE

enum { MLRT_OLDEST_CUDA = 12, MLRT_NEWEST_CUDA = 13 };

static inline int mlrt_cuda_major(int64_t version) {
    return (int)(version / 1000);
}

static inline int mlrt_cuda_minor(int64_t version) {
    return (int)(version % 1000 / 10);
}

/* Each failure's message has the remedy. The driver is started too, and has at least one GPU. */
bool mlrt_load_cuda_driver(MlrtCudaDriver *driver, MlrtError *error);
/* The newest that a driver of this version can run. */
bool mlrt_load_cublas(MlrtCublas *cublas, int driver_version, MlrtError *error);
bool mlrt_load_nccl(MlrtNccl *nccl, MlrtError *error);
/* For the compiler, whose diagnostics keep their help apart: the remedy is MLRT_TOOLKIT_HELP. */
bool mlrt_load_nvrtc(MlrtNvrtc *nvrtc, MlrtError *error);

#define MLRT_FOLDERS_SETTING "MLOWER_CUDA_LIBRARIES"
#define MLRT_TOOLKIT_HELP                                                                          \
    "install the CUDA toolkit, or set " MLRT_FOLDERS_SETTING " to the library's folder"
#define MLRT_BUSY_GPU_HELP "\nhelp: stop other programs that use the GPU (see `nvidia-smi`)"

/* Whether `result` is a success. If not, fails with the call's name and the driver's own words. */
bool mlrt_cuda_succeeded(const MlrtCudaDriver *driver, const char *call, CUresult result,
                         MlrtError *error);
#define MLRT_CUDA_CALL(driver, error, call, ...)                                                   \
    mlrt_cuda_succeeded(driver, #call, (driver)->call(__VA_ARGS__), error)

typedef struct {
    CUdevice handle;
    char name[128];
    int architecture; /* 90 for sm_90 */
    size_t total_bytes;
} MlrtGpuFacts;

bool mlrt_query_gpu(const MlrtCudaDriver *driver, int number, MlrtGpuFacts *facts,
                    MlrtError *error);
