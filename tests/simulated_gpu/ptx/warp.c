/* Runs the steps of a warp. Where lanes have parted, those at the earliest step go first, which
 * brings them together again. */
#include "tests/simulated_gpu/ptx/warp.h"

#include "tests/simulated_gpu/ptx/lexer.h"

#include <fenv.h>
#include <limits.h>
#include <stdio.h>

void lane_fault(const Warp *warp, const Step *step, uint32_t lane, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    const uint32_t *block = warp->block->index;
    FAULT("%s\n  in thread %u of block (%u, %u, %u), at `%.*s`", message, warp->first_thread + lane,
          block[0], block[1], block[2], statement_length(step->text), step->text);
}

static void park(Warp *warp, Path path) {
    for (Path *other = warp->paths; other < warp->paths + warp->path_count; other++)
        if (other->step == path.step) {
            *other = (Path){.step = path.step, .lanes = other->lanes | path.lanes};
            return;
        }
    warp->paths[warp->path_count++] = path;
}

static void retire(Warp *warp, Lanes lanes) {
    warp->live &= ~lanes;
    for (int i = 0; i < warp->path_count; i++)
        warp->paths[i].waits = false;
}

static void blend(void *to, const void *from, bool wide, Lanes lanes) {
    if (wide)
#pragma omp simd
        for (uint32_t i = 0; i < LANES; i++) {
            uint64_t *target = (uint64_t *)to + i;
            *target ^= (*target ^ ((const uint64_t *)from)[i]) & -(uint64_t)(lanes >> i & 1);
        }
    else
#pragma omp simd
        for (uint32_t i = 0; i < LANES; i++) {
            uint32_t *target = (uint32_t *)to + i;
            *target ^= (*target ^ ((const uint32_t *)from)[i]) & -(lanes >> i & 1);
        }
}

static inline void run_compute(const Warp *warp, const Step *step, Lanes lanes) {
    _Alignas(64) char result[WIDE_BYTES];
    void *to = lanes_of(warp, step->to);
    step->apply(lanes == warp->live ? to : result, lanes_of(warp, step->from[0]),
                lanes_of(warp, step->from[1]), lanes_of(warp, step->from[2]));
    if (lanes != warp->live)
        blend(to, result, step->to.wide, lanes);
}

static Lanes true_lanes(const uint32_t *predicate) {
    Lanes lanes = 0;
#pragma omp simd reduction(| : lanes)
    for (uint32_t i = 0; i < LANES; i++)
        lanes |= (predicate[i] & 1) << i;
    return lanes;
}

/* `bounds` holds the last lane of a segment, and above it the mask that picks the segment. */
static void find_shuffle_sources(const Warp *warp, const Step *step, Lanes lanes) {
    const int32_t *given = lanes_of(warp, step->from[0]), *bounds = lanes_of(warp, step->from[1]);
    int32_t sources[LANES];
    Shuffle mode = (Shuffle)step->detail;
    int32_t up = -(mode == SHUFFLE_UP), down = -(mode == SHUFFLE_DOWN);
    int32_t butterfly = -(mode == SHUFFLE_BUTTERFLY), index = -(mode == SHUFFLE_INDEX);
#pragma omp simd
    for (int32_t i = 0; i < LANES; i++) {
        int32_t b = given[i] & 31, segment = bounds[i] >> 8 & 31;
        int32_t limit = (i & segment) | (bounds[i] & 31 & ~segment);
        int32_t source = (up & (i - b)) | (down & (i + b)) | (butterfly & (i ^ b)) |
                         (index & ((i & segment) | (b & ~segment)));
        sources[i] = (source ^ up) <= (limit ^ up) ? source : -1; /* up compares the other way */
    }
    blend(lanes_of(warp, step->to), sources, false, lanes);
}

/* Whether all the lanes that the step names have come to it. */
static bool members_are_here(const Warp *warp, const Step *step, Lanes lanes) {
    const Lanes *members = lanes_of(warp, step->from[2]);
    Lanes named = 0, outsiders = 0;
#pragma omp simd reduction(| : named, outsiders)
    for (uint32_t i = 0; i < LANES; i++) {
        named |= members[i] & -(lanes >> i & 1);
        outsiders |= ~members[i] & lanes & 1U << i;
    }
    EACH_LANE (lane, outsiders)
        lane_fault(warp, step, lane, "the lane is not in its own mask, %#x", members[lane]);
    return !(named & warp->live & ~lanes);
}

