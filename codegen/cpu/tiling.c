#include "codegen/cpu/tiling.h"

#include "codegen/cpu/kernels.h"
#include "codegen/cpu/lanes.h"
#include "codegen/cpu/tile.h"

#include <math.h>
#include <stdlib.h>

/* In cycles, on a core that starts two multiply-adds and two loads in each. */
enum { MULTIPLY_ADD_LATENCY = 4, TILE_CALL = 25, ROW_START = 10, STREAM_START = 50 };

enum {
    MAX_BLOCK_COLUMNS = 512,

    MAX_EPILOGUE_UNROLL = 4,
    /* Packing what has a unit stride already pays only when this many tiles then read it. */
    MIN_STRIPS_TO_COPY = 8,
    MIN_PANELS_TO_COPY = 3,
    /* How deep a block may be, when its inner points lie far apart in an operand. */
    STREAMED_DEPTH = 32,
    SCATTERED_DEPTH = 256,
    /* However much work further units repeat, a product that is worth it gets this many. */
    MIN_UNITS = 4,
};

typedef struct {
    const CpuTarget *target;
    const Kernel *kernel;
    AxisSet inner;
    int64_t depth, element_bytes;
} Product;

static int64_t stride_of(const Access *access, int axis) {
    return axis < 0 ? 0 : access->index.strides[axis];
}

static double step_cycles(int64_t rows, int64_t vectors) {
    double loads = (double)(rows + vectors) / 2, multiplies = (double)(rows * vectors) / 2;
    /* Nothing runs at its very limit: a tile that leans on two limits at once falls short of both.
     */
    return MAX(multiplies, MAX(loads, MULTIPLY_ADD_LATENCY)) + 0.1 * loads + 0.2;
}

static double panel_cycles(const Product *p, const Tiling *t, int64_t vectors) {
    int64_t tall = t->rows - (t->tile_rows - 1) * t->strips_per_line,
            short_ = t->strips_per_line - tall;
    double steps = (double)tall * step_cycles(t->tile_rows, vectors) +
                   (double)short_ * step_cycles(t->tile_rows - 1, vectors);
    return steps * (double)p->depth + (double)(t->strips_per_line * TILE_CALL + t->rows * vectors);
}

/* Vectors along the columns; and along an inner axis too, if only that has a unit stride. */
static Lanes packing_lanes(const Product *p, const Tiling *t) {
    Lanes lanes = {NO_LANE_AXIS, {t->column_axis, t->lanes, t->lanes}};
    int width = 16 / (int)p->element_bytes;
    for (int axis = 0; axis < p->kernel->axis_count; axis++)
        if (p->inner & AXIS(axis) && axis >= t->depth_axis && stride_of(t->right, axis) == 1 &&
            llabs(stride_of(t->right, t->column_axis)) > 1)
            lanes.major = (LaneAxis){axis, width, width};
    return lanes;
}

/* Of all of `right` at one point of the batch axes. */
static double packing_cycles(const Product *p, const Tiling *t) {
    Block block = lanes_block(packing_lanes(p, t), ALL_AXES(MAX_AXES), &t->right->index);
    double vectors = (double)(p->depth * ceil_div(t->columns, t->lanes));
    return vectors * (1 + load_cost(p->target, t->dtype, block) / block.major.width / 3);
}

/* For each vector of sums. */
static double epilogue_cycles(const Product *p, const Tiling *t) {
    Lanes lanes = {NO_LANE_AXIS, {t->column_axis, t->lanes, (int)MIN(t->lanes, t->columns)}};
    double instructions = 0;
    VEC_EACH (expr, p->kernel->exprs)
        if (expr->axes && !(expr->axes & p->inner))
            instructions += expr_cost(p->target, expr, lanes);
    VEC_EACH (store, p->kernel->stores) {
        Block block = lanes_block(lanes, ALL_AXES(MAX_AXES), &store->access.index);
        bool leaves_line = llabs(block.minor.stride) * p->element_bytes >= CACHE_LINE_BYTES;
        instructions += store_cost(p->target, t->dtype, block) * (leaves_line ? 2 : 1);
    }
    return instructions / 2;
}

static int64_t step_bytes(const Product *p, const Access *access) {
    return p->inner ? llabs(stride_of(access, p->kernel->axis_count - 1)) * p->element_bytes : 0;
}

/* Each step of a tile takes a new line of it, and not all of those fit in L1. */
static bool is_scattered(const Product *p, const Access *access) {
    return step_bytes(p, access) > 2 * CACHE_LINE_BYTES &&
           step_bytes(p, access) * p->depth > p->target->l1_bytes / 2;
}

