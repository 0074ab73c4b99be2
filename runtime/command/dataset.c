/*
 * Opening data, and planning the batches of an epoch. Each table is taken by the largest size that
 * fits what is left of it. With 17 rows, and batches of 6, 4 or 3, that gives two series:
 *
 *   batches 0 and 1: 6 rows each, from row 0      batch 2: 4 rows, from row 12      1 row is left
 *
 * But if the batch has a range, the last 5 rows are one batch. Failing that, `infer` and `eval`
 * fill them up to a batch of 6 if the model allows it.
 */
#include "runtime/command/dataset.h"

#include <inttypes.h>

#include "runtime/command/cuts.h"
#include "runtime/command/shard_sizes.h"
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

/*
 * Of the listed sizes, the one with the most rows up to `limit`, or if none has so few, the one
 * with the fewest. NULL on failure.
 */
static const MlrtEntry *best_entry(const MlrtDataset *dataset, const MlrtTable *table,
                                   int64_t limit) {
    MlrtCommand *command = dataset->command;
    const MlrtEntry *best = table->entry;
    MlrtSizes sizes = mlrt_usual_sizes(command->model, best);
    if (command->given_sizes)
        limit = MIN(limit, table->batch_rows);
    for (const MlrtEntry *variant = mlrt_first_variant(command->model, best); variant;
         variant = mlrt_next_combination(command->model, variant)) {
        const MlrtEntry *entry = mlrt_entry_at(&command->arena, command->model, variant, &sizes);
        if (!entry)
            return NULL;
        int64_t rows = mlrt_entry_rows(table, entry), best_rows = mlrt_entry_rows(table, best);
        if (rows > 0 && (best_rows > limit ? rows < best_rows : rows > best_rows && rows <= limit))
            best = entry;
    }
    return best;
}

/* The value of the size that counts the rows, for a batch of so many; 0 if none is whole. */
static int64_t size_for_rows(const MlrtTable *table, int64_t row_size, int64_t rows) {
    __int128 scaled = (__int128)rows * table->entry->ranges[row_size].usual;
    return scaled % table->batch_rows ? 0 : (int64_t)(scaled / table->batch_rows);
}

/* As batch norm cannot take one row. What inference refuses too is a mistake, and stops the run. */
static bool only_training_refuses(const MlrtModel *model, const MlrtEntry *entry,
                                  const MlrtSizes *sizes) {
    const MlrtEntry *infer = mlrt_variant_at(model, mlrt_entry(model, MLRT_ENTRY_INFER), sizes);
    return entry->kind == MLRT_ENTRY_TRAIN && !mlrt_dim(entry->accepts, sizes->values) &&
           mlrt_dim(infer->accepts, sizes->values);
}

/* The entry point for a short batch, if a size's range has a value for just those rows. */
static const MlrtEntry *shortened_entry(const MlrtDataset *dataset, const MlrtTable *table,
                                        int64_t rows) {
    MlrtCommand *command = dataset->command;
    int64_t row_size = mlrt_row_size(command->model, table->entry);
    if (row_size < 0 || rows >= table->batch_rows)
        return NULL;
    MlrtSizes sizes = mlrt_usual_sizes(command->model, table->entry);
    sizes.values[row_size] = size_for_rows(table, row_size, rows);
    if (!mlrt_in_range(command->model->size_ranges[row_size], sizes.values[row_size]))
        return NULL;
    const MlrtEntry *entry = mlrt_entry_at(&command->arena, command->model, table->entry, &sizes);
    if (!entry || mlrt_entry_rows(table, entry) != rows)
        return NULL;
    return only_training_refuses(command->model, entry, &sizes) ? NULL : entry;
}

static const MlrtBatch *last_batch(const MlrtDataset *dataset) {
    return dataset->series_count ? &dataset->series[dataset->series_count - 1].first : NULL;
}

static int64_t count_padding(const MlrtBatch *batch) {
    int64_t rows = mlrt_entry_rows(batch->table, batch->entry);
    return (int64_t)((__int128)(rows - batch->rows) * batch->entry->padded_rows / rows);
}

/* Whether the entry point gives for this batch, filled up, what the model gives for its rows. */
static bool can_pad(const MlrtBatch *batch) {
    const MlrtEntry *entry = batch->entry;
    int64_t rows = mlrt_entry_rows(batch->table, entry);
    for (int64_t i = 0; i < entry->input_count; i++)
        if (!batch->table->columns[i].is_constant && !entry->inputs[i].has_rows)
            return false;
    return entry->padded_rows > 0 && (__int128)batch->rows * entry->padded_rows % rows == 0 &&
           entry->padded_rows - count_padding(batch) > entry->too_few_rows;
}

/* Fails if a size counts the rows, and a batch of so many is below its range. */
static bool check_short_size(const MlrtDataset *dataset, const MlrtTable *table, int64_t rows) {
    const MlrtModel *model = dataset->command->model;
    MlrtError *error = &dataset->command->error;
    int64_t row_size = mlrt_row_size(model, table->entry);
    int64_t value = row_size < 0 ? 0 : size_for_rows(table, row_size, rows);
    if (value == 0 || mlrt_check_in_range(model, row_size, value, error))
        return true;
    mlrt_error_prepend(error, "%s: the last batch has %" PRId64 " row%s: ",
                       mlrt_files_phrase(&table->columns[table->lead]).text, rows,
                       mlrt_plural(rows, "s"));
    return mlrt_error_append(error, "\nhelp: lower its `min`%s",
                             table->rows > rows ? ", or cut the rows otherwise with --size" : "");
}

