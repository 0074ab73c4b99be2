/*
 * The gradients of products. Each divides, and sets zeros aside, which is cheap but loses how the
 * gradient changes with a factor that is zero. So it is the value of an OP_SURROGATE, whose own
 * gradient comes from a form that keeps those factors. That form runs only for a higher derivative.
 */
#include "passes/autodiff/rules.h"

/* Element i is x's element i + distance, or `fill` past the end. */
static Value *shifted_down(Builder *b, Value *x, int axis, int64_t distance, double fill) {
    Type padding = x->type;
    padding.shape.dims[axis] = DIM(distance);
    Value *padded = ir_concat(b, 2, (Value *[]){x, ir_full(b, padding, fill)}, axis);
    return ir_slice(b, padded, axis, DIM(distance), x->type.shape.dims[axis]);
}

static Value *product_after(Builder *b, Value *x, int axis) {
    Value *from_end = flipped(b, ir_scan(b, flipped(b, x, axis), axis, FOLD_PRODUCT), axis);
    return shifted_down(b, from_end, axis, 1, 1);
}

static Value *product_before(Builder *b, Value *x, int axis) {
    return flipped(b, product_after(b, flipped(b, x, axis), axis), axis);
}

static Value *product_of_others(Builder *b, Value *x, AxisSet axes) {
    Value *others = like(b, x, 1);
    for (int axis = 0; axis < x->type.shape.rank; axis++) {
        if (!(axes & AXIS(axis)))
            continue;
        Value *along = ir_mul(b, product_before(b, x, axis), product_after(b, x, axis));
        others = ir_mul(b, others, spread(b, along, others));
        x = ir_reduce(b, x, AXIS(axis), FOLD_PRODUCT);
    }
    return others;
}

/* s[i] = dy[i] + x[i + 1] * s[i + 1]. Each round doubles how far the sums and the weights reach. */
static Value *weighted_sums_from_end(Builder *b, Value *x, Value *dy, int axis) {
    Value *sums = dy, *weights = shifted_down(b, x, axis, 1, 0);
    for (int64_t reach = 1; reach < dim_max(x->type.shape.dims[axis]); reach *= 2) {
        sums = ir_add(b, sums, ir_mul(b, weights, shifted_down(b, sums, axis, reach, 0)));
        weights = ir_mul(b, weights, shifted_down(b, weights, axis, reach, 0));
    }
    return sums;
}

/* Each factor gets the product of the others, which is found without dividing by a zero. */
Value *product_gradient(Builder *b, Value *y, Value *dy) {
    Value *x = y->args[0], *own_zero = indicator(b, OP_EQ, x, like(b, x, 0));
    Value *zeros = spread(b, ir_reduce(b, own_zero, y->attr.axes, FOLD_SUM), x);
    Value *factors = filled(b, x, is_zero(b, x), 1);
    Value *others =
        ir_div(b, spread(b, ir_reduce(b, factors, y->attr.axes, FOLD_PRODUCT), x), factors);
    others = filled(b, others, ir_binary(b, OP_LT, own_zero, zeros), 0);
    others = ir_binary(b, OP_SURROGATE, others, product_of_others(b, x, y->attr.axes));
    return ir_mul(b, spread(b, dy, x), others);
}

/* Past the first zero no factor matters. That zero itself sees the products that leave it out. */
Value *running_product_gradient(Builder *b, Value *y, Value *dy) {
    Value *x = y->args[0], *own_zero = indicator(b, OP_EQ, x, like(b, x, 0));
    int axis = y->attr.axis;
    Value *follows_zero = ir_binary(b, OP_LT, own_zero, ir_scan(b, own_zero, axis, FOLD_SUM));
    Value *factors = ir_select(b, follows_zero, x, filled(b, x, is_zero(b, x), 1));
    Value *without_zero = ir_scan(b, factors, axis, FOLD_PRODUCT);
    Value *at_zero = sum_from_end(b, ir_mul(b, dy, without_zero), axis);
    Value *elsewhere = ir_div(b, sum_from_end(b, ir_mul(b, dy, y), axis), x);
    Value *dx = filled(b, ir_select(b, is_zero(b, x), at_zero, elsewhere), follows_zero, 0);
    Value *polynomial =
        ir_mul(b, product_before(b, x, axis), weighted_sums_from_end(b, x, dy, axis));
    return ir_binary(b, OP_SURROGATE, dx, polynomial);
}

/* As for a product, with the base and the updates to each place as the factors. */
Value *scatter_product_gradient(Builder *b, Value *y, int operand, Value *dy) {
    Value *base = y->args[0], *update = y->args[2];
    if (operand == 0)
        return ir_mul(b, dy, scatter_like(b, y, like(b, base, 1), update, FOLD_PRODUCT));
    Value *own_zero = indicator(b, OP_EQ, update, like(b, update, 0));
    Value *zeros = gather_like(b, y, scatter_like(b, y, like(b, base, 0), own_zero, FOLD_SUM));
    Value *factors = filled(b, update, is_zero(b, update), 1);
    Value *all = gather_like(b, y, ir_mul(b, dy, scatter_like(b, y, base, factors, FOLD_PRODUCT)));
    Value *others = ir_div(b, all, factors), *other_zeros = ir_sub(b, zeros, own_zero);
    /* Beside exactly one other zero, the share is 0 but moves with that factor. */
    Value *own = ir_mul(b, update, own_zero);
    Value *other =
        ir_sub(b, gather_like(b, y, scatter_like(b, y, like(b, base, 0), own, FOLD_SUM)), own);
    Value *weight = ir_select(b, ir_binary_number(b, OP_EQ, other_zeros, 1), other,
                              indicator(b, OP_EQ, zeros, own_zero));
    return ir_binary(b, OP_SURROGATE, filled(b, others, ir_binary(b, OP_LT, own_zero, zeros), 0),
                     ir_mul(b, others, weight));
}
