/*
 * Cuts a matmul's results into as many units as the threads of a launch need. The planned blocks
 * are halved again and again, by rows or by columns, whichever keeps nearer to `Tiling.aspect`.
 * With an aspect of 2, and 64 threads that want 128 units:
 *
 *     rows x columns      2 x 2    4 x 2    8 x 2    8 x 4    16 x 4    16 x 8
 *
 * Blocks only shrink, so their scratch has room. Each result is still one tile's sum over the same
 * chunks of the inner axes, and has the same bits.
 */
#include "codegen/cpu/matmul.h"

#include <math.h>

/* Enough to get from one unit to as many as there can be tasks. */
enum { MOST_HALVINGS = 12 };
/* An aspect is compared as a whole number of these parts. */
enum { ASPECT_PARTS = 1024 };

static int64_t most_units(const Tiling *t) {
    int64_t strips = ceil_div(dim_max(t->row_extent), t->tile_rows) *
                     dim_max(kernel_points(t->kernel, t->line_axes));
    int64_t grains = ceil_div(dim_max(t->column_extent), t->column_grain);
    return dim_max(kernel_points(t->kernel, t->batch_axes)) * strips *
           MAX(t->column_blocks, grains / least_grains(t));
}

CpuKernel plan_matmul_tasks(const Tiling *t) {
    const Kernel *kernel = t->kernel;
    AxisSet outer = ~kernel_axes_of(kernel, AXIS_INNER);
    int64_t growth =
        ceil_div(dim_max(kernel_points(kernel, outer)), kernel_points_hint(kernel, outer));
    CpuKernel plan = plan_tasks(kernel, t->cycles, most_units(t));
    if (plan.task_count > t->units || (plan.task_count > 1 && plan.points_per_task))
        plan.most_tasks = plan.task_count;
    plan.task_count = MIN(plan.task_count, t->units * growth);
    return plan;
}

static Ssa both(Emitter *e, Ssa a, Ssa b) {
    return LLVMBuildAnd(e->builder, a, b, "");
}

static Ssa doubled_if(Emitter *e, Ssa condition, Ssa count, Ssa most) {
    return count == most
               ? count
               : emit_select(e, condition, index_min(e, index_times(e, count, 2), most), count);
}

/* Until there are `wanted` blocks at each point of the batch axes, or none can be halved. */
static void halve_blocks(const MatmulEmitter *p, Blocks *blocks, Ssa wanted) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Ssa grains = index_divide_up(e, index_dim(e, t->column_extent), index_of(e, t->column_grain));
    Ssa most_columns =
        index_max(e, blocks->columns, index_divide(e, grains, index_of(e, least_grains(t))));
    Ssa counts[] = {blocks->rows, blocks->columns};
    Carried carried = {counts, most_columns == blocks->columns ? 1 : 2};
    Branch few =
        branch_begin(e, index_less(e, index_multiply(e, counts[0], counts[1]), wanted), carried);
    Loop turn = loop_begin(e, range_to(e, MOST_HALVINGS), 1, carried);
    Ssa rows = counts[0], columns = counts[1];
    int64_t aspect = llround(MIN(t->aspect, ASPECT_PARTS) * ASPECT_PARTS);
    Ssa is_tall =
        index_less(e, index_times(e, columns, aspect), index_times(e, rows, ASPECT_PARTS));
    Ssa by_columns = both(e, index_less(e, columns, most_columns),
                          emit_select(e, index_less(e, rows, p->strip_count), is_tall, always(e)));
    Ssa goes_on = index_less(e, index_multiply(e, rows, columns), wanted);
    counts[0] = doubled_if(e, both(e, goes_on, LLVMBuildNot(e->builder, by_columns, "")), rows,
                           p->strip_count);
    counts[1] = doubled_if(e, both(e, goes_on, by_columns), columns, most_columns);
    loop_end(e, &turn);
    branch_end(e, &few);
    blocks->rows = counts[0];
    blocks->columns = counts[1];
}

Blocks count_blocks(MatmulEmitter *p, const KernelFrame *frame, CpuKernel plan) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Dim lines = kernel_points(p->kernel, t->line_axes);
    Ssa batch = index_dim(e, kernel_points(p->kernel, t->batch_axes));
    p->strips_per_line = index_divide_up(e, index_dim(e, t->row_extent), index_of(e, t->tile_rows));
    p->strip_count = index_times(e, p->strips_per_line, lines);
    Blocks blocks = {index_of(e, t->row_blocks), index_of(e, t->column_blocks),
                     .tasks = task_count_of(e, frame, plan)};
    if (dim_varies(t->column_extent))
        blocks.columns =
            index_divide_up(e, index_dim(e, t->column_extent), index_of(e, t->block_columns));
    if (dim_varies(t->row_extent) || dim_varies(lines))
        blocks.rows = index_divide_up(e, p->strip_count, index_of(e, t->block_strips));
    if (plan.most_tasks) {
        blocks.tasks = launch_word(e, frame, offsetof(MlrtLaunchShape, task_count));
        Ssa busy = launch_word(e, frame, offsetof(MlrtLaunchShape, busy_tasks));
        halve_blocks(p, &blocks, index_divide_up(e, index_min(e, blocks.tasks, busy), batch));
    }
    blocks.all = index_multiply(e, index_multiply(e, blocks.rows, blocks.columns), batch);
    return blocks;
}
