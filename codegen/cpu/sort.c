/*
 * A stable sort of each row: a bottom-up merge sort of a few pairs, and a radix sort of many.
 * selection.c first drops those whose places nothing reads.
 */
#include "codegen/cpu/sort.h"

#include <math.h>

#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/kernels.h"

enum { CYCLES_PER_MOVE = 8, MOST_MOVES = 6, LEAST_RADIX_PAIRS = 64 };
/* A long row takes fewer passes with longer digits, and can afford their counters. */
enum { SHORT_DIGIT_BITS = 8, LONG_DIGIT_BITS = 11, LONG_ROW = 8192 };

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
    copy_pair(e, pair_at(e, to, each.index), taken);
    Ssa advance = emit_cast(e, DT_I64, DT_BOOL, takes_right);
    heads[0] = index_subtract(e, index_plus(e, heads[0], 1), advance);
    heads[1] = index_add(e, heads[1], advance);
    loop_end(e, &each);
}

/* Each round merges runs twice as long, from one buffer into the other. */
static void emit_merge_sort(Emitter *e, Ssa *row) {
    Ssa limit = row[COUNT];
    Ssa highest = index_max(e, index_plus(e, limit, -1), index_constant(e, 1));
    Ssa zeros = INTRINSIC(e, "llvm.ctlz", highest, always(e));
    Range rounds = {index_constant(e, 0), index_subtract(e, index_constant(e, 64), zeros)};
    Loop round = loop_begin(e, rounds, 1, (Carried){row, 2});
    Ssa from = row[PAIRS], to = row[SPARE];
    Ssa run = LLVMBuildShl(e->builder, index_constant(e, 1), round.index, "");
    Ssa last =
        LLVMBuildLShr(e->builder, index_plus(e, limit, -1), index_plus(e, round.index, 1), "");
    Loop merge =
        loop_begin(e, (Range){index_constant(e, 0), index_plus(e, last, 1)}, 1, NOTHING_CARRIED);
    Ssa start = LLVMBuildMul(e->builder, merge.index, index_times(e, run, 2), "");
    Ssa middle = index_min(e, index_add(e, start, run), limit);
    emit_merge(e, from, to, start, middle, index_min(e, index_add(e, middle, run), limit));
    loop_end(e, &merge);
    swap_buffers(row);
    loop_end(e, &round);
}

/* One pass of a radix sort, by some bits of each key's distance from the least. */
typedef struct {
    Ssa counters, least, shift;
    int bits;
    int leading; /* how many digits to sort by before looking for ties, or 0 for all */
} Digit;

/* The digit and all above it. */
static Ssa high_bits(Emitter *e, const Digit *digit, Ssa pairs, Ssa index) {
    Ssa distance = LLVMBuildSub(e->builder, key_at(e, pairs, index), digit->least, "");
    return LLVMBuildLShr(e->builder, distance, digit->shift, "");
}

/* Counts a pair with its digit, and gives that digit's count before it. */
static Ssa count_pair(Emitter *e, const Digit *digit, Ssa pairs, Ssa index) {
    Ssa number = LLVMBuildAnd(e->builder, high_bits(e, digit, pairs, index),
                              index_constant(e, (1 << digit->bits) - 1), "");
    Ssa counter = element_address(e, DT_I64, digit->counters, number);
    Ssa before = load_run(e, DT_I64, counter, SINGLE_RUN);
    store_run(e, DT_I64, counter, SINGLE_RUN, index_plus(e, before, 1));
    return before;
}

