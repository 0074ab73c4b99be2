/* The stand-in for libcublas.so.13: it reads a call's arguments, and hands the matmul to the
 * simulated driver. */
#include "tests/simulated_gpu/blas.h"

#include <stdlib.h>

const char *cublasGetStatusString(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_NOT_INITIALIZED)
        return "the library was not initialized";
    return status == CUBLAS_STATUS_SUCCESS ? "success" : "the function failed on the GPU";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    Blas *blas = malloc(sizeof *blas);
    if (!blas || simulated_gpu_create_blas(__func__, blas) != CUDA_SUCCESS) {
        free(blas);
        return CUBLAS_STATUS_NOT_INITIALIZED;
    }
    *handle = blas;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    free(handle);
    return handle ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = (Blas){.context = handle->context, .stream = stream};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    if ((uintptr_t)workspace % 256)
        FAULT("%s: misaligned: a workspace starts at a multiple of 256 bytes", __func__);
    handle->workspace = (uintptr_t)workspace;
    handle->workspace_bytes = bytes;
    return CUBLAS_STATUS_SUCCESS;
}

typedef struct {
    const void *data;
    cublasOperation_t operation;
    cudaDataType type;
    int leading;
    long long batch_stride;
    bool is_table;
} Operand;

size_t element_bytes_of(cudaDataType type) {
    return type == CUDA_R_16BF ? 2 : type == CUDA_R_64F ? 8 : 4;
}

static Matrix stored(Operand operand, int rows, int columns) {
    bool transposed = operand.operation != CUBLAS_OP_N;
    return (Matrix){.address = (uintptr_t)operand.data,
                    .rows = transposed ? columns : rows,
                    .columns = transposed ? rows : columns,
                    .leading = operand.leading,
                    .batch_stride = operand.batch_stride,
                    .element_bytes = element_bytes_of(operand.type),
                    .is_table = operand.is_table,
                    .transposed = transposed};
}

Precision precision_of(const char *call, cudaDataType type, cublasComputeType_t compute) {
    if (type == CUDA_R_32F &&
        (compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC))
        return MATMUL_F32;
    if (type == CUDA_R_32F && compute == CUBLAS_COMPUTE_32F_FAST_TF32)
        return MATMUL_TF32;
    if (type == CUDA_R_32F && compute == CUBLAS_COMPUTE_32F_FAST_16BF)
        return MATMUL_BF16;
    if (type == CUDA_R_16BF && compute == CUBLAS_COMPUTE_32F)
        return MATMUL_BF16;
    if (type == CUDA_R_64F &&
        (compute == CUBLAS_COMPUTE_64F || compute == CUBLAS_COMPUTE_64F_PEDANTIC))
        return MATMUL_F64;
    FAULT("%s: data type %d with compute type %d is not simulated", call, type, compute);
}

static cublasStatus_t multiply(const char *call, const Blas *blas, int m, int n, int k, int batch,
                               const void *alpha, Operand a, Operand b, const void *beta, Operand c,
                               cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    if (m < 0 || n < 0 || k < 0 || batch < 0)
        FAULT("%s: a size is negative: m %d, n %d, k %d, batch %d", call, m, n, k, batch);
    bool widens = a.type == CUDA_R_16BF && c.type == CUDA_R_32F;
    if (a.type != b.type || (a.type != c.type && !widens) || algorithm != CUBLAS_GEMM_DEFAULT)
        FAULT("%s: this mix of types, or chosen algorithms, are not simulated", call);
    bool wide = c.type == CUDA_R_64F;
    Matmul matmul = {.a = stored(a, m, k),
                     .b = stored(b, k, n),
                     .c = stored(c, m, n),
                     .batch = batch,
                     .alpha = wide ? *(const double *)alpha : *(const float *)alpha,
                     .beta = wide ? *(const double *)beta : *(const float *)beta,
                     .precision = precision_of(call, a.type, compute)};
    /* cuBLAS cannot see a table's addresses, and may assume this unless it is pedantic. */
    if (c.is_table && compute != CUBLAS_COMPUTE_32F_PEDANTIC &&
        compute != CUBLAS_COMPUTE_64F_PEDANTIC)
        matmul.a.alignment = matmul.b.alignment = matmul.c.alignment = k % 8 == 0   ? 16
                                                                       : k % 2 == 0 ? 4
                                                                                    : 0;
    bool done = simulated_gpu_multiply(call, blas, &matmul) == CUDA_SUCCESS;
    return done ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo) {
    return multiply(__func__, handle, m, n, k, 1, alpha, (Operand){A, transa, Atype, lda, 0, false},
                    (Operand){B, transb, Btype, ldb, 0, false}, beta,
                    (Operand){C, CUBLAS_OP_N, Ctype, ldc, 0, false}, computeType, algo);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void *alpha, const void *A, cudaDataType Atype,
                                          int lda, long long strideA, const void *B,
                                          cudaDataType Btype, int ldb, long long strideB,
                                          const void *beta, void *C, cudaDataType Ctype, int ldc,
                                          long long strideC, int batchCount,
                                          cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
    return multiply(__func__, handle, m, n, k, batchCount, alpha,
                    (Operand){A, transa, Atype, lda, strideA, false},
                    (Operand){B, transb, Btype, ldb, strideB, false}, beta,
                    (Operand){C, CUBLAS_OP_N, Ctype, ldc, strideC, false}, computeType, algo);
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                   cublasOperation_t transb, int m, int n, int k, const void *alpha,
                                   const void *const Aarray[], cudaDataType Atype, int lda,
                                   const void *const Barray[], cudaDataType Btype, int ldb,
                                   const void *beta, void *const Carray[], cudaDataType Ctype,
                                   int ldc, int batchCount, cublasComputeType_t computeType,
                                   cublasGemmAlgo_t algo) {
    if (((uintptr_t)Aarray | (uintptr_t)Barray | (uintptr_t)Carray) % 16)
        FAULT("%s: misaligned: an array of addresses starts at a multiple of 16 bytes", __func__);
    return multiply(__func__, handle, m, n, k, batchCount, alpha,
                    (Operand){Aarray, transa, Atype, lda, 0, true},
                    (Operand){Barray, transb, Btype, ldb, 0, true}, beta,
                    (Operand){Carray, CUBLAS_OP_N, Ctype, ldc, 0, true}, computeType, algo);
}
