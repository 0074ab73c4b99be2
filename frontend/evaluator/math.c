/* Python's `math`, on numbers that are known now and on those of a schedule. */
#include <math.h>
#include <stdlib.h>

#include "frontend/evaluator/evaluator.h"

Object real_arg(Tracer *t, const char *name) {
    Object x = arg(t, name);
    if (is_tensor(x))
        x = tensor_item(t, x.tensor);
    if (!is_real(x) && !is_varying(x))
        fail(t, CODE_BAD_ARGUMENT, "takes a real number, not %s", describe(t, x));
    return x;
}

static Object checked(Tracer *t, double result, double x, double y) {
    if (!isfinite(result) && isfinite(x) && isfinite(y))
        fail(t, CODE_BAD_ARGUMENT, "has no finite value at %s", object_text(t, FLOAT(x)));
    return FLOAT(result);
}

/* An elementwise operation of the IR; `y` is None for one that has one operand. */
static Object compute(Tracer *t, Op op, Object x, Object y) {
    if (is_varying(x) || is_varying(y)) {
        Value *first = scheduled_value(t, x);
        return scheduled(is_none(y) ? ir_unary(t->b, op, first)
                                    : ir_binary(t->b, op, first, scheduled_value(t, y)));
    }
    Scalar args[] = {{.real = real_part(x)}, {.real = is_none(y) ? 0 : real_part(y)}};
    return checked(t, op_evaluate(op, DT_F64, DT_F64, args).real, args[0].real, args[1].real);
}

static Object elementwise(Tracer *t) {
    return compute(t, row_data(t), real_arg(t, "x"),
                   op_info(row_data(t))->operands == 2 ? real_arg(t, "y") : NONE);
}

static Object arc_tangent(Tracer *t) {
    return compute(t, OP_ATAN2, real_arg(t, "x"), FLOAT(1));
}

static Object to_whole(Tracer *t) {
    Object x = real_arg(t, "x");
    if (is_whole(x))
        return x.kind == OBJ_SIZE ? size_object(x.dim) : INT(x.integer);
    if (round_to_size(x, row_data(t), &x))
        return x;
    if (is_real(x))
        note_decision(t, OPERATOR_FLOOR_DIV, FLOAT(row_data(t) == OP_CEIL ? -x.real : x.real),
                      INT(1));
    x = compute(t, row_data(t), x, NONE);
    return is_runtime_number(x) ? whole_number(t, x) : INT(truncate_to_int(t, x.real));
}

/* `log2` and `log10` are exact at the powers of their base, which a quotient misses by a bit. */
static Object whole_if_near(Tracer *t, Object number) {
    Builder *b = t->b;
    Value *x = scheduled_value(t, number), *whole = ir_unary(b, OP_ROUND, x);
    Value *error = ir_unary(b, OP_ABS, ir_sub(b, x, whole));
    Value *bound = ir_binary_number(b, OP_MUL, ir_unary(b, OP_ABS, whole), 0x1p-51);
    return scheduled(ir_select(b, ir_binary(b, OP_LE, error, bound), whole, x));
}

/* At a power of the base, the last bit of `log(x)` decides `int(math.log(x, base))`: use Python's.
 */
static Object as_python_at_powers(Tracer *t, Object logarithm, Object x, int64_t base) {
    Builder *b = t->b;
    Value *result = scheduled_value(t, logarithm), *number = scheduled_value(t, x);
    for (int64_t power = 1; power <= ((int64_t)1 << 53) / base;) {
        power *= base;
        result = ir_select(b, ir_binary_number(b, OP_EQ, number, (double)power),
                           ir_full(b, result->type, log((double)power)), result);
    }
    return scheduled(result);
}

static Object logarithm(Tracer *t) {
    Object x = real_arg(t, "x"), base = row_data(t) ? INT(row_data(t)) : arg(t, "base");
    if (row_data(t) && is_real(x)) /* exact at the powers of the base */
        return checked(t, (row_data(t) == 2 ? log2 : log10)(real_part(x)), real_part(x), 0);
    Object result = compute(t, OP_LOG, x, NONE);
    if (is_none(base))
        return result;
    base = row_data(t) ? base : real_arg(t, "base");
    if (!row_data(t) && is_varying(x) && is_real(base) && real_part(base) >= 2 &&
        real_part(base) <= 0x1p53)
        result = as_python_at_powers(t, result, x, (int64_t)real_part(base));
    result = apply_binary(t, OPERATOR_DIV, result, compute(t, OP_LOG, base, NONE));
    return row_data(t) ? whole_if_near(t, result) : result;
}

/* The functions that a schedule cannot use on a number that changes. */
enum { TAN, ASIN, ACOS, SINH, COSH, ASINH, ACOSH, ATANH, ERFC, GAMMA, LGAMMA, CBRT };

static double fixed_arg(Tracer *t, const char *name) {
    Object x = real_arg(t, name);
    if (is_varying(x))
        fail(t, CODE_UNSUPPORTED, "cannot take a number that varies at run time");
    return real_part(x);
}

