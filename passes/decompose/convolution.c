/*
 * The three convolutions as matrix multiplications over overlapping views of a padded,
 * channels-last image. The CPU reads those views in place, so it needs no im2col buffer.
 *
 * In one dimension, an image of [6, c] and 3 taps give windows of [4, 3, c] with strides [c, c, 1].
 * Their matmul with the taps as [3, c, out], over both inner axes, is the result, of [4, out].
 */
#include "passes/decompose/decompose.h"

/* A pixel axis of a matmul's operand: `count` places, `step` pixels apart. */
typedef struct {
    Dim count;
    int64_t step;
} Run;

/* Along one pixel axis, output j and tap t meet pixel `first + j * outputs.step + t * taps.step`.
 */
typedef struct {
    int64_t first;
    Run outputs, taps;
} Walk;

typedef struct {
    int rank; /* the number of pixel axes */
    int64_t groups;
    bool is_thin;
    Walk walks[MAX_WINDOW_RANK];
} Geometry;

/* [n, pixels..., channels], with zeros around the pixels. */
typedef struct {
    Value *value;
    Dim before[MAX_RANK];
} Image;

static View with_axis(View view, Dim count, Dim stride) {
    return view_with_axis(view, view.shape.rank, count, stride);
}

/* The axes from `first` up to `end` go to the back. */
static Value *move_to_back(Builder *b, Value *x, int first, int end) {
    int order[MAX_RANK], rank = x->type.shape.rank, count = end - first;
    for (int i = 0; i < rank; i++)
        order[i] = i < first ? i : i < rank - count ? i + count : first + i - (rank - count);
    return ir_permute(b, x, order);
}

static Value *channels_first(Builder *b, Value *x) {
    return move_to_back(b, x, 1, x->type.shape.rank - 1);
}

static bool is_depthwise(Shape weight, const Window *window) {
    return window->groups > 1 && dim_equal(shape_count_between(weight, 0, 2), window->groups);
}

/* So few channels would leave vectors, or a GPU's tiles, empty. Loops over whole planes do better.
 */
static bool is_thin(const Builder *b, Shape weight, const Window *window) {
    enum { MOST_THIN_GROUPS = 4 };
    if (is_depthwise(weight, window))
        return window->groups <= MOST_THIN_GROUPS;
    return window->groups == 1 && dim_max(shape_count_between(weight, 0, 2)) <=
                                      builder_context(b)->targets[b->device].thin_channel_pairs;
}

static Image padded_image(Builder *b, Value *x, const int64_t *before, const Dim *after,
                          const Geometry *geometry) {
    Image image = {0};
    Dim behind[MAX_RANK] = {0};
    for (int i = 0; i + 2 < x->type.shape.rank; i++) {
        image.before[i + 1] = DIM(MAX(before[i], 0));
        behind[i + 1] = dim_larger(after[i], 0);
    }
    if (geometry->is_thin) {
        Dim plane_before[MAX_RANK] = {0}, plane_behind[MAX_RANK] = {0};
        for (int i = 1; i <= geometry->rank; i++) {
            plane_before[i + 1] = image.before[i];
            plane_behind[i + 1] = behind[i];
        }
        x = geometry->groups > 1 ? ir_unary(b, OP_CONTIGUOUS, x) : x;
        image.value = move_to_back(b, ir_pad(b, x, plane_before, plane_behind, (Scalar){0}), 1, 2);
    } else {
        image.value = ir_pad(b, move_to_back(b, x, 1, 2), image.before, behind, (Scalar){0});
    }
    return image;
}

static Image padded_for_window(Builder *b, Value *x, const Window *window,
                               const Geometry *geometry) {
    Dim after[MAX_WINDOW_RANK];
    for (int i = 0; i < MAX_WINDOW_RANK; i++)
        after[i] = DIM(window->pad_after[i]);
    return padded_image(b, x, window->pad_before, after, geometry);
}

static Image unpadded_image(Builder *b, Value *x, const Geometry *geometry) {
    return padded_for_window(b, x, &(Window){0}, geometry);
}

