/*
 * Inline vector forms of <math.h>. Each reduces its argument to a short interval, where a
 * polynomial takes over. Coefficients come lowest first, and are Chebyshev or weighted minimax fits
 * of the function that their comment names.
 */
#include "codegen/cpu/arithmetic.h"

#include <math.h>

typedef struct {
    int count;
    double coefficients[11];
} Polynomial;

typedef struct {
    int fraction_bits, exponent_bias;
    double ln2_high, ln2_low; /* the first has so few bits that its multiples are exact */
    Polynomial expm1;         /* (e^r - 1 - r) / r^2 on [-ln 2 / 2, ln 2 / 2] */
    Polynomial log;           /* (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 3 - sqrt(8) */
    Polynomial sine, cosine;  /* (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in r^2, to pi / 4 */
} Format;

static const Format float32 = {
    .fraction_bits = 23,
    .exponent_bias = 127,
    .ln2_high = 0x1.62e4p-1,
    .ln2_low = 0x1.7f7d1cf79abcap-20,
    .expm1 = {5, {0.5, 0.166665778, 0.0416665561, 0.00836317334, 0.00139261759}},
    .log = {3, {0.666666865, 0.3998878, 0.295799494}},
    .sine = {3, {-0.166666642, 0.00833274797, -0.000195878907}},
    .cosine = {4, {-0.5, 0.0416666493, -0.00138875889, 2.44637886e-05}},
};

static const Format float64 = {
    .fraction_bits = 52,
    .exponent_bias = 1023,
    .ln2_high = 0x1.62e42fefa2p-1,
    .ln2_low = 0x1.9ef35793c7673p-41,
    .expm1 = {11,
              {0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326141,
               0.0013888888888883752, 0.00019841269874800493, 2.4801587325533363e-05,
               2.7557255425746435e-06, 2.7557273661348637e-07, 2.510520637395701e-08,
               2.0914679376583935e-09}},
    .log = {7,
            {0.666666666666667, 0.39999999999899505, 0.28571428625975487, 0.2222221113479508,
             0.18182889125261723, 0.15331721600556042, 0.14616449685043406}},
    .sine = {7,
             {-0.16666666666666666, 0.008333333333333331, -0.0001984126984126504,
              2.755731921932058e-06, -2.50521062259944e-08, 1.6058530596645953e-10,
              -7.586636882825159e-13}},
    .cosine = {7,
               {-0.5, 0.04166666666666664, -0.0013888888888880734, 2.480158729366189e-05,
                -2.7557315555381283e-07, 2.0875885001628906e-09, -1.136789634714201e-11}},
};

/* These are for float32 alone. (atan(t) / t - 1) / t^2 in t^2, for t <= 1. */
static const Polynomial arctangent = {9,
                                      {-0.333333313, 0.199997395, -0.142785683, 0.110337645,
                                       -0.0865688026, 0.0625016913, -0.0358715393, 0.0135077713,
                                       -0.00238699722}};
/* log(erfc(x)) / x on [0, 4], past which erf rounds to 1. */
static const Polynomial log_erfc = {8,
                                    {-1.12837923, -0.636616468, -0.102814451, 0.0193218254,
                                     -0.000205864169, -0.00125164306, 0.000380965066,
                                     -4.07031985e-05}};

/* Arithmetic on one float type at one width. */
typedef struct {
    Emitter *e;
    LLVMBuilderRef b;
    DType dtype;
    const Format *format;
    LLVMTypeRef real, integer;
} Maths;

static Maths maths_for(Emitter *e, DType dtype, int lanes) {
    bool is_single = dtype == DT_F32;
    return (Maths){.e = e,
                   .b = e->builder,
                   .dtype = dtype,
                   .format = is_single ? &float32 : &float64,
                   .real = value_type(e, dtype, lanes),
                   .integer = value_type(e, is_single ? DT_I32 : DT_I64, lanes)};
}

static Ssa number(const Maths *m, double value) {
    return real_constant(m->real, value);
}

static Ssa add(const Maths *m, Ssa x, Ssa y) {
    return LLVMBuildFAdd(m->b, x, y, "");
}

static Ssa subtract(const Maths *m, Ssa x, Ssa y) {
    return LLVMBuildFSub(m->b, x, y, "");
}

