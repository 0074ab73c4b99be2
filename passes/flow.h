/* Which values matter to an entry point, and along which of them gradients flow. */
#pragma once

#include "ir/flow.h"

/* By id: whether an output or a store needs the value. */
bool *find_live_values(const Function *function);

/* The output that gives the loss of ENTRY_TRAIN. */
Value *find_loss(const Function *train);

/* By id: whether the value lies on a gradient's way from one of the outputs to one of the inputs.
 */
bool *find_values_between(Arena *arena, const Function *function, Values outputs, Values inputs);
/* By id: whether any of the function's backward passes may go through the value. */
bool *find_active_values(const Function *function);
/* By id: whether a backward pass may go through the value, and a later one through that pass. */
bool *find_twice_active_values(const Function *function);

/* Reports the trainable parameters that get no gradient at any size. */
void check_gradient_flow(const Program *program);
