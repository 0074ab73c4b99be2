/*
 * Adds up the contributions to each value's gradient. One that covers only a part of the value
 * costs only that part: T slices that are read, written or gathered have gradients in O(T).
 *
 * Contributions wait until the last has come, and are then settled together. With x of 6 elements:
 *
 *   forward                       what x collects         x's gradient
 *   a = x[0:2], b = x[4:6]        two patches, apart      concat(da, zeros(2), db)
 *   a = x[0:4], b = x[2:6]        two that overlap        g = insert(zeros, [0:4], da)
 *                                                         insert(g, [2:6], g[2:6] + db)
 *   a = x.unfold(0, 3, 1)         windows that overlap    dealt into three patches that do not:
 *                                                         windows 0 and 3, window 1, window 2
 *   a = x[i], b = x * 2           a gather, and a whole   scatter(db * 2, i, da)
 *   y = x; y[0:2] = u; y[2:4] = v two holes in dy         dy with [0:2] and [2:4] zeroed
 *
 * In the last row du and dv are both views of dy itself, so no insert waits for another's zeros.
 *
 * A contribution from within a branch is added within that branch: merge(c, sum + dx, sum).
 */
#include "passes/autodiff/gradients.h"
#include "passes/autodiff/patches.h"

/* A gradient that still has to be zeroed in the parts that inserts overwrote. */
typedef struct {
    Value *value;
    VEC(View) holes;
    Stripe hull; /* it holds them all; a period of 0 if none does */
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
    Patches patches, guarded_patches;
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

/* Overlapping windows are dealt into patches that do not overlap. Each deal halves an axis. */
static void add_patch(Sums *sums, Builder *b, Value *base, Patch patch) {
    put_in_memory_order(&patch.place, &patch.from);
    int64_t multiple;
    int axis = find_overlap(patch.place, &multiple);
    if (axis >= 0) {
        Dim size = patch.place.shape.dims[axis];
        for (int64_t first = 0; first < MIN(multiple, dim_max(size)); first++) {
            Dim count = dim_ceil_div(dim_sub(size, first), multiple);
            Patch dealt = patch;
            dealt.place = view_slice(patch.place, axis, DIM(first), count, multiple);
            dealt.from = view_slice(patch.from, axis, DIM(first), count, multiple);
            add_patch(sums, b, base, dealt);
        }
    } else if (dim_equal(shape_count(patch.place.shape), shape_count(base->type.shape))) {
        contribute(sums, b, base, patch_as(b, &patch, base->type.shape));
    } else {
        Sum *sum = &sums->of[base->id];
        Patches *patches = is_in_branch(sums, b, base) ? &sum->guarded_patches : &sum->patches;
        patch.order = patches->count;
        VEC_PUSH(sums->arena, *patches, patch);
    }
}

void contribute_to_view(Sums *sums, Builder *b, Viewed x, Value *gradient) {
    if (shape_is_empty(x.view.shape))
        return;
    AxisSet broadcast = 0;
    for (int axis = 0; axis < x.view.shape.rank; axis++)
        if (dim_may_step(x.view.shape.dims[axis]) && dim_equal(x.view.strides[axis], 0))
            broadcast |= AXIS(axis);
    Value *source = ir_reduce(b, gradient, broadcast, FOLD_SUM);
    Patch patch = {source, view_whole(source->type.shape), x.view, b->origin, 0, b->guard};
    put_in_memory_order(&patch.place, &patch.from);
    if (patch_count(patch.place) > MOST_PATCHES)
        contribute(sums, b, x.base, scatter_patch(b, &patch, x.base->type));
    else
        add_patch(sums, b, x.base, patch);
}

void contribute_gathered(Sums *sums, const Value *gather, Value *gradient) {
    Value *source = gather->args[0];
    Viewed viewed = look_through_views(sums, source);
    if (view_is_contiguous(viewed.view) &&
        dim_equal(shape_count(viewed.view.shape), shape_count(viewed.base->type.shape)))
        source = viewed.base;
    VEC_PUSH(sums->arena, sums->of[source->id].gathered, (Gathered){gather, gradient});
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
    Stripe stripe = stripe_of(place, shape_count(insert->type.shape));
    Holed *holed = sums->of[insert->id].holed;
    if (!holed || !widen_hull(&holed->hull, stripe)) {
        holed = NEW(sums->arena, Holed);
        holed->hull = stripe;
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

static void insert_patches(Sums *sums, Builder *b, Value *x, Patches patches) {
    VEC_EACH (patch, patches) {
        Builder beside = {b->function, patch->origin, b->device, patch->guard};
        Value *part = patch_as(&beside, patch, patch->place.shape), *whole = sums->of[x->id].whole;
        if (whole)
            part = ir_add(&beside, ir_view(&beside, whole, patch->place), part);
        replace_sum(sums, patch->guard, x,
                    ir_insert(&beside, sum_so_far(sums, x), patch->place, part));
    }
}

static void settle_patches(Sums *sums, Builder *b, Value *x) {
    Sum *sum = &sums->of[x->id];
    merge_patches(b, &sum->patches);
    Dim total = shape_count(x->type.shape);
    int64_t covered = 0;
    Dim period = sum->patches.count > 1 ? tiling_period(sum->patches, total, &covered) : DIM(0);
    if (!dim_equal(period, 0) && (!sum->whole || 2 * covered >= shape_count_hint(x->type.shape)))
        contribute(sums, b, x, concatenate_patches(b, sum->patches, x->type, period));
    else
        insert_patches(sums, b, x, sum->patches);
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
    if (sum->whole || sum->patches.count || sum->guarded_patches.count || sum->gathered.count)
        settle_holes(sums, &b, x);
    if (sum->patches.count) {
        b.origin = sum->patches.items[0].origin;
        settle_patches(sums, &b, x);
    }
    insert_patches(sums, &b, x, sum->guarded_patches);
    settle_gathered(sums, x);
}

Value *gradient_of(Sums *sums, Value *x) {
    Sum *sum = &sums->of[x->id];
    Builder b = gradient_builder(sums, x);
    settle_holes(sums, &b, x);
    return sum->whole || x->op == OP_VIEW ? sum->whole : ir_full(&b, x->type, 0);
}
