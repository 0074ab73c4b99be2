/*
 * Attention's output, by an online softmax. A query's sums are kept relative to its largest score
 * so far, and fade when a larger one comes:
 *
 *   scores 1, 3    largest 3    total = e^-2 + 1
 *   scores 4, 2    largest 4    total = (e^-2 + 1) e^-1 + 1 + e^-2
 */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/attention.h"

#include <math.h>

/* Addresses in scratch. */
typedef struct {
    Ssa rows, queries, sums, scores;
    Ssa keys, values;
    Ssa largest, totals; /* for each query */
} Forward;

/* Turns a panel's dot products into scores. */
static Ssa largest_score(const AttentionEmitter *a, Ssa scores, Ssa place, Ssa keys, Ssa largest) {
    Emitter *e = a->e;
    Loop key = loop_begin(e, up_to(e, keys), 1, (Carried){&largest, 1});
    Ssa address = floats_after(e, scores, key.index, a->column_pitch);
    Ssa score = panel_score(a, load_floats(e, address, a->panel), place, key.index).value;
    store_floats(e, address, score);
    largest = larger_score(e, largest, score);
    loop_end(e, &key);
    return largest;
}

/* Turns the scores into weights. The total is from before dropout. */
static Ssa total_weight(const AttentionEmitter *a, Ssa scores, Ssa place, Ssa keys, Ssa base) {
    Emitter *e = a->e;
    Noise noise = panel_noise(a, place);
    Ssa total = floats_of(e, 0, a->panel);
    Loop key = loop_begin(e, up_to(e, keys), 1, (Carried){&total, 1});
    Ssa address = floats_after(e, scores, key.index, a->column_pitch);
    Ssa weight = weight_of(e, load_floats(e, address, a->panel), base);
    total = LLVMBuildFAdd(e->builder, total, weight, "");
    Ssa factors = dropout_factors(a, noise, key.index);
    store_floats(e, address, factors ? LLVMBuildFMul(e->builder, weight, factors, "") : weight);
    loop_end(e, &key);
    return total;
}

static void attend_panel(const AttentionEmitter *a, const Forward *f, Ssa place, Ssa keys) {
    Emitter *e = a->e;
    Ssa sums = floats_after(e, f->sums, place, 1), totals = floats_after(e, f->totals, place, 1);
    Ssa kept = floats_after(e, f->largest, place, 1);
    dot_panel(a, f->keys, floats_after(e, f->queries, place, 1), f->scores, keys);
    Ssa before = load_floats(e, kept, a->panel);
    Ssa largest = largest_score(a, f->scores, place, keys, before), base = base_of(e, largest);
    store_floats(e, kept, largest);
    Ssa added = total_weight(a, f->scores, place, keys, base);

    Ssa fade = weight_of(e, before, base), total = load_floats(e, totals, a->panel);
    Ssa faded = LLVMBuildFMul(e->builder, total, fade, "");
    store_floats(e, totals, LLVMBuildFAdd(e->builder, faded, added, ""));
    Ssa changes = LLVMBuildFCmp(e->builder, LLVMRealUNE, faded, total, "");
    Branch fades = branch_begin(e, any_lane(e, changes), NOTHING_CARRIED);
    scale_panel(a, sums, fade);
    branch_end(e, &fades);
    add_weighted_rows(a, f->values, f->scores, sums, keys);
}

static void attend_keys(const AttentionEmitter *a, const Forward *f) {
    Emitter *e = a->e;
    copy_keys(a, ATTENTION_KEYS, f->keys);
    copy_keys(a, ATTENTION_VALUES, f->values);
    Ssa keys;
    Walk place = panels_begin(a, &keys);
    attend_panel(a, f, place.index, keys);
    panels_end(e, &place);
}

/* The two stay apart: beside a mask of -1e9, a logarithm of the total would be lost. */
static void store_statistics(const AttentionEmitter *a, const Forward *f) {
    Emitter *e = a->e;
    Ssa sources[] = {f->largest, f->totals};
    Loop place = loop_begin(e, up_to(e, range_length(e, a->queries)), 1, NOTHING_CARRIED);
    for (int i = 0; i < COUNT_OF(sources); i++)
        store_floats(e, statistic_of(a, ATTENTION_SECOND_RESULT, i, place.index),
                     load_floats(e, floats_after(e, sources[i], place.index, 1), 1));
    loop_end(e, &place);
}

