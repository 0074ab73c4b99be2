/*
 * Adds up the contributions to each value's gradient. One that covers only a part of the value
 * costs only that part: T slices that are read, written or gathered have gradients in O(T).
 *
 * Contributions wait until the last has come, and are then settled together. With x of 6 elements:
 *
 *   forward                       what x collects         x's gradient
 *   a = x[0:2], b = x[4:6]        two pieces, apart       concat(da, zeros(2), db)
 *   a = x[0:4], b = x[2:6]        two that overlap        g = insert(zeros, [0:4], da)
 *                                                         insert(g, [2:6], g[2:6] + db)
 *   a = x.unfold(0, 3, 1)         windows that overlap    dealt into three pieces that do not:
 *                                                         windows 0 and 3, window 1, window 2
 *   a = x[i], b = x * 2           a gather, and a whole   scatter(db * 2, i, da)
 *   y = x; y[0:2] = u; y[2:4] = v two holes in dy         dy with [0:2] and [2:4] zeroed
 *
 * In the last row du and dv are both views of dy itself, so no insert waits for another's zeros.
 */
#include <stdlib.h>

#include "passes/autodiff/gradients.h"

/* `from` of `source` belongs at `place` of the gradient. The strides of `place` fall. */
typedef struct {
    Value *source;
    View from, place;
    const Origin *origin;
    int order;
} Piece;

typedef VEC(Piece) Pieces;

/* The elements from `start` to `end` of every `period`, through the whole of a tensor. */
typedef struct {
    int64_t period, start, end;
} Slab;

/* A gradient that still has to be zeroed in the parts that inserts overwrote. */
typedef struct {
    Value *value;
    VEC(View) holes;
    Slab hull; /* it holds them all; a period of 0 if none does */
} Holed;

typedef struct {
    const Value *gather;
    Value *gradient;
} Gathered;

typedef struct {
    Value *whole;
    Holed *holed;
    Pieces pieces;
    VEC(Gathered) gathered;
    Viewed *viewed; /* of a view */
} Sum;

struct Sums {
    Arena *arena;
    Function *function;
    const bool *active;
    Sum *of; /* by id */
};

Sums *sums_create(Arena *arena, Function *function, const bool *active) {
    Sums *sums = NEW(arena, Sums);
    *sums = (Sums){arena, function, active, NEW_ARRAY(arena, Sum, function->id_limit)};
    VEC_EACH (item, function->values) {
        Value *value = *item;
        if (value->op != OP_VIEW || !active[value->id])
            continue;
        Viewed viewed = look_through_views(sums, value->args[0]);
        if (!view_compose(viewed.view, value_view(value), &viewed.view))
            viewed = (Viewed){value->args[0], value_view(value)};
        sums->of[value->id].viewed = arena_copy(arena, &viewed, sizeof viewed);
    }
    return sums;
}

Viewed look_through_views(const Sums *sums, Value *x) {
    const Viewed *viewed = sums->of[x->id].viewed;
    return viewed ? *viewed : (Viewed){x, view_whole(x->type.shape)};
}

void contribute(Sums *sums, Builder *b, Value *x, Value *gradient) {
    Sum *sum = &sums->of[x->id];
    sum->whole = sum->whole ? ir_add(b, sum->whole, gradient) : gradient;
}

/* Drops the axes along which `place` does not move, and makes the others rise, slowest first. */
static void put_in_memory_order(View *place, View *from) {
    View old_place = *place, old_from = *from;
    place->shape = from->shape = SCALAR_SHAPE;
    for (int axis = 0; axis < old_place.shape.rank; axis++) {
        int64_t size = old_place.shape.dims[axis], stride = old_place.strides[axis];
        if (size == 1 || stride == 0)
            continue;
        if (stride < 0) {
            place->offset += stride * (size - 1);
            from->offset += old_from.strides[axis] * (size - 1);
        }
        int at = place->shape.rank++;
        for (; at > 0 && place->strides[at - 1] < llabs(stride); at--) {
            place->shape.dims[at] = place->shape.dims[at - 1];
            place->strides[at] = place->strides[at - 1];
            from->strides[at] = from->strides[at - 1];
        }
        place->shape.dims[at] = size;
        place->strides[at] = llabs(stride);
        from->strides[at] = stride < 0 ? -old_from.strides[axis] : old_from.strides[axis];
    }
    from->shape = place->shape;
}

