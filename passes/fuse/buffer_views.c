/* Where values lie: new places, and views followed to those that are in memory. */
#include "passes/fuse/fuser.h"
#include "passes/precision.h"

void set_buffer_view(Fuser *f, const Value *value, BufferView place) {
    f->facts[value->id].place = arena_copy(f->arena, &place, sizeof place);
}

BufferView new_buffer_view(Fuser *f, const Value *value, View view) {
    return (BufferView){scratch_buffer(f, value->device, value->type), view};
}

BufferView natural_buffer_view(Fuser *f, const Value *value) {
    Layout layout = f->layouts[value->id];
    Type room = value->type;
    if (room.dtype == DT_BF16 && room.shape.rank > 1) {
        Dim *length = &room.shape.dims[layout.order[room.shape.rank - 1]];
        *length = bf16_pitch(*length);
    }
    View view = layout_view(layout, room.shape);
    view.shape = value->type.shape;
    return (BufferView){scratch_buffer(f, value->device, room), view};
}

void write_value(Fuser *f, Value *value, BufferView place) {
    if (!shape_is_empty(value->type.shape))
        schedule_draft(f, draft_of_value(f, value, place, false));
}

void write_for_all_users(Fuser *f, Value *value, BufferView place) {
    Guard guard = f->guard;
    f->guard = value->guard;
    write_value(f, value, place);
    f->guard = guard;
}

static BufferView store_at(Fuser *f, Value *value, BufferView place) {
    write_for_all_users(f, value, place);
    set_buffer_view(f, value, place);
    return place;
}

BufferView store_row_major(Fuser *f, Value *value) {
    return store_at(f, value, new_buffer_view(f, value, view_whole(value->type.shape)));
}

void store_obstacle(Fuser *f, Value *value) {
    if (value->op == OP_VIEW || f->facts[value->id].place)
        store_row_major(f, value);
    else
        store_at(f, value, natural_buffer_view(f, value));
}

/* Composing from the inside sees that a reshape undoes a permutation in memory. */
static Value *find_buffer_view_outwards(Fuser *f, Value *value, BufferView *place, int views_left) {
    if (f->facts[value->id].place) {
        *place = *f->facts[value->id].place;
        return value;
    }
    if (value->op != OP_VIEW || views_left == 0)
        return NULL;
    Value *owner = find_buffer_view_outwards(f, value->args[0], place, views_left - 1);
    return owner && view_compose(place->view, value_view(value), &place->view) ? owner : NULL;
}

static Value *find_buffer_view_inwards(Fuser *f, Value *value, BufferView *place) {
    View view = view_whole(value->type.shape);
    for (; !f->facts[value->id].place; value = value->args[0])
        if (value->op != OP_VIEW || !view_compose(value_view(value), view, &view))
            return NULL;
    *place = *f->facts[value->id].place;
    return view_compose(place->view, view, &place->view) ? value : NULL;
}

Value *find_buffer_view(Fuser *f, Value *value, BufferView *place) {
    Value *owner = find_buffer_view_inwards(f, value, place);
    return owner ? owner : find_buffer_view_outwards(f, value, place, MOST_VIEWS_FOLLOWED);
}

BufferView buffer_view_of(Fuser *f, Value *value) {
    BufferView place;
    if (find_buffer_view(f, value, &place))
        return place;
    /* The view beneath is the obstacle, and once stored it serves its other readers too. */
    Value *beneath = value->op == OP_VIEW ? value->args[0] : value;
    if (beneath->op != OP_VIEW || type_bytes(beneath->type) > type_bytes(value->type))
        beneath = value;
    store_row_major(f, beneath);
    find_buffer_view(f, value, &place);
    return place;
}
