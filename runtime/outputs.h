/* Inference into a caller's own memory. */
#pragma once

#include "runtime/engine.h"

/* As `mlrt_call`, at `engine->sizes`, and fills those of `outputs` that are not NULL. */
const MlrtCall *mlrt_call_into(MlrtEngine *engine, const MlrtEntry *entry,
                               const void *const *inputs, void *const *outputs);
