/*
 * Emits a kernel as a nest of loops: the outer axes, cut into tasks, and within them a nest over
 * the inner axes for each pass. Each expression stands in the outermost loop that can know it.
 */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/lanes.h"

#include <math.h>

enum {
    /* Instructions for each register, above which a later pass reloads a value from scratch. */
    MIN_KEPT_COST = 12,
    /* A float sum adds at most about this many terms to a lane before it starts a fresh one. */
    MAX_CHAIN = 512,
};

typedef struct {
    bool *wanted;   /* for each expression: the pass evaluates it */
    bool *reloaded; /* or reads it from scratch */
} RowPass;

typedef struct {
    Emitter *e;
    const Kernel *kernel;
    Point point;
    AxisSet inner;
    int first_inner, pass_count;
    RowPass *passes;

    Ssa scratch;
    int64_t scratch_bytes;
    Affine kept_layout; /* of one expression's values in scratch */
    int64_t kept_elements;
    int *kept_in;          /* for each expression: the pass that writes it to scratch, or -1 */
    int64_t *kept_offsets; /* in bytes */

    int chain_axis; /* the inner axis at which long sums start afresh, or -1 */
    int64_t chain_length;
} Nest;

/* At the most. */
static int64_t steps_along(const Nest *n, int axis) {
    return ceil_div(dim_max(n->kernel->axes[axis].extent), lanes_along(n->point.full_lanes, axis));
}

static bool is_folded_in(const Expr *expr, int pass) {
    return expr_is_fold(expr) && pass == (expr->kind == EXPR_REDUCE ? expr->passes - 1 : 0);
}

/* A parameter that is read is written in the last pass, so that all see its old contents. */
static int pass_of_store(const Nest *n, const Store *store) {
    if (n->kernel->kind == KERNEL_MATMUL || store->pass >= n->pass_count)
        return n->pass_count;
    return n->kernel->params.items[store->access.param].is_read ? n->pass_count - 1 : store->pass;
}

static void want_operands(const Expr *expr, bool *wanted) {
    for (int i = 0; i < expr->arg_count; i++)
        wanted[expr->args[i]] = true;
    if (expr->kind == EXPR_LOAD && expr->access.dynamic >= 0)
        wanted[expr->access.dynamic] = true;
}

static void want_results(const Nest *n, int pass, bool *wanted) {
    for (int i = 0; i < n->kernel->exprs.count; i++) {
        const Expr *expr = &n->kernel->exprs.items[i];
        if (is_folded_in(expr, pass))
            want_operands(expr, wanted);
        wanted[i] |= expr->kind == EXPR_CHECK && expr->passes == pass;
    }
    VEC_EACH (store, n->kernel->stores) {
        if (pass_of_store(n, store) != pass)
            continue;
        wanted[store->value] = true;
        if (store->access.dynamic >= 0)
            wanted[store->access.dynamic] = true;
    }
}

/* For each expression, the instructions that it takes to evaluate it again in another pass. */
static double *repeat_costs(const Nest *n) {
    double *costs = NEW_ARRAY(n->e->arena, double, n->kernel->exprs.count);
    for (int i = 0; i < n->kernel->exprs.count; i++) {
        const Expr *expr = &n->kernel->exprs.items[i];
        if (!(expr->axes & n->inner))
            continue;
        costs[i] = expr_cost(n->e->target, expr, n->point.lanes);
        for (int arg = 0; arg < expr->arg_count; arg++)
            costs[i] += costs[expr->args[arg]];
    }
    return costs;
}

/* Dense over the inner axes and the lanes, with room for a whole vector at each tail. */
static void lay_out_kept_values(Nest *n) {
    Lanes lanes = n->point.lanes;
    n->kept_elements = 1;
    for (int i = n->kernel->axis_count; i >= 0; i--) {
        int axis = i == n->kernel->axis_count ? lanes.minor.axis : i;
        if (axis < 0 || !dim_equal(n->kept_layout.strides[axis], 0))
            continue;
        n->kept_layout.strides[axis] = DIM(n->kept_elements);
        n->kept_elements *=
            lanes_along(lanes, axis) * (n->inner & AXIS(axis) ? steps_along(n, axis) : 1);
    }
}

