/* Taking batches from a dataset: where they lie in the file if possible, and else by copying. */
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/command/cuts.h"

enum { MIN_SHUFFLE_BITS = 8, SHUFFLE_ROUNDS = 6 };

/*
 * Where a random permutation of [0, count) sends `index`. It needs no table, so shuffling takes no
 * memory and a run resumes anywhere: a Feistel network permutes the next power of two, and is
 * applied again while the result is out of range.
 */
static int64_t permuted(uint64_t key, int64_t count, int64_t index) {
    int bits = MAX(64 - __builtin_clzll((uint64_t)(count - 1) | 1), MIN_SHUFFLE_BITS);
    int low_bits = bits / 2;
    uint64_t low_mask = ((uint64_t)1 << low_bits) - 1;
    uint64_t high_mask = ((uint64_t)1 << (bits - low_bits)) - 1;
    do {
        uint64_t low = index & low_mask, high = index >> low_bits;
        for (int round = 0; round < SHUFFLE_ROUNDS; round += 2) {
            high ^= mlrt_hash(key, low * SHUFFLE_ROUNDS + round) & high_mask;
            low ^= mlrt_hash(key, high * SHUFFLE_ROUNDS + round + 1) & low_mask;
        }
        index = (int64_t)(high << low_bits | low);
    } while (index >= count);
    return index;
}

/* Reading ahead of a random row only pushes other rows out of memory. */
static void stop_reading_ahead(const MlrtColumn *column) {
    int64_t page = sysconf(_SC_PAGESIZE), pages = 0;
    for (int64_t k = 0; k < column->shard_count; k++)
        pages += mlrt_tensor_bytes(&column->shards[k].array.tensor) / page;
    for (int64_t k = 0; k < column->shard_count && pages > sysconf(_SC_PHYS_PAGES) / 2; k++) {
        const MlrtArray *array = &column->shards[k].array;
        madvise((void *)(array->data - (uintptr_t)array->data % page),
                mlrt_tensor_bytes(&array->tensor), MADV_RANDOM);
    }
}

bool mlrt_shuffle_dataset(MlrtDataset *dataset, uint64_t seed) {
    if (dataset->tables->lead < 0)
        return true;
    int64_t most_rows = 0;
    for (int64_t i = 0; i < dataset->series_count; i++)
        most_rows = MAX(most_rows, dataset->series[i].first.rows);
    for (int64_t i = 0; i < dataset->table_count; i++)
        for (int64_t j = 0; j < dataset->entry->input_count; j++)
            if (!dataset->tables[i].columns[j].is_constant)
                stop_reading_ahead(&dataset->tables[i].columns[j]);
    dataset->seed = seed;
    dataset->order = mlrt_allocate(&dataset->command->arena, most_rows, sizeof(int64_t));
    return dataset->order != NULL;
}

/* `stream` is a table's number for the order of its rows, and -1 for the order of the batches. */
static uint64_t shuffle_key(const MlrtDataset *dataset, int64_t stream, int64_t epoch) {
    return mlrt_hash(mlrt_hash(dataset->seed, (uint64_t)stream), (uint64_t)epoch);
}

MlrtBatch mlrt_batch_at(const MlrtDataset *dataset, int64_t number) {
    int64_t epoch = number / dataset->batches, place = number % dataset->batches;
    /* Rows mix only within a table, so several tables take turns at random. */
    if (dataset->order && dataset->table_count > 1)
        place = permuted(shuffle_key(dataset, -1, epoch), dataset->batches, place);
    const MlrtSeries *series = dataset->series;
    for (int64_t count = dataset->series_count; count > 1; count -= count / 2)
        if (series[count / 2].number <= place)
            series += count / 2;
    MlrtBatch batch = series->first;
    batch.epoch = epoch;
    batch.first_row += (place - series->number) * batch.rows;
    return batch;
}

bool mlrt_is_filled_up(const MlrtBatch *batch) {
    return batch->rows < mlrt_entry_rows(batch->table, batch->entry);
}

/* Turns a number of the lead's rows into this column's. */
static int64_t column_rows(const MlrtTable *table, const MlrtColumn *column, int64_t rows) {
    if (column->batch_rows == table->batch_rows)
        return rows;
    return (int64_t)((__int128)rows * column->batch_rows / table->batch_rows);
}

static const MlrtShard *shard_of_row(const MlrtColumn *column, int64_t row) {
    const MlrtShard *shard = column->shards;
    for (int64_t count = column->shard_count; count > 1; count -= count / 2)
        if (shard[count / 2].first_row <= row)
            shard += count / 2;
    return shard;
}

static int64_t rows_from(const MlrtShard *shard, int64_t row) {
    return shard->first_row + mlrt_row_count(&shard->array.tensor) - row;
}

