/* Finds the matrices that a matmul or a gather sees in a parameter. */
#include "passes/pack/pack.h"

const Global *parameter_behind(const Value *value) {
    while (value->op == OP_VIEW)
        value = value->args[0];
    const Global *global = value->op == OP_LOAD ? value->attr.global : NULL;
    bool is_real = global && global->type.dtype == DT_F32 && !global->is_complex;
    return is_real && global->kind == GLOBAL_PARAMETER ? global : NULL;
}

/* Gives `order` the elements of `part` on its axes from `first` up to `end`, if those suffice. */
static bool take_axes(View *order, int first, int end, View part) {
    part = view_coalesce(part);
    int start = end - part.shape.rank;
    if (start < first || view_varies(part))
        return false;
    for (int axis = first; axis < end; axis++) {
        order->shape.dims[axis] = axis < start ? DIM(1) : part.shape.dims[axis - start];
        order->strides[axis] = axis < start ? DIM(0) : part.strides[axis - start];
    }
    return true;
}

static View only_axes(View view, AxisSet axes) {
    return view_without_axes(view, ALL_AXES(view.shape.rank) & ~axes);
}

/* The matmul may read a run of the columns alone, as attention does with its joined projections. */
static bool find_matrices(WeightUse *use, int batch_rank, int inner_rank) {
    View view = use->view, *order = &use->order;
    AxisSet batch = 0, inner = ALL_AXES(inner_rank) << batch_rank;
    for (int axis = 0; axis < batch_rank; axis++)
        batch |= dim_equal(view.strides[axis], 0) ? 0 : AXIS(axis);
    *order = (View){.shape.rank = PACKED_AXES};
    if (!take_axes(order, PACKED_BATCH, PACKED_COLUMN, only_axes(view, batch)) ||
        !take_axes(order, PACKED_COLUMN, PACKED_TAP,
                   only_axes(view, ~ALL_AXES(batch_rank + inner_rank))) ||
        !take_axes(order, PACKED_TAP, PACKED_AXES, only_axes(view, inner)))
        return false;
    int64_t stride = dim_fixed(order->strides[PACKED_COLUMN]), offset = dim_fixed(view.offset);
    int64_t count = shape_count_max(use->weight->type.shape);
    use->column_count = dim_fixed(order->shape.dims[PACKED_COLUMN]);
    int64_t each = shape_count_max(order->shape) / use->column_count, columns = count / each;
    if (stride <= 0 || offset % stride || count % each ||
        dim_equal(order->shape.dims[PACKED_CHANNEL], 1))
        return false;
    use->first_column = offset / stride;
    order->shape.dims[PACKED_COLUMN] = DIM(columns);
    Dim first, last;
    view_bounds(*order, &first, &last);
    return use->first_column + use->column_count <= columns && view_is_injective(*order) &&
           dim_equal(first, 0) && dim_equal(last, count - 1);
}

/* From [batch..., rows..., inner...] to [batch..., inner..., rows...]. */
static View as_second_operand(View view, int batch_rank, int inner_rank) {
    int order[MAX_RANK], rank = view.shape.rank;
    for (int i = 0; i < rank; i++)
        order[i] = i < batch_rank                ? i
                   : i < batch_rank + inner_rank ? rank - inner_rank + i - batch_rank
                                                 : i - inner_rank;
    return view_permute(view, order);
}

static WeightUse use_in_matmul(const Value *matmul, int operand) {
    const Value *x = matmul->args[operand];
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    WeightUse use = {parameter_behind(x), .operand = operand};
    /* A matmul on panels has one more axis. */
    if (!use.weight || (x->op == OP_VIEW && x->args[0]->op != OP_LOAD) ||
        matmul->type.shape.rank + inner >= MAX_RANK)
        return (WeightUse){0};
    use.view = x->op == OP_VIEW ? value_view(x) : view_whole(x->type.shape);
    if (operand == 0)
        use.view = as_second_operand(use.view, batch, inner);
    return find_matrices(&use, batch, inner) ? use : (WeightUse){0};
}

static WeightUse use_in_gather(const Value *gather) {
    const Value *table = gather->args[0], *index = gather->args[1];
    Shape shape = table->type.shape;
    if (table->op != OP_LOAD || shape.rank != 2 || gather->attr.axis != 0 ||
        !(index->op == OP_CONSTANT ||
          (index->op == OP_VIEW && dim_equal(index->attr.view.strides[1], 0))))
        return (WeightUse){0};
    return (WeightUse){
        .weight = parameter_behind(table),
        .order = view_whole(SHAPE(1, shape.dims[0], 1, shape.dims[1])),
        .column_count = dim_fixed(shape.dims[0]),
    };
}

WeightUse find_weight_use(const Value *value, const Target *target) {
    if (value->op == OP_GATHER)
        return use_in_gather(value);
    if (value->op != OP_MATMUL)
        return (WeightUse){0};
    WeightUse use = use_in_matmul(value, 1);
    return use.weight || !target->quantization ? use : use_in_matmul(value, 0);
}
