/*
 * Opening data, and planning the batches of an epoch. Each table is taken by the largest size that
 * fits what is left of it. With 17 rows, and batches of 6, 4 or 3, that gives two series:
 *
 *   batches 0 and 1: 6 rows each, from row 0      batch 2: 4 rows, from row 12      1 row is left
 */
#include "runtime/command/dataset.h"

#include <inttypes.h>

#include "runtime/uploads.h"

/* An input of the wrong type is converted once if it is this small, and else batch by batch. */
#define CONVERTED_BYTES (8 * MLRT_MIB)

static bool add_series(MlrtDataset *dataset, MlrtBatch first, int64_t count) {
    dataset->series = mlrt_grow(&dataset->command->arena, dataset->series, dataset->series_count,
                                sizeof(MlrtSeries));
    if (!dataset->series)
        return false;
    dataset->series[dataset->series_count++] = (MlrtSeries){first, dataset->batches, count};
    dataset->batches += count;
    return true;
}

/* The variant with the most rows up to `limit`, or if none has so few, the one with the fewest. */
static const MlrtEntry *best_entry(const MlrtDataset *dataset, const MlrtTable *table,
                                   int64_t limit) {
    const MlrtEntry *best = table->entry;
    for (const MlrtEntry *entry = best; entry;
         entry = mlrt_next_variant(dataset->command->model, entry)) {
        int64_t rows = mlrt_entry_rows(table, entry), best_rows = mlrt_entry_rows(table, best);
        if (rows > 0 && (best_rows > limit ? rows < best_rows : rows > best_rows && rows <= limit))
            best = entry;
    }
    return best;
}

/* `infer` must give an output for every row, so it fills up a last short batch. */
static bool plan_table(MlrtDataset *dataset, const MlrtTable *table) {
    dataset->rows += table->rows;
    for (int64_t first = 0; first < table->rows;) {
        int64_t left = table->rows - first;
        const MlrtEntry *entry = best_entry(dataset, table, left);
        int64_t rows = mlrt_entry_rows(table, entry);
        if (rows > left && dataset->verb != MLRT_INFER)
            break;
        rows = MIN(rows, left);
        if (!add_series(dataset, (MlrtBatch){table, entry, 0, first, rows}, left / rows))
            return false;
        first += left / rows * rows;
    }
    return true;
}

static bool prepare_shard(MlrtArena *arena, MlrtShard *shard, int64_t dtype, bool converts) {
    const MlrtArray *array = &shard->array;
    if (mlrt_array_is_native(array, dtype))
        shard->dense = array->data;
    if (shard->dense || !converts)
        return true;
    int64_t count = mlrt_element_count(&array->tensor);
    char *dense = mlrt_allocate_pages(arena, count * mlrt_types[dtype].bytes);
    shard->dense = dense;
    return dense && mlrt_array_read(array, 0, count, dtype, dense, arena->error);
}

static bool prepare_input(MlrtDataset *dataset, int64_t input) {
    MlrtArena *arena = &dataset->command->arena;
    int64_t dtype = dataset->entry->inputs[input].tensor.dtype, batch_bytes = 0;
    double bytes = 0;
    for (int64_t i = 0; i < dataset->series_count; i++)
        batch_bytes = MAX(batch_bytes,
                          mlrt_tensor_bytes(&dataset->series[i].first.entry->inputs[input].tensor));
    for (int64_t i = 0; i < dataset->table_count; i++) {
        const MlrtColumn *column = &dataset->tables[i].columns[input];
        bytes += (double)column->rows * (double)column->row_bytes;
    }
    for (int64_t i = 0; i < dataset->table_count; i++) {
        const MlrtColumn *column = &dataset->tables[i].columns[input];
        bool converts =
            bytes <= CONVERTED_BYTES || (column->is_constant && dataset->table_count == 1);
        for (int64_t k = 0; k < column->shard_count; k++)
            if (!prepare_shard(arena, &column->shards[k], dtype, converts))
                return false;
    }
    dataset->buffers[input] = mlrt_allocate_pages(arena, batch_bytes);
    return dataset->buffers[input] != NULL;
}

bool mlrt_open_dataset(MlrtDataset *dataset, MlrtCommand *command, const MlrtStrings *sources,
                       MlrtVerb verb) {
    *dataset = (MlrtDataset){.command = command, .verb = verb};
    const MlrtEntry *declared = mlrt_verb_entry(command, verb);
    MlrtColumn *columns = mlrt_open_sources(command, sources, declared);
    if (columns)
        dataset->tables = mlrt_make_tables(command, declared, columns, &dataset->table_count);
    if (!dataset->tables)
        return false;
    dataset->entry = dataset->tables->entry;
    dataset->inputs = mlrt_allocate(&command->arena, declared->input_count, sizeof(void *));
    dataset->buffers = mlrt_allocate(&command->arena, declared->input_count, sizeof(char *));
    for (int64_t i = 0; i < dataset->table_count && !command->error.failed; i++)
        plan_table(dataset, &dataset->tables[i]);
    for (int64_t i = 0; i < declared->input_count && !command->error.failed; i++)
        prepare_input(dataset, i);
    return !command->error.failed;
}

/* Shards are left out: each might fit easily, and all together fill the GPU. */
bool mlrt_keep_dataset(MlrtDataset *dataset, int64_t batches) {
    MlrtEngine *engine = dataset->command->engine;
    for (int64_t i = 0; dataset->table_count == 1 && i < dataset->entry->input_count; i++) {
        const MlrtColumn *column = &dataset->tables->columns[i];
        bool is_reread =
            column->is_constant ? batches > 1 : batches > dataset->batches && !dataset->order;
        if (column->shard_count == 1 && column->shards->dense && is_reread)
            mlrt_keep_resident(engine, dataset->entry, i, column->shards->dense,
                               column->rows * column->row_bytes);
    }
    return !engine->error->failed;
}

bool mlrt_report_short_batch(const MlrtDataset *dataset) {
    int64_t left = dataset->rows;
    for (int64_t i = 0; i < dataset->series_count; i++)
        left -= dataset->series[i].count * dataset->series[i].first.rows;
    if (left == 0)
        return true;
    const MlrtTable *table = dataset->tables;
    const MlrtColumn *lead = &table->columns[table->lead];
    if (dataset->batches == 0)
        return mlrt_fail(&dataset->command->error,
                         "%s: `%s` has %" PRId64 " row%s, fewer than a batch of %" PRId64
                         "\nhelp: build the model with a smaller batch",
                         mlrt_files_phrase(lead).text, lead->shards->array.tensor.name, table->rows,
                         mlrt_plural(table->rows, "s"), table->batch_rows);
    if (dataset->table_count > 1)
        mlrt_note(dataset->command,
                  "leaving out the last short batches of the shards: %" PRId64
                  " row%s, of %" PRId64,
                  left, mlrt_plural(left, "s"), dataset->rows);
    else
        mlrt_note(dataset->command,
                  "%s: leaving out a last short batch of %" PRId64 " row%s, of %" PRId64,
                  mlrt_files_phrase(lead).text, left, mlrt_plural(left, "s"), dataset->rows);
    return true;
}
