/*
 * Sorts the lookups, and adds up the gradients of equal ones in the order that the dense gradient's
 * scatter would. So a sparse update gives the same bits as a dense one.
 *
 *   ids        7  2  7          index   2  7    7
 *   gradients  a  b  c          sums    b  a+c  0
 *                               first   0  1    1
 */
#include "passes/optimizers/sparse.h"

#include "passes/optimizers/updates.h"

/* A sparse update passes over its rows about this many times as often as a dense one. */
enum { SPARSE_PASSES = 4 };

/* A scatter's index as a vector, if it is the same all across the other axes. Else NULL. */
static Value *row_numbers(Builder *b, const Value *scatter) {
    Value *index = scatter->args[1];
    View view = view_whole(index->type.shape);
    while (index->op == OP_VIEW && view_compose(value_view(index), view, &view))
        index = index->args[0];
    AxisSet others = ALL_AXES(view.shape.rank) & ~AXIS(scatter->attr.axis);
    for (int axis = 0; axis < view.shape.rank; axis++)
        if (others & AXIS(axis) && dim_may_step(view.shape.dims[axis]) &&
            !dim_equal(view.strides[axis], 0))
            return NULL;
    return ir_view(b, index, view_without_axes(view, others));
}

/* Joins the lookups of a gradient that is scatters of whole rows onto zeros. */
static bool find_lookups(Builder *b, Value *gradient, Value **ids, Value **rows) {
    int count = 0, axis = gradient->attr.axis;
    const Value *base = gradient;
    for (; base->op == OP_SCATTER; base = base->args[0], count++)
        if (base->attr.fold != FOLD_SUM || base->attr.axis != axis)
            return false;
    if (count == 0 || !value_is_constant(base, 0))
        return false;
    Value **vectors = NEW_ARRAY(builder_context(b)->arena, Value *, 2 * count),
          **parts = vectors + count;
    for (int i = count - 1; i >= 0; i--, gradient = gradient->args[0]) {
        parts[i] = gradient->args[2];
        vectors[i] = row_numbers(b, gradient);
        if (!vectors[i])
            return false;
    }
    *ids = ir_concat(b, count, vectors, 0);
    *rows = ir_concat(b, count, parts, axis);
    return true;
}

/* For each element of a sorted vector, the place of the first that equals it. */
static Value *first_of_equals(Builder *b, Value *sorted) {
    Value *places = ir_iota(b, sorted->type, 0);
    Value *before = ir_binary_number(b, OP_MAX, ir_binary_number(b, OP_SUB, places, 1), 0);
    Value *is_new = ir_binary(b, OP_NE, sorted, ir_gather(b, sorted, before, 0));
    return ir_scan(b, ir_select(b, is_new, places, ir_full(b, places->type, 0)), 0, FOLD_MAX);
}

static Value *across_rows(Builder *b, Value *vector, Shape shape, int axis) {
    View view = {.shape = shape};
    view.strides[axis] = DIM(1);
    return ir_view(b, vector, view);
}

const SparseGradient *find_sparse_gradient(Builder *b, const Value *update) {
    const Program *program = b->function->program;
    Value *gradient = update->args[1], *ids, *rows;
    if (shape_is_empty(gradient->type.shape) ||
        !ignores_zero_gradient(&program->groups.items[update->attr.group]) ||
        !find_lookups(b, gradient, &ids, &rows))
        return NULL;
    Shape shape = rows->type.shape;
    int64_t cost = SPARSE_PASSES * shape_count_hint(shape) +
                   target_of(b->function, update)->lookup_cost * shape_count_hint(ids->type.shape);
    if (cost > shape_count_hint(gradient->type.shape))
        return NULL;

    int axis = gradient->attr.axis;
    Value *order = ir_argsort(b, ids, 0, false), *sorted = ir_gather(b, ids, order, 0);
    SparseGradient *sparse = NEW(program->ctx->arena, SparseGradient);
    sparse->axis = axis;
    sparse->index = across_rows(b, sorted, shape, axis);
    sparse->first = across_rows(b, first_of_equals(b, sorted), shape, axis);
    rows = ir_gather(b, rows, across_rows(b, order, shape, axis), axis);
    sparse->sums = ir_scatter(b, ir_full(b, rows->type, 0), sparse->first, rows, axis, FOLD_SUM);
    return sparse;
}
