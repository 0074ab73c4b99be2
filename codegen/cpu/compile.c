/* Deals the kernels out to LLVM modules, and compiles those on all cores. */
#include "codegen/cpu/kernels.h"

#include <llvm-c/Support.h>
#include <pthread.h>
#include <stdatomic.h>

#include "codegen/llvm.h"
#include "runtime/cpus.h"

/* The number of modules follows from the kernels alone, so that the output is the same anywhere. */
enum { MAX_MODULES = 16, KERNELS_PER_MODULE = 8 };

typedef struct {
    VEC(const Kernel *) kernels;
    Translation translation;
} Module;

typedef struct {
    const CpuTarget *target;
    CpuFormat format;
    CpuKernel *results;
    Module modules[MAX_MODULES];
    int module_count;
    atomic_int next_module;
} Compilation;

static CpuKernel emit_body(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    if (kernel->kind == KERNEL_MATMUL)
        return emit_any_matmul(e, kernel, frame);
    if (kernel->kind == KERNEL_ATTENTION)
        return emit_attention_kernel(e, kernel, frame);
    if (kernel->kind == KERNEL_FFT)
        return emit_fft_kernel(e, kernel, frame);
    if (kernel->kind == KERNEL_WINOGRAD)
        return emit_winograd_kernel(e, kernel, frame);
    return (kernel->kind == KERNEL_SORT ? emit_sort_kernel : emit_loop_kernel)(e, kernel, frame);
}

static CpuKernel emit_kernel(Emitter *e, const Kernel *kernel) {
    LLVMTypeRef pointer = LLVMPointerTypeInContext(e->context, 0);
    LLVMTypeRef signature[] = {pointer, value_type(e, DT_I64, 1), pointer};
    Ssa function = function_begin(e, kernel->name, signature, COUNT_OF(signature));
    LLVMSetVisibility(function, LLVMHiddenVisibility);
    Ssa *params = NEW_ARRAY(e->arena, Ssa, kernel->params.count);
    for (int i = 0; i < kernel->params.count; i++) {
        Ssa slot = element_after(e, DT_I64, LLVMGetParam(function, 0), i);
        params[i] = LLVMBuildLoad2(e->builder, pointer, slot, "");
    }
    KernelFrame frame = {
        .params = params,
        .task = LLVMGetParam(function, 1),
        .scratch = LLVMGetParam(function, 2),
        .shape = element_after(e, DT_I64, LLVMGetParam(function, 0), kernel->params.count),
    };
    if (kernel_varies(kernel))
        function_take_sizes(e, LLVMBuildLoad2(e->builder, pointer, frame.shape, ""));
    if (dim_varies(kernel_points(kernel, ALL_AXES(MAX_AXES))))
        frame.task_count = launch_word(e, &frame, offsetof(MlrtLaunchShape, task_count));
    if (kernel->may_flush)
        emit_flush_mode(e, true);
    CpuKernel result = emit_body(e, kernel, &frame);
    if (kernel->may_flush)
        emit_flush_mode(e, false);
    LLVMBuildRetVoid(e->builder);
    return result;
}

static void compile_module(const Compilation *c, Module *module, LLVMTargetMachineRef machine) {
    Arena arena = {0};
    Emitter e = {.arena = &arena, .target = c->target, .helpers = {.arena = &arena}};
    e.context = LLVMContextCreate();
    e.module = create_module("kernels", e.context, machine);
    e.builder = LLVMCreateBuilderInContext(e.context);

    VEC_EACH (kernel, module->kernels)
        c->results[(*kernel)->index] = emit_kernel(&e, *kernel);
    module->translation = translate_module(e.module, machine, c->format);

    LLVMDisposeBuilder(e.builder);
    LLVMDisposeModule(e.module);
    LLVMContextDispose(e.context);
    arena_free(&arena);
}

static void *compile_modules(void *compilation) {
    Compilation *c = compilation;
    LLVMTargetMachineRef machine = cpu_target_machine(c->target, LLVMCodeGenLevelDefault);
    for (int i; (i = atomic_fetch_add(&c->next_module, 1)) < c->module_count;)
        compile_module(c, &c->modules[i], machine);
    LLVMDisposeTargetMachine(machine);
    return NULL;
}

/*
 * Strength reduction would take as long as the rest of the back end together, and finds little in
 * these loops. The schedulers would undo the interleaving of wide vectors, which hides latency.
 * LLVM has only process-wide switches for them.
 */
static void skip_slow_passes(void) {
    const char *const words[] = {"mlower", "-disable-lsr", "-disable-post-ra", "-enable-misched=0"};
    LLVMParseCommandLineOptions(COUNT_OF(words), words, NULL);
}

/* A thread that cannot be started only leaves more to the others. */
static void compile_on_all_cores(Compilation *c) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, skip_slow_passes);
    pthread_t threads[MAX_MODULES];
    int started = 0, wanted = MIN(mlrt_cpu_count(), c->module_count) - 1;
    while (started < wanted && pthread_create(&threads[started], NULL, compile_modules, c) == 0)
        started++;
    compile_modules(c);
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
}

/* The threads that emit kernels have no way to report an error. */
static void check_kinds(Context *ctx, const Plan *plan) {
    VEC_EACH (kernel, plan->kernels) {
        KernelKind kind = (*kernel)->kind;
        if (!(*kernel)->on_gpu && (kind == KERNEL_JOINED || kind == KERNEL_BATCHED))
            internal_error(ctx, "the CPU has no code for the kernel `%s`", (*kernel)->name);
    }
}

/* Matmuls of one shape go to one module, where they share their register tiles. */
static void deal_kernels(Arena *arena, const Plan *plan, Compilation *c) {
    int count = 0, turn = 0;
    VEC_EACH (kernel, plan->kernels)
        count += !(*kernel)->on_gpu && kernel_has_code(*kernel);
    c->module_count = (int)MIN(MAX_MODULES, ceil_div(count, KERNELS_PER_MODULE));
    Table homes = {.arena = arena};
    for (int i = 0; i < plan->kernels.count && count > 0; i++) {
        const Kernel *kernel = plan->kernels.items[i];
        if (kernel->on_gpu || !kernel_has_code(kernel))
            continue;
        Dim shape[MAX_AXES] = {0};
        for (int axis = 0; axis < kernel->axis_count; axis++)
            shape[axis] = kernel->axes[axis].extent;
        void *own = NULL;
        void **home =
            kernel->kind == KERNEL_MATMUL ? table_slot(&homes, shape, sizeof shape) : &own;
        if (!*home)
            *home = &c->modules[turn++ % c->module_count];
        Module *module = *home;
        VEC_PUSH(arena, module->kernels, kernel);
    }
}

CpuCode cpu_compile(const Program *program, const CpuTarget *target, CpuFormat format) {
    Arena *arena = program->ctx->arena;
    CpuCode code = {.kernels = NEW_ARRAY(arena, CpuKernel, program->plan->kernels.count)};
    Compilation c = {.target = target, .format = format, .results = code.kernels};
    check_kinds(program->ctx, program->plan);
    deal_kernels(arena, program->plan, &c);
    compile_on_all_cores(&c);

    const char *error = NULL;
    for (Module *module = c.modules; module < c.modules + c.module_count; module++) {
        Text file = {.arena = arena};
        const char *failure = take_translation(module->translation, &file);
        error = error ? error : failure;
        VEC_PUSH(arena, code.files, file);
    }
    if (error)
        internal_error(program->ctx, "LLVM refused a CPU kernel: %s", error);
    return code;
}
