#include "codegen/cpu/vector.h"

#include <llvm/Config/llvm-config.h>
#include <stdlib.h>

/* Up to this stride, loading all that lies between the elements beats loading each one. */
enum { MAX_SPANNED_STRIDE = 3 };

static Ssa lane_number(Emitter *e, int lane) {
    return integer_constant(value_type(e, DT_I32, 1), lane);
}

static Ssa as_vector(Emitter *e, Ssa value) {
    if (lanes_of(value) > 1)
        return value;
    Ssa empty = LLVMGetPoison(LLVMVectorType(LLVMTypeOf(value), 1));
    return LLVMBuildInsertElement(e->builder, empty, value, lane_number(e, 0), "");
}

Ssa shuffle(Emitter *e, Ssa a, Ssa b, const int *picks, int count) {
    bool changes = count != lanes_of(a);
    Ssa mask[MAX_LANES];
    for (int i = 0; i < count; i++) {
        changes |= picks[i] != i;
        mask[i] = lane_number(e, picks[i]);
    }
    if (!changes)
        return a;
    if (count == 1 && picks[0] < lanes_of(a))
        return LLVMBuildExtractElement(e->builder, a, mask[0], "");
    a = as_vector(e, a);
    b = b ? as_vector(e, b) : LLVMConstNull(LLVMTypeOf(a));
    return LLVMBuildShuffleVector(e->builder, a, b, LLVMConstVector(mask, (unsigned)count), "");
}

Ssa take_lanes(Emitter *e, Ssa vector, int first, int count) {
    int picks[MAX_LANES];
    for (int i = 0; i < count; i++)
        picks[i] = MIN(first + i, lanes_of(vector));
    return shuffle(e, vector, NULL, picks, count);
}

Ssa concatenate(Emitter *e, Ssa *parts, int count) {
    int picks[MAX_LANES];
    for (int i = 0; i < count * lanes_of(parts[0]); i++)
        picks[i] = i;
    for (; count > 1; count /= 2)
        for (int i = 0; i < count / 2; i++)
            parts[i] =
                shuffle(e, parts[2 * i], parts[2 * i + 1], picks, 2 * lanes_of(parts[2 * i]));
    return parts[0];
}

Ssa broadcast(Emitter *e, Ssa value, int rows, Block block) {
    int columns = lanes_of(value) / rows, picks[MAX_LANES];
    for (int i = 0; i < block_lanes(block); i++)
        picks[i] = i / block.minor.width % rows * columns + i % columns;
    return shuffle(e, value, NULL, picks, block_lanes(block));
}

static Ssa transposed(Emitter *e, Ssa value, int rows) {
    int lanes = lanes_of(value), picks[MAX_LANES];
    for (int i = 0; i < lanes; i++)
        picks[i] = i % rows * (lanes / rows) + i / rows;
    return shuffle(e, value, NULL, picks, lanes);
}

static Ssa load_adjacent(Emitter *e, DType dtype, Ssa address, int count) {
    Ssa load = LLVMBuildLoad2(e->builder, value_type(e, dtype, count), address, "");
    LLVMSetAlignment(load, (unsigned)dtype_bytes(dtype));
    return load;
}

static void store_adjacent(Emitter *e, DType dtype, Ssa address, Ssa value) {
    LLVMSetAlignment(LLVMBuildStore(e->builder, value, address), (unsigned)dtype_bytes(dtype));
}

/* Bools are moved as bytes. */
static DType stored_dtype(DType dtype) {
    return dtype == DT_BOOL ? DT_U8 : dtype;
}

static Ssa from_stored(Emitter *e, DType dtype, Ssa value) {
    if (dtype != DT_BOOL)
        return value;
    return LLVMBuildICmp(e->builder, LLVMIntNE, value, LLVMConstNull(LLVMTypeOf(value)), "");
}

static Ssa to_stored(Emitter *e, DType dtype, Ssa value) {
    if (dtype != DT_BOOL)
        return value;
    return LLVMBuildZExt(e->builder, value, value_type(e, DT_U8, lanes_of(value)), "");
}

static bool is_lane_used(Block block, int lane) {
    return lane / block.minor.width < block.major.count &&
           lane % block.minor.width < block.minor.count;
}

static Dim offset_in(Block block, int row, int column) {
    return dim_add(dim_mul(row, block.major.stride), dim_mul(column, block.minor.stride));
}