/* Finds room in scratch for an expression that `pass` has evaluated, if it is worth the room. */
static bool try_to_keep(Nest *n, int index, int pass, double cost) {
    const Expr *expr = &n->kernel->exprs.items[index];
    if (n->kept_in[index] >= 0)
        return true;
    int lanes = block_lanes(lanes_block(n->point.lanes, expr->axes, NULL));
    int64_t registers = ceil_div(lanes, native_lanes(n->e->target, DT_F32));
    int64_t bytes = round_up(n->kept_elements * dtype_bytes(expr->dtype), CACHE_LINE_BYTES);
    if ((expr->axes & n->inner) != n->inner || cost < (double)(MIN_KEPT_COST * registers) ||
        n->scratch_bytes + bytes > n->e->target->l2_bytes)
        return false;
    n->kept_in[index] = pass;
    n->kept_offsets[index] = n->scratch_bytes;
    n->scratch_bytes += bytes;
    return true;
}

static void plan_passes(Nest *n) {
    Arena *arena = n->e->arena;
    int count = n->kernel->exprs.count;
    const double *costs = repeat_costs(n);
    int *evaluated_in = NEW_ARRAY(arena, int, count);
    n->kept_in = NEW_ARRAY(arena, int, count);
    n->kept_offsets = NEW_ARRAY(arena, int64_t, count);
    for (int i = 0; i < count; i++)
        evaluated_in[i] = n->kept_in[i] = -1;
    lay_out_kept_values(n);
    n->passes = NEW_ARRAY(arena, RowPass, n->pass_count);
    for (int index = 0; index < n->pass_count; index++) {
        RowPass *pass = &n->passes[index];
        *pass = (RowPass){NEW_ARRAY(arena, bool, count), NEW_ARRAY(arena, bool, count)};
        want_results(n, index, pass->wanted);
        for (int i = count - 1; i >= 0; i--) {
            const Expr *expr = &n->kernel->exprs.items[i];
            if (!pass->wanted[i] || !(expr->axes & n->inner))
                continue;
            pass->reloaded[i] =
                evaluated_in[i] >= 0 && try_to_keep(n, i, evaluated_in[i], costs[i]);
            pass->wanted[i] = !pass->reloaded[i];
            if (pass->wanted[i]) {
                evaluated_in[i] = index;
                want_operands(expr, pass->wanted);
            }
        }
    }
}

/* Two levels of sums, each about the square root of the whole, keep rounding errors small. */
static void plan_chains(Nest *n) {
    n->chain_axis = -1;
    int64_t total = 1, below = 1;
    for (int axis = n->first_inner; axis < n->kernel->axis_count; axis++)
        total *= steps_along(n, axis);
    if (total <= MAX_CHAIN || n->kernel->kind == KERNEL_SEQUENCE)
        return;
    int64_t chain = MAX(MAX_CHAIN / 4, (int64_t)sqrt((double)total));
    int axis = n->kernel->axis_count - 1;
    for (; below * steps_along(n, axis) <= chain; axis--)
        below *= steps_along(n, axis);
    n->chain_axis = axis;
    n->chain_length = chain / below * lanes_along(n->point.lanes, axis);
}

static Ssa kept_address(const Nest *n, int index, Block *block) {
    const Expr *expr = &n->kernel->exprs.items[index];
    *block = lanes_block(n->point.lanes, expr->axes, &n->kept_layout);
    block->minor.count = block->minor.width;
    Affine along_inner = n->kept_layout;
    for (int axis = 0; axis < n->first_inner; axis++)
        along_inner.strides[axis] = DIM(0);
    Ssa base = element_after(n->e, DT_U8, n->scratch, n->kept_offsets[index]);
    return point_address(&n->point, expr->dtype, base, &along_inner);
}

static void emit_stores(const Nest *n, int pass) {
    VEC_EACH (store, n->kernel->stores)
        if (pass_of_store(n, store) == pass)
            point_store(&n->point, store);
}

