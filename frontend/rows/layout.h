/* Where the rows of a batch lie in a value, and how each operation moves them. */
#pragma once

#include "ir/graph.h"

/*
 * A value with n rows is [outer, n, stride] in row-major order. One that is the same in every row,
 * such as a broadcast bias, fits each stride that `least` divides and that divides `most`.
 */
typedef struct {
    int64_t least, most; /* both 0 if it has no rows */
} Layout;

static inline bool has_rows(Layout layout) {
    return layout.most > 0;
}

static inline Layout layout_with_stride(int64_t stride) {
    return (Layout){stride, stride};
}

/* Rows are followed only where all sizes are fixed. */
int64_t extent(Shape shape, int axis);
int64_t element_count(Shape shape);
bool is_broadcast_along(const Value *view, int axis);
/* Each stride within the one axis that is a multiple of `rows`; none unless there is just one. */
Layout layout_of_shape(Shape shape, int64_t rows);
/* The strides that both allow, of which there may be none. */
Layout common_layout(Layout a, Layout b);

/* Rows within one axis, which is [outer, n, inner]. */
typedef struct {
    int axis; /* -1 if they straddle axes */
    int64_t inner;
} RowAxis;

RowAxis find_row_axis(Shape shape, int64_t stride, int64_t rows);
int64_t row_stride(Shape shape, RowAxis at);
/* A sample's row stride, in the shape that it is a sample of; 0 if the sample does not show it. */
Dim real_row_stride(Shape sample, int64_t stride, int64_t rows, Shape real, int64_t real_rows);

/*
 * The layout of a value with rows in some of its operands, whose layouts are by id. It has none if
 * a row of the value may depend on another row of an operand.
 */
Layout separate_layout(const Value *value, const Layout *layouts, int64_t rows);
