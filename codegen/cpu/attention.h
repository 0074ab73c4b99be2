/*
 * Flash attention on the CPU, after Dao et al., "FlashAttention" (2022). A block of queries meets
 * the keys a block at a time, and both are first copied to the task's scratch, in two layouts:
 *
 *   rows      [query or key][head size]        as the operands lie
 *   columns   [head size or key][query]        transposed
 *
 * Vectors run along the queries, so the softmax needs no sum across lanes, and keys and values are
 * the tiles' broadcast operand, which needs no transpose. A panel is the queries of one tile. The
 * last panel is filled up with copies of the last query.
 */
#pragma once

#include "codegen/cpu/kernels.h"
#include "codegen/cpu/vector.h"

typedef struct {
    Emitter *e;
    const Kernel *kernel;
    const KernelFrame *frame;
    Attention attention;
    Dim batch_count, query_count, key_count;
    int64_t heads, group, head_size; /* `group` heads of queries share one of keys */
    int lanes, panel, tile_rows;
    int64_t query_block, key_block;  /* at most */
    int64_t row_pitch, column_pitch; /* of the two layouts */
    int64_t scratch_floats;
    Ssa mask_rows, mask_columns; /* the block's mask as numbers to add; NULL if there is none */
    Ssa tasks, wanted_units;     /* of this launch; the latter would keep all threads busy */
    /* Where the walk stands. */
    Ssa batch, head;
    Range queries, keys;
} AttentionEmitter;

/* A loop whose range may be empty. */
typedef struct {
    Ssa index;
    Branch branch;
    Loop loop;
} Walk;

/* attention.c */
bool has_role(const AttentionEmitter *a, AttentionRole role);
/* Of a row in the batch and the head that are under way. */
Ssa role_row(const AttentionEmitter *a, AttentionRole role, Ssa row);
/* Of the query at this place of the block. */
Ssa statistic_of(const AttentionEmitter *a, AttentionRole role, int kind, Ssa place);
/* Begins the loop over this task's share of the units. Each is a number, with digits to take. */
Walk walk_units(const AttentionEmitter *a, Ssa units);
Ssa reserve_floats(AttentionEmitter *a, int64_t count);
Ssa reserve_rows(AttentionEmitter *a, int64_t count);
Ssa reserve_columns(AttentionEmitter *a, int64_t count);

/* attention_forward.c, attention_backward.c and attention_rows.c: this task's share of the work. */
void emit_attention_forward(AttentionEmitter *a);
void emit_attention_backward(AttentionEmitter *a);
void emit_attention_by_rows(AttentionEmitter *a);

/* attention_blocks.c */

Walk walk_begin(Emitter *e, Range range, int64_t step, Carried carried);
void walk_end(Emitter *e, const Walk *walk);
/* The part of `whole` from `begin` on, of at most `most`. */
Range block_at(Emitter *e, Range whole, Ssa begin, int64_t most);
Ssa range_length(Emitter *e, Range range);
Range up_to(Emitter *e, Ssa end);
/* Of the block's queries, in whole panels. */
Range padded_queries(const AttentionEmitter *a);
/* The query that stands at this place of the block. */
Ssa query_at(const AttentionEmitter *a, Ssa place);

Ssa floats_after(Emitter *e, Ssa base, Ssa count, int64_t stride);
Ssa load_floats(Emitter *e, Ssa address, int lanes);
void store_floats(Emitter *e, Ssa address, Ssa value);
Ssa floats_of(Emitter *e, double number, int lanes);
Ssa splat(Emitter *e, Ssa scalar, int lanes);
/* `first`, `first + 1` and so on, as integers of this type. */
Ssa counting_from(Emitter *e, DType dtype, Ssa first, int lanes);
Ssa fold_lanes(Emitter *e, Fold fold, DType dtype, Ssa vector);