/* [group, n, outputs..., taps..., channel] */
static View window_view(const Image *image, const Geometry *geometry) {
    View whole = view_whole(image->value->type.shape), view = {0};
    Dim channels = dim_div(whole.shape.dims[geometry->rank + 1], geometry->groups);
    view = with_axis(view, DIM(geometry->groups), channels);
    view = with_axis(view, whole.shape.dims[0], whole.strides[0]);
    for (int i = 0; i < geometry->rank; i++) {
        const Walk *walk = &geometry->walks[i];
        Dim first = dim_add(walk->first, image->before[i + 1]);
        view.offset = dim_add(view.offset, dim_mul(first, whole.strides[i + 1]));
        view =
            with_axis(view, walk->outputs.count, dim_mul(walk->outputs.step, whole.strides[i + 1]));
    }
    for (int i = 0; i < geometry->rank; i++) {
        Run taps = geometry->walks[i].taps;
        view = with_axis(view, taps.count, dim_mul(taps.step, whole.strides[i + 1]));
    }
    return with_axis(view, channels, DIM(1));
}

static Value *windows(Builder *b, const Image *image, const Geometry *geometry) {
    return ir_view(b, image->value, window_view(image, geometry));
}

/* [group, n, pixels..., channel] */
static Value *grouped_pixels(Builder *b, const Image *image, Geometry geometry) {
    for (int i = 0; i < geometry.rank; i++)
        geometry.walks[i] =
            (Walk){.outputs = {geometry.walks[i].outputs.count, 1}, .taps = {DIM(1), 0}};
    Value *x = windows(b, image, &geometry);
    AxisSet taps = ALL_AXES(geometry.rank) << (geometry.rank + 2);
    return ir_reshape(b, x, shape_remove(x->type.shape, taps));
}

/* [group, taps..., in, out], of a weight [out, in, taps...] or of a view of one. */
static Value *grouped_weight(Builder *b, Value *weight, View view, int64_t groups) {
    Dim outs = dim_div(view.shape.dims[0], groups);
    View grouped =
        with_axis((View){.offset = view.offset}, DIM(groups), dim_mul(outs, view.strides[0]));
    for (int i = 2; i < view.shape.rank; i++)
        grouped = with_axis(grouped, view.shape.dims[i], view.strides[i]);
    grouped = with_axis(grouped, view.shape.dims[1], view.strides[1]);
    return ir_view(b, weight, with_axis(grouped, outs, view.strides[0]));
}

/* The same matmul as a sum over [group, column, rows..., inner...]. */
static Value *matmul_by_loops(Builder *b, Value *x, Value *y, int inner_rank) {
    Shape first = x->type.shape, result = matmul_result_shape(first, y->type.shape, 1, inner_rank);
    Dim columns = shape_count(shape_remove(y->type.shape, ALL_AXES(1 + inner_rank)));
    Shape domain = shape_insert(first, 1, columns);
    AxisSet inner = ALL_AXES(inner_rank) << (domain.rank - inner_rank);
    y = move_to_back(b, y, 1, 1 + inner_rank);
    y = ir_reshape(b, y, shape_reduced(domain, ALL_AXES(domain.rank) & ~(inner | ALL_AXES(2))));
    x = ir_reshape(b, x, shape_insert(first, 1, DIM(1)));
    Value *terms = ir_mul(b, ir_broadcast(b, x, domain), ir_broadcast(b, y, domain));
    return ir_reshape(b, move_to_back(b, ir_reduce(b, terms, inner, FOLD_SUM), 1, 2), result);
}

/*
 * A matmul batched over the groups. With one channel in a group there is no matrix to speak of,
 * and a sum of elementwise products lets the groups fill the vectors.
 */
static Value *grouped_matmul(Builder *b, Value *x, Value *y, int inner_rank, bool by_loops) {
    bool has_one_column =
        dim_equal(shape_count(shape_remove(y->type.shape, ALL_AXES(1 + inner_rank))), 1);
    return by_loops || (dim_may_step(x->type.shape.dims[0]) && has_one_column)
               ? matmul_by_loops(b, x, y, inner_rank)
               : ir_matmul(b, x, y, 1, inner_rank);
}

