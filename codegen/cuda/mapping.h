/*
 * How the points of a loop or sequence kernel are dealt to threads. A *row* is a point of the outer
 * axes, and a *column* a point of the inner ones. The shape alone decides, so results repeat.
 */
#pragma once

#include "codegen/cuda/source.h"
#include "codegen/cuda/vectors.h"

enum { BLOCK_THREADS = 256 };

typedef enum {
    TEAM_ALONE,    /* one thread takes a row, in order */
    TEAM_ADJACENT, /* neighbouring threads share a row: for rows that are dense in memory */
    TEAM_SPACED,   /* neighbouring threads take neighbouring rows: for columns that are */
    TEAM_SCANNING, /* a warp walks along a row, 32 columns at a time */
    /* Each lane walks the whole row in order, and makes the updates to its share of the places. */
    TEAM_SCATTERING,
    /* The same where all rows have one index. A warp is one lane of 32 rows, and tests 32 updates
       at once. */
    TEAM_SIFTING,
} Team;

typedef struct {
    const Kernel *kernel; /* the one that was given, or a copy with its axes in another order */
    bool is_member;       /* of a joined kernel, whose blocks have BLOCK_THREADS */
    AxisSet outer, inner;
    Dim row_count, column_count;
    int64_t rows, columns; /* the same at the usual sizes, for which the threads are chosen */
    int64_t piece_rows;    /* that the same threads take in turn: 1 but for AXIS_PIECE */
    Team team;
    int lanes; /* threads for each row */
    Grid grid;
    /* A thread takes `width` neighbours at once along this axis: the last, or the last outer. */
    int width, vector_axis;
    int tail; /* the elements that are left at its end, and go one by one */
    /* For a transposition, a warp takes a patch: so many threads along the last axis. Else 0. */
    int patch_threads;
    Dim patches_across;   /* the last axis */
    int64_t steps;        /* how often a lane does that in a pass, at most */
    int unroll;           /* steps that are written out together, so that their loads overlap */
    bool may_keep;        /* rows are short enough for later passes to find values in registers */
    bool has_int_indices; /* every index fits an int */
} Mapping;

Mapping map_kernel(Arena *arena, const Kernel *kernel, bool is_member);

/* The grid has these, and more to fill its last block. */
Dim threads_needed(const Mapping *m);
/* The neighbours that a thread takes are either rows or columns. The other of these gives 1. */
int rows_in_vector(const Mapping *m);
int columns_in_vector(const Mapping *m);
/* As `starts_vectors` and `partner_along`, for the mapping's axis and width. */
bool access_is_vectorized(const Mapping *m, const Access *access);
int vectorized_partner(const Mapping *m, int number);

bool indices_fit_int(const Kernel *kernel);
bool expr_has_access(const Expr *expr);
