/* The copies between devices that placement asked for. */
#include <string.h>

#include "runtime/cuda/queue.h"
#include "runtime/entries.h"

enum { LEAST_CHUNK_BYTES = 64 << 10, MOST_CHUNK_BYTES = 64 << 20 };

static double bytes_arriving(const MlrtEntry *entry, int64_t device) {
    double bytes = 0;
    for (int64_t i = 0; i < entry->launch_count; i++) {
        const MlrtLaunch *launch = &entry->launches[i];
        if (launch->device == device && strcmp(launch->kernel, "copy") == 0)
            bytes += launch->bytes;
    }
    return bytes;
}

/* A chunk holds all that a call sends, so the host waits only for a call three before. */
static int64_t choose_chunk_bytes(const MlrtModel *model, int64_t device) {
    double most = 0;
    MLRT_EACH_ENTRY (entry, model) {
        double bytes = entry->flags & (MLRT_INFERS | MLRT_RUNS_BACKWARD | MLRT_ENDS_STEP)
                           ? bytes_arriving(entry, device)
                           : 0;
        most = bytes > most ? bytes : most;
    }
    return most < LEAST_CHUNK_BYTES  ? LEAST_CHUNK_BYTES
           : most > MOST_CHUNK_BYTES ? MOST_CHUNK_BYTES
                                     : (int64_t)most;
}

void mlrt_open_staging(MlrtGpu *gpu) {
    MlrtStaging *staging = &gpu->current->staging;
    staging->chunk_bytes = choose_chunk_bytes(gpu->model, gpu->current - gpu->queues);
    void *memory = NULL;
    MLRT_CUDA(gpu, cuMemHostAlloc, &memory, (size_t)(MLRT_STAGING_CHUNKS * staging->chunk_bytes),
              CU_MEMHOSTALLOC_PORTABLE);
    staging->memory = memory;
    for (int chunk = 0; chunk < MLRT_STAGING_CHUNKS; chunk++)
        MLRT_CUDA(gpu, cuEventCreate, &staging->drained[chunk], CU_EVENT_DISABLE_TIMING);
}

void mlrt_close_staging(MlrtGpu *gpu) {
    MlrtStaging *staging = &gpu->current->staging;
    for (int chunk = 0; chunk < MLRT_STAGING_CHUNKS; chunk++)
        if (staging->drained[chunk])
            gpu->driver.cuEventDestroy(staging->drained[chunk]);
    if (staging->memory)
        gpu->driver.cuMemFreeHost(staging->memory);
}

static void take_next_chunk(MlrtGpu *gpu, MlrtStaging *staging) {
    MLRT_CUDA(gpu, cuEventRecord, staging->drained[staging->chunk], gpu->current->stream);
    staging->chunk = (staging->chunk + 1) % MLRT_STAGING_CHUNKS;
    staging->used_bytes = 0;
    mlrt_wait_for_event(gpu, staging->drained[staging->chunk]);
}

/* The next CPU kernel may overwrite `from` long before the GPU gets to the copy, hence the ring. */
static void copy_from_host(MlrtGpu *gpu, char *to, const char *from, int64_t bytes) {
    MlrtStaging *staging = &gpu->current->staging;
    for (int64_t done = 0; done < bytes;) {
        if (staging->used_bytes == staging->chunk_bytes)
            take_next_chunk(gpu, staging);
        if (gpu->error->failed)
            return;
        int64_t room = staging->chunk_bytes - staging->used_bytes;
        int64_t piece = bytes - done < room ? bytes - done : room;
        char *place = staging->memory + staging->chunk * staging->chunk_bytes + staging->used_bytes;
        memcpy(place, from + done, (size_t)piece);
        MLRT_CUDA(gpu, cuMemcpyHtoDAsync, mlrt_device_pointer(to + done), place, (size_t)piece,
                  gpu->current->stream);
        staging->used_bytes += piece;
        done += piece;
    }
}

/* Otherwise they go through the host, which is slower and no failure. */
void mlrt_open_peer(MlrtGpu *gpu, const MlrtQueue *peer) {
    int is_linked = 0;
    MLRT_CUDA(gpu, cuDeviceCanAccessPeer, &is_linked, gpu->current->facts.handle,
              peer->facts.handle);
    if (is_linked)
        gpu->driver.cuCtxEnablePeerAccess(peer->context, 0);
}

/* What `later` queues from now on runs after what `earlier` has queued so far. */
static void order_queues(MlrtGpu *gpu, int64_t earlier, int64_t later) {
    MlrtQueue *first = mlrt_enter(gpu, earlier);
    MLRT_CUDA(gpu, cuEventRecord, first->handoff, first->stream);
    mlrt_leave(gpu);
    MlrtQueue *second = mlrt_enter(gpu, later);
    MLRT_CUDA(gpu, cuStreamWaitEvent, second->stream, first->handoff, 0);
    mlrt_leave(gpu);
}

void mlrt_gpu_copy(MlrtFrame *frame, int64_t launch, int64_t to_device, void *to,
                   int64_t from_device, const void *from, int64_t bytes) {
    MlrtGpu *gpu = frame->gpu;
    bool is_between_gpus = to_device != MLRT_CPU && from_device != MLRT_CPU;
    if (is_between_gpus)
        order_queues(gpu, from_device, to_device);

    MlrtQueue *queue = mlrt_enter(gpu, to_device == MLRT_CPU ? from_device : to_device);
    double start = mlrt_start_timing(gpu);
    if (is_between_gpus)
        MLRT_CUDA(gpu, cuMemcpyPeerAsync, mlrt_device_pointer(to), queue->context,
                  mlrt_device_pointer(from), gpu->queues[from_device].context, (size_t)bytes,
                  queue->stream);
    else if (to_device == MLRT_CPU)
        mlrt_read_from_gpu(gpu, to, from, bytes);
    else
        copy_from_host(gpu, to, from, bytes);
    mlrt_stop_timing(gpu, launch, start);
    mlrt_leave(gpu);

    /* The source must not be overwritten until it has been read. */
    if (is_between_gpus)
        order_queues(gpu, to_device, from_device);
}
