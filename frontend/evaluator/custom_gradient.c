/*
 * Gradients that are written out: a module's `backward`, and those of built-in operations. The body
 * is traced once, on placeholders for the results and their gradients. It is made of ordinary
 * operations, so it has a gradient in its turn.
 */
#include "frontend/evaluator/gradients.h"
#include "frontend/tensor/facts.h"
#include "frontend/tensor/storage.h"
#include "ir/flow.h"

typedef struct {
    const Sequence *inputs, *results; /* of any objects */
    Value **tracked;                  /* by input: its contents if it needs a gradient, else NULL */
    Values operands;                  /* of the OP_CUSTOM_GRADIENT */
} Custom;

/* False if no input needs a gradient. */
static bool read_inputs(Tracer *t, Custom *custom, const Sequence *inputs) {
    bool is_needed = false;
    *custom = (Custom){inputs, .tracked = NEW_ARRAY(t->arena, Value *, inputs->count)};
    for (int i = 0; i < inputs->count && !t->at.no_grad; i++) {
        Object input = inputs->items[i];
        if (is_tensor(input) && tensor_requires_grad(t, input.tensor)) {
            custom->tracked[i] = tensor_read(t, input.tensor);
            is_needed = true;
        }
    }
    return is_needed;
}

static bool has_gradient(Object x) {
    return is_tensor(x) && x.tensor->dtype == floating_type(x.tensor->dtype);
}

static int count_with_gradient(const Sequence *results) {
    int count = 0;
    VEC_EACH (result, *results)
        count += has_gradient(*result);
    return count;
}

/* The operation has one value, so several results lie end to end, in their widest type. */
static Value *pack(Tracer *t, const Sequence *results) {
    Values parts = {0};
    DType widest = DT_F32;
    VEC_EACH (result, *results) {
        if (has_gradient(*result)) {
            VEC_PUSH(t->arena, parts, tensor_peek(t, result->tensor));
            widest = MAX(widest, VEC_LAST(parts)->type.dtype);
        }
    }
    if (parts.count == 1)
        return parts.items[0];
    VEC_EACH (part, parts)
        *part =
            ir_reshape(t->b, ir_cast(t->b, *part, widest), SHAPE(shape_count((*part)->type.shape)));
    return ir_concat(t->b, parts.count, parts.items, 0);
}

/* A tuple like the results, with the parts of `packed` for those that have gradients. */
static Object unpack(Tracer *t, const Sequence *results, Value *packed) {
    Object unpacked = new_tuple(t, results->count, results->items);
    bool is_alone = count_with_gradient(results) == 1;
    Dim start = {0};
    VEC_EACH (item, *unpacked.sequence) {
        if (!has_gradient(*item))
            continue;
        Tensor *like = item->tensor;
        Shape shape = stored_shape(like->shape, like->dtype);
        Value *part = is_alone ? packed : ir_slice(t->b, packed, 0, start, shape_count(shape));
        part = ir_cast(t->b, ir_reshape(t->b, part, shape), real_type(like->dtype));
        *item = TENSOR(tensor_arrange_like(t, tensor_of_type(t, part, like->dtype), like));
        start = dim_add(start, shape_count(shape));
    }
    return unpacked;
}

static void open_body(Tracer *t, Custom *custom, const Sequence *results, Value *value) {
    custom->results = results;
    VEC_PUSH(t->arena, custom->operands, value);
    for (int i = CUSTOM_SEED; i <= CUSTOM_RESULT; i++)
        VEC_PUSH(t->arena, custom->operands, ir_unary(t->b, OP_PLACEHOLDER, value));
}

static const Sequence *placeholders(Tracer *t, const Custom *custom, int operand) {
    return unpack(t, custom->results, custom->operands.items[operand]).sequence;
}

/* As in PyTorch, a share is summed to its input's shape, and takes its type. */
static void add_share(Tracer *t, Custom *custom, int index, Object share) {
    const Tensor *input = custom->inputs->items[index].tensor;
    if (!is_tensor(share) || !broadcasts_to(t, input->shape, share.tensor->shape))
        reject(t, is_tensor(share) ? CODE_SHAPE_MISMATCH : CODE_BAD_VALUE, NULL,
               "`backward` returns %s as the gradient of %s", describe(t, share),
               describe(t, custom->inputs->items[index]));
    share = invoke(t, "Tensor.sum_to_size", OBJECTS(share, new_size(t, input->shape)));
    Value *pair[] = {custom->tracked[index], read_operand(t, share, input->dtype, input->shape)};
    for (int i = 0; i < COUNT_OF(pair); i++)
        VEC_PUSH(t->arena, custom->operands,
                 ir_place_beside(t->b, pair[i], custom->operands.items[CUSTOM_VALUE], "backward"));
}

/* `shares` has one for each input, or None. Gives the results, with their gradient. */
static Object close_body(Tracer *t, Custom *custom, const Sequence *shares) {
    for (int i = 0; i < MIN(shares->count, custom->inputs->count); i++)
        if (custom->tracked[i] && !is_none(shares->items[i]))
            add_share(t, custom, i, shares->items[i]);
    Value *value = custom->operands.items[CUSTOM_VALUE];
    if (custom->operands.count == CUSTOM_FIRST_INPUT)
        value = ir_unary(t->b, OP_TRACK, ir_unary(t->b, OP_DETACH, value));
    else
        value = ir_value(t->b, OP_CUSTOM_GRADIENT, value->type, (Attributes){0},
                         custom->operands.count, custom->operands.items);
    return unpack(t, custom->results, value);
}

