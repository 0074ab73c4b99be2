/*
 * The driver of an entry point: a straight run of calls into the runtime, with every argument at an
 * offset from one of the frame's regions. A long run is cut into parts, each a function, so
 * that LLVM's time stays linear and the stack small.
 */
#include <stddef.h>

#include "codegen/cuda/streams.h"
#include "codegen/dims.h"
#include "codegen/record.h"

enum {
    PART_WORDS = 1024,
    JOB_WORDS = sizeof(MlrtJob) / 8,
    SHAPE_WORDS = sizeof(MlrtLaunchShape) / 8
};

typedef enum {
    STEP_JOBS,
    STEP_SEGMENT,
    STEP_GPU_LAUNCH,
    STEP_COPY,
    STEP_COLLECTIVE,
    STEP_SIZE,
    STEP_CHECKS
} StepKind;

/* One call into the runtime, for the launches in [first, end). */
typedef struct {
    StepKind kind;
    int first, end;
    int stack_words;
    LLVMValueRef body; /* of a segment; or the array of checks */
    int check_count;
    Guard guard; /* of a copy or a segment. A CPU's job whose guard fails has no tasks */
    const StreamChoice *choice; /* of a GPU's launch */
} Step;

typedef VEC(Step) Steps;

typedef struct {
    Module *m;
    const Launch *launches;
    LLVMValueRef frame, stack;
    LLVMValueRef regions[MLRT_MAX_DEVICES][MLRT_REGION_COUNT]; /* those loaded so far */
    DimEmitter dims;
} Part;

static LLVMValueRef load_pointer(Module *m, LLVMValueRef address, size_t bytes) {
    return LLVMBuildLoad2(m->builder, m->pointer, module_offset(m, address, bytes), "");
}

static LLVMValueRef address_after(Part *part, LLVMValueRef address, Dim bytes) {
    Module *m = part->m;
    if (!dim_varies(bytes))
        return module_offset(m, address, dim_fixed(bytes));
    LLVMValueRef offset = emit_dim(&part->dims, bytes);
    return LLVMBuildGEP2(m->builder, LLVMInt8TypeInContext(m->llvm), address, &offset, 1, "");
}

static LLVMValueRef argument_address(Part *part, Argument argument) {
    Module *m = part->m;
    const Buffer *buffer = argument.buffer;
    if (buffer->region == REGION_INPUTS && !device_is_gpu(buffer->device)) {
        LLVMValueRef inputs = load_pointer(m, part->frame, offsetof(MlrtFrame, inputs));
        return address_after(part, load_pointer(m, inputs, 8 * buffer->port), argument.offset);
    }
    int device = runtime_device(buffer->device);
    LLVMValueRef *base = &part->regions[device][buffer->region];
    if (!*base)
        *base = load_pointer(m, part->frame, offsetof(MlrtFrame, regions[device][buffer->region]));
    if (!buffer->output)
        return address_after(part, *base, dim_add(buffer->offset, argument.offset));
    LLVMValueRef outputs = load_pointer(m, part->frame, offsetof(MlrtFrame, outputs));
    LLVMValueRef given = load_pointer(m, outputs, 8 * (size_t)(buffer->output - 1));
    LLVMValueRef start = LLVMBuildSelect(m->builder, LLVMBuildIsNull(m->builder, given, ""),
                                         module_offset(m, *base, buffer->offset), given, "");
    return address_after(part, start, argument.offset);
}

/* Writes the launch's arguments to the stack, from byte `at` on, and returns their address. */
static LLVMValueRef store_arguments(Part *part, const Launch *launch, size_t at) {
    for (int i = 0; i < launch->args.count; i++) {
        LLVMValueRef address = argument_address(part, launch->args.items[i]);
        module_store(part->m, part->stack, at + 8 * i, address);
    }
    return module_offset(part->m, part->stack, at);
}

static LLVMValueRef busy_tasks(const Part *part) {
    LLVMValueRef address = module_offset(part->m, part->frame, offsetof(MlrtFrame, busy_tasks));
    return LLVMBuildLoad2(part->m->builder, LLVMTypeOf(module_word(part->m, 0)), address, "");
}

static LLVMValueRef clamped(Module *m, LLVMValueRef number, int64_t least, int64_t most) {
    LLVMValueRef low = module_word(m, least), high = module_word(m, most);
    LLVMValueRef is_low = LLVMBuildICmp(m->builder, LLVMIntSLT, number, low, "");
    LLVMValueRef is_high = LLVMBuildICmp(m->builder, LLVMIntSGT, number, high, "");
    return LLVMBuildSelect(m->builder, is_low, low,
                           LLVMBuildSelect(m->builder, is_high, high, number, ""), "");
}

