/* The plain meaning of ir/kernel.h, which compiled kernels are compared with. */
#include "tests/kernels/bench.h"

#include <math.h>

typedef struct {
    const Trial *trial; /* its buffers keep the old contents */
    const Kernel *kernel;
    void **results;
    int64_t position[MAX_AXES];
    Scalar *values, *totals;
} Interpreter;

/* Steps to the next point of `axes`; false after the last, when it is back at the first. */
static bool advance(Interpreter *in, AxisSet axes) {
    for (int axis = in->kernel->axis_count - 1; axis >= 0; axis--) {
        if (!(axes & AXIS(axis)))
            continue;
        if (++in->position[axis] < dim_fixed(in->kernel->axes[axis].extent))
            return true;
        in->position[axis] = 0;
    }
    return false;
}

static int64_t affine_value(const Interpreter *in, const Affine *index) {
    int64_t value = dim_fixed(index->offset);
    for (int axis = 0; axis < in->kernel->axis_count; axis++)
        value += dim_fixed(index->strides[axis]) * in->position[axis];
    return value;
}

static int64_t element_of(const Interpreter *in, const Access *access) {
    int64_t dynamic = access->dynamic < 0 ? 0 : in->values[access->dynamic].integer;
    return affine_value(in, &access->index) + dynamic * dim_fixed(access->step);
}

static Scalar fold(Fold how, DType dtype, Scalar total, Scalar term) {
    return how == FOLD_REPLACE ? term
                               : op_evaluate(fold_op(how), dtype, dtype, (Scalar[]){total, term});
}

static Scalar evaluate(Interpreter *in, int index) {
    const Expr *expr = &in->kernel->exprs.items[index];
    Scalar args[3] = {{0}};
    for (int i = 0; i < expr->arg_count; i++)
        args[i] = in->values[expr->args[i]];
    switch (expr->kind) {
    case EXPR_CONSTANT: return expr->scalar;
    case EXPR_INDEX: return scalar_from_int(expr->dtype, affine_value(in, &expr->access.index));
    case EXPR_LOAD:
        return scalar_read(expr->dtype, in->trial->buffers.items[expr->access.param].data,
                           element_of(in, &expr->access));
    case EXPR_ELEMENTWISE:
        return op_evaluate(expr->op, expr->dtype,
                           in->kernel->exprs.items[expr->args[expr->arg_count - 1]].dtype, args);
    case EXPR_CHECK:
        if (args[0].integer >= dim_fixed(expr->low) && args[0].integer < dim_fixed(expr->high))
            return args[0];
        scalar_write(DT_I64, in->results[expr->access.param], dim_fixed(expr->access.index.offset),
                     args[0]);
        return (Scalar){.integer = 0};
    case EXPR_MATMUL: args[0] = op_evaluate(OP_MUL, expr->dtype, expr->dtype, args); break;
    case EXPR_REDUCE:
    case EXPR_PIECE_REDUCE:
    case EXPR_SCAN: break;
    }
    return in->totals[index] = fold(expr->fold, expr->dtype, in->totals[index], args[0]);
}

/* The pass after the last stands for what is done once for each outer point. */
static void visit_point(Interpreter *in, int pass) {
    for (int i = 0; i < in->kernel->exprs.count; i++) {
        const Expr *expr = &in->kernel->exprs.items[i];
        bool is_sum = expr->kind == EXPR_REDUCE || expr->kind == EXPR_MATMUL;
        if (is_sum ? expr->passes == pass + 1 : expr->passes <= pass)
            in->values[i] = evaluate(in, i);
    }
    VEC_EACH (store, in->kernel->stores) {
        if (store->pass != pass)
            continue;
        DType dtype = in->kernel->params.items[store->access.param].dtype;
        void *data = in->results[store->access.param];
        int64_t element = element_of(in, &store->access);
        scalar_write(
            dtype, data, element,
            fold(store->fold, dtype, scalar_read(dtype, data, element), in->values[store->value]));
    }
}

static void visit_row(Interpreter *in) {
    for (int i = 0; i < in->kernel->exprs.count; i++)
        in->totals[i] =
            fold_identity(in->kernel->exprs.items[i].fold, in->kernel->exprs.items[i].dtype);
    for (int pass = 0; pass < in->kernel->pass_count; pass++)
        do
            visit_point(in, pass);
        while (advance(in, kernel_axes_of(in->kernel, AXIS_INNER)));
    visit_point(in, in->kernel->pass_count);
}

static bool is_less(DType dtype, Scalar a, Scalar b) {
    if (!dtype_is_float(dtype))
        return a.integer < b.integer;
    return a.real < b.real || (isnan(b.real) && !isnan(a.real));
}

/* An element's place is the number of those that must come before it. */
static void sort_row(const Interpreter *in, int64_t start, int64_t length) {
    DType dtype = in->kernel->params.items[0].dtype;
    const void *keys = in->trial->buffers.items[0].data;
    for (int64_t i = 0; i < length; i++) {
        int64_t place = 0;
        for (int64_t j = 0; j < length; j++) {
            Scalar mine = scalar_read(dtype, keys, start + i),
                   other = scalar_read(dtype, keys, start + j);
            bool less = is_less(dtype, other, mine), greater = is_less(dtype, mine, other);
            place += less == greater ? j < i : in->kernel->descending ? greater : less;
        }
        ((int64_t *)in->results[1])[start + place] = i;
    }
}

void **interpret(Arena *arena, const Trial *trial) {
    const Kernel *kernel = &trial->kernel;
    Interpreter in = {.trial = trial, .kernel = kernel};
    in.results = NEW_ARRAY(arena, void *, trial->buffers.count);
    for (int i = 0; i < trial->buffers.count; i++)
        in.results[i] =
            arena_copy(arena, trial->buffers.items[i].data, trial->buffers.items[i].bytes);
    in.values = NEW_ARRAY(arena, Scalar, kernel->exprs.count);
    in.totals = NEW_ARRAY(arena, Scalar, kernel->exprs.count);
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    int64_t row = 0, length = dim_fixed(kernel_points(kernel, inner));
    do {
        if (kernel->kind == KERNEL_SORT)
            sort_row(&in, row++ * length, length);
        else
            visit_row(&in);
    } while (advance(&in, ~inner));
    return in.results;
}
