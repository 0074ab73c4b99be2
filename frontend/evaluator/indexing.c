/* `x[index]`: ints and slices make a view, and tensors then pick from it. */
#include "frontend/evaluator/indexing.h"

#include <inttypes.h>

#include "frontend/tensor/storage.h"

static bool is_mask(Object x) {
    return is_tensor(x) && (x.tensor->dtype == DT_BOOL || x.tensor->dtype == DT_U8);
}

/* PyTorch reads `x[[rows, columns]]` as `x[rows, columns]`. */
static bool stands_for_tuple(Object index) {
    if (index.kind != OBJ_LIST || index.sequence->count >= 32)
        return index.kind == OBJ_TUPLE;
    VEC_EACH (item, *index.sequence)
        if (!is_number(*item) && !is_varying(*item))
            return true;
    return false;
}

static int count_axes_used(Tracer *t, const Sequence *items) {
    int count = 0, ellipsis_count = 0;
    VEC_EACH (item, *items) {
        ellipsis_count += item->kind == OBJ_ELLIPSIS;
        if (item->kind != OBJ_ELLIPSIS && !is_none(*item))
            count += is_mask(*item) ? item->tensor->shape.rank : 1;
    }
    if (ellipsis_count > 1)
        reject(t, CODE_BAD_VALUE, NULL, "an index can have only one `...`");
    return count;
}

View with_new_axis(Tracer *t, View view, int axis) {
    view = view_with_axis(view, axis, DIM(1), DIM(0));
    check_shape(t, view.shape);
    return view;
}

static Dim index_size(Tracer *t, Object index) {
    if (is_tensor(index))
        index = tensor_item(t, index.tensor);
    return index.kind == OBJ_SIZE ? index.dim : dim_of_object(INT(index_number(t, index)));
}

static Dim wrap_size(Tracer *t, Object index, Dim length) {
    Dim number = index_size(t, index);
    if (!expect_le(t, dim_neg(length), number) || !expect_lt(t, number, length))
        reject(t, CODE_INDEX_OUT_OF_RANGE, NULL, "index %s is out of range for a length of %s",
               object_text(t, index), dim_text(t->arena, length));
    return from_front(number, length);
}

/* As Python does, it cuts the slice's ends to the axis. */
static View sliced(Tracer *t, View view, int axis, Object slice) {
    const Object *parts = slice.sequence->items;
    Dim length = view.shape.dims[axis], ends[2] = {DIM(0), length};
    int64_t step = is_none(parts[2]) ? 1 : index_number(t, parts[2]);
    if (step == 0)
        reject(t, CODE_BAD_VALUE, NULL, "a slice's step cannot be 0");
    if (step < 0)
        reject(t, CODE_BAD_VALUE, "reverse it with `.flip(dim)`",
               "a tensor's slice cannot have a negative step");
    step = MIN(step, MAX(dim_max(length), 1));
    for (int i = 0; i < 2; i++) {
        if (is_none(parts[i]))
            continue;
        Dim end = index_size(t, parts[i]);
        if (!dim_varies(end))
            end = dim_larger(-MAX_TENSOR_ELEMENTS, dim_smaller(end, MAX_TENSOR_ELEMENTS));
        ends[i] = dim_smaller(dim_larger(from_front(end, length), 0), length);
    }
    Dim count = dim_ceil_div(dim_larger(dim_sub(ends[1], ends[0]), 0), step);
    return view_slice(view, axis, ends[0], count, step);
}

/* A list is checked now, and a list of known bools becomes the places where it is true. */
static Tensor *picker_from_list(Tracer *t, Object list, Dim size) {
    const Sequence *items = list_of(t, list).sequence;
    Object places = new_list(t, 0, NULL);
    bool is_bools = items->count > 0, varies = false;
    VEC_EACH (item, *items) {
        is_bools &= is_condition(*item);
        varies |= is_varying(*item);
    }
    if (is_bools && !expect_equal(t, items->count, size))
        reject(t, CODE_SHAPE_MISMATCH, NULL, "this mask has %d items, for an axis of size %s",
               items->count, dim_text(t->arena, size));
    if (is_bools && varies)
        return tensor_from_data(t, list, DT_BOOL);
    for (int i = 0; i < items->count; i++) {
        Object item = items->items[i];
        if (!is_bools)
            sequence_append(t, places.sequence,
                            is_number(item) ? size_object(wrap_size(t, item, size)) : item);
        else if (item.integer)
            sequence_append(t, places.sequence, INT(i));
    }
    Tensor *picker = tensor_from_data(t, places, places.sequence->count ? DT_UNSET : DT_I64);
    if (picker->dtype == DT_BOOL)
        reject(t, CODE_UNSUPPORTED, NULL, "a mask of nested lists must be made a tensor first");
    return picker;
}

