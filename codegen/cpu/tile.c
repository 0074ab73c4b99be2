#include "codegen/cpu/tile.h"

#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/dot.h"

enum {
    LEFT,
    RIGHT,
    SUMS,
    COPY,
    UPCOMING,
    SCALES = UPCOMING + 2,
    FIRST_EXTENT,
    RESUMES,
    PACE,
    SIZES,
    TILE_PARAMS
};

/* In steps: about as long as a load from L2 takes. */
enum { COPY_LOOKAHEAD = 6 };

/* What the loops carry: the addresses that they advance, and then the sums, by rows. */
enum { AT_LEFT, AT_RIGHT, AT_COPY, AT_SCALES, AT_UPCOMING, FIRST_SUM = AT_UPCOMING + 2 };

typedef struct {
    Emitter *e;
    const Tile *tile;
    DType dtype;
    int lanes, rows, vectors;
    Ssa first_extent, paces[2];
    Ssa state[FIRST_SUM + MAX_TILE_ROWS * MAX_TILE_VECTORS];
    Ssa *sums;
} TileEmitter;

/* Where `right` has no padding, a last short vector steps back to overlap the one before it. */
static int64_t vector_start(const TileEmitter *t, int vector) {
    int64_t start = (int64_t)vector * t->lanes;
    return t->tile->right_is_padded ? start : MAX(0, MIN(start, t->tile->columns - t->lanes));
}

static Run vector_run(const TileEmitter *t, int vector) {
    return DENSE_RUN(t->lanes, (int)MIN(t->lanes, t->tile->columns - vector_start(t, vector)));
}

static DType dtype_in(const TileEmitter *t, int64_t format) {
    return format == FORMAT_PLAIN ? t->dtype : DT_I32;
}

/* Rows that lie side by side are read in pieces, which may overlap so that none passes the last. */
static int piece_rows(const TileEmitter *t) {
    return MIN(t->lanes, power_of_two_above(t->rows + 1) / 2);
}

static int piece_start(const TileEmitter *t, int row) {
    return MIN(row - row % piece_rows(t), t->rows - piece_rows(t));
}

static Ssa load_piece(const TileEmitter *t, Ssa left, int row) {
    return load_run(t->e, t->dtype, element_after(t->e, t->dtype, left, piece_start(t, row)),
                    DENSE_RUN(piece_rows(t), piece_rows(t)));
}

static Ssa repeat_lane(const TileEmitter *t, Ssa vector, int lane) {
    int picks[MAX_LANES];
    for (int i = 0; i < t->lanes; i++)
        picks[i] = lane;
    return shuffle(t->e, vector, NULL, picks, t->lanes);
}

/*
 * The fence keeps LLVM from making a broadcast load of this, which would take a turn of a vector
 * pipe. Its patterns want a word of bf16 repeated as a float, and one of bytes as an integer.
 */
static Ssa load_into_lane(const TileEmitter *t, DType dtype, Ssa address) {
    Emitter *e = t->e;
    Ssa vector = LLVMBuildInsertElement(
        e->builder, LLVMGetPoison(value_type(e, t->dtype, t->lanes)),
        load_run(e, t->dtype, address, SINGLE_RUN), index_constant(e, 0), "");
    vector = call_intrinsic(e, "llvm.arithmetic.fence", &vector);
    LLVMTypeRef type = value_type(e, dtype, t->lanes);
    if (t->tile->left_format == FORMAT_INT8)
        vector = LLVMBuildBitCast(e->builder, vector, type, "");
    return LLVMBuildBitCast(e->builder, repeat_lane(t, vector, 0), type, "");
}

/* The row's element, in every lane. */
static Ssa load_left(const TileEmitter *t, DType dtype, Ssa left, int row) {
    Ssa address = element_after(t->e, dtype, left, dim_mul(row, t->tile->left_row_stride));
    if (!t->e->target->multiplies_by_lane)
        return load_run(t->e, dtype, address, (Run){t->lanes, 1, {0}});
    if (t->tile->left_format == FORMAT_PLAIN && t->rows > 1 &&
        dim_equal(t->tile->left_row_stride, 1))
        return repeat_lane(t, load_piece(t, left, row), row - piece_start(t, row));
    return load_into_lane(t, dtype, address);
}

