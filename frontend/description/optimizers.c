/* Reads `optimizers`: each group's settings, its parameters, and its learning rate. */
#include <stdlib.h>
#include <string.h>

#include "frontend/description/description.h"

enum { MAX_NAMED_PARAMETERS = 3 };

typedef struct {
    const Json *optimizer;
    const Json *own; /* an item of `groups`; the optimizer itself if it has none */
    int optimizer_index;
} Group;

typedef VEC(Stored *) Parameters;

typedef struct {
    const char *name;
    Stored *stored;
} NamedParameter;

typedef struct {
    Model *model;
    VEC(Group) groups; /* beside the program's */
    const Json *json;  /* the optimizer that is being read */
    int index;
    VEC(NamedParameter) names; /* each of each parameter's, sorted */
    const Json **marks;     /* by global: what puts it in the group that is being filled, or NULL */
    Parameters marked;      /* those that have had a mark for that group */
    const Json **chosen_by; /* by global: the pattern that put it in its latest group */
    int *latest_group;      /* by global, where it has one */
} Reader;

static const Json *group_key(Group group, const char *key) {
    const Json *own = json_get(group.own, key);
    return own ? own : json_get(group.optimizer, key);
}

static OptimizerKind read_kind(Tracer *t, const Json *optimizer) {
    const Json *type = required_member(t, optimizer, "type", "an optimizer");
    expect_kind(t, type, JSON_STRING, "`type`");
    NearMiss search = {.word = type->string};
    for (OptimizerKind kind = 0; kind < OPTIMIZER_COUNT; kind++) {
        if (!strcmp(type->string, optimizer_name(kind)))
            return kind;
        near_miss_offer(&search, optimizer_name(kind));
    }
    static const char all[] =
        "the types are SGD, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop, Adagrad and Adadelta";
    bool is_real = is_real_name("torch.optim", type->string);
    reject_at(t, type->span, is_real ? CODE_UNSUPPORTED : CODE_UNKNOWN_NAME,
              is_real ? all : suggestion(t, &search, all), "mlower has no optimizer `%s`",
              clipped(t, type->string));
}

static const char *known_keys(Tracer *t, OptimizerKind kind, const char *extra) {
    Text keys = {.arena = t->arena};
    double unused;
    for (Hyper hyper = 0; hyper < HYPER_COUNT; hyper++)
        if (hyper != HYPER_BETA2 && optimizer_default(kind, hyper, &unused))
            text_printf(&keys, "%s ", hyper == HYPER_BETA1 ? "betas" : hyper_name(hyper));
    text_printf(&keys, "%sname params exclude fused foreach capturable differentiable", extra);
    return text_string(&keys);
}

static bool is_flag(Hyper hyper) {
    return hyper == HYPER_MAXIMIZE || hyper == HYPER_NESTEROV || hyper == HYPER_AMSGRAD ||
           hyper == HYPER_CENTERED || hyper == HYPER_DECOUPLED_WEIGHT_DECAY;
}

static const Json *hyper_json(Group group, Hyper hyper) {
    return group_key(group, is_beta(hyper) ? "betas" : hyper_name(hyper));
}

static void read_hypers(Tracer *t, Group group, const Scope *consts, OptimizerGroup *out) {
    for (Hyper hyper = 0; hyper < HYPER_COUNT; hyper++) {
        const Json *json = hyper_json(group, hyper);
        double *value = &out->hyper[hyper];
        if (!optimizer_default(out->kind, hyper, value) || !json || hyper == HYPER_LR)
            continue;
        if (is_flag(hyper))
            *value = evaluate_flag(t, json, consts);
        else if ((is_beta(hyper) || hyper == HYPER_MOMENTUM) && names_counter(t, json, consts))
            *value = SCHEDULED;
        else
            *value = real_part(evaluate_setting(t, json, consts, hyper));
    }
    if (is_scheduled(out, HYPER_MOMENTUM) && out->hyper[HYPER_DAMPENING])
        reject_at(t, json_span(group_key(group, "dampening")), CODE_UNSUPPORTED, NULL,
                  "`dampening` needs a `momentum` that does not change");
    if (out->hyper[HYPER_NESTEROV] && (!out->hyper[HYPER_MOMENTUM] || out->hyper[HYPER_DAMPENING]))
        reject_at(t, json_span(group_key(group, "nesterov")), CODE_BAD_VALUE, NULL,
                  "`nesterov` needs a `momentum` above 0, and no `dampening`");
    const Json *differentiable = group_key(group, "differentiable");
    if (differentiable && evaluate_flag(t, differentiable, consts))
        reject(t, CODE_UNSUPPORTED, NULL, "mlower cannot differentiate through an optimizer");
}

