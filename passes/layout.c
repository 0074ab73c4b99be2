#include "passes/layout.h"

static Layout row_major(LayoutStrength strength) {
    Layout layout = {.strength = (uint8_t)strength};
    for (int i = 0; i < MAX_RANK; i++)
        layout.order[i] = (uint8_t)i;
    return layout;
}

Layout layout_with_fastest(int rank, int axis) {
    Layout layout = row_major(LAYOUT_OF_MEMORY);
    for (int i = axis; i < rank; i++)
        layout.order[i] = (uint8_t)(i + 1 < rank ? i + 1 : axis);
    return layout;
}

Layout attention_layout(void) {
    Layout layout = row_major(LAYOUT_OF_MEMORY);
    layout.order[1] = 2;
    layout.order[2] = 1;
    return layout;
}

View layout_view(Layout layout, Shape shape) {
    View view = {.shape = shape};
    Dim stride = DIM(1);
    for (int i = shape.rank - 1; i >= 0; i--) {
        view.strides[layout.order[i]] = stride;
        stride = dim_mul(stride, shape.dims[layout.order[i]]);
    }
    return view;
}

static Layout layout_of_view(const Value *value, Layout *base) {
    View view;
    if (!view_compose(layout_view(*base, value->args[0]->type.shape), value_view(value), &view)) {
        /* A reshape would have to copy it, so the base lies in row-major order after all. */
        *base = row_major(base->strength);
        view = value_view(value);
    }
    Layout layout = row_major(base->strength);
    for (int i = 0; i < view.shape.rank; i++) {
        if (dim_equal(view.shape.dims[i], 1))
            view.strides[i] = DIM(INT64_MAX);
        if (dim_equal(view.strides[i], 0))
            return row_major(LAYOUT_FREE);
    }
    int order[MAX_RANK];
    view_axis_order(view, order);
    for (int i = 0; i < view.shape.rank; i++)
        layout.order[i] = (uint8_t)order[i];
    return layout;
}

static Layout strongest_operand(const Value *value, const Layout *layouts) {
    Layout best = row_major(LAYOUT_FREE);
    for (int i = 0; i < value->arg_count; i++)
        if (layouts[value->args[i]->id].strength > best.strength)
            best = layouts[value->args[i]->id];
    return best;
}

static Layout layout_of(const Value *value, Layout *layouts) {
    if (op_info(value->op)->is_elementwise)
        return strongest_operand(value, layouts);
    switch (value->op) {
    case OP_CONSTANT:
    case OP_DIM:
    case OP_IOTA: return row_major(LAYOUT_FREE);
    case OP_ATTENTION:
    case OP_ATTENTION_QUERY_GRAD:
    case OP_ATTENTION_KEY_GRAD:
    case OP_SECOND_RESULT: return attention_layout();
    case OP_WINOGRAD:
    case OP_QUANTIZED_MATMUL:
    case OP_MATMUL: return row_major(LAYOUT_OF_MATMUL);
    case OP_VIEW: return layout_of_view(value, &layouts[value->args[0]->id]);
    case OP_MERGE:
    case OP_CHECK:
    case OP_REDUCE:
    case OP_SCAN: return strongest_operand(value, layouts);
    case OP_CONCAT: {
        /* Channels-last parts stay so. Others can be written in row-major order at no cost. */
        Layout layout = strongest_operand(value, layouts);
        Shape part = value->args[0]->type.shape;
        bool follows = layout.strength == LAYOUT_OF_MATMUL &&
                       dim_may_step(part.dims[value->attr.axis]) &&
                       layout.order[part.rank - 1] != part.rank - 1;
        return follows ? layout : row_major(LAYOUT_OF_MEMORY);
    }
    case OP_SCATTER:
    case OP_INSERT: {
        /* A table's gradient lies as the table does. */
        if (value->op == OP_SCATTER && value->type.shape.rank <= 2)
            return row_major(LAYOUT_OF_MEMORY);
        /* A write keeps what a matmul gave; any other part comes in the order that is asked for. */
        const Value *base = value->args[0], *part = value->args[value->arg_count - 1];
        if (base->op != OP_CONSTANT)
            return layouts[base->id];
        bool follows = part->type.shape.rank == base->type.shape.rank &&
                       layouts[part->id].strength == LAYOUT_OF_MATMUL;
        return follows ? layouts[part->id] : row_major(LAYOUT_OF_MEMORY);
    }
    default: return row_major(LAYOUT_OF_MEMORY);
    }
}

Layout *choose_layouts(Arena *arena, const Function *function) {
    Layout *layouts = NEW_ARRAY(arena, Layout, function->id_limit);
    VEC_EACH (value, function->values)
        layouts[(*value)->id] = layout_of(*value, layouts);
    return layouts;
}
