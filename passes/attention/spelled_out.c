/*
 * Finds attention that a model spells out, by walking back from a matmul to another:
 *
 *   scores = q @ k.mT / 8 + bias           any constant factors, and any biases
 *   scores = scores.masked_fill(m, -1e9)   any masks with one negative fill; -inf, beside a bias
 *   weights = dropout(scores.softmax(-1))
 *   weights @ v
 *
 * Nothing else may read a value on the way. Reshapes of the leading axes may come anywhere.
 */
#include <math.h>

#include "passes/attention/attention.h"
#include "passes/flow.h"

enum { MOST_STEPS = 8 };

typedef struct {
    Value *value;
    bool is_inverted; /* a bool that hides where it is true */
    double factor;    /* of a bias */
} Mask;

typedef struct {
    const int *uses; /* by old id */
    int id_limit;
    Attention attention;
    bool is_detached;
    Shape shape; /* of the scores, where the masks meet them */
    Value *noise, *dots;
    int step_count, mask_count;
    Mask masks[MOST_STEPS];
} Match;

static bool is_reshape_of_leading_axes(const Value *value) {
    Shape from = value->args[0]->type.shape, to = value->type.shape;
    return from.rank >= 2 && to.rank >= 2 && view_equal(value_view(value), view_whole(to)) &&
           dim_equal(shape_count(from), shape_count(to)) &&
           dim_equal(from.dims[from.rank - 1], to.dims[to.rank - 1]) &&
           dim_equal(from.dims[from.rank - 2], to.dims[to.rank - 2]);
}

/* The operation that made these scores or weights, or NULL if they have another reader. */
static Value *step_behind(Match *m, Value *value) {
    for (; value->id < m->id_limit && m->uses[value->id] == 1; value = value->args[0]) {
        m->is_detached |= value->op == OP_DETACH;
        if (value->op != OP_DETACH && (value->op != OP_VIEW || !is_reshape_of_leading_axes(value)))
            return value;
    }
    return NULL;
}

static bool is_batch_of_matmuls(const Value *value) {
    int rank = value->type.shape.rank;
    return value->op == OP_MATMUL && value->type.dtype == DT_F32 &&
           value->attr.matmul.inner_rank == 1 && value->attr.matmul.batch_rank == rank - 2 &&
           value->args[0]->type.shape.rank == rank && !shape_is_empty(value->type.shape) &&
           !shape_is_empty(value->args[0]->type.shape);
}

static bool find_number(const Value *value, double *number) {
    Triangles sides;
    bool is_found = find_triangles(value, &sides) && sides.below.real == sides.above.real;
    *number = sides.below.real;
    return is_found;
}

static bool add_mask(Match *m, Mask mask) {
    if (m->mask_count > 0 && !shape_equal(m->shape, mask.value->type.shape))
        return false;
    m->shape = mask.value->type.shape;
    m->masks[m->mask_count++] = mask;
    return true;
}

static bool add_fill(Match *m, const Value *select, int operand) {
    double fill;
    if (operand == 0 || !find_number(select->args[3 - operand], &fill))
        return false;
    fill = (float)(fill * m->attention.scale);
    if (!(fill < 0) || (m->attention.fill && fill != m->attention.fill))
        return false;
    m->attention.fill = fill;
    return add_mask(m, (Mask){.value = select->args[0], .is_inverted = operand == 2});
}

/* Takes in a step, given that the scores are this operand of it. */
static bool add_step(Match *m, const Value *step, int operand) {
    double number, *scale = &m->attention.scale;
    if (step->op == OP_SELECT)
        return add_fill(m, step, operand);
    if (step->op == OP_ADD || (step->op == OP_SUB && operand == 0))
        return add_mask(m, (Mask){.value = step->args[1 - operand],
                                  .factor = step->op == OP_ADD ? *scale : -*scale});
    bool is_factor = step->op == OP_MUL || (step->op == OP_DIV && operand == 0);
    if (!is_factor || !find_number(step->args[1 - operand], &number))
        return false;
    *scale = step->op == OP_MUL ? *scale * number : *scale / number;
    return isnormal((float)*scale);
}