static void add_picker(Tracer *t, Selection *selection, Shape shape, int axis, Tensor *picker) {
    if (is_mask(TENSOR(picker))) {
        for (int i = 0; i < picker->shape.rank; i++)
            if (!expect_equal(t, picker->shape.dims[i], shape.dims[axis + i]))
                reject(t, CODE_SHAPE_MISMATCH, NULL,
                       "a mask of shape %s does not fit a tensor of shape %s from dim %d on",
                       shape_text(t->arena, picker->shape), shape_text(t->arena, shape), axis);
        selection->mask = picker;
        selection->mask_axis = axis;
    } else if (picker->dtype != DT_I64 && picker->dtype != DT_I32) {
        reject(t, CODE_DTYPE_MISMATCH, "convert it with `.long()`",
               "an index is an integer tensor or a mask, not %s", describe(t, TENSOR(picker)));
    }
    selection->pickers[axis] = picker;
    selection->picker_count++;
}

Tensor *brought_to(Tracer *t, Tensor *base, Tensor *operand, Device allowed) {
    Device from = tensor_device(t, operand), to = tensor_device(t, base);
    bool may_cross = operand->shape.rank == 0 || allowed == DEVICE_NONE || allowed == from;
    if (!from || !to || from == to || !may_cross || !in_user_code(t))
        return operand;
    return tensor_place(t, operand, (Object){.kind = OBJ_DEVICE, .beside = base}, "[]");
}

Selection select_basic(Tracer *t, Tensor *x, Object index) {
    mark_origin(t);
    Selection selection = {0};
    const Sequence *items =
        stands_for_tuple(index) ? index.sequence : &(Sequence){.items = &index, .count = 1};
    int used = count_axes_used(t, items), axis = 0;
    if (used > x->shape.rank)
        reject(t, CODE_INDEX_OUT_OF_RANGE, NULL,
               "this takes %d dimension%s of a tensor of shape %s", used, used == 1 ? "" : "s",
               shape_text(t->arena, x->shape));
    View view = x->view;
    VEC_EACH (item, *items) {
        Dim size = view.shape.dims[axis];
        if (item->kind == OBJ_ELLIPSIS) {
            axis += x->shape.rank - used;
        } else if (is_none(*item)) {
            view = with_new_axis(t, view, axis++);
        } else if (item->kind == OBJ_SLICE) {
            view = sliced(t, view, axis++, *item);
        } else if (is_mask(*item) && item->tensor->shape.rank == 0) {
            Tensor *mask = tensor_reshape(t, brought_to(t, x, item->tensor, DEVICE_CPU), SHAPE(1));
            view = with_new_axis(t, view, axis);
            add_picker(t, &selection, view.shape, axis++, mask);
        } else if (is_tensor(*item)) {
            add_picker(t, &selection, view.shape, axis, brought_to(t, x, item->tensor, DEVICE_CPU));
            axis += is_mask(*item) ? item->tensor->shape.rank : 1;
        } else if (is_sequence(*item) || item->kind == OBJ_RANGE) {
            add_picker(t, &selection, view.shape, axis++, picker_from_list(t, *item, size));
        } else if (is_condition(*item)) {
            reject(t, CODE_UNSUPPORTED, NULL, "a tensor cannot be indexed with `True` or `False`");
        } else {
            view = without_axis(view_slice(view, axis, wrap_size(t, *item, size), DIM(1), 1), axis);
        }
    }
    selection.base = tensor_alias(t, x, view);
    return selection;
}

/*
 * The axis before which the picked elements go. That is where the pickers stand if they are side by
 * side, and else the front. One with no dimensions counts as an int, which is simply gone.
 */
static int place_of_picks(const Selection *selection) {
    int first = -1, first_scalar = -1;
    bool has_gap = false;
    for (int axis = 0; axis < selection->base->shape.rank; axis++) {
        const Tensor *picker = selection->pickers[axis];
        if (!picker)
            has_gap = first >= 0;
        else if (picker->shape.rank == 0)
            first_scalar = first_scalar < 0 ? axis : first_scalar;
        else if (has_gap)
            return 0;
        else
            first = first < 0 ? axis : first;
    }
    return first >= 0 ? first : first_scalar;
}

static Value *checked_index(Tracer *t, Tensor *picker, Dim size) {
    Builder *b = t->b;
    if (!expect_le(t, dim_lt(0, shape_count(picker->shape)), size))
        reject(t, CODE_INDEX_OUT_OF_RANGE, NULL, "this picks from an axis of size 0");
    Value *index = ir_check(b, ir_cast(b, tensor_read(t, picker), DT_I64), dim_neg(size), size);
    Value *from_end = ir_binary_dim(b, OP_ADD, index, size);
    return ir_select(b, ir_binary_number(b, OP_LT, index, 0), from_end, index);
}

