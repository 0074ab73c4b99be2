/* A decoded kernel: a flat list of steps, each of which works on a whole warp. One instruction of
 * PTX may become several steps, and calls are inlined. */
#pragma once

#include "tests/simulated_gpu/driver/memory.h"

enum { LANES = 32, MAX_THREADS = 1024, MAX_VECTOR = 8 };

/* A value is 32 lanes of 64 bits (wide) or of 32 bits. The latter also hold predicates, as 0 or 1,
 * and 8- and 16-bit integers, whose upper bits mean nothing. */
enum { NARROW_BYTES = LANES * 4, WIDE_BYTES = LANES * 8 };

typedef enum { BANK_CONSTANTS, BANK_REGISTERS, BANK_THREAD, BANKS } Bank;

/* The narrow values that the constants begin with, and those of BANK_THREAD. */
enum { BLOCK_INDEX = 0, BLOCK_SIZE = 3, GRID_SIZE = 6, GRID_VALUES = 9 };
enum { THREAD_INDEX = 0, LANE_INDEX = 3, THREAD_VALUES = 4 };

typedef struct {
    uint32_t offset;
    uint8_t bank;
    bool wide, is_predicate;
} Operand;

typedef enum { SPACE_GENERIC, SPACE_GLOBAL, SPACE_SHARED, SPACE_LOCAL, SPACE_PARAM } Space;

typedef void Apply(void *to, const void *a, const void *b, const void *c);

typedef enum {
    STEP_COMPUTE,         /* to = apply(from) */
    STEP_COMPUTE_ROUNDED, /* the same, in the rounding mode `detail` */
    STEP_LOAD,            /* transfer's values = [from[0] + its displacement] */
    STEP_STORE,
    STEP_ATOMIC,        /* a load, and a store of apply(loaded, from[1], from[2]) */
    STEP_LOAD_MATRICES, /* ldmatrix, transposed if `detail` */
    STEP_START_COPY, /* cp.async of from[2] bytes at from[1] + `detail`, then zeros, as a store */
    STEP_COMMIT_COPIES,
    STEP_AWAIT_COPIES,   /* all but the latest `detail` groups */
    STEP_MULTIPLY,       /* mma */
    STEP_BALLOT,         /* to = the lanes from[2] where from[0] is true */
    STEP_JUMP,           /* to the step `detail` */
    STEP_BRANCH,         /* the same, where from[0] is true */
    STEP_SHUFFLE_SOURCE, /* to = the lane that the Shuffle `detail` names, or -1 out of range */
    STEP_SHUFFLE,        /* to = from[0] of the lane from[1], among the lanes from[2] */
    STEP_WARP_BARRIER,   /* of the lanes from[2] */
    STEP_BARRIER,
    STEP_TRAP,
    STEP_EXIT,
} StepKind;

typedef enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BUTTERFLY, SHUFFLE_INDEX } Shuffle;

typedef struct {
    Space space;
    int64_t displacement;
    uint32_t element_bytes, count;
    Operand values[MAX_VECTOR];
} Transfer;

/* d = a * b + c */
typedef struct {
    bool is_bf16; /* or tf32 */
    Operand d[4], a[4], b[2], c[4];
} Fragments;

typedef struct {
    StepKind kind;
    int detail;
    Apply *apply;
    Operand to, from[3];
    union {
        const Transfer *transfer;
        const Fragments *fragments;
    };
    const char *text;
} Step;

/* The same in all lanes: `bits`, or `parameter_bytes` of the parameters from the offset `bits`. */
typedef struct {
    Operand operand;
    uint64_t bits;
    uint32_t parameter_bytes;
} Constant;

/* Outside global memory each variable has a slot of addresses to itself, so that an access cannot
 * stray into its neighbor. A generic address of one has GENERIC_WINDOW added. */
enum { SLOT_BITS = 20 };
#define GENERIC_WINDOW (1ULL << 60)

typedef struct {
    const char *name;
    Space space;
    uint32_t address, bytes;
    uint32_t offset; /* among the kernel's parameters */
    bool of_kernel;  /* a parameter of the kernel, and not of a call */
    bool dynamic;    /* shared memory that the launch sizes */
} Variable;

typedef struct Traffic Traffic;

typedef struct {
    VEC(Step) steps;
    VEC(Constant) constants;
    VEC(Variable) variables, parameters;
    uint32_t constant_bytes, register_bytes, parameter_bytes, shared_bytes;
    int most_threads;
    Traffic *traffic; /* or NULL */
} Kernel;

typedef struct {
    uint32_t blocks[3], threads[3], dynamic_shared_bytes;
} Grid;

static inline int block_threads(const Grid *grid) {
    return (int)(grid->threads[0] * grid->threads[1] * grid->threads[2]);
}

void run_kernel(const Kernel *kernel, Device *device, const Grid *grid, char *parameters);
