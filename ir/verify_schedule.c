/* The rules that launches and buffers keep. Each check is near-linear in the schedule. */
#include <string.h>

#include "ir/schedule.h"
#include "ir/verify.h"

typedef struct {
    const Function *function;
    const Schedule *schedule;
    Arena *arena;
    const Launch *launch; /* the one at fault */
} Verifier;

/* A dynamic index is checked at 0: OP_CHECK keeps the rest of it in range. Where sizes
 * vary, only what is wrong at all of them is found. */
static bool access_fits(const Launch *launch, const Access *access) {
    const Kernel *kernel = launch->kernel;
    const Argument *argument = &launch->args.items[access->param];
    Dim first, last;
    int size = dtype_bytes(kernel->params.items[access->param].dtype);
    view_bounds(affine_view(kernel, &access->index), &first, &last);
    first = dim_add(argument->offset, dim_mul(first, size));
    last = dim_add(argument->offset, dim_mul(last, size));
    return dim_min(kernel_points(kernel, ALL_AXES(MAX_AXES))) == 0 ||
           (dim_max(first) >= 0 && !dim_known_le(argument->buffer->exact_bytes, last));
}

static bool fits_its_buffers(const Launch *launch) {
    const Kernel *kernel = launch->kernel;
    bool fits = launch->args.count == (kernel ? kernel->params.count : 2);
    VEC_EACH (argument, launch->args)
        fits &= kernel ? argument->buffer->device == launch->device
                       : !dim_known_lt(argument->buffer->exact_bytes,
                                       dim_add(argument->offset, launch->copy_bytes));
    if (!kernel || !fits)
        return fits;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_LOAD || expr->kind == EXPR_CHECK)
            fits &= access_fits(launch, &expr->access);
    VEC_EACH (store, kernel->stores)
        fits &= access_fits(launch, &store->access);
    return fits;
}

static const char *bounds_fault(Verifier *v) {
    VEC_EACH (launch, v->schedule->launches) {
        v->launch = launch;
        if (!fits_its_buffers(launch))
            return "does not fit its buffers";
    }
    return NULL;
}

static const char *order_fault_of(const Launch *launch, int i, AccessCount seen) {
    const Argument *argument = &launch->args.items[i];
    const Buffer *buffer = argument->buffer;
    bool reads = launch_reads(launch, i), writes = launch_writes(launch, i);
    if (reads && buffer->region == REGION_SCRATCH && buffer->bytes && !seen.writes)
        return "reads a temporary that nothing has written";
    Hazards hazards = hazards_of(buffer, reads, writes);
    if ((hazards.with_writes && seen.writes != argument->follows.writes) ||
        (hazards.with_reads && seen.reads != argument->follows.reads))
        return "has passed a launch that it depends on";
    return NULL;
}

/* The launches of a wave all see what came before the wave, so `by_waves` counts them together. */
static const char *order_fault(Verifier *v, bool by_waves) {
    const Launch *launches = v->schedule->launches.items;
    AccessCount *seen = NEW_ARRAY(v->arena, AccessCount, v->schedule->buffers.count);
    for (int first = 0, end; first < v->schedule->launches.count; first = end) {
        end = by_waves ? wave_end(v->schedule, first) : first + 1;
        for (v->launch = launches + first; v->launch < launches + end; v->launch++) {
            for (int i = 0; i < v->launch->args.count; i++) {
                const char *fault =
                    order_fault_of(v->launch, i, seen[v->launch->args.items[i].buffer->id]);
                if (fault)
                    return by_waves ? "depends on another launch of its wave" : fault;
            }
        }
        for (int i = first; i < end; i++)
            count_accesses(&launches[i], seen);
    }
    return NULL;
}

/* The temporaries that are live, by device and offset. */
typedef VEC(const Buffer *) LiveSet;

static int live_position(const LiveSet *live, const Buffer *buffer) {
    int low = 0, high = live->count;
    while (low < high) {
        const Buffer *other = live->items[(low + high) / 2];
        if (other->device != buffer->device ? other->device < buffer->device
                                            : other->offset < buffer->offset)
            low = (low + high) / 2 + 1;
        else
            high = (low + high) / 2;
    }
    return low;
}

static bool overlap(const Buffer *lower, const Buffer *upper) {
    return lower->device == upper->device && lower->offset + lower->bytes > upper->offset;
}

static bool add_live(Arena *arena, LiveSet *live, const Buffer *buffer) {
    int at = live_position(live, buffer);
    if ((at > 0 && overlap(live->items[at - 1], buffer)) ||
        (at < live->count && overlap(buffer, live->items[at])))
        return false;
    VEC_PUSH(arena, *live, buffer);
    memmove(&live->items[at + 1], &live->items[at], sizeof buffer * (size_t)(live->count - 1 - at));
    live->items[at] = buffer;
    return true;
}

static void remove_live(LiveSet *live, const Buffer *buffer) {
    int at = live_position(live, buffer);
    memmove(&live->items[at], &live->items[at + 1], sizeof buffer * (size_t)(--live->count - at));
}

static bool takes_room(const Buffer *buffer) {
    return buffer->region == REGION_SCRATCH && buffer->bytes > 0;
}

static const char *overlap_fault(Verifier *v) {
    const Launch *launches = v->schedule->launches.items;
    int *uses = count_uses(v->arena, v->schedule);
    bool *is_live = NEW_ARRAY(v->arena, bool, v->schedule->buffers.count);
    LiveSet live = {0};
    for (int first = 0, end; first < v->schedule->launches.count; first = end) {
        end = wave_end(v->schedule, first);
        for (v->launch = launches + first; v->launch < launches + end; v->launch++) {
            VEC_EACH (argument, v->launch->args) {
                const Buffer *buffer = argument->buffer;
                if (takes_room(buffer) && !is_live[buffer->id] &&
                    !add_live(v->arena, &live, buffer))
                    return "uses the room of a temporary that is still live";
                is_live[buffer->id] = true;
            }
        }
        for (int i = first; i < end; i++)
            VEC_EACH (argument, launches[i].args)
                if (takes_room(argument->buffer) && --uses[argument->buffer->id] == 0)
                    remove_live(&live, argument->buffer);
    }
    return NULL;
}

static const char *schedule_fault(Verifier *v) {
    const char *fault = bounds_fault(v);
    if (!fault)
        fault = order_fault(v, false);
    if (!fault)
        fault = order_fault(v, true);
    if (!fault && v->function->program->plan->has_offsets)
        fault = overlap_fault(v);
    return fault;
}

void verify_schedules(const Program *program) {
    VEC_EACH (function, program->functions) {
        Arena arena = {0};
        Verifier v = {*function, (*function)->schedule, &arena, NULL};
        const char *fault = schedule_fault(&v);
        arena_free(&arena);
        if (fault)
            internal_error(program->ctx, "a launch for line %d of %s %s",
                           v.launch->origin->span.line, entry_name((*function)->kind), fault);
    }
}
