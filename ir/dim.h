/*
 * A size, stride or offset: a constant, or a polynomial in symbols that get their values at run
 * time. Equal polynomials are interned, so a Dim can be compared and hashed as bytes.
 *
 * A proof that fails means "unknown", never "false". Code must stay right in that case, at the cost
 * of a copy, a run-time check or a refusal.
 */
#pragma once

#include "ir/text.h"

/* Zeroed, it is the constant 0. */
typedef struct {
    int64_t bits;
} Dim;

/* Bits below this are INT64_MIN plus the address of a polynomial. */
#define LEAST_FIXED_DIM (INT64_MIN / 2)

static inline bool dim_varies(Dim d) {
    return d.bits < LEAST_FIXED_DIM;
}

static inline Dim dim_of_number(int64_t number) {
    return (Dim){MAX(number, LEAST_FIXED_DIM)};
}

static inline Dim dim_of_dim(Dim d) {
    return d;
}

/* An integer or a Dim, as a Dim. The macros below take either. */
#define DIM(x) _Generic((x), Dim: dim_of_dim, default: dim_of_number)(x)

/* Its value. `error[unsupported]` if it varies: for code that takes fixed sizes alone. */
int64_t dim_fixed(Dim d);

/* Arithmetic. Division rounds down, as in Python, and takes a divisor that is positive. */

typedef enum {
    DIM_CONSTANT,
    DIM_SYMBOL,
    DIM_ADD,
    DIM_MUL,
    DIM_DIV,
    DIM_MOD,
    DIM_MIN,
    DIM_MAX,
    DIM_LE, /* 1 if it holds, else 0 */
} DimOp;

Dim dim_apply(DimOp op, Dim a, Dim b);
/* The same on numbers. A divisor below 1 counts as 1: a size that failed its check may be one. */
int64_t dim_op_evaluate(DimOp op, int64_t a, int64_t b);

#define dim_add(a, b) dim_apply(DIM_ADD, DIM(a), DIM(b))
#define dim_mul(a, b) dim_apply(DIM_MUL, DIM(a), DIM(b))
#define dim_neg(a) dim_mul(a, -1)
#define dim_sub(a, b) dim_add(a, dim_neg(b))
#define dim_div(a, b) dim_apply(DIM_DIV, DIM(a), DIM(b))
#define dim_ceil_div(a, b) dim_div(dim_add(a, dim_add(b, -1)), b)
#define dim_round_up(a, b) dim_mul(dim_ceil_div(a, b), b)
#define dim_mod(a, b) dim_apply(DIM_MOD, DIM(a), DIM(b))
#define dim_smaller(a, b) dim_apply(DIM_MIN, DIM(a), DIM(b))
#define dim_larger(a, b) dim_apply(DIM_MAX, DIM(a), DIM(b))

/* Long division of polynomials: a = quotient * b + remainder. `b` is not 0. */
Dim dim_long_divide(Dim a, Dim b, Dim *remainder);
/* Whether `a` is known to be a multiple of `b`; if so, and `quotient` is not NULL, by how much. */
bool dim_divides(Dim b, Dim a, Dim *quotient);
/* The largest power of two, up to `most`, that it is known to be a multiple of. */
int64_t dim_alignment(Dim d, int64_t most);

/* Conditions are Dims that are 1 or 0. */

#define dim_le(a, b) dim_apply(DIM_LE, DIM(a), DIM(b))
#define dim_lt(a, b) dim_le(dim_add(a, 1), b)
#define dim_not(a) dim_le(a, 0)
Dim dim_and(Dim a, Dim b);
Dim dim_or(Dim a, Dim b);
Dim dim_eq(Dim a, Dim b);
Dim dim_select(Dim condition, Dim if_true, Dim if_false);
/* Whether `b` is known to hold wherever `a` does. */
bool dim_implies(Dim a, Dim b);
/* A condition that equals `condition` wherever `known` holds, and may be simpler. */
Dim dim_given(Dim condition, Dim known);
/* The number that is at least 0 exactly where the condition holds. */
Dim dim_margin(Dim condition);

/* The condition under which something runs. Zeroed, it always does. */
typedef struct {
    Dim condition;
} Guard;

#define NO_GUARD ((Guard){{0}})

static inline bool is_guarded(Guard guard) {
    return dim_varies(guard.condition);
}

static inline Dim guard_condition(Guard guard) {
    return is_guarded(guard) ? guard.condition : DIM(1);
}

static inline bool guard_equal(Guard a, Guard b) {
    return guard_condition(a).bits == guard_condition(b).bits;
}

/* `guard`, and this too, which must not be known to exclude it. */
static inline Guard guard_and(Guard guard, Dim condition) {
    return (Guard){dim_and(guard_condition(guard), condition)};
}

/* What is known while compiling. */

/* The same expression, and so the same value at every size. */
#define dim_equal(a, b) (DIM(a).bits == DIM(b).bits)
/* Bounds over all sizes: for proofs, memory and the width of indices. */
int64_t dim_min(Dim d);
int64_t dim_max(Dim d);
#define dim_known_le(a, b) (dim_min(dim_sub(b, a)) >= 0)
#define dim_known_lt(a, b) (dim_min(dim_sub(b, a)) > 0)

/* Whether an axis of this size may have a second element, so that its stride matters. */
static inline bool dim_may_step(Dim size) {
    return dim_varies(size) || size.bits > 1;
}

/* Its value at the usual sizes. */
int64_t dim_usual(Dim d);
/*
 * For cost models and guesses, never for legality: the usual value, but at least 2 in magnitude if
 * it varies. So a hint of -1, 0 or 1 is exact.
 */
int64_t dim_hint(Dim d);
/* For strides, which have one sign at every size. */
Dim dim_abs(Dim stride);

/* Symbols. */

typedef struct {
    const char *name;
    int slot; /* in the run-time array of sizes */
    bool is_from_data;
    int64_t low, high, usual;
    Guard guard; /* under which it is read from data */
} Symbol;

struct Context;
struct DimTable;

/* `table` may be NULL. */
void dim_table_free(struct DimTable *table);
Dim dim_new_symbol(struct Context *ctx, Symbol symbol);
/* The symbol with the highest slot among those that it uses; NULL if it is fixed. */
const Symbol *dim_last_symbol(Dim d);
static inline bool dim_comes_from_data(Dim d) {
    return dim_varies(d) && dim_last_symbol(d)->is_from_data;
}

/* The one symbol that it uses; NULL if it uses none or several. */
const Symbol *dim_only_symbol(Dim d);
/* Its value when its one symbol has this value. */
int64_t dim_at(Dim d, int64_t value);
/* Lets later proofs rely on a condition that is checked as soon as its last symbol is known. */
void dim_assume(Dim condition);

/* The outermost operation, for those who print or compile it. */
typedef struct {
    DimOp op;
    Dim a, b;
    const Symbol *symbol;
} DimNode;

DimNode dim_node(Dim d);

/* From DIM_DIV on. */
const char *dim_op_name(DimOp op);
/* As `8*length+1` and `min(length,4)`, with no spaces. */
void dim_print(Dim d, Text *out);
const char *dim_text(Arena *arena, Dim d);
