/*
 * Interval arithmetic, which bounds the numbers that come from data: `mask.sum()` is at most the
 * mask's size, and `x.clamp(0, 9)` at most 9. A NaN lies in every interval.
 */
#include <math.h>

#include "frontend/tensor/storage.h"

/* What lies further back than this is taken to be anything. */
enum { MOST_VISITS = 200 };

/* Doubles hold every integer up to this. */
#define LARGEST_EXACT 0x1p53

static Interval follow(const Value *value, int *visits);

static Interval of_dtype(DType dtype) {
    switch (dtype) {
    case DT_BOOL: return (Interval){0, 1};
    case DT_U8: return (Interval){0, UINT8_MAX};
    case DT_I32: return (Interval){INT32_MIN, INT32_MAX};
    default: return (Interval){-INFINITY, INFINITY};
    }
}

static Interval of_dim(Dim d) {
    return (Interval){(double)dim_min(d), (double)dim_max(d)};
}

static Interval hull(Interval a, Interval b) {
    return (Interval){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static Interval with_zero(Interval a) {
    return hull(a, (Interval){0, 0});
}

static bool is_finite(Interval a) {
    return isfinite(a.low) && isfinite(a.high);
}

/* For an operation that is monotonic in each operand. */
static Interval at_corners(Op op, Interval a, Interval b) {
    Interval result = {INFINITY, -INFINITY};
    for (int i = 0; i < 4; i++) {
        Scalar args[] = {{.real = i & 1 ? a.low : a.high}, {.real = i & 2 ? b.low : b.high}};
        double corner = op_evaluate(op, DT_F64, DT_F64, args).real;
        result = isnan(corner) ? of_dtype(DT_F64) : hull(result, (Interval){corner, corner});
    }
    return result;
}

static Interval of_binary(const Value *value, Interval a, Interval b) {
    bool is_float = dtype_is_float(value->type.dtype);
    switch (value->op) {
    case OP_MAX:
    case OP_MIN: return at_corners(value->op, a, b);
    case OP_REM: {
        double most = fmax(fmax(-b.low, b.high) - !is_float, 0);
        return (Interval){a.low < 0 ? -most : 0, most};
    }
    case OP_DIV: {
        Interval exact = b.low > 0 ? at_corners(OP_DIV, a, b) : of_dtype(DT_F64);
        return is_float ? exact : at_corners(OP_TRUNC, exact, exact);
    }
    default: return is_finite(a) && is_finite(b) ? at_corners(value->op, a, b) : of_dtype(DT_F64);
    }
}

static Interval of_fold(const Value *value, Interval a) {
    Shape shape = value->args[0]->type.shape;
    AxisSet axes = value->op == OP_SCAN ? AXIS(value->attr.axis) : value->attr.axes;
    Interval count = of_dim(shape_count(shape_remove(shape, ~axes)));
    if (value->attr.fold == FOLD_MAX || value->attr.fold == FOLD_MIN)
        return count.low > 0 ? a : of_dtype(DT_F64);
    if (value->attr.fold != FOLD_SUM || dtype_is_float(value->type.dtype))
        return of_dtype(DT_F64);
    return at_corners(OP_MUL, a, value->op == OP_SCAN ? with_zero(count) : count);
}

/* A float may be NaN, which becomes the integer 0. */
static Interval of_cast(const Value *value, Interval a) {
    if (value->type.dtype == DT_BOOL)
        return of_dtype(DT_BOOL);
    bool truncates =
        dtype_is_float(value->args[0]->type.dtype) && !dtype_is_float(value->type.dtype);
    return truncates ? with_zero(at_corners(OP_TRUNC, a, a)) : a;
}

static Interval of_operands(const Value *value, int first, int *visits) {
    Interval all = follow(value->args[first], visits);
    for (int i = first + 1; i < value->arg_count; i++)
        all = hull(all, follow(value->args[i], visits));
    return all;
}

/* As if the result's type could hold any number exactly. */
static Interval of_operation(const Value *value, int *visits) {
    switch (value->op) {
    case OP_CONSTANT: {
        Scalar scalar = value->attr.scalar;
        double number = dtype_is_float(value->type.dtype) ? scalar.real : (double)scalar.integer;
        return (Interval){number, number};
    }
    case OP_DIM: return of_dim(value->attr.dim);
    case OP_IOTA:
    case OP_ARGSORT:
        return (Interval){0, fmax(of_dim(value->type.shape.dims[value->attr.axis]).high - 1, 0)};
    case OP_VIEW:
    case OP_GATHER:
    case OP_PLACE:
    case OP_DETACH:
    case OP_TRACK:
    case OP_SURROGATE: return follow(value->args[0], visits);
    case OP_INSERT:
    case OP_CONCAT:
    case OP_MERGE: return of_operands(value, 0, visits);
    case OP_SELECT: return of_operands(value, 1, visits);
    case OP_CAST: return of_cast(value, follow(value->args[0], visits));
    case OP_REDUCE:
    case OP_SCAN: return of_fold(value, follow(value->args[0], visits));
    case OP_NEG:
    case OP_FLOOR:
    case OP_CEIL:
    case OP_ROUND:
    case OP_TRUNC:
    case OP_SQRT: {
        Interval a = follow(value->args[0], visits);
        return at_corners(value->op, a, a);
    }
    case OP_ADD:
    case OP_SUB:
    case OP_MUL:
    case OP_DIV:
    case OP_REM:
    case OP_MAX:
    case OP_MIN: {
        Interval second = follow(value->args[1], visits);
        return of_binary(value, follow(value->args[0], visits), second);
    }
    default: return of_dtype(DT_F64);
    }
}

static Interval follow(const Value *value, int *visits) {
    DType dtype = value->type.dtype;
    Interval any = of_dtype(dtype);
    if (++*visits > MOST_VISITS)
        return any;
    Interval exact = of_operation(value, visits);
    if (!(exact.low <= exact.high))
        return any;
    if (dtype == DT_F32)
        return (Interval){(float)exact.low, (float)exact.high};
    if (dtype == DT_F64)
        return exact;
    /* An integer that leaves its type wraps around. Only a limit set by `clamp` is safe from that.
     */
    bool only_chooses = value->op == OP_MAX || value->op == OP_MIN || value->op == OP_VIEW;
    Interval safe = {fmax(any.low, -LARGEST_EXACT), fmin(any.high, LARGEST_EXACT)};
    if (only_chooses)
        return (Interval){exact.low < safe.low ? any.low : fmin(exact.low, safe.high),
                          exact.high > safe.high ? any.high : fmax(exact.high, safe.low)};
    return exact.low >= safe.low && exact.high <= safe.high ? exact : any;
}

Interval interval_of(const Value *value) {
    return follow(value, &(int){0});
}
