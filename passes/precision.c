/*
 * On a target whose precision is bf16, gives float32 matmuls their operands in bf16. A result that
 * leads to another matmul is stored in bf16 too, as under PyTorch's autocast; the gradients of
 * weights lead to none. All other arithmetic stays in float32, and every sum does.
 */
#include "passes/precision.h"

#include "ir/rewrite.h"
#include "passes/padding.h"
#include "passes/passes.h"

enum {
    ALIGNED_ELEMENTS = 8,
    SHORTEST_PADDED_ROW = 64,
    MOST_MOVES_CROSSED = 5,
    LEAST_UNCOPIED_BYTES = 1 << 20,
    LEAST_SHARE = 8, /* a view of less than this part of its base is cast by itself */
};

bool may_round_operands(const Value *matmul) {
    Type x = matmul->args[0]->type;
    int outer = x.shape.rank - matmul->attr.matmul.inner_rank;
    return x.dtype == DT_F32 && dim_may_step(shape_count_between(x.shape, outer, x.shape.rank));
}

static bool is_many_windows(const Value *x) {
    if (x->op != OP_VIEW || type_bytes(x->type) < LEAST_UNCOPIED_BYTES)
        return false;
    for (int axis = 0; axis < x->type.shape.rank; axis++)
        if (dim_may_step(x->type.shape.dims[axis]) && dim_equal(x->attr.view.strides[axis], 0))
            return false;
    return !view_is_injective(value_view(x));
}

/* Without tensor cores, a small copy and cuBLAS, which cuts its own sums, are the quicker way. */
bool may_be_generated(const Value *matmul, const Target *target) {
    return matmul->args[0]->type.dtype == DT_BF16 ||
           (may_round_operands(matmul) &&
            (target->precision != PRECISION_FP32 || is_many_windows(matmul->args[0])));
}

Dim bf16_pitch(Dim length) {
    return dim_hint(length) < SHORTEST_PADDED_ROW ? length : dim_round_up(length, ALIGNED_ELEMENTS);
}

static bool is_widened(const Value *x) {
    return x->op == OP_CAST && x->args[0]->type.dtype == DT_BF16;
}

static bool only_moves(const Value *x) {
    if (x->op == OP_VIEW)
        return LEAST_SHARE * shape_count_hint(x->type.shape) >=
               shape_count_hint(x->args[0]->type.shape);
    return x->op == OP_CONCAT || (x->op == OP_INSERT && x->args[0]->op == OP_CONSTANT);
}

/* The parts of a concat are cast as they are, unless they are concats too. */
static bool stops_the_cast(const Value *user, const Value *part) {
    return user->op == OP_CONCAT && (part->op == OP_VIEW ? part->args[0] : part)->op != OP_CONCAT;
}

static Value *cast_behind_moves(Builder *b, Value *x, int moves) {
    Builder beside = builder_like(b->function, x);
    if (is_widened(x))
        return x->args[0];
    bool views_bf16 = x->op == OP_VIEW && is_widened(x->args[0]);
    if (!views_bf16 && (moves == 0 || !only_moves(x)))
        return ir_cast(&beside, x, DT_BF16);
    Value **args = NEW_ARRAY(builder_context(b)->arena, Value *, x->arg_count);
    for (int i = 0; i < x->arg_count; i++)
        args[i] = cast_behind_moves(b, x->args[i], stops_the_cast(x, x->args[i]) ? 0 : moves - 1);
    return ir_value(&beside, x->op, (Type){DT_BF16, x->type.shape}, x->attr, x->arg_count, args);
}

Value *cast_to_bf16(Builder *b, Value *x) {
    return cast_behind_moves(b, x, MOST_MOVES_CROSSED);
}

