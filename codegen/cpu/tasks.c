/* Cuts work into tasks. No sum is ever cut here, so results do not depend on the cut. */
#include "codegen/cpu/kernels.h"

/* Handing a task to another thread costs some hundreds of cycles, and waking it far more. */
enum { MIN_TASK_CYCLES = 4000, MANY_TASKS = 128 };
/* Only the largest machines need more tasks than that, so those must cost others nothing. */
enum { LONG_TASK_CYCLES = 100000, MAX_TASKS = 1024 };

/* A power of two divides evenly among the usual numbers of cores. */
int64_t tasks_worth(double cycles) {
    int64_t tasks = 1;
    while (tasks < MAX_TASKS && cycles / (double)(2 * tasks) >=
                                    (tasks < MANY_TASKS ? MIN_TASK_CYCLES : LONG_TASK_CYCLES))
        tasks *= 2;
    return tasks;
}

CpuKernel plan_tasks(const Kernel *kernel, double cycles, int64_t most_tasks) {
    AxisSet all = ALL_AXES(MAX_AXES);
    if (!dim_varies(kernel_points(kernel, all)))
        return (CpuKernel){.task_count = MIN(tasks_worth(cycles), most_tasks)};
    double each = cycles / (double)kernel_points_hint(kernel, all);
    int64_t worth = tasks_worth(each * (double)dim_max(kernel_points(kernel, all)));
    return (CpuKernel){.task_count =
                           MIN(MIN(worth, MAX(tasks_worth(cycles), MANY_TASKS)), most_tasks),
                       .points_per_task = (int64_t)(MIN_TASK_CYCLES / each) + 1};
}

Ssa launch_word(Emitter *e, const KernelFrame *frame, size_t offset) {
    Ssa address = element_after(e, DT_U8, frame->shape, (int64_t)offset);
    return LLVMBuildLoad2(e->builder, value_type(e, DT_I64, 1), address, "");
}

Ssa task_count_of(Emitter *e, const KernelFrame *frame, CpuKernel plan) {
    return frame->task_count ? frame->task_count : index_constant(e, plan.task_count);
}

static bool is_multiple(Ssa number, Ssa factor) {
    return LLVMIsAConstantInt(number) && LLVMIsAConstantInt(factor) &&
           LLVMConstIntGetSExtValue(number) % LLVMConstIntGetSExtValue(factor) == 0;
}

Range share_of(Emitter *e, Ssa part, Ssa parts, Ssa extent, int64_t unit) {
    Ssa grain = index_constant(e, unit), units = index_divide_up(e, extent, grain);
    if (parts == index_constant(e, 1))
        return (Range){index_constant(e, 0), extent};
    Range range;
    if (is_multiple(units, parts)) {
        Ssa length = index_multiply(e, index_divide(e, units, parts), grain);
        range.begin = index_multiply(e, part, length);
        range.end = index_add(e, range.begin, length);
    } else {
        Ssa *ends[] = {&range.begin, &range.end};
        for (int i = 0; i < 2; i++) {
            Ssa before = index_multiply(e, index_plus(e, part, i), units);
            *ends[i] = index_multiply(e, index_divide(e, before, parts), grain);
        }
    }
    if (unit > 1 && !is_multiple(extent, grain))
        range.end = index_min(e, range.end, extent);
    return range;
}
