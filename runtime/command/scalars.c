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

void mlrt_print_scalars(FILE *out, const MlrtScalars *scalars) {
    for (const MlrtScalar *scalar = scalars->items; scalar < scalars->items + scalars->count;) {
        const MlrtTensor *tensor = &scalar->output->tensor;
        fputs(", ", out);
        mlrt_print_json_string(out, tensor->name);
        fputs(tensor->rank ? ": [" : ": ", out);
        for (int64_t i = 0; i < mlrt_element_count(tensor); i++) {
            fputs(i ? ", " : "", out);
            mlrt_print_json_number(out, scalar++->value);
        }
        fputs(tensor->rank ? "]" : "", out);
    }
}
