#include "passes/autodiff/patches.h"

#include <stdlib.h>

void put_in_memory_order(View *place, View *from) {
    AxisSet still = 0;
    for (int axis = 0; axis < place->shape.rank; axis++) {
        Dim size = place->shape.dims[axis];
        if (dim_equal(size, 1) || dim_equal(place->strides[axis], 0)) {
            still |= AXIS(axis);
        } else if (dim_hint(place->strides[axis]) < 0) {
            *place = view_slice(*place, axis, dim_sub(size, 1), size, -1);
            *from = view_slice(*from, axis, dim_sub(size, 1), size, -1);
        }
    }
    int order[MAX_RANK];
    *place = view_without_axes(*place, still);
    view_axis_order(*place, order);
    *place = view_permute(*place, order);
    *from = view_permute(view_without_axes(*from, still), order);
    from->shape = place->shape;
}

Value *patch_as(Builder *b, const Patch *patch, Shape shape) {
    View view;
    if (view_reshape(patch->from, shape, &view))
        return ir_view(b, patch->source, view);
    return ir_reshape(b, ir_view(b, patch->source, patch->from), shape);
}

int find_overlap(View place, int64_t *multiple) {
    Dim reach = {0};
    for (int axis = place.shape.rank - 1; axis >= 0; axis--) {
        Dim size = place.shape.dims[axis], stride = place.strides[axis];
        if (dim_max(size) > 1 && !dim_known_lt(reach, stride)) {
            *multiple = MAX(dim_max(dim_div(reach, stride)), 1) + 1;
            return axis;
        }
        reach = dim_add(reach, dim_mul(stride, dim_sub(size, 1)));
    }
    return -1;
}

int64_t patch_count(View place) {
    int64_t count = 1, multiple;
    for (int axis; count <= MOST_PATCHES && (axis = find_overlap(place, &multiple)) >= 0;) {
        Dim size = place.shape.dims[axis];
        count *= MIN(multiple, dim_max(size));
        place = view_slice(place, axis, DIM(0), dim_ceil_div(size, multiple), multiple);
        View unused = place;
        put_in_memory_order(&place, &unused);
    }
    return count;
}

Value *scatter_patch(Builder *b, const Patch *patch, Type type) {
    /* Axes that step through whole rows of the base stay apart, so that the rows run side by side.
     */
    View place = patch->place;
    Dim rows = DIM(1), length = shape_count(type.shape);
    while (dim_equal(dim_mul(place.shape.dims[0], place.strides[0]), length) &&
           place.shape.rank > 1) {
        rows = dim_mul(rows, place.shape.dims[0]);
        length = place.strides[0];
        place = view_without_axes(place, AXIS(0));
    }
    Shape list = SHAPE(rows, shape_count(place.shape));
    Value *places = ir_view(b, ir_iota(b, (Type){DT_I64, SHAPE(length)}, 0), place);
    places = ir_broadcast(b, ir_reshape(b, places, SHAPE(1, list.dims[1])), list);
    Value *total = ir_scatter(b, ir_full(b, (Type){type.dtype, SHAPE(rows, length)}, 0), places,
                              patch_as(b, patch, list), 1, FOLD_SUM);
    return ir_reshape(b, total, type.shape);
}

Stripe stripe_of(View place, Dim total) {
    place = view_coalesce(place);
    int rank = place.shape.rank;
    Dim run = rank > 0 && dim_equal(place.strides[rank - 1], 1) ? place.shape.dims[--rank] : DIM(1);
    Stripe stripe = {rank == 0 ? total : place.strides[0], place.offset,
                     dim_add(place.offset, run)};
    bool repeats =
        rank == 0 || (rank == 1 && dim_equal(dim_mul(place.shape.dims[0], stripe.period), total));
    if (!repeats || !dim_known_le(0, stripe.start) || !dim_known_le(stripe.end, stripe.period))
        stripe.period = DIM(0);
    return stripe;
}

bool widen_hull(Stripe *hull, Stripe stripe) {
    if (dim_equal(stripe.period, 0) || !dim_equal(stripe.period, hull->period))
        return false;
    if (dim_known_le(stripe.end, hull->start))
        hull->start = stripe.start;
    else if (dim_known_le(hull->end, stripe.start))
        hull->end = stripe.end;
    else
        return false;
    return true;
}

