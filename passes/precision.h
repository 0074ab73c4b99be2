/* What `--precision` means for a GPU's products. */
#pragma once

#include "ir/build.h"

/* Whether this OP_MATMUL may round its operands, or has them in bf16 already. */
bool takes_tensor_cores(const Value *product, Precision precision);

/* `x` in bf16. The cast goes behind views, padding and joins, so that those move half the bytes. */
Value *narrowed(Builder *b, Value *x);
