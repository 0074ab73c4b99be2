/* Reads the description's JSON values as keys, expressions, flags and names. */
#include <string.h>

#include "frontend/description/description.h"

/* Offers each word of `words`, and tells whether one of them is the word that is sought. */
static bool offer_words(Tracer *t, NearMiss *search, const char *words) {
    for (size_t length; (length = strcspn(words, " ")); words += length + (words[length] == ' ')) {
        if (!strncmp(words, search->word, length) && !search->word[length])
            return true;
        near_miss_offer(search, arena_string(t->arena, words, length));
    }
    return false;
}

bool check_keys(Tracer *t, const Json *object, const char *keys, const char *what) {
    bool are_known = true;
    expect_kind(t, object, JSON_OBJECT, what);
    JSON_EACH (member, object) {
        NearMiss search = {.word = member->key};
        if (!strcmp(member->key, "comment") || offer_words(t, &search, keys))
            continue;
        const char *all = arena_printf(t->arena, "the keys are: %s", keys);
        error_at(t, member->key_span, CODE_UNKNOWN_KEY, suggestion(t, &search, all),
                 "%s has no key `%s`", what, member->key);
        are_known = false;
    }
    return are_known;
}

void expect_kind(Tracer *t, const Json *json, JsonKind kind, const char *what) {
    if (json->kind != kind)
        reject_at(t, json->span, CODE_BAD_VALUE, NULL, "%s must be %s, not %s", what,
                  json_kind_name(kind), json_kind_name(json->kind));
}

static const char *json_name(Tracer *t, const Json *json) {
    return json->key ? arena_printf(t->arena, "`%s`", json->key) : "this";
}

const Json *optional_member(Tracer *t, const Json *object, const char *key, JsonKind kind) {
    const Json *member = json_get(object, key);
    if (member && member->kind != kind)
        expect_kind(t, member, kind, json_name(t, member));
    return member;
}

const Json *required_member(Tracer *t, const Json *object, const char *key, const char *what) {
    const Json *member = json_get(object, key);
    if (!member)
        reject_at(t, json_span(object), CODE_MISSING_KEY, NULL, "%s needs the key `%s`", what, key);
    return member;
}

static const Json *expect_strings(Tracer *t, const Json *array) {
    JSON_EACH (item, array)
        if (item->kind != JSON_STRING)
            expect_kind(t, item, JSON_STRING,
                        arena_printf(t->arena, "an item of `%s`", array->key));
    return array;
}

const Json *string_array(Tracer *t, const Json *object, const char *key) {
    return expect_strings(t, optional_member(t, object, key, JSON_ARRAY));
}

const Body *required_body(Tracer *t, const Json *object, const Json *parameters, const char *what) {
    required_member(t, object, "body", what);
    return parse_function_body(t->ctx, parameters, string_array(t, object, "body"));
}

const Body *expression_body(Tracer *t, const Json *string) {
    Body *body = table_find(&t->expressions, &string, sizeof string);
    if (!body) {
        body = parse_expression_body(t->ctx, string);
        *table_slot(&t->expressions, &string, sizeof string) = body;
    }
    return body;
}

const Body *scalar_body(Tracer *t, const Json *json, const char *what) {
    if (json->kind != JSON_ARRAY) {
        expect_kind(t, json, JSON_STRING, what);
        return expression_body(t, json);
    }
    Body *body = table_find(&t->expressions, &json, sizeof json);
    if (!body) {
        body = parse_function_body(t->ctx, NULL, expect_strings(t, json));
        *table_slot(&t->expressions, &json, sizeof json) = body;
    }
    return body;
}

Object evaluate_json(Tracer *t, const Json *json, const Scope *scope) {
    Object value = NONE;
    switch (json->kind) {
    case JSON_NULL: break;
    case JSON_BOOL: value = BOOL(json->integer); break;
    case JSON_INT: value = INT(json->integer); break;
    case JSON_FLOAT: value = FLOAT(json->real); break;
    case JSON_STRING: value = run_body(t, expression_body(t, json), scope); break;
    case JSON_ARRAY:
        value = new_tuple(t, json->items.count, NULL);
        for (int i = 0; i < json->items.count; i++)
            value.sequence->items[i] = evaluate_json(t, json->items.items[i], scope);
        break;
    case JSON_OBJECT:
        reject_at(t, json->span, CODE_BAD_VALUE, NULL,
                  "%s must be a number or an expression, not an object", json_name(t, json));
    }
    point_at(t, json->span);
    return value;
}

