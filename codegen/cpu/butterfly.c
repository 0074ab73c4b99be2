#include "codegen/cpu/butterfly.h"

#include <math.h>

void root_of_unity(int64_t k, int64_t n, double parts[2]) {
    double angle = M_PI_2 * (double)(4 * k % n) / (double)n;
    double real = cos(angle), imag = -sin(angle);
    for (int64_t quarter = 0; quarter < 4 * k / n % 4; quarter++) {
        double turned = -real;
        real = imag;
        imag = turned;
    }
    parts[0] = real;
    parts[1] = imag;
}

static ComplexSsa sum(Emitter *e, ComplexSsa z, ComplexSsa w) {
    Ssa real = LLVMBuildFAdd(e->builder, z.real, w.real, "");
    return (ComplexSsa){real, LLVMBuildFAdd(e->builder, z.imag, w.imag, "")};
}

static ComplexSsa difference(Emitter *e, ComplexSsa z, ComplexSsa w) {
    Ssa real = LLVMBuildFSub(e->builder, z.real, w.real, "");
    return (ComplexSsa){real, LLVMBuildFSub(e->builder, z.imag, w.imag, "")};
}

static ComplexSsa times_minus_i(Emitter *e, ComplexSsa z) {
    return (ComplexSsa){z.imag, LLVMBuildFNeg(e->builder, z.real, "")};
}

/* z * factor + addend, where the addend's parts may be NULL. */
static ComplexSsa scaled(Emitter *e, ComplexSsa z, double factor, ComplexSsa addend) {
    Ssa number = real_constant(LLVMTypeOf(z.real), factor);
    if (!addend.real) {
        Ssa real = LLVMBuildFMul(e->builder, z.real, number, "");
        return (ComplexSsa){real, LLVMBuildFMul(e->builder, z.imag, number, "")};
    }
    Ssa real = multiply_add(e, z.real, number, addend.real);
    return (ComplexSsa){real, multiply_add(e, z.imag, number, addend.imag)};
}

ComplexSsa complex_product(Emitter *e, ComplexSsa z, ComplexSsa w) {
    LLVMBuilderRef b = e->builder;
    Ssa real =
        multiply_add(e, z.real, w.real, LLVMBuildFNeg(b, LLVMBuildFMul(b, z.imag, w.imag, ""), ""));
    return (ComplexSsa){real,
                        multiply_add(e, z.real, w.imag, LLVMBuildFMul(b, z.imag, w.real, ""))};
}

static ComplexSsa times_root(Emitter *e, ComplexSsa z, int k, int n) {
    if (k == 0 || 4 * k == n)
        return k ? times_minus_i(e, z) : z;
    double parts[2];
    root_of_unity(k, n, parts);
    LLVMTypeRef type = LLVMTypeOf(z.real);
    return complex_product(
        e, z, (ComplexSsa){real_constant(type, parts[0]), real_constant(type, parts[1])});
}

static void emit_even_butterfly(Emitter *e, ComplexSsa *z, int radix) {
    int half = radix / 2;
    ComplexSsa even[LARGEST_FFT_RADIX], odd[LARGEST_FFT_RADIX];
    for (int i = 0; i < radix; i++)
        (i % 2 ? odd : even)[i / 2] = z[i];
    emit_butterfly(e, even, half);
    emit_butterfly(e, odd, half);
    for (int k = 0; k < half; k++) {
        ComplexSsa turned = times_root(e, odd[k], k, radix);
        z[k] = sum(e, even[k], turned);
        z[k + half] = difference(e, even[k], turned);
    }
}

/* Elements j and radix - j meet conjugate roots: their sum a cosine, and their difference a sine.
 */
static void emit_odd_butterfly(Emitter *e, ComplexSsa *z, int radix) {
    ComplexSsa first = z[0], sums[LARGEST_FFT_RADIX], differences[LARGEST_FFT_RADIX];
    for (int j = 1; 2 * j < radix; j++) {
        sums[j] = sum(e, z[j], z[radix - j]);
        differences[j] = difference(e, z[j], z[radix - j]);
        z[0] = sum(e, z[0], sums[j]);
    }
    for (int k = 1; 2 * k < radix; k++) {
        ComplexSsa cosines = first, sines = {0};
        for (int j = 1; 2 * j < radix; j++) {
            double parts[2];
            root_of_unity((int64_t)j * k, radix, parts);
            cosines = scaled(e, sums[j], parts[0], cosines);
            sines = scaled(e, differences[j], -parts[1], sines);
        }
        sines = times_minus_i(e, sines);
        z[k] = sum(e, cosines, sines);
        z[radix - k] = difference(e, cosines, sines);
    }
}

void emit_butterfly(Emitter *e, ComplexSsa *z, int radix) {
    (radix % 2 ? emit_odd_butterfly : emit_even_butterfly)(e, z, radix);
}
