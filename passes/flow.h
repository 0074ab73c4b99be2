/* Which values matter to an entry point, and along which of them gradients flow. */
#pragma once

#include "ir/graph.h"

/* How many of its operands a value reads: the second one of a pin only lends its device. */
static inline int read_count(const Value *value) {
    return value->op == OP_PLACE ? 1 : value->arg_count;
}

/* By id: whether an output or a store needs the value. */
bool *find_live_values(const Function *function);

bool is_trainable(const Global *global);
/* Whether a gradient of `value` goes on to this operand. */
bool passes_gradient(const Value *value, int operand);
/* The output that gives the loss of ENTRY_TRAIN. */
Value *find_loss(const Function *train);
/* By id: whether the value lies on a gradient's way from the loss to a trainable parameter. */
bool *find_active_values(const Function *train);

/* Reports the trainable parameters that get no gradient. */
void check_gradient_flow(const Function *train);
