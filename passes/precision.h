/* What `--precision` means for a GPU's matmuls. */
#pragma once

#include "ir/build.h"

/* Whether this OP_MATMUL may round its operands, or has them in bf16 already. */
bool takes_tensor_cores(const Value *matmul, Precision precision);

/* Whether a kernel of our own should take it, if its operands are no matrices that cuBLAS can. */
bool may_be_generated(const Value *matmul, Precision precision);

/* How far apart rows of this many bf16 should lie, so that tensor cores find each aligned. */
int64_t bf16_pitch(int64_t length);

/* `x` in bf16. The cast goes behind views, padding and joins, so that those move half the bytes. */
Value *cast_to_bf16(Builder *b, Value *x);
