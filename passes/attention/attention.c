/*
 * Settles each OP_MAY_ATTEND of a placed program: flash attention where the target has it and
 * it is the faster, and otherwise the plain matmuls and softmax. Also the former's gradient.
 */
#include "passes/attention/attention.h"
#include "passes/autodiff/gradients.h"
#include "passes/decompose/decompose.h"
#include "passes/flow.h"
#include "passes/passes.h"

enum { LONGEST_SEQUENCE = 1 << 24 };

static Value *widened(Builder *b, Value *x, int64_t size) {
    Dim missing = dim_sub(size, x->type.shape.dims[3]);
    if (dim_equal(missing, 0))
        return x;
    return ir_pad(b, x, (Dim[4]){0}, (Dim[4]){[3] = missing}, (Scalar){0});
}

/* The batch and the lengths may vary. */
static bool has_varying_heads(Shape shape) {
    return dim_varies(shape.dims[1]) || dim_varies(shape.dims[3]);
}

/* Keys or values whose heads are each repeated `*group` times, with one of each; or NULL. */
static Value *without_repeated_heads(Builder *b, Value *x, Dim *group) {
    View view = view_whole(x->type.shape);
    while (x->op == OP_VIEW) {
        AxisSplit split;
        if (view_compose_or_split(value_view(x), view, &view, &split))
            x = x->args[0];
        else if (split.axis == 1 && view.shape.rank == 4)
            view = view_split(view, split);
        else
            break;
    }
    if (view.shape.rank == 4)
        view = view_split(view, (AxisSplit){1, view.shape.dims[1]});
    *group = view.shape.dims[2];
    return dim_equal(view.strides[2], 0) ? ir_view(b, x, view_without_axes(view, AXIS(2))) : NULL;
}

/* Models spell grouped heads out as `expand` and `reshape`, which would copy a whole cache. */
static void group_heads(Builder *b, Value **args) {
    Dim key_group, value_group;
    Value *keys = without_repeated_heads(b, args[ATTENTION_KEYS], &key_group);
    Value *values = without_repeated_heads(b, args[ATTENTION_VALUES], &value_group);
    if (keys && values && dim_equal(key_group, value_group)) {
        args[ATTENTION_KEYS] = keys;
        args[ATTENTION_VALUES] = values;
    }
}

static bool changes_no_score(const Value *mask) {
    Triangles sides;
    if (mask->type.shape.rank == 0 || !find_triangles(mask, &sides))
        return false;
    return mask->type.dtype == DT_BOOL ? sides.below.integer && sides.above.integer
                                       : sides.below.real == 0 && sides.above.real == 0;
}

static bool suits_kernels(const FlashAttention *flash, Shape queries, Shape values) {
    int64_t size = MAX(dim_max(queries.dims[3]), dim_max(values.dims[3]));
    int64_t query_count = dim_max(queries.dims[2]), key_count = dim_max(values.dims[2]);
    return size <= flash->largest_head && !has_varying_heads(queries) &&
           !has_varying_heads(values) && MAX(query_count, key_count) <= LONGEST_SEQUENCE &&
           query_count * key_count >= flash->least_scores;
}

static Value *choose(Builder *b, Value *value, void *state) {
    if (value->op != OP_MAY_ATTEND)
        return value;
    const bool *needs_plain = state; /* by id, or NULL */
    Value *plain = value->args[0], *args[ATTENTION_FORWARD_OPERANDS];
    for (int i = 0; i < ATTENTION_FORWARD_OPERANDS; i++)
        args[i] = value->args[1 + i];
    Shape queries = args[ATTENTION_QUERIES]->type.shape,
          values = args[ATTENTION_VALUES]->type.shape;
    const FlashAttention *flash = &target_of(b->function, value)->flash;
    if (!suits_kernels(flash, queries, values) || (needs_plain && needs_plain[value->id]))
        return plain;

    if (flash->takes_spelled_out) {
        group_heads(b, args);
        if (changes_no_score(args[ATTENTION_MASK]))
            args[ATTENTION_MASK] = ir_full(b, (Type){.dtype = DT_BOOL}, 0);
    }
    int64_t size =
        round_up(MAX(dim_max(queries.dims[3]), dim_max(values.dims[3])), flash->head_multiple);
    for (int i = ATTENTION_QUERIES; i <= ATTENTION_VALUES; i++)
        args[i] = widened(b, args[i], size);
    if (value->attr.attention.dropout > 0)
        args[ATTENTION_NOISE] = random_key(b, args[ATTENTION_NOISE]->attr.site);
    Value *output = ir_value(b, OP_ATTENTION, args[ATTENTION_QUERIES]->type, value->attr,
                             ATTENTION_FORWARD_OPERANDS, args);
    return ir_slice(b, output, 3, DIM(0), values.dims[3]);
}

/*
 * By the id of an OP_MAY_ATTEND: whether its gradients need the plain form. That of a learned mask
 * is as large as the scores, and those of flash attention have no gradient of their own.
 */
static bool *find_plain_gradients(const Function *function) {
    bool *needs_plain = NULL;
    const bool *active = NULL;
    VEC_EACH (value, function->values) {
        if ((*value)->op != OP_MAY_ATTEND)
            continue;
        if (!active) {
            active = find_active_values(function);
            needs_plain = find_twice_active_values(function);
        }
        needs_plain[(*value)->id] |= active[(*value)->args[1 + ATTENTION_MASK]->id];
    }
    return needs_plain;
}

void choose_attention(Program *program) {
    const Options *options = &program->ctx->options;
    VEC_EACH (function, program->functions) {
        /* Those two look at the scores and the weights, by the model's own lines and names. */
        if (!options->debugs && options->watched.count == 0)
            offer_spelled_out_attention(*function);
        rewrite_function(*function, choose, find_plain_gradients(*function));
    }
}

/* The three gradients repeat their common steps, which the simplify pass merges. */
Value *attention_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *args[ATTENTION_GRADIENT_OPERANDS];
    for (int i = 0; i < ATTENTION_FORWARD_OPERANDS; i++)
        args[i] = y->args[i];
    args[ATTENTION_OUTPUT_GRAD] = dy;
    args[ATTENTION_STATISTICS] = ir_second_result(b, y);
    args[ATTENTION_EARLIER] = y;
    Value *queries = ir_value(b, OP_ATTENTION_QUERY_GRAD, y->type, y->attr, COUNT_OF(args), args);
    if (operand == ATTENTION_QUERIES)
        return queries;
    if (!target_of(b->function, y)->flash.joins_gradients)
        args[ATTENTION_EARLIER] = ir_second_result(b, queries);
    Type type = args[ATTENTION_KEYS]->type;
    Value *keys = ir_value(b, OP_ATTENTION_KEY_GRAD, type, y->attr, COUNT_OF(args), args);
    return operand == ATTENTION_KEYS ? keys : ir_second_result(b, keys);
}
