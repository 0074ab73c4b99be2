/*
 * For `--precision bf16`: gives a GPU's float32 products their operands in bf16. A result that
 * leads to another product is stored in bf16 too, as under PyTorch's autocast; the gradients of
 * weights lead to none. All other arithmetic stays in float32, and every sum does.
 */
#include "passes/precision.h"

#include "ir/rewrite.h"
#include "passes/passes.h"

enum {
    ALIGNED_ELEMENTS = 8,
    SHORTEST_PADDED_ROW = 64,
    MOST_MOVES_CROSSED = 4,
    LEAST_SHARE = 8, /* a view of less than this part of its base is cast by itself */
};

/* An outer product sums nothing. It often makes angles from positions, which must not round. */
bool takes_tensor_cores(const Value *product, Precision precision) {
    Type x = product->args[0]->type;
    AxisSet outer = ALL_AXES(x.shape.rank - product->attr.matmul.inner_rank);
    return x.dtype == DT_BF16 ||
           (precision != PRECISION_FP32 && x.dtype == DT_F32 && device_is_gpu(product->device) &&
            shape_count(shape_remove(x.shape, outer)) > 1);
}

int64_t bf16_pitch(int64_t length) {
    return length < SHORTEST_PADDED_ROW ? length : round_up(length, ALIGNED_ELEMENTS);
}

static bool is_widened(const Value *x) {
    return x->op == OP_CAST && x->args[0]->type.dtype == DT_BF16;
}

static bool only_moves(const Value *x) {
    if (x->op == OP_VIEW)
        return is_widened(x->args[0]) ||
               LEAST_SHARE * shape_count(x->type.shape) >= shape_count(x->args[0]->type.shape);
    return x->op == OP_CONCAT || (x->op == OP_INSERT && x->args[0]->op == OP_CONSTANT);
}

static Value *narrowed_behind(Builder *b, Value *x, int moves) {
    Builder beside = builder_like(b->function, x);
    if (is_widened(x))
        return x->args[0];
    if (moves == 0 || !only_moves(x))
        return ir_cast(&beside, x, DT_BF16);
    Value **args = NEW_ARRAY(builder_context(b)->arena, Value *, x->arg_count);
    for (int i = 0; i < x->arg_count; i++)
        args[i] = narrowed_behind(b, x->args[i], x->op == OP_CONCAT ? 0 : moves - 1);
    return ir_value(&beside, x->op, (Type){DT_BF16, x->type.shape}, x->attr, x->arg_count, args);
}

Value *narrowed(Builder *b, Value *x) {
    return narrowed_behind(b, x, MOST_MOVES_CROSSED);
}

/* Masks and each query's numbers stay in f32. */
static Value *narrow_attention(Builder *b, const Value *value) {
    Value *args[ATTENTION_GRADIENT_OPERANDS];
    for (int role = 0; role < value->arg_count; role++) {
        bool is_large = role <= ATTENTION_VALUES || role == ATTENTION_OUTPUT_GRAD ||
                        (role == ATTENTION_EARLIER && value->op == OP_ATTENTION_QUERY_GRAD);
        args[role] = is_large ? narrowed(b, value->args[role]) : value->args[role];
    }
    Type type = {DT_BF16, value->type.shape};
    return ir_cast(b, ir_value(b, value->op, type, value->attr, value->arg_count, args), DT_F32);
}

/* Such a join loses nothing in bf16. */
static bool joins_widened_parts(const Value *value) {
    for (int i = 0; i < value->arg_count; i++) {
        const Value *part = value->args[i];
        if (!is_widened(part->op == OP_VIEW ? part->args[0] : part))
            return false;
    }
    return value->op == OP_CONCAT;
}

static Value *narrow_product(Builder *b, Value *value, void *leads_to_product) {
    if (value_is_attention(value))
        return narrow_attention(b, value);
    if (value->op == OP_SECOND_RESULT)
        return ir_cast(b, ir_second_result(b, narrowed(b, value->args[0])), DT_F32);
    if (joins_widened_parts(value))
        return ir_cast(b, narrowed(b, value), DT_F32);
    if (value->op != OP_MATMUL || value->args[0]->type.dtype != DT_F32 ||
        !takes_tensor_cores(value, PRECISION_BF16))
        return value;
    Value *args[] = {narrowed(b, value->args[0]), narrowed(b, value->args[1])};
    Type type = {((const bool *)leads_to_product)[value->id] ? DT_BF16 : DT_F32, value->type.shape};
    return ir_cast(b, ir_value(b, OP_MATMUL, type, value->attr, 2, args), DT_F32);
}

static bool *find_what_leads_to_products(Arena *arena, const Function *function) {
    bool *leads = NEW_ARRAY(arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        for (int i = 0; i < value->arg_count; i++)
            leads[value->args[i]->id] |=
                leads[id] || value->op == OP_MATMUL || value_is_attention(value);
    }
    return leads;
}

void lower_precision(Program *program, const PassOptions *options) {
    if (options->precision != PRECISION_BF16)
        return;
    VEC_EACH (function, program->functions) {
        rewrite_function(*function, narrow_product,
                         find_what_leads_to_products(program->ctx->arena, *function));
        simplify_function(*function);
    }
}
