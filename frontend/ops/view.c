/* Operations that give another view of their argument's storage. */
#include "frontend/ops/support.h"

static Object alias(Tracer *t, const Tensor *x, View view) {
    check_shape(t, view.shape);
    return TENSOR(tensor_alias(t, x, view));
}

static int existing_axis(Tracer *t, const Tensor *x, const char *name) {
    if (x->shape.rank == 0)
        fail(t, CODE_SHAPE_MISMATCH, "takes a tensor with at least one dimension, not a scalar");
    return axis_arg(t, name, x->shape.rank);
}

/* The shape asked for, with its -1 worked out. */
static Shape resolve_shape(Tracer *t, const Tensor *x, Shape wanted) {
    Shape shape = wanted;
    int open_axis = -1;
    for (int i = 0; i < shape.rank; i++) {
        shape.dims[i] = natural_size(t, shape.dims[i]);
        if (dim_min(shape.dims[i]) >= 0)
            continue;
        if (!dim_equal(shape.dims[i], -1) || open_axis >= 0)
            fail(t, CODE_BAD_ARGUMENT, "takes sizes of 0 or more and at most one -1, not %s",
                 text_of(t, wanted));
        shape.dims[open_axis = i] = DIM(1);
    }
    check_shape(t, shape);
    Dim known = shape_count(shape), count = shape_count(x->shape);
    if (open_axis >= 0)
        shape.dims[open_axis] = dim_div(count, known);
    if ((open_axis >= 0 && dim_equal(known, 0)) || !expect_equal(t, shape_count(shape), count))
        fail(t, CODE_SHAPE_MISMATCH, "cannot arrange the %s elements of shape %s as %s",
             dim_text(t->arena, count), text_of(t, x->shape), text_of(t, wanted));
    return shape;
}

static Object view(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Shape shape = resolve_shape(t, x, ints_arg(t, "size"));
    if (!dim_equal(shape_count(shape), shape_count(x->shape))) /* equal only by a check */
        return TENSOR(tensor_reshape_or_link(t, x, shape));
    if (!view_reshape(x->view, shape, &(View){0})) {
        Diagnostic *error =
            trace_error(t, CODE_SHAPE_MISMATCH,
                        "cannot see this tensor of shape %s as %s: it is not contiguous",
                        text_of(t, x->shape), text_of(t, shape));
        add_help(t->ctx, error, "use `.reshape(...)`, which copies where it has to");
        abandon(t);
    }
    return TENSOR(tensor_reshape(t, x, shape));
}

static Object view_as_dtype(Tracer *t) {
    Object x = arg(t, "input");
    if (dtype_arg(t, "dtype", DT_UNSET) != x.tensor->dtype)
        fail(t, CODE_UNSUPPORTED, "cannot read a tensor's bytes as another dtype");
    return x;
}

static Object reshape(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    return TENSOR(tensor_reshape_or_link(t, x, resolve_shape(t, x, ints_arg(t, "shape"))));
}

static Object flatten(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rank = x->shape.rank;
    int first = axis_arg(t, "start_dim", rank), last = axis_arg(t, "end_dim", rank);
    if (first > last)
        fail(t, CODE_BAD_ARGUMENT, "cannot start at dim %d and end at dim %d", first, last);
    if (first == last && rank > 0)
        return TENSOR(x);
    AxisSet joined = ALL_AXES(last + 1) & ~ALL_AXES(first);
    Dim size = shape_count(shape_remove(x->shape, ~joined));
    return TENSOR(
        tensor_reshape_or_link(t, x, shape_insert(shape_remove(x->shape, joined), first, size)));
}

static Object permute(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Shape dims = ints_arg(t, "dims");
    int order[MAX_RANK];
    AxisSet seen = 0;
    for (int i = 0; i < dims.rank; i++) {
        order[i] = wrap_axis(t, dim_fixed(dims.dims[i]), x->shape.rank);
        seen |= AXIS(order[i]);
    }
    if (dims.rank != x->shape.rank || seen != ALL_AXES(dims.rank))
        fail(t, CODE_SHAPE_MISMATCH, "takes each dim of shape %s once, not %s",
             text_of(t, x->shape), text_of(t, dims));
    return alias(t, x, view_permute(x->view, order));
}

