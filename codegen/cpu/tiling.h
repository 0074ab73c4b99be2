/* Decides how a matmul is cut into register tiles, cache blocks and tasks. */
#pragma once

#include "codegen/cpu/point.h"

/* However much work further units repeat, a matmul that is worth it gets this many. */
enum { MIN_UNITS = 4 };

/* Where zeros are skipped: the terms that one mask covers, the rows of a strip, a panel's width. */
enum { SPARSE_DEPTH = 64, SPARSE_ROWS = 8, SPARSE_VECTORS = 8 };
/* For each vector of `left` that is copied there, with its part of the mask. */
enum { SPARSE_COPY_CYCLES = 6 };

/*
 * An operand that comes from beyond L2, a piece at a time. The first tile would wait for all of a
 * piece and the others for none, so they share the prefetch of the next one evenly.
 */
typedef struct {
    /* Where pieces follow each other in memory, the tiles prefetch as they go. */
    int64_t piece_bytes;
    int64_t pace;              /* bytes in each step of a tile; 0 for no such prefetch */
    int64_t pace_of_one_strip; /* where the strips vary, those of each unit divide this; else 0 */
    /* Otherwise a piece is some runs of elements, and a few lines are asked for before each tile.
     */
    int64_t runs, run_length, run_stride;
    int64_t tiles; /* that share a piece; 0 for no such prefetch */
} Stream;

/*
 * Here a row axis is one along which `right` stays the same, and a column axis one along which
 * `left` does, whichever the kernel calls so. A strip is the rows of one tile, a panel its columns.
 * A weight that is packed ahead of time has two column axes. Its short one is a slab, and the
 * columns are those of all slabs, one after another.
 *
 * Where an extent varies, its counts are for the usual size, and the sizes of blocks hold for any.
 */
typedef struct {
    const CpuTarget *target;
    const Kernel *kernel;
    DType dtype;
    int lanes;
    int64_t element_bytes;
    int64_t depth; /* the number of inner points */
    bool depth_varies;

    /* Set by `choose_tiles`. */
    const Access *left, *right;
    int row_axis;    /* that a tile covers, or -1 */
    int column_axis; /* that vectors cover */
    int slab_axis;   /* that counts slabs, or -1 */
    int64_t slab_columns;
    AxisSet line_axes;  /* the other row axes */
    AxisSet batch_axes; /* and the other column axes */
    int64_t rows, columns;
    Dim row_extent, column_extent;
    int64_t strips_per_line, strips; /* a line's strips differ by one row at most */
    int64_t tile_rows, panel_columns, panels;
    bool packs_right;
    bool skips_zeros; /* of `left`: see sparse.c */
    double cycles;

    /* A unit of work is a block of strips by a block of panels, at one point of the batch axes. */
    int64_t row_blocks, column_blocks, units;
    /* A batch axis whose units share cache lines, as a convolution's groups do. It goes fastest. */
    AxisSet interleaved;
    int64_t block_strips, block_columns; /* at most */
    /* That cut is for a few threads. For more, blocks are halved again at run time. */
    int64_t column_grain; /* blocks begin at multiples of it */
    double aspect;        /* the row blocks for each column block that repeat least work */

    /* One call of a tile covers a chunk of `depth_axis`, and all of each later axis. */
    int depth_axis; /* `axis_count` if there is no inner axis */
    int64_t depth_chunk, depth_block, depth_blocks;

    bool packs_left;                 /* a strip at a time, by the tile of the first panel */
    int64_t left_ahead, right_ahead; /* whatever reads the operand prefetches this many bytes on */

    Stream left_stream, right_stream;

    int epilogue_lanes;
    int64_t span_columns; /* that the epilogue takes at a time, after their tiles */
    bool prefetches_epilogue;
    const Store *direct_store; /* the whole epilogue, if tiles can write its place themselves */
} Tiling;

/* False when no tile fits the matmul. */
bool choose_tiles(const CpuTarget *target, const Kernel *kernel, Tiling *tiling);
/* Fills in the rest. */
void choose_blocks(Tiling *t);

static inline AxisSet slab_axes(const Tiling *t) {
    return t->slab_axis < 0 ? 0 : AXIS(t->slab_axis);
}

/* Slabs that are one vector wide would make too narrow a tile, so each gives it one vector. */
static inline bool spans_slabs(const Tiling *t) {
    return t->slab_axis >= 0 && t->panel_columns > t->slab_columns;
}

static inline Dim all_rows(const Tiling *t) {
    return dim_mul(t->row_extent, kernel_points(t->kernel, t->line_axes));
}

/* At the least, as planned. */
static inline int64_t panels_per_block(const Tiling *t) {
    return t->panels / t->column_blocks;
}

/* The fewest steps of `column_grain` that a block may have. */
static inline int64_t least_grains(const Tiling *t) {
    return t->packs_left ? 2 : 1;
}

/* Of a register tile that is so many vectors wide. */
int most_rows(const CpuTarget *target, int vectors);
/* Vectors along the columns; and along an inner axis too, if only that has a unit stride. */
Lanes packing_lanes(const Tiling *t);
/* Chunks of `depth_axis` begin at multiples of this. */
int depth_grain(const Tiling *t);
/* For all of `right` at one point of the batch axes, were it in L1. */
double packing_cycles(const Tiling *t);
/* How far an operand moves in each step of a tile. */
int64_t step_bytes(const Tiling *t, const Access *operand);
/* Whether each step takes a new cache line of it, and those do not all fit in L1. */
bool is_scattered(const Tiling *t, const Access *operand);

/* A hint, which is exact where it is 0 or 1. */
static inline int64_t stride_of(const Access *access, int axis) {
    return axis < 0 ? 0 : dim_hint(access->index.strides[axis]);
}