static bool match_scores(Match *m, Value *scores) {
    Value *step = step_behind(m, scores);
    if (!step || m->step_count++ == MOST_STEPS)
        return false;
    if (is_batch_of_matmuls(step)) {
        m->dots = step;
        return true;
    }
    for (int i = 0; i < step->arg_count; i++) {
        Match attempt = *m;
        if (add_step(&attempt, step, i) && match_scores(&attempt, step->args[i])) {
            *m = attempt;
            return true;
        }
    }
    return false;
}

/* select(p <= random, 1 / (1 - p), 0) */
static bool match_dropout(Match *m, const Value *factors) {
    double kept, dropped, *p = &m->attention.dropout;
    if (factors->op != OP_SELECT || factors->args[0]->op != OP_LE)
        return false;
    m->noise = factors->args[0]->args[1];
    return m->noise->op == OP_RANDOM && m->noise->type.dtype == DT_F32 &&
           find_number(factors->args[0]->args[0], p) && find_number(factors->args[1], &kept) &&
           find_number(factors->args[2], &dropped) && dropped == 0 && *p > 0 &&
           fabs(kept * (1 - *p) - 1) < 1e-6;
}

/* A bias that comes with a finite fill would move that fill, or be lost under it. */
static bool masks_combine(const Match *m) {
    bool has_bias = false;
    for (int i = 0; i < m->mask_count; i++)
        has_bias |= m->masks[i].value->type.dtype != DT_BOOL;
    return !has_bias || !m->attention.fill || isinf(m->attention.fill);
}

static bool match_weights(Match *m, Value *weights) {
    Value *step = step_behind(m, weights);
    if (step && step->op == OP_MUL)
        step = match_dropout(m, step->args[1]) ? step_behind(m, step->args[0]) : NULL;
    if (!step || step->op != OP_SOFTMAX || step->attr.axis != step->type.shape.rank - 1)
        return false;
    m->shape = step->type.shape;
    return match_scores(m, step->args[0]) && masks_combine(m);
}

/* Whether it hides just the keys after each query, in the way that the kernel would. */
static bool is_causal(const Match *m, Mask mask) {
    Triangles sides;
    if (!find_triangles(mask.value, &sides))
        return false;
    if (mask.value->type.dtype == DT_BOOL)
        return sides.below.integer != mask.is_inverted && sides.above.integer == mask.is_inverted;
    return !m->attention.fill && sides.below.real == 0 &&
           sides.above.real * mask.factor == -INFINITY;
}

/* With one element along each axis that it is broadcast along. */
static Value *without_repeats(Builder *b, Value *x) {
    View view = view_whole(x->type.shape);
    while (x->op == OP_VIEW && view_compose(value_view(x), view, &view))
        x = x->args[0];
    for (int axis = 0; axis < view.shape.rank; axis++)
        if (dim_equal(view.strides[axis], 0))
            view.shape.dims[axis] = DIM(1);
    return ir_view(b, x, view);
}

static Shape common_shape(Shape x, Shape y) {
    for (int axis = 0; axis < x.rank; axis++)
        x.dims[axis] = dim_equal(x.dims[axis], 1) ? y.dims[axis] : x.dims[axis];
    return x;
}

static Value *joined(Builder *b, Op op, Value *so_far, Value *next) {
    if (!so_far)
        return next;
    Shape shape = common_shape(so_far->type.shape, next->type.shape);
    so_far = ir_broadcast(b, so_far, shape);
    return ir_binary(b, op, so_far, ir_broadcast(b, next, shape));
}

