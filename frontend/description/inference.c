/* `--inference` and `--keep-outputs`: what a build that only predicts leaves out. */
#include <string.h>

#include "frontend/description/description.h"
#include "ir/rewrite.h"

static bool is_among(const char *word, const char *const *words, int count) {
    for (int i = 0; i < count; i++)
        if (!strcmp(words[i], word))
            return true;
    return false;
}

const Json *without_training(Tracer *t, const Json *json) {
    enum { TRAINING_KEYS = 3 };
    static const char *const keys[] = {"optimizers", "train_step", "clip_grad_norm",
                                       "targets",    "loss",       "metrics"};
    /* Evaluation shows what quantizing has cost. */
    bool evaluates =
        !only_infers(&t->ctx->options) && (json_get(json, "loss") || json_get(json, "metrics"));
    Json *result = arena_copy(t->arena, json, sizeof *json);
    memset(&result->items, 0, sizeof result->items);
    JSON_EACH (member, json)
        if (!is_among(member->key, keys, evaluates ? TRAINING_KEYS : COUNT_OF(keys)))
            VEC_PUSH(t->arena, result->items, member);
    return result;
}

/* Training is traced last. A misspelling in it is better corrected than left out. */
void suggest_inference(Tracer *t, Diagnostic *error) {
    bool is_of_model = error->code == CODE_SHAPE_MISMATCH || error->code == CODE_UNSUPPORTED ||
                       error->code == CODE_ASSERTION;
    /* One in a layer has a note. Without one, it is in the statements of `train_step` itself. */
    is_of_model &= !t->program->has_written_step || error->notes.count > 0;
    if (is_of_model && t->b->function->kind == ENTRY_TRAIN)
        add_help(t->ctx, error,
                 "%s%sonly training has this error, and `--inference` leaves that out",
                 error->help ? error->help : "", error->help ? "; " : "");
}

static void check_kept_name(Tracer *t, const Function *infer, const char *name) {
    NearMiss search = {.word = name};
    Text all = {.arena = t->arena};
    VEC_EACH (port, infer->outputs) {
        if (!strcmp(port->name, name))
            return;
        near_miss_offer(&search, port->name);
        text_printf(&all, "%s%s", all.length ? ", " : "the outputs are: ", port->name);
    }
    reject_at(t, (Span){0}, CODE_UNKNOWN_NAME, suggestion(t, &search, clipped(t, all.data)),
              "`--keep-outputs` names `%s`, which is not an output", clipped(t, name));
}

static bool is_kept(const Function *function, int output) {
    Strings kept = function->program->ctx->options.kept_outputs;
    return is_among(function->outputs.items[output].name, kept.items, kept.count);
}

/* An assertion alone does not make an input needed: it goes with the input. */
static void mark_needed_inputs(const Function *function, bool *is_needed) {
    bool *is_live = NEW_ARRAY(function->program->ctx->arena, bool, function->id_limit);
    for (int i = function->values.count - 1; i >= 0; i--) {
        const Value *value = function->values.items[i];
        is_live[value->id] |= value->op == OP_STORE ||
                              (value->op == OP_OUTPUT && is_kept(function, value->attr.port));
        for (int j = 0; is_live[value->id] && j < value->arg_count; j++)
            is_live[value->args[j]->id] = true;
        if (is_live[value->id] && value->op == OP_INPUT)
            is_needed[value->attr.port] = true;
    }
}

/* The new place of each port, or -1 if it is dropped. */
typedef struct {
    int *inputs, *outputs;
} Places;

static Value *drop_or_move(Builder *b, Value *value, void *state) {
    (void)b;
    const Places *places = state;
    for (int i = 0; i < value->arg_count; i++)
        if (!value->args[i])
            return NULL;
    if (value->op != OP_INPUT && value->op != OP_OUTPUT)
        return value;
    value->attr.port = (value->op == OP_INPUT ? places->inputs : places->outputs)[value->attr.port];
    return value->attr.port < 0 ? NULL : value;
}

static int *keep_ports(Arena *arena, Port *ports, int *count, const bool *keeps) {
    int *places = NEW_ARRAY(arena, int, *count), kept = 0;
    for (int i = 0; i < *count; i++) {
        places[i] = keeps[i] ? kept : -1;
        if (keeps[i])
            ports[kept++] = ports[i];
    }
    *count = kept;
    return places;
}

static void drop_ports(Arena *arena, Function *function, const bool *is_needed) {
    bool *keeps = NEW_ARRAY(arena, bool, function->outputs.count);
    for (int i = 0; i < function->outputs.count; i++)
        keeps[i] = is_kept(function, i);
    Places places = {keep_ports(arena, function->inputs.items, &function->inputs.count, is_needed),
                     keep_ports(arena, function->outputs.items, &function->outputs.count, keeps)};
    rewrite_function(function, drop_or_move, &places);
    remove_dead_values(function);
}

void keep_outputs(Tracer *t) {
    const Program *program = t->program;
    const Function *declared = program_function(program, ENTRY_INFER, 0);
    VEC_EACH (name, t->ctx->options.kept_outputs)
        check_kept_name(t, declared, *name);
    /* All sizes take the same inputs. */
    bool *is_needed = NEW_ARRAY(t->arena, bool, declared->inputs.count);
    for (int size = 0; size < program->sizes.count; size++)
        mark_needed_inputs(program_function(program, ENTRY_INFER, size), is_needed);
    for (int size = 0; size < program->sizes.count; size++)
        drop_ports(t->arena, program_function(program, ENTRY_INFER, size), is_needed);
}