static void run_shuffle(const Warp *warp, const Step *step, Lanes lanes) {
    const uint32_t *values = lanes_of(warp, step->from[0]),
                   *members = lanes_of(warp, step->from[2]);
    const int32_t *given = lanes_of(warp, step->from[1]);
    uint32_t sources[LANES], result[LANES];
    Lanes absent = 0;
#pragma omp simd reduction(| : absent)
    for (uint32_t i = 0; i < LANES; i++) {
        sources[i] = given[i] < 0 ? i : given[i] & 31U;
        absent |= (~(lanes & members[i]) >> sources[i] & 1) << i;
    }
    EACH_LANE (lane, absent & lanes)
        lane_fault(warp, step, lane, "shuffle from lane %u, which takes no part", sources[lane]);
    for (int i = 0; i < LANES; i++)
        result[i] = values[sources[i]];
    blend(lanes_of(warp, step->to), result, false, lanes);
}

static void run_ballot(const Warp *warp, const Step *step, Lanes lanes) {
    const Lanes *members = lanes_of(warp, step->from[2]);
    Lanes votes = lanes & true_lanes(lanes_of(warp, step->from[0]));
    EACH_LANE (lane, lanes)
        ((Lanes *)lanes_of(warp, step->to))[lane] = votes & members[lane];
}

/* The steps that lanes take together. False if some of them are still to come. */
static bool run_collective(Warp *warp, const Step *step, Lanes lanes) {
    bool of_whole_warp = step->kind == STEP_MULTIPLY || step->kind == STEP_LOAD_MATRICES;
    if (of_whole_warp && warp->live != UINT32_MAX)
        lane_fault(warp, step, (uint32_t)__builtin_ctz(lanes), "all 32 lanes must take part");
    if (of_whole_warp ? lanes != UINT32_MAX : !members_are_here(warp, step, lanes))
        return false;
    if (step->kind == STEP_MULTIPLY)
        run_multiply(warp, step);
    else if (step->kind == STEP_LOAD_MATRICES)
        run_load_matrices(warp, step);
    else if (step->kind == STEP_SHUFFLE)
        run_shuffle(warp, step, lanes);
    else if (step->kind == STEP_BALLOT)
        run_ballot(warp, step, lanes);
    else
        warp->stamp = timeline_tick() + warp->first_thread;
    return true;
}

/* Runs the lanes until they part, wait, exit, or reach the step `limit`, where others stand. */
static void run_path(Warp *warp, int at, Lanes lanes, int limit) {
    const Step *steps = warp->block->kernel->steps.items;
    while (at < limit) {
        const Step *step = &steps[at++];
        if (__builtin_expect(step->kind == STEP_COMPUTE, true)) {
            run_compute(warp, step, lanes);
            continue;
        }
        switch (step->kind) {
        case STEP_COMPUTE:
        case STEP_COMPUTE_ROUNDED:
            fesetround(step->detail);
            run_compute(warp, step, lanes);
            fesetround(FE_TONEAREST);
            break;
        case STEP_LOAD:
        case STEP_STORE:
        case STEP_ATOMIC: run_transfer(warp, step, lanes); break;
        case STEP_START_COPY: start_copies(warp, step, lanes); break;
        case STEP_COMMIT_COPIES:
            EACH_LANE (lane, lanes)
                warp->copy_groups[lane]++;
            break;
        case STEP_AWAIT_COPIES: await_copies(warp, step, lanes); break;
        case STEP_JUMP: at = step->detail; break;
        case STEP_BRANCH: {
            Lanes taken = lanes & true_lanes(lanes_of(warp, step->from[0]));
            if (taken == lanes) {
                at = step->detail;
            } else if (taken) {
                if (steps[step->detail].kind == STEP_EXIT)
                    retire(warp, taken);
                else
                    park(warp, (Path){.step = step->detail, .lanes = taken});
                lanes &= ~taken;
                limit = at;
            }
            break;
        }
        case STEP_SHUFFLE_SOURCE: find_shuffle_sources(warp, step, lanes); break;
        case STEP_MULTIPLY:
        case STEP_LOAD_MATRICES:
        case STEP_BALLOT:
        case STEP_SHUFFLE:
        case STEP_WARP_BARRIER:
        case STEP_BARRIER:
            if (step->kind == STEP_BARRIER || !run_collective(warp, step, lanes)) {
                park(warp, (Path){at - 1, lanes, .waits = true});
                return;
            }
            break;
        case STEP_TRAP: lane_fault(warp, step, (uint32_t)__builtin_ctz(lanes), "trap");
        case STEP_EXIT: retire(warp, lanes); return;
        }
    }
    park(warp, (Path){.step = at, .lanes = lanes});
}

void run_warp(Warp *warp) {
    for (;;) {
        Path *first = NULL, *end = warp->paths + warp->path_count;
        for (Path *path = warp->paths; path < end; path++)
            if (!path->waits && (!first || path->step < first->step))
                first = path;
        if (!first)
            return;
        Path chosen = *first;
        *first = warp->paths[--warp->path_count];
        int limit = INT_MAX;
        for (int i = 0; i < warp->path_count; i++)
            if (warp->paths[i].step > chosen.step)
                limit = MIN(limit, warp->paths[i].step);
        run_path(warp, chosen.step, chosen.lanes, limit);
    }
}