/* None, if the launch's guard fails or it has no results. */
static LLVMValueRef task_count(Part *part, const Launch *launch) {
    Module *m = part->m;
    const Kernel *kernel = launch->kernel;
    CpuKernel plan = m->input->cpu->kernels[kernel->index];
    Dim points = kernel_points(kernel, ALL_AXES(MAX_AXES));
    LLVMValueRef tasks = module_word(m, plan.task_count);
    if (plan.most_tasks)
        tasks = clamped(m, busy_tasks(part), plan.task_count, plan.most_tasks);
    if (dim_varies(points) && plan.points_per_task && MAX(plan.task_count, plan.most_tasks) > 1) {
        LLVMValueRef args[] = {emit_dim(&part->dims, points), module_word(m, plan.points_per_task),
                               tasks};
        tasks = module_call(m, module_import(m, "mlrt_task_count", "wwww"), args);
    }
    Dim results = kernel_points(kernel, ~kernel_axes_of(kernel, AXIS_INNER));
    Dim runs = dim_and(guard_condition(launch->guard), dim_lt(0, results));
    return LLVMBuildMul(m->builder, tasks, emit_dim(&part->dims, runs), "");
}

static void store_shape(Part *part, const Kernel *kernel, LLVMValueRef tasks, size_t at) {
    Module *m = part->m;
    bool follows_threads = m->input->cpu->kernels[kernel->index].most_tasks;
    if (kernel_varies(kernel))
        module_store(m, part->stack, at + offsetof(MlrtLaunchShape, sizes), part->dims.sizes);
    if (kernel_varies(kernel) || follows_threads)
        module_store(m, part->stack, at + offsetof(MlrtLaunchShape, task_count), tasks);
    if (follows_threads)
        module_store(m, part->stack, at + offsetof(MlrtLaunchShape, busy_tasks), busy_tasks(part));
}

/* The stack holds the jobs, then the arguments of each: its buffers and its shape. */
static void emit_jobs(Part *part, const Step *step) {
    Module *m = part->m;
    int count = step->end - step->first;
    size_t job = 0, free_byte = count * sizeof(MlrtJob);
    for (int i = step->first; i < step->end; i++, job += sizeof(MlrtJob)) {
        const Launch *launch = &part->launches[i];
        LLVMValueRef args = store_arguments(part, launch, free_byte);
        LLVMValueRef kernel = module_import(m, launch->kernel->name, "vpwp");
        LLVMValueRef tasks = task_count(part, launch);
        module_store(m, part->stack, job + offsetof(MlrtJob, args), args);
        module_store(m, part->stack, job + offsetof(MlrtJob, kernel), kernel);
        module_store(m, part->stack, job + offsetof(MlrtJob, task_count), tasks);
        module_store(m, part->stack, job + offsetof(MlrtJob, launch), module_word(m, i));
        free_byte += 8 * launch->args.count;
        store_shape(part, launch->kernel, tasks, free_byte);
        free_byte += sizeof(MlrtLaunchShape);
    }
    LLVMValueRef args[] = {part->frame, part->stack, module_word(m, count)};
    module_call(m, module_import(m, "mlrt_run_jobs", "vppw"), args);
}

typedef VEC(int64_t) Slots;

static void add_slots(Arena *arena, Slots *slots, Dim d) {
    if (!dim_varies(d))
        return;
    DimNode node = dim_node(d);
    if (node.op != DIM_SYMBOL) {
        add_slots(arena, slots, node.a);
        add_slots(arena, slots, node.b);
        return;
    }
    VEC_EACH (slot, *slots)
        if (*slot == node.symbol->slot)
            return;
    VEC_PUSH(arena, *slots, node.symbol->slot);
}

/* Those of the sizes that a graph of these GPU launches would keep. */
static Slots slots_used(Module *m, const Launch *first, const Launch *end) {
    Slots slots = {0};
    for (const Launch *launch = first; launch < end; launch++) {
        const CudaKernel *kernel = &m->input->cuda->kernels[launch->kernel->index];
        VEC_EACH (argument, launch->args)
            add_slots(m->arena, &slots, argument->offset);
        VEC_EACH (size, kernel->sizes)
            add_slots(m->arena, &slots, *size);
        VEC_EACH (word, kernel->words)
            add_slots(m->arena, &slots, word->value);
    }
    return slots;
}