static GroupFlag read_flag(Tracer *t, const Json *json, const Scope *consts) {
    if (!json || is_none(evaluate_json(t, json, consts)))
        return (GroupFlag){.says = SAYS_NOTHING};
    return (GroupFlag){evaluate_flag(t, json, consts) ? SAYS_TRUE : SAYS_FALSE, json_span(json)};
}

static void add_group(Tracer *t, Reader *reader, Group group, OptimizerKind kind,
                      const char *name) {
    const Scope *consts = reader->model->consts;
    const Json *own_name = optional_member(t, group.own, "name", JSON_STRING);
    OptimizerGroup out = {
        .name = own_name ? clipped(t, own_name->string) : name,
        .kind = kind,
        .fused = read_flag(t, group_key(group, "fused"), consts),
        .foreach = read_flag(t, group_key(group, "foreach"), consts),
        .span = own_name ? json_span(own_name) : group.own->span,
    };
    string_array(t, group.own, "params");
    string_array(t, group.own, "exclude");
    read_hypers(t, group, consts, &out);
    VEC_PUSH(t->arena, t->program->groups, out);
    VEC_PUSH(t->arena, reader->groups, group);
}

static void read_optimizer(Tracer *t, void *pointer) {
    Reader *reader = pointer;
    const Json *json = reader->json;
    expect_kind(t, json, JSON_OBJECT, "an optimizer");
    OptimizerKind kind = read_kind(t, json);
    const char *what = arena_printf(t->arena, "`%s`", optimizer_name(kind));
    bool are_known = check_keys(t, json, known_keys(t, kind, "type groups "), what);
    const Json *groups = optional_member(t, json, "groups", JSON_ARRAY);
    JSON_EACH (group, groups)
        are_known &= check_keys(t, group, known_keys(t, kind, ""), "a group");
    if (!are_known)
        abandon(t);
    string_array(t, json, "params");
    string_array(t, json, "exclude");
    const Json *own_name = optional_member(t, json, "name", JSON_STRING);
    const char *name = own_name ? clipped(t, own_name->string)
                                : arena_printf(t->arena, "optimizers[%d]", reader->index);
    if (!own_name && t->program->has_written_step)
        reject_at(t, json->span, CODE_MISSING_KEY, "add `\"name\": \"opt\"`, and call `opt.step()`",
                  "`train_step` knows an optimizer by its `name`, and this has none");
    int index = reader->model->optimizers.count;
    VEC_PUSH(t->arena, reader->model->optimizers, (Optimizer){.name = own_name});
    if (!groups)
        add_group(t, reader, (Group){json, json, index}, kind, name);
    else if (groups->items.count == 0)
        reject_at(t, json_span(groups), CODE_BAD_VALUE, "leave the key out for one group",
                  "`groups` is empty");
    for (int i = 0; groups && i < groups->items.count; i++)
        add_group(t, reader, (Group){json, groups->items.items[i], index}, kind,
                  arena_printf(t->arena, "%s.groups[%d]", name, i));
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const NamedParameter *)left)->name, ((const NamedParameter *)right)->name);
}

static int compare_indices(const void *left, const void *right) {
    return (*(Stored *const *)left)->global->index - (*(Stored *const *)right)->global->index;
}

/*
 * Gives `mark` to each parameter that matches. False if none does. It tries only the names that
 * start as the pattern does, so a group for each layer does not take quadratic time.
 */
static bool mark_matches(Tracer *t, Reader *reader, const char *pattern, const Json *mark) {
    size_t prefix = strcspn(pattern, "*?[");
    const NamedParameter *names = reader->names.items;
    int first = 0;
    for (int end = reader->names.count; first < end;) {
        int middle = first + (end - first) / 2;
        if (strncmp(names[middle].name, pattern, prefix) < 0)
            first = middle + 1;
        else
            end = middle;
    }
    bool has_match = false;
    for (int i = first; i < reader->names.count && !strncmp(names[i].name, pattern, prefix); i++) {
        if (!matches_pattern(t, pattern, names[i].name))
            continue;
        const Json **slot = &reader->marks[names[i].stored->global->index];
        if (mark && !*slot)
            VEC_PUSH(t->arena, reader->marked, names[i].stored);
        *slot = mark;
        has_match = true;
    }
    return has_match;
}

