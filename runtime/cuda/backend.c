/* The engine's table of GPU calls, over the CUDA driver: opening, memory, copies and waits. */
#include <stdlib.h>

#include "runtime/cuda/queue.h"

/* The next device after `device` that the model uses, or 0. */
static int64_t next_gpu(const MlrtGpu *gpu, int64_t device) {
    while (++device < MLRT_MAX_DEVICES)
        if (gpu->model->devices[device].is_used)
            return device;
    return 0;
}

#define EACH_GPU(device, gpu)                                                                      \
    for (int64_t(device) = next_gpu(gpu, MLRT_CPU); (device); (device) = next_gpu(gpu, device))

static bool has_matmuls(const MlrtModel *model) {
    for (int64_t i = 0; i < model->gpu_kernel_count; i++)
        if (model->gpu_kernels[i].gemm.members)
            return true;
    return false;
}

/* A driver runs the cubins of its whole major version. */
static bool check_driver_version(MlrtGpu *gpu) {
    int driver = gpu->driver.version;
    int64_t compiler = gpu->model->gpu_image_count ? gpu->model->gpu_images[0].cuda_version : 0;
    if (mlrt_cuda_major(driver) >= mlrt_cuda_major(compiler))
        return true;
    return mlrt_fail(gpu->error,
                     "the NVIDIA driver is too old: it runs CUDA %d.%d, and the model was built "
                     "with CUDA %d.%d\n"
                     "help: update the driver, or build with the NVRTC of CUDA %d",
                     mlrt_cuda_major(driver), mlrt_cuda_minor(driver), mlrt_cuda_major(compiler),
                     mlrt_cuda_minor(compiler), mlrt_cuda_major(driver));
}

static bool load_libraries(MlrtGpu *gpu) {
    if (!mlrt_load_cuda_driver(&gpu->driver, gpu->error) || !check_driver_version(gpu))
        return false;
    int count = gpu->driver.gpu_count;
    int64_t absent = next_gpu(gpu, count);
    if (absent)
        return mlrt_fail(gpu->error,
                         "the model uses cuda:%d, but the driver finds only %d GPU%s\n"
                         "help: check CUDA_VISIBLE_DEVICES, or change `--device` and the "
                         "description's `device` keys",
                         (int)absent - 1, count, count == 1 ? "" : "s");
    return !has_matmuls(gpu->model) ||
           mlrt_load_cublas(&gpu->cublas, gpu->driver.version, gpu->error);
}

/* A rank that sees one GPU alone was given it by its launcher. */
static bool take_local_gpu(MlrtGpu *gpu, MlrtPlace place) {
    int count = gpu->driver.gpu_count;
    gpu->first_number = count == 1 ? 0 : place.local_rank;
    return gpu->first_number < count ||
           mlrt_fail(gpu->error,
                     "this machine has %d ranks, but the driver finds only %d GPUs\n"
                     "help: start one rank for each GPU",
                     place.local_count, count);
}

static void open_queue(MlrtGpu *gpu, int64_t device) {
    MlrtQueue *queue = &gpu->queues[device];
    queue->number = gpu->first_number + (int)device - 1;
    if (gpu->error->failed ||
        !mlrt_query_gpu(&gpu->driver, queue->number, &queue->facts, gpu->error) ||
        !MLRT_CUDA(gpu, cuDevicePrimaryCtxRetain, &queue->context, queue->facts.handle))
        return;
    mlrt_enter(gpu, device);
    MLRT_CUDA(gpu, cuStreamCreate, &queue->stream, CU_STREAM_NON_BLOCKING);
    MLRT_CUDA(gpu, cuStreamCreate, &queue->ahead_stream, CU_STREAM_NON_BLOCKING);
    MLRT_CUDA(gpu, cuEventCreate, &queue->handoff, CU_EVENT_DISABLE_TIMING);
    for (int slot = 0; slot < MLRT_SLOTS; slot++)
        MLRT_CUDA(gpu, cuEventCreate, &queue->marks[slot], CU_EVENT_DISABLE_TIMING);
    mlrt_open_forks(gpu);
    mlrt_open_kernels(gpu);
    mlrt_open_segments(gpu);
    mlrt_open_staging(gpu);
    if (has_matmuls(gpu->model))
        mlrt_open_matmuls(gpu);
    mlrt_leave(gpu);
}

