/*
 * A stable bottom-up merge sort of each row, on pairs of an integer key and a position.
 *
 * Where only some places of the order are read, quickselect first drops what cannot land there.
 * For the median, place 3, of 5 9 1 7 3 8 6:
 *
 *   pivot 7: four keys are less, so 5 1 3 6 stay
 *   pivot 3: one is less and one equal, so 5 6 stay, and take the places from 2 on
 *
 * The rounds are limited, so that unlucky pivots cost no more than sorting all does.
 */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/vector.h"

#include <math.h>

enum { PAIR_BYTES = 16, CYCLES_PER_MOVE = 8, FEW_PAIRS = 12 };

#define PAIR DENSE_RUN(2, 2)

/* An i64 that orders as the key does: NaN above all, and both zeros alike. */
static Ssa ordered_key(Emitter *e, DType dtype, Ssa key) {
    if (!dtype_is_float(dtype))
        return emit_cast(e, DT_I64, dtype, key);
    LLVMBuilderRef b = e->builder;
    Ssa real = emit_cast(e, DT_F64, dtype, key);
    Ssa size =
        LLVMBuildBitCast(b, call_intrinsic(e, "llvm.fabs", &real), value_type(e, DT_I64, 1), "");
    Ssa is_negative = LLVMBuildFCmp(b, LLVMRealOLT, real, LLVMConstNull(LLVMTypeOf(real)), "");
    return emit_select(e, LLVMBuildFCmp(b, LLVMRealUNO, real, real, ""),
                       index_constant(e, INT64_MAX),
                       emit_select(e, is_negative, LLVMBuildNeg(b, size, ""), size));
}

static Ssa pair_at(Emitter *e, Ssa pairs, Ssa index) {
    return element_address(e, DT_U8, pairs, index_times(e, index, PAIR_BYTES));
}

static Ssa key_at(Emitter *e, Ssa pairs, Ssa index) {
    return load_run(e, DT_I64, pair_at(e, pairs, index), SINGLE_RUN);
}

static void emit_pairing(Emitter *e, const Kernel *kernel, Ssa keys, Ssa pairs, Dim length) {
    DType dtype = kernel->params.items[0].dtype;
    Loop each = loop_begin(e, range_to(e, length), 1, NOTHING_CARRIED);
    Ssa address = element_address(e, dtype, keys, each.index);
    Ssa key = ordered_key(e, dtype, load_run(e, dtype, address, SINGLE_RUN));
    Ssa pair[] = {kernel->descending ? LLVMBuildNot(e->builder, key, "") : key, each.index};
    store_run(e, DT_I64, pair_at(e, pairs, each.index), PAIR, concatenate(e, pair, 2));
    loop_end(e, &each);
}

/* Merges [start, middle) with [middle, end). It reads, but never takes, the pair at `end`. */
static void emit_merge(Emitter *e, Ssa from, Ssa to, Ssa start, Ssa middle, Ssa end) {
    LLVMBuilderRef b = e->builder;
    Ssa heads[] = {start, middle};
    Loop each = loop_begin(e, (Range){start, end}, 1, (Carried){heads, 2});
    Ssa left = key_at(e, from, heads[0]), right = key_at(e, from, heads[1]);
    Ssa right_is_less = LLVMBuildAnd(b, LLVMBuildICmp(b, LLVMIntSLT, heads[1], end, ""),
                                     LLVMBuildICmp(b, LLVMIntSLT, right, left, ""), "");
    Ssa takes_right =
        LLVMBuildOr(b, LLVMBuildICmp(b, LLVMIntEQ, heads[0], middle, ""), right_is_less, "");
    Ssa taken = pair_at(e, from, emit_select(e, takes_right, heads[1], heads[0]));
    store_run(e, DT_I64, pair_at(e, to, each.index), PAIR, load_run(e, DT_I64, taken, PAIR));
    Ssa advance = emit_cast(e, DT_I64, DT_BOOL, takes_right);
    heads[0] = index_subtract(e, index_plus(e, heads[0], 1), advance);
    heads[1] = index_add(e, heads[1], advance);
    loop_end(e, &each);
}

