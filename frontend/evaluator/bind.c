/* Matches a call's arguments to a signature, and chooses among overloads. */
#include <string.h>

#include "frontend/evaluator/evaluator.h"

typedef struct {
    Tracer *t;
    Forms forms;
    Extras *extras;
    bool is_exact;      /* a bool is no int, and an int no bool */
    bool reads_scalars; /* a tensor of one element passes for its number */
    bool is_method;
    bool is_final; /* a mismatch is an error */
    int progress;  /* how many arguments fitted, to choose whose mismatch to report */
} Binder;

static bool PRINTF_LIKE(5, 6)
    mismatch(Binder *binder, Span span, Code code, const char *help, const char *format, ...) {
    if (!binder->is_final)
        return false;
    va_list arguments;
    va_start(arguments, format);
    const char *message = arena_vprintf(binder->t->arena, format, arguments);
    va_end(arguments);
    if (span.line)
        point_at(binder->t, span);
    fail_with_help(binder->t, code, help, "%s", message);
}

static bool all_items(Object x, bool (*test)(Object)) {
    if (!is_sequence(x))
        return false;
    VEC_EACH (item, *x.sequence)
        if (!test(*item))
            return false;
    return true;
}

static bool is_word(const Parameter *parameter, Object x) {
    VEC_EACH (word, parameter->words)
        if (x.kind == OBJ_STRING && !strcmp(*word, x.string))
            return true;
    return false;
}

static Accepts kinds_that_take(Object x, bool is_exact) {
    switch (x.kind != OBJ_SIZE ? x.kind : x.is_bool ? OBJ_BOOL : OBJ_SIZE) {
    case OBJ_NONE: return ACCEPTS_NONE;
    case OBJ_BOOL:
        return ACCEPTS_BOOL | ACCEPTS_NUMBER | (is_exact ? 0 : ACCEPTS_INT | ACCEPTS_FLOAT);
    case OBJ_INT:
        return ACCEPTS_INT | ACCEPTS_FLOAT | ACCEPTS_NUMBER |
               (is_exact ? 0 : ACCEPTS_BOOL | ACCEPTS_DEVICE);
    case OBJ_SIZE: return ACCEPTS_INT | ACCEPTS_FLOAT | ACCEPTS_NUMBER;
    case OBJ_RUNTIME_NUMBER: /* a comparison of such numbers is one too */
        return ACCEPTS_FLOAT | ACCEPTS_NUMBER |
               (!is_exact && x.about && x.about->is_whole ? ACCEPTS_BOOL : 0);
    case OBJ_FLOAT: return ACCEPTS_FLOAT | ACCEPTS_NUMBER;
    case OBJ_COMPLEX: return ACCEPTS_NUMBER;
    case OBJ_STRING: return ACCEPTS_STRING | ACCEPTS_DEVICE;
    case OBJ_DTYPE: return ACCEPTS_DTYPE;
    case OBJ_DEVICE: return ACCEPTS_DEVICE;
    case OBJ_TENSOR: return ACCEPTS_TENSOR;
    case OBJ_FUNCTION:
    case OBJ_MODULE: return ACCEPTS_FUNCTION;
    default: return all_items(x, is_tensor) ? ACCEPTS_TENSORS : 0;
    }
}

static bool holds_kind(Object x, ObjectKind kind) {
    for (int i = 0; is_sequence(x) && i < x.sequence->count; i++)
        if (x.sequence->items[i].kind == kind)
            return true;
    return x.kind == kind;
}

static bool is_any_real(Object x) {
    return is_real(x) || is_varying(x);
}

/* As in PyTorch: one integer for an int, or a scalar with no gradient for any other number. */
static Object as_number(Tracer *t, Accepts accepts, Object x) {
    if (!is_tensor(x) || is_complex_type(x.tensor->dtype))
        return x;
    bool is_int = accepts & (ACCEPTS_INT | ACCEPTS_INTS) && !is_float_type(x.tensor->dtype) &&
                  dim_equal(shape_count(x.tensor->shape), 1);
    bool is_scalar = accepts & (ACCEPTS_FLOAT | ACCEPTS_FLOATS | ACCEPTS_NUMBER) &&
                     x.tensor->shape.rank == 0 && !tensor_requires_grad(t, x.tensor);
    return is_int || is_scalar ? tensor_item(t, x.tensor) : x;
}

