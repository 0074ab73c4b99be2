/* Every elementwise operation on every type, against `op_evaluate`, and the accuracy of long sums.
 */
#include "tests/kernels/bench.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

/* No multiple of a vector, so that the tail is tested too. */
enum { SAMPLES = 20011 };

static const double special_reals[] = {
    0,    1,  0.5,  1.5,   2,     2.5,    3,      1e-310, 1e-45, 1e-39,   100,      740, 1e-30,
    1e-8, 87, 88.7, 88.73, 709.7, 709.79, 0x1p31, 0x1p63, 1e30,  FLT_MAX, INFINITY, NAN};
static const int64_t special_integers[] = {0, 1, 2, 7, 8, 32, 64, 255, INT32_MAX, INT64_MAX};

/* Special numbers come first, in all pairs and with both signs. */
static Scalar sample(Bench *bench, DType dtype, int64_t i, int operand) {
    bool is_real = dtype_is_float(dtype);
    int64_t specials = 2 * (is_real ? COUNT_OF(special_reals) : COUNT_OF(special_integers));
    int64_t pick = (operand % 2 ? i / specials : i) % specials;
    if (!is_real) {
        int64_t number = (int64_t)random_bits(bench) >> random_below(bench, 64);
        if (i < specials * specials)
            number = pick % 2 ? -1 - special_integers[pick / 2] : special_integers[pick / 2];
        return scalar_from_int(dtype, dtype == DT_BOOL ? number & 1 : number);
    }
    if (i < specials * specials)
        return scalar_from_double(dtype,
                                  pick % 2 ? -special_reals[pick / 2] : special_reals[pick / 2]);
    int reach = i % 4 == 0 ? 100 : i % 4 == 1 ? 10 : 3;
    double fraction = (double)(int64_t)random_bits(bench) * 0x1p-63;
    return scalar_from_double(dtype,
                              ldexp(fraction, (int)random_below(bench, 2 * reach + 1) - reach));
}

static Access dense(int param) {
    return (Access){param, {.strides = {DIM(1)}}, .dynamic = -1};
}

static void add_operation(Bench *bench, Op op, DType result, DType operand) {
    Trial *trial = add_trial(bench, KERNEL_LOOP);
    add_axis(trial, AXIS_OUTER, SAMPLES);
    Expr expr = {EXPR_ELEMENTWISE, result, op, .arg_count = op_info(op)->operands};
    for (int arg = 0; arg < expr.arg_count; arg++) {
        DType dtype = op == OP_SELECT && arg == 0 ? DT_BOOL : operand;
        int param = add_param(bench, trial, dtype, SAMPLES);
        for (int64_t i = 0; i < SAMPLES; i++)
            scalar_write(dtype, trial->buffers.items[param].data, i, sample(bench, dtype, i, arg));
        expr.args[arg] = add_load(bench, trial, dense(param));
    }
    int value = add_expr(bench, trial, expr);
    add_store(bench, trial, dense(add_param(bench, trial, result, SAMPLES)), value, FOLD_REPLACE);
}

/* In units in the last place. The reference itself may be one off in float64. */
static double allowed_error(Op op) {
    switch (op) {
    case OP_POW: return 1;
    case OP_EXP:
    case OP_EXPM1:
    case OP_LOG:
    case OP_LOG1P:
    case OP_SIN:
    case OP_COS: return 2;
    case OP_ATAN2:
    case OP_ERF: return 3;
    case OP_TANH: return 4;
    default: return 0;
    }
}

static bool is_close(Op op, DType dtype, Scalar got, Scalar want) {
    if (!dtype_is_float(dtype) || want.real == 0 || isinf(want.real))
        return got.integer == want.integer;
    if (isnan(want.real))
        return isnan(got.real);
    double ulp = ldexp(dtype == DT_F32 ? FLT_EPSILON : DBL_EPSILON, ilogb(want.real));
    ulp = fmax(ulp, dtype == DT_F32 ? FLT_TRUE_MIN : DBL_TRUE_MIN);
    return fabs(got.real - want.real) <= allowed_error(op) * ulp;
}

static double as_double(DType dtype, Scalar scalar) {
    return dtype_is_float(dtype) ? scalar.real : (double)scalar.integer;
}

static bool operation_agrees(Bench *bench, const Trial *trial) {
    const Expr *expr = &VEC_LAST(trial->kernel.exprs);
    const void *wanted = interpret(bench->ctx->arena, trial)[expr->arg_count];
    run_trial(bench, trial);
    for (int64_t i = 0; i < SAMPLES; i++) {
        Scalar got = scalar_read(expr->dtype, VEC_LAST(trial->buffers).data, i);
        Scalar want = scalar_read(expr->dtype, wanted, i);
        if (is_close(expr->op, expr->dtype, got, want))
            continue;
        printf("%s of", op_info(expr->op)->name);
        for (int arg = 0; arg < expr->arg_count; arg++) {
            DType dtype = trial->kernel.params.items[arg].dtype;
            printf(" %s %.17g", dtype_name(dtype),
                   as_double(dtype, scalar_read(dtype, trial->buffers.items[arg].data, i)));
        }
        printf(" gives %s %.17g, not %.17g\n", dtype_name(expr->dtype), as_double(expr->dtype, got),
               as_double(expr->dtype, want));
        return false;
    }
    return true;
}

/* One running float32 sum of these terms would be a percent off. */
static bool long_sum_is_accurate(Bench *bench) {
    enum { TERMS = 4000037 };
    Trial *trial = add_trial(bench, KERNEL_LOOP);
    add_axis(trial, AXIS_INNER, TERMS);
    int terms = add_param(bench, trial, DT_F32, TERMS), total = add_param(bench, trial, DT_F32, 1);
    for (int i = 0; i < TERMS; i++)
        ((float *)trial->buffers.items[terms].data)[i] = 0.1F;
    Expr sum = {EXPR_REDUCE, DT_F32, .arg_count = 1,
                .args = {add_load(bench, trial, dense(terms))}};
    add_store(bench, trial, (Access){total, .dynamic = -1}, add_expr(bench, trial, sum),
              FOLD_REPLACE);
    compile_trials(bench);
    run_trial(bench, trial);
    double error = fabs(*(float *)trial->buffers.items[total].data / (0.1 * TERMS) - 1);
    release_trials(bench);
    if (!(error < 1e-5))
        printf("a long sum has a relative error of %g\n", error);
    return error < 1e-5;
}

int check_operations(Bench *bench) {
    for (Op op = OP_NEG; op <= OP_SELECT; op++) {
        const OpInfo *info = op_info(op);
        if (op == OP_FMA && !bench->on_gpu && !bench->target.has_fma)
            continue;
        for (DType operand = 0; operand < DT_COUNT; operand++)
            for (DType result = 0; result < DT_BF16; result++)
                if (info->takes & 1 << operand &&
                    (info->gives == GIVES_GIVEN ||
                     result == (info->gives == GIVES_BOOL ? DT_BOOL : operand)))
                    add_operation(bench, op, result, operand);
    }
    compile_trials(bench);
    int failures = 0;
    VEC_EACH (trial, bench->trials)
        failures += !operation_agrees(bench, *trial);
    release_trials(bench);
    /* On a GPU it is the passes that split a long sum. */
    return failures + (!bench->on_gpu && !long_sum_is_accurate(bench));
}
