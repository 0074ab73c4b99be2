/* Rows that turn data into tensors, and tensors into other types and onto other devices. */
#include <string.h>

#include "frontend/evaluator/evaluator.h"
#include "frontend/tensor/facts.h"
#include "frontend/tensor/storage.h"

Device parse_device(Tracer *t, const char *name) {
    Device device;
    if (t->program->is_distributed && !strncmp(name, "cuda:", 5))
        reject(t, CODE_UNSUPPORTED, "write `cuda`: each rank takes a GPU of its own",
               "`--distributed` cannot use `%s`", clipped(t, name));
    if (device_from_name(name, t->program->home, &device))
        return device;
    bool is_real = !strncmp(name, "mps", 3) || !strncmp(name, "xpu", 3) || !strcmp(name, "meta");
    reject(t, is_real ? CODE_UNSUPPORTED : CODE_BAD_VALUE,
           arena_printf(t->arena, "the devices are `cpu`, `cuda`, and `cuda:0` to `cuda:%d`",
                        MAX_GPUS - 1),
           "there is no device `%s`", clipped(t, name));
}

Object to_device(Tracer *t, Object device) {
    if (device.kind == OBJ_DEVICE)
        return device;
    if (device.kind == OBJ_INT)
        device = STRING(arena_printf(t->arena, "cuda:%s", object_text(t, device)));
    if (device.kind != OBJ_STRING)
        reject(t, CODE_BAD_VALUE, NULL, "%s is not a device", describe(t, device));
    return (Object){.kind = OBJ_DEVICE, .device = parse_device(t, device.string)};
}

Tensor *tensor_place(Tracer *t, Tensor *x, Object device, const char *spelling) {
    if (in_setup(t)) /* an initial value is made where its layer is */
        return x;
    Value *value = tensor_read(t, x);
    value = device.beside ? ir_place_beside(t->b, value, tensor_peek(t, device.beside), spelling)
                          : ir_place(t->b, value, device.device, spelling);
    return tensor_arrange_like(t, tensor_of_type(t, value, x->dtype), x);
}

static bool is_nested(Object x) {
    return is_sequence(x) || x.kind == OBJ_RANGE;
}

static void gather_leaves(Tracer *t, Object data, Shape shape, int axis, Sequence *leaves) {
    bool is_leaf = is_number(data) || is_varying(data) ||
                   (is_tensor(data) && dim_equal(shape_count(data.tensor->shape), 1));
    if (!is_leaf && !is_nested(data))
        fail_with_help(t, CODE_BAD_ARGUMENT,
                       is_tensor(data) ? "join tensors with `torch.stack`" : NULL,
                       "cannot make an element of %s", describe(t, data));
    if (axis == shape.rank ? !is_leaf : is_leaf || !dim_equal(length_of(t, data), shape.dims[axis]))
        fail(t, CODE_SHAPE_MISMATCH, "is given lists of different lengths");
    if (is_leaf)
        sequence_append(t, leaves, data);
    for (int64_t i = 0; !is_leaf && i < dim_fixed(shape.dims[axis]); i++)
        gather_leaves(t, item_at(t, data, i), shape, axis + 1, leaves);
}

static Value *literal(Tracer *t, const Sequence *numbers, ScalarType dtype, Shape shape) {
    Type type = {real_type(dtype), stored_shape(shape, dtype)};
    void *data = arena_alloc(t->arena, (size_t)type_bytes(type));
    int64_t next = 0;
    VEC_EACH (number, *numbers) {
        scalar_write(type.dtype, data, next++, number_scalar(t, *number, dtype));
        if (is_complex_type(dtype))
            scalar_write(type.dtype, data, next++,
                         scalar_from_double(type.dtype, imag_part(*number)));
    }
    return ir_literal(t->b, type, data);
}