/* Each round merges runs twice as long, from one buffer into the other. Returns the sorted one. */
static Ssa emit_rounds(Emitter *e, Ssa first, Ssa second, Ssa limit) {
    Ssa buffers[] = {first, second};
    Ssa highest = index_max(e, index_plus(e, limit, -1), index_constant(e, 1));
    Ssa zeros = INTRINSIC(e, "llvm.ctlz", highest, always(e));
    Range rounds = {index_constant(e, 0), index_subtract(e, index_constant(e, 64), zeros)};
    Loop round = loop_begin(e, rounds, 1, (Carried){buffers, 2});
    Ssa from = buffers[0], to = buffers[1];
    Ssa run = LLVMBuildShl(e->builder, index_constant(e, 1), round.index, "");
    Ssa last =
        LLVMBuildLShr(e->builder, index_plus(e, limit, -1), index_plus(e, round.index, 1), "");
    Loop merge =
        loop_begin(e, (Range){index_constant(e, 0), index_plus(e, last, 1)}, 1, NOTHING_CARRIED);
    Ssa start = LLVMBuildMul(e->builder, merge.index, index_times(e, run, 2), "");
    Ssa middle = index_min(e, index_add(e, start, run), limit);
    emit_merge(e, from, to, start, middle, index_min(e, index_add(e, middle, run), limit));
    loop_end(e, &merge);
    buffers[0] = to;
    buffers[1] = from;
    loop_end(e, &round);
    return buffers[0];
}

/* The pairs that are left, and the place in the order that the least of them has. */
enum { PAIRS, SPARE, COUNT, FIRST_PLACE, SELECTION_VALUES };

static Ssa is_at_most(Emitter *e, Ssa a, Ssa b) {
    return LLVMBuildICmp(e->builder, LLVMIntSLE, a, b, "");
}

/* The median of three scattered keys; or their least, if the wanted places are near the start. */
static Ssa choose_pivot(Emitter *e, const Ssa *left, Ssa round, Ssa end) {
    Ssa keys[3];
    for (int i = 0; i < 3; i++) {
        Ssa scattered = index_times(e, index_plus(e, index_times(e, round, 3), i + 1), 2654435761);
        keys[i] = key_at(e, left[PAIRS], index_take_digit(e, &scattered, left[COUNT]));
    }
    Ssa low = index_min(e, keys[0], keys[1]), high = index_max(e, keys[0], keys[1]);
    return emit_select(e, index_less(e, index_times(e, end, 16), left[COUNT]),
                       index_min(e, low, keys[2]), index_max(e, low, index_min(e, high, keys[2])));
}

/* Keeps, in their order, the pairs whose keys are from `low` to `high`. */
static void emit_filter(Emitter *e, Ssa *left, Ssa low, Ssa high) {
    Ssa kept = index_constant(e, 0), from = left[PAIRS], to = left[SPARE];
    Loop each = loop_begin(e, (Range){kept, left[COUNT]}, 1, (Carried){&kept, 1});
    Ssa key = key_at(e, from, each.index);
    store_run(e, DT_I64, pair_at(e, to, kept), PAIR,
              load_run(e, DT_I64, pair_at(e, from, each.index), PAIR));
    Ssa stays = LLVMBuildAnd(e->builder, is_at_most(e, low, key), is_at_most(e, key, high), "");
    kept = index_add(e, kept, emit_cast(e, DT_I64, DT_BOOL, stays));
    loop_end(e, &each);
    left[PAIRS] = to;
    left[SPARE] = from;
    left[COUNT] = kept;
}

static void emit_selection_round(Emitter *e, Ssa *left, Ssa round, Range wanted) {
    Ssa first = index_subtract(e, wanted.begin, left[FIRST_PLACE]),
        end = index_subtract(e, wanted.end, left[FIRST_PLACE]);
    Ssa pivot = choose_pivot(e, left, round, end), zero = index_constant(e, 0);
    Ssa counts[] = {zero, zero}; /* of the keys below the pivot, and of those up to it */
    Loop each = loop_begin(e, (Range){zero, left[COUNT]}, 1, (Carried){counts, 2});
    Ssa key = key_at(e, left[PAIRS], each.index);
    counts[0] = index_add(e, counts[0], emit_cast(e, DT_I64, DT_BOOL, index_less(e, key, pivot)));
    counts[1] = index_add(e, counts[1], emit_cast(e, DT_I64, DT_BOOL, is_at_most(e, key, pivot)));
    loop_end(e, &each);
    Ssa low = index_constant(e, INT64_MIN), high = index_constant(e, INT64_MAX), dropped = zero;
    for (int i = 0; i < 2; i++) {
        Ssa is_past = is_at_most(e, counts[i], first);
        low = emit_select(e, is_past, index_plus(e, pivot, i), low);
        dropped = emit_select(e, is_past, counts[i], dropped);
        high = emit_select(e, is_at_most(e, end, counts[1 - i]), index_plus(e, pivot, -i), high);
    }
    left[FIRST_PLACE] = index_add(e, left[FIRST_PLACE], dropped);
    emit_filter(e, left, low, high);
}

