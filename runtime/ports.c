#include "runtime/ports.h"

#include <inttypes.h>
#include <string.h>

#define ENTRY_PREFIX "run_"

bool mlrt_create_ports(MlrtPorts *ports, const MlrtModel *model, MlrtArena *arena) {
    int64_t inputs = 0;
    MLRT_EACH_ENTRY (entry, model)
        inputs = MAX(inputs, entry->input_count);
    *ports = (MlrtPorts){
        .model = model,
        .error = arena->error,
        .sizes = mlrt_usual_sizes(model, mlrt_entry(model, MLRT_ENTRY_INFER)),
        .has_run = mlrt_allocate(arena, model->entry_count, sizeof(bool)),
        .last_sizes =
            mlrt_allocate(arena, model->entry_count * model->size_slot_count, sizeof(int64_t)),
        .given = mlrt_allocate(arena, inputs, sizeof(MlrtArray)),
    };
    return !arena->error->failed;
}

const MlrtEntry *mlrt_present_variant(const MlrtPorts *ports, const MlrtEntry *entry) {
    return entry->kind == MLRT_ENTRY_INFER
               ? mlrt_variant_for(ports->model, entry, ports->sizes.values)
               : mlrt_variant_at(ports->model, entry, &ports->sizes);
}

static int64_t *last_sizes(const MlrtPorts *ports, const MlrtEntry *entry) {
    return ports->last_sizes + (entry - ports->model->entries) * ports->model->size_slot_count;
}

void mlrt_remember_sizes(MlrtPorts *ports, const MlrtEntry *entry, const int64_t *sizes) {
    ports->has_run[entry - ports->model->entries] = sizes != NULL;
    if (sizes)
        memcpy(last_sizes(ports, entry), sizes, ports->model->size_slot_count * sizeof *sizes);
}

/* An axis from data is the last call's, and before any at these sizes, the longest that it can be.
 */
static void write_shape(const MlrtPorts *ports, const MlrtEntry *entry, const MlrtTensor *tensor,
                        const MlrtDim *dims, int64_t *shape) {
    const MlrtModel *model = ports->model;
    const int64_t *last = last_sizes(ports, entry);
    bool has_run = ports->has_run[entry - model->entries] &&
                   !memcmp(last, ports->sizes.values, model->size_name_count * sizeof *last);
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        shape[axis] = dims && mlrt_is_from_data(model, dims[axis]) && !has_run
                          ? dims[axis].most
                          : mlrt_extent(tensor, dims, axis, has_run ? last : ports->sizes.values);
}

/* `squeeze()` may give an output a rank that follows the sizes. */
static int64_t highest_rank(const MlrtModel *model, const MlrtEntry *entry, int64_t output) {
    int64_t rank = 0;
    for (; entry; entry = mlrt_next_variant(model, entry))
        rank = MAX(rank, entry->outputs[output].tensor.rank);
    return rank;
}

static bool find_shape(const MlrtPorts *ports, const MlrtEntry *first, const char *name,
                       int64_t *shape) {
    const MlrtEntry *entry = mlrt_present_variant(ports, first);
    for (int64_t i = 0; i < entry->input_count; i++)
        if (!strcmp(entry->inputs[i].tensor.name, name)) {
            write_shape(ports, entry, &entry->inputs[i].tensor, entry->inputs[i].dims, shape);
            return true;
        }
    for (int64_t i = 0; entry->kind == MLRT_ENTRY_INFER && i < entry->output_count; i++) {
        const MlrtOutput *output = &entry->outputs[i];
        if (strcmp(output->tensor.name, name) != 0)
            continue;
        write_shape(ports, entry, &output->tensor, output->dims, shape);
        for (int64_t axis = output->tensor.rank; axis < highest_rank(ports->model, first, i);
             axis++)
            shape[axis] = 1;
        return true;
    }
    return false;
}

bool mlrt_port_shape(const MlrtPorts *ports, const char *name, int64_t *dims) {
    const MlrtModel *model = ports->model;
    const MlrtEntry *infer = mlrt_entry(model, MLRT_ENTRY_INFER);
    const MlrtEntry *train = mlrt_entry(model, MLRT_ENTRY_TRAIN);
    if (find_shape(ports, infer, name, dims) || (train && find_shape(ports, train, name, dims)))
        return true;
    for (const MlrtEntry *entry = mlrt_next_named_entry(model, infer); entry;
         entry = mlrt_next_named_entry(model, entry)) {
        size_t length = strlen(entry->name);
        if (!strncmp(name, entry->name, length) && name[length] == '.' &&
            find_shape(ports, entry, name + length + 1, dims))
            return true;
    }
    return mlrt_fail(ports->error, "the model has no input, target or output `%s`", name);
}

static const MlrtEntry *find_function(const MlrtPorts *ports, const char *function) {
    const MlrtEntry *entry = NULL;
    if (!strcmp(function, "infer"))
        entry = mlrt_entry(ports->model, MLRT_ENTRY_INFER);
    else if (!strcmp(function, "train_step"))
        entry = mlrt_entry(ports->model, MLRT_ENTRY_TRAIN);
    else if (!strncmp(function, ENTRY_PREFIX, strlen(ENTRY_PREFIX)))
        entry = mlrt_inference_named(ports->model, function + strlen(ENTRY_PREFIX));
    if (!entry)
        mlrt_fail(ports->error, "the model has no function `%s` that takes inputs", function);
    return entry;
}

