/*
 * Emits a matmul around its register tiles:
 *
 *     for each unit of the task
 *         for each block of the inner axes
 *             pack the unit's panels of `right`, which then stay in L2
 *             for each strip, whose part of `left` stays in L1
 *                 call the tile for each panel
 *                 after the last block, run the epilogue over the strip's sums
 */
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/lanes.h"
#include "codegen/cpu/tile.h"
#include "codegen/cpu/tiling.h"

#include <stdlib.h>

typedef struct {
    Emitter *e;
    const Kernel *kernel;
    Tiling t;
    Point point;
    Ssa packed, sums, left_copy; /* in scratch */
    Affine packed_layout;        /* within a panel */
    Ssa strips_per_line, strip_count;
    /* Of the unit. */
    Range strips, columns;
    /* Of the block of the inner axes. */
    Range depth;
    Ssa resumes, is_last;
    Ssa upcoming[2]; /* the next blocks of `left` and `right`, where they are streams */
} MatmulEmitter;

static Ssa operand_address(const MatmulEmitter *p, const Point *point, const Access *access) {
    return point_address(point, p->t.dtype, point->params[access->param], &access->index);
}

static Ssa moved(const MatmulEmitter *p, Ssa address, Ssa position, int64_t stride) {
    return element_address(p->e, p->t.dtype, address, index_times(p->e, position, stride));
}

static Dim term_count(const MatmulEmitter *p) {
    return kernel_points(p->kernel, kernel_axes_of(p->kernel, AXIS_INNER));
}

static bool may_be_empty(const MatmulEmitter *p) {
    return dim_min(term_count(p)) <= 0;
}

static void lay_out_panel(MatmulEmitter *p) {
    int64_t stride = p->t.panel_columns;
    p->packed_layout.strides[p->t.column_axis] = DIM(1);
    for (int axis = p->kernel->axis_count - 1; axis >= p->t.depth_axis; axis--) {
        p->packed_layout.strides[axis] = DIM(stride);
        stride *= dim_max(p->kernel->axes[axis].extent);
    }
}

static void pack_vector(const MatmulEmitter *p, const Point *point) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    AxisSet all = ALL_AXES(p->kernel->axis_count);
    Block from = lanes_block(point->lanes, all, &t->right->index);
    Block to = lanes_block(point->lanes, all, &p->packed_layout);
    if (!dim_varies(t->column_extent))
        from.minor.width = to.minor.width = to.minor.count = t->lanes;

    Point local = *point;
    Ssa panel = index_subtract(e, point->positions[t->column_axis], p->columns.begin);
    point_bind(&local, t->column_axis, index_take_digit(e, &panel, index_of(e, t->panel_columns)));
    if (t->depth_axis < p->kernel->axis_count)
        point_bind(&local, t->depth_axis,
                   index_subtract(e, point->positions[t->depth_axis], p->depth.begin));
    Ssa source = operand_address(p, point, t->right);
    if (t->right_ahead)
        prefetch_block(e, t->dtype, element_after(e, DT_U8, source, t->right_ahead), from);
    Ssa start = moved(p, p->packed, panel, t->depth_block * t->panel_columns);
    store_block(e, t->dtype, point_address(&local, t->dtype, start, &p->packed_layout), to,
                load_block(e, t->dtype, source, from));
}

/* Reads `right` in the order in which it lies in memory. */
static void pack_axes(const MatmulEmitter *p, Point *point, AxisSet axes) {
    if (!axes) {
        pack_vector(p, point);
        return;
    }
    const Dim *strides = p->t.right->index.strides;
    int slowest = __builtin_ctz(axes);
    for (int axis = slowest; axis < p->kernel->axis_count; axis++)
        if (axes & AXIS(axis) && llabs(dim_hint(strides[axis])) > llabs(dim_hint(strides[slowest])))
            slowest = axis;
    Sweep sweep = sweep_of(point, slowest);
    if (slowest == p->t.column_axis || slowest == p->t.depth_axis)
        sweep.range = slowest == p->t.column_axis ? p->columns : p->depth;
    while (sweep_next(point, &sweep))
        pack_axes(p, point, axes & ~AXIS(slowest));
}

