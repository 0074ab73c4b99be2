/* The derivative of each operation, with PyTorch's choices at ties, zeros, infinities and NaN. */
#include <math.h>

#include "ir/fft.h"
#include "passes/autodiff/rules.h"

static Value *abs_gradient(Builder *b, Value *x, Value *dy) {
    Value *zero = like(b, x, 0);
    return ir_mul(b, dy, ir_sub(b, indicator(b, OP_LT, zero, x), indicator(b, OP_LT, x, zero)));
}

static Value *erf_gradient(Builder *b, Value *x, Value *dy) {
    Value *bell = ir_unary(b, OP_EXP, ir_unary(b, OP_NEG, ir_mul(b, x, x)));
    return ir_mul(b, ir_binary_number(b, OP_MUL, bell, M_2_SQRTPI), dy);
}

static Value *pow_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *base = y->args[0], *exponent = y->args[1];
    if (operand == 0) {
        /* For 0 ** 0, an infinite `lower` would make the next derivative NaN. */
        Value *is_constant = is_zero(b, exponent);
        Value *less = filled(b, ir_binary_number(b, OP_SUB, exponent, 1), is_constant, 0);
        Value *lower = ir_binary(b, OP_POW, base, less);
        return filled(b, ir_mul(b, dy, ir_mul(b, exponent, lower)), is_constant, 0);
    }
    Value *is_flat =
        ir_binary(b, OP_AND, is_zero(b, base), ir_binary(b, OP_LE, like(b, exponent, 0), exponent));
    return ir_mul(b, dy, filled(b, ir_mul(b, y, ir_unary(b, OP_LOG, base)), is_flat, 0));
}

static Value *atan2_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *rise = y->args[0], *run = y->args[1];
    Value *square = ir_add(b, ir_mul(b, rise, rise), ir_mul(b, run, run));
    Value *inverse = filled(b, ir_div(b, like(b, y, 1), square), is_zero(b, square), 0);
    return ir_mul(b, ir_mul(b, dy, operand == 0 ? run : ir_unary(b, OP_NEG, rise)), inverse);
}

/* Equal operands get half each. Beside a NaN, each gets all. */
static Value *extremum_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *own = y->args[operand], *other = y->args[1 - operand];
    Value *half = ir_binary_number(b, OP_MUL, dy, 0.5);
    Value *loses =
        y->op == OP_MAX ? ir_binary(b, OP_LT, own, other) : ir_binary(b, OP_LT, other, own);
    return filled(b, ir_select(b, ir_binary(b, OP_EQ, own, other), half, dy), loses, 0);
}

static Value *softmax_gradient(Builder *b, Value *y, Value *dy) {
    AxisSet axis = AXIS(y->attr.axis);
    if (y->op == OP_LOG_SOFTMAX) {
        Value *total = spread(b, ir_reduce(b, dy, axis, FOLD_SUM), y);
        return ir_sub(b, dy, ir_mul(b, ir_softmax(b, OP_SOFTMAX, y->args[0], y->attr.axis), total));
    }
    Value *expected = spread(b, ir_reduce(b, ir_mul(b, dy, y), axis, FOLD_SUM), y);
    return ir_mul(b, y, ir_sub(b, dy, expected));
}

/* (dy - mean(dy) - y * mean(dy * y)) / sqrt(variance + epsilon) */
static Value *normalize_gradient(Builder *b, Value *y, Value *dy) {
    AxisSet axes = y->attr.axes;
    Value *variance =
        ir_binary_number(b, OP_ADD, ir_variance(b, y->args[0], axes), y->attr.epsilon);
    Value *deviation = ir_unary(b, OP_SQRT, variance);
    Value *scale = ir_div(b, like(b, deviation, 1), deviation);
    Value *centred = ir_sub(b, dy, spread(b, ir_mean(b, dy, axes), y));
    Value *along_y = ir_mul(b, y, spread(b, ir_mean(b, ir_mul(b, dy, y), axes), y));
    return ir_mul(b, ir_sub(b, centred, along_y), spread(b, scale, y));
}

