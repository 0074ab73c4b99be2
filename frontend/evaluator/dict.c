/* Dictionaries, whose keys are known while compiling. A tensor or a layer is a key by identity. */
#include <math.h>
#include <string.h>

#include "frontend/evaluator/evaluator.h"

Object new_dict(Tracer *t) {
    Dict *dict = NEW(t->arena, Dict);
    *dict = (Dict){.places.arena = t->arena, .owner = t->b->function, .guard = t->b->guard};
    return (Object){.kind = OBJ_DICT, .dict = dict};
}

static void append_word(Text *bytes, ObjectKind kind, int64_t word) {
    text_append_bytes(bytes, (int64_t[]){kind, word}, 2 * sizeof word);
}

/* Equal keys give equal bytes, as do `1`, `1.0` and `True`. */
static void append_key(Tracer *t, Text *bytes, Object key) {
    descend(t);
    if (key.kind == OBJ_FLOAT && key.real == trunc(key.real) && fabs(key.real) < 0x1p63)
        key = INT((int64_t)key.real);
    switch (key.kind) {
    case OBJ_NONE: append_word(bytes, key.kind, 0); break;
    case OBJ_BOOL:
    case OBJ_INT: append_word(bytes, OBJ_INT, key.integer); break;
    case OBJ_FLOAT: append_word(bytes, key.kind, key.integer); break;
    case OBJ_DTYPE: append_word(bytes, key.kind, key.dtype); break;
    case OBJ_TENSOR: append_word(bytes, key.kind, (intptr_t)key.tensor); break;
    case OBJ_MODULE: append_word(bytes, key.kind, (intptr_t)key.module); break;
    case OBJ_STRING:
        append_word(bytes, key.kind, (int64_t)strlen(key.string));
        text_append(bytes, key.string);
        break;
    case OBJ_TUPLE:
        append_word(bytes, key.kind, key.sequence->count);
        VEC_EACH (item, *key.sequence)
            append_key(t, bytes, *item);
        break;
    default:
        reject(t, CODE_BAD_VALUE, key.kind == OBJ_LIST ? "make it a tuple" : NULL,
               "%s cannot be a key of a dictionary", kind_name(key));
    }
    t->at.depth--;
}

static Text key_bytes(Tracer *t, Object key) {
    Text bytes = {.arena = t->arena};
    append_key(t, &bytes, key);
    return bytes;
}

static int *find_place(Tracer *t, const Dict *dict, Object key) {
    Text bytes = key_bytes(t, key);
    return table_find(&dict->places, bytes.data, bytes.length);
}

static void set_place(Tracer *t, Dict *dict, Object key, int *place) {
    Text bytes = key_bytes(t, key);
    *table_slot(&dict->places, bytes.data, bytes.length) = place;
}

Object *dict_find(Tracer *t, const Dict *dict, Object key) {
    const int *place = find_place(t, dict, key);
    return place ? &dict->values.items[*place] : NULL;
}

Object dict_get(Tracer *t, const Dict *dict, Object key) {
    const Object *value = dict_find(t, dict, key);
    if (value)
        return *value;
    NearMiss search = {.word = key.kind == OBJ_STRING ? key.string : ""};
    VEC_EACH (known, dict->keys)
        if (known->kind == OBJ_STRING && key.kind == OBJ_STRING)
            near_miss_offer(&search, known->string);
    reject(t, CODE_UNKNOWN_NAME, suggestion(t, &search, NULL), "%s is no key of this dictionary",
           describe(t, key));
}

static void check_mutable(Tracer *t, const Dict *dict) {
    if (dict->owner != t->b->function)
        reject(t, CODE_UNSUPPORTED, "copy it with `dict(...)`, or keep a tensor under `state`",
               "this dictionary outlives the call, so forward cannot change it");
    if (dict->is_merged)
        reject(t, CODE_UNSUPPORTED, "change a copy, made with `dict(...)`",
               "a condition at run time chose between this dictionary and another, so it cannot "
               "change");
    require_guard(t, dict->guard, "whether this dictionary is changed");
}

void dict_set(Tracer *t, Dict *dict, Object key, Object value) {
    check_mutable(t, dict);
    Object *known = dict_find(t, dict, key);
    if (known) {
        *known = value;
        return;
    }
    set_place(t, dict, key, arena_copy(t->arena, &dict->keys.count, sizeof(int)));
    VEC_PUSH(t->arena, dict->keys, key);
    VEC_PUSH(t->arena, dict->values, value);
}