static Value *piece_as(Builder *b, const Piece *piece, Shape shape) {
    View view;
    if (view_reshape(piece->from, shape, &view))
        return ir_view(b, piece->source, view);
    return ir_reshape(b, ir_view(b, piece->source, piece->from), shape);
}

/* The fastest axis whose steps overlap, and the least multiple of its step that would not. */
static int find_overlap(View place, int64_t *multiple) {
    int64_t reach = 0;
    for (int axis = place.shape.rank - 1; axis >= 0; axis--) {
        if (place.strides[axis] <= reach) {
            *multiple = reach / place.strides[axis] + 1;
            return axis;
        }
        reach += place.strides[axis] * (place.shape.dims[axis] - 1);
    }
    return -1;
}

/* Overlapping windows are dealt into pieces that do not overlap. Each deal halves an axis. */
static void add_piece(Sums *sums, Builder *b, Value *base, Piece piece) {
    put_in_memory_order(&piece.place, &piece.from);
    int64_t multiple;
    int axis = find_overlap(piece.place, &multiple);
    if (axis >= 0) {
        int64_t size = piece.place.shape.dims[axis];
        for (int64_t first = 0; first < MIN(multiple, size); first++) {
            int64_t count = ceil_div(size - first, multiple);
            Piece dealt = piece;
            dealt.place = view_slice(piece.place, axis, first, count, multiple);
            dealt.from = view_slice(piece.from, axis, first, count, multiple);
            add_piece(sums, b, base, dealt);
        }
    } else if (shape_count(piece.place.shape) == shape_count(base->type.shape)) {
        contribute(sums, b, base, piece_as(b, &piece, base->type.shape));
    } else {
        piece.order = sums->of[base->id].pieces.count;
        VEC_PUSH(sums->arena, sums->of[base->id].pieces, piece);
    }
}

/* A bound on how many pieces `add_piece` makes of a view that is in memory order. */
static int64_t piece_count(View place) {
    int64_t count = 1, multiple;
    for (int axis; (axis = find_overlap(place, &multiple)) >= 0;) {
        int64_t size = place.shape.dims[axis];
        count *= MIN(multiple, size);
        place = view_slice(place, axis, 0, ceil_div(size, multiple), multiple);
        View unused = place;
        put_in_memory_order(&place, &unused);
    }
    return count;
}

/* One scatter, element by element, for windows so wide that their pieces would swell the program.
 */
static Value *scatter_piece(Builder *b, const Piece *piece, Type type) {
    Shape flat = SHAPE(shape_count(type.shape)), list = SHAPE(shape_count(piece->place.shape));
    Value *places = ir_view(b, ir_iota(b, (Type){DT_I64, flat}, 0), piece->place);
    Value *total = ir_scatter(b, ir_full(b, (Type){type.dtype, flat}, 0),
                              ir_reshape(b, places, list), piece_as(b, piece, list), 0, FOLD_SUM);
    return ir_reshape(b, total, type.shape);
}

void contribute_to_view(Sums *sums, Builder *b, Viewed x, Value *gradient) {
    enum { MOST_PIECES = 64 };
    if (shape_count(x.view.shape) == 0)
        return;
    AxisSet broadcast = 0;
    for (int axis = 0; axis < x.view.shape.rank; axis++)
        if (x.view.shape.dims[axis] > 1 && x.view.strides[axis] == 0)
            broadcast |= AXIS(axis);
    Value *source = ir_reduce(b, gradient, broadcast, FOLD_SUM);
    Piece piece = {source, view_whole(source->type.shape), x.view, b->origin, 0};
    put_in_memory_order(&piece.place, &piece.from);
    if (piece_count(piece.place) > MOST_PIECES)
        contribute(sums, b, x.base, scatter_piece(b, &piece, x.base->type));
    else
        add_piece(sums, b, x.base, piece);
}

void contribute_gathered(Sums *sums, const Value *gather, Value *gradient) {
    Value *source = gather->args[0];
    Viewed viewed = look_through_views(sums, source);
    if (view_is_contiguous(viewed.view) &&
        shape_count(viewed.view.shape) == shape_count(viewed.base->type.shape))
        source = viewed.base;
    VEC_PUSH(sums->arena, sums->of[source->id].gathered, (Gathered){gather, gradient});
}