static bool should_pack_right(const Product *p, const Tiling *t) {
    if (stride_of(t->right, t->column_axis) != 1)
        return true;
    int64_t step = step_bytes(p, t->right);
    bool straddles_lines =
        step % p->target->vector_bytes != 0 && t->strips >= 4 * MIN_STRIPS_TO_COPY;
    bool is_one_panel = step <= t->panel_columns * p->element_bytes;
    return t->strips >= MIN_STRIPS_TO_COPY && (t->columns < t->lanes || straddles_lines ||
                                               (is_scattered(p, t->right) && !is_one_panel));
}

static void estimate(const Product *p, Tiling *t) {
    int64_t vectors = ceil_div(t->columns, t->lanes), wide = t->panel_columns / t->lanes;
    int64_t whole_panels = t->panels - 1, lines = t->strips / t->strips_per_line;
    double line = (double)whole_panels * panel_cycles(p, t, wide) +
                  panel_cycles(p, t, vectors - whole_panels * wide) +
                  (double)(t->rows * vectors) * epilogue_cycles(p, t);
    t->cycles = line * (double)lines + (t->packs_right ? packing_cycles(p, t) : 0);
    t->cycles *= (double)kernel_points(p->kernel, t->batch_axes);
}

/* Beside the sums, the tile's shorter side stays in registers. LLVM loads four vectors at once. */
static int registers_needed(const CpuTarget *target, int rows, int vectors) {
    int operands = vectors <= rows ? vectors + 1 : rows + MIN(vectors, 4);
    return rows * vectors + operands + (target->has_fma ? 0 : 4);
}

static int most_rows(const CpuTarget *target, int vectors) {
    int rows = MAX_TILE_ROWS;
    while (rows > 1 && registers_needed(target, rows, vectors) > target->vector_registers)
        rows--;
    return rows;
}

static void try_tiles(const Product *p, Tiling t, Tiling *best) {
    const Kernel *kernel = p->kernel;
    t.rows = t.row_axis < 0 ? 1 : kernel->axes[t.row_axis].extent;
    t.columns = kernel->axes[t.column_axis].extent;
    for (int vectors = 1; vectors <= MIN(MAX_TILE_VECTORS, ceil_div(t.columns, t.lanes));
         vectors++) {
        t.strips_per_line = ceil_div(t.rows, most_rows(p->target, vectors));
        t.strips = t.strips_per_line * kernel_points(kernel, t.line_axes);
        t.tile_rows = ceil_div(t.rows, t.strips_per_line);
        t.panel_columns = (int64_t)vectors * t.lanes;
        t.panels = ceil_div(t.columns, t.panel_columns);
        t.packs_right = should_pack_right(p, &t);
        estimate(p, &t);
        /* Each vector of `right` comes from further away than an element of `left`. */
        t.cycles *= 1 + 0.1 * MIN(1.5, vectors / (double)t.tile_rows);
        if (t.cycles < best->cycles)
            *best = t;
    }
}

static void try_axes(const Product *p, Tiling t, AxisRole row_role, AxisRole column_role,
                     Tiling *best) {
    AxisSet rows = kernel_axes_of(p->kernel, row_role),
            columns = kernel_axes_of(p->kernel, column_role);
    for (t.column_axis = p->kernel->axis_count - 1; t.column_axis >= 0; t.column_axis--) {
        if (!(columns & AXIS(t.column_axis)))
            continue;
        t.batch_axes = kernel_axes_of(p->kernel, AXIS_OUTER) | (columns & ~AXIS(t.column_axis));
        for (t.row_axis = p->kernel->axis_count - 1; t.row_axis >= -1; t.row_axis--) {
            AxisSet tiled = t.row_axis < 0 ? 0 : AXIS(t.row_axis);
            t.line_axes = rows & ~tiled;
            if (rows & tiled || rows == tiled)
                try_tiles(p, t, best);
        }
    }
}

/* Too large for the caches, and hardly reused: the product goes as fast as memory gives it. */
static bool is_streamed(const Product *p, const Access *access, bool is_reused) {
    return !is_reused && step_bytes(p, access) > 16 * CACHE_LINE_BYTES &&
           step_bytes(p, access) * p->depth > 8 * p->target->l2_bytes;
}

static bool streams_left(const Product *p, const Tiling *t) {
    return is_streamed(p, t->left, t->panels >= MIN_PANELS_TO_COPY);
}

static bool streams_right(const Product *p, const Tiling *t) {
    return is_streamed(p, t->right, t->packs_right);
}

