/* `torch.autograd.grad`, `backward` and their attributes. The `autodiff` pass does the work. */
#include "frontend/evaluator/gradients.h"

#include <string.h>

#include "frontend/tensor/facts.h"
#include "frontend/tensor/storage.h"

static const char enable_help[] =
    "call `.requires_grad_()` on the input before its use, outside `torch.no_grad()`; a gradient "
    "has a gradient only with `create_graph=True`";

/* A backward pass that is being traced. */
typedef struct {
    Values outputs, seeds, inputs;
    bool creates_graph;
    Dim *reach;   /* by input: the condition under which it has a gradient */
    bool *varies; /* by input, if it creates a graph: whether its gradient depends on a leaf */
    Value *backward;
} BackwardPass;

static const Sequence *as_sequence(Tracer *t, Object x) {
    return is_sequence(x) ? x.sequence : new_tuple(t, 1, &x).sequence;
}

/* Ones, if `seed` is None. */
static void add_output(Tracer *t, BackwardPass *pass, const Tensor *y, Object seed) {
    if (is_none(seed) && (!dim_equal(shape_count(y->shape), 1) || is_complex_type(y->dtype)))
        fail_with_help(
            t, CODE_SHAPE_MISMATCH,
            "reduce it, as with `.sum()`, or give a gradient such as `torch.ones_like(y)`",
            "needs a gradient to start from for %s", describe(t, TENSOR((Tensor *)y)));
    if (!is_none(seed) && (!is_tensor(seed) || !shape_equal(seed.tensor->shape, y->shape) ||
                           is_complex_type(seed.tensor->dtype) != is_complex_type(y->dtype)))
        fail(t, is_tensor(seed) ? CODE_SHAPE_MISMATCH : CODE_BAD_ARGUMENT,
             "is given %s as the gradient of %s", describe(t, seed),
             describe(t, TENSOR((Tensor *)y)));
    Value *output = tensor_peek(t, y);
    VEC_PUSH(t->arena, pass->outputs, output);
    VEC_PUSH(t->arena, pass->seeds,
             is_none(seed) ? ir_full(t->b, output->type, 1)
                           : ir_cast(t->b, tensor_peek(t, seed.tensor), output->type.dtype));
}

static BackwardPass read_outputs(Tracer *t, Object outputs, Object seeds) {
    mark_origin(t);
    const Sequence *ys = as_sequence(t, outputs);
    const Sequence *dys = is_none(seeds) ? NULL : as_sequence(t, seeds);
    if (ys->count == 0 || (dys && dys->count != ys->count))
        fail(t, CODE_BAD_ARGUMENT, "is given %d outputs, and %d gradients for them", ys->count,
             dys ? dys->count : 0);
    BackwardPass pass = {.creates_graph = bool_arg(t, "create_graph")};
    for (int i = 0; i < ys->count; i++) {
        if (!tensor_requires_grad(t, ys->items[i].tensor))
            fail_with_help(t, CODE_NO_GRADIENT, enable_help,
                           "starts from a tensor that does not require a gradient");
        add_output(t, &pass, ys->items[i].tensor, dys ? dys->items[i] : NONE);
    }
    return pass;
}

/* A tensor with no value of its own may have been read before its layout, pin or write was. */
static Value *earliest_form(Value *stand_in) {
    for (;;) {
        if (stand_in->op == OP_VIEW || stand_in->op == OP_PLACE)
            stand_in = stand_in->args[0];
        else if (stand_in->op == OP_SURROGATE)
            stand_in = stand_in->args[1];
        else
            return stand_in;
    }
}

static void start_pass(Tracer *t, BackwardPass *pass) {
    check_data_writes(t, pass->outputs);
    Values inputs = {0};
    VEC_EACH (input, pass->inputs) {
        VEC_PUSH(t->arena, inputs, earliest_form(*input));
        if ((*input)->op != OP_LOAD && (*input)->op != OP_TRACK)
            *input = ir_unary(t->b, OP_TRACK, *input);
    }
    pass->reach = NEW_ARRAY(t->arena, Dim, inputs.count);
    find_reached_inputs(t, pass->outputs, inputs, NULL, pass->reach);
    for (int i = 0; i < pass->outputs.count; i++)
        pass->backward =
            ir_backward(t->b, pass->outputs.items[i], pass->seeds.items[i], pass->backward);
    if (!pass->creates_graph)
        return;
    note_factors(t, pass->backward, pass->outputs, inputs);
    pass->varies = find_varying_gradients(t, pass->outputs, pass->seeds, inputs);
}

