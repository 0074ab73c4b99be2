/* A concat is one buffer, into which each part is copied, unless it was made there. */
#include "passes/fuse/fuser.h"

static bool find_destination_within(Fuser *f, const Value *value, BufferView *place,
                                    int views_left);

/* A concat that is a part of another is made there, and its other readers find it there too. */
static bool find_outer_concat(Fuser *f, const Value *concat, BufferView *place) {
    enum { MOST_NESTED = 2 };
    if (!target_of(f->function, concat)->nests_concats || f->options->no_fusion ||
        f->nested_concats == MOST_NESTED)
        return false;
    f->nested_concats++;
    bool is_found = find_destination_within(f, concat, place, MOST_VIEWS_FOLLOWED);
    f->nested_concats--;
    return is_found;
}

static BufferView concat_buffer_view(Fuser *f, const Value *concat) {
    BufferView **reserved = &f->facts[concat->id].reserved;
    if (!*reserved) {
        BufferView place;
        if (!find_outer_concat(f, concat, &place)) {
            place = natural_buffer_view(f, concat);
            place.buffer->is_written_in_parts = true;
        }
        *reserved = arena_copy(f->arena, &place, sizeof place);
    }
    return **reserved;
}

static BufferView part_buffer_view(Fuser *f, const Value *concat, const Value *part, Dim start) {
    BufferView whole = concat_buffer_view(f, concat);
    int axis = concat->attr.axis;
    return (BufferView){whole.buffer,
                        view_slice(whole.view, axis, start, part->type.shape.dims[axis], 1)};
}

/* Turns the place of a view into that of its base, if the view only permutes and reshapes it. */
static bool undo_view(const Value *view, BufferView *place) {
    View strides = value_view(view);
    int order[MAX_RANK];
    view_axis_order(strides, order);
    Shape base = view->args[0]->type.shape;
    return dim_equal(shape_count(strides.shape), shape_count(base)) &&
           view_is_contiguous(view_permute(strides, order)) &&
           view_reshape(view_permute(place->view, order), base, &place->view);
}

/* Whether the sizes that a later value's shape follows have been read by now. */
static bool has_known_sizes(const Fuser *f, const Value *value) {
    const Symbol *read = f->last_size ? dim_last_symbol(f->last_size->symbol) : NULL;
    const Symbol *needed = dim_last_symbol(shape_count(value->type.shape));
    return !needed || !needed->is_from_data || (read && needed->slot <= read->slot);
}

static bool find_destination_within(Fuser *f, const Value *value, BufferView *place,
                                    int views_left) {
    const ValueFacts *facts = &f->facts[value->id];
    const Value *user = facts->joiner;
    if (!user || (facts->data_users != 1 && !f->nested_concats) ||
        !guard_equal(user->guard, value->guard) || !has_known_sizes(f, user))
        return false;
    if (user->op == OP_VIEW)
        return views_left > 0 && !f->facts[user->id].is_root &&
               find_destination_within(f, user, place, views_left - 1) && undo_view(user, place);
    Dim start = {0};
    for (int i = 0; user->args[i] != value; i++)
        start = dim_add(start, user->args[i]->type.shape.dims[user->attr.axis]);
    *place = part_buffer_view(f, user, value, start);
    return true;
}

bool find_destination(Fuser *f, const Value *value, BufferView *place) {
    return !f->options->no_fusion && find_destination_within(f, value, place, MOST_VIEWS_FOLLOWED);
}

BufferView emit_concat(Fuser *f, const Value *concat) {
    ValueFacts *facts = &f->facts[concat->id];
    Dim start = {0};
    for (int i = 0; i < concat->arg_count; i++) {
        Value *part = concat->args[i];
        BufferView wanted = part_buffer_view(f, concat, part, start);
        BufferView found;
        if (!find_buffer_view(f, part, &found) || found.buffer != wanted.buffer ||
            !view_equal(found.view, wanted.view))
            write_value(f, part, wanted);
        else /* no write may take over the whole while this part has readers to come */
            facts->last_need = MAX(facts->last_need, f->facts[behind_views(part)->id].last_need);
        start = dim_add(start, part->type.shape.dims[concat->attr.axis]);
    }
    return concat_buffer_view(f, concat);
}
