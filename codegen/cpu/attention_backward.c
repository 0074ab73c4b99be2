/*
 * Attention's gradients. Each block works its weights p out again, from forward's statistics. With
 * g the output's gradient, a score's gradient is p (g . value - g . output).
 *
 * A task that takes a whole head needs five matmuls. Where the heads are too few for the threads,
 * some tasks take the gradient of a range of queries, in three, and others those of a range of keys
 * and values, in four. Each sum takes its terms in the same order either way, so the bits are
 * equal.
 */
#include "codegen/cpu/attention.h"

typedef struct {
    /* Addresses in scratch. */
    Ssa query_rows, queries, grad_rows, grads, rows, sums;
    Ssa keys, values, key_sums;
    Ssa weights, score_grads;
    Ssa bases, inverses, dots; /* for each query */
    /* Of the unit. */
    Range own_queries, own_keys;
    Ssa gives_queries, gives_keys;
} Backward;

/* In the order of a tile's sum, so that it cancels with `g . value` where one key has all weight.
 */
static void dot_with_output(const AttentionEmitter *a, const Backward *b) {
    Emitter *e = a->e;
    copy_queries(a, ATTENTION_EARLIER, b->rows, b->sums);
    Loop place = loop_begin(e, padded_queries(a), a->panel, NOTHING_CARRIED);
    Ssa dot = floats_of(e, 0, a->panel);
    Loop row = loop_begin(e, range_to(e, a->head_size), 1, (Carried){&dot, 1});
    Ssa at = index_add(e, index_times(e, row.index, a->column_pitch), place.index);
    Ssa output = load_floats(e, floats_after(e, b->sums, at, 1), a->panel);
    dot = multiply_add(e, output, load_floats(e, floats_after(e, b->grads, at, 1), a->panel), dot);
    loop_end(e, &row);
    store_floats(e, floats_after(e, b->dots, place.index, 1), dot);
    loop_end(e, &place);
}

static void start_block(const AttentionEmitter *a, const Backward *b) {
    Emitter *e = a->e;
    copy_queries(a, ATTENTION_QUERIES, b->query_rows, b->queries);
    copy_queries(a, ATTENTION_OUTPUT_GRAD, b->grad_rows, b->grads);
    dot_with_output(a, b);
    clear_columns(a, b->sums);
    Ssa targets[] = {b->bases, b->inverses};
    Loop place = loop_begin(e, padded_queries(a), 1, NOTHING_CARRIED);
    for (int i = 0; i < COUNT_OF(targets); i++)
        store_floats(e, floats_after(e, targets[i], place.index, 1),
                     load_floats(e, statistic_of(a, ATTENTION_STATISTICS, i, place.index), 1));
    loop_end(e, &place);
}

/* Turns the two kinds of dot products into the weights and the gradients of the first kind. */
static void differentiate_scores(const AttentionEmitter *a, const Backward *b, Ssa place,
                                 Ssa keys) {
    Emitter *e = a->e;
    LLVMBuilderRef builder = e->builder;
    Ssa base = load_floats(e, floats_after(e, b->bases, place, 1), a->panel);
    Ssa inverse = load_floats(e, floats_after(e, b->inverses, place, 1), a->panel);
    Ssa dot = load_floats(e, floats_after(e, b->dots, place, 1), a->panel);
    Noise noise = panel_noise(a, place);
    Ssa tiled = index_times(e, index_divide_up(e, keys, index_of(e, a->tile_rows)), a->tile_rows);
    Loop key = loop_begin(e, up_to(e, tiled), 1, NOTHING_CARRIED);
    Ssa at = index_add(e, index_times(e, key.index, a->column_pitch), place);
    Ssa weights = floats_after(e, b->weights, at, 1),
        grads = floats_after(e, b->score_grads, at, 1);
    Score score = panel_score(a, load_floats(e, weights, a->panel), place, key.index);
    Ssa weight = LLVMBuildFMul(builder, weight_of(e, score.value, base), inverse, "");
    Ssa grad = load_floats(e, grads, a->panel), factors = dropout_factors(a, noise, key.index);
    grad =
        LLVMBuildFSub(builder, factors ? LLVMBuildFMul(builder, grad, factors, "") : grad, dot, "");
    grad = LLVMBuildFMul(builder, grad, floats_of(e, a->attention.scale, a->panel), "");
    grad = LLVMBuildFMul(builder, grad, weight, "");
    if (score.is_replaced)
        grad = emit_select(e, score.is_replaced, floats_of(e, 0, a->panel), grad);
    store_floats(e, grads, grad);
    store_floats(e, weights, factors ? LLVMBuildFMul(builder, weight, factors, "") : weight);
    loop_end(e, &key);
}

