/* PyTorch's rules for an operation's operands: promotion, broadcasting and memory order. */
#include <inttypes.h>

#include "frontend/tensor/storage.h"

ScalarType promote_types(ScalarType a, ScalarType b) {
    if (a == DT_UNSET || b == DT_UNSET)
        return MAX(a, b);
    DType wider = MAX(real_type(a), real_type(b));
    return is_complex_type(a) || is_complex_type(b) ? complex_type(wider) : (ScalarType)wider;
}

static int category(ScalarType type) {
    return type == DT_UNSET ? 0 : type == DT_BOOL ? 1 : type < DT_F32 ? 2 : type < DT_C64 ? 3 : 4;
}

/* A weaker operand, as a scalar beside a matrix, counts only if it is of a higher category. */
static ScalarType promote_with_weaker(ScalarType strong, ScalarType weak) {
    if (category(weak) <= category(strong))
        return strong;
    return is_float_type(strong) ? complex_type((DType)strong) : weak;
}

static ScalarType number_type(Object x) {
    if (is_runtime_number(x))
        return !x.about || !x.about->is_whole ? DT_F32 : x.about->is_bool ? DT_BOOL : DT_I64;
    return is_condition(x) ? DT_BOOL : is_whole(x) ? DT_I64 : is_real(x) ? DT_F32 : DT_C64;
}

ScalarType result_type(int count, const Object *operands) {
    ScalarType tensors = DT_UNSET, scalars = DT_UNSET, numbers = DT_UNSET;
    for (const Object *x = operands; x < operands + count; x++) {
        if (is_number(*x) || is_varying(*x))
            numbers = promote_types(numbers, number_type(*x));
        else if (is_tensor(*x) && x->tensor->shape.rank == 0)
            scalars = promote_types(scalars, x->tensor->dtype);
        else if (is_tensor(*x))
            tensors = promote_types(tensors, x->tensor->dtype);
    }
    return promote_with_weaker(tensors, promote_with_weaker(scalars, numbers));
}

ScalarType floating_type(ScalarType type) {
    return type < DT_F32 ? DT_F32 : type;
}

bool can_cast(ScalarType from, ScalarType to) {
    return category(from) <= category(to);
}

void check_shape(Tracer *t, Shape shape) {
    if (shape.rank > MAX_TENSOR_RANK)
        reject(t, CODE_LIMIT, NULL, "a tensor may have %d dimensions, and this needs %d",
               MAX_TENSOR_RANK, shape.rank);
    int64_t count = 1;
    for (int i = 0; i < shape.rank; i++) {
        if (dim_min(shape.dims[i]) < 0)
            fail(t, CODE_BAD_ARGUMENT, "cannot make a tensor of shape %s: a size is negative",
                 shape_text(t->arena, shape));
        const Symbol *last = dim_last_symbol(shape.dims[i]);
        if (last && last->is_from_data && dim_max(shape.dims[i]) > MAX_TENSOR_ELEMENTS)
            fail_with_help(t, CODE_DATA_DEPENDENT,
                           "give it one before this, as with `assert n <= 512`",
                           "has a size that comes from data, and has no bound");
        if (__builtin_mul_overflow(count, MAX(dim_max(shape.dims[i]), 1), &count) ||
            count > MAX_TENSOR_ELEMENTS)
            reject(t, CODE_LIMIT, NULL,
                   "a tensor may have %" PRId64 " elements, and one of shape %s has more",
                   MAX_TENSOR_ELEMENTS, shape_text(t->arena, shape));
    }
}

int wrap_axis(Tracer *t, int64_t dim, int rank) {
    int count = MAX(rank, 1);
    if (dim < -count || dim >= count)
        fail(t, CODE_INDEX_OUT_OF_RANGE, "takes a dim from %d to %d here, not %" PRId64, -count,
             count - 1, dim);
    return (int)(dim < 0 ? dim + count : dim);
}

/* As the rows of `x[mask][:1]`: 1, but for 0 where the other size is 0 too. */
static bool is_unit_or_empty(Dim size, Dim other) {
    return dim_varies(size) && dim_max(size) == 1 && dim_max(other) > 1;
}