/* All masks as one, or NULL. A causal one becomes an attribute. */
static Value *joined_masks(Builder *b, Match *m) {
    Value *is_seen = NULL, *bias = NULL;
    for (const Mask *mask = m->masks; mask < m->masks + m->mask_count; mask++) {
        if (is_causal(m, *mask)) {
            m->attention.is_causal = true;
            continue;
        }
        Value *x = without_repeats(b, mask->value);
        if (x->type.dtype == DT_BOOL)
            is_seen = joined(b, OP_AND, is_seen, mask->is_inverted ? ir_unary(b, OP_NOT, x) : x);
        else
            bias = joined(b, OP_ADD, bias, ir_binary_number(b, OP_MUL, x, mask->factor));
    }
    if (!is_seen || !bias)
        return is_seen ? is_seen : bias;
    Type type = {DT_F32, common_shape(is_seen->type.shape, bias->type.shape)};
    is_seen = ir_broadcast(b, is_seen, type.shape);
    bias = ir_broadcast(b, bias, type.shape);
    return ir_select(b, is_seen, bias, ir_full(b, type, m->attention.fill));
}

/* As [batch, heads, rows, columns]. The heads are the scores' last leading axis, unless it varies.
 */
static Value *by_head(Builder *b, const Match *m, Value *x) {
    Shape scores = m->shape, own = x->type.shape;
    bool has_heads = scores.rank > 2 && !dim_varies(scores.dims[scores.rank - 3]);
    int split = scores.rank - 2 - has_heads;
    return ir_reshape(b, x,
                      SHAPE(shape_count_between(scores, 0, split),
                            shape_count_between(scores, split, scores.rank - 2),
                            own.dims[own.rank - 2], own.dims[own.rank - 1]));
}

static Value *scores_operand(Builder *b, const Match *m, Value *x) {
    x = by_head(b, m, x);
    return m->is_detached ? ir_unary(b, OP_DETACH, x) : x;
}

static Value *offer(Builder *b, Match *m, const Value *matmul) {
    Value *nothing = ir_full(b, (Type){.dtype = DT_BOOL}, 0), *mask = joined_masks(b, m);
    Value *args[1 + ATTENTION_FORWARD_OPERANDS], **roles = args + 1;
    args[0] = by_head(b, m, ir_clone(b, matmul, matmul->args));
    roles[ATTENTION_QUERIES] = scores_operand(b, m, m->dots->args[0]);
    roles[ATTENTION_KEYS] =
        ir_permute(b, scores_operand(b, m, m->dots->args[1]), (int[]){0, 1, 3, 2});
    roles[ATTENTION_VALUES] = by_head(b, m, matmul->args[1]);
    /* A bias with a gradient keeps the plain form, wherever a detach may have been. */
    roles[ATTENTION_MASK] = mask ? by_head(b, m, ir_broadcast(b, mask, m->shape)) : nothing;
    roles[ATTENTION_NOISE] = m->noise ? m->noise : nothing;
    Value *result = ir_value(b, OP_MAY_ATTEND, args[0]->type,
                             (Attributes){.attention = m->attention}, COUNT_OF(args), args);
    return ir_reshape(b, result, matmul->type.shape);
}

static Value *offer_if_attention(Builder *b, Value *value, void *state) {
    Match match = *(const Match *)state;
    bool is_attention = is_batch_of_matmuls(value) &&
                        target_of(b->function, value)->flash.takes_spelled_out &&
                        match_weights(&match, value->args[0]);
    return is_attention ? offer(b, &match, value) : value;
}

void offer_spelled_out_attention(Function *function) {
    bool has_softmax = false;
    VEC_EACH (value, function->values)
        has_softmax |= (*value)->op == OP_SOFTMAX;
    if (!has_softmax)
        return;
    const bool *is_live = find_live_values(function);
    int *uses = NEW_ARRAY(function->program->ctx->arena, int, function->id_limit);
    VEC_EACH (value, function->values)
        for (int i = 0; is_live[(*value)->id] && i < (*value)->arg_count; i++)
            uses[(*value)->args[i]->id]++;
    Match start = {.uses = uses,
                   .id_limit = function->id_limit,
                   .attention = {.scale = 1, .is_spelled_out = true}};
    rewrite_function(function, offer_if_attention, &start);
}
