/* Tries each pair of axes at each width, and counts the instructions that a launch would run. */
#include "codegen/cpu/lanes.h"

#include <math.h>
#include <stdlib.h>

/* All in instructions, of which a core gets through about this many in a cycle. */
#define INSTRUCTIONS_PER_CYCLE 2.5
enum {
    FOLD_LATENCY = 10,
    LONG_CHAIN = 8, /* the least cost of an operation that waits on itself */
    LOOP_STEP = 2,
    LOOP_ENTRY = 6,
    VARYING_TAIL_STEPS = 3,
    LINE_FROM_L2 = 3,
    LINE_FROM_L3 = 6,
    CACHE_JUMP = 8,   /* going to a line that no prefetcher expects */
    MEMORY_JUMP = 60, /* and to one that is in no cache */
    CODE_WEIGHT = 12, /* each instruction is also compiled, and fetched from a cold cache */
};

/* Rows this far apart compete for prefetchers, and often for cache sets. */
enum { PAGE_BYTES = 4096, MOST_LANES_IN_A_SET = 4 };
/* Each lane's dynamic index takes a general register, and more than these are spilled. */
enum { MOST_INDICES = 8 };

typedef struct {
    const CpuTarget *target;
    const Kernel *kernel;
    AxisSet inner;
    Lanes lanes;
    double runs[MAX_AXES + 1]; /* of the body of the first i loops */
    double executed, innermost, code;
} Tally;

static double registers_for(const CpuTarget *target, DType dtype, Block block) {
    return (double)ceil_div(block_lanes(block),
                            native_lanes(target, dtype == DT_BOOL ? DT_I32 : dtype));
}

double expr_cost(const CpuTarget *target, const Expr *expr, Lanes lanes) {
    Block block = lanes_block(lanes, expr->axes, &expr->access.index);
    double registers = registers_for(target, expr->dtype, block);
    switch (expr->kind) {
    case EXPR_CONSTANT: return 0;
    case EXPR_INDEX: return 2 * registers;
    case EXPR_LOAD: return load_cost(target, expr->dtype, block);
    case EXPR_ELEMENTWISE: return op_info(expr->op)->cost * registers;
    case EXPR_CHECK: return 5 * registers;
    case EXPR_REDUCE:
    case EXPR_PIECE_REDUCE:
    case EXPR_SCAN:
    case EXPR_MATMUL: break;
    }
    return op_info(fold_op(expr->fold))->cost * registers;
}

/* Counts time that is spent in the innermost loop among those of `axes`. */
static void count_time(Tally *t, AxisSet axes, double instructions) {
    int depth = axes ? 32 - __builtin_clz(axes) : 0;
    if (depth == t->kernel->axis_count)
        t->innermost += instructions;
    else
        t->executed += instructions * t->runs[depth];
}

static void count(Tally *t, AxisSet axes, double instructions) {
    count_time(t, axes, instructions);
    t->code += instructions;
}

static double access_cost(const Tally *t, const Access *access, Block block, bool is_store) {
    DType dtype = t->kernel->params.items[access->param].dtype;
    if (access->dynamic >= 0) {
        Block index = lanes_block(t->lanes, t->kernel->exprs.items[access->dynamic].axes, NULL);
        if (index.minor.width > 1)
            return (block_lanes(index) > MOST_INDICES ? 6.0 : 4.0) * block.major.count *
                   block.minor.count;
        if (index.major.width > 1)
            block.major.stride = DIM(INT32_MAX); /* its rows are anywhere */
    }
    return (is_store ? store_cost : load_cost)(t->target, dtype, block);
}

/* A dynamic index that picks elements of a row comes back to the same few lines. */
static bool stays_in_a_row(const Tally *t, const Access *access, int size) {
    for (int axis = 0; dim_equal(access->step, 1) && axis < t->kernel->axis_count; axis++) {
        int64_t row_bytes = dim_hint(access->index.strides[axis]) * size;
        if (row_bytes > 0 && row_bytes <= t->target->l2_bytes)
            return true;
    }
    return false;
}

/* Whether all rows but one are those of the step before, as in a convolution's or a pool's window.
 */
static bool slides(const Tally *t, const Access *access, Block block) {
    int last = t->kernel->axis_count - 1;
    return t->lanes.major.axis != last &&
           dim_equal(block.major.stride, access->index.strides[last]);
}

