/* Along which operands gradients flow. Tracing and the passes must agree on it. */
#pragma once

#include "ir/graph.h"

/* The operands of an OP_CUSTOM_GRADIENT. From the last on, they are pairs: an input, its share. */
enum { CUSTOM_VALUE, CUSTOM_SEED, CUSTOM_RESULT, CUSTOM_FIRST_INPUT };

/* How many of its operands a value reads: the second one of a pin only lends its device. */
static inline int read_count(const Value *value) {
    return value->op == OP_PLACE ? 1 : value->arg_count;
}

/* An OP_BACKWARD has no contents: as an operand it names a backward pass, on whatever device. */
static inline bool names_backward(const Value *operand) {
    return operand->op == OP_BACKWARD;
}

/*
 * Whether a gradient of `value` may go on to this operand. That of an OP_GRADIENT is taken to reach
 * all that its backward pass starts from.
 */
bool passes_gradient(const Value *value, int operand);

/*
 * The condition under which a gradient goes on to this operand, if `value` has one under `reach`.
 * Where the condition fails, PyTorch has no gradient at all, and not one of zeros.
 */
Dim operand_reach(const Value *value, int operand, Dim reach);

/* The seed or the result of an OP_CUSTOM_GRADIENT, behind any copy that placement has made. */
Value *custom_placeholder(const Value *custom, int operand);

bool has_backward(const Function *function);
/* Leaves only values, in a function that has no OP_BACKWARD. */
void drop_gradient_markers(Function *function);
