/*
 * Wide 3x3 convolutions on the CPU by Winograd's F(2x2, 3x3) (Lavin and Gray, 2016): 16 matmuls
 * for each 2x2 tile of outputs in place of 36. Larger tiles would save more, but lose digits, and
 * would spread a NaN, or a large pixel's rounding error, beyond its window. This one does neither.
 *
 * The result and the image's gradient are each one OP_WINOGRAD, whose transformed tiles never leave
 * the cache. The weight's gradient sums over all tiles, and is made of plain operations.
 */
#include "ir/winograd.h"
#include "passes/decompose/decompose.h"

enum {
    TILE = WINOGRAD_TILE,
    TAPS = WINOGRAD_WINDOW,
    SPAN = WINOGRAD_SPAN,
    /* Below these, the transforms cost more than the matmuls saved. */
    LEAST_CHANNELS = 16,
    LEAST_CHANNELS_IN_MEMORY = 64,
    LEAST_TILES = 16,
};

typedef int Transform[SPAN][SPAN];

static const Transform of_gradients = {{1, 0}, {1, 1}, {1, -1}, {0, -1}};
static const double of_taps[SPAN][TAPS] = {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};

bool suits_winograd(const Target *target, const Value *convolution, Shape weight, Shape result) {
    const Window *window = &convolution->attr.window;
    if (!target->has_winograd || weight.rank != 4 || window->groups != 1 || shape_varies(weight))
        return false;
    int64_t least =
        convolution->op == OP_CONV_WEIGHT_GRAD ? LEAST_CHANNELS_IN_MEMORY : LEAST_CHANNELS;
    for (int i = 0; i < 2; i++)
        if (dim_fixed(weight.dims[i]) < least || !dim_equal(weight.dims[i + 2], TAPS) ||
            window->stride[i] != 1 || window->dilation[i] != 1 ||
            dim_hint(result.dims[i + 2]) < SPAN)
            return false;
    return dim_hint(result.dims[0]) * ceil_div(dim_hint(result.dims[2]), TILE) *
               ceil_div(dim_hint(result.dims[3]), TILE) >=
           LEAST_TILES;
}

/* A sum of the terms, each taken with the sign in `signs`. */
static Value *signed_sum(Builder *b, const int *signs, Value *const *terms) {
    Value *sum = NULL;
    for (int sign = 1; sign >= -1; sign -= 2) {
        for (int i = 0; i < SPAN; i++) {
            if (signs[i] == sign && sum)
                sum = ir_binary(b, sign > 0 ? OP_ADD : OP_SUB, sum, terms[i]);
            else if (signs[i] == sign)
                sum = sign > 0 ? terms[i] : ir_unary(b, OP_NEG, terms[i]);
        }
    }
    return sum;
}

/* From [n, channels, y, x] to [n, y, x, channels], padded for tiles over `span` pixels each way. */
static Value *tiled_image(Builder *b, Value *x, const int64_t *before, Shape result, int span) {
    Dim front[MAX_RANK] = {0}, back[MAX_RANK] = {0};
    for (int i = 0; i < 2; i++) {
        Dim tiles = dim_ceil_div(result.dims[i + 2], TILE);
        front[i + 1] = DIM(before[i]);
        back[i + 1] = dim_sub(dim_add(dim_mul(tiles, TILE), span - TILE - before[i]),
                              x->type.shape.dims[i + 2]);
    }
    return ir_pad(b, ir_permute(b, x, (int[]){0, 2, 3, 1}), front, back, (Scalar){0});
}

/* From such an image to [16, tiles, channels]. */
static Value *transformed_tiles(Builder *b, Value *image, const Transform transform, int span) {
    Shape shape = image->type.shape;
    Dim tiles[2];
    for (int i = 0; i < 2; i++)
        tiles[i] = dim_div(dim_add(shape.dims[i + 1], TILE - span), TILE);
    Value *halfway[SPAN][SPAN] = {0}, *parts[SPAN * SPAN];
    for (int column = 0; column < span; column++) {
        Value *pixels[SPAN] = {0};
        View view = view_slice(view_whole(image->type.shape), 2, DIM(column), tiles[1], TILE);
        for (int row = 0; row < span; row++)
            pixels[row] = ir_view(b, image, view_slice(view, 1, DIM(row), tiles[0], TILE));
        for (int row = 0; row < SPAN; row++)
            halfway[row][column] = signed_sum(b, transform[row], pixels);
    }
    for (int i = 0; i < SPAN * SPAN; i++)
        parts[i] = signed_sum(b, transform[i % SPAN], halfway[i / SPAN]);
    Shape flat =
        SHAPE(SPAN * SPAN, dim_mul(shape.dims[0], dim_mul(tiles[0], tiles[1])), shape.dims[3]);
    return ir_reshape(b, ir_concat(b, SPAN * SPAN, parts, 0), flat);
}

