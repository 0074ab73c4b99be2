/*
 * Emits a matmul around its register tiles:
 *
 *     for each unit of the task
 *         for each block of the inner axes
 *             pack the unit's panels of `right`, which then stay in L2
 *             for each strip, whose part of `left` stays in L1
 *                 for each span of columns
 *                     call the tile for each panel
 *                     after the last block, run the epilogue over the span's sums
 */
#include "codegen/cpu/matmul.h"

#include "codegen/cpu/lanes.h"

/* Sums that must wait for a later block have a place for each strip; others share one. */
static int64_t strip_sums_stride(const Tiling *t) {
    return t->depth_blocks > 1 ? t->tile_rows * t->block_columns : 0;
}

static void emit_span(MatmulEmitter *p, Range rows, Ssa sums) {
    set_matmul_flush_mode(p, true);
    emit_tiles(p, rows, sums);
    set_matmul_flush_mode(p, false);
    if (!p->t.direct_store)
        emit_epilogue(p, rows, sums);
}

static void emit_spans(MatmulEmitter *p, Range rows, Ssa sums) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    p->span = p->columns;
    if (t->span_columns >= t->block_columns) {
        emit_span(p, rows, sums);
        return;
    }
    Loop span = loop_begin(e, p->columns, t->span_columns, (Carried){p->upcoming, 2});
    p->span =
        (Range){span.index, index_min(e, index_plus(e, span.index, t->span_columns), span.end)};
    /* Sums that need not wait all take the first span's place, which is in L1. */
    if (t->depth_blocks == 1)
        sums = moved(p, sums, index_subtract(e, p->columns.begin, span.index), 1);
    emit_span(p, rows, sums);
    loop_end(e, &span);
}

static void emit_strips(MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    if (t->packs_right)
        emit_packing(p);
    start_streams(p);
    Loop strip = loop_begin(e, p->strips, 1, (Carried){p->upcoming, 2});
    Ssa in_line = bind_line(p, strip.index);
    Range rows = share_of(e, in_line, p->strips_per_line, index_dim(e, t->row_extent), 1);
    Ssa sums = moved(p, p->sums, p->strip, strip_sums_stride(t));
    emit_spans(p, rows, sums);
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
    (t->skips_zeros ? emit_sparse_block : emit_strips)(p);
    loop_end(e, &block);
}

/* Neighbouring tasks have the same rows, as they do in the kernels before and after. */
static void emit_units(MatmulEmitter *p, const KernelFrame *frame, CpuKernel plan) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Blocks blocks = count_blocks(p, frame, plan);
    Range units = share_of(e, frame->task, blocks.tasks, blocks.all, 1);
    Ssa has_units = frame->task_count ? index_less(e, units.begin, units.end) : always(e);
    Branch branch = branch_begin(e, has_units, NOTHING_CARRIED);
    Loop unit = loop_begin(e, units, 1, NOTHING_CARRIED);
    AxisSet batch = kernel_axes_of(p->kernel, AXIS_OUTER) & ~t->interleaved;
    Ssa number = unit.index;
    Ssa column_block = index_take_digit(e, &number, blocks.columns);
    point_bind_digits(&p->point, t->batch_axes & ~batch, &number);
    Ssa row_block = index_take_digit(e, &number, blocks.rows);
    point_bind_digits(&p->point, batch, &number);
    p->columns =
        share_of(e, column_block, blocks.columns, index_dim(e, t->column_extent), t->column_grain);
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

/* Returns its bytes. */
static int64_t lay_out_scratch(MatmulEmitter *p, Ssa scratch) {
    const Tiling *t = &p->t;
    int64_t packed = t->packs_right ? t->depth_block * t->block_columns : 0;
    int64_t sums = t->direct_store ? 0
                                   : MAX(t->block_strips * strip_sums_stride(t),
                                         t->tile_rows * t->block_columns);
    p->packed = scratch;
    p->sums = element_after(p->e, t->dtype, scratch, packed);
    p->left_copy = element_after(p->e, t->dtype, p->sums, sums);
    int64_t left_copy = t->packs_left ? t->depth_block * t->tile_rows : 0;
    if (p->kernel->rounds_operands)
        left_copy = rounded_strip_words(p);
    return (packed + sums + left_copy) * t->element_bytes;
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
    CpuKernel result = plan_matmul_tasks(t);
    result.scratch_bytes =
        (t->skips_zeros ? lay_out_sparse_scratch : lay_out_scratch)(&p, frame->scratch);
    emit_units(&p, frame, result);
    return result;
}