static Value *reduce_gradient(Builder *b, Value *y, Value *dy) {
    Value *x = y->args[0];
    if (y->attr.fold == FOLD_SUM)
        return spread(b, dy, x);
    if (y->attr.fold == FOLD_PRODUCT)
        return product_gradient(b, y, dy);
    Value *wins = indicator(b, OP_EQ, x, spread(b, y, x));
    Value *share = ir_div(b, dy, ir_reduce(b, wins, y->attr.axes, FOLD_SUM));
    return ir_mul(b, spread(b, share, x), wins);
}

static Value *scan_gradient(Builder *b, Value *y, Value *dy) {
    Value *x = y->args[0];
    int axis = y->attr.axis;
    if (y->attr.fold == FOLD_SUM)
        return sum_from_end(b, dy, axis);
    if (y->attr.fold == FOLD_PRODUCT)
        return running_product_gradient(b, y, dy);
    /* A running extreme comes from the latest element that reached it. */
    Value *reaches = ir_binary(b, OP_OR, ir_binary(b, OP_EQ, x, y), ir_binary(b, OP_NE, x, x));
    Value *place = ir_iota(b, (Type){DT_I64, x->type.shape}, axis);
    Value *source = ir_scan(b, ir_select(b, reaches, place, like(b, place, 0)), axis, FOLD_MAX);
    return ir_scatter(b, like(b, x, 0), source, dy, axis, FOLD_SUM);
}

static Value *scatter_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *base = y->args[0], *update = y->args[2];
    Fold fold = y->attr.fold;
    if (fold == FOLD_PRODUCT)
        return scatter_product_gradient(b, y, operand, dy);
    if (fold == FOLD_SUM || fold == FOLD_REPLACE) {
        if (operand == 2)
            return gather_like(b, y, dy);
        return fold == FOLD_SUM ? dy : scatter_like(b, y, dy, like(b, update, 0), FOLD_REPLACE);
    }
    Value *base_wins = indicator(b, OP_EQ, base, y);
    Value *update_wins = indicator(b, OP_EQ, update, gather_like(b, y, y));
    Value *share = ir_div(b, dy, scatter_like(b, y, base_wins, update_wins, FOLD_SUM));
    return operand == 0 ? ir_mul(b, base_wins, share)
                        : ir_mul(b, update_wins, gather_like(b, y, share));
}

/* The three operations relate an image, a weight and a result, and each is the others' gradient. */
static Value *window_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *image = dy, *weight = dy, *result = dy;
    *(y->op == OP_CONV ? &image : &result) = y->args[0];
    *(y->op == OP_CONV_WEIGHT_GRAD ? &image : &weight) = y->args[1];
    Window window = y->attr.window;
    if (operand == 0 && y->op != OP_CONV)
        return ir_conv(b, image, weight, window);
    if (operand == 1 && y->op != OP_CONV_WEIGHT_GRAD)
        return ir_conv_weight_grad(b, result, image, window, weight->type.shape);
    return ir_conv_image_grad(b, result, weight, window, image->type.shape);
}

/* The adjoint is the inverse transform, unscaled: the same one, with the two parts swapped. */
static Value *fft_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Shape shape = y->args[0]->type.shape;
    Value *real = ir_reshape(b, ir_slice(b, dy, 1, DIM(0), DIM(1)), shape);
    Value *imag = ir_reshape(b, ir_slice(b, dy, 1, DIM(1), DIM(1)), shape);
    Complex swapped = ir_fft(b, (Complex){imag, real});
    return operand == 0 ? swapped.imag : swapped.real;
}

