/* Captures each segment of launches as a CUDA graph, and replays it. */
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda/queue.h"
#include "runtime/entries.h"

#define SETTING "MLOWER_CUDA_GRAPHS"

/* Another thread's wait for the whole GPU can spoil a capture, so it is tried more than once. */
enum { CAPTURE_ATTEMPTS = 3 };
/* Of the segments that use sizes, each at some values of them, so many are remembered. */
enum { MOST_SIZED_SEGMENTS = 256 };

void mlrt_read_graph_setting(MlrtGpu *gpu) {
    const char *setting = secure_getenv(SETTING);
    gpu->graphs.are_used = !setting || strcmp(setting, "0") != 0;
    gpu->graphs.are_required = setting && strcmp(setting, "required") == 0;
}

/* Each has a launch at least. Room for all is made at the start, as a step may not allocate. */
static size_t most_segments(const MlrtModel *model) {
    int64_t count = 0;
    MLRT_EACH_ENTRY (entry, model)
        count += entry->launch_count;
    return (size_t)count + MOST_SIZED_SEGMENTS;
}

void mlrt_open_segments(MlrtGpu *gpu) {
    gpu->current->segments = calloc(most_segments(gpu->model), sizeof(MlrtSegment));
    if (!gpu->current->segments)
        mlrt_fail(gpu->error, "out of memory");
}

void mlrt_forget_segments(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    for (int i = 0; i < queue->segment_count; i++)
        if (queue->segments[i].graph)
            gpu->driver.cuGraphExecDestroy(queue->segments[i].graph);
    queue->segment_count = queue->sized_segment_count = 0;
}

/* A new place, or that of the segment with sizes that has gone unused for longest. */
static MlrtSegment *make_room(MlrtGpu *gpu, bool has_sizes) {
    MlrtQueue *queue = gpu->current;
    if (!has_sizes || queue->sized_segment_count < MOST_SIZED_SEGMENTS) {
        queue->sized_segment_count += has_sizes;
        return &queue->segments[queue->segment_count++];
    }
    MlrtSegment *oldest = queue->segments;
    for (MlrtSegment *other = oldest; other < queue->segments + queue->segment_count; other++)
        if (other->last_use && (!oldest->last_use || other->last_use < oldest->last_use))
            oldest = other;
    if (oldest->graph)
        gpu->driver.cuGraphExecDestroy(oldest->graph);
    return oldest;
}

static MlrtSegment *find_segment(MlrtFrame *frame, MlrtDriver body, const int64_t *slots,
                                 int64_t slot_count) {
    MlrtQueue *queue = frame->gpu->current;
    MlrtSegmentKey key = {.body = body};
    for (int64_t i = 0; i < slot_count; i++)
        key.sizes[i] = frame->sizes[slots[i]];
    MlrtSegment *segment = NULL;
    for (int i = 1; !segment && i <= queue->segment_count; i++) {
        MlrtSegment *other = &queue->segments[(queue->last_segment + i) % queue->segment_count];
        segment = memcmp(&other->key, &key, sizeof key) == 0 ? other : NULL;
    }
    if (!segment) {
        segment = make_room(frame->gpu, slot_count > 0);
        *segment = (MlrtSegment){.key = key};
    }
    segment->last_use = slot_count > 0 ? ++queue->segment_uses : 0;
    queue->last_segment = (int)(segment - queue->segments);
    return segment;
}

/* A graph cannot end with a sum still under way. */
static void queue_body(MlrtFrame *frame, MlrtDriver body, bool forks) {
    if (forks)
        mlrt_start_forks(frame->gpu);
    body(frame);
    mlrt_join_forks(frame->gpu);
    mlrt_finish_gpu_sums(frame->gpu);
}

