/* The elementwise operations that are one primitive. elementwise.torch builds the rest on them. */
#include "frontend/ops/support.h"

static Object constant_tensor(Tracer *t, Object number, ScalarType dtype) {
    return new_result(t, read_operand(t, number, dtype, SCALAR_SHAPE), dtype);
}

static Object as_tensor_of(Tracer *t, Object x, ScalarType dtype) {
    return is_tensor(x) ? TENSOR(tensor_cast(t, x.tensor, dtype)) : constant_tensor(t, x, dtype);
}

/* The real or the imaginary part of any operand. */
static Object part_of(Tracer *t, Object x, int part, DType dtype) {
    if (is_varying(x))
        return constant_tensor(t, part ? INT(0) : x, dtype);
    if (!is_tensor(x))
        return constant_tensor(t, FLOAT(part ? imag_part(x) : real_part(x)), dtype);
    if (is_complex_type(x.tensor->dtype))
        return as_tensor_of(t, TENSOR(tensor_part(t, x.tensor, part)), dtype);
    return as_tensor_of(t, part ? INT(0) : x, dtype);
}

/* complex.torch has a function of the operands' parts for each primitive that extends to them. */
static Object on_parts(Tracer *t, Op op, ScalarType dtype, int count, const Object *operands) {
    Object parts[6];
    int part_count = 0;
    for (int i = 0; i < count; i++)
        for (int part = 0; part < 2; part++)
            parts[part_count++] = part_of(t, operands[i], part, real_type(dtype));
    return invoke(t, arena_printf(t->arena, "_complex_%s", op_info(op)->name), part_count, parts);
}

static Object apply_unary(Tracer *t, Op op, ScalarType dtype) {
    Tensor *x = tensor_arg(t, "input");
    return real_result(t, ir_unary(t->b, op, read_as(t, x, dtype)));
}

static Object real_function(Tracer *t) {
    ScalarType dtype = floating_type(tensor_arg(t, "input")->dtype);
    require_dtype(t, dtype, TAKES_FLOATS);
    return apply_unary(t, row_data(t), dtype);
}

static Object analytic_function(Tracer *t) {
    Object x = arg(t, "input");
    if (is_complex_type(x.tensor->dtype))
        return on_parts(t, row_data(t), x.tensor->dtype, 1, &x);
    return real_function(t);
}

static Object signed_function(Tracer *t) {
    ScalarType dtype = tensor_arg(t, "input")->dtype;
    if (is_complex_type(dtype))
        return analytic_function(t);
    require_dtype(t, dtype, TAKES_NUMBERS);
    return apply_unary(t, row_data(t), dtype);
}

static Object rounding(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    require_dtype(t, x->dtype, TAKES_NUMBERS);
    if (is_float_type(x->dtype))
        return apply_unary(t, row_data(t), x->dtype);
    return real_result(t, tensor_read(t, x));
}

static Object relu(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    require_dtype(t, x->dtype, TAKES_NUMBERS);
    if (is_float_type(x->dtype))
        return apply_unary(t, OP_RELU, x->dtype);
    return real_result(t, ir_binary_number(t->b, OP_MAX, tensor_read(t, x), 0));
}

static Object bitwise_not(Tracer *t) {
    ScalarType dtype = tensor_arg(t, "input")->dtype;
    require_dtype(t, dtype, TAKES_BITS);
    return apply_unary(t, OP_NOT, dtype);
}

static Object apply_binary(Tracer *t, Op op, ScalarType dtype, Object x, Object y) {
    require_dtype(t, dtype, op_info(op)->takes);
    Shape shape = result_shape(t, OBJECTS(x, y));
    Value *left = read_operand(t, x, dtype, shape);
    return real_result(t, ir_binary(t->b, op, left, read_operand(t, y, dtype, shape)));
}

static Object apply_arithmetic(Tracer *t, Op op, ScalarType dtype, Object x, Object y) {
    if (is_complex_type(dtype))
        return on_parts(t, op, dtype, OBJECTS(x, y));
    if (dtype == DT_BOOL && (op == OP_ADD || op == OP_MUL))
        op = op == OP_ADD ? OP_OR : OP_AND;
    return apply_binary(t, op, dtype, x, y);
}

static Object binary(Tracer *t) {
    Object x = arg_at(t, 0), y = arg_at(t, 1);
    return apply_binary(t, row_data(t), result_type(OBJECTS(x, y)), x, y);
}

static Object swapped_binary(Tracer *t) {
    Object x = arg_at(t, 0), y = arg_at(t, 1);
    result_shape(t, OBJECTS(x, y)); /* a mismatch is told in the user's order */
    return apply_binary(t, row_data(t), result_type(OBJECTS(x, y)), y, x);
}

static Object arithmetic(Tracer *t) {
    Object x = arg_at(t, 0), y = arg_at(t, 1);
    return apply_arithmetic(t, row_data(t), result_type(OBJECTS(x, y)), x, y);
}

