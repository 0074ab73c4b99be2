/* Modules as statements meet them: their attributes, their calls, and the rows of `nn`. */
#include "frontend/evaluator/module.h"
#include "frontend/evaluator/iterator.h"

#include <string.h>

#include "frontend/evaluator/gradients.h"
#include "frontend/tensor/storage.h"

const char *join_path(Tracer *t, const char *path, const char *name) {
    return *path ? arena_printf(t->arena, "%s.%s", path, name) : name;
}

const char *module_name(const Module *module) {
    return module->path && *module->path ? module->path : module->type;
}

Module *new_module(Tracer *t, const char *type) {
    Module *module = NEW(t->arena, Module);
    *module = (Module){
        .type = type, .member_table.arena = t->arena, .missing_attributes.arena = t->arena};
    if (t->at.settings) {
        module->span = t->at.settings->span;
        module->stays_in_eval = t->at.settings->stays_in_eval;
    }
    return module;
}

Module *new_module_list(Tracer *t, bool is_sequential) {
    Module *list = new_module(t, is_sequential ? "Sequential" : "ModuleList");
    list->kind = is_sequential ? MODULE_SEQUENTIAL : MODULE_LIST;
    return list;
}

Member *module_member(Tracer *t, Module *module, const char *name) {
    Member *member = table_get(&module->member_table, name);
    if (!member || member->is_argument) {
        member = NEW(t->arena, Member);
        member->name = name;
        table_set(&module->member_table, name, member);
        VEC_PUSH(t->arena, module->members, member);
    }
    return member;
}

void add_argument(Tracer *t, Module *module, const char *name, Variable value) {
    Member *member = module_member(t, module, name);
    member->variable = value;
    member->is_argument = true;
}

void module_append(Tracer *t, Module *list, Object layer) {
    const char *name = arena_printf(t->arena, "%d", list->members.count);
    module_member(t, list, name)->variable = (Variable){SET, layer};
}

void make_stored(Tracer *t, Member *member, GlobalKind kind, const Tensor *first) {
    Stored *stored = NEW(t->arena, Stored);
    *stored = (Stored){.kind = kind, .settings = *t->at.settings, .first = tensor_copy(t, first)};
    stored->first->storage->allocation->is_empty = first->storage->allocation->is_empty;
    *member = (Member){.name = member->name, .variable.state = SET, .stored = stored};
}

Module *member_layer(const Member *member) {
    Object value = member->variable.value;
    return value.kind == OBJ_MODULE && !member->entry && !member->is_argument ? value.module : NULL;
}

static void collect_stored(Tracer *t, const Module *module, const char *path, NamedMembers *found) {
    spend(t, module->members.count);
    descend(t);
    VEC_EACH (member, module->members)
        if ((*member)->stored)
            VEC_PUSH(t->arena, *found, (NamedMember){join_path(t, path, (*member)->name), *member});
    VEC_EACH (member, module->members)
        if (member_layer(*member))
            collect_stored(t, member_layer(*member), join_path(t, path, (*member)->name), found);
    t->at.depth--;
}

NamedMembers stored_members(Tracer *t, const Module *module) {
    NamedMembers found = {0};
    collect_stored(t, module, "", &found);
    return found;
}

NamedMembers distinct_members(Tracer *t, const Module *module, bool wants_parameters) {
    NamedMembers members = stored_members(t, module), distinct = {0};
    Table listed = {.arena = t->arena};
    VEC_EACH (named, members) {
        Stored *stored = named->member->stored;
        void **seen = table_slot(&listed, &stored, sizeof stored);
        if (!*seen && (stored->kind == GLOBAL_PARAMETER) == wants_parameters)
            VEC_PUSH(t->arena, distinct, *named);
        *seen = stored;
    }
    return distinct;
}

Tensor *stored_tensor(Tracer *t, Stored *stored) {
    if (in_setup(t))
        return stored->first;
    if (stored->entry != t->b->function) {
        stored->entry = t->b->function;
        stored->current = tensor_load(t, stored);
        stored->loaded = stored->current->storage->allocation->latest;
        stored->is_read = stored->is_set_first = false;
    }
    return stored->current;
}

