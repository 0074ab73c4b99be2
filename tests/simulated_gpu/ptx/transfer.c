/* Loads, stores and atomic operations, with their checks. A warp whose addresses follow one
 * another, or are all the same, is checked at once; otherwise its lanes go one by one. */
#include "tests/simulated_gpu/ptx/traffic.h"

#include <stdio.h>
#include <string.h>

/* One step's accesses, and the allocation or variable that the latest of them fell in. */
typedef struct {
    const Warp *warp;
    const Step *step;
    const void *bases;
    uint32_t bytes; /* a lane */
    Memory *memory;
    uint64_t start; /* the memory's address, as the step would spell it */
    uint64_t room;  /* offsets below it leave room for `bytes` */
} Accesses;

INLINE uint64_t address_of(const Accesses *all, uint32_t lane) {
    uint64_t displacement = (uint64_t)all->step->transfer->displacement;
    return all->step->from[0].wide
               ? ((const uint64_t *)all->bases)[lane] + displacement
               : (uint32_t)(((const uint32_t *)all->bases)[lane] + displacement);
}

static _Noreturn void report(const Accesses *all, uint32_t lane, const char *problem) {
    const Memory *memory = all->memory;
    uint64_t address = address_of(all, lane);
    char place[256];
    if (memory && !memory->device)
        snprintf(place, sizeof place, "offset %d of %s (%zu bytes)", (int)(address - all->start),
                 memory->name, memory->bytes);
    else
        snprintf(place, sizeof place, "%s", memory_describe(address));
    lane_fault(all->warp, all->step, lane, "%s: %u bytes at %s", problem, all->bytes, place);
}

static void find_memory(Accesses *all, uint32_t lane, uint64_t address) {
    const Block *block = all->warp->block;
    Space space = all->step->transfer->space;
    uint64_t window = space == SPACE_GENERIC ? address & GENERIC_WINDOW : 0;
    Memory *memory = NULL;
    if (space > SPACE_GLOBAL || window) {
        uint64_t slot = (address - window) >> SLOT_BITS;
        if (slot < (uint64_t)block->kernel->variables.count &&
            (window || block->kernel->variables.items[slot].space == space))
            memory = &block->variables[slot];
    } else {
        memory = memory_find(address);
    }
    all->memory = memory;
    if (!memory)
        report(all, lane, "out of bounds");
    if (memory->device && !memory_is_reachable(memory, block->device))
        report(all, lane, "access to the memory of another device");
    memory->device_writes += all->step->kind != STEP_LOAD;
    all->start = memory->address + window;
    all->room = memory->bytes < all->bytes ? 0 : memory->bytes - all->bytes + 1;
    if (address - all->start >= all->room)
        report(all, lane, "out of bounds");
}

/* Checks a lane's address, and returns its offset in the data of `all->memory`. */
INLINE size_t locate(Accesses *all, uint32_t lane) {
    uint64_t address = address_of(all, lane);
    if (address - all->start >= all->room)
        find_memory(all, lane, address);
    if (address & (all->bytes - 1))
        report(all, lane, "misaligned");
    return address - all->start + (all->warp->first_thread + lane) * all->memory->thread_stride;
}

INLINE void move_element(void *lanes, uint32_t lane, char *data, uint32_t bytes, bool writes) {
    char *value = (char *)lanes + (size_t)lane * MAX(bytes, 4);
    if (!writes && bytes < 4)
        memset(value, 0, 4);
    memcpy(writes ? data : value, writes ? value : data, bytes);
}

INLINE void move_lane(const Accesses *all, uint32_t lane, char *data, uint32_t element_bytes,
                      uint32_t count, bool writes) {
    for (uint32_t i = 0; i < count; i++)
        move_element(lanes_of(all->warp, all->step->transfer->values[i]), lane,
                     data + i * element_bytes, element_bytes, writes);
}

static void check_fully(const Accesses *all, uint32_t lane, size_t offset, bool writes) {
    Access access = ACCESS_READ;
    if (writes) {
        const Transfer *transfer = all->step->transfer;
        char stored[MAX_VECTOR * 8];
        move_lane(all, lane, stored, transfer->element_bytes, transfer->count, true);
        bool changes = memcmp(stored, all->memory->data + offset, all->bytes) != 0;
        access = changes ? ACCESS_WRITE : ACCESS_REWRITE;
    }
    Hazard hazard =
        track(&all->memory->shadow, offset, all->bytes, access, all->warp->stamp + lane);
    if (hazard)
        report(all, lane, hazard_text(hazard));
}

INLINE void check(const Accesses *all, uint32_t lane, size_t offset, uint32_t bytes, bool writes) {
    if (!is_tracked(all->memory))
        return;
    Stamp *writers = all->memory->shadow.words.writers + offset / 4;
    Stamp *readers = all->memory->shadow.words.readers + offset / 4;
    Stamp mine = all->warp->stamp + lane;
    uint32_t i = 0;
    if (writes)
        for (; i < bytes / 4 && plainly_writable(timeline, writers[i], readers[i], mine); i++)
            writers[i] = mine;
    else
        for (; i < bytes / 4 && plainly_readable(timeline, writers[i], mine); i++)
            readers[i] = readers[i] < timeline.task ? mine : joined(timeline, readers[i], mine);
    if (4 * i < bytes)
        check_fully(all, lane, offset, writes);
}