/* The inner points for which a strip of `left` stays in L1 while the panels pass. */
static int64_t deepest_strip(const Product *p, const Tiling *t) {
    int64_t depth = p->target->l1_bytes / (8 * p->element_bytes);
    if (streams_left(p, t) || streams_right(p, t))
        depth = STREAMED_DEPTH;
    else if (!t->packs_right && is_scattered(p, t->right) && t->strips < MIN_STRIPS_TO_COPY)
        depth = SCATTERED_DEPTH / 2;
    else if (is_scattered(p, t->left))
        depth = SCATTERED_DEPTH;
    else if (step_bytes(p, t->left) >= CACHE_LINE_BYTES && t->panels < MIN_PANELS_TO_COPY)
        depth =
            p->target->l1_bytes * 3 / 4 / (step_bytes(p, t->left) + t->columns * p->element_bytes);
    return MIN(depth, p->depth);
}

/* The elements of L2 that a block of `right`, or of waiting sums, may take. */
static int64_t block_room(const Product *p) {
    return p->target->l2_bytes / 2 / p->element_bytes;
}

static Tiling with_blocks(const Product *p, Tiling t, int64_t row_blocks, int64_t column_blocks) {
    t.row_blocks = MIN(row_blocks, t.strips);
    t.column_blocks = MIN(column_blocks, t.panels);
    t.block_strips = ceil_div(t.strips, t.row_blocks);
    t.block_columns = ceil_div(t.panels, t.column_blocks) * t.panel_columns;
    t.units = kernel_points(p->kernel, t.batch_axes) * t.row_blocks * t.column_blocks;
    return t;
}

/* The share of its time that a product loses to reading operands again, and to uneven units. */
static double waste_of(const Product *p, const Tiling *t) {
    double depth = (double)p->depth, rows = (double)(t->strips * t->tile_rows);
    double right = t->packs_right ? packing_cycles(p, t) + 2 * depth * (double)t->columns / t->lanes
                                  : depth * (double)t->columns / t->lanes / 4;
    double left =
        is_scattered(p, t->left)
            ? 3 * depth * (double)t->strips
            : depth * rows / t->lanes *
                  (rows * depth * (double)p->element_bytes > 8.0 * (double)p->target->l2_bytes
                       ? 2
                       : 0.5);
    double each_row_block = right + (streams_left(p, t) ? STREAM_START * depth : 0);
    double each_column_block = left + rows * ROW_START * p->kernel->stores.count +
                               (streams_right(p, t) ? STREAM_START * depth : 0);
    double repeated =
        each_row_block * (double)t->row_blocks + each_column_block * (double)t->column_blocks;
    double largest = (double)(t->block_strips * MIN(t->block_columns, t->columns));
    double unevenness =
        largest * (double)(t->row_blocks * t->column_blocks) / (double)(t->strips * t->columns);
    return repeated * (double)kernel_points(p->kernel, t->batch_axes) / t->cycles +
           (unevenness - 1) / (double)t->units;
}

/* Blocks are halved until they fit the cache, and then for more cores while that costs little. */
static void cut_into_units(const Product *p, Tiling *t) {
    int64_t depth = deepest_strip(p, t), worth = tasks_worth(t->cycles);
    int64_t widest = MIN(MAX_BLOCK_COLUMNS, block_room(p) / MIN(depth, SCATTERED_DEPTH));
    *t = with_blocks(p, *t, 1, 1);
    while (t->block_columns > MAX(widest, t->panel_columns))
        *t = with_blocks(p, *t, 1, 2 * t->column_blocks);
    while (depth < p->depth && t->block_strips > 1 &&
           t->block_strips * t->tile_rows * t->block_columns > 2 * block_room(p))
        *t = with_blocks(p, *t, 2 * t->row_blocks, t->column_blocks);
    while (t->units < worth) {
        Tiling lower = with_blocks(p, *t, 2 * t->row_blocks, t->column_blocks);
        Tiling narrower = with_blocks(p, *t, t->row_blocks, 2 * t->column_blocks);
        bool goes_lower = narrower.units == t->units ||
                          (lower.units > t->units && waste_of(p, &lower) <= waste_of(p, &narrower));
        const Tiling *next = goes_lower ? &lower : &narrower;
        double allowed = t->units < MIN_UNITS ? INFINITY : 0.08 / (double)t->units + 0.002;
        if (next->units == t->units || waste_of(p, next) - waste_of(p, t) > allowed)
            break;
        *t = *next;
    }
    t->task_count = MIN(t->units, worth);
}

static void cut_depth(const Product *p, Tiling *t) {
    const Kernel *kernel = p->kernel;
    int64_t room = block_room(p) / t->block_columns;
    int64_t limit = MAX(1, MIN(deepest_strip(p, t), room)), below = 1;
    t->depth_chunk = t->depth_block = t->depth_blocks = 1;
    t->depth_axis = kernel->axis_count;
    while (t->depth_axis > 0 && p->inner & AXIS(t->depth_axis - 1) && below <= limit) {
        int64_t extent = kernel->axes[--t->depth_axis].extent;
        int64_t chunk = ceil_div(extent, ceil_div(extent, limit / below));
        /* Packing reads several inner points at once. */
        t->depth_chunk = MIN(extent, round_up(chunk, t->packs_right || below == 1 ? 4 : 1));
        t->depth_block = below * t->depth_chunk;
        t->depth_blocks = p->depth / below / extent * ceil_div(extent, t->depth_chunk);
        below *= extent;
    }
}