static Ssa multiply(const Maths *m, Ssa x, Ssa y) {
    return LLVMBuildFMul(m->b, x, y, "");
}

static Ssa divide(const Maths *m, Ssa x, Ssa y) {
    return LLVMBuildFDiv(m->b, x, y, "");
}

static Ssa negate(const Maths *m, Ssa x) {
    return LLVMBuildFNeg(m->b, x, "");
}

static Ssa magnitude(const Maths *m, Ssa x) {
    return call_intrinsic(m->e, "llvm.fabs", &x);
}

static Ssa with_sign_of(const Maths *m, Ssa x, Ssa sign) {
    return INTRINSIC(m->e, "llvm.copysign", x, sign);
}

static Ssa is(const Maths *m, Ssa x, LLVMRealPredicate predicate, double value) {
    return LLVMBuildFCmp(m->b, predicate, x, number(m, value), "");
}

/* Both bounds let a NaN through. */
static Ssa at_most(const Maths *m, Ssa x, double bound) {
    return emit_select(m->e, is(m, x, LLVMRealOGT, bound), number(m, bound), x);
}

static Ssa at_least(const Maths *m, Ssa x, double bound) {
    return emit_select(m->e, is(m, x, LLVMRealOLT, bound), number(m, bound), x);
}

static Ssa bits_of(const Maths *m, Ssa x) {
    return LLVMBuildBitCast(m->b, x, m->integer, "");
}

static Ssa from_bits(const Maths *m, Ssa bits) {
    return LLVMBuildBitCast(m->b, bits, m->real, "");
}

static Ssa with_integer(const Maths *m, LLVMOpcode opcode, Ssa bits, int64_t value) {
    return LLVMBuildBinOp(m->b, opcode, bits, integer_constant(m->integer, value), "");
}

static Ssa horner(const Maths *m, const Polynomial *polynomial, Ssa x) {
    Ssa sum = number(m, polynomial->coefficients[polynomial->count - 1]);
    for (int i = polynomial->count - 2; i >= 0; i--)
        sum = multiply_add(m->e, sum, x, number(m, polynomial->coefficients[i]));
    return sum;
}

/* Adding this rounds a small number to a whole one, which then stands in the sum's low bits. */
static double shifter(const Maths *m) {
    return ldexp(1.5, m->format->fraction_bits);
}

/* 2^n, from shifter + exponent_bias + n. The least exponent gives 0, and the greatest infinity. */
static Ssa power_of_two(const Maths *m, Ssa shifted) {
    return from_bits(m, with_integer(m, LLVMShl, bits_of(m, shifted), m->format->fraction_bits));
}

static Ssa less_ln2_times(const Maths *m, Ssa x, Ssa n) {
    Ssa rough = multiply_add(m->e, n, number(m, -m->format->ln2_high), x);
    return multiply_add(m->e, n, number(m, -m->format->ln2_low), rough);
}

/*
 * e^x = 2^n e^r. The power comes as two halves, each a normal number, so that the last product
 * alone overflows, or rounds to a subnormal number.
 */
static Ssa emit_exp(const Maths *m, Ssa x) {
    int bias = m->format->exponent_bias;
    x = at_least(m, at_most(m, x, (bias + 2) * M_LN2), -2 * bias * M_LN2);
    Ssa shift = number(m, shifter(m) + 2 * bias), one = number(m, 1);
    Ssa shifted = multiply_add(m->e, x, number(m, M_LOG2E), shift);
    Ssa r = less_ln2_times(m, x, subtract(m, shifted, shift));
    Ssa slope = multiply_add(m->e, horner(m, &m->format->expm1, r), r, one);
    Ssa half = power_of_two(m, from_bits(m, with_integer(m, LLVMLShr, bits_of(m, shifted), 1)));
    Ssa rest = LLVMBuildSub(m->b, bits_of(m, power_of_two(m, shifted)), bits_of(m, half), "");
    return multiply(m, multiply(m, multiply_add(m->e, slope, r, one), half), from_bits(m, rest));
}

