#pragma once

#include "ir/graph.h"

/* NULL, or what is wrong with this value's operands, attributes or type. */
const char *value_fault(const Function *function, const Value *value);

/* Checks all that the program's stage promises. A failure is an internal error. */
void verify_program(const Program *program);
