/* What a Dim that varies is made of: for dim.c, polynomial.c and dim_bounds.c alone. */
#pragma once

#include <pthread.h>

#include "ir/context.h"

enum { MOST_FACTORS = 11, MOST_TERMS = 4096 };

/* Bounds saturate here, so that adding a few cannot overflow. */
#define DIM_UNBOUNDED ((int64_t)1 << 60)

/* A variable of the polynomials: a symbol, or an operation that they cannot spell. */
typedef struct {
    DimNode node;
    Dim self;
    Symbol symbol;
    const Symbol *first, *last; /* of those that it uses, by slot */
    int epoch;                  /* of the next three */
    int64_t low, high, usual;
} Atom;

/* The factors are atoms' numbers, highest first. An atom is numbered after those that it uses. */
typedef struct {
    int64_t coefficient;
    int degree, factors[MOST_FACTORS];
} Term;

/* Highest first, in lexicographic order of their factors. None is 0. */
typedef struct {
    const Term *items;
    int count;
} Terms;

typedef struct {
    struct DimTable *table;
    Terms terms;
    int64_t floor; /* a lower bound that was known when it was made */
    struct {
        int epoch;
        int64_t bound;
    } least[2]; /* without the assumptions, and with them */
} Polynomial;

/* The threads that emit kernels share it, under its lock. They add no atoms. */
typedef struct DimTable {
    Context *ctx;
    Arena arena;
    pthread_mutex_t lock;
    Table polynomials, operations;
    VEC(Atom *) atoms;
    VEC(Dim) assumptions; /* each is at least 0 */
    int epoch;            /* changes with them, and outdates what was cached */
} DimTable;

static inline Polynomial *polynomial_of(Dim d) {
    return (Polynomial *)(uintptr_t)(d.bits - INT64_MIN); // NOLINT(performance-no-int-to-ptr)
}

/* A constant's one term goes in `room`. */
Terms terms_of(Dim d, Term *room);
int polynomial_degree(Dim d);

/* At least one operand varies. */
Dim polynomial_add(Dim a, Dim b);
Dim polynomial_multiply(Dim a, Dim b);
Dim polynomial_divide(Dim a, Dim b, Dim *remainder);
Dim polynomial_of_atom(DimTable *table, int atom);
/* Writes it as `factor * atom + rest`, for its highest atom. `rest` does not hold that atom. */
Atom *polynomial_split(Dim d, Dim *factor, Dim *rest);
/* The atom that it is, or NULL. */
Atom *polynomial_atom(Dim d);

/* dim_bounds.c: gives a product the lower bound that follows from its factors'. */
void record_product(Dim product, Dim a, Dim b);
/* conditions.c: whether it is the `and` of two conditions, which it then gives. */
bool is_conjunction(Dim condition, Dim parts[2]);
