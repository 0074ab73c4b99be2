/* What the stand-in for NCCL asks of the simulated driver. */
#pragma once

#include "tests/simulated_gpu/driver/gpu.h"

typedef struct Collective {
    CUcontext context;
    uint64_t to, from;
    size_t count, element_bytes;
    bool is_captured; /* the driver sets it */
    void *communicator;
    /* Called when the stream comes to it, with the contents of the two buffers. */
    void (*exchange)(const struct Collective *collective, char *to, const char *from);
} Collective;

/* Gives the current context. */
EXPORTED CUresult simulated_gpu_open_rank(const char *call, CUcontext *context);
EXPORTED CUresult simulated_gpu_submit_collective(const char *call, Collective collective,
                                                  CUstream stream);
/* Runs the first collective that is queued, as hardware would with no wait. False if there is none.
 */
EXPORTED bool simulated_gpu_run_collective(void);
/* The link is found broken once a collective has stalled on it. */
EXPORTED CUresult simulated_gpu_check_link(const char *call, bool *is_broken);
/* From then on, collectives end at once and do nothing. */
EXPORTED CUresult simulated_gpu_abort_collectives(const char *call);
