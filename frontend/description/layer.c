/* Makes the tree of modules that `model` describes. */
#include <inttypes.h>
#include <string.h>

#include "frontend/description/description.h"
#include "frontend/syntax/lexer.h"

/* A place in the tree, and the JSON that says what goes there. */
typedef struct {
    const Model *model;
    const Json *json;
    const Scope *scope;
    const char *path;
    Settings settings;
    int depth;
    Module *result; /* the list to add to, for an item of an array */
} Site;

static Module *make_layer(Tracer *t, Site site);

static const char *const reserved_keys[] = {"type",     "comment", "device",       "dtype",
                                            "training", "repeat",  "requires_grad"};

static bool is_reserved(const char *key) {
    for (int i = 0; i < COUNT_OF(reserved_keys); i++)
        if (!strcmp(key, reserved_keys[i]))
            return true;
    return false;
}

static _Noreturn void reject_key(Tracer *t, const Json *member, const char *type,
                                 Strings arguments) {
    NearMiss search = {.word = member->key};
    Text all = {.arena = t->arena};
    VEC_EACH (name, arguments) {
        near_miss_offer(&search, *name);
        text_printf(&all, "%s%s", all.length ? ", " : "it takes: ", *name);
    }
    for (int i = 0; i < COUNT_OF(reserved_keys); i++)
        near_miss_offer(&search, reserved_keys[i]);
    reject_at(t, member->key_span, CODE_UNKNOWN_KEY, suggestion(t, &search, all.data),
              "`%s` has no argument `%s`", type, member->key);
}

static Scope *bind_module_args(Tracer *t, const Site *site, const Json *definition) {
    const Json *args = optional_member(t, definition, "args", JSON_OBJECT);
    Scope *scope = new_scope(t, site->model->consts);
    JSON_EACH (given, site->json) {
        if (is_reserved(given->key))
            continue;
        if (!json_get(args, given->key) || *given->key == '$') {
            Strings names = {0};
            JSON_EACH (known, args)
                VEC_PUSH(t->arena, names, known->key);
            reject_key(t, given, definition->key, names);
        }
        scope_set(t, scope, given->key, (Variable){SET, evaluate_json(t, given, site->scope)});
    }
    JSON_EACH (declared, args) {
        if (declared->kind == JSON_NULL && !table_get(&scope->variables, declared->key)) {
            Diagnostic *error =
                error_at(t, json_span(site->json), CODE_MISSING_KEY, NULL,
                         "`%s` needs the argument `%s`", definition->key, declared->key);
            add_note(t->ctx, error, declared->key_span,
                     "`null` makes it required; for a default of None, write \"None\"");
            abandon(t);
        }
    }
    define_names(t, scope, args);
    return scope;
}

typedef struct {
    Site site;
    Module *module;
    GlobalKind kind;
    bool is_layer;
} Part;

static void make_part(Tracer *t, void *pointer) {
    Part *part = pointer;
    const Json *json = part->site.json;
    Member *member = module_member(t, part->module, json->key);
    if (!*json->key || strchr(json->key, '.') || !strcmp(json->key, "training"))
        reject_at(t, json->key_span, CODE_BAD_VALUE, NULL, "`%s` cannot be the name of %s",
                  json->key, part->is_layer ? "a layer" : "a tensor");
    if (member->variable.state != UNSET)
        reject_at(t, json->key_span, CODE_DUPLICATE_KEY, NULL, "`%s` has two things called `%s`",
                  part->module->type, json->key);
    if (part->is_layer) {
        Object layer = MODULE_OBJECT(make_layer(t, part->site));
        *member = (Member){.name = json->key, .variable = {SET, layer}};
        return;
    }
    const Settings *outer = t->at.settings;
    part->site.settings.span = json->key_span;
    t->at.settings = &part->site.settings;
    start_random_sites(t, part->site.path);
    Object first = evaluate_json(t, json, part->site.scope);
    if (!is_tensor(first))
        reject(t, CODE_BAD_VALUE, "write an expression such as \"torch.zeros(3)\"",
               "the initial value of `%s` must be a tensor, not %s", json->key, describe(t, first));
    mark_origin(t);
    make_stored(t, member, part->kind, first.tensor);
    t->at.settings = outer;
}

