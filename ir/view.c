/* The algebra of strided views. What it proves holds at every size at which a view has elements. */
#include <stdlib.h>

#include "ir/type.h"

View view_whole(Shape shape) {
    View view = {.shape = shape};
    Dim stride = DIM(1);
    for (int i = shape.rank - 1; i >= 0; i--) {
        view.strides[i] = stride;
        if (dim_may_step(shape.dims[i]))
            stride = dim_mul(stride, shape.dims[i]);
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

View view_slice(View view, int axis, Dim start, Dim count, int64_t step) {
    if (!dim_equal(count, 0))
        view.offset = dim_add(view.offset, dim_mul(start, view.strides[axis]));
    view.shape.dims[axis] = count;
    if (dim_may_step(count))
        view.strides[axis] = dim_mul(view.strides[axis], step);
    return view;
}

View view_broadcast(View view, Shape shape) {
    View result = {.shape = shape, .offset = view.offset};
    int added = shape.rank - view.shape.rank;
    for (int i = 0; i < view.shape.rank; i++)
        if (dim_equal(view.shape.dims[i], shape.dims[added + i]))
            result.strides[added + i] = view.strides[i];
    return result;
}

View view_with_axis(View view, int axis, Dim size, Dim stride) {
    for (int i = view.shape.rank; i > axis; i--)
        view.strides[i] = view.strides[i - 1];
    view.strides[axis] = stride;
    view.shape = shape_insert(view.shape, axis, size);
    return view;
}

View view_without_axes(View view, AxisSet axes) {
    View result = {.shape = shape_remove(view.shape, axes), .offset = view.offset};
    for (int from = 0, to = 0; from < view.shape.rank; from++)
        if (!(axes & AXIS(from)))
            result.strides[to++] = view.strides[from];
    return result;
}

View view_split(View view, AxisSplit split) {
    view = view_with_axis(view, split.axis + 1, split.inner, view.strides[split.axis]);
    view.strides[split.axis] = dim_mul(view.strides[split.axis], split.inner);
    dim_divides(split.inner, view.shape.dims[split.axis], &view.shape.dims[split.axis]);
    return view;
}

void view_axis_order(View view, int *order) {
    int64_t steps[MAX_RANK];
    for (int axis = 0; axis < view.shape.rank; axis++) {
        int place = axis;
        steps[axis] = llabs(dim_hint(view.strides[axis]));
        for (; place && steps[order[place - 1]] < steps[axis]; place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
}

View view_coalesce(View view) {
    View result = {.offset = view.offset};
    for (int i = 0; i < view.shape.rank; i++) {
        Dim size = view.shape.dims[i];
        int last = result.shape.rank - 1;
        if (dim_equal(size, 1))
            continue;
        if (last >= 0 && dim_equal(result.strides[last], dim_mul(view.strides[i], size)))
            result.shape.dims[last] = dim_mul(result.shape.dims[last], size);
        else
            result.shape.dims[last = result.shape.rank++] = size;
        result.strides[last] = view.strides[i];
    }
    return result;
}

/*
 * The coordinates in `shape` of a row-major position. The first may run past its dim. Where sizes
 * vary they are a guess that adds up to the position, and false says that one may be negative.
 */
static bool coordinates_of(Dim position, Shape shape, Dim *coordinates) {
    bool are_natural = true;
    for (int i = shape.rank - 1; i > 0; i--) {
        position = dim_long_divide(position, shape.dims[i], &coordinates[i]);
        are_natural &= dim_min(coordinates[i]) >= 0;
    }
    coordinates[0] = position;
    return are_natural;
}

static Dim position_in(View view, const Dim *coordinates) {
    Dim position = {0};
    for (int i = 0; i < view.shape.rank; i++)
        position = dim_add(position, dim_mul(coordinates[i], view.strides[i]));
    return position;
}

/* An axis of `outer` that could be split so that its faster part runs once through `size`. */
static AxisSplit split_at_carry(Shape outer, Dim steps[][MAX_RANK], int coordinate, Dim size) {
    AxisSplit split = {.axis = -1};
    for (int axis = 0; axis < outer.rank && outer.rank < MAX_RANK; axis++) {
        Dim inner, rounds;
        if (dim_divides(steps[axis][coordinate], size, &inner) &&
            dim_divides(inner, outer.dims[axis], &rounds) && dim_may_step(rounds) &&
            dim_min(rounds) >= 0)
            split = (AxisSplit){axis, inner};
    }
    return split;
}

/*
 * A step along an axis of `outer` is a fixed step in inner's coordinates, as long as no coordinate
 * ever carries into the one before it. Say that `inner` is a transposed [n, 8], and `outer` takes
 * every second of 4 elements from 8*n - 8 on. That start is (n - 1, 0) and the step is (0, 2), so
 * the last coordinate reaches 6, which is below 8: the two compose.
 */
bool view_compose_or_split(View inner, View outer, View *result, AxisSplit *split) {
    *split = (AxisSplit){.axis = -1};
    if (shape_is_empty(outer.shape) || shape_is_empty(inner.shape)) {
        *result = view_whole(outer.shape);
        return true;
    }
    inner = view_coalesce(inner);
    View composed = {.shape = outer.shape};
    Dim first, last, reach[MAX_RANK], steps[MAX_RANK][MAX_RANK];
    view_bounds(outer, &first, &last);
    bool are_natural = coordinates_of(first, inner.shape, reach);
    composed.offset = dim_add(inner.offset, position_in(inner, reach));
    for (int axis = 0; axis < outer.shape.rank; axis++) {
        Dim moves = dim_sub(outer.shape.dims[axis], 1);
        Dim step = dim_equal(moves, 0) ? moves : dim_abs(outer.strides[axis]);
        are_natural &= coordinates_of(step, inner.shape, steps[axis]);
        for (int i = 0; i < inner.shape.rank; i++)
            reach[i] = dim_add(reach[i], dim_mul(steps[axis][i], moves));
        composed.strides[axis] = position_in(inner, steps[axis]);
        if (dim_hint(outer.strides[axis]) < 0) {
            composed.offset = dim_add(composed.offset, dim_mul(composed.strides[axis], moves));
            composed.strides[axis] = dim_neg(composed.strides[axis]);
        }
    }
    if (!are_natural)
        return false;
    for (int i = inner.shape.rank - 1; i > 0; i--) {
        if (!dim_known_lt(reach[i], inner.shape.dims[i])) {
            *split = split_at_carry(outer.shape, steps, i, inner.shape.dims[i]);
            return false;
        }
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
    if (shape_is_empty(a.shape))
        return true;
    for (int i = 0; i < a.shape.rank; i++)
        if (dim_may_step(a.shape.dims[i]) && !dim_equal(a.strides[i], b.strides[i]))
            return false;
    return dim_equal(a.offset, b.offset);
}

bool view_varies(View view) {
    bool varies = shape_varies(view.shape) || dim_varies(view.offset);
    for (int i = 0; i < view.shape.rank; i++)
        varies |= dim_varies(view.strides[i]);
    return varies;
}

bool view_is_contiguous(View view) {
    view.offset = DIM(0);
    return view_equal(view, view_whole(view.shape));
}

/* A stride that varies is a product of sizes. It is 0 only in an empty tensor, which does not
 * count. */
static bool steps_over(Dim step, Dim reach) {
    if (dim_known_lt(reach, step))
        return true;
    if (!dim_varies(step))
        return false;
    DimNode node = dim_node(step);
    return dim_divides(dim_add(reach, 1), step, NULL) ||
           (node.op == DIM_MUL && dim_min(node.b) >= 0 && steps_over(node.a, reach));
}

/* Each axis must step over all that the axes with smaller strides can reach. */
bool view_is_injective(View view) {
    if (shape_is_empty(view.shape))
        return true;
    int order[MAX_RANK];
    view_axis_order(view, order);
    Dim reach = {0};
    for (int i = view.shape.rank - 1; i >= 0; i--) {
        Dim size = view.shape.dims[order[i]], step = dim_abs(view.strides[order[i]]);
        if (dim_max(size) > 1 && !steps_over(step, reach))
            return false;
        reach = dim_add(reach, dim_mul(step, dim_sub(size, 1)));
    }
    return true;
}

void view_bounds(View view, Dim *first, Dim *last) {
    *first = *last = view.offset;
    for (int i = 0; i < view.shape.rank; i++) {
        Dim *end = dim_hint(view.strides[i]) < 0 ? first : last;
        *end = dim_add(*end, dim_mul(view.strides[i], dim_sub(view.shape.dims[i], 1)));
    }
}

bool view_range(View view, Shape base, int axis, Dim *first, Dim *last) {
    View coordinate = {.shape = base};
    coordinate.strides[axis] = DIM(1);
    if (!view_compose(coordinate, view, &coordinate))
        return false;
    view_bounds(coordinate, first, last);
    return true;
}
