/*
 * Sums over ranks, through NCCL. They run on a stream of their own, which forks from the queue and
 * joins it again within the segment, so that they overlap backward and are a part of its graph.
 */
#include <sched.h>
#include <string.h>

#include "runtime/cuda/queue.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(MlrtGroupId), "the id is NCCL's");

static bool succeeded(MlrtGpu *gpu, const char *call, ncclResult_t result) {
    return result == ncclSuccess ||
           mlrt_fail(gpu->error, "%s failed: %s\nhelp: %s", call,
                     gpu->sums.nccl.ncclGetErrorString(result),
                     result == ncclInvalidUsage ? "each rank needs a GPU of its own"
                                                : "NCCL_DEBUG=WARN makes NCCL say more");
}

#define NCCL(gpu, call, ...)                                                                       \
    (!(gpu)->error->failed && succeeded(gpu, #call, (gpu)->sums.nccl.call(__VA_ARGS__)))

void mlrt_prepare_group(MlrtGpu *gpu, MlrtGroupId *id) {
    MlrtSums *sums = &gpu->sums;
    mlrt_enter(gpu, MLRT_RANKS_GPU);
    MLRT_CUDA(gpu, cuStreamCreate, &sums->stream, CU_STREAM_NON_BLOCKING);
    MLRT_CUDA(gpu, cuEventCreate, &sums->handoff, CU_EVENT_DISABLE_TIMING);
    if (!gpu->error->failed && mlrt_load_nccl(&sums->nccl, gpu->error) && id)
        (void)NCCL(gpu, ncclGetUniqueId, (ncclUniqueId *)id);
    mlrt_leave(gpu);
}

void mlrt_join_group(MlrtGpu *gpu, const MlrtGroupId *id, int rank, int count) {
    /* Ranks must capture their sums together, so one that has graphs off turns them off for all. */
    double lacks_graphs = !gpu->graphs.are_used;
    gpu->model->transport->combine(&lacks_graphs, 1, MLRT_GREATEST);
    gpu->graphs.are_used = lacks_graphs == 0;
    gpu->sums.rank_count = count;

    ncclUniqueId unique;
    memcpy(&unique, id, sizeof unique);
    mlrt_enter(gpu, MLRT_RANKS_GPU);
    (void)NCCL(gpu, ncclCommInitRank, &gpu->sums.group, count, unique, rank);
    mlrt_leave(gpu);
}

/* After a network error a sum may never end, until its communicator is aborted. */
void mlrt_watch_sums(MlrtGpu *gpu, CUevent event) {
    MlrtSums *sums = &gpu->sums;
    ncclResult_t state = ncclSuccess;
    CUresult progress;
    do {
        /* A sum that did end after an error may be wrong, so the link is checked afterwards. */
        progress = gpu->driver.cuEventQuery(event);
        if (!NCCL(gpu, ncclCommGetAsyncError, sums->group, &state) ||
            !succeeded(gpu, "a sum over the ranks", state)) {
            mlrt_forget_segments(gpu); /* the abort waits for the graphs that hold sums */
            sums->nccl.ncclCommAbort(sums->group);
            sums->group = NULL;
            return;
        }
    } while (progress == CUDA_ERROR_NOT_READY && sched_yield() == 0);
}

void mlrt_close_sums(MlrtGpu *gpu) {
    MlrtSums *sums = &gpu->sums;
    if (sums->group)
        sums->nccl.ncclCommDestroy(sums->group);
    if (sums->handoff)
        gpu->driver.cuEventDestroy(sums->handoff);
    if (sums->stream)
        gpu->driver.cuStreamDestroy(sums->stream);
}

static void order_streams(MlrtGpu *gpu, CUstream earlier, CUstream later) {
    MLRT_CUDA(gpu, cuEventRecord, gpu->sums.handoff, earlier);
    MLRT_CUDA(gpu, cuStreamWaitEvent, later, gpu->sums.handoff, 0);
}

void mlrt_start_gpu_sum(MlrtGpu *gpu, int64_t launch, void *data, int64_t count, int64_t dtype) {
    MlrtSums *sums = &gpu->sums;
    double start = mlrt_start_timing(gpu);
    order_streams(gpu, gpu->current->stream, sums->stream);
    (void)NCCL(gpu, ncclAllReduce, data, data, (size_t)count,
               dtype == MLRT_F64 ? ncclFloat64 : ncclFloat32, ncclSum, sums->group, sums->stream);
    sums->has_forked = true;
    sums->started++;
    if (gpu->seconds)
        mlrt_finish_gpu_sums(gpu);
    mlrt_stop_timing(gpu, launch, start);
}

void mlrt_finish_gpu_sums(MlrtGpu *gpu) {
    if (gpu->sums.has_forked)
        order_streams(gpu, gpu->sums.stream, gpu->current->stream);
    gpu->sums.has_forked = false;
}
