/* What the families of operations share. */
#pragma once

#include "frontend/operation.h"

/* The forms of most operations. */
#define TENSOR_FUNCTION (TORCH | METHOD)
#define EACH_ELEMENT (TENSOR_FUNCTION | INPLACE | POINTWISE | VARYING)

static inline Object new_result(Tracer *t, Value *value, ScalarType dtype) {
    return TENSOR(tensor_of_type(t, value, dtype));
}

static inline Object real_result(Tracer *t, Value *value) {
    return TENSOR(tensor_new(t, value));
}

static inline Value *read_as(Tracer *t, Tensor *x, ScalarType dtype) {
    return read_operand(t, TENSOR(x), dtype, x->shape);
}

static inline const char *text_of(Tracer *t, Shape shape) {
    return shape_text(t->arena, shape);
}

/* The shape of the value that holds a tensor. */
static inline Shape value_shape(Shape shape, ScalarType dtype) {
    return is_complex_type(dtype) ? shape_insert(shape, shape.rank, DIM(2)) : shape;
}

static inline _Noreturn void refuse_dtype(Tracer *t, ScalarType dtype) {
    fail(t, CODE_DTYPE_MISMATCH, "does not take %s tensors", scalar_type_name(dtype));
}

static inline void require_dtype(Tracer *t, ScalarType dtype, OperandTypes allowed) {
    if (!(allowed & 1 << dtype))
        refuse_dtype(t, dtype);
}
