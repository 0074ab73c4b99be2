#include "frontend/rows/layout.h"

static const Layout no_rows;

int64_t extent(Shape shape, int axis) {
    return dim_fixed(shape.dims[axis]);
}

int64_t element_count(Shape shape) {
    return dim_fixed(shape_count(shape));
}

static int64_t stride_along(const View *view, int axis) {
    return dim_fixed(view->strides[axis]);
}

bool is_broadcast_along(const Value *view, int axis) {
    View elements = value_view(view);
    return stride_along(&elements, axis) == 0;
}

static int64_t elements_after(Shape shape, int axis) {
    return dim_fixed(shape_count_between(shape, axis + 1, shape.rank));
}

Layout layout_of_shape(Shape shape, int64_t rows) {
    Layout layout = no_rows;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (extent(shape, axis) % rows)
            continue;
        if (has_rows(layout))
            return no_rows;
        int64_t after = elements_after(shape, axis);
        layout = (Layout){after, after * (extent(shape, axis) / rows)};
    }
    return layout;
}

Layout common_layout(Layout a, Layout b) {
    if (!has_rows(a) || !has_rows(b))
        return no_rows;
    int64_t most = greatest_common_divisor(a.most, b.most);
    if (most % a.least || most % b.least)
        return no_rows;
    return (Layout){a.least / greatest_common_divisor(a.least, b.least) * b.least, most};
}

RowAxis find_row_axis(Shape shape, int64_t stride, int64_t rows) {
    for (int axis = 0; axis < shape.rank && stride > 0; axis++) {
        int64_t after = elements_after(shape, axis);
        if (after && stride % after == 0 && extent(shape, axis) % (stride / after * rows) == 0)
            return (RowAxis){axis, stride / after};
    }
    return (RowAxis){.axis = -1};
}

int64_t row_stride(Shape shape, RowAxis at) {
    return at.inner * elements_after(shape, at.axis);
}

Dim real_row_stride(Shape sample, int64_t stride, int64_t rows, Shape real, int64_t real_rows) {
    RowAxis at = find_row_axis(sample, stride, rows);
    if (!shape_varies(real))
        return DIM(stride);
    if (at.axis < 0 || sample.rank != real.rank)
        return DIM(0);
    Dim inner = DIM(at.inner), length = real.dims[at.axis];
    /* Within the axis, a size that varies may stand before the rows or after them. */
    if (dim_varies(length) && at.inner > 1 &&
        (at.inner * rows != extent(sample, at.axis) ||
         !dim_divides(DIM(real_rows), length, &inner)))
        return DIM(0);
    return dim_mul(inner, shape_count_between(real, at.axis + 1, real.rank));
}

/* Whether a view whose rows are at `at` stays within each row of a base with this row stride. */
static bool stays_in_rows(const View *view, RowAxis at, int64_t stride, int64_t rows) {
    int64_t block = stride * rows, first = dim_fixed(view->offset) % block, last = first;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        /* Whole blocks lead to the same row, so a step counts by its remainder nearest to 0. */
        int64_t step = stride_along(view, axis) % block;
        step += step >= stride ? -block : step <= -stride ? block : 0;
        int64_t reach = step * ((axis == at.axis ? at.inner : extent(view->shape, axis)) - 1);
        *(reach < 0 ? &first : &last) += reach;
    }
    return first >= 0 && last < stride;
}

/* The row stride of a view of a base with this one, or 0 if it mixes rows. */
static int64_t viewed_stride(const View *view, int64_t stride, int64_t rows) {
    for (int axis = 0; axis < view->shape.rank; axis++) {
        int64_t step = stride_along(view, axis);
        if (step <= 0 || stride % step || extent(view->shape, axis) % (stride / step * rows))
            continue;
        RowAxis at = {axis, stride / step};
        if (stays_in_rows(view, at, stride, rows))
            return row_stride(view->shape, at);
    }
    return 0;
}

static Layout view_layout(const Value *value, Layout base, int64_t rows) {
    View view = value_view(value);
    if (view_is_contiguous(view) &&
        element_count(view.shape) == element_count(value->args[0]->type.shape))
        return base.least == base.most ? base
                                       : common_layout(base, layout_of_shape(view.shape, rows));
    int64_t stride = viewed_stride(&view, base.most, rows);
    return layout_with_stride(stride ? stride : viewed_stride(&view, base.least, rows));
}

