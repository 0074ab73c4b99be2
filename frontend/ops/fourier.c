/* The primitives behind Fourier transforms. */
#include "frontend/ops/support.h"
#include "ir/fft.h"

static Object parts_of(Tracer *t, Complex z) {
    return new_tuple(t, OBJECTS(real_result(t, z.real), real_result(t, z.imag)));
}

/* Of each row of a matrix, whose length is fixed. */
static Object transform_rows(Tracer *t) {
    Value *real = tensor_read(t, tensor_arg(t, "real"));
    return parts_of(t, ir_fft(t->b, (Complex){real, tensor_read(t, tensor_arg(t, "imag"))}));
}

static Object roots_of_unity(Tracer *t) {
    Value *k = read_as(t, tensor_arg(t, "k"), DT_F64);
    DType dtype = real_type(dtype_arg(t, "dtype", DT_F32));
    return parts_of(t, ir_roots_of_unity(t->b, k, size_arg(t, "n"), dtype));
}

/* From the largest stride to the smallest; equal ones keep their order. */
static Object sorted_by_stride(Tracer *t) {
    const View *view = &tensor_arg(t, "input")->view;
    const Sequence *given = sequence_arg(t, "axes");
    Object sorted = new_list(t, given->count, given->items);
    Object *axes = sorted.sequence->items;
    for (int i = 1; i < given->count; i++) {
        Object axis = axes[i];
        int64_t stride = dim_usual(view->strides[axis.integer]);
        int place = i;
        for (; place > 0 && dim_usual(view->strides[axes[place - 1].integer]) < stride; place--)
            axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    return sorted;
}

const Operation fourier_operations[] = {
    {"_fft(real: Tensor, imag: Tensor)", INTERNAL, transform_rows, 0},
    {"_roots_of_unity(k: Tensor, n: int, dtype: dtype)", INTERNAL | VARYING, roots_of_unity, 0},
    {"_sorted_by_stride(input: Tensor, axes: ints)", INTERNAL, sorted_by_stride, 0},
    {0},
};