static void emit_packing(const MatmulEmitter *p) {
    Point point = p->point;
    point.lanes = point.full_lanes = packing_lanes(&p->t);
    AxisSet inner = ALL_AXES(p->kernel->axis_count) & ~ALL_AXES(p->t.depth_axis);
    Ssa has_terms = may_be_empty(p) ? index_less(p->e, p->depth.begin, p->depth.end) : always(p->e);
    Branch branch = branch_begin(p->e, has_terms, NOTHING_CARRIED);
    pack_axes(p, &point, inner | AXIS(p->t.column_axis));
    branch_end(p->e, &branch);
}

static Dim row_stride(const MatmulEmitter *p, const Access *access) {
    return p->t.row_axis < 0 ? DIM(0) : access->index.strides[p->t.row_axis];
}

static bool tiles_take_sizes(const MatmulEmitter *p) {
    const Tiling *t = &p->t;
    bool varies = dim_varies(row_stride(p, t->left)) ||
                  (t->direct_store && dim_varies(row_stride(p, &t->direct_store->access)));
    for (int axis = t->depth_axis; axis < p->kernel->axis_count; axis++)
        varies |= dim_varies(t->left->index.strides[axis]) ||
                  (!t->packs_right && dim_varies(t->right->index.strides[axis]));
    return varies;
}

static Tile describe_tile(const MatmulEmitter *p, int64_t rows, int64_t columns, bool is_first) {
    const Tiling *t = &p->t;
    bool reads_copy = t->packs_left && !is_first;
    Tile tile = {
        .dtype = t->dtype,
        .rows = rows,
        .columns = t->packs_right && !t->direct_store ? round_up(columns, t->lanes) : columns,
        .left_row_stride = reads_copy ? DIM(1) : row_stride(p, t->left),
        .sums_row_stride =
            t->direct_store ? row_stride(p, &t->direct_store->access) : DIM(t->block_columns),
        .takes_sizes = tiles_take_sizes(p),
        .may_be_empty = may_be_empty(p),
        .right_is_padded = t->packs_right,
        .can_resume = t->depth_blocks > 1,
        .copies_left = t->packs_left && is_first,
        .left_ahead = reads_copy ? 0 : t->left_ahead,
        .right_ahead = t->packs_right ? 0 : t->right_ahead,
        .paces = {t->left_stream.pace, t->right_stream.pace},
        .loop_count = p->kernel->axis_count - t->depth_axis,
    };
    const Affine *right = t->packs_right ? &p->packed_layout : &t->right->index;
    for (int i = 0; i < tile.loop_count; i++) {
        int axis = t->depth_axis + i;
        int64_t extent = dim_max(p->kernel->axes[axis].extent);
        if (i == 0)
            extent = t->depth_varies || extent % t->depth_chunk ? 0 : t->depth_chunk;
        Dim copy_stride = dim_mul(dim_div(p->packed_layout.strides[axis], t->panel_columns), rows);
        tile.loops[i] = (TileLoop){
            .extent = extent,
            .left_stride = reads_copy ? copy_stride : t->left->index.strides[axis],
            .right_stride = right->strides[axis],
        };
    }
    return tile;
}

/* The heights that a strip may have, as bits. Past the square of the tile's, no new one occurs. */
static unsigned strip_heights(const Tiling *t) {
    int64_t step = dim_alignment(t->row_extent, MAX_LANES), least = MAX(dim_min(t->row_extent), 1);
    int64_t most = MIN(dim_max(t->row_extent), least + step * t->tile_rows * t->tile_rows);
    unsigned heights = 1U << t->tile_rows;
    for (int64_t rows = round_up(least, step); rows <= most; rows += step) {
        int64_t strips = ceil_div(rows, t->tile_rows);
        heights |= 1U << rows / strips | 1U << ceil_div(rows, strips);
    }
    return heights;
}

