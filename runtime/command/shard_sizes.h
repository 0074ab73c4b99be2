/* The sizes at which an entry point takes a shard of the data. */
#pragma once

#include "runtime/command/sources.h"

/*
 * The size with a range that counts the rows of a batch, so that the data does not give it:
 * `batch`, or else the first axis of the first input. -1 if there is none.
 */
int64_t mlrt_row_size(const MlrtModel *model, const MlrtEntry *entry);

/* A variant of `declared` whose rows have the shapes of this shard's. NULL on failure. */
const MlrtEntry *mlrt_entry_for_shard(MlrtCommand *command, const MlrtEntry *declared,
                                      const MlrtColumn *columns, int64_t shard);
/* The first input whose rows have another shape in this shard, or -1. */
int64_t mlrt_find_misshapen(const MlrtColumn *columns, int64_t shard, const MlrtEntry *entry);
