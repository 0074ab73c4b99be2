/* Python's built-in functions, and the methods of lists. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/evaluator/iterator.h"
#include "frontend/evaluator/module.h"

static Object varying_range(Tracer *t, Dim start, Dim stop, int64_t step) {
    Dim distance = step > 0 ? dim_sub(stop, start) : dim_sub(start, stop);
    Dim length = dim_ceil_div(dim_larger(distance, 0), dim_abs(DIM(step)));
    return new_range(t, (Range){.step = step, .varies = true, .first = start, .length = length});
}

static Object range(Tracer *t) {
    bool has_start = has_arg(t, "stop");
    Object first = has_start ? arg(t, "start") : INT(0), end = arg(t, has_start ? "stop" : "start");
    int64_t step = index_number(t, arg(t, "step"));
    if (step == 0)
        fail(t, CODE_BAD_ARGUMENT, "cannot have a step of 0");
    if (is_varying(first) || is_varying(end))
        return varying_range(t, dim_of_object(first), dim_of_object(end), step);
    __int128 count = ((__int128)end.integer - first.integer + step + (step > 0 ? -1 : 1)) / step;
    return new_range(t,
                     (Range){first.integer, step, .count = (int64_t)MIN(MAX(count, 0), INT64_MAX)});
}

static Object len(Tracer *t) {
    Object x = arg(t, "obj");
    return size_object(varying_length_of(t, x));
}

static Object list(Tracer *t) {
    Object items = list_of(t, arg(t, "iterable"));
    items.kind = row_data(t);
    return items;
}

static Object slice(Tracer *t) {
    const Sequence *given = sequence_arg(t, "bounds");
    if (given->count < 1 || given->count > 3)
        fail(t, CODE_BAD_ARGUMENT, "takes 1 to 3 arguments, not %d", given->count);
    Object result = new_tuple(t, 3, NULL);
    for (int i = 0; i < given->count; i++)
        result.sequence->items[i + (given->count == 1)] = given->items[i];
    result.kind = OBJ_SLICE;
    return result;
}

static void reverse_items(Sequence *list) {
    for (int i = 0, j = list->count - 1; i < j; i++, j--) {
        Object item = list->items[i];
        list->items[i] = list->items[j];
        list->items[j] = item;
    }
}

static Object sort_key(Tracer *t, Object item) {
    return has_arg(t, "key") ? call_object(t, arg(t, "key"), positional(t, 1, &item)) : item;
}

static Object precedes(Tracer *t, Operator op, Object x, Object y) {
    spend(t, 1);
    return apply_binary(t, op, sort_key(t, x), sort_key(t, y));
}

/* By insertion, since a comparison may abandon, and qsort would then leak. */
static Object sorted(Tracer *t) {
    Object result = list_of(t, arg(t, "iterable"));
    Operator op = bool_arg(t, "reverse") ? OPERATOR_GT : OPERATOR_LT;
    Object *items = result.sequence->items;
    for (int i = 1; i < result.sequence->count; i++) {
        Object item = items[i];
        int place = i;
        for (; place > 0 && is_true(t, precedes(t, op, item, items[place - 1])); place--)
            items[place] = items[place - 1];
        items[place] = item;
    }
    return result;
}

static Object extreme(Tracer *t) {
    const Sequence *items = sequence_arg(t, "values");
    if (items->count == 1)
        items = list_of(t, items->items[0]).sequence;
    if (items->count == 0 && !has_arg(t, "default"))
        fail(t, CODE_BAD_ARGUMENT, "is given nothing to choose from");
    Object best = items->count ? items->items[0] : arg(t, "default");
    for (int i = 1; i < items->count; i++) {
        Object item = items->items[i], is_better = precedes(t, row_data(t), item, best);
        if (is_better.kind == OBJ_SIZE && !has_arg(t, "key"))
            best = choose_extreme(row_data(t), item, best);
        else if (is_runtime_number(is_better) && !has_arg(t, "key"))
            best = scheduled_choice(t, is_better, item, best);
        else
            best = merge_objects(t, settled(t, condition_of(t, is_better)), item, best);
    }
    return best;
}

