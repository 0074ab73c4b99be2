/*
 * What a tiled matmul adds when it rounds its float32 operands to bf16: the packed panels of
 * `right` are paired up in place, and each strip of `left` is copied. The tile then has one loop,
 * over pairs.
 */
#include "codegen/cpu/dot.h"
#include "codegen/cpu/matmul.h"
#include "codegen/cpu/narrow.h"

static NarrowRows left_rows(const MatmulEmitter *p) {
    const Tiling *t = &p->t;
    NarrowRows rows = {
        .format = has_bf16_dot(t->target) ? FORMAT_BF16 : FORMAT_PLAIN,
        .rounds = true,
        .access = t->left,
        .axes = ALL_AXES(p->kernel->axis_count) & ~ALL_AXES(t->depth_axis),
        .part_grain = t->depth_chunk == dim_max(p->kernel->axes[t->depth_axis].extent)
                          ? MAX_LANES
                          : (int)MIN(t->depth_chunk & -t->depth_chunk, MAX_LANES),
        .most_terms = t->depth_block,
    };
    for (int axis = t->depth_axis; axis < p->kernel->axis_count; axis++)
        rows.order.strides[axis] = dim_div(p->packed_layout.strides[axis], t->panel_columns);
    return rows;
}

/* Of the block of the inner axes. */
static Ssa block_terms(const MatmulEmitter *p) {
    const Tiling *t = &p->t;
    if (!t->depth_varies && dim_max(p->kernel->axes[t->depth_axis].extent) % t->depth_chunk == 0)
        return index_of(p->e, t->depth_block);
    return index_times(p->e, index_subtract(p->e, p->depth.end, p->depth.begin),
                       t->depth_block / t->depth_chunk);
}

int64_t rounded_strip_words(const MatmulEmitter *p) {
    NarrowRows rows = left_rows(p);
    return p->t.tile_rows * narrow_row_words(&rows) + narrow_spare_words(&rows);
}

void pair_panels(const MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Ssa terms = block_terms(p), last = index_plus(e, terms, -1);
    Run run = DENSE_RUN(t->lanes, t->lanes);
    Range columns = {index_constant(e, 0), index_subtract(e, p->columns.end, p->columns.begin)};
    Loop panel = loop_begin(e, columns, t->panel_columns, NOTHING_CARRIED);
    Ssa start = moved(p, p->packed, panel.index, t->depth_block);
    Loop term = loop_begin(e, (Range){columns.begin, terms}, 2, NOTHING_CARRIED);
    Ssa places[] = {term.index, index_min(e, index_plus(e, term.index, 1), last),
                    index_divide(e, term.index, index_constant(e, 2))};
    for (int64_t column = 0; column < t->panel_columns; column += t->lanes) {
        Ssa at[COUNT_OF(places)];
        for (int i = 0; i < COUNT_OF(places); i++)
            at[i] = element_after(e, DT_F32, moved(p, start, places[i], t->panel_columns), column);
        Ssa first = load_run(e, DT_F32, at[0], run);
        Ssa second = emit_select(e, index_less(e, term.index, last),
                                 load_run(e, DT_F32, at[1], run), LLVMConstNull(LLVMTypeOf(first)));
        store_run(e, DT_I32, at[2], run, pair_up(e, first, second));
    }
    loop_end(e, &term);
    loop_end(e, &panel);
}

void round_strip(const MatmulEmitter *p, Range strip, TileCall *call) {
    Emitter *e = p->e;
    NarrowRows rows = left_rows(p);
    int64_t stride = narrow_row_words(&rows);
    NarrowCopy copy = {.spare = element_after(e, DT_F32, p->left_copy, p->t.tile_rows * stride),
                       .terms = block_terms(p),
                       .part = &p->depth};
    Point point = p->point;
    Ssa is_first_span = LLVMBuildICmp(e->builder, LLVMIntEQ, p->span.begin, p->columns.begin, "");
    Ssa has_terms = index_compare(e, LLVMIntSGT, copy.terms, 0);
    Branch any =
        branch_begin(e, LLVMBuildAnd(e->builder, is_first_span, has_terms, ""), NOTHING_CARRIED);
    Loop row = loop_begin(e, strip, 1, NOTHING_CARRIED);
    if (p->t.row_axis >= 0)
        point_bind(&point, p->t.row_axis, row.index);
    copy.to = moved(p, p->left_copy, index_subtract(e, row.index, strip.begin), stride);
    copy_narrow_row(&point, &rows, copy);
    loop_end(e, &row);
    branch_end(e, &any);
    call->left = p->left_copy;
    call->first_extent = index_divide_up(e, copy.terms, index_constant(e, 2));
}

Tile rounded_tile(const MatmulEmitter *p, Tile tile) {
    NarrowRows rows = left_rows(p);
    tile.left_format = rows.format;
    tile.right_format = FORMAT_BF16;
    tile.left_row_stride = DIM(narrow_row_words(&rows));
    tile.left_ahead = 0;
    for (int i = 0; i < COUNT_OF(tile.paces); i++)
        tile.paces[i] *= 2;
    tile.loop_count = 1;
    tile.loops[0] = narrow_tile_loop(&tile, p->t.panel_columns);
    return tile;
}
