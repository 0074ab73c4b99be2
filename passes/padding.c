/*
 * Pads the sides of matmuls on tensor cores with zeros to multiples of 8, which cuBLAS's fastest
 * kernels need. An operand is padded where it is cast or computed, and all its matmuls share it:
 *
 *   x: [64, 650], w: [2600, 650]     x @ w.T    ->   pad(x) @ pad(w).T        sums 656 terms
 *   g: [64, 2600]                    g @ w      ->   (g @ pad(w))[:, :650]    has 656 columns
 */
#include "passes/padding.h"

#include "ir/gemm.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/precision.h"

/* A padded result cannot take its kernel's operand's place, so a large one would cost memory. */
enum { MOST_PADDED_BYTES = 32 << 20 };

/* Matmuls with shorter sides gain too little to pay for writing the padding. */
static Dim padded_side(Dim length) {
    enum { SHORTEST_PADDED_SIDE = 128 };
    return dim_fixed(length) < SHORTEST_PADDED_SIDE ? length : bf16_pitch(length);
}

static bool is_weight(const Value *base) {
    const Value *x = base->type.dtype == DT_BF16 ? base->args[0] : base;
    return x->op == OP_LOAD && x->attr.global->kind == GLOBAL_PARAMETER;
}

/* A float32 is padded only if its rows would not start at multiples of 16 bytes. */
static bool may_pad(const Value *base) {
    Shape shape = base->type.shape;
    if (shape.rank == 0 || shape_varies(shape))
        return false;
    if (base->type.dtype == DT_F32)
        return dim_fixed(shape.dims[shape.rank - 1]) % 4 != 0;
    return base->op == OP_CAST && (is_weight(base) || type_bytes(base->type) <= MOST_PADDED_BYTES);
}

Shape padded_shape(const Value *base) {
    Shape shape = base->type.shape;
    if (!may_pad(base))
        return shape;
    shape.dims[shape.rank - 1] = padded_side(shape.dims[shape.rank - 1]);
    /* A weight's rows are the terms of one matmul, and the columns of another. */
    if (is_weight(base) && shape.rank == 2)
        shape.dims[0] = padded_side(shape.dims[0]);
    return shape;
}

/* A matmul's operand, as a view of its padded base. */
typedef struct {
    Value *base; /* NULL if it stays as it is */
    Shape padded;
    View view;
} Operand;

static Operand find_operand(Value *x, int batch_rank, int middle) {
    Value *base = x->op == OP_VIEW ? x->args[0] : x;
    Operand operand = {.base = base, .padded = padded_shape(base)};
    View within = view_whole(operand.padded);
    within.shape = base->type.shape;
    bool is_padded = !shape_equal(operand.padded, base->type.shape) &&
                     view_compose(within, x == base ? view_whole(x->type.shape) : value_view(x),
                                  &operand.view) &&
                     is_blas_operand(operand.view, batch_rank, middle);
    return is_padded ? operand : (Operand){0};
}

/* Whether an axis of the operand walks all of a padded axis of its base, and so meets the zeros. */
static bool ends_in_zeros(const Operand *operand, int axis) {
    View whole = view_whole(operand->padded);
    for (int i = 0; operand->base && i < whole.shape.rank; i++) {
        Dim length = operand->base->type.shape.dims[i];
        if (!dim_equal(length, whole.shape.dims[i]) &&
            dim_equal(operand->view.shape.dims[axis], length) &&
            dim_equal(operand->view.strides[axis], whole.strides[i]))
            return true;
    }
    return false;
}

static void widen(Operand *operand, int axis) {
    operand->view.shape.dims[axis] = bf16_pitch(operand->view.shape.dims[axis]);
}

static Value *padded_operand(Builder *b, const Operand *operand) {
    Builder beside = builder_like(b->function, operand->base);
    Dim before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < operand->padded.rank; i++)
        after[i] = dim_sub(operand->padded.dims[i], operand->base->type.shape.dims[i]);
    return ir_view(b, ir_pad(&beside, operand->base, before, after, (Scalar){0}), operand->view);
}

/* In tf32 padding may take a copy, which pays only if each element is used many times. */
static bool gains_by_padding(const Function *function, const Value *matmul) {
    enum { LEAST_USES = 64 };
    const Value *x = matmul->args[0], *y = matmul->args[1];
    if (x->type.dtype != DT_F32)
        return x->type.dtype == DT_BF16;
    Shape shape = x->type.shape;
    int64_t terms = dim_hint(
        shape_count_between(shape, shape.rank - matmul->attr.matmul.inner_rank, shape.rank));
    int64_t results = shape_count_hint(matmul->type.shape);
    int64_t largest = MAX(MAX(shape_count_hint(shape), shape_count_hint(y->type.shape)), results);
    return target_of(function, matmul)->precision == PRECISION_TF32 &&
           (double)terms * (double)results >= (double)LEAST_USES * (double)largest;
}

static Value *pad_matmul(Builder *b, Value *matmul, void *is_final) {
    if (matmul->op != OP_MATMUL || !gains_by_padding(b->function, matmul))
        return matmul;
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    int x_rank = matmul->args[0]->type.shape.rank, y_rank = matmul->args[1]->type.shape.rank;
    Operand x = find_operand(matmul->args[0], batch, x_rank - inner);
    Operand y = find_operand(matmul->args[1], batch, batch + inner);
    if (inner == 1 && ends_in_zeros(&x, x_rank - 1) && ends_in_zeros(&y, batch)) {
        widen(&x, x_rank - 1);
        widen(&y, batch);
    }
    Type type = matmul->type;
    int last = type.shape.rank - 1;
    if (y_rank == batch + inner + 1 && !((bool *)is_final)[matmul->id] &&
        ends_in_zeros(&y, y_rank - 1)) {
        widen(&y, y_rank - 1);
        type.shape.dims[last] = y.view.shape.dims[y_rank - 1];
    }
    Value *args[] = {x.base ? padded_operand(b, &x) : matmul->args[0],
                     y.base ? padded_operand(b, &y) : matmul->args[1]};
    if (!x.base && !y.base)
        return matmul;
    Value *result = ir_value(b, OP_MATMUL, type, matmul->attr, 2, args);
    return last < 0 ? result : ir_slice(b, result, last, DIM(0), matmul->type.shape.dims[last]);
}

/* By value id: whether cuBLAS may write it where it is wanted. Dropping columns would take a copy.
 */
static bool *find_final_results(Arena *arena, const Function *function) {
    bool *is_final = NEW_ARRAY(arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *user = function->values.items[id];
        bool adds_bias =
            user->op == OP_ADD && (user->args[0]->op == OP_VIEW || user->args[1]->op == OP_VIEW);
        bool passes_on = user->op == OP_VIEW || user->op == OP_CAST || adds_bias;
        bool needs_place = user->op == OP_OUTPUT || user->op == OP_CONCAT ||
                           user->op == OP_MATMUL || value_is_attention(user);
        for (int i = 0; i < user->arg_count; i++)
            is_final[user->args[i]->id] |= needs_place || (passes_on && is_final[id]);
    }
    return is_final;
}

void pad_matmuls(Function *function) {
    int count = function->values.count;
    rewrite_function(function, pad_matmul,
                     find_final_results(function->program->ctx->arena, function));
    if (function->values.count != count)
        simplify_function(function);
}
