/* What the files that emit a matmul share. `matmul.c` has the loops that call the others. */
#pragma once

#include "codegen/cpu/kernels.h"
#include "codegen/cpu/tile.h"
#include "codegen/cpu/tiling.h"

typedef struct {
    Emitter *e;
    const Kernel *kernel;
    Tiling t;
    Point point;
    Ssa packed, sums, left_copy; /* in scratch */
    Ssa masks;                   /* likewise, where zeros are skipped */
    Affine packed_layout;        /* within a panel */
    Ssa strips_per_line, strip_count;
    /* Of the unit. */
    Range strips, columns;
    /* Of the block of the inner axes. */
    Range depth;
    Ssa resumes, is_last;
    Ssa upcoming[2]; /* the next blocks of `left` and `right`, where they are streams */
    Ssa paces[2];    /* of those */
    Ssa next_right;  /* the same, where it has gaps */
    Ssa shares;      /* of that, which each tile takes; NULL for one */
    /* Of the strip. */
    Ssa strip;  /* within the unit */
    Range span; /* the columns that its tiles, and then the epilogue, take in one go */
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

/* streams.c */
/* Aims the prefetches at the next block of `right`, and the next strip of `left`. */
void start_streams(MatmulEmitter *p);
/* Gives the tile at `corner` its share of them, and moves them on. */
void prefetch_streams(MatmulEmitter *p, const Point *corner, Ssa column, TileCall *call);
/* What the unit's `tile`-th tile fetches of the next block of `right`, where that has gaps. */
void prefetch_right_runs(const MatmulEmitter *p, Ssa tile);

/* sparse.c, for `Tiling.skips_zeros` */
/* Returns its bytes. */
int64_t lay_out_sparse_scratch(MatmulEmitter *p, Ssa scratch);
void emit_sparse_block(MatmulEmitter *p);

/* strip.c */
/* `sums` is where the strip has its first row, in the unit's first column. */
void emit_tiles(MatmulEmitter *p, Range rows, Ssa sums);

/* rounding.c, for `Kernel.rounds_operands` */
void pair_panels(const MatmulEmitter *p);
/* Copies the strip to `left_copy`, which has so many words, and has the call read it there. */
void round_strip(const MatmulEmitter *p, Range strip, TileCall *call);
int64_t rounded_strip_words(const MatmulEmitter *p);
Tile rounded_tile(const MatmulEmitter *p, Tile tile);

/* epilogue.c */
/* What the epilogue will read and write for a tile arrives while the tile is summed. */
void prefetch_epilogue(const MatmulEmitter *p, Point corner, int64_t rows);
void emit_epilogue(MatmulEmitter *p, Range rows, Ssa sums);

static inline Ssa operand_address(const MatmulEmitter *p, const Point *point,
                                  const Access *access) {
    return point_address(point, p->t.dtype, point->params[access->param], &access->index);
}

static inline Ssa moved(const MatmulEmitter *p, Ssa address, Ssa position, int64_t stride) {
    return element_address(p->e, p->t.dtype, address, index_times(p->e, position, stride));
}

static inline void bind_column(const MatmulEmitter *p, Point *point, Ssa column) {
    if (p->t.slab_axis >= 0) {
        Ssa slab = column;
        column = index_take_digit(p->e, &slab, index_of(p->e, p->t.slab_columns));
        point_bind(point, p->t.slab_axis, slab);
    }
    point_bind(point, p->t.column_axis, column);
}

/* Enters a strip of the unit, and returns its number within its line. */
static inline Ssa bind_line(MatmulEmitter *p, Ssa strip) {
    p->strip = index_subtract(p->e, strip, p->strips.begin);
    Ssa in_line = p->t.line_axes ? index_take_digit(p->e, &strip, p->strips_per_line) : strip;
    point_bind_digits(&p->point, p->t.line_axes, &strip);
    return in_line;
}

/* An epilogue keeps subnormal numbers, as the same operations would in any other kernel. */
static inline void set_matmul_flush_mode(const MatmulEmitter *p, bool flushes) {
    if (!p->kernel->may_flush)
        emit_flush_mode(p->e, flushes);
}

/* Where a point stands, from the unit's first column. */
static inline Ssa column_in_unit(const MatmulEmitter *p, const Point *point) {
    Ssa column = point->positions[p->t.column_axis];
    if (p->t.slab_axis >= 0)
        column = index_add(p->e, column,
                           index_times(p->e, point->positions[p->t.slab_axis], p->t.slab_columns));
    return index_subtract(p->e, column, p->columns.begin);
}

/* The part of an axis that these columns and the block of the inner axes have. */
static inline Sweep sweep_in_block(const MatmulEmitter *p, const Point *point, Range columns,
                                   int axis) {
    Sweep sweep = sweep_of(point, axis);
    Ssa width = index_of(p->e, p->t.slab_columns);
    if (axis == p->t.depth_axis)
        sweep.range = p->depth;
    else if (axis == p->t.slab_axis)
        sweep.range = (Range){index_divide(p->e, columns.begin, width),
                              index_divide(p->e, columns.end, width)};
    else if (axis == p->t.column_axis && p->t.slab_axis < 0)
        sweep.range = columns;
    return sweep;
}

/* The first point of the unit and the inner block, in the line that is bound. */
static inline Point block_corner(const MatmulEmitter *p) {
    Point corner = p->point;
    if (p->t.depth_axis < p->kernel->axis_count)
        point_bind(&corner, p->t.depth_axis, p->depth.begin);
    bind_column(p, &corner, p->columns.begin);
    return corner;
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
