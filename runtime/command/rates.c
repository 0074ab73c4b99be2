#include "runtime/command/rates.h"

#include <string.h>

bool mlrt_create_rates(MlrtRates *rates, MlrtArena *arena, const MlrtModel *model) {
    const MlrtEntry *entry = mlrt_entry(model, MLRT_ENTRY_RATES);
    *rates = (MlrtRates){.entry = entry};
    if (!entry)
        return true;
    int64_t control_bytes = mlrt_round_up(sizeof(MlrtControl), MLRT_ALIGNMENT);
    rates->control = mlrt_allocate_pages(arena, control_bytes + entry->scratch_bytes[MLRT_CPU]);
    if (!rates->control)
        return false;
    rates->scratch = rates->control + control_bytes;
    rates->values = (const double *)(rates->scratch + entry->outputs[0].offset);
    rates->count = mlrt_scalar_count(entry);
    return true;
}

void mlrt_update_rates(MlrtRates *rates, const MlrtEngine *engine, const MlrtControl *control) {
    if (!rates->entry)
        return;
    MlrtFrame frame = engine->frame;
    frame.regions[MLRT_CPU][MLRT_REGION_CONTROL] = memcpy(rates->control, control, sizeof *control);
    frame.regions[MLRT_CPU][MLRT_REGION_SCRATCH] = rates->scratch;
    rates->entry->driver(&frame);
}