static void emit_radix_pass(Emitter *e, const Digit *digit, Ssa *row) {
    Ssa zero = index_constant(e, 0), start = zero;
    Range digits = range_to(e, 1 << digit->bits), pairs = {zero, row[COUNT]};
    int lanes = native_lanes(e->target, DT_I64);
    Loop each = loop_begin(e, digits, lanes, NOTHING_CARRIED);
    store_run(e, DT_I64, element_address(e, DT_I64, digit->counters, each.index),
              DENSE_RUN(lanes, lanes), LLVMConstNull(value_type(e, DT_I64, lanes)));
    loop_end(e, &each);

    each = loop_begin(e, pairs, 1, NOTHING_CARRIED);
    count_pair(e, digit, row[PAIRS], each.index);
    loop_end(e, &each);

    each = loop_begin(e, digits, 1, (Carried){&start, 1});
    Ssa counter = element_address(e, DT_I64, digit->counters, each.index);
    Ssa count = load_run(e, DT_I64, counter, SINGLE_RUN);
    store_run(e, DT_I64, counter, SINGLE_RUN, start);
    start = index_add(e, start, count);
    loop_end(e, &each);

    each = loop_begin(e, pairs, 1, NOTHING_CARRIED);
    Ssa place = count_pair(e, digit, row[PAIRS], each.index);
    copy_pair(e, pair_at(e, row[SPARE], place), pair_at(e, row[PAIRS], each.index));
    loop_end(e, &each);
    swap_buffers(row);
}

/* The low bits of the keys' distances that a sort by their leading digits leaves out. */
static Ssa skipped_bits(Emitter *e, Digit digit, Ssa bits) {
    Ssa rest = index_plus(e, bits, -digit.leading * digit.bits);
    return emit_select(e, index_compare(e, LLVMIntSGT, rest, digit.bits), rest,
                       index_constant(e, 0));
}

static void emit_sort(Emitter *e, Digit digit, Ssa *row, int64_t longest);

/* Sorts the pairs from `start` up to `end`, and leaves them in their own buffer. */
static void emit_run_sort(Emitter *e, Digit digit, const Ssa *row, Ssa start, Ssa end) {
    Ssa pairs = pair_at(e, row[PAIRS], start), count = index_subtract(e, end, start);
    Ssa run[ROW_VALUES] = {pairs, pair_at(e, row[SPARE], start), count};
    digit.leading = 0;
    emit_sort(e, digit, run, INT64_MAX);
    Loop each = loop_begin(e, (Range){index_constant(e, 0), count}, 1, NOTHING_CARRIED);
    copy_pair(e, pair_at(e, pairs, each.index), pair_at(e, run[PAIRS], each.index));
    loop_end(e, &each);
}

/* Sorts each run of pairs whose keys differ only in their lowest `digit.shift` bits. */
static void emit_tie_sorts(Emitter *e, Digit digit, const Ssa *row) {
    Ssa start = index_constant(e, 0);
    Loop each = loop_begin(e, (Range){start, row[COUNT]}, 1, (Carried){&start, 1});
    Ssa next = index_plus(e, each.index, 1);
    Ssa differs = LLVMBuildICmp(e->builder, LLVMIntNE, high_bits(e, &digit, row[PAIRS], each.index),
                                high_bits(e, &digit, row[PAIRS], next), "");
    Ssa ends_run = emit_select(e, index_less(e, next, row[COUNT]), differs, always(e));
    Ssa has_ties = LLVMBuildAnd(e->builder, ends_run, index_less(e, start, each.index), "");
    Branch ties = branch_begin(e, has_ties, NOTHING_CARRIED);
    emit_run_sort(e, digit, row, start, next);
    branch_end(e, &ties);
    start = emit_select(e, ends_run, next, start);
    loop_end(e, &each);
}

/*
 * The lowest digit first. Keys that lie close together have few digits. Of keys that have many, the
 * leading ones tell nearly all apart, and only those that tie are sorted by the rest.
 */
static void emit_radix_sort(Emitter *e, Digit digit, Ssa *row) {
    Ssa zero = index_constant(e, 0);
    Ssa ends[] = {index_constant(e, INT64_MAX), index_constant(e, INT64_MIN)};
    Loop each = loop_begin(e, (Range){zero, row[COUNT]}, 1, (Carried){ends, 2});
    Ssa key = key_at(e, row[PAIRS], each.index);
    ends[0] = INTRINSIC(e, "llvm.smin", ends[0], key);
    ends[1] = INTRINSIC(e, "llvm.smax", ends[1], key);
    loop_end(e, &each);
    Ssa span = LLVMBuildOr(e->builder, LLVMBuildSub(e->builder, ends[1], ends[0], ""),
                           index_constant(e, 1), "");
    Ssa bits = index_subtract(e, index_constant(e, 64), INTRINSIC(e, "llvm.ctlz", span, always(e)));
    Ssa skipped = digit.leading ? skipped_bits(e, digit, bits) : zero;
    Loop pass = loop_begin(e, (Range){skipped, bits}, digit.bits, (Carried){row, 2});
    digit.least = ends[0];
    digit.shift = pass.index;
    emit_radix_pass(e, &digit, row);
    loop_end(e, &pass);
    if (!digit.leading)
        return;
    digit.shift = skipped;
    Branch rest = branch_begin(e, index_less(e, zero, skipped), NOTHING_CARRIED);
    emit_tie_sorts(e, digit, row);
    branch_end(e, &rest);
}