static Ssa lane_address(Emitter *e, DType dtype, Ssa address, Block block, Ssa offsets, int lane) {
    if (offsets)
        address = element_address(e, dtype, address, take_lanes(e, offsets, lane, 1));
    return element_after(e, dtype, address,
                         offset_in(block, lane / block.minor.width, lane % block.minor.width));
}

Ssa gather_block(Emitter *e, DType dtype, Ssa address, Block block, Ssa offsets) {
    int lanes = block_lanes(block);
    Ssa result = LLVMConstNull(value_type(e, stored_dtype(dtype), lanes));
    for (int i = 0; i < lanes; i++) {
        if (!is_lane_used(block, i))
            continue;
        Ssa place = lane_address(e, dtype, address, block, offsets, i);
        Ssa element = load_adjacent(e, stored_dtype(dtype), place, 1);
        result = lanes == 1
                     ? element
                     : LLVMBuildInsertElement(e->builder, result, element, lane_number(e, i), "");
    }
    return from_stored(e, dtype, result);
}

void scatter_block(Emitter *e, DType dtype, Ssa address, Block block, Ssa offsets, Ssa value) {
    value = to_stored(e, dtype, value);
    for (int i = 0; i < block_lanes(block); i++)
        if (is_lane_used(block, i))
            store_adjacent(e, dtype, lane_address(e, dtype, address, block, offsets, i),
                           take_lanes(e, value, i, 1));
}

/* A stride that varies is never 1 here. */
static int64_t step_of(Run run) {
    return llabs(dim_hint(run.stride));
}

static int64_t span_of(Run run) {
    return (run.count - 1) * step_of(run) + 1;
}

static bool loads_whole_span(Run run) {
    return !dim_varies(run.stride) && step_of(run) <= MAX_SPANNED_STRIDE &&
           span_of(run) <= MAX_LANES;
}

/* A span that is no power of two long is read as two that overlap, so nothing past it is touched.
 */
static Ssa load_span(Emitter *e, DType dtype, Ssa address, Run run) {
    int span = (int)span_of(run), piece = power_of_two_above(span);
    piece = piece == span ? piece : piece / 2;
    int64_t stride = dim_fixed(run.stride), lowest = MIN(0, (run.count - 1) * stride);
    Ssa low = load_adjacent(e, dtype, element_after(e, dtype, address, lowest), piece), high = NULL;
    if (piece < span)
        high =
            load_adjacent(e, dtype, element_after(e, dtype, address, lowest + span - piece), piece);
    int picks[MAX_LANES];
    for (int i = 0; i < run.width; i++) {
        int place = (int)(MIN(i, run.count - 1) * stride - lowest);
        picks[i] = place < piece ? place : place + 2 * piece - span;
    }
    return shuffle(e, low, high, picks, run.width);
}

/* With AVX-512 a mask costs nothing, where an odd length would take several moves and shuffles. */
static bool takes_mask(const Emitter *e, DType dtype, Run run) {
    return e->target->vector_bytes == 64 && dim_equal(run.stride, 1) && dtype_bytes(dtype) >= 4 &&
           run.count < power_of_two_above(run.count);
}

static Ssa mask_of(Emitter *e, Run run) {
    Ssa lanes[MAX_LANES];
    for (int i = 0; i < run.width; i++)
        lanes[i] = integer_constant(value_type(e, DT_BOOL, 1), i < run.count);
    return LLVMConstVector(lanes, (unsigned)run.width);
}

/* Stores `value`, or loads if that is NULL. */
static Ssa move_masked(Emitter *e, DType dtype, Ssa address, Run run, Ssa value) {
    LLVMTypeRef types[] = {value_type(e, dtype, run.width), LLVMTypeOf(address)};
    Ssa args[4] = {value}, *next = args + (value != NULL);
    *next++ = address;
#if LLVM_VERSION_MAJOR < 22 /* later ones take the alignment as an attribute, and assume none */
    *next++ = lane_number(e, dtype_bytes(dtype));
#endif
    *next++ = mask_of(e, run);
    if (!value)
        *next = LLVMConstNull(types[0]);
    return call_overloaded(e, value ? "llvm.masked.store" : "llvm.masked.load", types, 2, args);
}

