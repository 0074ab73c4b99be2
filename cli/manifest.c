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

static void add_ports(cJSON *array, const Port *ports, int count) {
    for (int i = 0; i < count; i++)
        add_tensor(array, ports[i].name, ports[i].type, ports[i].is_complex);
}

/* `name` is the C function's, without the model's prefix. Gives the array for its outputs. */
static cJSON *add_entry(cJSON *entries, const Function *function, const char *name) {
    const Program *program = function->program;
    cJSON *entry = add_object(entries);
    cJSON_AddStringToObject(entry, "function", name);
    cJSON *sizes = cJSON_AddObjectToObject(entry, "sizes");
    for (int i = 0; function->kind == ENTRY_INFER && i < program->size_names.count; i++)
        cJSON_AddNumberToObject(sizes, program->size_names.items[i],
                                (double)program->sizes.items[function->size].items[i].usual);
    add_ports(cJSON_AddArrayToObject(entry, "inputs"), function->inputs.items,
              function->inputs.count);
    return cJSON_AddArrayToObject(entry, "outputs");
}

static void add_entries(cJSON *entries, const Program *program) {
    VEC_EACH (item, program->functions) {
        const Function *function = *item;
        if (function->kind == ENTRY_TRAIN)
            add_tensor(add_entry(entries, function, "train_step"), "loss", (Type){.dtype = DT_F32},
                       false);
        else if (function->kind == ENTRY_INFER)
            add_ports(add_entry(entries, function, inference_function_name(function)),
                      function->outputs.items, function->outputs.count);
    }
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
