/* Calls, and what every operation gets without asking: writes in place, devices, memory order. */
#include <string.h>

#include "frontend/evaluator/iterator.h"
#include "frontend/evaluator/module.h"
#include "frontend/tensor/storage.h"

enum { TENSOR_FORMS = TORCH | FUNCTIONAL | METHOD | PROPERTY | LINALG | SPECIAL | FFT | POINTWISE };

Arguments positional(Tracer *t, int count, const Object *values) {
    Arguments arguments = {NEW_ARRAY(t->arena, Argument, count), count, count};
    for (int i = 0; i < count; i++)
        arguments.items[i].value = values[i];
    return arguments;
}

Arguments with_receiver(Tracer *t, Object receiver, Arguments arguments) {
    int count = arguments.count + 1;
    Arguments all = {NEW_ARRAY(t->arena, Argument, count), count, count};
    all.items[0].value = receiver;
    for (int i = 1; i < count; i++)
        all.items[i] = arguments.items[i - 1];
    return all;
}

void write_in_place(Tracer *t, Object target, Object result) {
    if (is_sequence(target) && is_sequence(result) &&
        target.sequence->count == result.sequence->count) {
        for (int i = 0; i < target.sequence->count; i++)
            write_in_place(t, target.sequence->items[i], result.sequence->items[i]);
        return;
    }
    if (!is_tensor(target) || !is_tensor(result))
        fail(t, CODE_BAD_ARGUMENT, "cannot write %s into %s", kind_name(result), kind_name(target));
    Tensor *x = target.tensor, *y = result.tensor;
    if (!expect_shape(t, x->shape, y->shape))
        fail_with_help(t, CODE_SHAPE_MISMATCH, "assign the result instead, as in `x = x + y`",
                       "writes a result of shape %s into a tensor of shape %s",
                       shape_text(t->arena, y->shape), shape_text(t->arena, x->shape));
    if (!can_cast(y->dtype, x->dtype))
        fail_with_help(t, CODE_DTYPE_MISMATCH, "assign the result instead, as in `x = x + y`",
                       "writes a result of type %s into a tensor of type %s",
                       scalar_type_name(y->dtype), scalar_type_name(x->dtype));
    if (x != y)
        tensor_write(t, x, read_operand(t, result, x->dtype, x->shape));
}

/*
 * What `fill_` or `copy_` overwrites gets a gradient of zero, which unlike no gradient still lets
 * an optimizer step. A write to a part of a tensor gives those zeros by itself.
 */
static Object with_zeros_for_target(Tracer *t, Object target, Object result) {
    if (!is_tensor(target) || !is_float_type(target.tensor->dtype) || t->at.no_grad ||
        !tensor_requires_grad(t, target.tensor) ||
        !dim_known_le(shape_count(target.tensor->storage->value->type.shape),
                      shape_count(target.tensor->shape)))
        return result;
    return invoke(t, "_with_zeros_for", OBJECTS(result, target));
}

/* `x.t_()` and `x.detach_()` change what x is; the others change what it holds. */
static void finish_in_place(Tracer *t, Object target, Object result) {
    if (!is_tensor(target) || !is_tensor(result) ||
        target.tensor->storage->allocation != result.tensor->storage->allocation) {
        write_in_place(t, target, result);
        return;
    }
    const Allocation *allocation = target.tensor->storage->allocation;
    if (allocation->stored && allocation->stored->kind == GLOBAL_PARAMETER &&
        target.tensor == allocation->stored->current)
        reject_parameter_write(t, allocation->stored);
    if (allocation->function != t->b->function)
        fail(t, CODE_UNSUPPORTED, "cannot change a tensor that is a module's argument");
    require_guard(t, allocation->guard, "whether this tensor is changed");
    *target.tensor = *result.tensor;
}

/* PyTorch's test: strides grow from the channels outwards, with gaps or not, on axes of size 1 too.
 */
static bool is_channels_last(Object x, int rank) {
    if (!is_tensor(x) || x.tensor->shape.rank != rank || (rank != 4 && rank != 5))
        return false;
    const View *view = &x.tensor->view;
    int order[MAX_RANK];
    channels_last_order(rank, order);
    int64_t least = 1;
    for (int i = rank - 1; i >= 0; i--) {
        int axis = order[i];
        if (dim_usual(view->strides[axis]) < least ||
            (axis == 0 && least == dim_usual(view->strides[1])))
            return false;
        least = dim_usual(dim_mul(view->strides[axis], view->shape.dims[axis]));
    }
    return true;
}

