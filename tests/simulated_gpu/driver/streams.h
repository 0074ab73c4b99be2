/* Work waits in its stream until the host waits for it, or for something that follows it. */
#pragma once

#include "tests/simulated_gpu/driver/gpu.h"

enum { MAX_STREAMS = 128 };

/* A point in time: how many pieces of work of each stream lie before it. */
typedef struct {
    uint32_t count[MAX_STREAMS];
} Clock;

/* A kernel, matmul, copy or memset. Each is one block from allocate() that starts with this. */
typedef struct Task {
    const char *name;
    size_t bytes; /* of the whole block */
    void (*run)(struct Task *task);
    void (*submitted)(struct Task *task); /* optional; again at each launch of its graph */
    bool (*is_stalled)(void);             /* optional: whether it would never end */
    bool computes;
    struct Task *next;
} Task;

Device *stream_device(CUstream stream);
bool stream_is_capturing(CUstream stream);
/* Queues or captures the task, and takes it over. The stream must be the current context's. */
void stream_submit(CUstream stream, Task *task);
void stream_wait(CUstream stream);
/* Runs all that is queued for the device, or for every device if it is NULL. */
void finish_device(const Device *device);
/* Runs queued work up to the first that holds a task of this kind. False if there is none. */
bool run_first_work_with(void (*run)(Task *task));
/* Whether an instantiated graph holds a task of this kind. */
bool has_graph_with(void (*run)(Task *task));
/* For the calls that may synchronize, which a capture forbids. */
void require_no_capture(void);
