/*
 * Random numbers as integer arithmetic on (seed, batch, site, element). They need no state, so they
 * are the same on every device, at any thread count, and after a resume.
 */
#include "passes/decompose/decompose.h"

static Value *with_bits(Builder *b, Op op, Value *x, uint64_t bits) {
    return ir_binary(b, op, x,
                     ir_constant(b, x->type, scalar_from_int(x->type.dtype, (int64_t)bits)));
}

static Value *fold_down(Builder *b, Value *x, int shift) {
    return ir_binary(b, OP_XOR, x, with_bits(b, OP_SHR, x, (uint64_t)shift));
}

/* The output function of SplitMix64 (Steele, Lea and Flood, 2014). */
static Value *mix64(Builder *b, Value *x) {
    x = with_bits(b, OP_MUL, fold_down(b, x, 30), 0xbf58476d1ce4e5b9U);
    x = with_bits(b, OP_MUL, fold_down(b, x, 27), 0x94d049bb133111ebU);
    return fold_down(b, x, 31);
}

static Value *advance(Builder *b, Value *key, Value *counter) {
    return mix64(b, ir_add(b, key, with_bits(b, OP_MUL, counter, 0x9e3779b97f4a7c15U)));
}

/* The site is a literal, and not a constant, so that all sites share their kernels. */
Value *random_key(Builder *b, uint64_t site) {
    const void *data = arena_copy(builder_context(b)->arena, &site, sizeof site);
    Value *run = advance(b, mix64(b, ir_control(b, CONTROL_SEED)), ir_control(b, CONTROL_BATCH));
    return mix64(b, ir_add(b, run, ir_literal(b, (Type){.dtype = DT_I64}, data)));
}

static Value *element_numbers(Builder *b, DType dtype, Shape shape) {
    return ir_reshape(b, ir_iota(b, (Type){dtype, SHAPE(shape_count(shape))}, 0), shape);
}

/* 32-bit lanes multiply several times as fast as 64-bit ones. Half of the key enters midway. */
static Value *bits32(Builder *b, Value *key, Shape shape) {
    Value *low = ir_broadcast(b, ir_cast(b, key, DT_I32), shape);
    Value *high = ir_broadcast(b, ir_cast(b, with_bits(b, OP_SHR, key, 32), DT_I32), shape);
    Value *x = ir_add(b, element_numbers(b, DT_I32, shape), low);
    x = with_bits(b, OP_MUL, fold_down(b, x, 16), 0x85ebca6bU);
    x = with_bits(b, OP_MUL, ir_add(b, fold_down(b, x, 13), high), 0xc2b2ae35U);
    return with_bits(b, OP_MUL, fold_down(b, x, 16), 0x9e3779b1U);
}

/* The top `count` bits, as a fraction. */
static Value *fraction(Builder *b, Value *bits, int count, DType dtype) {
    Value *top = with_bits(b, OP_SHR, bits, (uint64_t)(8 * dtype_bytes(bits->type.dtype) - count));
    return ir_binary_number(b, OP_MUL, ir_cast(b, top, dtype), 1 / (double)((int64_t)1 << count));
}

Value *decompose_random(Builder *b, const Value *random) {
    Shape shape = random->type.shape;
    DType dtype = random->type.dtype;
    Value *key = random_key(b, random->attr.site);
    if (dtype == DT_F32 && shape_count_max(shape) <= INT32_MAX)
        return fraction(b, bits32(b, key, shape), 24, dtype);
    Value *bits = advance(b, ir_broadcast(b, key, shape), element_numbers(b, DT_I64, shape));
    if (dtype == DT_I64)
        return with_bits(b, OP_SHR, bits, 1);
    return fraction(b, bits, dtype == DT_F32 ? 24 : 53, dtype);
}
