/* What reading `x[index]` and writing to it share. */
#pragma once

#include "frontend/evaluator/evaluator.h"

/* An index, once its ints, slices and new axes have been applied. */
typedef struct {
    Tensor *base;
    Tensor *pickers[MAX_RANK]; /* by axis of `base`: integer tensors, or a mask at its first axis */
    int picker_count;
    Tensor *mask;
    int mask_axis;
    Value *places; /* of a mask that was the only picker: they index its merged axes as they are */
} Selection;

/* How integer tensors pick: along one axis, into which all the picked axes are merged. */
typedef struct {
    Tensor *ordered; /* an alias of the base, with the picked axes side by side */
    Value *source, *index;
    int axis;
    Shape result;
} Picking;

static inline View without_axis(View view, int axis) {
    return view_without_axes(view, AXIS(axis));
}

View with_new_axis(Tracer *t, View view, int axis);
/*
 * Copies `operand` to the device of `base`, where PyTorch does so for a subscript: a scalar comes
 * from any device, and a larger tensor from `allowed`. DEVICE_NONE allows all, and DEVICE_END none.
 */
Tensor *brought_to(Tracer *t, Tensor *base, Tensor *operand, Device allowed);
Selection select_basic(Tracer *t, Tensor *x, Object index);
/* Puts in place of each mask the indices of its true elements, on each of its axes. */
void replace_masks(Tracer *t, Selection *selection);
Picking plan_picking(Tracer *t, const Selection *selection);
Tensor *read_picked(Tracer *t, const Picking *picking);
