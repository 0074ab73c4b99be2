/* The primitives that copy elements to other places: joining, flipping, padding, gather, scatter.
 */
#include "frontend/ops/support.h"

/* `cat` passes over a tensor of shape [0], whatever the others' shape. */
static bool is_placeholder(const Tensor *x) {
    return shape_equal(x->shape, SHAPE(0));
}

static Object concatenate(Tracer *t) {
    const Sequence *tensors = sequence_arg(t, "tensors");
    if (tensors->count == 0)
        fail(t, CODE_BAD_ARGUMENT, "takes at least one tensor");
    Tensor *first = tensors->items[0].tensor;
    for (int i = 1; i < tensors->count && is_placeholder(first); i++)
        first = tensors->items[i].tensor;
    if (first->shape.rank == 0)
        fail(t, CODE_SHAPE_MISMATCH, "cannot join zero-dimensional tensors: use `torch.stack`");

    ScalarType dtype = result_type(tensors->count, tensors->items);
    int axis = axis_arg(t, "dim", first->shape.rank);
    Shape joined = first->shape;
    joined.dims[axis] = DIM(0);
    Values parts = {0};
    for (int i = 0; i < tensors->count; i++) {
        Tensor *x = tensors->items[i].tensor;
        if (x != first && is_placeholder(x))
            continue;
        if (x->shape.rank != joined.rank || !expect_shape(t, shape_reduced(x->shape, AXIS(axis)),
                                                          shape_reduced(joined, AXIS(axis))))
            fail(t, CODE_SHAPE_MISMATCH, "cannot join shapes %s and %s along dim %d",
                 text_of(t, first->shape), text_of(t, x->shape), axis);
        Shape part = joined;
        part.dims[axis] = x->shape.dims[axis];
        joined.dims[axis] = dim_add(joined.dims[axis], part.dims[axis]);
        check_shape(t, joined);
        VEC_PUSH(t->arena, parts, read_as(t, tensor_in_shape(t, x, part), dtype));
    }
    return new_result(t, ir_concat(t->b, parts.count, parts.items, axis), dtype);
}

static Object flip(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    AxisSet axes = sequence_arg(t, "dims")->count ? axes_arg(t, "dims", x->shape.rank) : 0;
    Value *value = tensor_read(t, x);
    View flipped = view_whole(value->type.shape);
    for (int i = 0; i < x->shape.rank; i++)
        if (axes & AXIS(i))
            flipped = view_slice(flipped, i, dim_sub(x->shape.dims[i], 1), x->shape.dims[i], -1);
    return new_result(t, ir_view(t->b, value, flipped), x->dtype);
}

/* `pad` has two amounts for each of the last axes, the very last first. */
static Object pad_with_constant(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    const Sequence *amounts = sequence_arg(t, "pad");
    if (amounts->count % 2 || amounts->count / 2 > x->shape.rank)
        fail(t, CODE_SHAPE_MISMATCH, "takes two amounts for each padded dim of shape %s, not %s",
             text_of(t, x->shape), object_text(t, arg(t, "pad")));
    Dim sides[2][MAX_RANK] = {0};
    Shape padded = x->shape;
    for (int i = 0; i < amounts->count; i++) {
        int axis = padded.rank - 1 - i / 2;
        Dim amount = dim_of_object(amounts->items[i]);
        sides[i % 2][axis] =
            dim_larger(-MAX_TENSOR_ELEMENTS, dim_smaller(amount, MAX_TENSOR_ELEMENTS));
        padded.dims[axis] = dim_add(padded.dims[axis], sides[i % 2][axis]);
    }
    for (int axis = 0; axis < padded.rank; axis++) {
        Dim crop = dim_add(dim_smaller(sides[0][axis], 0), dim_smaller(sides[1][axis], 0));
        if (!expect_le(t, dim_neg(crop), x->shape.dims[axis]))
            fail(t, CODE_SHAPE_MISMATCH, "crops more than dim %d of shape %s has", axis,
                 text_of(t, x->shape));
        padded.dims[axis] = dim_larger(padded.dims[axis], 0);
    }
    check_shape(t, padded);

    Object fill = arg(t, "value");
    if (is_varying(fill))
        return invoke(t, "_padded_with_varying", OBJECTS(TENSOR(x), arg(t, "pad"), fill));
    if (is_complex_type(x->dtype) && real_part(fill) != 0)
        fail(t, CODE_UNSUPPORTED, "pads complex tensors with zeros alone");
    DType dtype = real_type(x->dtype);
    Scalar scalar = is_integer(fill) ? scalar_from_int(dtype, fill.integer)
                                     : scalar_from_double(dtype, fill.real);
    return new_result(t, ir_pad(t->b, tensor_read(t, x), sides[0], sides[1], scalar), x->dtype);
}

