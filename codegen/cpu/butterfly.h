/* Short Fourier transforms in registers, with a transform of its own in each lane. */
#pragma once

#include "codegen/cpu/emit.h"

typedef struct {
    Ssa real, imag;
} ComplexSsa;

/* Gives exp(-2 pi i * k / n), which is exact on the axes. */
void root_of_unity(int64_t k, int64_t n, double parts[2]);
ComplexSsa complex_product(Emitter *e, ComplexSsa z, ComplexSsa w);
/* In place. The radix is a power of two or a prime, up to LARGEST_FFT_RADIX. */
void emit_butterfly(Emitter *e, ComplexSsa *z, int radix);
