/*
 * Gives every global and buffer its offset. A temporary lives from the wave that first touches it
 * to the last one, and then its room is used again. It comes last, as lifetimes follow the final
 * order.
 *
 *   wave 1: a = f(x)       a has 2048 bytes, at 0
 *   wave 2: b = g(a)       b has 1024, at 2048. Then `a` is dead, and leaves a hole
 *   wave 3: c = h(b)       c has 512, at 0: the smallest hole that fits. `b` joins the rest of it
 *   wave 4: d = k(c)       d has 4096. No hole fits, so the last one grows: at 512, up to 4608
 */
#include <string.h>

#include "ir/schedule.h"
#include "passes/passes.h"

typedef struct {
    int64_t offset, bytes;
} Hole;

typedef struct {
    VEC(Hole) holes; /* by offset, and never adjacent */
    int64_t end;
    /*
     * A launch that reuses a room must wait for those that had it, which a GPU could otherwise
     * overlap with it. So freed rooms wait here, oldest first, while the heap is within its limit.
     */
    VEC(Hole) quarantine;
    int released;  /* so many of the quarantine's rooms have become holes */
    int64_t limit; /* 0 for no quarantine */
} Heap;

typedef struct {
    Arena *arena;
    int64_t gap;
    Heap heaps[DEVICE_END];
} Planner;

/* Past this many holes, a freed room that joins none is given up: planning stays linear. */
enum { MOST_HOLES = 512 };
enum { MOST_QUARANTINED = 64, SLACK_BYTES = 16 << 20, SLACK_FRACTION = 100 };

static int64_t room_for(int64_t bytes, int64_t gap) {
    return round_up(bytes + gap, REGION_ALIGNMENT);
}

static int64_t append(int64_t *end, int64_t room) {
    return (*end += room) - room;
}

static void remove_hole(Heap *heap, int i) {
    Hole *holes = heap->holes.items;
    memmove(&holes[i], &holes[i + 1], sizeof *holes * (size_t)(--heap->holes.count - i));
}

static Hole *smallest_fit(const Heap *heap, int64_t room) {
    Hole *best = NULL;
    VEC_EACH (hole, heap->holes)
        if (hole->bytes >= room && (!best || hole->bytes < best->bytes))
            best = hole;
    return best;
}

/* If no hole fits, the heap grows, from a hole at its end if it can. */
static int64_t allocate(Heap *heap, int64_t room) {
    Hole *best = smallest_fit(heap, room);
    if (!best) {
        if (heap->holes.count &&
            VEC_LAST(heap->holes).offset + VEC_LAST(heap->holes).bytes == heap->end)
            heap->end = heap->holes.items[--heap->holes.count].offset;
        return append(&heap->end, room);
    }
    int64_t offset = append(&best->offset, room);
    best->bytes -= room;
    if (best->bytes == 0)
        remove_hole(heap, (int)(best - heap->holes.items));
    return offset;
}

static void release(Arena *arena, Heap *heap, Hole freed) {
    int i = 0;
    while (i < heap->holes.count && heap->holes.items[i].offset < freed.offset)
        i++;
    if (i < heap->holes.count && freed.offset + freed.bytes == heap->holes.items[i].offset) {
        freed.bytes += heap->holes.items[i].bytes;
        remove_hole(heap, i);
    }
    Hole *before = i ? &heap->holes.items[i - 1] : NULL;
    if (before && before->offset + before->bytes == freed.offset) {
        before->bytes += freed.bytes;
    } else if (heap->holes.count < MOST_HOLES) {
        VEC_PUSH(arena, heap->holes, freed);
        Hole *holes = heap->holes.items;
        memmove(&holes[i + 1], &holes[i], sizeof *holes * (size_t)(heap->holes.count - 1 - i));
        holes[i] = freed;
    }
}

/* Releases the oldest rooms, until one of this size can be had within the limit. */
static void drain_quarantine(Arena *arena, Heap *heap, int64_t room) {
    for (; heap->released < heap->quarantine.count; heap->released++) {
        if (heap->quarantine.count - heap->released <= MOST_QUARANTINED && heap->limit &&
            (heap->end + room <= heap->limit || smallest_fit(heap, room)))
            return;
        release(arena, heap, heap->quarantine.items[heap->released]);
    }
}

/* `uses` counts the arguments that each buffer has yet to be. */
static void plan_wave(Planner *planner, const Launch *first, const Launch *end, int *uses,
                      bool *has_room) {
    for (const Launch *launch = first; launch < end; launch++) {
        VEC_EACH (argument, launch->args) {
            Buffer *buffer = argument->buffer;
            if (buffer->region != REGION_SCRATCH || has_room[buffer->id])
                continue;
            Heap *heap = &planner->heaps[buffer->device];
            int64_t room = room_for(buffer->bytes, planner->gap);
            drain_quarantine(planner->arena, heap, room);
            buffer->offset = allocate(heap, room);
            has_room[buffer->id] = true;
        }
    }
    for (const Launch *launch = first; launch < end; launch++) {
        VEC_EACH (argument, launch->args) {
            const Buffer *buffer = argument->buffer;
            if (buffer->region == REGION_SCRATCH && --uses[buffer->id] == 0)
                VEC_PUSH(planner->arena, planner->heaps[buffer->device].quarantine,
                         (Hole){buffer->offset, room_for(buffer->bytes, planner->gap)});
        }
    }
}