/* One power of two does, where nothing overflows and a subnormal result may be 0. */
Ssa emit_exp_of_negative(Emitter *e, Ssa x) {
    Maths maths = maths_for(e, DT_F32, lanes_of(x)), *m = &maths;
    x = at_least(m, x, -m->format->exponent_bias * M_LN2);
    Ssa shift = number(m, shifter(m) + m->format->exponent_bias), one = number(m, 1);
    Ssa shifted = multiply_add(e, x, number(m, M_LOG2E), shift);
    Ssa r = less_ln2_times(m, x, subtract(m, shifted, shift));
    Ssa slope = multiply_add(e, horner(m, &m->format->expm1, r), r, one);
    return multiply(m, multiply_add(e, slope, r, one), power_of_two(m, shifted));
}

/* 2^scale (e^x - 1) = 2^(n + scale) (e^r - 1) + (2^(n + scale) - 2^scale), for x in range. */
static Ssa scaled_expm1(const Maths *m, Ssa x, int scale) {
    Ssa shift = number(m, shifter(m) + m->format->exponent_bias + scale);
    Ssa shifted = multiply_add(m->e, x, number(m, M_LOG2E), shift);
    Ssa r = less_ln2_times(m, x, subtract(m, shifted, shift));
    Ssa small = multiply_add(m->e, horner(m, &m->format->expm1, r), multiply(m, r, r), r);
    Ssa power = power_of_two(m, shifted);
    return multiply_add(m->e, power, small, subtract(m, power, number(m, ldexp(1, scale))));
}

/* Past this, e^-x is lost beside 1. */
static double saturation(const Maths *m) {
    return (m->format->fraction_bits + 4) * M_LN2;
}

/* Half the result is finite for as long as the result is, which 2^n is not. */
static Ssa emit_expm1(const Maths *m, Ssa x) {
    Ssa bounded = at_most(m, x, (m->format->exponent_bias + 1.25) * M_LN2);
    Ssa half = scaled_expm1(m, at_least(m, bounded, -saturation(m)), -1);
    return emit_select(m->e, is(m, magnitude(m, x), LLVMRealOLT, 0x1p-60), x, add(m, half, half));
}

/* tanh(x) = t / (t + 2), where t = e^2x - 1. */
static Ssa emit_tanh(const Maths *m, Ssa x) {
    Ssa size = magnitude(m, x);
    Ssa t = scaled_expm1(m, at_most(m, add(m, size, size), saturation(m)), 0);
    return with_sign_of(m, divide(m, t, add(m, t, number(m, 2))), x);
}

/* erf(x) = -expm1(log(erfc(x))). */
static Ssa emit_erf(const Maths *m, Ssa x) {
    Ssa size = at_most(m, magnitude(m, x), 4);
    return with_sign_of(m, scaled_expm1(m, multiply(m, size, horner(m, &log_erfc, size)), 0), x);
}

/*
 * log(x / 2^scale) + `extra`, for a positive, normal x = 2^n (1 + f) with 1 + f within a factor
 * sqrt(2) of 1. There log(1 + f) = 2 atanh(s) = f - s (f - s^2 P(s^2)), where s = f / (2 + f).
 */
static Ssa finite_log(const Maths *m, Ssa x, Ssa scale, Ssa extra) {
    const Format *format = m->format;
    Ssa root = bits_of(m, number(m, M_SQRT1_2));
    Ssa moved = LLVMBuildAdd(m->b, bits_of(m, x),
                             LLVMBuildSub(m->b, bits_of(m, number(m, 1)), root, ""), "");
    Ssa exponent = with_integer(m, LLVMLShr, moved, format->fraction_bits);
    Ssa shifted = from_bits(m, LLVMBuildOr(m->b, exponent, bits_of(m, number(m, shifter(m))), ""));
    Ssa n = subtract(m, shifted, number(m, shifter(m) + format->exponent_bias));
    n = scale ? subtract(m, n, scale) : n;
    Ssa fraction = with_integer(m, LLVMAnd, moved, ((int64_t)1 << format->fraction_bits) - 1);
    Ssa f = subtract(m, from_bits(m, LLVMBuildAdd(m->b, fraction, root, "")), number(m, 1));

    Ssa s = divide(m, f, add(m, f, number(m, 2))), square = multiply(m, s, s);
    Ssa rest = multiply_add(m->e, horner(m, &format->log, square), square, negate(m, f));
    Ssa low = multiply_add(m->e, s, rest, multiply_add(m->e, n, number(m, format->ln2_low), extra));
    return multiply_add(m->e, n, number(m, format->ln2_high), add(m, f, low));
}