static Object evaluate_as(Tracer *t, const Json *json, const Scope *scope, bool (*test)(Object),
                          const char *wanted) {
    Object value = evaluate_json(t, json, scope);
    if (!test(value))
        reject(t, CODE_BAD_VALUE, NULL, "%s must be %s, not %s", json_name(t, json), wanted,
               describe(t, value));
    return value;
}

bool evaluate_flag(Tracer *t, const Json *json, const Scope *scope) {
    return evaluate_as(t, json, scope, is_integer, "true or false").integer;
}

int64_t evaluate_int(Tracer *t, const Json *json, const Scope *scope) {
    return evaluate_as(t, json, scope, is_integer, "an int").integer;
}

double evaluate_real(Tracer *t, const Json *json, const Scope *scope) {
    return real_part(evaluate_as(t, json, scope, is_real, "a number"));
}

ScalarType read_dtype(Tracer *t, const Json *json) {
    expect_kind(t, json, JSON_STRING, "`dtype`");
    const char *name = json->string + (strncmp(json->string, "torch.", 6) ? 0 : 6);
    const Object *known = library_find(t, "torch", name);
    if (known && known->kind == OBJ_DTYPE && known->dtype != DT_C128)
        return known->dtype;
    NearMiss search = {.word = name};
    offer_words(t, &search, "float32 float64 int64 int32 uint8 bool complex64");
    bool is_real = (known && known->kind == OBJ_DTYPE) || (!known && is_real_name("torch", name));
    static const char all[] = "the dtypes are float32, float64, int64, int32, uint8, bool and "
                              "complex64";
    reject_at(t, json->span, is_real ? CODE_UNSUPPORTED : CODE_BAD_VALUE,
              is_real ? all : suggestion(t, &search, all), "mlower has no dtype `%s`",
              clipped(t, name));
}

Device read_device(Tracer *t, const Json *json, const Scope *scope) {
    expect_kind(t, json, JSON_STRING, "`device`");
    point_at(t, json->span);
    bool is_expression =
        scope && (strpbrk(json->string, "'\"[(") || scope_find(scope, json->string) ||
                  !strcmp(json->string, "device"));
    Object device =
        to_device(t, is_expression ? evaluate_json(t, json, scope) : STRING(json->string));
    return device.beside ? t->program->home : device.device;
}

typedef struct {
    Scope *scope;
    const Json *object, *member;
    Table *open; /* the names that are waiting for others */
    int depth;
} Definer;

static void define_name(Tracer *t, Definer definer);

static void define_mentioned(Tracer *t, Definer definer, const Json *json) {
    JSON_EACH (item, json)
        define_mentioned(t, definer, item);
    if (json->kind != JSON_STRING)
        return;
    VEC_EACH (name, expression_body(t, json)->names) {
        Definer next = definer;
        next.member = json_get(definer.object, *name);
        next.depth++;
        /* An argument's default may be the const of the same name. */
        if (!next.member || (next.member == definer.member && scope_find(definer.scope, *name)))
            continue;
        if (table_get(definer.open, *name))
            reject_at(t, json->span, CODE_BAD_VALUE, NULL, "`%s` is defined in terms of itself",
                      *name);
        if (next.depth > MAX_NESTING)
            reject_at(t, json->span, CODE_LIMIT, NULL, "this is defined through more than %d names",
                      MAX_NESTING);
        define_name(t, next);
    }
}

static void evaluate_definition(Tracer *t, void *pointer) {
    Definer *definer = pointer;
    define_mentioned(t, *definer, definer->member);
    Object value = evaluate_json(t, definer->member, definer->scope);
    scope_set(t, definer->scope, definer->member->key, (Variable){SET, value});
}

static void define_name(Tracer *t, Definer definer) {
    const char *name = definer.member->key;
    if (table_get(&definer.scope->variables, name))
        return;
    table_set(definer.open, name, t);
    if (!attempt(t, evaluate_definition, &definer))
        scope_set(t, definer.scope, name, (Variable){.state = FAILED});
    table_set(definer.open, name, NULL);
}

void define_names(Tracer *t, Scope *scope, const Json *object) {
    Table open = {.arena = t->arena};
    JSON_EACH (member, object)
        define_name(t, (Definer){scope, object, member, &open, 0});
}