static bool is_visible(const Tracer *t, const Member *member) {
    return member && member->variable.state != UNSET &&
           (!member->entry || member->entry == t->b->function);
}

bool find_module_attribute(Tracer *t, Module *module, const char *name, Object *value) {
    const Member *member = table_get(&module->member_table, name);
    if (is_visible(t, member)) {
        if (member->variable.state == FAILED)
            abandon(t);
        *value = member->stored ? TENSOR(stored_tensor(t, member->stored)) : member->variable.value;
        return true;
    }
    if (module->is_broken)
        abandon(t);
    if (strcmp(name, "training") != 0)
        return false;
    /* As in PyTorch, `eval()` does not reach a layer that a statement made. */
    bool trains = t->b->function->kind == ENTRY_TRAIN || t->ctx->options.infers_in_training;
    *value = BOOL(!module->path || (trains && !module->stays_in_eval));
    return true;
}

static _Noreturn void reject_lasting_attribute(Tracer *t, const Module *module, const char *name) {
    t->at.subject = NULL;
    reject(t, CODE_UNSUPPORTED, "declare it under `state` or `buffers`, with its initial value",
           "`%s` is asked for before it is set, so it would have to last from one call to the next",
           join_path(t, module_name(module), clipped(t, name)));
}

void note_missing_attribute(Tracer *t, Module *module, const char *name) {
    if (!module->path || module->is_under_construction)
        return;
    const Member *member = table_get(&module->member_table, name);
    if (member && member->entry)
        reject_lasting_attribute(t, module, name);
    table_set(&module->missing_attributes, name, module);
}

void check_replacement(Tracer *t, const Stored *stored, Object x) {
    const Tensor *first = stored->first;
    if (is_tensor(x) && shape_equal(x.tensor->shape, first->shape) &&
        x.tensor->dtype == first->dtype)
        return;
    Code code = !is_tensor(x)                     ? CODE_BAD_VALUE
                : x.tensor->dtype == first->dtype ? CODE_SHAPE_MISMATCH
                                                  : CODE_DTYPE_MISMATCH;
    Diagnostic *error =
        error_at(t, t->at.focus, code,
                 "what outlives a call keeps its shape and type: declare it at full size",
                 "`%s` is %s, and cannot become %s", stored->name,
                 describe(t, TENSOR(stored->first)), describe(t, x));
    add_note(t->ctx, error, stored->settings.span, "`%s` is declared here", stored->name);
    abandon(t);
}

static void replace_stored(Tracer *t, Stored *stored, Object value) {
    if (stored->kind == GLOBAL_PARAMETER)
        reject_parameter_write(t, stored);
    if (t->at.first_writable)
        reject(t, CODE_UNSUPPORTED, NULL, "`backward` cannot change `%s`", stored->name);
    check_changed_once(t, stored);
    check_replacement(t, stored, value);
    if (is_guarded(t->b->guard)) {
        Guard guard = exchange_guard(t, NO_GUARD);
        value.tensor = tensor_merge(t, guard.condition, value.tensor, stored_tensor(t, stored));
        t->b->guard = guard;
    }
    stored->entry = t->b->function;
    stored->current = value.tensor;
}

void set_module_attribute(Tracer *t, Module *module, const char *name, Object value) {
    Member *member = table_get(&module->member_table, name);
    if (module->is_under_construction) {
        const Allocation *allocation = is_tensor(value) ? value.tensor->storage->allocation : NULL;
        member = module_member(t, module, name);
        if (allocation && allocation->is_declared)
            make_stored(t, member, allocation->declared_kind, value.tensor);
        else
            *member = (Member){.name = name, .variable = {SET, value}};
    } else if (member && member->variable.state == FAILED) {
        abandon(t);
    } else if (member && member->stored) {
        replace_stored(t, member->stored, value);
    } else if ((member && !member->entry) || !strcmp(name, "training") ||
               is_module_list(MODULE_OBJECT(module))) {
        reject(t, CODE_UNSUPPORTED, "what changes from step to step is a tensor under `state`",
               "forward cannot change `%s`", join_path(t, module_name(module), clipped(t, name)));
    } else if (table_get(&module->missing_attributes, name)) {
        reject_lasting_attribute(t, module, name);
    } else {
        require_guard(t, NO_GUARD, "whether this attribute is set");
        member = module_member(t, module, name);
        *member = (Member){.name = name, .variable = {SET, value}, .entry = t->b->function};
    }
}

