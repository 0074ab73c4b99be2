/*
 * Random kernels of every kind, over awkward shapes, strides and types. All their numbers are small
 * and whole, so no order of summing rounds, and the results must equal the interpreter's exactly.
 */
#include "tests/kernels/bench.h"

#include "ir/print.h"

#include <math.h>
#include <stdio.h>

enum { LARGEST_INPUT = 4, LARGEST_VALUE = 64, TABLE_ROWS = 5, FAULTY_INDEX = 77 };

typedef struct {
    Bench *bench;
    Trial *trial;
    Kernel *kernel;
    AxisSet all, inner;
    AxisSet usable; /* the axes along which new operands may vary */
    Ints pool;      /* expressions to build on, none above LARGEST_VALUE */
} Maker;

#define ONE_OF(m, ...)                                                                             \
    ((int64_t[]){__VA_ARGS__})[random_below((m)->bench, COUNT_OF(((int64_t[]){__VA_ARGS__})))]

static bool one_in(const Maker *m, int chances) {
    return random_below(m->bench, chances) == 0;
}

static DType any_dtype(const Maker *m) {
    return (DType)ONE_OF(m, DT_F32, DT_F32, DT_F32, DT_F32, DT_F64, DT_I64, DT_I32, DT_U8, DT_BOOL);
}

static DType dtype_of(const Maker *m, int expr) {
    return m->kernel->exprs.items[expr].dtype;
}

static void add_exact_axis(Maker *m, AxisRole role, int64_t extent) {
    m->inner |= role == AXIS_INNER ? AXIS(m->kernel->axis_count) : 0;
    add_axis(m->trial, role, extent);
    m->usable = m->all = ALL_AXES(m->kernel->axis_count);
}

static void add_axes(Maker *m, AxisRole role, int64_t count, int64_t most_points) {
    for (int i = 0; i < count; i++) {
        int64_t extent =
            ONE_OF(m, 2, 3, 4, 5, 7, 8, 10, 16, 17, 32, 33, 55, 64, 77, 200, 601, 2100, 20011);
        while (extent > 3 && extent * kernel_points_hint(m->kernel, m->all) > most_points)
            extent = extent / 3 + 1;
        add_exact_axis(m, role, extent);
    }
}

static void fill(const Maker *m, int param, int64_t low, int64_t high) {
    DType dtype = m->kernel->params.items[param].dtype;
    const Guarded *buffer = &m->trial->buffers.items[param];
    low = dtype == DT_U8 ? 0 : low;
    for (int64_t i = 0; i < (int64_t)buffer->bytes / dtype_bytes(dtype); i++) {
        int64_t number =
            dtype == DT_BOOL ? one_in(m, 2) : low + random_below(m->bench, high - low + 1);
        scalar_write(dtype, buffer->data, i, scalar_from_int(dtype, number));
    }
}

/* A new parameter of `copies` blocks, each often permuted, with gaps, reversed or overlapping. */
static Access new_access(Maker *m, DType dtype, AxisSet axes, bool may_overlap, int copies) {
    Access access = {.dynamic = -1, .step = DIM(1)};
    bool is_permuted = one_in(m, 3);
    for (AxisSet left = axes; left;) {
        int axis = is_permuted ? (int)random_below(m->bench, m->kernel->axis_count)
                               : 31 - __builtin_clz(left);
        if (!(left & AXIS(axis)))
            continue;
        int64_t stride = dim_fixed(access.step), last = dim_fixed(m->kernel->axes[axis].extent) - 1;
        if (one_in(m, 8))
            stride = left == axes                  ? ONE_OF(m, 2, 3, 5)
                     : may_overlap && one_in(m, 2) ? 1
                                                   : stride + 3;
        access.step = dim_add(access.step, stride * last);
        if (one_in(m, 12)) {
            access.index.offset = dim_add(access.index.offset, stride * last);
            stride = -stride;
        }
        access.index.strides[axis] = DIM(stride);
        left &= ~AXIS(axis);
    }
    access.param = add_param(m->bench, m->trial, dtype, dim_fixed(access.step) * copies);
    fill(m, access.param, -LARGEST_INPUT, LARGEST_INPUT);
    return access;
}

static int new_load(Maker *m, DType dtype, AxisSet axes) {
    return add_load(m->bench, m->trial, new_access(m, dtype, axes, true, 1));
}

static int apply(Maker *m, Op op, DType dtype, int a, int b, int c) {
    return add_expr(
        m->bench, m->trial,
        (Expr){EXPR_ELEMENTWISE, dtype, op, .arg_count = op_info(op)->operands, .args = {a, b, c}});
}

