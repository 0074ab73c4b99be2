/* What all parts of the CUDA back end share: the current context, memory, waits and a clock. */
#include "runtime/cuda/queue.h"

#include "runtime/base.h"

MlrtQueue *mlrt_enter(MlrtGpu *gpu, int64_t device) {
    MlrtQueue *queue = gpu->current = &gpu->queues[device];
    MLRT_CUDA_CALL(&gpu->driver, gpu->error, cuCtxGetCurrent, &gpu->callers_context);
    MLRT_CUDA_CALL(&gpu->driver, gpu->error, cuCtxSetCurrent, queue->context);
    return queue;
}

void mlrt_leave(MlrtGpu *gpu) {
    MLRT_CUDA_CALL(&gpu->driver, gpu->error, cuCtxSetCurrent, gpu->callers_context);
    gpu->current = NULL;
}

static double mebibytes(double bytes) {
    return bytes / (1 << 20);
}

static void report_full_gpu(MlrtGpu *gpu, int64_t bytes) {
    size_t free_bytes = 0, total_bytes = 0;
    gpu->driver.cuMemGetInfo(&free_bytes, &total_bytes);
    mlrt_fail(gpu->error,
              "cuda:%d (%s) is out of memory: %.1f MiB more are needed, and %.1f of %.1f MiB are "
              "free\n"
              "help: build with a smaller batch (`--set`), or stop other programs that use the "
              "GPU; `info` shows the planned bytes",
              gpu->current->number, gpu->current->facts.name, mebibytes((double)bytes),
              mebibytes((double)free_bytes), mebibytes((double)total_bytes));
}

char *mlrt_allocate_on_gpu(MlrtGpu *gpu, int64_t bytes) {
    if (gpu->error->failed)
        return NULL;
    CUdeviceptr memory = 0;
    CUresult result = gpu->driver.cuMemAlloc(&memory, (size_t)bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        report_full_gpu(gpu, bytes);
    bool has_memory = mlrt_cuda_succeeded(&gpu->driver, "cuMemAlloc", result, gpu->error);
    return has_memory ? (char *)(uintptr_t)memory : NULL;
}

bool mlrt_wait_for_event(MlrtGpu *gpu, CUevent event) {
    if (gpu->sums.group && !gpu->error->failed)
        mlrt_watch_sums(gpu, event);
    return MLRT_CUDA(gpu, cuEventSynchronize, event);
}

bool mlrt_wait_for_stream(MlrtGpu *gpu, CUstream stream) {
    if (gpu->sums.group && MLRT_CUDA(gpu, cuEventRecord, gpu->sums.handoff, stream))
        mlrt_watch_sums(gpu, gpu->sums.handoff);
    return MLRT_CUDA(gpu, cuStreamSynchronize, stream);
}

/* A copy of pageable memory may itself wait for the stream, where no broken link would be seen. */
static CUstream stream_for_pageable_copy(MlrtGpu *gpu) {
    if (gpu->sums.group)
        mlrt_wait_for_stream(gpu, gpu->current->stream);
    return gpu->current->stream;
}

void mlrt_write_to_gpu(MlrtGpu *gpu, void *to, const void *host, int64_t bytes) {
    CUstream stream = stream_for_pageable_copy(gpu);
    MLRT_CUDA(gpu, cuMemcpyHtoDAsync, mlrt_device_pointer(to), host, (size_t)bytes, stream);
    mlrt_wait_for_stream(gpu, stream);
}

void mlrt_read_from_gpu(MlrtGpu *gpu, void *host, const void *from, int64_t bytes) {
    CUstream stream = stream_for_pageable_copy(gpu);
    MLRT_CUDA(gpu, cuMemcpyDtoHAsync, host, mlrt_device_pointer(from), (size_t)bytes, stream);
    mlrt_wait_for_stream(gpu, stream);
}

double mlrt_start_timing(MlrtGpu *gpu) {
    if (!gpu->seconds || !mlrt_wait_for_stream(gpu, gpu->current->stream))
        return 0;
    return mlrt_now();
}

void mlrt_stop_timing(MlrtGpu *gpu, int64_t launch, double start) {
    if (gpu->seconds)
        gpu->seconds[launch] += mlrt_start_timing(gpu) - start;
}