static Ssa any_log(const Maths *m, Ssa x, Ssa scale, Ssa extra) {
    Ssa result =
        emit_select(m->e, is(m, x, LLVMRealOLT, INFINITY), finite_log(m, x, scale, extra), x);
    result = emit_select(m->e, is(m, x, LLVMRealOLT, 0), number(m, NAN), result);
    return emit_select(m->e, is(m, x, LLVMRealOEQ, 0), number(m, -INFINITY), result);
}

/* A subnormal number is scaled up first. */
static Ssa emit_log(const Maths *m, Ssa x) {
    int bits = m->format->fraction_bits;
    Ssa is_subnormal = is(m, x, LLVMRealOLT, ldexp(1, 1 - m->format->exponent_bias));
    Ssa normal = emit_select(m->e, is_subnormal, multiply(m, x, number(m, ldexp(1, bits))), x);
    Ssa scale = emit_select(m->e, is_subnormal, number(m, bits), number(m, 0));
    return any_log(m, normal, scale, number(m, -0.0));
}

/* What the sum 1 + x rounds away comes back as a first-order term. */
static Ssa emit_log1p(const Maths *m, Ssa x) {
    Ssa sum = add(m, x, number(m, 1));
    Ssa lost = subtract(m, x, subtract(m, sum, number(m, 1)));
    return emit_select(m->e, is(m, x, LLVMRealOEQ, 0), x,
                       any_log(m, sum, NULL, divide(m, lost, sum)));
}

static Ssa call_libm(const Maths *m, Op op, Ssa *args) {
    const char *stem = op == OP_REM ? "fmod" : op_info(op)->name;
    const char *name = arena_printf(m->e->arena, "%s%s", stem, m->dtype == DT_F32 ? "f" : "");
    LLVMTypeRef real = value_type(m->e, m->dtype, 1);
    unsigned count = (unsigned)op_info(op)->operands;
    LLVMTypeRef type = LLVMFunctionType(real, (LLVMTypeRef[]){real, real}, count, false);
    Ssa callee = LLVMGetNamedFunction(m->e->module, name);
    if (!callee)
        callee = LLVMAddFunction(m->e->module, name, type);
    return LLVMBuildCall2(m->b, type, callee, args, count, "");
}

static Ssa libm_by_lane(const Maths *m, Op op, Ssa x, Ssa y) {
    if (lanes_of(x) == 1)
        return call_libm(m, op, (Ssa[]){x, y});
    Ssa result = x;
    Loop lanes = loop_begin(m->e, range_to(m->e, lanes_of(x)), 1, (Carried){&result, 1});
    Ssa args[] = {LLVMBuildExtractElement(m->b, x, lanes.index, ""),
                  LLVMBuildExtractElement(m->b, y, lanes.index, "")};
    result = LLVMBuildInsertElement(m->b, result, call_libm(m, op, args), lanes.index, "");
    loop_end(m->e, &lanes);
    return result;
}

/* `usual`, but libm's answer in the lanes that are `hard`. */
static Ssa unless_hard(const Maths *m, Ssa usual, Ssa hard, Op op, Ssa x, Ssa y) {
    Ssa result = usual;
    Branch rare = rare_branch_begin(m->e, any_lane(m->e, hard), (Carried){&result, 1});
    result = emit_select(m->e, hard, libm_by_lane(m, op, x, y), usual);
    branch_end(m->e, &rare);
    return result;
}

static Ssa widen(const Maths *m, Ssa x) {
    return emit_cast(m->e, DT_F64, DT_F32, x);
}

static Ssa narrow(const Maths *m, Ssa x) {
    return emit_cast(m->e, DT_F32, DT_F64, x);
}

/* x = n pi / 2 + r, with r as the sum of `high` and, unless it is NULL, a much smaller `low`. */
typedef struct {
    Ssa quadrant, high, low;
    double limit; /* of the x for which that is accurate */
} Reduced;

