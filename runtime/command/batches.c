/* Taking batches from a dataset: where they lie in the file if possible, and else by copying. */
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/command/dataset.h"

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
static void stop_reading_ahead(const MlrtArray *array) {
    int64_t page = sysconf(_SC_PAGESIZE), bytes = mlrt_tensor_bytes(&array->tensor);
    const char *start = array->data - (uintptr_t)array->data % page;
    if (bytes / page > sysconf(_SC_PHYS_PAGES) / 2)
        madvise((void *)start, bytes, MADV_RANDOM);
}

bool mlrt_shuffle_dataset(MlrtDataset *dataset, uint64_t seed) {
    if (dataset->lead < 0)
        return true;
    /* A row of the lead goes with a whole number of every other column's, or batches stay whole. */
    dataset->group_rows = 1;
    for (int64_t i = 0; i < dataset->entry->input_count; i++) {
        const MlrtColumn *column = &dataset->columns[i];
        if (column->is_constant)
            continue;
        if (column->batch_rows % dataset->batch_rows)
            dataset->group_rows = dataset->batch_rows;
        stop_reading_ahead(&column->array);
    }
    dataset->seed = seed;
    dataset->order = mlrt_allocate(&dataset->command->arena, dataset->batch_rows, sizeof(int64_t));
    return dataset->order != NULL;
}

MlrtBatch mlrt_training_batch(const MlrtDataset *dataset, int64_t number) {
    return (MlrtBatch){.entry = dataset->entry,
                       .epoch = number / dataset->batches,
                       .first_row = number % dataset->batches * dataset->batch_rows,
                       .rows = dataset->batch_rows};
}

bool mlrt_next_batch(const MlrtDataset *dataset, MlrtBatch *batch) {
    MlrtBatch next = {.first_row = batch->first_row + batch->rows};
    for (int64_t i = 0; i < dataset->entry_count; i++) {
        int64_t rows = mlrt_entry_rows(dataset, dataset->entries[i]);
        if (rows > next.rows && rows <= dataset->rows - next.first_row) {
            next.entry = dataset->entries[i];
            next.rows = rows;
        }
    }
    if (next.entry)
        *batch = next;
    return next.entry != NULL;
}

static int64_t first_row(const MlrtDataset *dataset, const MlrtColumn *column,
                         const MlrtBatch *batch) {
    if (column->batch_rows == dataset->batch_rows)
        return batch->first_row;
    return (int64_t)((__int128)batch->first_row * column->batch_rows / dataset->batch_rows);
}

static int64_t rows_in_group(const MlrtDataset *dataset, const MlrtColumn *column) {
    return column->batch_rows * dataset->group_rows / dataset->batch_rows;
}

static bool copy_rows(MlrtDataset *dataset, int64_t input, int64_t to, int64_t from,
                      int64_t count) {
    const MlrtColumn *column = &dataset->columns[input];
    char *place = column->buffer + to * column->row_bytes;
    if (column->dense) {
        memcpy(place, column->dense + from * column->row_bytes, count * column->row_bytes);
        return true;
    }
    int64_t elements = mlrt_row_elements(&column->array.tensor);
    return mlrt_array_read(&column->array, from * elements, count * elements,
                           dataset->entry->inputs[input].tensor.dtype, place,
                           &dataset->command->error);
}

static const void *shuffled_input(MlrtDataset *dataset, int64_t input) {
    const MlrtColumn *column = &dataset->columns[input];
    int64_t rows = rows_in_group(dataset, column), groups = column->batch_rows / rows;
    for (int64_t i = 0; i < groups; i++)
        if (!copy_rows(dataset, input, i * rows, dataset->order[i] * rows, rows))
            return NULL;
    return column->buffer;
}

/* A short batch is filled up with the last row, which is sure to be valid where zeros are not. */
static const void *ordered_input(MlrtDataset *dataset, int64_t input, const MlrtBatch *batch) {
    const MlrtColumn *column = &dataset->columns[input];
    int64_t first = first_row(dataset, column, batch), end = mlrt_row_count(&column->array.tensor);
    int64_t rows = mlrt_row_count(&batch->entry->inputs[input].tensor);
    int64_t present = MIN(rows, end - first);
    if (column->dense && present == rows)
        return column->dense + first * column->row_bytes;
    bool is_good = copy_rows(dataset, input, 0, first, present);
    for (int64_t row = present; is_good && row < rows; row++)
        is_good = copy_rows(dataset, input, row, end - 1, 1);
    return is_good ? column->buffer : NULL;
}

const void *const *mlrt_batch_inputs(MlrtDataset *dataset, const MlrtBatch *batch) {
    if (dataset->order) {
        uint64_t key = mlrt_hash(mlrt_hash(dataset->seed, 0), (uint64_t)batch->epoch);
        int64_t rows = dataset->group_rows, groups = dataset->rows / rows;
        for (int64_t i = 0, first = batch->first_row / rows; i < batch->rows / rows; i++)
            dataset->order[i] = permuted(key, groups, first + i);
    }
    for (int64_t i = 0; i < batch->entry->input_count; i++) {
        const MlrtColumn *column = &dataset->columns[i];
        dataset->inputs[i] = column->is_constant ? column->dense
                             : dataset->order    ? shuffled_input(dataset, i)
                                                 : ordered_input(dataset, i, batch);
        if (!dataset->inputs[i])
            return NULL;
    }
    return dataset->inputs;
}

static int64_t stored_row(const MlrtDataset *dataset, const MlrtColumn *column,
                          const MlrtBatch *batch, int64_t row) {
    if (column->is_constant)
        return row;
    if (!dataset->order)
        return first_row(dataset, column, batch) + row;
    int64_t rows = rows_in_group(dataset, column);
    return dataset->order[row / rows] * rows + row % rows;
}

void mlrt_blame_batch(MlrtDataset *dataset, const MlrtBatch *batch, int64_t index) {
    MlrtError *error = &dataset->command->error;
    const void *const *inputs = mlrt_batch_inputs(dataset, batch);
    for (int64_t i = 0; inputs && i < batch->entry->input_count; i++) {
        const MlrtColumn *column = &dataset->columns[i];
        MlrtArray taken = {.tensor = batch->entry->inputs[i].tensor, .data = inputs[i]};
        if (index ? !mlrt_is_integer(taken.tensor.dtype)
                  : mlrt_types[taken.tensor.dtype].kind != 'f')
            continue;
        for (int64_t at = 0, count = mlrt_element_count(&taken.tensor); at < count; at++) {
            double value;
            mlrt_array_read(&taken, at, 1, MLRT_F64, &value, error);
            if (index ? value != (double)index : isfinite(value))
                continue;
            int64_t row = stored_row(dataset, column, batch, at / mlrt_row_elements(&taken.tensor));
            mlrt_error_append(error, "\nnote: %s: `%s` has %.15g in row %" PRId64,
                              column->array.path, taken.tensor.name, isnan(value) ? NAN : value,
                              row);
            break;
        }
    }
}
