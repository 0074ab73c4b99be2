/* Arithmetic on Dims. What polynomials cannot spell becomes an atom, unless a proof settles it. */
#include <inttypes.h>
#include <stdlib.h>

#include "ir/polynomial.h"

static DimTable *table_for(Context *ctx) {
    if (!ctx->dims) {
        DimTable *table = ctx->dims = NEW(ctx->arena, DimTable);
        *table = (DimTable){.ctx = ctx,
                            .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
                            .polynomials.arena = &table->arena,
                            .operations.arena = &table->arena,
                            .epoch = 1};
    }
    return ctx->dims;
}

void dim_table_free(DimTable *table) {
    if (table)
        arena_free(&table->arena);
}

static Atom *add_atom(DimTable *table, DimNode node) {
    Atom *atom = NEW(&table->arena, Atom);
    atom->node = node;
    atom->self = polynomial_of_atom(table, table->atoms.count);
    VEC_PUSH(&table->arena, table->atoms, atom);
    return atom;
}

Dim dim_new_symbol(Context *ctx, Symbol symbol) {
    Atom *atom = add_atom(table_for(ctx), (DimNode){.op = DIM_SYMBOL});
    atom->symbol = symbol;
    atom->first = atom->last = atom->node.symbol = &atom->symbol;
    return atom->self;
}

static void widen_symbols(Dim d, const Symbol **first, const Symbol **last) {
    Term room;
    Terms terms = terms_of(d, &room);
    for (const Term *term = terms.items; term < terms.items + terms.count; term++) {
        for (int i = 0; i < term->degree; i++) {
            const Atom *atom = polynomial_of(d)->table->atoms.items[term->factors[i]];
            *first = *first && (*first)->slot < atom->first->slot ? *first : atom->first;
            *last = *last && (*last)->slot > atom->last->slot ? *last : atom->last;
        }
    }
}

const Symbol *dim_last_symbol(Dim d) {
    const Symbol *first = NULL, *last = NULL;
    widen_symbols(d, &first, &last);
    return last;
}

const Symbol *dim_only_symbol(Dim d) {
    const Symbol *first = NULL, *last = NULL;
    widen_symbols(d, &first, &last);
    return first == last ? last : NULL;
}

static Dim operation_atom(DimOp op, Dim a, Dim b) {
    DimTable *table = polynomial_of(dim_varies(a) ? a : b)->table;
    int64_t key[] = {op, a.bits, b.bits, 0}; /* one word longer than the keys of results */
    void **known = table_slot(&table->operations, key, sizeof key);
    if (*known)
        return ((const Atom *)*known)->self;
    Atom *atom = *known = add_atom(table, (DimNode){op, a, b, NULL});
    widen_symbols(a, &atom->first, &atom->last);
    widen_symbols(b, &atom->first, &atom->last);
    return atom->self;
}

int64_t dim_fixed(Dim d) {
    if (!dim_varies(d))
        return d.bits;
    Context *ctx = polynomial_of(d)->table->ctx;
    fail_at(ctx, CODE_UNSUPPORTED, (Span){0}, "the stage `%s` needs a fixed size where it has `%s`",
            ctx->stage, dim_text(ctx->arena, d));
}

int64_t dim_op_evaluate(DimOp op, int64_t a, int64_t b) {
    int64_t divisor = MAX(b, 1);
    switch (op) {
    case DIM_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case DIM_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case DIM_DIV: return a / divisor - (a % divisor < 0);
    case DIM_MOD: return a % divisor + (a % divisor < 0 ? divisor : 0);
    case DIM_MIN: return MIN(a, b);
    case DIM_MAX: return MAX(a, b);
    case DIM_LE: return a <= b;
    case DIM_CONSTANT:
    case DIM_SYMBOL: break;
    }
    return a;
}

static int64_t constant_term(Dim d) {
    Term room;
    Terms terms = terms_of(d, &room);
    const Term *last = terms.count ? &terms.items[terms.count - 1] : NULL;
    return last && !last->degree ? last->coefficient : 0;
}

Dim dim_long_divide(Dim a, Dim b, Dim *remainder) {
    Dim quotient = {0};
    *remainder = a;
    if (dim_varies(a) || dim_varies(b))
        quotient = polynomial_divide(a, b, remainder);
    /* A constant is carried over; a remainder that is negative borrows. */
    int64_t more = !dim_varies(b) ? dim_op_evaluate(DIM_DIV, constant_term(*remainder), b.bits)
                                  : -(dim_max(*remainder) < 0);
    *remainder = dim_sub(*remainder, dim_mul(b, more));
    return dim_add(quotient, more);
}