/* The limits hold from the launch `start` on. Gives the end of the last wave that grew a heap. */
static int plan_rooms(const Context *ctx, Schedule *schedule, int start, const int64_t *limits) {
    Arena arena = {0};
    Planner planner = {.arena = &arena, .gap = ctx->options.buffer_gap};
    int *uses = count_uses(&arena, schedule), peak = 0;
    bool *has_room = NEW_ARRAY(&arena, bool, schedule->buffers.count);
    const Launch *launches = schedule->launches.items;
    for (int first = 0, end; first < schedule->launches.count; first = end) {
        end = wave_end(schedule, first);
        Heap *heap = &planner.heaps[launches[first].device];
        int64_t earlier_end = heap->end;
        heap->limit = first >= start ? limits[launches[first].device] : 0;
        plan_wave(&planner, launches + first, launches + end, uses, has_room);
        peak = heap->end > earlier_end + earlier_end / SLACK_FRACTION ? end : peak;
    }
    for (Device device = 0; device < DEVICE_END; device++)
        schedule->scratch_bytes[device] = planner.heaps[device].end;
    arena_free(&arena);
    return peak;
}

/*
 * The quarantine fragments a heap, and may cost only a little more than the plan without it. If it
 * costs more, it starts after that plan's peak: in training with backward, which overlaps most.
 */
static void plan_scratch(const Context *ctx, Schedule *schedule) {
    int64_t limits[DEVICE_END] = {0};
    int peak = plan_rooms(ctx, schedule, 0, limits), never = schedule->launches.count;
    bool overlaps = false, is_frugal = ctx->options.memory > 0;
    VEC_EACH (launch, schedule->launches)
        is_frugal |= launch->is_replay;
    for (Device device = 0; device < DEVICE_END; device++) {
        int64_t tight = schedule->scratch_bytes[device];
        if (ctx->targets[device].overlaps_launches && tight > 0 && !is_frugal)
            limits[device] = tight + tight / SLACK_FRACTION + SLACK_BYTES;
        overlaps |= limits[device] > 0;
    }
    const int starts[] = {0, peak, never};
    for (int i = 0; overlaps && i < COUNT_OF(starts); i++) {
        plan_rooms(ctx, schedule, starts[i], limits);
        bool fits = true;
        for (Device device = 0; device < DEVICE_END; device++)
            fits &= !limits[device] || schedule->scratch_bytes[device] <= limits[device];
        if (fits)
            return;
    }
}

static void plan_function(Program *program, Schedule *schedule, int64_t gap) {
    Plan *plan = program->plan;
    plan_scratch(program->ctx, schedule);
    VEC_EACH (item, schedule->buffers) {
        Buffer *buffer = *item;
        plan->uses_device[buffer->device] = true;
        if (buffer->global)
            buffer->offset = buffer->global->offset;
        else if (buffer->region == REGION_INPUTS && !program->ctx->targets[buffer->device].is_host)
            buffer->offset =
                append(&schedule->input_bytes[buffer->device], room_for(buffer->bytes, gap));
    }
    for (Device device = 0; device < DEVICE_END; device++) {
        int64_t *bytes = plan->region_bytes[device];
        bytes[REGION_SCRATCH] = MAX(bytes[REGION_SCRATCH], schedule->scratch_bytes[device]);
        bytes[REGION_INPUTS] = MAX(bytes[REGION_INPUTS], schedule->input_bytes[device]);
    }
}

void plan_memory(Program *program) {
    Plan *plan = program->plan;
    int64_t gap = program->ctx->options.buffer_gap;
    plan->has_offsets = plan->uses_device[DEVICE_CPU] = true;
    VEC_EACH (item, program->globals) {
        Global *global = *item;
        plan->uses_device[global->device] = true;
        int64_t *end = &plan->region_bytes[global->device][global_region(global)];
        int64_t bytes = global->packing ? packed_bytes(global->packing) : type_bytes(global->type);
        global->offset = global->owner ? global->owner->offset + global->owner_offset
                                       : append(end, room_for(bytes, gap));
    }
    VEC_EACH (function, program->functions)
        plan_function(program, (*function)->schedule, gap);
    for (Device device = 0; device < DEVICE_END; device++) {
        if (!plan->uses_device[device])
            continue;
        int64_t *bytes = plan->region_bytes[device];
        bytes[REGION_CONSTANTS] = (int64_t)plan->constants[device].length;
        bytes[REGION_CONTROL] =
            8 * (int64_t)CONTROL_OVERRIDES + type_bytes(control_type(program, CONTROL_OVERRIDES));
        bytes[REGION_FAULTS] = plan->fault_sites.count * (int64_t)sizeof(int64_t);
    }
}
