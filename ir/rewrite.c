#include "ir/rewrite.h"

#include "ir/fields.h"

void renumber_values(Function *function) {
    for (int i = 0; i < function->values.count; i++)
        function->values.items[i]->id = i;
    function->id_limit = function->values.count;
}

/* `replacements` is by old id; a binding whose value has none is dropped. */
static void replace_bindings(Function *function, Value *const *replacements, int id_limit) {
    int kept = 0;
    for (int i = 0; i < function->bindings.count; i++) {
        Binding binding = function->bindings.items[i];
        if (binding.value->id < id_limit)
            binding.value = replacements[binding.value->id];
        if (binding.value)
            function->bindings.items[kept++] = binding;
    }
    function->bindings.count = kept;
}

void rewrite_function(Function *function, RewriteRule rule, void *state) {
    Arena *arena = function->program->ctx->arena;
    Values old = function->values;
    int id_limit = function->id_limit;
    Value **replacements = NEW_ARRAY(arena, Value *, id_limit);
    function->values = (Values){NEW_ARRAY(arena, Value *, old.count), 0, old.count};
    VEC_EACH (item, old) {
        Value *value = *item;
        for (int i = 0; i < value->arg_count; i++)
            value->args[i] = replacements[value->args[i]->id];
        Builder b = builder_like(function, value);
        replacements[value->id] = rule(&b, value, state);
        if (replacements[value->id] == value)
            VEC_PUSH(arena, function->values, value);
    }
    replace_bindings(function, replacements, id_limit);
    renumber_values(function);
}

void remove_dead_values(Function *function) {
    Value **live = NEW_ARRAY(function->program->ctx->arena, Value *, function->id_limit);
    Values *values = &function->values;
    for (int i = values->count - 1; i >= 0; i--) {
        Value *value = values->items[i];
        if (value_is_sink(value))
            live[value->id] = value;
        for (int j = 0; live[value->id] && j < value->arg_count; j++)
            live[value->args[j]->id] = value->args[j];
    }
    int kept = 0;
    for (int i = 0; i < values->count; i++)
        if (live[values->items[i]->id])
            values->items[kept++] = values->items[i];
    values->count = kept;
    replace_bindings(function, live, function->id_limit);
    renumber_values(function);
}

Function *clone_function(const Function *function, EntryKind kind) {
    Arena *arena = function->program->ctx->arena;
    Function *clone = program_add_function(function->program, kind, function->size);
    clone->ranges = function->ranges;
    clone->gauges = function->gauges;
    clone->data_size_count = function->data_size_count;
    VEC_EACH (port, function->inputs)
        VEC_PUSH(arena, clone->inputs, *port);
    VEC_EACH (port, function->outputs)
        VEC_PUSH(arena, clone->outputs, *port);
    VEC_EACH (binding, function->bindings)
        VEC_PUSH(arena, clone->bindings, *binding);
    VEC_EACH (check, function->size_checks)
        VEC_PUSH(arena, clone->size_checks, *check);
    Value **copies = NEW_ARRAY(arena, Value *, function->id_limit);
    VEC_EACH (item, function->values) {
        Value *copy = copies[(*item)->id] = arena_copy(arena, *item, sizeof **item);
        copy->args = NEW_ARRAY(arena, Value *, copy->arg_count);
        for (int i = 0; i < copy->arg_count; i++)
            copy->args[i] = copies[(*item)->args[i]->id];
        VEC_PUSH(arena, clone->values, copy);
    }
    replace_bindings(clone, copies, function->id_limit);
    renumber_values(clone);
    return clone;
}

void write_value_key(Text *key, const Value *value) {
    Shape shape = value->type.shape;
    AttributeForm form = op_info(value->op)->form;
    int head[] = {value->op, value->type.dtype, value->device, shape.rank};
    Dim guard = guard_condition(value->guard);
    key->length = 0;
    text_append_bytes(key, head, sizeof head);
    text_append_bytes(key, &guard, sizeof guard);
    text_append_bytes(key, shape.dims, sizeof *shape.dims * (size_t)shape.rank);
    text_append_bytes(key, value->args, sizeof *value->args * (size_t)value->arg_count);
    if (form == FORM_DATA)
        text_append_bytes(key, value->attr.data, (size_t)type_bytes(value->type));
    else if (form == FORM_SCALAR)
        text_append_bytes(key, &value->attr.scalar, sizeof value->attr.scalar);
    else if (form == FORM_GLOBAL)
        text_append_bytes(key, &value->attr.global, sizeof value->attr.global);
    else if (form == FORM_PORT)
        text_append_bytes(key, &value->attr.port, sizeof value->attr.port);
    for (const Field *field = attribute_fields(form); field->key; field++)
        text_append_bytes(key, (const char *)&value->attr + field->offset, field->bytes);
}
