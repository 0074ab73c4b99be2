/*
 * Emits a matmul whose second operand lies in panels already: a quantized weight, or a float32 one
 * when the rows are so few that memory sets the pace.
 *
 *     for each block of rows that the task has a part of
 *         convert its rows of `left`, which then stay in L2
 *         for each of the task's panels, read from memory once and in order
 *             call the tile for each strip, over the whole depth
 *             run the epilogue over the block's sums
 *
 * A unit of work is a block of rows by one panel. All row axes count as one, since rows are copied.
 */
#include "codegen/cpu/dot.h"
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/lanes.h"
#include "codegen/cpu/matmul.h"
#include "codegen/cpu/narrow.h"

enum {
    PREFETCH_BYTES = 2048,
    LEAST_BLOCK_STRIPS = 4,
    FEW_ROWS = 3,
    STREAMS = 4,
    BURST_BYTES = 512,
    /* The products that make a task worth its cost. A large weight comes from memory, slowly. */
    TASK_PRODUCTS = 1 << 17,
    STREAMED_TASK_PRODUCTS = 1 << 15,
};

typedef struct {
    MatmulEmitter p; /* for the epilogue, which takes one row at a time */
    Quantization form;
    const Access *values, *scales;
    NarrowRows left;
    AxisSet row_axes, other_columns;
    Dim rows;
    int64_t most_rows;
    int64_t width;  /* of a panel, or of the part of one that the column axis covers */
    int64_t pitch;  /* the words between two steps of a column */
    int64_t panels; /* along the column axis */
    int64_t tile_rows, block_rows;
    bool is_large;   /* the weight, so that it may well come from memory */
    Ssa pace;        /* of the block under way */
    Ssa spare, sums; /* in scratch; the sums are those of the panel under way */
} PanelEmitter;

/* Beside the sums: a vector of `right` for each, one of `left`, and what their format needs. */
static bool fits_registers(const PanelEmitter *q, int64_t rows, int64_t vectors) {
    int registers = q->p.e->target->vector_registers;
    if (q->form != QUANTIZE_INT8)
        return rows * vectors + vectors + (q->p.e->target->has_fma ? 2 : 6) <= registers;
    /* The float sums change once in a block, so half of them may wait in memory. */
    return rows * vectors * 3 / 2 + vectors + 2 <= registers;
}

static int64_t tile_columns(const PanelEmitter *q, int64_t rows) {
    int64_t columns = q->width;
    while (!fits_registers(q, rows, columns / q->p.t.lanes))
        columns /= 2;
    return columns;
}

static int64_t step_bytes_of(const Tile *tile) {
    return dim_fixed(tile->loops[0].right_stride) * dtype_bytes(DT_F32);
}

static int64_t step_count(const PanelEmitter *q) {
    return ceil_div(q->left.most_terms, packed_depth_grain(q->form));
}

static Tile describe_tile(const PanelEmitter *q, int64_t rows) {
    static const TileFormat formats[] = {[QUANTIZE_NONE] = FORMAT_PLAIN,
                                         [QUANTIZE_BF16] = FORMAT_BF16,
                                         [QUANTIZE_INT8] = FORMAT_INT8};
    Tile tile = {
        .dtype = DT_F32,
        .left_format = q->left.format,
        .right_format = formats[q->form],
        .rows = rows,
        .columns = tile_columns(q, rows),
        .left_row_stride = DIM(narrow_row_words(&q->left)),
        .sums_row_stride = DIM(q->width),
        .right_is_padded = true,
        .can_resume = q->is_large && rows <= FEW_ROWS,
        .loop_count = 1,
    };
    tile.loops[0] = narrow_tile_loop(&tile, q->pitch);
    tile.right_ahead = rows <= FEW_ROWS ? MAX(BURST_BYTES, step_bytes_of(&tile)) : PREFETCH_BYTES;
    tile.takes_pace = rows > FEW_ROWS && q->is_large;
    return tile;
}

/* The tiles of a block share the prefetch of the next panel, with some to spare. */
static Ssa pace_for(const PanelEmitter *q, Ssa rows) {
    Emitter *e = q->p.e;
    Tile tile = describe_tile(q, q->tile_rows);
    Ssa strips = index_divide_up(e, rows, index_of(e, q->tile_rows));
    Ssa calls = index_times(e, strips, q->width / tile.columns);
    return index_min(e, index_divide_up(e, index_of(e, step_bytes_of(&tile) * 5 / 4), calls),
                     index_of(e, CACHE_LINE_BYTES));
}

