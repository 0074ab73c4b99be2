/* Traces the entry points that run forward: inference, evaluation and training. */
#include <string.h>

#include "frontend/description/description.h"
#include "frontend/tensor/storage.h"

typedef struct {
    const Model *model;
    const Json *inputs;
    VEC(Port) ports;  /* forward's, in its order, then the targets */
    const Json *json; /* of the port that is being read */
    bool is_target;
} Interface;

static Shape read_shape(Tracer *t, const Json *json, const Scope *consts) {
    Object dims = evaluate_json(t, json, consts);
    if (!is_sequence(dims))
        reject(t, CODE_BAD_VALUE, NULL, "`shape` must be a list of ints, not %s",
               describe(t, dims));
    Shape shape = SCALAR_SHAPE;
    VEC_EACH (dim, *dims.sequence) {
        if (json->kind == JSON_ARRAY)
            point_at(t, json->items.items[shape.rank]->span);
        if (dim->kind != OBJ_INT || dim->integer < 1)
            reject(t, CODE_BAD_VALUE,
                   dim->kind == OBJ_FLOAT
                       ? "`1.0` is a float, and so is the result of `/`: use `//` or `int()`"
                       : "shapes are fixed: make it a const, with other values under `sizes`",
                   "a size must be an int of 1 or more, not %s", describe(t, *dim));
        shape.dims[shape.rank++] = dim->integer;
        check_shape(t, shape);
    }
    return shape;
}

static void read_range(Tracer *t, const Json *json, const Scope *consts, Port *port) {
    Object range = evaluate_json(t, json, consts);
    const Object *ends =
        is_sequence(range) && range.sequence->count == 2 ? range.sequence->items : NULL;
    if (!ends || !is_real(ends[0]) || !is_real(ends[1]) ||
        !(real_part(ends[0]) < real_part(ends[1])))
        reject(t, CODE_BAD_VALUE, NULL, "`range` must be [low, high] with low below high, not %s",
               describe(t, range));
    port->has_range = true;
    port->low = real_part(ends[0]);
    port->high = real_part(ends[1]);
}

static void read_port(Tracer *t, void *pointer) {
    Interface *interface = pointer;
    const Json *json = interface->json;
    const Scope *consts = interface->model->consts;
    const char *what = interface->is_target ? "a target" : "an input";
    if (!check_keys(t, json, "shape dtype device range", what))
        abandon(t);
    const Json *dtype_json = json_get(json, "dtype"), *device = json_get(json, "device");
    ScalarType dtype = dtype_json ? read_dtype(t, dtype_json) : DT_F32;
    Shape shape = read_shape(t, required_member(t, json, "shape", what), consts);
    Port port = {
        .name = json->key,
        .type = {real_type(dtype), stored_shape(shape, dtype)},
        .is_complex = is_complex_type(dtype),
        .is_target = interface->is_target,
        .span = json->key_span,
    };
    if (device) {
        port.pin = read_device(t, device, consts);
        port.pin_span = json_span(device);
    }
    if (json_get(json, "range"))
        read_range(t, json_get(json, "range"), consts, &port);
    if (interface->is_target && json_get(interface->inputs, json->key))
        reject_at(t, json->key_span, CODE_DUPLICATE_KEY, NULL, "`%s` is both an input and a target",
                  json->key);
    VEC_PUSH(t->arena, interface->ports, port);
}

/* Puts several inputs in the order of forward's arguments. */
static void order_inputs(Tracer *t, Interface *interface) {
    const Module *root = interface->model->root;
    const Body *forward = root->class ? class_method_body(root->class, "forward") : root->forward;
    if (!forward || interface->inputs->items.count < 2)
        return;
    JSON_EACH (input, interface->inputs) {
        if (body_parameter(forward, input->key))
            continue;
        NearMiss search = {.word = input->key};
        VEC_EACH (parameter, forward->parameters)
            near_miss_offer(&search, parameter->name);
        reject_at(t, input->key_span, CODE_UNKNOWN_NAME,
                  suggestion(t, &search, "an input that only the loss uses goes under `targets`"),
                  "the forward of `%s` has no argument `%s`", root->type, input->key);
    }
    Port *sorted =
        arena_copy(t->arena, interface->ports.items, sizeof(Port) * (size_t)interface->ports.count);
    Table by_name = {.arena = t->arena};
    for (int i = 0; i < interface->inputs->items.count; i++)
        table_set(&by_name, sorted[i].name, &sorted[i]);
    Port *next = interface->ports.items;
    VEC_EACH (parameter, forward->parameters)
        if (table_get(&by_name, parameter->name))
            *next++ = *(Port *)table_get(&by_name, parameter->name);
}

