/* Bounds on indices, to see that `x[torch.arange(len(x)), y]` reads each row's own elements. */
#pragma once

#include "frontend/rows/layout.h"

/* In row r, each element is from `factor * r + low` to `factor * r + high`. */
typedef struct {
    bool is_known;
    int64_t factor, low, high;
    bool skips_blocks; /* plus any multiple of `factor` times the rows, as in a time-major tensor */
} RowIndex;

/* That of a value whose operands' are in `indices`, by id. */
RowIndex row_index(const Value *value, const Layout *layouts, const RowIndex *indices,
                   int64_t rows);
/* Of `i + n if i < 0 else i`, which is how a negative index counts from the end: `i`. Or NULL. */
const Value *wrapped_index(const Value *value);
/* Whether a gather or a scatter touches, for each row of its index, that row of operand 0 alone. */
bool indexes_own_rows(const Value *value, const Layout *layouts, const RowIndex *indices,
                      int64_t rows);