/* The vector of a row that begins at this element. */
Run head_run(const AttentionEmitter *a, int64_t first);
void copy_keys(const AttentionEmitter *a, AttentionRole role, Ssa rows);
void copy_queries(const AttentionEmitter *a, AttentionRole role, Ssa rows, Ssa columns);
/* `rows` is overwritten on the way. */
void store_queries(const AttentionEmitter *a, AttentionRole role, Ssa columns, Ssa rows);
/* Reads and writes whole vectors, past both counts. */
void transpose_floats(const AttentionEmitter *a, Ssa to, int64_t to_pitch, Ssa from,
                      int64_t from_pitch, Ssa from_rows, Ssa from_columns);
void clear_columns(const AttentionEmitter *a, Ssa columns);
void scale_panel(const AttentionEmitter *a, Ssa panel, Ssa factors);

/* One call of the microkernel. An extent of 0 takes `depth`. */
typedef struct {
    int64_t rows, columns, extent;
    int64_t left_pitch, left_step, sums_pitch;
    Dim right_step;
    bool adds; /* to what the sums hold */
} Product;

void multiply_tile(Emitter *e, Product product, Ssa left, Ssa right, Ssa sums, Ssa depth);
/* dots[key][query] = rows[key] . panel[..][query], for `keys` rounded up to whole tiles. */
void dot_panel(const AttentionEmitter *a, Ssa rows, Ssa panel, Ssa dots, Ssa keys);
/* sums[i][query] += rows[key][i] * weights[key][query], over the keys. */
void add_weighted_rows(const AttentionEmitter *a, Ssa rows, Ssa weights, Ssa sums, Ssa keys);

/* attention_scores.c */

/* Whether the keys after a query are left out, as if they were not there. */
bool skips_later_keys(const AttentionEmitter *a);
/* Those of `keys` that the queries before `query_end` may see. */
Range keys_seen(const AttentionEmitter *a, Range keys, Ssa query_end);
/* Loops over the panels that see any of the block's keys. `keys` gets how many each may see. */
Walk panels_begin(const AttentionEmitter *a, Ssa *keys);
void panels_end(Emitter *e, const Walk *panels);
bool has_mask(const AttentionEmitter *a);
/* Fills `mask_rows` for so many places of the block. Gives its largest number. */
Ssa read_mask(const AttentionEmitter *a, Range places);
/* The largest absolute value in these rows of an operand, or `so_far`, which may be NULL. */
Ssa largest_magnitude(const AttentionEmitter *a, AttentionRole role, Range rows, Ssa so_far);
/*
 * Prepares the block's mask, and begins a branch that is skipped if no key gets any weight. `bases`
 * has the score that each query's weights are relative to, at the least.
 */
Branch unless_hidden(const AttentionEmitter *a, Ssa bases, Ssa query_magnitude);

typedef struct {
    Ssa value;
    Ssa is_replaced; /* it does not follow from the dot product; NULL if it always does */
} Score;

/* `mask` is from `mask_rows`, or NULL. */
Score masked_score(const AttentionEmitter *a, Ssa dot, Ssa mask);
/* For the panel at this place of the block, and this key of the block. */
Score panel_score(const AttentionEmitter *a, Ssa dot, Ssa place, Ssa key);

/* What dropout's hash takes from the queries of a panel. */
typedef struct {
    Ssa low, high;
} Noise;

Noise panel_noise(const AttentionEmitter *a, Ssa place);
/* 0 or 1 / (1 - p) for each query, at this key of the block. NULL with no dropout. */
Ssa dropout_factors(const AttentionEmitter *a, Noise noise, Ssa key);

/* The larger number; a NaN in `x` is passed over. */
Ssa larger_score(Emitter *e, Ssa so_far, Ssa x);
/* The largest score so far, or 0 while that is -inf. */
Ssa base_of(Emitter *e, Ssa largest);
Ssa weight_of(Emitter *e, Ssa score, Ssa base);
Ssa inverse_of_total(const AttentionEmitter *a, Ssa total);