static Interface read_interface(Tracer *t, const Model *model) {
    const Json *json = model->description->json;
    const Json *targets = optional_member(t, json, "targets", JSON_OBJECT);
    Interface interface = {model, .inputs = optional_member(t, json, "inputs", JSON_OBJECT)};
    bool is_whole = true;
    for (int pass = 0; pass < 2; pass++) {
        const Json *ports = pass ? targets : interface.inputs;
        interface.is_target = pass;
        JSON_EACH (port, ports) {
            interface.json = port;
            is_whole &= attempt(t, read_port, &interface);
        }
    }
    if (!is_whole || !model->root)
        abandon(t);
    order_inputs(t, &interface);
    return interface;
}

static void flatten_result(Tracer *t, Object result, Sequence *tensors) {
    descend(t);
    if (is_tensor(result))
        sequence_append(t, tensors, result);
    else if (!is_sequence(result))
        reject(t, CODE_BAD_VALUE, is_none(result) ? "end `forward` with a `return`" : NULL,
               "the model must return tensors, not %s", describe(t, result));
    for (int i = 0; is_sequence(result) && i < result.sequence->count; i++)
        flatten_result(t, result.sequence->items[i], tensors);
    t->at.depth--;
}

/* Adds each result of forward to `names`, and to the outputs if this is inference. */
static void name_outputs(Tracer *t, const Model *model, Object result, Scope *names) {
    const Json *json = string_array(t, model->description->json, "outputs");
    Span span = model->root->result_span.line ? model->root->result_span : model->root->span;
    Sequence *tensors = new_list(t, 0, NULL).sequence;
    point_at(t, span);
    flatten_result(t, result, tensors);
    int count = json ? json->items.count : 1;
    if (tensors->count != count || count == 0)
        reject(t, CODE_BAD_VALUE, "list a name for each under `outputs`",
               "the model returns %d tensor%s, and `outputs` has %d name%s", tensors->count,
               tensors->count == 1 ? "" : "s", count, count == 1 ? "" : "s");
    mark_origin(t);
    for (int i = 0; i < count; i++) {
        const char *name = json ? json->items.items[i]->string : "output";
        const Tensor *x = tensors->items[i].tensor;
        if (table_get(&names->variables, name))
            reject_at(t, json ? json->items.items[i]->span : span, CODE_DUPLICATE_KEY, NULL,
                      "the output `%s` has the name of another output, an input or a target",
                      clipped(t, name));
        scope_set(t, names, name, (Variable){SET, tensors->items[i]});
        if (t->b->function->kind != ENTRY_INFER)
            continue;
        if (x->dtype == DT_C128)
            reject(t, CODE_UNSUPPORTED, "convert it with `.to(torch.complex64)`",
                   "an output cannot be complex128");
        ir_output(t->b, name, tensor_peek(t, x));
        VEC_LAST(t->b->function->outputs).is_complex = is_complex_type(x->dtype);
    }
}

/* Gives the names that the loss sees. */
static Scope *run_model(Tracer *t, const Interface *interface) {
    Function *function = t->b->function;
    Scope *names = new_scope(t, interface->model->consts);
    Arguments arguments = {0};
    VEC_EACH (port, interface->ports) {
        if (port->is_target && function->kind == ENTRY_INFER)
            break;
        VEC_PUSH(t->arena, function->inputs, *port);
        point_at(t, port->span);
        mark_origin(t);
        ScalarType dtype = port->is_complex ? DT_C64 : (ScalarType)port->type.dtype;
        Object x = TENSOR(tensor_of_type(t, ir_input(t->b, function->inputs.count - 1), dtype));
        if (function->kind != ENTRY_INFER)
            scope_set(t, names, port->name, (Variable){SET, x});
        if (!port->is_target)
            VEC_PUSH(
                t->arena, arguments,
                (Argument){interface->inputs->items.count > 1 ? port->name : NULL, x, port->span});
    }
    Object result = call_module(t, interface->model->root, arguments);
    name_outputs(t, interface->model, result, names);
    return names;
}