/* The index as int64. One outside [low, high) stops the run. */
static Object check_index(Tracer *t) {
    Tensor *index = tensor_arg(t, "index");
    Dim low = size_arg(t, "low"), high = size_arg(t, "high");
    if (index->dtype != DT_I64 && index->dtype != DT_I32)
        fail(t, CODE_DTYPE_MISMATCH, "takes int64 or int32 indices, not %s: convert with `.long()`",
             scalar_type_name(index->dtype));
    if (!expect_le(t, dim_lt(0, shape_count(index->shape)), dim_larger(high, 0)))
        fail(t, CODE_INDEX_OUT_OF_RANGE, "cannot index a dimension of size 0");
    return real_result(t, ir_check(t->b, read_as(t, index, DT_I64), low, high));
}

static Shape index_shape(Tracer *t, const Tensor *x, int axis) {
    Shape shape = x->shape;
    shape.dims[axis] = tensor_arg(t, "index")->shape.dims[axis];
    return shape;
}

/* Both parts of a complex element move together. */
static Value *read_index(Tracer *t, const Tensor *x, int axis) {
    ScalarType moved = x->dtype;
    Tensor *index = tensor_in_shape(t, tensor_arg(t, "index"), index_shape(t, x, axis));
    Value *value = tensor_read(t, index);
    if (!is_complex_type(moved))
        return value;
    value = ir_reshape(t->b, value, shape_insert(index->shape, index->shape.rank, DIM(1)));
    return ir_broadcast(t->b, value, value_shape(index->shape, moved));
}

/* For these two, the index is in range, and has the input's shape on every other axis. */
static Object gather(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    int axis = axis_arg(t, "dim", x->shape.rank);
    Value *source = tensor_read(t, x);
    return new_result(t, ir_gather(t->b, source, read_index(t, x, axis), axis), x->dtype);
}

static Object scatter(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Fold fold = row_data(t);
    if (x->dtype == DT_BOOL && (fold == FOLD_SUM || fold == FOLD_PRODUCT))
        fold = fold == FOLD_SUM ? FOLD_MAX : FOLD_MIN;
    if (fold != FOLD_SUM && fold != FOLD_REPLACE)
        require_dtype(t, x->dtype, TAKES_ANY);
    int axis = axis_arg(t, "dim", x->shape.rank);
    Value *base = tensor_read(t, x);
    Value *index = read_index(t, x, axis);
    Value *update = read_operand(t, arg(t, "src"), x->dtype, index_shape(t, x, axis));
    return new_result(t, ir_scatter(t->b, base, index, update, axis, fold), x->dtype);
}

#define SCATTER "(input: Tensor, dim: int, index: Tensor, src: Tensor|number)"

const Operation movement_operations[] = {
    {"cat|concat|concatenate(tensors: Tensors, dim: int = 0)", TORCH, concatenate, 0},
    {"flip(input: Tensor, *dims: ints)", TENSOR_FUNCTION, flip, 0},
    {"constant_pad_nd(input: Tensor, pad: ints, value: float = 0)", TORCH | VARYING,
     pad_with_constant, 0},

    {"_checked(index: Tensor, high: int, low: int = 0)", INTERNAL | VARYING, check_index, 0},
    {"_gather(input: Tensor, dim: int, index: Tensor)", INTERNAL, gather, 0},
    {"_scatter" SCATTER, INTERNAL | VARYING, scatter, FOLD_REPLACE},
    {"_scatter_sum" SCATTER, INTERNAL | VARYING, scatter, FOLD_SUM},
    {"_scatter_product" SCATTER, INTERNAL | VARYING, scatter, FOLD_PRODUCT},
    {"_scatter_max" SCATTER, INTERNAL | VARYING, scatter, FOLD_MAX},
    {"_scatter_min" SCATTER, INTERNAL | VARYING, scatter, FOLD_MIN},
    {0},
};
