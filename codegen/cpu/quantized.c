/*
 * Emits a matmul whose second operand is a quantized weight, which lies in panels already:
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
    PANEL = QUANTIZED_PANEL,
    PREFETCH_BYTES = 2048,
    LEAST_BLOCK_STRIPS = 4,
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
    int64_t panels; /* along the column axis */
    int64_t tile_rows, block_rows;
    Ssa spare;
} QuantizedEmitter;

/* Beside the sums: a vector of `right` for each, one of `left`, and what their format needs. */
static bool fits_registers(const QuantizedEmitter *q, int64_t rows, int64_t vectors) {
    int registers = q->p.e->target->vector_registers;
    if (q->form != QUANTIZE_INT8)
        return rows * vectors + vectors + (q->p.e->target->has_fma ? 2 : 6) <= registers;
    /* The float sums change once in a block, so half of them may wait in memory. */
    return rows * vectors * 3 / 2 + vectors + 2 <= registers;
}

static int64_t tile_columns(const QuantizedEmitter *q, int64_t rows) {
    int64_t columns = PANEL;
    while (!fits_registers(q, rows, columns / q->p.t.lanes))
        columns /= 2;
    return columns;
}

static Tile describe_tile(const QuantizedEmitter *q, int64_t rows) {
    bool is_int8 = q->form == QUANTIZE_INT8;
    Tile tile = {
        .dtype = DT_F32,
        .left_format = q->left.format,
        .right_format = is_int8 ? FORMAT_INT8 : FORMAT_BF16,
        .rows = rows,
        .columns = tile_columns(q, rows),
        .left_row_stride = DIM(narrow_row_words(&q->left)),
        .sums_row_stride = DIM(PANEL),
        .right_is_padded = true,
        .right_ahead = PREFETCH_BYTES,
        .loop_count = 1,
    };
    tile.loops[0] = narrow_tile_loop(&tile, PANEL);
    return tile;
}

static void call_tiles(const QuantizedEmitter *q, int64_t rows, Ssa first_row) {
    Emitter *e = q->p.e;
    Tile tile = describe_tile(q, rows);
    Point corner = q->p.point;
    point_bind(&corner, q->p.t.column_axis, q->p.columns.begin);
    DType stored = corner.kernel->params.items[q->values->param].dtype;
    Ssa values = point_address(&corner, stored, corner.params[q->values->param], &q->values->index);
    Ssa scales = q->scales ? point_address(&corner, DT_BF16, corner.params[q->scales->param],
                                           &q->scales->index)
                           : NULL;
    Ssa function = tile_function(e, &tile), unused = LLVMGetPoison(LLVMTypeOf(values));
    for (int64_t column = 0; column < PANEL; column += tile.columns)
        call_tile(
            e, function,
            &(TileCall){
                .left = moved(&q->p, q->p.left_copy, first_row, narrow_row_words(&q->left)),
                .right = element_after(e, DT_F32, values, column),
                .scales = scales ? element_after(e, DT_BF16, scales, column) : NULL,
                .sums = element_after(e, DT_F32, moved(&q->p, q->p.sums, first_row, PANEL), column),
                .copy = unused,
                .upcoming = {unused, unused},
                .first_extent =
                    index_of(e, ceil_div(q->left.most_terms, packed_depth_grain(q->form))),
                .resumes = LLVMBuildNot(e->builder, always(e), ""),
            });
}

