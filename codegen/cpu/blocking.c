/*
 * Fits a tiled matmul to the caches and the cores: its blocks, and what it copies or prefetches.
 * For [600, 2048] x [2048, 1024] in f32, with 6 x 16 tiles, 32 KiB of L1 and 512 KiB of L2:
 *
 *   1. A block of `right` may take 3/8 of L2, 49,152 elements. At a depth of 256 that is 192
 *      columns, so the 64 panels are halved into 8 column blocks.
 *   2. Blocks are then halved for more cores, by rows or by columns, whichever wastes less: each
 *      row block packs `right` again, and each column block reads `left` again.
 *   3. The inner axis is cut last, into even chunks whose part of `right` fits that room, and whose
 *      strip of `left` stays in L1.
 *
 * Only that last cut affects a result's bits. units.c makes the others finer for many threads.
 */
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/lanes.h"
#include "codegen/cpu/tile.h"
#include "codegen/cpu/tiling.h"

#include <math.h>

enum {
    MAX_BLOCK_COLUMNS = 512,
    SLAB_BLOCK_VECTORS = 8,
    /* A block with fewer terms for each row would spend its time starting strips. */
    LEAST_ROW_TERMS = 8192,
    MAX_EPILOGUE_UNROLL = 4,
    /* Tiles take turns with the epilogue after about this many terms for each row. */
    SPAN_TERMS = 2048,
    MOST_LINES_A_TILE = 48,
    /* An operand that fewer tiles read is not worth a copy, and its loads set the pace. */
    MIN_REUSE = 3,
    /* How deep a block may be, when its inner points lie far apart in an operand. */
    STREAMED_DEPTH = 12,
    SCATTERED_DEPTH = 256,
    /* A tile with fewer steps is over before a copy or a prefetch could pay. */
    SHALLOW_DEPTH = 32,
    MOST_PLANNED_UNITS = 32,
    LONG_UNIT_CYCLES = 3000000,
};

/* The cycles that are lost to a load from beyond L2, where no other work hides it. */
enum { COLD_VECTOR = 2, COLD_STEP = 3, ROW_START = 10, STREAM_START = 200 };

static int64_t operand_bytes(const Tiling *t, const Access *operand) {
    return kernel_points_hint(t->kernel, affine_axes(&operand->index)) * t->element_bytes;
}

/* Read across long rows, and hardly reused: the matmul goes as fast as memory gives it. */
static bool is_streamed(const Tiling *t, const Access *operand) {
    bool is_reused = operand == t->left ? t->panels >= MIN_REUSE : t->packs_right;
    int64_t step = step_bytes(t, operand);
    return !t->skips_zeros && !is_reused && step > 16 * CACHE_LINE_BYTES &&
           is_beyond_caches(t->target, step * t->depth);
}

/* The elements of L2 that a block of `right` may take. The next block is on its way there too. */
static int64_t block_room(const Tiling *t) {
    return t->target->l2_bytes * 3 / 8 / t->element_bytes;
}

/* With one or two panels the rows of `left` set the pace, and come fastest when they are read
 * whole. */
static bool takes_whole_rows(const Tiling *t) {
    return !t->skips_zeros && !t->depth_varies && step_bytes(t, t->left) == t->element_bytes &&
           t->panels < MIN_REUSE && t->depth * t->columns <= block_room(t) * 2;
}

/* The inner points for which what the tiles read again and again stays in L1. */
static int64_t deepest_block(const Tiling *t) {
    int64_t l1_bytes = t->target->l1_bytes, left_step = step_bytes(t, t->left);
    int64_t depth = l1_bytes / (MAX_TILE_ROWS * t->element_bytes);
    if (t->skips_zeros)
        depth = SPARSE_DEPTH;
    else if (takes_whole_rows(t))
        depth = t->depth;
    else if (is_streamed(t, t->left) || is_streamed(t, t->right))
        depth = STREAMED_DEPTH;
    else if (!t->packs_right && is_scattered(t, t->right))
        depth = SCATTERED_DEPTH / 2;
    else if (is_scattered(t, t->left))
        depth = SCATTERED_DEPTH;
    else if (left_step >= CACHE_LINE_BYTES && t->panels < MIN_REUSE)
        depth = l1_bytes * 3 / 4 / (left_step + t->columns * t->element_bytes);
    return MAX(1, t->depth_varies ? depth : MIN(depth, t->depth));
}