/* Whether each lane has an address `stride` past the one before. */
INLINE bool has_stride(const Accesses *all, uint32_t stride) {
    if (address_of(all, LANES - 1) - address_of(all, 0) != (LANES - 1) * stride)
        return false;
    const uint64_t *wide = all->bases;
    const uint32_t *narrow = all->bases;
    uint64_t wide_error = 0;
    uint32_t narrow_error = 0;
    if (all->step->from[0].wide)
#pragma omp simd reduction(| : wide_error)
        for (uint64_t i = 0; i < LANES; i++)
            wide_error |= wide[i] - wide[0] - i * stride;
    else
#pragma omp simd reduction(| : narrow_error)
        for (uint32_t i = 0; i < LANES; i++)
            narrow_error |= narrow[i] - narrow[0] - i * stride;
    return !wide_error && !narrow_error;
}

INLINE bool check_adjacent(const Accesses *all, size_t offset, uint32_t bytes, bool writes) {
    const Shadow *shadow = &all->memory->shadow;
    uint32_t total = LANES * bytes, shift = (uint32_t)__builtin_ctz(bytes);
    if (offset + total - bytes >= all->room)
        return false;
    if (bytes >= 4)
        return track_plain(shadow->words, offset / 4, total / 4, writes, all->warp->stamp,
                           shift - 2);
    for (size_t word = offset / 4; 4 * word < offset + total; word++)
        shadow_split(shadow, word);
    return track_plain(shadow->bytes, offset, total, writes, all->warp->stamp, shift);
}

INLINE void move_strided(const Accesses *all, size_t offset, uint32_t stride,
                         uint32_t element_bytes, uint32_t count, bool writes) {
    for (uint32_t i = 0; i < count; i++) {
        void *values = lanes_of(all->warp, all->step->transfer->values[i]);
        char *data = all->memory->data + offset + i * element_bytes;
#pragma omp simd
        for (uint32_t lane = 0; lane < LANES; lane++)
            move_element(values, lane, data + (size_t)lane * stride, element_bytes, writes);
    }
}

/* For a whole warp. False, with no harm done, unless their accesses are regular. */
INLINE bool run_together(Accesses *all, uint32_t element_bytes, uint32_t count, bool writes) {
    uint32_t bytes = element_bytes * count;
    size_t offset = locate(all, 0);
    if (all->memory->thread_stride || !is_tracked(all->memory))
        return false;
    if (has_stride(all, bytes) && check_adjacent(all, offset, bytes, writes)) {
        move_strided(all, offset, bytes, element_bytes, count, writes);
        return true;
    }
    if (writes || !has_stride(all, 0))
        return false;
    check(all, 0, offset, bytes, false); /* two readers stand for all */
    check(all, LANES - 1, offset, bytes, false);
    move_strided(all, offset, 0, element_bytes, count, false);
    return true;
}

INLINE void run_shaped(Accesses *all, Lanes lanes, uint32_t element_bytes, uint32_t count,
                       bool writes) {
    if (lanes == UINT32_MAX && run_together(all, element_bytes, count, writes))
        return;
    EACH_LANE (lane, lanes) {
        size_t offset = locate(all, lane);
        check(all, lane, offset, element_bytes * count, writes);
        move_lane(all, lane, all->memory->data + offset, element_bytes, count, writes);
    }
}

/* The common shapes get loops of their own. */
INLINE void run_directed(Accesses *all, Lanes lanes, bool writes) {
    uint32_t element_bytes = all->step->transfer->element_bytes, count = all->step->transfer->count;
    if (element_bytes == 4 && count == 1)
        run_shaped(all, lanes, 4, 1, writes);
    else if (element_bytes == 4 && count == 4)
        run_shaped(all, lanes, 4, 4, writes);
    else if (element_bytes == 4)
        run_shaped(all, lanes, 4, count, writes);
    else if (element_bytes == 8)
        run_shaped(all, lanes, 8, count, writes);
    else if (element_bytes == 2)
        run_shaped(all, lanes, 2, count, writes);
    else
        run_shaped(all, lanes, 1, count, writes);
}

static void run_atomics(Accesses *all, Lanes lanes) {
    const Warp *warp = all->warp;
    const Step *step = all->step;
    void *loaded = lanes_of(warp, step->transfer->values[0]);
    EACH_LANE (lane, lanes) {
        _Alignas(64) char result[WIDE_BYTES];
        size_t offset = locate(all, lane);
        check_fully(all, lane, offset, false);
        move_element(loaded, lane, all->memory->data + offset, all->bytes, false);
        step->apply(result, loaded, lanes_of(warp, step->from[1]), lanes_of(warp, step->from[2]));
        move_element(result, lane, all->memory->data + offset, all->bytes, true);
    }
}