static void call_tiles(const PanelEmitter *q, int64_t rows, Ssa first_row) {
    Emitter *e = q->p.e;
    Tile tile = describe_tile(q, rows);
    Point corner = q->p.point;
    point_bind(&corner, q->p.t.column_axis, q->p.columns.begin);
    DType stored = corner.kernel->params.items[q->values->param].dtype;
    Ssa values = point_address(&corner, stored, corner.params[q->values->param], &q->values->index);
    Ssa left = moved(&q->p, q->p.left_copy, first_row, narrow_row_words(&q->left));
    Ssa unused = LLVMGetPoison(LLVMTypeOf(values)), step = q->p.depth.begin;
    TileCall call = {
        .left = moved(&q->p, left, step, dim_fixed(tile.loops[0].left_stride)),
        .right = moved(&q->p, values, step, dim_fixed(tile.loops[0].right_stride)),
        .sums = moved(&q->p, q->sums, first_row, q->width),
        .copy = unused,
        .upcoming = {unused, unused},
        .pace = q->pace,
        .first_extent = index_subtract(e, q->p.depth.end, step),
        .resumes = index_compare(e, LLVMIntNE, step, 0),
    };
    if (q->scales) {
        Ssa scales =
            point_address(&corner, DT_BF16, corner.params[q->scales->param], &q->scales->index);
        call.scales = element_address(e, DT_BF16, scales, index_times(e, step, q->pitch));
    }
    int64_t calls = q->width / tile.columns;
    Ssa share = index_times(e, q->pace, step_count(q));
    Ssa strip = index_divide(e, first_row, index_of(e, q->tile_rows));
    Ssa next_panel = element_after(e, DT_U8, values, step_bytes_of(&tile) * step_count(q));
    call.upcoming[1] = element_address(e, DT_U8, next_panel,
                                       index_multiply(e, index_times(e, strip, calls), share));
    for (int64_t i = 0; i < calls; i++) {
        call_tile(e, tile_function(e, &tile), &call);
        call.upcoming[1] = element_address(e, DT_U8, call.upcoming[1], share);
        call.right = element_after(e, DT_F32, call.right, tile.columns);
        call.sums = element_after(e, DT_F32, call.sums, tile.columns);
        call.scales = call.scales ? element_after(e, DT_BF16, call.scales, tile.columns) : NULL;
    }
}

/* Only the last strip of the last block can be short. */
static void emit_strips(const PanelEmitter *q, Ssa rows) {
    Emitter *e = q->p.e;
    Ssa left_over = index_take_digit(e, &(Ssa){rows}, index_of(e, q->tile_rows));
    Range whole = {index_constant(e, 0), index_subtract(e, rows, left_over)};
    Branch any = branch_begin(e, index_less(e, whole.begin, whole.end), NOTHING_CARRIED);
    Loop strip = loop_begin(e, whole, q->tile_rows, NOTHING_CARRIED);
    call_tiles(q, q->tile_rows, strip.index);
    loop_end(e, &strip);
    branch_end(e, &any);
    for (int64_t height = 1; height < q->tile_rows; height++) {
        if (!dim_varies(q->rows) && dim_fixed(q->rows) % q->tile_rows != height)
            continue;
        Branch matches =
            branch_begin(e, index_compare(e, LLVMIntEQ, left_over, height), NOTHING_CARRIED);
        call_tiles(q, height, whole.end);
        branch_end(e, &matches);
    }
}

/* Panels `first`, `first + spacing` and so on, which are summed by turns. */
typedef struct {
    Ssa first, spacing;
    Range streams;
} Round;

static void bind_panel(PanelEmitter *q, Round round, Ssa stream) {
    MatmulEmitter *p = &q->p;
    Emitter *e = p->e;
    Ssa number = index_add(e, round.first, index_multiply(e, stream, round.spacing));
    Ssa panel = q->other_columns ? index_take_digit(e, &number, index_of(e, q->panels)) : number;
    point_bind_digits(&p->point, q->other_columns, &number);
    Ssa first = index_times(e, panel, q->width);
    p->span = p->columns = (Range){
        first, index_min(e, index_plus(e, first, q->width), index_dim(e, p->t.column_extent))};
    q->sums = moved(p, p->sums, stream, FEW_ROWS * q->width);
}

