#include "runtime/command/shard_sizes.h"

#include <string.h>

#include "runtime/shapes.h"

/* Data may hold any number of rows, so a size that a later axis uses is read from that one. */
static uint64_t sizes_in_rows(const MlrtEntry *entry) {
    uint64_t sizes = 0;
    for (int64_t i = 0; i < entry->input_count; i++)
        sizes |= mlrt_sizes_used(&entry->inputs[i], 1);
    return sizes;
}

/* Rows such as `n` and `n + 1` cannot be cut into batches. */
static bool counts_rows(const MlrtEntry *entry, int64_t size) {
    bool is_used = false;
    for (int64_t i = 0; i < entry->input_count; i++) {
        const MlrtAxis *first = entry->inputs[i].axes;
        if (!first || !(first->sizes & mlrt_size_bit(size)))
            continue;
        if (first->offset != 0)
            return false;
        is_used = true;
    }
    return is_used && !(sizes_in_rows(entry) & mlrt_size_bit(size));
}

int64_t mlrt_row_size(const MlrtModel *model, const MlrtEntry *entry) {
    int64_t found = -1;
    for (int64_t size = model->size_name_count - 1; size >= 0; size--) {
        if (!counts_rows(entry, size))
            continue;
        if (!strcmp(model->size_names[size], "batch"))
            return size;
        if (mlrt_sizes_used(entry->inputs, 0) & mlrt_size_bit(size))
            found = size;
    }
    return found;
}

int64_t mlrt_find_misshapen(const MlrtColumn *columns, int64_t shard, const MlrtEntry *entry) {
    for (int64_t i = 0; i < entry->input_count; i++) {
        const MlrtTensor *wanted = &entry->inputs[i].tensor;
        const MlrtTensor *stored = &mlrt_array_at(&columns[i], shard)->tensor;
        if (!mlrt_same_row_shape(stored, wanted) ||
            (mlrt_row_count(wanted) == 0 && mlrt_row_count(stored) != 0))
            return i;
    }
    return -1;
}

static const MlrtEntry *entry_at_shapes(MlrtCommand *command, const MlrtEntry *variant,
                                        const MlrtArray *given) {
    const MlrtModel *model = command->model;
    int64_t row_size = mlrt_row_size(model, variant);
    MlrtShapes shapes = {variant, given, sizes_in_rows(variant) | command->given_sizes};
    if (row_size >= 0)
        shapes.counting_rows |= mlrt_size_bit(row_size);
    MlrtSizes sizes = command->sizes;
    if (!mlrt_read_sizes(model, shapes, &sizes, &command->error))
        return NULL;
    return mlrt_entry_at(&command->arena, model, variant, &sizes);
}

static void refuse_shape(MlrtCommand *command, const MlrtEntry *entry, const MlrtColumn *columns,
                         int64_t shard) {
    int64_t input = mlrt_find_misshapen(columns, shard, entry);
    const MlrtArray *array = mlrt_array_at(&columns[input], shard);
    const MlrtInput *wanted = &entry->inputs[input];
    MlrtSizes sizes = mlrt_usual_sizes(command->model, entry);
    mlrt_fail(&command->error, "%s: `%s` has shape %s, but the model takes batches of shape %s",
              array->path, array->tensor.name, mlrt_shape_phrase(&array->tensor).text,
              mlrt_shape_phrase(&wanted->tensor).text);
    if (mlrt_sizes_used(wanted, 1))
        mlrt_note_sizes(command->model, wanted, 1, &sizes, &command->error);
    else
        mlrt_error_append(&command->error,
                          "\nnote: only the first axis, which counts the rows, may differ");
}

const MlrtEntry *mlrt_entry_for_shard(MlrtCommand *command, const MlrtEntry *declared,
                                      const MlrtColumn *columns, int64_t shard) {
    const MlrtModel *model = command->model;
    MlrtArray *given = mlrt_allocate(&command->arena, declared->input_count, sizeof *given);
    if (!given)
        return NULL;
    for (int64_t i = 0; i < declared->input_count; i++)
        given[i] = *mlrt_array_at(&columns[i], shard);
    const MlrtEntry *first = entry_at_shapes(command, declared, given), *entry = first;
    for (const MlrtEntry *variant = mlrt_first_variant(model, declared);
         entry && mlrt_find_misshapen(columns, shard, entry) >= 0;
         variant = mlrt_next_combination(model, variant)) {
        if (!variant) {
            refuse_shape(command, first, columns, shard);
            return NULL;
        }
        entry = entry_at_shapes(command, variant, given);
    }
    return entry;
}
