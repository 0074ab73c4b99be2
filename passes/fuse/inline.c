/*
 * Builds the kernel for one value. A `position` says, for each point of the kernel's domain, which
 * element of a value is wanted; a view only changes the position. Where that would not be affine,
 * an axis of the domain is split and the kernel begun again, or else the value goes through memory.
 *
 *   y = exp(x).T.flatten(), with x of [3, 4]
 *
 * Point i < 12 of y wants element 4 * (i % 3) + i / 3 of exp(x), which is not affine. With the axis
 * split into j < 4 and k < 3 it is:  y[3*j + k] = exp(x[4*k + j]).
 */
#include "ir/build.h"
#include "ir/winograd.h"
#include "passes/fuse/fuser.h"
#include "passes/precision.h"

/* Once it needs a split or meets an obstacle, what is built is thrown away. */
typedef struct {
    Fuser *f;
    Draft *draft;
    AxisSplit split;
    Value *obstacle; /* that must be stored first */
    bool is_obstacle_final;
} Inliner;

static const Access no_access = {.dynamic = -1};

static Affine affine_of(View view) {
    Affine index = {.offset = view.offset};
    for (int i = 0; i < view.shape.rank; i++)
        index.strides[i] = dim_may_step(view.shape.dims[i]) ? view.strides[i] : DIM(0);
    return index;
}

static Access access_to(Inliner *in, Buffer *buffer, DType dtype, View view) {
    return (Access){draft_param(in->f->arena, in->draft, buffer, dtype), affine_of(view), -1,
                    DIM(0)};
}

static int add_expr(Inliner *in, Expr expr) {
    return draft_expr(in->f->arena, in->draft, &expr);
}

static int add_load(Inliner *in, Buffer *buffer, DType dtype, View view) {
    return add_expr(in, (Expr){EXPR_LOAD, dtype, .access = access_to(in, buffer, dtype, view)});
}

static void note_arithmetic(Inliner *in, const Value *value, Op op) {
    if (!dtype_is_float(value->args[value->arg_count - 1]->type.dtype) || op == OP_SELECT)
        return;
    in->draft->arithmetic |= value->origin->phase == PHASE_UPDATE           ? DOES_UPDATE
                             : op == OP_ADD || op == OP_SUB || op == OP_NEG ? DOES_SUMS
                                                                            : DOES_OTHER;
}

static int add_fold(Inliner *in, ExprKind kind, const Value *value, int operand) {
    note_arithmetic(in, value, fold_op(value->attr.fold));
    return add_expr(in, (Expr){kind, value->type.dtype, .fold = value->attr.fold, .arg_count = 1,
                               .args = {operand}, .access = no_access});
}

static bool must_restart(const Inliner *in) {
    return in->split.axis >= 0 || in->obstacle;
}

/* Moves `position` through `view`, which is how `value` finds its elements. */
static View follow(Inliner *in, Value *value, View view, View position) {
    if (!must_restart(in) && !view_compose_or_split(view, position, &position, &in->split) &&
        in->split.axis < 0)
        in->obstacle = value;
    return position;
}

static int inline_value(Inliner *in, Value *value, View position);

/* Storing the viewed value once is cheaper than storing each view within it that this one defeats.
 */
static int inline_view(Inliner *in, Value *view, View position) {
    Value *base = view->args[0];
    position = follow(in, view, value_view(view), position);
    if (must_restart(in))
        return 0;
    int expr = inline_value(in, base, position);
    if (in->obstacle && !in->is_obstacle_final && base->op != OP_VIEW &&
        !in->f->facts[base->id].place) {
        in->obstacle = base;
        in->is_obstacle_final = true;
    }
    return expr;
}

/* The places that a gather or scatter reaches when its index is 0. */
static View across(View view, Shape shape, int axis) {
    view.shape = shape;
    view.strides[axis] = DIM(0);
    return view;
}

