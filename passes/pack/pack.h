/* What the files of the `pack` pass share. */
#pragma once

#include "ir/build.h"

/* How a matmul or a gather of rows reads a parameter. */
typedef struct {
    const Global *weight; /* NULL if the value is no such use */
    int operand;
    View order;                         /* of all of the weight, as in Packing */
    int64_t first_column, column_count; /* of each matrix */
    View view; /* a matmul's operand, as [batch..., inner..., columns...] */
} WeightUse;

/* A packed parameter. */
typedef struct {
    const Global *weight;
    Global *values, *scales; /* `scales` is NULL but for int8 */
} PackedWeight;

/* uses.c */
/* The parameter that this value loads or views, or NULL. */
const Global *parameter_behind(const Value *value);
WeightUse find_weight_use(const Value *value, const Target *target);

/* forms.c */
/* Each gives what the value with this use gave, from the packed weight. */
Value *packed_matmul(Builder *b, const PackedWeight *packed, const Value *matmul,
                     const WeightUse *use);
Value *packed_gather(Builder *b, const PackedWeight *packed, const Value *gather);
/* All of the weight, in float32 and in its own shape. */
Value *unpacked_weight(Builder *b, const PackedWeight *packed);
/* Quantizes as the runtime does when it loads a weight. */
void store_quantized(Builder *b, const PackedWeight *packed, Value *weight);
