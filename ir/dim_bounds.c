/*
 * Bounds of a Dim over all sizes. Intervals alone forget that two terms move together, so the atoms
 * are eliminated one by one, the highest first. With `n` from 1 to 9:
 *
 *   n - min(n,4)    is -1 * min(n,4) + n. The factor is negative, so putting in an upper bound of
 *                   the atom gives a lower bound of the whole: n - n = 0, where intervals give -3.
 *   n*n - n         is (n - 1) * n. The factor is not negative, so `n` goes to its least: n - 1,
 *                   and then 0, where intervals give -8.
 */
#include <math.h>
#include <stdlib.h>

#include "ir/polynomial.h"

/* Together they keep a proof to some thousands of steps. */
enum { MOST_PROOF_DEPTH = 8, MOST_PROOF_TERMS = 24, MOST_ASSUMPTIONS_TRIED = 16 };

/* A proof's steps multiply and add, and must not overflow. */
#define LARGEST_IN_A_PROOF (DIM_UNBOUNDED >> 4)

/* A long double holds any int64 as it is, and a product of several without overflow. */
typedef struct {
    long double low, high, usual;
} Interval;

static int64_t saturated(long double number) {
    return (int64_t)fmaxl(-DIM_UNBOUNDED, fminl(number, DIM_UNBOUNDED));
}

static void bound_atom(const DimTable *table, Atom *atom) {
    if (atom->epoch == table->epoch)
        return;
    atom->epoch = table->epoch;
    DimOp op = atom->node.op;
    if (op == DIM_SYMBOL) {
        atom->low = atom->symbol.low;
        atom->high = atom->symbol.high;
        atom->usual = atom->symbol.usual;
        return;
    }
    Dim a = atom->node.a, b = atom->node.b;
    atom->usual = dim_op_evaluate(op, dim_usual(a), dim_usual(b));
    atom->low = 0;
    atom->high = op == DIM_MOD ? MAX(dim_max(b), 1) - 1 : 1;
    if (op == DIM_MOD || op == DIM_LE)
        return;
    /* The other operations are monotonic in each operand. */
    int64_t firsts[] = {dim_min(a), dim_max(a)}, seconds[] = {dim_min(b), dim_max(b)};
    atom->low = INT64_MAX;
    atom->high = INT64_MIN;
    for (int i = 0; i < 4; i++) {
        int64_t corner = dim_op_evaluate(op, firsts[i / 2], seconds[i % 2]);
        atom->low = MIN(atom->low, corner);
        atom->high = MAX(atom->high, corner);
    }
}

static Interval interval_of(const Polynomial *polynomial) {
    Interval sum = {0, 0, 0};
    for (int i = 0; i < polynomial->terms.count; i++) {
        const Term *term = &polynomial->terms.items[i];
        long double low = term->coefficient, high = low, usual = low;
        for (int j = 0; j < term->degree; j++) {
            Atom *atom = polynomial->table->atoms.items[term->factors[j]];
            bound_atom(polynomial->table, atom);
            long double corners[] = {low * atom->low, low * atom->high, high * atom->low,
                                     high * atom->high};
            low = fminl(fminl(corners[0], corners[1]), fminl(corners[2], corners[3]));
            high = fmaxl(fmaxl(corners[0], corners[1]), fmaxl(corners[2], corners[3]));
            usual *= atom->usual;
        }
        sum = (Interval){sum.low + low, sum.high + high, sum.usual + usual};
    }
    return sum;
}

typedef struct {
    bool assumes;
    int depth;
} Proof;

static int64_t least(Dim d, Proof proof);

/* `factor * atom + rest`. The factor's sign is 1 or -1 if it never changes, and else 0. */
typedef struct {
    Dim factor, rest;
    int sign;
    Proof proof;
} Line;