static Tiling with_blocks(Tiling t, int64_t row_blocks, int64_t column_blocks) {
    t.row_blocks = MIN(row_blocks, t.strips);
    int64_t grain = MAX(t.panel_columns, t.slab_columns), grains = ceil_div(t.columns, grain);
    t.column_blocks = MIN(column_blocks, grains);
    t.block_strips = ceil_div(t.strips, t.row_blocks);
    t.block_columns = ceil_div(grains, t.column_blocks) * grain;
    t.units = kernel_points_hint(t.kernel, t.batch_axes) * t.row_blocks * t.column_blocks;
    return t;
}

/* Each block of rows reads all of `right`. */
static double row_block_cycles(const Tiling *t) {
    double vectors = (double)(t->depth * t->columns) / t->lanes;
    double cycles = t->packs_right ? packing_cycles(t) + COLD_VECTOR * vectors : vectors / 4;
    if (is_streamed(t, t->right))
        cycles = 2 * COLD_VECTOR * vectors;
    return cycles + (is_streamed(t, t->left) ? STREAM_START * (double)t->depth : 0);
}

/* Each block of columns reads all of `left`, and starts each row of the results anew. */
static double column_block_cycles(const Tiling *t) {
    int64_t rows = t->strips * t->tile_rows;
    double vectors = (double)(rows * t->depth) / t->lanes, cycles = vectors / 2;
    if (t->skips_zeros)
        cycles = SPARSE_COPY_CYCLES * vectors;
    else if (is_scattered(t, t->left))
        cycles = COLD_STEP * (double)(t->strips * t->depth);
    else if (is_beyond_caches(t->target, rows * t->depth * t->element_bytes))
        cycles = COLD_VECTOR * vectors;
    cycles += (double)(ROW_START * rows * t->kernel->stores.count);
    return cycles + (is_streamed(t, t->right) ? STREAM_START * (double)t->depth : 0);
}

/* The share of its time that a matmul loses to reading operands again, and to uneven units. */
static double waste_of(const Tiling *t) {
    double repeated = row_block_cycles(t) * (double)t->row_blocks +
                      column_block_cycles(t) * (double)t->column_blocks;
    double largest = (double)(t->block_strips * MIN(t->block_columns, t->columns));
    double mean = (double)(t->strips * t->columns) / (double)(t->row_blocks * t->column_blocks);
    return repeated * (double)kernel_points_hint(t->kernel, t->batch_axes) / t->cycles +
           (largest / mean - 1) / (double)t->units;
}

/* What twice the units may cost a machine that has no cores for them. */
static double tolerated_waste(const Tiling *t) {
    if (t->units < MIN_UNITS)
        return INFINITY;
    bool is_long = t->cycles > (double)t->units * LONG_UNIT_CYCLES;
    return 0.08 / (double)t->units + (is_long ? 0.01 : 0.002);
}

int depth_grain(const Tiling *t) {
    if (t->skips_zeros)
        return t->lanes;
    return t->packs_right ? lanes_along(packing_lanes(t), t->depth_axis) : 1;
}

static bool halve_for_cores(Tiling *t) {
    Tiling lower = with_blocks(*t, 2 * t->row_blocks, t->column_blocks);
    Tiling narrower = with_blocks(*t, t->row_blocks, 2 * t->column_blocks);
    bool goes_lower = narrower.units == t->units ||
                      (lower.units > t->units && waste_of(&lower) <= waste_of(&narrower));
    const Tiling *next = goes_lower ? &lower : &narrower;
    if (next->units == t->units || waste_of(next) - waste_of(t) > tolerated_waste(t))
        return false;
    *t = *next;
    return true;
}

static int64_t widest_block(const Tiling *t) {
    /* A stream comes fastest in long rows, and only the sums need room. */
    if (is_streamed(t, t->right))
        return MAX(t->slab_columns, block_room(t) / (t->strips * t->tile_rows));
    if (t->skips_zeros)
        return MAX_BLOCK_COLUMNS;
    if (t->slab_axis < 0)
        return MIN(MAX_BLOCK_COLUMNS, block_room(t) / MIN(deepest_block(t), SCATTERED_DEPTH));
    /* Slabs are read in place: wide blocks save no copies, and only read a large `left` less. */
    bool left_stays = t->strips * t->tile_rows * t->depth <= block_room(t);
    int64_t columns = left_stays ? 0 : MIN(SLAB_BLOCK_VECTORS * t->lanes, block_room(t) / t->depth);
    return MAX(t->slab_columns, MAX(columns, LEAST_ROW_TERMS / t->depth));
}

