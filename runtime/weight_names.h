/* Finds the parameter or buffer that a name in a file means, as PyTorch's libraries write names. */
#pragma once

#include "runtime/globals.h"

typedef struct {
    struct MlrtName *items;
    int64_t count;
} MlrtNameTable;

typedef struct {
    MlrtArena *arena;
    MlrtNameTable own, peft; /* the model's names, and what PEFT makes of them */
    const char **paths;      /* sorted: all those names, and the built-in layers as `fc.` */
    int64_t path_count;
} MlrtWeightNames;

bool mlrt_index_weight_names(MlrtWeightNames *names, MlrtArena *arena, const MlrtModel *model);

/* The length of the part that DataParallel or torch.compile added at the start of `name`, or 0. */
size_t mlrt_wrapper_length(const char *name);

/* The global whose name is `stored`, with the fewest wrappers dropped; or NULL. */
const MlrtGlobal *mlrt_match_name(const MlrtWeightNames *names, const char *stored);
/* The same, for a name that has none: by an older spelling, or by one of PEFT's. */
const MlrtGlobal *mlrt_match_other_spelling(const MlrtWeightNames *names, const char *stored);

/*
 * For a name that matches nothing: the start of it that shows the model to be another one, or NULL.
 * That is `fc.bias` for a built-in layer that lacks it, and `blocks.6.` for an item past a list's.
 */
const char *mlrt_foreign_prefix(const MlrtWeightNames *names, const char *stored);
