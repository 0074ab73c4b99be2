/*
 * Derives the facts of each value from those of its operands, and finds the leaves that a gradient
 * reaches, since `p.grad` is None for the others.
 *
 * A gradient is not expanded yet, so what it depends on is worked out from its way. With
 * y = tanh(x @ w + a) @ v + b, the gradient for x depends on v, on the tanh and on w. Through the
 * tanh it reaches a. It does not reach b, which is only added.
 */
#include "frontend/tensor/facts.h"

#include "ir/flow.h"

static Device joined(Device a, Device b) {
    return !a || a == b ? b : b ? DEVICE_END : a;
}

/* As the `devices` pass does. A value that only a CPU scalar has joined is free, and leans there.
 */
static void join_devices(Facts *facts, const Value *value, const Facts *earlier) {
    bool leans = false, is_host_arithmetic = value->type.shape.rank == 0;
    for (int i = 0; i < value->arg_count; i++) {
        const Value *operand = value->args[i];
        Facts arg = earlier[operand->id];
        bool joins = may_join_from_host(value, operand) && arg.device == DEVICE_CPU && !arg.is_free;
        is_host_arithmetic &= joins || operand->op == OP_CONSTANT;
        if (arg.is_free || joins)
            leans |= arg.device != DEVICE_NONE;
        else if (!names_backward(operand))
            facts->device = joined(facts->device, arg.device);
    }
    facts->is_free = !facts->device && !(leans && is_host_arithmetic);
    if (!facts->device && leans)
        facts->device = DEVICE_CPU;
}

static Device pinned_device(const Function *function, const Value *value) {
    if (value->op == OP_INPUT)
        return function->inputs.items[value->attr.port].pin;
    if (op_info(value->op)->form == FORM_GLOBAL)
        return value->attr.global->device;
    return value->op == OP_PLACE ? value->attr.pin.device : DEVICE_NONE;
}

static Facts derive(const Function *function, const Value *value, const Facts *earlier) {
    bool starts = value->op == OP_TRACK || value->op == OP_PLACEHOLDER;
    Facts facts = {
        .is_tracked = starts, .follows_leaf = starts, .device = pinned_device(function, value)};
    for (int i = 0; i < value->arg_count; i++) {
        Facts arg = earlier[value->args[i]->id];
        facts.is_tracked |= arg.is_tracked && passes_gradient(value, i);
        facts.follows_leaf |=
            arg.follows_leaf && (passes_gradient(value, i) || !dtype_is_float(value->type.dtype));
    }
    if (facts.device)
        return facts;
    if (value->op == OP_PLACE || value->op == OP_GRADIENT) {
        facts.device = earlier[value->args[1]->id].device;
        facts.is_free = earlier[value->args[1]->id].is_free;
    } else {
        join_devices(&facts, value, earlier);
    }
    return facts;
}

Facts *value_facts(Tracer *t, const Value *value) {
    const Function *function = t->b->function;
    while (t->facts.count <= value->id)
        VEC_PUSH(t->arena, t->facts,
                 derive(function, function->values.items[t->facts.count], t->facts.items));
    return &t->facts.items[value->id];
}

Device device_by_uses(Tracer *t, const Value *value) {
    const Values *values = &t->b->function->values;
    spend(t, values->count / 4);
    Arena scratch = {0};
    bool *is_free_user = NEW_ARRAY(&scratch, bool, values->count);
    Device device = DEVICE_NONE;
    for (int id = value->id; id < values->count; id++) {
        const Value *user = values->items[id];
        bool follows = user == value;
        for (int i = 0; i < user->arg_count && user->op != OP_PLACE && user->op != OP_GRADIENT; i++)
            follows |= is_free_user[user->args[i]->id];
        const Facts *facts = value_facts(t, user);
        is_free_user[id] = follows && facts->is_free;
        if (follows && !facts->is_free)
            device = joined(device, facts->device);
    }
    arena_free(&scratch);
    return device;
}

/* A value's gradient may go on to its operands, and that of an OP_BACKWARD to its factors. */
static int source_count(Tracer *t, const Value *value) {
    const Factors *factors = value_facts(t, value)->factors;
    return value->arg_count + (factors ? factors->count : 0);
}

/* NULL if no gradient goes to this one. */
static const Value *source_at(Tracer *t, const Value *value, int index) {
    if (index >= value->arg_count)
        return value_facts(t, value)->factors->items[index - value->arg_count].value;
    bool is_output = value->op == OP_BACKWARD && index == 0;
    return passes_gradient(value, index) && !is_output ? value->args[index] : NULL;
}

/* Under which a gradient goes on to this source, if the value has one under `reach`. */
static Dim source_reach(Tracer *t, const Value *value, int index, Dim reach) {
    if (index < value->arg_count)
        return operand_reach(value, index, reach);
    return dim_and(reach,
                   value_facts(t, value)->factors->items[index - value->arg_count].condition);
}

/* By id: the condition under which the value has a gradient. */
static Dim *find_reach(Tracer *t, Arena *scratch, Values outputs, const Value *end) {
    const Values *values = &t->b->function->values;
    Dim *reach = NEW_ARRAY(scratch, Dim, values->count);
    VEC_EACH (output, outputs)
        reach[(*output)->id] = guard_condition(t->b->guard);
    for (int id = values->count - 1; id >= 0; id--) {
        const Value *value = values->items[id];
        for (int i = 0; value != end && !dim_equal(reach[id], 0) && i < source_count(t, value);
             i++) {
            const Value *source = source_at(t, value, i);
            if (source)
                reach[source->id] = dim_or(reach[source->id], source_reach(t, value, i, reach[id]));
        }
    }
    return reach;
}