bool dim_divides(Dim b, Dim a, Dim *quotient) {
    Dim remainder, whole;
    if (!dim_varies(b) && b.bits <= 0)
        return false;
    whole = dim_long_divide(a, b, &remainder);
    if (quotient && dim_equal(remainder, 0))
        *quotient = whole;
    return dim_equal(remainder, 0);
}

int64_t dim_alignment(Dim d, int64_t most) {
    Term room;
    Terms terms = terms_of(d, &room);
    for (int i = 0; i < terms.count; i++)
        most |= terms.items[i].coefficient;
    return most & -most;
}

/* The greatest common divisor of a number and the coefficients of the terms that vary. */
static int64_t common_factor(Dim d, int64_t number) {
    Terms terms = polynomial_of(d)->terms;
    for (int i = 0; i < terms.count && terms.items[i].degree; i++)
        number = greatest_common_divisor(number, llabs(terms.items[i].coefficient));
    return number;
}

/* d // factor, where the factor divides all of `d` but its constant. */
static Dim scaled_down(Dim d, int64_t factor) {
    Dim unused;
    return dim_long_divide(d, DIM(factor), &unused);
}

/*
 * Equal quotients should be one atom, as the shapes of strided convolutions must match:
 * (2*n + 5) // 4 is (n + 2) // 2, and so n // 2 + 1; and (n // 2 + 1) // 3 is (n + 2) // 6.
 */
static Dim divide_by_number(Dim a, int64_t divisor) {
    Dim rest, whole = dim_long_divide(a, DIM(divisor), &rest);
    if (!dim_varies(rest))
        return whole;
    int64_t factor = common_factor(rest, divisor);
    if (factor > 1)
        return dim_add(whole, dim_div(scaled_down(rest, factor), divisor / factor));
    int64_t constant = constant_term(rest);
    const Atom *inner = polynomial_atom(dim_sub(rest, constant));
    if (inner && inner->node.op == DIM_DIV && !dim_varies(inner->node.b) &&
        MAX(inner->node.b.bits, divisor) <= INT32_MAX)
        return dim_add(whole, dim_div(dim_add(inner->node.a, dim_mul(inner->node.b, constant)),
                                      dim_mul(inner->node.b, divisor)));
    return dim_add(whole, operation_atom(DIM_DIV, rest, DIM(divisor)));
}

static Dim divide(DimOp op, Dim a, Dim b) {
    if (!dim_varies(b)) {
        Dim quotient = divide_by_number(a, MAX(b.bits, 1));
        return op == DIM_DIV ? quotient : dim_sub(a, dim_mul(quotient, b));
    }
    Dim rest, whole = dim_long_divide(a, b, &rest);
    if (dim_equal(rest, 0) || (dim_min(rest) >= 0 && dim_known_lt(rest, b)))
        return op == DIM_DIV ? whole : rest;
    return operation_atom(op, a, b);
}

static bool leads_positive(Dim d) {
    return polynomial_of(d)->terms.items[0].coefficient > 0;
}

static Dim extreme(DimOp op, Dim a, Dim b) {
    if (dim_known_le(a, b))
        return op == DIM_MIN ? a : b;
    if (dim_known_le(b, a))
        return op == DIM_MIN ? b : a;
    return leads_positive(dim_sub(a, b)) ? operation_atom(op, a, b) : operation_atom(op, b, a);
}

/* The atom is always 0 <= d, with `d` in lowest terms, so that equal conditions are one. */
static Dim is_not_negative(Dim d) {
    if (dim_min(d) >= 0 || dim_max(d) < 0)
        return DIM(dim_min(d) >= 0);
    d = scaled_down(d, common_factor(d, 0));
    const Atom *negated = polynomial_atom(dim_neg(d));
    if (negated && negated->node.op == DIM_LE)
        return is_not_negative(dim_sub(-1, negated->node.b));
    Dim condition = dim_add(d, 1);
    if (polynomial_atom(condition) && dim_min(condition) >= 0 && dim_max(condition) <= 1)
        return condition;
    return operation_atom(DIM_LE, DIM(0), d);
}