/* The wait for the cache lines of one step. */
static double traffic_cost(const Tally *t, const Access *access, Block block) {
    int size = dtype_bytes(t->kernel->params.items[access->param].dtype);
    int64_t bytes = kernel_points_hint(t->kernel, access_axes(t->kernel, access)) * size;
    if (bytes <= t->target->l1_bytes)
        return 0;
    if (slides(t, access, block) && block.minor.count * size >= CACHE_LINE_BYTES)
        block.major = SINGLE_RUN;
    double lines = (double)(block.major.count * block.minor.count * size) / CACHE_LINE_BYTES;
    double cost = lines * (bytes > t->target->l2_bytes ? LINE_FROM_L3 : LINE_FROM_L2);
    int64_t row_gap = (llabs(dim_hint(block.major.stride)) - block.minor.count) * size;
    int64_t step_gap =
        (llabs(dim_hint(access->index.strides[t->kernel->axis_count - 1])) - block.minor.count) *
        size;
    int streams = row_gap >= CACHE_LINE_BYTES ? block.major.count : 1;
    if (step_gap >= CACHE_LINE_BYTES)
        cost += CACHE_JUMP * streams;
    if (access->dynamic >= 0 && is_beyond_caches(t->target, bytes) &&
        !stays_in_a_row(t, access, size))
        cost += MEMORY_JUMP * block.major.count;
    /* Lanes whole pages apart share a set of the cache, and evict each other between steps. */
    int64_t lane_gap = llabs(dim_hint(block.minor.stride)) * size;
    if (lane_gap && lane_gap % (PAGE_BYTES / 2) == 0 && block.minor.count > MOST_LANES_IN_A_SET)
        cost += CACHE_JUMP * block.minor.count;
    return cost + (row_gap >= PAGE_BYTES ? streams : 0);
}

static void count_access(Tally *t, const Access *access, int times, bool is_store) {
    AxisSet axes = access_axes(t->kernel, access);
    Block block = lanes_block(t->lanes, axes, &access->index);
    count(t, axes, times * access_cost(t, access, block, is_store));
    count_time(t, axes, traffic_cost(t, access, block));
}

static void count_store(Tally *t, const Store *store) {
    Access access = store->access;
    if (interleaved_store(t->kernel, t->lanes, store))
        access.index.strides[t->lanes.minor.axis] = DIM(1);
    count_access(t, &access, 1, true);
}

static void count_fold(Tally *t, const Expr *expr) {
    Expr step = *expr;
    step.axes |= t->inner;
    double cost = expr_cost(t->target, &step, t->lanes);
    count(t, step.axes, cost);
    int folded = block_lanes(lanes_block(t->lanes, t->inner, NULL));
    if (folded == 1)
        return;
    if (expr->kind == EXPR_SCAN) {
        count(t, step.axes, 3 * cost * log2(folded));
        return;
    }
    AxisSet outer = ALL_AXES(t->kernel->axis_count) & ~t->inner;
    count(t, outer, 3 * cost + 2 * log2(folded));
    count_time(t, outer, 3 * log2(folded));
}

/* A maths function is one long chain, and waits on itself unless others are interleaved. */
static void count_stalls(Tally *t, const Expr *expr) {
    if (expr->kind != EXPR_ELEMENTWISE || op_info(expr->op)->cost < LONG_CHAIN)
        return;
    double chains = registers_for(t->target, expr->dtype, lanes_block(t->lanes, expr->axes, NULL));
    count_time(t, expr->axes, op_info(expr->op)->cost * MAX(0, 1.6 - 0.4 * chains));
}

static void count_expr(Tally *t, const Expr *expr) {
    if (expr_is_fold(expr)) {
        count_fold(t, expr);
    } else if (expr->kind == EXPR_LOAD) {
        int passes = expr->axes & t->inner ? MAX(1, t->kernel->pass_count) : 1;
        count_access(t, &expr->access, passes, false);
    } else {
        count(t, expr->axes, expr_cost(t->target, expr, t->lanes));
        count_stalls(t, expr);
    }
}

/* Fills `runs`, and returns how many copies of the body the tails make. */
static int count_steps(Tally *t) {
    int copies = 1;
    t->runs[0] = 1;
    for (int axis = 0; axis < t->kernel->axis_count; axis++) {
        Dim extent = t->kernel->axes[axis].extent;
        int width = lanes_along(t->lanes, axis);
        int64_t whole = dim_hint(extent) / width, rest = dim_hint(extent) % width;
        double tail = rest ? MAX(0.6, (double)power_of_two_above(rest) / width) : 0;
        if (dim_varies(extent) && dim_alignment(extent, width) < width) {
            /* Half a step is left on average, and taken in a few narrow ones. */
            tail = (double)rest / width + MIN(width - 1, VARYING_TAIL_STEPS) * 0.5;
            copies *= 3;
        } else {
            copies *= whole && rest ? 2 : 1;
        }
        t->runs[axis + 1] = t->runs[axis] * ((double)whole + tail);
        if (whole > 1)
            t->executed += LOOP_ENTRY * t->runs[axis] + LOOP_STEP * t->runs[axis + 1];
    }
    return copies;
}

typedef struct {
    LaneChoice choice;
    double score;
} Candidate;