static void make_parts(Tracer *t, Part part, const Json *definition, const char *key) {
    const Json *members = optional_member(t, definition, key, JSON_OBJECT);
    const char *path = part.site.path;
    JSON_EACH (json, members) {
        part.site.json = json;
        part.site.path = join_path(t, path, json->key);
        if (!attempt(t, make_part, &part))
            *module_member(t, part.module, json->key) =
                (Member){json->key, .variable.state = FAILED};
    }
}

static void check_own_gradient(Tracer *t, const Module *module, const Json *definition) {
    if (!module->backward)
        return;
    NamedMembers parameters = distinct_members(t, module, true);
    if (parameters.count)
        reject_at(t, json_get(definition, "backward")->key_span, CODE_UNSUPPORTED,
                  "declare it in the caller, and pass it to forward",
                  "`backward` gives gradients only to forward's arguments, and `%s` has the "
                  "parameter `%s`",
                  module->type, parameters.items[0].name);
}

static Module *make_own_module(Tracer *t, Site site, ModuleType *type) {
    const Json *definition = type->json;
    if (definition->kind != JSON_OBJECT ||
        (type->is_broken && !json_get(definition, "args") && site.json->items.count > 1))
        abandon(t);
    Module *module = new_module(t, definition->key);
    module->path = site.path;
    module->forward = type->forward;
    module->backward = type->backward;
    module->methods = &type->methods;
    module->method_names = type->method_names;
    module->is_broken = type->is_broken;
    t->at.settings = NULL;
    module->scope = site.scope = bind_module_args(t, &site, definition);
    VEC_EACH (name, module->scope->names)
        add_argument(t, module, *name, *scope_find(module->scope, *name));
    int failures = t->failure_count;
    make_parts(t, (Part){site, module, GLOBAL_PARAMETER, false}, definition, "parameters");
    make_parts(t, (Part){site, module, GLOBAL_BUFFER, false}, definition, "buffers");
    make_parts(t, (Part){site, module, GLOBAL_STATE, false}, definition, "state");
    make_parts(t, (Part){site, module, .is_layer = true}, definition, "layers");
    t->failure_count += type->is_broken;
    if (t->failure_count == failures) {
        apply_ties(t, module, optional_member(t, definition, "tie", JSON_OBJECT));
        apply_init(t, module, optional_member(t, definition, "init", JSON_OBJECT),
                   &type->matched_patterns);
        type->instance = module;
        check_own_gradient(t, module, definition);
    }
    return module;
}

/* `"padding": "same"` is a word. So is a mistyped one, which then gets the list of words. */
static bool is_word(const Parameter *parameter, const Json *json, const Scope *scope) {
    if (json->kind != JSON_STRING)
        return false;
    VEC_EACH (word, parameter->words)
        if (!strcmp(*word, json->string))
            return true;
    return parameter->accepts & (ACCEPTS_WORDS | ACCEPTS_STRING) && is_identifier(json->string) &&
           !scope_find(scope, json->string) && strcmp(json->string, "None") != 0 &&
           !(parameter->accepts & (ACCEPTS_INT | ACCEPTS_INTS));
}

static void name_layers(Tracer *t, Module *module, const char *path) {
    module->path = path;
    VEC_EACH (member, module->members)
        if (member_layer(*member) && !member_layer(*member)->path &&
            member_layer(*member)->span.line)
            name_layers(t, member_layer(*member), join_path(t, path, (*member)->name));
}

static Module *make_built_in(Tracer *t, Site site, const Class *class) {
    const Body *constructor = class_method_body(class, "__init__");
    Arguments arguments = {0};
    t->at.settings = NULL;
    JSON_EACH (given, site.json) {
        if (is_reserved(given->key))
            continue;
        const Parameter *parameter = constructor ? body_parameter(constructor, given->key) : NULL;
        if (!parameter) {
            Strings names = {0};
            for (int i = 1; constructor && i < constructor->parameters.count; i++)
                VEC_PUSH(t->arena, names, constructor->parameters.items[i].name);
            reject_key(t, given, class->name, names);
        }
        Object value = is_word(parameter, given, site.scope) ? STRING(given->string)
                                                             : evaluate_json(t, given, site.scope);
        VEC_PUSH(t->arena, arguments, (Argument){given->key, value, json_span(given)});
    }
    point_at(t, json_span(site.json));
    t->at.settings = &site.settings;
    t->at.subject = class->name;
    start_random_sites(t, site.path);
    Module *module = construct(t, class, arguments);
    name_layers(t, module, site.path);
    return module;
}

