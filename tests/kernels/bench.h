/* A test bench for the back ends: builds kernels by hand, compiles them, and runs them. */
#pragma once

#include "runtime/abi.h"

#include "codegen/cpu/cpu.h"

/* Memory with a page that may not be touched right before it, or right after it. */
typedef struct {
    char *data, *mapping;
    size_t bytes, mapped_bytes;
} Guarded;

typedef struct {
    Kernel kernel;
    VEC(Guarded) buffers; /* for each parameter */
    MlrtKernel function;  /* once it is compiled */
    CpuKernel needs;
} Trial;

typedef struct {
    Context *ctx;
    bool on_gpu;
    CpuTarget target;
    uint64_t random_state;
    VEC(Trial *) trials;
    struct LLVMOrcOpaqueLLJIT *jit;
    struct GpuBench *gpu;
} Bench;

uint64_t random_bits(Bench *bench);
int64_t random_below(Bench *bench, int64_t limit);

Trial *add_trial(Bench *bench, KernelKind kind);
void add_axis(Trial *trial, AxisRole role, int64_t extent);
/* A parameter of zeros. */
int add_param(Bench *bench, Trial *trial, DType dtype, int64_t elements);
/* Works out `axes` and `passes`. */
int add_expr(Bench *bench, Trial *trial, Expr expr);
int add_load(Bench *bench, Trial *trial, Access access);
void add_store(Bench *bench, Trial *trial, Access access, int value, Fold fold);

void compile_trials(Bench *bench);
/* Runs the tasks of a random number of threads, from the last to the first, with scratch full of
 * NaNs. */
void run_trial(Bench *bench, const Trial *trial);
void release_trials(Bench *bench);

/* What those three do with `on_gpu`. */
void compile_gpu_trials(Bench *bench);
void run_gpu_trial(Bench *bench, const Trial *trial);
void release_gpu_trials(Bench *bench);

/* What the kernel means, one element at a time. Returns the new contents of each parameter. */
void **interpret(Arena *arena, const Trial *trial);

/* Each returns the number of failures, which it prints. */
int check_random_kernels(Bench *bench, int count);
int check_operations(Bench *bench);