/* Where each group has a few channels of every pixel, all groups take some rows while those are in
 * L2. */
static void interleave_groups(Tiling *t) {
    int axis = __builtin_popcount(kernel_axes_of(t->kernel, AXIS_OUTER)) - 1;
    int64_t group_bytes = stride_of(t->left, axis) * t->element_bytes;
    int64_t row_bytes = stride_of(t->left, t->row_axis) * t->element_bytes;
    if (group_bytes <= 0 || group_bytes > CACHE_LINE_BYTES || row_bytes <= group_bytes)
        return;
    t->interleaved = AXIS(axis);
    int64_t strips = MAX(1, t->target->l2_bytes / 4 / (t->tile_rows * row_bytes));
    *t = with_blocks(*t, MAX(t->row_blocks, ceil_div(t->strips, strips)), t->column_blocks);
}

/* Blocks are halved until they fit the cache, and then for more cores while that costs little. */
static void cut_into_units(Tiling *t) {
    int64_t depth = deepest_block(t), worth = MIN(tasks_worth(t->cycles), MOST_PLANNED_UNITS);
    int64_t widest = widest_block(t);
    *t = with_blocks(*t, 1, 1);
    while (t->block_columns > MAX(widest, t->panel_columns))
        *t = with_blocks(*t, 1, 2 * t->column_blocks);
    bool sums_wait = depth < t->depth || t->skips_zeros;
    while (sums_wait && t->block_strips > 1 &&
           t->block_strips * t->tile_rows * t->block_columns > 2 * block_room(t))
        *t = with_blocks(*t, 2 * t->row_blocks, t->column_blocks);
    interleave_groups(t);
    while (t->units < worth && halve_for_cores(t))
        continue;

    /* What was not cut at the usual size should not be cut at each larger one. */
    if (dim_varies(t->column_extent) && t->column_blocks == 1)
        t->block_columns = MAX(t->block_columns,
                               round_up(MIN(dim_max(t->column_extent), widest), t->panel_columns));
    if (t->row_blocks == 1 && !t->interleaved &&
        dim_varies(kernel_points(t->kernel, ALL_AXES(MAX_AXES))))
        t->block_strips = MAX(t->block_strips, block_room(t) / (t->tile_rows * t->block_columns));
}

/*
 * Takes inner axes whole from the last one on, and the first that does not fit, or that varies, in
 * even chunks. `depth_blocks` is for the largest sizes.
 */
static void cut_depth(Tiling *t) {
    const Kernel *kernel = t->kernel;
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    int64_t limit = deepest_block(t);
    if (!takes_whole_rows(t))
        limit = MAX(1, MIN(limit, block_room(t) / t->block_columns));
    t->depth_chunk = t->depth_block = t->depth_blocks = 1;
    t->depth_axis = kernel->axis_count;
    for (int64_t below = 1; inner & ALL_AXES(t->depth_axis) && below <= limit;) {
        bool varies = dim_varies(kernel->axes[--t->depth_axis].extent);
        int64_t extent = dim_max(kernel->axes[t->depth_axis].extent);
        int64_t chunk = ceil_div(extent, ceil_div(extent, limit / below));
        t->depth_chunk = round_up(chunk, depth_grain(t));
        if (!varies)
            t->depth_chunk = MIN(extent, t->depth_chunk);
        t->depth_block = below * t->depth_chunk;
        t->depth_blocks = dim_max(kernel_points(kernel, inner & ALL_AXES(t->depth_axis))) *
                          ceil_div(extent, t->depth_chunk);
        if (varies || t->skips_zeros)
            break;
        below *= extent;
    }
}

/* A streamed operand is fetched a whole block ahead; another far one, two lines to the side. */
static int64_t bytes_ahead(const Tiling *t, const Access *operand) {
    if (is_streamed(t, operand))
        return t->depth_chunk * stride_of(operand, t->depth_axis) * t->element_bytes;
    int64_t step = step_bytes(t, operand);
    bool is_far = step > 4 * CACHE_LINE_BYTES && step * t->depth > t->target->l2_bytes / 2;
    return is_far ? 2 * CACHE_LINE_BYTES : 0;
}

/* Where each unit is a whole small matmul, it fetches the operands of the next one. */
static int64_t bytes_to_next_unit(const Tiling *t, const Access *operand) {
    AxisSet batch = kernel_axes_of(t->kernel, AXIS_OUTER);
    bool is_whole = t->row_blocks * t->column_blocks * t->depth_blocks == 1;
    if (!is_whole || operand_bytes(t, operand) < t->target->l2_bytes / 4)
        return 0;
    return stride_of(operand, __builtin_popcount(batch) - 1) * t->element_bytes;
}