static Accesses begin_accesses(const Warp *warp, const Step *step, Lanes lanes, uint32_t bytes) {
    Accesses all = {
        .warp = warp, .step = step, .bases = lanes_of(warp, step->from[0]), .bytes = bytes};
    Traffic *traffic = warp->block->kernel->traffic;
    if (traffic && lanes) {
        uint64_t addresses[LANES];
        for (uint32_t lane = 0; lane < LANES; lane++)
            addresses[lane] = address_of(&all, lane);
        locate(&all, (uint32_t)__builtin_ctz(lanes));
        if (is_tracked(all.memory) && !all.memory->thread_stride)
            count_traffic(traffic, !all.memory->device, addresses, lanes, bytes);
    }
    return all;
}

void run_transfer(const Warp *warp, const Step *step, Lanes lanes) {
    Accesses all =
        begin_accesses(warp, step, lanes, step->transfer->count * step->transfer->element_bytes);
    if (step->kind == STEP_LOAD)
        run_directed(&all, lanes, false);
    else if (step->kind == STEP_STORE)
        run_directed(&all, lanes, true);
    else
        run_atomics(&all, lanes);
}

/* Lane 8m + r names row r of matrix m. Lane 4g + t gets its elements (g, 2t) and (g, 2t + 1). */
void run_load_matrices(const Warp *warp, const Step *step) {
    uint32_t count = step->transfer->count;
    uint16_t rows[LANES][8];
    Accesses all = begin_accesses(warp, step, UINT32_MAX >> (LANES - 8 * count), sizeof *rows);
    for (uint32_t lane = 0; lane < 8 * count; lane++) {
        size_t offset = locate(&all, lane);
        check(&all, lane, offset, sizeof *rows, false);
        memcpy(rows[lane], all.memory->data + offset, sizeof *rows);
    }
    for (uint32_t m = 0; m < count; m++) {
        uint16_t(*to)[8] = lanes_of(warp, step->transfer->values[m]), (*from)[8] = rows + 8 * m;
        memcpy(to, from, NARROW_BYTES);
        for (int i = 0; step->detail && i < 64; i++)
            to[i / 8][i % 8] = from[i % 8][i / 8];
    }
}

static void track_copy(const Warp *warp, const Step *step, const PendingCopy *copy) {
    Hazard hazard = track(&copy->memory->shadow, copy->offset, copy->bytes, ACCESS_WRITE,
                          warp->stamp + copy->lane);
    if (hazard)
        lane_fault(warp, step, copy->lane, "%s: %u bytes copied to offset %u of %s",
                   hazard_text(hazard), copy->bytes, copy->offset, copy->memory->name);
}

/* The write may come at any time from now to the wait, so it is checked at both. */
void start_copies(Warp *warp, const Step *step, Lanes lanes) {
    uint32_t bytes = step->transfer->element_bytes;
    const uint32_t *read_bytes = lanes_of(warp, step->from[2]);
    Transfer global = {.space = SPACE_GLOBAL, .displacement = step->detail};
    Step load = {
        .kind = STEP_LOAD, .from = {step->from[1]}, .transfer = &global, .text = step->text};
    Lanes readers = 0;
    EACH_LANE (lane, lanes)
        readers |= (Lanes)(read_bytes[lane] != 0) << lane;
    Accesses sources = begin_accesses(warp, &load, readers, bytes);
    Accesses targets = begin_accesses(warp, step, lanes, bytes);
    EACH_LANE (lane, lanes) {
        if (read_bytes[lane] > bytes || warp->copy_count == MAX_PENDING_COPIES)
            report(&targets, lane, "a copy reads more than it writes, or too many are under way");
        size_t to = locate(&targets, lane);
        PendingCopy *copy = &warp->copies[warp->copy_count++];
        *copy = (PendingCopy){targets.memory, (uint32_t)to, bytes, lane, warp->copy_groups[lane]};
        track_copy(warp, step, copy);
        shadow_forget(&targets.memory->shadow, to, bytes);
        memset(targets.memory->data + to, 0, bytes);
        if (!read_bytes[lane])
            continue;
        size_t from = locate(&sources, lane);
        Hazard hazard =
            track(&sources.memory->shadow, from, read_bytes[lane], ACCESS_READ, warp->stamp + lane);
        if (hazard)
            report(&sources, lane, hazard_text(hazard));
        memcpy(targets.memory->data + to, sources.memory->data + from, read_bytes[lane]);
    }
}

void await_copies(Warp *warp, const Step *step, Lanes lanes) {
    int kept = 0;
    for (const PendingCopy *copy = warp->copies; copy < warp->copies + warp->copy_count; copy++)
        if (lanes >> copy->lane & 1 && copy->group + step->detail < warp->copy_groups[copy->lane])
            track_copy(warp, step, copy);
        else
            warp->copies[kept++] = *copy;
    warp->copy_count = kept;
}
