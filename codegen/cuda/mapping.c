/* Chooses the threads for each row, the width of their accesses, and the grid. */
#include "codegen/cuda/mapping.h"

#include <stdlib.h>

#include "codegen/cuda/transpose.h"

enum {
    MOST_LANES = 512,         /* a block of these leaves each thread 128 registers */
    BUSY_THREADS = 128 << 10, /* about what keeps a large GPU's memory busy */
    MOST_PACKED = 8,
    SECTOR_BYTES = 32,           /* the least that a GPU moves */
    FEWEST_PACKED_POINTS = 2048, /* below this, more threads are better than wider ones */
    LONGEST_LONE_ROW = 8,
    STEPS_WANTED = 4,
    MOST_KEPT_STEPS = 8,
    MOST_UNROLLED_COST = 4096, /* unrolling copies the body, and NVRTC's time grows with it */
    CHEAP_COST = 128,
    UPDATES_FOR_EACH_LANE = 128,
    MOST_SCATTER_LANES = 64,
};

static int64_t power_of_two_above(int64_t number) {
    int64_t power = 1;
    while (power < number)
        power *= 2;
    return power;
}

bool expr_has_access(const Expr *expr) {
    return expr->kind == EXPR_LOAD || expr->kind == EXPR_INDEX || expr->kind == EXPR_CHECK;
}

bool access_is_packed_along(const Kernel *kernel, const Access *access, int axis, int width) {
    const Param *param = &kernel->params.items[access->param];
    if (access->index.strides[axis] != 1 || kernel->axes[axis].extent % width ||
        access->index.offset % width || param->alignment % (width * dtype_bytes(param->dtype)))
        return false;
    for (int other = 0; other < kernel->axis_count; other++)
        if (other != axis && access->index.strides[other] % width)
            return false;
    return access->dynamic < 0 ||
           (access->step % width == 0 && !(kernel->exprs.items[access->dynamic].axes & AXIS(axis)));
}

bool access_is_packed(const Kernel *kernel, const Access *access, int width) {
    return width > 1 && access_is_packed_along(kernel, access, kernel->axis_count - 1, width);
}

int memory_access_limit(const Kernel *kernel) {
    return kernel->exprs.count + kernel->stores.count;
}

const Access *memory_access(const Kernel *kernel, int number) {
    if (number >= kernel->exprs.count)
        return &kernel->stores.items[number - kernel->exprs.count].access;
    const Expr *expr = &kernel->exprs.items[number];
    return expr->kind == EXPR_LOAD ? &expr->access : NULL;
}

static int64_t body_cost(const Kernel *kernel) {
    int64_t cost = 0;
    VEC_EACH (expr, kernel->exprs)
        cost += expr->kind == EXPR_ELEMENTWISE ? op_info(expr->op)->cost : 1;
    return cost;
}

/* A dense access that a thread made in pieces would leave gaps between those of its warp. */
static bool packs_every_dense_access(const Kernel *kernel, int width) {
    bool packs_any = false;
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        const Access *access = memory_access(kernel, i);
        if (!access || access->index.strides[kernel->axis_count - 1] != 1)
            continue;
        if (!access_is_packed(kernel, access, width))
            return false;
        packs_any = true;
    }
    return packs_any;
}

static int choose_width(const Kernel *kernel, const Mapping *m) {
    if (m->rows * m->columns < FEWEST_PACKED_POINTS)
        return 1;
    int width = MOST_PACKED;
    while (width > 1 && (body_cost(kernel) * width > MOST_UNROLLED_COST ||
                         !packs_every_dense_access(kernel, width)))
        width /= 2;
    return width;
}