static void open_peers(MlrtGpu *gpu) {
    EACH_GPU (device, gpu) {
        mlrt_enter(gpu, device);
        EACH_GPU (peer, gpu)
            if (peer != device)
                mlrt_open_peer(gpu, &gpu->queues[peer]);
        mlrt_leave(gpu);
    }
}

/* Memory must not be given back under running work, so an earlier failure skips no wait. */
static void drain_stream(MlrtGpu *gpu, CUstream stream) {
    MlrtError dropped = {0}, *error = gpu->error;
    gpu->error = &dropped;
    if (!mlrt_wait_for_stream(gpu, stream))
        gpu->driver.cuStreamSynchronize(stream);
    gpu->error = error;
}

static void drain_queues(MlrtGpu *gpu) {
    EACH_GPU (device, gpu) {
        if (!gpu->queues[device].ahead_stream)
            continue;
        MlrtQueue *queue = mlrt_enter(gpu, device);
        drain_stream(gpu, queue->ahead_stream);
        drain_stream(gpu, queue->stream);
        mlrt_leave(gpu);
    }
}

static void close_queue(MlrtGpu *gpu, int64_t device) {
    const MlrtCudaDriver *driver = &gpu->driver;
    MlrtQueue *queue = mlrt_enter(gpu, device);
    mlrt_forget_segments(gpu);
    free(queue->segments);
    mlrt_close_kernels(gpu);
    if (device == MLRT_RANKS_GPU)
        mlrt_close_sums(gpu); /* after the graphs that use them */
    mlrt_close_matmuls(gpu);
    mlrt_close_staging(gpu);
    mlrt_close_forks(gpu);
    for (int slot = 0; slot < MLRT_SLOTS; slot++)
        if (queue->marks[slot])
            driver->cuEventDestroy(queue->marks[slot]);
    if (queue->handoff)
        driver->cuEventDestroy(queue->handoff);
    if (queue->ahead_stream)
        driver->cuStreamDestroy(queue->ahead_stream);
    if (queue->stream)
        driver->cuStreamDestroy(queue->stream);
    mlrt_leave(gpu);
    driver->cuDevicePrimaryCtxRelease(queue->facts.handle);
}

static void close_gpus(MlrtGpu *gpu) {
    if (!gpu)
        return;
    drain_queues(gpu);
    EACH_GPU (device, gpu)
        if (gpu->queues[device].context)
            close_queue(gpu, device);
    free(gpu);
}

static MlrtGpu *open_gpus(const MlrtModel *model, MlrtPlace place, MlrtError *error) {
    MlrtGpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        mlrt_fail(error, "out of memory");
        return NULL;
    }
    gpu->model = model;
    gpu->error = error;
    mlrt_read_graph_setting(gpu);
    if (load_libraries(gpu) && take_local_gpu(gpu, place))
        EACH_GPU (device, gpu)
            open_queue(gpu, device);
    if (!error->failed)
        open_peers(gpu);
    if (!error->failed)
        return gpu;
    close_gpus(gpu);
    return NULL;
}

static char *allocate(MlrtGpu *gpu, int64_t device, int64_t bytes) {
    mlrt_enter(gpu, device);
    char *memory = mlrt_allocate_on_gpu(gpu, bytes);
    mlrt_leave(gpu);
    return memory;
}

static void release(MlrtGpu *gpu, int64_t device, char *memory) {
    if (!memory)
        return;
    drain_queues(gpu);
    mlrt_enter(gpu, device);
    gpu->driver.cuMemFree(mlrt_device_pointer(memory));
    mlrt_leave(gpu);
}

static int64_t free_bytes(MlrtGpu *gpu, int64_t device) {
    size_t available = 0, total = 0;
    mlrt_enter(gpu, device);
    MLRT_CUDA(gpu, cuMemGetInfo, &available, &total);
    mlrt_leave(gpu);
    return (int64_t)available;
}

static char *allocate_pinned(MlrtGpu *gpu, int64_t bytes) {
    void *memory = NULL;
    mlrt_enter(gpu, next_gpu(gpu, MLRT_CPU));
    MLRT_CUDA(gpu, cuMemHostAlloc, &memory, (size_t)bytes, CU_MEMHOSTALLOC_PORTABLE);
    mlrt_leave(gpu);
    return memory;
}

static void release_pinned(MlrtGpu *gpu, char *memory) {
    if (!memory)
        return;
    drain_queues(gpu);
    mlrt_enter(gpu, next_gpu(gpu, MLRT_CPU));
    gpu->driver.cuMemFreeHost(memory);
    mlrt_leave(gpu);
}