static bool refuse_short_batch(const MlrtDataset *dataset, const MlrtBatch *batch) {
    if (!check_short_size(dataset, batch->table, batch->rows))
        return false;
    const MlrtTable *table = batch->table;
    const MlrtGlobal *state = mlrt_first_state(dataset->command->model);
    MlrtError *error = &dataset->command->error;
    mlrt_fail(error,
              "%s: the last batch has %" PRId64 " of %" PRId64 " rows, and filling it up might "
              "change the results of this model, which mixes its rows, tests their number, "
              "or has a fixed batch",
              mlrt_files_phrase(&table->columns[table->lead]).text, batch->rows,
              mlrt_entry_rows(table, batch->entry));
    if (state)
        return mlrt_error_append(error,
                                 "\nnote: at another of `sizes`, the state `%s` would start over"
                                 "\nhelp: give whole batches, or build with another batch",
                                 state->tensor.name);
    return mlrt_error_append(
        error,
        "\nhelp: give whole batches, or make the batch a const and list %" PRId64
        " in its `sizes`, or give it a range there",
        batch->rows);
}

/*
 * The next batch of a table. Each size has its own state, so a model with state keeps to one. Any
 * other takes the rest whole if it can, since its rows may mix.
 */
static MlrtBatch next_batch(const MlrtDataset *dataset, const MlrtTable *table, int64_t first) {
    int64_t left = table->rows - first;
    const MlrtEntry *shortened = shortened_entry(dataset, table, left);
    const MlrtEntry *fitting = shortened ? shortened : best_entry(dataset, table, left);
    if (shortened || !fitting)
        return (MlrtBatch){table, fitting, .first_row = first, .rows = left};
    int64_t rows = mlrt_entry_rows(table, fitting);
    MlrtBatch rest = {table, first > 0 ? last_batch(dataset)->entry : table->entry,
                      .first_row = first, .rows = left};
    bool keeps_size = first > 0 && mlrt_first_state(dataset->command->model);
    if (mlrt_is_filled_up(&rest) && (keeps_size || (rows != left && can_pad(&rest))))
        return rest;
    return (MlrtBatch){table, fitting, .first_row = first, .rows = MIN(rows, left)};
}

static bool check_state_goes_on(const MlrtDataset *dataset, const MlrtBatch *batch) {
    const MlrtGlobal *state = mlrt_first_state(dataset->command->model);
    const MlrtBatch *last = last_batch(dataset);
    if (!state || !last || (last->entry->size == batch->entry->size && !mlrt_is_filled_up(last)))
        return true;
    return mlrt_fail(&dataset->command->error,
                     "%s: the state `%s` cannot go on from the shard before, which has other sizes "
                     "or ends in a short batch\nhelp: run each on its own",
                     mlrt_files_phrase(&batch->table->columns[MAX(batch->table->lead, 0)]).text,
                     state->tensor.name);
}

/* Training leaves out a short batch that no size takes. The others must fill it up. */
static bool plan_table(MlrtDataset *dataset, const MlrtTable *table) {
    dataset->rows += table->rows;
    for (int64_t first = 0; first < table->rows;) {
        MlrtBatch batch = next_batch(dataset, table, first);
        if (!batch.entry)
            return false;
        if (mlrt_is_filled_up(&batch)) {
            if (dataset->verb == MLRT_TRAIN)
                break;
            if (!can_pad(&batch))
                return refuse_short_batch(dataset, &batch);
            batch.padding = count_padding(&batch);
        }
        int64_t count = (table->rows - first) / batch.rows;
        if (!check_state_goes_on(dataset, &batch) || !add_series(dataset, batch, count))
            return false;
        first += count * batch.rows;
    }
    return true;
}

static bool prepare_shard(MlrtArena *arena, MlrtShard *shard, int64_t dtype, bool converts,
                          bool copies) {
    const MlrtArray *array = &shard->array;
    if (mlrt_array_is_native(array, dtype) && !copies)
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
        /* Once is enough for what training would otherwise copy at every step. */
        bool copies =
            column->is_constant && dataset->table_count == 1 && dataset->verb == MLRT_TRAIN;
        for (int64_t k = 0; k < column->shard_count; k++)
            if (!prepare_shard(arena, &column->shards[k], dtype, converts, copies))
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
    return !command->error.failed && mlrt_watch_for_cuts(dataset);
}

/* Shards are left out: each might fit easily, and all together fill the GPU. */
bool mlrt_keep_dataset(MlrtDataset *dataset, int64_t batches) {
    MlrtEngine *engine = dataset->command->engine;
    for (int64_t i = 0; dataset->table_count == 1 && i < dataset->entry->input_count; i++) {
        MlrtColumn *column = &dataset->tables->columns[i];
        bool is_reread =
            column->is_constant ? batches > 1 : batches > dataset->batches && !dataset->order;
        if (column->shard_count == 1 && column->shards->dense && is_reread)
            mlrt_keep_resident(engine, dataset->entry, i, column->shards->dense,
                               column->rows * column->row_bytes);
        column->is_resident = mlrt_is_resident(engine, column->shards->dense);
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
        return check_short_size(dataset, table, table->rows) &&
               mlrt_fail(&dataset->command->error,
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
