/* Tries each way to lay a register tile on a matmul's axes, and keeps the fastest by a guess. */
#include "codegen/cpu/tiling.h"

#include "codegen/cpu/lanes.h"
#include "codegen/cpu/tile.h"

#include <math.h>
#include <stdlib.h>

/* In cycles, on a core that starts two multiply-adds and two loads in each. */
enum { MULTIPLY_ADD_LATENCY = 4, TILE_CALL = 25 };

/* Packing what has a unit stride pays only when this many strips then read it. */
enum { MIN_STRIPS_TO_GATHER = 8, MIN_STRIPS_TO_ALIGN = 32 };

enum { MAX_SLAB_COLUMNS = 64 };

static AxisSet inner_axes(const Tiling *t) {
    return kernel_axes_of(t->kernel, AXIS_INNER);
}

int64_t step_bytes(const Tiling *t, const Access *operand) {
    int64_t stride = t->depth > 1 ? stride_of(operand, t->kernel->axis_count - 1) : 0;
    return llabs(stride) * t->element_bytes;
}

bool is_scattered(const Tiling *t, const Access *operand) {
    int64_t step = step_bytes(t, operand);
    return step > 2 * CACHE_LINE_BYTES && step * t->depth > t->target->l1_bytes / 2;
}

Lanes packing_lanes(const Tiling *t) {
    Lanes lanes = {NO_LANE_AXIS, {t->column_axis, t->lanes, t->lanes}};
    if (stride_of(t->right, t->column_axis) == 1 && t->panel_columns % (2 * t->lanes) == 0)
        lanes.minor.width = lanes.minor.count = 2 * t->lanes;
    if (llabs(stride_of(t->right, t->column_axis)) <= 1)
        return lanes;
    int width = GROUP_BYTES / (int)t->element_bytes;
    for (int axis = t->depth_axis; axis < t->kernel->axis_count; axis++)
        if (inner_axes(t) & AXIS(axis) && stride_of(t->right, axis) == 1)
            lanes.major = (LaneAxis){axis, width, width};
    return lanes;
}

double packing_cycles(const Tiling *t) {
    Block block = lanes_block(packing_lanes(t), ALL_AXES(MAX_AXES), &t->right->index);
    double vectors = (double)(t->depth * ceil_div(t->columns, t->lanes));
    return vectors *
           (1 + load_cost(t->target, t->dtype, block) / block_lanes(block) * t->lanes / 3);
}

static bool should_pack_right(const Tiling *t) {
    if (stride_of(t->right, t->column_axis) != 1 || dim_varies(t->column_extent) ||
        t->kernel->rounds_operands)
        return true;
    int64_t step = step_bytes(t, t->right);
    if (step % t->target->vector_bytes != 0 && t->strips >= MIN_STRIPS_TO_ALIGN)
        return true;
    bool has_gaps = is_scattered(t, t->right) && step > t->panel_columns * t->element_bytes;
    return (has_gaps || t->columns < t->lanes) && t->strips >= MIN_STRIPS_TO_GATHER;
}

/* The slowest of three limits, and a little for the loop and for coming near the others. */
static double step_cycles(const Tiling *t, int64_t rows, int64_t vectors) {
    double loads = (double)(rows + vectors) / 2, multiplies = (double)(rows * vectors) / 2;
    /* Each element of `left` then takes a cache line of its own. */
    if (MIN(step_bytes(t, t->left), llabs(stride_of(t->left, t->row_axis)) * t->element_bytes) >=
        CACHE_LINE_BYTES)
        loads += (double)rows;
    return MAX(multiplies, MAX(loads, MULTIPLY_ADD_LATENCY)) + 0.1 * loads + 0.2;
}

/* For one line of strips. */
static double panel_cycles(const Tiling *t, int64_t vectors) {
    int64_t tall = t->rows - (t->tile_rows - 1) * t->strips_per_line;
    double steps = (double)tall * step_cycles(t, t->tile_rows, vectors) +
                   (double)(t->strips_per_line - tall) * step_cycles(t, t->tile_rows - 1, vectors);
    return steps * (double)t->depth + (double)(t->strips_per_line * TILE_CALL + t->rows * vectors);
}

/* For each vector of sums. */
static double epilogue_cycles(const Tiling *t) {
    Lanes lanes = {NO_LANE_AXIS, {t->column_axis, t->lanes, (int)MIN(t->lanes, t->columns)}};
    AxisSet inner = inner_axes(t);
    double instructions = 0;
    VEC_EACH (expr, t->kernel->exprs)
        if (expr->axes && !(expr->axes & inner))
            instructions += expr_cost(t->target, expr, lanes);
    VEC_EACH (store, t->kernel->stores) {
        Block block = lanes_block(lanes, ALL_AXES(MAX_AXES), &store->access.index);
        bool leaves_line =
            llabs(dim_hint(block.minor.stride)) * t->element_bytes >= CACHE_LINE_BYTES;
        instructions += store_cost(t->target, t->dtype, block) * (leaves_line ? 2 : 1);
    }
    return instructions / 2;
}