static void fill(MlrtGpu *gpu, int64_t device, char *to, int byte, int64_t bytes) {
    MlrtQueue *queue = mlrt_enter(gpu, device);
    MLRT_CUDA(gpu, cuMemsetD8Async, mlrt_device_pointer(to), (unsigned char)byte, (size_t)bytes,
              queue->stream);
    mlrt_leave(gpu);
}

static void clear(MlrtGpu *gpu, int64_t device, char *to, int64_t bytes) {
    fill(gpu, device, to, 0, bytes);
}

static void move(MlrtGpu *gpu, int64_t device, char *to, const char *from, int64_t bytes) {
    MlrtQueue *queue = mlrt_enter(gpu, device);
    MLRT_CUDA(gpu, cuMemcpyDtoDAsync, mlrt_device_pointer(to), mlrt_device_pointer(from),
              (size_t)bytes, queue->stream);
    mlrt_leave(gpu);
}

static void upload(MlrtGpu *gpu, int64_t device, char *to, const char *pinned, int64_t bytes) {
    MlrtQueue *queue = mlrt_enter(gpu, device);
    MLRT_CUDA(gpu, cuMemcpyHtoDAsync, mlrt_device_pointer(to), pinned, (size_t)bytes,
              queue->stream);
    mlrt_leave(gpu);
}

static void download(MlrtGpu *gpu, int64_t device, char *pinned, const char *from, int64_t bytes) {
    MlrtQueue *queue = mlrt_enter(gpu, device);
    MLRT_CUDA(gpu, cuMemcpyDtoHAsync, pinned, mlrt_device_pointer(from), (size_t)bytes,
              queue->stream);
    mlrt_leave(gpu);
}

static void upload_ahead(MlrtGpu *gpu, int64_t device, char *to, const char *pinned,
                         int64_t bytes) {
    MlrtQueue *queue = mlrt_enter(gpu, device);
    MLRT_CUDA(gpu, cuMemcpyHtoDAsync, mlrt_device_pointer(to), pinned, (size_t)bytes,
              queue->ahead_stream);
    MLRT_CUDA(gpu, cuEventRecord, queue->handoff, queue->ahead_stream);
    MLRT_CUDA(gpu, cuStreamWaitEvent, queue->stream, queue->handoff, 0);
    mlrt_leave(gpu);
}

static void write_memory(MlrtGpu *gpu, int64_t device, char *to, const void *host, int64_t bytes) {
    mlrt_enter(gpu, device);
    mlrt_write_to_gpu(gpu, to, host, bytes);
    mlrt_leave(gpu);
}

static void read_memory(MlrtGpu *gpu, int64_t device, void *host, const char *from, int64_t bytes) {
    mlrt_enter(gpu, device);
    mlrt_read_from_gpu(gpu, host, from, bytes);
    mlrt_leave(gpu);
}

static void mark(MlrtGpu *gpu, int slot) {
    EACH_GPU (device, gpu) {
        MlrtQueue *queue = mlrt_enter(gpu, device);
        MLRT_CUDA(gpu, cuEventRecord, queue->marks[slot], queue->stream);
        mlrt_leave(gpu);
    }
}

static void wait_for_mark(MlrtGpu *gpu, int slot) {
    EACH_GPU (device, gpu) {
        MlrtQueue *queue = mlrt_enter(gpu, device);
        mlrt_wait_for_event(gpu, queue->marks[slot]);
        mlrt_leave(gpu);
    }
}

static void profile(MlrtGpu *gpu, double *seconds) {
    gpu->seconds = seconds;
}

const MlrtGpuBackend mlrt_cuda_backend = {
    .open = open_gpus,
    .close = close_gpus,
    .allocate = allocate,
    .release = release,
    .free_bytes = free_bytes,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .clear = clear,
    .fill = fill,
    .move = move,
    .upload = upload,
    .download = download,
    .upload_ahead = upload_ahead,
    .write = write_memory,
    .read = read_memory,
    .mark = mark,
    .wait = wait_for_mark,
    .profile = profile,
    .report_graphs = mlrt_report_graphs,
    .prepare_group = mlrt_prepare_group,
    .join_group = mlrt_join_group,
    .start_sum = mlrt_start_gpu_sum,
    .finish_sums = mlrt_finish_gpu_sums,
};