static void emit_segment(Part *part, const Step *step) {
    Module *m = part->m;
    Slots slots = slots_used(m, part->launches + step->first, part->launches + step->end);
    LLVMValueRef table = slots.count ? number_table(m, "segment_slots", slots.items, slots.count)
                                     : LLVMConstNull(m->pointer);
    int device = runtime_device(part->launches[step->first].device);
    LLVMValueRef args[] = {part->frame, module_word(m, device), step->body, table,
                           module_word(m, slots.count)};
    module_call(m, module_import(m, "mlrt_gpu_segment", "vpwppw"), args);
}

static void emit_stream_choice(Part *part, const StreamChoice *choice) {
    Module *m = part->m;
    LLVMValueRef chosen[] = {part->frame, module_word(m, choice->stream)};
    module_call(m, module_import(m, "mlrt_gpu_choose_stream", "vpw"), chosen);
    for (int s = 0; s < MLRT_STREAMS; s++) {
        int launches = choice->awaits.launches[s];
        LLVMValueRef args[] = {part->frame, module_word(m, s), module_word(m, launches)};
        if (launches)
            module_call(m, module_import(m, "mlrt_gpu_await_stream", "vpww"), args);
    }
}

static void emit_gpu_launch(Part *part, const Step *step) {
    Module *m = part->m;
    emit_stream_choice(part, step->choice);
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
                           emit_dim(&part->dims, launch->copy_bytes)};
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

static LLVMValueRef holds(Part *part, Guard guard) {
    return LLVMBuildIsNotNull(part->m->builder, emit_dim(&part->dims, guard_condition(guard)), "");
}

/* A size whose guard fails takes its least value, so that conditions on it still come out 0 or 1.
 */
static void emit_size(Part *part, const Step *step) {
    Module *m = part->m;
    const Launch *launch = &part->launches[step->first];
    const Symbol *symbol = dim_last_symbol(launch->symbol);
    LLVMValueRef size =
        LLVMBuildLoad2(m->builder, m->word, argument_address(part, launch->args.items[0]), "");
    size = LLVMBuildSelect(m->builder, holds(part, launch->guard), size,
                           module_word(m, symbol->low), "");
    module_store(m, part->dims.sizes, 8 * (size_t)symbol->slot, size);
}

static void emit_checks(Part *part, const Step *step) {
    Module *m = part->m;
    LLVMValueRef args[] = {part->frame, step->body, module_word(m, step->check_count)};
    module_call(m, module_import(m, "mlrt_check_sizes", "vppw"), args);
}

static void emit_step(Part *part, const Step *step) {
    switch (step->kind) {
    case STEP_JOBS: emit_jobs(part, step); break;
    case STEP_SEGMENT: emit_segment(part, step); break;
    case STEP_GPU_LAUNCH: emit_gpu_launch(part, step); break;
    case STEP_COPY: emit_copy(part, step); break;
    case STEP_COLLECTIVE: emit_collective(part, step); break;
    case STEP_SIZE: emit_size(part, step); break;
    case STEP_CHECKS: emit_checks(part, step); break;
    }
}

/* What the step loads and works out is forgotten afterwards, as it may not have run. */
static void emit_guarded_step(Part *part, const Step *step, LLVMValueRef function) {
    Module *m = part->m;
    LLVMBasicBlockRef taken = LLVMAppendBasicBlockInContext(m->llvm, function, ""),
                      after = LLVMAppendBasicBlockInContext(m->llvm, function, "");
    LLVMBuildCondBr(m->builder, holds(part, step->guard), taken, after);
    LLVMPositionBuilderAtEnd(m->builder, taken);
    Part inside = *part;
    inside.dims.known = (Table){.arena = m->arena};
    emit_step(&inside, step);
    LLVMBuildBr(m->builder, after);
    LLVMPositionBuilderAtEnd(m->builder, after);
}

