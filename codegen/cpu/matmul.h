/* What the files that emit a matmul share. `matmul.c` has the loops that call the others. */
#pragma once

#include "codegen/cpu/kernels.h"
#include "codegen/cpu/tiling.h"

typedef struct {
    Emitter *e;
    const Kernel *kernel;
    Tiling t;
    Point point;
    Ssa packed, sums, left_copy; /* in scratch */
    Affine packed_layout;        /* within a panel */
    Ssa strips_per_line, strip_count;
    /* Of the unit. */
    Range strips, columns;
    /* Of the block of the inner axes. */
    Range depth;
    Ssa resumes, is_last;
    Ssa upcoming[2]; /* the next blocks of `left` and `right`, where they are streams */
} MatmulEmitter;

/* units.c */
typedef struct {
    Ssa rows, columns;
    Ssa all; /* the units: those two, at each point of the batch axes */
    Ssa tasks;
} Blocks;

CpuKernel plan_matmul_tasks(const Tiling *t);
/* For the sizes and the threads of this launch. Also sets the counts of strips. */
Blocks count_blocks(MatmulEmitter *p, const KernelFrame *frame, CpuKernel plan);

/* packing.c */
void lay_out_panel(MatmulEmitter *p);
/* Copies the unit's panels of `right`, for the block of the inner axes. */
void emit_packing(const MatmulEmitter *p);

/* strip.c */
/* Aims the tiles' prefetches at the next block. */
void start_streams(MatmulEmitter *p);
/* `sums` is where the strip has its first row, in the unit's first column. */
void emit_tiles(MatmulEmitter *p, Range rows, Ssa sums);

/* epilogue.c */
/* What the epilogue will read and write for a tile arrives while the tile is summed. */
void prefetch_epilogue(const MatmulEmitter *p, Point corner, Ssa column);
void emit_epilogue(MatmulEmitter *p, Range rows, Ssa sums);

static inline Ssa operand_address(const MatmulEmitter *p, const Point *point,
                                  const Access *access) {
    return point_address(point, p->t.dtype, point->params[access->param], &access->index);
}

static inline Ssa moved(const MatmulEmitter *p, Ssa address, Ssa position, int64_t stride) {
    return element_address(p->e, p->t.dtype, address, index_times(p->e, position, stride));
}

static inline Dim term_count(const MatmulEmitter *p) {
    return kernel_points(p->kernel, kernel_axes_of(p->kernel, AXIS_INNER));
}

static inline bool may_be_empty(const MatmulEmitter *p) {
    return dim_min(term_count(p)) <= 0;
}

static inline Dim row_stride(const MatmulEmitter *p, const Access *access) {
    return p->t.row_axis < 0 ? DIM(0) : access->index.strides[p->t.row_axis];
}
