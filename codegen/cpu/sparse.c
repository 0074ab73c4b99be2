/*
 * A matmul that skips the zeros of `left`, as after a ReLU. Rows have their zeros in different
 * places, so a tile is one row, and a mask says which of its terms to add:
 *
 *     a row of `left`    0  2  0  0  5      mask 10010, from the right
 *     its sums           2 * panel[1] + 5 * panel[4]
 *
 * Each multiply-add then loads a vector, so the panel must stay in L1 while all rows take it:
 *
 *     for each block of the last inner axis
 *         copy the unit's rows of `left`, and find their masks
 *         for each panel
 *             pack it
 *             for each row, add the terms of its mask
 *             after the last block, run the epilogue
 *
 * Zero times an infinity is NaN. So a panel with any number that is not finite skips no term.
 */
#include "codegen/cpu/matmul.h"

static int64_t unit_rows(const Tiling *t) {
    return t->block_strips * t->tile_rows;
}

int64_t lay_out_sparse_scratch(MatmulEmitter *p, Ssa scratch) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    int64_t panel = SPARSE_DEPTH * t->panel_columns, sums = unit_rows(t) * t->block_columns;
    int64_t copy = unit_rows(t) * SPARSE_DEPTH;
    p->packed = scratch;
    p->sums = element_after(e, t->dtype, p->packed, panel);
    p->left_copy = element_after(e, t->dtype, p->sums, sums);
    p->masks = element_after(e, t->dtype, p->left_copy, copy);
    return (panel + sums + copy) * t->element_bytes + unit_rows(t) * dtype_bytes(DT_I64);
}

/* Binds the strip's line, and returns its rows. Only the last strip of a line may be short. */
static Range enter_strip(MatmulEmitter *p, Ssa strip) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Ssa first = index_times(e, bind_line(p, strip), t->tile_rows);
    return (Range){first,
                   index_min(e, index_plus(e, first, t->tile_rows), index_dim(e, t->row_extent))};
}

/* The places of a strip's rows among those of the unit. */
static Range places_of(const MatmulEmitter *p, Range rows) {
    Ssa first = index_times(p->e, p->strip, p->t.tile_rows);
    return (Range){first, index_add(p->e, first, index_subtract(p->e, rows.end, rows.begin))};
}

static Ssa copied_row(const MatmulEmitter *p, Ssa place) {
    return moved(p, p->left_copy, place, SPARSE_DEPTH);
}

static Ssa mask_address(const MatmulEmitter *p, Ssa place) {
    return element_address(p->e, DT_I64, p->masks, place);
}

/* A bit for each term of the block, which has one at least. */
static Ssa all_terms(const MatmulEmitter *p) {
    Emitter *e = p->e;
    Ssa terms = index_subtract(e, p->depth.end, p->depth.begin);
    return LLVMBuildLShr(e->builder, index_constant(e, -1),
                         index_subtract(e, index_constant(e, SPARSE_DEPTH), terms), "");
}

/* Where rows lie side by side, as in `dy.T`, they are transposed in registers. */
static void copy_strip(const MatmulEmitter *p, Range rows) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Lanes lanes = {NO_LANE_AXIS, {t->depth_axis, t->lanes, t->lanes}};
    if (stride_of(t->left, t->row_axis) == 1)
        lanes.major = (LaneAxis){t->row_axis, SPARSE_ROWS / 2, SPARSE_ROWS / 2};
    Affine layout = {0};
    layout.strides[t->row_axis] = DIM(SPARSE_DEPTH);
    layout.strides[t->depth_axis] = DIM(1);

    Point point = p->point;
    point.lanes = point.full_lanes = lanes;
    Ssa first = copied_row(p, places_of(p, rows).begin);
    for (Sweep row = {.axis = t->row_axis, .range = rows}; sweep_next(&point, &row);) {
        for (Sweep term = {.axis = t->depth_axis, .range = p->depth}; sweep_next(&point, &term);) {
            Ssa down = index_subtract(e, point.positions[row.axis], rows.begin);
            Ssa along = index_subtract(e, point.positions[term.axis], p->depth.begin);
            Ssa values = load_block(e, t->dtype, operand_address(p, &point, t->left),
                                    lanes_block(point.lanes, ALL_AXES(MAX_AXES), &t->left->index));
            store_block(e, t->dtype, moved(p, moved(p, first, down, SPARSE_DEPTH), along, 1),
                        lanes_block(point.lanes, ALL_AXES(MAX_AXES), &layout), values);
        }
    }
}

/* A bit for each lane that is not zero. */
static Ssa nonzero_bits(Emitter *e, Ssa values) {
    Ssa differs =
        LLVMBuildFCmp(e->builder, LLVMRealUNE, values, LLVMConstNull(LLVMTypeOf(values)), "");
    return LLVMBuildBitCast(e->builder, differs,
                            LLVMIntTypeInContext(e->context, (unsigned)lanes_of(values)), "");
}