static Ssa tile_for_strip(const MatmulEmitter *p, Range rows, int64_t columns, bool is_first) {
    Emitter *e = p->e;
    Ssa function = NULL, height = index_subtract(e, rows.end, rows.begin);
    unsigned heights = strip_heights(&p->t);
    for (int64_t count = p->t.tile_rows; count > 0; count--) {
        if (!(heights >> count & 1))
            continue;
        Tile tile = describe_tile(p, count, columns, is_first);
        Ssa own = tile_function(e, &tile);
        function = function
                       ? emit_select(e, index_compare(e, LLVMIntEQ, height, count), own, function)
                       : own;
    }
    return function;
}

static Ssa tile_for_panel(const MatmulEmitter *p, Range rows, Ssa first_column) {
    const Tiling *t = &p->t;
    if (dim_varies(t->column_extent))
        return tile_for_strip(p, rows, t->panel_columns, false);
    int64_t last_start = (t->panels - 1) * t->panel_columns;
    Ssa last = tile_for_strip(p, rows, t->columns - last_start, false);
    if (t->panels == 1 || t->columns % t->panel_columns == 0)
        return last;
    Ssa is_last = index_compare(p->e, LLVMIntEQ, first_column, last_start);
    return emit_select(p->e, is_last, last, tile_for_strip(p, rows, t->panel_columns, false));
}

static void prefetch_tile_of(const MatmulEmitter *p, const Point *corner, const Access *access) {
    const Tiling *t = &p->t;
    if (access->dynamic >= 0 || !dim_equal(access->index.strides[t->column_axis], 1) ||
        dim_equal(row_stride(p, access), 0) ||
        affine_axes(&access->index) & kernel_axes_of(p->kernel, AXIS_INNER))
        return;
    DType dtype = p->kernel->params.items[access->param].dtype;
    Ssa first = point_address(corner, dtype, corner->params[access->param], &access->index);
    Block tile = {{.count = (int)t->tile_rows, .stride = row_stride(p, access)},
                  {.count = (int)t->panel_columns, .stride = DIM(1)}};
    prefetch_block(p->e, dtype, first, tile);
}

/* What the epilogue will read and write for a tile arrives while the tile is summed. */
static void prefetch_epilogue(const MatmulEmitter *p, Point corner, Ssa column) {
    if (!p->t.prefetches_epilogue)
        return;
    point_bind(&corner, p->t.column_axis, column);
    Branch last = branch_begin(p->e, p->is_last, NOTHING_CARRIED);
    VEC_EACH (expr, p->kernel->exprs)
        if (expr->kind == EXPR_LOAD)
            prefetch_tile_of(p, &corner, &expr->access);
    VEC_EACH (store, p->kernel->stores)
        if (!p->kernel->params.items[store->access.param].is_read)
            prefetch_tile_of(p, &corner, &store->access);
    branch_end(p->e, &last);
}

/* The first point of the unit and the inner block, in the line that is bound. */
static Point block_corner(const MatmulEmitter *p) {
    Point corner = p->point;
    if (p->t.depth_axis < p->kernel->axis_count)
        point_bind(&corner, p->t.depth_axis, p->depth.begin);
    point_bind(&corner, p->t.column_axis, p->columns.begin);
    return corner;
}

/* Each call takes up the prefetches where the one before has left them. */
static void call_next_tile(MatmulEmitter *p, Ssa function, TileCall call) {
    const Stream *streams[] = {&p->t.left_stream, &p->t.right_stream};
    for (int i = 0; i < 2; i++) {
        call.upcoming[i] = p->upcoming[i] ? p->upcoming[i] : LLVMGetPoison(LLVMTypeOf(call.left));
        if (p->upcoming[i])
            p->upcoming[i] =
                element_after(p->e, DT_U8, p->upcoming[i], streams[i]->pace * p->t.depth_block);
    }
    call_tile(p->e, function, &call);
}