/* Only the first pass waits for memory, unless the second has fetched the next row meanwhile. */
static void prefetch_next_row(const Nest *n) {
    const Point *p = &n->point;
    int axis = n->first_inner - 1;
    for (int i = 0; axis >= 0 && i < n->kernel->exprs.count; i++) {
        const Expr *expr = &n->kernel->exprs.items[i];
        const Access *access = &expr->access;
        Block block = lanes_block(p->lanes, expr->axes & n->inner, &access->index);
        int64_t bytes = kernel_points_hint(n->kernel, expr->axes) * dtype_bytes(expr->dtype);
        if (expr->kind != EXPR_LOAD || access->dynamic >= 0 || !dim_equal(block.minor.stride, 1) ||
            lanes_along(p->lanes, axis) > 1 || !is_beyond_caches(n->e->target, bytes))
            continue;
        Ssa here = point_address(p, expr->dtype, p->params[access->param], &access->index);
        prefetch_block(n->e, expr->dtype,
                       element_after(n->e, expr->dtype, here, access->index.strides[axis]), block,
                       TO_READ);
    }
}

static void emit_inner_point(Nest *n, int pass) {
    if (pass == 1)
        prefetch_next_row(n);
    const Expr *exprs = n->kernel->exprs.items;
    Block block;
    for (int i = 0; i < n->kernel->exprs.count; i++) {
        if (!n->passes[pass].reloaded[i])
            continue;
        Ssa address = kept_address(n, i, &block);
        point_set(&n->point, i, load_block(n->e, exprs[i].dtype, address, block));
    }
    point_evaluate(&n->point, n->passes[pass].wanted);
    for (int i = 0; i < n->kernel->exprs.count; i++) {
        if (n->kept_in[i] == pass) {
            Ssa address = kept_address(n, i, &block);
            store_block(n->e, exprs[i].dtype, address, block, n->point.values[i]);
        }
        if (exprs[i].kind != EXPR_SCAN && is_folded_in(&exprs[i], pass))
            point_fold(&n->point, i);
    }
    emit_stores(n, pass);
}

static void emit_inner_axis(Nest *n, int pass, int axis);

static void sweep_inner_axis(Nest *n, int pass, Sweep sweep) {
    while (sweep_next(&n->point, &sweep))
        emit_inner_axis(n, pass, sweep.axis + 1);
}

static bool has_float_sum(const Nest *n, int pass) {
    VEC_EACH (expr, n->kernel->exprs)
        if (is_folded_in(expr, pass) && expr->fold == FOLD_SUM && dtype_is_float(expr->dtype))
            return true;
    return false;
}

static void emit_chains(Nest *n, int pass) {
    Emitter *e = n->e;
    const Expr *exprs = n->kernel->exprs.items;
    int count = n->kernel->exprs.count;
    Ssa *sums = n->point.accumulators, *totals = arena_copy(e->arena, sums, count * sizeof *sums);
    Ssa *identities = arena_copy(e->arena, sums, count * sizeof *sums);
    for (int i = 0; i < count; i++)
        if (sums[i])
            identities[i] = scalar_constant(e, exprs[i].dtype, lanes_of(sums[i]),
                                            fold_identity(exprs[i].fold, exprs[i].dtype));
    Sweep sweep = sweep_of(&n->point, n->chain_axis);
    Loop chains = loop_begin(e, sweep.range, n->chain_length, (Carried){totals, count});
    sweep.range = (Range){chains.index,
                          index_min(e, index_plus(e, chains.index, n->chain_length), chains.end)};
    for (int i = 0; i < count; i++)
        sums[i] = identities[i];
    sweep_inner_axis(n, pass, sweep);
    for (int i = 0; i < count; i++)
        if (sums[i])
            sums[i] = totals[i] = emit_fold(e, exprs[i].fold, exprs[i].dtype, totals[i], sums[i]);
    loop_end(e, &chains);
}

static void emit_inner_axis(Nest *n, int pass, int axis) {
    if (axis == n->kernel->axis_count) {
        emit_inner_point(n, pass);
        return;
    }
    point_evaluate(&n->point, n->passes[pass].wanted);
    if (axis == n->chain_axis && has_float_sum(n, pass))
        emit_chains(n, pass);
    else
        sweep_inner_axis(n, pass, sweep_of(&n->point, axis));
}

