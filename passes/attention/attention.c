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
    return size <= flash->largest_head && !has_varying_heads(queries) &&
           !has_varying_heads(values) &&
           MAX(dim_max(queries.dims[2]), dim_max(values.dims[2])) <= LONGEST_SEQUENCE;
}

/*
 * Training takes seven matmuls for the plain form's six. That pays where a causal mask saves a good
 * part of them, or where the scores outgrow the caches. Memory is planned for the largest sizes.
 */
static bool is_faster(const FlashAttention *flash, const Value *offer, bool is_trained) {
    Shape queries = offer->args[1 + ATTENTION_QUERIES]->type.shape;
    int64_t query_count = dim_max(queries.dims[2]);
    int64_t key_count = dim_max(offer->args[1 + ATTENTION_KEYS]->type.shape.dims[2]);
    int64_t length = MIN(query_count, key_count);
    if (!is_trained)
        return (query_count <= ATTENTION_FEW_QUERIES ? key_count : length) >= flash->least_length;
    Attention attention = offer->attr.attention;
    if (attention.is_causal && !attention.is_spelled_out && length >= 2 * flash->least_length)
        return true;
    double scores = (double)dim_max(shape_count_between(queries, 0, 3)) * (double)key_count;
    return length >= flash->least_length && scores >= (double)flash->least_trained_scores;
}

/* By the id of an OP_MAY_ATTEND. */
typedef struct {
    const bool *is_trained;
    /* A learned mask's gradient is as large as the scores, and flash gradients have none. */
    bool *needs_plain;
} Gradients;

static Value *choose(Builder *b, Value *value, void *state) {
    if (value->op != OP_MAY_ATTEND)
        return value;
    const Gradients *gradients = state;
    Value *plain = value->args[0], *args[ATTENTION_FORWARD_OPERANDS];
    for (int i = 0; i < ATTENTION_FORWARD_OPERANDS; i++)
        args[i] = value->args[1 + i];
    Shape queries = args[ATTENTION_QUERIES]->type.shape,
          values = args[ATTENTION_VALUES]->type.shape;
    const FlashAttention *flash = &target_of(b->function, value)->flash;
    bool is_wanted = builder_context(b)->options.always_flash ||
                     is_faster(flash, value, gradients->is_trained[value->id]);
    if (!is_wanted || !suits_kernels(flash, queries, values) || gradients->needs_plain[value->id])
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

static Gradients find_gradients(const Function *function) {
    Gradients gradients = {0};
    VEC_EACH (value, function->values) {
        if ((*value)->op != OP_MAY_ATTEND)
            continue;
        if (!gradients.is_trained)
            gradients =
                (Gradients){find_active_values(function), find_twice_active_values(function)};
        const Value *mask = (*value)->args[1 + ATTENTION_MASK];
        gradients.needs_plain[(*value)->id] |= gradients.is_trained[mask->id];
    }
    return gradients;
}

void choose_attention(Program *program) {
    const Options *options = &program->ctx->options;
    VEC_EACH (function, program->functions) {
        /* Those two look at the scores and the weights, by the model's own lines and names. */
        if (!options->debugs && options->watched.count == 0)
            offer_spelled_out_attention(*function);
        Gradients gradients = find_gradients(*function);
        rewrite_function(*function, choose, &gradients);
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