static bool stretches_to(Tracer *t, Dim size, Dim other) {
    return dim_equal(size, 1) ||
           (is_unit_or_empty(size, other) && expect_le(t, dim_smaller(other, 1), size));
}

Tensor *tensor_for_broadcast(Tracer *t, Tensor *x, Shape to) {
    AxisSet axes = 0;
    for (int i = 1; i <= MIN(x->shape.rank, to.rank); i++) {
        Dim size = x->shape.dims[x->shape.rank - i];
        if (dim_varies(size) && stretches_to(t, size, to.dims[to.rank - i]))
            axes |= AXIS(x->shape.rank - i);
    }
    if (!axes)
        return x;
    /* A sum of one element or none has a size of 1, and reads nothing that is not there. */
    Value *sum =
        ir_reduce(t->b, tensor_read(t, x), axes, x->dtype == DT_BOOL ? FOLD_MAX : FOLD_SUM);
    return tensor_of_type(t, sum, x->dtype);
}

Shape broadcast_shapes(Tracer *t, Shape a, Shape b) {
    Shape result = a.rank >= b.rank ? a : b;
    const Shape *shorter = a.rank >= b.rank ? &b : &a;
    for (int i = 0; i < shorter->rank; i++) {
        Dim *size = &result.dims[result.rank - shorter->rank + i], other = shorter->dims[i];
        if (stretches_to(t, other, *size))
            continue;
        if (stretches_to(t, *size, other))
            *size = other;
        else if (expect_equal(t, *size, other))
            *size = plainer_size(*size, other);
        else
            fail(t, CODE_SHAPE_MISMATCH, "cannot broadcast shapes %s and %s together",
                 shape_text(t->arena, a), shape_text(t->arena, b));
    }
    check_shape(t, result);
    return result;
}

Shape result_shape(Tracer *t, int count, const Object *operands) {
    Shape shape = SCALAR_SHAPE;
    for (int i = 0; i < count; i++)
        if (is_tensor(operands[i]))
            shape = broadcast_shapes(t, shape, operands[i].tensor->shape);
    return shape;
}

bool broadcasts_to(Tracer *t, Shape from, Shape to) {
    for (int i = 1; i <= from.rank; i++)
        if (i > to.rank || (!stretches_to(t, from.dims[from.rank - i], to.dims[to.rank - i]) &&
                            !expect_equal(t, from.dims[from.rank - i], to.dims[to.rank - i])))
            return false;
    return true;
}

/* `from`, with the spelling of `to` for each size that is not broadcast. */
static Shape spelled_as(Shape from, Shape to) {
    for (int i = 1; i <= from.rank; i++)
        if (!dim_equal(from.dims[from.rank - i], 1))
            from.dims[from.rank - i] = to.dims[to.rank - i];
    return from;
}

static Value *read_as(Tracer *t, const Tensor *x, ScalarType dtype) {
    Builder *b = t->b;
    DType parts = real_type(dtype);
    if (is_complex_type(x->dtype) == is_complex_type(dtype))
        return ir_cast(b, tensor_read(t, x), parts);
    if (is_complex_type(dtype)) {
        Value *real = ir_cast(b, tensor_read(t, x), parts);
        return tensor_read(t, tensor_from_parts(t, real, ir_full(b, real->type, 0)));
    }
    Value *real = ir_cast(b, tensor_read(t, tensor_part(t, x, 0)), parts);
    if (dtype != DT_BOOL)
        return real;
    return ir_binary(b, OP_OR, real, ir_cast(b, tensor_read(t, tensor_part(t, x, 1)), DT_BOOL));
}

Tensor *tensor_cast(Tracer *t, Tensor *x, ScalarType dtype) {
    if (x->dtype == dtype)
        return x;
    Tensor *result = tensor_arrange_like(t, tensor_of_type(t, read_as(t, x, dtype), dtype), x);
    result->storage->allocation->is_empty = x->storage->allocation->is_empty;
    return result;
}

Scalar number_scalar(Tracer *t, Object number, ScalarType dtype) {
    if (!is_number(number) || (imag_part(number) != 0 && !is_complex_type(dtype)))
        fail(t, CODE_DTYPE_MISMATCH, "cannot convert %s to %s", describe(t, number),
             scalar_type_name(dtype));
    return is_integer(number) ? scalar_from_int(real_type(dtype), number.integer)
                              : scalar_from_double(real_type(dtype), number.real);
}

