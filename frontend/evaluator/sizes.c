/* Python's arithmetic on ints and bools that vary at run time. */
#include <math.h>

#include "frontend/evaluator/evaluator.h"

/* Arithmetic on sizes stays below this. What might not is done on run-time numbers. */
#define LARGEST_SIZE 0x1p58

enum { MOST_SIZE_POWER = 4 };

static double magnitude(Dim d) {
    return fmax(fabs((double)dim_min(d)), fabs((double)dim_max(d)));
}

Dim truth_of_size(Object x) {
    return is_condition(x) ? dim_of_object(x) : dim_not(dim_eq(dim_of_object(x), DIM(0)));
}

static Dim compare_sizes(Operator op, Dim a, Dim b) {
    switch (op) {
    case OPERATOR_EQ: return dim_eq(a, b);
    case OPERATOR_NE: return dim_not(dim_eq(a, b));
    case OPERATOR_LT: return dim_lt(a, b);
    case OPERATOR_LE: return dim_le(a, b);
    case OPERATOR_GT: return dim_lt(b, a);
    default: return dim_le(b, a);
    }
}

static Object divide_sizes(Tracer *t, Operator op, Dim a, Dim b) {
    if (dim_max(b) < 0) {
        Dim result = dim_apply(op == OPERATOR_MOD ? DIM_MOD : DIM_DIV, dim_neg(a), dim_neg(b));
        return size_object(op == OPERATOR_MOD ? dim_neg(result) : result);
    }
    if (!expect_lt(t, 0, b))
        reject(t, CODE_BAD_VALUE, NULL, "this divides by `%s`, which must be positive",
               dim_text(t->arena, b));
    return size_object(op == OPERATOR_MOD ? dim_mod(a, b) : dim_div(a, b));
}

/* False where the result is no size. */
static bool operate_on_sizes(Tracer *t, Operator op, Object x, Object y, Object *result) {
    Dim a = dim_of_object(x), b = dim_of_object(y), power = DIM(1);
    double larger = fmax(magnitude(a), magnitude(b));
    bool are_conditions = is_condition(x) && is_condition(y),
         is_small = !dim_varies(b) && b.bits >= 0;
    if (larger > LARGEST_SIZE)
        return false;
    if (is_comparison(op))
        *result = condition_object(compare_sizes(op, a, b));
    else if (op == OPERATOR_ADD || op == OPERATOR_SUB)
        *result = size_object(op == OPERATOR_ADD ? dim_add(a, b) : dim_sub(a, b));
    else if (op == OPERATOR_MUL && magnitude(a) * magnitude(b) <= LARGEST_SIZE)
        *result = size_object(dim_mul(a, b));
    else if (op == OPERATOR_FLOOR_DIV || op == OPERATOR_MOD)
        *result = divide_sizes(t, op, a, b);
    else if (op == OPERATOR_SHR && is_small)
        *result = size_object(dim_div(a, (int64_t)1 << MIN(b.bits, 59)));
    else if (op == OPERATOR_SHL && is_small && magnitude(a) * exp2((double)b.bits) <= LARGEST_SIZE)
        *result = size_object(dim_mul(a, (int64_t)1 << b.bits));
    else if (op == OPERATOR_AND && are_conditions)
        *result = condition_object(dim_and(a, b));
    else if (op == OPERATOR_AND && is_small && (b.bits & (b.bits + 1)) == 0)
        *result = size_object(dim_mod(a, b.bits + 1));
    else if (op == OPERATOR_OR && are_conditions)
        *result = condition_object(dim_or(a, b));
    else if (op == OPERATOR_XOR && are_conditions)
        *result = condition_object(dim_not(dim_eq(a, b)));
    else if (op == OPERATOR_POW && is_small && b.bits <= MOST_SIZE_POWER &&
             pow(magnitude(a), (double)b.bits) <= LARGEST_SIZE) {
        for (int i = 0; i < b.bits; i++)
            power = dim_mul(power, a);
        *result = size_object(power);
    } else {
        return false;
    }
    return true;
}

