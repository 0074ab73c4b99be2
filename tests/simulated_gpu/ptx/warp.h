/* A block of a kernel while it runs. */
#pragma once

#include "tests/simulated_gpu/ptx/kernel.h"

typedef uint32_t Lanes; /* a bit for each */

#define EACH_LANE(lane, lanes)                                                                     \
    for (Lanes lane##_rest = (lanes), (lane);                                                      \
         lane##_rest && ((lane) = __builtin_ctz(lane##_rest), true);                               \
         lane##_rest &= lane##_rest - 1)

/* Lanes that stand at the same step. */
typedef struct {
    int step;
    Lanes lanes;
    bool waits;
} Path;

/* A lane's cp.async. Its bytes count as unwritten until the lane has waited for its group. */
typedef struct {
    Memory *memory;
    uint32_t offset, bytes, lane, group;
} PendingCopy;

enum { MAX_PENDING_COPIES = 8192 };

typedef struct {
    const Kernel *kernel;
    const Grid *grid;
    Device *device;
    Memory *variables;
    uint32_t index[3];
} Block;

typedef struct {
    const Block *block;
    char *banks[BANKS];
    uint32_t first_thread;
    Stamp stamp; /* of lane 0 */
    Lanes live;
    int path_count;
    Path paths[LANES];
    PendingCopy *copies;
    int copy_count;
    uint32_t copy_groups[LANES]; /* how many each lane has committed */
} Warp;

static inline void *lanes_of(const Warp *warp, Operand operand) {
    return warp->banks[operand.bank] + operand.offset;
}

_Noreturn void lane_fault(const Warp *warp, const Step *step, uint32_t lane, const char *format,
                          ...) PRINTF_LIKE(4, 5);

/* Until each of its lanes has exited or waits for others. */
void run_warp(Warp *warp);
void run_transfer(const Warp *warp, const Step *step, Lanes lanes);
void run_load_matrices(const Warp *warp, const Step *step);
void run_multiply(const Warp *warp, const Step *step);
void start_copies(Warp *warp, const Step *step, Lanes lanes);
void await_copies(Warp *warp, const Step *step, Lanes lanes);
