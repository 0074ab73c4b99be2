/* Data, cut into the batches that an entry point takes. */
#pragma once

#include "runtime/command/command.h"

/* The data of one input. */
typedef struct {
    MlrtArray array;
    const char *dense; /* all of it as the model takes it; NULL if each batch is converted */
    char *buffer;      /* for a batch that cannot be used where it lies */
    int64_t batch_rows, row_bytes;
    bool is_constant; /* it has exactly one batch's rows */
} MlrtColumn;

/* Rows are counted in the lead: of the columns that vary, one with the fewest rows in a batch. */
typedef struct {
    MlrtCommand *command;
    MlrtVerb verb;
    const MlrtEntry
        *entry; /* the declared one, or the first size whose rows have the data's shape */
    const MlrtEntry **entries; /* those that can take this data, starting with that one */
    int64_t entry_count;
    MlrtColumn *columns;
    int64_t lead; /* -1 if no column varies: then there is one batch of one row */
    int64_t rows, batch_rows, batches;
    const void **inputs;

    /* When it is shuffled, groups of this many rows stay together. */
    int64_t group_rows;
    uint64_t seed;
    int64_t *order; /* the groups of the last batch; NULL if it is not shuffled */
} MlrtDataset;

/* Start a pass over the data with one that is zeroed. */
typedef struct {
    const MlrtEntry *entry;
    int64_t epoch, first_row, rows; /* `rows` is less than the entry takes when it is filled up */
} MlrtBatch;

/* `verb` says which entry points take the data: those of train, infer or eval. */
bool mlrt_open_dataset(MlrtDataset *dataset, MlrtCommand *command, const MlrtStrings *sources,
                       MlrtVerb verb);
bool mlrt_shuffle_dataset(MlrtDataset *dataset, uint64_t seed);
/* Puts what is read more than once in so many batches on the GPUs, if it fits easily. */
bool mlrt_keep_dataset(MlrtDataset *dataset, int64_t batches);

int64_t mlrt_entry_rows(const MlrtDataset *dataset, const MlrtEntry *entry);
/* The batch with this number in a run of training. */
MlrtBatch mlrt_training_batch(const MlrtDataset *dataset, int64_t number);
/* Moves on to the largest size that fits what is left. False, with no change, if none does. */
bool mlrt_next_batch(const MlrtDataset *dataset, MlrtBatch *batch);
/* Fails if no batch fits the data, and otherwise says so if its last rows are left out. */
bool mlrt_report_short_batch(const MlrtDataset *dataset);

/* The inputs of a batch, which last until the next call. NULL on failure. */
const void *const *mlrt_batch_inputs(MlrtDataset *dataset, const MlrtBatch *batch);
/* After a failed call: notes where the batch holds this index, or, for 0, a value not finite. */
void mlrt_blame_batch(MlrtDataset *dataset, const MlrtBatch *batch, int64_t index);