static Value *gradient_value(Tracer *t, const BackwardPass *pass, int input) {
    Value *gradient = ir_gradient(t->b, pass->backward, pass->inputs.items[input]);
    value_facts(t, gradient)->follows_leaf = pass->creates_graph && pass->varies[input];
    return gradient;
}

/* `gradient` is that of all x's storage. */
static Tensor *gradient_tensor(Tracer *t, const BackwardPass *pass, const Tensor *x,
                               Value *gradient) {
    if (!pass->creates_graph)
        gradient = ir_unary(t->b, OP_DETACH, gradient);
    return tensor_of_type(t, ir_view(t->b, gradient, stored_view(x)), x->dtype);
}

static const Sequence *inputs_arg(Tracer *t) {
    const Sequence *given = as_sequence(t, arg(t, "inputs"));
    if (given->count == 0)
        fail(t, CODE_BAD_ARGUMENT, "is given no inputs");
    Sequence *inputs = new_tuple(t, given->count, NULL).sequence;
    for (int i = 0; i < given->count; i++) {
        if (!tensor_requires_grad(t, given->items[i].tensor))
            fail_with_help(t, CODE_NO_GRADIENT, enable_help,
                           "is asked for the gradient of input %d, which does not require one", i);
        inputs->items[i] = TENSOR((Tensor *)tensor_before_moves(t, given->items[i].tensor));
    }
    return inputs;
}

static Object unused_gradient(Tracer *t, Object input, int index) {
    if (bool_arg(t, "materialize_grads")) {
        Object zeros = invoke(t, "torch.zeros_like", OBJECTS(input));
        tensor_set_requires_grad(t, zeros.tensor, bool_arg(t, "create_graph"));
        return zeros;
    }
    if (!bool_arg(t, "allow_unused"))
        fail_with_help(t, CODE_NO_GRADIENT,
                       "pass the very tensor that they were computed from, not a new view of it; "
                       "or `allow_unused=True` gives None",
                       "is asked for the gradient of input %d, which the outputs do not use",
                       index);
    return NONE;
}

/*
 * The gradient of `h = tanh(x)` may be written with h or with x. A derivative of it for h depends
 * on that choice, which mlower does not make as PyTorch does for every operation.
 */
static void check_saved_results(Tracer *t, const BackwardPass *pass) {
    int input = t->asked.count ? find_differentiated_input(t, pass->outputs, pass->inputs) : -1;
    if (input >= 0)
        fail_with_help(
            t, CODE_UNSUPPORTED,
            "`.clone()` it before its first use, which leaves that operation's formula out",
            "cannot differentiate for input %d: the outputs hold a gradient of the "
            "operation that made it",
            input);
}

/* In PyTorch `x if c else y` is x or y itself, whose other uses count towards its gradient. */
static void check_choices(Tracer *t, const BackwardPass *pass, const Sequence *inputs) {
    for (int i = 0; i < inputs->count; i++)
        if (is_choice_used_elsewhere(t, pass->outputs, inputs->items[i].tensor))
            fail_with_help(t, CODE_UNSUPPORTED,
                           "ask inside the branches; or `.clone()` it after the condition, which "
                           "leaves the other uses out",
                           "cannot differentiate for input %d: a condition chose it, and the "
                           "outputs use what was chosen in another way too",
                           i);
}

