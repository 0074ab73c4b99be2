/* Parameters, buffers and state: `tie`, `init` and `dtype`, their globals, and their initial
 * values.
 */
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "frontend/description/description.h"
#include "frontend/tensor/storage.h"

static Member *find_member(Tracer *t, Module *module, const char *path, Module **owner) {
    for (const char *dot; module && (dot = strchr(path, '.')); path = dot + 1) {
        const Member *member =
            table_get(&module->member_table, arena_string(t->arena, path, (size_t)(dot - path)));
        module = member ? member_layer(member) : NULL;
    }
    *owner = module;
    return module ? table_get(&module->member_table, path) : NULL;
}

static bool is_parameter(const Member *member) {
    return member && member->stored && member->stored->kind == GLOBAL_PARAMETER;
}

const char *parameter_help(Tracer *t, const Module *module, const char *name) {
    NearMiss search = {.word = name};
    NamedMembers members = stored_members(t, module);
    Text some = {.arena = t->arena};
    int count = 0;
    VEC_EACH (named, members) {
        if (!is_parameter(named->member))
            continue;
        near_miss_offer(&search, named->name);
        if (++count <= 4)
            text_printf(&some, "%s`%s`", count == 1 ? "the parameters are " : ", ", named->name);
    }
    if (count > 4)
        text_printf(&some, " and %d more", count - 4);
    return suggestion(t, &search, some.data);
}

static _Noreturn void reject_parameter(Tracer *t, Module *module, const char *name, Span span) {
    reject_at(t, span, CODE_UNKNOWN_NAME, parameter_help(t, module, name),
              "`%s` has no parameter `%s`", module->type, clipped(t, name));
}

/* Follows a chain of ties to its end, so that their order does not matter. */
static Stored *tied_original(Tracer *t, Module *module, const Json *ties, const Json *tie) {
    for (int steps = 0; steps < ties->items.count; steps++) {
        expect_kind(t, tie, JSON_STRING, "what a name is tied to");
        spend(t, 1);
        if (json_get(ties, tie->string)) {
            tie = json_get(ties, tie->string);
            continue;
        }
        Module *owner;
        const Member *original = find_member(t, module, tie->string, &owner);
        if (!original || !original->stored)
            reject_parameter(t, module, tie->string, tie->span);
        return original->stored;
    }
    reject_at(t, json_span(tie), CODE_BAD_VALUE, NULL, "`%s` is tied to itself", tie->key);
}

void apply_ties(Tracer *t, Module *module, const Json *ties) {
    JSON_EACH (tie, ties) {
        Stored *stored = tied_original(t, module, ties, tie);
        Module *owner;
        Member *alias = find_member(t, module, tie->key, &owner);
        if (!alias && owner && owner->kind == MODULE_OWN)
            alias = module_member(t, owner,
                                  strrchr(tie->key, '.') ? strrchr(tie->key, '.') + 1 : tie->key);
        else if (!alias || !alias->stored)
            reject_parameter(t, module, tie->key, tie->key_span);
        if (alias->stored && alias->stored->kind != stored->kind)
            reject_at(t, json_span(tie), CODE_BAD_VALUE, "declare both under the same key",
                      "the %s `%s` cannot be tied to the %s `%s`",
                      global_kind_name(alias->stored->kind), tie->key,
                      global_kind_name(stored->kind), tie->string);
        if (alias->stored && !shape_equal(alias->stored->first->shape, stored->first->shape))
            reject_at(t, json_span(tie), CODE_SHAPE_MISMATCH, NULL,
                      "`%s` has shape %s, and cannot be tied to `%s` of shape %s", tie->key,
                      shape_text(t->arena, alias->stored->first->shape), tie->string,
                      shape_text(t->arena, stored->first->shape));
        *alias = (Member){alias->name, .variable.state = SET, .stored = stored, .is_alias = true};
    }
}

bool matches_pattern(Tracer *t, const char *pattern, const char *name) {
    spend(t, 1);
    return fnmatch(pattern, name, FNM_NOESCAPE) == 0;
}