/* A streamed operand is fetched a whole block ahead; another far one, two lines to the side. */
static int64_t bytes_ahead(const Product *p, const Tiling *t, const Access *access, bool streams) {
    if (streams)
        return t->depth_chunk * stride_of(access, t->depth_axis) * p->element_bytes;
    bool is_far = step_bytes(p, access) > 4 * CACHE_LINE_BYTES &&
                  step_bytes(p, access) * p->depth > p->target->l2_bytes / 2;
    return is_far ? 2 * CACHE_LINE_BYTES : 0;
}

/* Where each unit is a whole small product, it fetches the operands of the next one. */
static int64_t bytes_to_next_unit(const Product *p, const Tiling *t, const Access *access) {
    AxisSet batch = kernel_axes_of(p->kernel, AXIS_OUTER);
    int64_t bytes = kernel_points(p->kernel, affine_axes(&access->index)) * p->element_bytes;
    if (!batch || t->row_blocks * t->column_blocks * t->depth_blocks > 1 ||
        bytes < p->target->l2_bytes / 4)
        return 0;
    return stride_of(access, __builtin_popcount(batch) - 1) * p->element_bytes;
}

static void plan_operands(const Product *p, Tiling *t) {
    t->packing_lanes = packing_lanes(p, t);
    /* One prefetch in each step covers a strip only if its rows lie side by side. */
    if (stride_of(t->left, t->row_axis) == 1) {
        t->packs_left = is_scattered(p, t->left) && t->depth_block > 2 * STREAMED_DEPTH &&
                        t->panels / t->column_blocks >= MIN_PANELS_TO_COPY;
        t->left_ahead = bytes_to_next_unit(p, t, t->left);
        if (!t->left_ahead)
            t->left_ahead = bytes_ahead(p, t, t->left, streams_left(p, t));
    }
    t->right_ahead = t->packs_right ? bytes_to_next_unit(p, t, t->right)
                                    : bytes_ahead(p, t, t->right, streams_right(p, t));
}

/* Long chains of dependent instructions overlap only when the code interleaves them. */
static void plan_epilogue(const Product *p, Tiling *t) {
    int64_t results = kernel_points(p->kernel, ALL_AXES(p->kernel->axis_count) & ~p->inner);
    t->prefetches_epilogue =
        results * p->element_bytes >= p->target->l1_bytes && p->depth >= STREAMED_DEPTH;
    int64_t grain = t->panels % t->column_blocks ? t->panel_columns : t->block_columns;
    int most =
        t->lanes * MIN(MAX_EPILOGUE_UNROLL, unroll_limit(p->target, p->kernel, t->column_axis));
    t->epilogue_lanes = t->lanes;
    for (int lanes = 2 * t->lanes; lanes <= MIN(most, t->columns); lanes *= 2)
        if (t->column_blocks == 1 || grain % lanes == 0)
            t->epilogue_lanes = lanes;
}

static const Store *direct_store(const Kernel *kernel, const Tiling *t) {
    const Store *store = kernel->stores.items;
    bool is_plain = kernel->stores.count == 1 && store->access.dynamic < 0 &&
                    store->fold == FOLD_REPLACE &&
                    &kernel->exprs.items[store->value] == kernel_product(kernel);
    return is_plain && stride_of(&store->access, t->column_axis) == 1 ? store : NULL;
}

bool choose_tiling(const CpuTarget *target, const Kernel *kernel, Tiling *tiling) {
    const Expr *product = kernel_product(kernel);
    const Access *first = &kernel->exprs.items[product->args[0]].access;
    const Access *second = &kernel->exprs.items[product->args[1]].access;
    if (first->dynamic >= 0 || second->dynamic >= 0)
        return false;
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    Product p = {target, kernel, inner, kernel_points(kernel, inner), dtype_bytes(product->dtype)};
    Tiling t = {product->dtype, native_lanes(target, product->dtype), first, second,
                .cycles = INFINITY};
    *tiling = t;
    try_axes(&p, t, AXIS_ROW, AXIS_COLUMN, tiling);
    t.left = second;
    t.right = first;
    try_axes(&p, t, AXIS_COLUMN, AXIS_ROW, tiling);
    if (isinf(tiling->cycles))
        return false;
    cut_into_units(&p, tiling);
    cut_depth(&p, tiling);
    plan_operands(&p, tiling);

    plan_epilogue(&p, tiling);
    tiling->direct_store = direct_store(kernel, tiling);
    return true;
}
