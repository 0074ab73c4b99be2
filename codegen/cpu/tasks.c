/* Cuts work into tasks by its shape alone, so that results do not depend on the thread count. */
#include "codegen/cpu/kernels.h"

/* Handing a task to another thread costs some hundreds of cycles, and waking it far more. */
enum { MIN_TASK_CYCLES = 4000, MAX_TASKS = 128 };

/* A power of two divides evenly among the usual numbers of cores. */
int64_t tasks_worth(double cycles) {
    int64_t tasks = 1;
    while (tasks < MAX_TASKS && cycles >= 2.0 * MIN_TASK_CYCLES * (double)tasks)
        tasks *= 2;
    return tasks;
}

static Ssa share_start(Emitter *e, Ssa part, int64_t parts, int64_t units, int64_t unit) {
    if (units % parts == 0)
        return index_times(e, part, units / parts * unit);
    return index_times(e, index_over(e, index_times(e, part, units), parts), unit);
}

Range share_of(Emitter *e, Ssa part, int64_t parts, int64_t extent, int64_t unit) {
    if (parts == 1)
        return range_to(e, extent);
    int64_t units = ceil_div(extent, unit);
    Range range = {share_start(e, part, parts, units, unit), NULL};
    range.end = units % parts == 0 ? index_plus(e, range.begin, units / parts * unit)
                                   : share_start(e, index_plus(e, part, 1), parts, units, unit);
    if (extent % unit != 0)
        range.end = index_min(e, range.end, index_constant(e, extent));
    return range;
}