static int inline_gather(Inliner *in, Value *gather, View position) {
    BufferView source = buffer_view_of(in->f, gather->args[0]);
    int axis = gather->attr.axis;
    View index = follow(in, gather, across(source.view, gather->type.shape, axis), position);
    Access access = access_to(in, source.buffer, gather->type.dtype, index);
    access.dynamic = inline_value(in, gather->args[1], position);
    access.step = source.view.strides[axis];
    return add_expr(in, (Expr){EXPR_LOAD, gather->type.dtype, .access = access});
}

static int add_unary(Inliner *in, Op op, DType dtype, int operand) {
    return add_expr(in, (Expr){EXPR_ELEMENTWISE, dtype, op, .arg_count = 1, .args = {operand},
                               .access = no_access});
}

/* An assertion checks that its count of failures is in [0, 1). */
static int inline_assertion(Inliner *in, Value *assertion, View position) {
    int fails = add_unary(in, OP_NOT, DT_BOOL, inline_value(in, assertion->args[0], position));
    Expr check = {EXPR_CHECK, DT_I64, .arg_count = 1, .high = DIM(1)};
    check.args[0] = add_unary(in, OP_CAST, DT_I64, fails);
    check.access = access_to(in, fault_buffer(in->f, assertion), DT_I64, (View){0});
    return add_unary(in, OP_CAST, DT_BOOL, add_expr(in, check));
}

static int inline_operation(Inliner *in, Value *value, View position) {
    Expr expr = {.dtype = value->type.dtype, .access = no_access};
    switch (value->op) {
    case OP_GATHER: return inline_gather(in, value, position);
    case OP_VIEW: return inline_view(in, value, position);
    case OP_ASSERT: return inline_assertion(in, value, position);
    case OP_CONSTANT:
        expr.kind = EXPR_CONSTANT;
        expr.scalar = value->attr.scalar;
        break;
    case OP_DIM:
        expr.kind = EXPR_INDEX;
        expr.access.index.offset = value->attr.dim;
        break;
    case OP_IOTA: {
        View coordinate = {.shape = value->type.shape};
        coordinate.strides[value->attr.axis] = DIM(1);
        expr.kind = EXPR_INDEX;
        expr.access.index = affine_of(follow(in, value, coordinate, position));
        break;
    }
    case OP_CHECK:
        expr.kind = EXPR_CHECK;
        expr.low = value->attr.range.low;
        expr.high = value->attr.range.high;
        expr.access = access_to(in, fault_buffer(in->f, value), DT_I64, (View){0});
        break;
    default:
        expr.kind = EXPR_ELEMENTWISE;
        expr.op = value->op;
        note_arithmetic(in, value, value->op);
    }
    for (; expr.arg_count < value->arg_count; expr.arg_count++)
        expr.args[expr.arg_count] = inline_value(in, value->args[expr.arg_count], position);
    return add_expr(in, expr);
}

static int inline_value(Inliner *in, Value *value, View position) {
    const BufferView *place = in->f->facts[value->id].place;
    if (must_restart(in))
        return 0;
    if (!place || value->op == OP_CONSTANT)
        return inline_operation(in, value, position);
    return add_load(in, place->buffer, value->type.dtype, follow(in, value, place->view, position));
}

/* The store of a root whose kernel runs over its operand's elements, or of any other value. */
static Store store_of(Inliner *in, Value *value, Op op, BufferView place, View position) {
    Store store = {.fold = FOLD_REPLACE};
    int dynamic = -1;
    View view = place.view;
    if (op == OP_REDUCE || op == OP_SCAN) {
        int operand = inline_value(in, value->args[0], position);
        store.value = add_fold(in, op == OP_SCAN ? EXPR_SCAN : EXPR_REDUCE, value, operand);
        view = view_broadcast(view, value->args[0]->type.shape);
    } else if (op == OP_SCATTER) {
        dynamic = inline_value(in, value->args[1], position);
        store.value = inline_value(in, value->args[2], position);
        store.fold = value->attr.fold;
        view = across(view, value->args[1]->type.shape, value->attr.axis);
    } else {
        store.value = inline_value(in, value, position);
    }
    /* This cannot fail: the domain is this shape, split further. */
    store.access =
        access_to(in, place.buffer, value->type.dtype, follow(in, value, view, position));
    store.access.dynamic = dynamic;
    store.access.step = dynamic < 0 ? DIM(0) : place.view.strides[value->attr.axis];
    return store;
}

