/*
 * Replaces the operations that were kept whole for autodiff by what a kernel can hold. It repeats
 * itself freely: the simplify pass merges what is equal.
 */
#include "passes/decompose/decompose.h"

#include "ir/rewrite.h"
#include "passes/passes.h"

static Value *reciprocal(Builder *b, Value *x) {
    return ir_div(b, ir_full(b, x->type, 1), x);
}

static Value *decompose_softmax(Builder *b, const Value *softmax) {
    Value *x = softmax->args[0];
    Shape shape = x->type.shape;
    AxisSet axes = AXIS(softmax->attr.axis);
    Value *shifted = ir_sub(b, x, ir_broadcast(b, ir_reduce(b, x, axes, FOLD_MAX), shape));
    Value *weights = ir_unary(b, OP_EXP, shifted);
    Value *total = ir_reduce(b, weights, axes, FOLD_SUM);
    if (softmax->op == OP_LOG_SOFTMAX)
        return ir_sub(b, shifted, ir_broadcast(b, ir_unary(b, OP_LOG, total), shape));
    return ir_mul(b, weights, ir_broadcast(b, reciprocal(b, total), shape));
}

static Value *decompose_normalize(Builder *b, const Value *normalize) {
    Value *x = normalize->args[0];
    AxisSet axes = normalize->attr.axes;
    Value *variance = ir_binary_number(b, OP_ADD, ir_variance(b, x, axes), normalize->attr.epsilon);
    Value *centred = ir_sub(b, x, ir_broadcast(b, ir_corrected_mean(b, x, axes), x->type.shape));
    Value *scale = reciprocal(b, ir_unary(b, OP_SQRT, variance));
    return ir_mul(b, centred, ir_broadcast(b, scale, x->type.shape));
}

static Value *decompose_value(Builder *b, Value *value, void *padded) {
    if (value->op == OP_FFT)
        return decompose_fft(b, value);
    if (op_info(value->op)->last_stage >= STAGE_LOWERED)
        return value;
    if (shape_is_empty(value->type.shape))
        return ir_full(b, value->type, 0);
    switch (value->op) {
    case OP_RANDOM: return decompose_random(b, value);
    case OP_RELU: return ir_binary_number(b, OP_MAX, value->args[0], 0);
    case OP_SIGMOID: {
        Value *decay = ir_unary(b, OP_EXP, ir_unary(b, OP_NEG, value->args[0]));
        return reciprocal(b, ir_binary_number(b, OP_ADD, decay, 1));
    }
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return decompose_softmax(b, value);
    case OP_NORMALIZE: return decompose_normalize(b, value);
    case OP_CONV:
    case OP_CONV_IMAGE_GRAD:
    case OP_CONV_WEIGHT_GRAD: return decompose_convolution(b, value, padded);
    default: return value; /* the verifier names it */
    }
}

void decompose(Program *program) {
    VEC_EACH (function, program->functions) {
        remove_dead_values(*function);
        rewrite_function(*function, decompose_value, &(Table){.arena = program->ctx->arena});
    }
    program->stage = STAGE_LOWERED;
}
