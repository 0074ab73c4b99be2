/* What the calls of cuBLAS and of cuBLASLt share. */
#pragma once

#include "runtime/cuda/queue.h"

/* What a queue keeps for one kernel. */
typedef struct {
    /* For a bias: a plan for the sizes of the latest launch. */
    MlrtGemm planned;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, c;
    cublasLtMatmulAlgo_t algorithm;
    bool has_algorithm;
    /* For several members: where their matrices' addresses start in the tables. */
    int64_t first_address;
    bool has_addresses;
    bool is_misaligned; /* one of those is no multiple of 16 bytes */
} MlrtMatmul;

typedef struct MlrtMatmuls {
    cublasHandle_t cublas;
    cublasLtHandle_t light;
    char *workspaces;                   /* one for each stream, end to end */
    size_t workspace_bytes;             /* of each */
    CUstream stream;                    /* of `cublas` */
    void **host_addresses, **addresses; /* pinned, and on the GPU */
    MlrtMatmul by_kernel[];
} MlrtMatmuls;

bool mlrt_cublas_succeeded(MlrtGpu *gpu, const char *call, cublasStatus_t status);
#define MLRT_CUBLAS(gpu, call, ...)                                                                \
    ((gpu)->error->failed ? false                                                                  \
                          : mlrt_cublas_succeeded(gpu, #call, (gpu)->cublas.call(__VA_ARGS__)))

static inline char *mlrt_workspace(const MlrtQueue *queue) {
    return queue->matmuls->workspaces + (size_t)queue->fork * queue->matmuls->workspace_bytes;
}

static inline cudaDataType mlrt_matrix_type(const MlrtMatrix *matrix) {
    return matrix->element_bytes == sizeof(double)  ? CUDA_R_64F
           : matrix->element_bytes == sizeof(float) ? CUDA_R_32F
                                                    : CUDA_R_16BF;
}

static inline cublasOperation_t mlrt_matrix_operation(const MlrtMatrix *matrix) {
    return matrix->is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

static inline char *mlrt_matrix_address(const MlrtMatrix *matrix, void *const *args) {
    return (char *)args[matrix->argument] + matrix->offset;
}

static inline cublasComputeType_t mlrt_compute_type(const MlrtGemm *gemm) {
    return mlrt_matrix_type(&gemm->c) == CUDA_R_64F ? CUBLAS_COMPUTE_64F
           : gemm->is_tf32                          ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                    : CUBLAS_COMPUTE_32F;
}

/* ragged.c. If the rest has fewer terms than the whole, it adds to what the last end has stored. */
typedef struct {
    MlrtGemm ends[3], rest;
    int end_count;
} MlrtGemmParts;

MlrtGemmParts mlrt_cut_ragged_ends(const MlrtGemm *gemm);

/* biases.c */
void mlrt_plan_biased_matmul(MlrtGpu *gpu, const MlrtGemm *gemm, MlrtMatmul *matmul);
void mlrt_drop_biased_matmul(MlrtGpu *gpu, MlrtMatmul *matmul);
/* False if cuBLASLt refuses, which is no failure. */
bool mlrt_queue_biased_matmul(MlrtGpu *gpu, const MlrtGemm *gemm, const MlrtMatmul *matmul,
                              void *const *args);
