/* Weights files: safetensors under `state_dict` names, read as PyTorch leaves them. */
#pragma once

#include "runtime/globals.h"

typedef struct {
    const char **items;
    int count;
} MlrtStrings;

typedef struct {
    MlrtStrings paths;   /* a later file wins; with none, the embedded weights, if any */
    MlrtStrings fresh;   /* patterns of the names that keep their initial values */
    MlrtStrings renames; /* "OLD=NEW" */
    void (*warn)(const void *context, const char *message); /* or NULL */
    const void *context;
} MlrtWeightSources;

/* Sets the weights; those that no file gives get their initial values. Wrong files change nothing.
 */
bool mlrt_set_weights(MlrtEngine *engine, const MlrtWeightSources *sources);
/* The checks of `mlrt_set_weights` alone. */
bool mlrt_match_weights(const MlrtModel *model, const MlrtWeightSources *sources, MlrtError *error);
bool mlrt_write_weights(MlrtEngine *engine, const char *path);

/* The parameter or buffer that has this name, or NULL. */
const MlrtGlobal *mlrt_find_weight(const MlrtModel *model, const char *name);