static Object fold(Tracer *t) {
    Object items = iterator_over(t, arg(t, "iterable")), total = arg(t, "start"), item;
    Guard guard = t->b->guard;
    for (Dim exists; !dim_equal(exists = next_guarded_item(t, items, &item), 0);) {
        Object next = apply_binary(t, row_data(t), total, item);
        t->b->guard = guard;
        total = merge_objects(t, exists, next, total);
    }
    return total;
}

/* `any` looks for a true item, and `all` for a false one. */
static Object quantify(Tracer *t) {
    Object items = iterator_over(t, arg(t, "iterable")), item;
    Guard guard = t->b->guard;
    Dim is_open = DIM(1);
    while (!dim_equal(is_open, 0) && next_item(t, items, &item)) {
        Dim truth = settled(t, condition_of(t, item));
        is_open = dim_and(is_open, row_data(t) ? dim_not(truth) : truth);
        t->b->guard = guard_and(guard, is_open);
    }
    t->b->guard = guard;
    return condition_object(row_data(t) ? dim_not(is_open) : is_open);
}

static Object absolute(Tracer *t) {
    Object x = arg(t, "x");
    if (is_tensor(x))
        return invoke(t, "torch.abs", OBJECTS(x));
    if (x.kind == OBJ_SIZE)
        return size_object(dim_larger(x.dim, dim_neg(x.dim)));
    if (is_runtime_number(x) && is_whole_number(x))
        return invoke(t, "python.max", OBJECTS(x, apply_unary(t, OPERATOR_NEG, x)));
    if (is_integer(x))
        return apply_unary(t, x.integer < 0 ? OPERATOR_NEG : OPERATOR_PLUS, x);
    return x.kind == OBJ_COMPLEX ? FLOAT(hypot(x.real, x.imag))
                                 : invoke(t, "math.fabs", OBJECTS(x));
}

static Object power(Tracer *t) {
    return apply_binary(t, OPERATOR_POW, arg(t, "base"), arg(t, "exp"));
}

static Object divmod(Tracer *t) {
    Object x = arg(t, "x"), y = arg(t, "y"), quotient = apply_binary(t, OPERATOR_FLOOR_DIV, x, y);
    return new_tuple(t, OBJECTS(quotient, apply_binary(t, OPERATOR_MOD, x, y)));
}

/* `int` and `float` read strings too: `float('inf')`. */
static Object number_arg(Tracer *t) {
    Object x = arg(t, "x");
    if (x.kind != OBJ_STRING)
        return real_arg(t, "x");
    char *end;
    double number = strtod(x.string, &end);
    if (end == x.string || end[strspn(end, " ")] || strpbrk(x.string, "xX("))
        fail(t, CODE_BAD_ARGUMENT, "cannot read a number in %s", describe(t, x));
    return FLOAT(number);
}

static Object to_int(Tracer *t) {
    return invoke(t, "math.trunc", OBJECTS(number_arg(t)));
}

static Object to_float(Tracer *t) {
    Object x = number_arg(t);
    return is_varying(x) ? varying_binary(t, OPERATOR_MUL, x, FLOAT(1)) : FLOAT(real_part(x));
}

static Object to_complex(Tracer *t) {
    return COMPLEX(float_arg(t, "real"), float_arg(t, "imag"));
}

static Object to_bool(Tracer *t) {
    Object x = arg(t, "x");
    return is_varying(x) ? varying_binary(t, OPERATOR_NE, x, INT(0))
                         : condition_object(condition_of(t, x));
}

static Object to_string(Tracer *t) {
    Object x = arg(t, "object");
    if (x.kind == OBJ_DEVICE)
        fail_with_help(t, CODE_UNSUPPORTED, "leave the test out: new tensors follow their uses",
                       "cannot name a device, since devices are worked out after the statements");
    return STRING(
        arena_printf(t->arena, "%s%s", x.kind == OBJ_DTYPE ? "torch." : "", object_text(t, x)));
}

