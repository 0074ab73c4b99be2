/* A block of a kernel while it runs. */
#pragma once

#include "tests/simulated_gpu/ptx/kernel.h"

typedef uint32_t Lanes; /* a bit for each */

#define EACH_LANE(lane, lanes)                                                                     \
    for (Lanes rest_ = (lanes), (lane); rest_ && ((lane) = __builtin_ctz(rest_), true);            \
         rest_ &= rest_ - 1)

/* Lanes that stand at the same step. */
typedef struct {
    int step;
    Lanes lanes;
    bool waits;
} Path;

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
} Warp;

static inline void *lanes_of(const Warp *warp, Operand operand) {
    return warp->banks[operand.bank] + operand.offset;
}

_Noreturn void lane_fault(const Warp *warp, const Step *step, uint32_t lane, const char *format,
                          ...) PRINTF_LIKE(4, 5);

/* Until each of its lanes has exited or waits for others. */
void run_warp(Warp *warp);
void run_transfer(const Warp *warp, const Step *step, Lanes lanes);
