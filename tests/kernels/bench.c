#include "tests/kernels/bench.h"

#include <llvm-c/Core.h>
#include <llvm-c/LLJIT.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

uint64_t random_bits(Bench *bench) {
    bench->random_state = bench->random_state * 6364136223846793005U + 1442695040888963407U;
    uint64_t bits = (bench->random_state ^ bench->random_state >> 32) * 0x9e3779b97f4a7c15U;
    return bits ^ bits >> 29;
}

int64_t random_below(Bench *bench, int64_t limit) {
    return (int64_t)(random_bits(bench) % (uint64_t)limit);
}

static Guarded guarded(Bench *bench, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
    Guarded memory = {.bytes = bytes, .mapped_bytes = room + 2 * page};
    memory.mapping = mmap(NULL, memory.mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory.mapping == MAP_FAILED ||
        mprotect(memory.mapping + page, room, PROT_READ | PROT_WRITE)) {
        perror("check_kernels");
        exit(2);
    }
    memory.data = memory.mapping + page + (random_below(bench, 4) ? room - bytes : 0);
    return memory;
}

Trial *add_trial(Bench *bench, KernelKind kind) {
    Arena *arena = bench->ctx->arena;
    Trial *trial = NEW(arena, Trial);
    int index = bench->trials.count;
    trial->kernel =
        (Kernel){.kind = kind, .index = index, .name = arena_printf(arena, "trial_%d", index)};
    VEC_PUSH(arena, bench->trials, trial);
    return trial;
}

void add_axis(Trial *trial, AxisRole role, int64_t extent) {
    trial->kernel.axes[trial->kernel.axis_count++] = (Axis){DIM(extent), role};
}

int add_param(Bench *bench, Trial *trial, DType dtype, int64_t elements) {
    Arena *arena = bench->ctx->arena;
    VEC_PUSH(arena, trial->kernel.params, (Param){.dtype = dtype, .alignment = dtype_bytes(dtype)});
    VEC_PUSH(arena, trial->buffers, guarded(bench, (size_t)elements * (size_t)dtype_bytes(dtype)));
    return trial->buffers.count - 1;
}

static void depend_on(const Kernel *kernel, Expr *expr, int operand) {
    expr->axes |= kernel->exprs.items[operand].axes;
    expr->passes = MAX(expr->passes, kernel->exprs.items[operand].passes);
}

int add_expr(Bench *bench, Trial *trial, Expr expr) {
    Kernel *kernel = &trial->kernel;
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    expr.axes = affine_axes(&expr.access.index) | (expr.kind == EXPR_SCAN ? inner : 0);
    for (int i = 0; i < expr.arg_count; i++)
        depend_on(kernel, &expr, expr.args[i]);
    if (expr.kind == EXPR_LOAD && expr.access.dynamic >= 0)
        depend_on(kernel, &expr, expr.access.dynamic);
    if (expr.kind == EXPR_REDUCE || expr.kind == EXPR_MATMUL) {
        expr.axes &= ~inner;
        expr.passes++;
    }
    kernel->pass_count = MAX(kernel->pass_count, expr.passes + ((expr.axes & inner) != 0));
    VEC_PUSH(bench->ctx->arena, kernel->exprs, expr);
    return kernel->exprs.count - 1;
}

int add_load(Bench *bench, Trial *trial, Access access) {
    Param *param = &trial->kernel.params.items[access.param];
    param->is_read = true;
    return add_expr(bench, trial,
                    (Expr){.kind = EXPR_LOAD, .dtype = param->dtype, .access = access});
}

/* Comes after all expressions. */
void add_store(Bench *bench, Trial *trial, Access access, int value, Fold fold) {
    Kernel *kernel = &trial->kernel;
    bool is_in_pass =
        access.dynamic >= 0 || affine_axes(&access.index) & kernel_axes_of(kernel, AXIS_INNER);
    int pass = kernel->exprs.items[value].passes;
    if (is_in_pass)
        kernel->pass_count = MAX(kernel->pass_count, pass + 1);
    kernel->params.items[access.param].is_written = true;
    VEC_PUSH(bench->ctx->arena, kernel->stores,
             (Store){access, value, fold, is_in_pass ? pass : kernel->pass_count});
}

static void require(LLVMErrorRef error) {
    if (error) {
        fprintf(stderr, "check_kernels: %s\n", LLVMGetErrorMessage(error));
        exit(2);
    }
}

void compile_trials(Bench *bench) {
    if (bench->on_gpu) {
        compile_gpu_trials(bench);
        return;
    }
    Plan plan = {0};
    VEC_EACH (trial, bench->trials)
        VEC_PUSH(bench->ctx->arena, plan.kernels, &(*trial)->kernel);
    CpuCode code =
        cpu_compile(&(Program){.ctx = bench->ctx, .plan = &plan}, &bench->target, CPU_OBJECT);

    require(LLVMOrcCreateLLJIT(&bench->jit, NULL));
    LLVMOrcJITDylibRef library = LLVMOrcLLJITGetMainJITDylib(bench->jit);
    LLVMOrcDefinitionGeneratorRef libm;
    require(LLVMOrcCreateDynamicLibrarySearchGeneratorForProcess(&libm, '\0', NULL, NULL));
    LLVMOrcJITDylibAddGenerator(library, libm);
    VEC_EACH (file, code.files)
        require(LLVMOrcLLJITAddObjectFile(
            bench->jit, library,
            LLVMCreateMemoryBufferWithMemoryRangeCopy(file->data, file->length, "")));
    VEC_EACH (trial, bench->trials) {
        LLVMOrcExecutorAddress address;
        require(LLVMOrcLLJITLookup(bench->jit, &address, (*trial)->kernel.name));
        (*trial)->function = (MlrtKernel)(uintptr_t)address;
        (*trial)->needs = code.kernels[(*trial)->kernel.index];
    }
}

/* Generated code lacks the signature that this sanitizer looks for before a function. */
#ifdef __clang__
__attribute__((no_sanitize("function")))
#endif
void run_trial(Bench *bench, const Trial *trial) {
    if (bench->on_gpu) {
        run_gpu_trial(bench, trial);
        return;
    }
    void **args =
        NEW_ARRAY(bench->ctx->arena, void *, trial->buffers.count + sizeof(MlrtLaunchShape) / 8);
    for (int i = 0; i < trial->buffers.count; i++)
        args[i] = trial->buffers.items[i].data;
    MlrtLaunchShape shape = {NULL, trial->needs.task_count, 1 << random_below(bench, 9)};
    shape.task_count = MAX(shape.task_count, MIN(shape.busy_tasks, trial->needs.most_tasks));
    memcpy(args + trial->buffers.count, &shape, sizeof shape);
    Guarded scratch = guarded(bench, (size_t)round_up(trial->needs.scratch_bytes, MLRT_ALIGNMENT));
    for (int64_t task = shape.task_count - 1; task >= 0; task--) {
        memset(scratch.data, 0xff, scratch.bytes);
        trial->function(args, task, scratch.data);
    }
    munmap(scratch.mapping, scratch.mapped_bytes);
}

void release_trials(Bench *bench) {
    VEC_EACH (trial, bench->trials)
        VEC_EACH (buffer, (*trial)->buffers)
            munmap(buffer->mapping, buffer->mapped_bytes);
    bench->trials.count = 0;
    if (bench->on_gpu)
        release_gpu_trials(bench);
    else
        require(LLVMOrcDisposeLLJIT(bench->jit));
}