/* A patch is a sector wide, and the rest of its warp goes down the other side's dense axis. */
static void map_transposition(const Kernel *kernel, Mapping *m) {
    int last = kernel->axis_count - 1, least_bytes = PACK_BYTES;
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        const Access *access = memory_access(kernel, i);
        if (access && access->index.strides[last] == 1)
            least_bytes = MIN(least_bytes, dtype_bytes(kernel->params.items[access->param].dtype));
    }
    m->width = choose_width(kernel, m);
    m->patch_threads = MIN(SECTOR_BYTES / (m->width * least_bytes), WARP_THREADS / 4);
    m->patches_across = ceil_div(kernel->axes[last].extent, m->patch_threads * m->width);
}

/* Whether more of the memory that the passes touch is dense from row to row than along a row. */
static bool is_dense_across_rows(const Kernel *kernel, const Mapping *m) {
    if (!m->outer)
        return false;
    int last_outer = __builtin_popcount(m->outer) - 1, last_inner = kernel->axis_count - 1;
    double lead = 0;
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        const Access *access = memory_access(kernel, i);
        if (!access)
            continue;
        AxisSet axes = affine_axes(&access->index);
        if (access->dynamic >= 0)
            axes |= kernel->exprs.items[access->dynamic].axes;
        int64_t across = llabs(access->index.strides[last_outer]);
        int64_t along = llabs(access->index.strides[last_inner]);
        if (!(axes & m->inner) || (!across && !along))
            continue;
        bool favours_rows = across && (!along || across < along);
        lead += (favours_rows ? 1 : -1) * (double)kernel_points(kernel, axes);
    }
    return lead > 0;
}

static void map_dense_rows(const Kernel *kernel, Mapping *m) {
    m->width = choose_width(kernel, m);
    if (m->columns <= LONGEST_LONE_ROW)
        return;
    /* A few steps each, but a whole warp for coalescing, and more lanes when rows are scarce. */
    int64_t packs = m->columns / m->width;
    int64_t lanes = MAX(ceil_div(packs, STEPS_WANTED), MIN(packs, WARP_THREADS));
    if (m->rows * lanes < BUSY_THREADS / 4)
        lanes = MAX(lanes, packs / 2);
    m->team = TEAM_ADJACENT;
    m->lanes = (int)power_of_two_above(MIN(lanes, m->is_member ? BLOCK_THREADS : MOST_LANES));
}

static int spaced_rows_in_block(const Mapping *m) {
    return (int)power_of_two_above(MIN(m->rows, WARP_THREADS));
}

static void map_dense_columns(Mapping *m) {
    /* Long columns are shared even when there are threads enough: short sums round less. */
    int64_t lanes = MAX(BUSY_THREADS / m->rows, m->columns / BLOCK_THREADS);
    lanes = MIN(lanes, m->columns / LONGEST_LONE_ROW);
    if (lanes < 2)
        return;
    int rows = spaced_rows_in_block(m);
    m->team = TEAM_SPACED;
    m->lanes = (int)power_of_two_above(MIN(MAX(lanes, WARP_THREADS / rows), MOST_LANES / rows));
    if (m->is_member)
        m->lanes = BLOCK_THREADS / rows;
}

static int count_exprs(const Kernel *kernel, ExprKind kind) {
    int count = 0;
    VEC_EACH (expr, kernel->exprs)
        count += expr->kind == kind;
    return count;
}

static bool has_dynamic_store(const Kernel *kernel) {
    VEC_EACH (store, kernel->stores)
        if (store->access.dynamic >= 0)
            return true;
    return false;
}

/* Whether the kernel is one scatter, whose updates meet only if their dynamic indices are equal. */
static bool is_separable_scatter(const Kernel *kernel, const Mapping *m) {
    const Access *target = &kernel->stores.items[0].access;
    if (kernel->stores.count != 1 || target->dynamic < 0 || target->step == 0 ||
        (affine_axes(&target->index) & m->inner) || count_exprs(kernel, EXPR_SCAN))
        return false;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_LOAD && expr->access.param == target->param)
            return false;
    return true;
}