/* Captured work does not run, so a failure here is kept apart: plain launches may still work. */
static CUgraphExec capture(MlrtFrame *frame, MlrtDriver body) {
    MlrtGpu *gpu = frame->gpu;
    CUstream stream = gpu->current->stream;
    MlrtError loss = {0}, *error = gpu->error;
    CUgraph graph = NULL;
    CUgraphExec executable = NULL;
    gpu->error = &loss;
    if (MLRT_CUDA(gpu, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) {
        queue_body(frame, body, true);
        MLRT_CUDA_CALL(&gpu->driver, &loss, cuStreamEndCapture, stream, &graph);
    }
    bool is_made = MLRT_CUDA(gpu, cuGraphInstantiate, &executable, graph, 0);
    if (graph)
        gpu->driver.cuGraphDestroy(graph);
    gpu->error = error;
    if (!is_made)
        gpu->graphs.loss = loss;
    return is_made ? executable : NULL;
}

/* NCCL lets no rank launch a sum by itself while the others launch it from their graphs. */
static void refuse_lost_graph(MlrtGpu *gpu, const MlrtSegment *segment) {
    bool is_shared = segment->has_sums && gpu->sums.rank_count > 1;
    if (is_shared || gpu->graphs.are_required)
        mlrt_fail(gpu->error,
                  "a CUDA graph was lost, and %s: %s\nhelp: " SETTING "=0 runs without graphs",
                  is_shared ? "all ranks must launch theirs together" : SETTING " is `required`",
                  gpu->graphs.loss.message);
}

/* Then ranks may run other segments than each other, or the same at other sizes. */
static bool sizes_vary(const MlrtModel *model) {
    bool varies = model->size_slot_count > model->size_name_count;
    MLRT_EACH_ENTRY (entry, model)
        for (int64_t i = 0; entry->flags & MLRT_TRAINS && i < model->size_name_count; i++)
            varies |= entry->ranges[i].min < entry->ranges[i].max;
    return varies;
}

/*
 * A segment's first run is plain launches, and counts like any other. That lets cuBLAS load its
 * code outside a capture, and spares a graph for what runs only once.
 */
static CUgraphExec graph_for(MlrtFrame *frame, MlrtSegment *segment) {
    MlrtGpu *gpu = frame->gpu;
    if (!gpu->graphs.are_used || gpu->seconds)
        return NULL;
    int64_t earlier_runs = segment->runs++;
    if (segment->has_sums && gpu->sums.rank_count > 1 && sizes_vary(gpu->model)) {
        mlrt_fail(&gpu->graphs.loss,
                  "ranks whose sizes may differ cannot capture their sums together");
        return NULL;
    }
    if (!segment->graph && earlier_runs >= 1 && earlier_runs <= CAPTURE_ATTEMPTS) {
        segment->graph = capture(frame, segment->key.body);
        if (!segment->graph)
            refuse_lost_graph(gpu, segment);
    }
    return segment->graph;
}

void mlrt_gpu_segment(MlrtFrame *frame, int64_t device, MlrtDriver body, const int64_t *slots,
                      int64_t slot_count) {
    MlrtGpu *gpu = frame->gpu;
    if (gpu->error->failed)
        return;
    MlrtQueue *queue = mlrt_enter(gpu, device);
    MlrtSegment unknown = {0}; /* one with too many sizes runs as if for the first time */
    MlrtSegment *segment = slot_count > MLRT_MOST_SEGMENT_SIZES
                               ? &unknown
                               : find_segment(frame, body, slots, slot_count);
    CUgraphExec graph = graph_for(frame, segment);
    if (graph) {
        gpu->graphs.launches += MLRT_CUDA(gpu, cuGraphLaunch, graph, queue->stream);
    } else {
        int64_t earlier_sums = gpu->sums.started;
        /* The host would pay for the events each time that sizes are new. */
        queue_body(frame, body, gpu->graphs.are_used && !gpu->seconds && slot_count == 0);
        segment->has_sums = gpu->sums.started > earlier_sums;
    }
    mlrt_leave(gpu);
}

MlrtGraphReport mlrt_report_graphs(const MlrtGpu *gpu) {
    MlrtGraphReport report = {.launches = gpu->graphs.launches,
                              .why_lost = gpu->graphs.are_used ? NULL : SETTING " is 0"};
    for (const MlrtQueue *queue = gpu->queues; queue < gpu->queues + MLRT_MAX_DEVICES; queue++)
        for (int i = 0; i < queue->segment_count; i++)
            if (queue->segments[i].runs > 1 && !queue->segments[i].graph)
                report.why_lost = gpu->graphs.loss.message;
    return report;
}
