/*
 * Appends values to a function. Callers check what users can get wrong: an operand of the wrong
 * shape or type here is an internal error.
 */
#pragma once

#include "ir/graph.h"

typedef struct {
    Function *function;
    const Origin *origin; /* given to each new value */
    Device device;        /* likewise; DEVICE_NONE before placement */
    Guard guard;          /* likewise, but for inputs, loads, controls and literals */
} Builder;

/* New values take this value's origin, device and guard. */
Builder builder_like(Function *function, const Value *value);
Context *builder_context(const Builder *b);

/* Any operation. The functions below work out the type and the attributes. */
Value *ir_value(Builder *b, Op op, Type type, Attributes attr, int arg_count, Value *const *args);
/* The same operation as `value`, on other operands of the same types. */
Value *ir_clone(Builder *b, const Value *value, Value *const *args);

Value *ir_input(Builder *b, int port);
Value *ir_load(Builder *b, Global *global);
Value *ir_control(Builder *b, Control control);
Value *ir_constant(Builder *b, Type type, Scalar scalar);
Value *ir_full(Builder *b, Type type, double number);
Value *ir_dim(Builder *b, Type type, Dim number); /* in every element; a constant if it is fixed */
Value *ir_literal(Builder *b, Type type, const void *data); /* the data must outlive the program */
Value *ir_iota(Builder *b, Type type, int axis);
Value *ir_random(Builder *b, Type type, uint64_t site);
/* Adds an output port of this name. */
Value *ir_output(Builder *b, const char *name, Value *x);
Value *ir_store(Builder *b, Global *global, Value *x);
/* Stops the run with this message unless every element of `condition` is true. */
Value *ir_assert(Builder *b, Value *condition, const char *message);
Value *ir_size(Builder *b, Value *x, Dim symbol);

/* `x` if the condition holds, else `y`. */
Value *ir_merge(Builder *b, Dim condition, Value *x, Value *y);
/* `x`, or this number where its guard fails. */
Value *ir_merge_number(Builder *b, Value *x, double number);

Value *ir_place(Builder *b, Value *x, Device device, const char *spelling);
Value *ir_place_beside(Builder *b, Value *x, Value *other, const char *spelling);
/* `x` on the builder's device: itself, if it is there. */
Value *ir_copy(Builder *b, Value *x, bool is_scalar_copy);
Value *ir_all_reduce(Builder *b, int count, Value *const *parts);
/* An all-reduce of `x` alone, awaited, in its shape. */
Value *ir_sum_over_ranks(Builder *b, Value *x);

/* `earlier` is NULL, or the OP_BACKWARD of the pass's output before this one. */
Value *ir_backward(Builder *b, Value *y, Value *dy, Value *earlier);
Value *ir_gradient(Builder *b, Value *backward, Value *x);
Value *ir_average(Builder *b, Global *parameter, Value *gradient);
Value *ir_update(Builder *b, Global *parameter, int group, Value *weight, Value *gradient);

/* Elementwise operations, and the others that keep their operand's type and have no attributes. */
Value *ir_unary(Builder *b, Op op, Value *x);
Value *ir_binary(Builder *b, Op op, Value *x, Value *y);
/* `x op number`. */
Value *ir_binary_number(Builder *b, Op op, Value *x, double number);
Value *ir_binary_dim(Builder *b, Op op, Value *x, Dim number);
Value *ir_select(Builder *b, Value *condition, Value *x, Value *y);
Value *ir_cast(Builder *b, Value *x, DType dtype); /* `x` itself, if it has that type */
Value *ir_add(Builder *b, Value *x, Value *y);
Value *ir_sub(Builder *b, Value *x, Value *y);
Value *ir_mul(Builder *b, Value *x, Value *y);
Value *ir_div(Builder *b, Value *x, Value *y);
Value *ir_fma(Builder *b, Value *x, Value *y, Value *addend);

/* All of these make an OP_VIEW, or give `x` itself when the view changes nothing. */
Value *ir_view(Builder *b, Value *x, View view);
Value *ir_reshape(Builder *b, Value *x, Shape shape);
Value *ir_permute(Builder *b, Value *x, const int *order);
Value *ir_broadcast(Builder *b, Value *x, Shape shape);
Value *ir_slice(Builder *b, Value *x, int axis, Dim start, Dim count);

Value *ir_insert(Builder *b, Value *base, View view, Value *part);
Value *ir_concat(Builder *b, int count, Value *const *parts, int axis);
/* Amounts for each axis; a negative one crops. */
Value *ir_pad(Builder *b, Value *x, const Dim *before, const Dim *after, Scalar fill);
Value *ir_gather(Builder *b, Value *source, Value *index, int axis);
Value *ir_scatter(Builder *b, Value *base, Value *index, Value *update, int axis, Fold fold);
Value *ir_check(Builder *b, Value *index, Dim low, Dim high);

Value *ir_reduce(Builder *b, Value *x, AxisSet axes, Fold fold);
Value *ir_reduce_all(Builder *b, Value *x, Fold fold); /* to a scalar */
Value *ir_mean(Builder *b, Value *x, AxisSet axes);
/*
 * The statistics that OP_NORMALIZE decomposes into, so that a second use costs nothing. The second
 * pass also sums what the first one's mean is off by. So equal values are exactly their mean, and
 * have no variance.
 */
Value *ir_corrected_mean(Builder *b, Value *x, AxisSet axes);
Value *ir_variance(Builder *b, Value *x, AxisSet axes); /* divided by n */
Value *ir_scan(Builder *b, Value *x, int axis, Fold fold);
Value *ir_argsort(Builder *b, Value *x, int axis, bool descending);
Value *ir_matmul(Builder *b, Value *x, Value *y, int batch_rank, int inner_rank);
Shape matmul_result_shape(Shape x, Shape y, int batch_rank, int inner_rank);
Value *ir_second_result(Builder *b, Value *x);

Value *ir_softmax(Builder *b, Op op, Value *x, int axis); /* OP_SOFTMAX or OP_LOG_SOFTMAX */
Value *ir_normalize(Builder *b, Value *x, AxisSet axes, double epsilon);
Value *ir_conv(Builder *b, Value *image, Value *weight, Window window);
/* Also the transposed convolution. */
Value *ir_conv_image_grad(Builder *b, Value *grad, Value *weight, Window window, Shape image);
Value *ir_conv_weight_grad(Builder *b, Value *grad, Value *image, Window window, Shape weight);
/* A dim is 0 where the window does not fit. */
Shape conv_result_shape(Shape image, Shape weight, Window window);

void ir_bind(Builder *b, const char *name, Value *value, Span span);
