/*
 * Tensors as PyTorch has them: strided views of a storage that writes can change. A storage holds
 * its current SSA value; a read makes an OP_VIEW of that, and a write an OP_INSERT.
 *
 * The value of a complex tensor has one more axis than its shape, last and of size 2. Its view
 * leaves that axis out and counts in reals, so code that only rearranges a view need not care.
 */
#pragma once

#include "frontend/sizes.h"

struct Tensor {
    union {
        View view;
        Shape shape; /* the view's */
    };
    ScalarType dtype;
    struct Storage *storage;
    struct Reading *last_read;
    struct Leaf *leaf;           /* once it has been given `requires_grad`; else NULL */
    int64_t number;              /* in order of creation */
    const struct Choice *choice; /* if it stands for one of two, by a condition; else NULL */
    struct Move *move;           /* if it is an `x.to(device)` that may need no copy; else NULL */
};

/* Contiguous, in a storage of its own. */
Tensor *tensor_new(Tracer *t, Value *value);
Tensor *tensor_from_pairs(Tracer *t, Value *pairs);
Tensor *tensor_from_parts(Tracer *t, Value *real, Value *imag);
/* Whichever of the first two suits `dtype`: for operations that only move elements. */
Tensor *tensor_of_type(Tracer *t, Value *value, ScalarType dtype);

/* Another view of the same storage; make it from `x->view`. */
Tensor *tensor_alias(Tracer *t, const Tensor *x, View view);
/* Aliases too: part 0 of a complex tensor is `.real`, and part 1 `.imag`. */
Tensor *tensor_part(Tracer *t, const Tensor *x, int part);
Tensor *tensor_as_real(Tracer *t, const Tensor *x);
Tensor *tensor_as_complex(Tracer *t, const Tensor *x);
/* An alias where strides allow one, else a copy. The shape has x's number of elements. */
Tensor *tensor_reshape(Tracer *t, const Tensor *x, Shape shape);
/* An alias in a shape that has been demanded to equal its own. */
Tensor *tensor_in_shape(Tracer *t, Tensor *x, Shape shape);
/* These two give `x` itself when there is nothing to do. */
Tensor *tensor_contiguous(Tracer *t, Tensor *x);
Tensor *tensor_cast(Tracer *t, Tensor *x, ScalarType dtype);
/* As the user's `reshape` and `contiguous`: a linked copy where PyTorch's choice varies. */
Tensor *tensor_reshape_or_link(Tracer *t, const Tensor *x, Shape shape);
Tensor *tensor_contiguous_or_link(Tracer *t, Tensor *x);
bool tensor_is_contiguous(const Tensor *x);

/* The contents as they are now. Under `no_grad` they come detached. */
Value *tensor_read(Tracer *t, const Tensor *x);
/* Replaces the contents, for every alias. `value` has the type that a read gives. */
void tensor_write(Tracer *t, Tensor *x, Value *value);
/* Whether a gradient could flow from it to a leaf, such as a trainable parameter. */
bool tensor_requires_grad(Tracer *t, const Tensor *x);
/* Likewise, but not for a gradient that is constant, as that of a linear function is. */
bool tensor_follows_leaf(Tracer *t, const Tensor *x);

/* As `ir_assert`. One that the setup makes is checked by each entry point that uses its result. */
void add_assertion(Tracer *t, Value *condition, const char *message);
/* The places of a mask's true elements, counted in row-major order. */
Tensor *true_places(Tracer *t, const Tensor *mask);
/* If the value is a result of that: its mask, as flat i64. Else NULL. */
const Value *mask_of_places(const Value *value);

/* Notes that PyTorch's `copy` may be an alias of `x`. */
void tensor_link(Tracer *t, Tensor *copy, const Tensor *x);
bool tensor_is_linked(const Tensor *x);
typedef struct {
    double low, high;
} Interval;

/* Bounds on all its elements, whatever the data. */
Interval interval_of(const Value *value);

/* Promotion and broadcasting. An operand is a tensor or a Python number. */

ScalarType promote_types(ScalarType a, ScalarType b);
/* `torch.result_type`: `result_type(OBJECTS(x, y))`. Any None is skipped, here and below. */
ScalarType result_type(int count, const Object *operands);
/* float32 for bools and integers, and any other type itself. */
ScalarType floating_type(ScalarType type);
/* `torch.can_cast`. */
bool can_cast(ScalarType from, ScalarType to);

/* Sizes that vary must be equal, unless one is never above 1. */
bool broadcasts_to(Tracer *t, Shape from, Shape to);
/* `x`, or a copy that has a fixed size of 1 on each such axis. */
Tensor *tensor_for_broadcast(Tracer *t, Tensor *x, Shape to);
/* These fail with `shape-mismatch`. */
Shape broadcast_shapes(Tracer *t, Shape a, Shape b);
Shape result_shape(Tracer *t, int count, const Object *operands);
/* The operand, converted and broadcast; pairs for a complex `dtype`. */
Value *read_operand(Tracer *t, Object operand, ScalarType dtype, Shape shape);
/* A real number, fixed or not, as an f64 scalar. */
Value *number_value(Tracer *t, Object number);
/* If the number is an int, stops the run unless that f64 has all its digits. */
void assert_exact_int(Tracer *t, Object number);
/* A number as an element of this type; of a complex number, the real part. */
Scalar number_scalar(Tracer *t, Object number, ScalarType dtype);

/* Fails if a tensor may not be this large. Call it before building on a shape that you work out. */
void check_shape(Tracer *t, Shape shape);
/* `dim` counted from the front; fails if out of range. Rank 0 takes 0 and -1, and gives 0. */
int wrap_axis(Tracer *t, int64_t dim, int rank);
