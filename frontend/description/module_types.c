/* Checks and parses the definitions under `modules`, before any is made. */
#include <string.h>

#include "frontend/description/description.h"

/* A `backward`, or one of `methods`. */
static const Body *read_function(Tracer *t, const Json *json, const char *what) {
    if (!check_keys(t, json, "inputs body", what))
        abandon(t);
    return required_body(t, json, string_array(t, json, "inputs"), what);
}

static void read_methods(Tracer *t, ModuleType *type) {
    static const char *const parts[] = {"args", "layers", "parameters", "buffers", "state"};
    const Json *methods = optional_member(t, type->json, "methods", JSON_OBJECT);
    JSON_EACH (json, methods) {
        bool is_taken = !strcmp(json->key, "forward") || !strcmp(json->key, "training");
        for (int i = 0; i < COUNT_OF(parts); i++)
            is_taken |= json_get(json_get(type->json, parts[i]), json->key) != NULL;
        if (is_taken)
            reject_at(t, json->key_span, CODE_DUPLICATE_KEY, NULL,
                      "`%s` has two things called `%s`", type->json->key, json->key);
        Object method = new_method(t, json->key, read_function(t, json, "a method"));
        table_set(&type->methods, json->key, arena_copy(t->arena, &method, sizeof method));
        VEC_PUSH(t->arena, type->method_names, json->key);
    }
}

static void read_module_type(Tracer *t, void *pointer) {
    ModuleType *type = pointer;
    const Json *json = type->json, *backward = json_get(json, "backward");
    bool has_known_keys = check_keys(
        t, json, "args layers parameters buffers state tie init inputs forward backward methods",
        "a module");
    const Json *inputs = string_array(t, json, "inputs"),
               *forward = string_array(t, json, "forward");
    if (!has_known_keys)
        return;
    if (forward)
        type->forward = parse_function_body(t->ctx, inputs, forward);
    if (backward)
        type->backward = read_function(t, backward, "`backward`");
    read_methods(t, type);
    type->is_broken = false;
}

void read_module_types(Tracer *t, Description *description) {
    const Json *modules = optional_member(t, description->json, "modules", JSON_OBJECT);
    JSON_EACH (json, modules) {
        ModuleType *type = NEW(t->arena, ModuleType);
        *type = (ModuleType){.json = json,
                             .is_broken = true,
                             .methods.arena = t->arena,
                             .matched_patterns.arena = t->arena};
        table_set(&description->module_types, json->key, type);
        attempt(t, read_module_type, type);
    }
}