/* Copies rows of a column, which may lie in several shards, to a row of the input's buffer. */
static bool copy_rows(MlrtDataset *dataset, const MlrtColumn *column, int64_t input, int64_t to,
                      int64_t from, int64_t count) {
    for (int64_t done = 0, length; done < count; done += length) {
        const MlrtShard *shard = shard_of_row(column, from + done);
        char *place = dataset->buffers[input] + (to + done) * column->row_bytes;
        int64_t row = from + done - shard->first_row;
        length = MIN(count - done, rows_from(shard, from + done));
        mlrt_mark_read(dataset, shard);
        if (shard->dense) {
            memcpy(place, shard->dense + row * column->row_bytes, length * column->row_bytes);
            continue;
        }
        int64_t elements = mlrt_row_elements(&shard->array.tensor);
        if (!mlrt_array_read(&shard->array, row * elements, length * elements,
                             dataset->entry->inputs[input].tensor.dtype, place,
                             &dataset->command->error))
            return false;
    }
    return true;
}

static const void *shuffled_input(MlrtDataset *dataset, const MlrtBatch *batch, int64_t input) {
    const MlrtColumn *column = &batch->table->columns[input];
    int64_t group = batch->table->group_rows, rows = column_rows(batch->table, column, group);
    for (int64_t i = 0; i < batch->rows / group; i++)
        if (!copy_rows(dataset, column, input, i * rows, dataset->order[i] * rows, rows))
            return NULL;
    return dataset->buffers[input];
}

/* A short batch is filled up with the last row, which is sure to be valid where zeros are not. */
static const void *ordered_input(MlrtDataset *dataset, const MlrtBatch *batch, int64_t input) {
    const MlrtColumn *column = &batch->table->columns[input];
    int64_t first = column->is_constant ? 0 : column_rows(batch->table, column, batch->first_row);
    int64_t rows = mlrt_row_count(&batch->entry->inputs[input].tensor);
    int64_t present = MIN(rows, column->rows - first);
    const MlrtShard *shard = shard_of_row(column, first);
    /* A file that is cut during a step would spoil the weights, so training takes a copy first. */
    bool is_exposed =
        dataset->verb == MLRT_TRAIN && shard->dense == shard->array.data && !column->is_resident;
    mlrt_mark_read(dataset, shard);
    if (shard->dense && !is_exposed && rows <= rows_from(shard, first))
        return shard->dense + (first - shard->first_row) * column->row_bytes;
    bool is_good = copy_rows(dataset, column, input, 0, first, present);
    for (int64_t row = present; is_good && row < rows; row++)
        is_good = copy_rows(dataset, column, input, row, column->rows - 1, 1);
    return is_good ? dataset->buffers[input] : NULL;
}

const void *const *mlrt_batch_inputs(MlrtDataset *dataset, const MlrtBatch *batch) {
    const MlrtTable *table = batch->table;
    if (dataset->order) {
        uint64_t key = shuffle_key(dataset, table - dataset->tables, batch->epoch);
        int64_t rows = table->group_rows, groups = table->rows / rows;
        for (int64_t i = 0, first = batch->first_row / rows; i < batch->rows / rows; i++)
            dataset->order[i] = permuted(key, groups, first + i);
    }
    for (int64_t i = 0; i < batch->entry->input_count; i++) {
        dataset->inputs[i] = dataset->order && !table->columns[i].is_constant
                                 ? shuffled_input(dataset, batch, i)
                                 : ordered_input(dataset, batch, i);
        if (!dataset->inputs[i])
            return NULL;
    }
    return dataset->inputs;
}

static int64_t stored_row(const MlrtDataset *dataset, const MlrtBatch *batch,
                          const MlrtColumn *column, int64_t row) {
    if (column->is_constant)
        return row;
    if (!dataset->order)
        return column_rows(batch->table, column, batch->first_row) + row;
    int64_t rows = column_rows(batch->table, column, batch->table->group_rows);
    return dataset->order[row / rows] * rows + row % rows;
}

void mlrt_blame_batch(MlrtDataset *dataset, const MlrtBatch *batch, int64_t index) {
    MlrtError *error = &dataset->command->error;
    const void *const *inputs = mlrt_batch_inputs(dataset, batch);
    for (int64_t i = 0; inputs && i < batch->entry->input_count; i++) {
        const MlrtColumn *column = &batch->table->columns[i];
        MlrtArray taken = {.tensor = batch->entry->inputs[i].tensor, .data = inputs[i]};
        if (index ? !mlrt_is_integer(taken.tensor.dtype)
                  : mlrt_types[taken.tensor.dtype].kind != 'f')
            continue;
        for (int64_t at = 0, count = mlrt_element_count(&taken.tensor); at < count; at++) {
            double value;
            mlrt_array_read(&taken, at, 1, MLRT_F64, &value, error);
            if (index ? value != (double)index : isfinite(value))
                continue;
            int64_t row = stored_row(dataset, batch, column, at / mlrt_row_elements(&taken.tensor));
            const MlrtShard *shard = shard_of_row(column, row);
            mlrt_error_append(error, "\nnote: %s: `%s` has %.15g in row %" PRId64,
                              shard->array.path, taken.tensor.name, isnan(value) ? NAN : value,
                              row - shard->first_row);
            break;
        }
    }
}