/* Lays out a new result as its row says. Allocations from `first_new` on were made by the call. */
static Object arrange(Tracer *t, Object result, Forms forms, Arguments arguments,
                      int64_t first_new) {
    if (is_sequence(result) && result.sequence->count && is_tensor(result.sequence->items[0]))
        VEC_EACH (item, *result.sequence)
            *item = arrange(t, *item, forms, arguments, first_new);
    if (!is_tensor(result) || result.tensor->storage->allocation->number < first_new)
        return result;
    int order[MAX_RANK], rank = result.tensor->shape.rank;
    Object operands[4];
    int count = 0;
    VEC_EACH (argument, arguments)
        if (forms & POINTWISE && is_tensor(argument->value) && count < COUNT_OF(operands))
            operands[count++] = argument->value;
    if (forms & CHANNELS_LAST && is_channels_last(arguments.items[0].value, rank))
        channels_last_order(rank, order);
    else
        pointwise_order(result.tensor->shape, count, operands, order);
    Tensor *arranged = tensor_arrange(t, result.tensor, order);
    arranged->storage->allocation->has_unsure_strides =
        count > 0 && operands[0].tensor->storage->allocation->has_unsure_strides;
    return TENSOR(arranged);
}

static Object place_result(Tracer *t, const Definition *definition, Object result, Object first,
                           Object device) {
    if (!is_tensor(result))
        return result;
    if (!is_none(device))
        return TENSOR(tensor_place(t, result.tensor, to_device(t, device), "device="));
    if (!(definition->forms & LIKE) || !is_tensor(first))
        return result;
    Object beside = {.kind = OBJ_DEVICE, .beside = first.tensor};
    return TENSOR(tensor_place(t, result.tensor, beside, definition->name));
}

Object call_overloads(Tracer *t, const Overloads *overloads, Arguments arguments) {
    if (arguments.count && is_partial_list(t, arguments.items[0].value) &&
        partial_list_form(t, overloads))
        overloads = partial_list_form(t, overloads);
    Position before = t->at;
    if (!t->at.subject)
        t->at.subject = overloads->name;
    t->at.in_python = (in_user_code(t) || t->at.in_python) &&
                      overloads->overloads.items[0]->forms & (PYTHON | MATH);
    if (overloads->overloads.items[0]->forms & REFUSED)
        overloads->overloads.items[0]->run(t);
    if (overloads->overloads.items[0]->forms & TENSOR_FORMS)
        mark_origin(t);
    /* Only Python's own functions read an iterator item by item. */
    if (!(overloads->overloads.items[0]->forms & (PYTHON | LIST)))
        VEC_EACH (argument, arguments)
            argument->value = listed(t, argument->value);
    keep_host_scalars_apart(t, overloads->overloads.items[0], arguments);
    Frame frame;
    Extras extras;
    const Definition *definition = bind_overload(t, overloads, arguments, &frame, &extras);
    Forms forms = definition->forms;
    Object first = frame.body->parameters.count ? arg_at(t, 0) : NONE;
    bool is_in_place = overloads->is_in_place ||
                       (forms & TENSOR_FORMS && has_arg(t, "inplace") && bool_arg(t, "inplace"));
    int64_t first_new = t->allocation_count;

    Object result = definition->run ? definition->run(t) : run_frame(t);
    if (is_in_place) {
        bool is_fresh =
            is_tensor(result) && result.tensor->storage->allocation->number >= first_new;
        finish_in_place(t, first,
                        forms & INPLACE_ONLY && is_fresh ? with_zeros_for_target(t, first, result)
                                                         : result);
        result = first;
    } else if (!is_none(extras.out)) {
        write_in_place(t, extras.out, result);
        result = extras.out;
    } else if (forms & TENSOR_FORMS) {
        if (forms & (FACTORY | LIKE))
            result = place_result(t, definition, result, first, extras.device);
        if (!(forms & OWN_ORDER))
            result = arrange(t, result, forms, arguments, first_new);
        if (is_tensor(result) && forms & (FACTORY | LIKE) && strstr(definition->name, "empty"))
            result.tensor->storage->allocation->is_empty = true;
        if (is_tensor(result) && is_true(t, extras.requires_grad))
            tensor_set_requires_grad(t, result.tensor, true);
    }
    t->at = before;
    return result;
}

static Object call_class(Tracer *t, const Class *class, Arguments arguments) {
    const char *subject = t->at.subject;
    if (!subject)
        t->at.subject = arena_printf(t->arena, "nn.%s", class->name);
    Module *module = construct(t, class, arguments);
    t->at.subject = subject;
    return MODULE_OBJECT(module);
}

Object call_object(Tracer *t, Object callee, Arguments arguments) {
    if (callee.kind == OBJ_MODULE)
        return call_module(t, callee.module, arguments);
    if (callee.kind == OBJ_CLASS)
        return call_class(t, callee.class, arguments);
    if (callee.kind != OBJ_FUNCTION)
        reject(t, CODE_BAD_VALUE, NULL, "%s cannot be called", describe(t, callee));
    const Definition *definition = callee.callable->overloads->overloads.items[0];
    if (!definition->body->file)
        return call_method(t, callee.callable->receiver.module, definition, arguments);
    if (callee.callable->is_bound)
        arguments = with_receiver(t, callee.callable->receiver, arguments);
    return call_overloads(t, callee.callable->overloads, arguments);
}

Object invoke(Tracer *t, const char *name, int count, const Object *args) {
    const Object *callee = library_find(t, strchr(name, '.') ? NULL : "private", name);
    if (!callee)
        internal_error(t->ctx, "there is no operation `%s`", name);
    return call_object(t, *callee, positional(t, count, args));
}
