/*
 * Attention for a few queries, which would leave a panel nearly empty: a step of generation. Each
 * query goes by itself, and reads the keys and values where they lie. Vectors run along the head
 * for the products, and along the keys for the softmax.
 */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/attention.h"
#include "codegen/cpu/tile.h"

#include <math.h>

/* Lane i of the result is the sum of `vectors[i]`, which are as many as the lanes. */
static Ssa sum_each(Emitter *e, Ssa *vectors, int lanes) {
    for (int step = 1; step < lanes; step *= 2) {
        int own[MAX_LANES], other[MAX_LANES];
        for (int i = 0; i < lanes; i++) {
            own[i] = i & step ? i + lanes : i;
            other[i] = own[i] ^ step;
        }
        for (int i = 0; i < lanes / step; i += 2) {
            Ssa first = shuffle(e, vectors[i], vectors[i + 1], own, lanes);
            Ssa second = shuffle(e, vectors[i], vectors[i + 1], other, lanes);
            vectors[i / 2] = LLVMBuildFAdd(e->builder, first, second, "");
        }
    }
    return vectors[0];
}

/* With zeros past the row's end. */
static Ssa load_part(const AttentionEmitter *a, Ssa row, int64_t first) {
    Run run = head_run(a, first);
    int picks[MAX_LANES];
    for (int i = 0; i < a->lanes; i++)
        picks[i] = i < run.count ? i : a->lanes;
    return shuffle(a->e, load_run(a->e, DT_F32, element_after(a->e, DT_F32, row, first), run), NULL,
                   picks, a->lanes);
}

/* Of the query with a vector's worth of keys. The block's last key stands in for those past it. */
static Ssa dot_keys(const AttentionEmitter *a, Ssa first_key) {
    Emitter *e = a->e;
    Ssa query = role_row(a, ATTENTION_QUERIES, a->queries.begin), dots[MAX_LANES] = {0};
    Ssa last = index_plus(e, a->keys.end, -1);
    for (int lane = 0; lane < a->lanes; lane++) {
        Ssa key = role_row(a, ATTENTION_KEYS, index_min(e, index_plus(e, first_key, lane), last));
        dots[lane] = floats_of(e, 0, a->lanes);
        for (int64_t i = 0; i < a->head_size; i += a->lanes)
            dots[lane] = multiply_add(e, load_part(a, query, i), load_part(a, key, i), dots[lane]);
    }
    return sum_each(e, dots, a->lanes);
}

static Ssa largest_score(const AttentionEmitter *a, Ssa scores, Ssa before) {
    Emitter *e = a->e;
    Ssa count = range_length(e, a->keys), largest = before;
    Ssa end = splat(e, emit_cast(e, DT_I32, DT_I64, count), a->lanes);
    if (a->mask_rows)
        read_mask(a, range_to(e, 1));
    Loop key = loop_begin(e, up_to(e, count), a->lanes, (Carried){&largest, 1});
    Ssa mask =
        a->mask_rows ? load_floats(e, floats_after(e, a->mask_rows, key.index, 1), a->lanes) : NULL;
    Ssa score = masked_score(a, dot_keys(a, index_add(e, a->keys.begin, key.index)), mask).value;
    score = emit_select(e, index_less(e, counting_from(e, DT_I32, key.index, a->lanes), end), score,
                        floats_of(e, -INFINITY, a->lanes));
    store_floats(e, floats_after(e, scores, key.index, 1), score);
    largest = larger_score(e, largest, score);
    loop_end(e, &key);
    return splat(e, fold_lanes(e, FOLD_MAX, DT_F32, largest), a->lanes);
}

/* Each lane has the total of its own keys. */
static Ssa total_weight(const AttentionEmitter *a, Ssa scores, Ssa base) {
    Emitter *e = a->e;
    Ssa total = floats_of(e, 0, a->lanes);
    Loop key = loop_begin(e, up_to(e, range_length(e, a->keys)), a->lanes, (Carried){&total, 1});
    Ssa address = floats_after(e, scores, key.index, 1);
    Ssa weight = weight_of(e, load_floats(e, address, a->lanes), base);
    store_floats(e, address, weight);
    total = LLVMBuildFAdd(e->builder, total, weight, "");
    loop_end(e, &key);
    return total;
}

static void add_values(const AttentionEmitter *a, Ssa weights, Ssa sums) {
    Emitter *e = a->e;
    Ssa values = role_row(a, ATTENTION_VALUES, a->keys.begin);
    int64_t most = (int64_t)MAX_TILE_VECTORS * a->lanes;
    for (int64_t i = 0; i < a->head_size; i += most) {
        Product product = {.rows = 1,
                           .columns = MIN(most, a->head_size - i),
                           .left_step = 1,
                           .right_step =
                               a->kernel->attention->roles[ATTENTION_VALUES].view.strides[2],
                           .adds = true};
        multiply_tile(e, product, weights, element_after(e, DT_F32, values, i),
                      element_after(e, DT_F32, sums, i), range_length(e, a->keys));
    }
}

/* Without a factor, it clears the row. */
static void scale_row(const AttentionEmitter *a, Ssa row, Ssa factor) {
    Emitter *e = a->e;
    for (int64_t i = 0; i < a->head_size; i += a->lanes) {
        Ssa address = element_after(e, DT_F32, row, i), scaled = floats_of(e, 0, a->lanes);
        if (factor)
            scaled =
                LLVMBuildFMul(e->builder, load_run(e, DT_F32, address, head_run(a, i)), factor, "");
        store_run(e, DT_F32, address, head_run(a, i), scaled);
    }
}

static void attend_query(AttentionEmitter *a, Ssa scores) {
    enum { LARGEST, TOTAL };
    Emitter *e = a->e;
    Ssa sums = role_row(a, ATTENTION_RESULT, a->queries.begin);
    scale_row(a, sums, NULL);
    Ssa so_far[] = {floats_of(e, -INFINITY, a->lanes), floats_of(e, 0, a->lanes)};
    Range seen = keys_seen(a, range_to(e, a->key_count), a->queries.end);
    Walk keys = walk_begin(e, seen, a->key_block, (Carried){so_far, COUNT_OF(so_far)});
    a->keys = block_at(e, seen, keys.index, a->key_block);
    Ssa largest = largest_score(a, scores, so_far[LARGEST]), base = base_of(e, largest);
    Ssa fade = weight_of(e, so_far[LARGEST], base);
    so_far[TOTAL] = multiply_add(e, so_far[TOTAL], fade, total_weight(a, scores, base));
    so_far[LARGEST] = largest;
    scale_row(a, sums, fade);
    add_values(a, scores, sums);
    walk_end(e, &keys);
    Ssa inverse = inverse_of_total(a, fold_lanes(e, FOLD_SUM, DT_F32, so_far[TOTAL]));
    scale_row(a, sums, splat(e, inverse, a->lanes));
}

void emit_attention_by_rows(AttentionEmitter *a) {
    Emitter *e = a->e;
    Ssa scores = reserve_floats(a, a->key_block);
    Ssa units = index_dim(e, dim_mul(dim_mul(a->batch_count, a->heads), a->query_count));
    Walk unit = walk_units(a, units);
    a->batch = unit.index;
    Ssa query = index_take_digit(e, &a->batch, index_dim(e, a->query_count));
    a->head = index_take_digit(e, &a->batch, index_of(e, a->heads));
    a->queries = (Range){query, index_plus(e, query, 1)};
    attend_query(a, scores);
    walk_end(e, &unit);
}
