/* What a matmul kernel does with its sums, as a loop kernel over its results. */
#pragma once

#include "ir/kernel.h"

/* The EXPR_MATMUL stays, with no operands. The axes of a piece become the inner ones. */
Kernel *epilogue_of(Arena *arena, const Kernel *matmul);
/* For a cuBLAS call with a bias: adds it to the sums, which it finds where the results go. */
Kernel *bias_addition(Arena *arena, const Kernel *matmul);
