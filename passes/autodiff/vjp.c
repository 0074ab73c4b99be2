/* One backward pass: a sweep from the outputs to the inputs, in reverse order of the values. */
#include "passes/autodiff/gradients.h"
#include "passes/flow.h"

typedef struct {
    Function *function;
    Arena *scratch;
    const Dim *reach; /* by id: the condition under which it has a gradient */
    int *pending;     /* by id: the uses that have yet to give their share */
    Sums *sums;
    Matmuls *matmuls;
    const Binding **names; /* by id */
} Backward;

static bool flows_to(const Backward *back, const Value *value, int operand) {
    return is_active(back->reach, value) && is_active(back->reach, value->args[operand]) &&
           passes_gradient(value, operand) &&
           !dim_equal(operand_reach(value, operand, back->reach[value->id]), 0);
}

static void split_among_parts(Backward *back, Builder *b, const Value *concat, Value *gradient) {
    int axis = concat->attr.axis;
    Dim start = {0};
    for (int i = 0; i < concat->arg_count; i++) {
        Value *part = concat->args[i];
        Dim size = part->type.shape.dims[axis];
        if (flows_to(back, concat, i))
            contribute(back->sums, b, part, ir_slice(b, gradient, axis, start, size));
        start = dim_add(start, size);
    }
}

/* Copies of the values from `first` on, by id. */
typedef struct {
    int first;
    Value **of;
} Copies;

static Value *copy_of(Copies copies, Value *value) {
    Value *copy = value->id >= copies.first ? copies.of[value->id - copies.first] : NULL;
    return copy ? copy : value;
}

static void fill_placeholder(const Builder *b, Copies copies, const Value *placeholder, Value *x) {
    Builder beside = {b->function, placeholder->origin, placeholder->device, b->guard};
    copies.of[placeholder->id - copies.first] = ir_copy(&beside, x, false);
}

/* Copies the body, with the gradient and the operation itself in place of its placeholders. */
static void run_custom_body(Backward *back, Builder *b, Value *custom, Value *gradient) {
    const Value *seed = custom_placeholder(custom, CUSTOM_SEED);
    Copies copies = {seed->id, NEW_ARRAY(back->scratch, Value *, custom->id - seed->id)};
    fill_placeholder(b, copies, seed, gradient);
    fill_placeholder(b, copies, custom_placeholder(custom, CUSTOM_RESULT), custom);
    for (int id = copies.first; id < custom->id; id++) {
        const Value *value = back->function->values.items[id];
        if (copies.of[id - copies.first] || value->arg_count == 0)
            continue;
        Value **args = NEW_ARRAY(back->scratch, Value *, value->arg_count);
        for (int i = 0; i < value->arg_count; i++)
            args[i] = copy_of(copies, value->args[i]);
        Builder beside = builder_like(back->function, value);
        beside.guard = guard_and(b->guard, guard_condition(value->guard));
        copies.of[id - copies.first] = ir_clone(&beside, value, args);
    }
    for (int i = CUSTOM_FIRST_INPUT; i < custom->arg_count; i += 2)
        if (flows_to(back, custom, i))
            contribute(back->sums, b, custom->args[i], copy_of(copies, custom->args[i + 1]));
}

/* Names the copy of a gradient back to its value's device, for `explain`. */
static void bind_copy(Builder *b, const Binding *name, Value *gradient) {
    ir_bind(b, arena_printf(builder_context(b)->arena, "%s.grad", name->name), gradient,
            name->span);
    VEC_LAST(b->function->bindings).is_complex = name->is_complex;
    VEC_LAST(b->function->bindings).reason = GRADIENT_REASON;
}

static void apply_rules(Backward *back, Value *value, Value *gradient) {
    /* A scatter's update reads the gradient before the base's rule overwrites it. */
    for (int n = 0; n < value->arg_count; n++) {
        int i = value->op == OP_SCATTER ? value->arg_count - 1 - n : n;
        if (!flows_to(back, value, i))
            continue;
        Value *operand = value->args[i];
        Guard guard = {operand_reach(value, i, back->reach[value->id])};
        Builder b = {back->function, value->origin, operand->device, guard};
        Value *share = operand_gradient(&b, value, i, gradient);
        contribute(back->sums, &b, operand, share);
        if (value->op == OP_COPY && back->names[operand->id])
            bind_copy(&b, back->names[operand->id], share);
    }
}