static void start_streams(MatmulEmitter *p) {
    const Tiling *t = &p->t;
    Point corner = block_corner(p);
    if (t->row_axis >= 0 && !t->line_axes)
        point_bind(
            &corner, t->row_axis,
            share_of(p->e, p->strips.begin, p->strip_count, index_dim(p->e, t->row_extent), 1)
                .begin);
    if (t->left_stream.pace)
        p->upcoming[0] = element_after(p->e, DT_U8, operand_address(p, &corner, t->left),
                                       t->left_stream.piece_bytes);
    if (t->right_stream.pace)
        p->upcoming[1] = element_after(p->e, DT_U8, operand_address(p, &corner, t->right),
                                       t->right_stream.piece_bytes);
}

/* `sums` is where the strip has its first row, in the unit's first column. */
static void emit_tiles(MatmulEmitter *p, Range rows, Ssa sums) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Point corner = block_corner(p);
    if (t->row_axis >= 0)
        point_bind(&corner, t->row_axis, rows.begin);
    TileCall call = {
        .left = operand_address(p, &corner, t->left),
        .right = t->packs_right ? p->packed : operand_address(p, &corner, t->right),
        .sums = t->direct_store ? operand_address(p, &corner, &t->direct_store->access) : sums,
        .copy = p->left_copy,
        .first_extent = index_subtract(e, p->depth.end, p->depth.begin),
        .resumes = p->resumes,
        .sizes = tiles_take_sizes(p) ? e->dims.sizes : NULL,
    };
    Range columns = p->columns;
    if (t->packs_left) {
        prefetch_epilogue(p, corner, columns.begin);
        call_next_tile(p, tile_for_strip(p, rows, t->panel_columns, true), call);
        call.left = p->left_copy;
        columns.begin = index_plus(e, columns.begin, t->panel_columns);
    }
    Loop panel = loop_begin(e, columns, t->panel_columns, (Carried){p->upcoming, 2});
    Ssa column = index_subtract(e, panel.index, p->columns.begin);
    call.right = moved(p, call.right, column, t->packs_right ? t->depth_block : 1);
    call.sums = moved(p, call.sums, column, 1);
    prefetch_epilogue(p, corner, panel.index);
    call_next_tile(p, tile_for_panel(p, rows, panel.index), call);
    loop_end(e, &panel);
}

static void emit_epilogue_row(MatmulEmitter *p, Ssa sums) {
    Point *point = &p->point;
    const Expr *matmul = kernel_matmul(p->kernel);
    point_evaluate(point, NULL);
    for (Sweep sweep = {.axis = p->t.column_axis, .range = p->columns};
         sweep_next(point, &sweep);) {
        Ssa column = index_subtract(p->e, point->positions[sweep.axis], p->columns.begin);
        /* Rows of sums are padded to whole registers. */
        LaneAxis lanes = point->lanes.minor;
        Run run = DENSE_RUN(lanes.width, (int)MIN(lanes.width, round_up(lanes.count, p->t.lanes)));
        point_set(point, (int)(matmul - p->kernel->exprs.items),
                  load_run(p->e, p->t.dtype, moved(p, sums, column, 1), run));
        point_evaluate(point, NULL);
        VEC_EACH (store, p->kernel->stores)
            point_store(point, store);
    }
}

