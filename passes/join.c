/*
 * Joins a GPU's independent loops into one launch: the optimizer's steps, the sums for clipping,
 * the borders of a padding. It walks backwards, and lets each loop wait as long as those that need
 * it allow, until it meets others. No launch passes a copy, or the work of another device.
 */
#include <stdlib.h>

#include "passes/passes.h"
#include "passes/waves.h"

enum {
    MOST_DISTINCT_MEMBERS = 24, /* each is compiled again as a part of the whole */
    MOST_PROBES = 32,
    /* A larger sum does better in blocks of its own size, and one more launch is nothing to it. */
    MOST_REDUCED_BYTES = 32 << 20,
    /* A loop that would keep more temporaries than this alive waits for the next launch at most. */
    MOST_HELD_BYTES = 1 << 20,
};

/* The launches that become one. */
typedef struct {
    VEC(Launch) launches;
    bool is_open;
    int arguments, distinct;
} Slot;

typedef struct {
    Program *program;
    Arena arena;
    Table joined;    /* the members of a joined kernel, to the kernel */
    VEC(Slot) slots; /* from the last launch to the first */
} Joiner;

static bool can_join(const Launch *launch) {
    const Kernel *kernel = launch->kernel;
    return kernel && kernel->on_gpu && kernel->kind == KERNEL_LOOP &&
           (!kernel->pass_count || kernel_bytes(kernel) <= MOST_REDUCED_BYTES);
}

/* An optimizer's step holds a gradient, which is no larger than the weights that it writes. */
static bool can_wait_long(const Launch *launch) {
    int64_t held = 0, lasting = 0;
    for (int i = 0; i < launch->args.count; i++) {
        const Buffer *buffer = launch->args.items[i].buffer;
        const Param *param = &launch->kernel->params.items[i];
        held += buffer->region == REGION_SCRATCH && param->is_read ? buffer->bytes : 0;
        lasting += buffer->global && param->is_written ? buffer->bytes : 0;
    }
    return held <= lasting + MOST_HELD_BYTES;
}

static bool has_kernel(const Slot *slot, const Kernel *kernel) {
    VEC_EACH (launch, slot->launches)
        if (launch->kernel == kernel)
            return true;
    return false;
}

static bool has_room(const Slot *slot, const Launch *launch) {
    return slot->is_open && slot->arguments + launch->args.count <= MOST_GPU_PARAMS &&
           (slot->distinct < MOST_DISTINCT_MEMBERS || has_kernel(slot, launch->kernel));
}

/* The slot from `first` on that runs latest and has room, or else a new one. */
static int choose_slot(Joiner *j, const Launch *launch, int first) {
    int count = j->slots.count;
    if (can_join(launch)) {
        if (!can_wait_long(launch))
            first = MAX(first, count - 1);
        for (int i = first; i < MIN(count, first + MOST_PROBES); i++)
            if (has_room(&j->slots.items[i], launch))
                return i;
        if (first < count && has_room(&VEC_LAST(j->slots), launch))
            return count - 1;
    }
    VEC_PUSH(&j->arena, j->slots, (Slot){.is_open = can_join(launch)});
    return count;
}

static void fill_slots(Joiner *j, const Schedule *schedule) {
    Touched *touched = NEW_ARRAY(&j->arena, Touched, schedule->buffers.count);
    int stretch_start = 0;
    for (int i = schedule->launches.count - 1; i >= 0; i--) {
        const Launch *launch = &schedule->launches.items[i];
        if (j->slots.count && (!launch[1].kernel || launch[1].device != launch->device))
            stretch_start = j->slots.count;
        int first = MAX(stretch_start, (int)last_dependency(launch, touched));
        int chosen = choose_slot(j, launch, first);
        Slot *slot = &j->slots.items[chosen];
        slot->distinct += !has_kernel(slot, launch->kernel);
        slot->arguments += launch->args.count;
        VEC_PUSH(&j->arena, slot->launches, *launch);
        touch(launch, chosen + 1, touched);
    }
}

/* Equal kernels come together. Launches of one kernel go by their buffers, for a fixed order. */
static int by_kernel(const void *a, const void *b) {
    const Launch *first = a, *second = b;
    int64_t order = first->kernel->index - second->kernel->index;
    for (int i = 0; !order && i < first->args.count; i++) {
        const Argument *x = &first->args.items[i], *y = &second->args.items[i];
        order = x->buffer == y->buffer ? x->offset - y->offset : x->buffer->id - y->buffer->id;
    }
    return (order > 0) - (order < 0);
}

static Kernel *joined_kernel(Joiner *j, const Slot *slot, const Origin *origin) {
    Arena *arena = j->program->ctx->arena;
    Ints key = {0};
    VEC_EACH (launch, slot->launches)
        VEC_PUSH(&j->arena, key, launch->kernel->index);
    void **known = table_slot(&j->joined, key.items, sizeof *key.items * (size_t)key.count);
    if (*known)
        return *known;
    Kernel *kernel = *known = NEW(arena, Kernel);
    int index = j->program->plan->kernels.count;
    *kernel = (Kernel){.kind = KERNEL_JOINED,
                       .on_gpu = true,
                       .index = index,
                       .name = arena_printf(arena, "joined%d_k%d", key.count, index),
                       .origin = origin};
    VEC_EACH (launch, slot->launches) {
        VEC_PUSH(arena, kernel->members, launch->kernel);
        VEC_EACH (param, launch->kernel->params)
            VEC_PUSH(arena, kernel->params, *param);
    }
    VEC_PUSH(arena, j->program->plan->kernels, kernel);
    return kernel;
}

/* A profile charges it to the line of the member that moves the most. */
static Launch launch_of(Joiner *j, const Slot *slot) {
    const Launch *heaviest = slot->launches.items;
    if (slot->launches.count == 1)
        return *heaviest;
    qsort(slot->launches.items, (size_t)slot->launches.count, sizeof(Launch), by_kernel);
    Launch joined = {.device = heaviest->device};
    VEC_EACH (launch, slot->launches) {
        if (kernel_bytes(launch->kernel) > kernel_bytes(heaviest->kernel))
            heaviest = launch;
        VEC_EACH (argument, launch->args)
            VEC_PUSH(j->program->ctx->arena, joined.args, *argument);
    }
    joined.origin = heaviest->origin;
    joined.kernel = joined_kernel(j, slot, joined.origin);
    return joined;
}

void join_launches(Program *program, const PassOptions *options) {
    if (options->no_fusion)
        return;
    Joiner j = {.program = program, .joined.arena = &j.arena};
    VEC_EACH (function, program->functions) {
        Schedule *schedule = (*function)->schedule;
        j.slots.count = 0;
        fill_slots(&j, schedule);
        schedule->launches.count = j.slots.count;
        for (int i = 0; i < j.slots.count; i++)
            schedule->launches.items[i] = launch_of(&j, &j.slots.items[j.slots.count - 1 - i]);
    }
    arena_free(&j.arena);
}
