/* Runs what a kernel does with a matmul's sums, over a span that its tiles have just finished. */
#include "codegen/cpu/matmul.h"

static void prefetch_tile_of(const MatmulEmitter *p, const Point *corner, const Access *access,
                             int64_t rows) {
    const Tiling *t = &p->t;
    if (access->dynamic >= 0 || !dim_equal(access->index.strides[t->column_axis], 1) ||
        dim_equal(row_stride(p, access), 0) ||
        affine_axes(&access->index) & kernel_axes_of(p->kernel, AXIS_INNER))
        return;
    DType dtype = p->kernel->params.items[access->param].dtype;
    Ssa first = point_address(corner, dtype, corner->params[access->param], &access->index);
    Block tile = {{.count = (int)rows, .stride = row_stride(p, access)},
                  {.count = (int)t->panel_columns, .stride = DIM(1)}};
    prefetch_block(p->e, dtype, first, tile,
                   p->kernel->params.items[access->param].is_written ? TO_WRITE : TO_READ);
}

void prefetch_epilogue(const MatmulEmitter *p, Point corner, int64_t rows) {
    if (!p->t.prefetches_epilogue)
        return;
    Branch last = branch_begin(p->e, p->is_last, NOTHING_CARRIED);
    VEC_EACH (expr, p->kernel->exprs)
        if (expr->kind == EXPR_LOAD)
            prefetch_tile_of(p, &corner, &expr->access, rows);
    VEC_EACH (store, p->kernel->stores)
        if (!p->kernel->params.items[store->access.param].is_read)
            prefetch_tile_of(p, &corner, &store->access, rows);
    branch_end(p->e, &last);
}

static void emit_epilogue_columns(MatmulEmitter *p, Ssa sums) {
    Point *point = &p->point;
    const Expr *matmul = kernel_matmul(p->kernel);
    point_evaluate(point, NULL);
    for (Sweep sweep = sweep_in_block(p, point, p->span, p->t.column_axis);
         sweep_next(point, &sweep);) {
        Ssa column = column_in_unit(p, point);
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

static void emit_epilogue_row(MatmulEmitter *p, Ssa sums) {
    if (p->t.slab_axis < 0) {
        emit_epilogue_columns(p, sums);
        return;
    }
    point_evaluate(&p->point, NULL);
    for (Sweep sweep = sweep_in_block(p, &p->point, p->span, p->t.slab_axis);
         sweep_next(&p->point, &sweep);)
        emit_epilogue_columns(p, sums);
}

void emit_epilogue(MatmulEmitter *p, Range rows, Ssa sums) {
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