static void emit_epilogue(MatmulEmitter *p, Range rows, Ssa sums) {
    /* The operands vary along the inner axes, which keeps them from being evaluated. */
    AxisSet bound = p->point.bound;
    p->point.bound &= ~kernel_axes_of(p->kernel, AXIS_INNER);
    Branch last = branch_begin(p->e, p->is_last, NOTHING_CARRIED);
    point_evaluate(&p->point, NULL);
    if (p->t.row_axis < 0) {
        emit_epilogue_row(p, sums);
    } else {
        for (Sweep sweep = {.axis = p->t.row_axis, .range = rows}; sweep_next(&p->point, &sweep);) {
            Ssa row = index_subtract(p->e, p->point.positions[sweep.axis], rows.begin);
            emit_epilogue_row(p, moved(p, sums, row, p->t.block_columns));
        }
    }
    branch_end(p->e, &last);
    p->point.bound = bound;
}

/* Sums that must wait for a later block have a place for each strip; others share one. */
static int64_t strip_sums_stride(const Tiling *t) {
    return t->depth_blocks > 1 ? t->tile_rows * t->block_columns : 0;
}

static void emit_strips(MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    if (t->packs_right)
        emit_packing(p);
    start_streams(p);
    Loop strip = loop_begin(e, p->strips, 1, (Carried){p->upcoming, 2});
    Ssa line = strip.index;
    Ssa in_line = t->line_axes ? index_take_digit(e, &line, p->strips_per_line) : line;
    point_bind_digits(&p->point, t->line_axes, &line);
    Range rows = share_of(e, in_line, p->strips_per_line, index_dim(e, t->row_extent), 1);
    Ssa sums =
        moved(p, p->sums, index_subtract(e, strip.index, p->strips.begin), strip_sums_stride(t));
    /* An epilogue keeps subnormal numbers, as the same operations would in any other kernel. */
    if (!p->kernel->may_flush)
        emit_flush_mode(e, true);
    emit_tiles(p, rows, sums);
    if (!p->kernel->may_flush)
        emit_flush_mode(e, false);
    if (!t->direct_store)
        emit_epilogue(p, rows, sums);
    loop_end(e, &strip);
}

/* A matmul with no terms has one empty block, which gives its zeros. */
static void emit_depth_blocks(MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    bool has_axis = t->depth_axis < p->kernel->axis_count;
    AxisSet slower = kernel_axes_of(p->kernel, AXIS_INNER) & ALL_AXES(t->depth_axis);
    Dim length = has_axis ? p->kernel->axes[t->depth_axis].extent : DIM(1);
    Ssa extent = index_dim(e, length), one = index_constant(e, 1);
    Ssa chunks = index_divide_up(e, extent, index_of(e, t->depth_chunk));
    Ssa blocks = index_max(e, index_times(e, chunks, kernel_points(p->kernel, slower)), one);
    Loop block = loop_begin(e, (Range){index_constant(e, 0), blocks}, 1, NOTHING_CARRIED);
    p->resumes = index_compare(e, LLVMIntNE, block.index, 0);
    p->is_last = LLVMBuildICmp(e->builder, LLVMIntEQ, block.index, index_plus(e, blocks, -1), "");
    Ssa number = block.index;
    p->depth = share_of(e, index_take_digit(e, &number, chunks), chunks, extent,
                        dim_varies(length) ? depth_grain(t) : t->depth_chunk);
    if (may_be_empty(p))
        p->depth.end = index_min(e, p->depth.end, index_dim(e, term_count(p)));
    point_bind_digits(&p->point, slower, &number);
    emit_strips(p);
    loop_end(e, &block);
}

typedef struct {
    Ssa rows, columns, all;
} Blocks;

