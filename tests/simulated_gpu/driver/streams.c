/* Streams, events, capture and graphs. Each piece of work carries the clock that it must follow,
 * and a wait runs only what its own clock covers: the laziest schedule that CUDA allows. */
#include "tests/simulated_gpu/driver/races.h"

#include <fenv.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct Work {
    Task *tasks;
    Clock after;
    struct Work *next;
} Work;

/* A capture in progress, then the graph that it gave. Tasks replay in the order of capture. */
typedef struct CUgraph_st {
    Task *tasks, **end;
    CUstream origin;
    CUstreamCaptureMode mode;
    pthread_t thread;
    uint64_t id;
} Graph;

typedef struct CUgraphExec_st {
    Task *tasks;
    Device *device;
    Clock last_launch;
    struct CUgraphExec_st *next;
} Executable;

typedef struct CUstream_st {
    Device *device; /* NULL while the slot is free */
    Clock clock;
    uint32_t done, latest_launch;
    Work *first, *last;
    Graph *capture;
    Clock captured; /* the same as `clock`, among the tasks of the capture */
} Stream;

typedef struct CUevent_st {
    Device *device;
    Clock clock;
    uint64_t capture_id; /* 0 unless it was last recorded in a capture */
    bool polled;
} Event;

static Stream streams[MAX_STREAMS];
static Executable *executables;
static Clock host_clock; /* the work that the host knows to be done */

static int slot(const Stream *stream) {
    return (int)(stream - streams);
}

static void advance(Clock *clock, const Clock *other) {
    for (int s = 0; s < MAX_STREAMS; s++)
        clock->count[s] = MAX(clock->count[s], other->count[s]);
}

static Stream *checked(CUstream stream) {
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        FAULT("the default stream is not ordered with the others, and cannot be captured");
    if (stream < streams || stream >= streams + MAX_STREAMS || !stream->device)
        FAULT("the stream is destroyed, or is no stream");
    return stream;
}

Device *stream_device(CUstream stream) {
    return checked(stream)->device;
}

bool stream_is_capturing(CUstream stream) {
    return checked(stream)->capture;
}

static Task *copy_tasks(const Task *task) {
    Task *first = NULL;
    for (Task **end = &first; task; task = task->next, end = &(*end)->next)
        *end = memcpy(allocate(task->bytes), task, task->bytes);
    return first;
}

static void free_tasks(Task *task) {
    while (task) {
        Task *next = task->next;
        free(task);
        task = next;
    }
}

static void run_work(Stream *stream, const Work *work) {
    fenv_t host; /* the calling thread may flush subnormals */
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
    timeline_begin_work(slot(stream), &work->after);
    for (Task *task = work->tasks; task; task = task->next) {
        gpu.work = task->name;
        timeline_begin_task();
        task->run(task);
    }
    gpu.work = NULL;
    fesetenv(&host);
}

static bool is_stalled(const Work *work) {
    const Task *task = work->tasks;
    while (task && !(task->is_stalled && task->is_stalled()))
        task = task->next;
    return task;
}

/* False if it comes to work that would never end. */
static bool try_to_run_until(const Clock *clock) {
    for (int s = 0; s < MAX_STREAMS; s++)
        for (Stream *stream = &streams[s]; stream->done < clock->count[s]; stream->done++) {
            Work *work = stream->first;
            if (!try_to_run_until(&work->after) || is_stalled(work))
                return false;
            run_work(stream, work);
            stream->first = work->next;
            free_tasks(work->tasks);
            free(work);
        }
    return true;
}

static void run_until(const Clock *clock) {
    if (!try_to_run_until(clock))
        FAULT("this wait would never end: a sum is stalled on a broken link, and was not aborted");
}

static void enqueue(Stream *stream, Task *tasks) {
    Work *work = allocate(sizeof *work);
    advance(&stream->clock, &host_clock);
    *work = (Work){.tasks = tasks, .after = stream->clock};
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    uint32_t number = ++stream->clock.count[slot(stream)];
    for (Task *task = tasks; task; task = task->next) {
        if (task->submitted)
            task->submitted(task);
        if (task->computes)
            stream->latest_launch = number;
    }
}

void stream_submit(CUstream stream, Task *task) {
    require_current(stream_device(stream), "stream");
    if (stream->capture) {
        *stream->capture->end = task;
        stream->capture->end = &task->next;
        stream->captured.count[slot(stream)]++;
    } else {
        gpu.counters.launches += task->computes;
        enqueue(stream, task);
    }
}

static void host_wait(const Clock *clock) {
    bool on_latest = false;
    for (int s = 0; s < MAX_STREAMS; s++) {
        uint32_t latest = streams[s].latest_launch;
        on_latest |= host_clock.count[s] < latest && latest <= clock->count[s];
    }
    gpu.counters.waits++;
    gpu.counters.waits_on_latest += on_latest;
    run_until(clock);
    advance(&host_clock, clock);
}

void stream_wait(CUstream stream) {
    if (stream_is_capturing(stream))
        FAULT("illegal on a stream during its capture");
    require_no_capture();
    host_wait(&stream->clock);
}

void finish_device(const Device *device) {
    for (int s = 0; s < MAX_STREAMS; s++)
        if (streams[s].device && (!device || streams[s].device == device)) {
            run_until(&streams[s].clock);
            advance(&host_clock, &streams[s].clock);
        }
}

static bool holds(const Task *task, void (*run)(Task *task)) {
    while (task && task->run != run)
        task = task->next;
    return task;
}

bool run_first_work_with(void (*run)(Task *task)) {
    for (int s = 0; s < MAX_STREAMS; s++)
        for (const Work *work = streams[s].first; work; work = work->next)
            if (holds(work->tasks, run)) {
                Clock end = work->after;
                end.count[s]++;
                return try_to_run_until(&end);
            }
    return false;
}