static Value *joined_leaves(Tracer *t, const Sequence *leaves, ScalarType dtype, Shape shape) {
    Value **parts = NEW_ARRAY(t->arena, Value *, leaves->count);
    for (int i = 0; i < leaves->count; i++) {
        Object leaf = leaves->items[i];
        if (is_tensor(leaf))
            leaf = TENSOR(tensor_reshape(t, tensor_detach(t, leaf.tensor), SCALAR_SHAPE));
        parts[i] = read_operand(t, leaf, dtype, SHAPE(1));
    }
    return ir_reshape(t->b, ir_concat(t->b, leaves->count, parts, 0), stored_shape(shape, dtype));
}

Tensor *tensor_from_data(Tracer *t, Object data, ScalarType dtype) {
    if (is_tensor(data)) {
        Tensor *copy = tensor_copy(t, tensor_detach(t, data.tensor));
        return dtype == DT_UNSET ? copy : tensor_cast(t, copy, dtype);
    }
    Shape shape = SCALAR_SHAPE;
    for (Object x = data; is_nested(x); x = length_of(t, x) ? item_at(t, x, 0) : NONE) {
        shape.dims[shape.rank++] = DIM(length_of(t, x));
        check_shape(t, shape);
    }
    Sequence *leaves = new_list(t, 0, NULL).sequence;
    gather_leaves(t, data, shape, 0, leaves);
    ScalarType inferred = leaves->count ? DT_UNSET : DT_F32;
    bool has_tensor = false;
    VEC_EACH (leaf, *leaves) {
        inferred = promote_types(inferred, result_type(1, leaf));
        has_tensor |= !is_number(*leaf);
    }
    dtype = dtype == DT_UNSET ? inferred : dtype;
    Value *value = has_tensor ? joined_leaves(t, leaves, dtype, shape)
                   : leaves->count <= 1
                       ? read_operand(t, leaves->count ? *leaves->items : INT(0), dtype, shape)
                       : literal(t, leaves, dtype, shape);
    return tensor_of_type(t, value, dtype);
}

static int element_bytes(ScalarType dtype) {
    return dtype_bytes(real_type(dtype)) * (is_complex_type(dtype) ? 2 : 1);
}

static bool is_bound(Tracer *t, const Tensor *x) {
    return tensor_device(t, x) && !value_facts(t, storage_value(t, x->storage))->is_free;
}

/* `device` may be None. The narrower type is the one that travels. */
static Tensor *convert(Tracer *t, Tensor *x, ScalarType dtype, Object device,
                       const char *spelling) {
    if (is_none(device) || in_setup(t))
        return tensor_cast(t, x, dtype);
    device = to_device(t, device);
    Device from = tensor_device(t, x),
           to = device.beside ? tensor_device(t, device.beside) : device.device;
    if (dtype == x->dtype && from != DEVICE_NONE && from == to) {
        if (!device.beside)
            tensor_pin(t, x, spelling);
        return x;
    }
    if (device.beside && device.beside->storage->allocation == x->storage->allocation)
        return tensor_cast(t, x, dtype);
    Tensor *sent = element_bytes(dtype) < element_bytes(x->dtype) ? tensor_cast(t, x, dtype) : x;
    Tensor *result = tensor_cast(t, tensor_place(t, sent, device, spelling), dtype);
    if (dtype == x->dtype && (!is_bound(t, x) || (device.beside && !is_bound(t, device.beside))))
        note_move(t, result, x);
    return result;
}

static Object beside(Tensor *x) {
    return (Object){.kind = OBJ_DEVICE, .beside = x};
}

static Tensor *with_memory_format(Tracer *t, Tensor *x) {
    int order[MAX_RANK];
    if (word_arg_is(t, "memory_format", "torch.contiguous_format"))
        return tensor_contiguous_or_link(t, x);
    if (!word_arg_is(t, "memory_format", "torch.channels_last"))
        return x;
    if (x->shape.rank != 4)
        fail(t, CODE_SHAPE_MISMATCH, "needs 4 dimensions for `torch.channels_last`, not shape %s",
             shape_text(t->arena, x->shape));
    channels_last_order(4, order);
    return tensor_arrange(t, x, order);
}

static Tensor *clone_tensor(Tracer *t, Tensor *x) {
    return tensor_arrange_like(t, tensor_copy(t, x), x);
}

