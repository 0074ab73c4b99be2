/* Attributes, and what is said of a name that is not there. */
#include <string.h>

#include "frontend/evaluator/gradients.h"

/* Where the library keeps the attributes of an object; NULL if it has none. */
static const char *space_of(Object x) {
    switch (x.kind) {
    case OBJ_NAMESPACE: return x.string;
    case OBJ_TENSOR: return "Tensor";
    case OBJ_TUPLE:
    case OBJ_LIST: return "list";
    case OBJ_DICT: return "dict";
    case OBJ_MODULE: return "Module";
    case OBJ_OPTIMIZER: return "Optimizer";
    case OBJ_STRING: return "str";
    default: return NULL;
    }
}

static bool find_field(const Sequence *tuple, const char *name, Object *value) {
    const char *field = tuple->fields;
    for (int i = 0; field && i < tuple->count; i++) {
        size_t length = strcspn(field, " ");
        if (length == strlen(name) && !strncmp(field, name, length)) {
            *value = tuple->items[i];
            return true;
        }
        field += length + (field[length] == ' ');
    }
    return false;
}

static bool find_plain_attribute(Tracer *t, Object x, const char *name, Object *value) {
    if (is_number(x) && !strcmp(name, "real"))
        *value = x.kind == OBJ_COMPLEX ? FLOAT(x.real) : x;
    else if (is_number(x) && !strcmp(name, "imag"))
        *value = is_integer(x) ? INT(0) : FLOAT(imag_part(x));
    else if (x.kind == OBJ_DTYPE && !strcmp(name, "is_floating_point"))
        *value = BOOL(is_float_type(x.dtype));
    else if (x.kind == OBJ_DTYPE && !strcmp(name, "is_complex"))
        *value = BOOL(is_complex_type(x.dtype));
    else if (x.kind == OBJ_DEVICE && !strcmp(name, "type") && !x.beside)
        *value = STRING(device_is_gpu(x.device) ? "cuda" : "cpu");
    else if (x.kind == OBJ_DEVICE)
        reject(t, CODE_UNSUPPORTED, "pass the device on as it is",
               "a device cannot be looked into, since devices are worked out after the statements");
    else
        return x.kind == OBJ_TUPLE && find_field(x.sequence, name, value);
    return true;
}

bool find_attribute(Tracer *t, Object owner, const char *name, Object *value) {
    require_settled(t, owner);
    if (owner.kind == OBJ_MODULE ? find_module_attribute(t, owner.module, name, value)
                                 : find_plain_attribute(t, owner, name, value))
        return true;
    const Object *found = NULL;
    if (owner.kind == OBJ_MODULE)
        found = owner.module->methods ? table_get(owner.module->methods, name)
                                      : class_member(owner.module->class, name);
    if (!found && space_of(owner))
        found = library_find(t, space_of(owner), name);
    if (!found)
        return false;
    *value = *found;
    if (found->kind != OBJ_FUNCTION || owner.kind == OBJ_NAMESPACE)
        return true;
    Callable method = {found->callable->overloads, true, owner};
    if (method.overloads->is_property)
        *value =
            call_overloads(t, method.overloads, (Arguments){&(Argument){.value = owner}, 1, 1});
    else
        value->callable = arena_copy(t->arena, &method, sizeof method);
    return true;
}

void abandon_if_reported(Tracer *t, const char *space, const char *name) {
    const char *key = arena_printf(t->arena, "%s.%s", space, name);
    if (table_get(&t->unknown_names, key))
        abandon(t);
    table_set(&t->unknown_names, key, t);
}

static const char *help_for_missing(const char *name) {
    if (strstr(name, "half") || strstr(name, "float16") || strstr(name, "autocast") ||
        !strcmp(name, "amp"))
        return "keep float32 in the description, and build with `--precision bf16`";
    if (!strcmp(name, "print"))
        return "`mlower explain` lists the shape of every variable";
    return "`mlower ops` lists what there is";
}

