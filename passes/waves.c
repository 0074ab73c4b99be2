/*
 * Reorders launches within their dependencies. On the CPU, independent ones are gathered into waves
 * that share one round of the thread pool. Across devices, each device's work is gathered into as
 * few segments as the copies allow, with the host's first.
 *
 * A launch gets the lowest level above those that it depends on, and a level is a wave:
 *
 *   a = f(x)   b = g(a)   c = f(y)   d = h(b, c)      levels 1, 2, 1, 3: waves {a, c}, {b}, {d}
 */
#include <stdlib.h>

#include "ir/schedule.h"
#include "passes/passes.h"

/* Work is counted in bytes moved, with this many flops to a byte. */
enum {
    FLOPS_PER_BYTE = 2,
    /* Less than this, about two microseconds, is not worth waking another thread for. */
    LEAST_WAVE_WORK = 1 << 16,
    /* More than this keeps its turn, so that what it reads is still in the cache. */
    MOST_MOVABLE_WORK = 1 << 20,
    MOST_WAVES_BACK = 64,
};

typedef struct {
    int64_t level;
    int turn;
    double work;
    int kernel, place; /* its order within a wave */
} LaunchOrder;

/* Levels go round the lanes: the host, the copies, then each GPU. */
static int64_t next_level_in_lane(const Launch *launch, bool is_host, int64_t after) {
    int64_t lane = !launch->kernel ? 1 : is_host ? 0 : launch->device;
    int64_t level = after - after % DEVICE_END + lane;
    return level < after ? level + DEVICE_END : level;
}

static int by_level(const void *a, const void *b) {
    const LaunchOrder *first = a, *second = b;
    if (first->level != second->level)
        return first->level < second->level ? -1 : 1;
    return first->turn - second->turn;
}

/*
 * The pool deals neighbouring launches of one kernel out in order. Backward meets a list of layers
 * from its end, so it is turned round, and each layer's weights stay with one thread.
 */
static int by_kernel(const void *a, const void *b) {
    const LaunchOrder *first = a, *second = b;
    if (first->kernel != second->kernel)
        return first->kernel - second->kernel;
    return first->place - second->place;
}

static void join_waves(Launch *launches, LaunchOrder *orders, int count) {
    for (int start = 0, end = 0; start < count; start = end) {
        double work = 0;
        bool is_all_code = true;
        for (; end < count && orders[end].level == orders[start].level; end++) {
            work += orders[end].work;
            is_all_code &= kernel_has_code(launches[orders[end].turn].kernel);
        }
        if (work < LEAST_WAVE_WORK)
            continue;
        if (is_all_code)
            qsort(orders + start, (size_t)(end - start), sizeof *orders, by_kernel);
        for (int i = start + 1; i < end; i++)
            launches[orders[i].turn].joins_previous = true;
    }
}

static void order_launches(Arena *arena, Schedule *schedule, const Target *targets) {
    int count = schedule->launches.count;
    Launch *launches = schedule->launches.items;
    bool is_all_host = true;
    for (int i = 0; i < count; i++)
        is_all_host &= launches[i].kernel && targets[launches[i].device].is_host;

    LastAccess *last = NEW_ARRAY(arena, LastAccess, schedule->buffers.count);
    LaunchOrder *orders = NEW_ARRAY(arena, LaunchOrder, count);
    int64_t top = 0, last_size = 0;
    for (int i = 0; i < count; i++) {
        const Launch *launch = &launches[i];
        bool reads_size = dim_varies(launch->symbol);
        LaunchOrder order = {MAX(last_dependency(launch, last), last_size), .turn = i};
        if (is_all_host) {
            order.work =
                kernel_bytes(launch->kernel) + kernel_flops(launch->kernel) / FLOPS_PER_BYTE;
            order.kernel = launch->kernel->index;
            order.place = launch->origin->phase == PHASE_FORWARD ? i : -i;
            /* An await does too, so that the sum has time to run. */
            bool keeps_turn = order.work > MOST_MOVABLE_WORK || launch->is_replay ||
                              launch->kernel->kind == KERNEL_AWAIT;
            order.level = reads_size
                              ? top + 1
                              : MAX(order.level + 1, keeps_turn ? top : top - MOST_WAVES_BACK);
        } else {
            order.level = next_level_in_lane(launch, targets[launch->device].is_host,
                                             MAX(order.level, launch->is_replay ? top : 0));
        }
        top = MAX(top, order.level);
        last_size = reads_size ? order.level : last_size;
        record_accesses(launch, order.level, last);
        orders[i] = order;
    }
    qsort(orders, (size_t)count, sizeof *orders, by_level);
    if (is_all_host)
        join_waves(launches, orders, count);
    const Launch *old = arena_copy(arena, launches, sizeof *launches * (size_t)count);
    for (int i = 0; i < count; i++)
        launches[i] = old[orders[i].turn];
}

void gather_waves(Program *program) {
    Arena arena = {0};
    VEC_EACH (function, program->functions)
        order_launches(&arena, (*function)->schedule, program->ctx->targets);
    arena_free(&arena);
}
