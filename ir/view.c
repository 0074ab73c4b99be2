/* The algebra of strided views. */
#include <stdlib.h>

#include "ir/type.h"

View view_whole(Shape shape) {
    View view = {.shape = shape};
    int64_t stride = 1;
    for (int i = shape.rank - 1; i >= 0; i--) {
        view.strides[i] = stride;
        stride *= MAX(shape.dims[i], 1);
    }
    return view;
}

View view_permute(View view, const int *order) {
    View result = view;
    for (int i = 0; i < view.shape.rank; i++) {
        result.shape.dims[i] = view.shape.dims[order[i]];
        result.strides[i] = view.strides[order[i]];
    }
    return result;
}

View view_slice(View view, int axis, int64_t start, int64_t count, int64_t step) {
    view.offset += count ? start * view.strides[axis] : 0;
    view.shape.dims[axis] = count;
    view.strides[axis] *= count > 1 ? step : 1;
    return view;
}

View view_broadcast(View view, Shape shape) {
    View result = {.shape = shape, .offset = view.offset};
    int added = shape.rank - view.shape.rank;
    for (int i = 0; i < view.shape.rank; i++)
        result.strides[added + i] =
            view.shape.dims[i] == shape.dims[added + i] ? view.strides[i] : 0;
    return result;
}

View view_split(View view, AxisSplit split) {
    for (int i = view.shape.rank; i > split.axis; i--)
        view.strides[i] = view.strides[i - 1];
    view.strides[split.axis] *= split.inner;
    view.shape.dims[split.axis] /= split.inner;
    view.shape = shape_insert(view.shape, split.axis + 1, split.inner);
    return view;
}

View view_coalesce(View view) {
    View result = {.offset = view.offset};
    for (int i = 0; i < view.shape.rank; i++) {
        int64_t size = view.shape.dims[i];
        int last = result.shape.rank - 1;
        if (size == 1)
            continue;
        if (last >= 0 && result.strides[last] == view.strides[i] * size)
            result.shape.dims[last] *= size;
        else
            result.shape.dims[last = result.shape.rank++] = size;
        result.strides[last] = view.strides[i];
    }
    return result;
}

/* The coordinates in `shape` of a row-major position. The first may run past its dim. */
static void coordinates_of(int64_t position, Shape shape, int64_t *coordinates) {
    for (int i = shape.rank - 1; i >= 0; i--) {
        coordinates[i] = i ? position % shape.dims[i] : position;
        position /= shape.dims[i];
    }
}

static int64_t position_in(View view, const int64_t *coordinates) {
    int64_t position = 0;
    for (int i = 0; i < view.shape.rank; i++)
        position += coordinates[i] * view.strides[i];
    return position;
}

/*
 * A step along an axis of `outer` is a fixed step in inner's coordinates, as long as no coordinate
 * ever carries into the one before it.
 */
bool view_compose_or_split(View inner, View outer, View *result, AxisSplit *split) {
    *split = (AxisSplit){.axis = -1};
    if (shape_count(outer.shape) == 0 || shape_count(inner.shape) == 0) {
        *result = view_whole(outer.shape);
        return true;
    }
    inner = view_coalesce(inner);
    View composed = {.shape = outer.shape};
    int64_t first, last, reach[MAX_RANK], steps[MAX_RANK][MAX_RANK];
    view_bounds(outer, &first, &last);
    coordinates_of(first, inner.shape, reach);
    composed.offset = inner.offset + position_in(inner, reach);
    for (int axis = 0; axis < outer.shape.rank; axis++) {
        int64_t moves = outer.shape.dims[axis] - 1;
        coordinates_of(moves ? llabs(outer.strides[axis]) : 0, inner.shape, steps[axis]);
        for (int i = 0; i < inner.shape.rank; i++)
            reach[i] += steps[axis][i] * moves;
        composed.strides[axis] = position_in(inner, steps[axis]);
        if (outer.strides[axis] < 0) {
            composed.offset += composed.strides[axis] * moves;
            composed.strides[axis] *= -1;
        }
    }
    for (int i = inner.shape.rank - 1; i > 0; i--) {
        int64_t size = inner.shape.dims[i];
        if (reach[i] < size)
            continue;
        for (int axis = 0; axis < outer.shape.rank && outer.shape.rank < MAX_RANK; axis++) {
            int64_t step = steps[axis][i], extent = outer.shape.dims[axis];
            if (step && size % step == 0 && extent > size / step && extent % (size / step) == 0)
                *split = (AxisSplit){axis, size / step};
        }
        return false;
    }
    *result = composed;
    return true;
}

bool view_compose(View inner, View outer, View *result) {
    AxisSplit unused;
    return view_compose_or_split(inner, outer, result, &unused);
}

bool view_reshape(View view, Shape shape, View *result) {
    return view_compose(view, view_whole(shape), result);
}

bool view_equal(View a, View b) {
    if (!shape_equal(a.shape, b.shape))
        return false;
    if (shape_count(a.shape) == 0)
        return true;
    for (int i = 0; i < a.shape.rank; i++)
        if (a.shape.dims[i] > 1 && a.strides[i] != b.strides[i])
            return false;
    return a.offset == b.offset;
}

bool view_is_contiguous(View view) {
    view.offset = 0;
    return view_equal(view, view_whole(view.shape));
}

/* Each axis must step over all that the axes with smaller strides can reach. */
bool view_is_injective(View view) {
    if (shape_count(view.shape) == 0)
        return true;
    for (int i = 0; i < view.shape.rank; i++) {
        int64_t reach = 0;
        for (int j = 0; j < view.shape.rank; j++)
            if (j != i && llabs(view.strides[j]) <= llabs(view.strides[i]))
                reach += llabs(view.strides[j]) * (view.shape.dims[j] - 1);
        if (view.shape.dims[i] > 1 && llabs(view.strides[i]) <= reach)
            return false;
    }
    return true;
}

void view_bounds(View view, int64_t *first, int64_t *last) {
    *first = *last = view.offset;
    for (int i = 0; i < view.shape.rank; i++)
        *(view.strides[i] < 0 ? first : last) += view.strides[i] * (view.shape.dims[i] - 1);
}

bool view_range(View view, Shape base, int axis, int64_t *first, int64_t *last) {
    View coordinate = {.shape = base};
    coordinate.strides[axis] = 1;
    if (!view_compose(coordinate, view, &coordinate))
        return false;
    view_bounds(coordinate, first, last);
    return true;
}
