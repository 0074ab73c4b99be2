/* What attention does to each score: the scale, masks, the exponential and dropout. */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/attention.h"

#include <math.h>

/* A score this far below its query's largest has the weight 0. */
enum { NEGLIGIBLE = -110 };

static Ssa compare_with(Emitter *e, Ssa x, LLVMRealPredicate predicate, double number) {
    return LLVMBuildFCmp(e->builder, predicate, x, floats_of(e, number, lanes_of(x)), "");
}

bool skips_later_keys(const AttentionEmitter *a) {
    return a->attention.is_causal && !a->attention.is_spelled_out;
}

Range keys_seen(const AttentionEmitter *a, Range keys, Ssa query_end) {
    return skips_later_keys(a) ? (Range){keys.begin, index_min(a->e, keys.end, query_end)} : keys;
}

Walk panels_begin(const AttentionEmitter *a, Ssa *keys) {
    Emitter *e = a->e;
    Walk panels = {.loop = loop_begin(e, padded_queries(a), a->panel, NOTHING_CARRIED)};
    panels.index = panels.loop.index;
    Ssa end = index_plus(e, index_add(e, a->queries.begin, panels.index), a->panel);
    *keys = range_length(e, keys_seen(a, a->keys, end));
    panels.branch = branch_begin(e, index_compare(e, LLVMIntSGT, *keys, 0), NOTHING_CARRIED);
    return panels;
}

void panels_end(Emitter *e, const Walk *panels) {
    branch_end(e, &panels->branch);
    loop_end(e, &panels->loop);
}

bool has_mask(const AttentionEmitter *a) {
    return has_role(a, ATTENTION_MASK) || (a->attention.is_causal && !skips_later_keys(a));
}

static const View *mask_view(const AttentionEmitter *a) {
    return &a->kernel->attention->roles[ATTENTION_MASK].view;
}

/* As a mask of padding is. */
static bool is_same_for_all_queries(const AttentionEmitter *a) {
    return dim_equal(mask_view(a)->strides[2], 0) && a->attention.is_causal == skips_later_keys(a);
}

static Ssa mask_numbers(const AttentionEmitter *a, Ssa query, Ssa key, int lanes) {
    Emitter *e = a->e;
    Ssa hidden = floats_of(e, a->attention.fill ? a->attention.fill : -INFINITY, lanes);
    Ssa numbers = floats_of(e, 0, lanes);
    if (has_role(a, ATTENTION_MASK)) {
        int param = a->kernel->attention->roles[ATTENTION_MASK].param;
        DType dtype = a->kernel->params.items[param].dtype;
        Dim stride = mask_view(a)->strides[3];
        Ssa address = element_address(e, dtype, role_row(a, ATTENTION_MASK, query),
                                      index_times(e, key, stride));
        Ssa given = load_run(e, dtype, address, (Run){lanes, lanes, stride});
        numbers = dtype == DT_BOOL ? emit_select(e, given, numbers, hidden) : given;
    }
    if (a->attention.is_causal == skips_later_keys(a))
        return numbers;
    Ssa own = splat(e, emit_cast(e, DT_I32, DT_I64, query), lanes);
    return emit_select(e, index_less(e, own, counting_from(e, DT_I32, key, lanes)), hidden,
                       numbers);
}

Ssa read_mask(const AttentionEmitter *a, Range places) {
    Emitter *e = a->e;
    Ssa largest = floats_of(e, -INFINITY, a->lanes), count = range_length(e, a->keys);
    Ssa whole = index_times(e, index_divide(e, count, index_of(e, a->lanes)), a->lanes);
    Carried carried = {&largest, 1};
    Loop place = loop_begin(e, places, 1, carried);
    Ssa query = query_at(a, place.index);
    Ssa row = floats_after(e, a->mask_rows, place.index, a->key_block);
    for (int is_tail = 0; is_tail < 2; is_tail++) {
        int lanes = is_tail ? 1 : a->lanes;
        Walk key = walk_begin(e, is_tail ? (Range){whole, count} : up_to(e, whole), lanes, carried);
        Ssa numbers = mask_numbers(a, query, index_add(e, a->keys.begin, key.index), lanes);
        store_floats(e, floats_after(e, row, key.index, 1), numbers);
        numbers = is_tail ? splat(e, numbers, a->lanes) : numbers;
        largest = emit_fold(e, FOLD_MAX, DT_F32, largest, numbers);
        walk_end(e, &key);
    }
    loop_end(e, &place);
    return fold_lanes(e, FOLD_MAX, DT_F32, largest);
}