static void emit_selection(Emitter *e, Ssa *left, Range wanted, int64_t longest) {
    Carried carried = {left, SELECTION_VALUES};
    Ssa width = index_subtract(e, wanted.end, wanted.begin);
    Ssa few = index_plus(e, index_times(e, width, 2), FEW_PAIRS);
    Loop round = loop_begin(e, range_to(e, 2 * (int64_t)log2((double)longest)), 1, carried);
    Ssa goes_on = LLVMBuildAnd(e->builder, index_less(e, few, left[COUNT]),
                               index_compare(e, LLVMIntSGT, width, 0), "");
    Branch branch = branch_begin(e, goes_on, carried);
    emit_selection_round(e, left, round.index, wanted);
    branch_end(e, &branch);
    loop_end(e, &round);
}

/* A slice under a guard that fails may lie outside the row. */
static Range wanted_places(Emitter *e, const Kernel *kernel, Ssa length) {
    Ssa zero = index_constant(e, 0);
    return (Range){index_max(e, index_dim(e, kernel->unread[0]), zero),
                   index_subtract(e, length, index_max(e, index_dim(e, kernel->unread[1]), zero))};
}

CpuKernel emit_sort_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    Dim length = kernel_points(kernel, inner), rows = kernel_points(kernel, ~inner);
    double cycles = (double)kernel_points_hint(kernel, ALL_AXES(MAX_AXES)) *
                    MAX(1, ceil(log2((double)dim_hint(length)))) * CYCLES_PER_MOVE;
    CpuKernel result = plan_tasks(kernel, cycles, dim_max(rows));
    int64_t buffer_bytes = (dim_max(length) + 1) * PAIR_BYTES;
    result.scratch_bytes = 2 * buffer_bytes;

    Ssa tasks = task_count_of(e, frame, result);
    Range share = share_of(e, frame->task, tasks, index_dim(e, rows), 1);
    Ssa work = index_times(e, index_subtract(e, share.end, share.begin), length);
    Branch branch = branch_begin(e, index_compare(e, LLVMIntSGT, work, 0), NOTHING_CARRIED);
    Loop row = loop_begin(e, share, 1, NOTHING_CARRIED);
    Ssa first = index_times(e, row.index, length);
    Ssa keys = element_address(e, kernel->params.items[0].dtype, frame->params[0], first);
    emit_pairing(e, kernel, keys, frame->scratch, length);
    Ssa spare = element_after(e, DT_U8, frame->scratch, buffer_bytes);
    Ssa left[SELECTION_VALUES] = {frame->scratch, spare, index_dim(e, length),
                                  index_constant(e, 0)};
    if (dim_max(length) > FEW_PAIRS &&
        !(dim_equal(kernel->unread[0], 0) && dim_equal(kernel->unread[1], 0)))
        emit_selection(e, left, wanted_places(e, kernel, left[COUNT]), dim_max(length));
    Ssa sorted = emit_rounds(e, left[PAIRS], left[SPARE], left[COUNT]);

    first = index_add(e, first, left[FIRST_PLACE]);
    Loop each = loop_begin(e, (Range){index_constant(e, 0), left[COUNT]}, 1, NOTHING_CARRIED);
    Ssa position = element_after(e, DT_I64, pair_at(e, sorted, each.index), 1);
    Ssa place = element_address(e, DT_I64, frame->params[1], index_add(e, first, each.index));
    store_run(e, DT_I64, place, SINGLE_RUN, load_run(e, DT_I64, position, SINGLE_RUN));
    loop_end(e, &each);
    loop_end(e, &row);
    branch_end(e, &branch);
    return result;
}
