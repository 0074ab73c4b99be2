/* mma.sync. Lane 4g + t holds parts of the rows g and g + 8 of A and C, and of column g of B:
 *
 *   A, register r: row g + 8 (r % 2), word t + 4 (r / 2)
 *   B, register r: word t + 4 r
 *   C, register r: row g + 8 (r / 2), column 2 t + r % 2
 *
 * A word along k is one tf32, whose low 13 bits are ignored, or two bf16, the lower first. */
#include "tests/simulated_gpu/driver/formats.h"
#include "tests/simulated_gpu/ptx/warp.h"

#include <math.h>
#include <string.h>

/* Both halves of 16 rows at once, each as 8 rows by the 4 lanes of a row, like a register of C. */
static void accumulate(float sums[4][LANES], float a[2][LANES], float b[LANES]) {
    for (int t = 0; t < 4; t++)
        for (int r = 0; r < 4; r++) {
            float columns[4];
            for (int u = 0; u < 4; u++)
                columns[u] = b[4 * (2 * u + r % 2) + t];
            for (int g = 0; g < 8; g++)
#pragma omp simd
                for (int u = 0; u < 4; u++)
                    sums[r][4 * g + u] = fmaf(a[r / 2][4 * g + t], columns[u], sums[r][4 * g + u]);
        }
}

static void unpack(float values[LANES], const uint32_t *words, int shift, uint32_t mask) {
#pragma omp simd
    for (int i = 0; i < LANES; i++)
        values[i] = float_of(words[i] << shift & mask);
}

void run_multiply(const Warp *warp, const Step *step) {
    const Fragments *fragments = step->fragments;
    float sums[4][LANES], a[2][LANES], b[LANES];
    uint32_t mask = fragments->is_bf16 ? ~0xFFFFU : ~0x1FFFU;
    for (int r = 0; r < 4; r++)
        memcpy(sums[r], lanes_of(warp, fragments->c[r]), NARROW_BYTES);
    for (int half = 0; half < 2; half++)
        for (int shift = fragments->is_bf16 ? 16 : 0; shift >= 0; shift -= 16) {
            unpack(a[0], lanes_of(warp, fragments->a[2 * half]), shift, mask);
            unpack(a[1], lanes_of(warp, fragments->a[2 * half + 1]), shift, mask);
            unpack(b, lanes_of(warp, fragments->b[half]), shift, mask);
            accumulate(sums, a, b);
        }
    for (int r = 0; r < 4; r++)
        memcpy(lanes_of(warp, fragments->d[r]), sums[r], NARROW_BYTES);
    gpu.counters.mma_bf16 += fragments->is_bf16;
    gpu.counters.mma_tf32 += !fragments->is_bf16;
}