static Object float_arithmetic(Tracer *t) {
    Object x = arg_at(t, 0), y = arg_at(t, 1);
    return apply_arithmetic(t, row_data(t), floating_type(result_type(OBJECTS(x, y))), x, y);
}

static Object arctangent(Tracer *t) {
    Object y = arg_at(t, 0), x = arg_at(t, 1);
    return apply_binary(t, OP_ATAN2, floating_type(result_type(OBJECTS(y, x))), y, x);
}

/* x * y + z, as one operation for real floats. */
static Object apply_multiply_add(Tracer *t, ScalarType dtype, Object x, Object y, Object z) {
    if (!is_float_type(dtype))
        return apply_arithmetic(t, OP_ADD, dtype, z, apply_arithmetic(t, OP_MUL, dtype, x, y));
    Shape shape = result_shape(t, OBJECTS(z, x, y));
    Value *addend = read_operand(t, z, dtype, shape);
    Value *factor = read_operand(t, x, dtype, shape);
    return real_result(t, ir_fma(t->b, factor, read_operand(t, y, dtype, shape), addend));
}

static Object multiply_add(Tracer *t) {
    Object x = arg(t, "x"), y = arg(t, "y"), z = arg(t, "addend");
    return apply_multiply_add(t, result_type(OBJECTS(x, y, z)), x, y, z);
}

/* PyTorch rounds `x + alpha * y` once. */
static Object add_scaled(Tracer *t) {
    Object x = arg(t, "input"), y = arg(t, "other"), alpha = arg(t, "alpha");
    ScalarType dtype = result_type(OBJECTS(x, y));
    if (row_data(t) == OP_SUB && (result_type(1, &x) == DT_BOOL || result_type(1, &y) == DT_BOOL))
        fail(t, CODE_DTYPE_MISMATCH, "does not take bools: use `~` to invert a mask, or `^`");
    if (!is_whole(alpha) && !can_cast(result_type(1, &alpha), dtype))
        fail(t, CODE_DTYPE_MISMATCH, "cannot scale %s tensors by %s", scalar_type_name(dtype),
             describe(t, alpha));
    if (!is_varying(alpha) && real_part(alpha) == 1 && imag_part(alpha) == 0)
        return apply_arithmetic(t, row_data(t), dtype, x, y);
    if (!is_float_type(dtype) || is_varying(alpha))
        return apply_arithmetic(t, row_data(t), dtype, x,
                                apply_arithmetic(t, OP_MUL, dtype, y, alpha));
    double factor = row_data(t) == OP_SUB ? -real_part(alpha) : real_part(alpha);
    return apply_multiply_add(t, dtype, y, FLOAT(factor), x);
}

static Object where(Tracer *t) {
    Object condition = arg(t, "condition"), x = arg(t, "input"), y = arg(t, "other");
    if (condition.tensor->dtype != DT_BOOL && condition.tensor->dtype != DT_U8)
        fail(t, CODE_DTYPE_MISMATCH, "takes a bool condition, not %s", describe(t, condition));
    ScalarType dtype = result_type(OBJECTS(x, y));
    Shape shape = result_shape(t, OBJECTS(condition, x, y));
    if (is_complex_type(dtype))
        return on_parts(t, OP_SELECT, dtype, OBJECTS(condition, x, y));
    Value *chosen = read_operand(t, condition, DT_BOOL, shape);
    Value *if_true = read_operand(t, x, dtype, shape);
    return real_result(t, ir_select(t->b, chosen, if_true, read_operand(t, y, dtype, shape)));
}

static Object from_parts(Tracer *t) {
    Object real = arg(t, "real"), imag = arg(t, "imag");
    ScalarType dtype = real.tensor->dtype;
    if (!is_float_type(dtype) || imag.tensor->dtype != dtype)
        fail(t, CODE_DTYPE_MISMATCH, "takes two parts of one float type, not %s and %s",
             scalar_type_name(dtype), scalar_type_name(imag.tensor->dtype));
    Shape shape = result_shape(t, OBJECTS(real, imag));
    Value *real_value = read_operand(t, real, dtype, shape);
    return TENSOR(tensor_from_parts(t, real_value, read_operand(t, imag, dtype, shape)));
}

/* Each operand as a tensor of the type that they promote to. None stays None. */
static Object promote(Tracer *t) {
    const Sequence *operands = sequence_arg(t, "operands");
    ScalarType dtype = result_type(operands->count, operands->items);
    Object result = new_tuple(t, operands->count, NULL);
    for (int i = 0; i < operands->count; i++)
        if (!is_none(operands->items[i]))
            result.sequence->items[i] = as_tensor_of(t, operands->items[i], dtype);
    return result;
}

/* The contents of `value`, with the gradient of `model`, whose own contents are never computed. */
static Object with_gradient(Tracer *t) {
    Tensor *x = tensor_arg(t, "value");
    Value *value = tensor_read(t, x);
    if (dtype_is_float(value->type.dtype))
        value = ir_binary(t->b, OP_SURROGATE, value,
                          read_operand(t, arg(t, "model"), x->dtype, x->shape));
    return new_result(t, value, x->dtype);
}

