/* The IR as text. Until it is scheduled, what is printed parses back to the same program. */
#pragma once

#include "ir/schedule.h"

void print_program(const Program *program, Text *out);
void print_kernel(const Kernel *kernel, Text *out);