static void consider(Candidate *best, const CpuTarget *target, const Kernel *kernel, Lanes lanes) {
    Tally t = {target, kernel, kernel_axes_of(kernel, AXIS_INNER), .lanes = lanes};
    int copies = count_steps(&t);
    VEC_EACH (expr, kernel->exprs)
        count_expr(&t, expr);
    VEC_EACH (store, kernel->stores)
        count_store(&t, store);
    double latency = t.inner ? FOLD_LATENCY * MAX(1, kernel->pass_count) : 0;
    double executed = t.executed + MAX(t.innermost, latency) * t.runs[kernel->axis_count];
    /* Lanes along outer axes leave fewer steps to share among threads. */
    double outer_steps = t.runs[kernel->axis_count - __builtin_popcount(t.inner)];
    double score = executed * (1 + 0.5 / outer_steps) * (lanes.major.axis < 0 ? 1 : 1.15) +
                   CODE_WEIGHT * t.code * copies;
    if (score < best->score)
        *best = (Candidate){{lanes, executed / INSTRUCTIONS_PER_CYCLE}, score};
}

/* Lanes run at once, so they cannot lie along an axis whose order matters. */
static AxisSet unordered_axes(const Kernel *kernel) {
    bool is_ordered = kernel->kind == KERNEL_SEQUENCE;
    VEC_EACH (store, kernel->stores)
        is_ordered |= store->fold != FOLD_REPLACE;
    return ALL_AXES(kernel->axis_count) & ~(is_ordered ? kernel_axes_of(kernel, AXIS_INNER) : 0);
}

/* But a scan that rounds nothing can take a run of its last axis at once. */
static bool scans_in_lanes(const Kernel *kernel) {
    VEC_EACH (store, kernel->stores)
        if (store->fold != FOLD_REPLACE || store->access.dynamic >= 0)
            return false;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_SCAN && fold_rounds(expr))
            return false;
    return true;
}

/* The lanes of one register: those of 32-bit numbers, unless all that varies is wider. */
static int register_lanes(const CpuTarget *target, const Kernel *kernel) {
    VEC_EACH (expr, kernel->exprs)
        if (expr->axes && dtype_bytes(expr->dtype) < 8 && expr->dtype != DT_BOOL)
            return native_lanes(target, DT_F32);
    return native_lanes(target, DT_F64);
}

/* The most lanes for which 64-bit accumulators leave half of the registers free. */
static int widest_fold(const CpuTarget *target, const Kernel *kernel) {
    VEC_EACH (expr, kernel->exprs)
        if (expr_is_fold(expr) && dtype_bytes(expr->dtype) == 8)
            return native_lanes(target, DT_F64) * target->vector_registers / 2;
    return MAX_LANES;
}

int unroll_limit(const CpuTarget *target, const Kernel *kernel, int axis) {
    Lanes scalar = {NO_LANE_AXIS, NO_LANE_AXIS};
    double body = 1;
    int folds = 1;
    VEC_EACH (expr, kernel->exprs) {
        double share = expr->axes & AXIS(axis) ? 1 : expr->axes ? 0.5 : 0;
        body += share * expr_cost(target, expr, scalar);
        folds += expr_is_fold(expr) && expr->passes <= 1;
    }
    int limit = body <= 12 ? 8 : body <= 48 ? 4 : body <= 160 ? 2 : 1;
    return MAX(1, MIN(limit, target->vector_registers / folds));
}

static LaneAxis lane_axis(const Kernel *kernel, int axis, int width) {
    Dim extent = kernel->axes[axis].extent;
    return (LaneAxis){axis, width, dim_varies(extent) ? width : (int)MIN(width, dim_fixed(extent))};
}

/* Each width is worth trying until one covers the axis. */
static bool is_useful_width(const Kernel *kernel, int axis, int width, int limit) {
    return width <= limit && width / 2 < dim_max(kernel->axes[axis].extent);
}

LaneChoice choose_lanes(const CpuTarget *target, const Kernel *kernel) {
    Candidate best = {{{NO_LANE_AXIS, NO_LANE_AXIS}, 1}, INFINITY};
    if (kernel->axis_count == 0)
        return best.choice;
    consider(&best, target, kernel, best.choice.lanes);
    AxisSet axes = unordered_axes(kernel);
    int native = register_lanes(target, kernel),
        limit = native * unroll_limit(target, kernel, kernel->axis_count - 1);
    limit = MIN(limit, widest_fold(target, kernel));
    for (int minor = kernel->axis_count - 1; minor >= 0; minor--) {
        if (!(axes & AXIS(minor)) && !(minor == kernel->axis_count - 1 && scans_in_lanes(kernel)))
            continue;
        for (int width = 2; is_useful_width(kernel, minor, width, limit); width *= 2) {
            Lanes lanes = {NO_LANE_AXIS, lane_axis(kernel, minor, width)};
            consider(&best, target, kernel, lanes);
            for (int major = kernel->axis_count - 1; major >= 0; major--) {
                if (major == minor || !(axes & AXIS(major)))
                    continue;
                int most = MIN(native, limit / width);
                for (int rows = 2; is_useful_width(kernel, major, rows, most); rows *= 2) {
                    lanes.major = lane_axis(kernel, major, rows);
                    consider(&best, target, kernel, lanes);
                }
            }
        }
    }
    return best.choice;
}