static Layout insert_layout(const Value *value, Layout base, Layout part, int64_t rows) {
    View view = value_view(value);
    int64_t stride = base.most;
    if (has_rows(part) && (part.least == part.most || !has_rows(base))) {
        RowAxis at = find_row_axis(view.shape, part.most, rows);
        stride = at.axis < 0 ? 0 : stride_along(&view, at.axis) * at.inner;
    }
    if (stride <= 0 || element_count(value->type.shape) % (stride * rows))
        return no_rows;
    Layout written = layout_with_stride(viewed_stride(&view, stride, rows));
    if (!has_rows(has_rows(part) ? common_layout(part, written) : written))
        return no_rows;
    Layout result = layout_with_stride(stride);
    return has_rows(base) ? common_layout(base, result) : result;
}

static Layout elementwise_layout(const Value *value, const Layout *layouts) {
    Layout result = no_rows;
    for (int i = 0; i < value->arg_count; i++) {
        Layout operand = layouts[value->args[i]->id];
        if (!has_rows(operand))
            continue;
        result = has_rows(result) ? common_layout(result, operand) : operand;
        if (!has_rows(result))
            break;
    }
    return result;
}

/* The axis on which all operands with rows have them. The least free of them chooses. */
static RowAxis shared_row_axis(const Value *value, const Layout *layouts, int64_t rows) {
    const Value *leader = NULL;
    for (int i = 0; i < value->arg_count; i++) {
        Layout layout = layouts[value->args[i]->id];
        if (has_rows(layout) && (!leader || layout.least == layout.most))
            leader = value->args[i];
    }
    RowAxis none = {.axis = -1};
    RowAxis at = leader ? find_row_axis(leader->type.shape, layouts[leader->id].most, rows) : none;
    for (int i = 0; i < value->arg_count && at.axis >= 0; i++) {
        const Value *operand = value->args[i];
        if (!has_rows(layouts[operand->id]))
            continue;
        if (at.axis >= operand->type.shape.rank ||
            !has_rows(common_layout(layouts[operand->id],
                                    layout_with_stride(row_stride(operand->type.shape, at)))))
            return none;
    }
    return at;
}

/* For an operation that keeps the axes of its operands, and works along `axes`. */
static Layout layout_beside(const Value *value, AxisSet axes, const Layout *layouts, int64_t rows) {
    RowAxis at = shared_row_axis(value, layouts, rows);
    if (at.axis < 0 || axes & AXIS(at.axis))
        return no_rows;
    return layout_with_stride(row_stride(value->type.shape, at));
}

static Layout matmul_layout(const Value *value, const Layout *layouts, int64_t rows) {
    const Value *x = value->args[0], *y = value->args[1];
    int batch_rank = value->attr.matmul.batch_rank, inner_rank = value->attr.matmul.inner_rank;
    RowAxis at = shared_row_axis(value, layouts, rows);
    if (at.axis >= batch_rank) {
        if (!has_rows(layouts[y->id]))
            at.axis = at.axis < x->type.shape.rank - inner_rank ? at.axis : -1;
        else if (!has_rows(layouts[x->id]) && at.axis >= batch_rank + inner_rank)
            at.axis += value->type.shape.rank - y->type.shape.rank;
        else
            at.axis = -1;
    }
    return at.axis < 0 ? no_rows : layout_with_stride(row_stride(value->type.shape, at));
}

Layout separate_layout(const Value *value, const Layout *layouts, int64_t rows) {
    Layout first = layouts[value->args[0]->id];
    switch (value->op) {
    case OP_VIEW: return view_layout(value, first, rows);
    case OP_INSERT: return insert_layout(value, first, layouts[value->args[1]->id], rows);
    case OP_MERGE: return elementwise_layout(value, layouts);
    case OP_MATMUL: return matmul_layout(value, layouts, rows);
    case OP_IOTA: /* the places of a mask, in a sample */
    case OP_PLACE:
    case OP_SURROGATE:
    case OP_MAY_ATTEND:
    case OP_CUSTOM_GRADIENT:
    case OP_PLACEHOLDER:
    case OP_TRACK:
    case OP_DETACH:
    case OP_CHECK:
    case OP_RELU:
    case OP_SIGMOID: return first;
    case OP_REDUCE:
    case OP_NORMALIZE: return layout_beside(value, value->attr.axes, layouts, rows);
    case OP_GATHER:
        if (!has_rows(first))
            return layouts[value->args[1]->id];
        return layout_beside(value, AXIS(value->attr.axis), layouts, rows);
    case OP_CONCAT:
    case OP_SCATTER:
    case OP_SCAN:
    case OP_ARGSORT:
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return layout_beside(value, AXIS(value->attr.axis), layouts, rows);
    case OP_FFT: return layout_beside(value, ~AXIS(0), layouts, rows);
    case OP_CONV:
    case OP_CONV_IMAGE_GRAD:
        if (has_rows(layouts[value->args[1]->id]))
            return no_rows;
        return layout_beside(value, ~AXIS(0), layouts, rows);
    default:
        return op_info(value->op)->is_elementwise ? elementwise_layout(value, layouts) : no_rows;
    }
}