/* Without their signs, floats are in the order of their bits, and a NaN is above infinity. */
Ssa largest_magnitude(const AttentionEmitter *a, AttentionRole role, Range rows, Ssa so_far) {
    Emitter *e = a->e;
    LLVMTypeRef bits = value_type(e, DT_I32, a->lanes);
    Ssa largest = so_far ? LLVMBuildBitCast(e->builder, splat(e, so_far, a->lanes), bits, "")
                         : LLVMConstNull(bits);
    Loop row = loop_begin(e, rows, 1, (Carried){&largest, 1});
    Ssa start = role_row(a, role, row.index);
    for (int64_t i = 0; i < a->head_size; i += a->lanes) {
        Ssa x = load_run(e, DT_I32, element_after(e, DT_I32, start, i), head_run(a, i));
        x = LLVMBuildAnd(e->builder, x, integer_constant(bits, INT32_MAX), "");
        largest = emit_fold(e, FOLD_MAX, DT_I32, largest, x);
    }
    loop_end(e, &row);
    return LLVMBuildBitCast(e->builder, fold_lanes(e, FOLD_MAX, DT_I32, largest),
                            value_type(e, DT_F32, 1), "");
}

static Ssa least_base(const AttentionEmitter *a, Ssa bases) {
    Emitter *e = a->e;
    Ssa least = floats_of(e, INFINITY, a->lanes);
    Loop place = loop_begin(e, padded_queries(a), a->lanes, (Carried){&least, 1});
    least = emit_fold(e, FOLD_MIN, DT_F32, least,
                      load_floats(e, floats_after(e, bases, place.index, 1), a->lanes));
    loop_end(e, &place);
    return fold_lanes(e, FOLD_MIN, DT_F32, least);
}

/*
 * Bounds the block's scores from above, without working them out. So masks of -inf, -1e9 and the
 * least float all count, but not for a query that has seen no better key. A NaN or an infinity in
 * any operand spoils the bound, and then reaches the results as it does through a weight of 0.
 */
static Ssa has_no_weight(const AttentionEmitter *a, Ssa largest_mask, Ssa bases,
                         Ssa query_magnitude) {
    Emitter *e = a->e;
    Ssa magnitude = largest_magnitude(a, ATTENTION_KEYS, a->keys, NULL);
    magnitude = largest_magnitude(a, ATTENTION_VALUES, a->keys, magnitude);
    Ssa top = LLVMBuildFMul(e->builder, magnitude, query_magnitude, "");
    double terms = 2.0 * (double)a->head_size * MAX(fabs(a->attention.scale), 1);
    top = LLVMBuildFMul(e->builder, top, floats_of(e, terms, 1), "");
    top = LLVMBuildFAdd(e->builder, top, largest_mask, "");
    Ssa gap = LLVMBuildFSub(e->builder, top, least_base(a, bases), "");
    return LLVMBuildOr(e->builder, compare_with(e, top, LLVMRealOEQ, -INFINITY),
                       compare_with(e, gap, LLVMRealOLT, NEGLIGIBLE), "");
}

Branch unless_hidden(const AttentionEmitter *a, Ssa bases, Ssa query_magnitude) {
    Emitter *e = a->e;
    Ssa is_needed = always(e);
    if (!a->mask_rows)
        return branch_begin(e, is_needed, NOTHING_CARRIED);
    Range places = is_same_for_all_queries(a) ? range_to(e, 1) : padded_queries(a);
    Ssa largest = read_mask(a, places);
    Branch low = branch_begin(e, compare_with(e, largest, LLVMRealOLT, NEGLIGIBLE),
                              (Carried){&is_needed, 1});
    is_needed = LLVMBuildNot(e->builder, has_no_weight(a, largest, bases, query_magnitude), "");
    branch_end(e, &low);
    Branch needed = branch_begin(e, is_needed, NOTHING_CARRIED);
    if (!is_same_for_all_queries(a))
        transpose_floats(a, a->mask_columns, a->column_pitch, a->mask_rows, a->key_block,
                         places.end, range_length(e, a->keys));
    return needed;
}

Score masked_score(const AttentionEmitter *a, Ssa dot, Ssa mask) {
    Emitter *e = a->e;
    Score score = {
        LLVMBuildFMul(e->builder, dot, floats_of(e, a->attention.scale, lanes_of(dot)), ""), NULL};
    if (mask)
        score.value = LLVMBuildFAdd(e->builder, score.value, mask, "");
    if (mask && a->attention.fill) {
        score.is_replaced = compare_with(e, mask, LLVMRealOEQ, a->attention.fill);
        score.value = emit_select(e, score.is_replaced, mask, score.value);
    }
    return score;
}

static Ssa panel_mask(const AttentionEmitter *a, Ssa place, Ssa key) {
    Emitter *e = a->e;
    if (is_same_for_all_queries(a))
        return splat(e, load_floats(e, floats_after(e, a->mask_rows, key, 1), 1), a->panel);
    Ssa row = floats_after(e, a->mask_columns, key, a->column_pitch);
    return load_floats(e, floats_after(e, row, place, 1), a->panel);
}