static int cast(Maker *m, int expr, DType dtype) {
    return dtype_of(m, expr) == dtype ? expr : apply(m, OP_CAST, dtype, expr, 0, 0);
}

static int made_small(Maker *m, int expr) {
    DType dtype = dtype_of(m, expr);
    if (dtype == DT_BOOL)
        return expr;
    Scalar modulus = scalar_from_int(dtype, LARGEST_VALUE - 3);
    return apply(m, OP_REM, dtype, expr,
                 add_expr(m->bench, m->trial, (Expr){EXPR_CONSTANT, dtype, .scalar = modulus}), 0);
}

static AxisSet some_axes(const Maker *m) {
    return m->usable & (one_in(m, 3) ? (AxisSet)random_bits(m->bench) : m->all);
}

/* A row of a table, in which one index is sometimes out of range. */
static int checked_index(Maker *m, AxisSet axes) {
    Access access = new_access(m, DT_I64, axes, true, 1);
    fill(m, access.param, 0, TABLE_ROWS - 1);
    if (one_in(m, 2))
        ((int64_t *)m->trial->buffers.items[access.param]
             .data)[random_below(m->bench, dim_fixed(access.step))] = FAULTY_INDEX;
    Expr check = {EXPR_CHECK, DT_I64, .arg_count = 1,
                  .args = {add_load(m->bench, m->trial, access)}, .high = DIM(TABLE_ROWS)};
    check.access =
        (Access){add_param(m->bench, m->trial, DT_I64, 3), {.offset = DIM(2)}, .dynamic = -1};
    return add_expr(m->bench, m->trial, check);
}

static int new_operand(Maker *m) {
    if (one_in(m, 8)) {
        Expr index = {EXPR_INDEX, one_in(m, 2) ? DT_I32 : DT_I64,
                      .access = new_access(m, DT_U8, some_axes(m), true, 1)};
        return made_small(m, add_expr(m->bench, m->trial, index));
    }
    if (!one_in(m, 6))
        return new_load(m, any_dtype(m), some_axes(m));
    AxisSet picked = m->usable & (AxisSet)random_bits(m->bench);
    Access access = new_access(m, any_dtype(m), some_axes(m) & ~picked, true, TABLE_ROWS);
    access.dynamic = checked_index(m, picked);
    return add_load(m->bench, m->trial, access);
}

static void offer(Maker *m, int expr) {
    VEC_PUSH(m->bench->ctx->arena, m->pool, expr);
}

/* Joins the newest expression with an older one or a new operand, so that none is left unused. */
static void grow(Maker *m, int64_t steps) {
    for (int i = 0; i < steps; i++) {
        int other =
            one_in(m, 2) ? new_operand(m) : m->pool.items[random_below(m->bench, m->pool.count)];
        DType dtype = dtype_of(m, one_in(m, 3) ? other : VEC_LAST(m->pool));
        dtype = dtype == DT_BOOL || dtype == DT_U8 ? DT_F32 : dtype;
        int a = cast(m, VEC_LAST(m->pool), dtype), b = cast(m, other, dtype);
        Op op = (Op)ONE_OF(m, OP_MUL, OP_SUB, OP_MAX, OP_MIN, OP_SELECT, OP_LT);
        if (op == OP_MUL)
            offer(m,
                  made_small(m, apply(m, OP_ADD, dtype, apply(m, OP_MUL, dtype, a, b, 0), a, 0)));
        else if (op == OP_SUB)
            offer(m, apply(m, OP_SUB, dtype, apply(m, OP_ABS, dtype, a, 0, 0),
                           apply(m, OP_ABS, dtype, b, 0, 0), 0));
        else if (op == OP_SELECT)
            offer(m, apply(m, op, dtype, cast(m, a, DT_BOOL), b, a));
        else
            offer(m, apply(m, op, op == OP_LT ? DT_BOOL : dtype, a, b, 0));
    }
}

static int new_fold(Maker *m, ExprKind kind) {
    int term = VEC_LAST(m->pool);
    DType dtype = dtype_of(m, term);
    Fold fold = (Fold)ONE_OF(m, FOLD_SUM, FOLD_SUM, FOLD_PRODUCT, FOLD_MAX, FOLD_MIN);
    if (dtype == DT_BOOL || (fold == FOLD_PRODUCT && dtype_is_float(dtype)))
        fold = one_in(m, 2) ? FOLD_MAX : FOLD_MIN;
    return add_expr(m->bench, m->trial,
                    (Expr){kind, dtype, .fold = fold, .arg_count = 1, .args = {term}});
}

static void store_anew(Maker *m, int value, AxisSet axes) {
    add_store(m->bench, m->trial, new_access(m, dtype_of(m, value), axes, false, 1), value,
              FOLD_REPLACE);
}

