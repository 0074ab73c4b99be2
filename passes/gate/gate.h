/* A call that fails changes no global. The gate is a bool scalar: whether the call is sound. */
#pragma once

#include "ir/build.h"

/* Assertions; and in a library, whose caller may go on after a failure, checks of indices. */
Values find_checks(const Function *function);
/* `gate`, and that all of these pass. It is on the device of `gate`. */
Value *add_checks_to_gate(Function *function, Value *gate, Values checks);
/* `value` if the gate is open, else `old`. */
Value *select_by_gate(Builder *b, Value *gate, Value *value, Value *old);

/* Removes the stores that a gate applies to, and gives their values by global. */
Value **take_stores(Function *function);
void store_if_sound(Function *function, Value *gate, Global *global, Value *value);

/* Gates a training step on its checks and on a finite loss. Its stores go to its end. Gives the
 * gate, or NULL if it needs none. */
Value *gate_step(Function *step);