static Object fixed(Tracer *t) {
    static double (*const functions[])(double) = {
        [TAN] = tan,   [ASIN] = asin,    [ACOS] = acos,     [SINH] = sinh,
        [COSH] = cosh, [ASINH] = asinh,  [ACOSH] = acosh,   [ATANH] = atanh,
        [ERFC] = erfc, [GAMMA] = tgamma, [LGAMMA] = lgamma, [CBRT] = cbrt,
    };
    double x = fixed_arg(t, "x");
    return checked(t, functions[row_data(t)](x), x, 0);
}

static Object hypotenuse(Tracer *t) {
    return FLOAT(hypot(fixed_arg(t, "x"), fixed_arg(t, "y")));
}

static Object angle(Tracer *t) {
    return apply_binary(t, OPERATOR_MUL, real_arg(t, "x"),
                        FLOAT(row_data(t) ? 180 / M_PI : M_PI / 180));
}

static Object classify(Tracer *t) {
    if (arg(t, "x").kind == OBJ_SIZE)
        return BOOL(row_data(t) == FP_NORMAL);
    Object number = real_arg(t, "x");
    if (is_runtime_number(number) && row_data(t) == FP_NAN)
        return varying_binary(t, OPERATOR_NE, number, number);
    if (is_varying(number))
        return varying_binary(t, row_data(t) == FP_NORMAL ? OPERATOR_LT : OPERATOR_EQ,
                              compute(t, OP_ABS, number, NONE), FLOAT(INFINITY));
    double x = real_part(number);
    return BOOL(row_data(t) == FP_NORMAL ? isfinite(x) : fpclassify(x) == row_data(t));
}

static int64_t natural_arg(Tracer *t) {
    if (int_arg(t, "n") < 0)
        fail(t, CODE_BAD_ARGUMENT, "takes no negative number");
    return int_arg(t, "n");
}

static Object isqrt(Tracer *t) {
    return INT((int64_t)sqrtl((long double)natural_arg(t)));
}

static Object factorial(Tracer *t) {
    Object product = INT(1);
    for (int64_t factor = natural_arg(t); factor > 1; factor--)
        product = apply_binary(t, OPERATOR_MUL, product, INT(factor));
    return product;
}

static Object gcd(Tracer *t) {
    Object a = arg(t, "a"), b = arg(t, "b");
    while (b.integer) {
        Object rest = apply_binary(t, OPERATOR_MOD, a, b);
        a = b;
        b = rest;
    }
    return apply_unary(t, a.integer < 0 ? OPERATOR_NEG : OPERATOR_PLUS, a);
}

const Operation math_operations[] = {
    {"sqrt(x)", MATH, elementwise, OP_SQRT},
    {"exp(x)", MATH, elementwise, OP_EXP},
    {"expm1(x)", MATH, elementwise, OP_EXPM1},
    {"log1p(x)", MATH, elementwise, OP_LOG1P},
    {"sin(x)", MATH, elementwise, OP_SIN},
    {"cos(x)", MATH, elementwise, OP_COS},
    {"tanh(x)", MATH, elementwise, OP_TANH},
    {"erf(x)", MATH, elementwise, OP_ERF},
    {"fabs(x)", MATH, elementwise, OP_ABS},
    {"pow(x, y)", MATH, elementwise, OP_POW},
    {"fmod(x, y)", MATH, elementwise, OP_REM},
    {"atan2(x, y)", MATH, elementwise, OP_ATAN2},
    {"atan(x)", MATH, arc_tangent, 0},
    {"floor(x)", MATH, to_whole, OP_FLOOR},
    {"ceil(x)", MATH, to_whole, OP_CEIL},
    {"trunc(x)", MATH, to_whole, OP_TRUNC},
    {"log(x, base=None)", MATH, logarithm, 0},
    {"log2(x)", MATH, logarithm, 2},
    {"log10(x)", MATH, logarithm, 10},
    {"radians(x)", MATH, angle, false},
    {"degrees(x)", MATH, angle, true},
    {"tan(x)", MATH, fixed, TAN},
    {"asin(x)", MATH, fixed, ASIN},
    {"acos(x)", MATH, fixed, ACOS},
    {"sinh(x)", MATH, fixed, SINH},
    {"cosh(x)", MATH, fixed, COSH},
    {"asinh(x)", MATH, fixed, ASINH},
    {"acosh(x)", MATH, fixed, ACOSH},
    {"atanh(x)", MATH, fixed, ATANH},
    {"erfc(x)", MATH, fixed, ERFC},
    {"gamma(x)", MATH, fixed, GAMMA},
    {"lgamma(x)", MATH, fixed, LGAMMA},
    {"cbrt(x)", MATH, fixed, CBRT},
    {"hypot(x, y)", MATH, hypotenuse, 0},
    {"isnan(x)", MATH, classify, FP_NAN},
    {"isinf(x)", MATH, classify, FP_INFINITE},
    {"isfinite(x)", MATH, classify, FP_NORMAL},
    {"isqrt(n: int)", MATH, isqrt, 0},
    {"factorial(n: int)", MATH, factorial, 0},
    {"gcd(a: int, b: int)", MATH, gcd, 0},
    {0},
};