static int compare_patches(const void *left, const void *right) {
    const Patch *a = left, *b = right;
    int64_t distance = dim_usual(a->place.offset) - dim_usual(b->place.offset);
    return distance ? (distance < 0 ? -1 : 1) : a->order - b->order;
}

void merge_patches(Builder *b, Patches *patches) {
    qsort(patches->items, (size_t)patches->count, sizeof(Patch), compare_patches);
    int last = 0;
    for (int i = 1; i < patches->count; i++) {
        Patch *kept = &patches->items[last], *next = &patches->items[i];
        if (!view_equal(view_coalesce(kept->place), view_coalesce(next->place))) {
            patches->items[++last] = *next;
            continue;
        }
        Shape shape = kept->place.shape;
        kept->source = ir_add(b, patch_as(b, kept, shape), patch_as(b, next, shape));
        kept->from = view_whole(shape);
    }
    patches->count = last + 1;
}

Dim tiling_period(Patches patches, Dim total, int64_t *covered) {
    Stripe previous = {.period = stripe_of(patches.items[0].place, total).period};
    VEC_EACH (patch, patches) {
        Stripe stripe = stripe_of(patch->place, total);
        if (!dim_equal(stripe.period, previous.period) || !dim_known_le(previous.end, stripe.start))
            return DIM(0);
        *covered += shape_count_hint(patch->place.shape);
        previous = stripe;
    }
    return previous.period;
}

/* A shape in which stripes are slices along one axis. */
typedef struct {
    Shape shape;
    int axis;
    Dim step; /* the elements after that axis */
} Frame;

static Shape slice_shape(Frame frame, Dim start, Dim end) {
    frame.shape.dims[frame.axis] = dim_div(dim_sub(end, start), frame.step);
    return frame.shape;
}

/* Whether `shape` has an axis along which each patch is a slice, and a single view of its source.
 */
static bool try_frame(Patches patches, Dim total, Dim period, Shape shape, Frame *frame) {
    int axis = 0;
    Dim rows = dim_div(total, period);
    while (axis < shape.rank && dim_divides(shape_count_between(shape, 0, axis + 1), rows, NULL))
        axis++;
    if (axis == shape.rank || !dim_equal(shape_count_between(shape, 0, axis), rows))
        return false;
    *frame = (Frame){shape, axis, shape_count_between(shape, axis + 1, shape.rank)};
    VEC_EACH (patch, patches) {
        Stripe stripe = stripe_of(patch->place, total);
        View unused;
        if (!dim_divides(frame->step, stripe.start, NULL) ||
            !dim_divides(frame->step, stripe.end, NULL) ||
            !view_reshape(patch->from, slice_shape(*frame, stripe.start, stripe.end), &unused))
            return false;
    }
    return dim_divides(frame->step, period, NULL);
}

Value *concatenate_patches(Builder *b, Patches patches, Type type, Dim period) {
    Arena *arena = builder_context(b)->arena;
    Dim total = shape_count(type.shape), filled = {0};
    Frame frame;
    if (!try_frame(patches, total, period, type.shape, &frame) &&
        !try_frame(patches, total, period, patches.items[0].place.shape, &frame))
        frame = (Frame){SHAPE(dim_div(total, period), period), 1, DIM(1)};
    Values parts = {0};
    for (int i = 0; i <= patches.count; i++) {
        Stripe stripe = i < patches.count ? stripe_of(patches.items[i].place, total)
                                          : (Stripe){.start = period};
        if (!dim_equal(stripe.start, filled))
            VEC_PUSH(arena, parts,
                     ir_full(b, (Type){type.dtype, slice_shape(frame, filled, stripe.start)}, 0));
        if (i < patches.count)
            VEC_PUSH(arena, parts,
                     patch_as(b, &patches.items[i], slice_shape(frame, stripe.start, stripe.end)));
        filled = stripe.end;
    }
    return ir_reshape(b, ir_concat(b, parts.count, parts.items, frame.axis), type.shape);
}