/* Stores the newest expression, sometimes over the operand that it was last joined with. */
static void store_result(Maker *m) {
    int value = VEC_LAST(m->pool);
    if (!one_in(m, 3)) {
        store_anew(m, value, m->usable);
        return;
    }
    DType dtype = dtype_of(m, value);
    Access place = new_access(m, dtype, m->usable, false, 1);
    int old = add_load(m->bench, m->trial, place);
    add_store(m->bench, m->trial, place,
              apply(m, dtype == DT_BOOL ? OP_XOR : OP_ADD, dtype, value, old, 0), FOLD_REPLACE);
}

static void make_loop(Maker *m) {
    bool reduces = !one_in(m, 3);
    add_axes(m, AXIS_OUTER, random_below(m->bench, reduces ? 3 : 4),
             reduces ? ONE_OF(m, 8, 100, 2000) : 30000);
    add_axes(m, AXIS_INNER, reduces ? ONE_OF(m, 1, 1, 2) : 0, 60000);
    offer(m, new_load(m, any_dtype(m), m->all));
    grow(m, random_below(m->bench, 3));
    int first = VEC_LAST(m->pool), total = -1;
    for (int64_t passes = reduces ? ONE_OF(m, 1, 1, 2) : 0; passes > 0; passes--) {
        total = new_fold(m, EXPR_REDUCE);
        if (passes == 1 && one_in(m, 2)) {
            store_anew(m, total, m->all & ~m->inner);
            return;
        }
        offer(m, apply(m, OP_MAX, dtype_of(m, first), first,
                       cast(m, made_small(m, total), dtype_of(m, first)), 0));
        grow(m, random_below(m->bench, 2));
    }
    store_result(m);
    if (one_in(m, 3))
        store_anew(m, first, m->all);
    if (reduces)
        store_anew(m, total, m->all & ~m->inner);
}

static void make_sequence(Maker *m) {
    add_axes(m, AXIS_OUTER, random_below(m->bench, 3), 2000);
    add_axes(m, AXIS_INNER, ONE_OF(m, 1, 1, 2), 20000);
    offer(m, new_load(m, any_dtype(m), m->all));
    grow(m, random_below(m->bench, 2));
    int value = VEC_LAST(m->pool);
    if (one_in(m, 2)) {
        store_anew(m, new_fold(m, EXPR_SCAN), m->all);
        return;
    }
    Access place = new_access(m, dtype_of(m, value), m->all & ~m->inner, false, TABLE_ROWS);
    place.dynamic = checked_index(m, m->inner | (m->all & (AxisSet)random_bits(m->bench)));
    Fold fold = (Fold)ONE_OF(m, FOLD_REPLACE, FOLD_MAX,
                             dtype_of(m, value) == DT_BOOL ? FOLD_MIN : FOLD_SUM);
    add_store(m->bench, m->trial, place, value, fold);
}

static void add_matmul_axes(Maker *m) {
    int64_t points = one_in(m, 6) ? 2000000 : 200000;
    add_axes(m, AXIS_OUTER, ONE_OF(m, 0, 0, 0, 1), 10);
    add_axes(m, AXIS_ROW, ONE_OF(m, 0, 1, 1, 1, 1, 2, 3), ONE_OF(m, 30, 300, 1000));
    bool has_slabs = one_in(m, 5);
    add_axes(m, AXIS_COLUMN, has_slabs ? 1 : ONE_OF(m, 0, 1, 1, 1, 1, 1, 2),
             points / ONE_OF(m, 10, 100, 1000) / (has_slabs ? 16 : 1));
    if (has_slabs)
        add_exact_axis(m, AXIS_COLUMN, ONE_OF(m, 16, 32));
    add_axes(m, AXIS_INNER, ONE_OF(m, m->bench->on_gpu, 1, 1, 1, 1, 2, has_slabs ? 2 : 3), points);
}

/* The least that make it worth skipping zeros, with ragged ends. */
static void add_sparse_axes(Maker *m) {
    add_axes(m, AXIS_ROW, random_below(m->bench, 2), 3);
    add_exact_axis(m, AXIS_ROW, ONE_OF(m, 48, 61, 67));
    bool has_slabs = one_in(m, 3);
    add_exact_axis(m, AXIS_COLUMN, has_slabs ? ONE_OF(m, 4, 6) : ONE_OF(m, 64, 123, 128));
    if (has_slabs)
        add_exact_axis(m, AXIS_COLUMN, 32);
    if (one_in(m, 4))
        add_exact_axis(m, AXIS_INNER, 2);
    add_exact_axis(m, AXIS_INNER, ONE_OF(m, 61, 64, 115));
    m->kernel->is_sparse[0] = m->kernel->is_sparse[1] = true;
}