Draft *draft_of_value(Fuser *f, Value *value, BufferView place, bool computes_root) {
    Op op = computes_root ? value->op : OP_VIEW;
    bool is_sequence = op == OP_SCAN || op == OP_SCATTER;
    AxisSet inner = op == OP_REDUCE ? value->attr.axes : is_sequence ? AXIS(value->attr.axis) : 0;
    View position = view_whole((inner ? value->args[op == OP_SCATTER] : value)->type.shape);
    for (;;) {
        Draft *draft = new_draft(f, value, is_sequence ? KERNEL_SEQUENCE : KERNEL_LOOP);
        Kernel *kernel = &draft->kernel;
        Inliner in = {f, draft, .split.axis = -1};
        VEC_PUSH(f->arena, kernel->stores, store_of(&in, value, op, place, position));
        if (!must_restart(&in)) {
            kernel->axis_count = position.shape.rank;
            for (int i = 0; i < kernel->axis_count; i++)
                kernel->axes[i] =
                    (Axis){position.shape.dims[i], inner & AXIS(i) ? AXIS_INNER : AXIS_OUTER};
            draft_tidy(draft);
            return draft;
        }
        discard_draft(f, draft);
        if (in.obstacle) {
            store_obstacle(f, in.obstacle);
            continue;
        }
        position = view_split(position, in.split);
        inner = (inner & ALL_AXES(in.split.axis + 1)) | (inner & ~ALL_AXES(in.split.axis)) << 1;
    }
}

Draft *draft_of_matmul(Fuser *f, const Value *matmul, BufferView x, BufferView y,
                       BufferView result) {
    Draft *draft = new_draft(f, matmul, KERNEL_MATMUL);
    Kernel *kernel = &draft->kernel;
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    int outer = result.view.shape.rank, first_column = x.view.shape.rank - inner;
    View views[] = {{.offset = x.view.offset}, {.offset = y.view.offset}, result.view};
    kernel->axis_count = outer + inner;
    Shape domain = {.rank = kernel->axis_count};
    for (int i = 0; i < kernel->axis_count; i++) {
        AxisRole role = i < batch          ? AXIS_OUTER
                        : i < first_column ? AXIS_ROW
                        : i < outer        ? AXIS_COLUMN
                                           : AXIS_INNER;
        int x_axis = role == AXIS_INNER ? first_column + i - outer : i;
        int y_axis = role == AXIS_INNER    ? batch + i - outer
                     : role == AXIS_COLUMN ? batch + inner + i - first_column
                                           : i;
        domain.dims[i] = role == AXIS_INNER ? x.view.shape.dims[x_axis] : result.view.shape.dims[i];
        views[0].strides[i] = role == AXIS_COLUMN ? DIM(0) : x.view.strides[x_axis];
        views[1].strides[i] = role == AXIS_ROW ? DIM(0) : y.view.strides[y_axis];
        views[2].strides[i] = role == AXIS_INNER ? DIM(0) : result.view.strides[i];
        /* A batch over which one operand is broadcast is more rows or columns. */
        if (role == AXIS_OUTER && !draft->target->has_blas)
            role = dim_equal(views[1].strides[i], 0)   ? AXIS_ROW
                   : dim_equal(views[0].strides[i], 0) ? AXIS_COLUMN
                                                       : role;
        kernel->axes[i] = (Axis){domain.dims[i], role};
    }
    views[0].shape = views[1].shape = views[2].shape = domain;

    Inliner in = {f, draft, .split.axis = -1};
    DType dtype = matmul->type.dtype;
    Expr sum = {EXPR_MATMUL, dtype, .arg_count = 2, .access = no_access};
    sum.args[0] = add_load(&in, x.buffer, matmul->args[0]->type.dtype, views[0]);
    sum.args[1] = add_load(&in, y.buffer, matmul->args[1]->type.dtype, views[1]);
    if (matmul->arg_count > 2) {
        /* The scales have a row for each row of values, and one number for each block of it. */
        BufferView scales = buffer_view_of(f, matmul->args[2]);
        View blocks = {domain, .offset = scales.view.offset};
        for (int i = 0; i < outer; i++)
            blocks.strides[i] = dim_div(views[1].strides[i], INT8_BLOCK);
        sum.args[sum.arg_count++] = add_load(&in, scales.buffer, DT_BF16, blocks);
    }
    kernel->rounds_operands = draft->target->rounds_operands && may_round_operands(matmul) &&
                              f->function->flags & (ENTRY_INFERS | ENTRY_TRAINS);
    Store store = {.value = add_expr(&in, sum), .fold = FOLD_REPLACE};
    store.access = access_to(&in, result.buffer, dtype, views[2]);
    VEC_PUSH(f->arena, kernel->stores, store);
    draft_tidy(draft);
    return draft;
}

