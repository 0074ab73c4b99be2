/* The learning rates of a step, for the log. */
#pragma once

#include "runtime/engine.h"

/* They are worked out in memory of their own, as the engine's may belong to a later step. */
typedef struct {
    const MlrtEntry *entry;
    char *control, *scratch;
    const double *values; /* by group */
    int64_t count;
} MlrtRates;

bool mlrt_create_rates(MlrtRates *rates, MlrtArena *arena, const MlrtModel *model);
/* Sets the values to those of a call with this control. */
void mlrt_update_rates(MlrtRates *rates, const MlrtEngine *engine, const MlrtControl *control);
