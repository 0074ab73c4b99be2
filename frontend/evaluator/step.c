/* Rows that work on all the parameters of a module or an optimizer. */
#include "frontend/evaluator/gradients.h"
#include "frontend/tensor/storage.h"

/* NULL if it has no gradient here. A parameter that is not loaded yet stays so. */
static Leaf *leaf_with_gradient(Tracer *t, const Stored *parameter) {
    Leaf *leaf = parameter->entry == t->b->function ? parameter->current->leaf : NULL;
    return leaf && !dim_equal(settled(t, leaf->has_grad), 0) ? leaf : NULL;
}

bool update_parameter(Tracer *t, Optimized optimized) {
    const Stored *parameter = optimized.parameter;
    const Leaf *leaf = leaf_with_gradient(t, parameter);
    if (!leaf)
        return false;
    Guard guard = exchange_guard(t, guard_and(t->b->guard, leaf->has_grad));
    Position before = t->at;
    mark_origin(t);
    t->at.no_grad = t->b->origin;
    t->at.in_step = true;
    Value *weight = tensor_peek(t, parameter->current);
    tensor_write(
        t, parameter->current,
        ir_update(t->b, parameter->global, optimized.group, weight, tensor_peek(t, leaf->grad)));
    t->at = before;
    t->b->guard = guard;
    return true;
}

static Object step(Tracer *t) {
    require_step(t);
    Optimizer *optimizer = arg(t, "self").optimizer;
    bool has_gradient = false;
    optimizer->is_stepped = true;
    VEC_EACH (optimized, optimizer->parameters)
        has_gradient |= update_parameter(t, *optimized);
    if (!has_gradient)
        add_help(t->ctx,
                 trace_warning(t, CODE_NO_GRADIENT,
                               "changes nothing: no parameter of `%s` has a gradient here",
                               clipped(t, optimizer->name->string)),
                 "call `backward()` on the loss first, and `zero_grad()` before that");
    return NONE;
}

static void clear_gradient(Tracer *t, const Stored *parameter) {
    Leaf *leaf = leaf_with_gradient(t, parameter);
    if (leaf && bool_arg(t, "set_to_none")) {
        set_leaf_gradient(t, leaf, NULL);
    } else if (leaf) {
        Guard guard = exchange_guard(t, guard_and(t->b->guard, leaf->has_grad));
        invoke(t, "Tensor.zero_", OBJECTS(TENSOR(leaf->grad)));
        t->b->guard = guard;
    }
}

static Object zero_optimizer_gradients(Tracer *t) {
    const Optimizer *optimizer = arg(t, "self").optimizer;
    spend(t, optimizer->parameters.count);
    VEC_EACH (optimized, optimizer->parameters)
        clear_gradient(t, optimized->parameter);
    return NONE;
}

static Object zero_module_gradients(Tracer *t) {
    require_step(t);
    NamedMembers parameters = distinct_members(t, arg(t, "self").module, true);
    VEC_EACH (named, parameters)
        clear_gradient(t, named->member->stored);
    return NONE;
}

static Object set_requires_grad(Tracer *t) {
    NamedMembers parameters = distinct_members(t, arg(t, "self").module, true);
    VEC_EACH (named, parameters)
        tensor_set_requires_grad(t, stored_tensor(t, named->member->stored),
                                 bool_arg(t, "requires_grad"));
    return arg(t, "self");
}

/* A parameter or a buffer for which a tensor of a dictionary stands during a call. */
typedef struct {
    Stored *stored;
    Tensor *own;
    Dict *dict;
    Object name;
} Swap;

typedef VEC(Swap) Swaps;

static void list_swaps(Tracer *t, const Module *module, Dict *dict, Swaps *swaps) {
    NamedMembers members = stored_members(t, module);
    Object by_name = new_dict(t);
    for (int i = 0; i < members.count; i++)
        dict_set(t, by_name.dict, STRING(members.items[i].name), INT(i));
    for (int i = 0; i < dict->keys.count; i++) {
        Object name = dict->keys.items[i];
        const Object *place = dict_find(t, by_name.dict, name);
        if (!place)
            fail(t, CODE_UNKNOWN_NAME, "finds no parameter or buffer `%s` in `%s`",
                 clipped(t, object_text(t, name)), module_name(module));
        if (!is_tensor(dict->values.items[i]))
            fail(t, CODE_BAD_ARGUMENT, "takes a tensor for `%s`, not %s", name.string,
                 describe(t, dict->values.items[i]));
        Stored *stored = members.items[place->integer].member->stored;
        VEC_PUSH(t->arena, *swaps, (Swap){stored, stored_tensor(t, stored), dict, name});
    }
}

static Swaps read_swaps(Tracer *t, const Module *module, Object given) {
    Swaps swaps = {0};
    const Sequence *dicts = is_sequence(given) ? given.sequence : new_tuple(t, 1, &given).sequence;
    VEC_EACH (dict, *dicts) {
        if (dict->kind != OBJ_DICT)
            fail_with_help(t, CODE_BAD_ARGUMENT, "write `dict(module.named_parameters())`",
                           "takes a dictionary of tensors, not %s", describe(t, *dict));
        list_swaps(t, module, dict->dict, &swaps);
    }
    return swaps;
}

static Object functional_call(Tracer *t) {
    Object module = arg(t, "module"), args = arg(t, "args");
    if (module.kind != OBJ_MODULE)
        fail(t, CODE_BAD_ARGUMENT, "takes a layer, not %s", describe(t, module));
    if (in_setup(t) || !bool_arg(t, "tie_weights"))
        fail(t, CODE_UNSUPPORTED,
             in_setup(t) ? "cannot give an initial value" : "cannot untie weights");
    Swaps swaps = read_swaps(t, module.module, arg(t, "parameter_and_buffer_dicts"));
    Arguments arguments = args.kind == OBJ_TUPLE
                              ? positional(t, args.sequence->count, args.sequence->items)
                              : positional(t, !is_none(args), &args);
    if (has_arg(t, "kwargs"))
        add_keywords(t, &arguments, arg(t, "kwargs"));
    VEC_EACH (swap, swaps)
        swap->stored->current = dict_get(t, swap->dict, swap->name).tensor;
    t->at.subject = NULL;
    Object result = call_module(t, module.module, arguments);
    /* A buffer that forward assigned goes back to the dictionary. */
    VEC_EACH (swap, swaps)
        if (swap->stored->current != dict_get(t, swap->dict, swap->name).tensor)
            dict_set(t, swap->dict, swap->name, TENSOR(swap->stored->current));
    VEC_EACH (swap, swaps)
        swap->stored->current = swap->own;
    return result;
}

const Operation step_operations[] = {
    {"step(self)", OPTIMIZER, step, 0},
    {"zero_grad(self, set_to_none: bool = True)", OPTIMIZER, zero_optimizer_gradients, 0},
    {"zero_grad(self, set_to_none: bool = True)", MODULE, zero_module_gradients, 0},
    {"requires_grad_(self, requires_grad: bool = True)", MODULE, set_requires_grad, 0},
    {"functional_call(module, parameter_and_buffer_dicts, args=None, kwargs=None, *, "
     "tie_weights: bool = True, strict: bool = False)",
     TORCH_FUNC, functional_call, 0},
    {0},
};