bool mlrt_get_output_shapes(const MlrtPorts *ports, const char *function, int64_t *shapes) {
    const MlrtEntry *entry = find_function(ports, function);
    if (!entry || entry->kind != MLRT_ENTRY_INFER)
        return entry != NULL;
    entry = mlrt_present_variant(ports, entry);
    for (int64_t i = 0; i < entry->output_count; i++) {
        const MlrtOutput *output = &entry->outputs[i];
        *shapes++ = output->tensor.rank;
        write_shape(ports, entry, &output->tensor, output->dims, shapes);
        shapes += output->tensor.rank;
    }
    return true;
}

/* The sizes at which this combination of the listed ones would take the given shapes. */
static bool read_sizes(const MlrtPorts *ports, const MlrtEntry *entry, MlrtSizes *sizes) {
    *sizes = ports->sizes;
    for (int64_t i = 0; entry->kind == MLRT_ENTRY_INFER && i < ports->model->size_name_count; i++)
        if (mlrt_is_listed(ports->model, i))
            sizes->values[i] = entry->ranges[i].usual;
    return mlrt_read_sizes(ports->model, (MlrtShapes){entry, ports->given, 0}, sizes, ports->error);
}

static bool has_shape(const MlrtTensor *given, const MlrtInput *input, const MlrtSizes *sizes) {
    for (int64_t axis = 0; given->rank == input->tensor.rank && axis < given->rank; axis++)
        if (given->shape[axis] != mlrt_extent(&input->tensor, input->dims, axis, sizes->values))
            return false;
    return given->rank == input->tensor.rank;
}

static MlrtPhrase wanted_phrase(const MlrtInput *input, const MlrtSizes *sizes) {
    int64_t shape[MLRT_MAX_FILE_RANK];
    for (int64_t axis = 0; axis < input->tensor.rank; axis++)
        shape[axis] = mlrt_extent(&input->tensor, input->dims, axis, sizes->values);
    return mlrt_shape_phrase(&(MlrtTensor){.rank = input->tensor.rank, .shape = shape});
}

/* Fails unless some combination of the listed sizes takes this input. */
static bool check_input(const MlrtPorts *ports, const MlrtEntry *entry, int64_t input) {
    const MlrtTensor *given = &ports->given[input].tensor;
    const MlrtInput *declared = &entry->inputs[input];
    MlrtPhrase all = {""};
    MlrtSizes sizes;
    for (; entry; entry = mlrt_next_combination(ports->model, entry)) {
        read_sizes(ports, entry, &sizes);
        if (has_shape(given, &entry->inputs[input], &sizes))
            return true;
        MlrtPhrase wanted = wanted_phrase(&entry->inputs[input], &sizes);
        if (!strstr(all.text, wanted.text))
            all = mlrt_phrase("%s%s%s", all.text, *all.text ? " or " : "", wanted.text);
    }
    mlrt_fail(ports->error, "`%s` has shape %s, but must have %s", given->name,
              mlrt_shape_phrase(given).text, all.text);
    return mlrt_note_sizes(ports->model, declared, 0, &sizes, ports->error);
}

static bool refuse_shapes(const MlrtPorts *ports, const MlrtEntry *entry) {
    for (int64_t i = 0; i < entry->input_count; i++)
        if (!check_input(ports, entry, i))
            return false;
    mlrt_fail(ports->error, "none of the model's `sizes` has these shapes together:");
    for (int64_t i = 0; i < entry->input_count; i++)
        mlrt_error_append(ports->error, "%s `%s` %s", i ? "," : "", ports->given[i].tensor.name,
                          mlrt_shape_phrase(&ports->given[i].tensor).text);
    return false;
}

bool mlrt_set_input_shapes(MlrtPorts *ports, const char *function, const int64_t *shapes) {
    const MlrtEntry *first = find_function(ports, function);
    if (!first)
        return false;
    for (int64_t i = 0; i < first->input_count; i++, shapes += 1 + shapes[0]) {
        const char *name = first->inputs[i].tensor.name;
        if (shapes[0] < 0 || shapes[0] > MLRT_MAX_FILE_RANK)
            return mlrt_fail(ports->error, "`%s` cannot have %" PRId64 " axes", name, shapes[0]);
        ports->given[i].tensor = (MlrtTensor){.name = name, .rank = shapes[0], .shape = shapes + 1};
    }
    for (const MlrtEntry *entry = first; entry;
         entry = mlrt_next_combination(ports->model, entry)) {
        MlrtSizes sizes;
        if (!read_sizes(ports, entry, &sizes))
            return false;
        int64_t fitting = 0;
        while (fitting < entry->input_count &&
               has_shape(&ports->given[fitting].tensor, &entry->inputs[fitting], &sizes))
            fitting++;
        if (fitting == entry->input_count) {
            ports->sizes = sizes;
            return true;
        }
    }
    return refuse_shapes(ports, first);
}
