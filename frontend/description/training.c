/* The training step. The default one makes the same calls as a `train_step` would. */
#include <string.h>

#include "frontend/description/description.h"
#include "frontend/tensor/storage.h"

/* Each parameter is in one group, and they are updated in the order of their globals. */
static void trace_default_step(Tracer *t, const Interface *interface) {
    const Scope *names;
    accumulate_gradients(t, run_model_and_loss(t, interface, &names).tensor);
    VEC_EACH (stored, interface->model->stored) {
        int group = (*stored)->global->group;
        if (group < 0)
            continue;
        point_at(t, t->program->groups.items[group].span);
        update_parameter(t, (Optimized){*stored, group});
    }
}

static void add_name(Tracer *t, Scope *names, const char *name, Span span, Object value) {
    if (table_get(&names->variables, name) || !strcmp(name, "self"))
        reject_at(t, span, CODE_DUPLICATE_KEY,
                  "it sees `self`, `step`, the inputs, the targets and the optimizers: rename one",
                  "`%s` would name two things in `train_step`", clipped(t, name));
    scope_set(t, names, name, (Variable){SET, value});
}

static Scope *step_names(Tracer *t, const Interface *interface, const Json *json) {
    Scope *names = add_inputs(t, interface);
    point_at(t, json->key_span);
    mark_origin(t);
    add_name(t, names, "step", json->key_span,
             TENSOR(tensor_new(t, ir_control(t->b, CONTROL_STEP))));
    VEC_EACH (optimizer, interface->model->optimizers)
        add_name(t, names, optimizer->name->string, optimizer->name->span,
                 (Object){.kind = OBJ_OPTIMIZER, .optimizer = optimizer});
    return names;
}

static void output_figure(Tracer *t, Object name, Object figure) {
    static const char *const taken[] = {"step", "epoch", "lr", "validation", "watch"};
    if (name.kind != OBJ_STRING)
        reject(t, CODE_BAD_VALUE, NULL, "a name in the log is a string, not %s", describe(t, name));
    for (int i = 0; i < COUNT_OF(taken); i++)
        if (!strcmp(name.string, taken[i]))
            reject(t, CODE_DUPLICATE_KEY, "rename it", "the log has a `%s` of its own", taken[i]);
    if (strcmp(name.string, "loss") != 0)
        output_scalar(t, name.string, figure,
                      arena_printf(t->arena, "`%s`", clipped(t, name.string)));
}

static void output_figures(Tracer *t, Object result) {
    const Dict *figures = result.kind == OBJ_DICT ? result.dict : NULL;
    const Object *loss = figures ? dict_find(t, figures, STRING("loss")) : &result;
    if (!loss)
        reject(t, CODE_MISSING_KEY, "call one of them 'loss'",
               "`train_step` returns a dictionary with no 'loss'");
    output_scalar(t, "loss", *loss, "the loss");
    for (int i = 0; figures && i < figures->keys.count; i++)
        output_figure(t, figures->keys.items[i], figures->values.items[i]);
}

static void trace_written_step(Tracer *t, const Interface *interface) {
    const Model *model = interface->model;
    const Json *json = json_get(model->description->json, "train_step");
    if (!model->has_optimizers)
        abandon(t);
    Frame frame = {model->description->train_step, .scope = step_names(t, interface, json),
                   .prefix = "train_step"};
    Position before = t->at;
    t->at.in_step = true;
    output_figures(t, run_statements(t, model, &frame, json));
    t->at = before;
    VEC_EACH (optimizer, model->optimizers)
        if (!optimizer->is_stepped)
            add_help(t->ctx,
                     report_warning(t->ctx, CODE_NO_GRADIENT, optimizer->name->span,
                                    "`train_step` never steps `%s`",
                                    clipped(t, optimizer->name->string)),
                     "call its `step()` after `backward()`");
}

/* Every step starts from the declared `requires_grad`, where PyTorch's starts from the last step's.
 */
static void check_requires_grad(Tracer *t, const Model *model) {
    VEC_EACH (pointer, model->stored) {
        const Stored *stored = *pointer;
        if (stored->entry != t->b->function || stored->kind != GLOBAL_PARAMETER)
            continue;
        const Leaf *leaf = stored->current->leaf;
        if ((leaf && leaf->requires_grad) != is_trainable(stored) && !stored->is_set_first &&
            stored->last_setting.line)
            reject_at(t, stored->last_setting, CODE_UNSUPPORTED,
                      "set it back before the step ends, or set it before the first use",
                      "this leaves `requires_grad` of `%s` changed, so the next step would differ",
                      stored->name);
    }
}

void trace_step(Tracer *t, const Interface *interface) {
    if (t->program->has_written_step)
        trace_written_step(t, interface);
    else
        trace_default_step(t, interface);
    check_requires_grad(t, interface->model);
}
