#include "frontend/sizes.h"

#include <string.h>

/* A demand that the inputs' usual or largest sizes fail is a mistake in the description. */
static bool fails_as_declared(Dim condition) {
    if (dim_last_symbol(condition)->is_from_data)
        return false;
    const Symbol *only = dim_only_symbol(condition);
    return dim_usual(condition) == 0 || (only && dim_at(condition, only->high) == 0);
}

bool expect_condition(Tracer *t, Dim condition, const char *message) {
    if (dim_min(condition) == dim_max(condition))
        return dim_min(condition);
    if (fails_as_declared(condition))
        return false;
    Function *function = t->b->function;
    VEC_EACH (check, function->size_checks)
        if (dim_equal(check->condition, condition))
            return true;
    spend(t, function->size_checks.count / 16);
    mark_origin(t);
    VEC_PUSH(t->arena, function->size_checks, (SizeCheck){condition, message, t->b->origin});
    dim_assume(condition);
    return true;
}

bool expect_relation(Tracer *t, Dim a, const char *relation, Dim b) {
    Dim condition = !strcmp(relation, "==")  ? dim_eq(a, b)
                    : !strcmp(relation, "<") ? dim_lt(a, b)
                                             : dim_le(a, b);
    if (!dim_varies(condition))
        return dim_fixed(condition);
    const char *who = t->at.subject ? arena_printf(t->arena, "`%s`", t->at.subject) : "this line";
    return expect_condition(t, condition,
                            arena_printf(t->arena, "the sizes do not fit: %s needs %s %s %s", who,
                                         clipped(t, dim_text(t->arena, a)), relation,
                                         clipped(t, dim_text(t->arena, b))));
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

bool decide(Tracer *t, Dim condition) {
    if (dim_min(condition) == dim_max(condition))
        return dim_min(condition);
    reject(t, CODE_DATA_DEPENDENT, NULL, "this needs to know `%s` while compiling",
           dim_text(t->arena, condition));
}
