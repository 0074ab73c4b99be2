/* Builds LLVM IR directly in SSA form: types, constants, index arithmetic, control flow, calls. */
#pragma once

#include <llvm-c/Core.h>

#include "codegen/cpu/cpu.h"
#include "codegen/dims.h"

typedef LLVMValueRef Ssa;

enum { CACHE_LINE_BYTES = 64, MAX_LANES = 256 };

/* One LLVM module under construction. A single thread uses it. */
typedef struct {
    Arena *arena;
    const CpuTarget *target;
    LLVMContextRef context;
    LLVMModuleRef module;
    LLVMBuilderRef builder;
    DimEmitter dims; /* of the function under way */
    Table helpers;   /* functions that kernels share, by what they do */
} Emitter;

/* One lane is a scalar, never a vector of one. A bool is an i1 here, and a byte in memory. */
LLVMTypeRef value_type(Emitter *e, DType dtype, int lanes);
LLVMTypeRef widened_type(LLVMTypeRef element, int lanes);
int lanes_of(Ssa value);

/* Constants of a scalar or vector type, with the number in every lane. */
Ssa real_constant(LLVMTypeRef type, double number);
Ssa integer_constant(LLVMTypeRef type, int64_t number);
Ssa scalar_constant(Emitter *e, DType dtype, int lanes, Scalar scalar);

Ssa always(Emitter *e);

/* Indices are i64 scalars that are never negative where they are compared or divided. */
Ssa index_constant(Emitter *e, int64_t number);
/* It is worked out once, at the start of the function. */
Ssa index_dim(Emitter *e, Dim d);
Ssa index_add(Emitter *e, Ssa a, Ssa b);
Ssa index_subtract(Emitter *e, Ssa a, Ssa b);
Ssa index_multiply(Emitter *e, Ssa a, Ssa b);
/* A divisor of 0 counts as 1. */
Ssa index_divide(Emitter *e, Ssa a, Ssa b);
Ssa index_divide_up(Emitter *e, Ssa a, Ssa b);
Ssa index_min(Emitter *e, Ssa a, Ssa b);
Ssa index_max(Emitter *e, Ssa a, Ssa b);
Ssa index_compare(Emitter *e, LLVMIntPredicate predicate, Ssa a, int64_t number);
Ssa index_less(Emitter *e, Ssa a, Ssa b);
/* Removes the last digit of `*number` in base `radix`, and returns it. */
Ssa index_take_digit(Emitter *e, Ssa *number, Ssa radix);
Ssa element_address(Emitter *e, DType dtype, Ssa base, Ssa index);

/* The last argument of these is an integer or a Dim. */
#define index_of(e, number) index_dim(e, DIM(number))
#define index_plus(e, a, number) index_add(e, a, index_of(e, number))
#define index_times(e, a, number) index_multiply(e, a, index_of(e, number))
#define element_after(e, dtype, base, count) element_address(e, dtype, base, index_of(e, count))

Ssa emit_select(Emitter *e, Ssa condition, Ssa if_true, Ssa if_false);
/* Calls an intrinsic that is overloaded on `types`. */
Ssa call_overloaded(Emitter *e, const char *name, LLVMTypeRef *types, int type_count, Ssa *args);
/* The same for one that is overloaded on the type of its first argument alone. */
#define INTRINSIC(e, name, first, ...) call_intrinsic(e, name, (Ssa[]){first, __VA_ARGS__})
Ssa call_intrinsic(Emitter *e, const char *name, Ssa *args);
/* Fused where the target can. */
Ssa multiply_add(Emitter *e, Ssa a, Ssa b, Ssa addend);
/* A line that is fetched to be written is also taken from the other cores' caches. */
typedef enum { TO_READ, TO_WRITE } Intent;
void emit_prefetch_for(Emitter *e, Ssa address, Intent intent);
#define emit_prefetch(e, address) emit_prefetch_for(e, address, TO_READ)
/*
 * Has the thread take subnormal numbers for zero, or keep them, as it does when a kernel begins and
 * must when it ends. Many processors multiply them a hundred times as slowly as other numbers.
 */
void emit_flush_mode(Emitter *e, bool flushes);

typedef struct {
    Ssa begin, end;
} Range;

#define range_to(e, end) ((Range){index_constant(e, 0), index_of(e, end)})

/* Variables that a loop or a branch may assign. NULL entries are skipped. */
typedef struct {
    Ssa *values;
    int count;
} Carried;

#define NOTHING_CARRIED ((Carried){0})

typedef struct {
    Ssa index, end;
    int64_t step;
    Carried carried;
    Ssa *phis;
    LLVMBasicBlockRef head; /* NULL when the body runs just once */
} Loop;

/* The range must not be empty. */
Loop loop_begin(Emitter *e, Range range, int64_t step, Carried carried);
void loop_end(Emitter *e, const Loop *loop);

typedef struct {
    Carried carried;
    Ssa *skipped;
    LLVMBasicBlockRef origin, join; /* NULL when the condition always holds */
} Branch;

Branch branch_begin(Emitter *e, Ssa condition, Carried carried);
/* For a condition that hardly ever holds: its code is kept out of the way. */
Branch rare_branch_begin(Emitter *e, Ssa condition, Carried carried);
void branch_end(Emitter *e, const Branch *branch);

/* Adds a function that returns nothing, and continues in its body. */
Ssa function_begin(Emitter *e, const char *name, LLVMTypeRef *params, int param_count);
/* Lets that function use Dims that vary. `sizes` must be known in its first block. */
void function_take_sizes(Emitter *e, Ssa sizes);
void add_attribute(Emitter *e, Ssa function, LLVMAttributeIndex index, const char *name);

/* A core's share of the last cache is unknown. Data past this size is taken to come from memory. */
static inline bool is_beyond_caches(const CpuTarget *target, int64_t bytes) {
    return bytes > 8 * target->l2_bytes;
}

static inline int native_lanes(const CpuTarget *target, DType dtype) {
    return target->vector_bytes / dtype_bytes(dtype);
}

static inline int power_of_two_above(int64_t number) {
    int power = 1;
    while (power < number && power < MAX_LANES)
        power *= 2;
    return power;
}
