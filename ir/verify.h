/* The rules that a program keeps at each stage. */
#pragma once

#include "ir/graph.h"

/* NULL, or what is wrong with this value's operands, attributes or type. */
const char *value_fault(const Function *function, const Value *value);

/* The first value that breaks a rule of the program's stage, and why; or NULL. */
const Value *find_faulty_value(const Program *program, const char **fault);

/* Checks all that the program's stage promises. A failure is an internal error. */
void verify_program(const Program *program);

/*
 * Its part for launches: every access lies within its buffer, no temporary is read before it is
 * written, the order keeps the hazard rule, and temporaries that are live together do not overlap.
 */
void verify_schedules(const Program *program);
