/* How well each kernel uses global memory's sectors and shared memory's banks. */
#pragma once

#include "tests/simulated_gpu/ptx/warp.h"

/* The sums for kernels of this name, or NULL unless SIMULATED_GPU_TRAFFIC asks for them. */
Traffic *traffic_of(const char *kernel);
/* One instruction's accesses of `bytes` each, by these lanes. */
void count_traffic(Traffic *traffic, bool shared, const uint64_t addresses[LANES], Lanes lanes,
                   uint32_t bytes);