/* Blocks keep their planned size at the most, and a few tasks get one each if they can. */
static Blocks count_blocks(MatmulEmitter *p, Ssa tasks) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Dim lines = kernel_points(p->kernel, t->line_axes);
    p->strips_per_line = index_divide_up(e, index_dim(e, t->row_extent), index_of(e, t->tile_rows));
    p->strip_count = index_times(e, p->strips_per_line, lines);
    Blocks blocks = {index_of(e, t->row_blocks), index_of(e, t->column_blocks), NULL};
    if (dim_varies(t->column_extent))
        blocks.columns =
            index_divide_up(e, index_dim(e, t->column_extent), index_of(e, t->block_columns));
    Ssa others = index_times(e, blocks.columns, kernel_points(p->kernel, t->batch_axes));
    if (dim_varies(t->row_extent) || dim_varies(lines)) {
        Ssa wanted = index_divide_up(e, index_min(e, tasks, index_of(e, MIN_UNITS)), others);
        blocks.rows = index_max(e, index_min(e, wanted, p->strip_count),
                                index_divide_up(e, p->strip_count, index_of(e, t->block_strips)));
    }
    blocks.all = index_multiply(e, blocks.rows, others);
    return blocks;
}

/* Neighbouring tasks have the same rows, as they do in the kernels before and after. */
static void emit_units(MatmulEmitter *p, const KernelFrame *frame) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Ssa tasks = frame->task_count ? frame->task_count : index_of(e, t->task_count);
    Blocks blocks = count_blocks(p, tasks);
    Range units = share_of(e, frame->task, tasks, blocks.all, 1);
    Ssa has_units = frame->task_count ? index_less(e, units.begin, units.end) : always(e);
    Branch branch = branch_begin(e, has_units, NOTHING_CARRIED);
    Loop unit = loop_begin(e, units, 1, NOTHING_CARRIED);
    AxisSet batch = kernel_axes_of(p->kernel, AXIS_OUTER);
    Ssa number = unit.index;
    Ssa column_block = index_take_digit(e, &number, blocks.columns);
    point_bind_digits(&p->point, t->batch_axes & ~batch, &number);
    Ssa row_block = index_take_digit(e, &number, blocks.rows);
    point_bind_digits(&p->point, batch, &number);
    p->columns =
        share_of(e, column_block, blocks.columns, index_dim(e, t->column_extent), t->panel_columns);
    p->strips = share_of(e, row_block, blocks.rows, p->strip_count, 1);
    emit_depth_blocks(p);
    loop_end(e, &unit);
    branch_end(e, &branch);
}

/* Dot products, and matmuls that only a batch axis makes wide, do better as plain reductions. */
static bool suits_tiles(const CpuTarget *target, const Kernel *kernel, Tiling *tiling) {
    return choose_tiles(target, kernel, tiling) &&
           tiling->cycles < choose_lanes(target, kernel).cycles;
}

CpuKernel emit_matmul_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    MatmulEmitter p = {.e = e, .kernel = kernel};
    const Tiling *t = &p.t;
    if (!suits_tiles(e->target, kernel, &p.t))
        return emit_loop_kernel(e, kernel, frame);
    choose_blocks(&p.t);
    Lanes lanes = {NO_LANE_AXIS, {t->column_axis, t->epilogue_lanes, t->epilogue_lanes}};
    p.point = point_create(e, kernel, frame->params, lanes);
    lay_out_panel(&p);
    int64_t packed = t->packs_right ? t->depth_block * t->block_columns : 0;
    int64_t sums = t->direct_store ? 0
                                   : MAX(t->block_strips * strip_sums_stride(t),
                                         t->tile_rows * t->block_columns);
    p.packed = frame->scratch;
    p.sums = element_after(e, t->dtype, frame->scratch, packed);
    p.left_copy = element_after(e, t->dtype, p.sums, sums);
    int64_t left_copy = t->packs_left ? t->depth_block * t->tile_rows : 0;
    emit_units(&p, frame);
    CpuKernel result = {.task_count = t->task_count};
    if (frame->task_count) {
        AxisSet outer = ~kernel_axes_of(kernel, AXIS_INNER);
        int64_t growth =
            ceil_div(dim_max(kernel_points(kernel, outer)), kernel_points_hint(kernel, outer));
        result = plan_tasks(kernel, t->cycles, MAX(t->units * growth, MIN_UNITS));
    }
    result.scratch_bytes = (packed + sums + left_copy) * dtype_bytes(t->dtype);
    return result;
}
