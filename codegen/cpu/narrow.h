/* Copies the rows of a matmul's `left` into scratch, in the format that a narrow tile reads. */
#pragma once

#include "codegen/cpu/point.h"
#include "codegen/cpu/tile.h"

typedef struct {
    TileFormat format;
    bool rounds; /* to bf16, though the format is plain */
    const Access *access;
    AxisSet axes; /* the inner axes that a row covers */
    Affine order; /* the place of each of their points among the row's terms */
    int64_t most_terms;
    int part_grain; /* a power of two, at whose multiples `NarrowCopy.part` begins */
} NarrowRows;

/* How far apart the copies of two rows lie, in words. */
int64_t narrow_row_words(const NarrowRows *rows);
/* The scratch that `copy_narrow_row` needs beside them, likewise. */
int64_t narrow_spare_words(const NarrowRows *rows);

typedef struct {
    Ssa to, spare;
    Ssa terms;         /* their count; zeros follow them, up to a whole step of the tile */
    const Range *part; /* of the first of the axes, or NULL for all of it */
} NarrowCopy;

/* The row where `point` stands. */
void copy_narrow_row(const Point *point, const NarrowRows *rows, NarrowCopy copy);
