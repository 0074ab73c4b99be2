/* Constants and elementwise operations in CUDA C, with the meanings that ir/ops.def gives them. */
#pragma once

#include "codegen/cuda/source.h"

/* It has exactly that type, and is safe as any operand. */
const char *scalar_literal(Source *s, DType dtype, Scalar scalar);
/* `operand` is the type of the last operand. Operands need no parentheses; the result may. */
const char *scalar_operation(Source *s, Op op, DType result, DType operand,
                             const char *const *args);
const char *scalar_fold(Source *s, Fold fold, DType dtype, const char *a, const char *b);
/* The same as a function of two arguments. */
const char *scalar_fold_function(Source *s, Fold fold, DType dtype);
