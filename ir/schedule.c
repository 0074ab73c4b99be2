#include "ir/schedule.h"

Region global_region(const Global *global) {
    switch (global->kind) {
    case GLOBAL_STATE:
    case GLOBAL_RANGES:
    case GLOBAL_TOTAL: return REGION_STATE;
    case GLOBAL_OPTIMIZER: return REGION_OPTIMIZER;
    case GLOBAL_GRADIENT: return REGION_GRADIENTS;
    case GLOBAL_DERIVED: return REGION_DERIVED;
    case GLOBAL_PARAMETER:
    case GLOBAL_PACKED:
    case GLOBAL_BUFFER: break;
    }
    return REGION_WEIGHTS;
}

const char *region_name(Region region) {
    static const char *const names[REGION_COUNT] = {
        "weights",   "derived", "state",  "optimizer", "gradients",
        "constants", "control", "faults", "inputs",    "scratch",
    };
    return names[region];
}

bool launch_reads(const Launch *launch, int argument) {
    return launch->kernel ? launch->kernel->params.items[argument].is_read : argument == 1;
}

bool launch_writes(const Launch *launch, int argument) {
    return launch->kernel ? launch->kernel->params.items[argument].is_written : argument == 0;
}

int wave_end(const Schedule *schedule, int first) {
    int end = first + 1;
    while (end < schedule->launches.count && schedule->launches.items[end].joins_previous)
        end++;
    return end;
}

void count_accesses(const Launch *launch, AccessCount *counts) {
    for (int i = 0; i < launch->args.count; i++) {
        AccessCount *count = &counts[launch->args.items[i].buffer->id];
        count->reads += launch_reads(launch, i);
        count->writes += launch_writes(launch, i);
    }
}

int *count_uses(Arena *arena, const Schedule *schedule) {
    int *uses = NEW_ARRAY(arena, int, schedule->buffers.count);
    VEC_EACH (launch, schedule->launches)
        VEC_EACH (argument, launch->args)
            uses[argument->buffer->id]++;
    VEC_EACH (output, schedule->outputs)
        uses[(*output)->id]++;
    return uses;
}

/* Writes to different parts of a buffer commute. So do those to a fault word, which none reads. */
Hazards hazards_of(const Buffer *buffer, bool reads, bool writes) {
    if (buffer->region == REGION_FAULTS)
        return (Hazards){false, false};
    return (Hazards){.with_reads = writes, .with_writes = reads || !buffer->is_written_in_parts};
}

int64_t last_hazard(Hazards hazards, LastAccess last) {
    return MAX(hazards.with_reads ? last.read : 0, hazards.with_writes ? last.written : 0);
}

int64_t last_dependency(const Launch *launch, const LastAccess *last) {
    int64_t level = 0;
    for (int i = 0; i < launch->args.count; i++) {
        const Buffer *buffer = launch->args.items[i].buffer;
        Hazards hazards = hazards_of(buffer, launch_reads(launch, i), launch_writes(launch, i));
        level = MAX(level, last_hazard(hazards, last[buffer->id]));
    }
    return level;
}

void record_accesses(const Launch *launch, int64_t level, LastAccess *last) {
    for (int i = 0; i < launch->args.count; i++) {
        LastAccess *buffer = &last[launch->args.items[i].buffer->id];
        if (launch_reads(launch, i))
            buffer->read = MAX(buffer->read, level);
        if (launch_writes(launch, i))
            buffer->written = MAX(buffer->written, level);
    }
}
