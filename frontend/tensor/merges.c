/* The tensor that stands for one of two, by a condition. */
#include "frontend/tensor/storage.h"

/* What one way gives, built under that way's guard. */
static Value *read_way(Tracer *t, Dim condition, const Tensor *x, Type type) {
    Guard guard = exchange_guard(t, guard_and(t->b->guard, condition));
    Value *value = x ? value_in_shape(t, tensor_peek(t, x), type.shape) : ir_full(t->b, type, 0);
    t->b->guard = guard;
    return value;
}

Tensor *tensor_merge(Tracer *t, Dim condition, Tensor *x, Tensor *y) {
    Tensor *ways[] = {x, y};
    Shape shape = (x ? x : y)->shape;
    ScalarType dtype = (x ? x : y)->dtype;
    for (int i = 0; x && y && i < shape.rank; i++)
        shape.dims[i] = dim_larger(dim_select(condition, x->shape.dims[i], y->shape.dims[i]), 0);
    Type type = {real_type(dtype), stored_shape(shape, dtype)};
    Value *first = read_way(t, condition, x, type),
          *second = read_way(t, dim_not(condition), y, type);
    Tensor *merged = tensor_of_type(t, ir_merge(t->b, condition, first, second), dtype);
    merged->choice = arena_copy(t->arena, &(Choice){condition, {x, y}}, sizeof(Choice));
    Allocation *allocation = merged->storage->allocation;
    for (int i = 0; i < 2; i++) {
        allocation->has_unsure_strides |=
            ways[i] &&
            (!tensor_is_contiguous(ways[i]) || ways[i]->storage->allocation->has_unsure_strides);
        if (!ways[i] || ways[i]->storage->allocation->function != t->b->function)
            continue;
        allocation->merged_from[i] = ways[i]->storage->allocation;
        VEC_PUSH(t->arena, allocation->merged_from[i]->merged_into, allocation);
    }
    return merged;
}

static void outdate_results(const Allocation *source, const Allocation *written) {
    VEC_EACH (result, source->merged_into) {
        if (*result != written && !(*result)->is_outdated) {
            (*result)->is_outdated = true;
            outdate_results(*result, written);
        }
    }
}

static void outdate_sources(Allocation *result, const Allocation *written) {
    for (int i = 0; i < 2; i++) {
        Allocation *source = result->merged_from[i];
        result->merged_from[i] = NULL;
        if (!source)
            continue;
        source->is_outdated = true;
        outdate_sources(source, written);
        outdate_results(source, written);
    }
}

void outdate_merged(Allocation *written) {
    outdate_results(written, written);
    outdate_sources(written, written);
}
