/* Describes the register tiles of a matmul, and calls one for each panel of a strip. */
#include "codegen/cpu/matmul.h"
#include "codegen/cpu/tile.h"

static bool tiles_take_sizes(const MatmulEmitter *p) {
    const Tiling *t = &p->t;
    bool varies = dim_varies(row_stride(p, t->left)) ||
                  (t->direct_store && dim_varies(row_stride(p, &t->direct_store->access)));
    for (int axis = t->depth_axis; axis < p->kernel->axis_count; axis++)
        varies |= dim_varies(t->left->index.strides[axis]) ||
                  (!t->packs_right && dim_varies(t->right->index.strides[axis]));
    return varies;
}

static Tile describe_tile(const MatmulEmitter *p, int64_t rows, int64_t columns, bool is_first) {
    const Tiling *t = &p->t;
    bool reads_copy = t->packs_left && !is_first;
    Tile tile = {
        .dtype = t->dtype,
        .rows = rows,
        .columns = t->packs_right && !t->direct_store ? round_up(columns, t->lanes) : columns,
        .left_row_stride = reads_copy ? DIM(1) : row_stride(p, t->left),
        .sums_row_stride =
            t->direct_store ? row_stride(p, &t->direct_store->access) : DIM(t->block_columns),
        .takes_sizes = tiles_take_sizes(p),
        .may_be_empty = may_be_empty(p),
        .right_is_padded = t->packs_right,
        .can_resume = t->depth_blocks > 1,
        .copies_left = t->packs_left && is_first,
        .left_ahead = reads_copy ? 0 : t->left_ahead,
        .right_ahead = t->packs_right ? 0 : t->right_ahead,
        .paces = {t->left_stream.pace, t->right_stream.pace},
        .loop_count = p->kernel->axis_count - t->depth_axis,
    };
    const Affine *right = t->packs_right ? &p->packed_layout : &t->right->index;
    for (int i = 0; i < tile.loop_count; i++) {
        int axis = t->depth_axis + i;
        int64_t extent = dim_max(p->kernel->axes[axis].extent);
        if (i == 0)
            extent = t->depth_varies || extent % t->depth_chunk ? 0 : t->depth_chunk;
        Dim copy_stride = dim_mul(dim_div(p->packed_layout.strides[axis], t->panel_columns), rows);
        tile.loops[i] = (TileLoop){
            .extent = extent,
            .left_stride = reads_copy ? copy_stride : t->left->index.strides[axis],
            .right_stride = right->strides[axis],
        };
    }
    return tile;
}

/* The heights that a strip may have, as bits. Past the square of the tile's, no new one occurs. */
static unsigned strip_heights(const Tiling *t) {
    int64_t step = dim_alignment(t->row_extent, MAX_LANES), least = MAX(dim_min(t->row_extent), 1);
    int64_t most = MIN(dim_max(t->row_extent), least + step * t->tile_rows * t->tile_rows);
    unsigned heights = 1U << t->tile_rows;
    for (int64_t rows = round_up(least, step); rows <= most; rows += step) {
        int64_t strips = ceil_div(rows, t->tile_rows);
        heights |= 1U << rows / strips | 1U << ceil_div(rows, strips);
    }
    return heights;
}

static Ssa tile_for_strip(const MatmulEmitter *p, Range rows, int64_t columns, bool is_first) {
    Emitter *e = p->e;
    Ssa function = NULL, height = index_subtract(e, rows.end, rows.begin);
    unsigned heights = strip_heights(&p->t);
    for (int64_t count = p->t.tile_rows; count > 0; count--) {
        if (!(heights >> count & 1))
            continue;
        Tile tile = describe_tile(p, count, columns, is_first);
        Ssa own = tile_function(e, &tile);
        function = function
                       ? emit_select(e, index_compare(e, LLVMIntEQ, height, count), own, function)
                       : own;
    }
    return function;
}