static void emit_pass(Nest *n, int pass) {
    for (int i = 0; i < n->kernel->exprs.count; i++)
        if (is_folded_in(&n->kernel->exprs.items[i], pass))
            point_start_fold(&n->point, i);
    emit_inner_axis(n, pass, n->first_inner);
    for (int i = 0; i < n->kernel->exprs.count; i++)
        if (n->point.accumulators[i])
            point_finish_fold(&n->point, i);
}

static void emit_outer_axis(Nest *n, int axis, const Range *ranges) {
    point_evaluate(&n->point, NULL);
    if (axis < n->first_inner) {
        for (Sweep sweep = {.axis = axis, .range = ranges[axis]}; sweep_next(&n->point, &sweep);)
            emit_outer_axis(n, axis + 1, ranges);
        return;
    }
    for (int pass = 0; pass < n->pass_count; pass++) {
        emit_pass(n, pass);
        point_evaluate(&n->point, NULL);
    }
    emit_stores(n, n->pass_count);
}

/* Cuts the slowest axes into at least `wanted` boxes, and gives their number. */
static int64_t cut_into_boxes(const Nest *n, int64_t wanted, Ssa *parts) {
    int64_t boxes = 1;
    for (int axis = 0; axis < n->first_inner; axis++) {
        int64_t steps = steps_along(n, axis), missing = ceil_div(wanted, boxes);
        int64_t count = steps < 2 * missing && missing > 1 ? steps : missing;
        parts[axis] = index_constant(n->e, count);
        boxes *= count;
    }
    return boxes;
}

/* The same at run time, into at most `tasks` boxes. If an outer axis is empty there are none. */
static Ssa cut_at_run_time(const Nest *n, Ssa tasks, Ssa *parts) {
    Emitter *e = n->e;
    Ssa boxes = index_constant(e, 1);
    for (int axis = 0; axis < n->first_inner; axis++) {
        Ssa steps = index_divide_up(e, index_dim(e, n->kernel->axes[axis].extent),
                                    index_constant(e, lanes_along(n->point.lanes, axis)));
        parts[axis] = index_min(e, steps, index_divide(e, tasks, boxes));
        boxes = index_multiply(e, boxes, parts[axis]);
    }
    return boxes;
}

static void emit_box(Nest *n, Ssa task, const Ssa *parts) {
    Emitter *e = n->e;
    Range ranges[MAX_AXES];
    for (int axis = n->first_inner - 1; axis >= 0; axis--) {
        Ssa part = axis == 0 ? task : index_take_digit(e, &task, parts[axis]);
        ranges[axis] = share_of(e, part, parts[axis], index_dim(e, n->kernel->axes[axis].extent),
                                lanes_along(n->point.lanes, axis));
    }
    emit_outer_axis(n, 0, ranges);
}

CpuKernel emit_loop_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    LaneChoice choice = choose_lanes(e->target, kernel);
    Nest n = {
        .e = e,
        .kernel = kernel,
        .point = point_create(e, kernel, frame->params, choice.lanes),
        .inner = kernel_axes_of(kernel, AXIS_INNER),
        .pass_count = kernel->kind == KERNEL_MATMUL ? 1 : kernel->pass_count,
        .scratch = frame->scratch,
    };
    n.first_inner = kernel->axis_count - __builtin_popcount(n.inner);
    plan_passes(&n);
    plan_chains(&n);
    Ssa parts[MAX_AXES], has_box = always(e);
    CpuKernel result = {0};
    if (frame->task_count) {
        int64_t most_boxes = 1;
        for (int axis = 0; axis < n.first_inner; axis++)
            most_boxes *= steps_along(&n, axis);
        result = plan_tasks(kernel, choice.cycles, most_boxes);
        has_box = index_less(e, frame->task, cut_at_run_time(&n, frame->task_count, parts));
    } else {
        result.task_count = cut_into_boxes(&n, tasks_worth(choice.cycles), parts);
    }
    Branch branch = branch_begin(e, has_box, NOTHING_CARRIED);
    emit_box(&n, frame->task, parts);
    branch_end(e, &branch);
    result.scratch_bytes = n.scratch_bytes;
    return result;
}
