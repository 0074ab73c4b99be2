/* Orders the axes of a transposition, so that a warp can cover whole sectors on both its sides. */
#include "codegen/cuda/transpose.h"

#include <stdlib.h>

#include "codegen/cuda/mapping.h"

/* -1 for an access that is broadcast, gathered, or dense along no axis. */
static int dense_axis(const Kernel *kernel, const Access *access) {
    if (!access || access->dynamic >= 0 ||
        affine_axes(&access->index) != ALL_AXES(kernel->axis_count))
        return -1;
    for (int axis = kernel->axis_count - 1; axis >= 0; axis--)
        if (dim_hint(access->index.strides[axis]) == 1)
            return axis;
    return -1;
}

/* A thread takes several neighbours along the last axis, so its extent should divide well. */
static int64_t fitness(const Kernel *kernel, int axis) {
    int64_t extent = dim_hint(kernel->axes[axis].extent);
    return dim_alignment(kernel->axes[axis].extent, 8) * MIN(extent, WARP_THREADS);
}

static void permute_index(Affine *index, const int *order, int count) {
    Affine old = *index;
    for (int i = 0; i < count; i++)
        index->strides[i] = old.strides[order[i]];
}

Kernel *with_axes_permuted(Arena *arena, const Kernel *kernel, const int *order) {
    int count = kernel->axis_count;
    Kernel *copy = arena_copy(arena, kernel, sizeof *kernel);
    copy->exprs.items = arena_copy(arena, kernel->exprs.items, sizeof(Expr) * kernel->exprs.count);
    copy->stores.items =
        arena_copy(arena, kernel->stores.items, sizeof(Store) * kernel->stores.count);
    for (int i = 0; i < count; i++)
        copy->axes[i] = kernel->axes[order[i]];
    VEC_EACH (expr, copy->exprs) {
        AxisSet old = expr->axes;
        expr->axes = 0;
        for (int i = 0; i < count; i++)
            expr->axes |= old & AXIS(order[i]) ? AXIS(i) : 0;
        permute_index(&expr->access.index, order, count);
    }
    VEC_EACH (store, copy->stores)
        permute_index(&store->access.index, order, count);
    return copy;
}

const Kernel *orient_transposition(Arena *arena, const Kernel *kernel) {
    if (kernel_axes_of(kernel, AXIS_INNER))
        return NULL;
    int last = -1;
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        int axis = dense_axis(kernel, memory_access(kernel, i));
        if (axis >= 0 && (last < 0 || fitness(kernel, axis) > fitness(kernel, last)))
            last = axis;
    }
    const Dim *strides = NULL; /* of an access on the other side */
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        int axis = dense_axis(kernel, memory_access(kernel, i));
        if (axis >= 0 && axis != last)
            strides = memory_access(kernel, i)->index.strides;
    }
    if (!strides)
        return NULL;

    int order[MAX_AXES], count = 0;
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        if (axis == last)
            continue;
        int place = count++;
        for (; place && llabs(dim_hint(strides[order[place - 1]])) < llabs(dim_hint(strides[axis]));
             place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
    order[count] = last;
    return with_axes_permuted(arena, kernel, order);
}
