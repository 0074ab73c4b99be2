/* Operations among ranks as work in a stream, with the checks that a copy gets. */
#include "tests/simulated_gpu/driver/collective.h"

#include "tests/simulated_gpu/driver/memory.h"

typedef struct {
    Task task;
    Collective collective;
} Exchange;

static bool is_aborted, has_stalled;

static bool is_stalled(void) {
    has_stalled |= gpu.counters.all_reduces >= gpu.settings.sums_until_link_breaks;
    return has_stalled && !is_aborted;
}

static void run_exchange(Task *task) {
    if (is_aborted)
        return;
    const Collective *c = &((Exchange *)task)->collective;
    size_t bytes = c->count * c->element_bytes;
    Memory *source = memory_require(c->from, bytes, "the source");
    Memory *target = memory_require(c->to, bytes, "the target");
    if (!memory_track(source, c->from, bytes, ACCESS_READ, "the source"))
        FAULT("uninitialized read: the source, %zu bytes at %s", bytes, memory_describe(c->from));
    memory_track(target, c->to, bytes, ACCESS_WRITE, "the target");
    c->exchange(c, memory_data(target, c->to), memory_data(source, c->from));
    gpu.counters.all_reduces++;
    gpu.counters.bytes_all_reduced += bytes;
}

CUresult simulated_gpu_open_rank(const char *call, CUcontext *context) {
    ENTER_AS(call, NEEDS_CONTEXT);
    require_no_capture();
    *context = current_device();
    return CUDA_SUCCESS;
}

CUresult simulated_gpu_submit_collective(const char *call, Collective collective, CUstream stream) {
    ENTER_AS(call, NEEDS_CONTEXT);
    require_current(collective.context, "communicator");
    size_t bytes = collective.count * collective.element_bytes;
    if (!bytes)
        return CUDA_SUCCESS;
    require_current(memory_require(collective.from, bytes, "the source")->device, "source");
    require_current(memory_require(collective.to, bytes, "the target")->device, "target");
    collective.is_captured = stream_is_capturing(stream);
    Exchange *exchange = allocate(sizeof *exchange);
    *exchange = (Exchange){{.name = call,
                            .bytes = sizeof *exchange,
                            .run = run_exchange,
                            .is_stalled = is_stalled,
                            .computes = true},
                           collective};
    stream_submit(stream, &exchange->task);
    return CUDA_SUCCESS;
}

CUresult simulated_gpu_check_link(const char *call, bool *is_broken) {
    ENTER_AS(call, NEEDS_NOTHING);
    *is_broken = has_stalled;
    return CUDA_SUCCESS;
}

CUresult simulated_gpu_abort_collectives(const char *call) {
    ENTER_AS(call, NEEDS_NOTHING);
    if (has_graph_with(run_exchange))
        FAULT("this would never end: it waits for the graphs that hold a sum to be destroyed");
    is_aborted = true;
    return CUDA_SUCCESS;
}

bool simulated_gpu_run_collective(void) {
    CUresult entered = call_begin(__func__, NEEDS_NOTHING);
    bool found = run_first_work_with(run_exchange);
    call_end(&entered);
    return found;
}
