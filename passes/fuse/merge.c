/*
 * Merging two kernels. Their axes are paired by how they walk the buffers that they share; that
 * pairing is only a guess, and the merge stands if every dependent load then equals a store.
 *
 *   first:   for i < 12:            t[i] = exp(x[i])
 *   second:  for r < 3, inner c < 4: s[r] = sum(t[4*r + c])
 *
 * `i` and `c` both step through `t` by 1, so `i` is split into 3 x 4 and its parts pair with `r`
 * and `c`. The load of t[4*r + c] then equals the store, and becomes the stored expression:
 *
 *   merged:  for r < 3, inner c < 4: e = exp(x[4*r + c]); t[4*r + c] = e; s[r] = sum(e)
 *
 * Had `second` read t[4*r + 3 - c], the load would equal no store, and the merge is declined.
 */
#include "passes/fuse/draft.h"

#include <stdlib.h>

#include "ir/gemm.h"

/* A register tile needs this much of the fastest row and column axes of a matmul. */
enum { LEAST_TILE_ROWS = 8, LEAST_TILE_COLUMNS = 16 };

enum { LEAST_TRANSPOSED = 4096, DEPTH_THAT_HIDES_IT = 2048 };

typedef struct {
    Draft *first, *second;
    int partners[MAX_AXES]; /* for each axis of `first`: one of `second`, or -1 */
    AxisSet excluded;       /* the axes of `first` that `second` does not run over */
} Pairing;

static bool is_paired(const Pairing *pairing, int second_axis) {
    for (int i = 0; i < pairing->first->kernel.axis_count; i++)
        if (pairing->partners[i] == second_axis)
            return true;
    return false;
}

static bool can_cut(Dim extent, Dim inner) {
    Dim rounds;
    return dim_divides(inner, extent, &rounds) && dim_min(rounds) >= 0;
}

/* Pairs two axes, after cutting the longer to the length of the shorter. */
static bool pair_axes(Pairing *pairing, int a, int b) {
    Kernel *first = &pairing->first->kernel, *second = &pairing->second->kernel;
    Dim a_extent = first->axes[a].extent, b_extent = second->axes[b].extent;
    if (dim_equal(a_extent, b_extent)) {
        /* Neither needs cutting. */
    } else if (can_cut(a_extent, b_extent)) {
        if (first->axis_count == MAX_AXES)
            return false;
        for (int i = first->axis_count; i > a; i--)
            pairing->partners[i] = pairing->partners[i - 1];
        AxisSet later = pairing->excluded & ~ALL_AXES(a);
        pairing->excluded ^= later ^ later << 1;
        draft_split_axis(pairing->first, (AxisSplit){a++, b_extent});
    } else {
        if (!can_cut(b_extent, a_extent) || second->axis_count == MAX_AXES)
            return false;
        for (int i = 0; i < first->axis_count; i++)
            pairing->partners[i] += pairing->partners[i] > b;
        draft_split_axis(pairing->second, (AxisSplit){b++, a_extent});
    }
    pairing->partners[a] = b;
    return true;
}

/* Pairs one more axis along which both indices take the same step; any two, if they are NULL. */
static bool pair_next(Pairing *pairing, const Affine *first, const Affine *second) {
    for (int a = pairing->first->kernel.axis_count - 1; a >= 0; a--) {
        if (pairing->partners[a] >= 0 || pairing->excluded & AXIS(a) ||
            (first && dim_equal(first->strides[a], 0)))
            continue;
        for (int b = pairing->second->kernel.axis_count - 1; b >= 0; b--)
            if ((!first || dim_equal(first->strides[a], second->strides[b])) &&
                !is_paired(pairing, b) && pair_axes(pairing, a, b))
                return true;
    }
    return false;
}

static void pair_by_access(Pairing *pairing, const Access *access) {
    const Buffer *buffer = pairing->first->buffers.items[access->param];
    VEC_EACH (expr, pairing->second->kernel.exprs) {
        bool is_same = expr->kind == EXPR_LOAD &&
                       pairing->second->buffers.items[expr->access.param] == buffer &&
                       dim_equal(expr->access.index.offset, access->index.offset);
        while (is_same && pair_next(pairing, &access->index, &expr->access.index))
            ;
    }
}

/* `first` folds over the axes that `second` does, unless it folds over others already. */
static bool share_role(const Pairing *pairing, AxisRole role) {
    Kernel *first = &pairing->first->kernel;
    AxisSet own = kernel_axes_of(first, role), wanted = 0;
    for (int a = 0; a < first->axis_count; a++)
        if (pairing->partners[a] >= 0 &&
            pairing->second->kernel.axes[pairing->partners[a]].role == role)
            wanted |= AXIS(a);
    if (own)
        return !wanted || wanted == own;
    if (wanted & ~kernel_axes_of(first, first->kind == KERNEL_MATMUL ? AXIS_ROW : AXIS_OUTER))
        return false;
    for (int a = 0; a < first->axis_count; a++)
        if (wanted & AXIS(a))
            first->axes[a].role = role;
    return true;
}

