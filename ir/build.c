#include "ir/build.h"

#include <float.h>

#include "ir/verify.h"

static const Attributes no_attributes;

Builder builder_like(Function *function, const Value *value) {
    return (Builder){function, value->origin, value->device, value->guard};
}

Context *builder_context(const Builder *b) {
    return b->function->program->ctx;
}

Value *ir_value(Builder *b, Op op, Type type, Attributes attr, int arg_count, Value *const *args) {
    static const Origin nowhere = {.scope = ""};
    Context *ctx = builder_context(b);
    bool is_in_memory = op == OP_INPUT || op == OP_LOAD || op == OP_CONTROL || op == OP_LITERAL;
    Value *value = NEW(ctx->arena, Value);
    *value = (Value){
        .op = op,
        .id = b->function->id_limit++,
        .arg_count = arg_count,
        .device = b->device,
        .args = arena_copy(ctx->arena, args, sizeof *args * (size_t)arg_count),
        .type = type,
        .attr = attr,
        .origin = b->origin ? b->origin : &nowhere,
        .guard = is_in_memory ? NO_GUARD : b->guard,
    };
    const char *fault = value_fault(b->function, value);
    if (fault)
        internal_error(ctx, "`%s` for line %d: %s", op_info(op)->name, value->origin->span.line,
                       fault);
    VEC_PUSH(ctx->arena, b->function->values, value);
    return value;
}

Value *ir_clone(Builder *b, const Value *value, Value *const *args) {
    return ir_value(b, value->op, value->type, value->attr, value->arg_count, args);
}

static Value *source(Builder *b, Op op, Type type, Attributes attr) {
    return ir_value(b, op, type, attr, 0, NULL);
}

static Value *of_one(Builder *b, Op op, Shape shape, Attributes attr, Value *x) {
    return ir_value(b, op, (Type){x->type.dtype, shape}, attr, 1, &x);
}

static Value *of_two(Builder *b, Op op, Shape shape, Attributes attr, Value *x, Value *y) {
    return ir_value(b, op, (Type){x->type.dtype, shape}, attr, 2, (Value *[]){x, y});
}

Value *ir_input(Builder *b, int port) {
    return source(b, OP_INPUT, b->function->inputs.items[port].type, (Attributes){.port = port});
}

Value *ir_load(Builder *b, Global *global) {
    return source(b, OP_LOAD, global->type, (Attributes){.global = global});
}

Value *ir_control(Builder *b, Control control) {
    return source(b, OP_CONTROL, control_type(b->function->program, control),
                  (Attributes){.control = control});
}

Value *ir_constant(Builder *b, Type type, Scalar scalar) {
    return source(b, OP_CONSTANT, type, (Attributes){.scalar = scalar});
}

Value *ir_full(Builder *b, Type type, double number) {
    return ir_constant(b, type, scalar_from_double(type.dtype, number));
}

Value *ir_dim(Builder *b, Type type, Dim number) {
    if (!dim_varies(number))
        return ir_full(b, type, (double)dim_fixed(number));
    Value *scalar = source(b, OP_DIM, (Type){.dtype = DT_I64}, (Attributes){.dim = number});
    return ir_broadcast(b, ir_cast(b, scalar, type.dtype), type.shape);
}

Value *ir_literal(Builder *b, Type type, const void *data) {
    return source(b, OP_LITERAL, type, (Attributes){.data = data});
}

Value *ir_iota(Builder *b, Type type, int axis) {
    return source(b, OP_IOTA, type, (Attributes){.axis = axis});
}

Value *ir_random(Builder *b, Type type, uint64_t site) {
    return source(b, OP_RANDOM, type, (Attributes){.site = site});
}

Value *ir_output(Builder *b, const char *name, Value *x) {
    Function *function = b->function;
    Span span = b->origin ? b->origin->span : (Span){0};
    VEC_PUSH(builder_context(b)->arena, function->outputs,
             (Port){.name = name, .type = x->type, .span = span});
    return of_one(b, OP_OUTPUT, x->type.shape, (Attributes){.port = function->outputs.count - 1},
                  x);
}

Value *ir_store(Builder *b, Global *global, Value *x) {
    return of_one(b, OP_STORE, x->type.shape, (Attributes){.global = global}, x);
}

Value *ir_assert(Builder *b, Value *condition, const char *message) {
    return of_one(b, OP_ASSERT, SCALAR_SHAPE, (Attributes){.message = message},
                  ir_reduce_all(b, condition, FOLD_MIN));
}

Value *ir_size(Builder *b, Value *x, Dim symbol) {
    return of_one(b, OP_SIZE, SCALAR_SHAPE, (Attributes){.dim = symbol}, x);
}

