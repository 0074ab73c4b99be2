/*
 * Split reductions and split-K: cuts a long sum with few results into partial sums that can run
 * side by side. The cuts depend on the shape alone, so results are the same bits at any thread
 * count.
 *
 *   before:  s[8] = sum(x[4096, 8], axis 0)                8 sums that can run at once
 *   after:   t[16, 8] = sum(x as [16, 256, 8], axis 1)     128, in 16 pieces
 *            s[8] = sum(t, axis 0)
 */
#include "ir/rewrite.h"
#include "passes/layout.h"
#include "passes/passes.h"
#include "passes/pieces.h"

static int64_t wanted_pieces(const SplitLimits *limits, int64_t results, int64_t length) {
    if (results >= limits->enough_results)
        return 1;
    int64_t pieces = MIN(length / limits->least_length, results * length / limits->least_elements);
    return MAX(1, MIN(pieces, limits->most_pieces));
}

static int64_t divisor_up_to(Dim number, int64_t most) {
    while (!dim_divides(DIM(most), number, NULL))
        most--;
    return most;
}

static Value *cut_axis(Builder *b, Value *x, int axis, int64_t pieces) {
    Shape shape = x->type.shape;
    shape.dims[axis] = dim_div(shape.dims[axis], pieces);
    return ir_reshape(b, x, shape_insert(shape, axis, DIM(pieces)));
}

/* Of a reduction's `axes`, those in `whole` and `pieces` of `axis` are left for a second fold. */
typedef struct {
    AxisSet axes, whole;
    int axis;
    int64_t pieces;
} Cut;

/* The same axes after the cut, where the new one is the faster half. */
static AxisSet after_cut(AxisSet axes, Cut cut) {
    return (axes & ALL_AXES(cut.axis)) | (axes & ~ALL_AXES(cut.axis)) << 1;
}

static Value *fold_pieces(Builder *b, Value *x, Cut cut, Fold fold) {
    return ir_reduce(b, cut_axis(b, x, cut.axis, cut.pieces), after_cut(cut.axes & ~cut.whole, cut),
                     fold);
}

/* A sum of `ir_variance`: of x's deviations from its own mean, or of their squares. */
typedef struct {
    Value *x, *mean; /* with no mean, it is a plain fold of x */
    bool is_squared;
} Terms;

/*
 * Each piece's share of such a sum, from its deviations d from its own mean, and that one's
 * distance a from the whole's: sum(d) + n a, or sum(d^2) + 2 a sum(d) + n a^2. So the mean and the
 * variance take one pass over memory, and neither cancels.
 */
static Value *deviations_of_pieces(Builder *b, Terms terms, Cut cut) {
    Value *sums = fold_pieces(b, terms.x, cut, FOLD_SUM);
    Value *pieces = cut_axis(b, terms.x, cut.axis, cut.pieces);
    AxisSet within = after_cut(cut.axes & ~cut.whole, cut);
    int64_t length = dim_fixed(shape_count(shape_remove(pieces->type.shape, ~within)));
    Value *own_means = ir_binary_number(b, OP_DIV, sums, (double)length);
    Value *centred = ir_sub(b, pieces, ir_broadcast(b, own_means, pieces->type.shape));
    Value *errors = ir_reduce(b, centred, within, FOLD_SUM);
    Value *squares = ir_reduce(b, ir_mul(b, centred, centred), within, FOLD_SUM);
    Value *mean = ir_reshape(b, terms.mean, shape_insert(terms.mean->type.shape, cut.axis, DIM(1)));
    Value *apart = ir_sub(b, own_means, ir_broadcast(b, mean, sums->type.shape));
    Value *plain = ir_add(b, errors, ir_binary_number(b, OP_MUL, apart, (double)length));
    return terms.is_squared ? ir_fma(b, apart, ir_add(b, errors, plain), squares) : plain;
}

static Value *reduce_in_pieces(Builder *b, Terms terms, Cut cut, Fold fold) {
    Value *partial =
        terms.mean ? deviations_of_pieces(b, terms, cut) : fold_pieces(b, terms.x, cut, fold);
    Value *total = ir_reduce(b, partial, after_cut(cut.axes, cut) | AXIS(cut.axis), fold);
    return ir_reshape(b, total, shape_reduced(terms.x->type.shape, cut.axes));
}