/* In float64, with pi / 2 in pieces whose multiples are exact, but for the last. */
static Reduced reduce_angle(const Maths *m, Ssa x, int extra_quadrants) {
    Maths wide = maths_for(m->e, DT_F64, lanes_of(x)), *w = &wide;
    Ssa shift = number(w, shifter(w) + extra_quadrants);
    Ssa angle = emit_cast(m->e, DT_F64, m->dtype, x);
    Ssa shifted = multiply_add(m->e, angle, number(w, M_2_PI), shift);
    Ssa n = subtract(w, shifted, shift);
    Ssa quadrant = LLVMBuildIntCast2(m->b, bits_of(w, shifted), m->integer, false, "");
    if (m->dtype == DT_F32) {
        Ssa rough = multiply_add(m->e, n, number(w, -0x1.921fb54p+0), angle);
        Ssa r = multiply_add(m->e, n, number(w, -0x1.10b4611a62633p-30), rough);
        return (Reduced){quadrant, narrow(m, r), NULL, 0x1p24};
    }
    Ssa rough = multiply_add(m->e, n, number(w, -0x1.921fb544p+0), angle);
    Ssa second = multiply(w, n, number(w, 0x1.0b4611a6p-34)), near = subtract(w, rough, second);
    Ssa rest = multiply_add(m->e, n, number(w, -0x1.3198a2e037073p-69),
                            subtract(w, subtract(w, rough, near), second));
    Ssa high = add(w, near, rest);
    return (Reduced){quadrant, high, add(w, subtract(w, near, high), rest), 0x1p20};
}

/* A cosine is the sine one quadrant on. */
static Ssa emit_sin_or_cos(const Maths *m, Op op, Ssa x) {
    Reduced r = reduce_angle(m, x, op == OP_COS);
    Ssa square = multiply(m, r.high, r.high), one = number(m, 1), even, odd;
    Ssa sine = horner(m, &m->format->sine, square), cosine = horner(m, &m->format->cosine, square);
    if (r.low) {
        even = add(m, r.high, multiply_add(m->e, multiply(m, sine, square), r.high, r.low));
        even = emit_select(m->e, is(m, x, LLVMRealOEQ, 0), x, even);
        odd =
            add(m, one, multiply_add(m->e, cosine, square, negate(m, multiply(m, r.high, r.low))));
    } else {
        even = multiply(m, r.high, multiply_add(m->e, sine, square, one));
        odd = multiply_add(m->e, cosine, square, one);
    }
    Ssa is_odd = LLVMBuildTrunc(m->b, r.quadrant, value_type(m->e, DT_BOOL, lanes_of(x)), "");
    Ssa sign = with_integer(m, LLVMShl, with_integer(m, LLVMAnd, r.quadrant, 2),
                            8 * dtype_bytes(m->dtype) - 2);
    Ssa bits = LLVMBuildXor(m->b, bits_of(m, emit_select(m->e, is_odd, odd, even)), sign, "");
    return unless_hard(m, from_bits(m, bits), is(m, magnitude(m, x), LLVMRealOGT, r.limit), op, x,
                       x);
}

static Ssa sign_bit(const Maths *m, Ssa x) {
    return LLVMBuildICmp(m->b, LLVMIntSLT, bits_of(m, x), LLVMConstNull(m->integer), "");
}

static Ssa is_whole(const Maths *m, Ssa x) {
    return LLVMBuildFCmp(m->b, LLVMRealOEQ, x, call_intrinsic(m->e, "llvm.trunc", &x), "");
}

/* e^x in float64, as accurate as it must be to be rounded to float32, and within that range. */
static Ssa rough_exp(const Maths *m, Ssa x) {
    double range = 2 * float32.exponent_bias * M_LN2;
    x = at_least(m, at_most(m, x, range), -range);
    Ssa shift = number(m, shifter(m) + m->format->exponent_bias), one = number(m, 1);
    Ssa shifted = multiply_add(m->e, x, number(m, M_LOG2E), shift);
    Ssa r = multiply_add(m->e, subtract(m, shifted, shift), number(m, -M_LN2), x);
    Ssa slope = multiply_add(m->e, horner(m, &float32.expm1, r), r, one);
    return multiply(m, multiply_add(m->e, slope, r, one), power_of_two(m, shifted));
}

