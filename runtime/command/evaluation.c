#include "runtime/command/evaluation.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/command/cuts.h"
#include "runtime/files/scanner.h"

static MlrtPhrase shape_of(const MlrtBatch *batch) {
    return mlrt_shape_phrase(&batch->entry->inputs->tensor);
}

static bool share_totals(const MlrtModel *model, const MlrtEntry *a, const MlrtEntry *b) {
    for (int64_t size = 0; size < model->size_name_count; size++)
        if ((a->sizes_in_totals | b->sizes_in_totals) & mlrt_size_bit(size) &&
            a->ranges[size].usual != b->ranges[size].usual)
            return false;
    return a->total_set == b->total_set;
}

static bool check_batch_adds(const MlrtDataset *dataset, const MlrtBatch *batch) {
    MlrtCommand *command = dataset->command;
    const MlrtBatch *first = &dataset->series->first;
    MlrtQuoted files = mlrt_files_phrase(batch->table->columns);
    for (int64_t i = 0; i < batch->entry->output_count; i++)
        if (batch->entry->outputs[i].merge == MLRT_MERGE_NONE)
            return mlrt_fail(
                &command->error,
                "%s: the metric `%s` cannot be taken over all rows: a batch of shape %s cannot "
                "add to its sums\nhelp: %s",
                files.text, batch->entry->outputs[i].tensor.name, shape_of(batch).text,
                mlrt_entry_rows(batch->table, batch->entry) == 1
                    ? "give `squeeze` its `dim`, or take more rows to a batch, as with --size"
                    : "take its sums outside any condition on the data, and choose afterwards");
    return share_totals(command->model, first->entry, batch->entry) ||
           mlrt_fail(&command->error,
                     "%s: the metrics cannot be taken over all rows: one of them keeps or uses a "
                     "size in which batches of shape %s and %s differ\nhelp: sum over all axes at "
                     "once, or evaluate each size on its own",
                     files.text, shape_of(first).text, shape_of(batch).text);
}

static bool check_metrics(const MlrtDataset *dataset) {
    const MlrtEntry *entry = dataset->entry;
    if (dataset->batches == 1)
        return true;
    for (int64_t i = 0; i < dataset->series_count; i++)
        if (!check_batch_adds(dataset, &dataset->series[i].first))
            return false;
    for (int64_t i = 0; i < entry->output_count; i++)
        if (entry->outputs[i].merge == MLRT_MERGE_MEAN &&
            strcmp(entry->outputs[i].tensor.name, "loss") != 0)
            mlrt_note(dataset->command,
                      "the metric `%s` is a mean of batches: it is not arithmetic on sums over "
                      "the rows",
                      entry->outputs[i].tensor.name);
    return true;
}

bool mlrt_open_evaluation(MlrtEvaluation *evaluation, MlrtCommand *command,
                          const MlrtStrings *sources) {
    const MlrtEntry *entry = mlrt_verb_entry(command, MLRT_EVAL);
    if (!entry)
        return mlrt_fail(&command->error,
                         "there is nothing to evaluate: the model has no `loss` or `metrics`");
    evaluation->results = mlrt_allocate(&command->arena, entry->output_count, sizeof(double));
    return evaluation->results &&
           mlrt_open_dataset(&evaluation->dataset, command, sources, MLRT_EVAL) &&
           check_metrics(&evaluation->dataset);
}

/* Adds the oldest call, and counts its rows. */
static bool collect(MlrtEvaluation *evaluation, int64_t *rows) {
    MlrtCommand *command = evaluation->dataset.command;
    const MlrtCall *call = mlrt_collect(command->engine);
    const MlrtEntry *entry = call->entry;
    MlrtBatch batch = mlrt_batch_at(&evaluation->dataset, call->control->batch);
    *rows += batch.rows;
    /* A validation loss that is not finite is only reported: training may yet recover. */
    bool checks_loss = command->arguments.verb == MLRT_EVAL && entry->output_count > 0 &&
                       !strcmp(entry->outputs[0].tensor.name, "loss");
    if (command->error.failed ||
        (checks_loss && !mlrt_check_loss(command->engine, call->scalars[0]))) {
        mlrt_blame_batch(&evaluation->dataset, &batch, mlrt_faulty_index(command->engine, call));
        return mlrt_error_prepend(&command->error, "batch %" PRId64 ": ", call->control->batch + 1);
    }
    for (int64_t i = 0; i < entry->output_count; i++)
        evaluation->results[i] =
            entry->outputs[i].merge == MLRT_MERGE_LAST
                ? call->scalars[i]
                : evaluation->results[i] + call->scalars[i] * (double)batch.rows;
    return true;
}