static void emit_round(PanelEmitter *q, Range rows, Round round, Ssa burst) {
    MatmulEmitter *p = &q->p;
    Emitter *e = p->e;
    Ssa steps = index_of(e, step_count(q));
    set_matmul_flush_mode(p, true);
    Loop turn = loop_begin(e, (Range){index_constant(e, 0), index_divide_up(e, steps, burst)}, 1,
                           NOTHING_CARRIED);
    p->depth.begin = index_multiply(e, turn.index, burst);
    p->depth.end = index_min(e, index_add(e, p->depth.begin, burst), steps);
    Loop stream = loop_begin(e, round.streams, 1, NOTHING_CARRIED);
    bind_panel(q, round, stream.index);
    emit_strips(q, index_subtract(e, rows.end, rows.begin));
    loop_end(e, &stream);
    loop_end(e, &turn);
    set_matmul_flush_mode(p, false);

    stream = loop_begin(e, round.streams, 1, NOTHING_CARRIED);
    bind_panel(q, round, stream.index);
    Loop row = loop_begin(e, rows, 1, NOTHING_CARRIED);
    point_bind_digits(&p->point, q->row_axes, &(Ssa){row.index});
    emit_epilogue(p, rows, moved(p, q->sums, index_subtract(e, row.index, rows.begin), q->width));
    loop_end(e, &row);
    loop_end(e, &stream);
}

static Ssa reads_streams(const PanelEmitter *q) {
    Emitter *e = q->p.e;
    return index_compare(e, LLVMIntSLE, index_dim(e, q->rows), q->is_large ? FEW_ROWS : -1);
}

/*
 * With few rows the weight is read at the pace of memory, which a core reaches only with several
 * streams at once. So those are summed by turns, a burst from each. For the panels 0 to 9:
 *
 *     round 0: 0 3 6 9      round 1: 1 4 7      round 2: 2 5 8
 */
static void emit_rounds(PanelEmitter *q, Range rows, Range panels) {
    Emitter *e = q->p.e;
    Ssa streams = reads_streams(q);
    Tile tile = describe_tile(q, 1);
    Ssa burst = emit_select(e, streams, index_of(e, ceil_div(BURST_BYTES, step_bytes_of(&tile))),
                            index_of(e, q->left.most_terms));
    Ssa count = index_subtract(e, panels.end, panels.begin);
    Ssa rounds = emit_select(e, streams, index_divide_up(e, count, index_of(e, STREAMS)), count);
    Loop loop = loop_begin(e, (Range){panels.begin, index_add(e, panels.begin, rounds)}, 1,
                           NOTHING_CARRIED);
    Range own = {index_constant(e, 0),
                 index_divide_up(e, index_subtract(e, panels.end, loop.index), rounds)};
    emit_round(q, rows, (Round){loop.index, rounds, own}, burst);
    loop_end(e, &loop);
}

static void copy_rows(const PanelEmitter *q, Range rows) {
    Emitter *e = q->p.e;
    Point point = q->p.point;
    Loop row = loop_begin(e, rows, 1, NOTHING_CARRIED);
    point_bind_digits(&point, q->row_axes, &(Ssa){row.index});
    Ssa to = moved(&q->p, q->p.left_copy, index_subtract(e, row.index, rows.begin),
                   narrow_row_words(&q->left));
    copy_narrow_row(&point, &q->left,
                    (NarrowCopy){to, q->spare, index_of(e, q->left.most_terms), NULL});
    loop_end(e, &row);
}

/* Long streams are faster. So with few rows, about one task for each thread takes all the units. */
static Range units_of_task(const PanelEmitter *q, const KernelFrame *frame, Ssa units) {
    Emitter *e = q->p.e;
    Ssa tasks = launch_word(e, frame, offsetof(MlrtLaunchShape, task_count));
    Ssa busy = launch_word(e, frame, offsetof(MlrtLaunchShape, busy_tasks));
    Ssa threads = index_divide_up(e, busy, index_of(e, 2));
    Ssa joined =
        emit_select(e, reads_streams(q), index_divide_up(e, tasks, threads), index_of(e, 1));
    Ssa task = frame->task, place = index_take_digit(e, &task, joined);
    Range own = share_of(e, task, index_divide_up(e, tasks, joined), units, 1);
    own.end = emit_select(e, index_compare(e, LLVMIntEQ, place, 0), own.end, own.begin);
    return own;
}

