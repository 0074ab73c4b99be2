/* Rows that ask about a tensor, or touch its aliasing and its gradient; and those that cannot be.
 */
#include <float.h>

#include "frontend/evaluator/evaluator.h"
#include "frontend/tensor/storage.h"

static Object size(Tracer *t) {
    Shape shape = tensor_arg(t, "input")->shape;
    if (!has_arg(t, "dim"))
        return new_size(t, shape);
    if (shape.rank == 0)
        fail(t, CODE_INDEX_OUT_OF_RANGE, "is given a dim of a tensor that has no dimensions");
    return size_object(shape.dims[axis_arg(t, "dim", shape.rank)]);
}

static const Tensor *input_with_strides(Tracer *t) {
    const Tensor *x = tensor_arg(t, "input");
    if (x->storage->allocation->has_unsure_strides)
        fail_with_help(t, CODE_DATA_DEPENDENT, "call `.contiguous()` in the branch",
                       "asks for strides that depend on the way that a condition took");
    return x;
}

static Object stride(Tracer *t) {
    const Tensor *x = input_with_strides(t);
    Shape strides = x->shape;
    Dim next = DIM(1); /* for an axis of size 1, whose stride views do not keep */
    for (int i = x->shape.rank - 1; i >= 0; i--) {
        Dim step = dim_div(x->view.strides[i], is_complex_type(x->dtype) ? 2 : 1);
        strides.dims[i] = dim_equal(x->shape.dims[i], 1) ? next : step;
        next = dim_mul(strides.dims[i], x->shape.dims[i]);
    }
    return has_arg(t, "dim") ? size_object(strides.dims[axis_arg(t, "dim", x->shape.rank)])
                             : new_size(t, strides);
}

static Object rank(Tracer *t) {
    return INT(tensor_arg(t, "input")->shape.rank);
}

static Object numel(Tracer *t) {
    Object x = arg_at(t, 0);
    return is_tensor(x) ? size_object(shape_count(x.tensor->shape))
                        : invoke(t, "math.prod", OBJECTS(x));
}

static Object dtype(Tracer *t) {
    return DTYPE(tensor_arg(t, "input")->dtype);
}

static Object is_floating_point(Tracer *t) {
    return BOOL(is_float_type(tensor_arg(t, "input")->dtype));
}

static Object is_complex(Tracer *t) {
    return BOOL(is_complex_type(tensor_arg(t, "input")->dtype));
}

static Object is_known_contiguous(Tracer *t) {
    return BOOL(tensor_is_contiguous(tensor_arg(t, "input")));
}

/* `x[:, :n]` is contiguous where `n` takes all of the axis, or none. */
static Object is_contiguous(Tracer *t) {
    View view = stored_view(input_with_strides(t)), dense = view_whole(view.shape);
    Dim holds = DIM(1);
    for (int i = 0; i < view.shape.rank; i++)
        holds = dim_and(holds, dim_or(dim_le(view.shape.dims[i], 1),
                                      dim_eq(view.strides[i], dense.strides[i])));
    return condition_object(settled(t, dim_or(holds, dim_le(shape_count(view.shape), 0))));
}

static Object is_a_tensor(Tracer *t) {
    require_settled(t, arg(t, "obj"));
    return BOOL(is_tensor(arg(t, "obj")));
}

static Object detach(Tracer *t) {
    Tensor *detached = tensor_detach(t, tensor_arg(t, "input"));
    detached->storage->is_data = row_data(t);
    return TENSOR(detached);
}

/* What `with` takes. */
static Object grad_mode(Tracer *t) {
    return (Object){OBJ_NAMESPACE,
                    .string = row_data(t) ? "torch.enable_grad()" : "torch.no_grad()"};
}

static Tensor *complex_arg(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    if (!is_complex_type(x->dtype))
        fail(t, CODE_DTYPE_MISMATCH, "needs a complex tensor, not %s", describe(t, TENSOR(x)));
    return x;
}

static Object part(Tracer *t) {
    if (row_data(t) == 0 && !is_complex_type(tensor_arg(t, "input")->dtype))
        return arg(t, "input");
    return TENSOR(tensor_part(t, complex_arg(t), row_data(t)));
}

static Object view_as_real(Tracer *t) {
    return TENSOR(tensor_as_real(t, complex_arg(t)));
}

static Object view_as_complex(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    if (!is_float_type(x->dtype) || x->shape.rank == 0 ||
        !dim_equal(x->shape.dims[x->shape.rank - 1], 2))
        fail(t, is_float_type(x->dtype) ? CODE_SHAPE_MISMATCH : CODE_DTYPE_MISMATCH,
             "needs floats whose last dimension has size 2, not %s", describe(t, TENSOR(x)));
    return TENSOR(tensor_as_complex(t, x));
}

static Object index_put(Tracer *t) {
    Tensor *result = tensor_copy(t, tensor_arg(t, "input"));
    const Sequence *indices = sequence_arg(t, "indices");
    tensor_index_put(t, result, new_tuple(t, indices->count, indices->items), arg(t, "values"),
                     bool_arg(t, "accumulate"));
    return TENSOR(result);
}

static Object new_torch_size(Tracer *t) {
    return new_size(t, ints_arg(t, "sizes"));
}

static Object default_dtype(Tracer *t) {
    (void)t;
    return DTYPE(DT_F32);
}

