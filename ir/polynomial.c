/* Integer polynomials in a canonical form, interned. */
#include "ir/polynomial.h"

#include <stdlib.h>
#include <string.h>

Terms terms_of(Dim d, Term *room) {
    if (dim_varies(d))
        return polynomial_of(d)->terms;
    *room = (Term){.coefficient = d.bits};
    return (Terms){room, d.bits != 0};
}

int polynomial_degree(Dim d) {
    Term room;
    Terms terms = terms_of(d, &room);
    int degree = 0;
    for (int i = 0; i < terms.count; i++)
        degree = MAX(degree, terms.items[i].degree);
    return degree;
}

static DimTable *table_of(Dim a, Dim b) {
    return polynomial_of(dim_varies(a) ? a : b)->table;
}

static _Noreturn void reject_large(DimTable *table, Term *terms) {
    free(terms);
    fail_at(table->ctx, CODE_LIMIT, (Span){0},
            "an expression of sizes that vary needs more than %d terms, %d factors in a term, or "
            "62 bits",
            MOST_TERMS, MOST_FACTORS);
}

static int by_factors(const void *left, const void *right) {
    const Term *a = left, *b = right;
    for (int i = 0; i < MIN(a->degree, b->degree); i++)
        if (a->factors[i] != b->factors[i])
            return b->factors[i] - a->factors[i];
    return b->degree - a->degree;
}

static Term *new_terms(int count) {
    Term *terms = calloc((size_t)count + 1, sizeof *terms);
    if (!terms)
        abort();
    return terms;
}

/* Sorts the terms and adds up the like ones, in place. Gives how many are left. */
static int collect(Term *terms, int count) {
    qsort(terms, (size_t)count, sizeof *terms, by_factors);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (kept && by_factors(&terms[kept - 1], &terms[i]) == 0)
            terms[kept - 1].coefficient += terms[i].coefficient;
        else
            terms[kept++] = terms[i];
        if (llabs(terms[kept - 1].coefficient) > -LEAST_FIXED_DIM / 2)
            return MOST_TERMS + 1;
        kept -= terms[kept - 1].coefficient == 0;
    }
    return kept;
}

/* Takes the terms over, and frees them. */
static Dim intern(DimTable *table, Term *terms, int count) {
    count = collect(terms, count);
    if (count > MOST_TERMS)
        reject_large(table, terms);
    Dim result = {count ? terms[0].coefficient : 0};
    if (count && terms[0].degree) {
        size_t bytes = sizeof *terms * (size_t)count;
        pthread_mutex_lock(&table->lock);
        void **slot = table_slot(&table->polynomials, terms, bytes);
        if (!*slot) {
            Polynomial polynomial = {
                table, {arena_copy(&table->arena, terms, bytes), count}, .floor = -DIM_UNBOUNDED};
            *slot = arena_copy(&table->arena, &polynomial, sizeof polynomial);
        }
        result.bits = INT64_MIN + (int64_t)(uintptr_t)*slot;
        pthread_mutex_unlock(&table->lock);
    }
    free(terms);
    return result;
}

static Dim intern_copy(DimTable *table, Terms terms) {
    Term *copy = new_terms(terms.count);
    memcpy(copy, terms.items, sizeof *copy * (size_t)terms.count);
    return intern(table, copy, terms.count);
}

Dim polynomial_of_atom(DimTable *table, int atom) {
    return intern_copy(table, (Terms){&(Term){1, 1, {atom}}, 1});
}

Dim polynomial_add(Dim a, Dim b) {
    Term rooms[2];
    Terms x = terms_of(a, &rooms[0]), y = terms_of(b, &rooms[1]);
    Term *sum = new_terms(x.count + y.count);
    memcpy(sum, x.items, sizeof *sum * (size_t)x.count);
    memcpy(sum + x.count, y.items, sizeof *sum * (size_t)y.count);
    return intern(table_of(a, b), sum, x.count + y.count);
}

static bool multiply_terms(const Term *a, const Term *b, Term *product) {
    for (int i = 0, j = 0; i < a->degree || j < b->degree;) {
        if (product->degree == MOST_FACTORS)
            return false;
        bool takes_a = j == b->degree || (i < a->degree && a->factors[i] > b->factors[j]);
        product->factors[product->degree++] = takes_a ? a->factors[i++] : b->factors[j++];
    }
    return !__builtin_mul_overflow(a->coefficient, b->coefficient, &product->coefficient) &&
           product->coefficient > LEAST_FIXED_DIM && product->coefficient < -LEAST_FIXED_DIM;
}

Dim polynomial_multiply(Dim a, Dim b) {
    Term rooms[2];
    Terms x = terms_of(a, &rooms[0]), y = terms_of(b, &rooms[1]);
    DimTable *table = table_of(a, b);
    if (x.count * y.count > MOST_TERMS)
        reject_large(table, NULL);
    Term *product = new_terms(x.count * y.count);
    for (int i = 0; i < x.count * y.count; i++)
        if (!multiply_terms(&x.items[i / y.count], &y.items[i % y.count], &product[i]))
            reject_large(table, product);
    return intern(table, product, x.count * y.count);
}

static bool divide_term(const Term *term, const Term *divisor, Term *quotient) {
    *quotient = (Term){.coefficient = term->coefficient / divisor->coefficient};
    int matched = 0;
    for (int i = 0; i < term->degree; i++) {
        if (matched < divisor->degree && term->factors[i] == divisor->factors[matched])
            matched++;
        else
            quotient->factors[quotient->degree++] = term->factors[i];
    }
    return matched == divisor->degree && term->coefficient % divisor->coefficient == 0;
}

/* Each round takes away the highest term that the divisor's highest divides. */
Dim polynomial_divide(Dim a, Dim b, Dim *remainder) {
    DimTable *table = table_of(a, b);
    Term rooms[2], part;
    const Term *leading = terms_of(b, &rooms[0]).items;
    Dim quotient = {0};
    for (int i = 0; i < terms_of(a, &rooms[1]).count; i++) {
        if (!divide_term(&terms_of(a, &rooms[1]).items[i], leading, &part) ||
            part.degree + polynomial_degree(b) > MOST_FACTORS)
            continue;
        Dim times = intern_copy(table, (Terms){&part, 1});
        quotient = dim_add(quotient, times);
        a = dim_sub(a, dim_mul(times, b));
        i--;
    }
    *remainder = a;
    return quotient;
}

Atom *polynomial_split(Dim d, Dim *factor, Dim *rest) {
    const Polynomial *polynomial = polynomial_of(d);
    Terms terms = polynomial->terms;
    int atom = terms.items[0].factors[0], count = 0;
    Term *quotients = new_terms(terms.count);
    while (count < terms.count &&
           divide_term(&terms.items[count], &(Term){1, 1, {atom}}, &quotients[count]))
        count++;
    *factor = intern(polynomial->table, quotients, count);
    *rest = intern_copy(polynomial->table, (Terms){terms.items + count, terms.count - count});
    return polynomial->table->atoms.items[atom];
}

Atom *polynomial_atom(Dim d) {
    if (!dim_varies(d))
        return NULL;
    const Polynomial *polynomial = polynomial_of(d);
    Atom *atom = polynomial->table->atoms.items[polynomial->terms.items[0].factors[0]];
    return dim_equal(atom->self, d) ? atom : NULL;
}