void find_reached_inputs(Tracer *t, Values outputs, Values inputs, const Value *end, Dim *reach) {
    spend(t, t->b->function->values.count / 4);
    Arena scratch = {0};
    const Dim *of_values = find_reach(t, &scratch, outputs, end);
    for (int i = 0; i < inputs.count; i++)
        reach[i] = of_values[inputs.items[i]->id];
    arena_free(&scratch);
}

/* What the share of this operand depends on, beside the value's own gradient; or NULL. */
static Value *factor_of(Value *value, int operand) {
    switch (value->op) {
    case OP_ADD:
    case OP_SUB:
    case OP_NEG:
    case OP_CAST:
    case OP_SELECT:
    case OP_MERGE:
    case OP_VIEW:
    case OP_INSERT:
    case OP_CONCAT:
    case OP_GATHER:
    case OP_FFT:
    case OP_PLACE:
    case OP_SURROGATE:
    case OP_TRACK:
    case OP_AVERAGE:
    case OP_BACKWARD: return NULL;
    case OP_REDUCE:
    case OP_SCAN:
    case OP_SCATTER:
        return value->attr.fold == FOLD_SUM || value->attr.fold == FOLD_REPLACE ? NULL : value;
    case OP_MUL:
    case OP_MATMUL:
    case OP_CONV:
    case OP_CONV_IMAGE_GRAD:
    case OP_CONV_WEIGHT_GRAD: return value->args[1 - operand];
    case OP_DIV: return operand == 0 ? value->args[1] : value;
    default: return value;
    }
}

static void add_factor(Tracer *t, Factors *factors, Value *factor, Dim condition) {
    if (factor && is_tracked(t, factor))
        VEC_PUSH(t->arena, *factors, (Factor){factor, condition});
}

void note_factors(Tracer *t, const Value *backward, Values outputs, Values inputs) {
    spend(t, t->b->function->values.count / 4);
    Arena scratch = {0};
    Factors *factors = NEW(t->arena, Factors);
    const Dim *reach = find_reach(t, &scratch, outputs, NULL);
    Dim *on_way = NEW_ARRAY(&scratch, Dim, t->b->function->values.count);
    VEC_EACH (input, inputs)
        on_way[(*input)->id] = DIM(1);
    VEC_EACH (item, t->b->function->values) {
        Value *value = *item;
        for (int i = 0; !dim_equal(reach[value->id], 0) && i < source_count(t, value); i++) {
            const Value *source = source_at(t, value, i);
            if (!source || dim_equal(on_way[source->id], 0))
                continue;
            Dim leads_on = source_reach(t, value, i, on_way[source->id]);
            Dim is_used = dim_and(reach[value->id], leads_on);
            on_way[value->id] = dim_or(on_way[value->id], leads_on);
            add_factor(t, factors, factor_of(value, i), is_used);
            if (value->op == OP_CUSTOM_GRADIENT)
                add_factor(t, factors, value->args[i + 1], is_used);
        }
    }
    value_facts(t, backward)->factors = factors;
    arena_free(&scratch);
}

static bool follows_leaf(Tracer *t, const Value *value) {
    return value && value_facts(t, value)->follows_leaf;
}

/* Whether a leaf decides this operand's share: as a factor, or through a condition or an index. */
static bool share_varies(Tracer *t, Value *value, int operand) {
    if (value->op == OP_CONV) /* PyTorch's gradient takes both operands */
        return true;
    for (int i = 0; i < value->arg_count; i++)
        if (!dtype_is_float(value->args[i]->type.dtype) && follows_leaf(t, value->args[i]))
            return true;
    return follows_leaf(t, factor_of(value, operand));
}

bool *find_varying_gradients(Tracer *t, Values outputs, Values seeds, Values inputs) {
    const Values *values = &t->b->function->values;
    spend(t, values->count / 4);
    Arena scratch = {0};
    const Dim *reach = find_reach(t, &scratch, outputs, NULL);
    bool *varies = NEW_ARRAY(&scratch, bool, values->count);
    for (int i = 0; i < outputs.count; i++)
        varies[outputs.items[i]->id] |= follows_leaf(t, seeds.items[i]);
    for (int id = values->count - 1; id >= 0; id--) {
        Value *value = values->items[id];
        for (int i = 0; !dim_equal(reach[id], 0) && i < source_count(t, value); i++) {
            const Value *source = source_at(t, value, i);
            if (source)
                varies[source->id] |= varies[id] || share_varies(t, value, i);
        }
    }
    bool *by_input = NEW_ARRAY(t->arena, bool, inputs.count);
    for (int i = 0; i < inputs.count; i++)
        by_input[i] = varies[inputs.items[i]->id];
    arena_free(&scratch);
    return by_input;
}

int find_differentiated_input(Tracer *t, Values outputs, Values inputs) {
    spend(t, t->b->function->values.count / 4);
    Arena scratch = {0};
    const Dim *reach = find_reach(t, &scratch, outputs, NULL);
    Table calls = {.arena = &scratch};
    VEC_EACH (value, t->b->function->values) {
        const Factors *factors =
            dim_equal(reach[(*value)->id], 0) ? NULL : value_facts(t, *value)->factors;
        for (int i = 0; factors && i < factors->count; i++) {
            Value *factor = factors->items[i].value;
            if (factor->arg_count && factor->op != OP_GRADIENT && factor_of(factor, 0) == factor)
                *table_slot(&calls, &factor->origin, sizeof factor->origin) = factor;
        }
    }
    int found = -1;
    for (int i = inputs.count - 1; i >= 0; i--)
        if (inputs.items[i]->op == OP_TRACK &&
            table_find(&calls, &inputs.items[i]->origin, sizeof inputs.items[i]->origin))
            found = i;
    arena_free(&scratch);
    return found;
}
