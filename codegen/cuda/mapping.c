/* Chooses the threads for each row, the width of their accesses, and the grid. */
#include "codegen/cuda/mapping.h"

#include <stdlib.h>

#include "codegen/cuda/transpose.h"

enum {
    MOST_LANES = 512,                /* a block of these leaves each thread 128 registers */
    BUSY_THREADS = 128 << 10,        /* about what keeps a large GPU's memory busy */
    SECTOR_BYTES = 32,               /* the least that a GPU moves */
    FEWEST_VECTORIZED_POINTS = 2048, /* below this, more threads are better than wider ones */
    LONGEST_LONE_ROW = 8,
    LONGEST_LONE_COLUMN = 32,
    FEWEST_VECTORIZED_ROWS = 256,
    MOST_VECTORIZED_ROWS = 4,
    MOST_VECTORS_IN_BLOCK = 16, /* the totals of a block's warps then fit `partial_totals` */
    ENOUGH_BLOCKS = 128,
    STEPS_WANTED = 4,
    MOST_KEPT_STEPS = 8,
    CHEAP_COST = 128,
    MODEST_COST = 512,
    UPDATES_FOR_EACH_LANE = 128,
    MOST_SCATTER_LANES = 64,
    UPDATES_FOR_EACH_WARP = 16,
    MOST_SIFTING_LANES = 1024,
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

int vectorized_partner(const Mapping *m, int number) {
    return m->width > 1 ? partner_along(m->kernel, number, m->vector_axis, m->width) : -1;
}

bool access_is_vectorized(const Mapping *m, const Access *access) {
    return m->width > 1 && starts_vectors(m->kernel, access, m->vector_axis, m->width);
}

int columns_in_vector(const Mapping *m) {
    return m->width > 1 && m->inner & AXIS(m->vector_axis) ? m->width : 1;
}

int rows_in_vector(const Mapping *m) {
    return m->width / columns_in_vector(m);
}

/* A long axis that is all that a loop walks may end in a tail, such as a vocabulary of odd size. */
static int choose_width(const Kernel *kernel, const Mapping *m) {
    if (m->rows * m->columns < FEWEST_VECTORIZED_POINTS)
        return 1;
    Dim extent = kernel->axes[m->vector_axis].extent;
    bool may_have_tail = (m->inner ? m->inner : m->outer) == AXIS(m->vector_axis) &&
                         !dim_varies(extent) && dim_fixed(extent) >= FEWEST_VECTORIZED_POINTS;
    return (may_have_tail ? widest_aligned_vector : widest_vector)(kernel, m->vector_axis);
}

/* The threads that fill a sector along the vector's axis, in every access that is dense along it.
 */
static int threads_in_sector(const Kernel *kernel, const Mapping *m) {
    int least_bytes = VECTOR_BYTES;
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        const Access *access = memory_access(kernel, i);
        if (access && dim_hint(access->index.strides[m->vector_axis]) == 1)
            least_bytes = MIN(least_bytes, dtype_bytes(kernel->params.items[access->param].dtype));
    }
    return SECTOR_BYTES / (m->width * least_bytes);
}

/* A patch is a sector wide, and the rest of its warp goes down the other side's dense axis. */
static void map_transposition(const Kernel *kernel, Mapping *m) {
    m->width = choose_width(kernel, m);
    m->patch_threads = MIN(threads_in_sector(kernel, m), WARP_THREADS / 4);
    m->patches_across =
        dim_ceil_div(kernel->axes[m->vector_axis].extent, m->patch_threads * m->width);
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
        int64_t across = llabs(dim_hint(access->index.strides[last_outer]));
        int64_t along = llabs(dim_hint(access->index.strides[last_inner]));
        if (!(axes & m->inner) || (!across && !along))
            continue;
        /* A sliding window is as dense both ways, and its own side is short. */
        bool slides =
            across == along && dim_hint(kernel->axes[last_inner].extent) < LONGEST_LONE_ROW;
        bool favours_rows = across && (!along || across < along || slides);
        lead += (favours_rows ? 1 : -1) * (double)kernel_points_hint(kernel, axes);
    }
    return lead > 0;
}

