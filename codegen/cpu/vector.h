/* Moves data between memory and vectors, and between the lanes of vectors. */
#pragma once

#include "codegen/cpu/emit.h"

/* Shuffles are cheapest within groups of this many bytes, on every target. */
enum { GROUP_BYTES = 16 };

/*
 * `count` elements that lie `stride` apart, in the first of `width` lanes. The width is a power of
 * two. The other lanes hold any number, and touch no memory.
 */
typedef struct {
    int width, count;
    Dim stride;
} Run;

/* A vector seen as a small matrix: lane `i * minor.width + j` is in row i and column j. */
typedef struct {
    Run major, minor;
} Block;

#define SINGLE_RUN ((Run){1, 1, {0}})
#define DENSE_RUN(width, count) ((Run){width, count, {1}})

static inline int block_lanes(Block block) {
    return block.major.width * block.minor.width;
}

/* Lane i of the result is lane `picks[i]` of `a` followed by `b`; `b` is zeros when NULL. */
Ssa shuffle(Emitter *e, Ssa a, Ssa b, const int *picks, int count);
Ssa take_lanes(Emitter *e, Ssa vector, int first, int count);
/* Joins a power of two of equally wide parts, and overwrites the array. */
Ssa concatenate(Emitter *e, Ssa *parts, int count);
/* Repeats the one row or the one column of `value`, which has `rows` rows, to fill the block. */
Ssa broadcast(Emitter *e, Ssa value, int rows, Block block);

Ssa load_run(Emitter *e, DType dtype, Ssa address, Run run);
void store_run(Emitter *e, DType dtype, Ssa address, Run run, Ssa value);
Ssa load_block(Emitter *e, DType dtype, Ssa address, Block block);
void store_block(Emitter *e, DType dtype, Ssa address, Block block, Ssa value);

/* As above, with each element moved by its own lane of the i64 `offsets`. */
Ssa gather_block(Emitter *e, DType dtype, Ssa address, Block block, Ssa offsets);
void scatter_block(Emitter *e, DType dtype, Ssa address, Block block, Ssa offsets, Ssa value);

/* Asks for its cache lines. The widths do not matter. */
void prefetch_block(Emitter *e, DType dtype, Ssa address, Block block, Intent intent);

/* About how many instructions `load_block` and `store_block` take. */
double load_cost(const CpuTarget *target, DType dtype, Block block);
double store_cost(const CpuTarget *target, DType dtype, Block block);
