/* Matmuls with a bias, through cuBLASLt. Each is planned at the start, and when its sizes change.
 */
#include "runtime/cuda/matmuls.h"

/* cuBLASLt promises to respect a bias's alignment, but is reported to fault below this. */
enum { LEAST_BIAS_ALIGNMENT = 16 };

static void describe_layout(MlrtGpu *gpu, cublasLtMatrixLayout_t *layout, const MlrtMatrix *matrix,
                            int64_t rows, int64_t columns) {
    MLRT_CUBLAS(gpu, cublasLtMatrixLayoutCreate, layout, mlrt_matrix_type(matrix),
                (uint64_t)(matrix->is_transposed ? columns : rows),
                (uint64_t)(matrix->is_transposed ? rows : columns), matrix->leading);
}

static void set_option(MlrtGpu *gpu, const MlrtMatmul *matmul, int option, int32_t value) {
    MLRT_CUBLAS(gpu, cublasLtMatmulDescSetAttribute, matmul->operation, option, &value,
                sizeof value);
}

static void set_bias(MlrtGpu *gpu, const MlrtMatmul *matmul, uintptr_t address) {
    MLRT_CUBLAS(gpu, cublasLtMatmulDescSetAttribute, matmul->operation,
                CUBLASLT_MATMUL_DESC_BIAS_POINTER, &address, sizeof address);
}

static void set_alignment(MlrtGpu *gpu, cublasLtMatmulPreference_t limits, int option,
                          const MlrtMatrix *matrix) {
    uint32_t bytes = (uint32_t)matrix->alignment;
    MLRT_CUBLAS(gpu, cublasLtMatmulPreferenceSetAttribute, limits, option, &bytes, sizeof bytes);
}

/* Finding none is no failure. */
static void find_algorithm(MlrtGpu *gpu, const MlrtGemm *gemm, MlrtMatmul *matmul) {
    const MlrtMatmuls *matmuls = gpu->current->matmuls;
    cublasLtMatmulPreference_t limits = NULL;
    uint64_t workspace = matmuls->workspace_bytes;
    if (!MLRT_CUBLAS(gpu, cublasLtMatmulPreferenceCreate, &limits))
        return;
    MLRT_CUBLAS(gpu, cublasLtMatmulPreferenceSetAttribute, limits,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace);
    set_alignment(gpu, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &gemm->a);
    set_alignment(gpu, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &gemm->b);
    set_alignment(gpu, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &gemm->c);
    set_alignment(gpu, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &gemm->c);
    /* The search reads only the alignment off this address, and many launches share the plan. */
    set_bias(gpu, matmul, (uintptr_t)gemm->bias.alignment);

    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    matmul->has_algorithm = !gpu->error->failed &&
                            gpu->cublas.cublasLtMatmulAlgoGetHeuristic(
                                matmuls->light, matmul->operation, matmul->a, matmul->b, matmul->c,
                                matmul->c, limits, 1, &best, &found) == CUBLAS_STATUS_SUCCESS &&
                            found > 0 && best.state == CUBLAS_STATUS_SUCCESS;
    matmul->algorithm = best.algo;
    gpu->cublas.cublasLtMatmulPreferenceDestroy(limits);
}

void mlrt_plan_biased_matmul(MlrtGpu *gpu, const MlrtGemm *gemm, MlrtMatmul *matmul) {
    MlrtMatmuls *matmuls = gpu->current->matmuls;
    mlrt_drop_biased_matmul(gpu, matmul);
    matmul->planned = *gemm;
    if (!matmuls->light)
        MLRT_CUBLAS(gpu, cublasLtCreate, &matmuls->light);
    if (gemm->bias.alignment < LEAST_BIAS_ALIGNMENT || !gemm->m || !gemm->n || !gemm->k)
        return;
    MLRT_CUBLAS(gpu, cublasLtMatmulDescCreate, &matmul->operation, mlrt_compute_type(gemm),
                CUDA_R_32F);
    set_option(gpu, matmul, CUBLASLT_MATMUL_DESC_TRANSA, mlrt_matrix_operation(&gemm->a));
    set_option(gpu, matmul, CUBLASLT_MATMUL_DESC_TRANSB, mlrt_matrix_operation(&gemm->b));
    set_option(gpu, matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    describe_layout(gpu, &matmul->a, &gemm->a, gemm->m, gemm->k);
    describe_layout(gpu, &matmul->b, &gemm->b, gemm->k, gemm->n);
    describe_layout(gpu, &matmul->c, &gemm->c, gemm->m, gemm->n);
    find_algorithm(gpu, gemm, matmul);
}

void mlrt_drop_biased_matmul(MlrtGpu *gpu, MlrtMatmul *matmul) {
    const cublasLtMatrixLayout_t layouts[] = {matmul->a, matmul->b, matmul->c};
    for (size_t i = 0; i < sizeof layouts / sizeof(cublasLtMatrixLayout_t); i++)
        if (layouts[i])
            gpu->cublas.cublasLtMatrixLayoutDestroy(layouts[i]);
    if (matmul->operation)
        gpu->cublas.cublasLtMatmulDescDestroy(matmul->operation);
    matmul->operation = NULL;
    matmul->a = matmul->b = matmul->c = NULL;
    matmul->has_algorithm = false;
}

bool mlrt_queue_biased_matmul(MlrtGpu *gpu, const MlrtGemm *gemm, const MlrtMatmul *matmul,
                              void *const *args) {
    static const float zero = 0, one = 1;
    const MlrtMatmuls *matmuls = gpu->current->matmuls;
    char *result = mlrt_matrix_address(&gemm->c, args);
    set_bias(gpu, matmul, (uintptr_t)mlrt_matrix_address(&gemm->bias, args));
    return !gpu->error->failed &&
           gpu->cublas.cublasLtMatmul(
               matmuls->light, matmul->operation, &one, mlrt_matrix_address(&gemm->a, args),
               matmul->a, mlrt_matrix_address(&gemm->b, args), matmul->b, &zero, result, matmul->c,
               result, matmul->c, &matmul->algorithm, mlrt_workspace(gpu->current),
               matmuls->workspace_bytes, mlrt_launch_stream(gpu)) == CUBLAS_STATUS_SUCCESS;
}