static void emit_units(PanelEmitter *q, const KernelFrame *frame) {
    Emitter *e = q->p.e;
    const Kernel *kernel = q->p.kernel;
    AxisSet batch = kernel_axes_of(kernel, AXIS_OUTER);
    Ssa row_count = index_dim(e, q->rows);
    Ssa row_blocks = index_divide_up(e, row_count, index_of(e, q->block_rows));
    Ssa panels = index_dim(e, dim_mul(kernel_points(kernel, q->other_columns), q->panels));
    Ssa all_blocks = index_times(e, row_blocks, kernel_points(kernel, batch));
    Range units = units_of_task(q, frame, index_multiply(e, all_blocks, panels));
    Branch has_units = branch_begin(e, index_less(e, units.begin, units.end), NOTHING_CARRIED);
    Range blocks = {index_divide(e, units.begin, panels), index_divide_up(e, units.end, panels)};
    Loop block = loop_begin(e, blocks, 1, NOTHING_CARRIED);
    Ssa number = block.index, start = index_multiply(e, block.index, panels);
    Range rows =
        share_of(e, index_take_digit(e, &number, row_blocks), row_blocks, row_count, q->tile_rows);
    point_bind_digits(&q->p.point, batch, &number);
    copy_rows(q, rows);
    q->pace = pace_for(q, index_subtract(e, rows.end, rows.begin));
    Range own = {index_subtract(e, index_max(e, units.begin, start), start),
                 index_min(e, index_subtract(e, units.end, start), panels)};
    emit_rounds(q, rows, own);
    loop_end(e, &block);
    branch_end(e, &has_units);
}

/* A block has enough rows that the weight is read at about half a byte a cycle. */
static void choose_rows(PanelEmitter *q) {
    const CpuTarget *target = q->p.e->target;
    q->tile_rows = MIN(MAX_TILE_ROWS, q->most_rows);
    while (!fits_registers(q, q->tile_rows, target->vector_bytes == 16 ? 4 : 2))
        q->tile_rows--;
    int64_t wanted = 2 * products_per_cycle(target, q->form) * (q->form == QUANTIZE_BF16 ? 2 : 1);
    int64_t fitting = target->l2_bytes / 2 / (narrow_row_words(&q->left) * dtype_bytes(DT_F32));
    int64_t rows = MAX(MIN(wanted, fitting), LEAST_BLOCK_STRIPS * q->tile_rows);
    q->block_rows = round_up(MIN(rows, q->most_rows), q->tile_rows);
}

static CpuKernel plan_panel_tasks(const PanelEmitter *q) {
    const Kernel *kernel = q->p.kernel;
    AxisSet batch = kernel_axes_of(kernel, AXIS_OUTER), all = ALL_AXES(kernel->axis_count);
    int64_t units = dim_max(kernel_points(kernel, batch | q->other_columns)) * q->panels *
                    ceil_div(q->most_rows, q->block_rows);
    int64_t products = q->is_large ? STREAMED_TASK_PRODUCTS : TASK_PRODUCTS;
    int64_t most = MAX(1, MIN(units, dim_max(kernel_points(kernel, all)) / products));
    return (CpuKernel){.task_count = 1, .most_tasks = most, .points_per_task = products};
}

static bool is_large(const Kernel *kernel) {
    return kernel_points_hint(kernel, ~kernel_axes_of(kernel, AXIS_ROW)) > STREAMED_TASK_PRODUCTS;
}

static PanelEmitter start_emitter(Emitter *e, const Kernel *kernel, int axis, int64_t pitch) {
    const Expr *matmul = kernel_matmul(kernel), *exprs = kernel->exprs.items;
    Quantization form = kernel_quantization(kernel);
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    Dim columns = kernel->axes[axis].extent;
    PanelEmitter q = {
        .p = {e, kernel, .is_last = always(e),
              .t = {.dtype = DT_F32,
                    .lanes = native_lanes(e->target, DT_F32),
                    .row_axis = -1,
                    .slab_axis = -1,
                    .depth_axis = kernel->axis_count,
                    .column_axis = axis,
                    .column_extent = columns}},
        .form = form,
        .values = &exprs[matmul->args[1]].access,
        .scales = form == QUANTIZE_INT8 ? &exprs[matmul->args[2]].access : NULL,
        .left = {.format = form == QUANTIZE_INT8                              ? FORMAT_INT8
                           : form == QUANTIZE_BF16 && has_bf16_dot(e->target) ? FORMAT_BF16
                                                                              : FORMAT_PLAIN,
                 .rounds = kernel->rounds_operands,
                 .access = &exprs[matmul->args[0]].access,
                 .axes = inner,
                 .most_terms = kernel_points_hint(kernel, inner)},
        .row_axes = kernel_axes_of(kernel, AXIS_ROW),
        .other_columns = kernel_axes_of(kernel, AXIS_COLUMN) & ~AXIS(axis),
        .width = form ? pitch : dim_fixed(columns),
        .pitch = pitch,
        .is_large = is_large(kernel),
        .panels = ceil_div(dim_fixed(columns), pitch),
    };
    for (int i = 0; i < kernel->axis_count; i++)
        if (inner & AXIS(i))
            q.left.order.strides[i] = dim_div(q.values->index.strides[i], form ? 1 : pitch);
    q.rows = kernel_points(kernel, q.row_axes);
    q.most_rows = form ? dim_max(q.rows) : FEW_ROWS;
    choose_rows(&q);
    return q;
}

