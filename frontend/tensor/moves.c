/*
 * In PyTorch `y = x.to(device)` is x itself if that is there already. Where a side's device is
 * still open, y is a copy here, and what the two would share is settled when its gradient is asked
 * for: by then their uses have shown their devices.
 */
#include "frontend/tensor/facts.h"
#include "frontend/tensor/storage.h"

void note_move(Tracer *t, Tensor *result, Tensor *source) {
    tensor_link(t, result, source);
    result->move = NEW(t->arena, Move);
    *result->move = (Move){source, result, *source, MOVE_OPEN};
    Allocation *allocation = source->storage->allocation;
    if (allocation->function == t->b->function)
        VEC_PUSH(t->arena, allocation->moves, result->move);
}

static bool can_change_here(const Tracer *t, const Tensor *x) {
    const Allocation *allocation = x->storage->allocation;
    return allocation->function == t->b->function && !allocation->stored && !tensor_is_stale(x) &&
           guard_equal(allocation->guard, t->b->guard) && view_is_injective(stored_view(x));
}

bool shares_requires_grad(Tracer *t, const Move *move) {
    const Tensor *source = move->source, *result = move->result;
    return move->outcome != MOVE_COPIES && result->move == move && can_change_here(t, source) &&
           can_change_here(t, result) &&
           source->storage->allocation == move->as_moved.storage->allocation &&
           shape_equal(source->shape, result->shape) &&
           (result->leaf || !tensor_requires_grad(t, result));
}

void renew_move(Tracer *t, Move *move) {
    Tensor *result = move->result;
    Value *moved =
        ir_place_beside(t->b, tensor_peek(t, move->source), tensor_peek(t, result), ".to()");
    Value *whole = storage_value(t, result->storage);
    tensor_set_history(t, result, ir_insert(t->b, whole, stored_view(result), moved));
    move->as_moved = *move->source;
}

/* A tensor that is free, and that nothing bound has used, is wherever the other is. */
static MoveOutcome judge_move(Tracer *t, const Tensor *result) {
    const Tensor *source = &result->move->as_moved;
    Device from =
        device_by_uses(t, source->leaf ? source->leaf->value : storage_value(t, source->storage));
    Device to = device_by_uses(t, storage_value(t, result->storage));
    if (from == DEVICE_NONE || to == DEVICE_NONE)
        return MOVE_STAYS;
    if (from == DEVICE_END || to == DEVICE_END)
        reject(t, CODE_UNSUPPORTED,
               "use each of the two on one device; or `.clone()` the result, which leaves the "
               "source's other uses out of its gradient",
               "cannot tell whether this result of `.to()` is its source, as one of them is on "
               "several devices");
    return from == to ? MOVE_STAYS : MOVE_COPIES;
}

const Tensor *tensor_before_moves(Tracer *t, const Tensor *x) {
    for (; x->move; x = &x->move->as_moved) {
        const Tensor *source = &x->move->as_moved;
        bool has_history = x->leaf || tensor_requires_grad(t, x);
        if (!has_history || !(source->leaf || can_be_asked(t, source)))
            break;
        if (x->move->outcome == MOVE_OPEN)
            x->move->outcome = judge_move(t, x);
        if (x->move->outcome == MOVE_COPIES)
            break;
    }
    return x;
}

Leaf *leaf_before_moves(Tracer *t, const Tensor *x) {
    const Tensor *first = x;
    while (first->move && !first->leaf)
        first = &first->move->as_moved;
    return first->leaf ? tensor_before_moves(t, x)->leaf : NULL;
}
