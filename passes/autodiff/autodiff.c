/*
 * Reverse-mode differentiation. It takes a placed program, and appends the backward sweep to
 * ENTRY_TRAIN, which then stores each gradient to a GLOBAL_GRADIENT named `PARAMETER.grad`. A
 * parameter that the loss does not reach gets none. No OP_DETACH or OP_SURROGATE is left.
 */
#include "ir/rewrite.h"
#include "passes/autodiff/gradients.h"
#include "passes/flow.h"
#include "passes/passes.h"

typedef struct {
    Function *function;
    const bool *active;
    int *pending; /* by id: the uses that have yet to give their share */
    Sums *sums;
    Matmuls *matmuls;
    const Binding **names; /* by id */
} Backward;

static bool flows_to(const Backward *back, const Value *value, int operand) {
    return back->active[value->id] && back->active[value->args[operand]->id] &&
           passes_gradient(value, operand);
}

static void bind_gradient(Builder *b, const char *name, Span span, bool is_complex,
                          Value *gradient) {
    Arena *arena = builder_context(b)->arena;
    ir_bind(b, arena_printf(arena, "%s.grad", name), gradient, span);
    VEC_LAST(b->function->bindings).is_complex = is_complex;
    VEC_LAST(b->function->bindings).reason = "a gradient lives with its value";
}

static void split_among_parts(Backward *back, Builder *b, const Value *concat, Value *gradient) {
    int axis = concat->attr.axis;
    int64_t start = 0;
    for (int i = 0; i < concat->arg_count; i++) {
        Value *part = concat->args[i];
        int64_t size = part->type.shape.dims[axis];
        if (flows_to(back, concat, i))
            contribute(back->sums, b, part, ir_slice(b, gradient, axis, start, size));
        start += size;
    }
}

static void apply_rules(Backward *back, Value *value, Value *gradient) {
    /* A scatter's update reads the gradient before the base's rule overwrites it. */
    for (int n = 0; n < value->arg_count; n++) {
        int i = value->op == OP_SCATTER ? value->arg_count - 1 - n : n;
        if (!flows_to(back, value, i))
            continue;
        Value *operand = value->args[i];
        Builder b = {back->function, value->origin, operand->device};
        Value *share = operand_gradient(&b, value, i, gradient);
        contribute(back->sums, &b, operand, share);
        /* This names the copy back for `explain`. */
        const Binding *name = back->names[operand->id];
        if (value->op == OP_COPY && name)
            bind_gradient(&b, name->name, name->span, name->is_complex, share);
    }
}

static void pass_back(Backward *back, Value *value) {
    Builder b = builder_like(back->function, value);
    if (value->op == OP_OUTPUT) {
        contribute(back->sums, &b, value->args[0], ir_full(&b, value->type, 1));
        return;
    }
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
    else
        apply_rules(back, value, gradient);
}

static void store_gradients(Backward *back, Values forward) {
    Program *program = back->function->program;
    Arena *arena = program->ctx->arena;
    int count = program->globals.count;
    Value **totals = NEW_ARRAY(arena, Value *, count);
    VEC_EACH (item, forward) {
        Value *load = *item;
        if (load->op != OP_LOAD || !back->active[load->id])
            continue;
        Value **total = &totals[load->attr.global->index],
              *gradient = gradient_of(back->sums, load);
        Builder b = builder_like(back->function, gradient);
        *total = *total ? ir_add(&b, *total, gradient) : gradient;
    }
    for (int i = 0; i < count; i++) {
        if (!totals[i])
            continue;
        const Global *parameter = program->globals.items[i];
        Builder b = builder_like(back->function, totals[i]);
        bind_gradient(&b, parameter->name, parameter->span, parameter->is_complex, totals[i]);
        Global *global = program_add_global(program, VEC_LAST(back->function->bindings).name,
                                            GLOBAL_GRADIENT, parameter->type, parameter->device);
        global->is_complex = parameter->is_complex;
        ir_store(&b, global, totals[i]);
    }
}

static void add_backward(Function *train) {
    Arena *arena = train->program->ctx->arena;
    Values forward = train->values;
    Backward back = {
        .function = train,
        .active = find_active_values(train),
        .pending = NEW_ARRAY(arena, int, forward.count),
        .names = NEW_ARRAY(arena, const Binding *, forward.count),
    };
    back.sums = sums_create(train, back.active);
    back.matmuls = matmuls_create(train, back.active, back.sums);
    VEC_EACH (binding, train->bindings)
        if (!back.names[binding->value->id])
            back.names[binding->value->id] = binding;
    VEC_EACH (value, forward)
        for (int i = 0; i < (*value)->arg_count; i++)
            back.pending[(*value)->args[i]->id] += flows_to(&back, *value, i);

    for (int id = forward.count - 1; id >= 0; id--) {
        Value *value = forward.items[id];
        if (!back.active[id] || value->op == OP_LOAD)
            continue;
        pass_back(&back, value);
        for (int i = 0; i < value->arg_count; i++)
            if (flows_to(&back, value, i) && --back.pending[value->args[i]->id] == 0)
                settle(back.sums, value->args[i]);
    }
    store_gradients(&back, forward);
}

static Value *drop_gradient_markers(Builder *b, Value *value, void *state) {
    (void)b, (void)state;
    return value->op == OP_DETACH || value->op == OP_SURROGATE ? value->args[0] : value;
}

void differentiate(Program *program) {
    Function *train = program_function(program, ENTRY_TRAIN, 0);
    if (train) {
        check_gradient_flow(train);
        add_backward(train);
    }
    VEC_EACH (function, program->functions)
        rewrite_function(*function, drop_gradient_markers, NULL);
    program->stage = STAGE_DIFFERENTIATED;
}
