/*
 * The table through which the engine reaches GPUs, so that a CPU binary links no CUDA code.
 *
 * Each GPU has one queue of work. The engine submits a call to an entry point like this, and waits
 * for its slot only when it wants the results, up to MLRT_SLOTS - 1 calls later:
 *
 *     upload(control); upload, move or upload_ahead + move (each input);
 *     driver(frame);   which calls mlrt_gpu_segment, mlrt_gpu_launch and mlrt_gpu_copy
 *     download(outputs); download(fault words); mark(slot);
 *
 * Regions never move once they are allocated, so a captured segment stays valid.
 */
#pragma once

#include "runtime/abi.h"
#include "runtime/error.h"
#include "runtime/transport.h"

enum { MLRT_SLOTS = 4 };

/* The back end's own state for one engine; drivers find it in `MlrtFrame.gpu`. */
typedef struct MlrtGpu MlrtGpu;

/* Names the GPUs of all ranks as a group. */
typedef struct {
    char bytes[128];
} MlrtGroupId;

typedef struct {
    int64_t launches;
    const char *why_lost; /* why a segment has none though it ran again, or NULL */
} MlrtGraphReport;

/*
 * A failure goes to the `error` given to `open`. While that is set, every call does nothing (and
 * returns NULL or 0), but for `release`, `release_pinned` and `close`. The engine may clear it.
 * One thread at a time makes the calls, though not always the same thread. `device` is 1 + N.
 */
typedef struct MlrtGpuBackend {
    /*
     * Loads the libraries, and the kernels on each GPU that the model uses. NULL on failure. The
     * one GPU of a distributed model is that of its local rank.
     */
    MlrtGpu *(*open)(const MlrtModel *model, MlrtPlace place, MlrtError *error);
    /* Finishes or drops what is queued. Memory outlives it while another MlrtGpu is open. */
    void (*close)(MlrtGpu *gpu);

    /* Aligned to MLRT_ALIGNMENT and not cleared; `bytes` is positive. Clones share it. */
    char *(*allocate)(MlrtGpu *gpu, int64_t device, int64_t bytes);
    /* Waits for the queue first. The memory may come from a clone's MlrtGpu. */
    void (*release)(MlrtGpu *gpu, int64_t device, char *memory);
    int64_t (*free_bytes)(MlrtGpu *gpu, int64_t device);
    /* Host memory that every GPU can copy to and from without a wait. */
    char *(*allocate_pinned)(MlrtGpu *gpu, int64_t bytes);
    void (*release_pinned)(MlrtGpu *gpu, char *memory);

    /* These join the queue and return at once. `bytes` is positive. */
    void (*clear)(MlrtGpu *gpu, int64_t device, char *to, int64_t bytes);
    void (*fill)(MlrtGpu *gpu, int64_t device, char *to, int byte, int64_t bytes);
    void (*move)(MlrtGpu *gpu, int64_t device, char *to, const char *from, int64_t bytes);
    void (*upload)(MlrtGpu *gpu, int64_t device, char *to, const char *pinned, int64_t bytes);
    void (*download)(MlrtGpu *gpu, int64_t device, char *pinned, const char *from, int64_t bytes);
    /* Runs beside the work already queued, none of which uses `to`. Later work waits for it. */
    void (*upload_ahead)(MlrtGpu *gpu, int64_t device, char *to, const char *pinned, int64_t bytes);

    /* These take any host memory, run after what is queued, and are complete on return. */
    void (*write)(MlrtGpu *gpu, int64_t device, char *to, const void *host, int64_t bytes);
    void (*read)(MlrtGpu *gpu, int64_t device, void *host, const char *from, int64_t bytes);

    /* `wait` returns once all GPUs have done what was queued before the slot's last `mark`. */
    void (*mark)(MlrtGpu *gpu, int slot);
    void (*wait)(MlrtGpu *gpu, int slot);

    /*
     * While `seconds` is not NULL, segments run without graphs, and the time of each launch and
     * copy is added to `seconds[launch]` by the time that `wait` returns.
     */
    void (*profile)(MlrtGpu *gpu, double *seconds);
    MlrtGraphReport (*report_graphs)(const MlrtGpu *gpu);

    /* Every rank prepares, and one makes the `id`; then all join, which waits for the others. */
    void (*prepare_group)(MlrtGpu *gpu, MlrtGroupId *id);
    void (*join_group)(MlrtGpu *gpu, const MlrtGroupId *id, int rank, int count);
    /* `mlrt_all_reduce` and `mlrt_await`, inside a segment. */
    void (*start_sum)(MlrtGpu *gpu, int64_t launch, void *data, int64_t count, int64_t dtype);
    void (*finish_sums)(MlrtGpu *gpu);
} MlrtGpuBackend;