static void finish_block(const AttentionEmitter *a, const Forward *f) {
    Emitter *e = a->e;
    Loop place = loop_begin(e, padded_queries(a), a->panel, NOTHING_CARRIED);
    Ssa largest = floats_after(e, f->largest, place.index, 1);
    Ssa totals = floats_after(e, f->totals, place.index, 1);
    Ssa inverse = inverse_of_total(a, load_floats(e, totals, a->panel));
    store_floats(e, largest, base_of(e, load_floats(e, largest, a->panel)));
    store_floats(e, totals, inverse);
    scale_panel(a, floats_after(e, f->sums, place.index, 1), inverse);
    loop_end(e, &place);
    store_queries(a, ATTENTION_RESULT, f->sums, f->rows);
    if (has_role(a, ATTENTION_SECOND_RESULT))
        store_statistics(a, f);
}

static void attend_block(AttentionEmitter *a, const Forward *f) {
    Emitter *e = a->e;
    copy_queries(a, ATTENTION_QUERIES, f->rows, f->queries);
    clear_columns(a, f->sums);
    for (int64_t place = 0; place < a->query_block; place += a->panel) {
        store_floats(e, element_after(e, DT_F32, f->largest, place),
                     floats_of(e, -INFINITY, a->panel));
        store_floats(e, element_after(e, DT_F32, f->totals, place), floats_of(e, 0, a->panel));
    }
    Ssa magnitude = a->mask_rows ? largest_magnitude(a, ATTENTION_QUERIES, a->queries, NULL) : NULL;
    Range seen = keys_seen(a, range_to(e, a->key_count), a->queries.end);
    Walk keys = walk_begin(e, seen, a->key_block, NOTHING_CARRIED);
    a->keys = block_at(e, seen, keys.index, a->key_block);
    Branch needed = unless_hidden(a, f->largest, magnitude);
    attend_keys(a, f);
    branch_end(e, &needed);
    walk_end(e, &keys);
    finish_block(a, f);
}

/* Last, first, last but one, second: under a causal mask, neighbours add up to equal work. */
static Ssa zigzag(Emitter *e, Ssa turn, Ssa count) {
    Ssa is_early = index_compare(e, LLVMIntEQ, index_take_digit(e, &turn, index_of(e, 2)), 1);
    return emit_select(e, is_early, turn, index_subtract(e, index_plus(e, count, -1), turn));
}

void emit_attention_forward(AttentionEmitter *a) {
    Emitter *e = a->e;
    Forward f;
    f.rows = reserve_rows(a, a->query_block);
    f.queries = reserve_columns(a, a->row_pitch);
    f.sums = reserve_columns(a, a->row_pitch);
    f.scores = reserve_columns(a, a->key_block);
    f.keys = reserve_rows(a, a->key_block);
    f.values = reserve_rows(a, a->key_block);
    f.largest = reserve_floats(a, a->query_block);
    f.totals = reserve_floats(a, a->query_block);

    /* No query's result depends on its block, so more threads may have smaller ones. */
    Ssa heads = index_dim(e, dim_mul(a->batch_count, a->heads));
    Ssa blocks = index_min(e, index_divide_up(e, a->wanted_units, heads),
                           index_dim(e, dim_ceil_div(a->query_count, a->panel)));
    blocks = index_max(e, blocks, index_dim(e, dim_ceil_div(a->query_count, a->query_block)));
    Ssa units = index_multiply(e, blocks, heads);
    Walk unit = walk_units(a, units);
    a->batch = unit.index;
    Ssa block = zigzag(e, index_take_digit(e, &a->batch, blocks), blocks);
    a->head = index_take_digit(e, &a->batch, index_of(e, a->heads));
    a->queries = share_of(e, block, blocks, index_dim(e, a->query_count), a->panel);
    attend_block(a, &f);
    walk_end(e, &unit);
}
