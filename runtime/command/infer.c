/* `infer`. Each batch's outputs go straight to their place in the file, so any amount fits. */
#include <inttypes.h>
#include <string.h>

#include "runtime/command/dataset.h"
#include "runtime/command/sources.h"
#include "runtime/files/output.h"

typedef struct {
    MlrtCommand *command;
    MlrtDataset dataset;
    MlrtRecord *records;
    int64_t *offsets; /* for each output: where its next rows go */
    MlrtFile header;
    int64_t file_bytes;
    char *buffer; /* for any one output of a batch */
    MlrtOutputFile file;
} Inference;

/* When no size fits what is left, the smallest one takes it, filled up. */
static bool next_batch(const MlrtDataset *dataset, MlrtBatch *batch) {
    if (mlrt_next_batch(dataset, batch))
        return true;
    int64_t first = batch->first_row + batch->rows;
    if (first == dataset->rows)
        return false;
    *batch =
        (MlrtBatch){.entry = dataset->entry, .first_row = first, .rows = dataset->rows - first};
    for (int64_t i = 0; i < dataset->entry_count; i++)
        if (mlrt_entry_rows(dataset, dataset->entries[i]) < mlrt_entry_rows(dataset, batch->entry))
            batch->entry = dataset->entries[i];
    return true;
}

static bool is_filled_up(const MlrtDataset *dataset, const MlrtBatch *batch) {
    return batch->rows < mlrt_entry_rows(dataset, batch->entry);
}

/* How many rows of an output are kept; -1 if it has none that go with the batch's. */
static int64_t kept_rows(const MlrtDataset *dataset, const MlrtBatch *batch, int64_t output) {
    const MlrtTensor *tensor = &batch->entry->outputs[output].tensor;
    if (!is_filled_up(dataset, batch))
        return mlrt_row_count(tensor);
    int64_t rows = mlrt_entry_rows(dataset, batch->entry);
    return tensor->rank > 0 && tensor->shape[0] == rows ? batch->rows : -1;
}

static bool check_last_batch(const MlrtDataset *dataset, const MlrtBatch *last) {
    if (!is_filled_up(dataset, last))
        return true;
    const char *path = dataset->columns[dataset->lead].array.path;
    int64_t rows = mlrt_entry_rows(dataset, last->entry);
    for (int64_t i = 0; i < last->entry->output_count; i++)
        if (kept_rows(dataset, last, i) < 0)
            return mlrt_fail(&dataset->command->error,
                             "%s: the last batch has %" PRId64 " of %" PRId64
                             " rows, and cannot be "
                             "filled up, since the output `%s` has shape %s\nhelp: give whole "
                             "batches, or add a smaller batch to the description's `sizes`",
                             path, last->rows, rows, last->entry->outputs[i].tensor.name,
                             mlrt_shape_phrase(&last->entry->outputs[i].tensor).text);
    mlrt_note(dataset->command,
              "%s: filling up a last short batch of %" PRId64 " row%s to %" PRId64
              " with copies of "
              "the last; a model that mixes rows would see them",
              path, last->rows, mlrt_plural(last->rows, "s"), rows);
    return true;
}

static bool describe_output(Inference *run, int64_t output) {
    const MlrtTensor *tensor = &run->dataset.entry->outputs[output].tensor;
    int64_t rank = MAX(tensor->rank, 1);
    int64_t *shape = mlrt_allocate(&run->command->arena, rank, sizeof *shape);
    if (!shape)
        return false;
    for (int64_t axis = 1; axis < rank; axis++)
        shape[axis] = tensor->shape[axis];
    for (MlrtBatch batch = {0}; next_batch(&run->dataset, &batch);)
        shape[0] += kept_rows(&run->dataset, &batch, output);
    run->records[output] =
        (MlrtRecord){.tensor = {tensor->name, tensor->dtype, rank, shape}, .source = tensor};
    return true;
}

static bool plan_file(Inference *run) {
    const MlrtDataset *dataset = &run->dataset;
    MlrtArena *arena = &run->command->arena;
    int64_t count = dataset->entry->output_count, largest = 0;
    MlrtBatch last = {0};
    while (next_batch(dataset, &last))
        continue;
    run->records = mlrt_allocate(arena, count, sizeof *run->records);
    run->offsets = mlrt_allocate(arena, count, sizeof *run->offsets);
    if (arena->error->failed || !(last.entry || mlrt_report_short_batch(dataset)) ||
        !check_last_batch(dataset, &last))
        return false;
    for (int64_t i = 0; i < count; i++) {
        if (!describe_output(run, i))
            return false;
        for (int64_t j = 0; j < dataset->entry_count; j++)
            largest = MAX(largest, mlrt_tensor_bytes(&dataset->entries[j]->outputs[i].tensor));
    }
    if (!mlrt_lay_out_safetensors(arena, run->records, count, "outputs", MLRT_FILE_VERSION,
                                  &run->header))
        return false;
    for (const MlrtRecord *record = run->records; record < run->records + count; record++) {
        run->offsets[(const MlrtOutput *)record->source - dataset->entry->outputs] = record->offset;
        run->file_bytes = record->offset + mlrt_tensor_bytes(&record->tensor);
    }
    run->buffer = mlrt_allocate_pages(arena, largest);
    return run->buffer != NULL;
}

static bool infer_batch(Inference *run, const MlrtBatch *batch) {
    MlrtEngine *engine = run->command->engine;
    const void *const *inputs = mlrt_batch_inputs(&run->dataset, batch);
    if (!inputs)
        return false;
    mlrt_submit(engine, batch->entry, inputs);
    const MlrtCall *call = mlrt_collect(engine);
    if (engine->error->failed) {
        mlrt_blame_batch(&run->dataset, batch, mlrt_faulty_index(engine, call));
        return mlrt_error_prepend(engine->error, "batch %" PRId64 ": ", engine->control.batch + 1);
    }
    for (int64_t i = 0; i < batch->entry->output_count; i++) {
        const MlrtOutput *output = &batch->entry->outputs[i];
        int64_t bytes = kept_rows(&run->dataset, batch, i) * mlrt_row_bytes(&output->tensor);
        mlrt_read(engine, output->device, MLRT_REGION_SCRATCH, output->offset, run->buffer, bytes);
        mlrt_output_write(&run->file, run->offsets[i], run->buffer, bytes);
        run->offsets[i] += bytes;
    }
    engine->control.batch++;
    return !engine->error->failed;
}

bool mlrt_infer_command(MlrtCommand *command) {
    const MlrtArguments *arguments = &command->arguments;
    Inference run = {.command = command};
    if (!mlrt_check_not_weights(command, "--out", arguments->out) ||
        !mlrt_check_not_data(command, "--out", arguments->out) ||
        !mlrt_open_dataset(&run.dataset, command, &arguments->data, MLRT_INFER) ||
        !plan_file(&run) || !mlrt_output_check(arguments->out, run.file_bytes, &command->error) ||
        !mlrt_start_inference(command) || !mlrt_keep_dataset(&run.dataset, run.dataset.batches))
        return false;
    bool is_good = mlrt_output_open(&run.file, arguments->out, &command->error) &&
                   mlrt_output_write(&run.file, 0, run.header.data, run.header.bytes);
    for (MlrtBatch batch = {0}; is_good && next_batch(&run.dataset, &batch);)
        is_good = !mlrt_interruption() && infer_batch(&run, &batch);
    if (is_good)
        return mlrt_output_close(&run.file);
    mlrt_output_drop(&run.file);
    return false;
}
