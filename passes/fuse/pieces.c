/*
 * Merges a sum down columns into the kernel that makes or reads the same rows: a matmul, or a loop
 * that reduces along each row. The sum's inner axes become piece axes, which one block takes.
 *
 *   rows:     for i < 64, inner j < 8:          s[i] = sum(x[8*i + j])
 *   columns:  for p < 4, j < 8, inner r < 16:   t[8*p + j] = sum(x[128*p + 8*r + j])
 *   merged:   for p < 4, piece r < 16, inner j < 8:
 *                 e = x[128*p + 8*r + j];  s[16*p + r] = sum(e);  t[8*p + j] = piece sum(e)
 *
 * passes/split.c has cut the sum into pieces of a length that suits: see passes/pieces.h.
 */
#include "passes/pieces.h"

#include <stdlib.h>

#include "ir/gemm.h"
#include "passes/fuse/draft.h"

static bool is_reduction(const Kernel *kernel) {
    return kernel->kind == KERNEL_LOOP && kernel_axes_of(kernel, AXIS_INNER);
}

/* Whether every element that the passes touch lies next to its neighbour on this axis, or on it. */
static bool is_dense_along(const Kernel *kernel, int axis) {
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    bool is_dense = true;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_LOAD && affine_axes(&expr->access.index) & inner)
            is_dense &= llabs(dim_fixed(expr->access.index.strides[axis])) <= 1;
    VEC_EACH (store, kernel->stores)
        if (affine_axes(&store->access.index) & inner)
            is_dense &= llabs(dim_fixed(store->access.index.strides[axis])) <= 1;
    return is_dense;
}

static bool sums_columns(const Kernel *kernel) {
    AxisSet outer = kernel_axes_of(kernel, AXIS_OUTER);
    return is_reduction(kernel) && outer && !kernel_axes_of(kernel, AXIS_PIECE) &&
           is_dense_along(kernel, __builtin_popcount(outer) - 1) &&
           !is_dense_along(kernel, kernel->axis_count - 1);
}

static void reduce_as_pieces(Kernel *kernel) {
    for (int axis = 0; axis < kernel->axis_count; axis++)
        if (kernel->axes[axis].role == AXIS_INNER)
            kernel->axes[axis].role = AXIS_PIECE;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_REDUCE)
            expr->kind = EXPR_PIECE_REDUCE;
}

static int64_t points_with(const Kernel *kernel, AxisRole role) {
    return dim_fixed(kernel_points(kernel, kernel_axes_of(kernel, role)));
}

static bool is_piece_sum(const Kernel *kernel, int id) {
    return id >= 0 && kernel->exprs.items[id].kind == EXPR_PIECE_REDUCE;
}

/* A loop knows a piece's sums only after its last row, and then just stores them. */
static bool only_stores_piece_sums(const Kernel *kernel) {
    AxisSet piece = kernel_axes_of(kernel, AXIS_PIECE);
    VEC_EACH (expr, kernel->exprs)
        for (int i = -1; i < expr->arg_count; i++)
            if (is_piece_sum(kernel, i < 0 ? expr->access.dynamic : expr->args[i]))
                return false;
    VEC_EACH (store, kernel->stores) {
        bool is_for_each_row = (affine_axes(&store->access.index) & piece) == piece;
        if (is_piece_sum(kernel, store->value)
                ? is_for_each_row || kernel->params.items[store->access.param].is_read
                : !is_for_each_row)
            return false;
    }
    return true;
}

static const char *loop_obstacle(const Kernel *kernel) {
    int64_t sums = 0;
    for (int id = 0; id < kernel->exprs.count; id++)
        sums += is_piece_sum(kernel, id);
    if (!only_stores_piece_sums(kernel))
        return "more follows from the sums of its columns";
    if (!is_dense_along(kernel, kernel->axis_count - 1))
        return "its rows are not dense";
    if (!pieces_suit_loop(points_with(kernel, AXIS_OUTER), points_with(kernel, AXIS_INNER), sums))
        return "the pieces would be too few, or their sums too many for the registers";
    return NULL;
}

static const char *matmul_obstacle(const Draft *merged) {
    const Kernel *kernel = &merged->kernel;
    DType operands = kernel->exprs.items[kernel_matmul(kernel)->args[0]].dtype;
    if (!piece_suits_tile(points_with(kernel, AXIS_PIECE), operands, merged->target))
        return "a piece would not fill the matmul's tile";
    return epilogue_obstacle(merged, false);
}

static const char *merge_pieces(Arena *arena, const Draft *first, const Draft *second,
                                Draft *merged, Draft *spare) {
    bool is_matmul = first->kernel.kind == KERNEL_MATMUL;
    AxisSet excluded = is_matmul ? kernel_axes_of(&first->kernel, AXIS_INNER) : 0;
    if (!dim_equal(kernel_points(&first->kernel, ~excluded),
                   kernel_points(&second->kernel, ALL_AXES(MAX_AXES))))
        return "they run over different points";
    draft_assign(arena, merged, first);
    draft_assign(arena, spare, second);
    if (sums_columns(&merged->kernel))
        reduce_as_pieces(&merged->kernel);
    if (sums_columns(&spare->kernel))
        reduce_as_pieces(&spare->kernel);
    const char *obstacle = draft_append(arena, merged, spare, excluded);
    if (!obstacle)
        obstacle = is_matmul ? matmul_obstacle(merged) : loop_obstacle(&merged->kernel);
    return obstacle || !draft_races(merged) ? obstacle : "one point would read what another writes";
}

const char *draft_merge_sums(Arena *arena, const Draft *first, const Draft *second, Draft *merged,
                             Draft *spare) {
    const Kernel *a = &first->kernel, *b = &second->kernel;
    if (!first->target->reduces_pieces || first->device != second->device || !is_reduction(b))
        return "only a GPU's sums merge so late";
    if (kernel_varies(a) || kernel_varies(b))
        return is_reduction(a) && !kernel_axes_of(a, AXIS_PIECE) && !kernel_axes_of(b, AXIS_PIECE)
                   ? draft_merge(arena, first, second, merged, spare)
                   : "a size varies";
    Gemm gemm;
    if (a->kind == KERNEL_MATMUL && sums_columns(b) && !gemm_of_kernel(a, &gemm))
        return merge_pieces(arena, first, second, merged, spare);
    if (!is_reduction(a))
        return "only a generated matmul or another sum takes in a sum";
    bool has_pieces = kernel_axes_of(a, AXIS_PIECE) || kernel_axes_of(b, AXIS_PIECE);
    return has_pieces || sums_columns(a) != sums_columns(b)
               ? merge_pieces(arena, first, second, merged, spare)
               : draft_merge(arena, first, second, merged, spare);
}