Draft *draft_of_fft(Fuser *f, const Value *fft, Buffer *result, const BufferView *parts,
                    int count) {
    Draft *draft = new_draft(f, fft, KERNEL_FFT);
    Kernel *kernel = &draft->kernel;
    DType dtype = fft->type.dtype;
    kernel->axes[kernel->axis_count++] = (Axis){fft->type.shape.dims[0], AXIS_OUTER};
    kernel->axes[kernel->axis_count++] = (Axis){fft->type.shape.dims[2], AXIS_INNER};
    Inliner in = {f, draft, .split.axis = -1};
    draft_param(f->arena, draft, result, dtype);
    kernel->params.items[0].is_written = true;
    for (int i = 0; i < count; i++) {
        /* Not by `add_load`, for which two parts that are equal would be one. */
        Expr load = {EXPR_LOAD, dtype,
                     .access = access_to(&in, parts[i].buffer, dtype, parts[i].view)};
        load.axes = affine_axes(&load.access.index);
        kernel->params.items[load.access.param].is_read = true;
        VEC_PUSH(f->arena, kernel->exprs, load);
    }
    return draft;
}

Draft *draft_of_winograd(Fuser *f, const Value *value, Buffer *result, const BufferView *operands) {
    Draft *draft = new_draft(f, value, KERNEL_WINOGRAD);
    Kernel *kernel = &draft->kernel;
    const Dim *pixel = operands[WINOGRAD_PIXELS].view.strides,
              *tap = operands[WINOGRAD_TAPS].view.strides;
    const Dim *outputs = value->type.shape.dims, *taps = operands[WINOGRAD_TAPS].view.shape.dims;
    Shape domain = {WINOGRAD_AXES,
                    {outputs[0], dim_div(outputs[1], WINOGRAD_TILE),
                     dim_div(outputs[2], WINOGRAD_TILE), taps[3], taps[0], taps[1], taps[2]}};
    kernel->axis_count = WINOGRAD_AXES;
    for (int i = 0; i < WINOGRAD_AXES; i++)
        kernel->axes[i] = (Axis){domain.dims[i], i < WINOGRAD_TAP_Y ? AXIS_OUTER : AXIS_INNER};
    View views[] = {
        {.strides = {pixel[0], dim_mul(pixel[1], WINOGRAD_TILE), dim_mul(pixel[2], WINOGRAD_TILE),
                     DIM(0), pixel[1], pixel[2], pixel[3]}},
        {.strides = {[WINOGRAD_OUT] = tap[3], tap[0], tap[1], tap[2]}},
        {.strides = {{0}}},
    };
    Inliner in = {f, draft, .split.axis = -1};
    draft_param(f->arena, draft, result, value->type.dtype);
    for (int i = 0; i < COUNT_OF(views); i++) {
        views[i].shape = domain;
        views[i].offset = operands[i].view.offset;
        add_load(&in, operands[i].buffer, value->type.dtype, views[i]);
    }
    for (int i = 0; i < kernel->params.count; i++)
        kernel->params.items[i].is_read = i > 0;
    kernel->params.items[0].is_written = true;
    return draft;
}
