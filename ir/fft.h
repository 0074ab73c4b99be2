/* Fourier transforms, of complex numbers whose two parts are values of their own. */
#pragma once

#include "ir/build.h"

typedef struct {
    Value *real, *imag;
} Complex;

/* An OP_FFT of each row of a matrix. */
Complex ir_fft(Builder *b, Complex rows);
/*
 * exp(-2 pi i * k / n) for each whole number k of an f64 value. Those on an axis are exact, so that
 * a frequency which is real has no imaginary part, and a phase of 0 or pi.
 */
Complex ir_roots_of_unity(Builder *b, Value *k, Dim n, DType dtype);