/* On a GPU, only generated matmuls take any strides: they need f32 and a sum. */
static void make_matmul(Maker *m) {
    bool on_gpu = m->bench->on_gpu;
    (!on_gpu && one_in(m, 10) ? add_sparse_axes : add_matmul_axes)(m);
    DType dtype = one_in(m, 3) && !on_gpu ? DT_F64 : DT_F32;
    Expr matmul = {EXPR_MATMUL, dtype, .arg_count = 2};
    matmul.args[0] = new_load(m, dtype, m->all & ~kernel_axes_of(m->kernel, AXIS_COLUMN));
    matmul.args[1] = new_load(m, dtype, m->all & ~kernel_axes_of(m->kernel, AXIS_ROW));
    int sums = add_expr(m->bench, m->trial, matmul);
    m->usable &= ~m->inner;
    bool has_epilogue = one_in(m, 2);
    if (has_epilogue) {
        offer(m, made_small(m, sums));
        grow(m, random_below(m->bench, 3));
        store_result(m);
    }
    if (!has_epilogue || one_in(m, 2))
        store_anew(m, sums, m->usable);
}

static void make_sort(Maker *m) {
    add_axes(m, AXIS_OUTER, random_below(m->bench, 2), 60);
    add_axes(m, AXIS_INNER, !one_in(m, 10), 2500);
    int64_t elements = kernel_points_hint(m->kernel, m->all);
    DType dtype = any_dtype(m);
    fill(m, add_param(m->bench, m->trial, dtype, elements), -20, 20);
    add_param(m->bench, m->trial, DT_I64, elements);
    const double special[] = {NAN, -NAN, INFINITY, -INFINITY, -0.0, 0.0};
    for (int i = 0; i < COUNT_OF(special) && dtype_is_float(dtype); i++)
        scalar_write(dtype, m->trial->buffers.items[0].data, random_below(m->bench, elements),
                     (Scalar){.real = special[i]});
    m->kernel->descending = one_in(m, 2);
}

static void make_kernel(Bench *bench) {
    Maker maker = {.bench = bench}, *m = &maker;
    int64_t roll = random_below(bench, 20);
    KernelKind kind = roll < 9    ? KERNEL_LOOP
                      : roll < 16 ? KERNEL_MATMUL
                      : roll < 19 ? KERNEL_SEQUENCE
                                  : KERNEL_SORT;
    m->trial = add_trial(bench, kind);
    m->kernel = &m->trial->kernel;
    switch (kind) {
    case KERNEL_LOOP: make_loop(m); break;
    case KERNEL_SEQUENCE: make_sequence(m); break;
    case KERNEL_MATMUL: make_matmul(m); break;
    case KERNEL_SORT: make_sort(m); break;
    case KERNEL_FFT:
    case KERNEL_WINOGRAD:
    case KERNEL_JOINED:
    case KERNEL_BATCHED:
    case KERNEL_ATTENTION:
    case KERNEL_ALL_REDUCE:
    case KERNEL_SIZE:
    case KERNEL_AWAIT: break;
    }
}

static bool agrees(const Trial *trial, void *const *wanted) {
    for (int param = 0; param < trial->buffers.count; param++) {
        DType dtype = trial->kernel.params.items[param].dtype;
        const Guarded *buffer = &trial->buffers.items[param];
        for (int64_t i = 0; i < (int64_t)buffer->bytes / dtype_bytes(dtype); i++) {
            Scalar got = scalar_read(dtype, buffer->data, i),
                   want = scalar_read(dtype, wanted[param], i);
            if (got.integer == want.integer || (dtype_is_float(dtype) && got.real == want.real))
                continue;
            printf("%s: element %ld of parameter %d is %g, not %g\n", trial->kernel.name, (long)i,
                   param, dtype_is_float(dtype) ? got.real : (double)got.integer,
                   dtype_is_float(dtype) ? want.real : (double)want.integer);
            return false;
        }
    }
    return true;
}

int check_random_kernels(Bench *bench, int count) {
    for (int i = 0; i < count; i++)
        make_kernel(bench);
    compile_trials(bench);
    int failures = 0;
    VEC_EACH (trial, bench->trials) {
        Arena arena = {0};
        void **wanted = interpret(&arena, *trial);
        run_trial(bench, *trial);
        if (!agrees(*trial, wanted)) {
            Text text = {.arena = &arena};
            print_kernel(&(*trial)->kernel, &text);
            puts(text_string(&text));
            failures++;
        }
        arena_free(&arena);
    }
    release_trials(bench);
    return failures;
}