static void map_sequence(const Kernel *kernel, Mapping *m) {
    if (count_exprs(kernel, EXPR_REDUCE))
        return;
    if (is_separable_scatter(kernel, m)) {
        int64_t lanes = MIN(m->columns / UPDATES_FOR_EACH_LANE, BUSY_THREADS / m->rows);
        if (lanes >= 2) {
            m->team = TEAM_SCATTERING;
            m->lanes = (int)power_of_two_above(MIN(lanes, MOST_SCATTER_LANES));
        }
    } else if (!has_dynamic_store(kernel) && m->columns >= WARP_THREADS &&
               (m->rows < WARP_THREADS || !is_dense_across_rows(kernel, m))) {
        m->team = TEAM_SCANNING;
        m->lanes = WARP_THREADS;
    }
}

static Grid choose_grid(const Mapping *m) {
    int64_t threads = (m->inner ? m->rows : m->rows / m->width) * m->lanes;
    if (m->patch_threads) {
        int64_t lines = m->rows / m->kernel->axes[m->kernel->axis_count - 1].extent;
        threads =
            ceil_div(lines, WARP_THREADS / m->patch_threads) * m->patches_across * WARP_THREADS;
    }
    int block = (int)MIN(round_up(threads, WARP_THREADS), BLOCK_THREADS);
    if (m->is_member)
        block = BLOCK_THREADS;
    else if (m->team == TEAM_SPACED)
        block = spaced_rows_in_block(m) * m->lanes;
    else if (m->team == TEAM_ADJACENT && m->lanes > WARP_THREADS)
        block = m->lanes;
    return (Grid){.blocks = ceil_div(threads, block), .threads = block};
}

/* Half the range is left over for the threads and steps that go past the end. */
static bool affine_is_narrow(const Kernel *kernel, const Affine *index) {
    double reach = (double)llabs(index->offset);
    for (int axis = 0; axis < kernel->axis_count; axis++)
        reach += (double)llabs(index->strides[axis]) * (double)kernel->axes[axis].extent;
    return reach <= INT32_MAX / 2;
}

bool indices_fit_int(const Kernel *kernel) {
    bool is_narrow = true;
    VEC_EACH (expr, kernel->exprs)
        if (expr_has_access(expr))
            is_narrow &= affine_is_narrow(kernel, &expr->access.index);
    VEC_EACH (store, kernel->stores)
        is_narrow &= affine_is_narrow(kernel, &store->access.index);
    return is_narrow;
}

Mapping map_kernel(Arena *arena, const Kernel *kernel, bool is_member) {
    const Kernel *transposition = orient_transposition(arena, kernel);
    kernel = transposition ? transposition : kernel;
    Mapping m = {.kernel = kernel,
                 .is_member = is_member,
                 .inner = kernel_axes_of(kernel, AXIS_INNER),
                 .lanes = 1,
                 .width = 1};
    m.outer = ALL_AXES(kernel->axis_count) & ~m.inner;
    m.rows = kernel_points(kernel, m.outer);
    m.columns = kernel_points(kernel, m.inner);

    if (transposition)
        map_transposition(kernel, &m);
    else if (!m.inner)
        m.width = choose_width(kernel, &m);
    else if (kernel->kind == KERNEL_SEQUENCE || has_dynamic_store(kernel))
        map_sequence(kernel, &m);
    else if (is_dense_across_rows(kernel, &m))
        map_dense_columns(&m);
    else
        map_dense_rows(kernel, &m);

    m.grid = choose_grid(&m);
    m.steps = ceil_div(m.columns, m.width * m.lanes);
    m.unroll = m.steps > MOST_KEPT_STEPS && body_cost(kernel) * m.width <= CHEAP_COST ? 4 : 1;
    m.may_keep = kernel->pass_count > 1 && m.steps <= MOST_KEPT_STEPS &&
                 body_cost(kernel) * m.steps * m.width <= MOST_UNROLLED_COST;
    m.is_narrow = indices_fit_int(kernel) &&
                  MAX(m.grid.blocks * m.grid.threads, MAX(m.rows, m.columns)) <= INT32_MAX / 2;
    return m;
}
