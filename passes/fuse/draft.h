/* A kernel while fusion may still change it. */
#pragma once

#include "ir/schedule.h"

/* Merging stops at these, and inlining well before. They keep fusion linear in the graph. */
enum { MOST_EXPRS = 192, MOST_STORES = 20, MOST_PARAMS = 28 };

/* The kinds of arithmetic on floats that a kernel holds, beside a matmul. */
typedef enum { DOES_UPDATE = 1, DOES_SUMS = 2, DOES_OTHER = 4 } Arithmetic;

/* What a kernel depends on, directly or through others. */
typedef enum { FROM_BATCH = 1, FROM_GLOBALS = 2 } Sources;

typedef struct {
    Kernel kernel;         /* its offsets count from the start of each buffer */
    VEC(Buffer *) buffers; /* by parameter */
    Arithmetic arithmetic;
    Sources sources;
    Device device;
    Guard guard;
    Dim symbol; /* as in Launch */
    const Target *target;
    const char *why_unfused; /* as in Launch */
    const Origin *unfused_from;
    bool is_replay;
    /* A copy between devices has no kernel: it writes all of parameter 0, from parameter 1. */
    bool is_copy;
    Dim source_offset; /* in bytes: of what a copy or a KERNEL_SIZE reads */
    int64_t position;  /* launches run in this order */
    int64_t ready;     /* no launch that it depends on has a later position */
} Draft;

/* Both keep the memory that the draft has. */
void draft_clear(Draft *draft);
void draft_assign(Arena *arena, Draft *draft, const Draft *from);

/* Each gives the number of an equal one, if there is one. */
int draft_param(Arena *arena, Draft *draft, Buffer *buffer, DType dtype);
int draft_expr(Arena *arena, Draft *draft, const Expr *expr);

/* An expression or a store of `from`, in terms of `to`. `numbers` maps earlier expressions. */
Expr draft_import_expr(Arena *arena, Draft *to, const Draft *from, const int *numbers, Expr expr);
Store draft_import_store(Arena *arena, Draft *to, const Draft *from, const int *numbers,
                         Store store);

bool expr_has_param(const Expr *expr);
bool access_equal(const Access *a, const Access *b);

void draft_split_axis(Draft *draft, AxisSplit split);
/* New axis i is old axis order[i], or a new one along which nothing varies if that is -1. */
void draft_reorder_axes(Draft *draft, int count, const int *order);

/* Sorts and joins the axes, and works out all that follows from the expressions and stores. */
void draft_tidy(Draft *draft);
/* Drops the expressions and parameters that no store needs. */
void draft_prune(Arena *arena, Draft *draft, Draft *spare);

/* Whether a point could read what another point writes. */
bool draft_races(const Draft *draft);

/*
 * Makes `merged` do the work of `first` and then of `second`, whose loads of what `first` stores
 * become the stored expressions. Gives NULL, or why that is impossible or would be slower.
 */
const char *draft_merge(Arena *arena, const Draft *first, const Draft *second, Draft *merged,
                        Draft *spare);
/* As `draft_merge`, for kernels that have stopped growing; a sum down columns may join its rows. */
const char *draft_merge_sums(Arena *arena, const Draft *first, const Draft *second, Draft *merged,
                             Draft *spare);

/* The step that those two share: adds `second`, which runs over all axes but `excluded`. */
const char *draft_append(Arena *arena, Draft *merged, Draft *second, AxisSet excluded);
/* Why a merged matmul cannot have its epilogue, or NULL. */
const char *epilogue_obstacle(const Draft *merged, bool is_call);
