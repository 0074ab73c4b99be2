/* `infer`: runs each batch, and hands the rows of its outputs to the file of predictions. */
#include <inttypes.h>

#include "runtime/command/cuts.h"
#include "runtime/command/predictions.h"

typedef struct {
    MlrtCommand *command;
    MlrtDataset dataset;
    MlrtTensor *outputs; /* with the rows of all batches */
    char **buffers;      /* for each output of a batch */
    int64_t *rows;       /* likewise */
    MlrtPredictions predictions;
} Inference;

/* How many rows of an output are not from padding. */
static int64_t kept_rows(const MlrtBatch *batch, int64_t output) {
    int64_t rows = mlrt_row_count(&batch->entry->outputs[output].tensor);
    return batch->padding ? rows - rows / batch->entry->padded_rows * batch->padding : rows;
}

static MlrtQuoted files_of(const MlrtBatch *batch) {
    return mlrt_files_phrase(&batch->table->columns[batch->table->lead]);
}

static bool plan_output(Inference *run, int64_t output) {
    const MlrtDataset *dataset = &run->dataset;
    MlrtArena *arena = &run->command->arena;
    const MlrtTensor *first = &dataset->series->first.entry->outputs[output].tensor;
    int64_t rows = 0, largest = 0;
    for (int64_t i = 0; i < dataset->series_count; i++) {
        const MlrtBatch *batch = &dataset->series[i].first;
        const MlrtTensor *tensor = &batch->entry->outputs[output].tensor;
        if (!mlrt_same_row_shape(tensor, first))
            return mlrt_fail(
                arena->error,
                "%s: the output `%s` has shape %s, and cannot follow the first shard's "
                "%s\nhelp: infer each size on its own",
                files_of(batch).text, tensor->name, mlrt_shape_phrase(tensor).text,
                mlrt_shape_phrase(first).text);
        rows += dataset->series[i].count * kept_rows(batch, output);
        largest = MAX(largest, mlrt_tensor_bytes(tensor));
    }
    run->outputs[output] = *first;
    run->buffers[output] = mlrt_allocate_pages(arena, largest);
    return run->buffers[output] && mlrt_shape_as_rows(arena, &run->outputs[output], rows, first);
}

static bool check_lines(const Inference *run) {
    const MlrtDataset *dataset = &run->dataset;
    for (int64_t i = 0; run->predictions.is_csv && i < dataset->series_count; i++)
        for (int64_t j = 1; j < dataset->entry->output_count; j++)
            if (kept_rows(&dataset->series[i].first, j) != kept_rows(&dataset->series[i].first, 0))
                return mlrt_fail(&run->command->error,
                                 "CSV needs the same rows of each output, but those of `%s` and "
                                 "`%s` differ" MLRT_KEEP_OUTPUTS_HELP,
                                 run->outputs[0].name, run->outputs[j].name);
    return true;
}

static bool plan_file(Inference *run) {
    const MlrtDataset *dataset = &run->dataset;
    MlrtArena *arena = &run->command->arena;
    int64_t count = dataset->entry->output_count;
    run->outputs = mlrt_allocate(arena, count, sizeof *run->outputs);
    run->buffers = mlrt_allocate(arena, count, sizeof *run->buffers);
    run->rows = mlrt_allocate(arena, count, sizeof *run->rows);
    for (int64_t i = 0; i < count && !arena->error->failed; i++)
        plan_output(run, i);
    return !arena->error->failed &&
           mlrt_plan_predictions(&run->predictions, arena, run->command->arguments.out,
                                 run->outputs, count) &&
           check_lines(run);
}

static bool infer_batch(Inference *run, int64_t number) {
    MlrtEngine *engine = run->command->engine;
    MlrtBatch batch = mlrt_batch_at(&run->dataset, number);
    const void *const *inputs = mlrt_batch_inputs(&run->dataset, &batch);
    if (!inputs)
        return false;
    engine->control.batch = number;
    mlrt_submit(engine, batch.entry, inputs);
    const MlrtCall *call = mlrt_collect(engine);
    if (engine->error->failed) {
        mlrt_blame_batch(&run->dataset, &batch, mlrt_faulty_index(engine, call));
        return mlrt_error_prepend(engine->error, "batch %" PRId64 ": ", number + 1);
    }
    for (int64_t i = 0; i < batch.entry->output_count; i++) {
        const MlrtOutput *output = &batch.entry->outputs[i];
        run->rows[i] = kept_rows(&batch, i);
        mlrt_read(engine, output->device, MLRT_REGION_SCRATCH, output->offset, run->buffers[i],
                  run->rows[i] * mlrt_row_bytes(&output->tensor));
    }
    return !engine->error->failed && mlrt_check_uncut(&run->dataset) &&
           mlrt_add_predictions(&run->predictions, run->buffers, run->rows);
}

bool mlrt_infer_command(MlrtCommand *command) {
    const MlrtArguments *arguments = &command->arguments;
    Inference run = {.command = command};
    if (!mlrt_check_not_weights(command, "--out", arguments->out) ||
        !mlrt_check_not_data(command, "--out", arguments->out) ||
        !mlrt_open_dataset(&run.dataset, command, &arguments->data, MLRT_INFER) ||
        !plan_file(&run) || !mlrt_start_inference(command) ||
        !mlrt_keep_dataset(&run.dataset, run.dataset.batches))
        return false;
    bool is_good = mlrt_open_predictions(&run.predictions);
    for (int64_t number = 0; is_good && number < run.dataset.batches; number++)
        is_good = !mlrt_interruption() && infer_batch(&run, number);
    return mlrt_close_predictions(&run.predictions, is_good);
}
