/* Tensors made from nothing: constants, counting, and uniform random numbers. */
#include <float.h>
#include <math.h>

#include "frontend/ops/support.h"

/* As in PyTorch, a negative number may wrap around into a uint8. */
static bool fits_dtype(Object number, ScalarType dtype) {
    double x = real_part(number);
    if (imag_part(number) != 0 && !is_complex_type(dtype))
        return dtype == DT_BOOL;
    switch (real_type(dtype)) {
    case DT_U8: return x >= (is_integer(number) ? -UINT8_MAX : 0) && x <= UINT8_MAX;
    case DT_I32: return x >= INT32_MIN && x <= INT32_MAX;
    case DT_I64: return fabs(x) <= 0x1p63;
    case DT_F32: return !isfinite(x) || fabs(x) <= FLT_MAX;
    default: return true;
    }
}

/* A tensor counts as the Python number that it holds. */
static ScalarType fill_type(Object number) {
    ScalarType dtype = result_type(1, &number);
    if (is_complex_type(dtype))
        return DT_C64;
    return is_float_type(dtype) ? DT_F32 : dtype == DT_BOOL ? DT_BOOL : DT_I64;
}

/* The row's data is the number, unless there is a `fill_value`. `input` gives the defaults. */
static Object fill(Tracer *t) {
    Tensor *like = has_arg(t, "input") ? tensor_arg(t, "input") : NULL;
    Object number = has_arg(t, "fill_value") ? arg(t, "fill_value") : FLOAT(row_data(t));
    Shape shape = like && !has_arg(t, "size") ? like->shape : shape_arg(t, "size");
    ScalarType dtype = dtype_arg(t, "dtype", like ? like->dtype : fill_type(number));
    if (is_tensor(number) && number.tensor->shape.rank > 0)
        fail(t, CODE_SHAPE_MISMATCH, "fills with one number, not %s", describe(t, number));
    if (is_number(number) && !fits_dtype(number, dtype))
        fail(t, CODE_BAD_ARGUMENT, "cannot hold %s in %s", object_text(t, number),
             scalar_type_name(dtype));
    return new_result(t, read_operand(t, number, dtype, shape), dtype);
}

/* Each element's index along `dim`: in int32 where that is enough, since it compares faster. */
static Object positions(Tracer *t) {
    Shape shape = shape_arg(t, "size");
    if (shape.rank == 0)
        return real_result(t, ir_full(t->b, (Type){DT_I32, shape}, 0));
    int axis = axis_arg(t, "dim", shape.rank);
    DType dtype = dtype_arg(t, "dtype", dim_max(shape.dims[axis]) < INT32_MAX ? DT_I32 : DT_I64);
    return real_result(t, ir_iota(t->b, (Type){dtype, shape}, axis));
}

static Object uniform(Tracer *t) {
    Type type = {dtype_arg(t, "dtype", DT_F32), shape_arg(t, "size")};
    return real_result(t, draw_uniform(t, type));
}

static Object random_is_fixed(Tracer *t) {
    return BOOL(t->ctx->options.fixed_random);
}

#define SIZED "(*size: ints, dtype: dtype = None)"
#define ALIKE "(input: Tensor, *, dtype: dtype = None)"
#define BESIDE "(input: Tensor, *size: ints, dtype: dtype = None)"
#define FILLED "fill_value: Tensor|number, *, dtype: dtype = None)"

const Operation factory_operations[] = {
    {"empty" SIZED, TORCH | FACTORY | VARYING, fill, 0},
    {"zeros" SIZED, TORCH | FACTORY | VARYING, fill, 0},
    {"ones" SIZED, TORCH | FACTORY | VARYING, fill, 1},
    {"full(size: ints, " FILLED, TORCH | FACTORY | VARYING, fill, 0},
    {"empty_like" ALIKE, TORCH | FACTORY | LIKE | POINTWISE | VARYING, fill, 0},
    {"zeros_like" ALIKE, TORCH | FACTORY | LIKE | POINTWISE | VARYING, fill, 0},
    {"ones_like" ALIKE, TORCH | FACTORY | LIKE | POINTWISE | VARYING, fill, 1},
    {"full_like(input: Tensor, " FILLED, TORCH | FACTORY | LIKE | POINTWISE | VARYING, fill, 0},
    {"new_empty" BESIDE, METHOD | FACTORY | LIKE | VARYING, fill, 0},
    {"new_zeros" BESIDE, METHOD | FACTORY | LIKE | VARYING, fill, 0},
    {"new_ones" BESIDE, METHOD | FACTORY | LIKE | VARYING, fill, 1},
    {"new_full(input: Tensor, size: ints, " FILLED, METHOD | FACTORY | LIKE | VARYING, fill, 0},

    {"_positions(size: ints, dim: int = 0, dtype: dtype = None)", INTERNAL | VARYING, positions, 0},
    {"_random(size: ints, dtype: dtype = None)", INTERNAL | VARYING, uniform, 0},
    {"_random_is_fixed()", INTERNAL, random_is_fixed, 0},
    {0},
};