/* Gives both kernels the same axes. */
static bool align(Pairing *pairing) {
    Kernel *first = &pairing->first->kernel;
    for (int i = 0; i < MAX_AXES; i++)
        pairing->partners[i] = -1;
    VEC_EACH (store, first->stores)
        pair_by_access(pairing, &store->access);
    VEC_EACH (expr, first->exprs)
        if (expr->kind == EXPR_LOAD && expr->axes)
            pair_by_access(pairing, &expr->access);
    while (pair_next(pairing, NULL, NULL))
        ;
    for (int a = 0; a < first->axis_count; a++)
        if (pairing->partners[a] < 0 && !(pairing->excluded & AXIS(a)))
            return false;
    if (!share_role(pairing, AXIS_INNER) || !share_role(pairing, AXIS_PIECE))
        return false;
    draft_reorder_axes(pairing->second, first->axis_count, pairing->partners);
    return true;
}

/* What `first` stored where this load reads: an expression, -1 for nothing, or -2 if it is unclear.
 */
static int stored_value(const Kernel *first, const Access *load) {
    int found = -1;
    VEC_EACH (store, first->stores) {
        if (access_equal(&store->access, load))
            return store->value;
        if (store->access.param == load->param)
            found = -2;
    }
    return found;
}

static const char *splice(Arena *arena, Draft *merged, const Draft *second) {
    Kernel *kernel = &merged->kernel;
    int numbers[MOST_EXPRS];
    for (int i = 0; i < second->kernel.exprs.count; i++) {
        Expr expr =
            draft_import_expr(arena, merged, second, numbers, second->kernel.exprs.items[i]);
        numbers[i] = expr.kind == EXPR_LOAD ? stored_value(kernel, &expr.access) : -1;
        if (numbers[i] == -2)
            return "it reads that kernel's result at another index than it is written";
        if (numbers[i] == -1)
            numbers[i] = draft_expr(arena, merged, &expr);
    }
    VEC_EACH (old, second->kernel.stores) {
        Store store = draft_import_store(arena, merged, second, numbers, *old);
        bool is_apart = merged->buffers.items[store.access.param]->is_written_in_parts;
        if (!is_apart && stored_value(kernel, &store.access) != -1)
            return "both write one buffer";
        VEC_PUSH(arena, kernel->stores, store);
    }
    bool fits = kernel->exprs.count <= MOST_EXPRS && kernel->stores.count <= MOST_STORES &&
                kernel->params.count <= MOST_PARAMS;
    return fits ? NULL : "the kernel would be too large";
}

static int64_t fastest_extent(const Kernel *kernel, AxisRole role) {
    int64_t extent = 1;
    for (int i = 0; i < kernel->axis_count; i++)
        extent = kernel->axes[i].role == role ? dim_hint(kernel->axes[i].extent) : extent;
    return extent;
}

static bool keeps_its_tile(const Kernel *merged, const Kernel *matmul) {
    if (kernel_quantization(merged))
        return quantized_column_axis(merged) >= 0;
    return fastest_extent(merged, AXIS_ROW) >=
               MIN(fastest_extent(matmul, AXIS_ROW), LEAST_TILE_ROWS) &&
           fastest_extent(merged, AXIS_COLUMN) >=
               MIN(fastest_extent(matmul, AXIS_COLUMN), LEAST_TILE_COLUMNS);
}

/* A matmul reads its operands at every point, so its epilogue cannot overwrite them. */
static bool overwrites_an_operand(const Kernel *kernel) {
    const Expr *matmul = kernel_matmul(kernel);
    for (int i = 0; i < 2; i++)
        if (kernel->params.items[kernel->exprs.items[matmul->args[i]].access.param].is_written)
            return true;
    return false;
}

/* A call has one result, so the matmul's own store goes. Tensor cores want it no worse aligned. */
static bool stays_one_call(Arena *arena, Draft *merged, const Gemm *before, Draft *spare) {
    Kernel *kernel = &merged->kernel;
    if (kernel->stores.count != 2)
        return false;
    kernel->stores.items[0] = kernel->stores.items[--kernel->stores.count];
    draft_prune(arena, merged, spare);
    Gemm after;
    return gemm_of_kernel(kernel, &after) &&
           matrix_column_alignment(&after.c) >= matrix_column_alignment(&before->c);
}

/* Whether the results' neighbours along an axis are neighbours in memory, as a GPU's threads want.
 */
