/* Opening data: its shapes are checked against the model's, and its batches counted. */
#include "runtime/command/dataset.h"

#include <inttypes.h>

#include "runtime/command/sources.h"
#include "runtime/uploads.h"

/* A tensor of the wrong type is converted once if it is this small, and else batch by batch. */
#define CONVERTED_BYTES (8 * MLRT_MIB)

/* The first input whose rows have another shape in the data, or -1. */
static int64_t find_misshapen(const MlrtDataset *dataset, const MlrtEntry *entry) {
    for (int64_t i = 0; i < entry->input_count; i++) {
        const MlrtTensor *wanted = &entry->inputs[i].tensor;
        const MlrtTensor *stored = &dataset->columns[i].array.tensor;
        if (!mlrt_same_row_shape(stored, wanted) ||
            (mlrt_row_count(wanted) == 0 && mlrt_row_count(stored) != 0))
            return i;
    }
    return -1;
}

static bool choose_entry(MlrtDataset *dataset, const MlrtEntry *declared) {
    for (dataset->entry = declared; dataset->entry;
         dataset->entry = mlrt_next_variant(dataset->command->model, dataset->entry))
        if (find_misshapen(dataset, dataset->entry) < 0)
            return true;
    int64_t input = find_misshapen(dataset, declared);
    const MlrtArray *array = &dataset->columns[input].array;
    return mlrt_fail(&dataset->command->error,
                     "%s: `%s` has shape %s, but the model takes batches of shape %s\nnote: only "
                     "the first axis, which counts the rows, may differ",
                     array->path, array->tensor.name, mlrt_shape_phrase(&array->tensor).text,
                     mlrt_shape_phrase(&declared->inputs[input].tensor).text);
}

static int64_t stored_rows(const MlrtColumn *column) {
    return mlrt_row_count(&column->array.tensor);
}

static MlrtPhrase batches_phrase(const MlrtColumn *column) {
    int64_t batches = stored_rows(column) / column->batch_rows;
    return mlrt_phrase("%" PRId64 " row%s (%" PRId64 " batch%s of %" PRId64 ")",
                       stored_rows(column), mlrt_plural(stored_rows(column), "s"), batches,
                       mlrt_plural(batches, "es"), column->batch_rows);
}

static void choose_lead(MlrtDataset *dataset) {
    dataset->lead = -1;
    dataset->rows = dataset->batch_rows = dataset->batches = 1;
    for (int64_t i = 0; i < dataset->entry->input_count; i++) {
        MlrtColumn *column = &dataset->columns[i];
        column->batch_rows = mlrt_row_count(&dataset->entry->inputs[i].tensor);
        column->row_bytes = mlrt_row_bytes(&dataset->entry->inputs[i].tensor);
        column->is_constant = stored_rows(column) == column->batch_rows;
        if (column->is_constant ||
            (dataset->lead >= 0 && column->batch_rows >= dataset->batch_rows))
            continue;
        dataset->lead = i;
        dataset->rows = stored_rows(column);
        dataset->batch_rows = column->batch_rows;
        dataset->batches = dataset->rows / dataset->batch_rows;
    }
}

static bool count_rows(MlrtDataset *dataset) {
    MlrtError *error = &dataset->command->error;
    choose_lead(dataset);
    for (int64_t i = 0; i < dataset->entry->input_count; i++) {
        const MlrtColumn *column = &dataset->columns[i];
        if (column->is_constant)
            continue;
        const MlrtColumn *lead = &dataset->columns[dataset->lead];
        if (stored_rows(column) == 0)
            return mlrt_fail(error, "%s: `%s` has no rows", column->array.path,
                             column->array.tensor.name);
        if (stored_rows(column) / column->batch_rows != dataset->batches)
            return mlrt_fail(error,
                             "the data must hold equal numbers of batches\nnote: %s: `%s` has "
                             "%s\nnote: %s: `%s` has %s",
                             lead->array.path, lead->array.tensor.name, batches_phrase(lead).text,
                             column->array.path, column->array.tensor.name,
                             batches_phrase(column).text);
        int64_t rest = stored_rows(column) % column->batch_rows;
        dataset->rows = MIN(dataset->rows, dataset->batches * dataset->batch_rows +
                                               rest * dataset->batch_rows / column->batch_rows);
    }
    return true;
}

int64_t mlrt_entry_rows(const MlrtDataset *dataset, const MlrtEntry *entry) {
    return dataset->lead < 0 ? 1 : mlrt_row_count(&entry->inputs[dataset->lead].tensor);
}

