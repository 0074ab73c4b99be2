/* The arguments of --data: FILE, NAME=FILE and NAME=FILE:DTYPE[+SKIP]. */
#pragma once

#include "runtime/command/command.h"

/* What one file gives for one input. */
typedef struct {
    MlrtArray array;
    const char *dense;       /* all of it as the model takes it; NULL if each batch is converted */
    int64_t first_row;       /* in its column */
    struct MlrtWatch *watch; /* see cuts.h; NULL if no batch reads its file */
} MlrtShard;

/* The data of one input: the rows of its shards, one after the other. */
typedef struct {
    MlrtShard *shards;
    int64_t shard_count;
    int64_t rows, batch_rows, row_bytes;
    bool is_resident; /* a GPU has a copy of all of it */
    bool is_constant; /* it is one batch, which every step takes */
} MlrtColumn;

/* A column with fewer shards than another repeats its last. */
static inline const MlrtArray *mlrt_array_at(const MlrtColumn *column, int64_t shard) {
    return &column->shards[MIN(shard, column->shard_count - 1)].array;
}

/*
 * Gives a column for each input of `entry`, with its shards alone filled in: one or more, in the
 * order of the arguments. Raw numbers are cut into rows of the entry's shapes. NULL on failure.
 */
MlrtColumn *mlrt_open_sources(MlrtCommand *command, const MlrtStrings *texts,
                              const MlrtEntry *entry);

/* These fail if the output of an option is a file that the command reads as data, or as weights. */
bool mlrt_check_not_weights(MlrtCommand *command, const char *option, const char *output);
bool mlrt_check_not_data(MlrtCommand *command, const char *option, const char *output);