/* Calls `function(seed, result, *inputs, *rest)`, which returns a list with each input's share. */
static Object with_backward(Tracer *t) {
    Object value = arg(t, "value");
    Custom custom;
    if (!read_inputs(t, &custom, sequence_arg(t, "inputs")) || !has_gradient(value))
        return TENSOR(tensor_copy(t, tensor_detach(t, value.tensor)));
    open_body(t, &custom, new_tuple(t, 1, &value).sequence, tensor_peek(t, value.tensor));
    Sequence *args = new_tuple(t, OBJECTS(*placeholders(t, &custom, CUSTOM_SEED)->items,
                                          *placeholders(t, &custom, CUSTOM_RESULT)->items))
                         .sequence;
    splice(t, args, args->count, 0, custom.inputs);
    splice(t, args, args->count, 0, sequence_arg(t, "rest"));
    Object shares = call_object(t, arg(t, "function"), positional(t, args->count, args->items));
    return *close_body(t, &custom, shares.sequence).sequence->items;
}

static const Sequence *frame_arguments(Tracer *t) {
    Sequence *arguments = new_tuple(t, 0, NULL).sequence;
    VEC_EACH (parameter, t->at.frame->body->parameters) {
        Object value = frame_slot(t, parameter->slot)->value;
        splice(t, arguments, arguments->count, 0,
               parameter->is_rest ? value.sequence : new_tuple(t, 1, &value).sequence);
    }
    return arguments;
}

static bool holds_tensor(const Sequence *items, const Tensor *x) {
    VEC_EACH (item, *items)
        if (is_tensor(*item) && item->tensor == x)
            return true;
    return false;
}

/* Forward's variables. One that is a result has the module's gradient, as a saved output has. */
static Scope *saved_variables(Tracer *t, const Custom *custom) {
    Scope *variables = frame_variables(t);
    const Sequence *saved = placeholders(t, custom, CUSTOM_RESULT);
    VEC_EACH (name, variables->names) {
        Object *value = &scope_find(variables, *name)->value;
        for (int i = 0; i < saved->count && is_tensor(*value); i++)
            if (is_tensor(saved->items[i]) && custom->results->items[i].tensor == value->tensor &&
                !holds_tensor(custom->inputs, value->tensor))
                *value = saved->items[i];
    }
    return variables;
}

/* A result that has no gradient is given zeros, or None if it is no tensor. */
static Arguments seeds_of(Tracer *t, const Custom *custom) {
    const Sequence *seeds = placeholders(t, custom, CUSTOM_SEED);
    VEC_EACH (seed, *seeds)
        if (!has_gradient(*seed))
            *seed = is_tensor(*seed) ? invoke(t, "torch.zeros_like", OBJECTS(*seed)) : NONE;
    return positional(t, seeds->count, seeds->items);
}

/* Forward's arguments that the call left out may be left out here too. */
static void check_shares(Tracer *t, const Custom *custom, const Sequence *shares) {
    int count = custom->inputs->count;
    bool fits = shares->count > 0;
    for (int i = 0; i < MAX(count, shares->count); i++) {
        bool has_tensor = i < count && is_tensor(custom->inputs->items[i]);
        fits &= has_tensor ? i < shares->count : i >= shares->count || is_none(shares->items[i]);
    }
    if (!fits)
        reject(t, CODE_BAD_VALUE,
               "return one for each, in order, with None for those that are no tensors",
               "`backward` returns %d gradient%s, which do%s not fit forward's %d argument%s",
               shares->count, shares->count == 1 ? "" : "s", shares->count == 1 ? "es" : "", count,
               count == 1 ? "" : "s");
}

static Object run_backward(Tracer *t, Custom *custom, int64_t first_allocation) {
    Position before = t->at;
    Frame frame = *t->at.frame;
    frame.body = frame.self->backward;
    frame.scope = saved_variables(t, custom);
    frame.result = NONE;
    int binding_count = t->b->function->bindings.count;
    Arguments seeds = seeds_of(t, custom);
    t->at.subject = join_path(t, module_name(frame.self), "backward");
    push_frame(t, &frame);
    bind_arguments(t, seeds);
    t->at.subject = NULL;
    t->at.first_writable = first_allocation;
    Object returned = run_frame(t);
    t->b->function->bindings.count = binding_count; /* they name values that never run */
    point_at(t, frame.result_span);
    mark_origin(t);
    const Sequence *shares =
        returned.kind == OBJ_TUPLE ? returned.sequence : new_tuple(t, 1, &returned).sequence;
    check_shares(t, custom, shares);
    Object results = close_body(t, custom, shares);
    t->at = before;
    return results;
}

Object run_with_own_gradient(Tracer *t) {
    Custom custom;
    bool is_needed = read_inputs(t, &custom, frame_arguments(t));
    int64_t first_allocation = t->allocation_count;
    const Origin *outer = t->at.no_grad;
    t->at.no_grad = outer ? outer : t->b->origin;
    Object result = run_frame(t);
    t->at.no_grad = outer;
    const Sequence *results =
        result.kind == OBJ_TUPLE ? result.sequence : new_tuple(t, 1, &result).sequence;
    if (!is_needed || count_with_gradient(results) == 0)
        return result;
    point_at(t, t->at.frame->result_span);
    mark_origin(t);
    Value *value = pack(t, results);
    /* A free value would be made on each device that the body uses, and its placeholders too. */
    if (value_facts(t, value)->device == DEVICE_NONE)
        value = ir_place(t->b, value, t->program->home, "backward");
    open_body(t, &custom, results, value);
    Object tracked = run_backward(t, &custom, first_allocation);
    return result.kind == OBJ_TUPLE ? tracked : *tracked.sequence->items;
}

const Operation custom_gradient_operations[] = {
    {"_with_backward(value: Tensor, inputs: Tensors, function: function, *rest)", INTERNAL,
     with_backward, 0},
    {0},
};
