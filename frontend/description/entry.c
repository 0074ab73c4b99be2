/* Traces the entry points that run the model: inference, evaluation, training and `entries`. */
#include <string.h>

#include "frontend/description/description.h"
#include "frontend/tensor/storage.h"
#include "ir/flow.h"

/* Gives the names that the loss sees. */
static Scope *run_model(Tracer *t, const Interface *interface) {
    const Model *model = interface->model;
    bool infers = t->b->function->kind == ENTRY_INFER;
    Scope *names = new_scope(t, model->consts);
    Arguments arguments = {0};
    VEC_EACH (port, interface->ports) {
        if (port->is_target && infers)
            break;
        Object x = add_input(t, port);
        if (!infers)
            scope_set(t, names, port->name, (Variable){SET, x});
        if (!port->is_target)
            VEC_PUSH(
                t->arena, arguments,
                (Argument){interface->inputs->items.count > 1 ? port->name : NULL, x, port->span});
    }
    Object result =
        model->stand_in ? add_stand_ins(t, model) : call_module(t, model->root, arguments);
    const Json *outputs = string_array(t, model->description->json, "outputs");
    point_at(t, model->root->result_span.line ? model->root->result_span : model->root->span);
    name_outputs(t, model, outputs, result, names, "the model");
    return names;
}

Object run_statements(Tracer *t, const Model *model, Frame *frame, const Json *json) {
    frame->self = model->root;
    frame->result_span = json_span(json);
    push_frame(t, frame);
    Object result = run_frame(t);
    point_at(t, frame->result_span);
    return result;
}

Object run_model_and_loss(Tracer *t, const Interface *interface, const Scope **names) {
    const Description *description = interface->model->description;
    *names = run_model(t, interface);
    if (description->has_broken_loss)
        abandon(t);
    if (!description->loss)
        return NONE;
    Position before = t->at;
    Frame frame = {description->loss, .scope = *names, .prefix = "loss"};
    Object loss = run_statements(t, interface->model, &frame, json_get(description->json, "loss"));
    output_scalar(t, "loss", loss, "the loss");
    *names = frame_variables(t);
    t->at = before;
    return loss;
}

typedef struct {
    const Model *model;
    const Json *json;
    const Scope *names;
} Metric;

static void run_metric(Tracer *t, void *pointer) {
    const Metric *metric = pointer;
    const Body *body = scalar_body(t, metric->json, "a metric");
    if (!strcmp(metric->json->key, "loss"))
        reject_at(t, metric->json->key_span, CODE_DUPLICATE_KEY, NULL,
                  "a metric cannot be called `loss`: `eval` reports the loss under that name");
    Position before = t->at;
    Frame frame = {body, .scope = metric->names};
    Object result = run_statements(t, metric->model, &frame, metric->json);
    output_scalar(t, metric->json->key, result,
                  arena_printf(t->arena, "the metric `%s`", metric->json->key));
    t->at = before;
}

static void trace_inference(Tracer *t, const Interface *interface) {
    run_model(t, interface);
}

static void trace_evaluation(Tracer *t, const Interface *interface) {
    const Model *model = interface->model;
    const Scope *names;
    run_model_and_loss(t, interface, &names);
    const Json *metrics = optional_member(t, model->description->json, "metrics", JSON_OBJECT);
    JSON_EACH (json, metrics)
        attempt(t, run_metric, &(Metric){model, json, names});
}

/* One with no `outputs` may return nothing, and only change `state`. */
static void trace_own_entry(Tracer *t, const Interface *interface) {
    const Description *description = interface->model->description;
    const Json *json = interface->entry, *outputs = string_array(t, json, "outputs");
    t->b->function->name = json->key;
    Scope *names = add_inputs(t, interface);
    Position before = t->at;
    Frame frame = {table_get(&description->entry_bodies, json->key), .scope = names,
                   .prefix = json->key};
    Object result = run_statements(t, interface->model, &frame, json_get(json, "body"));
    if (!is_none(result) || (outputs && outputs->items.count))
        name_outputs(t, interface->model, outputs, result, names,
                     arena_printf(t->arena, "the entry `%s`", json->key));
    t->at = before;
}

static void store_changes(Tracer *t, const Model *model) {
    VEC_EACH (pointer, model->stored) {
        const Stored *stored = *pointer;
        if (stored->entry != t->b->function)
            continue;
        const Storage *storage = stored->current->storage;
        if (stored->kind == GLOBAL_PARAMETER && storage->allocation->latest == stored->loaded)
            continue;
        point_at(t, stored->settings.span);
        check_replacement(t, stored, TENSOR(stored->current));
        t->b->origin = storage->value->origin;
        Value *value = tensor_peek(t, stored->current);
        if (value != stored->loaded)
            ir_store(t->b, stored->global, value);
    }
}