/* The product's expansion may hide from later proofs that neither factor is negative. */
static Dim multiply(Dim a, Dim b) {
    Dim product = polynomial_multiply(a, b);
    if (dim_varies(a) && dim_varies(b))
        record_product(product, a, b);
    return product;
}

static Dim simplify_operation(DimOp op, Dim a, Dim b) {
    Dim result = op == DIM_LE                     ? is_not_negative(dim_sub(b, a))
                 : op == DIM_MIN || op == DIM_MAX ? extreme(op, a, b)
                                                  : divide(op, a, b);
    return dim_min(result) == dim_max(result) ? DIM(dim_min(result)) : result;
}

/* More may be provable later, but a shape that is worked out again must come out the same. */
static Dim remembered_operation(DimOp op, Dim a, Dim b) {
    DimTable *table = polynomial_of(dim_varies(a) ? a : b)->table;
    int64_t key[] = {op, a.bits, b.bits};
    const Dim *known = table_find(&table->operations, key, sizeof key);
    if (known)
        return *known;
    Dim result = simplify_operation(op, a, b);
    *table_slot(&table->operations, key, sizeof key) =
        arena_copy(&table->arena, &result, sizeof result);
    return result;
}

Dim dim_apply(DimOp op, Dim a, Dim b) {
    if (!dim_varies(a) && !dim_varies(b))
        return DIM(dim_op_evaluate(op, a.bits, b.bits));
    if (op == DIM_ADD)
        return a.bits == 0 ? b : b.bits == 0 ? a : polynomial_add(a, b);
    if (op == DIM_MUL)
        return a.bits == 1 ? b : b.bits == 1 ? a : multiply(a, b);
    return remembered_operation(op, a, b);
}

Dim dim_abs(Dim stride) {
    return dim_hint(stride) < 0 ? dim_neg(stride) : stride;
}

DimNode dim_node(Dim d) {
    if (!dim_varies(d))
        return (DimNode){DIM_CONSTANT, .a = d};
    Dim factor, rest;
    const Atom *atom = polynomial_split(d, &factor, &rest);
    if (!dim_equal(rest, 0))
        return (DimNode){DIM_ADD, dim_sub(d, rest), rest, NULL};
    return dim_equal(factor, 1) ? atom->node : (DimNode){DIM_MUL, factor, atom->self, NULL};
}

int64_t dim_at(Dim d, int64_t value) {
    DimNode node = dim_node(d);
    if (node.op == DIM_CONSTANT || node.op == DIM_SYMBOL)
        return node.symbol ? value : d.bits;
    return dim_op_evaluate(node.op, dim_at(node.a, value), dim_at(node.b, value));
}

const char *dim_op_name(DimOp op) {
    static const char *const names[] = {[DIM_DIV] = "div",
                                        [DIM_MOD] = "mod",
                                        [DIM_MIN] = "min",
                                        [DIM_MAX] = "max",
                                        [DIM_LE] = "le"};
    return names[op];
}

static void print_atom(const Atom *atom, Text *out) {
    if (atom->node.op == DIM_SYMBOL) {
        text_append(out, atom->symbol.name);
        return;
    }
    text_printf(out, "%s(", dim_op_name(atom->node.op));
    dim_print(atom->node.a, out);
    text_append(out, ",");
    dim_print(atom->node.b, out);
    text_append(out, ")");
}

void dim_print(Dim d, Text *out) {
    if (!dim_varies(d)) {
        text_printf(out, "%" PRId64, d.bits);
        return;
    }
    const Polynomial *polynomial = polynomial_of(d);
    for (int i = 0; i < polynomial->terms.count; i++) {
        const Term *term = &polynomial->terms.items[i];
        text_append(out, term->coefficient < 0 ? "-" : i ? "+" : "");
        if (llabs(term->coefficient) != 1 || !term->degree)
            text_printf(out, "%lld%s", llabs(term->coefficient), term->degree ? "*" : "");
        for (int j = term->degree - 1; j >= 0; j--) {
            print_atom(polynomial->table->atoms.items[term->factors[j]], out);
            text_append(out, j ? "*" : "");
        }
    }
}

const char *dim_text(Arena *arena, Dim d) {
    Text text = {.arena = arena};
    dim_print(d, &text);
    return text_string(&text);
}