Value *operand_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *x = y->args[operand];
    bool is_first = operand == 0;
    switch (y->op) {
    case OP_SURROGATE:
    case OP_TRACK:
    case OP_AVERAGE:
    case OP_MERGE:
    case OP_ADD: return dy;
    case OP_NEG: return ir_unary(b, OP_NEG, dy);
    case OP_SUB: return is_first ? dy : ir_unary(b, OP_NEG, dy);
    case OP_MUL: return ir_mul(b, dy, y->args[1 - operand]);
    case OP_FMA: return operand == 2 ? dy : ir_mul(b, dy, y->args[1 - operand]);
    case OP_DIV:
        return is_first ? ir_div(b, dy, y->args[1])
                        : ir_mul(b, ir_unary(b, OP_NEG, dy), ir_div(b, y, x));
    case OP_REM:
        return is_first ? dy
                        : ir_mul(b, ir_unary(b, OP_NEG, dy),
                                 ir_unary(b, OP_TRUNC, ir_div(b, y->args[0], x)));
    case OP_ABS: return abs_gradient(b, x, dy);
    case OP_SQRT: return ir_div(b, dy, ir_binary_number(b, OP_MUL, y, 2));
    case OP_EXP: return ir_mul(b, dy, y);
    case OP_EXPM1: return ir_mul(b, dy, ir_binary_number(b, OP_ADD, y, 1));
    case OP_LOG: return ir_div(b, dy, x);
    case OP_LOG1P: return ir_div(b, dy, ir_binary_number(b, OP_ADD, x, 1));
    case OP_SIN: return ir_mul(b, dy, ir_unary(b, OP_COS, x));
    case OP_COS: return ir_mul(b, dy, ir_unary(b, OP_NEG, ir_unary(b, OP_SIN, x)));
    case OP_TANH: return ir_mul(b, dy, ir_sub(b, like(b, y, 1), ir_mul(b, y, y)));
    case OP_SIGMOID: return ir_mul(b, ir_mul(b, dy, ir_sub(b, like(b, y, 1), y)), y);
    case OP_RELU: return filled(b, dy, ir_binary_number(b, OP_LE, y, 0), 0);
    case OP_ERF: return erf_gradient(b, x, dy);
    case OP_POW: return pow_gradient(b, y, operand, dy);
    case OP_ATAN2: return atan2_gradient(b, y, operand, dy);
    case OP_MAX:
    case OP_MIN: return extremum_gradient(b, y, operand, dy);
    case OP_FLOOR:
    case OP_CEIL:
    case OP_ROUND:
    case OP_TRUNC: return like(b, x, 0);
    case OP_SELECT:
        return operand == 1 ? ir_select(b, y->args[0], dy, like(b, x, 0))
                            : filled(b, dy, y->args[0], 0);
    case OP_CAST: return ir_cast(b, dy, x->type.dtype);
    case OP_COPY: return ir_copy(b, dy, y->attr.is_scalar_copy);
    case OP_REDUCE: return reduce_gradient(b, y, dy);
    case OP_SCAN: return scan_gradient(b, y, dy);
    case OP_FFT: return fft_gradient(b, y, operand, dy);
    case OP_SCATTER: return scatter_gradient(b, y, operand, dy);
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return softmax_gradient(b, y, dy);
    case OP_NORMALIZE: return normalize_gradient(b, y, dy);
    case OP_CONV:
    case OP_CONV_IMAGE_GRAD:
    case OP_CONV_WEIGHT_GRAD: return window_gradient(b, y, operand, dy);
    case OP_ATTENTION: return attention_gradient(b, y, operand, dy);
    /* These give to a part of an operand, or to many at once: see vjp.c. */
    case OP_CUSTOM_GRADIENT:
    case OP_VIEW:
    case OP_INSERT:
    case OP_CONCAT:
    case OP_GATHER:
    case OP_MATMUL:
    /* These are expanded before a later pass meets them. */
    case OP_BACKWARD:
    case OP_GRADIENT:
    /* No gradient passes through these. */
    case OP_PLACEHOLDER:
    case OP_UPDATE:
    case OP_INPUT:
    case OP_LOAD:
    case OP_CONTROL:
    case OP_CONSTANT:
    case OP_LITERAL:
    case OP_IOTA:
    case OP_DIM:
    case OP_RANDOM:
    case OP_OUTPUT:
    case OP_STORE:
    case OP_ASSERT:
    case OP_SIZE:
    case OP_PLACE:
    case OP_DETACH:
    case OP_CHECK:
    case OP_ARGSORT:
    case OP_QUANTIZED_MATMUL:
    case OP_WINOGRAD:
    case OP_MAY_ATTEND:
    case OP_ATTENTION_QUERY_GRAD:
    case OP_ATTENTION_KEY_GRAD:
    case OP_SECOND_RESULT:
    case OP_ALL_REDUCE:
    case OP_AWAIT:
    case OP_CONTIGUOUS:
    case OP_NOT:
    case OP_AND:
    case OP_OR:
    case OP_XOR:
    case OP_SHL:
    case OP_SHR:
    case OP_EQ:
    case OP_NE:
    case OP_LT:
    case OP_LE: break;
    }
    internal_error(builder_context(b), "`%s` has no gradient rule", op_info(y->op)->name);
}