/* Where a branch that is not taken leaves the input unused, it is as for `unused_gradient`. */
static Object gradient_for(Tracer *t, const BackwardPass *pass, Object input, int index) {
    Dim reach = settled(t, pass->reach[index]);
    bool gives_zeros = bool_arg(t, "materialize_grads"),
         gives_none = !gives_zeros && bool_arg(t, "allow_unused");
    const char *message = "`torch.autograd.grad` is asked for the gradient of an input that the "
                          "branches taken do not use";
    if (dim_equal(reach, 0) ||
        (!gives_zeros && !gives_none && !expect_condition(t, reach, message)))
        return unused_gradient(t, input, index);
    Dim is_there = gives_none ? reach : DIM(1);
    Guard guard = exchange_guard(t, guard_and(t->b->guard, is_there));
    Tensor *gradient = gradient_tensor(t, pass, input.tensor, gradient_value(t, pass, index));
    t->b->guard = guard;
    return optional_tensor(t, gradient, is_there);
}

static Object grad(Tracer *t) {
    if (bool_arg(t, "is_grads_batched"))
        fail_with_help(t, CODE_UNSUPPORTED, "call it in a loop, and stack the results",
                       "cannot take `is_grads_batched`");
    BackwardPass pass = read_outputs(t, arg(t, "outputs"), arg(t, "grad_outputs"));
    const Sequence *inputs = inputs_arg(t);
    VEC_EACH (input, *inputs)
        VEC_PUSH(t->arena, pass.inputs, gradient_input(t, input->tensor));
    check_choices(t, &pass, inputs);
    check_saved_results(t, &pass);
    start_pass(t, &pass);
    Object gradients = new_tuple(t, inputs->count, NULL);
    for (int i = 0; i < inputs->count; i++)
        gradients.sequence->items[i] = gradient_for(t, &pass, inputs->items[i], i);
    return gradients;
}

static void add_to_gradient(Tracer *t, const BackwardPass *pass, Leaf *leaf, Tensor *share) {
    Dim has_grad = settled(t, leaf->has_grad);
    Guard guard = t->b->guard;
    if (!dim_equal(has_grad, 0)) {
        t->b->guard = guard_and(guard, has_grad);
        Value *sum = ir_add(t->b, tensor_peek(t, leaf->grad), tensor_peek(t, share));
        if (pass->creates_graph)
            set_leaf_gradient(t, leaf, tensor_of_type(t, sum, share->dtype));
        else
            tensor_write(t, leaf->grad, sum);
    }
    if (!dim_equal(has_grad, 1)) {
        t->b->guard = guard_and(guard, dim_not(has_grad));
        set_leaf_gradient(t, leaf, share);
    }
    t->b->guard = guard;
}

/* What a backward pass gives one leaf. */
typedef struct {
    Leaf *leaf;
    const Stored *parameter; /* or NULL */
    Value *gradient;
    Dim reach;
} Share;

typedef VEC(Share) Shares;

static Share take_share(Tracer *t, const BackwardPass *pass, Leaf *leaf, int input) {
    Guard guard = exchange_guard(t, (Guard){pass->reach[input]});
    Share share = {leaf, NULL, gradient_value(t, pass, input), pass->reach[input]};
    const Stored *stored = leaf->tensor.storage->allocation->stored;
    if (stored && stored->kind == GLOBAL_PARAMETER && stored->current->leaf == leaf) {
        share.parameter = stored;
        ir_bind(t->b, arena_printf(t->arena, "%s.grad", stored->name), share.gradient,
                stored->global->span);
        VEC_LAST(t->b->function->bindings).is_complex = stored->global->is_complex;
    }
    t->b->guard = guard;
    return share;
}

/* A bool on the host. Every rank must compute it, so the builder has no guard. */
static Value *holds_on_any_rank(Tracer *t, Dim condition) {
    Type type = {.dtype = DT_F32};
    Value *flag = ir_merge(t->b, condition, ir_full(t->b, type, 1), ir_full(t->b, type, 0));
    return ir_cast(t->b, ir_sum_over_ranks(t->b, ir_place(t->b, flag, DEVICE_CPU, "backward")),
                   DT_BOOL);
}

static Dim reach_on_any_rank(Tracer *t, Table *known, Dim reach) {
    Dim **found = (Dim **)table_slot(known, &reach, sizeof reach);
    if (!*found) {
        Value *holds = holds_on_any_rank(t, reach);
        Dim symbol = size_from_data(t, holds, holds, (SizeRange){0, 1, 1});
        *found = arena_copy(t->arena, &symbol, sizeof symbol);
    }
    return **found;
}