Value *ir_merge(Builder *b, Dim condition, Value *x, Value *y) {
    if (!dim_varies(condition) || x == y)
        return dim_equal(condition, 0) ? y : x;
    return of_two(b, OP_MERGE, x->type.shape, (Attributes){.dim = condition}, x, y);
}

Value *ir_merge_number(Builder *b, Value *x, double number) {
    Dim condition = guard_condition(x->guard);
    if (dim_implies(guard_condition(b->guard), condition))
        return x;
    return ir_merge(b, condition, x, ir_full(b, x->type, number));
}

Value *ir_place(Builder *b, Value *x, Device device, const char *spelling) {
    return of_one(b, OP_PLACE, x->type.shape, (Attributes){.pin = {device, spelling}}, x);
}

Value *ir_place_beside(Builder *b, Value *x, Value *other, const char *spelling) {
    return of_two(b, OP_PLACE, x->type.shape, (Attributes){.pin = {DEVICE_NONE, spelling}}, x,
                  other);
}

Value *ir_copy(Builder *b, Value *x, bool is_scalar_copy) {
    if (x->device == b->device)
        return x;
    return of_one(b, OP_COPY, x->type.shape, (Attributes){.is_scalar_copy = is_scalar_copy}, x);
}

Value *ir_all_reduce(Builder *b, int count, Value *const *parts) {
    Dim total = {0};
    for (int i = 0; i < count; i++)
        total = dim_add(total, shape_count(parts[i]->type.shape));
    Type type = {parts[0]->type.dtype, SHAPE(total)};
    return ir_value(b, OP_ALL_REDUCE, type, no_attributes, count, parts);
}

Value *ir_sum_over_ranks(Builder *b, Value *x) {
    return ir_reshape(b, ir_unary(b, OP_AWAIT, ir_all_reduce(b, 1, &x)), x->type.shape);
}

Value *ir_backward(Builder *b, Value *y, Value *dy, Value *earlier) {
    return ir_value(b, OP_BACKWARD, y->type, no_attributes, earlier ? 3 : 2,
                    (Value *[]){y, dy, earlier});
}

Value *ir_gradient(Builder *b, Value *backward, Value *x) {
    return ir_value(b, OP_GRADIENT, x->type, no_attributes, 2, (Value *[]){backward, x});
}

Value *ir_average(Builder *b, Global *parameter, Value *gradient) {
    return of_one(b, OP_AVERAGE, gradient->type.shape, (Attributes){.global = parameter}, gradient);
}

Value *ir_update(Builder *b, Global *parameter, int group, Value *weight, Value *gradient) {
    Attributes attr = {.global = parameter, .group = group};
    return of_two(b, OP_UPDATE, weight->type.shape, attr, weight, gradient);
}

Value *ir_unary(Builder *b, Op op, Value *x) {
    return of_one(b, op, x->type.shape, no_attributes, x);
}

Value *ir_binary(Builder *b, Op op, Value *x, Value *y) {
    Type type = {op_info(op)->gives == GIVES_BOOL ? DT_BOOL : x->type.dtype, x->type.shape};
    return ir_value(b, op, type, no_attributes, 2, (Value *[]){x, y});
}

Value *ir_binary_number(Builder *b, Op op, Value *x, double number) {
    return ir_binary(b, op, x, ir_full(b, x->type, number));
}

Value *ir_fma(Builder *b, Value *x, Value *y, Value *addend) {
    return ir_value(b, OP_FMA, x->type, no_attributes, 3, (Value *[]){x, y, addend});
}

Value *ir_binary_dim(Builder *b, Op op, Value *x, Dim number) {
    return ir_binary(b, op, x, ir_dim(b, x->type, number));
}

Value *ir_select(Builder *b, Value *condition, Value *x, Value *y) {
    return ir_value(b, OP_SELECT, x->type, no_attributes, 3, (Value *[]){condition, x, y});
}

Value *ir_cast(Builder *b, Value *x, DType dtype) {
    if (x->type.dtype == dtype)
        return x;
    return ir_value(b, OP_CAST, (Type){dtype, x->type.shape}, no_attributes, 1, &x);
}

Value *ir_add(Builder *b, Value *x, Value *y) {
    return ir_binary(b, OP_ADD, x, y);
}

Value *ir_sub(Builder *b, Value *x, Value *y) {
    return ir_binary(b, OP_SUB, x, y);
}

Value *ir_mul(Builder *b, Value *x, Value *y) {
    return ir_binary(b, OP_MUL, x, y);
}

Value *ir_div(Builder *b, Value *x, Value *y) {
    return ir_binary(b, OP_DIV, x, y);
}

/* An axis of size 1 gets stride 0, so that equal views have equal attributes. */
static Attributes view_attributes(View view) {
    Attributes attr = {.view = {.offset = view.offset}};
    for (int i = 0; i < view.shape.rank; i++)
        attr.view.strides[i] = dim_may_step(view.shape.dims[i]) ? view.strides[i] : DIM(0);
    return attr;
}

