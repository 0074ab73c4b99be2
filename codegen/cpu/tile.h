/* The one microkernel: a tile of sums that stays in registers while it runs over the inner axes. */
#pragma once

#include "codegen/cpu/vector.h"

/* All rows may fall in one cache set, which has eight ways. */
enum { MAX_TILE_ROWS = 8, MAX_TILE_VECTORS = 8 };

/*
 * How an operand holds its numbers. Unless both are plain, addresses count 32-bit words (dot.h),
 * the sums are float32, and a step covers several terms:
 *
 *   left    right   terms   a row's words                   a column's words
 *   plain   bf16    2       two floats                      one
 *   bf16    bf16    2       one                             one
 *   int8    int8    32      eight, the scale, the start     eight, evenly spread over the step
 *
 * An integer sum begins at the start, which takes back what `dot_int8_offset` adds to it.
 */
typedef enum { FORMAT_PLAIN, FORMAT_BF16, FORMAT_INT8 } TileFormat;
enum {
    INT8_WORDS = INT8_BLOCK / 4,
    INT8_LEFT_SCALE = INT8_WORDS,
    INT8_LEFT_START,
    INT8_LEFT_WORDS
};

typedef struct {
    int64_t extent;
    Dim left_stride, right_stride;
} TileLoop;

/*
 * sums[i][j] = the sum over all loops of left[i] * right[j]. Elements of `left` are broadcast, so
 * any strides do; the columns of `right` and `sums` are adjacent. Equal tiles share one function,
 * so every member is 8 bytes wide and a Tile has no padding.
 */
typedef struct {
    int64_t dtype, rows, columns;
    int64_t left_format, right_format;
    Dim left_row_stride, sums_row_stride;
    int64_t right_vector_stride; /* if the vectors of `right` are not adjacent; else 0 */
    int64_t takes_sizes;         /* a stride varies */
    int64_t may_be_empty;        /* its first extent may be 0 */
    int64_t right_is_padded;     /* to whole vectors */
    int64_t can_resume;
    int64_t copies_left; /* to `TileCall.copy`, with the rows of each step side by side */
    int64_t left_ahead, right_ahead; /* bytes to prefetch past each step's operands, or 0 */
    int64_t paces[2];   /* bytes by which each step moves on a prefetch from `TileCall.upcoming` */
    int64_t takes_pace; /* each call gives the second of those */
    int64_t loop_count;
    TileLoop loops[MAX_AXES]; /* the first extent is 0 if each call gives it */
} Tile;

typedef struct {
    Ssa left, right, sums, copy;
    Ssa scales; /* of an int8 `right`: a bf16 for each column and step; otherwise NULL */
    Ssa upcoming[2];
    Ssa pace; /* or NULL, as the tile has it */
    Ssa first_extent;
    Ssa sizes;   /* or NULL, as the tile has it */
    Ssa resumes; /* a bool: add to what `sums` holds */
} TileCall;

/* The one loop of a tile with these formats, over a panel so wide. Each call gives its extent. */
TileLoop narrow_tile_loop(const Tile *tile, int64_t panel_columns);
Ssa tile_function(Emitter *e, const Tile *tile);
void call_tile(Emitter *e, Ssa function, const TileCall *call);