static void map_dense_rows(const Kernel *kernel, Mapping *m) {
    m->width = choose_width(kernel, m);
    /* A thread that made several accesses to a short row would leave gaps in each. */
    bool is_window = m->inner != AXIS(m->vector_axis) &&
                     dim_hint(kernel->axes[m->vector_axis].extent) < LONGEST_LONE_ROW;
    if (is_window ? m->columns <= LONGEST_LONE_COLUMN : m->columns / m->width <= 2)
        return;
    /* A few steps each, but a whole warp for coalescing, and more lanes when rows are scarce. */
    int64_t vectors = m->columns / m->width;
    int64_t lanes = MAX(ceil_div(vectors, STEPS_WANTED), MIN(vectors, WARP_THREADS));
    if (m->rows * lanes < BUSY_THREADS / 4)
        lanes = MAX(lanes, vectors / 2);
    m->team = TEAM_ADJACENT;
    m->lanes = (int)power_of_two_above(MIN(lanes, m->is_member ? BLOCK_THREADS : MOST_LANES));
}

/* A thread keeps sums for its own columns, so the fewer of those the better. */
static void map_pieces(const Kernel *kernel, Mapping *m) {
    m->width = widest_vector(kernel, m->vector_axis);
    m->team = TEAM_ADJACENT;
    m->lanes = (int)power_of_two_above(MIN(m->columns / m->width, MOST_LANES));
}

/* Where rows are scarce, a block takes a sector's worth, so that there are more blocks. */
static int spaced_vectors_in_block(const Mapping *m) {
    int64_t vectors = m->rows / m->width;
    int most = m->width > 1 ? MOST_VECTORS_IN_BLOCK : WARP_THREADS;
    int64_t wanted = MAX(vectors / ENOUGH_BLOCKS, threads_in_sector(m->kernel, m));
    return (int)power_of_two_above(MIN(vectors, MIN(wanted, most)));
}