Value *ir_view(Builder *b, Value *x, View view) {
    if (view_equal(view, view_whole(x->type.shape)))
        return x;
    return of_one(b, OP_VIEW, view.shape, view_attributes(view), x);
}

Value *ir_reshape(Builder *b, Value *x, Shape shape) {
    /* A check may have fixed a size from data, which is then spelled in two ways. */
    Dim gain = dim_sub(shape_count(shape), shape_count(x->type.shape));
    if (dim_min(gain) != 0 || dim_max(gain) != 0)
        internal_error(builder_context(b), "a reshape changes the number of elements");
    return ir_view(b, x, view_whole(shape));
}

Value *ir_permute(Builder *b, Value *x, const int *order) {
    return ir_view(b, x, view_permute(view_whole(x->type.shape), order));
}

Value *ir_broadcast(Builder *b, Value *x, Shape shape) {
    Shape from = x->type.shape;
    bool fits = from.rank <= shape.rank;
    for (int i = 1; fits && i <= from.rank; i++)
        fits = dim_equal(from.dims[from.rank - i], 1) ||
               dim_equal(from.dims[from.rank - i], shape.dims[shape.rank - i]);
    if (!fits)
        internal_error(builder_context(b), "a broadcast between shapes that do not match");
    return ir_view(b, x, view_broadcast(view_whole(from), shape));
}

Value *ir_slice(Builder *b, Value *x, int axis, Dim start, Dim count) {
    return ir_view(b, x, view_slice(view_whole(x->type.shape), axis, start, count, 1));
}

Value *ir_insert(Builder *b, Value *base, View view, Value *part) {
    if (!shape_equal(view.shape, part->type.shape))
        internal_error(builder_context(b), "an inserted part does not have its view's shape");
    return of_two(b, OP_INSERT, base->type.shape, view_attributes(view), base, part);
}

Value *ir_concat(Builder *b, int count, Value *const *parts, int axis) {
    if (count == 1)
        return parts[0];
    Type type = parts[0]->type;
    for (int i = 1; i < count; i++)
        type.shape.dims[axis] = dim_add(type.shape.dims[axis], parts[i]->type.shape.dims[axis]);
    return ir_value(b, OP_CONCAT, type, (Attributes){.axis = axis}, count, parts);
}

Value *ir_pad(Builder *b, Value *x, const Dim *before, const Dim *after, Scalar fill) {
    Type padded = x->type;
    for (int i = 0; i < padded.shape.rank; i++)
        padded.shape.dims[i] =
            dim_larger(dim_add(padded.shape.dims[i], dim_add(before[i], after[i])), 0);
    View kept = view_whole(x->type.shape), place = view_whole(padded.shape);
    for (int i = 0; i < padded.shape.rank; i++) {
        Dim cropped = dim_add(dim_smaller(before[i], 0), dim_smaller(after[i], 0));
        Dim count = dim_larger(dim_add(x->type.shape.dims[i], cropped), 0);
        kept = view_slice(kept, i, dim_larger(dim_neg(before[i]), 0), count, 1);
        place = view_slice(place, i, dim_larger(before[i], 0), count, 1);
    }
    Value *part = ir_view(b, x, kept);
    if (shape_equal(place.shape, padded.shape))
        return part;
    return ir_insert(b, ir_constant(b, padded, fill), place, part);
}

Value *ir_gather(Builder *b, Value *source, Value *index, int axis) {
    return of_two(b, OP_GATHER, index->type.shape, (Attributes){.axis = axis}, source, index);
}

Value *ir_scatter(Builder *b, Value *base, Value *index, Value *update, int axis, Fold fold) {
    return ir_value(b, OP_SCATTER, base->type, (Attributes){.axis = axis, .fold = fold}, 3,
                    (Value *[]){base, index, update});
}

Value *ir_check(Builder *b, Value *index, Dim low, Dim high) {
    return of_one(b, OP_CHECK, index->type.shape, (Attributes){.range = {low, high}}, index);
}

Value *ir_reduce(Builder *b, Value *x, AxisSet axes, Fold fold) {
    Shape shape = shape_reduced(x->type.shape, axes);
    bool is_kept = b->function->keeps_reductions && (axes || shape.rank == 0);
    if (shape_equal(shape, x->type.shape) && !is_kept)
        return x;
    return of_one(b, OP_REDUCE, shape, (Attributes){.axes = axes, .fold = fold}, x);
}

Value *ir_reduce_all(Builder *b, Value *x, Fold fold) {
    return ir_reshape(b, ir_reduce(b, x, ALL_AXES(x->type.shape.rank), fold), SCALAR_SHAPE);
}

