/* Walks the axes of a kernel, and evaluates its expressions and stores where the walk stands. */
#pragma once

#include "codegen/cpu/vector.h"

/* A vector covers `count` positions of this axis, in `width` lanes. */
typedef struct {
    int axis; /* -1 for none, with a width of 1 */
    int width, count;
} LaneAxis;

/*
 * Vectors cover up to two axes at once, as the rows and columns of a Block. A value has lanes only
 * for the axes along which it varies. One that is wider than a register is an unrolled loop.
 */
typedef struct {
    LaneAxis major, minor;
} Lanes;

#define NO_LANE_AXIS ((LaneAxis){-1, 1, 1})

int lanes_along(Lanes lanes, int axis);
/* The lanes of a value that varies along `axes`; with strides, if an index is given. */
Block lanes_block(Lanes lanes, AxisSet axes, const Affine *index);
/* The axes along which an access moves, by its index or by its dynamic part. */
AxisSet access_axes(const Kernel *kernel, const Access *access);
/* The store, if any, with which this one fills a run of memory in turns. The two are made as one.
 */
const Store *interleaved_store(const Kernel *kernel, Lanes lanes, const Store *store);

typedef struct {
    Emitter *e;
    const Kernel *kernel;
    const Ssa *params;
    Lanes lanes, full_lanes; /* here, and outside any tail */
    AxisSet bound;           /* the axes that have a position */
    Ssa positions[MAX_AXES]; /* of the first lane */
    int depth;               /* of the sweeps around it */
    /* For each expression. */
    Ssa *values; /* NULL while it is not known here */
    int *depths; /* at which it became known */
    int *use_counts;
    Ssa *accumulators; /* of the folds under way; sweeps carry them */
} Point;

Point point_create(Emitter *e, const Kernel *kernel, const Ssa *params, Lanes lanes);
void point_bind(Point *p, int axis, Ssa position);
/* Binds the axes to the last digits of `*number`, which it removes. The last axis is fastest. */
void point_bind_digits(Point *p, AxisSet axes, Ssa *number);
void point_set(Point *p, int expr, Ssa value);
/* `base`, moved by the index at the first lane's position. Unbound axes count as 0. */
Ssa point_address(const Point *p, DType dtype, Ssa base, const Affine *index);

/* Evaluates those of the `wanted` expressions (all, if NULL) that can be known here and are not. */
void point_evaluate(Point *p, const bool *wanted);
/* A known expression, with lanes for each of `axes`. */
Ssa point_value(const Point *p, int expr, AxisSet axes);
void point_store(const Point *p, const Store *store);

/* Whether a fold's result depends on how its terms are grouped. */
static inline bool fold_rounds(const Expr *expr) {
    return dtype_is_float(expr->dtype) && (expr->fold == FOLD_SUM || expr->fold == FOLD_PRODUCT);
}

/* A fold: before its pass, at each inner point (but for a scan, which is evaluated), and after. */
void point_start_fold(Point *p, int expr);
void point_fold(Point *p, int expr);
void point_finish_fold(Point *p, int expr);

typedef enum { SWEEP_START, SWEEP_WHOLE, SWEEP_TAIL } SweepPhase;

/*
 * A loop along one axis, in steps as wide as its lanes:
 *
 *     for (Sweep sweep = {.axis = axis, .range = range}; sweep_next(p, &sweep);)
 *         emit the body;
 *
 * The body is emitted for the whole steps, and again with fewer lanes if the axis ends on a short
 * one. The range begins on a whole step, and ends on one or with the axis. It may be empty only
 * if the extent varies.
 */
typedef struct {
    int axis;
    Range range;
    SweepPhase phase;
    int width;   /* of the steps under way, if the extent varies */
    Lanes lanes; /* outside it */
    Branch guard;
    Loop loop;
} Sweep;

bool sweep_next(Point *p, Sweep *sweep);
/* The sweep of a whole axis. */
Sweep sweep_of(const Point *p, int axis);