/* Only the last strip of the last block can be short. */
static void emit_strips(const QuantizedEmitter *q, Ssa rows) {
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

static void emit_panel(QuantizedEmitter *q, Range rows, Ssa number) {
    MatmulEmitter *p = &q->p;
    Emitter *e = p->e;
    Ssa first = index_times(e, index_take_digit(e, &number, index_of(e, q->panels)), PANEL);
    point_bind_digits(&p->point, q->other_columns, &number);
    p->span = p->columns =
        (Range){first, index_min(e, index_plus(e, first, PANEL), index_dim(e, p->t.column_extent))};
    if (!p->kernel->may_flush)
        emit_flush_mode(e, true);
    emit_strips(q, index_subtract(e, rows.end, rows.begin));
    if (!p->kernel->may_flush)
        emit_flush_mode(e, false);
    Loop row = loop_begin(e, rows, 1, NOTHING_CARRIED);
    point_bind_digits(&p->point, q->row_axes, &(Ssa){row.index});
    emit_epilogue(p, rows, moved(p, p->sums, index_subtract(e, row.index, rows.begin), PANEL));
    loop_end(e, &row);
}

static void copy_rows(const QuantizedEmitter *q, Range rows) {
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

static void emit_units(QuantizedEmitter *q, Ssa task, Ssa tasks) {
    Emitter *e = q->p.e;
    const Kernel *kernel = q->p.kernel;
    AxisSet batch = kernel_axes_of(kernel, AXIS_OUTER);
    Ssa row_count = index_dim(e, q->rows);
    Ssa row_blocks = index_divide_up(e, row_count, index_of(e, q->block_rows));
    Ssa panels = index_dim(e, dim_mul(kernel_points(kernel, q->other_columns), q->panels));
    Ssa all_blocks = index_times(e, row_blocks, kernel_points(kernel, batch));
    Range units = share_of(e, task, tasks, index_multiply(e, all_blocks, panels), 1);
    Branch has_units = branch_begin(e, index_less(e, units.begin, units.end), NOTHING_CARRIED);
    Range blocks = {index_divide(e, units.begin, panels), index_divide_up(e, units.end, panels)};
    Loop block = loop_begin(e, blocks, 1, NOTHING_CARRIED);
    Ssa number = block.index, start = index_multiply(e, block.index, panels);
    Range rows =
        share_of(e, index_take_digit(e, &number, row_blocks), row_blocks, row_count, q->tile_rows);
    point_bind_digits(&q->p.point, batch, &number);
    copy_rows(q, rows);
    Range own = {index_subtract(e, index_max(e, units.begin, start), start),
                 index_min(e, index_subtract(e, units.end, start), panels)};
    Loop panel = loop_begin(e, own, 1, NOTHING_CARRIED);
    emit_panel(q, rows, panel.index);
    loop_end(e, &panel);
    loop_end(e, &block);
    branch_end(e, &has_units);
}

/* A block has enough rows that the weight is read at about a byte in each cycle. */
static void choose_rows(QuantizedEmitter *q) {
    const CpuTarget *target = q->p.e->target;
    q->tile_rows = MIN(MAX_TILE_ROWS, dim_max(q->rows));
    while (!fits_registers(q, q->tile_rows, target->vector_bytes == 16 ? 4 : 2))
        q->tile_rows--;
    int64_t wanted =
        (int64_t)products_per_cycle(target, q->form) * (q->form == QUANTIZE_BF16 ? 2 : 1);
    int64_t fitting = target->l2_bytes / 2 / (narrow_row_words(&q->left) * dtype_bytes(DT_F32));
    int64_t rows = MAX(MIN(wanted, fitting), LEAST_BLOCK_STRIPS * q->tile_rows);
    q->block_rows = round_up(MIN(rows, dim_max(q->rows)), q->tile_rows);
}

static CpuKernel plan_quantized_tasks(const QuantizedEmitter *q) {
    const Kernel *kernel = q->p.kernel;
    AxisSet batch = kernel_axes_of(kernel, AXIS_OUTER), all = ALL_AXES(kernel->axis_count);
    int64_t units = dim_max(kernel_points(kernel, batch | q->other_columns)) * q->panels *
                    ceil_div(dim_max(q->rows), q->block_rows);
    bool is_streamed = kernel_points_hint(kernel, all & ~q->row_axes) > STREAMED_TASK_PRODUCTS;
    int64_t products = is_streamed ? STREAMED_TASK_PRODUCTS : TASK_PRODUCTS;
    int64_t most = MAX(1, MIN(units, dim_max(kernel_points(kernel, all)) / products));
    return (CpuKernel){.task_count = 1, .most_tasks = most, .points_per_task = products};
}

CpuKernel emit_quantized_matmul(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    const Expr *matmul = kernel_matmul(kernel), *exprs = kernel->exprs.items;
    Quantization form = kernel_quantization(kernel);
    int axis = quantized_column_axis(kernel), lanes = native_lanes(e->target, DT_F32);
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    QuantizedEmitter q = {
        .p = {e, kernel, .is_last = always(e),
              .t = {.dtype = DT_F32,
                    .lanes = lanes,
                    .row_axis = -1,
                    .slab_axis = -1,
                    .depth_axis = kernel->axis_count,
                    .column_axis = axis,
                    .column_extent = kernel->axes[axis].extent}},
        .form = form,
        .values = &exprs[matmul->args[1]].access,
        .scales = form == QUANTIZE_INT8 ? &exprs[matmul->args[2]].access : NULL,
        .left = {.format = form == QUANTIZE_INT8     ? FORMAT_INT8
                           : has_bf16_dot(e->target) ? FORMAT_BF16
                                                     : FORMAT_PLAIN,
                 .rounds = kernel->rounds_operands,
                 .access = &exprs[matmul->args[0]].access,
                 .axes = inner,
                 .most_terms = kernel_points_hint(kernel, inner)},
        .row_axes = kernel_axes_of(kernel, AXIS_ROW),
        .other_columns = kernel_axes_of(kernel, AXIS_COLUMN) & ~AXIS(axis),
        .panels = ceil_div(dim_fixed(kernel->axes[axis].extent), PANEL),
    };
    q.left.order = q.values->index;
    q.left.order.offset = DIM(0);
    q.rows = kernel_points(kernel, q.row_axes);
    choose_rows(&q);
    int width = MIN(PANEL, lanes * unroll_limit(e->target, kernel, axis));
    width = power_of_two_above(width + 1) / 2;
    q.p.point = point_create(e, kernel, frame->params, (Lanes){NO_LANE_AXIS, {axis, width, width}});

    int64_t sums = q.block_rows * PANEL, copies = q.block_rows * narrow_row_words(&q.left);
    q.p.sums = frame->scratch;
    q.p.left_copy = element_after(e, DT_F32, q.p.sums, sums);
    q.spare = element_after(e, DT_F32, q.p.left_copy, copies);
    emit_units(&q, frame->task, launch_word(e, frame, offsetof(MlrtLaunchShape, task_count)));
    CpuKernel plan = plan_quantized_tasks(&q);
    plan.scratch_bytes = (sums + copies + narrow_spare_words(&q.left)) * dtype_bytes(DT_F32);
    return plan;
}