Value *ir_mean(Builder *b, Value *x, AxisSet axes) {
    Dim count = shape_count(shape_remove(x->type.shape, ~axes));
    return ir_binary_dim(b, OP_DIV, ir_reduce(b, x, axes, FOLD_SUM), count);
}

static Value *deviations(Builder *b, Value *x, AxisSet axes) {
    return ir_sub(b, x, ir_broadcast(b, ir_mean(b, x, axes), x->type.shape));
}

Value *ir_corrected_mean(Builder *b, Value *x, AxisSet axes) {
    Value *error = ir_mean(b, deviations(b, x, axes), axes);
    return ir_add(b, ir_mean(b, x, axes), error);
}

Value *ir_variance(Builder *b, Value *x, AxisSet axes) {
    Value *centred = deviations(b, x, axes);
    Value *squares = ir_mean(b, ir_mul(b, centred, centred), axes);
    Value *error = ir_mean(b, centred, axes);
    /* It stays finite, so that squares that overflow give an infinite variance. */
    Value *excess = ir_binary_number(b, OP_MIN, ir_mul(b, error, error),
                                     x->type.dtype == DT_F64 ? DBL_MAX : FLT_MAX);
    Value *is_flat = ir_binary(b, OP_LE, squares, excess);
    Value *rest = ir_sub(b, squares, excess);
    return ir_select(b, is_flat, ir_full(b, rest->type, 0), rest);
}

Value *ir_scan(Builder *b, Value *x, int axis, Fold fold) {
    return of_one(b, OP_SCAN, x->type.shape, (Attributes){.axis = axis, .fold = fold}, x);
}

Value *ir_argsort(Builder *b, Value *x, int axis, bool descending) {
    return ir_value(b, OP_ARGSORT, (Type){DT_I64, x->type.shape},
                    (Attributes){.axis = axis, .descending = descending}, 1, &x);
}

Value *ir_matmul(Builder *b, Value *x, Value *y, int batch_rank, int inner_rank) {
    Shape shape = matmul_result_shape(x->type.shape, y->type.shape, batch_rank, inner_rank);
    Type type = {x->type.dtype == DT_BF16 ? DT_F32 : x->type.dtype, shape};
    Attributes attr = {.matmul = {batch_rank, inner_rank}};
    return ir_value(b, OP_MATMUL, type, attr, 2, (Value *[]){x, y});
}

Shape matmul_result_shape(Shape x, Shape y, int batch_rank, int inner_rank) {
    Shape shape = shape_remove(x, ~ALL_AXES(MAX(x.rank - inner_rank, 0)));
    for (int i = batch_rank + inner_rank; i < y.rank && shape.rank < MAX_RANK; i++)
        shape.dims[shape.rank++] = y.dims[i];
    return shape;
}

Value *ir_softmax(Builder *b, Op op, Value *x, int axis) {
    return of_one(b, op, x->type.shape, (Attributes){.axis = axis}, x);
}

Value *ir_normalize(Builder *b, Value *x, AxisSet axes, double epsilon) {
    return of_one(b, OP_NORMALIZE, x->type.shape, (Attributes){.axes = axes, .epsilon = epsilon},
                  x);
}

Shape conv_result_shape(Shape image, Shape weight, Window window) {
    Shape result = image;
    result.dims[1] = weight.dims[0];
    for (int i = 0; i + 2 < image.rank; i++) {
        Dim span = dim_add(dim_mul(dim_sub(weight.dims[i + 2], 1), window.dilation[i]), 1);
        Dim room =
            dim_sub(dim_add(image.dims[i + 2], window.pad_before[i] + window.pad_after[i]), span);
        result.dims[i + 2] = dim_larger(dim_add(dim_div(room, window.stride[i]), 1), 0);
    }
    return result;
}

Value *ir_conv(Builder *b, Value *image, Value *weight, Window window) {
    Shape shape = conv_result_shape(image->type.shape, weight->type.shape, window);
    return of_two(b, OP_CONV, shape, (Attributes){.window = window}, image, weight);
}

Value *ir_conv_image_grad(Builder *b, Value *grad, Value *weight, Window window, Shape image) {
    return of_two(b, OP_CONV_IMAGE_GRAD, image, (Attributes){.window = window}, grad, weight);
}

Value *ir_conv_weight_grad(Builder *b, Value *grad, Value *image, Window window, Shape weight) {
    return of_two(b, OP_CONV_WEIGHT_GRAD, weight, (Attributes){.window = window}, grad, image);
}

void ir_bind(Builder *b, const char *name, Value *value, Span span) {
    VEC_PUSH(builder_context(b)->arena, b->function->bindings,
             (Binding){.name = name, .value = value, .span = span});
}

Value *ir_second_result(Builder *b, Value *x) {
    return ir_value(b, OP_SECOND_RESULT, second_result_type(x), (Attributes){0}, 1, &x);
}