static Object with_scalars_read(Tracer *t, Accepts accepts, Object x) {
    if (!is_sequence(x) || !(accepts & (ACCEPTS_INTS | ACCEPTS_FLOATS)))
        return as_number(t, accepts, x);
    if (!holds_kind(x, OBJ_TENSOR))
        return x;
    Object numbers = new_tuple(t, x.sequence->count, x.sequence->items);
    VEC_EACH (item, *numbers.sequence)
        *item = as_number(t, accepts, *item);
    return numbers;
}

/* Whether the annotation allows `*x`, which becomes a tuple where the annotation asks for one. */
static bool coerce(Binder *binder, const Parameter *parameter, Object *x) {
    Tracer *t = binder->t;
    Accepts accepts = parameter->accepts;
    if (accepts)
        require_settled(t, *x);
    if (accepts && is_sequence(*x)) {
        spend(t, x->sequence->count / 4);
        require_whole(t, *x);
    }
    if (accepts && !(binder->forms & VARYING) &&
        (holds_kind(*x, OBJ_SIZE) || holds_kind(*x, OBJ_RUNTIME_NUMBER)))
        return false;
    if (!accepts || accepts & kinds_that_take(*x, binder->is_exact) || is_word(parameter, *x))
        return true;
    if (binder->reads_scalars && binder->forms & VARYING) {
        *x = with_scalars_read(t, accepts, *x);
        if (accepts & kinds_that_take(*x, false))
            return true;
    }
    if (accepts & ACCEPTS_DTYPE && x->kind == OBJ_FUNCTION) { /* `dtype=float` */
        const char *name = x->callable->overloads->name;
        ScalarType dtype = !strcmp(name, "float")  ? DT_F64
                           : !strcmp(name, "int")  ? DT_I64
                           : !strcmp(name, "bool") ? DT_BOOL
                                                   : DT_UNSET;
        *x = dtype == DT_UNSET ? *x : DTYPE(dtype);
        return dtype != DT_UNSET;
    }
    if (!(accepts & (ACCEPTS_INTS | ACCEPTS_FLOATS)) || (binder->is_exact && x->kind == OBJ_BOOL))
        return false;
    Object tuple = is_any_real(*x)        ? new_tuple(t, 1, x)
                   : x->kind == OBJ_RANGE ? list_of(t, *x)
                                          : *x;
    if (!all_items(tuple, accepts & ACCEPTS_FLOATS ? is_any_real : is_whole))
        return false;
    *x = tuple.kind == OBJ_TUPLE ? tuple
                                 : new_tuple(t, tuple.sequence->count, tuple.sequence->items);
    return true;
}

static const char *wanted_text(Tracer *t, const Parameter *parameter) {
    static const char *const kinds[] = {
        "a tensor", "a list of tensors", "True or False",  "an int",
        "a number", "a number",          "an int or ints", "a number or numbers",
        "a string", "a dtype",           "a device",       "a function",
        "None",
    };
    Strings choices = {0};
    VEC_EACH (word, parameter->words)
        VEC_PUSH(t->arena, choices, arena_printf(t->arena, "'%s'", *word));
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if (parameter->accepts & 1 << i)
            VEC_PUSH(t->arena, choices, kinds[i]);
    Text text = {.arena = t->arena};
    for (int i = 0; i < choices.count; i++)
        text_printf(&text, "%s%s",
                    i == 0                  ? ""
                    : i + 1 < choices.count ? ", "
                                            : " or ",
                    choices.items[i]);
    return text_string(&text);
}