static Object round_number(Tracer *t) {
    Object x = real_arg(t, "number");
    int64_t digits = has_arg(t, "ndigits") ? int_arg(t, "ndigits") : 0;
    if (digits < 0 || (is_runtime_number(x) && digits))
        fail(t, CODE_UNSUPPORTED, "cannot round this to %s digits", object_text(t, INT(digits)));
    if (is_runtime_number(x)) {
        Object rounded = scheduled(ir_unary(t->b, OP_ROUND, scheduled_value(t, x)));
        return has_arg(t, "ndigits") ? rounded : whole_number(t, rounded);
    }
    if (is_whole(x))
        return x.kind == OBJ_SIZE ? x : INT(x.integer);
    note_decision(t, OPERATOR_FLOOR_DIV, FLOAT(x.real * pow(10, (double)digits) + 0.5), INT(1));
    if (!has_arg(t, "ndigits"))
        return INT(truncate_to_int(t, nearbyint(x.real)));
    return FLOAT(strtod(arena_printf(t->arena, "%.*f", (int)MIN(digits, 400), x.real), NULL));
}

static bool is_instance(Tracer *t, Object x, Object type) {
    static const struct {
        const char *name;
        ObjectKind kind;
    } types[] = {
        {"bool", OBJ_BOOL},           {"int", OBJ_BOOL},   {"int", OBJ_INT},   {"float", OBJ_FLOAT},
        {"complex", OBJ_COMPLEX},     {"str", OBJ_STRING}, {"list", OBJ_LIST}, {"tuple", OBJ_TUPLE},
        {"torch.Tensor", OBJ_TENSOR}, {"dict", OBJ_DICT},
    };
    if (type.kind == OBJ_CLASS)
        return x.kind == OBJ_MODULE && x.module->class == type.class;
    if (is_varying(x)) {
        ScalarType held = result_type(1, &x);
        x = held == DT_BOOL ? BOOL(true) : held == DT_I64 ? INT(0) : FLOAT(0);
    }
    bool is_known = false, matches = false;
    for (int i = 0; i < COUNT_OF(types) && type.kind == OBJ_FUNCTION; i++) {
        if (!strcmp(type.callable->overloads->name, types[i].name)) {
            is_known = true;
            matches |= x.kind == types[i].kind;
        }
    }
    if (!is_known)
        fail(t, CODE_UNSUPPORTED, "cannot test for %s", describe(t, type));
    return matches;
}

static Object isinstance(Tracer *t) {
    Object x = arg(t, "obj"), types = arg(t, "types");
    require_settled(t, x);
    if (types.kind != OBJ_TUPLE)
        return BOOL(is_instance(t, x, types));
    VEC_EACH (type, *types.sequence)
        if (is_instance(t, x, *type))
            return BOOL(true);
    return BOOL(false);
}

static bool probe_attribute(Tracer *t, Object *value) {
    Object owner = arg(t, "obj");
    const char *name = arg(t, "name").string;
    bool is_found = find_attribute(t, owner, name, value);
    if (!is_found && owner.kind == OBJ_MODULE)
        note_missing_attribute(t, owner.module, name);
    return is_found;
}

static Object getattr(Tracer *t) {
    const Sequence *fallback = sequence_arg(t, "default");
    Object owner = arg(t, "obj"), value;
    if (fallback->count == 0)
        return get_attribute(t, owner, arg(t, "name").string);
    return probe_attribute(t, &value) ? value : fallback->items[0];
}

static Object hasattr(Tracer *t) {
    Object value;
    return BOOL(probe_attribute(t, &value));
}

static Object setattr(Tracer *t) {
    set_attribute(t, arg(t, "obj"), arg(t, "name").string, arg(t, "value"));
    return NONE;
}

static Object named_tuple(Tracer *t) {
    const Sequence *items = sequence_arg(t, "items");
    return new_named_tuple(t, arg(t, "fields").string, items->count, items->items);
}