static void differentiate_panel(const AttentionEmitter *a, const Backward *b, Ssa place, Ssa keys) {
    Emitter *e = a->e;
    Ssa score_grads = floats_after(e, b->score_grads, place, 1);
    dot_panel(a, b->keys, floats_after(e, b->queries, place, 1),
              floats_after(e, b->weights, place, 1), keys);
    dot_panel(a, b->values, floats_after(e, b->grads, place, 1), score_grads, keys);
    differentiate_scores(a, b, place, keys);
    Branch branch = branch_begin(e, b->gives_queries, NOTHING_CARRIED);
    add_weighted_rows(a, b->keys, score_grads, floats_after(e, b->sums, place, 1), keys);
    branch_end(e, &branch);
}

/* Adds `from` to a row of a result, or clears the row if that is NULL. */
static void add_to_row(const AttentionEmitter *a, Ssa row, Ssa from) {
    Emitter *e = a->e;
    for (int64_t i = 0; i < a->head_size; i += a->lanes) {
        Ssa address = element_after(e, DT_F32, row, i), sum = floats_of(e, 0, a->lanes);
        if (from) {
            Ssa added = load_floats(e, element_after(e, DT_F32, from, i), a->lanes);
            sum =
                LLVMBuildFAdd(e->builder, load_run(e, DT_F32, address, head_run(a, i)), added, "");
        }
        store_run(e, DT_F32, address, head_run(a, i), sum);
    }
}

/* result[key] += weights[key][query] * rows[query], over the queries that have worked on the key.
 */
static void add_to_keys(const AttentionEmitter *a, const Backward *b, AttentionRole role,
                        Ssa weights, Ssa rows) {
    Emitter *e = a->e;
    Loop strip = loop_begin(e, a->keys, a->tile_rows, NOTHING_CARRIED);
    Ssa first =
        skips_later_keys(a) ? index_max(e, strip.index, a->queries.begin) : a->queries.begin;
    Ssa place = index_subtract(e, first, a->queries.begin);
    Ssa left = floats_after(e, floats_after(e, weights, place, 1),
                            index_subtract(e, strip.index, a->keys.begin), a->column_pitch);
    Ssa right = floats_after(e, rows, place, a->row_pitch);
    for (int64_t i = 0; i < a->row_pitch; i += a->panel) {
        Product product = {.rows = a->tile_rows,
                           .columns = MIN(a->panel, a->row_pitch - i),
                           .left_pitch = a->column_pitch,
                           .left_step = 1,
                           .sums_pitch = a->row_pitch,
                           .right_step = DIM(a->row_pitch)};
        multiply_tile(e, product, left, element_after(e, DT_F32, right, i),
                      element_after(e, DT_F32, b->key_sums, i),
                      index_subtract(e, a->queries.end, first));
    }
    Loop key = loop_begin(e, block_at(e, a->keys, strip.index, a->tile_rows), 1, NOTHING_CARRIED);
    add_to_row(
        a, role_row(a, role, key.index),
        floats_after(e, b->key_sums, index_subtract(e, key.index, strip.index), a->row_pitch));
    loop_end(e, &key);
    loop_end(e, &strip);
}

static void differentiate_keys(const AttentionEmitter *a, const Backward *b) {
    Emitter *e = a->e;
    copy_keys(a, ATTENTION_KEYS, b->keys);
    copy_keys(a, ATTENTION_VALUES, b->values);
    Ssa keys;
    Walk place = panels_begin(a, &keys);
    differentiate_panel(a, b, place.index, keys);
    panels_end(e, &place);
    if (!has_role(a, ATTENTION_SECOND_RESULT))
        return;
    Branch branch = branch_begin(e, b->gives_keys, NOTHING_CARRIED);
    add_to_keys(a, b, ATTENTION_THIRD_RESULT, b->weights, b->grad_rows);
    add_to_keys(a, b, ATTENTION_SECOND_RESULT, b->score_grads, b->query_rows);
    branch_end(e, &branch);
}

static void differentiate_block(AttentionEmitter *a, const Backward *b, Range seen) {
    static const AttentionRole by_query[] = {ATTENTION_QUERIES, ATTENTION_OUTPUT_GRAD,
                                             ATTENTION_EARLIER};
    Emitter *e = a->e;
    start_block(a, b);
    Ssa magnitude = NULL;
    for (int i = 0; a->mask_rows && i < COUNT_OF(by_query); i++)
        magnitude = largest_magnitude(a, by_query[i], a->queries, magnitude);
    Walk keys = walk_begin(e, seen, a->key_block, NOTHING_CARRIED);
    a->keys = block_at(e, seen, keys.index, a->key_block);
    Branch needed = unless_hidden(a, b->bases, magnitude);
    differentiate_keys(a, b);
    branch_end(e, &needed);
    walk_end(e, &keys);
    if (!has_role(a, ATTENTION_RESULT))
        return;
    Branch branch = branch_begin(e, b->gives_queries, NOTHING_CARRIED);
    store_queries(a, ATTENTION_RESULT, b->sums, b->rows);
    branch_end(e, &branch);
}

