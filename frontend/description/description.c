/* The top of a description: its version, name, device and consts, and the order of work. */
#include "frontend/description/description.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/frontend.h"
#include "frontend/syntax/source.h"

enum { FORMAT_VERSION = 1 };

static void check_version(Tracer *t, const Json *json) {
    const Json *version = json_get(json, "mlower");
    if (!version)
        reject_at(t, json->span, CODE_MISSING_KEY, "start a description with `\"mlower\": 1`",
                  "the description needs the key `mlower`");
    expect_kind(t, version, JSON_INT, "the format's version");
    if (version->integer != FORMAT_VERSION)
        reject_at(t, json_span(version), CODE_UNSUPPORTED,
                  version->integer > FORMAT_VERSION ? "update mlower" : NULL,
                  "this description has format %" PRId64 ", and this mlower reads format %d",
                  version->integer, FORMAT_VERSION);
}

static const char *c_identifier(Tracer *t, const char *text, size_t length) {
    Text name = {.arena = t->arena};
    if (length == 0 || isdigit((unsigned char)*text))
        text_append(&name, length ? "model_" : "model");
    for (size_t i = 0; i < length; i++)
        if (!is_utf8_continuation(text[i]))
            text_append_bytes(&name, isalnum((unsigned char)text[i]) ? text + i : "_", 1);
    return text_string(&name);
}

static void read_name(Tracer *t, void *pointer) {
    const Json *json = optional_member(t, pointer, "name", JSON_STRING);
    const char *file = strrchr(t->ctx->path, '/') ? strrchr(t->ctx->path, '/') + 1 : t->ctx->path;
    const char *dot = strrchr(file, '.');
    const char *name = json ? c_identifier(t, json->string, strnlen(json->string, MAX_NAME_BYTES))
                            : c_identifier(t, file, dot ? (size_t)(dot - file) : strlen(file));
    if (json && strcmp(name, json->string) != 0)
        reject_at(t, json->span, CODE_BAD_VALUE, arena_printf(t->arena, "write `%s`", name),
                  "`name` starts the C symbols, so it must be a C identifier");
    t->program->name = name;
}

static void read_adapter(Tracer *t, void *pointer) {
    const Json *settings = optional_member(t, pointer, "adapter", JSON_OBJECT);
    JSON_EACH (json, settings) {
        if (json->kind != JSON_BOOL && json->kind != JSON_INT && json->kind != JSON_FLOAT)
            reject_at(t, json_span(json), CODE_BAD_VALUE, NULL,
                      "a setting of `adapter` must be a number, `true` or `false`");
        double value = json->kind == JSON_FLOAT ? json->real : (double)json->integer;
        VEC_PUSH(t->arena, t->program->adapter_settings, (Setting){json->key, value});
    }
}

static void read_home(Tracer *t, const Json *json, const char *option) {
    const Json *device = json_get(json, "device");
    Device declared = device ? read_device(t, device, NULL) : DEVICE_CPU;
    point_at(t, (Span){0});
    t->program->home = option ? parse_device(t, option) : declared;
    if (device && !option)
        t->program->home_span = json_span(device);
}

_Noreturn void reject_const(Tracer *t, const Json *consts, const char *name, Span span,
                            const char *where) {
    NearMiss search = {.word = name};
    Text all = {.arena = t->arena};
    JSON_EACH (known, consts) {
        near_miss_offer(&search, known->key);
        text_printf(&all, "%s%s", all.length ? ", " : "the consts are: ", known->key);
    }
    reject_at(t, span, CODE_UNKNOWN_NAME,
              suggestion(t, &search, all.length ? clipped(t, all.data) : NULL),
              "%s names `%s`, which is not one of `consts`", where, clipped(t, name));
}

