/* Moves the blocks of attention into scratch and out of it, and multiplies them there. */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/attention.h"
#include "codegen/cpu/tile.h"

Walk walk_begin(Emitter *e, Range range, int64_t step, Carried carried) {
    Walk walk = {.branch = branch_begin(e, index_less(e, range.begin, range.end), carried)};
    walk.loop = loop_begin(e, range, step, carried);
    walk.index = walk.loop.index;
    return walk;
}

void walk_end(Emitter *e, const Walk *walk) {
    loop_end(e, &walk->loop);
    branch_end(e, &walk->branch);
}

Range block_at(Emitter *e, Range whole, Ssa begin, int64_t most) {
    return (Range){begin, index_min(e, index_plus(e, begin, most), whole.end)};
}

Ssa range_length(Emitter *e, Range range) {
    return index_subtract(e, range.end, range.begin);
}

Range up_to(Emitter *e, Ssa end) {
    return (Range){index_constant(e, 0), end};
}

Range padded_queries(const AttentionEmitter *a) {
    Emitter *e = a->e;
    Ssa panels = index_divide_up(e, range_length(e, a->queries), index_of(e, a->panel));
    return up_to(e, index_times(e, panels, a->panel));
}

Ssa query_at(const AttentionEmitter *a, Ssa place) {
    Emitter *e = a->e;
    return index_min(e, index_add(e, a->queries.begin, place), index_plus(e, a->queries.end, -1));
}

Ssa floats_after(Emitter *e, Ssa base, Ssa count, int64_t stride) {
    return element_address(e, DT_F32, base, index_times(e, count, stride));
}

Ssa load_floats(Emitter *e, Ssa address, int lanes) {
    return load_run(e, DT_F32, address, DENSE_RUN(lanes, lanes));
}

void store_floats(Emitter *e, Ssa address, Ssa value) {
    store_run(e, DT_F32, address, DENSE_RUN(lanes_of(value), lanes_of(value)), value);
}

Ssa floats_of(Emitter *e, double number, int lanes) {
    return real_constant(value_type(e, DT_F32, lanes), number);
}

Ssa splat(Emitter *e, Ssa scalar, int lanes) {
    return broadcast(e, scalar, 1, (Block){SINGLE_RUN, DENSE_RUN(lanes, lanes)});
}

Ssa counting_from(Emitter *e, DType dtype, Ssa first, int lanes) {
    Ssa steps[MAX_LANES];
    for (int i = 0; i < lanes; i++)
        steps[i] = integer_constant(value_type(e, dtype, 1), i);
    return LLVMBuildAdd(e->builder, splat(e, emit_cast(e, dtype, DT_I64, first), lanes),
                        lanes == 1 ? steps[0] : LLVMConstVector(steps, (unsigned)lanes), "");
}

Ssa fold_lanes(Emitter *e, Fold fold, DType dtype, Ssa vector) {
    for (int half = lanes_of(vector) / 2; half > 0; half /= 2)
        vector = emit_fold(e, fold, dtype, take_lanes(e, vector, 0, half),
                           take_lanes(e, vector, half, half));
    return vector;
}

Run head_run(const AttentionEmitter *a, int64_t first) {
    return DENSE_RUN(a->lanes, (int)MIN(a->lanes, a->head_size - first));
}

static void copy_row(const AttentionEmitter *a, Ssa to, Ssa from) {
    Emitter *e = a->e;
    for (int64_t i = 0; i < a->head_size; i += a->lanes)
        store_run(e, DT_F32, element_after(e, DT_F32, to, i), head_run(a, i),
                  load_run(e, DT_F32, element_after(e, DT_F32, from, i), head_run(a, i)));
}

void copy_keys(const AttentionEmitter *a, AttentionRole role, Ssa rows) {
    Emitter *e = a->e;
    Loop key = loop_begin(e, a->keys, 1, NOTHING_CARRIED);
    copy_row(a, floats_after(e, rows, index_subtract(e, key.index, a->keys.begin), a->row_pitch),
             role_row(a, role, key.index));
    loop_end(e, &key);
}

void transpose_floats(const AttentionEmitter *a, Ssa to, int64_t to_pitch, Ssa from,
                      int64_t from_pitch, Ssa from_rows, Ssa from_columns) {
    Emitter *e = a->e;
    int group = GROUP_BYTES / dtype_bytes(DT_F32);
    Block read = {DENSE_RUN(group, group), {a->lanes, a->lanes, DIM(from_pitch)}};
    Block written = {{group, group, DIM(to_pitch)}, DENSE_RUN(a->lanes, a->lanes)};
    Loop row = loop_begin(e, up_to(e, from_rows), a->lanes, NOTHING_CARRIED);
    Loop column = loop_begin(e, up_to(e, from_columns), group, NOTHING_CARRIED);
    Ssa source = floats_after(e, floats_after(e, from, row.index, from_pitch), column.index, 1);
    Ssa target = floats_after(e, floats_after(e, to, row.index, 1), column.index, to_pitch);
    store_block(e, DT_F32, target, written, load_block(e, DT_F32, source, read));
    loop_end(e, &column);
    loop_end(e, &row);
}

