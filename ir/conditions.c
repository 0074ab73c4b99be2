/*
 * Logic on conditions. Each is one atom: a symbol that is 0 or 1, or `0 <= d`. `a and b` is
 * `0 <= a + b - 2`, and `a or b` is `not (not a and not b)`.
 *
 * Where branches meet again, the result must be the very condition under which they parted, or all
 * that follows would be guarded. So a conjunction is handled as a sorted set of its parts:
 *
 *   {g, 2 < n} or {g, 1 < n, not 2 < n}      g is common to both
 *   {2 < n} or {1 < n, not 2 < n}            the second matters only where the first fails
 *   {2 < n} or {1 < n}                       the first implies the second: the result is {g, 1 < n}
 */
#include "ir/polynomial.h"

/* A longer conjunction counts as one part, which keeps each operation's cost bounded. */
enum { MOST_PARTS = 8, MOST_IMPLICATION_STEPS = 96 };

typedef struct {
    int count;
    Dim items[2 * MOST_PARTS];
} Parts;

static bool is_zero_or_one(Dim d) {
    return dim_min(d) >= 0 && dim_max(d) <= 1;
}

bool is_conjunction(Dim condition, Dim parts[2]) {
    const Atom *atom = polynomial_atom(condition);
    if (!atom || atom->node.op != DIM_LE)
        return false;
    Dim factor;
    parts[0] = polynomial_split(dim_add(atom->node.b, 2), &factor, &parts[1])->self;
    return dim_equal(factor, 1) && polynomial_atom(parts[1]) && is_zero_or_one(parts[0]) &&
           is_zero_or_one(parts[1]);
}

static bool is_disjunction(Dim condition, Dim parts[2]) {
    if (!is_conjunction(dim_not(condition), parts))
        return false;
    for (int i = 0; i < 2; i++)
        parts[i] = dim_not(parts[i]);
    return true;
}

Dim dim_margin(Dim condition) {
    const Atom *atom = polynomial_atom(condition);
    return atom && atom->node.op == DIM_LE ? atom->node.b : dim_sub(condition, 1);
}

static bool implies(Dim a, Dim b, int *steps) {
    Dim parts[2];
    if (dim_equal(a, b) || dim_equal(a, 0) || dim_equal(b, 1))
        return true;
    if (!dim_varies(a) || !dim_varies(b) || --*steps < 0)
        return false;
    if (is_conjunction(a, parts) && (implies(parts[0], b, steps) || implies(parts[1], b, steps)))
        return true;
    if (is_disjunction(b, parts) && (implies(a, parts[0], steps) || implies(a, parts[1], steps)))
        return true;
    if (is_conjunction(b, parts))
        return implies(a, parts[0], steps) && implies(a, parts[1], steps);
    if (is_disjunction(a, parts))
        return implies(parts[0], b, steps) && implies(parts[1], b, steps);
    return dim_last_symbol(a) == dim_last_symbol(b) && dim_known_le(dim_margin(a), dim_margin(b));
}

bool dim_implies(Dim a, Dim b) {
    return implies(a, b, &(int){MOST_IMPLICATION_STEPS});
}

static bool list_parts(Dim condition, Parts *parts, int depth) {
    Dim halves[2];
    if (is_conjunction(condition, halves))
        return depth < MOST_PARTS && list_parts(halves[0], parts, depth + 1) &&
               list_parts(halves[1], parts, depth + 1);
    parts->items[parts->count++] = condition;
    return parts->count <= MOST_PARTS;
}

static Parts parts_of(Dim condition) {
    Parts parts = {0};
    return list_parts(condition, &parts, 0) ? parts : (Parts){1, {condition}};
}

static int atom_number(Dim condition) {
    return polynomial_of(condition)->terms.items[0].factors[0];
}

static Dim conjunction_of(Parts parts) {
    Dim result = DIM(1);
    while (parts.count) {
        Dim *first = parts.items;
        for (Dim *part = first; part < parts.items + parts.count; part++)
            if (!dim_varies(*part) ||
                (dim_varies(*first) && atom_number(*part) < atom_number(*first)))
                first = part;
        if (dim_equal(*first, 0))
            return DIM(0);
        if (!dim_equal(*first, 1))
            result = dim_equal(result, 1) ? *first : dim_le(2, dim_add(result, *first));
        *first = parts.items[--parts.count];
    }
    return result;
}

static Dim part_given(Dim part, Dim known) {
    if (dim_implies(known, part))
        return DIM(1);
    if (dim_implies(known, dim_not(part)))
        return DIM(0);
    Parts excluded = parts_of(dim_not(part));
    if (excluded.count == 1)
        return part;
    for (int i = 0; i < excluded.count; i++)
        if (dim_implies(known, excluded.items[i]))
            excluded.items[i] = DIM(1);
    return dim_not(conjunction_of(excluded));
}

Dim dim_given(Dim condition, Dim known) {
    if (!dim_varies(condition) || !dim_varies(known))
        return condition;
    Parts parts = parts_of(condition);
    for (int i = 0; i < parts.count; i++)
        parts.items[i] = part_given(parts.items[i], known);
    return conjunction_of(parts);
}

Dim dim_and(Dim a, Dim b) {
    if (!dim_varies(a) || !dim_varies(b))
        return dim_mul(a, b);
    b = dim_given(b, a);
    Parts parts = parts_of(dim_given(a, b)), more = parts_of(b);
    for (int i = 0; i < more.count; i++)
        parts.items[parts.count++] = more.items[i];
    return conjunction_of(parts);
}

Dim dim_or(Dim a, Dim b) {
    if (dim_implies(a, b) || dim_implies(b, a))
        return dim_implies(a, b) ? b : a;
    Parts common = parts_of(a);
    for (int i = 0; i < common.count; i++)
        if (!dim_implies(b, common.items[i]))
            common.items[i] = DIM(1);
    Dim both = conjunction_of(common);
    a = dim_given(a, both);
    b = dim_given(dim_given(b, both), dim_not(a));
    a = dim_given(a, dim_not(b));
    return dim_and(both, dim_not(dim_and(dim_not(a), dim_not(b))));
}

Dim dim_eq(Dim a, Dim b) {
    return dim_and(dim_le(a, b), dim_le(b, a));
}

Dim dim_select(Dim condition, Dim if_true, Dim if_false) {
    return dim_add(if_false, dim_mul(condition, dim_sub(if_true, if_false)));
}