/* A period of 0 when this view, which is in memory order, is not a slab of `total` elements. */
static Slab slab_of(View place, int64_t total) {
    place = view_coalesce(place);
    int rank = place.shape.rank;
    int64_t run = rank > 0 && place.strides[rank - 1] == 1 ? place.shape.dims[--rank] : 1;
    bool is_slab = rank == 0 || (rank == 1 && place.shape.dims[0] * place.strides[0] == total);
    int64_t period = rank == 0 ? total : place.strides[0];
    return (Slab){is_slab ? period : 0, place.offset, place.offset + run};
}

static void zero_holes(Sums *sums, Builder *b, Value *x, const Holed *holed) {
    Value *gradient = holed->value;
    VEC_EACH (hole, holed->holes)
        gradient = ir_insert(b, gradient, *hole, ir_full(b, (Type){x->type.dtype, hole->shape}, 0));
    contribute(sums, b, x, gradient);
}

/* Down a chain of inserts that do not overlap, every part reads the chain's one gradient. */
void contribute_inserted(Sums *sums, Builder *b, Value *insert) {
    Value *base = insert->args[0], *part = insert->args[1];
    View hole = value_view(insert), place = hole, unused = hole;
    put_in_memory_order(&place, &unused);
    Slab slab = slab_of(place, shape_count(insert->type.shape));
    Holed *holed = sums->of[insert->id].holed;
    if (holed && slab.period && slab.period == holed->hull.period &&
        (slab.end <= holed->hull.start || slab.start >= holed->hull.end)) {
        slab.start = MIN(slab.start, holed->hull.start);
        slab.end = MAX(slab.end, holed->hull.end);
    } else {
        holed = NEW(sums->arena, Holed);
        holed->value = gradient_of(sums, insert);
    }
    if (sums->active[part->id])
        contribute(sums, b, part, ir_view(b, holed->value, hole));
    if (!sums->active[base->id])
        return;
    holed->hull = slab;
    VEC_PUSH(sums->arena, holed->holes, hole);
    if (sums->of[base->id].holed)
        zero_holes(sums, b, base, holed);
    else
        sums->of[base->id].holed = holed;
}

static int compare_pieces(const void *left, const void *right) {
    const Piece *a = left, *b = right;
    if (a->place.offset != b->place.offset)
        return a->place.offset < b->place.offset ? -1 : 1;
    return a->order - b->order;
}

/* Sorts by offset, and adds up the pieces that have one place. */
static void merge_pieces(Builder *b, Pieces *pieces) {
    qsort(pieces->items, (size_t)pieces->count, sizeof(Piece), compare_pieces);
    int last = 0;
    for (int i = 1; i < pieces->count; i++) {
        Piece *kept = &pieces->items[last], *next = &pieces->items[i];
        if (!view_equal(view_coalesce(kept->place), view_coalesce(next->place))) {
            pieces->items[++last] = *next;
            continue;
        }
        Shape shape = kept->place.shape;
        kept->source = ir_add(b, piece_as(b, kept, shape), piece_as(b, next, shape));
        kept->from = view_whole(shape);
    }
    pieces->count = last + 1;
}

/* The period that all the pieces share as slabs side by side, or 0. */
static int64_t tiling_period(Pieces pieces, int64_t total, int64_t *covered) {
    Slab previous = {slab_of(pieces.items[0].place, total).period, 0, 0};
    *covered = 0;
    VEC_EACH (piece, pieces) {
        Slab slab = slab_of(piece->place, total);
        if (slab.period != previous.period || slab.start < previous.end)
            return 0;
        *covered += shape_count(piece->place.shape);
        previous = slab;
    }
    return previous.period;
}

/* A shape in which slabs are slices along one axis. */
typedef struct {
    Shape shape;
    int axis;
    int64_t step; /* the elements after that axis */
} Frame;

static Shape slice_shape(Frame frame, int64_t start, int64_t end) {
    frame.shape.dims[frame.axis] = (end - start) / frame.step;
    return frame.shape;
}

/* Whether `shape` has an axis along which each piece is a slice, and a single view of its source.
 */