/* Each piece of `elements` serves this many `tiles`. One that serves very many needs no help. */
static Stream stream_of(const Tiling *t, const Access *operand, int64_t elements, int64_t tiles) {
    int64_t bytes = elements * t->element_bytes, steps = tiles * t->depth_block;
    if (bytes < steps || operand_bytes(t, operand) < t->target->l2_bytes / 2)
        return (Stream){0};
    return (Stream){.piece_bytes = bytes, .pace = MIN(CACHE_LINE_BYTES, ceil_div(bytes, steps))};
}

/* With fewer rows than usual, fewer tiles must fetch as much of `right`. */
static Stream stream_for_any_strips(const Tiling *t, int64_t elements) {
    Stream stream = stream_of(t, t->right, elements, panels_per_block(t));
    stream.pace_of_one_strip = ceil_div(stream.piece_bytes, panels_per_block(t) * t->depth_block);
    return stream;
}

/* For a piece with gaps. A tile that asked for many lines at once would wait for them. */
static Stream gapped_stream_of(const Tiling *t, const Access *operand, Stream stream) {
    int64_t lines = stream.runs * ceil_div(stream.run_length * t->element_bytes, CACHE_LINE_BYTES);
    bool pays = operand_bytes(t, operand) > t->target->l2_bytes * 2 &&
                lines <= stream.tiles * MOST_LINES_A_TILE;
    return pays ? stream : (Stream){0};
}

/* The span of a piece that is `width` wide along `axis`, or 0 if it has wide gaps. */
static int64_t dense_span(const Tiling *t, const Access *operand, int axis, int64_t width) {
    if (t->depth == 1)
        return 0;
    if (stride_of(operand, axis) == 1) {
        int64_t span = t->depth_chunk * stride_of(operand, t->depth_axis);
        return span <= 2 * width * t->depth_block ? span : 0;
    }
    bool has_dense_rows =
        step_bytes(t, operand) == t->element_bytes && stride_of(operand, axis) == t->depth;
    return has_dense_rows && t->depth_blocks == 1 ? width * t->depth : 0;
}

/* A block of `right` as runs: its slabs, its inner points, or its columns. */
static Stream runs_of_right(const Tiling *t, int64_t tiles) {
    int64_t step = step_bytes(t, t->right) / t->element_bytes;
    Stream stream = {.tiles = tiles,
                     .runs = t->block_columns,
                     .run_length = t->depth_block,
                     .run_stride = stride_of(t->right, t->column_axis)};
    if (t->slab_axis >= 0) {
        stream.runs /= t->slab_columns;
        stream.run_length *= t->slab_columns;
        stream.run_stride = stride_of(t->right, t->slab_axis);
        return step == t->slab_columns ? stream : (Stream){0};
    }
    if (t->depth_block > t->depth_chunk || !t->packs_right || (step != 1 && stream.run_stride != 1))
        return (Stream){0};
    if (step == 1)
        return stream;
    return (Stream){
        .tiles = tiles, .runs = t->depth_block, .run_length = t->block_columns, .run_stride = step};
}

static void plan_right(Tiling *t) {
    int64_t span = dense_span(t, t->right, t->column_axis, t->block_columns);
    int64_t tiles = t->strips / t->row_blocks * panels_per_block(t);
    if (span && t->slab_axis >= 0 && t->block_columns > t->slab_columns)
        span = stride_of(t->right, t->slab_axis) == span ? t->depth_block * t->block_columns : 0;
    if (t->column_blocks * t->depth_blocks * kernel_points_hint(t->kernel, t->batch_axes) == 1)
        return;
    t->right_stream = dim_varies(all_rows(t)) ? stream_for_any_strips(t, span)
                                              : stream_of(t, t->right, span, tiles);
    if (t->right_stream.pace)
        return;
    t->right_ahead = t->packs_right ? bytes_to_next_unit(t, t->right) : bytes_ahead(t, t->right);
    if (!t->right_ahead && t->depth > 1 && t->column_blocks * t->depth_blocks > 1)
        t->right_stream = gapped_stream_of(t, t->right, runs_of_right(t, tiles));
}

