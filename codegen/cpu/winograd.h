/* What the files that emit a Winograd convolution share. */
#pragma once

#include "codegen/cpu/kernels.h"
#include "codegen/cpu/point.h"
#include "ir/winograd.h"

/* Counts and strides are in elements. */
typedef struct {
    Emitter *e;
    const Kernel *kernel;
    Point point;
    DType dtype;
    int lanes;
    int64_t in, out, slab, slabs;
    Dim tiles;
    Affine result_layout; /* with the taps' axes for the outputs of a tile */

    int64_t strip_rows, panel_columns; /* of a register tile, whose rows are Winograd's tiles */
    int64_t block_strips;
    /* In scratch: [16, tiles of a block, in] and [16, tiles of a block, slab]. */
    Ssa inputs, sums;
    int64_t input_pitch, input_plane, sums_plane;
    /* What the register tiles prefetch: pixels, and weights or else outputs. */
    Ssa upcoming[2];
    int64_t paces[2];
} Winograd;

/* Computes again, directly, each output of these tiles and this slab that is not finite. */
void emit_winograd_repair(Winograd *w, Range tiles, Ssa slab);

static inline void bind_tile(Winograd *w, Ssa tile) {
    w->point.bound = 0;
    point_bind_digits(&w->point, ALL_AXES(WINOGRAD_OUT), &tile);
}

static inline const Access *winograd_access(const Winograd *w, WinogradOperand operand) {
    return &w->kernel->exprs.items[operand].access;
}

static inline Ssa winograd_address(const Winograd *w, WinogradOperand operand) {
    const Access *access = winograd_access(w, operand);
    return point_address(&w->point, w->dtype, w->point.params[access->param], &access->index);
}

/* Where the pixel or the output lies that is so far down and across from the one at `first`. */
static inline Ssa pixel_address(const Winograd *w, Ssa first, const Affine *layout, int y, int x) {
    Dim offset = dim_add(dim_mul(y, layout->strides[WINOGRAD_TAP_Y]),
                         dim_mul(x, layout->strides[WINOGRAD_TAP_X]));
    return element_after(w->e, w->dtype, first, offset);
}

static inline Ssa result_address(const Winograd *w) {
    return point_address(&w->point, w->dtype, w->point.params[0], &w->result_layout);
}
