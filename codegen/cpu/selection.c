/*
 * Where only some places of a row's order are read, drops the keys that cannot land there.
 *
 * If those are the first few, k of them, the row is dealt into k groups or more. Each has a key up
 * to the largest of the groups' minima, so no key above that is wanted. For k = 2:
 *
 *   5 9 1 7 3 8 6 4      the groups 5 1 3 6 and 9 7 8 4 have the minima 1 and 4, so 1 3 4 stay
 *
 * Quickselect goes on from there. For the median, place 3, of 5 9 1 7 3 8 6:
 *
 *   pivot 7: four keys are less, so 5 1 3 6 stay
 *   pivot 3: one is less and one equal, so 5 6 stay, and take the places from 2 on
 *
 * Its rounds are limited, so that unlucky pivots cost no more than sorting all does.
 */
#include <math.h>

#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/sort.h"

/* Shorter groups would drop too few keys. */
enum { LEAST_GROUP = 8 };

static Ssa is_at_most(Emitter *e, Ssa a, Ssa b) {
    return LLVMBuildICmp(e->builder, LLVMIntSLE, a, b, "");
}

/* The median of three scattered keys; or their least, if the wanted places are near the start. */
static Ssa choose_pivot(Emitter *e, const Ssa *row, Ssa round, Ssa end) {
    Ssa keys[3];
    for (int i = 0; i < 3; i++) {
        Ssa scattered = index_times(e, index_plus(e, index_times(e, round, 3), i + 1), 2654435761);
        keys[i] = key_at(e, row[PAIRS], index_take_digit(e, &scattered, row[COUNT]));
    }
    Ssa low = index_min(e, keys[0], keys[1]), high = index_max(e, keys[0], keys[1]);
    return emit_select(e, index_less(e, index_times(e, end, 16), row[COUNT]),
                       index_min(e, low, keys[2]), index_max(e, low, index_min(e, high, keys[2])));
}

/* Keeps, in their order, the pairs whose keys are from `low` to `high`. */
static void emit_filter(Emitter *e, Ssa *row, Ssa low, Ssa high) {
    Ssa kept = index_constant(e, 0), from = row[PAIRS], to = row[SPARE];
    Loop each = loop_begin(e, (Range){kept, row[COUNT]}, 1, (Carried){&kept, 1});
    Ssa key = key_at(e, from, each.index);
    copy_pair(e, pair_at(e, to, kept), pair_at(e, from, each.index));
    Ssa stays = LLVMBuildAnd(e->builder, is_at_most(e, low, key), is_at_most(e, key, high), "");
    kept = index_add(e, kept, emit_cast(e, DT_I64, DT_BOOL, stays));
    loop_end(e, &each);
    swap_buffers(row);
    row[COUNT] = kept;
}

static void emit_selection_round(Emitter *e, Ssa *row, Ssa round, Range wanted) {
    Ssa first = index_subtract(e, wanted.begin, row[FIRST_PLACE]),
        end = index_subtract(e, wanted.end, row[FIRST_PLACE]);
    Ssa pivot = choose_pivot(e, row, round, end), zero = index_constant(e, 0);
    Ssa counts[] = {zero, zero}; /* of the keys below the pivot, and of those up to it */
    Loop each = loop_begin(e, (Range){zero, row[COUNT]}, 1, (Carried){counts, 2});
    Ssa key = key_at(e, row[PAIRS], each.index);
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
    row[FIRST_PLACE] = index_add(e, row[FIRST_PLACE], dropped);
    emit_filter(e, row, low, high);
}

static void emit_selection(Emitter *e, Ssa *row, Range wanted, int64_t longest) {
    Carried carried = {row, ROW_VALUES};
    Ssa width = index_subtract(e, wanted.end, wanted.begin);
    Ssa few = index_plus(e, index_times(e, width, 2), FEW_PAIRS);
    Loop round = loop_begin(e, range_to(e, 2 * (int64_t)log2((double)longest)), 1, carried);
    Ssa goes_on = LLVMBuildAnd(e->builder, index_less(e, few, row[COUNT]),
                               index_compare(e, LLVMIntSGT, width, 0), "");
    Branch branch = branch_begin(e, goes_on, carried);
    emit_selection_round(e, row, round.index, wanted);
    branch_end(e, &branch);
    loop_end(e, &round);
}

/* A slice under a guard that fails may lie outside the row. */
static Range wanted_places(Emitter *e, const Kernel *kernel, Ssa length) {
    Ssa zero = index_constant(e, 0);
    return (Range){index_max(e, index_dim(e, kernel->unread[0]), zero),
                   index_subtract(e, length, index_max(e, index_dim(e, kernel->unread[1]), zero))};
}

