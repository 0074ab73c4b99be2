/*
 * Joins a GPU's independent loops into one launch: the optimizer's steps, the sums for clipping,
 * the borders of a padding. Small matmuls of one shape become one cuBLAS call likewise. It walks
 * backwards, and lets each launch wait as long as those that need it allow, until it meets others.
 * No launch passes a copy, the work of another device, or a replay, which needs the room.
 */
#include "passes/join.h"

#include <stdlib.h>

#include "ir/gemm.h"
#include "ir/schedule.h"
#include "passes/passes.h"

enum {
    MOST_DISTINCT_MEMBERS = 24, /* each is compiled again as a part of the whole */
    MOST_PROBES = 32,
    /* A larger sum does better in blocks of its own size, and one more launch is nothing to it. */
    MOST_REDUCED_BYTES = 32 << 20,
    /* A loop that would keep more temporaries than this alive waits for the next launch at most. */
    MOST_HELD_BYTES = 12 << 20,
    MOST_BATCHED_MATRICES = 4096,
    /* cuBLAS may not cut the sums of a batch, so long ones need this many tiles to fill a GPU. */
    TILE_SIDE = 64,
    ENOUGH_TILES = 64,
    LONGEST_SHORT_SUM = 512,
};

/* The launches that become one. */
typedef struct {
    VEC(Launch) launches;
    bool takes_loops;
    int arguments, distinct;
} Slot;

typedef struct {
    Program *program;
    Arena arena;
    Table families;  /* a cuBLAS call, to the Ints of the slots that make it */
    Table joined;    /* the members of a joined kernel, to the kernel */
    VEC(Slot) slots; /* from the last launch to the first */
} Joiner;

static bool can_join(const Launch *launch) {
    const Kernel *kernel = launch->kernel;
    return kernel->kind == KERNEL_LOOP && !kernel_axes_of(kernel, AXIS_PIECE) &&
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
    return slot->takes_loops && slot->arguments + launch->args.count <= MOST_GPU_PARAMS &&
           (slot->distinct < MOST_DISTINCT_MEMBERS || has_kernel(slot, launch->kernel));
}

/* cuBLAS cannot look at the addresses in a batch. For tensor cores it assumes them by the sizes. */
static bool is_aligned_for_batch(const Kernel *kernel, const Matrix *matrix, Dim size) {
    int bytes = dtype_bytes(matrix->dtype);
    int64_t assumed = dim_alignment(dim_mul(size, bytes), 16);
    return kernel->params.items[matrix->param].alignment >= assumed &&
           dim_alignment(dim_mul(matrix->offset, bytes), 16) >= assumed &&
           dim_alignment(dim_mul(matrix->batch_stride, bytes), 16) >= assumed;
}

static bool can_batch(const Target *target, const Kernel *kernel, Gemm *gemm) {
    if (!gemm_of_kernel(kernel, gemm) || gemm->bias || kernel_flops(kernel) > MOST_BATCHED_FLOPS)
        return false;
    if (target->precision == PRECISION_FP32)
        return true;
    const Matrix *matrices[] = {&gemm->a, &gemm->b, &gemm->c};
    Dim heights[] = {gemm->a.is_transposed ? gemm->k : gemm->m,
                     gemm->b.is_transposed ? gemm->n : gemm->k, gemm->m};
    for (int i = 0; i < COUNT_OF(matrices); i++)
        if (!is_aligned_for_batch(kernel, matrices[i], gemm->k) ||
            !is_aligned_for_batch(kernel, matrices[i], heights[i]))
            return false;
    return true;
}

