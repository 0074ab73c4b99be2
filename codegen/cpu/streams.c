/* Prefetches the next piece of a matmul's operands, a little with each tile: see `Stream`. */
#include "codegen/cpu/matmul.h"

/* The next block of the inner axes, or after the last, the first one of the next columns. */
static Ssa next_block_of_right(const MatmulEmitter *p, Point corner) {
    const Tiling *t = &p->t;
    point_bind(&corner, t->depth_axis, p->depth.end);
    Ssa deeper = operand_address(p, &corner, t->right);
    corner.bound &= ~kernel_axes_of(p->kernel, AXIS_INNER);
    bind_column(p, &corner, p->columns.end);
    return emit_select(p->e, p->is_last, operand_address(p, &corner, t->right), deeper);
}

static Ssa pace_of_right(const MatmulEmitter *p) {
    Emitter *e = p->e;
    const Stream *stream = &p->t.right_stream;
    if (!stream->pace_of_one_strip)
        return index_of(e, stream->pace);
    Ssa strips = index_subtract(e, p->strips.end, p->strips.begin);
    return index_min(e, index_divide_up(e, index_of(e, stream->pace_of_one_strip), strips),
                     index_of(e, CACHE_LINE_BYTES));
}

/* A unit with fewer rows than planned has fewer tiles. Where zeros are skipped, a row is one. */
static Ssa shares_of_a_tile(const MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Ssa strips = index_subtract(e, p->strips.end, p->strips.begin);
    Ssa tiles = t->skips_zeros
                    ? index_min(e, index_times(e, strips, t->tile_rows), index_dim(e, all_rows(t)))
                    : index_times(e, strips, panels_per_block(t));
    return index_divide_up(e, index_of(e, t->right_stream.tiles), tiles);
}

void start_streams(MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Point corner = block_corner(p);
    if (t->row_axis >= 0 && !t->line_axes)
        point_bind(
            &corner, t->row_axis,
            share_of(e, p->strips.begin, p->strip_count, index_dim(e, t->row_extent), 1).begin);
    if (t->left_stream.pace)
        p->upcoming[0] = element_after(e, DT_U8, operand_address(p, &corner, t->left),
                                       t->left_stream.piece_bytes);
    if (t->right_stream.pace)
        p->upcoming[1] = t->slab_axis >= 0
                             ? next_block_of_right(p, corner)
                             : element_after(e, DT_U8, operand_address(p, &corner, t->right),
                                             t->right_stream.piece_bytes);
    p->paces[0] = index_of(e, t->left_stream.pace);
    p->paces[1] = pace_of_right(p);
    if (t->right_stream.tiles) {
        p->next_right = next_block_of_right(p, corner);
        p->shares = dim_varies(all_rows(t)) ? shares_of_a_tile(p) : NULL;
    }
}

/* The share of the `tile`-th of a piece's tiles: some whole runs, or a part of one. */
static void prefetch_runs(const MatmulEmitter *p, const Stream *stream, Ssa piece, Ssa tile) {
    Emitter *e = p->e;
    int64_t line = CACHE_LINE_BYTES / p->t.element_bytes;
    int64_t runs = ceil_div(stream->runs, stream->tiles);
    int64_t length =
        round_up(ceil_div(stream->run_length, MAX(stream->tiles / stream->runs, 1)), line);
    Ssa part = index_take_digit(e, &tile, index_of(e, ceil_div(stream->run_length, length)));
    Ssa run = index_times(e, tile, runs);
    Branch branch =
        branch_begin(e, index_compare(e, LLVMIntSLT, run, stream->runs), NOTHING_CARRIED);
    Ssa first = moved(p, moved(p, piece, run, stream->run_stride), part, length);
    for (int64_t i = 0; i < runs; i++)
        for (int64_t at = 0; at < length; at += line)
            emit_prefetch(e, element_after(e, p->t.dtype, first, i * stream->run_stride + at));
    branch_end(e, &branch);
}

void prefetch_right_runs(const MatmulEmitter *p, Ssa tile) {
    Emitter *e = p->e;
    if (!p->shares) {
        prefetch_runs(p, &p->t.right_stream, p->next_right, tile);
        return;
    }
    Ssa first = index_multiply(e, tile, p->shares);
    Loop share = loop_begin(e, (Range){first, index_add(e, first, p->shares)}, 1, NOTHING_CARRIED);
    prefetch_runs(p, &p->t.right_stream, p->next_right, share.index);
    loop_end(e, &share);
}

void prefetch_streams(MatmulEmitter *p, const Point *corner, Ssa column, TileCall *call) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    for (int i = 0; i < 2; i++) {
        call->upcoming[i] = p->upcoming[i] ? p->upcoming[i] : LLVMGetPoison(LLVMTypeOf(call->left));
        if (p->upcoming[i])
            p->upcoming[i] = element_address(e, DT_U8, p->upcoming[i],
                                             index_times(e, p->paces[i], t->depth_block));
    }
    /* A step of rounded operands takes two terms. */
    if (t->right_stream.pace_of_one_strip)
        call->pace = index_times(e, p->paces[1], p->kernel->rounds_operands ? 2 : 1);
    Ssa panel = index_divide(e, column, index_of(e, t->panel_columns));
    if (t->left_stream.tiles) {
        Ssa next = element_after(e, t->dtype, operand_address(p, corner, t->left),
                                 dim_mul(t->tile_rows, row_stride(p, t->left)));
        prefetch_runs(p, &t->left_stream, next, panel);
    }
    if (t->right_stream.tiles)
        prefetch_right_runs(p, index_add(e, index_times(e, p->strip, panels_per_block(t)), panel));
}