static void output_scalar(Tracer *t, const char *name, Object x, bool is_loss) {
    const char *what = is_loss ? "the loss" : arena_printf(t->arena, "the metric `%s`", name);
    if (is_tensor(x) && shape_count(x.tensor->shape) != 1)
        reject(t, CODE_SHAPE_MISMATCH, "reduce it, as with `.mean()`",
               "%s must be one number, and has shape %s", what,
               shape_text(t->arena, x.tensor->shape));
    if (!is_tensor(x) && (is_loss || !is_real(x)))
        reject(t, CODE_BAD_VALUE, is_none(x) ? "end it with a `return`" : NULL,
               "%s must be a tensor, not %s", what, describe(t, x));
    if (is_tensor(x) &&
        (is_loss ? !is_float_type(x.tensor->dtype) : is_complex_type(x.tensor->dtype)))
        reject(t, CODE_DTYPE_MISMATCH, NULL, "%s must be a real float, not %s", what,
               scalar_type_name(x.tensor->dtype));
    mark_origin(t);
    if (is_tensor(x))
        x = TENSOR(tensor_reshape(t, x.tensor, SCALAR_SHAPE));
    ir_output(t->b, name, read_operand(t, x, DT_F64, SCALAR_SHAPE));
}

/* Gives a scope with the body's variables. */
static Scope *run_scalar(Tracer *t, const Model *model, const Json *json, const Body *body,
                         const Scope *names) {
    bool is_loss = body == model->description->loss;
    Position before = t->at;
    Frame frame = {body, .scope = names, .self = model->root, .prefix = is_loss ? "loss" : NULL,
                   .result_span = json_span(json)};
    push_frame(t, &frame);
    Object result = run_frame(t);
    point_at(t, frame.result_span);
    output_scalar(t, json->key, result, is_loss);
    Scope *variables = new_scope(t, names);
    for (int i = 0; i < body->names.count; i++)
        if (frame_slot(t, i)->state == SET)
            scope_set(t, variables, body->names.items[i], *frame_slot(t, i));
    t->at = before;
    return variables;
}

typedef struct {
    const Model *model;
    const Json *json;
    const Scope *names;
} Metric;

static void run_metric(Tracer *t, void *pointer) {
    const Metric *metric = pointer;
    expect_kind(t, metric->json, JSON_STRING, "a metric");
    if (!strcmp(metric->json->key, "loss"))
        reject_at(t, metric->json->key_span, CODE_DUPLICATE_KEY, NULL,
                  "a metric cannot be called `loss`: `eval` reports the loss under that name");
    run_scalar(t, metric->model, metric->json, expression_body(t, metric->json), metric->names);
}

static void store_changes(Tracer *t, const Model *model) {
    VEC_EACH (pointer, model->stored) {
        const Stored *stored = *pointer;
        if (stored->entry != t->b->function || stored->kind == GLOBAL_PARAMETER)
            continue;
        point_at(t, stored->settings.span);
        check_replacement(t, stored, TENSOR(stored->current));
        t->b->origin = stored->current->storage->value->origin;
        Value *value = tensor_peek(t, stored->current);
        if (value != stored->loaded)
            ir_store(t->b, stored->global, value);
    }
}

static void trace_entry(Tracer *t, const Interface *interface, EntryKind kind) {
    const Model *model = interface->model;
    const Description *description = model->description;
    start_function(t, program_add_function(t->program, kind, model->size));
    const Scope *names = run_model(t, interface);
    if (kind != ENTRY_INFER && description->has_broken_loss)
        abandon(t);
    if (kind != ENTRY_INFER && description->loss)
        names = run_scalar(t, model, json_get(description->json, "loss"), description->loss, names);
    const Json *metrics =
        kind == ENTRY_EVAL ? optional_member(t, description->json, "metrics", JSON_OBJECT) : NULL;
    JSON_EACH (json, metrics)
        attempt(t, run_metric, &(Metric){model, json, names});
    store_changes(t, model);
}

void trace_entries(Tracer *t, const Model *model) {
    const Description *description = model->description;
    const Json *metrics = json_get(description->json, "metrics");
    Interface interface = read_interface(t, model);
    trace_entry(t, &interface, ENTRY_INFER);
    if (description->loss || (metrics && (metrics->kind != JSON_OBJECT || metrics->items.count)))
        trace_entry(t, &interface, ENTRY_EVAL);
    if (model->size == 0 && t->program->groups.count)
        trace_entry(t, &interface, ENTRY_TRAIN);
}
