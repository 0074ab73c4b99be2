/*
 * `reshape` and `contiguous` give an alias or a copy, by the strides. Where those are known only at
 * run time, the result is a copy that is linked to its source: after a write to either, reading the
 * other is refused.
 */
#include "frontend/tensor/storage.h"

static Shape shape_at(Shape shape, int64_t (*end)(Dim)) {
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = DIM(end(shape.dims[i]));
    return shape;
}

/* Whether PyTorch makes an alias at the least or at the largest sizes. NULL is for `contiguous`. */
static bool is_alias_at(View view, const Shape *shape, int64_t (*end)(Dim)) {
    view.offset = DIM(0);
    view.shape = shape_at(view.shape, end);
    for (int i = 0; i < view.shape.rank; i++)
        view.strides[i] = DIM(end(view.strides[i]));
    if (!shape)
        return view_is_contiguous(view);
    Shape wanted = shape_at(*shape, end);
    return !dim_equal(shape_count(wanted), shape_count(view.shape)) ||
           view_reshape(view, wanted, &(View){0});
}

/* An empty tensor has nothing to write to. */
static int64_t least_but_zero(Dim d) {
    return dim_varies(d) ? MAX(dim_min(d), 1) : dim_min(d);
}

static Tensor *linked_if_unsure(Tracer *t, Tensor *result, const Tensor *x, const Shape *shape) {
    bool is_alias = result->storage->allocation == x->storage->allocation;
    bool is_respelled = shape && !dim_equal(shape_count(*shape), shape_count(x->shape));
    bool is_unsure =
        x->storage->allocation->has_unsure_strides || (!is_alias && is_respelled) ||
        (!is_alias && view_varies(x->view) &&
         (is_alias_at(x->view, shape, least_but_zero) || is_alias_at(x->view, shape, dim_max)));
    if (!is_unsure)
        return result;
    result = is_alias ? tensor_copy(t, result) : result;
    tensor_link(t, result, x);
    return result;
}

Tensor *tensor_reshape_or_link(Tracer *t, const Tensor *x, Shape shape) {
    return linked_if_unsure(t, tensor_reshape(t, x, shape), x, &shape);
}

Tensor *tensor_contiguous_or_link(Tracer *t, Tensor *x) {
    return linked_if_unsure(t, tensor_contiguous(t, x), x, NULL);
}
