/* Brings the operands of a matmul into a form that its device can read. */
#include "ir/gemm.h"
#include "passes/fuse/fuser.h"
#include "passes/precision.h"

/* From this many uses, or rows, a matmul's second operand is worth rearranging once. */
enum { MANY_MATMULS = 3, MANY_ROWS = 1024, MANY_WINDOW_ROWS = 64 };

enum { MOST_STEPS_FROM_RELU = 6 };

static bool ends_densely(View view, int first, int end) {
    while (end > first && dim_equal(view.shape.dims[end - 1], 1))
        end--;
    return end > first && dim_equal(view.strides[end - 1], 1);
}

/* A generated kernel takes any strides, but its loads coalesce only along a side's fastest axis. */
static bool is_read_in_place(const Fuser *f, const Value *matmul, View view, int middle) {
    int batch = matmul->attr.matmul.batch_rank;
    return is_blas_operand(view, batch, middle) ||
           (may_be_generated(matmul, target_of(f->function, matmul)) &&
            (ends_densely(view, batch, middle) || ends_densely(view, middle, view.shape.rank)));
}

/* The CPU's tiles want dense columns, and otherwise pack them again in each matmul and task. */
static bool is_worth_rearranging(const Fuser *f, const Value *matmul, View y) {
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    Shape x = matmul->args[0]->type.shape;
    int64_t rows = dim_hint(shape_count_between(x, batch, x.rank - inner));
    int last = y.shape.rank - 1;
    if (last < batch + inner || dim_equal(y.shape.dims[last], 1) || dim_equal(y.strides[last], 1) ||
        !view_is_injective(y))
        return false;
    View matrices;
    y.shape = shape_reduced(y.shape, ALL_AXES(batch));
    if (!view_as_matrices(y, batch, batch + inner, &matrices))
        return rows >= MANY_WINDOW_ROWS;
    return rows > 1 && (f->facts[matmul->args[1]->id].users >= MANY_MATMULS || rows >= MANY_ROWS);
}

/* A convolution's weight is transposed once, with its outputs fastest, for all three directions. */
static bool find_transposed(Fuser *f, const Value *matmul, BufferView *place) {
    Value *y = matmul->args[1], *base = y->op == OP_VIEW ? y->args[0] : y;
    ValueFacts *facts = &f->facts[base->id];
    Shape shape = base->type.shape;
    if (base == y || !facts->place || shape.rank < 3 || matmul->attr.matmul.inner_rank < 2)
        return false;
    View transposed = layout_view(layout_with_fastest(shape.rank, 0), shape);
    int middle = matmul->attr.matmul.batch_rank + matmul->attr.matmul.inner_rank;
    if (!view_compose(transposed, value_view(y), &place->view) ||
        !is_read_in_place(f, matmul, place->view, middle))
        return false;
    if (!facts->transposed) {
        BufferView copy = new_buffer_view(f, base, transposed);
        write_for_all_users(f, base, copy);
        facts->transposed = arena_copy(f->arena, &copy, sizeof copy);
    }
    place->buffer = facts->transposed->buffer;
    return true;
}

/* Whether it comes from a ReLU or its gradient, by a few steps that keep zeros. Only a hint. */
static bool is_sparse(const Value *value, int steps) {
    Value *const *args = value->args;
    if (steps-- == 0)
        return false;
    switch (value->op) {
    case OP_MAX: return value_is_constant(args[1], 0);
    case OP_SELECT:
        return value_is_constant(args[1], 0) && args[0]->op == OP_LE &&
               value_is_constant(args[0]->args[1], 0);
    case OP_VIEW:
    case OP_MIN: return is_sparse(args[0], steps);
    case OP_INSERT: return value_is_constant(args[0], 0) && is_sparse(args[1], steps);
    case OP_MUL: return is_sparse(args[0], steps) || is_sparse(args[1], steps);
    default: return false;
    }
}

BufferView emit_matmul(Fuser *f, const Value *matmul) {
    Value *x = matmul->args[0], *y = matmul->args[1];
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    BufferView first = buffer_view_of(f, x), second = buffer_view_of(f, y);
    bool has_blas = target_of(f->function, matmul)->has_blas;
    if (has_blas && !is_read_in_place(f, matmul, first.view, x->type.shape.rank - inner))
        first = store_row_major(f, x);
    if (has_blas ? !is_read_in_place(f, matmul, second.view, batch + inner) &&
                       !find_transposed(f, matmul, &second)
                 : matmul->op == OP_MATMUL && is_worth_rearranging(f, matmul, second.view))
        second = store_row_major(f, y);
    BufferView result = natural_buffer_view(f, matmul);
    const ValueFacts *facts = &f->facts[matmul->id];
    result.buffer->yields_to_reader = facts->readers == 1 && !facts->has_siblings;
    Draft *draft = draft_of_matmul(f, matmul, first, second, result);
    for (int i = 0; i < 2 && draft->target->is_host; i++)
        draft->kernel.is_sparse[i] = is_sparse(matmul->args[i], MOST_STEPS_FROM_RELU);
    schedule_draft(f, draft);
    return result;
}
