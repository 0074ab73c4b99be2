/*
 * The pieces into which a sum down columns is cut so that another kernel can make it, saving a pass
 * over memory. passes/split.c cuts them, and passes/fuse/pieces.c merges the kernels.
 */
#pragma once

#include "passes/layout.h"

/* Whether a generated matmul's tile, whose height is a power of two, can be one piece of rows. */
bool piece_suits_tile(int64_t rows, DType operands, const Target *target);
/* Whether a loop over rows, which takes a piece's rows in turn, can keep `sums` for each column. */
bool pieces_suit_loop(int64_t pieces, int64_t columns, int64_t sums);

/* By the id of a reduction: how many pieces would let it merge so, or 0. */
int64_t *choose_merged_pieces(Arena *arena, const Function *function, const Layout *layouts);

/* Whether mlower makes the matmul's kernel, as it does for windows that are no matrix. */
bool is_generated_matmul(const Value *matmul, const Target *target);