/* Leaves `marked` in the order of the globals. */
static void choose_parameters(Tracer *t, Reader *reader, Group group, bool *is_sound) {
    VEC_EACH (stored, reader->marked)
        reader->marks[(*stored)->global->index] = NULL;
    reader->marked.count = 0;
    if (!group_key(group, "params"))
        mark_matches(t, reader, "*", group.own);
    for (int excludes = 0; excludes < 2; excludes++) {
        const Json *patterns = group_key(group, excludes ? "exclude" : "params");
        JSON_EACH (pattern, patterns) {
            if (mark_matches(t, reader, pattern->string, excludes ? NULL : pattern))
                continue;
            error_at(t, pattern->span, CODE_PATTERN_MATCHES_NOTHING,
                     parameter_help(t, reader->model->root, pattern->string),
                     "`%s` matches no parameter", clipped(t, pattern->string));
            *is_sound = false;
        }
    }
    if (reader->marked.count)
        qsort(reader->marked.items, (size_t)reader->marked.count, sizeof(Stored *),
              compare_indices);
}

/* "`a`, `b` and `c` are". */
static const char *list_parameters(Tracer *t, Parameters parameters) {
    Text text = {.arena = t->arena};
    int count = parameters.count, shown = MIN(count, MAX_NAMED_PARAMETERS);
    for (int i = 0; i < shown; i++)
        text_printf(&text, "%s`%s`",
                    i == 0           ? ""
                    : i + 1 == count ? " and "
                                     : ", ",
                    parameters.items[i]->name);
    if (count > shown)
        text_printf(&text, " and %d more", count - shown);
    text_append(&text, count == 1 ? " is" : " are");
    return text_string(&text);
}

/* With `train_step`, a parameter may be in a group of each optimizer. */
static bool is_taken(const Tracer *t, const Reader *reader, const Global *global, int index) {
    const Group *groups = reader->groups.items;
    return global->group >= 0 &&
           (!t->program->has_written_step ||
            groups[reader->latest_group[global->index]].optimizer == groups[index].optimizer);
}

static void fill_group(Tracer *t, Reader *reader, int index) {
    const Json **marks = reader->marks;
    Optimizer *optimizer =
        &reader->model->optimizers.items[reader->groups.items[index].optimizer_index];
    int *latest = reader->latest_group;
    Parameters taken = {0};
    VEC_EACH (stored, reader->marked) {
        Global *global = (*stored)->global;
        if (!marks[global->index] || !is_trainable(*stored))
            continue;
        if (!is_taken(t, reader, global, index)) {
            global->group = global->group < 0 ? index : global->group;
            latest[global->index] = index;
            VEC_PUSH(t->arena, optimizer->parameters, (Optimized){*stored, index});
            reader->chosen_by[global->index] = marks[global->index];
        } else if (!taken.count || latest[taken.items[0]->global->index] == latest[global->index]) {
            VEC_PUSH(t->arena, taken, *stored);
        }
    }
    if (taken.count == 0)
        return;
    const Global *first = taken.items[0]->global;
    const char *earlier = t->program->groups.items[latest[first->index]].name;
    Diagnostic *error = error_at(t, marks[first->index]->span, CODE_PARAMETER_IN_TWO_GROUPS,
                                 "narrow `params` in one of the groups, or give it an `exclude`",
                                 "%s in both `%s` and `%s`", list_parameters(t, taken), earlier,
                                 t->program->groups.items[index].name);
    add_note(t->ctx, error, reader->chosen_by[first->index]->span, "`%s` takes `%s` here", earlier,
             first->name);
}

static void assign_parameters(Tracer *t, void *pointer) {
    Reader *reader = pointer;
    reader->chosen_by = NEW_ARRAY(t->arena, const Json *, t->program->globals.count);
    reader->latest_group = NEW_ARRAY(t->arena, int, t->program->globals.count);
    reader->marks = NEW_ARRAY(t->arena, const Json *, t->program->globals.count);
    VEC_EACH (stored, reader->model->stored) {
        if ((*stored)->kind != GLOBAL_PARAMETER)
            continue;
        VEC_PUSH(t->arena, reader->names, (NamedParameter){(*stored)->name, *stored});
        VEC_EACH (alias, (*stored)->aliases)
            VEC_PUSH(t->arena, reader->names, (NamedParameter){*alias, *stored});
    }
    if (reader->names.count)
        qsort(reader->names.items, (size_t)reader->names.count, sizeof(NamedParameter),
              compare_names);
    bool is_sound = true;
    for (int i = 0; i < reader->groups.count; i++) {
        choose_parameters(t, reader, reader->groups.items[i], &is_sound);
        if (is_sound)
            fill_group(t, reader, i);
    }
    Parameters left = {0};
    VEC_EACH (stored, reader->model->stored)
        if (is_trainable(*stored) && (*stored)->global->group < 0)
            VEC_PUSH(t->arena, left, *stored);
    if (is_sound && left.count && !t->program->has_written_step)
        error_at(
            t, left.items[0]->settings.span, CODE_PARAMETER_IN_NO_GROUP,
            t->program->needs_weights
                ? "add it to an optimizer, or freeze it with `requires_grad_(False)` before the "
                  "export. PyTorch's `parameters()` misses the layers of a plain list or "
                  "dictionary: use `nn.ModuleList` or `nn.ModuleDict`"
                : "add a pattern to an optimizer's `params`, or freeze the layer with "
                  "`\"requires_grad\": false`",
            "%s trainable, but in no optimizer's group", list_parameters(t, left));
}

