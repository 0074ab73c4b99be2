/* The gradient of a table that a step only looks a few rows up in. */
#pragma once

#include "ir/build.h"

/* All three have a row for each lookup. A row that is looked up twice is there twice. */
typedef struct {
    int axis;
    Value *index; /* the table's rows, in order */
    Value *sums;  /* a row's gradient where it first stands, and zeros at its repeats */
    Value *first; /* the place of that in `sums` */
} SparseGradient;

/* NULL unless the update's other rows stay as they are, and leaving them out saves time. */
const SparseGradient *find_sparse_gradient(Builder *b, const Value *update);
