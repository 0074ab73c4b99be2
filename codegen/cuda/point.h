/* The statements that a thread runs at one place in a kernel's domain: loads, sums and stores. */
#pragma once

#include "codegen/cuda/passes.h"

/*
 * The statements find their place in `row` and `column`, and in `step`, which counts a lane's
 * columns when values are kept. With a width above 1, `v` runs over the neighbours. A matmul's
 * epilogue finds theirs in the Vector `sums`, or if it makes passes, in `sums_at(column)`.
 */
typedef struct {
    Source *source;
    const Kernel *kernel;
    Mapping mapping;
    PassPlan plan;
    /* A condition without which this thread must not touch memory, or NULL. */
    const char *guard;
} KernelWriter;

const char *index_type(const KernelWriter *w);
/* Whether something that varies along `axes` differs among a thread's neighbours. */
bool differs_among_neighbours(const KernelWriter *w, AxisSet axes);
/* Whether it is the same along a row, and differs among the rows of a thread's vector. */
bool is_held_for_each_row(const KernelWriter *w, const Expr *expr);
/* The variable that holds an expression; of one that is kept or held, its array. */
const char *expr_variable(const KernelWriter *w, int id);
/* The type in which a reduction or a scan keeps its running total. */
DType total_dtype(const Expr *expr);

/* Declares the positions on these axes, `i0` and so on, that some index needs. */
void write_positions(const KernelWriter *w, AxisSet axes);
/* Computes a scatter's index, and sets `share` to the lane whose update it is. Gives what is left.
 */
const bool *write_scatter_index(const KernelWriter *w, const bool *marked, const char **share);
/*
 * Computes the marked expressions, but for reductions. Then it folds the operands of the reductions
 * of pass `pass`, and makes its stores. A pass of -1 has neither.
 */
void write_point(const KernelWriter *w, const bool *marked, int pass);
