/*
 * What an entry point does with the rows of its batch. That decides whether it can take a short
 * batch that is padded, and which metrics can be taken over all rows.
 *
 * A graph does not show which of its sizes and constants come from the batch: `x.sum() / len(x)`
 * and `x.sum() / 50` are one graph. So the description is traced once more, with a number of rows
 * that is a prime and divides no other size. That graph, the probe, is compared with the real one:
 *
 *   real, 50 rows          probe, 53 rows         the value is
 *   %0 = input [50, 3]     %0 = input [53, 3]     rows
 *   %1 = reduce %0 [1]     %1 = reduce %0 [1]     a sum over rows
 *   %2 = constant 150      %2 = constant 159      3 * the number of rows
 *   %3 = div %1, %2        %3 = div %1, %2        a summary of the rows
 */
#pragma once

#include "frontend/rows/sample.h"
#include "ir/build.h"

typedef struct {
    Sample sample; /* its outputs are forward's, then the loss and metrics */
    int forward_outputs;
    int64_t rows;
} Probe;

/* How much a value depends on the other rows of its batch. */
typedef enum {
    MIXING_NONE,
    MIXING_MASKABLE, /* through reductions over the rows and through their number, no more */
    MIXING_UNKNOWN,
} Mixing;

enum { MOST_MASKED = 3 };

/* What a value of the real graph must do differently for a padded batch, or for all rows. */
typedef struct {
    enum { ROLE_NONE, ROLE_REDUCTION, ROLE_ROW_COUNT } kind;
    /* For each operand whose padding must be masked, the stride from one row to the next; or 0. */
    Dim row_strides[MOST_MASKED];
    Fold fold;
    /* Of a row count: the constant is `slope * rows + offset`, or the reciprocal of that. */
    double slope, offset;
    bool is_reciprocal;
} Role;

typedef struct {
    Mixing mixing;
    bool leads_with_rows; /* they are its first axis */
    bool ignores_rows;    /* it has none, and depends on none */
    bool is_sums;         /* it is arithmetic on sums over the rows */
    bool is_total;        /* and every batch can add to those */
} OutputRows;

/* A variable that `--watch` will make an output of inference. */
typedef struct {
    Binding *binding;
    OutputRows rows;
} Watched;

typedef struct {
    Function *function;
    int64_t rows;
    Role *roles;         /* by value id */
    OutputRows *outputs; /* by port */
    VEC(Watched) watched;
} RowUse;

/* analysis.c */

/*
 * `sample` is the function's own, at `rows`. Also sets each input's `has_rows`. Without a probe,
 * nothing is known of an evaluation. Inference then takes its inputs' `has_rows` as given, and its
 * constants as fixed.
 */
RowUse analyze_rows(Function *function, Sample sample, int64_t rows, const Probe *probe);

/* decisions.c */

/* The most rows below `rows` for which the function's Python would decide otherwise, or 0. */
int64_t find_too_few_rows(const Function *function, int64_t rows, const Probe *probe);

/* padding.c */

/* Sets `padded_rows` if padding need change no output, and makes it so. */
void allow_padding(RowUse infer);
/* An i64: how many of the batch's rows are not padding. */
Value *count_real_rows(Builder *b, const RowUse *use);
/* A row count as an f64, for so many rows and without its offset. */
Value *scaled_count(Builder *b, const RowUse *use, const Value *count, Value *rows);
/* The row count itself, from such a number. */
Value *finished_count(Builder *b, const Role *role, Value *scaled, Type type);
/* A rewrite rule's part: the value as the batch's real rows alone would give it. */
Value *without_padding(Builder *b, const RowUse *use, Value *value, Value *real_rows);

/* needs.c */

/* What the metrics that are totals need of an evaluation, by id. */
typedef struct {
    bool *is_total;   /* its value over all rows */
    bool *is_hoisted; /* its value in every batch, whatever its guard */
} Needs;

/* Gives up the totals, if they and the rest of the evaluation need one size in two ways. */
Needs find_needs(RowUse *use);

/* totals.c */

/* Rewrites each variant of evaluation to ignore padding, and to take metrics over all rows. */
void judge_all_rows(RowUse *evals, int count);
