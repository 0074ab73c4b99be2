/*
 * The order in which a value's axes lie in memory, should it be stored. Values follow their
 * operands, so a network stays channels-last from one convolution to the next.
 */
#pragma once

#include "ir/graph.h"

typedef enum { LAYOUT_FREE, LAYOUT_OF_MEMORY, LAYOUT_OF_MATMUL } LayoutStrength;

typedef struct {
    uint8_t order[MAX_RANK]; /* the axes, slowest first */
    uint8_t strength;        /* among an operation's operands the strongest wins */
} Layout;

/* By value id. */
Layout *choose_layouts(Arena *arena, const Function *function);

/* Row-major, except that `axis` is the fastest. */
Layout layout_with_fastest(int rank, int axis);
/* Where each element lies in a dense buffer. */
View layout_view(Layout layout, Shape shape);
/* Attention's results have their heads side by side, as the next matmul wants them. */
Layout attention_layout(void);