/* `consts`, with the members that `--set` replaces. Those have no place in the source. */
static const Json *apply_settings(Tracer *t, const Json *consts, Strings settings) {
    Json *result = NEW(t->arena, Json);
    result->kind = JSON_OBJECT;
    JSON_EACH (member, consts)
        VEC_PUSH(t->arena, result->items, member);
    VEC_EACH (setting, settings) {
        size_t length = strcspn(*setting, "=");
        const char *name = arena_string(t->arena, *setting, length);
        const char *value = *setting + length + ((*setting)[length] == '=');
        if (!json_get(consts, name))
            reject_const(t, consts, name, (Span){0}, "`--set`");
        value = !strcmp(value, "true") ? "True" : !strcmp(value, "false") ? "False" : value;
        Json replacement = {JSON_STRING, .key = name, .string = value};
        VEC_EACH (member, result->items)
            if (!strcmp((*member)->key, name))
                *member = arena_copy(t->arena, &replacement, sizeof replacement);
    }
    return result;
}

static void read_loss(Tracer *t, void *pointer) {
    Description *description = pointer;
    const Json *loss = json_get(description->json, "loss");
    if (loss)
        description->loss = scalar_body(t, loss, "`loss`");
}

static void read_train_step(Tracer *t, void *pointer) {
    Description *description = pointer;
    const Json *statements = string_array(t, description->json, "train_step");
    if (statements)
        description->train_step = parse_function_body(t->ctx, NULL, statements);
}

typedef struct {
    Description *description;
    const Json *json;
} EntryReader;

static void read_entry(Tracer *t, void *pointer) {
    const EntryReader *reader = pointer;
    const Json *json = reader->json;
    const char *name = c_identifier(t, json->key, strlen(json->key));
    if (strcmp(name, json->key) != 0)
        reject_at(t, json->key_span, CODE_BAD_VALUE, arena_printf(t->arena, "write `%s`", name),
                  "an entry's name ends a C symbol, so it must be a C identifier");
    if (!strcmp(name, entry_name(ENTRY_INFER)))
        reject_at(t, json->key_span, CODE_DUPLICATE_KEY, "rename it",
                  "`infer` is the name of the entry point that runs forward");
    if (!check_keys(t, json, "inputs outputs body", "an entry"))
        abandon(t);
    table_set(&reader->description->entry_bodies, name,
              (Body *)required_body(t, json, NULL, "an entry"));
}

typedef struct {
    Model *model;
    const Model *declared;
} Instance;

static void make_model(Tracer *t, void *pointer) {
    const Instance *instance = pointer;
    make_layers(t, instance->model);
    declare_globals(t, instance->model, instance->declared);
    store_initial_values(t, instance->model);
}

static void add_optimizers(Tracer *t, void *model) {
    read_optimizers(t, model);
}

static void add_entries(Tracer *t, void *model) {
    trace_entries(t, model);
}

static const Scope *define_consts(Tracer *t, const Model *model) {
    start_setup(t);
    Scope *consts = new_scope(t, NULL);
    define_sizes(t, consts, model->size);
    define_names(t, consts, model->description->consts);
    return consts;
}

static void trace_size(Tracer *t, Model *model, const Model *declared) {
    model->consts = define_consts(t, model);
    model->usual_consts = model == declared ? model->consts : declared->usual_consts;
    if (model == declared && attempt(t, read_sizes, model) && t->program->size_names.count)
        model->consts = define_consts(t, model);
    if (!attempt(t, make_model, &(Instance){model, declared})) {
        model->root = NULL;
        model->is_whole = false;
    }
    if (model == declared)
        attempt(t, add_optimizers, model);
    int reported = t->ctx->diagnostics.count;
    if (!attempt(t, add_entries, model) && t->ctx->diagnostics.count > reported)
        suggest_inference(t, VEC_LAST(t->ctx->diagnostics));
}

/* Says what the source cannot show: the `--set` that is wrong, or the size at which it fails. */
static void add_circumstances(Tracer *t, int size) {
    const Options *options = &t->ctx->options;
    const Program *program = t->program;
    VEC_EACH (diagnostic, t->ctx->diagnostics) {
        for (int i = 0; size > 0 && (*diagnostic)->is_error && i < program->size_names.count; i++)
            add_note(t->ctx, *diagnostic, (Span){0}, "with `%s` at %" PRId64 ", from `sizes`",
                     program->size_names.items[i], program->sizes.items[size].items[i].usual);
        for (int i = 0; !(*diagnostic)->span.line && i < options->settings.count; i++)
            add_note(t->ctx, *diagnostic, (Span){0}, "with `--set %s`",
                     clipped(t, options->settings.items[i]));
    }
}

