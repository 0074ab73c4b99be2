/* Matrix multiplications, through a cuBLAS handle of each queue's own. */
#include "runtime/cuda/matmuls.h"

#include <stdlib.h>
#include <string.h>

bool mlrt_cublas_succeeded(MlrtGpu *gpu, const char *call, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return true;
    return mlrt_fail(gpu->error,
                     status == CUBLAS_STATUS_ALLOC_FAILED
                         ? "%s failed on cuda:%d: %s (%d)" MLRT_BUSY_GPU_HELP
                         : "%s failed on cuda:%d: %s (%d)",
                     call, gpu->current->number, gpu->cublas.cublasGetStatusString(status), status);
}

/* The addresses in one of a batch's three arrays, with padding: cuBLAS refuses unaligned arrays. */
static int64_t array_length(const MlrtGemm *gemm) {
    enum { ALIGNED_LENGTH = MLRT_ALIGNMENT / sizeof(void *) };
    return (gemm->members * gemm->batch + ALIGNED_LENGTH - 1) / ALIGNED_LENGTH * ALIGNED_LENGTH;
}

static void plan_matmuls(MlrtGpu *gpu, MlrtMatmuls *matmuls) {
    int64_t addresses = 0;
    for (int64_t i = 0; i < gpu->model->gpu_kernel_count; i++) {
        const MlrtGemm *gemm = &gpu->model->gpu_kernels[i].gemm;
        if (gemm->bias.element_bytes)
            mlrt_plan_biased_matmul(gpu, gemm, &matmuls->by_kernel[i]);
        matmuls->by_kernel[i].first_address = addresses;
        addresses += gemm->members > 1 ? 3 * array_length(gemm) : 0;
    }
    if (addresses == 0)
        return;
    size_t bytes = (size_t)addresses * sizeof(void *);
    matmuls->addresses = (void **)mlrt_allocate_on_gpu(gpu, (int64_t)bytes);
    MLRT_CUDA(gpu, cuMemHostAlloc, (void **)&matmuls->host_addresses, bytes, 0);
}

/* With a workspace of ours, cuBLAS allocates nothing in a graph. The sizes are NVIDIA's advice. */
void mlrt_open_matmuls(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    size_t kernels = (size_t)gpu->model->gpu_kernel_count;
    MlrtMatmuls *matmuls = calloc(1, sizeof *matmuls + kernels * sizeof(MlrtMatmul));
    queue->matmuls = matmuls;
    if (!matmuls) {
        mlrt_fail(gpu->error, "out of memory");
        return;
    }
    matmuls->workspace_bytes = queue->facts.architecture >= 90 ? 32 << 20 : 4 << 20;
    matmuls->workspaces =
        mlrt_allocate_on_gpu(gpu, MLRT_STREAMS * (int64_t)matmuls->workspace_bytes);
    MLRT_CUBLAS(gpu, cublasCreate, &matmuls->cublas);
    plan_matmuls(gpu, matmuls);
}

void mlrt_close_matmuls(MlrtGpu *gpu) {
    MlrtMatmuls *matmuls = gpu->current->matmuls;
    if (!matmuls)
        return;
    for (int64_t i = 0; i < gpu->model->gpu_kernel_count; i++)
        mlrt_drop_biased_matmul(gpu, &matmuls->by_kernel[i]);
    if (matmuls->light)
        gpu->cublas.cublasLtDestroy(matmuls->light);
    if (matmuls->cublas)
        gpu->cublas.cublasDestroy(matmuls->cublas);
    if (matmuls->workspaces)
        gpu->driver.cuMemFree(mlrt_device_pointer(matmuls->workspaces));
    if (matmuls->addresses)
        gpu->driver.cuMemFree(mlrt_device_pointer(matmuls->addresses));
    if (matmuls->host_addresses)
        gpu->driver.cuMemFreeHost(matmuls->host_addresses);
    free(matmuls);
}

