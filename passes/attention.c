/*
 * Settles each OP_MAY_ATTEND of a placed program: flash attention where the target has it,
 * and otherwise the plain matmuls and softmax. Also the former's gradient.
 */
#include "ir/rewrite.h"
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

static Value *choose(Builder *b, Value *value, void *state) {
    if (value->op != OP_MAY_ATTEND)
        return value;
    const bool *needs_plain = state; /* by id, or NULL */
    Value *plain = value->args[0], *args[ATTENTION_FORWARD_OPERANDS];
    for (int i = 0; i < ATTENTION_FORWARD_OPERANDS; i++)
        args[i] = value->args[1 + i];
    Shape queries = args[ATTENTION_QUERIES]->type.shape,
          values = args[ATTENTION_VALUES]->type.shape;
    int64_t size =
        round_up(MAX(dim_max(queries.dims[3]), dim_max(values.dims[3])), ATTENTION_HEAD_MULTIPLE);
    if (!target_of(b->function, value)->has_flash_attention || size > ATTENTION_LARGEST_HEAD ||
        has_varying_heads(queries) || has_varying_heads(values) ||
        MAX(dim_max(queries.dims[2]), dim_max(values.dims[2])) > LONGEST_SEQUENCE ||
        (needs_plain && needs_plain[value->id]))
        return plain;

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
    VEC_EACH (function, program->functions)
        rewrite_function(*function, choose, find_plain_gradients(*function));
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
    args[ATTENTION_EARLIER] = ir_second_result(b, queries);
    Type type = args[ATTENTION_KEYS]->type;
    Value *keys = ir_value(b, OP_ATTENTION_KEY_GRAD, type, y->attr, COUNT_OF(args), args);
    return operand == ATTENTION_KEYS ? keys : ir_second_result(b, keys);
}