static bool is_square(const Value *value) {
    return value->op == OP_MUL && value->args[0] == value->args[1];
}

static const Value *deviations_in(const Value *sum) {
    return is_square(sum->args[0]) ? sum->args[0]->args[0] : sum->args[0];
}

/* Whether this is one of the sums of `ir_variance`. */
static bool sums_deviations(const Value *sum) {
    if (sum->op != OP_REDUCE || sum->attr.fold != FOLD_SUM)
        return false;
    const Value *centred = deviations_in(sum);
    if (centred->op != OP_SUB || centred->args[1]->op != OP_VIEW)
        return false;
    const Value *x = centred->args[0], *spread = centred->args[1];
    const Value *mean = spread->args[0];
    if ((mean->op != OP_MUL && mean->op != OP_DIV) || mean->args[1]->op != OP_CONSTANT)
        return false;
    const Value *total = mean->args[0];
    return total->op == OP_REDUCE && total->args[0] == x && total->attr.fold == FOLD_SUM &&
           total->attr.axes == sum->attr.axes && dtype_is_float(x->type.dtype) &&
           view_equal(value_view(spread),
                      view_broadcast(view_whole(mean->type.shape), x->type.shape));
}

/* Overlapping windows, as of a pool or a depthwise convolution, are mostly in the cache already. */
static bool reads_windows(const Value *x) {
    x = x->op == OP_MUL ? x->args[0] : x;
    if (x->op != OP_VIEW)
        return false;
    View view = value_view(x);
    int64_t places = 1;
    for (int axis = 0; axis < view.shape.rank; axis++)
        places *= dim_equal(view.strides[axis], 0) ? 1 : dim_hint(view.shape.dims[axis]);
    return places > shape_count_hint(x->args[0]->type.shape);
}

static Value *split_reduce(Builder *b, Value *value, Layout layout, bool is_variance,
                           int64_t merged_pieces) {
    Value *x = value->args[0];
    Shape shape = x->type.shape;
    AxisSet axes = value->attr.axes, whole = 0;
    Fold fold = value->attr.fold;
    bool is_row = true;
    for (int i = 0; i < shape.rank; i++)
        if (dim_may_step(shape.dims[layout.order[i]]))
            is_row = axes & AXIS(layout.order[i]);
    const Target *target = target_of(b->function, value);
    int64_t results = shape_count_hint(value->type.shape);
    const SplitLimits *limits = is_row                                     ? &target->rows
                                : results < target->columns.enough_results ? &target->columns
                                                                           : &target->wide_columns;
    if (limits == &target->wide_columns && !merged_pieces && reads_windows(x))
        return value;
    int64_t wanted = merged_pieces
                         ? merged_pieces
                         : wanted_pieces(limits, results, shape_count_hint(shape) / results);
    if (wanted == 1 || shape.rank == MAX_RANK)
        return value;

    /* The slowest axes become pieces whole, and the next one is cut. */
    int axis = 0;
    for (int i = 0; i < shape.rank; i++) {
        axis = layout.order[i];
        if (!(axes & AXIS(axis)))
            continue;
        if (dim_hint(shape.dims[axis]) > wanted)
            break;
        wanted /= dim_hint(shape.dims[axis]);
        whole |= AXIS(axis);
    }
    Dim length = shape.dims[axis];
    int64_t pieces = divisor_up_to(length, wanted);
    Terms terms = {.x = x};
    if (is_variance)
        terms = (Terms){deviations_in(value)->args[0], deviations_in(value)->args[1]->args[0],
                        is_square(x)};
    if (4 * pieces > wanted)
        return reduce_in_pieces(b, terms, (Cut){axes, whole, axis, pieces}, fold);
    Dim even = dim_mul(dim_div(length, wanted), wanted);
    terms.x = ir_slice(b, terms.x, axis, DIM(0), even);
    Value *most = reduce_in_pieces(b, terms, (Cut){axes, whole, axis, wanted}, fold);
    Value *rest = ir_reduce(b, ir_slice(b, x, axis, even, dim_mod(length, wanted)), axes, fold);
    return ir_binary(b, fold_op(fold), most, rest);
}