static Object append(Tracer *t) {
    append_to_list(t, arg(t, "self"), arg(t, "object"));
    return NONE;
}

static Object extend(Tracer *t) {
    mutable_list(t, arg(t, "self"));
    apply_update(t, OPERATOR_ADD, arg(t, "self"), arg(t, "iterable"));
    return NONE;
}

static Object insert(Tracer *t) {
    Sequence *items = mutable_list(t, arg(t, "self"));
    int64_t index = int_arg(t, "index");
    index = index < 0 ? MAX(index + items->count, 0) : MIN(index, items->count);
    splice(t, items, index, 0, new_tuple(t, OBJECTS(arg(t, "object"))).sequence);
    return NONE;
}

static Object pop(Tracer *t) {
    Sequence *items = mutable_list(t, arg_at(t, 0));
    int64_t index = wrap_index(t, arg(t, "index"), items->count);
    Object item = items->items[index];
    splice(t, items, index, 1, &(Sequence){0});
    return item;
}

static Object reverse(Tracer *t) {
    Sequence *items = mutable_list(t, arg(t, "self"));
    spend(t, items->count);
    reverse_items(items);
    return NONE;
}

static Object index_of(Tracer *t) {
    const Sequence *items = sequence_arg(t, "self");
    for (int i = 0; i < items->count; i++)
        if (is_true(t, precedes(t, OPERATOR_EQ, items->items[i], arg(t, "value"))))
            return INT(i);
    fail(t, CODE_BAD_ARGUMENT, "does not find %s", describe(t, arg(t, "value")));
}

const Operation builtin_operations[] = {
    {"range(start: int, stop: int = None, step: int = 1)", PYTHON | VARYING, range, 0},
    {"len(obj)", PYTHON, len, 0},
    {"list(iterable=())", PYTHON, list, OBJ_LIST},
    {"tuple(iterable=())", PYTHON, list, OBJ_TUPLE},
    {"slice(*bounds)", PYTHON, slice, 0},
    {"sorted(iterable, *, key=None, reverse: bool = False)", PYTHON, sorted, 0},
    {"min(*values, key=None, default=None)", PYTHON, extreme, OPERATOR_LT},
    {"max(*values, key=None, default=None)", PYTHON, extreme, OPERATOR_GT},
    {"sum(iterable, start=0)", PYTHON, fold, OPERATOR_ADD},
    {"prod(iterable, *, start=1)", MATH, fold, OPERATOR_MUL},
    {"any(iterable)", PYTHON, quantify, true},
    {"all(iterable)", PYTHON, quantify, false},
    {"abs(x)", PYTHON, absolute, 0},
    {"pow(base, exp)", PYTHON, power, 0},
    {"divmod(x, y)", PYTHON, divmod, 0},
    {"round(number, ndigits: int = None)", PYTHON, round_number, 0},
    {"int(x=0)", PYTHON, to_int, 0},
    {"float(x=0)", PYTHON, to_float, 0},
    {"complex(real: float = 0, imag: float = 0)", PYTHON, to_complex, 0},
    {"bool(x=False)", PYTHON, to_bool, 0},
    {"str(object='')", PYTHON, to_string, 0},
    {"isinstance(obj, types)", PYTHON, isinstance, 0},
    {"getattr(obj, name: str, *default)", PYTHON, getattr, 0},
    {"hasattr(obj, name: str)", PYTHON, hasattr, 0},
    {"setattr(obj, name: str, value)", PYTHON, setattr, 0},
    {"named_tuple(fields: str, *items)", INTERNAL, named_tuple, 0},
    {"append(self, object)", LIST, append, 0},
    {"extend(self, iterable)", LIST, extend, 0},
    {"insert(self, index: int, object)", LIST, insert, 0},
    {"pop(self, index: int = -1)", LIST, pop, 0},
    {"reverse(self)", LIST, reverse, 0},
    {"copy(iterable)", LIST, list, OBJ_LIST},
    {"index(self, value)", LIST, index_of, 0},
    {0},
};