static void copy_left(MatmulEmitter *p) {
    Emitter *e = p->e;
    Loop strip = loop_begin(e, p->strips, 1, NOTHING_CARRIED);
    Range rows = enter_strip(p, strip.index);
    copy_strip(p, rows);
    Loop place = loop_begin(e, places_of(p, rows), 1, NOTHING_CARRIED);
    Ssa row =
        load_run(e, p->t.dtype, copied_row(p, place.index), DENSE_RUN(SPARSE_DEPTH, SPARSE_DEPTH));
    store_run(e, DT_I64, mask_address(p, place.index), SINGLE_RUN,
              LLVMBuildAnd(e->builder, nonzero_bits(e, row), all_terms(p), ""));
    loop_end(e, &place);
    loop_end(e, &strip);
}

static Run panel_run(const Tiling *t) {
    return DENSE_RUN((int)t->panel_columns, (int)t->panel_columns);
}

/* The sums of a row over the terms in `mask`. A `row` of NULL has only zeros. */
static Ssa sum_terms(const MatmulEmitter *p, Ssa row, Ssa mask) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Run run = panel_run(t);
    Ssa zeros = LLVMConstNull(value_type(e, t->dtype, run.width)), state[] = {zeros, mask};
    Ssa count = call_intrinsic(e, "llvm.ctpop", &mask);
    Branch any = branch_begin(e, index_compare(e, LLVMIntNE, mask, 0), (Carried){state, 1});
    Loop turn = loop_begin(e, (Range){index_constant(e, 0), count}, 1, (Carried){state, 2});
    Ssa term = INTRINSIC(e, "llvm.cttz", state[1], always(e));
    Ssa factor =
        row ? load_run(e, t->dtype, moved(p, row, term, 1), (Run){run.width, 1, {0}}) : zeros;
    Ssa weights = load_run(e, t->dtype, moved(p, p->packed, term, t->panel_columns), run);
    state[0] = multiply_add(e, factor, weights, state[0]);
    state[1] = LLVMBuildAnd(e->builder, state[1], index_plus(e, state[1], -1), "");
    loop_end(e, &turn);
    branch_end(e, &any);
    return state[0];
}

/* None, or all of them if a row of zeros would not give zeros. */
static Ssa terms_to_keep(const MatmulEmitter *p) {
    Emitter *e = p->e;
    Ssa all = all_terms(p), spoiled = nonzero_bits(e, sum_terms(p, NULL, all));
    Ssa is_finite =
        LLVMBuildICmp(e->builder, LLVMIntEQ, spoiled, LLVMConstNull(LLVMTypeOf(spoiled)), "");
    return emit_select(e, is_finite, index_constant(e, 0), all);
}

/* The first block adds to +0, so that no skipped term can show in the sign of a zero. */
static void add_row(const MatmulEmitter *p, Ssa place, Ssa kept) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    Ssa mask = load_run(e, DT_I64, mask_address(p, place), SINGLE_RUN);
    Ssa terms = sum_terms(p, copied_row(p, place), LLVMBuildOr(e->builder, mask, kept, ""));
    Ssa address = moved(p, p->sums, place, t->panel_columns);
    Ssa before = LLVMConstNull(LLVMTypeOf(terms));
    Branch resumes = branch_begin(e, p->resumes, (Carried){&before, 1});
    before = load_run(e, t->dtype, address, panel_run(t));
    branch_end(e, &resumes);
    store_run(e, t->dtype, address, panel_run(t), LLVMBuildFAdd(e->builder, terms, before, ""));
}

/* `p` is a unit of one panel. */
static void emit_panel(MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    emit_packing(p);
    Ssa kept = terms_to_keep(p);
    Loop strip = loop_begin(e, p->strips, 1, NOTHING_CARRIED);
    Range rows = enter_strip(p, strip.index), places = places_of(p, rows);
    Loop place = loop_begin(e, places, 1, NOTHING_CARRIED);
    Point corner = block_corner(p);
    point_bind(&corner, t->row_axis,
               index_add(e, rows.begin, index_subtract(e, place.index, places.begin)));
    prefetch_epilogue(p, corner, 1);
    if (t->right_stream.tiles)
        prefetch_right_runs(p, place.index);
    add_row(p, place.index, kept);
    loop_end(e, &place);

    Branch last = branch_begin(e, p->is_last, NOTHING_CARRIED);
    set_matmul_flush_mode(p, false);
    emit_epilogue(p, rows, moved(p, p->sums, places.begin, t->panel_columns));
    set_matmul_flush_mode(p, true);
    branch_end(e, &last);
    loop_end(e, &strip);
}

void emit_sparse_block(MatmulEmitter *p) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    set_matmul_flush_mode(p, true);
    start_streams(p);
    copy_left(p);
    Loop column = loop_begin(e, p->columns, t->panel_columns, NOTHING_CARRIED);
    MatmulEmitter panel = *p;
    Ssa end = index_min(e, index_plus(e, column.index, t->panel_columns), column.end);
    panel.t.block_columns = t->panel_columns;
    panel.columns = panel.span = (Range){column.index, end};
    panel.sums = moved(p, p->sums, index_subtract(e, column.index, p->columns.begin), unit_rows(t));
    if (t->right_stream.tiles) {
        Point beside = block_corner(p);
        bind_column(p, &beside, end);
        panel.next_right = emit_select(e, index_less(e, end, column.end),
                                       operand_address(p, &beside, t->right), p->next_right);
    }
    emit_panel(&panel);
    loop_end(e, &column);
    set_matmul_flush_mode(p, false);
}