static LLVMValueRef define_part(Module *m, const char *name, const Launch *launches,
                                const Step *first, const Step *end) {
    int stack_words = 0;
    for (const Step *step = first; step < end; step++)
        stack_words = MAX(stack_words, step->stack_words);

    LLVMValueRef function = module_define(m, name, "vp");
    Part part = {.m = m, .launches = launches, .frame = LLVMGetParam(function, 0)};
    part.stack = module_stack_words(m, stack_words);
    part.dims = (DimEmitter){m->builder,
                             m->word,
                             load_pointer(m, part.frame, offsetof(MlrtFrame, sizes)),
                             {.arena = m->arena}};
    for (const Step *step = first; step < end; step++) {
        if (is_guarded(step->guard))
            emit_guarded_step(&part, step, function);
        else
            emit_step(&part, step);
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
        step.stack_words += JOB_WORDS + SHAPE_WORDS + launches[step.end++].args.count;
    while (step.end < schedule->launches.count && launches[step.end].joins_previous &&
           kernel_has_code(launches[step.end].kernel) && step.stack_words < PART_WORDS);
    return step;
}

/* The kernels from `first` on that run on one GPU, under one guard. */
static Step segment_from(Module *m, const char *name, const Schedule *schedule, int first) {
    const Launch *launches = schedule->launches.items;
    Steps body = {0};
    int end = first;
    for (; end < schedule->launches.count; end++) {
        if (!launches[end].kernel || launches[end].device != launches[first].device ||
            !guard_equal(launches[end].guard, launches[first].guard))
            break;
        StepKind kind =
            kernel_is_collective(launches[end].kernel) ? STEP_COLLECTIVE : STEP_GPU_LAUNCH;
        VEC_PUSH(m->arena, body,
                 (Step){kind, end, end + 1, .stack_words = launches[end].args.count});
    }
    const StreamChoice *choices = choose_streams(m->arena, launches + first, launches + end);
    for (int i = 0; i < body.count; i++)
        body.items[i].choice = &choices[i];
    const char *body_name = arena_printf(m->arena, "%s.segment%d", name, first);
    return (Step){STEP_SEGMENT, first, end, .body = define_steps(m, body_name, launches, body),
                  .guard = launches[first].guard};
}

/* Adds the checks that wait for this symbol; with NULL, those that need no size from data. */
static void add_checks(Module *m, Steps *steps, const Function *function, const Symbol *symbol) {
    VEC(const SizeCheck *) due = {0};
    VEC_EACH (check, function->size_checks) {
        const Symbol *last = dim_last_symbol(check->condition);
        if (symbol ? last == symbol : !last->is_from_data)
            VEC_PUSH(m->arena, due, check);
    }
    Record record = RECORD(m, MlrtSizeCheck, due.count);
    for (int i = 0; i < due.count; i++) {
        const SizeCheck *check = due.items[i];
        MlrtSizeCheck *entry = (MlrtSizeCheck *)record.items + i;
        entry->compares = check->compares;
        fill_source_line(&record, &entry->where, check->origin->span);
        point_to_string(&record, &entry->message, check->message);
        fill_dim(&record, &entry->holds, check->condition);
        fill_dim(&record, &entry->left, check->left);
        fill_dim(&record, &entry->right, check->right);
    }
    if (due.count)
        VEC_PUSH(m->arena, *steps,
                 (Step){STEP_CHECKS, .body = record_finish(&record, "size_checks"),
                        .check_count = due.count});
}

static Step step_from(Module *m, const char *name, const Schedule *schedule, int first) {
    const Launch *launch = &schedule->launches.items[first];
    if (!launch->kernel)
        return (Step){STEP_COPY, first, first + 1,
                      .guard = guard_and(launch->guard, dim_lt(0, launch->copy_bytes))};
    if (device_is_gpu(launch->device))
        return segment_from(m, name, schedule, first);
    if (kernel_has_code(launch->kernel))
        return jobs_from(schedule, first);
    StepKind kind = launch->kernel->kind == KERNEL_SIZE ? STEP_SIZE : STEP_COLLECTIVE;
    return (Step){kind, first, .end = first + 1};
}

LLVMValueRef define_driver(Module *m, const Function *function) {
    const Schedule *schedule = function->schedule;
    const char *name = arena_printf(m->arena, "driver.%s.%d", function->name, function->size);
    Steps steps = {0};
    add_checks(m, &steps, function, NULL);
    for (int i = 0; i < schedule->launches.count;) {
        Step step = step_from(m, name, schedule, i);
        VEC_PUSH(m->arena, steps, step);
        if (step.kind == STEP_SIZE)
            add_checks(m, &steps, function, dim_last_symbol(schedule->launches.items[i].symbol));
        i = step.end;
    }
    return define_steps(m, name, schedule->launches.items, steps);
}
