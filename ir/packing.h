/*
 * The form in which inference keeps a weight. The weight is seen as a batch of matrices, each with
 * some columns of `depth` terms. A panel is `width` neighbouring columns, and holds a step of each
 * in turn. With a width of 2, columns a to d, and bf16's step of 2 terms:
 *
 *     a0 a1 b0 b1   a2 a3 b2 b3   ...   c0 c1 d0 d1   c2 c3 d2 d3   ...
 *
 * int8 is stored with 128 added. After all its values come the scales: a bf16 for each block of
 * terms, in panels likewise, with a step of 1.
 */
#pragma once

#include "ir/type.h"

enum { INT8_BLOCK = 32, INT8_OFFSET = 128, INT8_MOST = 127 };

/* The columns of a panel: whole register tiles at every vector width. */
enum { QUANTIZED_PANEL = 32 };

/* The depth has two axes, since a convolution's taps lie within its channels. */
enum { PACKED_BATCH, PACKED_COLUMN, PACKED_TAP, PACKED_CHANNEL, PACKED_AXES };

typedef struct {
    Quantization form;
    View order; /* of the row-major weight, which it covers */
    int64_t width;
    int64_t step; /* the terms that fill a 32-bit word; 1 in a panel of one column */
    int64_t batches, columns, depth;
    int64_t padded_columns, padded_depth; /* with zeros, to whole panels, steps and blocks */
} Packing;

Packing packing_of(Quantization form, View order, int64_t width);
/* Both have a row for each column of each matrix. */
Type packed_values_type(const Packing *packing);
Type packed_scales_type(const Packing *packing);
int64_t packed_bytes(const Packing *packing);
/* The width of float32 panels that divides these columns, or 0 if none does. */
int64_t float_panel_width(int64_t columns);
/* The terms that a column's padded depth is a multiple of, in a panel. */
int64_t packed_depth_grain(Quantization form);
