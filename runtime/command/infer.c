/* `infer`: runs each batch, and hands the rows of its outputs to the file of predictions. */
#include <inttypes.h>

#include "runtime/command/cuts.h"
#include "runtime/command/predictions.h"

typedef struct {
    MlrtCommand *command;
    MlrtDataset dataset;
    MlrtTensor *outputs; /* with the rows of all batches */
    bool are_growing;    /* a shape depends on the data, so `outputs` has the batches so far */
    char **buffers;      /* for each output of a batch */
    int64_t *rows;       /* likewise */
    int64_t *shape;      /* of one of them */
    MlrtPredictions predictions;
} Inference;

/* How many rows of an output are not from padding. */
static int64_t kept_rows(const MlrtBatch *batch, int64_t output, const MlrtTensor *tensor) {
    int64_t rows = mlrt_row_count(tensor);
    if (!batch->padding || !batch->entry->outputs[output].has_rows)
        return rows;
    return rows - rows / batch->entry->padded_rows * batch->padding;
}

static MlrtQuoted files_of(const MlrtBatch *batch) {
    return mlrt_files_phrase(&batch->table->columns[MAX(batch->table->lead, 0)]);
}

/* Adds so many rows to an output, as `torch.cat` would. The first batch gives them their shape. */
static bool add_rows(Inference *run, const MlrtBatch *batch, int64_t output,
                     const MlrtTensor *tensor, int64_t rows) {
    MlrtTensor *all = &run->outputs[output];
    if (!all->shape) {
        *all = *tensor;
        return mlrt_shape_as_rows(&run->command->arena, all, rows, tensor);
    }
    if (!mlrt_same_row_shape(tensor, all))
        return mlrt_fail(&run->command->error,
                         "%s: the output `%s` has shape %s, and cannot follow the %s of the "
                         "batches before: they are joined on the first axis\nhelp: %s",
                         files_of(batch).text, tensor->name, mlrt_shape_phrase(tensor).text,
                         mlrt_shape_phrase(all).text,
                         batch->first_row == 0 && !run->are_growing
                             ? "infer each size on its own"
                             : "put the axis that varies first, or infer each batch on its own");
    *(int64_t *)all->shape += rows;
    return true;
}

static bool depends_on_data(const MlrtModel *model, const MlrtEntry *entry) {
    for (const MlrtOutput *output = entry->outputs; output < entry->outputs + entry->output_count;
         output++)
        for (int64_t axis = 0; output->dims && axis < output->tensor.rank; axis++)
            if (mlrt_is_from_data(model, output->dims[axis]))
                return true;
    return false;
}

static bool plan_output(Inference *run, int64_t output) {
    const MlrtDataset *dataset = &run->dataset;
    int64_t largest = 0;
    for (int64_t i = 0; i < dataset->series_count; i++) {
        const MlrtBatch *batch = &dataset->series[i].first;
        const MlrtTensor *tensor = &batch->entry->outputs[output].tensor;
        if (!run->are_growing &&
            !add_rows(run, batch, output, tensor,
                      dataset->series[i].count * kept_rows(batch, output, tensor)))
            return false;
        largest = MAX(largest, mlrt_tensor_bytes(tensor));
    }
    if (run->are_growing) {
        const MlrtTensor *first = &dataset->entry->outputs[output].tensor;
        run->outputs[output] = (MlrtTensor){.name = first->name, .dtype = first->dtype};
    }
    run->buffers[output] = mlrt_allocate_pages(&run->command->arena, largest);
    return run->buffers[output] != NULL;
}

static bool check_lines(const Inference *run) {
    for (int64_t i = 1; run->predictions.is_csv && i < run->dataset.entry->output_count; i++)
        if (run->rows[i] != run->rows[0])
            return mlrt_fail(&run->command->error,
                             "CSV needs the same rows of each output, but those of `%s` and "
                             "`%s` differ" MLRT_KEEP_OUTPUTS_HELP,
                             run->outputs[0].name, run->outputs[i].name);
    return true;
}

static bool check_planned_lines(Inference *run) {
    for (int64_t i = 0; !run->are_growing && i < run->dataset.series_count; i++) {
        const MlrtBatch *batch = &run->dataset.series[i].first;
        for (int64_t j = 0; j < batch->entry->output_count; j++)
            run->rows[j] = kept_rows(batch, j, &batch->entry->outputs[j].tensor);
        if (!check_lines(run))
            return false;
    }
    return true;
}

static bool plan_file(Inference *run) {
    const MlrtDataset *dataset = &run->dataset;
    MlrtArena *arena = &run->command->arena;
    int64_t count = dataset->entry->output_count, rank = 0;
    for (int64_t i = 0; i < dataset->series_count; i++) {
        const MlrtEntry *entry = dataset->series[i].first.entry;
        run->are_growing |= depends_on_data(run->command->model, entry);
        for (int64_t j = 0; j < count; j++)
            rank = MAX(rank, entry->outputs[j].tensor.rank);
    }
    run->outputs = mlrt_allocate(arena, count, sizeof *run->outputs);
    run->buffers = mlrt_allocate(arena, count, sizeof *run->buffers);
    run->rows = mlrt_allocate(arena, count, sizeof *run->rows);
    run->shape = mlrt_allocate(arena, rank, sizeof *run->shape);
    for (int64_t i = 0; i < count && !arena->error->failed; i++)
        plan_output(run, i);
    return !arena->error->failed &&
           mlrt_plan_predictions(&run->predictions, arena, run->command->arguments.out,
                                 run->outputs, count, run->are_growing) &&
           check_planned_lines(run);
}

static bool read_output(Inference *run, const MlrtBatch *batch, const MlrtCall *call, int64_t i) {
    const MlrtOutput *output = &batch->entry->outputs[i];
    MlrtTensor tensor = output->tensor;
    for (int64_t axis = 0; axis < tensor.rank; axis++)
        run->shape[axis] = mlrt_extent(&output->tensor, output->dims, axis, call->sizes);
    tensor.shape = run->shape;
    run->rows[i] = kept_rows(batch, i, &tensor);
    return (!run->are_growing || add_rows(run, batch, i, &tensor, run->rows[i])) &&
           mlrt_read(run->command->engine, output->device, MLRT_REGION_SCRATCH, output->offset,
                     run->buffers[i], run->rows[i] * mlrt_row_bytes(&tensor));
}

static bool infer_batch(Inference *run, int64_t number) {
    MlrtEngine *engine = run->command->engine;
    MlrtBatch batch = mlrt_batch_at(&run->dataset, number);
    const void *const *inputs = mlrt_batch_inputs(&run->dataset, &batch);
    if (!inputs)
        return false;
    engine->control.batch = number;
    engine->control.padding = batch.padding;
    mlrt_submit(engine, batch.entry, inputs);
    const MlrtCall *call = mlrt_collect(engine);
    if (engine->error->failed) {
        mlrt_blame_batch(&run->dataset, &batch, mlrt_faulty_index(engine, call));
        return mlrt_error_prepend(engine->error, "batch %" PRId64 ": ", number + 1);
    }
    for (int64_t i = 0; i < batch.entry->output_count; i++)
        if (!read_output(run, &batch, call, i))
            return false;
    return check_lines(run) && mlrt_check_uncut(&run->dataset) &&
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