static int64_t least_at(const Line *line, Dim atom) {
    Term rooms[2];
    if (polynomial_degree(line->factor) + polynomial_degree(atom) > MOST_FACTORS ||
        terms_of(atom, &rooms[0]).count > MOST_PROOF_TERMS)
        return -DIM_UNBOUNDED;
    Terms factors = terms_of(line->factor, &rooms[1]);
    long double largest = 0;
    for (int i = 0; i < factors.count; i++)
        largest += llabs(factors.items[i].coefficient);
    if (largest * fmaxl(fmaxl(-dim_min(atom), dim_max(atom)), 1) > LARGEST_IN_A_PROOF)
        return -DIM_UNBOUNDED;
    Dim product = dim_varies(line->factor) || dim_varies(atom)
                      ? polynomial_multiply(line->factor, atom)
                      : dim_mul(line->factor, atom);
    return least(dim_add(product, line->rest), line->proof);
}

/* For an atom that is known to lie between these two. */
static int64_t least_between(const Line *line, Dim low, Dim high) {
    if (line->sign)
        return least_at(line, line->sign > 0 ? low : high);
    int64_t at_low = least_at(line, low), at_high = least_at(line, high);
    return MIN(at_low, at_high);
}

/* `a // c` times `c` lies between `a - c + 1` and `a`. */
static int64_t least_of_quotient(Line line, Dim a, int64_t divisor) {
    line.rest = dim_mul(line.rest, divisor);
    int64_t scaled = least_between(&line, dim_sub(a, divisor - 1), a);
    return scaled <= -DIM_UNBOUNDED ? scaled : -dim_op_evaluate(DIM_DIV, -scaled, divisor);
}

/* By what the atom is made of. `size` is the largest magnitude of the whole. */
static int64_t least_by_operands(const Line *line, DimNode node, long double size) {
    if (node.op == DIM_MIN || node.op == DIM_MAX) {
        int64_t first = least_at(line, node.a), second = least_at(line, node.b);
        bool either_serves = line->sign == (node.op == DIM_MIN ? -1 : 1);
        return either_serves ? MAX(first, second) : MIN(first, second);
    }
    if (node.op == DIM_MOD && dim_min(node.b) > 0)
        return least_between(line, DIM(0), dim_sub(node.b, 1));
    if (node.op == DIM_DIV && !dim_varies(node.b) && size * node.b.bits < LARGEST_IN_A_PROOF)
        return least_of_quotient(*line, node.a, node.b.bits);
    return -DIM_UNBOUNDED;
}

static int64_t least_by_elimination(Dim d, Proof proof, long double size) {
    Line line = {.proof = {proof.assumes, proof.depth + 1}};
    const Atom *atom = polynomial_split(d, &line.factor, &line.rest);
    line.sign = least(line.factor, line.proof) >= 0            ? 1
                : least(dim_neg(line.factor), line.proof) >= 0 ? -1
                                                               : 0;
    int64_t by_range = least_between(&line, DIM(atom->low), DIM(atom->high));
    int64_t by_operands = least_by_operands(&line, atom->node, size);
    return MAX(by_range, by_operands);
}

/* `d` is at least `d - k * assumption`, and the k that cancels the latter's highest term is tried.
 */
static int64_t least_by_assumptions(Dim d, Proof proof) {
    const DimTable *table = polynomial_of(d)->table;
    const Symbol *last = dim_last_symbol(d);
    int64_t best = -DIM_UNBOUNDED;
    for (int i = table->assumptions.count - 1, tried = 0; i >= 0; i--) {
        Dim assumption = table->assumptions.items[i], rest;
        if (dim_last_symbol(assumption) != last)
            continue;
        Dim times = polynomial_divide(d, assumption, &rest);
        Proof further = {false, proof.depth + 1};
        int64_t bound = least(times, further) >= 0 ? least(rest, further) : best;
        best = MAX(best, bound);
        if (++tried == MOST_ASSUMPTIONS_TRIED)
            break;
    }
    return best;
}

