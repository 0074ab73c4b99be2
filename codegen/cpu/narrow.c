#include "codegen/cpu/narrow.h"

#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/dot.h"

/* Rows are converted so many terms at a time. */
enum { RUN = INT8_BLOCK, LINE_WORDS = CACHE_LINE_BYTES / 4 };

static int run_words(TileFormat format) {
    return format == FORMAT_INT8 ? INT8_LEFT_WORDS : format == FORMAT_BF16 ? RUN / 2 : RUN;
}

/* An odd number of cache lines, so that the rows of a tile fall in different sets. */
int64_t narrow_row_words(const NarrowRows *rows) {
    int64_t words = ceil_div(rows->most_terms, RUN) * run_words(rows->format);
    return (ceil_div(words, LINE_WORDS) | 1) * LINE_WORDS;
}

int64_t narrow_spare_words(const NarrowRows *rows) {
    return round_up(rows->most_terms, RUN) + RUN;
}

static void gather_axes(Point *point, const NarrowRows *rows, NarrowCopy copy, AxisSet axes) {
    Emitter *e = point->e;
    if (axes) {
        Sweep sweep = sweep_of(point, __builtin_ctz(axes));
        if (copy.part && axes == rows->axes)
            sweep.range = *copy.part;
        while (sweep_next(point, &sweep))
            gather_axes(point, rows, copy, axes & ~AXIS(sweep.axis));
        return;
    }
    const Affine *index = &rows->access->index;
    Ssa from = point_address(point, DT_F32, point->params[rows->access->param], index);
    Ssa terms = load_block(e, DT_F32, from, lanes_block(point->lanes, rows->axes, index));
    Point local = *point;
    int first = __builtin_ctz(rows->axes);
    if (copy.part)
        point_bind(&local, first, index_subtract(e, point->positions[first], copy.part->begin));
    local.bound = rows->axes;
    store_block(e, DT_F32, point_address(&local, DT_F32, copy.spare, &rows->order),
                lanes_block(point->lanes, rows->axes, &rows->order), terms);
}

/* Whether the terms lie side by side where they are, in whole runs. */
static bool is_ready(const Kernel *kernel, const NarrowRows *rows, NarrowCopy copy) {
    for (int axis = 0; axis < kernel->axis_count; axis++)
        if (rows->axes & AXIS(axis) &&
            !dim_equal(rows->access->index.strides[axis], rows->order.strides[axis]))
            return false;
    return LLVMIsAConstantInt(copy.terms) && LLVMConstIntGetSExtValue(copy.terms) % RUN == 0;
}

/* The address of the row's terms, side by side and followed by zeros to a whole run. */
static Ssa dense_terms(Point point, const NarrowRows *rows, NarrowCopy copy) {
    Emitter *e = point.e;
    if (is_ready(point.kernel, rows, copy)) {
        if (copy.part)
            point_bind(&point, __builtin_ctz(rows->axes), copy.part->begin);
        return point_address(&point, DT_F32, point.params[rows->access->param],
                             &rows->access->index);
    }
    int lanes = native_lanes(e->target, DT_F32);
    point.lanes = (Lanes){NO_LANE_AXIS, NO_LANE_AXIS};
    for (int axis = 0; axis < point.kernel->axis_count; axis++) {
        bool is_cut = copy.part && axis == __builtin_ctz(rows->axes);
        if (!(rows->axes & AXIS(axis)) || !dim_equal(rows->order.strides[axis], 1))
            continue;
        /* A sweep's range must be whole steps, unless its extent varies. */
        int width = is_cut && !dim_varies(point.kernel->axes[axis].extent)
                        ? MIN(lanes, rows->part_grain)
                        : lanes;
        point.lanes.minor = (LaneAxis){axis, width, width};
    }
    point.full_lanes = point.lanes;
    gather_axes(&point, rows, copy, rows->axes);
    store_run(e, DT_F32, element_address(e, DT_F32, copy.spare, copy.terms), DENSE_RUN(RUN, RUN),
              LLVMConstNull(value_type(e, DT_F32, RUN)));
    return copy.spare;
}

static Ssa every_other(Emitter *e, Ssa terms, int first) {
    int picks[RUN / 2];
    for (int i = 0; i < RUN / 2; i++)
        picks[i] = 2 * i + first;
    return shuffle(e, terms, NULL, picks, RUN / 2);
}

