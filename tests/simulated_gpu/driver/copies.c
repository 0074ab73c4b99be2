/* Copies and memsets. Unwritten bytes may be copied: they stay unwritten on a device, and reach
 * the host as 0xFF, which is NaN. */
#include "tests/simulated_gpu/driver/memory.h"

#include <string.h>

typedef struct {
    Task task;
    uint64_t to, from; /* `from` is 0 when the bytes are in `staged` */
    size_t bytes;
    bool to_pageable;
    uint64_t *byte_counter;
    uint64_t source_digest, source_writes; /* of a pinned source, when the copy was submitted */
    char staged[];
} Copy;

typedef struct {
    Task task;
    uint64_t to;
    size_t bytes;
    unsigned char value;
} Fill;

static uint64_t digest(const char *data, size_t bytes) {
    uint64_t sum = 0;
    for (size_t i = 0; i < bytes; i += 8) {
        uint64_t word = 0;
        memcpy(&word, data + i, MIN(8, bytes - i));
        sum = (sum ^ word) * 0x9E3779B97F4A7C15;
        sum ^= sum >> 32;
    }
    return sum;
}

static void note_source(Task *task) {
    Copy *copy = (Copy *)task;
    const Memory *source = memory_require(copy->from, copy->bytes, "the source");
    copy->source_digest = digest(memory_data(source, copy->from), copy->bytes);
    copy->source_writes = source->device_writes;
}

static void spread_unwritten(const Copy *copy, const Memory *source, const Memory *target,
                             char *to) {
    size_t start = copy->from - source->address;
    for (size_t i = 0; i < copy->bytes; i++) {
        size_t first = i;
        while (i < copy->bytes && !shadow_is_written(&source->shadow, start + i))
            i++;
        memset(to + first, 0xFF, i - first);
        if (target && !target->pinned)
            shadow_forget(&target->shadow, copy->to - target->address + first, i - first);
    }
}

static void run_copy(Task *task) {
    const Copy *copy = (Copy *)task;
    Memory *source = copy->from ? memory_require(copy->from, copy->bytes, "the source") : NULL;
    Memory *target = copy->to_pageable ? NULL : memory_require(copy->to, copy->bytes, "the target");
    const char *from = source ? memory_data(source, copy->from) : copy->staged;
    char *to = target ? memory_data(target, copy->to) : (char *)(uintptr_t)copy->to;
    if (source && source->pinned && source->device_writes == copy->source_writes &&
        digest(from, copy->bytes) != copy->source_digest)
        FAULT("race with the host, which changed the pinned source without waiting for the copy");
    bool whole =
        !source || memory_track(source, copy->from, copy->bytes, ACCESS_READ, "the source");
    if (target)
        memory_track(target, copy->to, copy->bytes, ACCESS_WRITE, "the target");
    memcpy(to, from, copy->bytes);
    if (!whole)
        spread_unwritten(copy, source, target, to);
    gpu.counters.copies++;
    *copy->byte_counter += copy->bytes;
}

static Copy *new_copy(uint64_t to, uint64_t from, size_t bytes, uint64_t *byte_counter) {
    size_t size = sizeof(Copy) + (from ? 0 : bytes);
    Copy *copy = allocate(size);
    *copy = (Copy){.task = {.name = gpu.call, .bytes = size, .run = run_copy},
                   .to = to,
                   .from = from,
                   .bytes = bytes,
                   .byte_counter = byte_counter};
    return copy;
}

static Device *require_on_device(uint64_t address, size_t bytes, const char *what) {
    const Memory *memory = memory_require(address, bytes, what);
    if (memory->pinned)
        FAULT("%s is not device memory", what);
    return memory->device;
}

static bool is_pageable(const void *pointer, size_t bytes, CUstream stream) {
    if (!memory_find((uintptr_t)pointer)) {
        if (stream_is_capturing(stream))
            FAULT("a copy of pageable memory is illegal during a capture");
        return true;
    }
    if (!memory_require((uintptr_t)pointer, bytes, "the host's side")->pinned)
        FAULT("the host's side is device memory");
    return false;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    if (!bytes)
        return CUDA_SUCCESS;
    require_on_device(to, bytes, "the target");
    bool pageable = is_pageable(from, bytes, stream);
    Copy *copy = new_copy(to, pageable ? 0 : (uintptr_t)from, bytes, &gpu.counters.bytes_to_device);
    if (pageable)
        memcpy(copy->staged, from, bytes);
    else
        copy->task.submitted = note_source;
    stream_submit(stream, &copy->task);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    if (!bytes)
        return CUDA_SUCCESS;
    require_on_device(from, bytes, "the source");
    Copy *copy = new_copy((uintptr_t)to, from, bytes, &gpu.counters.bytes_to_host);
    bool pageable = copy->to_pageable = is_pageable(to, bytes, stream);
    stream_submit(stream, &copy->task);
    if (pageable)
        stream_wait(stream);
    return CUDA_SUCCESS;
}

/* The contexts are NULL where the caller names none. */
static CUresult copy_in_devices(uint64_t to, const Device *to_context, uint64_t from,
                                const Device *from_context, size_t bytes, CUstream stream) {
    if (!bytes)
        return CUDA_SUCCESS;
    const Device *target = require_on_device(to, bytes, "the target");
    const Device *source = require_on_device(from, bytes, "the source");
    if (to_context && (to_context != target || from_context != source))
        FAULT("the copy goes from device %d to device %d, which its contexts do not say",
              source->index, target->index);
    if (to < from + bytes && from < to + bytes)
        FAULT("the source and the target overlap");
    Counters *counters = &gpu.counters;
    bool are_peers = target->peers & 1U << source->index;
    uint64_t *sum = target == source ? &counters->bytes_on_device
                    : are_peers      ? &counters->bytes_between_devices
                                     : &counters->bytes_through_host;
    stream_submit(stream, &new_copy(to, from, bytes, sum)->task);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    return copy_in_devices(to, NULL, from, NULL, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    if (stream_is_capturing(stream))
        FAULT("a peer copy is not simulated during a capture");
    return copy_in_devices(to, to_context, from, from_context, bytes, stream);
}

static void run_fill(Task *task) {
    const Fill *fill = (Fill *)task;
    Memory *target = memory_require(fill->to, fill->bytes, "the target");
    memory_track(target, fill->to, fill->bytes, ACCESS_WRITE, "the target");
    memset(memory_data(target, fill->to), fill->value, fill->bytes);
    gpu.counters.memsets++;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    if (!bytes)
        return CUDA_SUCCESS;
    require_current(require_on_device(to, bytes, "the target"), "target");
    Fill *fill = allocate(sizeof *fill);
    *fill = (Fill){{.name = gpu.call, .bytes = sizeof *fill, .run = run_fill}, to, bytes, value};
    stream_submit(stream, &fill->task);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                           size_t height, CUstream stream) {
    if (height > 1 && pitch < width)
        FAULT("%s: the pitch is less than the width", __func__);
    CUresult result = CUDA_SUCCESS;
    for (size_t row = 0; row < height && result == CUDA_SUCCESS; row++)
        result = cuMemsetD8Async(to + row * pitch, value, width, stream);
    return result;
}
