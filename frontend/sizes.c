#include "frontend/sizes.h"

#include <string.h>

/* A decision tries each value of a size. */
enum { MOST_VALUES_TRIED = 1 << 20 };

/* The named size that is its only symbol, or NULL. */
static const Symbol *only_named_size(Dim d) {
    const Symbol *only = dim_only_symbol(d);
    return only && !only->is_from_data ? only : NULL;
}

static SizeRange range_of(const Tracer *t, const Symbol *size) {
    SizeRanges part = t->b->function->ranges;
    return part.count ? part.items[size->slot] : (SizeRange){size->low, size->high, size->usual};
}

/* A demand that the inputs' usual or largest sizes fail is a mistake in the description. */
static bool fails_as_declared(const Tracer *t, Dim condition) {
    const Symbol *only = only_named_size(condition);
    if (only)
        return !dim_at(condition, range_of(t, only).usual) ||
               !dim_at(condition, range_of(t, only).max);
    return !dim_comes_from_data(condition) && !t->b->function->ranges.count &&
           dim_usual(condition) == 0;
}

static bool add_check(Tracer *t, SizeCheck check) {
    Dim demand = check.condition, guard = guard_condition(t->b->guard);
    check.condition = dim_implies(guard, demand) ? DIM(1) : dim_or(dim_not(guard), demand);
    if (!dim_varies(check.condition))
        return dim_fixed(check.condition);
    if (fails_as_declared(t, check.condition))
        return false;
    Function *function = t->b->function;
    VEC_EACH (other, function->size_checks)
        if (dim_equal(other->condition, check.condition))
            return true;
    spend(t, function->size_checks.count / 16);
    mark_origin(t);
    check.origin = t->b->origin;
    VEC_PUSH(t->arena, function->size_checks, check);
    /* A symbol that is read only under this guard matters nowhere else. */
    bool always_holds =
        dim_varies(demand) && dim_implies(guard_condition(dim_last_symbol(demand)->guard), guard);
    dim_assume(always_holds ? demand : check.condition);
    return true;
}

bool expect_condition(Tracer *t, Dim condition, const char *message) {
    return add_check(t, (SizeCheck){condition, .message = message});
}

bool expect_relation(Tracer *t, Dim a, const char *relation, Dim b) {
    Dim condition = !strcmp(relation, "==")  ? dim_eq(a, b)
                    : !strcmp(relation, "<") ? dim_lt(a, b)
                                             : dim_le(a, b);
    if (!dim_varies(condition))
        return dim_fixed(condition);
    const char *who = t->at.subject ? arena_printf(t->arena, "`%s`", t->at.subject) : "this line";
    const char *message = arena_printf(t->arena, "the sizes do not fit: %s needs %s %s %s", who,
                                       clipped(t, dim_text(t->arena, a)), relation,
                                       clipped(t, dim_text(t->arena, b)));
    return add_check(t, (SizeCheck){condition, message, NULL, true, a, b});
}

bool expect_shape(Tracer *t, Shape a, Shape b) {
    bool fits = a.rank == b.rank;
    for (int i = 0; fits && i < a.rank; i++)
        fits = expect_equal(t, a.dims[i], b.dims[i]);
    return fits;
}

Dim natural_size(Tracer *t, Dim size) {
    return dim_varies(size) && expect_le(t, 0, size) ? dim_larger(size, 0) : size;
}

Dim from_front(Dim index, Dim size) {
    return dim_add(index, dim_mul(dim_lt(index, 0), size));
}

int64_t fixed_count(Tracer *t, Dim count) {
    if (dim_varies(count))
        reject(t, CODE_UNSUPPORTED,
               "loop over it with `for`, or use a tensor operation along that axis",
               "this needs a fixed number of items, and has `%s`",
               clipped(t, dim_text(t->arena, count)));
    return dim_fixed(count);
}

Dim plainer_size(Dim a, Dim b) {
    const Symbol *first = dim_last_symbol(a), *second = dim_last_symbol(b);
    if (!first || !second)
        return first ? b : a;
    if (first != second)
        return first->slot < second->slot ? a : b;
    return dim_node(b).op == DIM_SYMBOL ? b : a;
}

Value *value_in_shape(Tracer *t, Value *value, Shape shape) {
    View view = view_whole(value->type.shape);
    view.shape = shape;
    return ir_view(t->b, value, view);
}

Dim known_size_from(const Tracer *t, const Value *source) {
    const Dim *known = table_find(&t->data_sizes, &source, sizeof source);
    bool is_read = known && dim_implies(guard_condition(t->b->guard),
                                        guard_condition(dim_last_symbol(*known)->guard));
    return is_read ? *known : DIM(0);
}

