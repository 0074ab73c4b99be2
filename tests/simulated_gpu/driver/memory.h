/* Device memory and pinned memory. */
#pragma once

#include "tests/simulated_gpu/driver/races.h"

/* An allocation, or a variable of a kernel. */
typedef struct Memory {
    const char *name;
    uint64_t address;
    size_t bytes;
    char *data;    /* a device address is unmapped in the host; the contents are here */
    Shadow shadow; /* all NULL where accesses are not tracked */
    Device *device;
    bool pinned, portable, of_module;
    size_t thread_stride;   /* not 0 where each thread has its own copy */
    uint64_t device_writes; /* how often a device has written to pinned memory */
    struct Memory *next;
} Memory;

static inline bool is_tracked(const Memory *memory) {
    return memory->shadow.words.writers;
}

static inline char *memory_data(const Memory *memory, uint64_t address) {
    return memory->data + (address - memory->address);
}

Memory *device_memory_new(Device *device, size_t bytes);
void memory_free(Memory *memory);
/* The allocation that holds the address, or NULL. */
Memory *memory_find(uint64_t address);
/* The same, but it faults unless all the bytes are there. `what` names them in the report. */
Memory *memory_require(uint64_t address, size_t bytes, const char *what);
/* For a report: where the address is, seen from the nearest allocation. Valid until the next call.
 */
const char *memory_describe(uint64_t address);
bool memory_is_reachable(const Memory *memory, const Device *from);
/* Records an access by a copy or a matmul, and faults on a race. False if it read unwritten bytes.
 */
bool memory_track(Memory *memory, uint64_t address, size_t bytes, Access access, const char *what);

void release_memory_of(const Device *device);
void age_all_memory(void);