/* From [group, n, pixels..., channel] to [n, pixels..., channels]. */
static Value *join_groups(Builder *b, Value *x) {
    int rank = x->type.shape.rank, order[MAX_RANK];
    for (int i = 0; i < rank; i++)
        order[i] = i < rank - 2 ? i + 1 : i == rank - 2 ? 0 : i;
    Shape joined = shape_remove(x->type.shape, AXIS(0));
    joined.dims[rank - 2] = dim_mul(joined.dims[rank - 2], x->type.shape.dims[0]);
    return ir_reshape(b, ir_permute(b, x, order), joined);
}

static Geometry geometry_of(const Builder *b, const Window *window, Shape weight, Shape result) {
    Geometry geometry = {
        .rank = weight.rank - 2, .groups = window->groups, .is_thin = is_thin(b, weight, window)};
    for (int i = 0; i < geometry.rank; i++)
        geometry.walks[i] = (Walk){-window->pad_before[i],
                                   {result.dims[i + 2], window->stride[i]},
                                   {weight.dims[i + 2], window->dilation[i]}};
    return geometry;
}

static Value *forward(Builder *b, Value *x, Value *weight, const Window *window, Shape result) {
    Geometry geometry = geometry_of(b, window, weight->type.shape, result);
    Image image = padded_for_window(b, x, window, &geometry);
    weight = grouped_weight(b, weight, view_whole(weight->type.shape), window->groups);
    Value *y = grouped_matmul(b, windows(b, &image, &geometry), weight, geometry.rank + 1,
                              geometry.is_thin);
    return channels_first(b, join_groups(b, y));
}

static Value *weight_gradient(Builder *b, Value *grad, Value *x, const Window *window, Shape weight,
                              const Table *padded) {
    Geometry geometry = geometry_of(b, window, weight, grad->type.shape);
    int rank = geometry.rank;
    Image image = padded_for_window(b, x, window, &geometry);
    /* Reading the copy that the image's gradient made saves storing the gradient twice. */
    const Image *shared = table_find(padded, &grad, sizeof grad);
    Image grads = shared ? *shared : unpadded_image(b, grad, &geometry);
    Value *patches = move_to_back(b, windows(b, &image, &geometry), 1, rank + 2);
    Value *sums =
        grouped_matmul(b, patches, grouped_pixels(b, &grads, geometry), rank + 1, geometry.is_thin);
    int order[MAX_RANK] = {0, rank + 2, rank + 1};
    for (int i = 0; i < rank; i++)
        order[i + 3] = i + 1;
    return ir_reshape(b, ir_permute(b, sums, order), weight);
}

/* Where no two windows share a pixel, one matmul gives all of their gradients. Otherwise NULL. */
static Value *spread_over_windows(Builder *b, Value *grad, Value *weight, const Window *window,
                                  Type type) {
    Geometry geometry = geometry_of(b, window, weight->type.shape, grad->type.shape);
    Image image = padded_for_window(b, ir_full(b, type, 0), window, &geometry);
    View places = window_view(&image, &geometry);
    if (!view_is_injective(places))
        return NULL;
    Image grads = unpadded_image(b, grad, &geometry);
    weight = grouped_weight(b, weight, view_whole(weight->type.shape), window->groups);
    weight = move_to_back(b, weight, 1, geometry.rank + 2);
    Value *patches =
        grouped_matmul(b, grouped_pixels(b, &grads, geometry), weight, 1, geometry.is_thin);
    Value *sums = ir_insert(b, ir_full(b, image.value->type, 0), places, patches);
    for (int i = 1; i <= geometry.rank; i++)
        sums = ir_slice(b, sums, i, image.before[i], type.shape.dims[i + 1]);
    return sums;
}

/*
 * The pixels at `phase` modulo the stride are reached by evenly spaced taps alone, so their
 * gradient is a convolution of stride 1 with those taps, reversed. False if no tap reaches them.
 */
static bool walk_phase(const Window *window, int axis, int64_t phase, Dim pixels, Walk *walk,
                       View *weight) {
    int64_t stride = window->stride[axis], dilation = window->dilation[axis], spacing = 1;
    int64_t reach = phase + window->pad_before[axis],
            last = dim_fixed(weight->shape.dims[axis + 2]) - 1;
    while (last >= 0 && (reach - last * dilation) % stride != 0)
        last--;
    if (last < 0 || dim_known_le(pixels, phase))
        return false;
    while (spacing * dilation % stride != 0)
        spacing++;
    *walk = (Walk){(reach - last * dilation) / stride,
                   {dim_ceil_div(dim_sub(pixels, phase), stride), 1},
                   {DIM(last / spacing + 1), spacing * dilation / stride}};
    *weight = view_slice(*weight, axis + 2, DIM(last), walk->taps.count, -spacing);
    return true;
}