/*
 * Gives the arrays of the addresses of every A, of every B and of every C, on the GPU. They go
 * there on the launch's first run, which is never captured, and regions do not move.
 */
static void **address_table(MlrtGpu *gpu, const MlrtGemm *gemm, MlrtMatmul *matmul,
                            void *const *args) {
    const MlrtMatmuls *matmuls = gpu->current->matmuls;
    void **table = matmuls->addresses + matmul->first_address;
    if (matmul->has_addresses)
        return table;
    void **first = matmuls->host_addresses + matmul->first_address;
    size_t bytes = 3 * (size_t)array_length(gemm) * sizeof *first;
    memset(first, 0, bytes);
    const MlrtMatrix *matrices[] = {&gemm->a, &gemm->b, &gemm->c};
    for (int i = 0; i < 3; i++) {
        void **next = first + i * array_length(gemm);
        for (int64_t member = 0; member < gemm->members; member++)
            for (int64_t turn = 0; turn < gemm->batch; turn++)
                *next++ = mlrt_matrix_address(matrices[i], args + member * gemm->member_arguments) +
                          turn * matrices[i]->batch_stride * matrices[i]->element_bytes;
    }
    for (size_t i = 0; i < bytes / sizeof *first; i++)
        matmul->is_misaligned |= (uintptr_t)first[i] % 16 != 0;
    matmul->has_addresses = MLRT_CUDA(gpu, cuMemcpyHtoDAsync, mlrt_device_pointer(table), first,
                                      bytes, mlrt_launch_stream(gpu));
    return table;
}

/*
 * With fast math, cuBLAS assumes that the matrices of a batch are aligned, and the compiler has
 * seen to that only in tf32 and bf16. The environment can turn fast math on, but not for pedantic
 * types.
 */
static cublasComputeType_t compute_type_of_batch(const MlrtGemm *gemm, const MlrtMatmul *matmul) {
    if (!matmul->is_misaligned || gemm->is_tf32 || mlrt_matrix_type(&gemm->a) == CUDA_R_16BF)
        return mlrt_compute_type(gemm);
    return mlrt_matrix_type(&gemm->a) == CUDA_R_64F ? CUBLAS_COMPUTE_64F_PEDANTIC
                                                    : CUBLAS_COMPUTE_32F_PEDANTIC;
}

/* In this order: setting the stream discards the workspace. */
static void follow_launch_stream(MlrtGpu *gpu) {
    MlrtMatmuls *matmuls = gpu->current->matmuls;
    CUstream stream = mlrt_launch_stream(gpu);
    if (matmuls->stream != stream && MLRT_CUBLAS(gpu, cublasSetStream, matmuls->cublas, stream) &&
        MLRT_CUBLAS(gpu, cublasSetWorkspace, matmuls->cublas, mlrt_workspace(gpu->current),
                    matmuls->workspace_bytes))
        matmuls->stream = stream;
}

/* The arguments that every form of the call starts with, and those of each matrix. */
#define SHAPE_OF(gemm)                                                                             \
    gpu->current->matmuls->cublas, mlrt_matrix_operation(&(gemm)->a),                              \
        mlrt_matrix_operation(&(gemm)->b), (int)(gemm)->m, (int)(gemm)->n, (int)(gemm)->k
#define LAYOUT_OF(matrix) mlrt_matrix_type(matrix), (int)(matrix)->leading

