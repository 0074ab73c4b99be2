/* Loads, stores and atomic operations, with their checks. Lanes whose addresses follow one another,
 * or are all the same, are checked at once; the rest go one by one. */
#include "tests/simulated_gpu/ptx/warp.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* One step's accesses to one allocation or variable. */
typedef struct {
    const Warp *warp;
    const Step *step;
    Memory *memory;
    uint32_t bytes; /* a lane */
    bool writes;
    uint64_t addresses[LANES];
} Accesses;

static _Noreturn void report(const Accesses *all, uint32_t lane, const char *problem) {
    const Memory *memory = all->memory;
    uint64_t address = all->addresses[lane];
    char place[256];
    if (memory && !memory->device)
        snprintf(place, sizeof place, "offset %d of %s (%zu bytes)",
                 (int)(address - memory->address), memory->name, memory->bytes);
    else
        snprintf(place, sizeof place, "%s", memory_describe(address));
    lane_fault(all->warp, all->step, lane, "%s: %u bytes at %s", problem, all->bytes, place);
}

/* Finds the memory that a lane addresses, and returns the address at which it starts. */
static uint64_t find_memory(Accesses *all, uint32_t lane) {
    const Block *block = all->warp->block;
    Space space = all->step->transfer->space;
    uint64_t address = all->addresses[lane];
    uint64_t window = space == SPACE_GENERIC ? address & GENERIC_WINDOW : 0;
    all->memory = NULL;
    if (space > SPACE_GLOBAL || window) {
        uint64_t slot = (address - window) >> SLOT_BITS;
        if (slot < (uint64_t)block->kernel->variables.count &&
            (window || block->kernel->variables.items[slot].space == space))
            all->memory = &block->variables[slot];
    } else {
        all->memory = memory_find(address);
        if (all->memory && !memory_is_reachable(all->memory, block->device))
            report(all, lane, "access to the memory of another device");
    }
    if (!all->memory)
        report(all, lane, "out of bounds");
    all->memory->device_writes += all->step->kind != STEP_LOAD;
    return all->memory->address + window;
}

static inline void move_element(void *lanes, uint32_t lane, char *data, uint32_t bytes,
                                bool writes) {
    char *value = (char *)lanes + lane * MAX(bytes, 4);
    if (!writes && bytes < 4)
        memset(value, 0, 4);
    memcpy(writes ? data : value, writes ? value : data, bytes);
}

/* Expands a loop for each element size and direction, so that each moves with a plain instruction.
 */
#define FOR_ELEMENT(all, loop)                                                                     \
    switch ((all)->step->transfer->element_bytes) {                                                \
    case 1: loop(1, (all)->writes); break;                                                         \
    case 2: loop(2, (all)->writes); break;                                                         \
    case 4:                                                                                        \
        if ((all)->writes)                                                                         \
            loop(4, true);                                                                         \
        else                                                                                       \
            loop(4, false);                                                                        \
        break;                                                                                     \
    default: loop(8, (all)->writes); break;                                                        \
    }

/* Moves the values of each lane from or to `data` + its offset. */
static void move_lanes(const Accesses *all, Lanes lanes, char *data, const uint64_t *offsets) {
    const Transfer *transfer = all->step->transfer;
    for (uint32_t i = 0; i < transfer->count; i++, data += transfer->element_bytes) {
        void *values = lanes_of(all->warp, transfer->values[i]);
#define LOOP(bytes, writes)                                                                        \
    EACH_LANE(lane, lanes) move_element(values, lane, data + offsets[lane], bytes, writes)
        FOR_ELEMENT(all, LOOP)
#undef LOOP
    }
}

static void check_lane_fully(const Accesses *all, uint32_t lane, uint64_t offset, Lanes before,
                             const uint64_t *offsets) {
    Access access = all->writes ? ACCESS_WRITE : ACCESS_READ;
    if (all->writes) {
        static const uint64_t no_offsets[LANES];
        char stored[MAX_VECTOR * 8];
        move_lanes(all, before, all->memory->data, offsets);
        move_lanes(all, 1U << lane, stored, no_offsets);
        if (!memcmp(stored, all->memory->data + offset, all->bytes))
            access = ACCESS_REWRITE;
    }
    Hazard hazard =
        track(&all->memory->shadow, offset, all->bytes, access, all->warp->stamp + lane);
    if (hazard)
        report(all, lane, hazard_text(hazard));
}

/* Returns the lanes that are still to be moved. */
static Lanes check_lanes(const Accesses *all, Lanes lanes, const uint64_t *offsets) {
    const Timeline time = timeline;
    const Stamps words = all->memory->shadow.words;
    const uint32_t count = all->bytes / 4;
    Lanes unmoved = lanes;
    EACH_LANE(lane, lanes) {
        Stamp mine = all->warp->stamp + lane;
        Stamp *writers = words.writers + offsets[lane] / 4;
        Stamp *readers = words.readers + offsets[lane] / 4;
        uint32_t done = 0;
        if (all->writes)
            while (done < count && plainly_writable(time, writers[done], readers[done], mine))
                writers[done++] = mine;
        else
            for (; done < count && plainly_readable(time, writers[done], mine); done++)
                readers[done] =
                    readers[done] < time.task ? mine : joined(time, readers[done], mine);
        if (done < count || !count) {
            Lanes before = all->writes ? unmoved & ((1U << lane) - 1) : 0;
            check_lane_fully(all, lane, offsets[lane], before, offsets);
            unmoved &= ~before;
        }
    }
    return unmoved;
}