/* An entry point, over a part of the sizes' ranges. */
typedef struct {
    Tracer *t;
    const Interface *interface;
    EntryKind kind;
    void (*trace)(Tracer *, const Interface *);
    SizeRanges ranges; /* empty for all */
    int *part_count;
} EntryPart;

static void discard_function(Tracer *t) {
    program_remove_function(t->program, t->b->function);
    t->b->function->values.count = 0;
}

/*
 * A tensor that is no leaf needs a value of its own, from the moment it is made, if its gradient is
 * asked for. That is known only later, so the function is then traced again.
 */
static void trace_until_settled(void *pointer) {
    const EntryPart *part = pointer;
    Tracer *t = part->t;
    for (t->asked = (Table){.arena = t->arena};; discard_function(t)) {
        size_t asked_count = t->asked.count;
        Function *function =
            program_add_function(t->program, part->kind, part->interface->model->size);
        function->keeps_reductions = part->kind == ENTRY_EVAL;
        function->ranges = part->ranges;
        VEC_EACH (check, t->setup->size_checks)
            VEC_PUSH(t->arena, function->size_checks, *check);
        start_function(t, function);
        part->trace(t, part->interface);
        store_changes(t, part->interface->model);
        if (t->asked.count == asked_count || t->ctx->error_count)
            break;
    }
    if (!has_backward(t->b->function))
        drop_gradient_markers(t->b->function);
}

/* A decision on a size cuts its range in two. The part with the usual value comes first. */
static void trace_part(EntryPart part) {
    Tracer *t = part.t;
    Position before = t->at;
    t->may_cut = *part.part_count < MAX_RANGE_PARTS;
    bool is_traced = context_protect(t->ctx, trace_until_settled, &part);
    RangeCut cut = t->cut;
    t->cut = (RangeCut){0};
    t->may_cut = false;
    if (is_traced)
        return;
    if (!cut.first_above)
        abandon(t);
    t->at = before;
    discard_function(t);
    ++*part.part_count;
    SizeRanges whole = function_ranges(t->b->function);
    for (int turn = 0; turn < 2; turn++) {
        part.ranges = whole;
        part.ranges.items =
            arena_copy(t->arena, whole.items, sizeof *whole.items * (size_t)whole.count);
        SizeRange *range = &part.ranges.items[cut.slot];
        if ((range->usual >= cut.first_above) != turn)
            range->min = cut.first_above;
        else
            range->max = cut.first_above - 1;
        range->usual = MAX(range->min, MIN(range->usual, range->max));
        trace_part(part);
    }
}

static void trace_function(Tracer *t, const Interface *interface, EntryKind kind,
                           void (*trace)(Tracer *, const Interface *)) {
    trace_part((EntryPart){t, interface, kind, trace, .part_count = &(int){1}});
}

typedef struct {
    const Model *model;
    const Json *json;
} OwnEntry;

static void add_own_entry(Tracer *t, void *pointer) {
    const OwnEntry *entry = pointer;
    Interface interface = read_entry_interface(t, entry->model, entry->json);
    trace_function(t, &interface, ENTRY_INFER, trace_own_entry);
}

void trace_for_probe(Tracer *t, const Model *model, const Json *entry) {
    if (entry) {
        add_own_entry(t, &(OwnEntry){model, entry});
        return;
    }
    Interface interface = read_interface(t, model);
    trace_function(t, &interface, ENTRY_EVAL, trace_evaluation);
}

void trace_entries(Tracer *t, const Model *model) {
    const Description *description = model->description;
    const Json *metrics = json_get(description->json, "metrics");
    const Json *entries = json_get(description->json, "entries");
    Interface interface = read_interface(t, model);
    trace_function(t, &interface, ENTRY_INFER, trace_inference);
    JSON_EACH (json, entries)
        if (table_get(&description->entry_bodies, json->key))
            attempt(t, add_own_entry, &(OwnEntry){model, json});
    if (description->loss || (metrics && (metrics->kind != JSON_OBJECT || metrics->items.count)))
        trace_function(t, &interface, ENTRY_EVAL, trace_evaluation);
    bool trains = t->program->has_written_step ? description->train_step != NULL
                                               : t->program->groups.count > 0;
    if (model->size == 0 && trains)
        trace_function(t, &interface, ENTRY_TRAIN, trace_step);
}
