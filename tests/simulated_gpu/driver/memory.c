/* Allocations. A device address points into pages that the host may not touch. */
#include "tests/simulated_gpu/driver/memory.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Keeps allocations apart, and aligned to the 256 bytes that CUDA promises but no further. */
enum { MARGIN = (1 << 20) + 256 };

static Memory *allocations;
static struct sigaction host_handler;

Memory *memory_find(uint64_t address) {
    Memory *memory = allocations;
    while (memory && address - memory->address >= memory->bytes)
        memory = memory->next;
    return memory;
}

const char *memory_describe(uint64_t address) {
    static char text[160];
    snprintf(text, sizeof text, "%#" PRIx64 ", which is in no allocation", address);
    for (const Memory *memory = allocations; memory; memory = memory->next) {
        uint64_t margin = memory->pinned ? 1 : MARGIN;
        if (address - memory->address + margin < memory->bytes + 2 * margin)
            snprintf(text, sizeof text, "offset %" PRId64 " of %s (%zu bytes, device %d)",
                     (int64_t)(address - memory->address), memory->name, memory->bytes,
                     memory->device->index);
    }
    return text;
}

Memory *memory_require(uint64_t address, size_t bytes, const char *what) {
    Memory *memory = memory_find(address);
    if (!memory || bytes > memory->address + memory->bytes - address)
        FAULT("out of bounds: %s, %zu bytes at %s", what, bytes, memory_describe(address));
    return memory;
}

bool memory_is_reachable(const Memory *memory, const Device *from) {
    return memory->device == from || memory->portable;
}

bool memory_track(Memory *memory, uint64_t address, size_t bytes, Access access, const char *what) {
    memory->device_writes += access != ACCESS_READ;
    Hazard hazard =
        track(&memory->shadow, address - memory->address, bytes, access, timeline.block);
    if (hazard > UNWRITTEN)
        FAULT("%s: %s, %zu bytes at %s", hazard_text(hazard), what, bytes,
              memory_describe(address));
    return hazard == SAFE;
}

static void on_segmentation_fault(int number, siginfo_t *info, void *context) {
    (void)context;
    uint64_t address = (uintptr_t)info->si_addr;
    if (memory_find(address))
        FAULT("host access to device memory, at %s", memory_describe(address));
    sigaction(number, &host_handler, NULL); /* the access repeats, and goes to that handler */
}

static void watch_host_accesses(void) {
    static bool watching;
    struct sigaction action = {.sa_sigaction = on_segmentation_fault,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (!watching)
        sigaction(SIGSEGV, &action, &host_handler);
    watching = true;
}

static size_t contents_size(size_t bytes) {
    return (size_t)round_up((int64_t)bytes, 64);
}

static Memory *memory_new(Device *device, size_t bytes, const char *name) {
    Memory *memory = allocate(sizeof *memory);
    char *data = reserve_pages(contents_size(bytes) + shadow_size(bytes), PROT_READ | PROT_WRITE);
    *memory = (Memory){.name = name,
                       .address = (uintptr_t)data,
                       .bytes = bytes,
                       .data = data,
                       .shadow = shadow_at(data + contents_size(bytes), bytes),
                       .device = device,
                       .next = allocations};
    return allocations = memory;
}

Memory *device_memory_new(Device *device, size_t bytes) {
    watch_host_accesses();
    Memory *memory = memory_new(device, bytes, "an allocation");
    memory->address = (uintptr_t)reserve_pages(bytes + 2 * MARGIN, PROT_NONE) + MARGIN;
    return memory;
}

/* Device addresses stay reserved, so that a stale one never finds a newer allocation. */
void memory_free(Memory *memory) {
    Memory **link = &allocations;
    while (*link != memory)
        link = &(*link)->next;
    *link = memory->next;
    if (!memory->pinned && !memory->of_module)
        memory->device->used_bytes -= memory->bytes;
    munmap(memory->data, contents_size(memory->bytes) + shadow_size(memory->bytes));
    free(memory);
}

void release_memory_of(const Device *device) {
    finish_device(device);
    for (Memory *memory = allocations, *next; memory; memory = next) {
        next = memory->next;
        if (memory->device == device && !memory->of_module)
            memory_free(memory);
    }
}

void age_all_memory(void) {
    for (const Memory *memory = allocations; memory; memory = memory->next)
        shadow_age(&memory->shadow, memory->bytes);
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER(NEEDS_CONTEXT);
    *total = gpu.settings.memory_bytes;
    *available = *total - current_device()->used_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER(NEEDS_CONTEXT);
    require_no_capture();
    Device *device = current_device();
    if (!bytes)
        return CUDA_ERROR_INVALID_VALUE;
    if (bytes > gpu.settings.memory_bytes - device->used_bytes)
        return CUDA_ERROR_OUT_OF_MEMORY;
    device->used_bytes += bytes;
    gpu.counters.allocations++;
    gpu.counters.unfreed_allocations++;
    gpu.counters.allocated_bytes += bytes;
    *address = device_memory_new(device, bytes)->address;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    require_no_capture();
    if (flags & ~(unsigned)CU_MEMHOSTALLOC_PORTABLE)
        FAULT("the flags %#x are not simulated", flags);
    if (!bytes)
        return CUDA_ERROR_INVALID_VALUE;
    Memory *memory = memory_new(current_device(), bytes, "pinned memory");
    memory->pinned = true;
    memory->portable = flags;
    /* The host's own writes cannot be seen, so all of it counts as written, with NaN. */
    *pointer = memset(memory->data, 0xFF, bytes);
    shadow_assume_written(&memory->shadow, bytes);
    gpu.counters.pinned_allocations++;
    gpu.counters.unfreed_allocations++;
    return CUDA_SUCCESS;
}

static CUresult free_allocation(uint64_t address, bool pinned) {
    require_no_capture();
    Memory *memory = memory_find(address);
    if (!memory || memory->address != address || memory->pinned != pinned)
        FAULT("cannot free %s", memory_describe(address));
    finish_device(pinned ? NULL : memory->device);
    memory_free(memory);
    gpu.counters.unfreed_allocations--;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER(NEEDS_CONTEXT);
    return address ? free_allocation(address, false) : CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer) {
    ENTER(NEEDS_CONTEXT);
    return pointer ? free_allocation((uintptr_t)pointer, true) : CUDA_SUCCESS;
}
