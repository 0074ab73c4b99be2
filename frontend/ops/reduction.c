/* The primitives that work along axes: reductions, scans, sorting, softmax and normalization. */
#include "frontend/ops/support.h"

/* A zero-dimensional tensor takes dim 0 and -1, and has nothing to reduce. */
static AxisSet reduced_axes(Tracer *t, const Tensor *x) {
    return axes_arg(t, "dim", x->shape.rank) & ALL_AXES(x->shape.rank);
}

/* Drops the axes from a reduced value, unless `keepdim` is set. */
static Object reduced_result(Tracer *t, Value *reduced, AxisSet axes, ScalarType dtype) {
    if (!bool_arg(t, "keepdim"))
        reduced = ir_reshape(t->b, reduced, shape_remove(reduced->type.shape, axes));
    return new_result(t, reduced, dtype);
}

/* Sums and products of integers and bools are int64, unless `dtype` says otherwise. */
static ScalarType accumulated_type(Tracer *t, const Tensor *x) {
    return dtype_arg(t, "dtype", floating_type(x->dtype) == x->dtype ? x->dtype : DT_I64);
}

static Fold fold_for(Fold fold, ScalarType dtype) {
    if (dtype != DT_BOOL)
        return fold;
    return fold == FOLD_SUM || fold == FOLD_MAX ? FOLD_MAX : FOLD_MIN;
}

/* A sum starts from 0.0, which shows where its one term is -0.0. */
static Value *from_zero(Tracer *t, Value *sum, const Tensor *x, AxisSet axes) {
    bool is_one_term = dim_equal(shape_count(shape_remove(x->shape, ~axes)), 1);
    if (!is_one_term || !dtype_is_float(sum->type.dtype) || t->b->function->keeps_reductions)
        return sum;
    return ir_add(t->b, sum, ir_full(t->b, sum->type, 0));
}

static Object accumulate(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    ScalarType dtype = accumulated_type(t, x);
    if (is_complex_type(dtype) && row_data(t) == FOLD_PRODUCT)
        return invoke(t, "_complex_prod",
                      OBJECTS(TENSOR(tensor_cast(t, x, dtype)), arg(t, "dim"), arg(t, "keepdim")));
    AxisSet axes = reduced_axes(t, x);
    Value *total = ir_reduce(t->b, read_as(t, x, dtype), axes, fold_for(row_data(t), dtype));
    if (row_data(t) == FOLD_SUM)
        total = from_zero(t, total, x, axes);
    return reduced_result(t, total, axes, dtype);
}

static Object mean(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    ScalarType dtype = dtype_arg(t, "dtype", x->dtype);
    if (floating_type(dtype) != dtype)
        fail(t, CODE_DTYPE_MISMATCH, "takes floats, not %s: convert with `.float()` first",
             scalar_type_name(dtype));
    AxisSet axes = reduced_axes(t, x);
    Value *average = ir_mean(t->b, read_as(t, x, dtype), axes);
    return reduced_result(t, from_zero(t, average, x, axes), axes, dtype);
}

static Object extreme(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    require_dtype(t, x->dtype, TAKES_ANY);
    AxisSet axes = reduced_axes(t, x);
    if (!expect_lt(t, 0, shape_count(shape_remove(x->shape, ~axes))))
        fail(t, CODE_SHAPE_MISMATCH, "has no elements to choose from in shape %s",
             text_of(t, x->shape));
    return reduced_result(t, ir_reduce(t->b, tensor_read(t, x), axes, row_data(t)), axes, x->dtype);
}

/* `any` and `all`. Unlike other reductions, they take an empty `dim` to mean no axes. */
static Object quantify(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    bool has_none = has_arg(t, "dim") && sequence_arg(t, "dim")->count == 0;
    AxisSet axes = has_none ? 0 : reduced_axes(t, x);
    DType dtype = x->dtype == DT_U8 ? DT_U8 : DT_BOOL;
    Value *holds = ir_reduce(t->b, read_as(t, x, DT_BOOL), axes, row_data(t));
    return reduced_result(t, ir_cast(t->b, holds, dtype), axes, dtype);
}

/* The contents, with an axis to work along even if the tensor has none. */
static Value *read_with_axis(Tracer *t, Tensor *x, ScalarType dtype) {
    Value *value = read_as(t, x, dtype);
    return x->shape.rank ? value : ir_reshape(t->b, value, value_shape(SHAPE(1), dtype));
}

