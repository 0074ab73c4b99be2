/* A library's entry points and weights as JSON, for a caller that cannot read its C header. */
#include <cjson/cJSON.h>
#include <stdlib.h>

#include "cli/cli.h"

static cJSON *add_object(cJSON *array) {
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(array, object);
    return object;
}

static cJSON *add_tensor(cJSON *array, const char *name, Type type, bool is_complex) {
    cJSON *tensor = add_object(array);
    cJSON_AddStringToObject(tensor, "name", name);
    cJSON_AddStringToObject(tensor, "dtype",
                            is_complex ? "complex64" : dtype_torch_name(type.dtype));
    cJSON *shape = cJSON_AddArrayToObject(tensor, "shape");
    for (int i = 0; i < type.shape.rank - is_complex; i++)
        cJSON_AddItemToArray(shape, cJSON_CreateNumber((double)dim_usual(type.shape.dims[i])));
    return tensor;
}

/* `name` is the C function's, without the model's prefix. Gives the array for its outputs. */
static cJSON *add_entry(cJSON *entries, const Function *function, const char *name) {
    cJSON *entry = add_object(entries), *inputs = cJSON_AddArrayToObject(entry, "inputs");
    cJSON_AddStringToObject(entry, "function", name);
    VEC_EACH (port, function->inputs)
        add_tensor(inputs, port->name, port->type, port->is_complex);
    return cJSON_AddArrayToObject(entry, "outputs");
}

static void add_inference(cJSON *entries, const Function *function) {
    cJSON *outputs = add_entry(entries, function, inference_function_name(function));
    VEC_EACH (port, function->outputs) {
        cJSON *output = add_tensor(outputs, port->name, port->type, port->is_complex);
        PortBounds bounds = port_bounds(function, port, true);
        cJSON_AddNumberToObject(output, "max_rank", bounds.rank);
        /* The caller learns its shape only after the call, so it must have room for any. */
        if (bounds.is_from_data)
            cJSON_AddNumberToObject(output, "room", (double)(bounds.length >> port->is_complex));
    }
}

/* Shapes are those at the usual sizes. */
static void add_entries(cJSON *entries, const Program *program) {
    const Function *train = program_function(program, ENTRY_TRAIN, 0);
    Functions named = named_entries(program);
    add_inference(entries, program_function(program, ENTRY_INFER, 0));
    VEC_EACH (function, named)
        add_inference(entries, *function);
    if (train)
        add_tensor(add_entry(entries, train, "train_step"), "loss", (Type){.dtype = DT_F32}, false);
}

/* Gives whether any of them must come from a file. */
static bool add_weights(cJSON *weights, const Program *program) {
    bool needs_file = false;
    VEC_EACH (item, program->globals) {
        const Global *global = *item;
        if (global->kind != GLOBAL_PARAMETER && global->kind != GLOBAL_BUFFER)
            continue;
        cJSON *weight = add_tensor(weights, global->name, global->type, global->is_complex);
        cJSON *aliases = cJSON_AddArrayToObject(weight, "aliases");
        VEC_EACH (alias, global->aliases)
            cJSON_AddItemToArray(aliases, cJSON_CreateString(*alias));
        needs_file |= global->needs_file || program->needs_weights;
    }
    return needs_file;
}

const char *library_manifest(const Program *program, const char *path) {
    cJSON *manifest = cJSON_CreateObject();
    cJSON_AddStringToObject(manifest, "name", program->name);
    cJSON_AddStringToObject(manifest, "path", path);
    add_entries(cJSON_AddArrayToObject(manifest, "entries"), program);
    cJSON_AddBoolToObject(manifest, "has_sizes", program->size_names.count > 0);
    bool needs_file = add_weights(cJSON_AddArrayToObject(manifest, "weights"), program);
    cJSON_AddBoolToObject(manifest, "needs_weights", needs_file);

    char *text = cJSON_PrintUnformatted(manifest);
    cJSON_Delete(manifest);
    if (!text)
        fail_at(program->ctx, CODE_LIMIT, (Span){0}, "out of memory");
    const char *copy = arena_printf(program->ctx->arena, "%s\n", text);
    cJSON_free(text);
    return copy;
}
