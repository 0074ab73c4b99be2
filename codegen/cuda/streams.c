/*
 * Deals a segment's launches to streams, so that those that do not depend on each other overlap.
 * Each goes where it can start first, by rough times. It awaits the other streams' launches that
 * touch its buffers, or that touched their memory under another name:
 *
 *   g = f(x)         stream 0, its launch 1
 *   gx = g @ w       stream 0, its launch 2
 *   gw = g.T @ x     stream 1, after launch 1 of stream 0
 *   y = h(gx)        stream 0. If y has the memory of g, after launch 1 of stream 1
 */
#include "codegen/cuda/streams.h"

#include <string.h>

/* Of an H100, in microseconds. */
#define LAUNCH_TIME 2.0
#define CROSSING_TIME 1.5 /* from one stream to another */
#define BYTES_IN_A_MICROSECOND 2.5e6
#define FLOPS_IN_A_MICROSECOND 4e8

/* The latest launches that have touched a buffer. Those of `earlier` used its memory before it. */
typedef struct {
    StreamClock reads, writes, earlier;
} Accesses;

/* A range of scratch memory, and the accesses of the buffer that had it last. */
typedef struct {
    int64_t start, end;
    const Accesses *accesses;
} Tenancy;

typedef struct {
    double end_time;
    StreamClock follows; /* itself too */
} Placed;

typedef struct {
    Arena arena;
    Table accesses;         /* by buffer id */
    VEC(Tenancy) tenancies; /* in order, and never overlapping */
    VEC(Placed) streams[MLRT_STREAMS];
} Dealer;

static void advance(StreamClock *clock, StreamClock other) {
    for (int s = 0; s < MLRT_STREAMS; s++)
        clock->launches[s] = MAX(clock->launches[s], other.launches[s]);
}