static double total_cycles(const Tiling *t) {
    int64_t vectors = ceil_div(t->columns, t->lanes), wide = t->panel_columns / t->lanes;
    int64_t whole_panels = t->panels - 1;
    double line = (double)whole_panels * panel_cycles(t, wide) +
                  panel_cycles(t, vectors - whole_panels * wide) +
                  (double)(t->rows * vectors) * epilogue_cycles(t);
    double cycles = line * (double)kernel_points_hint(t->kernel, t->line_axes);
    cycles += t->packs_right ? packing_cycles(t) : 0;
    /* `right` comes from L2 and `left` from L1, which favours tall tiles over wide ones. */
    cycles *= 1 + 0.1 * MIN(1.5, (double)wide / (double)t->tile_rows);
    return cycles * (double)kernel_points_hint(t->kernel, t->batch_axes);
}

/*
 * Beside the sums, the tile's shorter side stays in registers. LLVM loads four vectors at once, and
 * SSE, which has neither broadcasts nor fused multiply-adds, works on copies.
 */
static int registers_needed(const CpuTarget *target, int rows, int vectors) {
    int operands = vectors <= rows ? vectors + 1 : rows + MIN(vectors, 4);
    return rows * vectors + operands + (target->has_fma ? 0 : 4);
}

int most_rows(const CpuTarget *target, int vectors) {
    int rows = MAX_TILE_ROWS;
    while (rows > 1 && registers_needed(target, rows, vectors) > target->vector_registers)
        rows--;
    return rows;
}

/* A plan for a few rows, columns or terms would be slow once there are many. */
static int64_t planned_extent(Dim extent) {
    enum { ENOUGH = 48 };
    return MAX(dim_hint(extent), MIN(dim_max(extent), ENOUGH));
}

/*
 * Only on the one kind of target where it has been timed. Wider vectors would leave L1 room for
 * half the terms, and NEON loads too few for its multiply-adds.
 */
static bool may_skip_zeros(const Tiling *t) {
    const Kernel *kernel = t->kernel;
    bool is_first = t->left == &kernel->exprs.items[kernel_matmul(kernel)->args[0]].access;
    return kernel->is_sparse[!is_first] && t->dtype == DT_F32 && !kernel->rounds_operands &&
           t->target->vector_bytes == 32 && t->row_axis >= 0 && !dim_varies(t->column_extent) &&
           t->depth > 1 && dim_min(kernel_points(kernel, inner_axes(t))) > 0 &&
           (t->slab_axis < 0 || (int64_t)SPARSE_VECTORS * t->lanes % t->slab_columns == 0);
}

/* Its cycles are a guess for half of the terms, in units of USUAL_ROWS by USUAL_PANELS. */
static Tiling skipping_zeros(Tiling t) {
    enum { TERM_CYCLES = 5, ROW_CYCLES = 30, USUAL_ROWS = 128, USUAL_PANELS = 4 };
    t.skips_zeros = t.packs_right = true;
    t.tile_rows = SPARSE_ROWS;
    t.strips_per_line = ceil_div(t.rows, t.tile_rows);
    t.strips = t.strips_per_line * kernel_points_hint(t.kernel, t.line_axes);
    t.panel_columns = (int64_t)SPARSE_VECTORS * t.lanes;
    t.panels = ceil_div(t.columns, t.panel_columns);

    int64_t last = dim_hint(t.kernel->axes[t.kernel->axis_count - 1].extent);
    int64_t depth = kernel_points_hint(t.kernel, inner_axes(&t));
    int64_t blocks = depth / last * ceil_div(last, SPARSE_DEPTH);
    int64_t rows = dim_hint(t.row_extent) * kernel_points_hint(t.kernel, t.line_axes);
    int64_t copied = ceil_div(t.panels, USUAL_PANELS) * ceil_div(depth, t.lanes);
    int64_t tiles = t.panels * (ceil_div(depth, 2) * TERM_CYCLES + blocks * ROW_CYCLES);
    double row = (double)(tiles + copied * SPARSE_COPY_CYCLES) +
                 (double)ceil_div(t.columns, t.lanes) * epilogue_cycles(&t);
    double packing = packing_cycles(&t) + (double)(t.panels * depth * TERM_CYCLES);
    t.cycles = (row * (double)rows + packing * (double)ceil_div(rows, USUAL_ROWS)) *
               (double)kernel_points_hint(t.kernel, t.batch_axes);
    /* There may be fewer zeros, so a small gain is not worth the risk. */
    t.cycles *= 1.15;
    return t;
}

