/* Rounding to the tensor cores' formats. Both give the bits of a float. */
#pragma once

#include <stdint.h>

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

static inline float float_of(uint32_t bits) {
    return (FloatBits){.bits = bits}.value;
}

/* To nearest, with ties away from zero. */
static inline uint32_t tf32_bits(float value) {
    return (value != value ? 0x7FFFFFFF : (FloatBits){value}.bits + 0x1000) & ~0x1FFFU;
}

/* To nearest, with ties to even. */
static inline uint32_t bf16_bits(float value) {
    uint32_t bits = (FloatBits){value}.bits;
    return (value != value ? 0x7FFFFFFF : bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFFU;
}
