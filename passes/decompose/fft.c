/*
 * A Fourier transform that the target has no kernel for is a matmul if it is short. A longer one is
 * split by Cooley and Tukey's method. For n = 12, with each row as a grid of 3 x 4:
 *
 *   x0 x1 x2  x3      transform each column                             X0 X3 X6 X9
 *   x4 x5 x6  x7      multiply (i, j) by exp(-2 pi i * i * j / 12)      X1 X4 X7 X10
 *   x8 x9 x10 x11     transform each line                               X2 X5 X8 X11
 */
#include "ir/fft.h"

#include "ir/kernel.h"
#include "passes/decompose/decompose.h"

enum { SHORTEST_KERNEL = 16, LONGEST_MATMUL = 64 };

static bool has_kernel(const Target *target, int64_t n) {
    if (n < SHORTEST_KERNEL || n > target->longest_fft)
        return false;
    for (int radix = 2; radix <= LARGEST_FFT_RADIX; radix++)
        while (n % radix == 0)
            n /= radix;
    return n == 1;
}

/* With an even number of columns, the highest frequency meets real factors alone. */
static int64_t lines_of_grid(int64_t n) {
    int64_t lines = 1;
    for (int64_t factor = 2; factor * factor <= n; factor++)
        lines = n % factor == 0 ? factor : lines;
    return lines > 1 && n / lines % 2 > lines % 2 ? n / lines : lines;
}

/* exp(-2 pi i * i * j / n), at (i, j). */
static Complex twiddles(Builder *b, Type type, int64_t n) {
    Type places = {DT_I32, type.shape};
    Value *i = ir_cast(b, ir_iota(b, places, 0), DT_F64);
    Value *j = ir_cast(b, ir_iota(b, places, 1), DT_F64);
    return ir_roots_of_unity(b, ir_mul(b, i, j), DIM(n), type.dtype);
}

static Value *times_matrix(Builder *b, Value *x, Value *matrix) {
    return ir_matmul(b, x, matrix, 0, 1);
}

static Value *times_each(Builder *b, Value *x, Value *factors) {
    return ir_mul(b, x, ir_broadcast(b, factors, x->type.shape));
}

static Complex product(Builder *b, Complex z, Complex w,
                       Value *(*times)(Builder *, Value *, Value *)) {
    Value *aa = times(b, z.real, w.real), *bb = times(b, z.imag, w.imag);
    Value *real = ir_sub(b, aa, bb), *ab = times(b, z.real, w.imag);
    return (Complex){real, ir_add(b, ab, times(b, z.imag, w.real))};
}

static Complex reshaped(Builder *b, Complex z, Shape shape) {
    Value *real = ir_reshape(b, z.real, shape);
    return (Complex){real, ir_reshape(b, z.imag, shape)};
}

static Complex transposed(Builder *b, Complex grids) {
    const int order[] = {0, 2, 1};
    Value *real = ir_permute(b, grids.real, order);
    return (Complex){real, ir_permute(b, grids.imag, order)};
}

/* Along the last axis. */
static Complex transformed(Builder *b, const Target *target, Complex z) {
    Shape shape = z.real->type.shape;
    DType dtype = z.real->type.dtype;
    int64_t n = dim_fixed(shape.dims[shape.rank - 1]), lines = lines_of_grid(n);
    Dim rows = shape_count_between(shape, 0, shape.rank - 1);
    z = reshaped(b, z, SHAPE(rows, n));
    if (has_kernel(target, n))
        return reshaped(b, ir_fft(b, z), shape);
    if (n <= LONGEST_MATMUL || lines == 1) {
        Complex matrix = twiddles(b, (Type){dtype, SHAPE(n, n)}, n);
        return reshaped(b, product(b, z, matrix, times_matrix), shape);
    }
    z = reshaped(b, z, SHAPE(rows, lines, n / lines));
    z = transposed(b, transformed(b, target, transposed(b, z)));
    z = product(b, z, twiddles(b, (Type){dtype, SHAPE(lines, n / lines)}, n), times_each);
    return reshaped(b, transposed(b, transformed(b, target, z)), shape);
}

Value *decompose_fft(Builder *b, Value *fft) {
    const Target *target = target_of(b->function, fft);
    Shape shape = fft->type.shape;
    if (has_kernel(target, dim_fixed(shape.dims[2])))
        return fft;
    Complex z = transformed(b, target, (Complex){fft->args[0], fft->args[1]});
    z = reshaped(b, z, shape_reduced(shape, AXIS(1)));
    return ir_concat(b, 2, (Value *[]){z.real, z.imag}, 1);
}