static void set_initial_value(Tracer *t, Module *module, NamedMember named, const Json *pattern) {
    Tensor *first = named.member->stored->first;
    Scope *scope = new_scope(t, module->scope);
    scope_set(t, scope, "shape", (Variable){SET, new_size(t, first->shape)});
    start_random_sites(t, join_path(t, module->path, named.name));
    Object value = evaluate_json(t, pattern, scope);
    if (!is_number(value) &&
        !(is_tensor(value) && broadcasts_to(t, value.tensor->shape, first->shape)))
        reject(t, is_tensor(value) ? CODE_SHAPE_MISMATCH : CODE_BAD_VALUE,
               "`shape` is the shape of the parameter", "`%s` has shape %s, and cannot start as %s",
               named.name, shape_text(t->arena, first->shape), describe(t, value));
    mark_origin(t);
    first = tensor_of_type(t, read_operand(t, value, first->dtype, first->shape), first->dtype);
    first->storage->allocation->is_empty =
        is_tensor(value) && value.tensor->storage->allocation->is_empty;
    named.member->stored->first = first;
}

void apply_init(Tracer *t, Module *module, const Json *init, Table *matched) {
    NamedMembers members = init ? stored_members(t, module) : (NamedMembers){0};
    Table winners = {.arena = t->arena}; /* by parameter, which may have several names */
    JSON_EACH (pattern, init) {
        bool has_match = false;
        VEC_EACH (named, members) {
            if (!is_parameter(named->member) || !matches_pattern(t, pattern->key, named->name))
                continue;
            has_match = true;
            void **winner = table_slot(&winners, &named->member->stored, sizeof(Stored *));
            if (!*winner || strlen(pattern->key) >= strlen(((const Json *)*winner)->key))
                *winner = (void *)pattern;
        }
        if (has_match)
            *table_slot(matched, &pattern, sizeof pattern) = module;
    }
    VEC_EACH (named, members) {
        void **winner = table_slot(&winners, &named->member->stored, sizeof(Stored *));
        const Json *pattern = *winner;
        *winner = NULL;
        if (pattern)
            set_initial_value(t, module, *named, pattern);
    }
}

void convert_module(Tracer *t, Module *module, ScalarType dtype) {
    if (dtype != floating_type(dtype))
        reject(t, CODE_BAD_VALUE, NULL, "a layer's `dtype` must be a float or complex type, not %s",
               scalar_type_name(dtype));
    mark_origin(t);
    NamedMembers members = stored_members(t, module);
    VEC_EACH (named, members) {
        Stored *stored = named->member->stored;
        if (stored->first->dtype == floating_type(stored->first->dtype))
            stored->first = tensor_cast(t, stored->first, dtype);
    }
}

static void name_stored(Tracer *t, Model *model) {
    NamedMembers members = stored_members(t, model->root);
    for (int aliases = 0; aliases < 2; aliases++) {
        VEC_EACH (named, members) {
            Stored *stored = named->member->stored;
            if (named->member->is_alias != aliases)
                continue;
            if (stored->name) {
                VEC_PUSH(t->arena, stored->aliases, named->name);
            } else {
                stored->name = named->name;
                VEC_PUSH(t->arena, model->stored, stored);
            }
        }
    }
}

/* A checkpoint has `mlower.step` beside `NAME.step`, and every file has `__metadata__`. */
static void check_stored_name(Tracer *t, const char *name, Span span) {
    const char *taken = !strcmp(name, "__metadata__")                              ? name
                        : !strcmp(name, "mlower") || !fnmatch("mlower.*", name, 0) ? "mlower"
                                                                                   : NULL;
    if (taken)
        error_at(t, span, CODE_DUPLICATE_KEY, "give it another name",
                 "`%s` cannot be saved: mlower's files use the name `%s` themselves", name, taken);
}

static _Noreturn void reject_size_in(Tracer *t, const Stored *stored, Dim d) {
    const Symbol *size = dim_last_symbol(d);
    const char *help = arena_printf(t->arena,
                                    "declare it with the largest value, %" PRId64
                                    ", and slice it in forward, as in `self.table[:%s]`",
                                    size->high, size->name);
    reject_at(t, stored->settings.span, CODE_SIZE_IN_PARAMETER, help,
              "`%s` is made with the size `%s`, which varies, but one tensor serves all sizes",
              stored->name, size->name);
}

