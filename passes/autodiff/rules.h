/* Shorthands for the rules of derivatives, and the rules that have a file of their own. */
#pragma once

#include "passes/autodiff/gradients.h"

static inline Value *like(Builder *b, const Value *x, double number) {
    return ir_full(b, x->type, number);
}

static inline Value *is_zero(Builder *b, Value *x) {
    return ir_binary_number(b, OP_EQ, x, 0);
}

/* `x`, with `number` where the condition holds. */
static inline Value *filled(Builder *b, Value *x, Value *condition, double number) {
    return ir_select(b, condition, like(b, x, number), x);
}

/* 1 where `x op y`, else 0. */
static inline Value *indicator(Builder *b, Op op, Value *x, Value *y) {
    return ir_cast(b, ir_binary(b, op, x, y), x->type.dtype);
}

static inline Value *spread(Builder *b, Value *reduced, const Value *over) {
    return ir_broadcast(b, reduced, over->type.shape);
}

static inline Value *flipped(Builder *b, Value *x, int axis) {
    Dim size = x->type.shape.dims[axis];
    return ir_view(b, x, view_slice(view_whole(x->type.shape), axis, dim_sub(size, 1), size, -1));
}

static inline Value *sum_from_end(Builder *b, Value *x, int axis) {
    return flipped(b, ir_scan(b, flipped(b, x, axis), axis, FOLD_SUM), axis);
}

static inline Value *scatter_like(Builder *b, const Value *scatter, Value *base, Value *update,
                                  Fold fold) {
    return ir_scatter(b, base, scatter->args[1], update, scatter->attr.axis, fold);
}

static inline Value *gather_like(Builder *b, const Value *scatter, Value *source) {
    return ir_gather(b, source, scatter->args[1], scatter->attr.axis);
}

/* products.c: OP_REDUCE, OP_SCAN and OP_SCATTER with FOLD_PRODUCT. */
Value *product_gradient(Builder *b, Value *y, Value *dy);
Value *running_product_gradient(Builder *b, Value *y, Value *dy);
Value *scatter_product_gradient(Builder *b, Value *y, int operand, Value *dy);