/* Appends the keys of a range that is not empty; with a bound, only those up to it. */
static void emit_pairing(Emitter *e, const Kernel *kernel, Ssa keys, Range range, Ssa bound,
                         Ssa *row) {
    Loop each = loop_begin(e, range, 1, (Carried){&row[COUNT], 1});
    Ssa key = widened_key(e, load_ordered_keys(e, kernel, keys, each.index, 1));
    Ssa pair = pair_at(e, row[PAIRS], row[COUNT]);
    store_run(e, DT_I64, pair, SINGLE_RUN, key);
    store_run(e, DT_I64, element_after(e, DT_I64, pair, 1), SINGLE_RUN, each.index);
    Ssa stays = bound ? is_at_most(e, key, bound) : always(e);
    row[COUNT] = index_add(e, row[COUNT], emit_cast(e, DT_I64, DT_BOOL, stays));
    loop_end(e, &each);
}

/* A group is one lane of one of `blocks` blocks, which have `block_length` keys each. */
static Ssa largest_minimum(Emitter *e, const Kernel *kernel, Ssa keys, Ssa blocks, Ssa block_length,
                           int lanes) {
    Ssa bound = index_constant(e, INT64_MIN);
    Loop block = loop_begin(e, (Range){index_constant(e, 0), blocks}, 1, (Carried){&bound, 1});
    Ssa first = index_multiply(e, block.index, block_length);
    Ssa minima = load_ordered_keys(e, kernel, keys, first, lanes);
    Range rest = {index_plus(e, first, lanes), index_add(e, first, block_length)};
    Loop each = loop_begin(e, rest, lanes, (Carried){&minima, 1});
    minima =
        INTRINSIC(e, "llvm.smin", minima, load_ordered_keys(e, kernel, keys, each.index, lanes));
    loop_end(e, &each);
    Ssa largest = widened_key(e, call_intrinsic(e, "llvm.vector.reduce.smax", &minima));
    bound = INTRINSIC(e, "llvm.smax", bound, largest);
    loop_end(e, &block);
    return bound;
}

/* Most vectors have no key up to the bound. The row has at least one whole vector. */
static void emit_pairs_up_to(Emitter *e, const Kernel *kernel, Ssa keys, Ssa length, Ssa bound,
                             int lanes, Ssa *row) {
    Carried count = {&row[COUNT], 1};
    Loop each = loop_begin(e, (Range){index_constant(e, 0), length}, lanes, count);
    Ssa end = index_min(e, index_plus(e, each.index, lanes), length);
    Ssa vector = load_ordered_keys(e, kernel, keys, index_plus(e, end, -lanes), lanes);
    Ssa limit =
        LLVMBuildIntCast2(e->builder, bound, LLVMGetElementType(LLVMTypeOf(vector)), true, "");
    limit = broadcast(e, limit, 1, (Block){SINGLE_RUN, DENSE_RUN(lanes, lanes)});
    Branch some = branch_begin(e, any_lane(e, is_at_most(e, vector, limit)), count);
    emit_pairing(e, kernel, keys, (Range){each.index, end}, bound, row);
    branch_end(e, &some);
    loop_end(e, &each);
}

/* Pairs nothing if the groups would be too short. */
static void emit_least_pairs(Emitter *e, const Kernel *kernel, Ssa keys, Ssa length, Ssa wanted,
                             Ssa *row) {
    int lanes = native_lanes(e->target, DT_I32);
    Ssa width = index_constant(e, lanes);
    Ssa blocks = index_divide_up(e, index_max(e, wanted, width), width);
    Ssa group = index_divide(e, length, index_times(e, blocks, lanes));
    Branch branch = branch_begin(e, index_compare(e, LLVMIntSGE, group, LEAST_GROUP),
                                 (Carried){&row[COUNT], 1});
    Ssa bound = largest_minimum(e, kernel, keys, blocks, index_times(e, group, lanes), lanes);
    emit_pairs_up_to(e, kernel, keys, length, bound, lanes, row);
    branch_end(e, &branch);
}

void emit_wanted_pairs(Emitter *e, const Kernel *kernel, Ssa keys, Ssa *row) {
    Dim extent = kernel_points(kernel, kernel_axes_of(kernel, AXIS_INNER));
    Ssa length = index_dim(e, extent);
    Range wanted = wanted_places(e, kernel, length);
    bool selects = dim_max(extent) > FEW_PAIRS &&
                   !(dim_equal(kernel->unread[0], 0) && dim_equal(kernel->unread[1], 0));
    if (selects)
        emit_least_pairs(e, kernel, keys, length, wanted.end, row);
    Branch all =
        branch_begin(e, index_compare(e, LLVMIntEQ, row[COUNT], 0), (Carried){&row[COUNT], 1});
    emit_pairing(e, kernel, keys, range_to(e, extent), NULL, row);
    branch_end(e, &all);
    if (selects)
        emit_selection(e, row, wanted, dim_max(extent));
}
