/* What the parts of the `autodiff` pass share. */
#pragma once

#include "ir/build.h"

#define GRADIENT_REASON "a gradient lives with its value"

/*
 * vjp.c: appends the vector-Jacobian product, as ordinary values. An input is no view and no
 * insert. One that no output depends on gets NULL.
 */
void vjp(Builder *b, Values outputs, Values seeds, Values inputs, Value **gradients);

/* rules.c: what `y`, whose gradient is `dy`, gives to one operand's, in that one's shape. */
Value *operand_gradient(Builder *b, Value *y, int operand, Value *dy);

/* sums.c: collects the contributions to each value, and adds them up cheaply. */
typedef struct Sums Sums;

/* Elements of a value that is not itself a view, where a chain of views can be composed. */
typedef struct {
    Value *base;
    View view;
} Viewed;

/* `reach` is by id: the condition under which the value has a gradient, or 0 if it never has. */
Sums *sums_create(Arena *arena, Function *function, const Dim *reach);
static inline bool is_active(const Dim *reach, const Value *value) {
    return !dim_equal(reach[value->id], 0);
}
/* For the values that make up its gradient. */
Builder gradient_builder(const Sums *sums, const Value *x);
Viewed look_through_views(const Sums *sums, Value *x);

/* Each of these counts only where the builder's guard holds. */
void contribute(Sums *sums, Builder *b, Value *x, Value *gradient);
/* `gradient` has the view's shape. */
void contribute_to_view(Sums *sums, Builder *b, Viewed x, Value *gradient);
/* Gives the source of this OP_GATHER its share. */
void contribute_gathered(Sums *sums, const Value *gather, Value *gradient);
/* Hands the gradient of this OP_INSERT on to those of its operands that are active. */
void contribute_inserted(Sums *sums, Builder *b, Value *insert);

/* Adds up what `x` has got, once no more will come. */
void settle(Sums *sums, Value *x);
/* For a settled value. NULL for a view whose users gave all to its base. */
Value *gradient_of(Sums *sums, Value *x);

/* matmuls.c: the gradients of OP_MATMUL. */
typedef struct Matmuls Matmuls;

Matmuls *matmuls_create(Arena *arena, Function *function, const Dim *reach, Sums *sums);
void contribute_matmuls(Matmuls *matmuls, Builder *b, const Value *matmul, Value *gradient);

/* attention.c: the gradient of an OP_ATTENTION for its queries, keys or values. */
Value *attention_gradient(Builder *b, Value *y, int operand, Value *dy);