Value *number_value(Tracer *t, Object number) {
    Type type = {.dtype = DT_F64};
    if (number.kind == OBJ_SIZE)
        return ir_dim(t->b, type, number.dim);
    if (!is_runtime_number(number))
        return ir_full(t->b, type, real_part(number));
    return number.about ? value_here(t, number.runtime_number, number.about->function)
                        : number.runtime_number;
}

void assert_exact_int(Tracer *t, Object number) {
    if (number_type(number) != DT_I64 || t->b->function->kind == ENTRY_SCHEDULE)
        return;
    Value *magnitude = ir_unary(t->b, OP_ABS, number_value(t, number));
    add_assertion(t, ir_binary_number(t->b, OP_LT, magnitude, 0x1p53),
                  "an int that is worked out at run time must be below 2 ** 53 in magnitude");
}

Value *read_operand(Tracer *t, Object operand, ScalarType dtype, Shape shape) {
    if (is_tensor(operand)) {
        if (!broadcasts_to(t, operand.tensor->shape, shape))
            fail(t, CODE_SHAPE_MISMATCH, "cannot broadcast shape %s to %s",
                 shape_text(t->arena, operand.tensor->shape), shape_text(t->arena, shape));
        Tensor *x = tensor_for_broadcast(t, operand.tensor, shape);
        x = tensor_in_shape(t, x, spelled_as(x->shape, shape));
        return ir_broadcast(t->b, read_as(t, x, dtype), stored_shape(shape, dtype));
    }
    Type type = {real_type(dtype), shape};
    if (is_runtime_number(operand) && floating_type(dtype) != dtype)
        assert_exact_int(t, operand);
    Value *real =
        operand.kind == OBJ_SIZE ? ir_dim(t->b, type, operand.dim)
        : is_runtime_number(operand)
            ? ir_broadcast(t->b, ir_cast(t->b, number_value(t, operand), type.dtype), shape)
            : ir_constant(t->b, type, number_scalar(t, operand, dtype));
    if (!is_complex_type(dtype))
        return real;
    return tensor_read(t, tensor_from_parts(t, real, ir_full(t->b, type, imag_part(operand))));
}

static bool is_plainly_broadcast(Shape from, Shape to) {
    return from.rank <= to.rank && shape_equal(from, spelled_as(from, to));
}

/* Positive if the first operand that steps along both axes has `a` outside `b`; 0 if none says. */
static int compare_axes(Shape shape, int count, const Object *operands, int a, int b) {
    for (int i = 0; i < count && dim_may_step(shape.dims[a]) && dim_may_step(shape.dims[b]); i++) {
        View view = operands[i].tensor->view;
        if (!is_plainly_broadcast(view.shape, shape))
            continue;
        view = view_broadcast(view, shape);
        int64_t first = dim_hint(view.strides[a]), second = dim_hint(view.strides[b]);
        if (first && second && first != second)
            return first > second ? 1 : -1;
    }
    return 0;
}

void pointwise_order(Shape shape, int count, const Object *operands, int *order) {
    for (int i = 0; i < shape.rank; i++)
        order[i] = i;
    /* An insertion sort from the inside out, which looks past the axes that say nothing. */
    for (int first = shape.rank - 2; first >= 0 && count > 0; first--) {
        int place = first;
        for (int other = first + 1; other < shape.rank; other++) {
            int verdict = compare_axes(shape, count, operands, order[place], order[other]);
            if (verdict > 0)
                break;
            if (verdict < 0) {
                int axis = order[place];
                order[place] = order[other];
                order[other] = axis;
                place = other;
            }
        }
    }
}

Tensor *tensor_arrange_like(Tracer *t, Tensor *result, Tensor *x) {
    int order[MAX_RANK];
    pointwise_order(result->shape, OBJECTS(TENSOR(x)), order);
    result = tensor_arrange(t, result, order);
    result->storage->allocation->has_unsure_strides |= x->storage->allocation->has_unsure_strides;
    return result;
}

void channels_last_order(int rank, int *order) {
    for (int i = 0; i < rank; i++)
        order[i] = i == 0 ? 0 : i == rank - 1 ? 1 : i + 1;
}
