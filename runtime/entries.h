/* Finding a model's entry points. */
#pragma once

#include "runtime/abi.h"
#include "runtime/base.h"

#define MLRT_EACH_ENTRY(entry, model)                                                              \
    for (const MlrtEntry *(entry) = (model)->entries;                                              \
         (entry) != (model)->entries + (model)->entry_count; (entry)++)

/* The built-in one of this kind, at the declared sizes. NULL if the model has none. */
const MlrtEntry *mlrt_entry(const MlrtModel *model, MlrtEntryKind kind);
/* "infer" or one of the description's `entries`, at the declared sizes. NULL if there is none. */
const MlrtEntry *mlrt_inference_named(const MlrtModel *model, const char *name);
/* The first of the description's `entries` after `entry`, at the declared sizes; or NULL. */
const MlrtEntry *mlrt_next_named_entry(const MlrtModel *model, const MlrtEntry *entry);
/* The same entry point at the declared sizes. `entry` may be a copy, as it may not be below. */
const MlrtEntry *mlrt_first_variant(const MlrtModel *model, const MlrtEntry *entry);
/* The same entry point at the next combination of the listed sizes. NULL after the last. */
const MlrtEntry *mlrt_next_combination(const MlrtModel *model, const MlrtEntry *entry);
/* Likewise, or for another part of the ranges. */
const MlrtEntry *mlrt_next_variant(const MlrtModel *model, const MlrtEntry *entry);
/* Of `entry` and its later variants, the first whose ranges hold these sizes, or NULL. */
const MlrtEntry *mlrt_variant_for(const MlrtModel *model, const MlrtEntry *entry,
                                  const int64_t *sizes);

static inline bool mlrt_in_range(MlrtRange range, int64_t value) {
    return range.min <= value && value <= range.max;
}

/* A listed size is fixed in each entry point. Any other takes every value of its range. */
static inline bool mlrt_is_listed(const MlrtModel *model, int64_t size) {
    return model->size_ranges[size].min == model->size_ranges[size].max;
}

/* How many doubles the outputs of an entry point with MLRT_GIVES_SCALARS hold; else 0. */
int64_t mlrt_scalar_count(const MlrtEntry *entry);

/* An entry point's listed sizes and the ranges of the others, as "batch=8,length=1..512". */
const char *mlrt_sizes_text(MlrtArena *arena, const MlrtModel *model, const MlrtEntry *entry);

/* NULL if nothing is carried from one call to the next. */
const MlrtGlobal *mlrt_first_state(const MlrtModel *model);