static int compare_places(const void *left, const void *right) {
    const Diagnostic *a = *(Diagnostic *const *)left, *b = *(Diagnostic *const *)right;
    if (a->span.line != b->span.line)
        return a->span.line - b->span.line;
    return a->span.column != b->span.column ? a->span.column - b->span.column
                                            : strcmp(a->message, b->message);
}

static Description read_top(Tracer *t, const Json *json) {
    const Options *options = &t->ctx->options;
    static const char keys[] = "mlower $schema name needs_weights adapter consts sizes modules "
                               "model device inputs outputs "
                               "targets loss metrics optimizers clip_grad_norm train_step entries";
    expect_kind(t, json, JSON_OBJECT, "a description");
    check_version(t, json);
    if (!check_keys(t, json, keys, "a description"))
        abandon(t);
    if (only_infers(options) || options->quantization)
        json = without_training(t, json);
    required_member(t, json, "model", "the description");
    required_member(t, json, "inputs", "the description");
    attempt(t, read_name, (void *)json);
    const Json *needs_weights = optional_member(t, json, "needs_weights", JSON_BOOL);
    t->program->needs_weights = needs_weights && needs_weights->integer;
    attempt(t, read_adapter, (void *)json);
    t->program->is_distributed = options->is_distributed;
    read_home(t, json, options->device);
    Description description = {
        .json = json,
        .consts =
            apply_settings(t, optional_member(t, json, "consts", JSON_OBJECT), options->settings),
        .module_types.arena = t->arena,
        .entry_bodies.arena = t->arena,
    };
    read_module_types(t, &description);
    description.has_broken_loss = !attempt(t, read_loss, &description);
    t->program->has_written_step = json_get(json, "train_step") != NULL;
    attempt(t, read_train_step, &description);
    const Json *entries = optional_member(t, json, "entries", JSON_OBJECT);
    JSON_EACH (entry, entries)
        attempt(t, read_entry, &(EntryReader){&description, entry});
    return description;
}

Program *read_description(Context *ctx, const void *bytes, size_t length, Tracing tracing) {
    ctx->stage = "frontend";
    refuse_foreign_file(ctx, bytes, length);
    if (length > MAX_FILE_BYTES)
        fail_at(ctx, CODE_LIMIT, (Span){0}, "the description is larger than %d MiB",
                MAX_FILE_BYTES >> 20);
    decode_source(ctx, bytes, length);
    const Json *json = json_parse(ctx);
    Tracer *t = new_tracer(ctx);
    t->library = (Library *)(tracing.library ? tracing.library : load_library(ctx));
    if (tracing.step_limit)
        t->step_limit = tracing.step_limit;
    Description description = read_top(t, json);
    Model *models = NEW_ARRAY(ctx->arena, Model, MAX_SIZES);
    int size = -1;
    do {
        size++;
        models[size] = (Model){.description = &description, .size = size};
        trace_size(t, &models[size], &models[0]);
    } while (!ctx->error_count && size + 1 < t->program->sizes.count);
    if (!ctx->error_count && t->failure_count)
        internal_error(ctx, "a part of the description failed with no message");
    if (!ctx->error_count && ctx->options.kept_outputs.count)
        keep_outputs(t);
    if (!ctx->error_count) {
        follow_rows(t, models);
        return t->program;
    }
    add_circumstances(t, size);
    qsort(ctx->diagnostics.items, (size_t)ctx->diagnostics.count, sizeof(Diagnostic *),
          compare_places);
    abandon(t);
}

Program *load_description(Context *ctx) {
    Text bytes = read_source_file(ctx);
    return read_description(ctx, text_string(&bytes), bytes.length, (Tracing){0});
}