Score panel_score(const AttentionEmitter *a, Ssa dot, Ssa place, Ssa key) {
    Emitter *e = a->e;
    Score score = masked_score(a, dot, a->mask_rows ? panel_mask(a, place, key) : NULL);
    if (!skips_later_keys(a))
        return score;
    Ssa ahead =
        index_subtract(e, index_add(e, a->keys.begin, key), index_add(e, a->queries.begin, place));
    score.is_replaced = index_less(e, counting_from(e, DT_I32, index_constant(e, 0), a->panel),
                                   splat(e, emit_cast(e, DT_I32, DT_I64, ahead), a->panel));
    score.value = emit_select(e, score.is_replaced, floats_of(e, -INFINITY, a->panel), score.value);
    return score;
}

static Ssa with_bits(Emitter *e, LLVMOpcode opcode, Ssa x, int64_t bits) {
    return LLVMBuildBinOp(e->builder, opcode, x, integer_constant(LLVMTypeOf(x), bits), "");
}

static Ssa half_of(Emitter *e, Ssa x, int shift) {
    return emit_cast(e, DT_I32, DT_I64, with_bits(e, LLVMLShr, x, shift));
}

Noise panel_noise(const AttentionEmitter *a, Ssa place) {
    Emitter *e = a->e;
    if (!has_role(a, ATTENTION_NOISE))
        return (Noise){0};
    Ssa head = index_add(e, index_times(e, a->batch, a->heads), a->head);
    Ssa query =
        index_add(e, index_times(e, head, a->query_count), index_add(e, a->queries.begin, place));
    Ssa elements = LLVMBuildMul(e->builder, counting_from(e, DT_I64, query, a->panel),
                                splat(e, index_dim(e, a->key_count), a->panel), "");
    elements = LLVMBuildAdd(e->builder, elements, splat(e, a->keys.begin, a->panel), "");
    Ssa key =
        splat(e, load_run(e, DT_I64, role_row(a, ATTENTION_NOISE, NULL), SINGLE_RUN), a->panel);
    return (Noise){LLVMBuildAdd(e->builder, half_of(e, elements, 0), half_of(e, key, 0), ""),
                   LLVMBuildAdd(e->builder, half_of(e, elements, 32), half_of(e, key, 32), "")};
}

static Ssa fold_down(Emitter *e, Ssa x, int shift) {
    return LLVMBuildXor(e->builder, x, with_bits(e, LLVMLShr, x, shift), "");
}

/* The numbers that passes/decompose/random.c gives the plain form. */
Ssa dropout_factors(const AttentionEmitter *a, Noise noise, Ssa key) {
    Emitter *e = a->e;
    if (!noise.low)
        return NULL;
    Ssa step = splat(e, emit_cast(e, DT_I32, DT_I64, key), a->panel);
    Ssa x = LLVMBuildAdd(e->builder, noise.low, step, "");
    x = with_bits(e, LLVMMul, fold_down(e, x, 16), 0x85ebca6b);
    x = with_bits(e, LLVMMul, LLVMBuildAdd(e->builder, fold_down(e, x, 13), noise.high, ""),
                  0xc2b2ae35);
    x = with_bits(e, LLVMLShr, with_bits(e, LLVMMul, fold_down(e, x, 16), 0x9e3779b1), 8);
    double dropout = a->attention.dropout;
    Ssa least_kept = integer_constant(LLVMTypeOf(x), (int64_t)ceil(ldexp((float)dropout, 24)));
    return emit_select(e, index_less(e, x, least_kept), floats_of(e, 0, a->panel),
                       floats_of(e, 1 / (1 - dropout), a->panel));
}

Ssa larger_score(Emitter *e, Ssa so_far, Ssa x) {
    return emit_select(e, LLVMBuildFCmp(e->builder, LLVMRealOGT, x, so_far, ""), x, so_far);
}

Ssa base_of(Emitter *e, Ssa largest) {
    return emit_select(e, compare_with(e, largest, LLVMRealOEQ, -INFINITY),
                       floats_of(e, 0, lanes_of(largest)), largest);
}

Ssa weight_of(Emitter *e, Ssa score, Ssa base) {
    return emit_exp_of_negative(e, LLVMBuildFSub(e->builder, score, base, ""));
}

/* For a query that sees no key, the infinity makes the NaN that a softmax gives. */
Ssa inverse_of_total(const AttentionEmitter *a, Ssa total) {
    Emitter *e = a->e;
    Ssa inverse = LLVMBuildFDiv(e->builder, floats_of(e, 1, lanes_of(total)), total, "");
    Ssa gives_zeros = compare_with(e, total, LLVMRealOEQ, 0);
    if (a->attention.is_spelled_out)
        gives_zeros =
            splat(e, index_compare(e, LLVMIntEQ, index_dim(e, a->key_count), 0), lanes_of(total));
    return emit_select(e, gives_zeros, floats_of(e, 0, lanes_of(total)), inverse);
}