static Object transpose(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rank = x->shape.rank, order[MAX_RANK];
    int first = wrap_axis(t, arg_at(t, 1).integer, rank);
    int second = wrap_axis(t, arg_at(t, 2).integer, rank);
    for (int i = 0; i < rank; i++)
        order[i] = i == first ? second : i == second ? first : i;
    return alias(t, x, view_permute(x->view, order));
}

static Object squeeze(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    bool has_none = has_arg(t, "dim") && sequence_arg(t, "dim")->count == 0;
    AxisSet axes = has_none ? 0 : axes_arg(t, "dim", x->shape.rank);
    for (int i = 0; i < x->shape.rank; i++)
        if (axes & AXIS(i) &&
            !decide(t, dim_eq(x->shape.dims[i], DIM(1)), "the rank of the result"))
            axes &= ~AXIS(i);
    return alias(t, x, view_without_axes(x->view, axes));
}

static Object squeeze_several(Tracer *t) {
    return invoke(t, "torch.squeeze", OBJECTS(arg(t, "input"), arg(t, "dims")));
}

static Object unsqueeze(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rank = x->shape.rank, axis = axis_arg(t, "dim", rank + 1);
    Dim stride = axis < rank ? dim_mul(x->shape.dims[axis], x->view.strides[axis])
                             : DIM(1 + is_complex_type(x->dtype));
    return alias(t, x, view_with_axis(x->view, axis, DIM(1), stride));
}

static Object expand(Tracer *t) {
    Shape wanted = ints_arg(t, "size"), shape = wanted;
    Tensor *given = tensor_arg(t, "input"), *x = tensor_for_broadcast(t, given, wanted);
    if (x != given)
        tensor_link(t, x, given);
    int added = shape.rank - x->shape.rank;
    View view = x->view;
    bool fits = added >= 0;
    for (int i = 0; fits && i < shape.rank; i++) {
        Dim size = i < added ? DIM(1) : x->shape.dims[i - added];
        shape.dims[i] =
            dim_equal(shape.dims[i], -1) && i >= added ? size : natural_size(t, shape.dims[i]);
        fits =
            dim_equal(size, 1) ? dim_min(shape.dims[i]) >= 0 : expect_equal(t, size, shape.dims[i]);
        if (!dim_equal(size, 1))
            view.shape.dims[i - added] = shape.dims[i];
    }
    if (!fits)
        fail(t, CODE_SHAPE_MISMATCH, "cannot expand shape %s to %s", text_of(t, x->shape),
             text_of(t, wanted));
    return alias(t, x, view_broadcast(view, shape));
}

static Object narrow(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int axis = existing_axis(t, x, "dim");
    Dim size = x->shape.dims[axis], given = size_arg(t, "start");
    Dim start = from_front(given, size), length = natural_size(t, size_arg(t, "length"));
    if (dim_min(length) < 0 || !expect_le(t, 0, start) ||
        !expect_le(t, length, dim_sub(size, start)))
        fail(t, CODE_INDEX_OUT_OF_RANGE,
             "cannot take %s elements from index %s in dim %d of shape %s",
             dim_text(t->arena, length), dim_text(t->arena, given), axis, text_of(t, x->shape));
    return alias(t, x, view_slice(x->view, axis, start, length, 1));
}

static Object slice_at(Tracer *t, const Tensor *x, int axis, Dim index) {
    return alias(t, x, view_without_axes(view_slice(x->view, axis, index, DIM(1), 1), AXIS(axis)));
}

static Object select_slice(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int axis = existing_axis(t, x, "dim");
    Dim size = x->shape.dims[axis], index = size_arg(t, "index");
    if (!expect_le(t, dim_neg(size), index) || !expect_lt(t, index, size))
        fail(t, CODE_INDEX_OUT_OF_RANGE, "finds no index %s in dim %d of shape %s",
             dim_text(t->arena, index), axis, text_of(t, x->shape));
    return slice_at(t, x, axis, from_front(index, size));
}

