/* What the passes and the CPU back end agree on for OP_WINOGRAD, which is F(2x2, 3x3). */
#pragma once

#include "ir/type.h"

/* The sides of a tile of outputs, of the taps, and of the pixels under a tile. */
enum { WINOGRAD_TILE = 2, WINOGRAD_WINDOW = 3, WINOGRAD_SPAN = 4 };
/* The numbers in a transformed tile. */
enum { WINOGRAD_PLACES = WINOGRAD_SPAN * WINOGRAD_SPAN };

/* Each row has the signs of one sum. Applied down and across, this transforms a tile's pixels. */
static const int winograd_of_pixels[WINOGRAD_SPAN][WINOGRAD_SPAN] = {
    {1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};

/* Output channels go in slabs of so many, and the last is filled with zeros. */
static inline int64_t winograd_slab(int64_t channels) {
    return channels % 32 ? 16 : 32;
}

static inline Shape winograd_transformed_shape(int64_t in, int64_t out) {
    return SHAPE(ceil_div(out, winograd_slab(out)), WINOGRAD_PLACES, in, winograd_slab(out));
}

static inline Shape winograd_result_shape(Shape image, int64_t out) {
    return SHAPE(image.dims[0], dim_sub(image.dims[1], WINOGRAD_WINDOW - 1),
                 dim_sub(image.dims[2], WINOGRAD_WINDOW - 1), round_up(out, winograd_slab(out)));
}
