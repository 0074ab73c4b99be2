/*
 * A list that a branch or a loop of varying length appends to. Which items it has is known only at
 * run time, so it can only be stacked or concatenated.
 */
#include <string.h>

#include "frontend/evaluator/evaluator.h"
#include "frontend/tensor/storage.h"

void append_to_list(Tracer *t, Object list, Object item) {
    Sequence *items = list.kind == OBJ_LIST ? list.sequence : NULL;
    bool is_plain = !items || items->owner != t->b->function || items->is_merged ||
                    (guard_equal(items->guard, t->b->guard) && !items->item_guards.count);
    if (is_plain) {
        sequence_append(t, mutable_list(t, list), item);
        return;
    }
    if (!items->item_guards.count)
        items->whole = DIM(1);
    while (items->item_guards.count < items->count)
        VEC_PUSH(t->arena, items->item_guards, items->guard);
    VEC_PUSH(t->arena, items->item_guards, t->b->guard);
    items->whole = dim_and(items->whole, guard_condition(t->b->guard));
    sequence_append(t, items, item);
}

bool is_partial_list(Tracer *t, Object x) {
    return is_sequence(x) && x.sequence->item_guards.count &&
           !dim_equal(settled(t, x.sequence->whole), 1);
}

void require_whole(Tracer *t, Object x) {
    if (is_partial_list(t, x))
        reject(t, CODE_DATA_DEPENDENT,
               "make it one tensor first, with `torch.stack` or `torch.cat`",
               "this list was filled under a condition, or by a loop of varying length, so it can "
               "only be stacked or concatenated");
}

const Overloads *partial_list_form(const Tracer *t, const Overloads *overloads) {
    bool stacks = !strcmp(overloads->name, "torch.stack");
    if (!stacks && strcmp(overloads->name, "torch.cat") != 0 &&
        strncmp(overloads->name, "torch.concat", strlen("torch.concat")) != 0)
        return NULL;
    return library_find(t, "private", stacks ? "_stack_partial" : "_cat_partial")
        ->callable->overloads;
}

typedef struct {
    Tensor *tensor;
    Dim is_there, size;
} Piece;

/* How many pieces from this one on are a loop's turns: of one size, with `i < n` for rising `i`. */
static int count_turns(const Piece *pieces, int most) {
    int count = 1;
    while (
        count < most && dim_varies(pieces[count].is_there) &&
        dim_equal(pieces[count].size, pieces->size) &&
        dim_equal(dim_add(dim_margin(pieces[count].is_there), count), dim_margin(pieces->is_there)))
        count++;
    return count;
}

/* A loop's turns add up to its length, and not to a long sum of conditions that equals it. */
static Dim total_size(const Piece *pieces, int count) {
    Dim total = {0};
    for (int i = 0, turns; i < count; i += turns) {
        turns = dim_varies(pieces[i].is_there) ? count_turns(pieces + i, count - i) : 1;
        Dim taken = dim_smaller(dim_larger(dim_add(dim_margin(pieces[i].is_there), 1), 0), turns);
        total = dim_add(total, dim_mul(turns > 1 ? taken : pieces[i].is_there, pieces[i].size));
    }
    return total;
}

/* Those that may be there, each with the new axis if they are to be stacked. */
static int list_pieces(Tracer *t, const Sequence *list, Piece *pieces, int *axis) {
    int count = 0;
    for (int i = 0; i < list->count; i++) {
        Dim is_there = settled(t, guard_condition(list->item_guards.items[i]));
        if (!is_tensor(list->items[i]))
            fail(t, CODE_BAD_ARGUMENT, "takes tensors, not %s", describe(t, list->items[i]));
        if (dim_equal(is_there, 0))
            continue;
        Tensor *x = list->items[i].tensor;
        *axis = axis_arg(t, "dim", x->shape.rank + row_data(t));
        if (row_data(t))
            x = tensor_alias(t, x, view_with_axis(x->view, *axis, DIM(1), DIM(0)));
        if (x->shape.rank == 0 || (count && x->shape.rank != pieces->tensor->shape.rank))
            fail(t, CODE_SHAPE_MISMATCH, "takes tensors of one rank, and at least one dimension");
        pieces[count++] = (Piece){x, is_there, x->shape.dims[*axis]};
    }
    return count;
}

static Object join_pieces(Tracer *t) {
    const Sequence *list = arg(t, "tensors").sequence;
    Piece *pieces = NEW_ARRAY(t->arena, Piece, list->count);
    int axis = 0, count = list_pieces(t, list, pieces, &axis);
    Dim any = {0};
    for (int i = 0; i < count; i++)
        any = dim_or(any, pieces[i].is_there);
    if (!count || !expect_condition(t, any, "the list to be joined has no tensor"))
        fail(t, CODE_BAD_ARGUMENT, "takes at least one tensor");
    Shape shape = pieces->tensor->shape;
    shape.dims[axis] = total_size(pieces, count);
    ScalarType dtype = result_type(list->count, list->items);
    check_shape(t, shape);
    Tensor *result = tensor_of_type(
        t, ir_full(t->b, (Type){real_type(dtype), stored_shape(shape, dtype)}, 0), dtype);
    Dim start = {0};
    for (int i = 0; i < count; i++) {
        if (i > 0) /* where a piece is there only if the one before is, nothing has to be counted */
            start = dim_implies(pieces[i].is_there, pieces[i - 1].is_there)
                        ? dim_add(start, pieces[i - 1].size)
                        : total_size(pieces, i);
        Guard guard = exchange_guard(t, guard_and(t->b->guard, pieces[i].is_there));
        Tensor *part =
            tensor_alias(t, result, view_slice(result->view, axis, start, pieces[i].size, 1));
        if (!expect_shape(t, pieces[i].tensor->shape, part->shape))
            fail(t, CODE_SHAPE_MISMATCH, "cannot join shapes %s and %s",
                 shape_text(t->arena, pieces->tensor->shape),
                 shape_text(t->arena, pieces[i].tensor->shape));
        tensor_write(t, part,
                     read_operand(t, TENSOR(tensor_in_shape(t, pieces[i].tensor, part->shape)),
                                  dtype, part->shape));
        t->b->guard = guard;
    }
    return TENSOR(result);
}

const Operation partial_list_operations[] = {
    {"_cat_partial(tensors, dim: int = 0)", INTERNAL, join_pieces, false},
    {"_stack_partial(tensors, dim: int = 0)", INTERNAL, join_pieces, true},
    {0},
};