static bool evaluate(MlrtEvaluation *evaluation) {
    MlrtDataset *dataset = &evaluation->dataset;
    MlrtEngine *engine = dataset->command->engine;
    memset(evaluation->results, 0, dataset->entry->output_count * sizeof(double));
    int64_t rows = 0;
    for (int64_t number = 0; !mlrt_interruption() && number < dataset->batches; number++) {
        MlrtBatch batch = mlrt_batch_at(dataset, number);
        engine->control.batch = number;
        engine->control.padding = batch.padding;
        const void *const *inputs = mlrt_batch_inputs(dataset, &batch);
        if (!inputs)
            return false;
        mlrt_submit(engine, batch.entry, inputs);
        if (mlrt_is_full(engine) && !collect(evaluation, &rows))
            return false;
    }
    while (mlrt_has_pending(engine))
        if (!collect(evaluation, &rows))
            return false;
    if (mlrt_interruption() || !mlrt_check_uncut(dataset))
        return false;
    for (int64_t i = 0; i < dataset->entry->output_count; i++)
        if (dataset->series->first.entry->outputs[i].merge != MLRT_MERGE_LAST)
            evaluation->results[i] /= (double)rows;
    return true;
}

/* The regions that evaluation may change, of each device, one after the other. */
static int64_t exchange_regions(MlrtEngine *engine, char *copy, bool restores) {
    const MlrtModel *model = engine->model;
    int regions[] = {MLRT_REGION_STATE, MLRT_REGION_WEIGHTS}, count = 1;
    MLRT_EACH_ENTRY (entry, model)
        if (entry->kind == MLRT_ENTRY_EVAL && entry->flags & MLRT_WRITES_WEIGHTS)
            count = 2;
    int64_t total = 0;
    for (int i = 0; i < engine->device_count; i++)
        for (int j = 0; j < count; j++) {
            int device = engine->devices[i];
            int64_t bytes = model->devices[device].region_bytes[regions[j]];
            if (copy && restores)
                mlrt_write(engine, device, regions[j], 0, copy + total, bytes);
            else if (copy)
                mlrt_read(engine, device, regions[j], 0, copy + total, bytes);
            total += bytes;
        }
    return total;
}

bool mlrt_validate(MlrtEvaluation *evaluation) {
    MlrtEngine *engine = evaluation->dataset.command->engine;
    mlrt_pack_weights(engine); /* so that what is put back has the form that is expected */
    MlrtControl control = engine->control;
    MlrtArena arena = {.error = engine->error};
    char *copy = mlrt_allocate_pages(&arena, exchange_regions(engine, NULL, false));
    exchange_regions(engine, copy, false);
    bool is_whole = mlrt_make_initial_values(engine, MLRT_ENTRY_RESET) && evaluate(evaluation);
    /* Training may still be saved after a failure here, so nothing of it may stay. */
    MlrtError failure = *engine->error;
    for (engine->error->failed = false; mlrt_has_pending(engine); engine->error->failed = false)
        mlrt_collect(engine);
    exchange_regions(engine, copy, true);
    if (failure.failed)
        *engine->error = failure;
    engine->control = control;
    mlrt_arena_free(&arena);
    return is_whole && !engine->error->failed;
}

void mlrt_print_results(FILE *out, const MlrtEvaluation *evaluation) {
    const MlrtEntry *entry = evaluation->dataset.entry;
    for (int64_t i = 0; i < entry->output_count; i++)
        fprintf(out, "%s%s %.6g", i ? "  " : "", mlrt_printable(entry->outputs[i].tensor.name).text,
                evaluation->results[i]);
}

void mlrt_print_results_as_json(FILE *out, const MlrtEvaluation *evaluation) {
    const MlrtEntry *entry = evaluation->dataset.entry;
    fputc('{', out);
    for (int64_t i = 0; i < entry->output_count; i++) {
        fputs(i ? ", " : "", out);
        mlrt_print_json_string(out, entry->outputs[i].tensor.name);
        fputs(": ", out);
        mlrt_print_json_number(out, evaluation->results[i]);
    }
    fputc('}', out);
}

bool mlrt_eval_command(MlrtCommand *command) {
    MlrtEvaluation evaluation;
    if (!mlrt_open_evaluation(&evaluation, command, &command->arguments.data) ||
        !mlrt_start_inference(command) ||
        !mlrt_keep_dataset(&evaluation.dataset, evaluation.dataset.batches) ||
        !evaluate(&evaluation))
        return false;
    if (command->arguments.json)
        mlrt_print_results_as_json(stdout, &evaluation);
    else
        mlrt_print_results(stdout, &evaluation);
    putchar('\n');
    return true;
}
