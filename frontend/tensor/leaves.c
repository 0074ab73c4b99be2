/* The tensors whose gradients can be asked for: leaves, and others once they are known. */
#include "frontend/tensor/facts.h"
#include "frontend/tensor/storage.h"
#include "frontend/tensor/stored.h"

void add_leaf(Tracer *t, Tensor *x, Value *value) {
    Facts *facts = value_facts(t, value);
    facts->is_tracked = facts->follows_leaf = true;
    x->leaf = NEW(t->arena, Leaf);
    *x->leaf = (Leaf){value, *x, .requires_grad = true};
    VEC_PUSH(t->arena, t->leaves, x->leaf);
}

void set_leaf_gradient(Tracer *t, Leaf *leaf, Tensor *grad) {
    Dim here = guard_condition(t->b->guard), elsewhere = dim_and(leaf->has_grad, dim_not(here));
    leaf->has_grad = grad ? dim_or(here, leaf->has_grad) : elsewhere;
    if (dim_equal(elsewhere, 0)) {
        leaf->grad = grad;
    } else if (grad && grad != leaf->grad) {
        mark_origin(t);
        Guard guard = exchange_guard(t, (Guard){leaf->has_grad});
        leaf->grad = tensor_merge(t, settled(t, here), grad, leaf->grad);
        t->b->guard = guard;
    }
}

static void make_leaf(Tracer *t, Tensor *x) {
    if (x->dtype != floating_type(x->dtype))
        reject(t, CODE_DTYPE_MISMATCH, "convert it with `.float()`",
               "only a float or complex tensor can require a gradient, not %s",
               describe(t, TENSOR(x)));
    bool is_constant = x->storage->allocation->function != t->b->function;
    if (is_constant && x->number < t->first_tensor)
        reject(t, CODE_UNSUPPORTED, "`.clone()` it first",
               "forward cannot change a tensor that is a const or a module's argument");
    /* Each element of an expanded tensor has a gradient of its own. */
    if (is_constant || !view_is_injective(stored_view(x))) {
        Tensor *copy = tensor_copy(t, x);
        tensor_link(t, copy, x);
        *x = *copy;
    }
    Value *track = ir_unary(t->b, OP_TRACK, storage_value(t, x->storage));
    tensor_set_history(t, x, track);
    add_leaf(t, x, track);
}

bool tensor_follows_leaf(Tracer *t, const Tensor *x) {
    const Facts *facts = value_facts(t, storage_value(t, x->storage));
    return facts->is_tracked && facts->follows_leaf;
}

static void set_own_flag(Tracer *t, Tensor *x, bool requires_grad) {
    Stored *stored = x->storage->allocation->stored;
    if (stored && stored->current == x) {
        stored->is_set_first |= !stored->is_read;
        stored->last_setting = t->at.span;
    }
    if (requires_grad ? tensor_follows_leaf(t, x) : !tensor_requires_grad(t, x))
        return;
    require_guard(t, x->storage->allocation->guard, "whether `requires_grad` is set");
    if (requires_grad && !x->leaf) {
        x->move = NULL; /* its source takes no part */
        make_leaf(t, x);
        return;
    }
    if (!x->leaf && tensor_follows_leaf(t, x) && t->b->function->kind == ENTRY_TRAIN)
        reject(
            t, CODE_BAD_VALUE, "use `.detach()`",
            "`requires_grad` can be changed only on a leaf, and this tensor is computed from one");
    Value *value = storage_value(t, x->storage);
    tensor_set_history(t, x,
                       requires_grad ? ir_binary(t->b, OP_SURROGATE, value, x->leaf->value)
                                     : ir_unary(t->b, OP_DETACH, value));
    if (x->leaf)
        x->leaf->requires_grad = requires_grad;
}

/* The result of a move is a leaf as well as its source, since it may turn out to be a copy. */
static void set_flag_along_moves(Tracer *t, Tensor *x, bool requires_grad) {
    descend(t);
    set_own_flag(t, x, requires_grad);
    spend(t, x->storage->allocation->moves.count / 4);
    VEC_EACH (item, x->storage->allocation->moves) {
        Move *move = *item;
        if (move->source != x || !shares_requires_grad(t, move))
            continue;
        if (requires_grad && !move->result->leaf) {
            renew_move(t, move);
            make_leaf(t, move->result);
        }
        set_flag_along_moves(t, move->result, requires_grad);
    }
    t->at.depth--;
}

void tensor_set_requires_grad(Tracer *t, Tensor *x, bool requires_grad) {
    if (in_setup(t))
        return;
    mark_origin(t);
    while (x->move && x->move->result == x && shares_requires_grad(t, x->move))
        x = x->move->source;
    set_flag_along_moves(t, x, requires_grad);
}

bool can_be_asked(Tracer *t, const Tensor *x) {
    return x && !tensor_is_stale(x) && tensor_requires_grad(t, x) &&
           view_is_injective(stored_view(x));
}

static bool has_own_value(const Tensor *x) {
    return x->leaf || (x->storage->parent && x->storage->owner == x->number);
}

Value *gradient_input(Tracer *t, const Tensor *x) {
    if (x->leaf)
        return x->leaf->value;
    if (!view_is_injective(stored_view(x)))
        fail_with_help(t, CODE_UNSUPPORTED, "`.clone()` it before its first use",
                       "cannot give the gradient of a tensor whose elements share memory, as after "
                       "`expand`");
    Value *value = storage_value(t, x->storage);
    if (has_own_value(x))
        return x->storage->track;
    int64_t place = x->number - t->first_tensor;
    *table_slot(&t->asked, &place, sizeof place) = t;
    return value;
}

/* A tensor that a chain of choices may give, and the condition of the last of them. */
typedef struct {
    const Tensor *tensor;
    Dim condition;
} Way;

typedef VEC(Way) Ways;

static Ways list_ways(Tracer *t, const Tensor *x) {
    Ways ways = {0};
    Table seen = {.arena = t->arena};
    for (int next = 0; x; x = next < ways.count ? ways.items[next++].tensor : NULL) {
        if (!x->choice || x->leaf || table_find(&seen, &x, sizeof x))
            continue;
        *table_slot(&seen, &x, sizeof x) = t;
        Dim conditions[] = {x->choice->condition, dim_not(x->choice->condition)};
        for (int i = 0; i < 2; i++)
            if (can_be_asked(t, x->choice->ways[i]))
                VEC_PUSH(t->arena, ways, (Way){x->choice->ways[i], conditions[i]});
    }
    spend(t, ways.count);
    return ways;
}

/* The answer is no until the next trace has given each way a value of its own. */
bool is_choice_used_elsewhere(Tracer *t, Values outputs, const Tensor *x) {
    Ways ways = list_ways(t, x);
    Values inputs = {0};
    bool is_known = ways.count && has_own_value(x);
    VEC_EACH (way, ways) {
        VEC_PUSH(t->arena, inputs, gradient_input(t, way->tensor));
        is_known &= has_own_value(way->tensor);
    }
    if (!is_known)
        return false;
    Dim *reach = NEW_ARRAY(t->arena, Dim, ways.count);
    find_reached_inputs(t, outputs, inputs, gradient_input(t, x), reach);
    for (int i = 0; i < ways.count; i++)
        if (!dim_equal(dim_and(reach[i], ways.items[i].condition), 0))
            return true;
    return false;
}