static Ints *family_of(Joiner *j, const Gemm *gemm) {
    int64_t key[4 + 3 * 6] = {gemm->m.bits, gemm->n.bits, gemm->k.bits, gemm->batch.bits},
                        *word = key + 4;
    const Matrix *matrices[] = {&gemm->a, &gemm->b, &gemm->c};
    for (int i = 0; i < COUNT_OF(matrices); i++) {
        *word++ = matrices[i]->param;
        *word++ = matrices[i]->dtype;
        *word++ = matrices[i]->is_transposed;
        *word++ = matrices[i]->offset.bits;
        *word++ = matrices[i]->leading.bits;
        *word++ = matrices[i]->batch_stride.bits;
    }
    void **family = table_slot(&j->families, key, sizeof key);
    return *family = *family ? *family : NEW(&j->arena, Ints);
}

static int new_slot(Joiner *j, bool takes_loops) {
    VEC_PUSH(&j->arena, j->slots, (Slot){.takes_loops = takes_loops});
    return j->slots.count - 1;
}

static int slot_for_matmul(Joiner *j, const Gemm *gemm, int first) {
    Ints *family = family_of(j, gemm);
    int chosen = -1;
    for (int i = family->count - 1;
         i >= MAX(family->count - MOST_PROBES, 0) && family->items[i] >= first; i--)
        if ((j->slots.items[family->items[i]].launches.count + 1) * dim_max(gemm->batch) <=
            MOST_BATCHED_MATRICES)
            chosen = family->items[i];
    if (chosen >= 0)
        return chosen;
    VEC_PUSH(&j->arena, *family, j->slots.count);
    return new_slot(j, false);
}

static int slot_for_loop(Joiner *j, const Launch *launch, int first) {
    int count = j->slots.count;
    for (int i = first; i < MIN(count, first + MOST_PROBES); i++)
        if (has_room(&j->slots.items[i], launch))
            return i;
    return first < count && has_room(&VEC_LAST(j->slots), launch) ? count - 1 : new_slot(j, true);
}

/* A batch keeps its matrices' addresses on the GPU. */
static bool has_fixed_addresses(const Launch *launch) {
    VEC_EACH (argument, launch->args)
        if (dim_varies(argument->offset))
            return false;
    return true;
}

/* The slot from `first` on that runs latest and has room, or else a new one. */
static int choose_slot(Joiner *j, const Launch *launch, int first) {
    const Target *target = &j->program->ctx->targets[launch->device];
    if (!launch->kernel || !target->joins_launches || kernel_varies(launch->kernel) ||
        is_guarded(launch->guard))
        return new_slot(j, false);
    Gemm gemm;
    bool is_matmul = has_fixed_addresses(launch) && can_batch(target, launch->kernel, &gemm);
    if (!is_matmul && !can_join(launch))
        return new_slot(j, false);
    if (!can_wait_long(launch))
        first = MAX(first, j->slots.count - 1);
    return is_matmul ? slot_for_matmul(j, &gemm, first) : slot_for_loop(j, launch, first);
}

static void fill_slots(Joiner *j, const Schedule *schedule) {
    LastAccess *last = NEW_ARRAY(&j->arena, LastAccess, schedule->buffers.count);
    int segment_start = 0;
    for (int i = schedule->launches.count - 1; i >= 0; i--) {
        const Launch *launch = &schedule->launches.items[i];
        if (j->slots.count && (!launch[1].kernel || launch[1].device != launch->device ||
                               (launch[1].is_replay && !launch->is_replay)))
            segment_start = j->slots.count;
        int first = MAX(segment_start, (int)last_dependency(launch, last));
        int chosen = choose_slot(j, launch, first);
        Slot *slot = &j->slots.items[chosen];
        slot->distinct += !has_kernel(slot, launch->kernel);
        slot->arguments += launch->args.count;
        VEC_PUSH(&j->arena, slot->launches, *launch);
        record_accesses(launch, chosen + 1, last);
    }
}

/* Equal kernels come together. Launches of one kernel go by their buffers, for a fixed order. */
static int by_kernel(const void *a, const void *b) {
    const Launch *first = a, *second = b;
    int64_t order = first->kernel->index - second->kernel->index;
    for (int i = 0; !order && i < first->args.count; i++) {
        const Argument *x = &first->args.items[i], *y = &second->args.items[i];
        order = x->buffer == y->buffer ? dim_usual(x->offset) - dim_usual(y->offset)
                                       : x->buffer->id - y->buffer->id;
    }
    return (order > 0) - (order < 0);
}