Dim size_from_data(Tracer *t, const Value *source, Value *scalar, SizeRange range) {
    Function *function = t->b->function;
    if (range.min == range.max)
        return DIM(range.min);
    if (in_setup(t) || function->kind == ENTRY_SCHEDULE || t->at.first_writable)
        reject(t, CODE_DATA_DEPENDENT, "keep the shape, and choose with `torch.where`",
               "a size or a condition cannot come from data in %s",
               in_setup(t)            ? "a const, an argument or an initial value"
               : t->at.first_writable ? "a module's `backward`"
                                      : "a schedule");
    mark_origin(t);
    Dim size = add_data_size(function, range, t->b->guard);
    ir_size(t->b, ir_place(t->b, ir_cast(t->b, scalar, DT_I64), DEVICE_CPU, WAIT_SPELLING), size);
    *table_slot(&t->data_sizes, &source, sizeof source) = arena_copy(t->arena, &size, sizeof size);
    return size;
}

/* The least value of its one size at which the condition changes; 0 if it never does. */
static int64_t first_change(Tracer *t, Dim condition) {
    SizeRange range = range_of(t, only_named_size(condition));
    if (range.max - range.min > MOST_VALUES_TRIED)
        reject(t, CODE_LIMIT, "narrow its range", "a size that decides this may have %d values",
               MOST_VALUES_TRIED);
    spend(t, (range.max - range.min) / 4);
    int64_t first = dim_at(condition, range.min);
    for (int64_t value = range.min + 1; value <= range.max; value++)
        if (dim_at(condition, value) != first)
            return value;
    return 0;
}

/* With each comparison that the entry point's part of the ranges settles as 0 or 1. */
static Dim within_ranges(Tracer *t, Dim d) {
    DimNode node = dim_node(d);
    if (node.op == DIM_CONSTANT || node.op == DIM_SYMBOL)
        return d;
    const Dim *known = table_find(&t->decisions, &d, sizeof d);
    if (known)
        return *known;
    const Symbol *only = only_named_size(d);
    Dim result = only && node.op == DIM_LE && !first_change(t, d)
                     ? DIM(dim_at(d, range_of(t, only).min))
                     : dim_apply(node.op, within_ranges(t, node.a), within_ranges(t, node.b));
    *table_slot(&t->decisions, &d, sizeof d) = arena_copy(t->arena, &result, sizeof result);
    return result;
}

Dim settled(Tracer *t, Dim condition) {
    if (dim_min(condition) == dim_max(condition))
        return DIM(dim_min(condition));
    if (t->b->function->ranges.count)
        condition = within_ranges(t, condition);
    return dim_given(condition, guard_condition(t->b->guard));
}

Dim branch_condition(Tracer *t, Dim condition) {
    Dim guard = guard_condition(t->b->guard);
    condition = settled(t, condition);
    /* One that was spelled before a check is remembered so, but its negation may be settled. */
    Dim negation = dim_not(condition);
    if (!dim_varies(negation))
        return dim_not(negation);
    if (dim_equal(dim_and(guard, negation), 0))
        return DIM(1);
    return dim_equal(dim_and(guard, condition), 0) ? DIM(0) : condition;
}

static void find_cut(Tracer *t, Dim d) {
    DimNode node = dim_node(d);
    if (t->cut.first_above || node.op == DIM_CONSTANT || node.op == DIM_SYMBOL)
        return;
    spend(t, 1);
    if (node.op == DIM_LE && only_named_size(d)) {
        t->cut = (RangeCut){only_named_size(d)->slot, first_change(t, d)};
    } else {
        find_cut(t, node.a);
        find_cut(t, node.b);
    }
}

bool decide(Tracer *t, Dim condition, const char *what) {
    condition = settled(t, condition);
    if (dim_varies(condition) && only_named_size(condition))
        condition = within_ranges(t, condition);
    if (!dim_varies(condition))
        return dim_fixed(condition);
    if (dim_comes_from_data(condition))
        reject(t, CODE_DATA_DEPENDENT,
               "compute both ways, and choose with `torch.where(condition, a, b)`",
               "%s depends on a tensor's contents, but must be known while compiling", what);
    if (t->may_cut)
        find_cut(t, condition);
    if (t->cut.first_above)
        abandon(t);
    reject(t, CODE_UNSUPPORTED, "list the size's values under `sizes`, in place of a range",
           "%s must be known while compiling, but changes with `%s`%s", what,
           dim_last_symbol(condition)->name,
           t->may_cut    ? " and another size"
           : in_setup(t) ? ""
                         : " too often");
}

void require_guard(Tracer *t, Guard made_under, const char *what) {
    Guard guard = exchange_guard(t, made_under);
    decide(t, guard_condition(guard), what);
    t->b->guard = guard;
}
