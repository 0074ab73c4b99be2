/* The operations that replace a part of a value, in place where nothing else needs that value. */
#include "passes/fuse/fuser.h"

/* Whether an insert's part is a box within its base, and where the box starts. */
static bool find_box(const Value *insert, Dim *starts) {
    View view = value_view(insert), box = view_whole(insert->type.shape);
    if (view.shape.rank != box.shape.rank)
        return false;
    for (int axis = 0; axis < box.shape.rank; axis++) {
        Dim last;
        if (!view_range(view, insert->type.shape, axis, &starts[axis], &last) ||
            !dim_known_le(0, starts[axis]) || !dim_known_lt(last, insert->type.shape.dims[axis]))
            return false;
        box = view_slice(box, axis, starts[axis], dim_sub(dim_add(last, 1), starts[axis]), 1);
    }
    return view_equal(view, box);
}

static void fill(Fuser *f, const Value *constant, Buffer *buffer, View view) {
    Value shaped = *constant;
    shaped.type.shape = view.shape;
    write_value(f, &shaped, (BufferView){buffer, view});
}

/* Only the borders are filled, so that the kernel which makes the part can write it directly. */
static BufferView emit_padding(Fuser *f, const Value *insert, const Dim *starts) {
    BufferView place = natural_buffer_view(f, insert);
    place.buffer->is_written_in_parts = true;
    Shape part = insert->args[1]->type.shape;
    View rest = place.view;
    for (int i = 0; i < part.rank; i++) {
        int axis = f->layouts[insert->id].order[i];
        Dim end = dim_add(starts[axis], part.dims[axis]);
        fill(f, insert->args[0], place.buffer, view_slice(rest, axis, DIM(0), starts[axis], 1));
        fill(f, insert->args[0], place.buffer,
             view_slice(rest, axis, end, dim_sub(rest.shape.dims[axis], end), 1));
        rest = view_slice(rest, axis, starts[axis], part.dims[axis], 1);
    }
    write_value(f, insert->args[1], (BufferView){place.buffer, rest});
    return place;
}

static bool is_needed_after(const Fuser *f, const Value *value, const Value *write) {
    const ValueFacts *facts = &f->facts[value->id];
    const Value *merge = facts->kept_for;
    return facts->last_need > write->id ||
           (merge && merge->id > write->id &&
            !dim_implies(guard_condition(write->guard), merge->attr.dim));
}

/* A value that is kept for a merge shares its memory with what the branch wrote over it. */
static bool is_room_needed_after(const Fuser *f, const Value *owner, const Value *write) {
    while (owner && !is_needed_after(f, owner, write))
        owner = f->facts[owner->id].successor;
    return owner != NULL;
}

static BufferView note_successor(Fuser *f, const Value *write, BufferView place) {
    for (int i = 0; i < write->arg_count; i++) {
        BufferView own;
        const Value *last = find_buffer_view(f, write->args[i], &own);
        if (!last || own.buffer != place.buffer)
            continue;
        while (f->facts[last->id].successor)
            last = f->facts[last->id].successor;
        if (last != write)
            f->facts[last->id].successor = write;
    }
    return place;
}

/* An operand's own memory, if nothing needs the operand after this write. */
static bool take_over(Fuser *f, const Value *write, int operand, BufferView *place) {
    const Value *owner = find_buffer_view(f, write->args[operand], place);
    if (!owner || is_room_needed_after(f, owner, write) || !view_is_injective(place->view) ||
        !dim_equal(type_exact_bytes(write->type), place->buffer->exact_bytes))
        return false;
    const Global *global = place->buffer->global;
    return place->buffer->region == REGION_SCRATCH ||
           (global && global == f->facts[write->id].ends_in && write->id > f->last_stop &&
            view_is_contiguous(place->view));
}

BufferView emit_write(Fuser *f, Value *write) {
    Value *base = write->args[0];
    bool is_insert = write->op == OP_INSERT;
    Dim starts[MAX_RANK];
    if (is_insert && base->op == OP_CONSTANT && find_box(write, starts))
        return emit_padding(f, write, starts);

    BufferView place;
    View target = view_whole(write->type.shape), view = is_insert ? value_view(write) : target;
    if (!take_over(f, write, 0, &place) || !view_compose(place.view, view, &target)) {
        place = natural_buffer_view(f, write);
        if (!view_compose(place.view, view, &target)) {
            place.view = view_whole(write->type.shape);
            target = view;
        }
        write_value(f, base, place);
    }
    Value *written = is_insert ? write->args[1] : write;
    Draft *draft = draft_of_value(f, written, (BufferView){place.buffer, target}, !is_insert);
    if (draft_races(draft)) {
        discard_draft(f, draft);
        for (int i = 1; i < write->arg_count; i++)
            store_row_major(f, write->args[i]);
        draft = draft_of_value(f, written, (BufferView){place.buffer, target}, !is_insert);
    }
    place.buffer->is_written_in_parts = false;
    schedule_draft(f, draft);
    return note_successor(f, write, place);
}

static bool lies_at(Fuser *f, Value *value, BufferView place) {
    BufferView own;
    return find_buffer_view(f, value, &own) && own.buffer == place.buffer &&
           view_equal(own.view, place.view);
}

/* After a write in place under the condition, both operands lie in one buffer already. */
static bool take_over_either(Fuser *f, const Value *merge, BufferView *place) {
    BufferView unused;
    for (int i = 1; i >= 0; i--)
        if (take_over(f, merge, i, place) &&
            (!lies_at(f, merge->args[1 - i], *place) || take_over(f, merge, 1 - i, &unused)))
            return true;
    return false;
}

/* Each operand that is not in the result's place is written there, if it is the chosen one. */
BufferView emit_merge(Fuser *f, const Value *merge) {
    BufferView place;
    if (!take_over_either(f, merge, &place))
        place = natural_buffer_view(f, merge);
    place.buffer->is_written_in_parts = false;
    for (int i = 0; i < 2; i++) {
        Value *way = merge->args[i];
        f->guard = guard_and(merge->guard, i ? dim_not(merge->attr.dim) : merge->attr.dim);
        if (dim_equal(f->guard.condition, 0) || lies_at(f, way, place))
            continue;
        Draft *draft = draft_of_value(f, way, place, false);
        if (draft_races(draft)) {
            discard_draft(f, draft);
            store_row_major(f, way);
            draft = draft_of_value(f, way, place, false);
        }
        schedule_draft(f, draft);
    }
    return note_successor(f, merge, place);
}