const Object *class_member(const Class *class, const char *name) {
    const Object *member = NULL;
    for (; class && !member; class = class->base)
        member = table_get(&class->members, name);
    return member;
}

const Body *class_method_body(const Class *class, const char *name) {
    const Object *method = class_member(class, name);
    return method ? method->callable->overloads->overloads.items[0]->body : NULL;
}

Module *construct(Tracer *t, const Class *class, Arguments arguments) {
    Module *module = new_module(t, class->name);
    module->kind = MODULE_BUILT_IN;
    module->class = class;
    Frame frame = {.body = class_method_body(class, "__init__")};
    if (!frame.body && arguments.count)
        fail(t, CODE_BAD_ARGUMENT, "takes no arguments");
    if (!frame.body)
        return module;
    Position before = t->at;
    mark_origin(t);
    push_frame(t, &frame);
    bind_arguments(t, with_receiver(t, MODULE_OBJECT(module), arguments));
    for (int i = 1; i < frame.body->parameters.count; i++)
        add_argument(t, module, frame.body->parameters.items[i].name,
                     (Variable){SET, arg_at(t, i)});
    module->is_under_construction = true;
    run_frame(t);
    module->is_under_construction = false;
    t->at = before;
    return module;
}

static Object run_sequence(Tracer *t, const Module *module, Arguments arguments) {
    if (arguments.count != 1)
        reject(t, CODE_BAD_ARGUMENT, NULL, "`%s` takes one argument, not %d", module_name(module),
               arguments.count);
    Object value = arguments.items[0].value;
    descend(t);
    VEC_EACH (member, module->members)
        value = call_object(t, (*member)->variable.value, positional(t, 1, &value));
    return value;
}

/* Runs the forward or a method of a description's own module. Put `t->at` back afterwards. */
static Object run_own(Tracer *t, Module *module, const Body *body, const char *name,
                      Arguments arguments) {
    t->at.layer = NULL;
    mark_origin(t);
    Frame frame = {
        .body = body,
        .scope = module->scope,
        .self = module,
        .path = module->path,
        .prefix = join_path(t, module->path, name),
    };
    const Origin *caller = t->at.frame ? t->b->origin : NULL;
    push_frame(t, &frame);
    bind_arguments(t, arguments);
    frame.caller = caller;
    t->at.subject = NULL;
    t->at.declaration = (Span){0};
    if (body != module->forward)
        return run_frame(t);
    Object result = module->backward ? run_with_own_gradient(t) : run_frame(t);
    module->result_span = frame.result_span;
    return result;
}

Object call_method(Tracer *t, Module *module, const Definition *method, Arguments arguments) {
    if (module->is_broken)
        abandon(t);
    Position before = t->at;
    t->at.subject = join_path(t, module_name(module), method->name);
    Object result = run_own(t, module, method->body, method->name, arguments);
    t->at = before;
    return result;
}

static void bind_tensors(Tracer *t, const char *name, Object value) {
    descend(t);
    if (is_tensor(value))
        bind_tensor(t, name, value.tensor);
    for (int i = 0; is_sequence(value) && i < value.sequence->count; i++)
        bind_tensors(t, arena_printf(t->arena, "%s.%d", name, i), value.sequence->items[i]);
    t->at.depth--;
}

/* A layer's result has a name, `blocks.0()`, only for a `--watch` that asks for such names. */
static void bind_result(Tracer *t, const Module *module, Object result) {
    bool is_asked_for = false;
    VEC_EACH (pattern, t->ctx->options.watched)
        is_asked_for |= strstr(*pattern, "()") != NULL;
    if (is_asked_for && module->path && *module->path)
        bind_tensors(t, arena_printf(t->arena, "%s()", module->path), result);
}