static bool wrong_kind(Binder *binder, const Parameter *parameter, Argument argument) {
    Tracer *t = binder->t;
    Object x = argument.value;
    if (!binder->is_final)
        return false;
    Accepts numbers = ACCEPTS_INT | ACCEPTS_FLOAT | ACCEPTS_NUMBER | ACCEPTS_INTS | ACCEPTS_FLOATS;
    bool is_scalar =
        is_tensor(x) ? dim_equal(shape_count(x.tensor->shape), 1) : holds_kind(x, OBJ_TENSOR);
    if (is_scalar && parameter->accepts & numbers && !(parameter->accepts & ACCEPTS_TENSORS) &&
        !(binder->forms & VARYING))
        return mismatch(binder, argument.span, CODE_DATA_DEPENDENT, NULL,
                        "needs `%s` while compiling, so it cannot come from a tensor",
                        parameter->name);
    if (!(binder->forms & VARYING) &&
        (holds_kind(x, OBJ_SIZE) || holds_kind(x, OBJ_RUNTIME_NUMBER)))
        return mismatch(binder, argument.span, CODE_UNSUPPORTED, NULL, "needs a fixed `%s`, not %s",
                        parameter->name, describe(t, x));
    NearMiss search = {.word = x.kind == OBJ_STRING ? x.string : ""};
    VEC_EACH (word, parameter->words)
        near_miss_offer(&search, *word);
    bool needs_int = parameter->accepts & (ACCEPTS_INT | ACCEPTS_INTS) && holds_kind(x, OBJ_FLOAT);
    return mismatch(binder, argument.span, CODE_BAD_ARGUMENT,
                    needs_int ? "`1.0` is a float, and so is the result of `/`: use `//` or `int()`"
                              : suggestion(t, &search, NULL),
                    "takes %s for `%s`, not %s", wanted_text(t, parameter), parameter->name,
                    describe(t, x));
}

static bool give(Binder *binder, const Parameter *parameter, Argument argument) {
    Tracer *t = binder->t;
    if (frame_slot(t, parameter->slot)->state == SET)
        return mismatch(binder, argument.span, CODE_BAD_ARGUMENT, NULL, "is given `%s` twice",
                        parameter->name);
    binder->progress++;
    if (!coerce(binder, parameter, &argument.value))
        return wrong_kind(binder, parameter, argument);
    binder->progress++;
    *frame_slot(t, parameter->slot) = (Variable){SET, argument.value};
    return true;
}

static bool give_rest(Binder *binder, const Parameter *parameter, Object rest) {
    const Sequence *items = rest.sequence;
    if (parameter->accepts & (ACCEPTS_INTS | ACCEPTS_FLOATS | ACCEPTS_TENSORS)) {
        bool is_whole = items->count == 1 &&
                        (is_sequence(items->items[0]) || items->items[0].kind == OBJ_RANGE);
        return give(binder, parameter, (Argument){.value = is_whole ? items->items[0] : rest});
    }
    VEC_EACH (item, *items)
        if (!coerce(binder, parameter, item))
            return wrong_kind(binder, parameter, (Argument){.value = *item});
    *frame_slot(binder->t, parameter->slot) = (Variable){SET, rest};
    return true;
}

static bool give_positional(Binder *binder, Arguments arguments) {
    Tracer *t = binder->t;
    const Body *body = t->at.frame->body;
    const Parameter *rest = NULL;
    Object rest_items = NONE;
    int next = 0, count = 0;
    VEC_EACH (argument, arguments)
        count += !argument->keyword;
    VEC_EACH (argument, arguments) {
        if (argument->keyword)
            continue;
        const Parameter *parameter =
            next < body->parameters.count ? &body->parameters.items[next] : NULL;
        if (!parameter || parameter->is_keyword_only) {
            int self =
                next && (binder->is_method || !strcmp(body->parameters.items[0].name, "self"));
            return mismatch(binder, argument->span, CODE_BAD_ARGUMENT, NULL,
                            "takes %d argument%s without a keyword, not %d", next - self,
                            next - self == 1 ? "" : "s", count - self);
        }
        if (parameter->is_rest) {
            rest_items = rest ? rest_items : new_tuple(t, 0, NULL);
            rest = parameter;
            sequence_append(t, rest_items.sequence, argument->value);
        } else if (next++, !give(binder, parameter, *argument)) {
            return false;
        }
    }
    return !rest || give_rest(binder, rest, rest_items);
}

static bool give_extra(Binder *binder, Argument argument) {
    static const char *const without_effect[] = {"layout", "pin_memory", "memory_format",
                                                 "generator"};
    if (binder->forms & (TORCH | LINALG | SPECIAL) && !strcmp(argument.keyword, "out")) {
        binder->extras->out = argument.value;
        return true;
    }
    if (!(binder->forms & (FACTORY | LIKE)))
        return false;
    if (!strcmp(argument.keyword, "device")) {
        binder->extras->device = argument.value;
        return true;
    }
    if (!strcmp(argument.keyword, "requires_grad")) {
        binder->extras->requires_grad = argument.value;
        return true;
    }
    for (int i = 0; i < COUNT_OF(without_effect); i++)
        if (!strcmp(argument.keyword, without_effect[i]))
            return true;
    return false;
}