/* The first tenancy that ends after this offset. */
static int find_tenancy(const Dealer *d, int64_t offset) {
    int low = 0, high = d->tenancies.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (d->tenancies.items[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Gives the buffer its range, and leaves to the earlier tenants what lies on either side of it. */
static void take_over(Dealer *d, const Buffer *buffer, Accesses *accesses) {
    Tenancy taken = {buffer->offset, buffer->offset + buffer->bytes, accesses};
    int first = find_tenancy(d, taken.start), end = first, old_count = d->tenancies.count;
    for (; end < old_count && d->tenancies.items[end].start < taken.end; end++) {
        const Accesses *tenant = d->tenancies.items[end].accesses;
        advance(&accesses->earlier, tenant->reads);
        advance(&accesses->earlier, tenant->writes);
    }
    Tenancy parts[3], *all = d->tenancies.items;
    int count = 0;
    if (first < end && all[first].start < taken.start)
        parts[count++] = (Tenancy){all[first].start, taken.start, all[first].accesses};
    parts[count++] = taken;
    if (first < end && all[end - 1].end > taken.end)
        parts[count++] = (Tenancy){taken.end, all[end - 1].end, all[end - 1].accesses};
    for (int i = 0; i < count; i++)
        VEC_PUSH(&d->arena, d->tenancies, taken);
    all = d->tenancies.items;
    memmove(all + first + count, all + end, sizeof *all * (size_t)(old_count - end));
    memcpy(all + first, parts, sizeof *all * (size_t)count);
    d->tenancies.count -= end - first;
}

static Accesses *accesses_of(Dealer *d, const Buffer *buffer) {
    void **slot = table_slot(&d->accesses, &buffer->id, sizeof buffer->id);
    if (*slot)
        return *slot;
    Accesses *accesses = *slot = NEW(&d->arena, Accesses);
    if (buffer->region == REGION_SCRATCH && buffer->bytes > 0)
        take_over(d, buffer, accesses);
    return accesses;
}

static StreamClock dependencies_of(Dealer *d, const Launch *launch) {
    StreamClock needs = {0};
    for (int i = 0; i < launch->args.count; i++) {
        const Buffer *buffer = launch->args.items[i].buffer;
        const Accesses *accesses = accesses_of(d, buffer);
        Hazards hazards = hazards_of(buffer, launch_reads(launch, i), launch_writes(launch, i));
        advance(&needs, accesses->earlier);
        if (hazards.with_reads)
            advance(&needs, accesses->reads);
        if (hazards.with_writes)
            advance(&needs, accesses->writes);
    }
    return needs;
}

static void record_launch(Dealer *d, const Launch *launch, int stream) {
    for (int i = 0; i < launch->args.count; i++) {
        Accesses *accesses = accesses_of(d, launch->args.items[i].buffer);
        if (launch_reads(launch, i))
            accesses->reads.launches[stream] = d->streams[stream].count;
        if (launch_writes(launch, i))
            accesses->writes.launches[stream] = d->streams[stream].count;
    }
}

/* A stream's launch by its number from 1; for 0, the start of the segment. */
static Placed placed_at(const Dealer *d, int stream, int number) {
    return number ? d->streams[stream].items[number - 1] : (Placed){0};
}

static Placed last_placed(const Dealer *d, int stream) {
    return placed_at(d, stream, d->streams[stream].count);
}

static double start_time(const Dealer *d, int stream, StreamClock needs) {
    Placed last = last_placed(d, stream);
    double time = last.end_time;
    for (int s = 0; s < MLRT_STREAMS; s++)
        if (needs.launches[s] > last.follows.launches[s])
            time = MAX(time, placed_at(d, s, needs.launches[s]).end_time + CROSSING_TIME);
    return time;
}

/* Among equals, the stream that is busy for longest, which leaves the idle ones to others. */
static int best_stream(const Dealer *d, StreamClock needs) {
    int best = 0;
    for (int s = 1; s < MLRT_STREAMS; s++) {
        double lead = start_time(d, best, needs) - start_time(d, s, needs);
        if (lead > 0 || (lead == 0 && last_placed(d, s).end_time > last_placed(d, best).end_time))
            best = s;
    }
    return best;
}

static double duration(const Kernel *kernel) {
    return LAUNCH_TIME + MAX(kernel_bytes(kernel) / BYTES_IN_A_MICROSECOND,
                             kernel_flops(kernel) / FLOPS_IN_A_MICROSECOND);
}

/* A launch that another of them follows needs no wait of its own. */
static StreamClock waits_for(const Dealer *d, int stream, StreamClock needs) {
    StreamClock waits = needs;
    for (int by = 0; by < MLRT_STREAMS; by++) {
        Placed other = by == stream ? last_placed(d, by) : placed_at(d, by, needs.launches[by]);
        for (int s = 0; s < MLRT_STREAMS; s++)
            if ((s != by || s == stream) && needs.launches[s] <= other.follows.launches[s])
                waits.launches[s] = 0;
    }
    return waits;
}

static StreamChoice place(Dealer *d, const Launch *launch) {
    StreamClock needs = dependencies_of(d, launch);
    int stream = best_stream(d, needs);
    StreamChoice choice = {stream, waits_for(d, stream, needs)};
    Placed placed = {start_time(d, stream, needs) + duration(launch->kernel),
                     last_placed(d, stream).follows};
    for (int s = 0; s < MLRT_STREAMS; s++)
        advance(&placed.follows, placed_at(d, s, needs.launches[s]).follows);
    placed.follows.launches[stream]++;
    VEC_PUSH(&d->arena, d->streams[stream], placed);
    record_launch(d, launch, stream);
    return choice;
}

StreamChoice *choose_streams(Arena *arena, const Launch *first, const Launch *end) {
    StreamChoice *choices = NEW_ARRAY(arena, StreamChoice, end - first);
    /* Sums over ranks fork from the first stream, and expect all earlier work to be on it. */
    for (const Launch *launch = first; launch < end; launch++)
        if (kernel_is_collective(launch->kernel))
            return choices;
    Dealer d = {.accesses.arena = &d.arena};
    for (const Launch *launch = first; launch < end; launch++)
        choices[launch - first] = place(&d, launch);
    arena_free(&d.arena);
    return choices;
}