static Object result_type_of(Tracer *t) {
    return DTYPE(result_type(OBJECTS(arg_at(t, 0), arg_at(t, 1))));
}

static Object promoted_type(Tracer *t) {
    return DTYPE(promote_types(arg_at(t, 0).dtype, arg_at(t, 1).dtype));
}

static Object finfo(Tracer *t) {
    DType type = real_type(dtype_arg(t, "type", DT_F32));
    if (!dtype_is_float(type))
        fail(t, CODE_DTYPE_MISMATCH, "needs a float type, not %s", dtype_torch_name(type));
    bool is_wide = type == DT_F64;
    Object max = FLOAT(is_wide ? DBL_MAX : FLT_MAX), tiny = FLOAT(is_wide ? DBL_MIN : FLT_MIN);
    return new_named_tuple(t, "bits eps max min tiny smallest_normal resolution",
                           OBJECTS(INT(8 * dtype_bytes(type)),
                                   FLOAT(is_wide ? DBL_EPSILON : FLT_EPSILON), max,
                                   FLOAT(-max.real), tiny, tiny, FLOAT(is_wide ? 1e-15 : 1e-6)));
}

static Object iinfo(Tracer *t) {
    ScalarType type = dtype_arg(t, "type", DT_I64);
    if (type != DT_U8 && type != DT_I32 && type != DT_I64)
        fail(t, CODE_DTYPE_MISMATCH, "needs an integer type, not %s", scalar_type_name(type));
    return new_named_tuple(t, "bits max min",
                           OBJECTS(INT(8 * dtype_bytes(type)),
                                   INT(fold_identity(FOLD_MIN, type).integer),
                                   INT(fold_identity(FOLD_MAX, type).integer)));
}

static Object item(Tracer *t) {
    return tensor_item(t, tensor_arg(t, "input"));
}

static Object places_of_mask(Tracer *t) {
    return TENSOR(true_places(t, tensor_arg(t, "mask")));
}

static Object needs_contents(Tracer *t) {
    fail_with_help(t, CODE_DATA_DEPENDENT,
                   "leave it a tensor, and choose with `torch.where` or `masked_fill`",
                   "needs a tensor's contents, which are not known while compiling");
}

static Object asks_for_device(Tracer *t) {
    fail_with_help(t, CODE_UNSUPPORTED, "leave the test out: new tensors follow their uses",
                   "cannot be answered, since devices are worked out after the statements");
}

const Operation tensor_operations[] = {
    {"shape(input: Tensor)", PROPERTY, size, 0},
    {"size(input: Tensor, dim: int = None)", METHOD, size, 0},
    {"stride(input: Tensor, dim: int = None)", METHOD, stride, 0},
    {"dim|ndimension(input: Tensor)", METHOD, rank, 0},
    {"ndim(input: Tensor)", PROPERTY, rank, 0},
    {"numel(input: Tensor)", TORCH | METHOD, numel, 0},
    {"nelement(input: Tensor)", METHOD, numel, 0},
    {"numel(self: ints)", LIST | VARYING, numel, 0},
    {"dtype(input: Tensor)", PROPERTY, dtype, 0},
    {"is_floating_point(input: Tensor)", TORCH | METHOD, is_floating_point, 0},
    {"is_complex(input: Tensor)", TORCH | METHOD, is_complex, 0},
    {"is_contiguous(input: Tensor)", METHOD, is_contiguous, 0},
    {"_is_known_contiguous(input: Tensor)", INTERNAL, is_known_contiguous, 0},
    {"is_tensor(obj)", TORCH | OWN_ORDER, is_a_tensor, 0},
    {"detach(input: Tensor)", TORCH | METHOD | INPLACE, detach, 0},
    {"data(input: Tensor)", PROPERTY, detach, true},
    {"no_grad|inference_mode()", TORCH, grad_mode, false},
    {"enable_grad()", TORCH, grad_mode, true},
    {"real(input: Tensor)", TORCH | PROPERTY, part, 0},
    {"imag(input: Tensor)", TORCH | PROPERTY, part, 1},
    {"view_as_real(input: Tensor)", TORCH, view_as_real, 0},
    {"view_as_complex(input: Tensor)", TORCH, view_as_complex, 0},
    {"index_put(input: Tensor, indices: Tensors, values: Tensor, accumulate: bool = False)",
     TORCH | METHOD | INPLACE, index_put, 0},
    {"Size(sizes: ints = ())", TORCH | VARYING, new_torch_size, 0},
    {"get_default_dtype()", TORCH, default_dtype, 0},
    {"result_type(tensor1: Tensor | number, tensor2: Tensor | number)", TORCH | VARYING,
     result_type_of, 0},
    {"promote_types(type1: dtype, type2: dtype)", TORCH, promoted_type, 0},
    {"finfo(type: dtype = None)", TORCH, finfo, 0},
    {"iinfo(type: dtype)", TORCH, iinfo, 0},

    {"item(input: Tensor)", METHOD, item, 0},
    {"_true_places(mask: Tensor)", INTERNAL, places_of_mask, 0},

    {"numpy()", METHOD | REFUSED, needs_contents, 0},
    {"is_cuda|is_cpu()", PROPERTY | REFUSED, asks_for_device, 0},
    {"get_device()", METHOD | REFUSED, asks_for_device, 0},
    {0},
};
