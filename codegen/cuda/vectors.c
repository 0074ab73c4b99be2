#include "codegen/cuda/vectors.h"

#include <string.h>

enum { MAX_VECTOR_WIDTH = 8 };

int memory_access_limit(const Kernel *kernel) {
    return kernel->exprs.count + kernel->stores.count;
}

const Access *memory_access(const Kernel *kernel, int number) {
    if (number >= kernel->exprs.count)
        return &kernel->stores.items[number - kernel->exprs.count].access;
    const Expr *expr = &kernel->exprs.items[number];
    return expr->kind == EXPR_LOAD ? &expr->access : NULL;
}

/* Whether each run of so many elements that starts at `offset` can move in one access. */
static bool is_aligned(const Kernel *kernel, const Access *access, int axis, Dim offset,
                       int elements) {
    const Param *param = &kernel->params.items[access->param];
    if (dim_alignment(offset, elements) < elements ||
        param->alignment % (elements * dtype_bytes(param->dtype)))
        return false;
    for (int other = 0; other < kernel->axis_count; other++)
        if (other != axis && dim_alignment(access->index.strides[other], elements) < elements)
            return false;
    return access->dynamic < 0 || (dim_alignment(access->step, elements) == elements &&
                                   !(kernel->exprs.items[access->dynamic].axes & AXIS(axis)));
}

bool starts_vectors(const Kernel *kernel, const Access *access, int axis, int width) {
    return dim_equal(access->index.strides[axis], 1) &&
           is_aligned(kernel, access, axis, access->index.offset, width);
}

/* The access to the other half of each pair, such as a complex number's. -1 if there is none. */
static int other_half(const Kernel *kernel, int number, int axis) {
    const Access *access = memory_access(kernel, number);
    bool is_store = number >= kernel->exprs.count;
    if (!access || access->dynamic >= 0 || dim_varies(access->index.offset) ||
        !dim_equal(access->index.strides[axis], 2) ||
        (is_store && (kernel->pass_count ||
                      kernel->stores.items[number - kernel->exprs.count].fold != FOLD_REPLACE)))
        return -1;
    Affine wanted = access->index;
    wanted.offset = DIM(dim_fixed(wanted.offset) ^ 1);
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        const Access *other = memory_access(kernel, i);
        if (other && (i >= kernel->exprs.count) == is_store && other->param == access->param &&
            other->dynamic < 0 && memcmp(&other->index, &wanted, sizeof wanted) == 0)
            return i;
    }
    return -1;
}

int partner_along(const Kernel *kernel, int number, int axis, int width) {
    int other = other_half(kernel, number, axis);
    const Access *access = memory_access(kernel, number);
    return other >= 0 && is_aligned(kernel, access, axis, DIM(dim_fixed(access->index.offset) & ~1),
                                    2 * width)
               ? other
               : -1;
}

bool access_is_vectorized_along(const Kernel *kernel, const Access *access, int axis, int width) {
    return dim_alignment(kernel->axes[axis].extent, width) == width &&
           starts_vectors(kernel, access, axis, width);
}

int64_t body_cost(const Kernel *kernel) {
    int64_t cost = 0;
    VEC_EACH (expr, kernel->exprs)
        cost += expr->kind == EXPR_ELEMENTWISE ? op_info(expr->op)->cost : 1;
    return cost;
}

/* A dense access that a thread made in pieces would leave gaps between those of its warp. */
static bool vectors_every_dense_access(const Kernel *kernel, int axis, int width) {
    bool vectors_any = false;
    for (int i = 0; i < memory_access_limit(kernel); i++) {
        const Access *access = memory_access(kernel, i);
        if (!access || (!dim_equal(access->index.strides[axis], 1) &&
                        !dim_equal(access->index.strides[axis], 2)))
            continue;
        if (!starts_vectors(kernel, access, axis, width) &&
            partner_along(kernel, i, axis, width) < 0)
            return false;
        vectors_any = true;
    }
    return vectors_any;
}

int widest_aligned_vector(const Kernel *kernel, int axis) {
    int width = MAX_VECTOR_WIDTH;
    while (width > 1 && (body_cost(kernel) * width > MOST_UNROLLED_COST ||
                         !vectors_every_dense_access(kernel, axis, width)))
        width /= 2;
    return width;
}

int widest_vector(const Kernel *kernel, int axis) {
    return (int)dim_alignment(kernel->axes[axis].extent, widest_aligned_vector(kernel, axis));
}