static Ssa load_right(const TileEmitter *t, DType dtype, Ssa right, int vector) {
    Run run = t->tile->right_is_padded ? DENSE_RUN(t->lanes, t->lanes) : vector_run(t, vector);
    int64_t stride = t->tile->right_vector_stride;
    int64_t start = stride ? vector * stride : vector_start(t, vector);
    return load_run(t->e, dtype, element_after(t->e, dtype, right, start), run);
}

/* All is loaded before any is stored, so that AArch64 can pair the stores. */
static void copy_left(TileEmitter *t, Ssa left) {
    Emitter *e = t->e;
    Ssa *copy = &t->state[AT_COPY], pieces[MAX_TILE_ROWS];
    int piece = piece_rows(t);
    for (int row = 0; row < t->rows; row += piece)
        pieces[row] = load_piece(t, left, row);
    for (int row = 0; row < t->rows; row += piece)
        store_run(e, t->dtype, element_after(e, t->dtype, *copy, piece_start(t, row)),
                  DENSE_RUN(piece, piece), pieces[row]);
    *copy = element_after(e, t->dtype, *copy, t->rows);
}

static Ssa add_product(const TileEmitter *t, Ssa sum, Ssa left, Ssa right) {
    switch ((TileFormat)t->tile->left_format) {
    case FORMAT_BF16: return dot_bf16(t->e, sum, left, right);
    case FORMAT_INT8: return dot_int8(t->e, sum, left, right);
    case FORMAT_PLAIN: break;
    }
    return multiply_add(t->e, left, right, sum);
}

/*
 * The shorter side of the tile is held in registers, and the longer one passes through one. Where
 * only `right` is narrow, this `half` of its words is widened.
 */
static void add_products(const TileEmitter *t, Ssa *sums, Ssa left, Ssa right, int half) {
    const Tile *tile = t->tile;
    Ssa lefts[MAX_TILE_ROWS] = {0}, rights[MAX_TILE_VECTORS] = {0};
    bool by_rows = t->vectors <= t->rows;
    for (int i = 0; i < t->rows * t->vectors; i++) {
        int row = by_rows ? i / t->vectors : i % t->rows;
        int vector = by_rows ? i % t->vectors : i / t->rows;
        if (!rights[vector]) {
            rights[vector] = load_right(t, dtype_in(t, tile->right_format), right, vector);
            if (tile->left_format != tile->right_format) {
                /* Loading a word again is cheaper than a register that keeps it. */
                LLVMSetVolatile(rights[vector], true);
                rights[vector] = widen_half(t->e, rights[vector], half);
            }
        }
        if (!lefts[row])
            lefts[row] = load_left(t, dtype_in(t, tile->left_format), left, row);
        Ssa *sum = &sums[row * t->vectors + vector];
        *sum = add_product(t, *sum, lefts[row], rights[vector]);
    }
}

/* Of a panel, every line that the step reads. */
static void prefetch_right(const TileEmitter *t, Ssa right) {
    int64_t ahead = t->tile->right_ahead;
    int64_t bytes = t->tile->right_is_padded ? t->tile->columns * dtype_bytes(t->dtype) : 1;
    for (int64_t line = 0; ahead && line < bytes; line += CACHE_LINE_BYTES)
        emit_prefetch(t->e, element_after(t->e, DT_U8, right, ahead + line));
}

/* A block is summed exactly, in integers, and then scaled. */
static void add_int8_block(TileEmitter *t, Ssa left, Ssa right) {
    Emitter *e = t->e;
    int64_t panel_columns = dim_fixed(t->tile->loops[0].right_stride) / INT8_WORDS;
    Ssa exact[MAX_TILE_ROWS * MAX_TILE_VECTORS], *scales = &t->state[AT_SCALES];
    int count = t->rows * t->vectors;
    for (int i = 0; i < count; i++)
        exact[i] =
            load_left(t, DT_I32, element_after(e, DT_I32, left, INT8_LEFT_START), i / t->vectors);
    emit_prefetch(e, element_after(e, DT_U8, *scales, t->tile->right_ahead / 4));
    /* Unrolled, LLVM would regroup these additions and run out of registers. */
    Loop word = loop_begin(e, range_to(e, INT8_WORDS), 1, (Carried){exact, count});
    Ssa words = element_address(e, DT_I32, right, index_times(e, word.index, panel_columns));
    prefetch_right(t, words);
    add_products(t, exact, element_address(e, DT_I32, left, word.index), words, 0);
    loop_end(e, &word);
    for (int i = 0; i < count; i++) {
        Ssa of_right =
            emit_cast(e, DT_F32, DT_BF16, load_right(t, DT_BF16, *scales, i % t->vectors));
        Ssa of_left =
            load_left(t, DT_F32, element_after(e, DT_F32, left, INT8_LEFT_SCALE), i / t->vectors);
        Ssa sum = LLVMBuildFMul(e->builder, emit_cast(e, DT_F32, DT_I32, exact[i]), of_right, "");
        t->sums[i] = multiply_add(e, sum, of_left, t->sums[i]);
    }
    *scales = element_after(e, DT_BF16, *scales, panel_columns);
}

