/* The streams over which a segment spreads its launches. They fork from the queue's, and rejoin it.
 */
#include "runtime/cuda/queue.h"

void mlrt_open_forks(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    queue->forks[0].stream = queue->stream;
    for (int s = 1; s < MLRT_STREAMS; s++)
        MLRT_CUDA(gpu, cuStreamCreate, &queue->forks[s].stream, CU_STREAM_NON_BLOCKING);
    for (int s = 0; s < MLRT_STREAMS; s++)
        for (int i = 0; i < MLRT_FORK_EVENTS; i++)
            MLRT_CUDA(gpu, cuEventCreate, &queue->forks[s].events[i], CU_EVENT_DISABLE_TIMING);
}

void mlrt_close_forks(MlrtGpu *gpu) {
    for (int s = 0; s < MLRT_STREAMS; s++) {
        const MlrtFork *fork = &gpu->current->forks[s];
        for (int i = 0; i < MLRT_FORK_EVENTS && fork->events[i]; i++)
            gpu->driver.cuEventDestroy(fork->events[i]);
        if (s > 0 && fork->stream)
            gpu->driver.cuStreamDestroy(fork->stream);
    }
}

void mlrt_start_forks(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    queue->is_forked = MLRT_CUDA(gpu, cuEventRecord, queue->handoff, queue->stream);
}

void mlrt_gpu_choose_stream(MlrtFrame *frame, int64_t stream) {
    MlrtGpu *gpu = frame->gpu;
    MlrtQueue *queue = gpu->current;
    if (!queue->is_forked)
        return;
    queue->fork = (int)stream;
    MlrtFork *fork = &queue->forks[stream];
    if (stream > 0 && !fork->has_started)
        fork->has_started = MLRT_CUDA(gpu, cuStreamWaitEvent, fork->stream, queue->handoff, 0);
}

/* If the event has since been used again, it stands for a later launch, which is safe. */
static CUevent event_after(const MlrtFork *fork, int64_t launches) {
    return fork->events[launches % MLRT_FORK_EVENTS];
}

void mlrt_gpu_await_stream(MlrtFrame *frame, int64_t stream, int64_t launches) {
    MlrtGpu *gpu = frame->gpu;
    if (gpu->current->is_forked)
        MLRT_CUDA(gpu, cuStreamWaitEvent, mlrt_launch_stream(gpu),
                  event_after(&gpu->current->forks[stream], launches), 0);
}

void mlrt_count_launch(MlrtGpu *gpu) {
    MlrtFork *fork = &gpu->current->forks[gpu->current->fork];
    if (!gpu->current->is_forked)
        return;
    fork->launches++;
    MLRT_CUDA(gpu, cuEventRecord, event_after(fork, fork->launches), fork->stream);
}

/* Also after a failure: a capture must end whole, and a wait for the queue must cover all work. */
void mlrt_join_forks(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    for (int s = 0; s < MLRT_STREAMS; s++) {
        MlrtFork *fork = &queue->forks[s];
        if (fork->has_started &&
            MLRT_CUDA_CALL(&gpu->driver, gpu->error, cuEventRecord, queue->handoff, fork->stream))
            MLRT_CUDA_CALL(&gpu->driver, gpu->error, cuStreamWaitEvent, queue->stream,
                           queue->handoff, 0);
        fork->has_started = false;
        fork->launches = 0;
    }
    queue->is_forked = false;
    queue->fork = 0;
}