Object call_module(Tracer *t, Module *module, Arguments arguments) {
    if (module->is_broken)
        abandon(t);
    Position before = t->at;
    const Object *built_in = class_member(module->class, "forward");
    if (!t->at.frame)
        point_at(t, module->span);
    if (module->kind != MODULE_SEQUENTIAL && !t->at.subject) {
        t->at.subject = module_name(module);
        t->at.declaration = t->at.frame ? module->span : (Span){0};
    }
    if (built_in && module->path && *module->path)
        t->at.layer = module->path;
    Object result;
    if (module->kind == MODULE_SEQUENTIAL)
        result = run_sequence(t, module, arguments);
    else if (built_in)
        result = call_object(t, *built_in, with_receiver(t, MODULE_OBJECT(module), arguments));
    else if (module->forward)
        result = run_own(t, module, module->forward, "forward", arguments);
    else if (module->kind == MODULE_LIST)
        fail_with_help(t, CODE_BAD_VALUE, "call its items in a loop, or make it a `Sequential`",
                       "is a list of layers, and cannot be called");
    else
        fail(t, CODE_MISSING_KEY, "cannot be called: the module `%s` has no `forward`",
             module->type);
    t->at = before;
    bind_result(t, module, result);
    return result;
}

static Object declare(Tracer *t) {
    if (!t->at.settings && !in_setup(t))
        fail_with_help(t, CODE_PARAMETER_IN_FORWARD,
                       "declare it under the module's `parameters` or `layers`, and use it through "
                       "`self`",
                       "makes a new %s at every call, which would never be trained or saved",
                       global_kind_name(row_data(t)));
    if (!t->at.settings)
        fail_with_help(t, CODE_UNSUPPORTED,
                       "declare it under the module's `parameters` or `layers`",
                       "makes a %s that belongs to no module", global_kind_name(row_data(t)));
    if (has_arg(t, "requires_grad") && !bool_arg(t, "requires_grad"))
        fail_with_help(t, CODE_UNSUPPORTED, "give its layer `\"requires_grad\": false`",
                       "cannot freeze one parameter");
    const Tensor *data = tensor_arg(t, "data");
    Tensor *x = tensor_copy(t, data);
    Allocation *allocation = x->storage->allocation;
    allocation->is_empty = data->storage->allocation->is_empty;
    allocation->is_declared = true;
    allocation->declared_kind = row_data(t);
    return TENSOR(x);
}

static Object layer_list(Tracer *t) {
    Module *list = new_module_list(t, row_data(t));
    const Sequence *layers = list_of(t, arg_at(t, 0)).sequence;
    VEC_EACH (layer, *layers) {
        if (layer->kind != OBJ_MODULE)
            fail(t, CODE_BAD_ARGUMENT, "takes layers, not %s", describe(t, *layer));
        module_append(t, list, *layer);
    }
    return MODULE_OBJECT(list);
}

enum { WANTS_BUFFERS = 1, WANTS_NAMES = 2 };

static Object stored_tensors(Tracer *t) {
    NamedMembers members =
        distinct_members(t, arg(t, "self").module, !(row_data(t) & WANTS_BUFFERS));
    Object list = new_list(t, 0, NULL);
    VEC_EACH (named, members) {
        Object item = TENSOR(stored_tensor(t, named->member->stored));
        if (row_data(t) & WANTS_NAMES)
            item = new_tuple(t, OBJECTS(STRING(named->name), item));
        sequence_append(t, list.sequence, item);
    }
    return iterator_over(t, list);
}

static Object forward(Tracer *t) {
    const Sequence *inputs = sequence_arg(t, "inputs");
    Module *module = arg(t, "self").module;
    t->at.subject = NULL;
    return call_module(t, module, positional(t, inputs->count, inputs->items));
}

const Operation module_operations[] = {
    {"Parameter(data: Tensor, requires_grad: bool = True)", NN, declare, GLOBAL_PARAMETER},
    {"Buffer(data: Tensor)", NN, declare, GLOBAL_BUFFER},
    {"ModuleList(modules=())", NN, layer_list, false},
    {"Sequential(*layers)", NN, layer_list, true},
    {"parameters(self)", MODULE, stored_tensors, 0},
    {"named_parameters(self)", MODULE, stored_tensors, WANTS_NAMES},
    {"buffers(self)", MODULE, stored_tensors, WANTS_BUFFERS},
    {"named_buffers(self)", MODULE, stored_tensors, WANTS_BUFFERS | WANTS_NAMES},
    {"forward(self, *inputs)", MODULE, forward, 0},
    {0},
};
