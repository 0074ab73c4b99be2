/* A stable bottom-up merge sort of each row, on pairs of an integer key and a position. */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/vector.h"

#include <math.h>

enum { PAIR_BYTES = 16, CYCLES_PER_MOVE = 8 };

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
    Ssa left = load_run(e, DT_I64, pair_at(e, from, heads[0]), SINGLE_RUN);
    Ssa right = load_run(e, DT_I64, pair_at(e, from, heads[1]), SINGLE_RUN);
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
static Ssa emit_rounds(Emitter *e, Ssa first, Ssa second, Dim length) {
    Ssa buffers[] = {first, second}, limit = index_dim(e, length);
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
    Ssa sorted = emit_rounds(e, frame->scratch, spare, length);

    Loop each = loop_begin(e, range_to(e, length), 1, NOTHING_CARRIED);
    Ssa position = element_after(e, DT_I64, pair_at(e, sorted, each.index), 1);
    Ssa place = element_address(e, DT_I64, frame->params[1], index_add(e, first, each.index));
    store_run(e, DT_I64, place, SINGLE_RUN, load_run(e, DT_I64, position, SINGLE_RUN));
    loop_end(e, &each);
    loop_end(e, &row);
    branch_end(e, &branch);
    return result;
}