static int64_t least(Dim d, Proof proof) {
    if (!dim_varies(d))
        return d.bits;
    Polynomial *polynomial = polynomial_of(d);
    int epoch = polynomial->table->epoch;
    if (polynomial->least[proof.assumes].epoch == epoch)
        return MAX(polynomial->least[proof.assumes].bound, polynomial->floor);
    Interval interval = interval_of(polynomial);
    long double size = fmaxl(-interval.low, interval.high);
    int64_t bound = MAX(saturated(interval.low), polynomial->floor);
    if (proof.depth == MOST_PROOF_DEPTH)
        return bound;
    if (size < LARGEST_IN_A_PROOF && polynomial->terms.count <= MOST_PROOF_TERMS &&
        !polynomial_atom(d)) {
        int64_t eliminated = least_by_elimination(d, proof, size);
        int64_t assumed = proof.assumes ? least_by_assumptions(d, proof) : bound;
        bound = MAX(bound, MAX(eliminated, assumed));
    }
    polynomial->least[proof.assumes].epoch = epoch;
    return polynomial->least[proof.assumes].bound = bound;
}

int64_t dim_min(Dim d) {
    if (!dim_varies(d))
        return d.bits;
    DimTable *table = polynomial_of(d)->table;
    pthread_mutex_lock(&table->lock);
    int64_t bound = least(d, (Proof){.assumes = true});
    pthread_mutex_unlock(&table->lock);
    return bound;
}

int64_t dim_max(Dim d) {
    return dim_varies(d) ? -dim_min(dim_neg(d)) : d.bits;
}

int64_t dim_usual(Dim d) {
    if (!dim_varies(d))
        return d.bits;
    Polynomial *polynomial = polynomial_of(d);
    pthread_mutex_lock(&polynomial->table->lock);
    int64_t usual = saturated(interval_of(polynomial).usual);
    pthread_mutex_unlock(&polynomial->table->lock);
    return usual;
}

int64_t dim_hint(Dim d) {
    if (!dim_varies(d))
        return d.bits;
    int64_t usual = dim_usual(d);
    return dim_max(d) <= 0 && dim_min(d) < 0 ? MIN(usual, -2) : MAX(usual, 2);
}

static void raise_floor(Dim d, long double floor) {
    Polynomial *polynomial = polynomial_of(d);
    pthread_mutex_lock(&polynomial->table->lock);
    polynomial->floor = MAX(polynomial->floor, saturated(floor));
    pthread_mutex_unlock(&polynomial->table->lock);
}

void record_product(Dim product, Dim a, Dim b) {
    long double lows[] = {dim_min(a), dim_min(b)}, highs[] = {dim_max(a), dim_max(b)};
    long double corners[] = {lows[0] * lows[1], lows[0] * highs[1], highs[0] * lows[1],
                             highs[0] * highs[1]};
    raise_floor(product, fminl(fminl(corners[0], corners[1]), fminl(corners[2], corners[3])));
    raise_floor(dim_neg(product),
                -fmaxl(fmaxl(corners[0], corners[1]), fmaxl(corners[2], corners[3])));
}

/* `factor * symbol + rest >= 0` narrows the symbol's range. */
static void narrow_symbol(Symbol *symbol, int64_t factor, Dim rest) {
    int64_t end = dim_op_evaluate(DIM_DIV, dim_max(rest), factor < 0 ? -factor : factor);
    if (factor > 0)
        symbol->low = MIN(MAX(symbol->low, -end), symbol->high);
    else
        symbol->high = MAX(MIN(symbol->high, end), symbol->low);
    symbol->usual = MAX(symbol->low, MIN(symbol->usual, symbol->high));
}

/* Entry points share the symbols of their inputs, so only those from data take assumptions. */
void dim_assume(Dim condition) {
    const Atom *atom = polynomial_atom(condition);
    if (!atom || atom->node.op != DIM_LE || !atom->last->is_from_data)
        return;
    Dim d = atom->node.b, factor, rest, parts[2];
    if (is_conjunction(condition, parts)) {
        dim_assume(parts[0]);
        dim_assume(parts[1]);
        return;
    }
    DimTable *table = polynomial_of(d)->table;
    Atom *highest = polynomial_split(d, &factor, &rest);
    if (highest->node.op == DIM_SYMBOL && highest->symbol.is_from_data && !dim_varies(factor))
        narrow_symbol(&highest->symbol, factor.bits, rest);
    VEC_PUSH(&table->arena, table->assumptions, d);
    table->epoch++;
}
