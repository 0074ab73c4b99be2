/*
 * The driver of an entry point: a straight run of calls into the runtime, with every argument at a
 * fixed offset from one of the frame's regions. A long run is cut into parts, each a function, so
 * that LLVM's time stays linear and the stack small.
 */
#include <stddef.h>

#include "codegen/module.h"

enum { PART_WORDS = 1024, JOB_WORDS = sizeof(MlrtJob) / 8 };

typedef enum { STEP_JOBS, STEP_SEGMENT, STEP_GPU_LAUNCH, STEP_COPY, STEP_COLLECTIVE } StepKind;

/* One call into the runtime, for the launches in [first, end). */
typedef struct {
    StepKind kind;
    int first, end;
    int stack_words;
    LLVMValueRef body; /* of a segment */
} Step;

typedef VEC(Step) Steps;

typedef struct {
    Module *m;
    const Launch *launches;
    LLVMValueRef frame, stack;
    LLVMValueRef regions[MLRT_MAX_DEVICES][MLRT_REGION_COUNT]; /* those loaded so far */
} Part;

static LLVMValueRef load_pointer(Module *m, LLVMValueRef address, size_t bytes) {
    return LLVMBuildLoad2(m->builder, m->pointer, module_offset(m, address, bytes), "");
}

static LLVMValueRef argument_address(Part *part, Argument argument) {
    Module *m = part->m;
    const Buffer *buffer = argument.buffer;
    if (buffer->region == REGION_INPUTS && !device_is_gpu(buffer->device)) {
        LLVMValueRef inputs = load_pointer(m, part->frame, offsetof(MlrtFrame, inputs));
        return module_offset(m, load_pointer(m, inputs, 8 * buffer->port),
                             dim_fixed(argument.offset));
    }
    int device = runtime_device(buffer->device);
    LLVMValueRef *base = &part->regions[device][buffer->region];
    if (!*base)
        *base = load_pointer(m, part->frame, offsetof(MlrtFrame, regions[device][buffer->region]));
    return module_offset(m, *base, buffer->offset + dim_fixed(argument.offset));
}

/* Writes the launch's arguments to the stack, from byte `at` on, and returns their address. */
static LLVMValueRef store_arguments(Part *part, const Launch *launch, size_t at) {
    for (int i = 0; i < launch->args.count; i++) {
        LLVMValueRef address = argument_address(part, launch->args.items[i]);
        module_store(part->m, part->stack, at + 8 * i, address);
    }
    return module_offset(part->m, part->stack, at);
}

/* The stack holds the jobs, then the arguments of each. */
static void emit_jobs(Part *part, const Step *step) {
    Module *m = part->m;
    int count = step->end - step->first;
    size_t job = 0, free_byte = count * sizeof(MlrtJob);
    for (int i = step->first; i < step->end; i++, job += sizeof(MlrtJob)) {
        const Launch *launch = &part->launches[i];
        LLVMValueRef args = store_arguments(part, launch, free_byte);
        LLVMValueRef kernel = module_import(m, launch->kernel->name, "vpwp");
        int64_t tasks = m->input->cpu->kernels[launch->kernel->index].task_count;
        module_store(m, part->stack, job + offsetof(MlrtJob, args), args);
        module_store(m, part->stack, job + offsetof(MlrtJob, kernel), kernel);
        module_store(m, part->stack, job + offsetof(MlrtJob, task_count), module_word(m, tasks));
        module_store(m, part->stack, job + offsetof(MlrtJob, launch), module_word(m, i));
        free_byte += 8 * launch->args.count;
    }
    LLVMValueRef args[] = {part->frame, part->stack, module_word(m, count)};
    module_call(m, module_import(m, "mlrt_run_jobs", "vppw"), args);
}

static void emit_segment(Part *part, const Step *step) {
    Module *m = part->m;
    int device = runtime_device(part->launches[step->first].device);
    LLVMValueRef args[] = {part->frame, module_word(m, device), step->body};
    module_call(m, module_import(m, "mlrt_gpu_segment", "vpwp"), args);
}

static void emit_gpu_launch(Part *part, const Step *step) {
    Module *m = part->m;
    const Launch *launch = &part->launches[step->first];
    LLVMValueRef addresses = store_arguments(part, launch, 0);
    LLVMValueRef args[] = {part->frame, module_word(m, step->first),
                           module_word(m, launch->kernel->index), addresses,
                           module_word(m, launch->args.count)};
    module_call(m, module_import(m, "mlrt_gpu_launch", "vpwwpw"), args);
}

static void emit_copy(Part *part, const Step *step) {
    Module *m = part->m;
    const Launch *launch = &part->launches[step->first];
    Argument to = launch->args.items[0], from = launch->args.items[1];
    LLVMValueRef to_address = argument_address(part, to);
    LLVMValueRef from_address = argument_address(part, from);
    LLVMValueRef args[] = {part->frame,
                           module_word(m, step->first),
                           module_word(m, runtime_device(to.buffer->device)),
                           to_address,
                           module_word(m, runtime_device(from.buffer->device)),
                           from_address,
                           module_word(m, dim_fixed(launch->copy_bytes))};
    module_call(m, module_import(m, "mlrt_gpu_copy", "vpwwpwpw"), args);
}