static CpuKernel emit_panels(PanelEmitter *q, const KernelFrame *frame) {
    MatmulEmitter *p = &q->p;
    Emitter *e = p->e;
    int axis = p->t.column_axis, unrolled = p->t.lanes * unroll_limit(e->target, p->kernel, axis);
    int lanes = power_of_two_above(MIN(q->width, unrolled) + 1) / 2;
    p->point =
        point_create(e, p->kernel, frame->params, (Lanes){NO_LANE_AXIS, {axis, lanes, lanes}});
    int64_t sums = MAX(q->block_rows, STREAMS * FEW_ROWS) * q->width;
    int64_t copies = q->block_rows * narrow_row_words(&q->left);
    p->sums = frame->scratch;
    p->left_copy = element_after(e, DT_F32, p->sums, sums);
    q->spare = element_after(e, DT_F32, p->left_copy, copies);
    emit_units(q, frame);
    CpuKernel plan = plan_panel_tasks(q);
    plan.scratch_bytes = (sums + copies + narrow_spare_words(&q->left)) * dtype_bytes(DT_F32);
    return plan;
}

/* The column axis of a large float32 operand in panels, if the rows may be few or many; or -1. */
static int float_panel_axis(const CpuTarget *target, const Kernel *kernel, int64_t *pitch) {
    const Expr *second = &kernel->exprs.items[kernel_matmul(kernel)->args[1]];
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER), rows = kernel_axes_of(kernel, AXIS_ROW);
    Dim row_count = kernel_points(kernel, rows);
    if (second->dtype != DT_F32 || kernel->rounds_operands || !inner ||
        dim_min(row_count) > FEW_ROWS || dim_max(row_count) <= FEW_ROWS || !is_large(kernel))
        return -1;
    View view = affine_view(kernel, &second->access.index);
    View terms = view_coalesce(view_without_axes(view, ALL_AXES(kernel->axis_count) & ~inner));
    if (view_varies(view_without_axes(view, rows)) || terms.shape.rank != 1)
        return -1;
    *pitch = dim_fixed(terms.strides[0]);
    for (int axis = 0; *pitch == float_panel_width(*pitch) && axis < kernel->axis_count; axis++) {
        Dim extent = kernel->axes[axis].extent;
        if (kernel->axes[axis].role == AXIS_COLUMN && dim_equal(view.strides[axis], 1) &&
            dim_divides(extent, DIM(*pitch), NULL) &&
            dim_fixed(extent) >= native_lanes(target, DT_F32))
            return axis;
    }
    return -1;
}

/* Where a float32 matmul may have few rows or many, each call chooses its loops. */
CpuKernel emit_any_matmul(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    int64_t pitch = QUANTIZED_PANEL;
    int axis = kernel_quantization(kernel) ? quantized_column_axis(kernel)
                                           : float_panel_axis(e->target, kernel, &pitch);
    if (axis < 0)
        return emit_matmul_kernel(e, kernel, frame);
    PanelEmitter q = start_emitter(e, kernel, axis, pitch);
    if (q.form)
        return emit_panels(&q, frame);
    Ssa rows = index_dim(e, q.rows);
    Branch few = branch_begin(e, index_compare(e, LLVMIntSLE, rows, FEW_ROWS), NOTHING_CARRIED);
    CpuKernel streamed = emit_panels(&q, frame);
    branch_end(e, &few);
    Branch many = branch_begin(e, index_compare(e, LLVMIntSGT, rows, FEW_ROWS), NOTHING_CARRIED);
    CpuKernel plan = emit_matmul_kernel(e, kernel, frame);
    branch_end(e, &many);
    plan.most_tasks = MAX(plan.most_tasks, plan.task_count); /* so that it is told `busy_tasks` */
    plan.points_per_task = MIN(plan.points_per_task, streamed.points_per_task);
    plan.scratch_bytes = MAX(plan.scratch_bytes, streamed.scratch_bytes);
    return plan;
}
