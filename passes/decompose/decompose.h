/* The larger parts of the decompose pass. */
#pragma once

#include "ir/build.h"

Value *decompose_random(Builder *b, const Value *random);
/* The i64 from which a site draws. codegen/cuda/attention.cuh makes the same f32 of it. */
Value *random_key(Builder *b, uint64_t site);

/* Gives `fft` itself, if the target has a kernel for it. */
Value *decompose_fft(Builder *b, Value *fft);

/* `padded` remembers the padded copies of one function, so that later matmuls can share them. */
Value *decompose_convolution(Builder *b, const Value *convolution, Table *padded);

/* `result` is the shape of the forward convolution's. */
bool suits_winograd(const Target *target, const Value *convolution, Shape weight, Shape result);
Value *decompose_winograd(Builder *b, const Value *convolution);