/* Cuts `axis` of an operand, and makes the pieces its first axis. */
static Value *pieces_first(Builder *b, Value *x, int axis, int64_t pieces) {
    int order[MAX_RANK];
    for (int i = 0; i <= x->type.shape.rank; i++)
        order[i] = i == 0 ? axis : i <= axis ? i - 1 : i;
    return ir_permute(b, cut_axis(b, x, axis, pieces), order);
}

static Value *matmul_in_pieces(Builder *b, const Value *matmul, Value *x, Value *y, int cut,
                               int64_t pieces) {
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    x = pieces_first(b, x, x->type.shape.rank - inner + cut, pieces);
    y = pieces_first(b, y, batch + cut, pieces);
    Value *partial = ir_matmul(b, x, y, batch + 1, inner);
    return ir_reshape(b, ir_reduce(b, partial, AXIS(0), FOLD_SUM), matmul->type.shape);
}

/* The first `even` terms along the inner axis `cut` go in pieces, and the rest by themselves. */
static Value *matmul_with_remainder(Builder *b, const Value *matmul, int cut, int64_t pieces,
                                    Dim even) {
    Value *x = matmul->args[0], *y = matmul->args[1];
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    int x_axis = x->type.shape.rank - inner + cut, y_axis = batch + cut;
    Dim rest = dim_sub(y->type.shape.dims[y_axis], even);
    Value *x_most = ir_slice(b, x, x_axis, DIM(0), even),
          *x_rest = ir_slice(b, x, x_axis, even, rest);
    Value *most =
        matmul_in_pieces(b, matmul, x_most, ir_slice(b, y, y_axis, DIM(0), even), cut, pieces);
    return ir_add(b, most, ir_matmul(b, x_rest, ir_slice(b, y, y_axis, even, rest), batch, inner));
}

static Value *split_matmul(Builder *b, Value *value, const SplitLimits *limits) {
    Value *x = value->args[0], *y = value->args[1];
    int batch = value->attr.matmul.batch_rank, inner = value->attr.matmul.inner_rank;
    int x_rank = x->type.shape.rank, y_rank = y->type.shape.rank, cut = 0;
    int64_t results = shape_count_hint(value->type.shape);
    int64_t terms = shape_count_hint(shape_remove(x->type.shape, ALL_AXES(x_rank - inner)));
    int64_t wanted = wanted_pieces(limits, results, terms);
    wanted = MIN(wanted, ceil_div(2 * limits->enough_results, results));
    if (wanted == 1 || x_rank + y_rank - batch - inner == MAX_RANK)
        return value;
    while (dim_equal(y->type.shape.dims[batch + cut], 1))
        cut++;
    Dim length = y->type.shape.dims[batch + cut];
    int64_t pieces = divisor_up_to(length, wanted);
    if (pieces > 1)
        return matmul_in_pieces(b, value, x, y, cut, pieces);
    if (!dim_varies(length))
        return value;

    /* The pieces leave a remainder, which is empty at the usual size. */
    pieces = divisor_up_to(DIM(dim_hint(length)), wanted);
    if (pieces == 1)
        return value;
    return matmul_with_remainder(b, value, cut, pieces, dim_sub(length, dim_mod(length, pieces)));
}

/*
 * cuBLAS cuts its own sums, but not in a batch, and not reliably if the result is a single tile: it
 * then runs on one multiprocessor. The pieces stay aligned for tensor cores.
 */
static Value *split_library_matmul(Builder *b, Value *matmul) {
    enum { MOST_RESULTS = 1024, LEAST_TERMS = 2048, LEAST_LENGTH = 256, MOST_PIECES = 128 };
    Shape y = matmul->args[1]->type.shape;
    Dim terms = y.dims[0];
    if (matmul->attr.matmul.batch_rank > 0 || matmul->attr.matmul.inner_rank != 1 ||
        y.rank + matmul->args[0]->type.shape.rank > MAX_RANK || dim_varies(terms) ||
        dim_fixed(terms) < LEAST_TERMS || shape_count_hint(matmul->type.shape) > MOST_RESULTS)
        return matmul;
    int64_t total = dim_fixed(terms), least = round_up(MAX(total / MOST_PIECES, LEAST_LENGTH), 8);
    for (int64_t length = least; length <= 2 * least; length += 8)
        if (total % length == 0)
            return matmul_in_pieces(b, matmul, matmul->args[0], matmul->args[1], 0, total / length);
    return matmul_with_remainder(b, matmul, 0, total / least, DIM(total / least * least));
}

