/* Data, cut into the batches that an entry point takes. */
#pragma once

#include "runtime/command/tables.h"

typedef struct {
    const MlrtTable *table;
    const MlrtEntry *entry; /* the variant that takes it, which gives its sizes */
    int64_t epoch;
    int64_t first_row, rows; /* in the table's order for this epoch */
    int64_t padding;         /* if it is filled up: `MlrtControl.padding` */
} MlrtBatch;

/* Batches that follow each other in one table, with the same sizes. */
typedef struct {
    MlrtBatch first;
    int64_t number, count; /* of the first in an epoch, and of them all */
} MlrtSeries;

typedef struct {
    MlrtCommand *command;
    MlrtVerb verb;
    const MlrtEntry *entry; /* that of the first table */
    MlrtTable *tables;
    int64_t table_count;
    MlrtSeries *series; /* an epoch's batches, in the order of the files */
    int64_t series_count;
    int64_t rows, batches; /* of an epoch; some rows may be in no batch */

    const void **inputs;
    char **buffers; /* for each input: a batch that cannot be used where it lies */
    uint64_t seed;
    int64_t *order;              /* the row groups of the last batch; NULL if it is not shuffled */
    struct MlrtWatch *unchecked; /* a list of the shards read since `mlrt_check_uncut` */
} MlrtDataset;

/* `verb` says which entry points take the data: those of train, infer or eval. */
bool mlrt_open_dataset(MlrtDataset *dataset, MlrtCommand *command, const MlrtStrings *sources,
                       MlrtVerb verb);
bool mlrt_shuffle_dataset(MlrtDataset *dataset, uint64_t seed);
/* Puts what is read more than once in so many batches on the GPUs, if it fits easily. */
bool mlrt_keep_dataset(MlrtDataset *dataset, int64_t batches);
/* Fails if no batch fits the data, and otherwise says so if its last rows are left out. */
bool mlrt_report_short_batch(const MlrtDataset *dataset);

/* The batch with this number, counted over all epochs. It depends on nothing else but the seed. */
MlrtBatch mlrt_batch_at(const MlrtDataset *dataset, int64_t number);
/* Whether it has fewer rows than its entry point takes, which gets copies of the last as well. */
bool mlrt_is_filled_up(const MlrtBatch *batch);

/* The inputs of a batch, which last until the next call. NULL on failure. */
const void *const *mlrt_batch_inputs(MlrtDataset *dataset, const MlrtBatch *batch);
/* After a failed call: notes where the batch holds this index, or, for 0, a value not finite. */
void mlrt_blame_batch(MlrtDataset *dataset, const MlrtBatch *batch, int64_t index);