static Object items_of(Tracer *t, const Dict *dict) {
    Object pairs = new_list(t, dict->keys.count, NULL);
    for (int i = 0; i < dict->keys.count; i++)
        pairs.sequence->items[i] =
            new_tuple(t, OBJECTS(dict->keys.items[i], dict->values.items[i]));
    return pairs;
}

void dict_update(Tracer *t, Dict *dict, Object source) {
    Object pairs = source.kind == OBJ_DICT ? items_of(t, source.dict) : list_of(t, source);
    VEC_EACH (pair, *pairs.sequence) {
        const Sequence *parts = list_of(t, *pair).sequence;
        if (parts->count != 2)
            reject(t, CODE_BAD_VALUE, NULL, "a dictionary is made of pairs, not of %s",
                   describe(t, *pair));
        dict_set(t, dict, parts->items[0], parts->items[1]);
    }
}

bool dicts_equal(Tracer *t, const Dict *x, const Dict *y) {
    bool are_equal = x->keys.count == y->keys.count;
    descend(t);
    for (int i = 0; are_equal && x != y && i < x->keys.count; i++) {
        const Object *other = dict_find(t, y, x->keys.items[i]);
        are_equal = other && is_true(t, apply_binary(t, OPERATOR_EQ, x->values.items[i], *other));
    }
    t->at.depth--;
    return are_equal;
}

void add_keywords(Tracer *t, Arguments *arguments, Object keywords) {
    if (keywords.kind != OBJ_DICT)
        reject(t, CODE_BAD_VALUE, NULL, "keywords come from a dictionary, not from %s",
               describe(t, keywords));
    const Dict *dict = keywords.dict;
    for (int i = 0; i < dict->keys.count; i++) {
        Object key = dict->keys.items[i];
        if (key.kind != OBJ_STRING)
            reject(t, CODE_BAD_VALUE, NULL, "a keyword is a string, not %s", describe(t, key));
        VEC_PUSH(t->arena, *arguments,
                 (Argument){.keyword = key.string, .value = dict->values.items[i]});
    }
}

static Dict *self_arg(Tracer *t) {
    return arg(t, "self").dict;
}

static void update_from_arguments(Tracer *t, Dict *dict) {
    dict_update(t, dict, arg(t, "iterable"));
    if (has_arg(t, "keywords"))
        dict_update(t, dict, arg(t, "keywords"));
}

static Object construct_dict(Tracer *t) {
    Object dict = new_dict(t);
    update_from_arguments(t, dict.dict);
    return dict;
}

static Object update(Tracer *t) {
    update_from_arguments(t, self_arg(t));
    return NONE;
}

static Object keys(Tracer *t) {
    return list_of(t, arg(t, "self"));
}

static Object values(Tracer *t) {
    return new_list(t, self_arg(t)->values.count, self_arg(t)->values.items);
}

static Object items(Tracer *t) {
    return items_of(t, self_arg(t));
}

/* `setdefault` also keeps the default. */
static Object get(Tracer *t) {
    const Object *value = dict_find(t, self_arg(t), arg(t, "key"));
    if (!value && row_data(t))
        dict_set(t, self_arg(t), arg(t, "key"), arg(t, "default"));
    return value ? *value : arg(t, "default");
}

static Object pop(Tracer *t) {
    Dict *dict = self_arg(t);
    Object key = arg(t, "key");
    const Sequence *fallback = sequence_arg(t, "default");
    if (fallback->count && !dict_find(t, dict, key))
        return fallback->items[0];
    Object value = dict_get(t, dict, key);
    check_mutable(t, dict);
    for (int i = *find_place(t, dict, key) + 1; i < dict->keys.count; i++) {
        *find_place(t, dict, dict->keys.items[i]) = i - 1;
        dict->keys.items[i - 1] = dict->keys.items[i];
        dict->values.items[i - 1] = dict->values.items[i];
    }
    set_place(t, dict, key, NULL);
    dict->values.count = --dict->keys.count;
    return value;
}

const Operation dict_operations[] = {
    {"dict(iterable=(), *, keywords=None)", PYTHON | ANY_KEYWORD, construct_dict, 0},
    {"copy(iterable)", DICT, construct_dict, 0},
    {"update(self, iterable=(), *, keywords=None)", DICT | ANY_KEYWORD, update, 0},
    {"keys(self)", DICT, keys, 0},
    {"values(self)", DICT, values, 0},
    {"items(self)", DICT, items, 0},
    {"get(self, key, default=None)", DICT, get, false},
    {"setdefault(self, key, default=None)", DICT, get, true},
    {"pop(self, key, *default)", DICT, pop, 0},
    {0},
};
