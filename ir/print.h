/* The IR as text. Until it is scheduled, what is printed parses back to the same program. */
#pragma once

#include "ir/schedule.h"

void print_program(const Program *program, Text *out);
void print_scalar(DType dtype, Scalar scalar, Text *out);

/* What `print_program` shows of a scheduled program, in place of its values. */
void print_kernel(const Kernel *kernel, Text *out);
void print_schedule(const Function *function, Text *out);
