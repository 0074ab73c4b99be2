/* How a row reads its arguments. */
#include <inttypes.h>
#include <string.h>

#include "frontend/evaluator/evaluator.h"

Object arg(Tracer *t, const char *name) {
    const Parameter *parameter = body_parameter(t->at.frame->body, name);
    if (!parameter)
        internal_error(t->ctx, "`%s` has no argument `%s`", t->at.frame->body->file, name);
    return frame_slot(t, parameter->slot)->value;
}

Object arg_at(Tracer *t, int position) {
    const Body *body = t->at.frame->body;
    if (position >= body->parameters.count)
        internal_error(t->ctx, "`%s` has no argument %d", body->file, position);
    return frame_slot(t, body->parameters.items[position].slot)->value;
}

bool has_arg(Tracer *t, const char *name) {
    return body_parameter(t->at.frame->body, name) && !is_none(arg(t, name));
}

static Object checked_arg(Tracer *t, const char *name, bool (*test)(Object)) {
    Object x = arg(t, name);
    if (!test(x) && is_varying(x))
        fail(t, CODE_UNSUPPORTED, "needs a fixed `%s`, not %s", name, describe(t, x));
    if (!test(x))
        fail(t, CODE_BAD_ARGUMENT, "cannot take %s for `%s`", describe(t, x), name);
    return x;
}

Tensor *tensor_arg(Tracer *t, const char *name) {
    return is_none(arg(t, name)) ? NULL : checked_arg(t, name, is_tensor).tensor;
}

int64_t int_arg(Tracer *t, const char *name) {
    return checked_arg(t, name, is_integer).integer;
}

Dim size_arg(Tracer *t, const char *name) {
    return dim_of_object(checked_arg(t, name, is_whole));
}

double float_arg(Tracer *t, const char *name) {
    return real_part(checked_arg(t, name, is_real));
}

bool bool_arg(Tracer *t, const char *name) {
    return is_true(t, arg(t, name));
}

bool word_arg_is(Tracer *t, const char *name, const char *word) {
    Object x = arg(t, name);
    return x.kind == OBJ_STRING && !strcmp(x.string, word);
}

ScalarType dtype_arg(Tracer *t, const char *name, ScalarType if_none) {
    Object x = arg(t, name);
    return x.kind == OBJ_DTYPE ? x.dtype : if_none;
}

const Sequence *sequence_arg(Tracer *t, const char *name) {
    return checked_arg(t, name, is_sequence).sequence;
}

int axis_arg(Tracer *t, const char *name, int rank) {
    return wrap_axis(t, int_arg(t, name), rank);
}

AxisSet axes_arg(Tracer *t, const char *name, int rank) {
    Shape dims = has_arg(t, name) ? ints_arg(t, name) : SCALAR_SHAPE;
    AxisSet axes = 0;
    for (int i = 0; i < dims.rank; i++) {
        int axis = wrap_axis(t, dim_fixed(dims.dims[i]), rank);
        if (axes & AXIS(axis))
            fail(t, CODE_BAD_ARGUMENT, "is given dim %d twice", axis);
        axes |= AXIS(axis);
    }
    return (dims.rank ? axes : ALL_AXES(rank)) & ALL_AXES(rank);
}

Shape ints_arg(Tracer *t, const char *name) {
    if (is_whole(arg(t, name)))
        return SHAPE(size_arg(t, name));
    const Sequence *numbers = sequence_arg(t, name);
    if (numbers->count > MAX_TENSOR_RANK)
        fail(t, CODE_LIMIT, "is given %d numbers for `%s`, but a tensor may have %d dimensions",
             numbers->count, name, MAX_TENSOR_RANK);
    Shape shape = {.rank = numbers->count};
    for (int i = 0; i < shape.rank; i++) {
        if (!is_whole(numbers->items[i]))
            fail(t, CODE_BAD_ARGUMENT, "takes ints for `%s`, not %s", name,
                 describe(t, numbers->items[i]));
        shape.dims[i] = dim_of_object(numbers->items[i]);
    }
    return shape;
}

Shape shape_arg(Tracer *t, const char *name) {
    Shape shape = ints_arg(t, name);
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = natural_size(t, shape.dims[i]);
    check_shape(t, shape);
    return shape;
}

int row_data(Tracer *t) {
    return t->at.frame->row_data;
}