static void emit_step(TileEmitter *t, Ssa left, Ssa right) {
    if (t->tile->left_format == FORMAT_INT8) {
        add_int8_block(t, left, right);
        return;
    }
    add_products(t, t->sums, left, right, 0);
    if (t->tile->left_format != t->tile->right_format)
        add_products(t, t->sums, element_after(t->e, t->dtype, left, 1), right, 1);
}

TileLoop narrow_tile_loop(const Tile *tile, int64_t panel_columns) {
    if (tile->left_format == FORMAT_INT8)
        return (TileLoop){0, DIM(INT8_LEFT_WORDS), DIM(INT8_WORDS * panel_columns)};
    return (TileLoop){0, DIM(tile->left_format == tile->right_format ? 1 : 2), DIM(panel_columns)};
}

static void prefetch_ahead(Emitter *e, Ssa address, int64_t bytes) {
    if (bytes)
        emit_prefetch(e, element_after(e, DT_U8, address, bytes));
}

static void emit_prefetches(TileEmitter *t, Ssa left, Ssa right) {
    Emitter *e = t->e;
    const Tile *tile = t->tile;
    prefetch_ahead(e, left, tile->left_ahead);
    if (tile->right_format != FORMAT_INT8)
        prefetch_right(t, right);
    if (tile->copies_left) {
        int64_t soon =
            COPY_LOOKAHEAD * dim_hint(tile->loops[tile->loop_count - 1].left_stride) + t->rows - 1;
        prefetch_ahead(e, left, soon * dtype_bytes(t->dtype));
    }
    for (int i = 0; i < 2; i++) {
        Ssa *upcoming = &t->state[AT_UPCOMING + i];
        if (!*upcoming)
            continue;
        emit_prefetch(e, *upcoming);
        *upcoming = element_address(e, DT_U8, *upcoming, t->paces[i]);
    }
}

/* A unit stride is free in an address; any other is cheaper as an address that the loop moves. */
static void emit_loops(TileEmitter *t, int depth, Ssa left, Ssa right) {
    Emitter *e = t->e;
    if (depth == t->tile->loop_count) {
        emit_prefetches(t, left, right);
        if (t->tile->copies_left)
            copy_left(t, left);
        emit_step(t, left, right);
        return;
    }
    const TileLoop *shape = &t->tile->loops[depth];
    Range range = range_to(e, shape->extent);
    if (shape->extent == 0)
        range.end = t->first_extent;
    t->state[AT_LEFT] = dim_equal(shape->left_stride, 1) ? NULL : left;
    t->state[AT_RIGHT] = right;
    Loop loop = loop_begin(e, range, 1, (Carried){t->state, FIRST_SUM + t->rows * t->vectors});
    left = t->state[AT_LEFT] ? t->state[AT_LEFT] : element_address(e, t->dtype, left, loop.index);
    right = t->state[AT_RIGHT];
    emit_loops(t, depth + 1, left, right);
    t->state[AT_LEFT] = element_after(e, t->dtype, left, shape->left_stride);
    t->state[AT_RIGHT] = element_after(e, t->dtype, right, shape->right_stride);
    loop_end(e, &loop);
}

static Ssa sum_address(const TileEmitter *t, Ssa sums, int i) {
    Dim offset =
        dim_add(dim_mul(i / t->vectors, t->tile->sums_row_stride), vector_start(t, i % t->vectors));
    return element_after(t->e, t->dtype, sums, offset);
}

/* Vectors may overlap, so all are loaded before any is stored. */
static void emit_results(TileEmitter *t, Ssa sums, Ssa resumes) {
    Emitter *e = t->e;
    int count = t->rows * t->vectors;
    if (t->tile->can_resume) {
        Branch branch = branch_begin(e, resumes, (Carried){t->sums, count});
        for (int i = 0; i < count; i++) {
            Ssa before =
                load_run(e, t->dtype, sum_address(t, sums, i), vector_run(t, i % t->vectors));
            t->sums[i] = LLVMBuildFAdd(e->builder, t->sums[i], before, "");
        }
        branch_end(e, &branch);
    }
    for (int i = 0; i < count; i++)
        store_run(e, t->dtype, sum_address(t, sums, i), vector_run(t, i % t->vectors), t->sums[i]);
}

