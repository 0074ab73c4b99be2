/*
 * Sees through writes into slices, before autodiff has to differentiate them. A read of what was
 * just written becomes the written value, and writes that fill a tensor slab by slab become one
 * concat, whose gradient is only views.
 *
 *   y = zeros(4, 2); y[:, 0] = a; y[:, 1] = b      y is concat(a, b) on axis 1, and y[:, 0] is a
 */
#include "ir/rewrite.h"
#include "passes/passes.h"

/* How many writes a read looks back through. */
enum { LOOK_BACK = 8 };

/* A run of writes that covers [first, end) along one axis, and everything along the others. */
typedef struct Slabs {
    int axis, count;
    Dim first, end;
    Dim start, length; /* of the latest write */
    Value *part;       /* what it wrote */
    const struct Slabs *earlier;
} Slabs;

static bool are_disjoint(View a, View b, Shape base) {
    for (int axis = 0; axis < base.rank; axis++) {
        Dim a_first, a_last, b_first, b_last;
        if (view_range(a, base, axis, &a_first, &a_last) &&
            view_range(b, base, axis, &b_first, &b_last) &&
            (dim_known_lt(a_last, b_first) || dim_known_lt(b_last, a_first)))
            return true;
    }
    return false;
}

static bool visit_same_elements(View a, View b) {
    return view_equal(view_coalesce(a), view_coalesce(b));
}

static Value *forward_read(Builder *b, Value *read) {
    View view = value_view(read);
    Value *base = read->args[0];
    for (int i = 0; i < LOOK_BACK && base->op == OP_INSERT; i++, base = base->args[0]) {
        if (visit_same_elements(view, value_view(base)))
            return ir_reshape(b, base->args[1], view.shape);
        if (!are_disjoint(view, value_view(base), base->type.shape))
            return read;
    }
    /* Skipping only some of the writes would keep an old version alive, and force a copy. */
    bool is_untouched = base != read->args[0] && base->op == OP_CONSTANT;
    return is_untouched ? ir_view(b, base, view) : read;
}

static bool find_slab(Value *insert, Slabs *slab) {
    Shape shape = insert->type.shape;
    View view = value_view(insert);
    for (int axis = 0; axis < shape.rank; axis++) {
        Dim first, last;
        if (!view_range(view, shape, axis, &first, &last))
            continue;
        Dim end = dim_add(last, 1), length = dim_sub(end, first);
        if (!dim_equal(length, shape.dims[axis])) {
            *slab = (Slabs){axis, 1, first, end, first, length, insert->args[1], NULL};
            return visit_same_elements(view, view_slice(view_whole(shape), axis, first, length, 1));
        }
    }
    return false;
}

static Value *join_slabs(Builder *b, const Slabs *slabs, Shape shape) {
    int axis = slabs->axis, count = slabs->count, low = 0, high = count - 1;
    Value **parts = NEW_ARRAY(builder_context(b)->arena, Value *, count);
    for (; slabs; slabs = slabs->earlier) {
        shape.dims[axis] = slabs->length;
        parts[dim_equal(slabs->start, slabs->first) ? low++ : high--] =
            ir_reshape(b, slabs->part, shape);
    }
    return ir_concat(b, count, parts, axis);
}

static Value *follow_write(Builder *b, Value *insert, Slabs **runs) {
    Shape shape = insert->type.shape;
    if (visit_same_elements(value_view(insert), view_whole(shape)))
        return ir_reshape(b, insert->args[1], shape);
    Slabs slab;
    if (!find_slab(insert, &slab))
        return insert;
    const Slabs *run = insert->args[0]->op == OP_INSERT ? runs[insert->args[0]->id] : NULL;
    if (run && run->axis == slab.axis &&
        (dim_equal(run->end, slab.first) || dim_equal(slab.end, run->first))) {
        if (dim_equal(run->end, slab.first))
            slab.first = run->first;
        else
            slab.end = run->end;
        slab.count += run->count;
        slab.earlier = run;
    }
    if (dim_equal(slab.first, 0) && dim_equal(slab.end, shape.dims[slab.axis]))
        return join_slabs(b, &slab, shape);
    runs[insert->id] = arena_copy(builder_context(b)->arena, &slab, sizeof slab);
    return insert;
}

static Value *see_through(Builder *b, Value *value, void *runs) {
    if (value->op == OP_VIEW && !shape_is_empty(value->type.shape))
        return forward_read(b, value);
    if (value->op == OP_INSERT && !shape_is_empty(value->args[1]->type.shape))
        return follow_write(b, value, runs);
    return value;
}

void see_through_writes(Program *program) {
    VEC_EACH (function, program->functions)
        rewrite_function(*function, see_through,
                         NEW_ARRAY(program->ctx->arena, Slabs *, (*function)->id_limit));
}