static void clear_keys(const AttentionEmitter *a, const Backward *b) {
    Emitter *e = a->e;
    Branch branch = branch_begin(e, b->gives_keys, NOTHING_CARRIED);
    Walk key = walk_begin(e, b->own_keys, 1, NOTHING_CARRIED);
    add_to_row(a, role_row(a, ATTENTION_SECOND_RESULT, key.index), NULL);
    add_to_row(a, role_row(a, ATTENTION_THIRD_RESULT, key.index), NULL);
    walk_end(e, &key);
    branch_end(e, &branch);
}

static void differentiate_unit(AttentionEmitter *a, const Backward *b, Ssa key_head) {
    Emitter *e = a->e;
    a->head = index_times(e, key_head, a->group);
    if (has_role(a, ATTENTION_SECOND_RESULT))
        clear_keys(a, b);
    Loop head =
        loop_begin(e, (Range){a->head, index_plus(e, a->head, a->group)}, 1, NOTHING_CARRIED);
    a->head = head.index;
    Walk queries = walk_begin(e, b->own_queries, a->query_block, NOTHING_CARRIED);
    a->queries = block_at(e, b->own_queries, queries.index, a->query_block);
    Range seen = keys_seen(a, b->own_keys, a->queries.end);
    Ssa has_work =
        LLVMBuildOr(e->builder, b->gives_queries, index_less(e, seen.begin, seen.end), "");
    Branch branch = branch_begin(e, has_work, NOTHING_CARRIED);
    differentiate_block(a, b, seen);
    branch_end(e, &branch);
    walk_end(e, &queries);
    loop_end(e, &head);
}

/* A part of the rows, in whole blocks, if they are cut; else all. */
static Range own_rows(Emitter *e, Ssa is_cut, Ssa part, Ssa parts, Dim count, int64_t block) {
    return share_of(e, emit_select(e, is_cut, part, index_constant(e, 0)),
                    emit_select(e, is_cut, parts, index_constant(e, 1)), index_dim(e, count),
                    block);
}

static Backward reserve_scratch(AttentionEmitter *a) {
    Backward b = {0};
    b.query_rows = reserve_rows(a, a->query_block);
    b.grad_rows = reserve_rows(a, a->query_block);
    b.rows = reserve_rows(a, a->query_block);
    b.queries = reserve_columns(a, a->row_pitch);
    b.grads = reserve_columns(a, a->row_pitch);
    b.sums = reserve_columns(a, a->row_pitch);
    b.keys = reserve_rows(a, a->key_block);
    b.values = reserve_rows(a, a->key_block);
    b.key_sums = reserve_rows(a, a->tile_rows);
    b.weights = reserve_columns(a, a->key_block);
    b.score_grads = reserve_columns(a, a->key_block);
    b.bases = reserve_floats(a, a->query_block);
    b.inverses = reserve_floats(a, a->query_block);
    b.dots = reserve_floats(a, a->query_block);
    return b;
}

/* A head stays whole while each thread can have one, which `wanted_units` has twice over. */
static Ssa count_parts(const AttentionEmitter *a, Dim heads) {
    Emitter *e = a->e;
    Ssa parts = index_divide_up(e, a->wanted_units, index_dim(e, heads));
    Dim most = dim_larger(dim_ceil_div(a->query_count, a->query_block), 1);
    return emit_select(e, index_compare(e, LLVMIntSLE, parts, 2), index_of(e, 1),
                       index_min(e, parts, index_dim(e, most)));
}

/* A head has `parts` units for its queries and as many for its keys, or else one for both. */
void emit_attention_backward(AttentionEmitter *a) {
    Emitter *e = a->e;
    Backward b = reserve_scratch(a);
    int64_t key_heads = a->heads / a->group;
    bool has_queries = has_role(a, ATTENTION_RESULT),
         has_keys = has_role(a, ATTENTION_SECOND_RESULT);
    Dim heads = dim_mul(a->batch_count, key_heads);
    Ssa parts = count_parts(a, heads), is_whole = index_compare(e, LLVMIntEQ, parts, 1);
    Ssa sides = emit_select(e, is_whole, parts, index_of(e, has_queries + has_keys));
    Ssa units = index_times(e, index_multiply(e, parts, sides), heads);
    Walk unit = walk_units(a, units);
    a->batch = unit.index;
    Ssa side = index_take_digit(e, &a->batch, sides), part = index_take_digit(e, &a->batch, parts);
    Ssa key_head = index_take_digit(e, &a->batch, index_of(e, key_heads));
    b.gives_queries = index_compare(e, LLVMIntSLT, side, has_queries);
    b.gives_keys =
        LLVMBuildOr(e->builder, is_whole, LLVMBuildNot(e->builder, b.gives_queries, ""), "");
    b.own_queries = own_rows(e, b.gives_queries, part, parts, a->query_count, a->query_block);
    b.own_keys = own_rows(e, b.gives_keys, part, parts, a->key_count, a->key_block);
    differentiate_unit(a, &b, key_head);
    walk_end(e, &unit);
}
