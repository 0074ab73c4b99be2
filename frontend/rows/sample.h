/*
 * Rows are followed in graphs of fixed sizes. A graph stands in by a sample: a copy with the same
 * ids and a number for each size, in which every mask is all true.
 *
 *   graph                                sample, with 7 rows
 *   %0 = input [batch, length]           %0 = input [7, 5]
 *   %4 = the places where %1 is true     %4 = iota %1 [35]
 *   %5 = gather %0, %4 [u0]              %5 = gather %0, %4 [35]
 *   %6 = dim batch*length                %6 = constant 35
 *   %7 = dim u0                          %7 = dim %2       since the size u0 is read from %2
 *
 * A sample is only for analysis: it is in no program, and would not pass verification.
 */
#pragma once

#include "ir/graph.h"

/* What a value's copy does not show. */
typedef struct {
    AxisSet axes_from_data;
    bool uses_row_size;   /* the named size that counts the rows */
    bool uses_other_data; /* its shape or its place follows a size from data that counts no mask */
    bool is_harmless;     /* it may be computed where its guard fails, if its operands are there */
    bool is_hoistable;    /* so may they all */
} Variation;

typedef struct {
    Function *function;
    Variation *variations; /* by id */
} Sample;

/* The named size in `row_slot`, unless that is -1, has the value `rows`. */
Sample take_sample(const Function *function, int row_slot, int64_t rows);

/* The OP_DIM of named sizes that the value only converts and repeats; or NULL. */
const Value *named_number(const Value *value);
int slot_count(const Function *function);
/* By slot: the id of the OP_SIZE that reads each size from data. */
int *find_size_readers(const Function *function);
/* The slot of each size in its shape and its attributes, as often as it occurs. */
Ints list_slots(Arena *arena, const Value *value);
