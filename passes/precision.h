/* What a target's precision means for its matmuls. */
#pragma once

#include "ir/build.h"

bool has_bf16_target(const Program *program);

/* An outer product sums nothing. It often makes angles from positions, which must not round. */
bool may_round_operands(const Value *matmul);

/* Whether a kernel of our own should take this OP_MATMUL, if BLAS cannot read its operands. */
bool may_be_generated(const Value *matmul, const Target *target);

/* How far apart rows of this many bf16 should lie, so that tensor cores find each aligned. */
Dim bf16_pitch(Dim length);

/* `x` in bf16. The cast goes behind views, padding and joins, so that those move half the bytes. */
Value *cast_to_bf16(Builder *b, Value *x);