/* |x|^y in float64, then the signs and exceptions of C's pow. */
static Ssa emit_pow(const Maths *m, Ssa x, Ssa y) {
    Maths wide = maths_for(m->e, DT_F64, lanes_of(x));
    Ssa size = magnitude(m, x), one = number(m, 1);
    Ssa logarithm = any_log(&wide, widen(m, size), NULL, number(&wide, -0.0));
    Ssa exponent = multiply(&wide, widen(m, y), logarithm);
    Ssa result = narrow(m, rough_exp(&wide, exponent));
    Ssa is_one = LLVMBuildOr(m->b, is(m, size, LLVMRealOEQ, 1), is(m, y, LLVMRealOEQ, 0), "");
    result = emit_select(m->e, is_one, one, result);

    Ssa whole = is_whole(m, y), even = is_whole(m, multiply(m, y, number(m, 0.5)));
    Ssa odd = LLVMBuildAnd(m->b, whole, LLVMBuildNot(m->b, even, ""), "");
    result = emit_select(m->e, odd, with_sign_of(m, result, x), result);
    Ssa has_no_root =
        LLVMBuildAnd(m->b, is(m, x, LLVMRealOLT, 0), is(m, x, LLVMRealOGT, -INFINITY), "");
    return emit_select(m->e, whole, result, emit_select(m->e, has_no_root, number(m, NAN), result));
}

/* The angle in the first octant, mirrored into its own. */
static Ssa emit_atan2(const Maths *m, Ssa y, Ssa x) {
    Ssa rise = magnitude(m, y), run = magnitude(m, x);
    Ssa is_steep = LLVMBuildFCmp(m->b, LLVMRealOGT, rise, run, "");
    Ssa t =
        divide(m, emit_select(m->e, is_steep, run, rise), emit_select(m->e, is_steep, rise, run));
    /* Two zeros lie on the axis, and two infinities on the diagonal. */
    Ssa tie = emit_select(m->e, is(m, run, LLVMRealOEQ, 0), number(m, 0), number(m, 1));
    t = emit_select(m->e, LLVMBuildFCmp(m->b, LLVMRealOEQ, rise, run, ""), tie, t);
    Ssa square = multiply(m, t, t);
    Ssa angle = multiply_add(m->e, multiply(m, horner(m, &arctangent, square), square), t, t);
    angle = emit_select(m->e, is_steep, subtract(m, number(m, M_PI_2), angle), angle);
    angle = emit_select(m->e, sign_bit(m, x), subtract(m, number(m, M_PI), angle), angle);
    return with_sign_of(m, angle, y);
}

/* Exact in float64, while the quotient leaves room for the divisor's bits. */
static Ssa emit_fmod(const Maths *m, Ssa x, Ssa y) {
    Maths wide = maths_for(m->e, DT_F64, lanes_of(x));
    Ssa dividend = widen(m, x), divisor = widen(m, y), ratio = divide(&wide, dividend, divisor);
    Ssa quotient = call_intrinsic(m->e, "llvm.trunc", &ratio);
    Ssa rest = narrow(m, multiply_add(m->e, negate(&wide, quotient), divisor, dividend));
    Ssa hard = LLVMBuildOr(m->b, is(m, magnitude(m, narrow(m, ratio)), LLVMRealOGT, 0x1p27),
                           is(m, magnitude(m, y), LLVMRealOEQ, INFINITY), "");
    return unless_hard(m, with_sign_of(m, rest, x), hard, OP_REM, x, y);
}

Ssa emit_maths(Emitter *e, Op op, DType dtype, Ssa x, Ssa y) {
    Maths maths = maths_for(e, dtype, lanes_of(x)), *m = &maths;
    switch (op) {
    case OP_EXP: return emit_exp(m, x);
    case OP_EXPM1: return emit_expm1(m, x);
    case OP_LOG: return emit_log(m, x);
    case OP_LOG1P: return emit_log1p(m, x);
    case OP_TANH: return emit_tanh(m, x);
    case OP_SIN:
    case OP_COS: return emit_sin_or_cos(m, op, x);
    default: break;
    }
    if (dtype == DT_F64)
        return libm_by_lane(m, op, x, y);
    switch (op) {
    case OP_ERF: return emit_erf(m, x);
    case OP_POW: return emit_pow(m, x, y);
    case OP_ATAN2: return emit_atan2(m, x, y);
    case OP_REM: return emit_fmod(m, x, y);
    default: return libm_by_lane(m, op, x, y);
    }
}
