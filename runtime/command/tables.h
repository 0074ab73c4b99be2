/* Pairs up the rows of the data's tensors, and says which shards a batch may take rows from. */
#pragma once

#include "runtime/command/sources.h"

/*
 * Rows that may share a batch: those of all shards, or of one if the shards differ in their sizes
 * or constants. Rows are counted in the lead: of the columns that vary, one with the fewest rows in
 * a batch. Each other column has rows in the same proportion as in a batch.
 */
typedef struct {
    const MlrtEntry *entry; /* at the sizes of its rows, with a whole batch of them */
    MlrtColumn *columns;    /* for each of its inputs */
    int64_t lead;           /* -1 if no column varies: then there is one batch of one row */
    int64_t rows, batch_rows;
    int64_t group_rows; /* those that stay together in a shuffle */
} MlrtTable;

/* `columns` are those of `mlrt_open_sources`. Gives `*count` tables, or NULL on failure. */
MlrtTable *mlrt_make_tables(MlrtCommand *command, const MlrtEntry *declared, MlrtColumn *columns,
                            int64_t *count);

/* The rows of the lead in a batch of this variant; 0 if it cannot take the table's rows. */
int64_t mlrt_entry_rows(const MlrtTable *table, const MlrtEntry *entry);

/* The file that a column comes from, as "a.npy" or "a.npy and 2 more". */
MlrtQuoted mlrt_files_phrase(const MlrtColumn *column);
