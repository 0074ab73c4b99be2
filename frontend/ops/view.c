/* Operations that give another view of their argument's storage. */
#include <inttypes.h>
#include <string.h>

#include "frontend/ops/support.h"
#include "frontend/tensor/storage.h"

static Object alias(Tracer *t, const Tensor *x, View view) {
    check_shape(t, view.shape);
    return TENSOR(tensor_alias(t, x, view));
}

static View without_axes(View view, AxisSet axes) {
    View result = {.shape = shape_remove(view.shape, axes), .offset = view.offset};
    for (int from = 0, to = 0; from < view.shape.rank; from++)
        if (!(axes & AXIS(from)))
            result.strides[to++] = view.strides[from];
    return result;
}

static View with_axis(View view, int axis, int64_t size, int64_t stride) {
    size_t moved = (size_t)(view.shape.rank - axis);
    memmove(view.strides + axis + 1, view.strides + axis, moved * sizeof *view.strides);
    view.strides[axis] = stride;
    view.shape = shape_insert(view.shape, axis, size);
    return view;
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
        if (shape.dims[i] >= 0)
            continue;
        if (shape.dims[i] != -1 || open_axis >= 0)
            fail(t, CODE_BAD_ARGUMENT, "takes sizes of 0 or more and at most one -1, not %s",
                 text_of(t, wanted));
        shape.dims[open_axis = i] = 1;
    }
    check_shape(t, shape);
    int64_t known = shape_count(shape), count = shape_count(x->shape);
    if (open_axis >= 0 ? known == 0 || count % known != 0 : known != count)
        fail(t, CODE_SHAPE_MISMATCH, "cannot arrange the %" PRId64 " elements of shape %s as %s",
             count, text_of(t, x->shape), text_of(t, wanted));
    if (open_axis >= 0)
        shape.dims[open_axis] = count / known;
    return shape;
}

static Object view(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Shape shape = resolve_shape(t, x, ints_arg(t, "size"));
    View result;
    if (!view_reshape(x->view, shape, &result)) {
        Diagnostic *error =
            trace_error(t, CODE_SHAPE_MISMATCH,
                        "cannot see this tensor of shape %s as %s: it is not contiguous",
                        text_of(t, x->shape), text_of(t, shape));
        add_help(t->ctx, error, "use `.reshape(...)`, which copies where it has to");
        abandon(t);
    }
    return alias(t, x, result);
}

static Object view_as_dtype(Tracer *t) {
    Object x = arg(t, "input");
    if (dtype_arg(t, "dtype", DT_UNSET) != x.tensor->dtype)
        fail(t, CODE_UNSUPPORTED, "cannot read a tensor's bytes as another dtype");
    return x;
}

static Object reshape(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    return TENSOR(tensor_reshape(t, x, resolve_shape(t, x, ints_arg(t, "shape"))));
}

static Object flatten(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rank = x->shape.rank;
    int first = axis_arg(t, "start_dim", rank), last = axis_arg(t, "end_dim", rank);
    if (first > last)
        fail(t, CODE_BAD_ARGUMENT, "cannot start at dim %d and end at dim %d", first, last);
    AxisSet joined = ALL_AXES(last + 1) & ~ALL_AXES(first);
    int64_t size = shape_count(shape_remove(x->shape, ~joined));
    return TENSOR(tensor_reshape(t, x, shape_insert(shape_remove(x->shape, joined), first, size)));
}

