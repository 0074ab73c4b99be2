#include "codegen/cuda/epilogue.h"

#include "codegen/cuda/transpose.h"
#include "ir/gemm.h"

/* The axes of the results come first, then those of a piece, and last those of the terms. */
static Kernel *with_pieces_after_columns(Arena *arena, const Kernel *matmul) {
    AxisSet piece = kernel_axes_of(matmul, AXIS_PIECE), inner = kernel_axes_of(matmul, AXIS_INNER);
    const AxisSet groups[] = {~(piece | inner), piece, inner};
    int order[MAX_AXES], count = 0;
    for (int group = 0; group < COUNT_OF(groups); group++)
        for (int axis = 0; axis < matmul->axis_count; axis++)
            if (groups[group] & AXIS(axis))
                order[count++] = axis;
    return with_axes_permuted(arena, matmul, order);
}

Kernel *epilogue_of(Arena *arena, const Kernel *matmul) {
    Kernel *loop = with_pieces_after_columns(arena, matmul);
    AxisSet inner = kernel_axes_of(loop, AXIS_INNER);
    bool has_passes = kernel_axes_of(loop, AXIS_PIECE);
    loop->kind = KERNEL_LOOP;
    loop->pass_count *= has_passes;
    loop->axis_count -= __builtin_popcount(inner);
    for (int axis = 0; axis < loop->axis_count; axis++)
        loop->axes[axis].role = loop->axes[axis].role == AXIS_PIECE ? AXIS_INNER : AXIS_OUTER;
    VEC_EACH (expr, loop->exprs) {
        expr->passes *= has_passes;
        if (expr->axes & inner)
            *expr = (Expr){EXPR_CONSTANT, expr->dtype, .access.dynamic = -1};
        else if (expr->kind == EXPR_MATMUL)
            expr->arg_count = 0;
        else if (expr->kind == EXPR_PIECE_REDUCE)
            expr->kind = EXPR_REDUCE;
    }
    VEC_EACH (store, loop->stores)
        store->pass *= has_passes;
    return loop;
}

static int add_expr(Arena *arena, Kernel *loop, Expr expr) {
    bool is_load = expr.kind == EXPR_LOAD;
    expr.access.dynamic = -1;
    expr.axes = is_load ? affine_axes(&expr.access.index) : ALL_AXES(loop->axis_count);
    VEC_PUSH(arena, loop->exprs, expr);
    return loop->exprs.count - 1;
}

static int add_cast(Arena *arena, Kernel *loop, int operand, DType dtype) {
    if (loop->exprs.items[operand].dtype == dtype)
        return operand;
    return add_expr(arena, loop,
                    (Expr){EXPR_ELEMENTWISE, dtype, OP_CAST, .arg_count = 1, .args = {operand}});
}

Kernel *bias_addition(Arena *arena, const Kernel *matmul) {
    Gemm gemm;
    gemm_of_kernel(matmul, &gemm);
    Kernel *loop = epilogue_of(arena, matmul);
    Store *store = &loop->stores.items[0];
    loop->params.items = arena_copy(arena, loop->params.items, sizeof(Param) * loop->params.count);
    loop->params.items[gemm.c.param].is_read = true;
    loop->exprs.count = loop->exprs.capacity = 0;
    Expr sum = {EXPR_ELEMENTWISE, DT_F32, OP_ADD, .arg_count = 2};
    for (int i = 0; i < 2; i++) {
        Expr load = {EXPR_LOAD, gemm.c.dtype, .access = i ? *gemm.bias : store->access};
        sum.args[i] = add_cast(arena, loop, add_expr(arena, loop, load), DT_F32);
    }
    store->value = add_cast(arena, loop, add_expr(arena, loop, sum), gemm.c.dtype);
    return loop;
}