/* Updates to one place wait for each other. If the places are few, each piece gets its own. */
static Value *split_scatter(Builder *b, Value *scatter) {
    enum { LEAST_UPDATES = 64, MOST_PIECES = 128, FEWEST_PIECES = 4 };
    Value *base = scatter->args[0], *index = scatter->args[1], *update = scatter->args[2];
    int axis = scatter->attr.axis;
    Fold fold = scatter->attr.fold;
    Shape shape = base->type.shape;
    Dim length = update->type.shape.dims[axis];
    int64_t wanted =
        MIN(dim_hint(length) / MAX(dim_hint(shape.dims[axis]), LEAST_UPDATES), MOST_PIECES);
    int64_t pieces = divisor_up_to(length, MAX(wanted, 1));
    if (pieces < FEWEST_PIECES || fold == FOLD_REPLACE || shape.rank == MAX_RANK)
        return scatter;
    Type copies = {base->type.dtype, shape_insert(shape, axis, DIM(pieces))};
    Value *partial = ir_scatter(b, ir_constant(b, copies, fold_identity(fold, copies.dtype)),
                                cut_axis(b, index, axis, pieces), cut_axis(b, update, axis, pieces),
                                axis + 1, fold);
    return ir_binary(b, fold_op(fold), base,
                     ir_reshape(b, ir_reduce(b, partial, AXIS(axis), fold), shape));
}

static bool is_deep_and_uncached(const Value *matmul) {
    enum { DEPTH_RATIO = 8, CACHED_BYTES = 8 << 20 };
    Shape x = matmul->args[0]->type.shape;
    int64_t depth =
        shape_count_hint(shape_remove(x, ALL_AXES(x.rank - matmul->attr.matmul.inner_rank)));
    int64_t widest =
        MAX(shape_count_hint(x), shape_count_hint(matmul->args[1]->type.shape)) / depth;
    return depth >= DEPTH_RATIO * widest &&
           depth * widest * dtype_bytes(matmul->type.dtype) > CACHED_BYTES;
}

typedef struct {
    const Layout *layouts; /* by the id of a reduction: that of its operand */
    bool *is_variance;     /* and is to take one pass over memory */
    const int64_t *merged_pieces;
} Splitter;

static Value *split_value(Builder *b, Value *value, void *state) {
    const Splitter *splitter = state;
    const Target *target = target_of(b->function, value);
    if (value->arg_count == 0 || shape_is_empty(value->args[0]->type.shape) ||
        shape_is_empty(value->type.shape))
        return value;
    if (value->op == OP_REDUCE)
        return split_reduce(b, value, splitter->layouts[value->id],
                            splitter->is_variance[value->id], splitter->merged_pieces[value->id]);
    if (value->op == OP_SCATTER && target->splits_scatters)
        return split_scatter(b, value);
    if (value->op != OP_MATMUL || value->type.dtype == DT_BF16)
        return value;
    if (!is_generated_matmul(value, target))
        return split_library_matmul(b, value);
    bool is_deep = shape_count_hint(value->type.shape) >= target->matmuls.enough_results &&
                   is_deep_and_uncached(value);
    return split_matmul(b, value, is_deep ? &target->deep_matmuls : &target->matmuls);
}

void split_sums(Program *program) {
    VEC_EACH (item, program->functions) {
        Function *function = *item;
        int count = function->values.count;
        Arena *arena = program->ctx->arena;
        const Layout *layouts = choose_layouts(arena, function);
        Splitter splitter = {layouts, NEW_ARRAY(arena, bool, count),
                             choose_merged_pieces(arena, function, layouts)};
        VEC_EACH (value, function->values)
            splitter.is_variance[(*value)->id] =
                target_of(function, *value)->prefers_one_pass_variance && sums_deviations(*value) &&
                !shape_varies((*value)->args[0]->type.shape);
        rewrite_function(function, split_value, &splitter);
        if (function->values.count != count)
            simplify_function(function);
    }
}