static Kernel *kernel_of_members(Joiner *j, const Slot *slot, const Origin *origin) {
    Arena *arena = j->program->ctx->arena;
    Kernel *kernel = NEW(arena, Kernel);
    int index = j->program->plan->kernels.count;
    *kernel =
        (Kernel){.kind = slot->takes_loops ? KERNEL_JOINED : KERNEL_BATCHED,
                 .on_gpu = slot->launches.items[0].kernel->on_gpu,
                 .index = index,
                 .name = arena_printf(arena, "%s%d_k%d", slot->takes_loops ? "joined" : "matmuls",
                                      slot->launches.count, index),
                 .origin = origin};
    VEC_EACH (launch, slot->launches) {
        VEC_PUSH(arena, kernel->members, launch->kernel);
        VEC_EACH (param, launch->kernel->params)
            VEC_PUSH(arena, kernel->params, *param);
    }
    VEC_PUSH(arena, j->program->plan->kernels, kernel);
    return kernel;
}

/* A batch is never shared: the runtime keeps its addresses. */
static Kernel *joined_kernel(Joiner *j, const Slot *slot, const Origin *origin) {
    if (!slot->takes_loops)
        return kernel_of_members(j, slot, origin);
    Ints key = {0};
    VEC_EACH (launch, slot->launches)
        VEC_PUSH(&j->arena, key, launch->kernel->index);
    void **known = table_slot(&j->joined, key.items, sizeof *key.items * (size_t)key.count);
    return *known = *known ? *known : kernel_of_members(j, slot, origin);
}

static bool is_worth_joining(const Slot *slot) {
    Gemm gemm;
    if (slot->launches.count == 1 || !gemm_of_kernel(slot->launches.items[0].kernel, &gemm))
        return slot->launches.count > 1;
    int64_t tiles = dim_hint(gemm.batch) * ceil_div(dim_hint(gemm.m), TILE_SIDE) *
                    ceil_div(dim_hint(gemm.n), TILE_SIDE);
    return dim_hint(gemm.k) <= LONGEST_SHORT_SUM * slot->launches.count ||
           tiles * slot->launches.count >= ENOUGH_TILES;
}

/* A profile charges it to the line of the member that moves the most. */
static Launch launch_of(Joiner *j, const Slot *slot) {
    const Launch *heaviest = slot->launches.items;
    qsort(slot->launches.items, (size_t)slot->launches.count, sizeof(Launch), by_kernel);
    Launch joined = {.device = heaviest->device};
    VEC_EACH (launch, slot->launches) {
        if (kernel_bytes(launch->kernel) > kernel_bytes(heaviest->kernel))
            heaviest = launch;
        joined.is_replay |= launch->is_replay;
        VEC_EACH (argument, launch->args)
            VEC_PUSH(j->program->ctx->arena, joined.args, *argument);
    }
    joined.origin = heaviest->origin;
    joined.kernel = joined_kernel(j, slot, joined.origin);
    return joined;
}

void join_launches(Program *program) {
    if (program->ctx->options.no_fusion)
        return;
    Joiner j = {.program = program, .joined.arena = &j.arena};
    VEC_EACH (function, program->functions) {
        Schedule *schedule = (*function)->schedule;
        j.slots.count = 0;
        j.families = (Table){.arena = &j.arena};
        fill_slots(&j, schedule);
        Launch *next = schedule->launches.items;
        for (int i = j.slots.count - 1; i >= 0; i--) {
            const Slot *slot = &j.slots.items[i];
            if (is_worth_joining(slot))
                *next++ = launch_of(&j, slot);
            else
                VEC_EACH (launch, slot->launches)
                    *next++ = *launch;
        }
        schedule->launches.count = (int)(next - schedule->launches.items);
    }
    arena_free(&j.arena);
}
