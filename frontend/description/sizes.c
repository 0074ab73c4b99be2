/* The key `sizes`: consts that take any value of a range, or one of a list. */
#include <inttypes.h>

#include "frontend/description/description.h"

static bool has_size(SizeRanges values, int64_t value) {
    VEC_EACH (other, values)
        if (other->usual == value)
            return true;
    return false;
}

static SizeRange single_value(int64_t value) {
    return (SizeRange){value, value, value};
}

static SizeRange read_range(Tracer *t, const Model *model, const Json *json, int64_t usual) {
    const char *what = "the range of a size";
    if (!check_keys(t, json, "min max", what))
        abandon(t);
    const Json *min = json_get(json, "min");
    SizeRange range = {min ? evaluate_int(t, min, model->consts) : 1,
                       evaluate_int(t, required_member(t, json, "max", what), model->consts),
                       usual};
    if (range.min < 0 || range.max < range.min || range.max > MAX_SIZE)
        reject_at(t, json_span(json), CODE_BAD_VALUE, NULL,
                  "the range of `%s` must lie within 0 to %d, with `min` at most `max`", json->key,
                  MAX_SIZE);
    if (usual < range.min || usual > range.max)
        reject_at(t, json_span(json), CODE_BAD_VALUE,
                  "its value in `consts` is the usual one, and must be in the range",
                  "`%s` is %" PRId64 ", outside its range of %" PRId64 " to %" PRId64, json->key,
                  usual, range.min, range.max);
    return range;
}

/* The declared value first. */
static SizeRanges read_size_values(Tracer *t, const Model *model, const Json *json) {
    const Variable *declared = scope_find(model->consts, json->key);
    if (!declared)
        reject_const(t, model->description->consts, json->key, json->key_span, "`sizes`");
    if (declared->state == FAILED)
        abandon(t);
    if (declared->value.kind != OBJ_INT)
        reject_at(t, json->key_span, CODE_BAD_VALUE, NULL, "a size must be an int, and `%s` is %s",
                  json->key, describe(t, declared->value));
    SizeRanges values = {0};
    if (json->kind == JSON_OBJECT) {
        VEC_PUSH(t->arena, values, read_range(t, model, json, declared->value.integer));
        return values;
    }
    if (json->kind != JSON_ARRAY)
        reject_at(t, json_span(json), CODE_BAD_VALUE, "write `{\"min\": 1, \"max\": 512}`",
                  "a size takes a range, or a list of further values");
    VEC_PUSH(t->arena, values, single_value(declared->value.integer));
    JSON_EACH (item, json) {
        int64_t value = evaluate_int(t, item, model->consts);
        if (!has_size(values, value) && values.count <= MAX_SIZES)
            VEC_PUSH(t->arena, values, single_value(value));
    }
    return values;
}

/* Each combination of the listed values; the declared one stays first. */
void read_sizes(Tracer *t, void *pointer) {
    const Model *model = pointer;
    Program *program = t->program;
    const Json *sizes = optional_member(t, model->description->json, "sizes", JSON_OBJECT);
    JSON_EACH (json, sizes) {
        SizeRanges values = read_size_values(t, model, json);
        int earlier = program->sizes.count;
        if (earlier * values.count > MAX_SIZES || program->size_names.count == MAX_SIZES)
            reject_at(t, json->key_span, CODE_LIMIT, NULL, "`sizes` has more than %d combinations",
                      MAX_SIZES);
        for (int i = earlier; i < earlier * values.count; i++) {
            SizeRanges copy = {0};
            VEC_EACH (value, program->sizes.items[i % earlier])
                VEC_PUSH(t->arena, copy, *value);
            VEC_PUSH(t->arena, program->sizes, copy);
        }
        for (int i = 0; i < program->sizes.count; i++)
            VEC_PUSH(t->arena, program->sizes.items[i], values.items[i / earlier]);
        VEC_PUSH(t->arena, program->size_names, json->key);
    }
}

void define_sizes(Tracer *t, Scope *consts, int size) {
    const Program *program = t->program;
    for (int i = 0; i < program->size_names.count; i++) {
        const char *name = program->size_names.items[i];
        SizeRange range = program->sizes.items[size].items[i];
        Symbol symbol = {name, i, false, range.min, range.max, .usual = range.usual};
        Dim value = range.min < range.max ? dim_new_symbol(t->ctx, symbol) : DIM(range.usual);
        scope_set(t, consts, name, (Variable){SET, size_object(value)});
    }
}