#define UNARY "(input: Tensor)"
#define BINARY "(input: Tensor|number, other: Tensor|number)"
#define SCALED "(input: Tensor|number, other: Tensor|number, *, alpha: number = 1)"
#define TENSORS "(input: Tensor, other: Tensor)"
#define COMPARISON (EACH_ELEMENT & ~INPLACE) /* elementwise.torch has the forms in place */

const Operation elementwise_operations[] = {
    {"sqrt" UNARY, EACH_ELEMENT, analytic_function, OP_SQRT},
    {"exp" UNARY, EACH_ELEMENT, analytic_function, OP_EXP},
    {"expm1" UNARY, EACH_ELEMENT | SPECIAL, analytic_function, OP_EXPM1},
    {"log" UNARY, EACH_ELEMENT, analytic_function, OP_LOG},
    {"log1p" UNARY, EACH_ELEMENT | SPECIAL, analytic_function, OP_LOG1P},
    {"sin" UNARY, EACH_ELEMENT, analytic_function, OP_SIN},
    {"cos" UNARY, EACH_ELEMENT, analytic_function, OP_COS},
    {"tanh" UNARY, EACH_ELEMENT | FUNCTIONAL, analytic_function, OP_TANH},
    {"sigmoid" UNARY, EACH_ELEMENT | FUNCTIONAL, analytic_function, OP_SIGMOID},
    {"expit" UNARY, SPECIAL | POINTWISE, analytic_function, OP_SIGMOID},
    {"erf" UNARY, EACH_ELEMENT | SPECIAL, real_function, OP_ERF},
    {"neg|negative" UNARY, EACH_ELEMENT, signed_function, OP_NEG},
    {"abs|absolute" UNARY, EACH_ELEMENT, signed_function, OP_ABS},
    {"floor" UNARY, EACH_ELEMENT, rounding, OP_FLOOR},
    {"ceil" UNARY, EACH_ELEMENT, rounding, OP_CEIL},
    {"trunc|fix" UNARY, EACH_ELEMENT, rounding, OP_TRUNC},
    {"relu(input: Tensor, inplace: bool = False)", EACH_ELEMENT | FUNCTIONAL, relu, 0},
    {"bitwise_not" UNARY, EACH_ELEMENT, bitwise_not, 0},

    {"add" SCALED, EACH_ELEMENT, add_scaled, OP_ADD},
    {"sub|subtract" SCALED, EACH_ELEMENT, add_scaled, OP_SUB},
    {"mul|multiply" BINARY, EACH_ELEMENT, arithmetic, OP_MUL},
    {"true_divide" BINARY, EACH_ELEMENT, float_arithmetic, OP_DIV},
    {"atan2|arctan2" TENSORS, EACH_ELEMENT, arctangent, 0},
    {"maximum" TENSORS, TENSOR_FUNCTION | POINTWISE, binary, OP_MAX},
    {"minimum" TENSORS, TENSOR_FUNCTION | POINTWISE, binary, OP_MIN},
    {"bitwise_and" BINARY, EACH_ELEMENT, binary, OP_AND},
    {"bitwise_or" BINARY, EACH_ELEMENT, binary, OP_OR},
    {"bitwise_xor" BINARY, EACH_ELEMENT, binary, OP_XOR},
    {"eq" BINARY, COMPARISON, arithmetic, OP_EQ},
    {"ne|not_equal" BINARY, COMPARISON, arithmetic, OP_NE},
    {"lt|less" BINARY, COMPARISON, binary, OP_LT},
    {"le|less_equal" BINARY, COMPARISON, binary, OP_LE},
    {"gt|greater" BINARY, COMPARISON, swapped_binary, OP_LT},
    {"ge|greater_equal" BINARY, COMPARISON, swapped_binary, OP_LE},
    {"complex(real: Tensor, imag: Tensor)", TORCH | POINTWISE, from_parts, 0},

    {"_round" UNARY, INTERNAL, rounding, OP_ROUND},
    {"_power" BINARY, INTERNAL | VARYING, arithmetic, OP_POW},
    {"_multiply_add(x: Tensor|number, y: Tensor|number, addend: Tensor|number)", INTERNAL | VARYING,
     multiply_add, 0},
    {"_quotient" BINARY, INTERNAL | VARYING, binary, OP_DIV},
    {"_remainder" BINARY, INTERNAL | VARYING, binary, OP_REM},
    {"_shift_left" BINARY, INTERNAL | VARYING, binary, OP_SHL},
    {"_shift_right" BINARY, INTERNAL | VARYING, binary, OP_SHR},
    {"_where(condition: Tensor, input: Tensor|number, other: Tensor|number)", INTERNAL | VARYING,
     where, 0},
    {"_promote(*operands)", INTERNAL | OWN_ORDER, promote, 0},
    {"_with_gradient(value: Tensor, model: Tensor)", INTERNAL, with_gradient, 0},
    {0},
};
