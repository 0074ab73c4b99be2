/* Evaluates an optimizer's numeric settings, of which some may follow the step. */
#include <math.h>

#include "frontend/description/description.h"

static const struct {
    const char *name;
    Control control;
} counters[] = {
    {"step", CONTROL_STEP}, {"epoch", CONTROL_EPOCH}, {"total_steps", CONTROL_TOTAL_STEPS}};

static bool names_this_counter(Tracer *t, const Json *json, const Scope *consts, int index) {
    for (int i = 0; json->kind == JSON_ARRAY && i < json->items.count; i++)
        if (names_this_counter(t, json->items.items[i], consts, index))
            return true;
    /* A const that is called `total_steps` is what its author means by that name. */
    return json->kind == JSON_STRING &&
           body_slot(expression_body(t, json), counters[index].name) >= 0 &&
           (counters[index].control == CONTROL_STEP || !scope_find(consts, counters[index].name));
}

bool names_counter(Tracer *t, const Json *json, const Scope *consts) {
    for (int i = 0; i < COUNT_OF(counters); i++)
        if (names_this_counter(t, json, consts, i))
            return true;
    return false;
}

static Object pick_beta(Tracer *t, Object betas, int index) {
    Object beta =
        is_sequence(betas) && betas.sequence->count == 2 ? betas.sequence->items[index] : NONE;
    if (!is_runtime_number(beta) && !(is_real(beta) && real_part(beta) >= 0 && real_part(beta) < 1))
        reject(t, CODE_BAD_VALUE, NULL, "`betas` must be two numbers in [0, 1), not %s",
               describe(t, betas));
    return beta;
}

static Object evaluate_number(Tracer *t, const Json *json, const Scope *scope, Hyper hyper) {
    Object value = evaluate_json(t, json, scope);
    if (is_beta(hyper))
        return pick_beta(t, value, hyper == HYPER_BETA2);
    if (is_varying(value))
        return value;
    if (!is_real(value))
        reject(t, CODE_BAD_VALUE, NULL, "`%s` must be a number, not %s", json->key,
               describe(t, value));
    double number = real_part(value);
    if (!(number >= 0 && isfinite(number)) || (hyper == HYPER_RHO && number > 1))
        reject(t, CODE_BAD_VALUE, NULL, "`%s` must be %s, not %s", json->key,
               hyper == HYPER_RHO ? "from 0 to 1" : "0 or more", object_text(t, FLOAT(number)));
    return value;
}

/* A step may see several values of a size, one for each batch and rank. */
static _Noreturn void reject_size(Tracer *t, const Json *json) {
    reject_at(t, json_span(json), CODE_UNSUPPORTED,
              "write the number, or a const that is not under `sizes`",
              "`%s` cannot depend on a size that varies", json->key);
}

Object evaluate_setting(Tracer *t, const Json *json, const Scope *scope, Hyper hyper) {
    Object value = evaluate_number(t, json, scope, hyper);
    if (is_varying(value))
        reject_size(t, json);
    return value;
}

Object evaluate_schedule(Tracer *t, const Json *json, const Scope *consts, Hyper hyper) {
    const Values *values = &t->b->function->values;
    int first = values->count;
    Scope *scope = new_scope(t, consts);
    point_at(t, json->span);
    mark_origin(t);
    for (int i = 0; i < COUNT_OF(counters); i++) {
        VEC_PUSH(t->arena, scope->names, counters[i].name); /* for near misses */
        if (!names_this_counter(t, json, consts, i))
            continue;
        Value *counter = ir_cast(t->b, ir_control(t->b, counters[i].control), DT_F64);
        scope_set(t, scope, counters[i].name, (Variable){SET, scheduled(counter)});
    }
    Object setting = evaluate_number(t, json, scope, hyper);
    if (is_varying(setting))
        setting = scheduled(scheduled_value(t, setting));
    for (int id = first; id < values->count; id++)
        if (value_varies(values->items[id]))
            reject_size(t, json);
    return setting;
}
