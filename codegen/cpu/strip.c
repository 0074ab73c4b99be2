/* Describes the register tiles of a matmul, and calls one for each panel of a strip. */
#include "codegen/cpu/matmul.h"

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
        .right_vector_stride =
            spans_slabs(t) && !t->packs_right ? stride_of(t->right, t->slab_axis) : 0,
        .takes_sizes = tiles_take_sizes(p),
        .may_be_empty = may_be_empty(p),
        .right_is_padded = t->packs_right,
        .can_resume = t->depth_blocks > 1,
        .copies_left = t->packs_left && is_first,
        .left_ahead = reads_copy ? 0 : t->left_ahead,
        .right_ahead = t->packs_right ? 0 : t->right_ahead,
        .paces = {t->left_stream.pace, t->right_stream.pace},
        .takes_pace = t->right_stream.pace_of_one_strip > 0,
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
    return p->kernel->rounds_operands ? rounded_tile(p, tile) : tile;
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

void emit_tiles(MatmulEmitter *p, Range rows, Ssa sums) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Point corner = block_corner(p);
    if (t->row_axis >= 0)
        point_bind(&corner, t->row_axis, rows.begin);
    TileCall call = {
        .left = operand_address(p, &corner, t->left),
        .copy = p->left_copy,
        .first_extent = index_subtract(e, p->depth.end, p->depth.begin),
        .resumes = p->resumes,
        .sizes = tiles_take_sizes(p) ? e->dims.sizes : NULL,
    };
    if (p->kernel->rounds_operands)
        round_strip(p, rows, &call);
    Loop panel = loop_begin(e, p->span, t->panel_columns, (Carried){p->upcoming, 2});
    Ssa column = index_subtract(e, panel.index, p->columns.begin);
    Ssa function = tile_for_panel(p, rows, panel.index);
    if (t->packs_left) {
        Ssa is_first = index_compare(e, LLVMIntEQ, column, 0);
        function =
            emit_select(e, is_first, tile_for_strip(p, rows, t->panel_columns, true), function);
        call.left = emit_select(e, is_first, call.left, p->left_copy);
    }
    bind_column(p, &corner, panel.index);
    call.right = t->packs_right ? moved(p, p->packed, column, t->depth_block)
                                : operand_address(p, &corner, t->right);
    call.sums = t->direct_store ? operand_address(p, &corner, &t->direct_store->access)
                                : moved(p, sums, column, 1);
    prefetch_epilogue(p, corner, t->tile_rows);
    prefetch_streams(p, &corner, column, &call);
    call_tile(e, function, &call);
    loop_end(e, &panel);
}
