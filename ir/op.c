#include "ir/op.h"

#include <math.h>
#include <string.h>

static const OpInfo ops[] = {
#define OP(id, spelling, count, attributes, stage)                                                 \
    {.name = (spelling),                                                                           \
     .operands = (count),                                                                          \
     .form = FORM_##attributes,                                                                    \
     .last_stage = STAGE_##stage},
#define ELEMENTWISE(id, spelling, count, types, result, cost)                                      \
    {spelling, count, FORM_NONE, STAGE_SCHEDULED, true, TAKES_##types, GIVES_##result, cost},
#include "ir/ops.def"
#undef ELEMENTWISE
#undef OP
};

const OpInfo *op_info(Op op) {
    return &ops[op];
}

bool op_from_name(const char *name, Op *op) {
    for (int i = 0; i < COUNT_OF(ops); i++) {
        if (strcmp(name, ops[i].name) == 0) {
            *op = (Op)i;
            return true;
        }
    }
    return false;
}

const char *fold_name(Fold fold) {
    static const char *const names[] = {"sum", "product", "max", "min", "replace"};
    return names[fold];
}

Op fold_op(Fold fold) {
    return fold == FOLD_SUM       ? OP_ADD
           : fold == FOLD_PRODUCT ? OP_MUL
           : fold == FOLD_MAX     ? OP_MAX
                                  : OP_MIN;
}

Scalar fold_identity(Fold fold, DType dtype) {
    if (fold == FOLD_MAX)
        return scalar_from_double(dtype, dtype == DT_BOOL ? 0 : -INFINITY);
    return scalar_from_double(dtype, fold == FOLD_MIN ? INFINITY : fold == FOLD_PRODUCT ? 1 : 0);
}

static double evaluate_real(Op op, double x, double y) {
    switch (op) {
    case OP_NEG: return -x;
    case OP_ABS: return fabs(x);
    case OP_SQRT: return sqrt(x);
    case OP_EXP: return exp(x);
    case OP_EXPM1: return expm1(x);
    case OP_LOG: return log(x);
    case OP_LOG1P: return log1p(x);
    case OP_SIN: return sin(x);
    case OP_COS: return cos(x);
    case OP_TANH: return tanh(x);
    case OP_ERF: return erf(x);
    case OP_FLOOR: return floor(x);
    case OP_CEIL: return ceil(x);
    case OP_ROUND: return nearbyint(x);
    case OP_TRUNC: return trunc(x);
    case OP_ADD: return x + y;
    case OP_SUB: return x - y;
    case OP_MUL: return x * y;
    case OP_DIV: return x / y;
    case OP_REM: return fmod(x, y);
    case OP_POW: return pow(x, y);
    case OP_ATAN2: return atan2(x, y);
    case OP_MAX: return isnan(x) || x > y ? x : y;
    case OP_MIN: return isnan(x) || x < y ? x : y;
    case OP_EQ: return x == y;
    case OP_NE: return x != y;
    case OP_LT: return x < y;
    case OP_LE: return x <= y;
    default: return x;
    }
}

static int64_t evaluate_integer(Op op, DType dtype, int64_t x, int64_t y) {
    uint64_t a = (uint64_t)x, b = (uint64_t)y;
    unsigned width = 8 * (unsigned)dtype_bytes(dtype);
    switch (op) {
    case OP_NEG: return (int64_t)-a;
    case OP_ABS: return x < 0 ? (int64_t)-a : x;
    case OP_NOT: return dtype == DT_BOOL ? !x : ~x;
    case OP_ADD: return (int64_t)(a + b);
    case OP_SUB: return (int64_t)(a - b);
    case OP_MUL: return (int64_t)(a * b);
    case OP_DIV: return y == 0 ? 0 : y == -1 ? (int64_t)-a : x / y;
    case OP_REM: return y == 0 || y == -1 ? 0 : x % y;
    case OP_MAX: return MAX(x, y);
    case OP_MIN: return MIN(x, y);
    case OP_AND: return x & y;
    case OP_OR: return x | y;
    case OP_XOR: return x ^ y;
    case OP_SHL: return (int64_t)(a << b % width);
    case OP_SHR: return (int64_t)((a & UINT64_MAX >> (64 - width)) >> b % width);
    case OP_EQ: return x == y;
    case OP_NE: return x != y;
    case OP_LT: return x < y;
    case OP_LE: return x <= y;
    default: return x;
    }
}

Scalar op_evaluate(Op op, DType result, DType operand, const Scalar *args) {
    if (op == OP_SELECT)
        return args[0].integer ? args[1] : args[2];
    if (op == OP_FMA && result == DT_F32)
        return (Scalar){.real =
                            fmaf((float)args[0].real, (float)args[1].real, (float)args[2].real)};
    if (op == OP_FMA)
        return (Scalar){.real = fma(args[0].real, args[1].real, args[2].real)};
    Scalar x = args[0], y = args[ops[op].operands - 1];
    if (operand == DT_BF16)
        return scalar_from_double(result, bf16_value(x));
    if (dtype_is_float(operand))
        return scalar_from_double(result, evaluate_real(op, x.real, y.real));
    return scalar_from_int(result, evaluate_integer(op, operand, x.integer, y.integer));
}
