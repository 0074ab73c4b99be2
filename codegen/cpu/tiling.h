/* Decides how a product is cut into register tiles, cache blocks and tasks. */
#pragma once

#include "codegen/cpu/point.h"

/*
 * Here a row axis is one along which `right` stays the same, and a column axis one along which
 * `left` does, whichever the kernel calls so. A strip is the rows of one tile, a panel its columns.
 */
typedef struct {
    DType dtype;
    int lanes;
    const Access *left, *right;

    int row_axis;       /* that a tile covers, or -1 */
    int column_axis;    /* that vectors cover */
    AxisSet line_axes;  /* the other row axes */
    AxisSet batch_axes; /* and the other column axes */
    int64_t rows, columns;
    int64_t strips_per_line, strips; /* a line's strips differ by one row at most */
    int64_t tile_rows, panel_columns, panels;

    /* One call of a tile covers a chunk of `depth_axis`, and all of each later axis. */
    int depth_axis; /* `axis_count` if there is no inner axis */
    int64_t depth_chunk, depth_block, depth_blocks;

    bool packs_left; /* a strip at a time, by the tile of the first panel */
    bool packs_right;
    int64_t left_ahead, right_ahead; /* whatever reads the operand prefetches this many bytes on */
    Lanes packing_lanes;

    int epilogue_lanes;
    bool prefetches_epilogue;
    const Store *direct_store; /* the whole epilogue, if tiles can write its place themselves */

    /* A unit of work is a block of strips by a block of panels, at one point of the batch axes. */
    int64_t row_blocks, column_blocks, units, task_count;
    int64_t block_strips, block_columns; /* at most */
    double cycles;
} Tiling;

/* False when the product has no axis that a tile could lie along. */
bool choose_tiling(const CpuTarget *target, const Kernel *kernel, Tiling *tiling);