static void emit_sort(Emitter *e, Digit digit, Ssa *row, int64_t longest) {
    if (longest < LEAST_RADIX_PAIRS) {
        emit_merge_sort(e, row);
        return;
    }
    Ssa are_few = index_compare(e, LLVMIntSLT, row[COUNT], LEAST_RADIX_PAIRS);
    Branch few = branch_begin(e, are_few, (Carried){row, 2});
    emit_merge_sort(e, row);
    branch_end(e, &few);
    Branch many = branch_begin(e, LLVMBuildNot(e->builder, are_few, ""), (Carried){row, 2});
    emit_radix_sort(e, digit, row);
    branch_end(e, &many);
}

static void emit_positions(Emitter *e, const Ssa *row, Ssa order) {
    order = element_address(e, DT_I64, order, row[FIRST_PLACE]);
    Loop each = loop_begin(e, (Range){index_constant(e, 0), row[COUNT]}, 1, NOTHING_CARRIED);
    Ssa position = element_after(e, DT_I64, pair_at(e, row[PAIRS], each.index), 1);
    store_run(e, DT_I64, element_address(e, DT_I64, order, each.index), SINGLE_RUN,
              load_run(e, DT_I64, position, SINGLE_RUN));
    loop_end(e, &each);
}

/* Enough for four times as many values as there are keys. Floats share most of their exponent. */
static int leading_digits(DType dtype, int64_t length, int digit_bits) {
    if (dtype_bytes(dtype) < 8)
        return 0;
    return (int)ceil(log2(4.0 * (double)MAX(length, 1)) / digit_bits) + dtype_is_float(dtype);
}

CpuKernel emit_sort_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    Dim length = kernel_points(kernel, inner), rows = kernel_points(kernel, ~inner);
    double moves = MIN(MOST_MOVES, MAX(1, ceil(log2((double)dim_hint(length)))));
    double cycles =
        (double)kernel_points_hint(kernel, ALL_AXES(MAX_AXES)) * moves * CYCLES_PER_MOVE;
    CpuKernel result = plan_tasks(kernel, cycles, dim_max(rows));
    int64_t buffer_bytes = (dim_max(length) + 1) * PAIR_BYTES;
    Digit digit = {element_after(e, DT_U8, frame->scratch, 2 * buffer_bytes),
                   .bits = dim_hint(length) < LONG_ROW ? SHORT_DIGIT_BITS : LONG_DIGIT_BITS};
    digit.leading = leading_digits(kernel->params.items[0].dtype, dim_hint(length), digit.bits);
    result.scratch_bytes = 2 * buffer_bytes + ((int64_t)sizeof(int64_t) << digit.bits);

    Ssa tasks = task_count_of(e, frame, result);
    Range share = share_of(e, frame->task, tasks, index_dim(e, rows), 1);
    Ssa work = index_times(e, index_subtract(e, share.end, share.begin), length);
    Branch branch = branch_begin(e, index_compare(e, LLVMIntSGT, work, 0), NOTHING_CARRIED);
    Loop each = loop_begin(e, share, 1, NOTHING_CARRIED);
    Ssa first = index_times(e, each.index, length), zero = index_constant(e, 0);
    Ssa keys = element_address(e, kernel->params.items[0].dtype, frame->params[0], first);
    Ssa row[ROW_VALUES] = {frame->scratch, element_after(e, DT_U8, frame->scratch, buffer_bytes),
                           zero, zero};
    emit_wanted_pairs(e, kernel, keys, row);
    emit_sort(e, digit, row, dim_max(length));
    emit_positions(e, row, element_address(e, DT_I64, frame->params[1], first));
    loop_end(e, &each);
    branch_end(e, &branch);
    return result;
}
