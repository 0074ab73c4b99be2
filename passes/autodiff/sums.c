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
 *
 * A contribution from within a branch is added within that branch: merge(c, sum + dx, sum).
 */
#include <stdlib.h>

#include "passes/autodiff/gradients.h"

enum { MOST_PIECES = 64 };

/* `from` of `source` belongs at `place` of the gradient. The strides of `place` fall. */
typedef struct {
    Value *source;
    View from, place;
    const Origin *origin;
    int order;
    Guard guard;
} Piece;

typedef VEC(Piece) Pieces;

/* The elements from `start` to `end` of every `period`, through the whole of a tensor. */
typedef struct {
    Dim period, start, end;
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
    Value *one_way; /* from a branch, until it is known whether the other branch gives one too */
    Guard one_way_guard;
    Holed *holed;
    Pieces pieces, guarded_pieces;
    VEC(Gathered) gathered;
    Viewed *viewed; /* of a view */
} Sum;

struct Sums {
    Arena *arena;
    Function *function;
    const Dim *reach;
    Sum *of; /* by id */
};

Sums *sums_create(Arena *arena, Function *function, const Dim *reach) {
    Sums *sums = NEW(arena, Sums);
    *sums = (Sums){arena, function, reach, NEW_ARRAY(arena, Sum, function->id_limit)};
    VEC_EACH (item, function->values) {
        Value *value = *item;
        if (value->op != OP_VIEW || !is_active(reach, value))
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

Builder gradient_builder(const Sums *sums, const Value *x) {
    return (Builder){sums->function, x->origin, x->device, {sums->reach[x->id]}};
}

/* Whether the builder's guard may fail though `x` has a gradient. */
static bool is_in_branch(const Sums *sums, const Builder *b, const Value *x) {
    return !dim_equal(guard_condition(b->guard), sums->reach[x->id]);
}

/* The sum so far, which becomes zeros if there is none. */
static Value *sum_so_far(Sums *sums, const Value *x) {
    Builder b = gradient_builder(sums, x);
    Sum *sum = &sums->of[x->id];
    return sum->whole = sum->whole ? sum->whole : ir_full(&b, x->type, 0);
}

/* Makes `total` the sum so far, where the guard holds. */
static void replace_sum(Sums *sums, Guard guard, const Value *x, Value *total) {
    Builder b = gradient_builder(sums, x);
    if (!guard_equal(guard, b.guard))
        total = ir_merge(&b, guard_condition(guard), total, sum_so_far(sums, x));
    sums->of[x->id].whole = total;
}

static void add_to_sum(Sums *sums, Builder *b, const Value *x, Value *gradient) {
    Value *whole = sums->of[x->id].whole;
    replace_sum(sums, b->guard, x, whole ? ir_add(b, whole, gradient) : gradient);
}

static void settle_one_way(Sums *sums, const Value *x) {
    Sum *sum = &sums->of[x->id];
    Builder b = {sums->function, x->origin, x->device, sum->one_way_guard};
    if (sum->one_way)
        add_to_sum(sums, &b, x, sum->one_way);
    sum->one_way = NULL;
}

void contribute(Sums *sums, Builder *b, Value *x, Value *gradient) {
    Sum *sum = &sums->of[x->id];
    Dim own = guard_condition(b->guard), other = guard_condition(sum->one_way_guard);
    if (!is_in_branch(sums, b, x)) {
        add_to_sum(sums, b, x, gradient);
    } else if (sum->one_way && dim_equal(dim_and(own, other), 0) &&
               dim_equal(dim_or(own, other), sums->reach[x->id])) {
        Builder both = gradient_builder(sums, x);
        add_to_sum(sums, &both, x, ir_merge(&both, own, gradient, sum->one_way));
        sum->one_way = NULL;
    } else {
        settle_one_way(sums, x);
        sum->one_way = gradient;
        sum->one_way_guard = b->guard;
    }
}

/* Drops the axes along which `place` does not move, and makes the others rise, slowest first. */
static void put_in_memory_order(View *place, View *from) {
    AxisSet still = 0;
    for (int axis = 0; axis < place->shape.rank; axis++) {
        Dim size = place->shape.dims[axis];
        if (dim_equal(size, 1) || dim_equal(place->strides[axis], 0)) {
            still |= AXIS(axis);
        } else if (dim_hint(place->strides[axis]) < 0) {
            *place = view_slice(*place, axis, dim_sub(size, 1), size, -1);
            *from = view_slice(*from, axis, dim_sub(size, 1), size, -1);
        }
    }
    int order[MAX_RANK];
    *place = view_without_axes(*place, still);
    view_axis_order(*place, order);
    *place = view_permute(*place, order);
    *from = view_permute(view_without_axes(*from, still), order);
    from->shape = place->shape;
}

static Value *piece_as(Builder *b, const Piece *piece, Shape shape) {
    View view;
    if (view_reshape(piece->from, shape, &view))
        return ir_view(b, piece->source, view);
    return ir_reshape(b, ir_view(b, piece->source, piece->from), shape);
}

/* The fastest axis whose steps may overlap, and the least multiple of its step that would not. */
static int find_overlap(View place, int64_t *multiple) {
    Dim reach = {0};
    for (int axis = place.shape.rank - 1; axis >= 0; axis--) {
        Dim size = place.shape.dims[axis], stride = place.strides[axis];
        if (dim_max(size) > 1 && !dim_known_lt(reach, stride)) {
            *multiple = MAX(dim_max(dim_div(reach, stride)), 1) + 1;
            return axis;
        }
        reach = dim_add(reach, dim_mul(stride, dim_sub(size, 1)));
    }
    return -1;
}

/* Overlapping windows are dealt into pieces that do not overlap. Each deal halves an axis. */
static void add_piece(Sums *sums, Builder *b, Value *base, Piece piece) {
    put_in_memory_order(&piece.place, &piece.from);
    int64_t multiple;
    int axis = find_overlap(piece.place, &multiple);
    if (axis >= 0) {
        Dim size = piece.place.shape.dims[axis];
        for (int64_t first = 0; first < MIN(multiple, dim_max(size)); first++) {
            Dim count = dim_ceil_div(dim_sub(size, first), multiple);
            Piece dealt = piece;
            dealt.place = view_slice(piece.place, axis, DIM(first), count, multiple);
            dealt.from = view_slice(piece.from, axis, DIM(first), count, multiple);
            add_piece(sums, b, base, dealt);
        }
    } else if (dim_equal(shape_count(piece.place.shape), shape_count(base->type.shape))) {
        contribute(sums, b, base, piece_as(b, &piece, base->type.shape));
    } else {
        Sum *sum = &sums->of[base->id];
        Pieces *pieces = is_in_branch(sums, b, base) ? &sum->guarded_pieces : &sum->pieces;
        piece.order = pieces->count;
        VEC_PUSH(sums->arena, *pieces, piece);
    }
}

/* A bound on how many pieces `add_piece` makes of a view that is in memory order. */
static int64_t piece_count(View place) {
    int64_t count = 1, multiple;
    for (int axis; count <= MOST_PIECES && (axis = find_overlap(place, &multiple)) >= 0;) {
        Dim size = place.shape.dims[axis];
        count *= MIN(multiple, dim_max(size));
        place = view_slice(place, axis, DIM(0), dim_ceil_div(size, multiple), multiple);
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
    if (shape_is_empty(x.view.shape))
        return;
    AxisSet broadcast = 0;
    for (int axis = 0; axis < x.view.shape.rank; axis++)
        if (dim_may_step(x.view.shape.dims[axis]) && dim_equal(x.view.strides[axis], 0))
            broadcast |= AXIS(axis);
    Value *source = ir_reduce(b, gradient, broadcast, FOLD_SUM);
    Piece piece = {source, view_whole(source->type.shape), x.view, b->origin, 0, b->guard};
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
        dim_equal(shape_count(viewed.view.shape), shape_count(viewed.base->type.shape)))
        source = viewed.base;
    VEC_PUSH(sums->arena, sums->of[source->id].gathered, (Gathered){gather, gradient});
}

/* A period of 0 when this view, which is in memory order, is not a slab of `total` elements. */
static Slab slab_of(View place, Dim total) {
    place = view_coalesce(place);
    int rank = place.shape.rank;
    Dim run = rank > 0 && dim_equal(place.strides[rank - 1], 1) ? place.shape.dims[--rank] : DIM(1);
    Slab slab = {rank == 0 ? total : place.strides[0], place.offset, dim_add(place.offset, run)};
    bool repeats =
        rank == 0 || (rank == 1 && dim_equal(dim_mul(place.shape.dims[0], slab.period), total));
    if (!repeats || !dim_known_le(0, slab.start) || !dim_known_le(slab.end, slab.period))
        slab.period = DIM(0);
    return slab;
}

/* Widens the hull by a slab that is known to lie on one side of it. False if it is not. */
static bool widen_hull(Slab *hull, Slab slab) {
    if (dim_equal(slab.period, 0) || !dim_equal(slab.period, hull->period))
        return false;
    if (dim_known_le(slab.end, hull->start))
        hull->start = slab.start;
    else if (dim_known_le(hull->end, slab.start))
        hull->end = slab.end;
    else
        return false;
    return true;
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
    if (!holed || !widen_hull(&holed->hull, slab)) {
        holed = NEW(sums->arena, Holed);
        holed->hull = slab;
        holed->value = gradient_of(sums, insert);
    }
    if (is_active(sums->reach, part))
        contribute(sums, b, part, ir_view(b, holed->value, hole));
    if (!is_active(sums->reach, base))
        return;
    VEC_PUSH(sums->arena, holed->holes, hole);
    if (sums->of[base->id].holed || is_in_branch(sums, b, base))
        zero_holes(sums, b, base, holed);
    else
        sums->of[base->id].holed = holed;
}

static int compare_pieces(const void *left, const void *right) {
    const Piece *a = left, *b = right;
    int64_t distance = dim_usual(a->place.offset) - dim_usual(b->place.offset);
    return distance ? (distance < 0 ? -1 : 1) : a->order - b->order;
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
static Dim tiling_period(Pieces pieces, Dim total, int64_t *covered) {
    Slab previous = {.period = slab_of(pieces.items[0].place, total).period};
    VEC_EACH (piece, pieces) {
        Slab slab = slab_of(piece->place, total);
        if (!dim_equal(slab.period, previous.period) || !dim_known_le(previous.end, slab.start))
            return DIM(0);
        *covered += shape_count_hint(piece->place.shape);
        previous = slab;
    }
    return previous.period;
}

/* A shape in which slabs are slices along one axis. */
typedef struct {
    Shape shape;
    int axis;
    Dim step; /* the elements after that axis */
} Frame;

static Shape slice_shape(Frame frame, Dim start, Dim end) {
    frame.shape.dims[frame.axis] = dim_div(dim_sub(end, start), frame.step);
    return frame.shape;
}

/* Whether `shape` has an axis along which each piece is a slice, and a single view of its source.
 */
static bool try_frame(Pieces pieces, Dim total, Dim period, Shape shape, Frame *frame) {
    int axis = 0;
    Dim rows = dim_div(total, period);
    while (axis < shape.rank && dim_divides(shape_count_between(shape, 0, axis + 1), rows, NULL))
        axis++;
    if (axis == shape.rank || !dim_equal(shape_count_between(shape, 0, axis), rows))
        return false;
    *frame = (Frame){shape, axis, shape_count_between(shape, axis + 1, shape.rank)};
    VEC_EACH (piece, pieces) {
        Slab slab = slab_of(piece->place, total);
        View unused;
        if (!dim_divides(frame->step, slab.start, NULL) ||
            !dim_divides(frame->step, slab.end, NULL) ||
            !view_reshape(piece->from, slice_shape(*frame, slab.start, slab.end), &unused))
            return false;
    }
    return dim_divides(frame->step, period, NULL);
}

static Value *concatenate_pieces(Builder *b, Pieces pieces, Type type, Dim period) {
    Arena *arena = builder_context(b)->arena;
    Dim total = shape_count(type.shape), filled = {0};
    Frame frame;
    if (!try_frame(pieces, total, period, type.shape, &frame) &&
        !try_frame(pieces, total, period, pieces.items[0].place.shape, &frame))
        frame = (Frame){SHAPE(dim_div(total, period), period), 1, DIM(1)};
    Values parts = {0};
    for (int i = 0; i <= pieces.count; i++) {
        Slab slab =
            i < pieces.count ? slab_of(pieces.items[i].place, total) : (Slab){.start = period};
        if (!dim_equal(slab.start, filled))
            VEC_PUSH(arena, parts,
                     ir_full(b, (Type){type.dtype, slice_shape(frame, filled, slab.start)}, 0));
        if (i < pieces.count)
            VEC_PUSH(arena, parts,
                     piece_as(b, &pieces.items[i], slice_shape(frame, slab.start, slab.end)));
        filled = slab.end;
    }
    return ir_reshape(b, ir_concat(b, parts.count, parts.items, frame.axis), type.shape);
}

static void insert_pieces(Sums *sums, Builder *b, Value *x, Pieces pieces) {
    VEC_EACH (piece, pieces) {
        Builder beside = {b->function, piece->origin, b->device, piece->guard};
        Value *part = piece_as(&beside, piece, piece->place.shape), *whole = sums->of[x->id].whole;
        if (whole)
            part = ir_add(&beside, ir_view(&beside, whole, piece->place), part);
        replace_sum(sums, piece->guard, x,
                    ir_insert(&beside, sum_so_far(sums, x), piece->place, part));
    }
}

static void settle_pieces(Sums *sums, Builder *b, Value *x) {
    Sum *sum = &sums->of[x->id];
    merge_pieces(b, &sum->pieces);
    Dim total = shape_count(x->type.shape);
    int64_t covered = 0;
    Dim period = sum->pieces.count > 1 ? tiling_period(sum->pieces, total, &covered) : DIM(0);
    if (!dim_equal(period, 0) && (!sum->whole || 2 * covered >= shape_count_hint(x->type.shape)))
        contribute(sums, b, x, concatenate_pieces(b, sum->pieces, x->type, period));
    else
        insert_pieces(sums, b, x, sum->pieces);
}

/* Each gather's gradient is scattered onto the sum so far, and not onto zeros of its own. */
static void settle_gathered(Sums *sums, Value *x) {
    VEC_EACH (item, sums->of[x->id].gathered) {
        const Value *gather = item->gather;
        Builder b = gradient_builder(sums, gather);
        Value *total = ir_reshape(&b, sum_so_far(sums, x), gather->args[0]->type.shape);
        total = ir_scatter(&b, total, gather->args[1], item->gradient, gather->attr.axis, FOLD_SUM);
        replace_sum(sums, b.guard, x, ir_reshape(&b, total, x->type.shape));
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
    Builder b = gradient_builder(sums, x);
    settle_one_way(sums, x);
    if (sum->whole || sum->pieces.count || sum->guarded_pieces.count || sum->gathered.count)
        settle_holes(sums, &b, x);
    if (sum->pieces.count) {
        b.origin = sum->pieces.items[0].origin;
        settle_pieces(sums, &b, x);
    }
    insert_pieces(sums, &b, x, sum->guarded_pieces);
    settle_gathered(sums, x);
}

Value *gradient_of(Sums *sums, Value *x) {
    Sum *sum = &sums->of[x->id];
    Builder b = gradient_builder(sums, x);
    settle_holes(sums, &b, x);
    return sum->whole || x->op == OP_VIEW ? sum->whole : ir_full(&b, x->type, 0);
}