/* [16, 9]: takes a 3x3 kernel to its transformed tile. */
static Value *tap_matrix(Builder *b, DType dtype) {
    Type type = {dtype, SHAPE(SPAN * SPAN, TAPS * TAPS)};
    void *data = arena_alloc(builder_context(b)->arena, (size_t)type_bytes(type));
    for (int i = 0; i < SPAN * SPAN; i++)
        for (int j = 0; j < TAPS * TAPS; j++)
            scalar_write(
                dtype, data, i * TAPS * TAPS + j,
                (Scalar){.real = of_taps[i / SPAN][j / TAPS] * of_taps[i % SPAN][j % TAPS]});
    return ir_literal(b, type, data);
}

/* From [3, 3, in, out] to [slabs, 16, in, slab]. */
static Value *transformed_taps(Builder *b, Value *taps) {
    int64_t in = dim_fixed(taps->type.shape.dims[2]), out = dim_fixed(taps->type.shape.dims[3]);
    Shape shape = winograd_transformed_shape(in, out);
    Dim slabs = shape.dims[0], slab = shape.dims[3], after[MAX_RANK] = {0};
    after[3] = dim_sub(dim_mul(slabs, slab), out);
    taps = ir_pad(b, taps, (Dim[MAX_RANK]){0}, after, (Scalar){0});
    taps = ir_permute(b, ir_reshape(b, taps, SHAPE(TAPS, TAPS, in, slabs, slab)),
                      (int[]){3, 0, 1, 2, 4});
    Value *matrix =
        ir_reshape(b, tap_matrix(b, taps->type.dtype), SHAPE(1, SPAN * SPAN, TAPS, TAPS));
    return ir_matmul(b, ir_broadcast(b, matrix, SHAPE(slabs, SPAN * SPAN, TAPS, TAPS)), taps, 1, 2);
}

/* `taps` views the weight as [y, x, in, out]. */
static Value *convolve(Builder *b, Value *x, const int64_t *before, Value *weight, View taps,
                       Shape result) {
    Value *image = tiled_image(b, x, before, result, SPAN);
    weight = ir_view(b, weight, taps);
    Type whole = {x->type.dtype,
                  winograd_result_shape(image->type.shape, dim_fixed(result.dims[1]))};
    Value *outputs = ir_value(b, OP_WINOGRAD, whole, (Attributes){0}, 3,
                              (Value *[]){image, weight, transformed_taps(b, weight)});
    View wanted = view_permute(view_whole(whole.shape), (int[]){0, 3, 1, 2});
    wanted.shape = result;
    return ir_view(b, outputs, wanted);
}

static Value *weight_gradient(Builder *b, Value *grad, Value *x, const Window *window,
                              Shape weight) {
    Shape result = grad->type.shape;
    Value *tiles = transformed_tiles(b, tiled_image(b, x, window->pad_before, result, SPAN),
                                     winograd_of_pixels, SPAN);
    Value *grads = transformed_tiles(b, tiled_image(b, grad, (int64_t[]){0, 0}, result, TILE),
                                     of_gradients, TILE);
    Value *sums = ir_matmul(b, ir_permute(b, grads, (int[]){0, 2, 1}), tiles, 1, 1);
    Value *taps =
        ir_matmul(b, ir_permute(b, sums, (int[]){1, 2, 0}), tap_matrix(b, x->type.dtype), 0, 1);
    return ir_reshape(b, taps, weight);
}

Value *decompose_winograd(Builder *b, const Value *convolution) {
    Value *x = convolution->args[0], *y = convolution->args[1];
    const Window *window = &convolution->attr.window;
    Shape shape = convolution->type.shape;
    if (convolution->op == OP_CONV_WEIGHT_GRAD)
        return weight_gradient(b, x, y, window, shape);
    View taps = view_whole(y->type.shape);
    if (convolution->op == OP_CONV)
        return convolve(b, x, window->pad_before, y, view_permute(taps, (int[]){2, 3, 1, 0}),
                        shape);
    int64_t before[2];
    for (int i = 0; i < 2; i++) {
        before[i] = TAPS - 1 - window->pad_before[i];
        taps = view_slice(taps, i + 2, DIM(TAPS - 1), DIM(TAPS), -1);
    }
    return convolve(b, x, before, y, view_permute(taps, (int[]){2, 3, 0, 1}), shape);
}
