/* The state of the CUDA back end: a queue of work for each GPU that the model uses. */
#pragma once

#include "runtime/cuda/nvidia.h"
#include "runtime/gpu.h"

enum { MLRT_MOST_SEGMENT_SIZES = 8 };

typedef struct {
    MlrtDriver body;
    int64_t sizes[MLRT_MOST_SEGMENT_SIZES]; /* the values of those that it uses; then zeros */
} MlrtSegmentKey;

typedef struct {
    MlrtSegmentKey key;
    int64_t last_use; /* 0 if it uses no size, and so never has to make room */
    int64_t runs;     /* but for those in a profile */
    CUgraphExec graph;
    bool has_sums; /* over ranks; known after its first run */
} MlrtSegment;

enum { MLRT_STAGING_CHUNKS = 4 };

/* A ring of pinned memory, through which the CPU's results go to the GPU. */
typedef struct {
    char *memory;
    int64_t chunk_bytes;
    int chunk; /* the one being filled */
    int64_t used_bytes;
    CUevent drained[MLRT_STAGING_CHUNKS];
} MlrtStaging;

enum { MLRT_FORK_EVENTS = 64 };

typedef struct {
    CUstream stream;
    bool has_started;
    int64_t launches;                 /* in this segment */
    CUevent events[MLRT_FORK_EVENTS]; /* a ring, with one after each of the latest */
} MlrtFork;

typedef struct {
    int number; /* the N of cuda:N */
    MlrtGpuFacts facts;
    CUcontext context; /* NULL for a GPU that is not used */
    CUstream stream, ahead_stream;
    CUevent handoff; /* orders this GPU's streams with others */
    CUevent marks[MLRT_SLOTS];
    MlrtStaging staging;

    MlrtFork forks[MLRT_STREAMS]; /* the first has `stream` */
    int fork;                     /* the one that takes the next launch */
    bool is_forked;

    CUmodule module;
    CUfunction *functions;       /* by kernel */
    struct MlrtMatmuls *matmuls; /* NULL for a model that has none */

    MlrtSegment *segments;
    int segment_count, sized_segment_count;
    int last_segment; /* the one that ran last, behind which the next is likely to be */
    int64_t segment_uses;
} MlrtQueue;

/* The one GPU that a distributed model uses. */
enum { MLRT_RANKS_GPU = 1 };

typedef struct {
    MlrtNccl nccl;
    ncclComm_t group;
    int rank_count;
    CUstream stream;
    CUevent handoff;
    bool has_forked; /* the queue has yet to wait for the stream */
    int64_t started; /* how many, so far */
} MlrtSums;

typedef struct {
    bool are_used, are_required; /* by MLOWER_CUDA_GRAPHS */
    int64_t launches;
    MlrtError loss; /* the latest capture that failed */
} MlrtGraphs;

struct MlrtGpu {
    const MlrtModel *model;
    MlrtError *error;
    MlrtCudaDriver driver;
    MlrtCublas cublas;
    MlrtQueue queues[MLRT_MAX_DEVICES]; /* by device, so the first is never used */
    int first_number;                   /* of the GPU that is cuda:0 to the model */
    MlrtSums sums;
    MlrtQueue *current; /* between `mlrt_enter` and `mlrt_leave` */
    CUcontext callers_context;
    MlrtGraphs graphs;
    double *seconds; /* the profile, while one is taken */
};

/* Calls the driver unless something has failed already, and gives whether all is still well. */
#define MLRT_CUDA(gpu, call, ...)                                                                  \
    ((gpu)->error->failed ? false : MLRT_CUDA_CALL(&(gpu)->driver, (gpu)->error, call, __VA_ARGS__))

/*
 * Makes a GPU's context this thread's, and afterwards gives the caller's back. They do not nest,
 * and they work after a failure too.
 */
MlrtQueue *mlrt_enter(MlrtGpu *gpu, int64_t device);
void mlrt_leave(MlrtGpu *gpu);

static inline CUdeviceptr mlrt_device_pointer(const void *address) {
    return (CUdeviceptr)(uintptr_t)address;
}

void mlrt_prepare_group(MlrtGpu *gpu, MlrtGroupId *id);
void mlrt_join_group(MlrtGpu *gpu, const MlrtGroupId *id, int rank, int count);

void mlrt_read_graph_setting(MlrtGpu *gpu);
MlrtGraphReport mlrt_report_graphs(const MlrtGpu *gpu);

/* All that follow work on the current queue. */

/* NULL on failure. */
char *mlrt_allocate_on_gpu(MlrtGpu *gpu, int64_t bytes);

/* The only ways to wait for a GPU, since they end if the link to another rank breaks. */
bool mlrt_wait_for_event(MlrtGpu *gpu, CUevent event);
bool mlrt_wait_for_stream(MlrtGpu *gpu, CUstream stream);
/* These take any host memory, and are complete on return. */
void mlrt_write_to_gpu(MlrtGpu *gpu, void *to, const void *host, int64_t bytes);
void mlrt_read_from_gpu(MlrtGpu *gpu, void *host, const void *from, int64_t bytes);

void mlrt_open_kernels(MlrtGpu *gpu);
void mlrt_close_kernels(MlrtGpu *gpu);

void mlrt_open_forks(MlrtGpu *gpu);
void mlrt_close_forks(MlrtGpu *gpu);
/* Between these two, a segment's choice of streams is followed. */
void mlrt_start_forks(MlrtGpu *gpu);
void mlrt_join_forks(MlrtGpu *gpu);
void mlrt_count_launch(MlrtGpu *gpu);

static inline CUstream mlrt_launch_stream(const MlrtGpu *gpu) {
    return gpu->current->forks[gpu->current->fork].stream;
}

void mlrt_open_segments(MlrtGpu *gpu);
/* Destroys their graphs, and leaves the segments as if they had never run. */
void mlrt_forget_segments(MlrtGpu *gpu);

void mlrt_open_matmuls(MlrtGpu *gpu);
void mlrt_close_matmuls(MlrtGpu *gpu);
/* False if the kernel has a bias that is yet to be added. */
bool mlrt_queue_matmul(MlrtGpu *gpu, int64_t kernel, const MlrtGemm *gemm, void *const *args);

void mlrt_start_gpu_sum(MlrtGpu *gpu, int64_t launch, void *data, int64_t count, int64_t dtype);
void mlrt_finish_gpu_sums(MlrtGpu *gpu);
/* Returns once the event is done, or the link to the other ranks has broken, which is a failure. */
void mlrt_watch_sums(MlrtGpu *gpu, CUevent event);
void mlrt_close_sums(MlrtGpu *gpu);

/* Lets copies from `peer` go straight between the two GPUs, where they are linked so. */
void mlrt_open_peer(MlrtGpu *gpu, const MlrtQueue *peer);
void mlrt_open_staging(MlrtGpu *gpu);
void mlrt_close_staging(MlrtGpu *gpu);

/* While a profile is taken, these wait for the queue, and charge the time between them. */
double mlrt_start_timing(MlrtGpu *gpu);
void mlrt_stop_timing(MlrtGpu *gpu, int64_t launch, double start);
