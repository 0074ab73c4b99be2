/* The numbers and conditions that Python takes from a tensor's contents. */
#include <math.h>

#include "frontend/evaluator/evaluator.h"
#include "frontend/tensor/storage.h"

static const SizeRange truth_range = {0, 1, 1};

static SizeRange range_between(double low, double high) {
    return (SizeRange){(int64_t)low, (int64_t)high, (int64_t)ceil((low + high) / 2)};
}

/* `number` is a scalar of any real type that holds a whole number. */
static Dim int_from_data(Tracer *t, const Value *source, Value *number) {
    Builder *b = t->b;
    Interval bounds = interval_of(number);
    double most = (double)MAX_INT_FROM_DATA;
    if (!dtype_is_float(number->type.dtype) && -most <= bounds.low && bounds.high <= most)
        return size_from_data(t, source, number, range_between(bounds.low, bounds.high));
    Value *magnitude = ir_unary(b, OP_ABS, ir_cast(b, number, DT_F64));
    Value *fits = ir_binary_number(b, OP_LE, magnitude, most);
    add_assertion(t, fits,
                  "an int that comes from data must be finite, and at most 2 ** 40 in magnitude");
    return size_from_data(
        t, source, ir_select(b, fits, number, ir_full(b, number->type, 0)),
        range_between(fmax(fmin(bounds.low, 0), -most), fmin(fmax(bounds.high, 0), most)));
}

Object tensor_item(Tracer *t, Tensor *x) {
    if (!expect_equal(t, shape_count(x->shape), 1))
        reject(t, CODE_SHAPE_MISMATCH, "reduce it first, as with `.sum()`", "%s is not one number",
               describe(t, TENSOR(x)));
    if (is_complex_type(x->dtype))
        reject(t, CODE_UNSUPPORTED, "take `.real` and `.imag`",
               "a complex tensor cannot become a number");
    mark_origin(t);
    const Value *source = tensor_peek(t, x);
    Value *scalar = tensor_peek(t, tensor_reshape(t, tensor_detach(t, x), SCALAR_SHAPE));
    if (is_float_type(x->dtype)) {
        Object number =
            scheduled(ir_place(t->b, ir_cast(t->b, scalar, DT_F64), DEVICE_CPU, WAIT_SPELLING));
        number.about =
            arena_copy(t->arena, &(NumberFacts){.function = t->b->function}, sizeof(NumberFacts));
        return number;
    }
    Dim size = known_size_from(t, source);
    if (x->dtype == DT_BOOL)
        return condition_object(dim_varies(size) ? size
                                                 : size_from_data(t, source, scalar, truth_range));
    return size_object(dim_varies(size) ? size : int_from_data(t, source, scalar));
}

Object whole_number(Tracer *t, Object number) {
    if (t->b->function->kind == ENTRY_SCHEDULE)
        return number;
    Value *value = scheduled_value(t, number);
    return size_object(int_from_data(t, value, value));
}

Dim condition_of(Tracer *t, Object x) {
    if (x.kind == OBJ_SIZE)
        return truth_of_size(x);
    if (is_runtime_number(x) && t->b->function->kind == ENTRY_SCHEDULE)
        reject(t, CODE_DATA_DEPENDENT, "choose with `a if condition else b`",
               "this condition changes from step to step, but is needed while compiling");
    if (is_runtime_number(x)) {
        Value *truth = ir_cast(t->b, scheduled_value(t, x), DT_BOOL);
        return size_from_data(t, truth, truth, truth_range);
    }
    if (!is_tensor(x))
        return DIM(is_true(t, x));
    bool is_plain = x.tensor->dtype == DT_BOOL && dim_equal(shape_count(x.tensor->shape), 1);
    return dim_of_object(
        tensor_item(t, is_plain ? x.tensor : invoke(t, "_truth", OBJECTS(x)).tensor));
}