static void pass_back(Backward *back, Value *value) {
    Builder b = gradient_builder(back->sums, value);
    if (value->op == OP_INSERT) {
        contribute_inserted(back->sums, &b, value);
        return;
    }
    Value *gradient = gradient_of(back->sums, value);
    if (!gradient)
        return;
    if (value->op == OP_VIEW)
        contribute_to_view(back->sums, &b, look_through_views(back->sums, value), gradient);
    else if (value->op == OP_CONCAT)
        split_among_parts(back, &b, value, gradient);
    else if (value->op == OP_GATHER)
        contribute_gathered(back->sums, value, gradient);
    else if (value->op == OP_MATMUL)
        contribute_matmuls(back->matmuls, &b, value, gradient);
    else if (value->op == OP_CUSTOM_GRADIENT)
        run_custom_body(back, &b, value, gradient);
    else
        apply_rules(back, value, gradient);
}

static void finish_use(Backward *back, Value *value) {
    if (--back->pending[value->id] == 0)
        settle(back->sums, value);
}

static Dim *find_reach(const Builder *b, Arena *scratch, Values outputs, Values inputs) {
    const Values *values = &b->function->values;
    const bool *between = find_values_between(scratch, b->function, outputs, inputs);
    Dim *reach = NEW_ARRAY(scratch, Dim, values->count);
    VEC_EACH (output, outputs)
        if (between[(*output)->id])
            reach[(*output)->id] = guard_condition(b->guard);
    for (int id = values->count - 1; id >= 0; id--) {
        const Value *value = values->items[id];
        for (int i = 0; is_active(reach, value) && i < value->arg_count; i++) {
            int arg = value->args[i]->id;
            if (between[arg] && passes_gradient(value, i))
                reach[arg] = dim_or(reach[arg], operand_reach(value, i, reach[id]));
        }
    }
    return reach;
}

static Backward start_backward(const Builder *b, Arena *scratch, Values outputs, Values inputs) {
    Function *function = b->function;
    int count = function->values.count;
    Backward back = {
        .function = function,
        .scratch = scratch,
        .reach = find_reach(b, scratch, outputs, inputs),
        .pending = NEW_ARRAY(scratch, int, count),
        .names = NEW_ARRAY(scratch, const Binding *, count),
    };
    back.sums = sums_create(scratch, function, back.reach);
    back.matmuls = matmuls_create(scratch, function, back.reach, back.sums);
    VEC_EACH (binding, function->bindings) {
        int id = binding->value->id;
        if (id < count && function->values.items[id] == binding->value && !back.names[id])
            back.names[id] = binding;
    }
    VEC_EACH (value, function->values)
        for (int i = 0; i < (*value)->arg_count; i++)
            back.pending[(*value)->args[i]->id] += flows_to(&back, *value, i);
    VEC_EACH (output, outputs)
        back.pending[(*output)->id]++;
    return back;
}

/* Zeros, where the branches that use the input were not taken. */
static Value *whole_gradient(Backward *back, const Builder *b, Value *input) {
    Value *gradient = gradient_of(back->sums, input);
    Dim reach = back->reach[input->id];
    if (dim_equal(reach, guard_condition(b->guard)))
        return gradient;
    Builder beside = {b->function, gradient->origin, input->device, b->guard};
    return ir_merge(&beside, reach, gradient, ir_full(&beside, input->type, 0));
}

void vjp(Builder *b, Values outputs, Values seeds, Values inputs, Value **gradients) {
    Arena scratch = {0};
    Values forward = b->function->values;
    Backward back = start_backward(b, &scratch, outputs, inputs);
    for (int i = 0; i < outputs.count; i++) {
        Value *output = outputs.items[i];
        if (!is_active(back.reach, output))
            continue;
        Builder beside = {b->function, b->origin, output->device, b->guard};
        contribute(back.sums, &beside, output, seeds.items[i]);
        finish_use(&back, output);
    }
    for (int id = forward.count - 1; id >= 0; id--) {
        Value *value = forward.items[id];
        if (!is_active(back.reach, value) || value->arg_count == 0)
            continue;
        pass_back(&back, value);
        for (int i = 0; i < value->arg_count; i++)
            if (flows_to(&back, value, i))
                finish_use(&back, value->args[i]);
    }
    for (int i = 0; i < inputs.count; i++) {
        Value *input = inputs.items[i];
        gradients[i] = is_active(back.reach, input) ? whole_gradient(&back, b, input) : NULL;
    }
    arena_free(&scratch);
}