/* For the first `count` lanes, whose accesses follow one another from `offset`. */
static bool check_adjacent(const Accesses *all, uint32_t count, uint64_t offset) {
    const Shadow *shadow = &all->memory->shadow;
    uint32_t total = count * all->bytes, shift = (uint32_t)__builtin_ctz(all->bytes);
    if (all->bytes >= 4)
        return track_plain(shadow->words, offset / 4, total / 4, all->writes, all->warp->stamp,
                           shift - 2);
    for (size_t word = offset / 4; 4 * word < offset + total; word++)
        shadow_split(shadow, word);
    return track_plain(shadow->bytes, offset, total, all->writes, all->warp->stamp, shift);
}

static void run_atomics(const Accesses *all, Lanes lanes, const uint64_t *offsets) {
    const Warp *warp = all->warp;
    const Step *step = all->step;
    EACH_LANE(lane, lanes) {
        char result[WIDE_BYTES];
        move_lanes(all, 1U << lane, all->memory->data, offsets);
        step->apply(result, lanes_of(warp, step->transfer->values[0]),
                    lanes_of(warp, step->from[1]), lanes_of(warp, step->from[2]));
        move_element(result, lane, all->memory->data + offsets[lane], all->bytes, true);
    }
}

static void run_in_memory(const Accesses *all, Lanes lanes, uint64_t *offsets) {
    const Memory *memory = all->memory;
    const Transfer *transfer = all->step->transfer;
    uint32_t first = (uint32_t)__builtin_ctz(lanes), last = 31 - (uint32_t)__builtin_clz(lanes);
    if (memory->thread_stride)
        for (uint32_t i = 0; i < LANES; i++)
            offsets[i] += (all->warp->first_thread + i) * memory->thread_stride;
    uint64_t start = offsets[first];
    Lanes apart = 0, different = 0;
#pragma omp simd reduction(| : apart, different)
    for (uint32_t i = 0; i < LANES; i++) {
        uint32_t distance = (uint32_t)(offsets[i] - start);
        apart |= (Lanes)(distance != i * all->bytes) << i;
        different |= (Lanes)(distance != 0) << i;
    }
    bool comparable = memory->bytes <= UINT32_MAX;
    bool adjacent = comparable && !(apart & lanes) && !(lanes & (lanes + 1));
    if (comparable && !all->writes && !(different & lanes) && is_tracked(memory))
        check_lanes(all, 1U << first | 1U << last, offsets); /* two readers stand for all */
    else if (is_tracked(memory) && !(adjacent && check_adjacent(all, last + 1, start)))
        lanes = check_lanes(all, lanes, offsets);

    void *values = lanes_of(all->warp, transfer->values[0]);
    if (all->step->kind == STEP_ATOMIC)
        run_atomics(all, lanes, offsets);
    else if (adjacent && transfer->count == 1 && all->bytes >= 4)
        memcpy(all->writes ? memory->data + start : values,
               all->writes ? values : memory->data + start, (last + 1) * all->bytes);
    else
        move_lanes(all, lanes, memory->data, offsets);
}

void run_transfer(const Warp *warp, const Step *step, Lanes lanes) {
    const Transfer *transfer = step->transfer;
    Accesses all;
    all.warp = warp;
    all.step = step;
    all.bytes = transfer->count * transfer->element_bytes;
    all.writes = step->kind == STEP_STORE;
    const void *bases = lanes_of(warp, step->from[0]);
    const uint64_t displacement = (uint64_t)transfer->displacement;
    if (step->from[0].wide)
        for (int i = 0; i < LANES; i++)
            all.addresses[i] = ((const uint64_t *)bases)[i] + displacement;
    else
        for (int i = 0; i < LANES; i++)
            all.addresses[i] = ((const uint32_t *)bases)[i] + (uint32_t)displacement;

    while (lanes) {
        uint32_t first = (uint32_t)__builtin_ctz(lanes);
        uint64_t start = find_memory(&all, first), offsets[LANES];
        uint64_t room = all.memory->bytes < all.bytes ? 0 : all.memory->bytes - all.bytes + 1;
        uint64_t alignment = all.bytes - 1, valid = 0;
#pragma omp simd reduction(| : valid)
        for (uint64_t i = 0; i < LANES; i++) {
            offsets[i] = all.addresses[i] - start;
            valid |= (uint64_t)((offsets[i] < room) & !(all.addresses[i] & alignment)) << i;
        }
        if (!(valid >> first & 1))
            report(&all, first, offsets[first] < room ? "misaligned" : "out of bounds");
        run_in_memory(&all, lanes & (Lanes)valid, offsets);
        lanes &= ~(Lanes)valid;
    }
}
