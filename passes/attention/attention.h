/* What the files of the attention pass share. */
#pragma once

#include "ir/rewrite.h"

/* spelled_out.c */
/* Offers flash attention beside each matmul, softmax and matmul that it can stand for. */
void offer_spelled_out_attention(Function *function);

/* triangles.c */
/* Matrices with one number on and below the diagonal, and one above it. The two may be equal. */
typedef struct {
    Scalar below, above;
} Triangles;

/* Whether the value is known to be such matrices, along its last two axes. */
bool find_triangles(const Value *value, Triangles *triangles);