/* Masks and each query's numbers stay in f32. */
static Value *attention_in_bf16(Builder *b, const Value *value) {
    Value *args[ATTENTION_GRADIENT_OPERANDS];
    for (int role = 0; role < value->arg_count; role++) {
        bool is_large = role <= ATTENTION_VALUES || role == ATTENTION_OUTPUT_GRAD ||
                        (role == ATTENTION_EARLIER && value->op == OP_ATTENTION_QUERY_GRAD);
        args[role] = is_large ? cast_to_bf16(b, value->args[role]) : value->args[role];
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

typedef struct {
    bool leads_to_matmul;
    bool is_operand;  /* of a matmul, but for views */
    bool is_gradient; /* an optimizer takes it, but for views */
} Use;

static bool is_bf16_matmul(const Value *x) {
    while (x->op == OP_VIEW)
        x = x->args[0];
    return is_widened(x) && x->args[0]->op == OP_MATMUL;
}

/* cuBLASLt adds only a bias of its result's type. PyTorch's autocast rounds the bias too. */
static void bias_in_bf16(Builder *b, Value *sum) {
    for (int side = 0; side < 2; side++) {
        Value *bias = sum->args[side];
        if (is_bf16_matmul(sum->args[!side]) && bias->op == OP_VIEW &&
            bias->args[0]->op == OP_LOAD && bias->args[0]->type.shape.rank == 1)
            sum->args[side] = ir_cast(b, cast_to_bf16(b, bias), DT_F32);
    }
}

/*
 * A bias's gradient sums the joined gradients that the weight's matmul reads. With those in bf16,
 * as they are under autocast, no float32 copy of them all is needed.
 */
static void sum_joined_operand(Builder *b, Value *sum, const Use *uses) {
    const Value *base = sum->args[0]->op == OP_VIEW ? sum->args[0]->args[0] : sum->args[0];
    if (base->op == OP_CONCAT && base->type.dtype == DT_F32 && base->id < sum->id &&
        uses[base->id].is_operand)
        sum->args[0] = ir_cast(b, cast_to_bf16(b, sum->args[0]), DT_F32);
}

static Value *matmul_in_bf16(Builder *b, Value *value, void *uses) {
    if (target_of(b->function, value)->precision != PRECISION_BF16)
        return value;
    Use use = ((const Use *)uses)[value->id];
    if (value->op == OP_ADD && use.is_operand)
        bias_in_bf16(b, value);
    if (value->op == OP_REDUCE && value->attr.fold == FOLD_SUM && use.is_gradient)
        sum_joined_operand(b, value, uses);
    if (value_is_attention(value))
        return attention_in_bf16(b, value);
    if (value->op == OP_SECOND_RESULT)
        return ir_cast(b, ir_second_result(b, cast_to_bf16(b, value->args[0])), DT_F32);
    if (joins_widened_parts(value))
        return ir_cast(b, cast_to_bf16(b, value), DT_F32);
    if (value->op != OP_MATMUL || !may_round_operands(value))
        return value;
    Value *args[] = {cast_to_bf16(b, value->args[0]), cast_to_bf16(b, value->args[1])};
    Type type = {use.leads_to_matmul ? DT_BF16 : DT_F32, value->type.shape};
    return ir_cast(b, ir_value(b, OP_MATMUL, type, value->attr, 2, args), DT_F32);
}

static Use *find_uses(Arena *arena, const Function *function) {
    Use *uses = NEW_ARRAY(arena, Use, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        bool is_matmul = value->op == OP_MATMUL || value_is_attention(value);
        for (int i = 0; i < value->arg_count; i++) {
            Use *use = &uses[value->args[i]->id];
            use->leads_to_matmul |= is_matmul || uses[id].leads_to_matmul;
            use->is_operand |= is_matmul || (value->op == OP_VIEW && uses[id].is_operand);
            use->is_gradient |= value->origin->phase == PHASE_UPDATE ||
                                (value->op == OP_VIEW && uses[id].is_gradient);
        }
    }
    return uses;
}

bool has_bf16_target(const Program *program) {
    for (Device device = 0; device < DEVICE_END; device++)
        if (program->ctx->targets[device].precision == PRECISION_BF16)
            return true;
    return false;
}

void lower_precision(Program *program) {
    bool has_bf16 = has_bf16_target(program);
    VEC_EACH (function, program->functions) {
        if (has_bf16) {
            rewrite_function(*function, matmul_in_bf16, find_uses(program->ctx->arena, *function));
            simplify_function(*function);
        }
        if (program->ctx->options.precision != PRECISION_FP32)
            pad_matmuls(*function);
    }
}
