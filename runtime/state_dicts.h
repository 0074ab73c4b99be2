/* What a path to weights may be: a safetensors file, the index of shards, or a model's folder. */
#pragma once

#include "runtime/files/safetensors.h"

/* Start with one that is zeroed. */
typedef struct {
    MlrtSafetensors *items; /* the shards of an index make one */
    int64_t count;
    MlrtFile *files; /* all that were read for them */
    int64_t file_count;
} MlrtStateDicts;

/* Adds what the path holds. A folder gives its model, and then its adapter, if it has them. */
bool mlrt_open_state_dicts(MlrtArena *arena, const char *path, MlrtStateDicts *opened);
bool mlrt_add_state_dict(MlrtArena *arena, const MlrtFile *file, MlrtStateDicts *opened);

bool mlrt_is_adapter(const MlrtSafetensors *contents);
/* Whether it is meant to go on top of other weights: an adapter, or from --save-trainable. */
bool mlrt_is_partial(const MlrtSafetensors *contents);