static void collect_keyword(Tracer *t, Argument argument) {
    Variable *keywords = frame_slot(t, body_parameter(t->at.frame->body, "keywords")->slot);
    if (keywords->state != SET)
        *keywords = (Variable){SET, new_dict(t)};
    dict_set(t, keywords->value.dict, STRING(argument.keyword), argument.value);
}

static bool give_keyword(Binder *binder, Argument argument) {
    Tracer *t = binder->t;
    const Body *body = t->at.frame->body;
    if (binder->forms & ANY_KEYWORD) {
        collect_keyword(t, argument);
        return true;
    }
    const Parameter *parameter = body_parameter(body, argument.keyword);
    if (!parameter && binder->extras && !strcmp(argument.keyword, "axis"))
        parameter = body_parameter(body, "dim");
    if (!parameter && binder->extras && !strcmp(argument.keyword, "keepdims"))
        parameter = body_parameter(body, "keepdim");
    if (parameter && (!parameter->is_rest || parameter->accepts))
        return give(binder, parameter, argument);
    if (give_extra(binder, argument))
        return true;
    if (!binder->is_final)
        return false;
    NearMiss search = {.word = argument.keyword};
    Text all = {.arena = t->arena};
    VEC_EACH (other, body->parameters) {
        if (strcmp(other->name, "self") != 0) {
            near_miss_offer(&search, other->name);
            text_printf(&all, "%s%s", all.length ? ", " : "it takes: ", other->name);
        }
    }
    return mismatch(binder, argument.span, CODE_BAD_ARGUMENT, suggestion(t, &search, all.data),
                    "has no argument `%s`", argument.keyword);
}

static bool fill_defaults(Binder *binder) {
    Tracer *t = binder->t;
    VEC_EACH (parameter, t->at.frame->body->parameters) {
        if (frame_slot(t, parameter->slot)->state == SET)
            continue;
        if (!parameter->preset && !parameter->is_rest)
            return mismatch(binder, (Span){0},
                            t->at.settings ? CODE_MISSING_KEY : CODE_BAD_ARGUMENT, NULL,
                            "needs the argument `%s`", parameter->name);
        Object value = parameter->is_rest ? new_tuple(t, 0, NULL) : evaluate(t, parameter->preset);
        coerce(binder, parameter, &value);
        *frame_slot(t, parameter->slot) = (Variable){SET, value};
    }
    return true;
}

static bool bind_all(Binder *binder, Arguments arguments) {
    spend(binder->t, arguments.count);
    if (!give_positional(binder, arguments))
        return false;
    VEC_EACH (argument, arguments)
        if (argument->keyword && !give_keyword(binder, *argument))
            return false;
    return fill_defaults(binder);
}

void bind_arguments(Tracer *t, Arguments arguments) {
    bind_all(&(Binder){.t = t, .forms = VARYING, .reads_scalars = true, .is_final = true},
             arguments);
}

static bool try_overload(Binder *binder, const Definition *definition, Arguments arguments,
                         Frame *frame) {
    Position before = binder->t->at;
    *frame = (Frame){.body = definition->body, .row_data = definition->data};
    *binder->extras = (Extras){NONE, NONE, NONE};
    binder->forms = definition->forms | (definition->run ? 0 : VARYING);
    push_frame(binder->t, frame);
    if (bind_all(binder, arguments))
        return true;
    binder->t->at = before;
    return false;
}

const Definition *bind_overload(Tracer *t, const Overloads *overloads, Arguments arguments,
                                Frame *frame, Extras *extras) {
    const Definition *nearest = overloads->overloads.items[0];
    int best_progress = 0;
    for (int pass = 0; pass < 3 && overloads->overloads.count > 1; pass++) {
        VEC_EACH (definition, overloads->overloads) {
            Binder binder = {
                .t = t, .extras = extras, .is_exact = pass == 0, .reads_scalars = pass == 2};
            if (try_overload(&binder, *definition, arguments, frame))
                return *definition;
            if (binder.progress > best_progress) {
                best_progress = binder.progress;
                nearest = *definition;
            }
        }
    }
    Binder binder = {.t = t,
                     .extras = extras,
                     .reads_scalars = true,
                     .is_method = overloads->is_method,
                     .is_final = true};
    try_overload(&binder, nearest, arguments, frame);
    return nearest;
}
