/* Each batch's rows go straight to their place in the file, so any amount fits. */
#include "runtime/command/predictions.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/files/csv.h"
#include "runtime/files/npy.h"
#include "runtime/globals.h"

static bool is_standard_output(const MlrtPredictions *predictions) {
    return !strcmp(predictions->path, "-");
}

static bool lay_out_safetensors(MlrtPredictions *predictions) {
    MlrtRecord *records = mlrt_allocate(predictions->arena, predictions->count, sizeof *records);
    for (int64_t i = 0; records && i < predictions->count; i++)
        records[i] =
            (MlrtRecord){.tensor = predictions->outputs[i], .source = &predictions->outputs[i]};
    if (!records || !mlrt_lay_out_safetensors(predictions->arena, records, predictions->count,
                                              "outputs", MLRT_FILE_VERSION, &predictions->header))
        return false;
    for (const MlrtRecord *record = records; record < records + predictions->count; record++)
        predictions->offsets[(const MlrtTensor *)record->source - predictions->outputs] =
            record->offset;
    return true;
}

static bool lay_out_npy(MlrtPredictions *predictions) {
    if (predictions->count != 1)
        return mlrt_fail(
            predictions->arena->error,
            "%s can hold one output, and the model has `%s`, `%s`%s" MLRT_KEEP_OUTPUTS_HELP,
            predictions->path, predictions->outputs[0].name, predictions->outputs[1].name,
            predictions->count > 2 ? " and more" : "");
    if (!mlrt_lay_out_npy(predictions->arena, predictions->outputs, &predictions->header))
        return false;
    predictions->offsets[0] = predictions->header.bytes;
    return true;
}

static bool lay_out(MlrtPredictions *predictions) {
    return mlrt_has_extension(predictions->path, ".npy") ? lay_out_npy(predictions)
                                                         : lay_out_safetensors(predictions);
}

static bool check_columns(const MlrtPredictions *predictions) {
    const MlrtTensor *first = predictions->outputs, *end = first + predictions->count;
    for (const MlrtTensor *single = first; single < end; single++)
        for (const MlrtTensor *wide = first; wide < end; wide++)
            if (mlrt_share_csv_column(single, wide))
                return mlrt_fail(predictions->arena->error,
                                 "in CSV, the outputs `%s` and `%s` would both have a column "
                                 "`%s`" MLRT_KEEP_OUTPUTS_HELP,
                                 wide->name, single->name, single->name);
    return true;
}

bool mlrt_plan_predictions(MlrtPredictions *predictions, MlrtArena *arena, const char *path,
                           const MlrtTensor *outputs, int64_t count, bool are_growing) {
    *predictions = (MlrtPredictions){path, arena, outputs, count, are_growing, .header.data = ""};
    predictions->is_csv = is_standard_output(predictions) || mlrt_has_extension(path, ".csv");
    predictions->offsets = mlrt_allocate(arena, count, sizeof(int64_t));
    if (!predictions->offsets ||
        !(predictions->is_csv ? check_columns(predictions) : lay_out(predictions)))
        return false;
    /* In CSV, a number takes at least a digit and a comma. */
    int64_t bytes = predictions->header.bytes;
    for (int64_t i = 0; i < count; i++)
        bytes += predictions->is_csv ? 2 * mlrt_element_count(&outputs[i])
                                     : mlrt_tensor_bytes(&outputs[i]);
    return is_standard_output(predictions) || mlrt_output_check(path, bytes, arena->error);
}

static void print_csv(FILE *out, MlrtPredictions *predictions, char *const *data, int64_t rows) {
    if (!predictions->has_csv_header)
        mlrt_print_csv_header(out, predictions->outputs, predictions->count);
    predictions->has_csv_header = true;
    for (int64_t row = 0; row < rows; row++)
        mlrt_print_csv_row(out, predictions->outputs, predictions->count, data, row);
}

static bool add_csv(MlrtPredictions *predictions, char *const *data, int64_t rows) {
    MlrtError *error = predictions->arena->error;
    /* Outputs that grow get their shapes from the first batch. */
    if (!predictions->has_csv_header && !check_columns(predictions))
        return false;
    if (is_standard_output(predictions)) {
        print_csv(stdout, predictions, data, rows);
        return !ferror(stdout) ||
               mlrt_fail(error, "cannot write the standard output: %s", strerror(errno));
    }
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return mlrt_fail(error, "out of memory");
    print_csv(out, predictions, data, rows);
    bool is_whole = !ferror(out);
    if (fclose(out) || !is_whole)
        mlrt_fail(error, "out of memory");
    mlrt_output_write(&predictions->file, predictions->offsets[0], text, (int64_t)length);
    predictions->offsets[0] += (int64_t)length;
    free(text);
    return !error->failed;
}

static bool write_header(MlrtPredictions *predictions) {
    return mlrt_output_write(&predictions->file, 0, predictions->header.data,
                             predictions->header.bytes);
}

static bool open_parts(MlrtPredictions *predictions) {
    MlrtError *error = predictions->arena->error;
    memset(predictions->offsets, 0, predictions->count * sizeof *predictions->offsets);
    predictions->parts =
        mlrt_allocate(predictions->arena, predictions->count, sizeof *predictions->parts);
    while (!error->failed && predictions->part_count < predictions->count)
        mlrt_output_open(&predictions->parts[predictions->part_count++], predictions->path, error);
    return !error->failed;
}

static bool join_parts(MlrtPredictions *predictions) {
    bool is_good = lay_out(predictions) && write_header(predictions);
    for (int64_t i = 0; is_good && i < predictions->count; i++)
        is_good =
            mlrt_output_copy(&predictions->file, predictions->offsets[i], &predictions->parts[i],
                             mlrt_tensor_bytes(&predictions->outputs[i]));
    return is_good;
}

bool mlrt_open_predictions(MlrtPredictions *predictions) {
    if (!is_standard_output(predictions) &&
        !mlrt_output_open(&predictions->file, predictions->path, predictions->arena->error))
        return false;
    return predictions->is_csv ||
           (predictions->are_growing ? open_parts(predictions) : write_header(predictions));
}

bool mlrt_add_predictions(MlrtPredictions *predictions, char *const *data, const int64_t *rows) {
    if (predictions->is_csv)
        return add_csv(predictions, data, rows[0]);
    for (int64_t i = 0; i < predictions->count; i++) {
        int64_t bytes = rows[i] * mlrt_row_bytes(&predictions->outputs[i]);
        MlrtOutputFile *file = predictions->parts ? &predictions->parts[i] : &predictions->file;
        if (!mlrt_output_write(file, predictions->offsets[i], data[i], bytes))
            return false;
        predictions->offsets[i] += bytes;
    }
    return true;
}

bool mlrt_close_predictions(MlrtPredictions *predictions, bool is_whole) {
    if (is_standard_output(predictions))
        return is_whole;
    is_whole = is_whole && (!predictions->parts || join_parts(predictions));
    for (int64_t i = 0; i < predictions->part_count; i++)
        mlrt_output_drop(&predictions->parts[i]);
    if (is_whole)
        return mlrt_output_close(&predictions->file);
    mlrt_output_drop(&predictions->file);
    return false;
}
