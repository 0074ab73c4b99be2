/* What all of the simulated driver shares: devices, settings, counters, and how a call begins. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "ir/arena.h"

#include <stdio.h>

#define INLINE static inline __attribute__((always_inline))
#define EXPORTED __attribute__((visibility("default")))

enum { MAX_DEVICES = 16, FAULT_STATUS = 86 };

/* A device and its primary context are one thing here. */
typedef struct CUctx_st {
    int index, retains;
    size_t used_bytes;
    uint32_t peers; /* a bit for each device whose memory it may access */
} Device;

typedef struct {
    int devices, architecture, driver_version;
    size_t memory_bytes;
    uint64_t sums_until_link_breaks;
    const char *failing_call, *counters_path, *traffic_path; /* or NULL */
} Settings;

// clang-format off
#define COUNTERS(X)                                                                                \
    X(launches) X(graph_launches) X(graphs) X(kernels_run)                                         \
    X(matmuls) X(matmuls_tf32) X(matmuls_bf16) X(matmul_flops) X(mma_tf32) X(mma_bf16)         \
    X(matmuls_with_bias) X(matmuls_from_tables)                                                  \
    X(waits) X(waits_on_latest) X(allocations) X(allocated_bytes) X(pinned_allocations)            \
    X(unfreed_allocations) X(memsets) X(copies) X(bytes_to_device) X(bytes_to_host)                \
    X(bytes_on_device) X(bytes_between_devices) X(bytes_through_host)                              \
    X(all_reduces) X(bytes_all_reduced)
// clang-format on

typedef struct {
#define X(name) uint64_t name;
    COUNTERS(X)
#undef X
} Counters;

/* The driver's API has no handle for the driver itself, so its state is global, behind one lock. */
typedef struct {
    bool initialized, used;
    Settings settings;
    Counters counters;
    Device devices[MAX_DEVICES];
    const char *call; /* the API function in progress */
    const char *work; /* the kernel, matmul or copy that is running, or NULL */
} Gpu;

extern Gpu gpu;

/* Reports a misuse and ends the process, so that no caller can overlook it. */
EXPORTED _Noreturn void simulated_gpu_fault(const char *format, ...) PRINTF_LIKE(1, 2);
#define FAULT(...) simulated_gpu_fault(__VA_ARGS__)

typedef enum { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT } Needs;

CUresult call_begin(const char *name, Needs needs);
void call_end(const CUresult *status);

/* Opens an API function, and holds the lock until it returns. */
#define ENTER_AS(name, needs)                                                                      \
    __attribute__((cleanup(call_end))) const CUresult entered = call_begin(name, needs);           \
    if (entered != CUDA_SUCCESS)                                                                   \
    return entered
#define ENTER(needs) ENTER_AS(__func__, needs)

Device *current_device(void);
void set_current_device(Device *device);
/* Faults unless `owner`, which made the `thing`, is this thread's current context. */
void require_current(const Device *owner, const char *thing);

void read_settings(void);
/* NULL if there is no path, or if this process took no context: NVRTC loads the driver too. */
FILE *open_report(const char *path);
/* Zeroed, and released with free(). */
void *allocate(size_t bytes);
/* Zeroed pages that cost nothing until they are touched. */
void *reserve_pages(size_t bytes, int protection);