static void emit_collective(Part *part, const Step *step) {
    Module *m = part->m;
    const Launch *launch = &part->launches[step->first];
    const Kernel *kernel = launch->kernel;
    LLVMValueRef args[] = {
        part->frame,
        module_word(m, step->first),
        module_word(m, runtime_device(launch->device)),
        argument_address(part, launch->args.items[0]),
        module_word(m, dim_fixed(kernel_points(kernel, ALL_AXES(kernel->axis_count)))),
        module_word(m, runtime_dtype(m->program->ctx, kernel->params.items[0].dtype))};
    if (kernel->kind == KERNEL_ALL_REDUCE)
        module_call(m, module_import(m, "mlrt_all_reduce", "vpwwpww"), args);
    else
        module_call(m, module_import(m, "mlrt_await", "vpww"), args);
}

static LLVMValueRef define_part(Module *m, const char *name, const Launch *launches,
                                const Step *first, const Step *end) {
    int stack_words = 0;
    for (const Step *step = first; step < end; step++)
        stack_words = MAX(stack_words, step->stack_words);

    LLVMValueRef function = module_define(m, name, "vp");
    Part part = {.m = m, .launches = launches, .frame = LLVMGetParam(function, 0)};
    part.stack = module_stack_words(m, stack_words);
    for (const Step *step = first; step < end; step++) {
        switch (step->kind) {
        case STEP_JOBS: emit_jobs(&part, step); break;
        case STEP_SEGMENT: emit_segment(&part, step); break;
        case STEP_GPU_LAUNCH: emit_gpu_launch(&part, step); break;
        case STEP_COPY: emit_copy(&part, step); break;
        case STEP_COLLECTIVE: emit_collective(&part, step); break;
        }
    }
    LLVMBuildRetVoid(m->builder);
    return function;
}

/* An MlrtDriver that takes these steps. */
static LLVMValueRef define_steps(Module *m, const char *name, const Launch *launches, Steps steps) {
    VEC(LLVMValueRef) parts = {0};
    for (int first = 0, end = 0; first < steps.count; first = end) {
        for (int words = 0; end < steps.count && words < PART_WORDS; end++)
            words += MAX(steps.items[end].stack_words, JOB_WORDS);
        const char *part_name = arena_printf(m->arena, "%s.part%d", name, parts.count);
        VEC_PUSH(m->arena, parts,
                 define_part(m, part_name, launches, steps.items + first, steps.items + end));
    }
    LLVMValueRef function = module_define(m, name, "vp");
    LLVMValueRef frame = LLVMGetParam(function, 0);
    VEC_EACH (part, parts)
        module_call(m, *part, &frame);
    LLVMBuildRetVoid(m->builder);
    return function;
}

/* The CPU launches from `first` on that may run side by side. */
static Step jobs_from(const Schedule *schedule, int first) {
    const Launch *launches = schedule->launches.items;
    Step step = {.kind = STEP_JOBS, .first = first, .end = first};
    do
        step.stack_words += JOB_WORDS + launches[step.end++].args.count;
    while (step.end < schedule->launches.count && launches[step.end].joins_previous &&
           !kernel_is_collective(launches[step.end].kernel) && step.stack_words < PART_WORDS);
    return step;
}

/* The kernels from `first` on that run on one GPU. */
static Step segment_from(Module *m, const char *name, const Schedule *schedule, int first) {
    const Launch *launches = schedule->launches.items;
    Steps body = {0};
    int end = first;
    for (; end < schedule->launches.count; end++) {
        if (!launches[end].kernel || launches[end].device != launches[first].device)
            break;
        StepKind kind =
            kernel_is_collective(launches[end].kernel) ? STEP_COLLECTIVE : STEP_GPU_LAUNCH;
        VEC_PUSH(m->arena, body,
                 (Step){kind, end, end + 1, .stack_words = launches[end].args.count});
    }
    const char *body_name = arena_printf(m->arena, "%s.segment%d", name, first);
    return (Step){STEP_SEGMENT, first, end, .body = define_steps(m, body_name, launches, body)};
}

LLVMValueRef define_driver(Module *m, const Function *function) {
    const Schedule *schedule = function->schedule;
    const char *name = arena_printf(m->arena, "driver.%s.%d", function->name, function->size);
    Steps steps = {0};
    for (int i = 0; i < schedule->launches.count; i = VEC_LAST(steps).end) {
        const Launch *launch = &schedule->launches.items[i];
        if (!launch->kernel)
            VEC_PUSH(m->arena, steps, (Step){.kind = STEP_COPY, .first = i, .end = i + 1});
        else if (device_is_gpu(launch->device))
            VEC_PUSH(m->arena, steps, segment_from(m, name, schedule, i));
        else if (kernel_is_collective(launch->kernel))
            VEC_PUSH(m->arena, steps, (Step){.kind = STEP_COLLECTIVE, .first = i, .end = i + 1});
        else
            VEC_PUSH(m->arena, steps, jobs_from(schedule, i));
    }
    return define_steps(m, name, schedule->launches.items, steps);
}