static bool results_coalesce(const Kernel *kernel, AxisRole role) {
    AxisSet axes = kernel_axes_of(kernel, role), inner = kernel_axes_of(kernel, AXIS_INNER);
    if (!axes)
        return false;
    int fastest = 31 - __builtin_clz(axes);
    bool is_dense = true;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_LOAD && !(expr->axes & inner))
            is_dense &= llabs(dim_hint(expr->access.index.strides[fastest])) <= 1;
    VEC_EACH (store, kernel->stores)
        if (!(affine_axes(&store->access.index) & inner))
            is_dense &= llabs(dim_hint(store->access.index.strides[fastest])) == 1;
    return is_dense;
}

/*
 * A CPU's tile has its vectors along one axis. With none along which the epilogue is dense, as when
 * it updates a convolution's weight, it would move one number at a time. A loop can transpose.
 */
static bool scatters_its_results(const Kernel *kernel) {
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    if (kernel_points_hint(kernel, ~inner) < LEAST_TRANSPOSED ||
        kernel_points_hint(kernel, inner) > DEPTH_THAT_HIDES_IT)
        return false;
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        bool is_dense =
            !(inner & AXIS(axis)) && dim_max(kernel->axes[axis].extent) >= LEAST_TILE_ROWS;
        VEC_EACH (expr, kernel->exprs)
            if (expr->kind == EXPR_LOAD && !(expr->axes & inner))
                is_dense &= llabs(dim_hint(expr->access.index.strides[axis])) <= 1;
        /* The first store is the matmul's own, which mostly goes. */
        for (int i = 1; i < kernel->stores.count; i++)
            is_dense &= llabs(dim_hint(kernel->stores.items[i].access.index.strides[axis])) <= 1;
        if (is_dense)
            return false;
    }
    return true;
}

/* Only a kernel with no sum can transpose well on a GPU. */
static bool transposes_its_sums(const Kernel *merged, const Kernel *sums) {
    AxisSet inner = kernel_axes_of(sums, AXIS_INNER);
    return inner && kernel_points_hint(sums, ~inner) >= LEAST_TRANSPOSED &&
           results_coalesce(sums, AXIS_OUTER) && !results_coalesce(merged, AXIS_OUTER);
}

const char *epilogue_obstacle(const Draft *merged, bool is_call) {
    if (overwrites_an_operand(&merged->kernel))
        return "it overwrites an operand of the matmul";
    if (merged->target->needs_coalescing && !is_call &&
        !results_coalesce(&merged->kernel, AXIS_COLUMN))
        return "the matmul's stores would not coalesce";
    if (merged->target->is_host && scatters_its_results(&merged->kernel))
        return "the matmul's epilogue would not move whole vectors";
    return NULL;
}

const char *draft_append(Arena *arena, Draft *merged, Draft *second, AxisSet excluded) {
    Pairing pairing = {merged, second, .excluded = excluded};
    const char *obstacle =
        align(&pairing) ? splice(arena, merged, second) : "their axes do not pair";
    merged->arithmetic |= second->arithmetic;
    merged->sources |= second->sources;
    if (!obstacle)
        draft_tidy(merged);
    return obstacle;
}

const char *draft_merge(Arena *arena, const Draft *first, const Draft *second, Draft *merged,
                        Draft *spare) {
    const Kernel *a = &first->kernel, *b = &second->kernel;
    bool is_matmul = a->kind == KERNEL_MATMUL;
    if (first->is_copy || second->is_copy || first->device != second->device)
        return "the data changes its device";
    if (b->kind != KERNEL_LOOP || (!is_matmul && a->kind != KERNEL_LOOP))
        return "only loops and matmuls take in other work";
    Gemm gemm;
    bool is_call = first->target->has_blas && gemm_of_kernel(a, &gemm);
    if (is_call && !first->buffers.items[gemm.c.param]->yields_to_reader)
        return "a BLAS call has one result, and that one is needed as it is";
    /* `second` runs at every point of `first`, or once for each of its results. */
    AxisSet all = ALL_AXES(MAX_AXES), inner = kernel_axes_of(a, AXIS_INNER);
    Dim points = kernel_points(b, all);
    bool is_per_result =
        dim_equal(points, kernel_points(a, ~inner)) && !kernel_axes_of(b, AXIS_INNER);
    if (!is_per_result && (is_matmul || !dim_equal(points, kernel_points(a, all))))
        return "they run over different points";

    draft_assign(arena, merged, first);
    draft_assign(arena, spare, second);
    const char *obstacle = draft_append(arena, merged, spare, is_per_result ? inner : 0);
    if (!obstacle && is_matmul)
        obstacle = keeps_its_tile(&merged->kernel, a) ? epilogue_obstacle(merged, is_call)
                                                      : "it would split the matmul's register tile";
    if (obstacle)
        return obstacle;
    if (is_call && !stays_one_call(arena, merged, &gemm, spare))
        return "a BLAS call takes only a bias, and a result that is no worse aligned";
    if (!is_matmul && first->target->needs_coalescing && is_per_result &&
        transposes_its_sums(&merged->kernel, a))
        return "the stores of the sums would not coalesce";
    return draft_races(merged) ? "one point would read what another writes" : NULL;
}