/* A float that a small fraction spells exactly, as 1.5 is 3 / 2. */
static bool as_fraction(Object x, Dim *numerator, int64_t *denominator) {
    enum { LARGEST_DENOMINATOR = 1 << 10, LARGEST_NUMERATOR = 1 << 20 };
    *denominator = 1;
    if (is_whole(x)) {
        *numerator = dim_of_object(x);
        return magnitude(*numerator) < 0x1p32;
    }
    if (is_runtime_number(x) && x.about && x.about->denominator == 1) {
        *numerator = x.about->numerator;
        return true;
    }
    for (; x.kind == OBJ_FLOAT && *denominator <= LARGEST_DENOMINATOR; *denominator *= 2) {
        double scaled = x.real * (double)*denominator;
        if (fabs(scaled) <= LARGEST_NUMERATOR && scaled == floor(scaled)) {
            *numerator = DIM((int64_t)scaled);
            return true;
        }
    }
    return false;
}

/*
 * Notes the exact value of `size / 4` or `size * 1.5`, so that rounding it gives a size again. One
 * such operation is rounded correctly, and so never crosses a whole number.
 */
static void note_fraction(NumberFacts *facts, Operator op, Object x, Object y) {
    Dim tops[2];
    int64_t bottoms[2];
    if (!as_fraction(x, &tops[0], &bottoms[0]) || !as_fraction(y, &tops[1], &bottoms[1]) ||
        magnitude(tops[0]) * magnitude(tops[1]) > 0x1p50)
        return;
    if (op == OPERATOR_MUL) {
        facts->numerator = dim_mul(tops[0], tops[1]);
        facts->denominator = bottoms[0] * bottoms[1];
    } else if (op == OPERATOR_ADD || op == OPERATOR_SUB) {
        int64_t sign = op == OPERATOR_ADD ? 1 : -1;
        facts->numerator =
            dim_add(dim_mul(tops[0], bottoms[1]), dim_mul(tops[1], sign * bottoms[0]));
        facts->denominator = bottoms[0] * bottoms[1];
    } else if (op == OPERATOR_DIV && !dim_varies(tops[1]) && tops[1].bits > 0) {
        facts->numerator = dim_mul(tops[0], bottoms[1]);
        facts->denominator = bottoms[0] * tops[1].bits;
    }
}

bool is_whole_number(Object x) {
    return is_whole(x) || (is_runtime_number(x) && x.about && x.about->is_whole);
}

Object varying_binary(Tracer *t, Operator op, Object x, Object y) {
    Object result;
    if (is_whole(x) && is_whole(y) && operate_on_sizes(t, op, x, y, &result))
        return result;
    result = scheduled_binary(t, op, x, y);
    if ((op == OPERATOR_MOD || op == OPERATOR_FLOOR_DIV) && is_whole_number(y))
        assert_exact_int(t, x);
    NumberFacts facts = {
        .function = t->b->function,
        .is_bool = is_comparison(op),
        .is_whole = is_comparison(op) ||
                    (is_whole_number(x) && is_whole_number(y) && op != OPERATOR_DIV &&
                     (op != OPERATOR_POW || (is_whole(y) && dim_min(dim_of_object(y)) >= 0))),
    };
    note_fraction(&facts, op, x, y);
    result.about = arena_copy(t->arena, &facts, sizeof facts);
    return result;
}

bool round_to_size(Object x, Op op, Object *result) {
    if (!is_runtime_number(x) || !x.about || !x.about->denominator)
        return false;
    Dim top = x.about->numerator;
    Dim down = dim_div(top, x.about->denominator), up = dim_ceil_div(top, x.about->denominator);
    *result = size_object(op == OP_FLOOR  ? down
                          : op == OP_CEIL ? up
                                          : dim_select(dim_le(0, top), down, up));
    return true;
}

Object choose_extreme(Operator op, Object x, Object y) {
    return size_object(
        dim_apply(op == OPERATOR_LT ? DIM_MIN : DIM_MAX, dim_of_object(x), dim_of_object(y)));
}
