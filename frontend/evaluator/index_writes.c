/* `x[index] = value` and `x[index] += value`. */
#include "frontend/evaluator/indexing.h"
#include "frontend/tensor/storage.h"

/* What is assigned, less the leading axes of size 1 that the target has no room for. */
static Object assigned_operand(Tracer *t, Object value, const Tensor *target, int rank) {
    if (is_sequence(value))
        value = TENSOR(tensor_from_data(t, value, target->dtype));
    if (is_number(value) || is_varying(value))
        return value;
    if (!is_tensor(value))
        reject(t, CODE_BAD_VALUE, NULL, "%s cannot be written into a tensor", describe(t, value));
    View view = value.tensor->view;
    while (view.shape.rank > rank && dim_equal(view.shape.dims[0], 1))
        view = without_axis(view, 0);
    return view.shape.rank == value.tensor->shape.rank
               ? value
               : TENSOR(tensor_alias(t, value.tensor, view));
}

static Value *read_assigned(Tracer *t, Object value, const Tensor *target, Shape shape) {
    value = assigned_operand(t, value, target, shape.rank);
    if (is_tensor(value) && !broadcasts_to(t, value.tensor->shape, shape))
        reject(t, CODE_SHAPE_MISMATCH, NULL, "a value of shape %s cannot fill a part of shape %s",
               shape_text(t->arena, value.tensor->shape), shape_text(t->arena, shape));
    return read_operand(t, value, target->dtype, shape);
}

static void put_picked(Tracer *t, const Picking *picking, Object value, bool accumulate) {
    Tensor *target = picking->ordered;
    Value *update = ir_reshape(t->b, read_assigned(t, value, target, picking->result),
                               picking->index->type.shape);
    Fold fold = !accumulate ? FOLD_REPLACE : target->dtype == DT_BOOL ? FOLD_MAX : FOLD_SUM;
    Value *all = ir_scatter(t->b, picking->source, picking->index, update, picking->axis, fold);
    tensor_write(t, target, ir_reshape(t->b, all, stored_shape(target->shape, target->dtype)));
}

/* The axis of a value for `x[mask]` that runs over the true elements; negative if it has none. */
static int axis_of_picks(const Selection *selection, Shape value) {
    int later = selection->base->shape.rank - selection->mask_axis - selection->mask->shape.rank;
    return value.rank - later - 1;
}

/* A lone mask stays one if each true element gets the same value: no size is then needed. */
static void replace_masks_for(Tracer *t, Selection *selection, Object value) {
    if (!selection->mask)
        return;
    int axis = is_tensor(value) ? axis_of_picks(selection, value.tensor->shape) : -1;
    if (selection->picker_count > 1 || is_sequence(value) ||
        (axis >= 0 && !dim_equal(value.tensor->shape.dims[axis], 1)))
        replace_masks(t, selection);
}

/* A value for `x[mask]` that is the same for each true element, lined up with all of x. */
static Object spread_over_mask(Tracer *t, const Selection *selection, Object value) {
    int mask_rank = selection->mask->shape.rank, rank = selection->base->shape.rank;
    value = assigned_operand(t, value, selection->base, rank - mask_rank + 1);
    View view = is_tensor(value) ? value.tensor->view : (View){0};
    int axis = axis_of_picks(selection, view.shape);
    if (axis < 0)
        return value;
    view = without_axis(view, axis);
    for (int i = 0; i < mask_rank; i++)
        view = with_new_axis(t, view, axis);
    return TENSOR(tensor_alias(t, value.tensor, view));
}

static Value *mask_over(Tracer *t, const Selection *selection, Shape shape) {
    View spread = {.shape = shape}, whole = view_whole(selection->mask->shape);
    for (int i = 0; i < whole.shape.rank; i++)
        spread.strides[selection->mask_axis + i] = whole.strides[i];
    return ir_view(t->b, ir_cast(t->b, tensor_read(t, selection->mask), DT_BOOL), spread);
}

static void put_masked(Tracer *t, const Selection *selection, Object value) {
    Tensor *target = selection->base;
    Value *update = read_assigned(t, value, target, target->shape);
    Value *mask = mask_over(t, selection, update->type.shape);
    tensor_write(t, target, ir_select(t->b, mask, update, tensor_read(t, target)));
}

/*
 * `x[mask] **= y` is computed for all of x. What the mask leaves out must neither stop the run nor
 * send back a gradient of 0 * NaN, so ones stand in for it, and for a y that no element uses.
 */
static void update_masked(Tracer *t, const Selection *selection, Operator op, Object y) {
    Tensor *x = selection->base;
    Value *operand = tensor_read(t, x);
    if (op != OPERATOR_ADD && op != OPERATOR_SUB)
        operand = ir_select(t->b, mask_over(t, selection, operand->type.shape), operand,
                            read_operand(t, INT(1), x->dtype, x->shape));
    bool divides = op == OPERATOR_DIV || op == OPERATOR_FLOOR_DIV || op == OPERATOR_MOD;
    if (divides && is_tensor(y)) {
        Object is_used = invoke(t, "torch.any", OBJECTS(TENSOR(selection->mask)));
        Object is_idle = apply_binary(t, OPERATOR_EQ, is_used, BOOL(false));
        y = invoke(t, "torch.where", OBJECTS(is_idle, BOOL(true), y));
    }
    Object copy = TENSOR(tensor_of_type(t, operand, x->dtype));
    put_masked(t, selection, apply_update(t, op, copy, spread_over_mask(t, selection, y)));
}

void tensor_index_update(Tracer *t, Tensor *x, Object index, Operator op, Object y) {
    Selection selection = select_basic(t, x, index);
    replace_masks_for(t, &selection, y);
    if (selection.picker_count == 0) {
        Object result = apply_update(t, op, TENSOR(selection.base), y);
        if (result.tensor != selection.base)
            tensor_index_put(t, x, index, result, false);
    } else if (selection.mask) {
        update_masked(t, &selection, op, y);
    } else {
        Picking picking = plan_picking(t, &selection);
        put_picked(t, &picking, apply_update(t, op, TENSOR(read_picked(t, &picking)), y), false);
    }
}

void tensor_index_put(Tracer *t, Tensor *x, Object index, Object value, bool accumulate) {
    Selection selection = select_basic(t, x, index);
    replace_masks_for(t, &selection, value);
    bool is_copy = selection.picker_count == 0 && !accumulate;
    if (is_tensor(value))
        value.tensor = brought_to(t, x, value.tensor, is_copy ? DEVICE_NONE : DEVICE_END);
    if (selection.picker_count > 0 && !selection.mask) {
        Picking picking = plan_picking(t, &selection);
        put_picked(t, &picking, value, accumulate);
    } else if (accumulate) {
        tensor_index_update(t, x, index, OPERATOR_ADD, value);
    } else if (selection.mask) {
        put_masked(t, &selection, spread_over_mask(t, &selection, value));
    } else {
        Tensor *target = selection.base;
        tensor_write(t, target, read_assigned(t, value, target, target->shape));
    }
}