/* The value that a library's caller has set, if there is one, and otherwise the description's. */
static Value *overridden(Tracer *t, int group, Override which, Value *value) {
    if (t->ctx->options.emit == EMIT_EXE)
        return value;
    Value *given = ir_view(t->b, ir_control(t->b, CONTROL_OVERRIDES),
                           (View){.offset = DIM(group * OVERRIDE_COUNT + which)});
    return ir_select(t->b, ir_binary_number(t->b, OP_LT, given, 0), value, given);
}

static void trace_rate(Tracer *t, void *pointer) {
    const Reader *reader = pointer;
    OptimizerGroup *group = &t->program->groups.items[reader->index];
    const Json *json = group_key(reader->groups.items[reader->index], "lr");
    point_at(t, group->span);
    Object rate = json ? evaluate_schedule(t, json, reader->model->consts, HYPER_LR)
                       : FLOAT(group->hyper[HYPER_LR]);
    ir_output(t->b, group->name,
              overridden(t, reader->index, OVERRIDE_LR, scheduled_value(t, rate)));
}

static void trace_other_schedules(Tracer *t, void *pointer) {
    const Reader *reader = pointer;
    OptimizerGroup *group = &t->program->groups.items[reader->index];
    Hyper momentum = t->ctx->options.emit == EMIT_EXE ? HYPER_COUNT : momentum_of(group);
    for (Hyper hyper = 0; hyper < HYPER_COUNT; hyper++) {
        if (!is_scheduled(group, hyper) && hyper != momentum)
            continue;
        const Json *json = hyper_json(reader->groups.items[reader->index], hyper);
        point_at(t, group->span);
        Object setting = is_scheduled(group, hyper)
                             ? evaluate_schedule(t, json, reader->model->consts, hyper)
                             : FLOAT(group->hyper[hyper]);
        Value *value = scheduled_value(t, setting);
        if (hyper == momentum)
            value = overridden(t, reader->index, OVERRIDE_MOMENTUM, value);
        group->hyper[hyper] = SCHEDULED;
        ir_output(t->b, arena_printf(t->arena, "%s.%s", group->name, hyper_name(hyper)), value);
    }
}

static void read_clipping(Tracer *t, void *pointer) {
    const Model *model = pointer;
    const Json *json = json_get(model->description->json, "clip_grad_norm");
    if (!json || is_none(evaluate_json(t, json, model->consts)))
        return;
    if (t->program->has_written_step)
        reject_at(t, json->key_span, CODE_UNSUPPORTED,
                  "call `torch.nn.utils.clip_grad_norm_(self.parameters(), limit)` before `step()`",
                  "`clip_grad_norm` belongs to the default step, which `train_step` replaces");
    t->program->clips = true;
    t->program->clip_norm = evaluate_real(t, json, model->consts);
    t->program->clip_span = json_span(json);
    if (!(t->program->clip_norm > 0))
        reject(t, CODE_BAD_VALUE, "leave the key out, or make it null, for no clipping",
               "`clip_grad_norm` must be above 0");
}

void read_optimizers(Tracer *t, Model *model) {
    const Json *json = model->description->json;
    const Json *optimizers = optional_member(t, json, "optimizers", JSON_ARRAY);
    int count = optimizers ? optimizers->items.count : 0;
    if (!t->program->has_written_step && (!json_get(json, "loss") || count == 0))
        return;
    Reader reader = {.model = model};
    bool is_whole = model->is_whole;
    for (; reader.index < count; reader.index++) {
        reader.json = optimizers->items.items[reader.index];
        is_whole &= attempt(t, read_optimizer, &reader);
    }
    attempt(t, read_clipping, model);
    model->has_optimizers =
        is_whole && attempt(t, assign_parameters, &reader) && !t->ctx->error_count;
    start_function(t, program_add_function(t->program, ENTRY_SCHEDULE, 0));
    for (reader.index = 0; reader.index < reader.groups.count; reader.index++)
        attempt(t, trace_rate, &reader);
    for (reader.index = 0; reader.index < reader.groups.count; reader.index++)
        attempt(t, trace_other_schedules, &reader);
}
