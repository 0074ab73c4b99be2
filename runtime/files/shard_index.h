/* The index of a sharded model: JSON whose `weight_map` gives the file of each tensor. */
#pragma once

#include "runtime/files/input.h"

typedef struct {
    const char *name, *file; /* the file is relative to the index's folder */
} MlrtIndexEntry;

typedef struct {
    MlrtIndexEntry *entries; /* by file */
    int64_t count;
} MlrtShardIndex;

bool mlrt_parse_shard_index(MlrtArena *arena, const MlrtFile *file, MlrtShardIndex *index);