/*
 * All ranks take part in every average, whatever branches they took, with zeros for a gradient that
 * they lack. Afterwards a parameter has a gradient if any rank gave it one.
 */
static void average_over_ranks(Tracer *t, Shares shares) {
    Guard guard = exchange_guard(t, NO_GUARD);
    Dim here = guard_condition(guard);
    VEC_EACH (share, shares)
        if (share->parameter)
            share->gradient = ir_merge_number(t->b, share->gradient, 0);
    VEC_EACH (share, shares)
        if (share->parameter)
            share->gradient = ir_average(t->b, share->parameter->global, share->gradient);
    if (is_guarded(guard)) {
        Value *some = holds_on_any_rank(t, here), *not_all = holds_on_any_rank(t, dim_not(here));
        add_assertion(t, ir_unary(t->b, OP_NOT, ir_binary(t->b, OP_AND, some, not_all)),
                      "some ranks call this `backward()`, and others do not");
    }
    Table known = {.arena = t->arena};
    VEC_EACH (share, shares)
        if (share->parameter && !dim_implies(here, share->reach))
            share->reach = dim_and(here, reach_on_any_rank(t, &known, share->reach));
    t->b->guard = guard;
}

/* The `optimizers` pass shares the default step's gradients, which may come from many batches. */
static void accumulate(Tracer *t, const BackwardPass *pass, Shares shares) {
    bool meets_ranks = t->program->is_distributed && t->program->has_written_step;
    if (meets_ranks)
        average_over_ranks(t, shares);
    VEC_EACH (share, shares) {
        Guard guard = exchange_guard(t, (Guard){share->reach});
        if (share->parameter && !meets_ranks)
            share->gradient = ir_average(t->b, share->parameter->global, share->gradient);
        add_to_gradient(t, pass, share->leaf,
                        gradient_tensor(t, pass, &share->leaf->tensor, share->gradient));
        t->b->guard = guard;
    }
}

/* `only` lists the leaves that get a gradient; NULL is all. */
static void accumulate_into_leaves(Tracer *t, BackwardPass *pass, const Sequence *only) {
    Table chosen = {.arena = t->arena};
    for (int i = 0; only && i < only->count; i++) {
        Leaf *leaf = only->items[i].tensor->leaf;
        if (!leaf)
            fail_with_help(t, CODE_UNSUPPORTED, "use `torch.autograd.grad`",
                           "keeps gradients only for leaves, and input %d is none", i);
        *table_slot(&chosen, &leaf, sizeof leaf) = leaf;
    }
    VEC(Leaf *) leaves = {0};
    VEC_EACH (leaf, t->leaves) {
        if ((*leaf)->requires_grad && (!only || table_find(&chosen, leaf, sizeof *leaf))) {
            VEC_PUSH(t->arena, leaves, *leaf);
            VEC_PUSH(t->arena, pass->inputs, (*leaf)->value);
        }
    }
    start_pass(t, pass);
    Shares shares = {0};
    for (int i = 0; i < leaves.count; i++)
        if (!dim_equal(pass->reach[i], 0))
            VEC_PUSH(t->arena, shares, take_share(t, pass, leaves.items[i], i));
    accumulate(t, pass, shares);
}

void accumulate_gradients(Tracer *t, Tensor *loss) {
    BackwardPass pass = {0};
    add_output(t, &pass, loss, NONE);
    accumulate_into_leaves(t, &pass, NULL);
}

void require_step(Tracer *t) {
    if (!t->at.in_step || t->at.first_writable)
        reject(t, CODE_UNSUPPORTED, "elsewhere, `torch.autograd.grad` returns the gradients",
               "only `train_step` keeps gradients in `.grad`");
}

static Object backward(Tracer *t) {
    require_step(t);
    BackwardPass pass = read_outputs(t, arg_at(t, 0), arg_at(t, 1));
    if (pass.creates_graph && t->program->is_distributed)
        fail_with_help(t, CODE_UNSUPPORTED, "use `torch.autograd.grad`",
                       "cannot take `create_graph` with `--distributed`");
    accumulate_into_leaves(t, &pass, has_arg(t, "inputs") ? inputs_arg(t) : NULL);
    return NONE;
}