void copy_queries(const AttentionEmitter *a, AttentionRole role, Ssa rows, Ssa columns) {
    Emitter *e = a->e;
    Range places = padded_queries(a);
    Loop place = loop_begin(e, places, 1, NOTHING_CARRIED);
    copy_row(a, floats_after(e, rows, place.index, a->row_pitch),
             role_row(a, role, query_at(a, place.index)));
    loop_end(e, &place);
    transpose_floats(a, columns, a->column_pitch, rows, a->row_pitch, places.end,
                     index_of(e, a->head_size));
}

void store_queries(const AttentionEmitter *a, AttentionRole role, Ssa columns, Ssa rows) {
    Emitter *e = a->e;
    Ssa count = range_length(e, a->queries);
    transpose_floats(a, rows, a->row_pitch, columns, a->column_pitch, index_of(e, a->head_size),
                     count);
    Loop place = loop_begin(e, up_to(e, count), 1, NOTHING_CARRIED);
    copy_row(a, role_row(a, role, index_add(e, a->queries.begin, place.index)),
             floats_after(e, rows, place.index, a->row_pitch));
    loop_end(e, &place);
}

void clear_columns(const AttentionEmitter *a, Ssa columns) {
    Emitter *e = a->e;
    Loop place = loop_begin(e, padded_queries(a), a->panel, NOTHING_CARRIED);
    Ssa panel = floats_after(e, columns, place.index, 1);
    Loop row = loop_begin(e, range_to(e, a->head_size), 1, NOTHING_CARRIED);
    store_floats(e, floats_after(e, panel, row.index, a->column_pitch), floats_of(e, 0, a->panel));
    loop_end(e, &row);
    loop_end(e, &place);
}

void scale_panel(const AttentionEmitter *a, Ssa panel, Ssa factors) {
    Emitter *e = a->e;
    Loop row = loop_begin(e, range_to(e, a->head_size), 1, NOTHING_CARRIED);
    Ssa address = floats_after(e, panel, row.index, a->column_pitch);
    store_floats(e, address,
                 LLVMBuildFMul(e->builder, load_floats(e, address, a->panel), factors, ""));
    loop_end(e, &row);
}

void multiply_tile(Emitter *e, Product product, Ssa left, Ssa right, Ssa sums, Ssa depth) {
    Tile tile = {
        .dtype = DT_F32,
        .rows = product.rows,
        .columns = product.columns,
        .left_row_stride = DIM(product.left_pitch),
        .sums_row_stride = DIM(product.sums_pitch),
        .takes_sizes = dim_varies(product.right_step),
        .can_resume = product.adds,
        .loop_count = 1,
        .loops = {{product.extent, DIM(product.left_step), product.right_step}},
    };
    Ssa unused = LLVMGetPoison(LLVMTypeOf(left));
    TileCall call = {
        .left = left,
        .right = right,
        .sums = sums,
        .copy = unused,
        .upcoming = {unused, unused},
        .first_extent = product.extent ? index_of(e, product.extent) : depth,
        .sizes = tile.takes_sizes ? e->dims.sizes : NULL,
        .resumes = always(e),
    };
    call_tile(e, tile_function(e, &tile), &call);
}

void dot_panel(const AttentionEmitter *a, Ssa rows, Ssa panel, Ssa dots, Ssa keys) {
    Emitter *e = a->e;
    Product product = {.rows = a->tile_rows,
                       .columns = a->panel,
                       .extent = a->head_size,
                       .left_pitch = a->row_pitch,
                       .left_step = 1,
                       .sums_pitch = a->column_pitch,
                       .right_step = DIM(a->column_pitch)};
    Loop key = loop_begin(e, up_to(e, keys), a->tile_rows, NOTHING_CARRIED);
    multiply_tile(e, product, floats_after(e, rows, key.index, a->row_pitch), panel,
                  floats_after(e, dots, key.index, a->column_pitch), NULL);
    loop_end(e, &key);
}

/* The head is cut into tiles whose heights differ by one at most. */
void add_weighted_rows(const AttentionEmitter *a, Ssa rows, Ssa weights, Ssa sums, Ssa keys) {
    Emitter *e = a->e;
    int64_t tiles = ceil_div(a->head_size, a->tile_rows), shorter = a->head_size / tiles;
    int64_t ends[] = {0, a->head_size % tiles * (shorter + 1), a->head_size};
    for (int i = ends[1] == 0; i < 2; i++) {
        Product product = {.rows = shorter + 1 - i,
                           .columns = a->panel,
                           .left_pitch = 1,
                           .left_step = a->row_pitch,
                           .sums_pitch = a->column_pitch,
                           .right_step = DIM(a->column_pitch),
                           .adds = true};
        Range range = {index_of(e, ends[i]), index_of(e, ends[i + 1])};
        Loop row = loop_begin(e, range, product.rows, NOTHING_CARRIED);
        multiply_tile(e, product, floats_after(e, rows, row.index, 1), weights,
                      floats_after(e, sums, row.index, a->column_pitch), keys);
        loop_end(e, &row);
    }
}