Ssa load_run(Emitter *e, DType dtype, Ssa address, Run run) {
    if (takes_mask(e, dtype, run))
        return move_masked(e, dtype, address, run, NULL);
    if (!loads_whole_span(run))
        return gather_block(e, dtype, address, (Block){SINGLE_RUN, run}, NULL);
    return from_stored(e, dtype, load_span(e, stored_dtype(dtype), address, run));
}

void store_run(Emitter *e, DType dtype, Ssa address, Run run, Ssa value) {
    if (takes_mask(e, dtype, run)) {
        move_masked(e, dtype, address, run, value);
        return;
    }
    if (step_of(run) != 1) {
        scatter_block(e, dtype, address, (Block){SINGLE_RUN, run}, NULL, value);
        return;
    }
    value = to_stored(e, dtype, value);
    int stride = (int)dim_fixed(run.stride);
    for (int done = 0, piece = run.width; done < run.count; piece /= 2) {
        if (done + piece > run.count)
            continue;
        int first = stride > 0 ? done : done + piece - 1, picks[MAX_LANES];
        for (int i = 0; i < piece; i++)
            picks[i] = first + i * stride;
        store_adjacent(e, dtype, element_after(e, dtype, address, first * stride),
                       shuffle(e, value, NULL, picks, piece));
        done += piece;
    }
}

static Block flipped(Block block) {
    return (Block){block.minor, block.major};
}

/* Whether the block is a single run, which is then given. */
static bool as_run(Block block, Run *run) {
    Run major = block.major, minor = block.minor;
    if (minor.width == 1) {
        *run = major;
        return true;
    }
    *run = (Run){block_lanes(block), major.count * minor.count, minor.stride};
    return major.width == 1 || (minor.count == minor.width &&
                                dim_equal(major.stride, dim_mul(minor.stride, minor.count)));
}

/* Whether its columns, rather than its rows, are what lies together in memory. */
static bool goes_by_columns(Block block) {
    return step_of(block.major) == 1 && step_of(block.minor) != 1;
}

static Ssa load_row(Emitter *e, DType dtype, Ssa address, Block block, int row) {
    if (row >= block.major.count)
        return LLVMConstNull(value_type(e, dtype, block.minor.width));
    return load_run(e, dtype, element_after(e, dtype, address, offset_in(block, row, 0)),
                    block.minor);
}

/* Transposes each square that `size` vectors make in their groups of `size` lanes. */
static void transpose_groups(Emitter *e, Ssa *vectors, int size) {
    int lanes = lanes_of(vectors[0]);
    for (int round = 1; round < size; round *= 2) {
        Ssa zipped[GROUP_BYTES];
        for (int i = 0; i < size; i++) {
            int picks[MAX_LANES];
            for (int j = 0; j < lanes; j++)
                picks[j] = j / size * size + i % 2 * size / 2 + j % size / 2 + j % 2 * lanes;
            zipped[i] = shuffle(e, vectors[i / 2], vectors[i / 2 + size / 2], picks, lanes);
        }
        for (int i = 0; i < size; i++)
            vectors[i] = zipped[i];
    }
}

/* Loads put whole groups in place, which leaves only shuffles within groups. */
static void load_rows_by_groups(Emitter *e, DType dtype, Ssa address, Block block, Ssa *rows) {
    int size = GROUP_BYTES / dtype_bytes(dtype), groups = block.minor.width / size;
    for (int first = 0; first < block.major.width; first += size) {
        int count = MIN(size, block.major.count - first);
        Block band = {block.minor, {size, count, block.major.stride}};
        band.major.count = count > 0 ? band.major.count : 0;
        Ssa start = element_after(e, dtype, address, offset_in(block, first, 0));
        for (int i = 0; i < size; i++) {
            Ssa pieces[MAX_LANES];
            for (int group = 0; group < groups; group++)
                pieces[group] = load_row(e, dtype, start, band, group * size + i);
            rows[first + i] = concatenate(e, pieces, groups);
        }
        transpose_groups(e, rows + first, size);
    }
}

static void store_rows_by_groups(Emitter *e, DType dtype, Ssa address, Block block, Ssa value) {
    int size = GROUP_BYTES / dtype_bytes(dtype), width = block.minor.width;
    for (int first = 0; first < block.major.count; first += size) {
        Ssa rows[GROUP_BYTES];
        for (int i = 0; i < size; i++)
            rows[i] = take_lanes(e, value, (first + i) * width, width);
        transpose_groups(e, rows, size);
        Run piece = {size, MIN(size, block.major.count - first), block.major.stride};
        for (int column = 0; column < block.minor.count; column++) {
            Dim offset = offset_in(block, first, column);
            store_run(e, dtype, element_after(e, dtype, address, offset), piece,
                      take_lanes(e, rows[column % size], column / size * size, size));
        }
    }
}