static void plan_left(Tiling *t) {
    if (stride_of(t->left, t->row_axis) != 1) {
        int64_t strip = t->line_axes ? 0 : dense_span(t, t->left, t->row_axis, t->tile_rows);
        t->left_stream = stream_of(t, t->left, strip, panels_per_block(t));
        if (!strip && t->row_axis >= 0 && step_bytes(t, t->left) == t->element_bytes &&
            t->depth_block == t->depth_chunk)
            t->left_stream =
                gapped_stream_of(t, t->left,
                                 (Stream){.tiles = panels_per_block(t),
                                          .runs = t->tile_rows,
                                          .run_length = t->depth_block,
                                          .run_stride = stride_of(t->left, t->row_axis)});
        return;
    }
    /* The rows of a strip lie side by side, so one copy or prefetch in each step covers them. */
    t->packs_left = !t->kernel->rounds_operands && !dim_varies(t->column_extent) &&
                    is_scattered(t, t->left) && t->depth_block > 2 * SHALLOW_DEPTH &&
                    panels_per_block(t) >= MIN_REUSE;
    if (t->block_strips >= t->strips_per_line)
        t->left_stream = stream_of(t, t->left, dense_span(t, t->left, t->row_axis, t->rows),
                                   t->strips / t->row_blocks * panels_per_block(t));
    if (t->left_stream.pace)
        return;
    t->left_ahead = bytes_to_next_unit(t, t->left);
    if (!t->left_ahead)
        t->left_ahead = bytes_ahead(t, t->left);
}

/* Where zeros are skipped, the rows of a unit share the prefetch of one panel. */
static void plan_next_panel(Tiling *t) {
    Tiling panel = *t;
    panel.block_columns = t->panel_columns;
    int64_t rows = t->strips / t->row_blocks * t->tile_rows;
    if (operand_bytes(t, t->right) > t->target->l2_bytes / 2)
        t->right_stream = runs_of_right(&panel, rows);
}

static const Store *direct_store(const Tiling *t) {
    const Kernel *kernel = t->kernel;
    const Store *store = kernel->stores.items;
    bool is_plain = !t->skips_zeros && kernel->stores.count == 1 && store->access.dynamic < 0 &&
                    store->fold == FOLD_REPLACE &&
                    &kernel->exprs.items[store->value] == kernel_matmul(kernel);
    if (is_plain && spans_slabs(t))
        is_plain = dim_equal(store->access.index.strides[t->slab_axis], t->slab_columns);
    return is_plain && !dim_varies(t->column_extent) &&
                   stride_of(&store->access, t->column_axis) == 1
               ? store
               : NULL;
}

static void plan_epilogue(Tiling *t) {
    t->direct_store = direct_store(t);
    int64_t results = kernel_points_hint(t->kernel, ~kernel_axes_of(t->kernel, AXIS_INNER));
    int64_t bytes = results * t->element_bytes;
    t->prefetches_epilogue = bytes >= t->target->l1_bytes &&
                             t->depth >= SHALLOW_DEPTH / (bytes > t->target->l2_bytes ? 4 : 1);

    /* Each block must begin on a whole step of the epilogue. */
    bool varies = dim_varies(t->column_extent);
    int64_t grain = varies || t->panels % t->column_blocks ? t->panel_columns : t->block_columns;
    int64_t longest = t->slab_axis >= 0 ? t->slab_columns : t->columns;
    int unroll = MIN(MAX_EPILOGUE_UNROLL, unroll_limit(t->target, t->kernel, t->column_axis));
    t->epilogue_lanes = t->lanes;
    for (int lanes = 2 * t->lanes; lanes <= MIN(unroll * t->lanes, longest); lanes *= 2)
        if (t->slab_axis >= 0 || (t->column_blocks == 1 && !varies) || grain % lanes == 0)
            t->epilogue_lanes = lanes;
    t->column_grain = MAX(t->panel_columns, t->slab_columns);
    while (t->slab_axis < 0 && t->column_grain % t->epilogue_lanes)
        t->column_grain += t->panel_columns;
    t->span_columns = t->direct_store
                          ? t->block_columns
                          : round_up(ceil_div(SPAN_TERMS, t->depth_block), t->column_grain);
}

void choose_blocks(Tiling *t) {
    cut_into_units(t);
    cut_depth(t);
    if (t->skips_zeros) {
        plan_next_panel(t);
    } else {
        plan_left(t);
        plan_right(t);
    }
    plan_epilogue(t);
    t->aspect = column_block_cycles(t) / row_block_cycles(t);
}