static Object grad_of(Tracer *t) {
    require_step(t);
    const Leaf *leaf = leaf_before_moves(t, tensor_arg(t, "input"));
    return leaf ? optional_tensor(t, leaf->grad, leaf->has_grad) : NONE;
}

static Object may_have_grad(Tracer *t) {
    return BOOL(!is_none(grad_of(t)));
}

static void set_grad(Tracer *t, Tensor *x, Object grad) {
    require_step(t);
    require_settled(t, grad);
    if (!is_none(grad) && (!is_tensor(grad) || !shape_equal(grad.tensor->shape, x->shape) ||
                           grad.tensor->dtype != x->dtype))
        reject(t, is_tensor(grad) ? CODE_SHAPE_MISMATCH : CODE_BAD_VALUE, NULL,
               "the gradient of %s cannot be %s", describe(t, TENSOR(x)), describe(t, grad));
    Leaf *leaf = leaf_before_moves(t, x);
    if (leaf)
        set_leaf_gradient(t, leaf, is_none(grad) ? NULL : grad.tensor);
    else if (!is_none(grad))
        reject(t, CODE_UNSUPPORTED, "keep the gradient in a variable",
               "only a leaf that requires a gradient can be given one");
}

bool set_gradient_attribute(Tracer *t, Tensor *x, const char *name, Object value) {
    const Stored *stored = x->storage->allocation->stored;
    if (!strcmp(name, "requires_grad")) {
        tensor_set_requires_grad(t, x, is_true(t, value));
    } else if (!strcmp(name, "grad")) {
        set_grad(t, x, value);
    } else if (!strcmp(name, "data") && stored && stored->kind == GLOBAL_PARAMETER &&
               stored->current == x) {
        check_replacement(t, stored, value);
        mark_origin(t);
        tensor_set_data(t, x, value.tensor);
    } else {
        return false;
    }
    return true;
}

/* Inference answers as PyTorch does under `no_grad`, though it can differentiate. */
static Object requires_grad(Tracer *t) {
    const Tensor *x = tensor_arg(t, "input");
    bool is_recorded = x->leaf || t->at.enables_grad || t->b->function->kind == ENTRY_TRAIN;
    return BOOL(is_recorded && tensor_follows_leaf(t, x));
}

static Object set_requires_grad(Tracer *t) {
    tensor_set_requires_grad(t, tensor_arg(t, "input"), bool_arg(t, "requires_grad"));
    return arg(t, "input");
}

static Object is_leaf(Tracer *t) {
    return BOOL(!requires_grad(t).integer || leaf_before_moves(t, tensor_arg(t, "input")));
}

#define GRAPH "retain_graph: bool = None, create_graph: bool = False, "

const Operation gradient_operations[] = {
    {"grad(outputs: Tensor | Tensors, inputs: Tensor | Tensors, grad_outputs=None, " GRAPH
     "only_inputs: bool = True, allow_unused: bool = None, is_grads_batched: bool = False, "
     "materialize_grads: bool = False)",
     AUTOGRAD, grad, 0},
    {"backward(tensors: Tensor | Tensors, grad_tensors=None, " GRAPH
     "*, inputs: Tensor | Tensors = None)",
     AUTOGRAD, backward, 0},
    {"backward(input: Tensor, gradient: Tensor = None, " GRAPH "inputs: Tensor | Tensors = None)",
     METHOD, backward, 0},
    {"grad(input: Tensor)", PROPERTY | OWN_ORDER, grad_of, 0},
    {"_may_have_grad(input: Tensor)", INTERNAL | OWN_ORDER, may_have_grad, 0},
    {"requires_grad(input: Tensor)", PROPERTY, requires_grad, 0},
    {"requires_grad_(input: Tensor, requires_grad: bool = True)", METHOD | OWN_ORDER,
     set_requires_grad, 0},
    {"is_leaf(input: Tensor)", PROPERTY, is_leaf, 0},
    {0},
};
