/*
 * Cuts a long sum with few results into partial sums that can run side by side. The cuts depend on
 * the shape alone, so results are the same bits at any thread count.
 */
#include "ir/rewrite.h"
#include "passes/layout.h"
#include "passes/passes.h"
#include "passes/precision.h"

typedef struct {
    int64_t enough_results; /* with this many, the results alone keep the device busy */
    int64_t least_length;   /* of one partial sum */
    int64_t least_elements; /* of one piece, over all results */
    int64_t most_pieces;
} Appetite;

/* By device, and by whether the sum runs along memory (rows) or across it (columns). */
static const Appetite cpu_rows = {16, 8192, 16384, 64}, cpu_columns = {1024, 64, 16384, 32};
static const Appetite gpu_rows = {128, 4096, 4096, 1024}, gpu_columns = {32768, 128, 4096, 512};
/* Long rows side by side: a piece has no more of them than a prefetcher can follow. */
static const Appetite cpu_wide_columns = {INT64_MAX, 16, 1 << 17, 256};
static const Appetite cpu_products = {1 << 15, 256, 1 << 18, 16};
/* Tasks that cut the result of a deep product would each fetch and pack the same large operand. */
static const Appetite cpu_deep_products = {1 << 22, 1024, 1 << 18, 4};
static const Appetite gpu_products = {1 << 21, 512, 1 << 20, 256};

static int64_t wanted_pieces(const Appetite *appetite, int64_t results, int64_t length) {
    if (results >= appetite->enough_results)
        return 1;
    int64_t pieces =
        MIN(length / appetite->least_length, results * length / appetite->least_elements);
    return MAX(1, MIN(pieces, appetite->most_pieces));
}

static int64_t divisor_up_to(int64_t number, int64_t most) {
    while (number % most)
        most--;
    return most;
}

static Value *cut_axis(Builder *b, Value *x, int axis, int64_t pieces) {
    Shape shape = x->type.shape;
    shape.dims[axis] /= pieces;
    return ir_reshape(b, x, shape_insert(shape, axis, pieces));
}

/* `axes` keep their meaning in `x`; all but `whole`, and `pieces` of `axis`, are folded first. */
static Value *reduce_in_pieces(Builder *b, Value *x, AxisSet axes, AxisSet whole, int axis,
                               int64_t pieces, Fold fold) {
    AxisSet below = ALL_AXES(axis), first = axes & ~whole;
    Value *partial =
        ir_reduce(b, cut_axis(b, x, axis, pieces), (first & below) | (first & ~below) << 1, fold);
    Value *total = ir_reduce(b, partial, (axes & below) | AXIS(axis) | (axes & ~below) << 1, fold);
    return ir_reshape(b, total, shape_reduced(x->type.shape, axes));
}

static Value *split_reduce(Builder *b, Value *value, Layout layout) {
    Value *x = value->args[0];
    Shape shape = x->type.shape;
    AxisSet axes = value->attr.axes, whole = 0;
    Fold fold = value->attr.fold;
    bool is_row = true;
    for (int i = 0; i < shape.rank; i++)
        if (shape.dims[layout.order[i]] > 1)
            is_row = axes & AXIS(layout.order[i]);
    const Appetite *appetite = device_is_gpu(value->device) ? (is_row ? &gpu_rows : &gpu_columns)
                                                            : (is_row ? &cpu_rows : &cpu_columns);
    int64_t results = shape_count(value->type.shape);
    if (appetite == &cpu_columns && results >= appetite->enough_results)
        appetite = &cpu_wide_columns;
    int64_t wanted = wanted_pieces(appetite, results, shape_count(shape) / results);
    if (wanted == 1 || shape.rank == MAX_RANK)
        return value;

    /* The slowest axes become pieces whole, and the next one is cut. */
    int axis = 0;
    for (int i = 0; i < shape.rank; i++) {
        axis = layout.order[i];
        if (!(axes & AXIS(axis)))
            continue;
        if (shape.dims[axis] > wanted)
            break;
        wanted /= shape.dims[axis];
        whole |= AXIS(axis);
    }
    int64_t length = shape.dims[axis], pieces = divisor_up_to(length, wanted);
    if (4 * pieces > wanted)
        return reduce_in_pieces(b, x, axes, whole, axis, pieces, fold);
    int64_t even = length - length % wanted;
    Value *most =
        reduce_in_pieces(b, ir_slice(b, x, axis, 0, even), axes, whole, axis, wanted, fold);
    Value *rest = ir_reduce(b, ir_slice(b, x, axis, even, length - even), axes, fold);
    return ir_binary(b, fold_op(fold), most, rest);
}

