/* The lock, the settings, the counters' file, and the report of a fault. */
#include "tests/simulated_gpu/driver/gpu.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

Gpu gpu;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local Device *current;

void simulated_gpu_fault(const char *format, ...) {
    const char *place = gpu.work ? gpu.work : gpu.call;
    fputs("simulated GPU: ", stderr);
    if (place)
        fprintf(stderr, "%s: ", place);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(FAULT_STATUS);
}

CUresult call_begin(const char *name, Needs needs) {
    pthread_mutex_lock(&lock);
    gpu.call = name;
    if (needs != NEEDS_NOTHING && !gpu.initialized)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (needs == NEEDS_CONTEXT && !(current && current->retains))
        FAULT("this thread has no current context");
    bool fails = gpu.settings.failing_call && !strcmp(gpu.settings.failing_call, name);
    return fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

void call_end(const CUresult *status) {
    (void)status;
    gpu.call = NULL;
    pthread_mutex_unlock(&lock);
}

Device *current_device(void) {
    return current;
}

void set_current_device(Device *device) {
    current = device;
}

void require_current(const Device *owner, const char *thing) {
    if (owner != current)
        FAULT("the %s belongs to device %d, but the context of device %d is current", thing,
              owner->index, current->index);
}

static const char *text_setting(const char *name) {
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

static int64_t setting(const char *name, int64_t standard, int64_t most) {
    const char *text = text_setting(name);
    if (!text)
        return standard;
    char *end;
    int64_t value = strtoll(text, &end, 10);
    if (*end || value < 0 || value > most)
        FAULT("%s is `%s`, not a number from 0 to %" PRId64, name, text, most);
    return value;
}

void read_settings(void) {
    gpu.settings = (Settings){
        .devices = (int)setting("SIMULATED_GPU_DEVICES", 4, MAX_DEVICES),
        .architecture = (int)setting("SIMULATED_GPU_ARCH", 90, 999),
        .driver_version = (int)setting("SIMULATED_GPU_DRIVER", 13090, 99999),
        .memory_bytes = (size_t)setting("SIMULATED_GPU_MEMORY", 16LL << 30, 1LL << 40),
        .sums_until_link_breaks =
            (uint64_t)setting("SIMULATED_GPU_LINK_BREAKS_AFTER", INT64_MAX, INT64_MAX),
        .failing_call = text_setting("SIMULATED_GPU_FAIL"),
        .counters_path = text_setting("SIMULATED_GPU_COUNTERS"),
        .traffic_path = text_setting("SIMULATED_GPU_TRAFFIC"),
    };
}

FILE *open_report(const char *path) {
    if (!path || !gpu.used)
        return NULL;
    FILE *file = fopen(path, "w");
    if (!file)
        FAULT("cannot write %s", path);
    return file;
}

__attribute__((destructor)) static void write_counters(void) {
    FILE *file = open_report(gpu.settings.counters_path);
    if (!file)
        return;
    char separator = '{';
#define X(name)                                                                                    \
    fprintf(file, "%c\n  \"" #name "\": %" PRIu64, separator, gpu.counters.name);                  \
    separator = ',';
    COUNTERS(X)
#undef X
    fputs("\n}\n", file);
    fclose(file);
}

void *allocate(size_t bytes) {
    void *memory = calloc(1, MAX(bytes, 1));
    if (!memory)
        FAULT("the host is out of memory");
    return memory;
}

void *reserve_pages(size_t bytes, int protection) {
    void *pages = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        FAULT("the host cannot map %zu bytes", bytes);
    return pages;
}