static Value *sum_by_phases(Builder *b, Value *grad, Value *weight, const Window *window, Type type,
                            Table *padded) {
    Geometry geometry = {.rank = type.shape.rank - 2,
                         .groups = window->groups,
                         .is_thin = is_thin(b, weight->type.shape, window)};
    int64_t before[MAX_WINDOW_RANK] = {0}, phases = 1;
    Dim after[MAX_WINDOW_RANK] = {0};
    for (int i = 0; i < geometry.rank; i++) {
        int64_t span = window->dilation[i] * (dim_fixed(weight->type.shape.dims[i + 2]) - 1);
        Dim last_pixel = dim_add(type.shape.dims[i + 2], window->pad_before[i] - 1);
        before[i] = (span - window->pad_before[i]) / window->stride[i];
        after[i] = dim_sub(dim_div(last_pixel, window->stride[i]),
                           dim_sub(grad->type.shape.dims[i + 2], 1));
        phases *= window->stride[i];
    }
    Image grads = padded_image(b, grad, before, after, &geometry);
    *table_slot(padded, &grad, sizeof grad) = arena_copy(padded->arena, &grads, sizeof grads);

    Value *sums = ir_full(b, move_to_back(b, ir_full(b, type, 0), 1, 2)->type, 0);
    for (int64_t phase = 0; phase < phases; phase++) {
        View taps = view_whole(weight->type.shape), places = view_whole(sums->type.shape);
        int axis = 0;
        for (int64_t rest = phase; axis < geometry.rank; rest /= window->stride[axis++]) {
            int64_t stride = window->stride[axis];
            Walk *walk = &geometry.walks[axis];
            if (!walk_phase(window, axis, rest % stride, type.shape.dims[axis + 2], walk, &taps))
                break;
            places = view_slice(places, axis + 1, DIM(rest % stride), walk->outputs.count, stride);
        }
        if (axis < geometry.rank)
            continue;
        Value *reversed = grouped_weight(b, weight, taps, window->groups);
        reversed = move_to_back(b, reversed, geometry.rank + 1, geometry.rank + 2);
        Value *part = grouped_matmul(b, windows(b, &grads, &geometry), reversed, geometry.rank + 1,
                                     geometry.is_thin);
        sums = ir_insert(b, sums, places, join_groups(b, part));
    }
    return sums;
}

/* A depthwise convolution has its vectors along the channels, so those must be its weight's fastest
 * axis. */
static Value *weight_for_vectors(Builder *b, Value *weight, const Window *window) {
    Shape shape = weight->type.shape;
    if (!builder_context(b)->targets[b->device].packs_weights || !is_depthwise(shape, window))
        return weight;
    Value *stored = ir_unary(b, OP_CONTIGUOUS, move_to_back(b, weight, 0, 1));
    return move_to_back(b, stored, 0, shape.rank - 1);
}

Value *decompose_convolution(Builder *b, const Value *convolution, Table *padded) {
    Value *x = convolution->args[0], *y = convolution->args[1];
    const Window *window = &convolution->attr.window;
    Type type = convolution->type;
    if (shape_is_empty(x->type.shape) || shape_is_empty(y->type.shape))
        return ir_full(b, type, 0);
    Shape weight = (convolution->op == OP_CONV_WEIGHT_GRAD ? convolution : y)->type.shape;
    Shape result = (convolution->op == OP_CONV ? convolution : x)->type.shape;
    if (suits_winograd(target_of(b->function, convolution), convolution, weight, result))
        return decompose_winograd(b, convolution);
    if (convolution->op == OP_CONV_WEIGHT_GRAD)
        return weight_gradient(b, x, y, window, type.shape, padded);
    y = weight_for_vectors(b, y, window);
    if (convolution->op == OP_CONV)
        return forward(b, x, y, window, type.shape);
    Value *sums = spread_over_windows(b, x, y, window, type);
    return channels_first(b, sums ? sums : sum_by_phases(b, x, y, window, type, padded));
}