/* Cuts `axis` of an operand, and makes the pieces its first axis. */
static Value *pieces_first(Builder *b, Value *x, int axis, int64_t pieces) {
    int order[MAX_RANK];
    for (int i = 0; i <= x->type.shape.rank; i++)
        order[i] = i == 0 ? axis : i <= axis ? i - 1 : i;
    return ir_permute(b, cut_axis(b, x, axis, pieces), order);
}

static Value *split_product(Builder *b, Value *value, const Appetite *appetite) {
    Value *x = value->args[0], *y = value->args[1];
    int batch = value->attr.matmul.batch_rank, inner = value->attr.matmul.inner_rank;
    int x_rank = x->type.shape.rank, y_rank = y->type.shape.rank, cut = 0;
    int64_t length = shape_count(shape_remove(x->type.shape, ALL_AXES(x_rank - inner)));
    int64_t results = shape_count(value->type.shape);
    int64_t wanted = wanted_pieces(appetite, results, length);
    wanted = MIN(wanted, ceil_div(2 * appetite->enough_results, results));
    if (wanted == 1 || x_rank + y_rank - batch - inner == MAX_RANK)
        return value;
    while (y->type.shape.dims[batch + cut] == 1)
        cut++;
    int64_t pieces = divisor_up_to(y->type.shape.dims[batch + cut], wanted);
    if (pieces == 1)
        return value;
    x = pieces_first(b, x, x_rank - inner + cut, pieces);
    y = pieces_first(b, y, batch + cut, pieces);
    Value *partial = ir_matmul(b, x, y, batch + 1, inner);
    return ir_reshape(b, ir_reduce(b, partial, AXIS(0), FOLD_SUM), value->type.shape);
}

static bool is_deep_and_uncached(const Value *product) {
    enum { DEPTH_RATIO = 8, CACHED_BYTES = 8 << 20 };
    Shape x = product->args[0]->type.shape;
    int64_t depth =
        shape_count(shape_remove(x, ALL_AXES(x.rank - product->attr.matmul.inner_rank)));
    int64_t widest = MAX(shape_count(x), shape_count(product->args[1]->type.shape)) / depth;
    return depth >= DEPTH_RATIO * widest &&
           depth * widest * dtype_bytes(product->type.dtype) > CACHED_BYTES;
}

/* cuBLAS cuts its own sums. A generated product, over windows that are no matrix, does not. */
static bool is_generated(const Value *product, Precision precision) {
    const Value *x = product->args[0];
    if (!takes_tensor_cores(product, precision) || x->op != OP_VIEW)
        return false;
    int inner = product->attr.matmul.inner_rank;
    View terms = {.shape.rank = inner};
    for (int i = 0, axis = x->type.shape.rank - inner; i < inner; i++, axis++) {
        terms.shape.dims[i] = x->type.shape.dims[axis];
        terms.strides[i] = x->attr.view.strides[axis];
    }
    return !view_reshape(terms, SHAPE(shape_count(terms.shape)), &terms);
}

typedef struct {
    const Layout *layouts; /* by the id of a reduction: that of its operand */
    Precision precision;
} Splitter;

static Value *split_value(Builder *b, Value *value, void *state) {
    const Splitter *splitter = state;
    if (value->arg_count == 0 || shape_count(value->args[0]->type.shape) == 0 ||
        shape_count(value->type.shape) == 0)
        return value;
    if (value->op == OP_REDUCE)
        return split_reduce(b, value, splitter->layouts[value->id]);
    if (value->op != OP_MATMUL || value->type.dtype == DT_BF16)
        return value;
    if (value->device == DEVICE_CPU)
        return split_product(b, value,
                             shape_count(value->type.shape) >= cpu_products.enough_results &&
                                     is_deep_and_uncached(value)
                                 ? &cpu_deep_products
                                 : &cpu_products);
    return is_generated(value, splitter->precision) ? split_product(b, value, &gpu_products)
                                                    : value;
}

void split_sums(Program *program, const PassOptions *options) {
    VEC_EACH (item, program->functions) {
        Function *function = *item;
        int count = function->values.count;
        Splitter splitter = {choose_layouts(program->ctx->arena, function), options->precision};
        rewrite_function(function, split_value, &splitter);
        if (function->values.count != count)
            simplify_function(function);
    }
}