/* As bits, among which a NaN is the greatest. */
static Ssa magnitudes(Emitter *e, Ssa x) {
    return LLVMBuildBitCast(e->builder, call_intrinsic(e, "llvm.fabs", &x),
                            value_type(e, DT_I32, lanes_of(x)), "");
}

/*
 * The scale brings each term, and the sum of each pair, within 127. Rounded, a pair then adds up to
 * at most 128, as `dot_int8` needs:
 *
 *     terms  0.9  0.7 | -1.0  0.2      largest: 0.9 + 0.7      bytes  71  56 | -79  16
 */
static void store_int8_block(Emitter *e, Ssa terms, Ssa to) {
    const double rounder = 0x1.8p23; /* a sum with this has its nearest integer in its low bits */
    const double least = 0x1p-100;   /* its reciprocal is finite */
    LLVMBuilderRef b = e->builder;
    LLVMTypeRef real = value_type(e, DT_F32, 1), integer = value_type(e, DT_I32, 1);
    int picks[RUN];
    for (int i = 0; i < RUN; i++)
        picks[i] = i ^ 1;
    Ssa pairs = LLVMBuildFAdd(b, terms, shuffle(e, terms, NULL, picks, RUN), "");
    Ssa both = INTRINSIC(e, "llvm.smax", magnitudes(e, terms), magnitudes(e, pairs));
    Ssa bits = INTRINSIC(e, "llvm.smax", call_intrinsic(e, "llvm.vector.reduce.smax", &both),
                         LLVMConstBitCast(real_constant(real, least), integer));
    Ssa largest = LLVMBuildBitCast(b, bits, real, "");
    Ssa factor = LLVMBuildFDiv(b, real_constant(real, INT8_MOST), largest, "");
    Ssa scaled = LLVMBuildFMul(
        b, terms, broadcast(e, factor, 1, (Block){SINGLE_RUN, DENSE_RUN(RUN, RUN)}), "");
    Ssa numbers =
        LLVMBuildBitCast(b, LLVMBuildFAdd(b, scaled, real_constant(LLVMTypeOf(terms), rounder), ""),
                         value_type(e, DT_I32, RUN), "");
    store_run(e, DT_U8, to, DENSE_RUN(RUN, RUN), emit_cast(e, DT_U8, DT_I32, numbers));
    /* An infinity has left no signs to go by, so it gives a NaN. */
    Ssa scale =
        LLVMBuildFAdd(b, LLVMBuildFMul(b, largest, real_constant(real, 1.0 / INT8_MOST), ""),
                      LLVMBuildFSub(b, largest, largest, ""), "");
    store_run(e, DT_F32, element_after(e, DT_F32, to, INT8_LEFT_SCALE), SINGLE_RUN, scale);
    /* The rounder's own bits overflow out of this product. */
    Ssa sum = call_intrinsic(e, "llvm.vector.reduce.add", &numbers);
    store_run(e, DT_I32, element_after(e, DT_I32, to, INT8_LEFT_START), SINGLE_RUN,
              LLVMBuildMul(b, sum, integer_constant(integer, -dot_int8_offset(e->target)), ""));
}

void copy_narrow_row(const Point *point, const NarrowRows *rows, NarrowCopy copy) {
    Emitter *e = point->e;
    Ssa from = dense_terms(*point, rows, copy);
    Range runs = {index_constant(e, 0), index_divide_up(e, copy.terms, index_constant(e, RUN))};
    Loop run = loop_begin(e, runs, 1, NOTHING_CARRIED);
    Ssa terms =
        load_run(e, DT_F32, element_address(e, DT_F32, from, index_times(e, run.index, RUN)),
                 DENSE_RUN(RUN, RUN));
    int words = run_words(rows->format);
    Ssa to = element_address(e, DT_F32, copy.to, index_times(e, run.index, words));
    if (rows->format == FORMAT_INT8)
        store_int8_block(e, terms, to);
    else if (rows->format == FORMAT_BF16)
        store_run(e, DT_I32, to, DENSE_RUN(words, words),
                  pair_up(e, every_other(e, terms, 0), every_other(e, terms, 1)));
    else
        store_run(e, DT_F32, to, DENSE_RUN(words, words),
                  rows->rounds ? round_to_bf16(e, terms) : terms);
    loop_end(e, &run);
}