static Object unbind(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int axis = existing_axis(t, x, "dim");
    Object slices = new_tuple(t, fixed_count(t, x->shape.dims[axis]), NULL);
    for (int i = 0; i < slices.sequence->count; i++)
        slices.sequence->items[i] = slice_at(t, x, axis, DIM(i));
    return slices;
}

static Object unfold(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rank = x->shape.rank, axis = axis_arg(t, "dimension", rank);
    Dim length = rank ? x->shape.dims[axis] : DIM(1), size = natural_size(t, size_arg(t, "size"));
    Dim step = size_arg(t, "step");
    if (!expect_le(t, 1, step))
        fail(t, CODE_BAD_ARGUMENT, "takes a step of 1 or more, not %s", dim_text(t->arena, step));
    if (dim_min(size) < 0 || !expect_le(t, size, length))
        fail(t, CODE_SHAPE_MISMATCH, "cannot fit a window of %s in dim %d of shape %s",
             dim_text(t->arena, size), axis, text_of(t, x->shape));
    Dim count = dim_larger(dim_add(dim_div(dim_sub(length, size), step), 1), 0);
    View starts = rank ? view_slice(x->view, axis, DIM(0), count, 1) : x->view;
    if (rank && dim_may_step(count))
        starts.strides[axis] = dim_mul(starts.strides[axis], dim_larger(step, 1));
    return alias(t, x, view_with_axis(starts, rank, size, x->view.strides[axis]));
}

static Object diagonal(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rows = existing_axis(t, x, "dim1"), columns = existing_axis(t, x, "dim2");
    if (rows == columns)
        fail(t, CODE_BAD_ARGUMENT, "takes two different dims, not dim %d twice", rows);
    Dim height = x->shape.dims[rows], width = x->shape.dims[columns];
    Dim offset = dim_larger(dim_neg(height), dim_smaller(size_arg(t, "offset"), width));
    Dim first_row = dim_larger(dim_neg(offset), 0), first_column = dim_larger(offset, 0);
    Dim size = dim_larger(dim_smaller(dim_sub(height, first_row), dim_sub(width, first_column)), 0);
    View square = view_slice(x->view, rows, first_row, size, 1);
    square = view_slice(square, columns, first_column, size, 1);
    View rest = view_without_axes(square, AXIS(rows) | AXIS(columns));
    Dim stride = dim_add(square.strides[rows], square.strides[columns]);
    return alias(t, x, view_with_axis(rest, rest.shape.rank, size, stride));
}

/* Strides count the storage's elements, so the tensor has to be all that they can reach. */
static Object as_strided(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Shape strides = ints_arg(t, "stride");
    View result = {.shape = shape_arg(t, "size")};
    if (strides.rank != result.shape.rank)
        fail(t, CODE_BAD_ARGUMENT, "takes a stride for each size, not %s", text_of(t, strides));
    result.offset = has_arg(t, "storage_offset") ? size_arg(t, "storage_offset") : x->view.offset;
    bool fits = expect_le(t, x->view.offset, result.offset);
    Dim last = dim_sub(result.offset, x->view.offset);
    for (int i = 0; i < strides.rank && fits; i++) {
        Dim size = result.shape.dims[i], stride = dim_may_step(size) ? strides.dims[i] : DIM(0);
        fits = dim_min(stride) >= 0 &&
               dim_max(stride) <= 4 * MAX_TENSOR_ELEMENTS / MAX(dim_max(size), 1);
        result.strides[i] = stride;
        last = dim_add(last, dim_mul(dim_sub(size, 1), stride));
    }
    if (!fits || !expect_lt(t, last, shape_count(x->shape)) || !tensor_is_contiguous(x) ||
        is_complex_type(x->dtype))
        fail(t, CODE_UNSUPPORTED,
             "is supported within the elements of a contiguous real tensor alone");
    return alias(t, x, result);
}