static void queue_plain_matmul(MlrtGpu *gpu, const MlrtGemm *gemm, MlrtMatmul *matmul,
                               void *const *args, bool adds) {
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    bool is_double = mlrt_matrix_type(&gemm->c) == CUDA_R_64F;
    const void *beta = is_double ? (const void *)&doubles[adds] : &floats[adds];
    const void *one = is_double ? (const void *)&doubles[1] : &floats[1];
    const MlrtMatrix *a = &gemm->a, *b = &gemm->b, *c = &gemm->c;
    cublasComputeType_t compute = mlrt_compute_type(gemm);
    int64_t count = gemm->members * gemm->batch;

    follow_launch_stream(gpu);
    if (gemm->members > 1) {
        void **table = address_table(gpu, gemm, matmul, args);
        int64_t length = array_length(gemm);
        compute = compute_type_of_batch(gemm, matmul);
        MLRT_CUBLAS(gpu, cublasGemmBatchedEx, SHAPE_OF(gemm), one, (const void *const *)table,
                    LAYOUT_OF(a), (const void *const *)table + length, LAYOUT_OF(b), beta,
                    table + 2 * length, LAYOUT_OF(c), (int)count, compute, CUBLAS_GEMM_DEFAULT);
    } else if (count > 1) {
        MLRT_CUBLAS(gpu, cublasGemmStridedBatchedEx, SHAPE_OF(gemm), one,
                    mlrt_matrix_address(a, args), LAYOUT_OF(a), a->batch_stride,
                    mlrt_matrix_address(b, args), LAYOUT_OF(b), b->batch_stride, beta,
                    mlrt_matrix_address(c, args), LAYOUT_OF(c), c->batch_stride, (int)count,
                    compute, CUBLAS_GEMM_DEFAULT);
    } else {
        MLRT_CUBLAS(gpu, cublasGemmEx, SHAPE_OF(gemm), one, mlrt_matrix_address(a, args),
                    LAYOUT_OF(a), mlrt_matrix_address(b, args), LAYOUT_OF(b), beta,
                    mlrt_matrix_address(c, args), LAYOUT_OF(c), compute, CUBLAS_GEMM_DEFAULT);
    }
}

static void queue_in_parts(MlrtGpu *gpu, const MlrtGemm *gemm, MlrtMatmul *matmul,
                           void *const *args) {
    MlrtGemmParts parts = mlrt_cut_ragged_ends(gemm);
    for (int i = 0; i < parts.end_count; i++)
        queue_plain_matmul(gpu, &parts.ends[i], matmul, args, false);
    queue_plain_matmul(gpu, &parts.rest, matmul, args, parts.rest.k < gemm->k);
}

/* The sums of no terms. */
static void clear_result(MlrtGpu *gpu, const MlrtGemm *gemm, void *const *args) {
    const MlrtMatrix *c = &gemm->c;
    for (int64_t turn = 0; turn < gemm->batch; turn++) {
        char *start = mlrt_matrix_address(c, args) + turn * c->batch_stride * c->element_bytes;
        MLRT_CUDA(gpu, cuMemsetD2D8Async, mlrt_device_pointer(start),
                  (size_t)(c->leading * c->element_bytes), 0, (size_t)(gemm->m * c->element_bytes),
                  (size_t)gemm->n, mlrt_launch_stream(gpu));
    }
}

bool mlrt_queue_matmul(MlrtGpu *gpu, int64_t kernel, const MlrtGemm *gemm, void *const *args) {
    if (gpu->error->failed || gemm->m == 0 || gemm->n == 0 || gemm->batch == 0)
        return true;
    if (gemm->k == 0) {
        clear_result(gpu, gemm, args);
        return !gemm->bias.element_bytes;
    }
    MlrtMatmul *matmul = &gpu->current->matmuls->by_kernel[kernel];
    if (gemm->bias.element_bytes && memcmp(gemm, &matmul->planned, sizeof *gemm) != 0)
        mlrt_plan_biased_matmul(gpu, gemm, matmul);
    /* cuBLASLt may refuse the algorithm that its own search found. It is then not asked again. */
    if (matmul->has_algorithm)
        matmul->has_algorithm = mlrt_queue_biased_matmul(gpu, gemm, matmul, args);
    if (!matmul->has_algorithm)
        queue_in_parts(gpu, gemm, matmul, args);
    return matmul->has_algorithm || !gemm->bias.element_bytes;
}