static Object result_shaped_like(Tracer *t, Value *value, const Tensor *x, ScalarType dtype) {
    return new_result(t, ir_reshape(t->b, value, value_shape(x->shape, dtype)), dtype);
}

static Object cumulate(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    ScalarType dtype = accumulated_type(t, x);
    int axis = axis_arg(t, "dim", x->shape.rank);
    if (is_complex_type(dtype) && row_data(t) == FOLD_PRODUCT)
        return invoke(t, "_complex_cumprod", OBJECTS(TENSOR(tensor_cast(t, x, dtype)), INT(axis)));
    if (row_data(t) != FOLD_SUM)
        require_dtype(t, dtype, TAKES_ANY);
    Value *scanned = ir_scan(t->b, read_with_axis(t, x, dtype), axis, fold_for(row_data(t), dtype));
    return result_shaped_like(t, scanned, x, dtype);
}

static Object argsort(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    require_dtype(t, x->dtype, TAKES_ANY);
    int axis = axis_arg(t, "dim", x->shape.rank);
    Value *keys = read_with_axis(t, x, x->dtype == DT_BOOL ? DT_U8 : x->dtype);
    return result_shaped_like(t, ir_argsort(t->b, keys, axis, bool_arg(t, "descending")), x,
                              DT_I64);
}

static Object softmax(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    ScalarType dtype = dtype_arg(t, "dtype", x->dtype);
    require_dtype(t, dtype, TAKES_FLOATS);
    int rank = x->shape.rank, implicit_axis = rank > 1 && rank != 3;
    int axis = has_arg(t, "dim") ? axis_arg(t, "dim", rank) : implicit_axis;
    Value *result = ir_softmax(t->b, row_data(t), read_with_axis(t, x, dtype), axis);
    return result_shaped_like(t, result, x, dtype);
}

static Object standardize(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    require_dtype(t, x->dtype, TAKES_FLOATS);
    AxisSet axes = reduced_axes(t, x);
    return real_result(t, ir_normalize(t->b, tensor_read(t, x), axes, float_arg(t, "eps")));
}

/* Divided by n. It is the very value that `_standardize` computes, so the two share it. */
static Object variance(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    require_dtype(t, x->dtype, TAKES_FLOATS);
    AxisSet axes = reduced_axes(t, x);
    return reduced_result(t, ir_variance(t->b, tensor_read(t, x), axes), axes, x->dtype);
}

#define REDUCTION "(input: Tensor, dim: ints = None, keepdim: bool = False)"
#define TYPED_REDUCTION                                                                            \
    "(input: Tensor, dim: ints = None, keepdim: bool = False, *, dtype: dtype = None)"
#define SCAN "(input: Tensor, dim: int, *, dtype: dtype = None)"
#define SOFTMAX "(input: Tensor, dim: int = None, dtype: dtype = None)"

const Operation reduction_operations[] = {
    {"sum" TYPED_REDUCTION, TENSOR_FUNCTION, accumulate, FOLD_SUM},
    {"prod" TYPED_REDUCTION, TENSOR_FUNCTION, accumulate, FOLD_PRODUCT},
    {"mean" TYPED_REDUCTION, TENSOR_FUNCTION, mean, 0},
    {"amax" REDUCTION, TENSOR_FUNCTION, extreme, FOLD_MAX},
    {"amin" REDUCTION, TENSOR_FUNCTION, extreme, FOLD_MIN},
    {"any" REDUCTION, TENSOR_FUNCTION, quantify, FOLD_MAX},
    {"all" REDUCTION, TENSOR_FUNCTION, quantify, FOLD_MIN},
    {"cumsum" SCAN, TENSOR_FUNCTION | INPLACE, cumulate, FOLD_SUM},
    {"cumprod" SCAN, TENSOR_FUNCTION | INPLACE, cumulate, FOLD_PRODUCT},
    {"argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = None)",
     TENSOR_FUNCTION, argsort, 0},
    {"softmax" SOFTMAX, TENSOR_FUNCTION | FUNCTIONAL | SPECIAL, softmax, OP_SOFTMAX},
    {"log_softmax" SOFTMAX, TENSOR_FUNCTION | FUNCTIONAL | SPECIAL, softmax, OP_LOG_SOFTMAX},

    {"_running_max" SCAN, INTERNAL, cumulate, FOLD_MAX},
    {"_running_min" SCAN, INTERNAL, cumulate, FOLD_MIN},
    {"_standardize(input: Tensor, dim: ints, eps: float)", INTERNAL, standardize, 0},
    {"_variance" REDUCTION, INTERNAL, variance, 0},
    {0},
};
