#include "runtime/sizes.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/tensor.h"

MlrtSizes mlrt_usual_sizes(const MlrtModel *model, const MlrtEntry *entry) {
    MlrtSizes sizes = {0};
    for (int64_t i = 0; i < model->size_name_count; i++)
        sizes.values[i] = entry->ranges[i].usual;
    return sizes;
}

bool mlrt_check_in_range(const MlrtModel *model, int64_t size, int64_t value, MlrtError *error) {
    MlrtRange range = model->size_ranges[size];
    return mlrt_in_range(range, value) ||
           mlrt_fail(error,
                     "the size `%s` is %" PRId64 ", outside its range of %" PRId64 " to %" PRId64,
                     model->size_names[size], value, range.min, range.max);
}

static bool check_listed(const MlrtModel *model, int64_t size, int64_t value, MlrtError *error) {
    const MlrtEntry *first = mlrt_entry(model, MLRT_ENTRY_INFER);
    for (const MlrtEntry *entry = first; entry; entry = mlrt_next_variant(model, entry))
        if (entry->ranges[size].usual == value)
            return true;
    mlrt_fail(error, "the model was not compiled for %s=%" PRId64 ", but for",
              model->size_names[size], value);
    MlrtArena arena = {.error = error};
    for (const MlrtEntry *entry = first; entry; entry = mlrt_next_combination(model, entry))
        mlrt_error_append(error, " %s", mlrt_sizes_text(&arena, model, entry));
    mlrt_arena_free(&arena);
    return false;
}

int64_t mlrt_choose_size(const MlrtModel *model, MlrtSizes *sizes, const char *name, int64_t value,
                         MlrtError *error) {
    for (int64_t size = 0; size < model->size_name_count; size++) {
        if (strcmp(model->size_names[size], name) != 0)
            continue;
        if (!(mlrt_is_listed(model, size) ? check_listed : mlrt_check_in_range)(model, size, value,
                                                                                error))
            return -1;
        sizes->values[size] = value;
        return size;
    }
    mlrt_fail(error, "`%s` is not one of the description's `sizes`", name);
    for (int64_t size = 0; size < model->size_name_count; size++)
        mlrt_error_append(error, "%s `%s`", size ? "," : "; they are", model->size_names[size]);
    return -1;
}

const MlrtEntry *mlrt_variant_at(const MlrtModel *model, const MlrtEntry *entry,
                                 const MlrtSizes *sizes) {
    MlrtSizes all = *sizes;
    for (int64_t i = 0; i < model->size_name_count; i++)
        if (mlrt_is_listed(model, i))
            all.values[i] = entry->ranges[i].usual;
    return mlrt_variant_for(model, mlrt_first_variant(model, entry), all.values);
}

int64_t mlrt_port_bytes(const MlrtTensor *tensor, const MlrtDim *dims, const int64_t *sizes) {
    int64_t bytes = mlrt_types[tensor->dtype].bytes;
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        bytes *= mlrt_extent(tensor, dims, axis, sizes);
    return bytes;
}

/* An axis that comes from data gets its bound. */
static void reshape_port(MlrtArena *arena, const MlrtModel *model, MlrtTensor *tensor,
                         const MlrtDim *dims, const MlrtSizes *sizes) {
    int64_t *shape = dims ? mlrt_allocate(arena, tensor->rank, sizeof *shape) : NULL;
    if (!shape)
        return;
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        shape[axis] = mlrt_is_from_data(model, dims[axis]) ? dims[axis].most
                                                           : mlrt_dim(dims[axis], sizes->values);
    tensor->shape = shape;
}

const MlrtEntry *mlrt_entry_at(MlrtArena *arena, const MlrtModel *model, const MlrtEntry *entry,
                               const MlrtSizes *sizes) {
    entry = mlrt_variant_at(model, entry, sizes);
    MlrtEntry *copy = mlrt_allocate(arena, 1, sizeof *copy);
    MlrtRange *ranges = mlrt_allocate(arena, model->size_name_count, sizeof *ranges);
    MlrtInput *inputs = mlrt_allocate(arena, entry->input_count, sizeof *inputs);
    MlrtOutput *outputs = mlrt_allocate(arena, entry->output_count, sizeof *outputs);
    if (!copy || !ranges || !inputs || !outputs)
        return NULL;
    for (int64_t i = 0; i < model->size_name_count; i++) {
        ranges[i] = entry->ranges[i];
        if (!mlrt_is_listed(model, i))
            ranges[i].usual = sizes->values[i];
    }
    for (int64_t i = 0; i < entry->input_count; i++) {
        inputs[i] = entry->inputs[i];
        reshape_port(arena, model, &inputs[i].tensor, inputs[i].dims, sizes);
    }
    for (int64_t i = 0; i < entry->output_count; i++) {
        outputs[i] = entry->outputs[i];
        reshape_port(arena, model, &outputs[i].tensor, outputs[i].dims, sizes);
    }
    *copy = *entry;
    copy->ranges = ranges;
    copy->inputs = inputs;
    copy->outputs = outputs;
    return arena->error->failed ? NULL : copy;
}