static void try_sizes(Tiling t, Tiling *best) {
    t.row_extent = t.row_axis < 0 ? DIM(1) : t.kernel->axes[t.row_axis].extent;
    t.column_extent = t.kernel->axes[t.column_axis].extent;
    if (t.slab_axis >= 0) {
        t.slab_columns = dim_fixed(t.column_extent);
        t.column_extent = dim_mul(t.column_extent, t.kernel->axes[t.slab_axis].extent);
    }
    t.rows = planned_extent(t.row_extent);
    t.columns = planned_extent(t.column_extent);
    double usual_depth = (double)kernel_points_hint(t.kernel, inner_axes(&t)) / (double)t.depth;
    double usual_share = usual_depth *
                         (double)(dim_hint(t.row_extent) * dim_hint(t.column_extent)) /
                         (double)(t.rows * t.columns);
    int64_t most_vectors = MIN(MAX_TILE_VECTORS, ceil_div(t.columns, t.lanes));
    for (int vectors = 1; vectors <= most_vectors; vectors++) {
        t.strips_per_line = ceil_div(t.rows, most_rows(t.target, vectors));
        t.strips = t.strips_per_line * kernel_points_hint(t.kernel, t.line_axes);
        t.tile_rows = ceil_div(t.rows, t.strips_per_line);
        t.panel_columns = (int64_t)vectors * t.lanes;
        t.panels = ceil_div(t.columns, t.panel_columns);
        t.packs_right = should_pack_right(&t);
        t.cycles = total_cycles(&t) * usual_share;
        if (t.cycles < best->cycles &&
            (t.slab_columns % t.panel_columns == 0 || t.slab_columns == t.lanes))
            *best = t;
    }
    if (!may_skip_zeros(&t))
        return;
    t = skipping_zeros(t);
    if (t.cycles < best->cycles)
        *best = t;
}

/* The last of the other column axes, if this one is too short to make a block by itself. */
static int slab_axis_among(const Tiling *t, AxisSet others) {
    Dim width = t->kernel->axes[t->column_axis].extent;
    int axis = others ? 31 - __builtin_clz(others) : -1;
    bool is_slab = axis >= 0 && !dim_varies(t->kernel->axes[axis].extent) && !dim_varies(width) &&
                   dim_fixed(width) <= MAX_SLAB_COLUMNS && dim_fixed(width) % t->lanes == 0 &&
                   stride_of(t->right, t->column_axis) == 1 &&
                   !dim_varies(t->right->index.strides[axis]) && stride_of(t->right, axis) != 0;
    return is_slab ? axis : -1;
}

static void try_axes(Tiling t, AxisSet rows, AxisSet columns, Tiling *best) {
    int last = t.kernel->axis_count - 1;
    for (t.column_axis = last; t.column_axis >= 0; t.column_axis--) {
        if (!(columns & AXIS(t.column_axis)))
            continue;
        AxisSet others = columns & ~AXIS(t.column_axis);
        t.slab_axis = slab_axis_among(&t, others);
        t.batch_axes = kernel_axes_of(t.kernel, AXIS_OUTER) | (others & ~slab_axes(&t));
        for (t.row_axis = last; t.row_axis >= -1; t.row_axis--) {
            AxisSet tiled = t.row_axis < 0 ? 0 : AXIS(t.row_axis);
            t.line_axes = rows & ~tiled;
            if (rows & tiled || rows == tiled)
                try_sizes(t, best);
        }
    }
}

bool choose_tiles(const CpuTarget *target, const Kernel *kernel, Tiling *tiling) {
    const Expr *matmul = kernel_matmul(kernel);
    const Access *first = &kernel->exprs.items[matmul->args[0]].access;
    const Access *second = &kernel->exprs.items[matmul->args[1]].access;
    if (first->dynamic >= 0 || second->dynamic >= 0)
        return false;
    Dim terms = kernel_points(kernel, kernel_axes_of(kernel, AXIS_INNER));
    Tiling t = {
        .target = target,
        .kernel = kernel,
        .dtype = matmul->dtype,
        .lanes = native_lanes(target, matmul->dtype),
        .element_bytes = dtype_bytes(matmul->dtype),
        .depth = planned_extent(terms),
        .depth_varies = dim_varies(terms),
        .left = first,
        .right = second,
        .cycles = INFINITY,
    };
    *tiling = t;
    AxisSet rows = kernel_axes_of(kernel, AXIS_ROW), columns = kernel_axes_of(kernel, AXIS_COLUMN);
    try_axes(t, rows, columns, tiling);
    t.left = second;
    t.right = first;
    try_axes(t, columns, rows, tiling);
    return isfinite(tiling->cycles);
}