/* Another size can if it takes the same rows in the same proportions, and its outputs join. */
static bool can_take(const MlrtDataset *dataset, const MlrtEntry *entry) {
    int64_t lead_rows = mlrt_entry_rows(dataset, entry);
    if (lead_rows == 0 || find_misshapen(dataset, entry) >= 0)
        return false;
    for (int64_t i = 0; i < entry->input_count; i++) {
        const MlrtColumn *column = &dataset->columns[i];
        int64_t rows = mlrt_row_count(&entry->inputs[i].tensor);
        if (column->is_constant ? rows != column->batch_rows
                                : rows * dataset->batch_rows != column->batch_rows * lead_rows)
            return false;
    }
    for (int64_t i = 0; i < entry->output_count; i++)
        if (!mlrt_same_row_shape(&entry->outputs[i].tensor, &dataset->entry->outputs[i].tensor))
            return false;
    return true;
}

static bool prepare_column(MlrtDataset *dataset, int64_t input) {
    MlrtArena *arena = &dataset->command->arena;
    MlrtColumn *column = &dataset->columns[input];
    const MlrtArray *array = &column->array;
    int64_t dtype = dataset->entry->inputs[input].tensor.dtype, batch_bytes = 0;
    for (int64_t i = 0; i < dataset->entry_count; i++)
        batch_bytes =
            MAX(batch_bytes, mlrt_tensor_bytes(&dataset->entries[i]->inputs[input].tensor));
    column->buffer = mlrt_allocate_pages(arena, column->is_constant ? 0 : batch_bytes);
    if (!column->buffer)
        return false;
    if (mlrt_array_is_native(array, dtype)) {
        column->dense = array->data;
    } else if (column->is_constant ||
               stored_rows(column) <= CONVERTED_BYTES / MAX(column->row_bytes, 1)) {
        char *dense = mlrt_allocate_pages(arena, stored_rows(column) * column->row_bytes);
        column->dense = dense;
        return dense && mlrt_array_read(array, 0, mlrt_element_count(&array->tensor), dtype, dense,
                                        arena->error);
    }
    return true;
}

bool mlrt_open_dataset(MlrtDataset *dataset, MlrtCommand *command, const MlrtStrings *sources,
                       MlrtVerb verb) {
    *dataset = (MlrtDataset){.command = command, .verb = verb};
    MlrtArena *arena = &command->arena;
    const MlrtEntry *declared = mlrt_verb_entry(command, verb);
    int64_t count = declared->input_count;
    MlrtArray *arrays = mlrt_allocate(arena, count, sizeof *arrays);
    dataset->columns = mlrt_allocate(arena, count, sizeof *dataset->columns);
    dataset->inputs = mlrt_allocate(arena, count, sizeof *dataset->inputs);
    dataset->entries = mlrt_allocate(arena, command->model->entry_count, sizeof *dataset->entries);
    if (command->error.failed || !mlrt_open_sources(command, sources, declared, arrays))
        return false;
    for (int64_t i = 0; i < count; i++)
        dataset->columns[i].array = arrays[i];
    if (!choose_entry(dataset, declared) || !count_rows(dataset))
        return false;
    for (const MlrtEntry *entry = declared; entry; entry = mlrt_next_variant(command->model, entry))
        if (can_take(dataset, entry))
            dataset->entries[dataset->entry_count++] = entry;
    for (int64_t i = 0; i < count; i++)
        if (!prepare_column(dataset, i))
            return false;
    return true;
}

bool mlrt_keep_dataset(MlrtDataset *dataset, int64_t batches) {
    MlrtEngine *engine = dataset->command->engine;
    for (int64_t i = 0; i < dataset->entry->input_count; i++) {
        const MlrtColumn *column = &dataset->columns[i];
        bool is_reread =
            column->is_constant ? batches > 1 : batches > dataset->batches && !dataset->order;
        if (column->dense && is_reread)
            mlrt_keep_resident(engine, dataset->entry, i, column->dense,
                               stored_rows(column) * column->row_bytes);
    }
    return !engine->error->failed;
}

bool mlrt_report_short_batch(const MlrtDataset *dataset) {
    MlrtBatch last = {.first_row = dataset->batches * dataset->batch_rows};
    if (dataset->entry_count > 1)
        for (last.first_row = 0; mlrt_next_batch(dataset, &last);)
            continue;
    int64_t left = dataset->rows - last.first_row - last.rows;
    if (left == 0 && dataset->rows > 0)
        return true;
    const MlrtArray *array = &dataset->columns[dataset->lead].array;
    if (left == dataset->rows)
        return mlrt_fail(&dataset->command->error,
                         "%s: `%s` has %" PRId64 " row%s, fewer than a batch of %" PRId64
                         "\nhelp: build the model with a smaller batch",
                         array->path, array->tensor.name, left, mlrt_plural(left, "s"),
                         dataset->batch_rows);
    mlrt_note(dataset->command,
              "%s: leaving out a last short batch of %" PRId64 " row%s, of %" PRId64, array->path,
              left, mlrt_plural(left, "s"), dataset->rows);
    return true;
}