static Object permute(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Shape dims = ints_arg(t, "dims");
    int order[MAX_RANK];
    AxisSet seen = 0;
    for (int i = 0; i < dims.rank; i++) {
        order[i] = wrap_axis(t, dims.dims[i], x->shape.rank);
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
        if (x->shape.dims[i] != 1)
            axes &= ~AXIS(i);
    return alias(t, x, without_axes(x->view, axes));
}

static Object squeeze_several(Tracer *t) {
    return invoke(t, "torch.squeeze", OBJECTS(arg(t, "input"), arg(t, "dims")));
}

static Object unsqueeze(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rank = x->shape.rank, axis = axis_arg(t, "dim", rank + 1);
    int64_t stride =
        axis < rank ? x->shape.dims[axis] * x->view.strides[axis] : 1 + is_complex_type(x->dtype);
    return alias(t, x, with_axis(x->view, axis, 1, stride));
}

static Object expand(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Shape wanted = ints_arg(t, "size"), shape = wanted;
    int added = shape.rank - x->shape.rank;
    bool fits = added >= 0;
    for (int i = 0; fits && i < shape.rank; i++) {
        int64_t size = i < added ? 1 : x->shape.dims[i - added];
        if (shape.dims[i] == -1 && i >= added)
            shape.dims[i] = size;
        fits = shape.dims[i] == size || (size == 1 && shape.dims[i] >= 0);
    }
    if (!fits)
        fail(t, CODE_SHAPE_MISMATCH, "cannot expand shape %s to %s", text_of(t, x->shape),
             text_of(t, wanted));
    return alias(t, x, view_broadcast(x->view, shape));
}

static Object narrow(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int axis = existing_axis(t, x, "dim");
    int64_t size = x->shape.dims[axis], given = int_arg(t, "start"), length = int_arg(t, "length");
    int64_t start = given < 0 ? given + size : given;
    if (start < 0 || length < 0 || length > size - start)
        fail(t, CODE_INDEX_OUT_OF_RANGE,
             "cannot take %" PRId64 " elements from index %" PRId64 " in dim %d of shape %s",
             length, given, axis, text_of(t, x->shape));
    return alias(t, x, view_slice(x->view, axis, start, length, 1));
}

static Object slice_at(Tracer *t, const Tensor *x, int axis, int64_t index) {
    return alias(t, x, without_axes(view_slice(x->view, axis, index, 1, 1), AXIS(axis)));
}

static Object select_slice(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int axis = existing_axis(t, x, "dim");
    int64_t size = x->shape.dims[axis], index = int_arg(t, "index");
    if (index < -size || index >= size)
        fail(t, CODE_INDEX_OUT_OF_RANGE, "finds no index %" PRId64 " in dim %d of shape %s", index,
             axis, text_of(t, x->shape));
    return slice_at(t, x, axis, index < 0 ? index + size : index);
}

static Object unbind(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int axis = existing_axis(t, x, "dim");
    Object slices = new_tuple(t, x->shape.dims[axis], NULL);
    for (int i = 0; i < slices.sequence->count; i++)
        slices.sequence->items[i] = slice_at(t, x, axis, i);
    return slices;
}

static Object unfold(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rank = x->shape.rank, axis = axis_arg(t, "dimension", rank);
    int64_t length = rank ? x->shape.dims[axis] : 1;
    int64_t size = int_arg(t, "size"), step = int_arg(t, "step");
    if (step < 1)
        fail(t, CODE_BAD_ARGUMENT, "takes a step of 1 or more, not %" PRId64, step);
    if (size < 0 || size > length)
        fail(t, CODE_SHAPE_MISMATCH, "cannot fit a window of %" PRId64 " in dim %d of shape %s",
             size, axis, text_of(t, x->shape));
    View starts = rank ? view_slice(x->view, axis, 0, (length - size) / step + 1, step) : x->view;
    return alias(t, x, with_axis(starts, rank, size, x->view.strides[axis]));
}

static Object diagonal(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int rows = existing_axis(t, x, "dim1"), columns = existing_axis(t, x, "dim2");
    if (rows == columns)
        fail(t, CODE_BAD_ARGUMENT, "takes two different dims, not dim %d twice", rows);
    int64_t height = x->shape.dims[rows], width = x->shape.dims[columns];
    int64_t offset = MAX(-height, MIN(int_arg(t, "offset"), width));
    int64_t first_row = MAX(-offset, 0), first_column = MAX(offset, 0);
    int64_t size = MIN(height - first_row, width - first_column);
    View square = view_slice(x->view, rows, first_row, size, 1);
    square = view_slice(square, columns, first_column, size, 1);
    View rest = without_axes(square, AXIS(rows) | AXIS(columns));
    int64_t stride = square.strides[rows] + square.strides[columns];
    return alias(t, x, with_axis(rest, rest.shape.rank, size, stride));
}

/* Strides count the storage's elements, so the tensor has to be all that they can reach. */
static Object as_strided(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Shape strides = ints_arg(t, "stride");
    View result = {.shape = shape_arg(t, "size")};
    if (strides.rank != result.shape.rank)
        fail(t, CODE_BAD_ARGUMENT, "takes a stride for each size, not %s", text_of(t, strides));
    int64_t count = shape_count(x->shape);
    result.offset = has_arg(t, "storage_offset") ? int_arg(t, "storage_offset") : x->view.offset;
    int64_t room =
        result.offset < x->view.offset ? -1 : count - 1 - (result.offset - x->view.offset);
    for (int i = 0; i < strides.rank && room >= 0; i++) {
        int64_t moves = result.shape.dims[i] - 1, stride = moves > 0 ? strides.dims[i] : 0;
        room = stride < 0 || (stride && stride > room / moves) ? -1 : room - moves * stride;
        result.strides[i] = stride;
    }
    if (room < 0 || !tensor_is_contiguous(x) || is_complex_type(x->dtype))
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
            other.dims[axis] = size.sequence->items[axis].integer;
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
    return BOOL(tensor_arg(t, "input")->storage->allocation->family);
}

const Operation view_operations[] = {
    {"view(input: Tensor, *size: ints)", METHOD, view, 0},
    {"view(input: Tensor, dtype: dtype)", METHOD, view_as_dtype, 0},
    {"reshape(input: Tensor, *shape: ints)", TENSOR_FUNCTION, reshape, 0},
    {"flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1)", TENSOR_FUNCTION, flatten, 0},
    {"permute(input: Tensor, *dims: ints)", TENSOR_FUNCTION, permute, 0},
    {"transpose|swapdims(input: Tensor, dim0: int, dim1: int)", TENSOR_FUNCTION | INPLACE,
     transpose, 0},
    {"swapaxes(input: Tensor, axis0: int, axis1: int)", TENSOR_FUNCTION | INPLACE, transpose, 0},
    {"squeeze(input: Tensor, dim: ints = None)", TENSOR_FUNCTION | INPLACE, squeeze, 0},
    {"squeeze(input: Tensor, *dims: ints)", METHOD | INPLACE, squeeze_several, 0},
    {"unsqueeze(input: Tensor, dim: int)", TENSOR_FUNCTION | INPLACE, unsqueeze, 0},
    {"expand(input: Tensor, *size: ints)", METHOD, expand, 0},
    {"broadcast_to(input: Tensor, *size: ints)", TENSOR_FUNCTION, expand, 0},
    {"narrow(input: Tensor, dim: int, start: int, length: int)", TENSOR_FUNCTION, narrow, 0},
    {"select(input: Tensor, dim: int, index: int)", TENSOR_FUNCTION, select_slice, 0},
    {"unbind(input: Tensor, dim: int = 0)", TENSOR_FUNCTION, unbind, 0},
    {"unfold(input: Tensor, dimension: int, size: int, step: int)", METHOD, unfold, 0},
    {"diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1)", TENSOR_FUNCTION,
     diagonal, 0},
    {"as_strided(input: Tensor, size: ints, stride: ints, storage_offset: int = None)",
     TENSOR_FUNCTION, as_strided, 0},
    {"broadcast_shapes(*shapes)", TORCH, broadcast_all, 0},

    {"_size(size: ints)", INTERNAL, checked_size, 0},
    {"_axis(input: Tensor, dim: int)", INTERNAL, wrapped_axis, 0},
    {"_axes(input: Tensor, dim: ints = None)", INTERNAL, wrapped_axes, 0},
    {"_linked(copy: Tensor, input: Tensor)", INTERNAL, linked, 0},
    {"_is_linked(input: Tensor)", INTERNAL, is_linked, 0},
    {0},
};