bool has_graph_with(void (*run)(Task *task)) {
    const Executable *graph = executables;
    while (graph && !holds(graph->tasks, run))
        graph = graph->next;
    return graph;
}

void require_no_capture(void) {
    for (int s = 0; s < MAX_STREAMS; s++) {
        const Graph *capture = streams[s].capture;
        if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED)
            continue;
        if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
            pthread_equal(capture->thread, pthread_self()))
            FAULT("illegal during a capture");
    }
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    if (flags != CU_STREAM_NON_BLOCKING)
        FAULT("only CU_STREAM_NON_BLOCKING is simulated");
    for (int s = 0; s < MAX_STREAMS; s++)
        if (!streams[s].device) {
            streams[s].device = current_device();
            *stream = &streams[s];
            return CUDA_SUCCESS;
        }
    FAULT("at most %d streams are simulated", MAX_STREAMS);
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER(NEEDS_INIT);
    if (stream_is_capturing(stream))
        FAULT("illegal on a stream during its capture");
    run_until(&stream->clock);
    stream->device = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(NEEDS_INIT);
    stream_wait(stream);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    if (flags & ~(unsigned)(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING))
        FAULT("the flags %#x are not simulated", flags);
    *event = allocate(sizeof **event);
    (*event)->device = current_device();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ENTER(NEEDS_INIT);
    free(event);
    return event ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(NEEDS_INIT);
    if (event->device != stream_device(stream))
        FAULT("the event belongs to device %d, and the stream to device %d", event->device->index,
              stream->device->index);
    event->clock = stream->capture ? stream->captured : stream->clock;
    event->capture_id = stream->capture ? stream->capture->id : 0;
    event->polled = false;
    return CUDA_SUCCESS;
}

static void require_waitable(const Event *event) {
    if (event->capture_id)
        FAULT("illegal on an event that was recorded during a capture");
    require_no_capture();
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER(NEEDS_INIT);
    require_waitable(event);
    host_wait(&event->clock);
    return CUDA_SUCCESS;
}

/* Pending work is not ready at the first query, and done at the second, so that polling ends. */
CUresult cuEventQuery(CUevent event) {
    ENTER(NEEDS_INIT);
    require_waitable(event);
    bool pending = false;
    for (int s = 0; s < MAX_STREAMS; s++)
        pending |= streams[s].done < event->clock.count[s];
    if (pending && !event->polled) {
        event->polled = true;
        return CUDA_ERROR_NOT_READY;
    }
    if (!try_to_run_until(&event->clock))
        return CUDA_ERROR_NOT_READY;
    advance(&host_clock, &event->clock);
    return CUDA_SUCCESS;
}

static Graph *find_capture(uint64_t id) {
    for (int s = 0; s < MAX_STREAMS; s++)
        if (streams[s].capture && streams[s].capture->id == id)
            return streams[s].capture;
    FAULT("the event was recorded during a capture that has ended");
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER(NEEDS_INIT);
    if (flags)
        FAULT("the flags %#x are not simulated", flags);
    if (stream_is_capturing(stream) && stream->capture->id != event->capture_id)
        FAULT("during a capture, the event must have been recorded in that capture");
    if (event->capture_id)
        stream->capture = find_capture(event->capture_id);
    advance(stream->capture ? &stream->captured : &stream->clock, &event->clock);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER(NEEDS_CONTEXT);
    static uint64_t captures;
    if (stream_is_capturing(stream))
        FAULT("illegal on a stream during its capture");
    Graph *capture = stream->capture = allocate(sizeof *capture);
    *capture = (Graph){.end = &capture->tasks,
                       .origin = stream,
                       .mode = mode,
                       .thread = pthread_self(),
                       .id = ++captures};
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER(NEEDS_CONTEXT);
    Graph *capture = checked(stream)->capture;
    if (!capture || capture->origin != stream)
        FAULT("no capture began on this stream");
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        !pthread_equal(capture->thread, pthread_self()))
        FAULT("a capture must end on the thread that began it");
    const Clock joined = stream->captured;
    for (int s = 0; s < MAX_STREAMS; s++)
        if (streams[s].capture == capture) {
            if (streams[s].captured.count[s] > joined.count[s])
                FAULT("a stream that forked from the capture has not rejoined it");
            streams[s].capture = NULL;
            streams[s].captured = (Clock){0};
        }
    *graph = capture;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    ENTER(NEEDS_CONTEXT);
    if (flags)
        FAULT("the flags %#llx are not simulated", flags);
    *executable = allocate(sizeof **executable);
    (*executable)->tasks = copy_tasks(graph->tasks);
    (*executable)->device = graph->origin->device;
    (*executable)->next = executables;
    executables = *executable;
    gpu.counters.graphs++;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER(NEEDS_CONTEXT);
    if (stream_is_capturing(stream))
        FAULT("illegal on a stream during its capture");
    require_current(stream->device, "stream");
    require_current(executable->device, "graph");
    advance(&stream->clock, &executable->last_launch); /* launches of one graph never overlap */
    enqueue(stream, copy_tasks(executable->tasks));
    executable->last_launch = stream->clock;
    gpu.counters.graph_launches++;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER(NEEDS_INIT);
    if (!graph)
        return CUDA_ERROR_INVALID_VALUE;
    free_tasks(graph->tasks);
    free(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER(NEEDS_INIT);
    if (!executable)
        return CUDA_ERROR_INVALID_VALUE;
    Executable **link = &executables;
    while (*link != executable)
        link = &(*link)->next;
    *link = executable->next;
    free_tasks(executable->tasks);
    free(executable);
    return CUDA_SUCCESS;
}