static Module *make_sequential(Tracer *t, Site site) {
    JSON_EACH (given, site.json)
        if (!is_reserved(given->key) && strcmp(given->key, "layers") != 0)
            reject_key(t, given, "Sequential", (Strings){(const char *[]){"layers"}, 1, 1});
    Span span = site.settings.span;
    site.json = required_member(t, site.json, "layers", "`Sequential`");
    if (!json_get(site.json, "repeat"))
        expect_kind(t, site.json, JSON_ARRAY, "`layers`");
    Module *module = make_layer(t, site);
    module->kind = MODULE_SEQUENTIAL;
    module->type = "Sequential";
    module->span = span;
    return module;
}

static _Noreturn void reject_type(Tracer *t, const Site *site, const Json *type) {
    const char *name = clipped(t, type->string);
    abandon_if_reported(t, "nn", name);
    if (!strcmp(name, "ModuleList"))
        reject_at(t, type->span, CODE_UNKNOWN_NAME, "write a JSON array of layers, or use `repeat`",
                  "`ModuleList` is not a type of layer");
    if (is_real_name("nn", name))
        reject_at(t, type->span, CODE_UNSUPPORTED,
                  "write it under `modules`; `mlower ops` lists the built-in layers",
                  "mlower does not have the layer `%s`", name);
    NearMiss search = {.word = strrchr(name, '.') ? strrchr(name, '.') + 1 : name};
    const Json *modules = json_get(site->model->description->json, "modules");
    JSON_EACH (module, modules)
        near_miss_offer(&search, module->key);
    library_offer(t, "nn", &search);
    reject_at(t, type->span, CODE_UNKNOWN_NAME, suggestion(t, &search, NULL),
              "`%s` is not one of `modules`, nor a built-in layer", name);
}

static void read_settings(Tracer *t, Site *site) {
    const Json *device = json_get(site->json, "device"),
               *training = json_get(site->json, "training");
    const Json *requires_grad = json_get(site->json, "requires_grad");
    if (device) {
        site->settings.device = read_device(t, device, site->scope);
        site->settings.device_span = json_span(device);
    }
    if (requires_grad)
        site->settings.requires_grad = evaluate_flag(t, requires_grad, site->scope);
    if (training && !evaluate_flag(t, training, site->scope))
        site->settings.stays_in_eval = true;
}

static const Json *layer_type(Tracer *t, const Json *layer) {
    JSON_EACH (member, layer) {
        NearMiss search = {.word = member->key};
        near_miss_offer(&search, "type");
        if (search.best && !json_get(layer, "type"))
            reject_at(t, member->key_span, CODE_UNKNOWN_KEY, suggestion(t, &search, NULL),
                      "a layer has no key `%s`", member->key);
    }
    const Json *type = required_member(t, layer, "type", "a layer");
    expect_kind(t, type, JSON_STRING, "`type`");
    return type;
}

static Module *make_single(Tracer *t, Site site) {
    const Json *type = layer_type(t, site.json), *dtype = json_get(site.json, "dtype");
    ModuleType *own = table_get(&site.model->description->module_types, type->string);
    if (own && ++site.depth > MAX_NESTING)
        reject_at(t, json_span(type), CODE_LIMIT, "a module that holds itself never ends",
                  "`%s` is inside more than %d modules and lists", type->string, MAX_NESTING);
    if (++t->layer_count > MAX_LAYERS)
        reject_at(t, json_span(type), CODE_LIMIT, NULL, "the model has more than %d layers",
                  MAX_LAYERS);
    Position before = t->at;
    read_settings(t, &site);
    t->at.settings = &site.settings;
    const Object *built_in = library_find(t, "nn", type->string);
    Module *module;
    if (own)
        module = make_own_module(t, site, own);
    else if (!strcmp(type->string, "Sequential"))
        module = make_sequential(t, site);
    else if (built_in && built_in->kind == OBJ_CLASS)
        module = make_built_in(t, site, built_in->class);
    else
        reject_type(t, &site, type);
    t->at = before;
    if (dtype) {
        point_at(t, dtype->span);
        convert_module(t, module, read_dtype(t, dtype));
    }
    return module;
}

