/* Matrix products, through a cuBLAS handle of each queue's own. */
#include "runtime/cuda/queue.h"

static bool succeeded(MlrtGpu *gpu, const char *call, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return true;
    return mlrt_fail(gpu->error, "%s failed on cuda:%d: %s (%d)%s", call, gpu->current->number,
                     gpu->cublas.cublasGetStatusString(status), status,
                     status == CUBLAS_STATUS_ALLOC_FAILED ? MLRT_BUSY_GPU_HELP : "");
}

#define CUBLAS(gpu, call, ...)                                                                     \
    ((gpu)->error->failed ? false : succeeded(gpu, #call, (gpu)->cublas.call(__VA_ARGS__)))

/* With a workspace of ours, cuBLAS allocates nothing in a graph. The sizes are NVIDIA's advice. */
void mlrt_open_products(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    int64_t bytes = queue->facts.architecture >= 90 ? 32 << 20 : 4 << 20;
    queue->workspace = mlrt_allocate_on_gpu(gpu, bytes);
    CUBLAS(gpu, cublasCreate, &queue->cublas);
    /* In this order: setting the stream discards the workspace. */
    CUBLAS(gpu, cublasSetStream, queue->cublas, queue->stream);
    CUBLAS(gpu, cublasSetWorkspace, queue->cublas, queue->workspace, (size_t)bytes);
}

void mlrt_close_products(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    if (queue->cublas)
        gpu->cublas.cublasDestroy(queue->cublas);
    if (queue->workspace)
        gpu->driver.cuMemFree(mlrt_device_pointer(queue->workspace));
}

static cudaDataType type(const MlrtMatrix *matrix) {
    return matrix->element_bytes == sizeof(double)  ? CUDA_R_64F
           : matrix->element_bytes == sizeof(float) ? CUDA_R_32F
                                                    : CUDA_R_16BF;
}

static cublasComputeType_t compute_type(const MlrtGemm *gemm) {
    return type(&gemm->c) == CUDA_R_64F ? CUBLAS_COMPUTE_64F
           : gemm->is_tf32              ? CUBLAS_COMPUTE_32F_FAST_TF32
                                        : CUBLAS_COMPUTE_32F;
}

static char *address(const MlrtMatrix *matrix, void *const *args) {
    return (char *)args[matrix->argument] + matrix->offset;
}

static cublasOperation_t operation(const MlrtMatrix *matrix) {
    return matrix->is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

void mlrt_queue_product(MlrtGpu *gpu, const MlrtGemm *gemm, void *const *args) {
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    bool is_double = type(&gemm->c) == CUDA_R_64F;
    const void *zero = is_double ? (const void *)&doubles[0] : &floats[0];
    const void *one = is_double ? (const void *)&doubles[1] : &floats[1];
    cublasHandle_t handle = gpu->current->cublas;
    const MlrtMatrix *a = &gemm->a, *b = &gemm->b, *c = &gemm->c;
    int m = (int)gemm->m, n = (int)gemm->n, k = (int)gemm->k;

    if (gemm->batch == 1)
        CUBLAS(gpu, cublasGemmEx, handle, operation(a), operation(b), m, n, k, one,
               address(a, args), type(a), (int)a->leading, address(b, args), type(b),
               (int)b->leading, zero, address(c, args), type(c), (int)c->leading,
               compute_type(gemm), CUBLAS_GEMM_DEFAULT);
    else
        CUBLAS(gpu, cublasGemmStridedBatchedEx, handle, operation(a), operation(b), m, n, k, one,
               address(a, args), type(a), (int)a->leading, a->batch_stride, address(b, args),
               type(b), (int)b->leading, b->batch_stride, zero, address(c, args), type(c),
               (int)c->leading, c->batch_stride, (int)gemm->batch, compute_type(gemm),
               CUBLAS_GEMM_DEFAULT);
}
