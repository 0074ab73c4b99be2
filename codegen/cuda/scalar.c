/* Spells scalar arithmetic. C leaves much of it undefined for integers, so those call helpers. */
#include "codegen/cuda/scalar.h"

#include <inttypes.h>
#include <math.h>

static const char *real_constant(Source *s, DType dtype, double number) {
    if (!isfinite(number)) {
        const char *name = isnan(number) ? "NAN" : number > 0 ? "INF" : "(-INF)";
        return dtype == DT_F32 ? name : source_format(s, "double(%s)", name);
    }
    Text digits = {.arena = s->ctx->arena};
    if (dtype == DT_F32) {
        text_append_float(&digits, (float)number);
        text_append(&digits, "f");
    } else {
        text_append_double(&digits, number);
    }
    return signbit(number) ? source_format(s, "(%s)", digits.data) : digits.data;
}

const char *scalar_literal(Source *s, DType dtype, Scalar scalar) {
    if (dtype_is_float(dtype))
        return real_constant(s, dtype, scalar.real);
    int64_t number = scalar.integer;
    if (dtype == DT_BOOL)
        return number ? "true" : "false";
    if (dtype == DT_U8 || dtype == DT_BF16)
        return source_format(s, "%s(%" PRId64 ")", source_type(dtype), number);
    const char *suffix = dtype == DT_I64 ? "ll" : "";
    /* The least integer has no literal: its magnitude does not fit the type. */
    if (number == (dtype == DT_I64 ? INT64_MIN : INT32_MIN))
        return source_format(s, "(%" PRId64 "%s - 1)", number + 1, suffix);
    if (number < 0)
        return source_format(s, "(%" PRId64 "%s)", number, suffix);
    return source_format(s, "%" PRId64 "%s", number, suffix);
}

typedef struct {
    Source *source;
    DType dtype;       /* of the operands */
    const char *x, *y; /* y is NULL for one operand */
} Operands;

static const char *call(const Operands *o, const char *name) {
    return source_format(o->source, "%s(%s%s%s)", name, o->x, o->y ? ", " : "", o->y ? o->y : "");
}

static const char *call_math(const Operands *o, const char *name) {
    return call(o, o->dtype == DT_F32 ? source_format(o->source, "%sf", name) : name);
}

static const char *infix(const Operands *o, const char *symbol) {
    return source_format(o->source, "%s %s %s", o->x, symbol, o->y);
}

static const char *arithmetic(const Operands *o, const char *symbol, const char *for_integers) {
    return dtype_is_float(o->dtype) ? infix(o, symbol) : call(o, for_integers);
}

static const char *negate(const Operands *o) {
    if (dtype_is_float(o->dtype))
        return source_format(o->source, "-%s", o->x);
    Operands from_zero = {o->source, o->dtype, scalar_literal(o->source, o->dtype, (Scalar){0}),
                          o->x};
    return call(&from_zero, "wrapping_sub");
}

static const char *cast(const Operands *o, DType result) {
    if (result != o->dtype && (result == DT_BF16 || o->dtype == DT_BF16))
        return call(o, result == DT_BF16 ? "to_bf16" : "to_float");
    if (result == DT_BOOL)
        return source_format(o->source, "%s != 0", o->x);
    if (!dtype_is_float(o->dtype) || dtype_is_float(result))
        return call(o, source_type(result));
    const char *whole = call(o, result == DT_I32 ? "truncate_i32" : "truncate_i64");
    return result == DT_U8 ? source_format(o->source, "u8(%s)", whole) : whole;
}

const char *scalar_operation(Source *s, Op op, DType result, DType operand,
                             const char *const *args) {
    const Operands *o =
        &(Operands){s, operand, args[0], op_info(op)->operands > 1 ? args[1] : NULL};
    bool is_float = dtype_is_float(operand);
    switch (op) {
    case OP_SQRT:
    case OP_EXP:
    case OP_EXPM1:
    case OP_LOG:
    case OP_LOG1P:
    case OP_SIN:
    case OP_COS:
    case OP_TANH:
    case OP_ERF:
    case OP_FLOOR:
    case OP_CEIL:
    case OP_TRUNC:
    case OP_POW:
    case OP_ATAN2: return call_math(o, op_info(op)->name);
    case OP_ROUND: return call_math(o, "rint");
    case OP_NEG: return negate(o);
    case OP_ABS: return is_float ? call_math(o, "fabs") : call(o, "wrapping_abs");
    case OP_NOT: return source_format(s, "%c%s", operand == DT_BOOL ? '!' : '~', args[0]);
    case OP_CAST: return cast(o, result);
    case OP_ADD: return arithmetic(o, "+", "wrapping_add");
    case OP_SUB: return arithmetic(o, "-", "wrapping_sub");
    case OP_MUL: return arithmetic(o, "*", "wrapping_mul");
    case OP_DIV: return arithmetic(o, "/", "quotient");
    case OP_REM: return is_float ? call_math(o, "fmod") : call(o, "modulo");
    case OP_MAX: return call(o, "maximum");
    case OP_MIN: return call(o, "minimum");
    case OP_AND: return infix(o, "&");
    case OP_OR: return infix(o, "|");
    case OP_XOR: return infix(o, "^");
    case OP_SHL: return call(o, "shift_left");
    case OP_SHR: return call(o, "shift_right");
    case OP_EQ: return infix(o, "==");
    case OP_NE: return infix(o, "!=");
    case OP_LT: return infix(o, "<");
    case OP_LE: return infix(o, "<=");
    case OP_FMA:
        return source_format(s, "fma%s(%s, %s, %s)", operand == DT_F32 ? "f" : "", args[0], args[1],
                             args[2]);
    case OP_SELECT: return source_format(s, "%s ? %s : %s", args[0], args[1], args[2]);
#define OP(name, ...) case OP_##name:
#define ELEMENTWISE(...)
#include "ir/ops.def"
#undef ELEMENTWISE
#undef OP
        break;
    }
    internal_error(s->ctx, "`%s` is not an elementwise operation", op_info(op)->name);
}

const char *scalar_fold(Source *s, Fold fold, DType dtype, const char *a, const char *b) {
    if (fold == FOLD_REPLACE)
        return b;
    return scalar_operation(s, fold_op(fold), dtype, dtype, (const char *[3]){a, b});
}

const char *scalar_fold_function(Source *s, Fold fold, DType dtype) {
    const char *type = source_type(dtype);
    return source_format(s, "[](%s a, %s b) { return %s; }", type, type,
                         scalar_fold(s, fold, dtype, "a", "b"));
}