static Object to(Tracer *t) {
    Tensor *x = tensor_arg(t, "input"),
           *other = has_arg(t, "other") ? tensor_arg(t, "other") : NULL;
    Object device = other ? beside(other) : has_arg(t, "device") ? arg(t, "device") : NONE;
    ScalarType dtype = other ? other->dtype : dtype_arg(t, "dtype", x->dtype);
    if (bool_arg(t, "copy"))
        x = clone_tensor(t, x);
    return TENSOR(with_memory_format(t, convert(t, x, dtype, device, ".to()")));
}

static Object to_cpu(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    return TENSOR(convert(t, x, x->dtype, STRING("cpu"), ".cpu()"));
}

static Object to_cuda(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Object device = has_arg(t, "device") ? arg(t, "device") : STRING("cuda");
    return TENSOR(convert(t, x, x->dtype, device, ".cuda()"));
}

static Object to_type(Tracer *t) {
    return TENSOR(tensor_cast(t, tensor_arg(t, "input"), row_data(t)));
}

static Object type_as(Tracer *t) {
    Tensor *other = tensor_arg(t, "other");
    return TENSOR(convert(t, tensor_arg(t, "input"), other->dtype, beside(other), ".type_as()"));
}

static Object device_of_constructor(const char *name) {
    return STRING(strstr(name, ".cuda.") ? "cuda" : "cpu");
}

/* `torch.FloatTensor(x)`, from a tensor, from data, or from sizes. */
static Object old_constructor(Tracer *t) {
    const Sequence *data = sequence_arg(t, "data");
    Object first = data->count ? data->items[0] : new_list(t, 0, NULL);
    bool is_size = is_whole(first) || (is_sequence(first) && first.sequence->is_size);
    if (!is_size && data->count > 1)
        fail(t, CODE_BAD_ARGUMENT, "takes sizes, or one list or tensor");
    if (is_size)
        first = invoke(t, "torch.empty", data->count, data->items);
    Tensor *x = is_tensor(first) ? tensor_cast(t, first.tensor, row_data(t))
                                 : tensor_from_data(t, first, row_data(t));
    return TENSOR(convert(t, x, x->dtype, device_of_constructor(t->at.subject), t->at.subject));
}

static Object type(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Object wanted = arg(t, "dtype");
    if (wanted.kind == OBJ_DTYPE)
        return TENSOR(tensor_cast(t, x, wanted.dtype));
    const Object *named =
        wanted.kind == OBJ_STRING ? library_find(t, NULL, wanted.string) : &wanted;
    const Overloads *old = named && named->kind == OBJ_FUNCTION ? named->callable->overloads : NULL;
    if (!old || old->overloads.items[0]->run != old_constructor)
        fail(t, CODE_BAD_ARGUMENT, "takes a dtype, not %s", describe(t, wanted));
    return TENSOR(
        convert(t, x, old->overloads.items[0]->data, device_of_constructor(old->name), old->name));
}

static Object from_data(Tracer *t) {
    ScalarType inherited = has_arg(t, "input") ? tensor_arg(t, "input")->dtype : DT_UNSET;
    return TENSOR(tensor_from_data(t, arg(t, "data"), dtype_arg(t, "dtype", inherited)));
}

static Object as_tensor(Tracer *t) {
    Object data = arg(t, "data");
    Tensor *x = is_tensor(data) ? data.tensor : from_data(t).tensor;
    return TENSOR(convert(t, x, dtype_arg(t, "dtype", x->dtype), arg(t, "device"), "device="));
}

static Object device(Tracer *t) {
    Object name = arg(t, "type");
    if (has_arg(t, "index") && !word_arg_is(t, "type", "cpu"))
        name = STRING(
            arena_printf(t->arena, "%s:%s", object_text(t, name), object_text(t, arg(t, "index"))));
    return to_device(t, name);
}

static Object device_of(Tracer *t) {
    return beside(tensor_arg(t, "input"));
}

static Object clone(Tracer *t) {
    return TENSOR(with_memory_format(t, clone_tensor(t, tensor_arg(t, "input"))));
}

static Object contiguous(Tracer *t) {
    return TENSOR(with_memory_format(t, tensor_arg(t, "input")));
}