static Value *broadcast_value(Tracer *t, Value *value, Shape shape) {
    return read_operand(t, TENSOR(tensor_new(t, value)), value->type.dtype, shape);
}

/* Each pick's place in the merged axes, in the shape that the pickers broadcast to. */
static Value *merged_index(Tracer *t, const Selection *selection) {
    Builder *b = t->b;
    Value *merged = NULL;
    for (int axis = 0; axis < selection->base->shape.rank; axis++) {
        if (!selection->pickers[axis])
            continue;
        Dim size = selection->base->shape.dims[axis];
        Value *index = checked_index(t, selection->pickers[axis], size);
        if (merged) {
            Shape shape = broadcast_shapes(t, merged->type.shape, index->type.shape);
            merged = broadcast_value(t, ir_binary_dim(b, OP_MUL, merged, size), shape);
            index = ir_add(b, merged, broadcast_value(t, index, shape));
        }
        merged = index;
    }
    return merged;
}

static void append_dim(Tracer *t, Shape *shape, Dim size) {
    shape->dims[shape->rank++] = size;
    check_shape(t, *shape);
}

Picking plan_picking(Tracer *t, const Selection *selection) {
    const Tensor *base = selection->base;
    Value *index = selection->places ? selection->places : merged_index(t, selection);
    Picking picking = {0};
    Shape source = SCALAR_SHAPE;
    int order[MAX_RANK], count = 0, place = place_of_picks(selection);
    for (int axis = 0; axis < base->shape.rank; axis++) {
        if (axis == place) {
            picking.axis = source.rank;
            append_dim(t, &source, DIM(1));
            for (int picked = 0; picked < base->shape.rank; picked++)
                if (selection->pickers[picked])
                    source.dims[picking.axis] = dim_mul(source.dims[picking.axis],
                                                        base->shape.dims[order[count++] = picked]);
            for (int i = 0; i < index->type.shape.rank; i++)
                append_dim(t, &picking.result, index->type.shape.dims[i]);
        }
        if (!selection->pickers[axis]) {
            append_dim(t, &source, base->shape.dims[order[count++] = axis]);
            append_dim(t, &picking.result, base->shape.dims[axis]);
        }
    }
    picking.ordered = tensor_alias(t, base, view_permute(base->view, order));
    View spread = {.shape = stored_shape(source, base->dtype)};
    picking.source = ir_reshape(t->b, tensor_read(t, picking.ordered), spread.shape);
    spread.shape.dims[picking.axis] = shape_count(index->type.shape);
    spread.strides[picking.axis] = DIM(1);
    picking.index = ir_view(t->b, index, spread);
    return picking;
}

Tensor *read_picked(Tracer *t, const Picking *picking) {
    ScalarType dtype = picking->ordered->dtype;
    Value *picked = ir_gather(t->b, picking->source, picking->index, picking->axis);
    return tensor_of_type(t, ir_reshape(t->b, picked, stored_shape(picking->result, dtype)), dtype);
}

void replace_masks(Tracer *t, Selection *selection) {
    for (int axis = 0; selection->mask && axis < selection->base->shape.rank; axis++) {
        const Tensor *mask = selection->pickers[axis];
        if (!mask || !is_mask(TENSOR(selection->pickers[axis])))
            continue;
        Value *rest = tensor_read(t, true_places(t, mask));
        selection->places = selection->picker_count == 1 ? rest : NULL;
        for (int i = mask->shape.rank - 1; i > 0; i--) {
            selection->pickers[axis + i] =
                tensor_new(t, ir_binary_dim(t->b, OP_REM, rest, mask->shape.dims[i]));
            rest = ir_binary_dim(t->b, OP_DIV, rest, mask->shape.dims[i]);
        }
        selection->pickers[axis] = tensor_new(t, rest);
    }
    selection->mask = NULL;
}

Tensor *tensor_index(Tracer *t, Tensor *x, Object index) {
    Selection selection = select_basic(t, x, index);
    if (selection.picker_count == 0)
        return selection.base;
    replace_masks(t, &selection);
    Picking picking = plan_picking(t, &selection);
    Tensor *result = read_picked(t, &picking);
    bool are_scalars = true;
    for (int axis = 0; axis < MAX_RANK; axis++)
        are_scalars &= !selection.pickers[axis] || selection.pickers[axis]->shape.rank == 0;
    if (are_scalars && in_user_code(t)) /* PyTorch waits for their values, and makes a view */
        tensor_link(t, result, x);
    return result;
}
