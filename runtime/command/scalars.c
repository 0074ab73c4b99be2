#include "runtime/command/scalars.h"

#include <math.h>

#include "runtime/files/scanner.h"

static void list_outputs(MlrtScalars *scalars, const MlrtEntry *entry) {
    for (int64_t i = 0; i < entry->output_count; i++)
        for (int64_t left = mlrt_element_count(&entry->outputs[i].tensor); left > 0; left--)
            scalars->items[scalars->count++].output = &entry->outputs[i];
}

bool mlrt_create_scalars(MlrtScalars *scalars, MlrtArena *arena, const MlrtEntry *batch,
                         const MlrtEntry *update) {
    *scalars = (MlrtScalars){.batch_count = mlrt_scalar_count(batch)};
    int64_t count = scalars->batch_count + (update ? mlrt_scalar_count(update) : 0);
    scalars->items = mlrt_allocate(arena, count, sizeof *scalars->items);
    scalars->exchanged = mlrt_allocate(arena, count + MLRT_SPARE_SCALARS, sizeof(double));
    if (!scalars->items || !scalars->exchanged)
        return false;
    list_outputs(scalars, batch);
    if (update)
        list_outputs(scalars, update);
    return true;
}

static double merged(MlrtMerge merge, double old, double value) {
    if (merge == MLRT_MERGE_MEAN)
        return old + value;
    return isnan(value) || (merge == MLRT_MERGE_MIN ? value < old : value > old) ? value : old;
}

void mlrt_add_scalars(MlrtScalars *scalars, const MlrtCall *call) {
    MlrtScalar *scalar =
        scalars->items + (call->entry->flags & MLRT_RUNS_BACKWARD ? 0 : scalars->batch_count);
    for (int64_t i = 0, count = mlrt_scalar_count(call->entry); i < count; i++, scalar++)
        scalar->value = scalar->calls++
                            ? merged(scalar->output->merge, scalar->value, call->scalars[i])
                            : call->scalars[i];
}

void mlrt_finish_scalars(MlrtScalars *scalars, int ranks) {
    for (MlrtScalar *scalar = scalars->items; scalar < scalars->items + scalars->count; scalar++)
        if (scalar->output->merge == MLRT_MERGE_MEAN)
            scalar->value /= (double)(scalar->calls * ranks);
}

void mlrt_clear_scalars(MlrtScalars *scalars) {
    for (int64_t i = 0; i < scalars->count; i++)
        scalars->items[i].calls = 0;
}

const char *const mlrt_statistic_names[MLRT_STATISTIC_COUNT] = {"min", "max", "mean", "norm"};

const MlrtScalar *mlrt_next_figure(const MlrtScalar *first) {
    const MlrtOutput *output = first->output;
    return first + (output->is_watched ? MLRT_WATCHED_COUNT : mlrt_element_count(&output->tensor));
}

bool mlrt_watched_statistics(const MlrtScalar *first, double statistics[MLRT_STATISTIC_COUNT]) {
    if (!first->output->is_watched || first[MLRT_WATCHED_ELEMENTS].value == 0)
        return false;
    statistics[0] = first[MLRT_WATCHED_MIN].value;
    statistics[1] = first[MLRT_WATCHED_MAX].value;
    statistics[2] = first[MLRT_WATCHED_SUM].value / first[MLRT_WATCHED_ELEMENTS].value;
    statistics[3] = sqrt(first[MLRT_WATCHED_SQUARES].value / first[MLRT_WATCHED_CALLS].value);
    return true;
}

static void print_figure(FILE *out, const MlrtScalar *first) {
    const MlrtTensor *tensor = &first->output->tensor;
    fputs(", ", out);
    mlrt_print_json_string(out, tensor->name);
    fputs(tensor->rank ? ": [" : ": ", out);
    for (int64_t i = 0; i < mlrt_element_count(tensor); i++) {
        fputs(i ? ", " : "", out);
        mlrt_print_json_number(out, first[i].value);
    }
    fputs(tensor->rank ? "]" : "", out);
}

void mlrt_print_scalars(FILE *out, const MlrtScalars *scalars) {
    MLRT_EACH_FIGURE (figure, scalars)
        if (!figure->output->is_watched)
            print_figure(out, figure);
}

void mlrt_print_watched(FILE *out, const MlrtScalars *scalars) {
    bool is_open = false;
    const char *separator = "";
    MLRT_EACH_FIGURE (figure, scalars) {
        if (figure->output->is_watched && !is_open)
            fputs(", \"watch\": {", out);
        is_open |= figure->output->is_watched;
        double statistics[MLRT_STATISTIC_COUNT];
        if (!mlrt_watched_statistics(figure, statistics))
            continue;
        fputs(separator, out);
        separator = ", ";
        mlrt_print_json_string(out, figure->output->tensor.name);
        for (int i = 0; i < MLRT_STATISTIC_COUNT; i++) {
            fprintf(out, "%s\"%s\": ", i ? ", " : ": {", mlrt_statistic_names[i]);
            mlrt_print_json_number(out, statistics[i]);
        }
        fputc('}', out);
    }
    fputs(is_open ? "}" : "", out);
}