static Object broadcast_all(Tracer *t) {
    Shape shape = SCALAR_SHAPE;
    for (int i = 0; i < sequence_arg(t, "shapes")->count; i++) {
        Object size = invoke(t, "_size", 1, &sequence_arg(t, "shapes")->items[i]);
        Shape other = {.rank = size.sequence->count};
        for (int axis = 0; axis < other.rank; axis++)
            other.dims[axis] = dim_of_object(size.sequence->items[axis]);
        shape = broadcast_shapes(t, shape, other);
    }
    return new_size(t, shape);
}

static Object checked_size(Tracer *t) {
    return new_size(t, shape_arg(t, "size"));
}

static Object wrapped_axis(Tracer *t) {
    return INT(axis_arg(t, "dim", tensor_arg(t, "input")->shape.rank));
}

/* In increasing order, and all of them for None. */
static Object wrapped_axes(Tracer *t) {
    int rank = tensor_arg(t, "input")->shape.rank;
    AxisSet axes = axes_arg(t, "dim", rank);
    Object list = new_list(t, 0, NULL);
    for (int i = 0; i < rank; i++)
        if (axes & AXIS(i))
            sequence_append(t, list.sequence, INT(i));
    return list;
}

/* A copy that stands for one of PyTorch's views: after a write to either, the other is refused. */
static Object linked(Tracer *t) {
    tensor_link(t, tensor_arg(t, "copy"), tensor_arg(t, "input"));
    return arg(t, "copy");
}

static Object is_linked(Tracer *t) {
    return BOOL(tensor_is_linked(tensor_arg(t, "input")));
}

const Operation view_operations[] = {
    {"view(input: Tensor, *size: ints)", METHOD | VARYING, view, 0},
    {"view(input: Tensor, dtype: dtype)", METHOD, view_as_dtype, 0},
    {"reshape(input: Tensor, *shape: ints)", TENSOR_FUNCTION | VARYING, reshape, 0},
    {"flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1)", TENSOR_FUNCTION, flatten, 0},
    {"permute(input: Tensor, *dims: ints)", TENSOR_FUNCTION, permute, 0},
    {"transpose|swapdims(input: Tensor, dim0: int, dim1: int)", TENSOR_FUNCTION | INPLACE,
     transpose, 0},
    {"swapaxes(input: Tensor, axis0: int, axis1: int)", TENSOR_FUNCTION | INPLACE, transpose, 0},
    {"squeeze(input: Tensor, dim: ints = None)", TENSOR_FUNCTION | INPLACE, squeeze, 0},
    {"squeeze(input: Tensor, *dims: ints)", METHOD | INPLACE, squeeze_several, 0},
    {"unsqueeze(input: Tensor, dim: int)", TENSOR_FUNCTION | INPLACE, unsqueeze, 0},
    {"expand(input: Tensor, *size: ints)", METHOD | VARYING, expand, 0},
    {"broadcast_to(input: Tensor, *size: ints)", TENSOR_FUNCTION | VARYING, expand, 0},
    {"narrow(input: Tensor, dim: int, start: int, length: int)", TENSOR_FUNCTION | VARYING, narrow,
     0},
    {"select(input: Tensor, dim: int, index: int)", TENSOR_FUNCTION | VARYING, select_slice, 0},
    {"unbind(input: Tensor, dim: int = 0)", TENSOR_FUNCTION, unbind, 0},
    {"unfold(input: Tensor, dimension: int, size: int, step: int)", METHOD | VARYING, unfold, 0},
    {"diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1)",
     TENSOR_FUNCTION | VARYING, diagonal, 0},
    {"as_strided(input: Tensor, size: ints, stride: ints, storage_offset: int = None)",
     TENSOR_FUNCTION | VARYING, as_strided, 0},
    {"broadcast_shapes(*shapes)", TORCH, broadcast_all, 0},

    {"_size(size: ints)", INTERNAL | VARYING, checked_size, 0},
    {"_axis(input: Tensor, dim: int)", INTERNAL, wrapped_axis, 0},
    {"_axes(input: Tensor, dim: ints = None)", INTERNAL, wrapped_axes, 0},
    {"_linked(copy: Tensor, input: Tensor)", INTERNAL, linked, 0},
    {"_is_linked(input: Tensor)", INTERNAL, is_linked, 0},
    {0},
};