static _Noreturn void reject_unknown_attribute(Tracer *t, Object owner, const char *name) {
    const char *space = space_of(owner);
    bool is_namespace = owner.kind == OBJ_NAMESPACE;
    abandon_if_reported(t,
                        owner.kind == OBJ_MODULE ? owner.module->type
                        : space                  ? space
                                                 : "",
                        name);
    if (space && is_real_name(space, name))
        reject(t, CODE_UNSUPPORTED, help_for_missing(name), "mlower does not have `%s.%s`", space,
               name);
    NearMiss search = {.word = name};
    if (owner.kind == OBJ_MODULE) {
        VEC_EACH (member, owner.module->members)
            near_miss_offer(&search, (*member)->name);
        VEC_EACH (method, owner.module->method_names)
            near_miss_offer(&search, *method);
        near_miss_offer(&search, "training");
    }
    if (space)
        library_offer(t, space, &search);
    const char *otherwise = NULL;
    if (owner.kind == OBJ_TUPLE && owner.sequence->fields)
        otherwise = arena_printf(t->arena, "its fields are: %s", owner.sequence->fields);
    else if (is_sequence(owner) && library_find(t, "Tensor", name))
        otherwise = "take a tensor out of it, or join them with `torch.stack`";
    else if (owner.kind == OBJ_FUNCTION)
        otherwise = "call it first, with `()`";
    reject(t, CODE_UNKNOWN_NAME, suggestion(t, &search, otherwise), "%s has no `%s`",
           is_namespace || owner.kind == OBJ_MODULE ? describe(t, owner) : kind_name(owner),
           clipped(t, name));
}

Object get_attribute(Tracer *t, Object owner, const char *name) {
    Object value;
    if (!find_attribute(t, owner, name, &value))
        reject_unknown_attribute(t, owner, name);
    return value;
}

void set_attribute(Tracer *t, Object owner, const char *name, Object value) {
    if (owner.kind == OBJ_MODULE) {
        set_module_attribute(t, owner.module, name, value);
    } else if (is_tensor(owner) && (!strcmp(name, "real") || !strcmp(name, "imag"))) {
        set_subscript(t, get_attribute(t, owner, name), (Object){.kind = OBJ_ELLIPSIS}, value);
    } else if (!is_tensor(owner) || !set_gradient_attribute(t, owner.tensor, name, value)) {
        bool is_data = is_tensor(owner) && !strcmp(name, "data");
        reject(t, CODE_UNSUPPORTED, is_data ? "write `.data.copy_(...)`" : NULL,
               "the `%s` of %s cannot be set", clipped(t, name), kind_name(owner));
    }
}

static const char *help_for_variable(Tracer *t, const char *name, const NearMiss *search) {
    const Frame *frame = t->at.frame;
    const Statement *only = frame->prefix ? NULL : frame->body->statements.items[0];
    if (frame->self && table_get(&frame->self->member_table, name))
        return arena_printf(t->arena, "write `self.%s`", name);
    if (!strcmp(name, "np") || !strcmp(name, "numpy"))
        return "use `math` on numbers, and `torch` on tensors";
    if (!strcmp(name, "null"))
        return "in an expression, write `None`";
    if (!strcmp(name, "true") || !strcmp(name, "false"))
        return "in an expression, write `True` and `False`";
    if (!search->best && only && only->value->kind == NODE_NAME)
        return arena_printf(t->arena, "add it to `consts`; or for a string, write \"'%s'\"", name);
    return suggestion(t, search, NULL);
}

void reject_unknown_variable(Tracer *t, const char *name) {
    const Frame *frame = t->at.frame;
    abandon_if_reported(t, "", name);
    if (is_real_name("python", name))
        reject(t, CODE_UNSUPPORTED, help_for_missing(name), "mlower does not have `%s`", name);
    NearMiss search = {.word = name};
    for (int i = 0; i < frame->body->names.count; i++)
        if (frame_slot(t, i)->state != UNSET)
            near_miss_offer(&search, frame->body->names.items[i]);
    for (const Scope *scope = frame->scope; scope; scope = scope->outer)
        VEC_EACH (known, scope->names)
            near_miss_offer(&search, *known);
    if (frame->self)
        near_miss_offer(&search, "self");
    library_offer(t, "python", &search);
    reject(t, CODE_UNKNOWN_NAME, help_for_variable(t, name, &search), "`%s` is not defined", name);
}