static void add_global(Tracer *t, Stored *stored, int size) {
    const Tensor *first = stored->first;
    Span span = stored->settings.span;
    check_stored_name(t, stored->name, span);
    VEC_EACH (alias, stored->aliases)
        check_stored_name(t, *alias, span);
    if (first->dtype == DT_C128)
        error_at(t, span, CODE_UNSUPPORTED, "convert it with `.to(torch.complex64)`",
                 "`%s` is complex128, which cannot be stored", stored->name);
    if (is_trainable(stored) && first->dtype != floating_type(first->dtype))
        error_at(t, span, CODE_DTYPE_MISMATCH, "make it a float, or declare it under `buffers`",
                 "the parameter `%s` is %s, which has no gradient", stored->name,
                 scalar_type_name(first->dtype));
    if (shape_varies(first->shape))
        reject_size_in(t, stored, shape_count(first->shape));
    Type type = {real_type(first->dtype), stored_shape(first->shape, first->dtype)};
    Global *global = stored->global =
        program_add_global(t->program, stored->name, stored->kind, type, stored->settings.device);
    global->aliases = stored->aliases;
    global->is_complex = is_complex_type(first->dtype);
    global->span = span;
    global->device_span = stored->settings.device_span;
    global->needs_file = stored->kind == GLOBAL_PARAMETER && first->storage->allocation->is_empty;
    global->size = stored->kind == GLOBAL_STATE ? size : 0;
}

static void share_weights(Tracer *t, Model *model, const Model *declared) {
    Table weights = {.arena = t->arena};
    VEC_EACH (stored, declared->stored)
        if ((*stored)->kind != GLOBAL_STATE)
            table_set(&weights, (*stored)->name, *stored);
    VEC_EACH (pointer, model->stored) {
        Stored *stored = *pointer;
        const Stored *shared = table_get(&weights, stored->name);
        if (stored->kind == GLOBAL_STATE)
            continue;
        if (!shared || !shape_equal(shared->first->shape, stored->first->shape) ||
            shared->first->dtype != stored->first->dtype)
            reject_at(t, stored->settings.span, CODE_SHAPE_MISMATCH,
                      "all sizes share the weights; a tensor for each size goes under `state`",
                      "`%s` is not the same at each of `sizes`", stored->name);
        stored->global = shared->global;
    }
}

static void list_layers(Tracer *t, const Module *module, const char *path) {
    spend(t, module->members.count);
    descend(t);
    if (module->kind == MODULE_BUILT_IN)
        VEC_PUSH(t->arena, t->program->layers, path);
    VEC_EACH (member, module->members)
        if (member_layer(*member))
            list_layers(t, member_layer(*member), join_path(t, path, (*member)->name));
    t->at.depth--;
}

void declare_globals(Tracer *t, Model *model, const Model *declared) {
    name_stored(t, model);
    if (model != declared)
        share_weights(t, model, declared);
    else
        list_layers(t, model->root, "");
    VEC_EACH (stored, model->stored)
        if (!(*stored)->global)
            add_global(t, *stored, model->size);
}

/* One of the value's Dims that varies, if it has any. */
static Dim varying_part(const Value *value) {
    if (op_info(value->op)->form == FORM_DIM)
        return value->attr.dim;
    bool is_moved = op_info(value->op)->form == FORM_VIEW && dim_varies(value->attr.view.offset);
    return is_moved ? value->attr.view.offset : shape_count(value->type.shape);
}

static void store_in_entry(Tracer *t, const Model *model, EntryKind kind) {
    Function *function = program_function(t->program, kind, 0);
    bool is_started = false;
    VEC_EACH (pointer, model->stored) {
        const Stored *stored = *pointer;
        if ((stored->kind == GLOBAL_STATE) != (kind == ENTRY_RESET))
            continue;
        if (!is_started)
            start_function(t, function ? function : program_add_function(t->program, kind, 0));
        is_started = true;
        point_at(t, stored->settings.span);
        mark_origin(t);
        int first = t->b->function->values.count;
        ir_store(t->b, stored->global, tensor_peek(t, stored->first));
        for (int id = first; id < t->b->function->values.count; id++)
            if (dim_varies(varying_part(t->b->function->values.items[id])))
                reject_size_in(t, stored, varying_part(t->b->function->values.items[id]));
    }
}

void store_initial_values(Tracer *t, const Model *model) {
    if (model->size == 0) {
        program_add_function(t->program, ENTRY_INIT, 0);
        store_in_entry(t, model, ENTRY_INIT);
    }
    store_in_entry(t, model, ENTRY_RESET);
}