static Ssa tile_for_panel(const MatmulEmitter *p, Range rows, Ssa first_column) {
    const Tiling *t = &p->t;
    if (dim_varies(t->column_extent))
        return tile_for_strip(p, rows, t->panel_columns, false);
    int64_t last_start = (t->panels - 1) * t->panel_columns;
    Ssa last = tile_for_strip(p, rows, t->columns - last_start, false);
    if (t->panels == 1 || t->columns % t->panel_columns == 0)
        return last;
    Ssa is_last = index_compare(p->e, LLVMIntEQ, first_column, last_start);
    return emit_select(p->e, is_last, last, tile_for_strip(p, rows, t->panel_columns, false));
}

/* The first point of the unit and the inner block, in the line that is bound. */
static Point block_corner(const MatmulEmitter *p) {
    Point corner = p->point;
    if (p->t.depth_axis < p->kernel->axis_count)
        point_bind(&corner, p->t.depth_axis, p->depth.begin);
    point_bind(&corner, p->t.column_axis, p->columns.begin);
    return corner;
}

/* Each call takes up the prefetches where the one before has left them. */
static void call_next_tile(MatmulEmitter *p, Ssa function, TileCall call) {
    const Stream *streams[] = {&p->t.left_stream, &p->t.right_stream};
    for (int i = 0; i < 2; i++) {
        call.upcoming[i] = p->upcoming[i] ? p->upcoming[i] : LLVMGetPoison(LLVMTypeOf(call.left));
        if (p->upcoming[i])
            p->upcoming[i] =
                element_after(p->e, DT_U8, p->upcoming[i], streams[i]->pace * p->t.depth_block);
    }
    call_tile(p->e, function, &call);
}

void start_streams(MatmulEmitter *p) {
    const Tiling *t = &p->t;
    Point corner = block_corner(p);
    if (t->row_axis >= 0 && !t->line_axes)
        point_bind(
            &corner, t->row_axis,
            share_of(p->e, p->strips.begin, p->strip_count, index_dim(p->e, t->row_extent), 1)
                .begin);
    if (t->left_stream.pace)
        p->upcoming[0] = element_after(p->e, DT_U8, operand_address(p, &corner, t->left),
                                       t->left_stream.piece_bytes);
    if (t->right_stream.pace)
        p->upcoming[1] = element_after(p->e, DT_U8, operand_address(p, &corner, t->right),
                                       t->right_stream.piece_bytes);
}

void emit_tiles(MatmulEmitter *p, Range rows, Ssa sums) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Point corner = block_corner(p);
    if (t->row_axis >= 0)
        point_bind(&corner, t->row_axis, rows.begin);
    TileCall call = {
        .left = operand_address(p, &corner, t->left),
        .right = t->packs_right ? p->packed : operand_address(p, &corner, t->right),
        .sums = t->direct_store ? operand_address(p, &corner, &t->direct_store->access) : sums,
        .copy = p->left_copy,
        .first_extent = index_subtract(e, p->depth.end, p->depth.begin),
        .resumes = p->resumes,
        .sizes = tiles_take_sizes(p) ? e->dims.sizes : NULL,
    };
    Range columns = p->columns;
    if (t->packs_left) {
        prefetch_epilogue(p, corner, columns.begin);
        call_next_tile(p, tile_for_strip(p, rows, t->panel_columns, true), call);
        call.left = p->left_copy;
        columns.begin = index_plus(e, columns.begin, t->panel_columns);
    }
    Loop panel = loop_begin(e, columns, t->panel_columns, (Carried){p->upcoming, 2});
    Ssa column = index_subtract(e, panel.index, p->columns.begin);
    call.right = moved(p, call.right, column, t->packs_right ? t->depth_block : 1);
    call.sums = moved(p, call.sums, column, 1);
    prefetch_epilogue(p, corner, panel.index);
    call_next_tile(p, tile_for_panel(p, rows, panel.index), call);
    loop_end(e, &panel);
}