static const char *item_path(Tracer *t, const Module *list) {
    return join_path(t, list->path, arena_printf(t->arena, "%d", list->members.count));
}

static void append_repeated(Tracer *t, Site site, Module *list) {
    const Scope *outer = site.scope;
    int64_t count = evaluate_int(t, json_get(site.json, "repeat"), outer);
    if (count < 0)
        reject(t, CODE_BAD_VALUE, NULL, "`repeat` cannot be negative, and this is %" PRId64, count);
    if (count > MAX_LAYERS)
        reject(t, CODE_LIMIT, NULL, "a model may have %d layers, and this repeats %" PRId64,
               MAX_LAYERS, count);
    for (int64_t index = 0; index < count; index++) {
        Scope *scope = new_scope(t, outer);
        scope_set(t, scope, "index", (Variable){SET, INT(index)});
        site.scope = scope;
        site.path = item_path(t, list);
        module_append(t, list, MODULE_OBJECT(make_single(t, site)));
    }
}

static void append_item(Tracer *t, void *pointer) {
    Site site = *(Site *)pointer;
    site.path = item_path(t, site.result);
    site.settings.span = json_span(site.json);
    if (json_get(site.json, "repeat"))
        append_repeated(t, site, site.result);
    else
        module_append(t, site.result, MODULE_OBJECT(make_layer(t, site)));
}

static Module *make_layer(Tracer *t, Site site) {
    const Json *json = site.json;
    site.settings.span = json_span(json);
    if (json->kind != JSON_OBJECT && json->kind != JSON_ARRAY)
        reject_at(t, json->span, CODE_BAD_VALUE, "a layer is written as {\"type\": \"ReLU\"}",
                  "a layer must be an object or an array, not %s", json_kind_name(json->kind));
    if (json->kind == JSON_OBJECT && !json_get(json, "repeat"))
        return make_single(t, site);
    Module *list = site.result = new_module_list(t, false);
    list->path = site.path;
    list->span = site.settings.span;
    if (json->kind == JSON_OBJECT) {
        append_repeated(t, site, list);
        return list;
    }
    site.depth++;
    bool is_whole = true;
    JSON_EACH (item, json) {
        site.json = item;
        is_whole &= attempt(t, append_item, &site);
    }
    if (!is_whole)
        abandon(t);
    return list;
}

static void warn_of_idle_patterns(Tracer *t, const Description *description) {
    const Json *modules = json_get(description->json, "modules");
    JSON_EACH (json, modules) {
        const ModuleType *type = table_get(&description->module_types, json->key);
        const Json *init = type->instance ? json_get(json, "init") : NULL;
        JSON_EACH (pattern, init) {
            if (table_find(&type->matched_patterns, &pattern, sizeof pattern))
                continue;
            Diagnostic *warning =
                report_warning(t->ctx, CODE_PATTERN_MATCHES_NOTHING, pattern->key_span,
                               "`%s` matches no parameter of `%s`", pattern->key, json->key);
            const char *help = parameter_help(t, type->instance, pattern->key);
            if (help)
                add_help(t->ctx, warning, "%s", help);
        }
    }
}

void make_layers(Tracer *t, Model *model) {
    int failures = t->failure_count;
    model->root = make_layer(t, (Site){
                                    .model = model,
                                    .json = json_get(model->description->json, "model"),
                                    .scope = model->consts,
                                    .path = "",
                                    .settings = {.device = t->program->home, .requires_grad = true},
                                });
    model->is_whole = t->failure_count == failures;
    if (model->is_whole)
        warn_of_idle_patterns(t, model->description);
}