static bool has_whole_groups(DType dtype, Block block) {
    return MIN(block.major.width, block.minor.width) * dtype_bytes(dtype) >= GROUP_BYTES;
}

Ssa load_block(Emitter *e, DType dtype, Ssa address, Block block) {
    Run run;
    if (as_run(block, &run))
        return load_run(e, dtype, address, run);
    if (dtype == DT_BOOL)
        return from_stored(e, dtype, load_block(e, DT_U8, address, block));
    Ssa rows[MAX_LANES];
    if (!goes_by_columns(block))
        for (int i = 0; i < block.major.width; i++)
            rows[i] = load_row(e, dtype, address, block, i);
    else if (has_whole_groups(dtype, block))
        load_rows_by_groups(e, dtype, address, block, rows);
    else
        return transposed(e, load_block(e, dtype, address, flipped(block)), block.minor.width);
    return concatenate(e, rows, block.major.width);
}

void store_block(Emitter *e, DType dtype, Ssa address, Block block, Ssa value) {
    Run run;
    if (as_run(block, &run))
        store_run(e, dtype, address, run, value);
    else if (dtype == DT_BOOL)
        store_block(e, DT_U8, address, block, to_stored(e, dtype, value));
    else if (goes_by_columns(block) && has_whole_groups(dtype, block))
        store_rows_by_groups(e, dtype, address, block, value);
    else if (goes_by_columns(block))
        store_block(e, dtype, address, flipped(block), transposed(e, value, block.major.width));
    else
        for (int i = 0; i < block.major.count; i++)
            store_run(e, dtype, element_after(e, dtype, address, offset_in(block, i, 0)),
                      block.minor, take_lanes(e, value, i * block.minor.width, block.minor.width));
}

/* The elements of a run that share a cache line. */
static int per_line(DType dtype, Run run) {
    return (int)MAX(1, CACHE_LINE_BYTES / MAX(1, step_of(run) * dtype_bytes(dtype)));
}

/* From each run's end: a line that it shares with the block before has been asked for. */
void prefetch_block(Emitter *e, DType dtype, Ssa address, Block block, Intent intent) {
    Run major = block.major, minor = block.minor;
    for (int i = (major.count - 1) % per_line(dtype, major); i < major.count;
         i += per_line(dtype, major))
        for (int j = (minor.count - 1) % per_line(dtype, minor); j < minor.count;
             j += per_line(dtype, minor))
            emit_prefetch_for(e, element_after(e, dtype, address, offset_in(block, i, j)), intent);
}

static double vectors_in(const CpuTarget *target, DType dtype, int64_t elements) {
    return (double)ceil_div(elements, native_lanes(target, dtype));
}

double load_cost(const CpuTarget *target, DType dtype, Block block) {
    Run run;
    if (as_run(block, &run)) {
        if (!loads_whole_span(run))
            return 2.0 * run.count;
        double shuffles =
            run.count == 1 ? 0 : !dim_equal(run.stride, 1) + 2 * (run.count < run.width);
        return vectors_in(target, dtype, span_of(run)) * (1 + shuffles);
    }
    if (goes_by_columns(block))
        return load_cost(target, dtype, flipped(block)) +
               3 * vectors_in(target, dtype, block_lanes(block));
    bool rows_share_vectors = block.minor.width < native_lanes(target, dtype);
    return block.major.count *
           (load_cost(target, dtype, (Block){SINGLE_RUN, block.minor}) + rows_share_vectors);
}

double store_cost(const CpuTarget *target, DType dtype, Block block) {
    Run run;
    if (as_run(block, &run)) {
        if (step_of(run) != 1)
            return 3.0 * run.count;
        int lanes = native_lanes(target, dtype), whole = run.count / lanes;
        return 2.0 * whole + 3 * __builtin_popcount((unsigned)(run.count % lanes));
    }
    if (goes_by_columns(block))
        return store_cost(target, dtype, flipped(block)) +
               7 * vectors_in(target, dtype, block_lanes(block));
    return block.major.count * store_cost(target, dtype, (Block){SINGLE_RUN, block.minor});
}
