/* The primitives behind matmuls and convolutions, whose callers have checked the shapes. */
#include <ctype.h>
#include <string.h>

#include "frontend/ops/support.h"

/* [batch..., rows..., inner] x [batch..., inner, columns], in real floats. */
static Object multiply_matrices(Tracer *t) {
    Tensor *x = tensor_arg(t, "x"), *y = tensor_arg(t, "y");
    int batch_rank = y->shape.rank - 2;
    Shape wanted = x->shape;
    for (int i = 0; i < batch_rank; i++)
        wanted.dims[i] = y->shape.dims[i];
    wanted.dims[wanted.rank - 1] = y->shape.dims[batch_rank];
    x = tensor_in_shape(t, x, wanted);
    check_shape(t, matmul_result_shape(x->shape, y->shape, batch_rank, 1));
    Value *left = tensor_read(t, x);
    return real_result(t, ir_matmul(t->b, left, tensor_read(t, y), batch_rank, 1));
}

static void copy_ints(Tracer *t, const char *name, int64_t *numbers) {
    Shape given = ints_arg(t, name);
    if (shape_varies(given))
        fail(t, CODE_UNSUPPORTED, "needs a fixed window, and one of its settings is %s",
             text_of(t, given));
    for (int i = 0; i < given.rank; i++)
        numbers[i] = dim_fixed(given.dims[i]);
}

static Window window_of_arguments(Tracer *t) {
    Shape weight = tensor_arg(t, "weight")->shape;
    if (shape_varies(weight) || dim_varies(tensor_arg(t, "input")->shape.dims[1]))
        fail(t, CODE_UNSUPPORTED,
             "needs fixed channels and a fixed weight shape, and has a weight of %s",
             text_of(t, weight));
    Window window = {.groups = int_arg(t, "groups")};
    copy_ints(t, "stride", window.stride);
    copy_ints(t, "dilation", window.dilation);
    copy_ints(t, "before", window.pad_before);
    copy_ints(t, "after", window.pad_after);
    return window;
}

static Object convolve(Tracer *t) {
    Tensor *image = tensor_arg(t, "input"), *weight = tensor_arg(t, "weight");
    Window window = window_of_arguments(t);
    check_shape(t, conv_result_shape(image->shape, weight->shape, window));
    Value *pixels = tensor_read(t, image);
    return real_result(t, ir_conv(t->b, pixels, tensor_read(t, weight), window));
}

static Object convolve_transposed(Tracer *t) {
    Shape shape = shape_arg(t, "size");
    Value *pixels = tensor_read(t, tensor_arg(t, "input"));
    Value *weight = tensor_read(t, tensor_arg(t, "weight"));
    Window window = window_of_arguments(t);
    pixels = value_in_shape(t, pixels, conv_result_shape(shape, weight->type.shape, window));
    return real_result(t, ir_conv_image_grad(t->b, pixels, weight, window, shape));
}

/*
 * Cuts an einsum equation into its terms, each a list of letters and "...". Gives the operands'
 * terms, and the result's or None.
 */
static Object parse_equation(Tracer *t) {
    const char *equation = arg(t, "equation").string;
    Object term = new_list(t, 0, NULL), operands = new_list(t, 1, &term), result = NONE;
    for (const char *c = equation; *c; c++) {
        if (isalpha((unsigned char)*c)) {
            sequence_append(t, term.sequence, STRING(arena_string(t->arena, c, 1)));
        } else if (strncmp(c, "...", 3) == 0) {
            sequence_append(t, term.sequence, STRING("..."));
            c += 2;
        } else if (*c == ',' && is_none(result)) {
            term = new_list(t, 0, NULL);
            sequence_append(t, operands.sequence, term);
        } else if (strncmp(c, "->", 2) == 0 && is_none(result)) {
            result = term = new_list(t, 0, NULL);
            c++;
        } else if (*c != ' ') {
            fail(t, CODE_BAD_ARGUMENT, "cannot read the equation '%s' from `%s` on", equation, c);
        }
    }
    return new_tuple(t, OBJECTS(operands, result));
}

#define WINDOW                                                                                     \
    "input: Tensor, weight: Tensor, stride: ints, dilation: ints, before: ints, after: ints, "     \
    "groups: int"

const Operation matmul_operations[] = {
    {"_multiply_matrices(x: Tensor, y: Tensor)", INTERNAL, multiply_matrices, 0},
    {"_convolve(" WINDOW ")", INTERNAL | VARYING, convolve, 0},
    {"_convolve_transposed(" WINDOW ", size: ints)", INTERNAL | VARYING, convolve_transposed, 0},
    {"_parse_equation(equation: str)", INTERNAL, parse_equation, 0},
    {0},
};
