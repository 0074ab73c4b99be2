/*
 * Rows are followed in graphs of fixed sizes. One whose sizes vary stands in by a sample: a copy
 * with the same ids and a number for each size, in which every mask is all true.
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
    bool has_varying_shape;
    bool is_varying_number; /* it follows a named size */
    bool breaks_total;      /* it may not be computed in every batch, or not for each row alone */
} Variation;

typedef struct {
    Function *function;
    Variation *variations; /* by id */
} Sample;

/* The named size in `row_slot`, unless that is -1, has the value `rows`. */
Sample take_sample(const Function *function, int row_slot, int64_t rows);

/* Whether it is an OP_DIM or an OP_MERGE that uses a size from data. */
bool follows_data(const Value *value);
/* By slot: the id of the value that each size from data is read from. */
int *find_size_sources(const Function *function);
/* Adds the slot of each size from data, as often as it occurs. */
void list_data_slots(Arena *arena, Dim d, Ints *slots);
