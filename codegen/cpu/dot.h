/*
 * Arithmetic on words: 32-bit lanes that hold two bf16 or four bytes, which are neighbouring terms
 * of a sum. Words are vectors of i32, as wide as a register. The choice of instruction is here
 * alone.
 */
#pragma once

#include "codegen/cpu/emit.h"

/* Whether `dot_bf16` is one instruction, and so beats widening each number. */
bool has_bf16_dot(const CpuTarget *target);
/* The float32 `sums`, plus both products of each word. */
Ssa dot_bf16(Emitter *e, Ssa sums, Ssa left, Ssa right);
/*
 * The i32 `sums`, plus the four products of each word: signed bytes in `left`, unsigned in `right`.
 * No pair of bytes in `left` may add up to more than 128 either way, so that two products fit 16
 * bits.
 */
Ssa dot_int8(Emitter *e, Ssa sums, Ssa left, Ssa right);
/* How much of INT8_OFFSET is still in a byte of `right` when `dot_int8` multiplies it: all or none.
 */
int dot_int8_offset(const CpuTarget *target);
/* About how many products a core sums in a cycle. */
int products_per_cycle(const CpuTarget *target, Quantization form);

/* The first (0) or second (1) bf16 of each word, as float32. */
Ssa widen_half(Emitter *e, Ssa words, int half);
/* Rounds both to bf16. */
Ssa pair_up(Emitter *e, Ssa first, Ssa second);
