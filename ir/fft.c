#include "ir/fft.h"

#include <math.h>

Complex ir_fft(Builder *b, Complex rows) {
    Shape shape = rows.real->type.shape;
    Type type = {rows.real->type.dtype, shape_insert(shape, 1, DIM(2))};
    Value *both = ir_value(b, OP_FFT, type, (Attributes){0}, 2, (Value *[]){rows.real, rows.imag});
    View part = view_without_axes(view_whole(type.shape), AXIS(1));
    Value *real = ir_view(b, both, part);
    part.offset = shape.dims[1];
    return (Complex){real, ir_view(b, both, part)};
}

static Value *root_part(Builder *b, Op op, Value *angle, Value *is_on_axis, DType dtype) {
    Value *part = ir_unary(b, op, angle);
    return ir_cast(b, ir_select(b, is_on_axis, ir_unary(b, OP_ROUND, part), part), dtype);
}

Complex ir_roots_of_unity(Builder *b, Value *k, Dim n, DType dtype) {
    Value *count = ir_dim(b, k->type, n);
    Value *whole_turns = ir_mul(b, ir_unary(b, OP_FLOOR, ir_div(b, k, count)), count);
    Value *turn = ir_div(b, ir_sub(b, k, whole_turns), count);
    Value *quarters = ir_binary_number(b, OP_MUL, turn, 4);
    Value *is_on_axis = ir_binary(b, OP_EQ, quarters, ir_unary(b, OP_FLOOR, quarters));
    Value *angle = ir_binary_number(b, OP_MUL, turn, -2 * M_PI);
    Value *real = root_part(b, OP_COS, angle, is_on_axis, dtype);
    return (Complex){real, root_part(b, OP_SIN, angle, is_on_axis, dtype)};
}
