/* The inputs and the outputs of entry points. */
#include <string.h>

#include "frontend/description/description.h"
#include "frontend/evaluator/iterator.h"
#include "frontend/tensor/storage.h"

static Shape read_shape(Tracer *t, const Json *json, const Scope *consts) {
    Object dims = evaluate_json(t, json, consts);
    if (!is_sequence(dims))
        reject(t, CODE_BAD_VALUE, NULL, "`shape` must be a list of ints, not %s",
               describe(t, dims));
    Shape shape = SCALAR_SHAPE;
    VEC_EACH (dim, *dims.sequence) {
        if (json->kind == JSON_ARRAY)
            point_at(t, json->items.items[shape.rank]->span);
        if (!is_whole(*dim) || is_condition(*dim) || dim_min(dim_of_object(*dim)) < 1)
            reject(t, CODE_BAD_VALUE,
                   dim->kind == OBJ_FLOAT
                       ? "`1.0` is a float, and so is the result of `/`: use `//` or `int()`"
                       : "for a size that varies, write a const, and give it a range from 1 or "
                         "more under `sizes`",
                   "a size must be an int of 1 or more, not %s", describe(t, *dim));
        shape.dims[shape.rank++] = dim_of_object(*dim);
        check_shape(t, shape);
    }
    return shape;
}

static bool holds_varying(Object list) {
    for (int i = 0; is_sequence(list) && i < list.sequence->count; i++)
        if (is_varying(list.sequence->items[i]))
            return true;
    return false;
}

static void read_range(Tracer *t, const Json *json, const Model *model, Port *port) {
    Object range = evaluate_json(t, json, model->consts);
    if (holds_varying(range))
        range = evaluate_json(t, json, model->usual_consts);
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

typedef struct {
    Interface *interface;
    const Json *json;
    bool is_target;
} PortReader;

static void read_port(Tracer *t, void *pointer) {
    const PortReader *reader = pointer;
    Interface *interface = reader->interface;
    const Json *json = reader->json;
    const Scope *consts = interface->model->consts;
    const char *what = reader->is_target ? "a target" : "an input";
    if (!check_keys(t, json, "shape dtype device range", what))
        abandon(t);
    const Json *dtype_json = json_get(json, "dtype"), *device = json_get(json, "device");
    ScalarType dtype = dtype_json ? read_dtype(t, dtype_json) : DT_F32;
    Shape shape = read_shape(t, required_member(t, json, "shape", what), consts);
    Port port = {
        .name = json->key,
        .type = {real_type(dtype), stored_shape(shape, dtype)},
        .is_complex = is_complex_type(dtype),
        .is_target = reader->is_target,
        .span = json->key_span,
    };
    apply_probe_rows(interface->model, &port);
    if (device) {
        port.pin = read_device(t, device, consts);
        port.pin_span = json_span(device);
    }
    if (json_get(json, "range"))
        read_range(t, json_get(json, "range"), interface->model, &port);
    if (reader->is_target && json_get(interface->inputs, json->key))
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

static bool read_ports(Tracer *t, Interface *interface, const Json *ports, bool are_targets) {
    bool is_whole = true;
    JSON_EACH (port, ports)
        is_whole &= attempt(t, read_port, &(PortReader){interface, port, are_targets});
    return is_whole;
}

Interface read_interface(Tracer *t, const Model *model) {
    const Json *json = model->description->json;
    const Json *targets = optional_member(t, json, "targets", JSON_OBJECT);
    Interface interface = {model, .inputs = optional_member(t, json, "inputs", JSON_OBJECT)};
    bool is_whole = read_ports(t, &interface, interface.inputs, false);
    if (!read_ports(t, &interface, targets, true) || !is_whole || !model->root)
        abandon(t);
    order_inputs(t, &interface);
    return interface;
}

Interface read_entry_interface(Tracer *t, const Model *model, const Json *entry) {
    Interface interface = {model, .inputs = optional_member(t, entry, "inputs", JSON_OBJECT),
                           .entry = entry};
    if (!read_ports(t, &interface, interface.inputs, false))
        abandon(t);
    return interface;
}

Object add_input(Tracer *t, const Port *port) {
    Function *function = t->b->function;
    VEC_PUSH(t->arena, function->inputs, *port);
    point_at(t, port->span);
    mark_origin(t);
    ScalarType dtype = port->is_complex ? DT_C64 : (ScalarType)port->type.dtype;
    return TENSOR(tensor_of_type(t, ir_input(t->b, function->inputs.count - 1), dtype));
}

Scope *add_inputs(Tracer *t, const Interface *interface) {
    Scope *names = new_scope(t, interface->model->consts);
    VEC_EACH (port, interface->ports)
        scope_set(t, names, port->name, (Variable){SET, add_input(t, port)});
    return names;
}

static void flatten_result(Tracer *t, Object result, Sequence *tensors, const char *what) {
    descend(t);
    result = listed(t, result);
    if (is_tensor(result))
        sequence_append(t, tensors, result);
    else if (!is_sequence(result))
        reject(t, CODE_BAD_VALUE, is_none(result) ? "end it with a `return`" : NULL,
               "%s must return tensors, not %s", what, describe(t, result));
    for (int i = 0; is_sequence(result) && i < result.sequence->count; i++)
        flatten_result(t, result.sequence->items[i], tensors, what);
    t->at.depth--;
}

void name_outputs(Tracer *t, const Model *model, const Json *outputs, Object result, Scope *names,
                  const char *what) {
    Span span = t->at.span;
    Sequence *tensors = new_list(t, 0, NULL).sequence;
    flatten_result(t, result, tensors, what);
    int count = outputs ? outputs->items.count : 1;
    if (tensors->count != count || count == 0)
        reject(t, CODE_BAD_VALUE, "list a name for each under `outputs`",
               "%s returns %d tensor%s, and `outputs` has %d name%s", what, tensors->count,
               tensors->count == 1 ? "" : "s", count, count == 1 ? "" : "s");
    mark_origin(t);
    for (int i = 0; i < count; i++) {
        const char *name = outputs ? outputs->items.items[i]->string : "output";
        const Tensor *x = tensors->items[i].tensor;
        if (table_get(&names->variables, name))
            reject_at(t, outputs ? outputs->items.items[i]->span : span, CODE_DUPLICATE_KEY, NULL,
                      "the output `%s` has the name of another output, an input or a target",
                      clipped(t, name));
        if (!strcmp(name, "__metadata__"))
            reject_at(t, outputs ? outputs->items.items[i]->span : span, CODE_DUPLICATE_KEY,
                      "give it another name", "safetensors files use the name `%s` themselves",
                      name);
        scope_set(t, names, name, (Variable){SET, tensors->items[i]});
        if (t->b->function->kind != ENTRY_INFER && !model->probe_rows)
            continue;
        if (x->dtype == DT_C128)
            reject(t, CODE_UNSUPPORTED, "convert it with `.to(torch.complex64)`",
                   "an output cannot be complex128");
        ir_output(t->b, name, tensor_peek(t, x));
        VEC_LAST(t->b->function->outputs).is_complex = is_complex_type(x->dtype);
    }
}

void output_scalar(Tracer *t, const char *name, Object x, const char *what) {
    bool is_loss = !strcmp(name, "loss");
    if (is_tensor(x) && !dim_equal(shape_count(x.tensor->shape), 1))
        reject(t, CODE_SHAPE_MISMATCH, "reduce it, as with `.mean()`",
               "%s must be one number, and has shape %s", what,
               shape_text(t->arena, x.tensor->shape));
    if (!is_tensor(x) && (is_loss || !(is_real(x) || is_varying(x))))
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