static void tile_params(Emitter *e, LLVMTypeRef *params) {
    for (int i = 0; i < FIRST_EXTENT; i++)
        params[i] = LLVMPointerTypeInContext(e->context, 0);
    params[SIZES] = params[0];
    params[FIRST_EXTENT] = params[PACE] = value_type(e, DT_I64, 1);
    params[RESUMES] = value_type(e, DT_BOOL, 1);
}

static Ssa define_tile(Emitter *e, const Tile *tile) {
    TileEmitter t = {.e = e, .tile = tile, .dtype = (DType)tile->dtype, .rows = (int)tile->rows};
    t.sums = t.state + FIRST_SUM;
    t.lanes = native_lanes(e->target, t.dtype);
    t.vectors = (int)ceil_div(tile->columns, t.lanes);
    LLVMTypeRef params[TILE_PARAMS];
    tile_params(e, params);
    const char *name =
        arena_printf(e->arena, "tile_%s_%dx%d", dtype_name(t.dtype), t.rows, (int)tile->columns);
    Ssa function = function_begin(e, name, params, SIZES + (int)tile->takes_sizes);
    if (tile->takes_sizes)
        function_take_sizes(e, LLVMGetParam(function, SIZES));
    LLVMSetLinkage(function, LLVMInternalLinkage);
    t.first_extent = LLVMGetParam(function, FIRST_EXTENT);
    for (int i = 0; i < t.rows * t.vectors; i++)
        t.sums[i] = LLVMConstNull(value_type(e, t.dtype, t.lanes));
    t.state[AT_COPY] = tile->copies_left ? LLVMGetParam(function, COPY) : NULL;
    t.state[AT_SCALES] = tile->right_format == FORMAT_INT8 ? LLVMGetParam(function, SCALES) : NULL;
    for (int i = 0; i < 2; i++) {
        t.state[AT_UPCOMING + i] = tile->paces[i] ? LLVMGetParam(function, UPCOMING + i) : NULL;
        t.paces[i] = index_of(e, tile->paces[i]);
    }
    if (tile->takes_pace) {
        t.state[AT_UPCOMING + 1] = LLVMGetParam(function, UPCOMING + 1);
        t.paces[1] = LLVMGetParam(function, PACE);
    }
    Ssa has_terms =
        tile->may_be_empty ? index_compare(e, LLVMIntSGT, t.first_extent, 0) : always(e);
    Branch branch = branch_begin(e, has_terms, (Carried){t.sums, t.rows * t.vectors});
    emit_loops(&t, 0, LLVMGetParam(function, LEFT), LLVMGetParam(function, RIGHT));
    branch_end(e, &branch);
    emit_results(&t, LLVMGetParam(function, SUMS), LLVMGetParam(function, RESUMES));
    LLVMBuildRetVoid(e->builder);
    return function;
}

Ssa tile_function(Emitter *e, const Tile *tile) {
    void **known = table_slot(&e->helpers, tile, sizeof *tile);
    if (!*known) {
        LLVMBasicBlockRef caller = LLVMGetInsertBlock(e->builder);
        DimEmitter dims = e->dims;
        *known = define_tile(e, tile);
        e->dims = dims;
        LLVMPositionBuilderAtEnd(e->builder, caller);
    }
    return *known;
}

void call_tile(Emitter *e, Ssa function, const TileCall *call) {
    LLVMTypeRef params[TILE_PARAMS];
    tile_params(e, params);
    unsigned count = SIZES + (call->sizes != NULL);
    LLVMTypeRef type = LLVMFunctionType(LLVMVoidTypeInContext(e->context), params, count, false);
    Ssa scales = call->scales ? call->scales : LLVMGetPoison(params[SCALES]);
    Ssa pace = call->pace ? call->pace : LLVMGetPoison(params[PACE]);
    Ssa args[] = {call->left, call->right,        call->sums,
                  call->copy, call->upcoming[0],  call->upcoming[1],
                  scales,     call->first_extent, call->resumes,
                  pace,       call->sizes};
    LLVMBuildCall2(e->builder, type, function, args, count, "");
}