/* `copy_` may cross devices, and `fill_` takes a scalar from any. */
static Object copy(Tracer *t) {
    Tensor *x = tensor_arg(t, "input");
    Object source = has_arg(t, "src")     ? arg(t, "src")
                    : has_arg(t, "value") ? arg(t, "value")
                                          : INT(0);
    if (is_tensor(source) && has_arg(t, "value") && source.tensor->shape.rank > 0)
        fail(t, CODE_SHAPE_MISMATCH, "takes a scalar, not %s", describe(t, source));
    if (is_tensor(source))
        source = TENSOR(tensor_place(t, source.tensor, beside(x), ".copy_()"));
    return TENSOR(tensor_of_type(t, read_operand(t, source, x->dtype, x->shape), x->dtype));
}

#define TO_OPTIONS "non_blocking: bool = False, copy: bool = False, *, memory_format: str = None)"

const Operation conversion_operations[] = {
    {"to(input: Tensor, device: device = None, dtype: dtype = None, " TO_OPTIONS,
     METHOD | OWN_ORDER, to, 0},
    {"to(input: Tensor, dtype: dtype, " TO_OPTIONS, METHOD | OWN_ORDER, to, 0},
    {"to(input: Tensor, other: Tensor, " TO_OPTIONS, METHOD | OWN_ORDER, to, 0},
    {"cpu(input: Tensor)", METHOD | OWN_ORDER, to_cpu, 0},
    {"cuda(input: Tensor, device: device = None, non_blocking: bool = False)", METHOD | OWN_ORDER,
     to_cuda, 0},
    {"bool(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_BOOL},
    {"byte(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_U8},
    {"int(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_I32},
    {"long(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_I64},
    {"float(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_F32},
    {"double(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_F64},
    {"cfloat(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_C64},
    {"cdouble(input: Tensor)", METHOD | OWN_ORDER, to_type, DT_C128},
    {"type(input: Tensor, dtype, non_blocking: bool = False)", METHOD | OWN_ORDER, type, 0},
    {"type_as(input: Tensor, other: Tensor)", METHOD | OWN_ORDER, type_as, 0},
    {"BoolTensor(*data)", TORCH | TORCH_CUDA, old_constructor, DT_BOOL},
    {"ByteTensor(*data)", TORCH | TORCH_CUDA, old_constructor, DT_U8},
    {"IntTensor(*data)", TORCH | TORCH_CUDA, old_constructor, DT_I32},
    {"LongTensor(*data)", TORCH | TORCH_CUDA, old_constructor, DT_I64},
    {"FloatTensor(*data)", TORCH | TORCH_CUDA, old_constructor, DT_F32},
    {"Tensor(*data)", TORCH, old_constructor, DT_F32},
    {"DoubleTensor(*data)", TORCH | TORCH_CUDA, old_constructor, DT_F64},
    {"tensor(data, *, dtype: dtype = None)", TORCH | FACTORY, from_data, 0},
    {"new_tensor(input: Tensor, data, *, dtype: dtype = None)", METHOD | LIKE, from_data, 0},
    {"as_tensor(data, dtype: dtype = None, device: device = None)", TORCH | OWN_ORDER, as_tensor,
     0},
    {"device(type: device, index: int = None)", TORCH, device, 0},
    {"device(input: Tensor)", PROPERTY, device_of, 0},
    {"clone(input: Tensor, *, memory_format: str = None)", TORCH | METHOD | OWN_ORDER, clone, 0},
    {"contiguous(input: Tensor, memory_format: str = 'torch.contiguous_format')",
     METHOD | OWN_ORDER, contiguous, 0},
    {"copy(input: Tensor, src: Tensor | number, non_blocking: bool = False)", METHOD | INPLACE_ONLY,
     copy, 0},
    {"fill(input: Tensor, value: Tensor | number)", TORCH | METHOD | INPLACE_ONLY | VARYING, copy,
     0},
    {"zero(input: Tensor)", TORCH | METHOD | INPLACE_ONLY | VARYING, copy, 0},
    {0},
};