static void map_dense_columns(const Kernel *kernel, Mapping *m) {
    m->vector_axis = __builtin_popcount(m->outer) - 1;
    if (m->rows >= FEWEST_VECTORIZED_ROWS)
        m->width = MIN(choose_width(kernel, m), MOST_VECTORIZED_ROWS);
    /* Long columns are shared even when there are threads enough: short sums round less. */
    int64_t lanes = MAX(2 * BUSY_THREADS * m->width / m->rows, m->columns / BLOCK_THREADS);
    if (lanes < 2 || m->columns <= LONGEST_LONE_COLUMN)
        return;
    int vectors = spaced_vectors_in_block(m);
    int threads = m->width > 1 || m->is_member ? BLOCK_THREADS : MOST_LANES;
    lanes = MIN(MAX(lanes, BLOCK_THREADS / vectors), m->columns / LONGEST_LONE_ROW);
    lanes = m->is_member ? threads : MAX(lanes, WARP_THREADS / vectors);
    m->team = TEAM_SPACED;
    m->lanes = (int)power_of_two_above(MIN(lanes, threads / vectors));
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
    if (kernel->stores.count != 1 || target->dynamic < 0 || dim_equal(target->step, 0) ||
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
    bool is_separable = is_separable_scatter(kernel, m);
    if (is_separable && m->columns >= 2 * WARP_THREADS &&
        !(kernel->exprs.items[kernel->stores.items[0].access.dynamic].axes & m->outer)) {
        int64_t lanes =
            MIN(m->columns / UPDATES_FOR_EACH_WARP, BUSY_THREADS / round_up(m->rows, WARP_THREADS));
        m->team = TEAM_SIFTING;
        m->lanes = (int)power_of_two_above(MIN(lanes, MOST_SIFTING_LANES));
    } else if (is_separable) {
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

Dim threads_needed(const Mapping *m) {
    if (m->team == TEAM_SIFTING)
        return dim_mul(dim_round_up(m->row_count, WARP_THREADS), m->lanes);
    if (!m->patch_threads)
        return dim_add(dim_mul(dim_div(m->row_count, m->piece_rows * rows_in_vector(m)), m->lanes),
                       m->inner ? 0 : m->tail);
    Dim lines = kernel_points(m->kernel, ALL_AXES(m->kernel->axis_count - 1));
    Dim patches = dim_mul(dim_ceil_div(lines, WARP_THREADS / m->patch_threads), m->patches_across);
    return dim_mul(patches, WARP_THREADS);
}

static Grid choose_grid(const Mapping *m) {
    Dim threads = threads_needed(m);
    int block = (int)round_up(MIN(MAX(dim_max(threads), 1), BLOCK_THREADS), WARP_THREADS);
    if (m->is_member)
        block = BLOCK_THREADS;
    else if (m->team == TEAM_SPACED)
        block = spaced_vectors_in_block(m) * m->lanes;
    else if (m->team == TEAM_ADJACENT && m->lanes > WARP_THREADS)
        block = m->lanes;
    return (Grid){.blocks = dim_ceil_div(threads, block), .threads = block};
}

static int choose_unroll(const Kernel *kernel, const Mapping *m) {
    int64_t cost = body_cost(kernel) * m->width;
    /* A short window's positions become constants. */
    if (kernel->kind == KERNEL_LOOP && m->team == TEAM_ALONE && m->steps <= LONGEST_LONE_COLUMN &&
        cost * m->steps <= MODEST_COST)
        return (int)m->steps;
    if (m->steps < MOST_KEPT_STEPS)
        return 1;
    return cost <= CHEAP_COST ? 4 : cost <= MODEST_COST && kernel->kind == KERNEL_LOOP ? 2 : 1;
}

static double largest_magnitude(Dim d) {
    return MAX((double)dim_max(d), -(double)dim_min(d));
}

/* Half the range is left over for the threads and steps that go past the end. */
static bool affine_fits_int(const Kernel *kernel, const Affine *index) {
    double reach = largest_magnitude(index->offset);
    for (int axis = 0; axis < kernel->axis_count; axis++)
        reach +=
            largest_magnitude(index->strides[axis]) * largest_magnitude(kernel->axes[axis].extent);
    return reach <= INT32_MAX / 2;
}

bool indices_fit_int(const Kernel *kernel) {
    bool has_int_indices = true;
    VEC_EACH (expr, kernel->exprs)
        if (expr_has_access(expr))
            has_int_indices &= affine_fits_int(kernel, &expr->access.index);
    VEC_EACH (store, kernel->stores)
        has_int_indices &= affine_fits_int(kernel, &store->access.index);
    return has_int_indices;
}

Mapping map_kernel(Arena *arena, const Kernel *kernel, bool is_member) {
    const Kernel *transposition = orient_transposition(arena, kernel);
    kernel = transposition ? transposition : kernel;
    Mapping m = {.kernel = kernel,
                 .is_member = is_member,
                 .inner = kernel_axes_of(kernel, AXIS_INNER),
                 .lanes = 1,
                 .width = 1,
                 .vector_axis = kernel->axis_count - 1};
    m.outer = ALL_AXES(kernel->axis_count) & ~m.inner;
    m.row_count = kernel_points(kernel, m.outer);
    m.column_count = kernel_points(kernel, m.inner);
    m.rows = kernel_points_hint(kernel, m.outer);
    m.columns = kernel_points_hint(kernel, m.inner);
    m.piece_rows = dim_fixed(kernel_points(kernel, kernel_axes_of(kernel, AXIS_PIECE)));

    if (transposition)
        map_transposition(kernel, &m);
    else if (m.piece_rows > 1)
        map_pieces(kernel, &m);
    else if (!m.inner)
        m.width = choose_width(kernel, &m);
    else if (kernel->kind == KERNEL_SEQUENCE || has_dynamic_store(kernel))
        map_sequence(kernel, &m);
    else if (is_dense_across_rows(kernel, &m))
        map_dense_columns(kernel, &m);
    else
        map_dense_rows(kernel, &m);

    Dim last = m.width > 1 ? kernel->axes[m.vector_axis].extent : DIM(0);
    m.tail = dim_varies(last) ? 0 : (int)(dim_fixed(last) % m.width);
    m.grid = choose_grid(&m);
    m.steps = ceil_div(MAX(dim_max(m.column_count), 1), columns_in_vector(&m) * m.lanes);
    m.unroll = choose_unroll(kernel, &m);
    m.may_keep = kernel->pass_count > 1 && !m.tail && m.steps <= MOST_KEPT_STEPS &&
                 body_cost(kernel) * m.steps * m.width <= MOST_UNROLLED_COST;
    m.has_int_indices =
        indices_fit_int(kernel) &&
        MAX(dim_max(m.grid.blocks) * m.grid.threads * rows_in_vector(&m) * m.piece_rows,
            MAX(dim_max(m.row_count), dim_max(m.column_count))) <= INT32_MAX / 2;
    return m;
}
