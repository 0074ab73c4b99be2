/*
 * The stand-in for cuBLASLt, as far as a matmul with a bias goes. Its one algorithm needs all the
 * alignment and workspace that the search for it was promised, and 16 bytes for the bias even
 * if it was promised less, as real ones are reported to.
 */
#include "tests/simulated_gpu/blas.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    cublasComputeType_t compute;
    int32_t transa, transb;
    uint32_t epilogue;
    uint64_t bias;
} Operation;

typedef struct {
    cudaDataType type;
    int64_t rows, columns, leading;
} Layout;

/* It serves as the preference, and as the algorithm. */
typedef struct {
    uint64_t workspace_bytes, bias_alignment;
    uint32_t a_alignment, b_alignment, c_alignment, d_alignment;
} Demands;

static void *copy_of(const void *data, size_t bytes) {
    void *copy = malloc(bytes);
    if (!copy)
        FAULT("out of host memory");
    return memcpy(copy, data, bytes);
}

static cublasStatus_t release(void *object) {
    free(object);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    Blas blas;
    if (simulated_gpu_create_blas(__func__, &blas) != CUDA_SUCCESS)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = copy_of(&blas, sizeof blas);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    return release(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation,
                                        cublasComputeType_t compute, cudaDataType_t scale_type) {
    if (scale_type != CUDA_R_32F)
        FAULT("%s: scale type %d is not simulated", __func__, scale_type);
    *operation = copy_of(&(Operation){.compute = compute, .epilogue = CUBLASLT_EPILOGUE_DEFAULT},
                         sizeof(Operation));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return release(operation);
}

static cublasStatus_t set(void *field, size_t field_bytes, const void *value, size_t bytes) {
    if (bytes != field_bytes)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

#define SET(field) set(&(field), sizeof(field), value, bytes)

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t bytes) {
    Operation *operation = (Operation *)description;
    switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return SET(operation->transa);
    case CUBLASLT_MATMUL_DESC_TRANSB: return SET(operation->transb);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return SET(operation->epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return SET(operation->bias);
    default: FAULT("%s: attribute %d is not simulated", __func__, attribute);
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
    *layout = copy_of(&(Layout){type, (int64_t)rows, (int64_t)columns, leading}, sizeof(Layout));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return release(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    *preference = copy_of(&(Demands){0, 0, 256, 256, 256, 256}, sizeof(Demands));
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return release(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
    Demands *demands = (Demands *)preference;
    switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return SET(demands->workspace_bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return SET(demands->a_alignment);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return SET(demands->b_alignment);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return SET(demands->c_alignment);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return SET(demands->d_alignment);
    default: FAULT("%s: attribute %d is not simulated", __func__, attribute);
    }
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int *found) {
    if (!handle || !a || !b || !c || !d || wanted < 1)
        return CUBLAS_STATUS_INVALID_VALUE;
    *found = 0;
    if (simulated_gpu_host_call(__func__) != CUDA_SUCCESS)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    Demands demands = *(const Demands *)preference;
    uint64_t bias = ((const Operation *)description)->bias | 256;
    demands.bias_alignment = MAX(bias & -bias, 16);
    results[0] = (cublasLtMatmulHeuristicResult_t){.workspaceSize = demands.workspace_bytes};
    memcpy(&results[0].algo, &demands, sizeof demands);
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

static Matrix matrix_at(const void *address, cublasLtMatrixLayout_t description, int32_t operation,
                        size_t alignment) {
    const Layout *layout = (const Layout *)description;
    return (Matrix){.address = (uintptr_t)address,
                    .rows = layout->rows,
                    .columns = layout->columns,
                    .leading = layout->leading,
                    .element_bytes = element_bytes_of(layout->type),
                    .transposed = operation != CUBLAS_OP_N,
                    .alignment = alignment};
}

static int64_t height(const Matrix *matrix) {
    return matrix->transposed ? matrix->columns : matrix->rows;
}

static int64_t width(const Matrix *matrix) {
    return matrix->transposed ? matrix->rows : matrix->columns;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t a,
                              const void *B, cublasLtMatrixLayout_t b, const void *beta,
                              const void *C, cublasLtMatrixLayout_t c, void *D,
                              cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t *algorithm,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    const Operation *operation = (const Operation *)description;
    if (C != D || c != d || !algorithm || operation->epilogue != CUBLASLT_EPILOGUE_BIAS)
        FAULT("%s: only a bias, a C that is D and a chosen algorithm are simulated", __func__);
    Demands demands;
    memcpy(&demands, algorithm, sizeof demands);
    Matmul matmul = {
        .a = matrix_at(A, a, operation->transa, demands.a_alignment),
        .b = matrix_at(B, b, operation->transb, demands.b_alignment),
        .c = matrix_at(D, d, CUBLAS_OP_N, MAX(demands.c_alignment, demands.d_alignment)),
        .batch = 1,
        .alpha = *(const float *)alpha,
        .beta = *(const float *)beta,
        .precision = precision_of(__func__, ((const Layout *)a)->type, operation->compute)};
    matmul.bias = (Matrix){.address = operation->bias,
                           .rows = matmul.c.rows,
                           .columns = 1,
                           .leading = matmul.c.rows,
                           .element_bytes = matmul.c.element_bytes,
                           .alignment = demands.bias_alignment};
    if (height(&matmul.a) != matmul.c.rows || width(&matmul.b) != matmul.c.columns ||
        width(&matmul.a) != height(&matmul.b) || workspace_bytes < demands.workspace_bytes ||
        (uintptr_t)workspace % 256)
        return CUBLAS_STATUS_INVALID_VALUE;
    Blas blas = {((const Blas *)handle)->context, stream, (uintptr_t)workspace, workspace_bytes};
    bool done = simulated_gpu_multiply(__func__, &blas, &matmul) == CUDA_SUCCESS;
    return done ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
