#include "passes/pieces.h"

#include "ir/gemm.h"
#include "passes/precision.h"

enum {
    /* These follow the tiles of codegen/cuda/matmul.c. */
    LEAST_TILE_ROWS = 64,
    TILE_AREA = 128 * 128,
    ENOUGH_TILES = 256,
    /* A piece's sums are written and read again, which costs little beside this many rows. */
    LEAST_LOOP_ROWS = 16,
    /* The columns of all pieces, which are what runs side by side: too few, and enough. */
    LEAST_LOOP_COLUMNS = 1 << 17,
    ENOUGH_LOOP_COLUMNS = 1 << 19,
    LEAST_LOOP_PIECES = 128,
    MOST_SUMS_IN_BLOCK = 512 * 24, /* its threads, times the registers that each can spare */
    MOST_PIECES = 4096,            /* one more kernel sums them, with few blocks */
};

static int64_t most_tile_rows(DType operands, const Target *target) {
    bool has_tensor_cores = operands == DT_BF16 || target->precision == PRECISION_TF32;
    return has_tensor_cores ? 256 : 128;
}

bool piece_suits_tile(int64_t rows, DType operands, const Target *target) {
    int64_t tile = LEAST_TILE_ROWS;
    while (tile < rows)
        tile *= 2;
    return tile <= most_tile_rows(operands, target) && 8 * rows >= 7 * tile;
}

bool pieces_suit_loop(int64_t pieces, int64_t columns, int64_t sums) {
    return pieces >= LEAST_LOOP_PIECES && pieces * columns >= LEAST_LOOP_COLUMNS &&
           sums * columns <= MOST_SUMS_IN_BLOCK;
}

bool is_generated_matmul(const Value *matmul, const Target *target) {
    const Value *x = matmul->args[0];
    int middle = x->type.shape.rank - matmul->attr.matmul.inner_rank;
    return !target->has_blas ||
           (may_be_generated(matmul, target) && x->op == OP_VIEW &&
            matmul->attr.matmul.inner_rank > 1 &&
            !is_blas_operand(value_view(x), matmul->attr.matmul.batch_rank, middle));
}

/* A reduction's operand as a matrix, as it lies in memory. */
typedef struct {
    int64_t rows, columns;
} Sides;

/* False unless the axes of `columns` are the fastest. */
static bool find_sides(const Value *sum, Layout layout, AxisSet columns, Sides *sides) {
    Shape shape = sum->args[0]->type.shape;
    if (shape_varies(shape) || shape_is_empty(shape))
        return false;
    *sides = (Sides){1, 1};
    for (int i = 0; i < shape.rank; i++) {
        int64_t extent = dim_fixed(shape.dims[layout.order[i]]);
        bool is_column = columns & AXIS(layout.order[i]);
        if (!is_column && extent > 1 && sides->columns > 1)
            return false;
        *(is_column ? &sides->columns : &sides->rows) *= extent;
    }
    return sides->rows > 1 && sides->columns > 1;
}

/* The most rows, up to `most`, that a cut of one axis leaves in a piece. */
static int64_t piece_rows(const Value *sum, Layout layout, int64_t most) {
    Shape shape = sum->args[0]->type.shape;
    int64_t rows = 1;
    for (int i = shape.rank - 1; i >= 0; i--) {
        int axis = layout.order[i];
        int64_t extent = sum->attr.axes & AXIS(axis) ? dim_fixed(shape.dims[axis]) : 1;
        int64_t part = MIN(extent, most / rows);
        while (extent % part)
            part--;
        rows *= part;
        if (part < extent)
            break;
    }
    return rows;
}

/* 0 if no piece fills a tile. Smaller tiles are for where large ones would be few. */
static int64_t rows_for_tile(const Value *sum, Layout layout, Sides sides, const Value *matmul,
                             const Target *target) {
    DType operands = matmul->args[0]->type.dtype;
    int64_t width = sides.columns > 64 ? 128 : 64;
    int64_t most = MIN(TILE_AREA / width, most_tile_rows(operands, target));
    while (most > LEAST_TILE_ROWS &&
           sides.rows / most * ceil_div(sides.columns, width) < ENOUGH_TILES)
        most /= 2;
    int64_t rows = piece_rows(sum, layout, most);
    return piece_suits_tile(rows, operands, target) ? rows : 0;
}

static int64_t rows_for_loop(const Value *sum, Layout layout, Sides sides) {
    int64_t most = MAX(LEAST_LOOP_ROWS, sides.rows * sides.columns / ENOUGH_LOOP_COLUMNS);
    int64_t rows = piece_rows(sum, layout, most);
    return 2 * rows > LEAST_LOOP_ROWS && pieces_suit_loop(sides.rows / rows, sides.columns, 2)
               ? rows
               : 0;
}

/* By value id: the generated matmul in whose epilogue it could be computed, or NULL. */
static const Value **find_matmuls(Arena *arena, const Function *function) {
    const Value **matmuls = NEW_ARRAY(arena, const Value *, function->values.count);
    VEC_EACH (item, function->values) {
        const Value *value = *item;
        if (value->op == OP_MATMUL && is_generated_matmul(value, target_of(function, value)))
            matmuls[value->id] = value;
        bool is_pointwise = op_info(value->op)->is_elementwise || value->op == OP_VIEW;
        for (int i = 0; is_pointwise && i < value->arg_count; i++) {
            const Value *matmul = matmuls[value->args[i]->id];
            if (matmul &&
                dim_equal(shape_count(matmul->type.shape), shape_count(value->type.shape)))
                matmuls[value->id] = matmul;
        }
    }
    return matmuls;
}

/* These are guesses. If a sum then finds no kernel to join, it only has pieces of another length.
 */
int64_t *choose_merged_pieces(Arena *arena, const Function *function, const Layout *layouts) {
    int64_t *pieces = NEW_ARRAY(arena, int64_t, function->values.count);
    const Value **matmuls = find_matmuls(arena, function);
    Table reduced_along_rows = {.arena = arena};
    VEC_EACH (item, function->values) {
        const Value *sum = *item;
        const Target *target = target_of(function, sum);
        Layout layout = layouts[sum->id];
        Sides sides;
        if (sum->op != OP_REDUCE || !target->reduces_pieces)
            continue;
        if (find_sides(sum, layout, sum->attr.axes, &sides))
            *table_slot(&reduced_along_rows, &sides, sizeof sides) = *item;
        if (!find_sides(sum, layout, ~sum->attr.axes, &sides))
            continue;
        const Value *matmul = matmuls[sum->args[0]->id];
        int64_t rows = matmul ? rows_for_tile(sum, layout, sides, matmul, target) : 0;
        if (!rows && table_find(&reduced_along_rows, &sides, sizeof sides))
            rows = rows_for_loop(sum, layout, sides);
        if (rows && sides.rows / rows <= MOST_PIECES)
            pieces[sum->id] = sides.rows / rows;
    }
    return pieces;
}