static bool try_frame(Pieces pieces, int64_t total, int64_t period, Shape shape, Frame *frame) {
    int axis = 0;
    int64_t before = 1;
    while (axis < shape.rank && before * shape.dims[axis] <= total / period)
        before *= shape.dims[axis++];
    if (before != total / period || axis == shape.rank)
        return false;
    *frame = (Frame){shape, axis, shape_count(shape) / before / shape.dims[axis]};
    VEC_EACH (piece, pieces) {
        Slab slab = slab_of(piece->place, total);
        View unused;
        if (slab.start % frame->step || slab.end % frame->step ||
            !view_reshape(piece->from, slice_shape(*frame, slab.start, slab.end), &unused))
            return false;
    }
    return period % frame->step == 0;
}

static Value *concatenate_pieces(Builder *b, Pieces pieces, Type type, int64_t period) {
    Arena *arena = builder_context(b)->arena;
    int64_t total = shape_count(type.shape), filled = 0;
    Frame frame;
    if (!try_frame(pieces, total, period, type.shape, &frame) &&
        !try_frame(pieces, total, period, pieces.items[0].place.shape, &frame))
        frame = (Frame){SHAPE(total / period, period), 1, 1};
    Values parts = {0};
    for (int i = 0; i <= pieces.count; i++) {
        Slab slab =
            i < pieces.count ? slab_of(pieces.items[i].place, total) : (Slab){.start = period};
        if (slab.start > filled)
            VEC_PUSH(arena, parts,
                     ir_full(b, (Type){type.dtype, slice_shape(frame, filled, slab.start)}, 0));
        if (i < pieces.count)
            VEC_PUSH(arena, parts,
                     piece_as(b, &pieces.items[i], slice_shape(frame, slab.start, slab.end)));
        filled = slab.end;
    }
    return ir_reshape(b, ir_concat(b, parts.count, parts.items, frame.axis), type.shape);
}

static void settle_pieces(Sums *sums, Builder *b, Value *x) {
    Sum *sum = &sums->of[x->id];
    merge_pieces(b, &sum->pieces);
    int64_t total = shape_count(x->type.shape), covered;
    int64_t period = sum->pieces.count > 1 ? tiling_period(sum->pieces, total, &covered) : 0;
    if (period && (!sum->whole || 2 * covered >= total)) {
        contribute(sums, b, x, concatenate_pieces(b, sum->pieces, x->type, period));
        return;
    }
    VEC_EACH (piece, sum->pieces) {
        b->origin = piece->origin;
        Value *part = piece_as(b, piece, piece->place.shape);
        if (sum->whole)
            part = ir_add(b, ir_view(b, sum->whole, piece->place), part);
        sum->whole =
            ir_insert(b, sum->whole ? sum->whole : ir_full(b, x->type, 0), piece->place, part);
    }
}

/* Each gather's gradient is scattered onto the sum so far, and not onto zeros of its own. */
static void settle_gathered(Sum *sum, Builder *b, Type type) {
    VEC_EACH (item, sum->gathered) {
        const Value *gather = item->gather;
        Type source = gather->args[0]->type;
        b->origin = gather->origin;
        Value *total = sum->whole ? ir_reshape(b, sum->whole, source.shape) : ir_full(b, source, 0);
        total = ir_scatter(b, total, gather->args[1], item->gradient, gather->attr.axis, FOLD_SUM);
        sum->whole = ir_reshape(b, total, type.shape);
    }
}

static void settle_holes(Sums *sums, Builder *b, Value *x) {
    Sum *sum = &sums->of[x->id];
    if (sum->holed)
        zero_holes(sums, b, x, sum->holed);
    sum->holed = NULL;
}

void settle(Sums *sums, Value *x) {
    Sum *sum = &sums->of[x->id];
    Builder b = builder_like(sums->function, x);
    if (sum->whole || sum->pieces.count || sum->gathered.count)
        settle_holes(sums, &b, x);
    if (sum->pieces.count) {
        b.origin = sum->pieces.items[0].origin;
        settle_pieces(sums, &b, x);
    }
    settle_gathered(sum, &b, x->type);
}

Value *gradient_of(Sums *sums, Value *x) {
    Sum *sum = &sums->of[x->id];
    Builder b = builder_like(sums->function, x);
    settle_holes(sums, &b, x);
    return sum->whole || x->op == OP_VIEW ? sum->whole : ir_full(&b, x->type, 0);
}
