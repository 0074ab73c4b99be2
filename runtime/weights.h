/* Weights files: safetensors under `state_dict` names, read as PyTorch leaves them. */
#pragma once

#include "runtime/globals.h"
#include "runtime/state_dicts.h"

typedef struct {
    const char **items;
    int count;
} MlrtStrings;

typedef struct {
    MlrtStrings paths;   /* a later file wins; with none, the embedded weights, if any */
    MlrtStrings fresh;   /* patterns of the names that keep their initial values */
    MlrtStrings renames; /* "OLD=NEW" */
    bool has_options;    /* the user can give those two, so messages may suggest them */
    void (*warn)(const void *context, const char *message); /* or NULL */
    const void *context;
} MlrtWeightSources;

/*
 * Sets the weights; those that no file gives get their initial values. Files that are all partial
 * go on top of the weights that the engine was given, or the embedded ones. Wrong files change
 * nothing.
 */
bool mlrt_set_weights(MlrtEngine *engine, const MlrtWeightSources *sources);
/* The checks of `mlrt_set_weights` alone. Gives each global's array or NULL; NULL on failure. */
const MlrtArray **mlrt_match_weights(MlrtArena *arena, const MlrtModel *model,
                                     const MlrtWeightSources *sources, MlrtStateDicts *opened);

bool mlrt_write_weights(MlrtEngine *engine, const char *path);
/* Only those that training can change. */
bool mlrt_write_trainable(MlrtEngine *engine, const char *path);

/* The parameter or buffer that has this name, or NULL. */
const MlrtGlobal *mlrt_find_weight(const MlrtModel *model, const char *name);
