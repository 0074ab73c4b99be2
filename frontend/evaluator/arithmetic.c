/* Python's operators. Those on tensors go to the library's operations. */
#include <complex.h>
#include <math.h>
#include <string.h>

#include "frontend/evaluator/evaluator.h"
#include "frontend/evaluator/iterator.h"

static _Noreturn void reject_operands(Tracer *t, Operator op, Object x, Object y) {
    reject(t, CODE_BAD_VALUE, NULL, "`%s` does not work on %s and %s", operator_info(op)->spelling,
           kind_name(x), kind_name(y));
}

static _Noreturn void reject_large_int(Tracer *t) {
    reject(t, CODE_LIMIT, "use floats, as in `2.0 ** 64`", "this int does not fit in 64 bits");
}

static void check_divisor(Tracer *t, bool is_zero) {
    if (is_zero)
        reject(t, CODE_BAD_VALUE, NULL, "this divides by zero");
}

int64_t truncate_to_int(Tracer *t, double number) {
    if (!isfinite(number))
        reject(t, CODE_BAD_VALUE, NULL, "%s cannot become an int", object_text(t, FLOAT(number)));
    if (number < -0x1p63 || number >= 0x1p63)
        reject_large_int(t);
    return (int64_t)number;
}

bool is_true(Tracer *t, Object x) {
    require_settled(t, x);
    if (is_tensor(x) || is_varying(x))
        return decide(t, condition_of(t, x), "this condition");
    note_decision(t, OPERATOR_NE, x, INT(0));
    if (is_number(x))
        return real_part(x) != 0 || imag_part(x) != 0;
    if (x.kind == OBJ_STRING)
        return *x.string;
    return is_iterable(x) ? length_of(t, x) > 0 : !is_none(x);
}

static int64_t narrow(Tracer *t, __int128 number) {
    if (number < INT64_MIN || number > INT64_MAX)
        reject_large_int(t);
    return (int64_t)number;
}

static int64_t int_power(Tracer *t, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent; exponent >>= 1) {
        if (exponent & 1)
            result = narrow(t, (__int128)result * base);
        if (exponent > 1)
            base = narrow(t, (__int128)base * base);
    }
    return result;
}

static Object complex_binary(Tracer *t, Operator op, Object x, Object y) {
    double complex a = real_part(x), b = real_part(y), result;
    __imag__ a = imag_part(x);
    __imag__ b = imag_part(y);
    switch (op) {
    case OPERATOR_ADD: result = a + b; break;
    case OPERATOR_SUB: result = a - b; break;
    case OPERATOR_MUL: result = a * b; break;
    case OPERATOR_DIV:
        check_divisor(t, b == 0);
        result = a / b;
        break;
    case OPERATOR_POW: result = b == 0 ? 1 : b == 2 ? a * a : cpow(a, b); break;
    default: reject_operands(t, op, x, y);
    }
    return COMPLEX(creal(result), cimag(result));
}

static double float_modulo(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static Object float_binary(Tracer *t, Operator op, Object x, Object y) {
    double a = real_part(x), b = real_part(y);
    check_divisor(t, op >= OPERATOR_DIV && op <= OPERATOR_MOD && b == 0);
    switch (op) {
    case OPERATOR_ADD: return FLOAT(a + b);
    case OPERATOR_SUB: return FLOAT(a - b);
    case OPERATOR_MUL: return FLOAT(a * b);
    case OPERATOR_DIV: return FLOAT(a / b);
    case OPERATOR_MOD: return FLOAT(float_modulo(a, b));
    case OPERATOR_FLOOR_DIV: {
        double rest = fmod(a, b);
        return FLOAT(nearbyint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0)));
    }
    case OPERATOR_POW:
        check_divisor(t, a == 0 && b < 0);
        return a < 0 && isfinite(a) && b > floor(b) ? complex_binary(t, op, x, y)
                                                    : FLOAT(pow(a, b));
    default: reject_operands(t, op, x, y);
    }
}

static Object int_binary(Tracer *t, Operator op, Object x, Object y) {
    __int128 a = x.integer, b = y.integer;
    ObjectKind bits = x.kind == OBJ_BOOL && y.kind == OBJ_BOOL ? OBJ_BOOL : OBJ_INT;
    if ((op == OPERATOR_SHL || op == OPERATOR_SHR) && b < 0)
        reject(t, CODE_BAD_VALUE, NULL, "a shift cannot be negative");
    switch (op) {
    case OPERATOR_OR: return (Object){bits, .integer = x.integer | y.integer};
    case OPERATOR_XOR: return (Object){bits, .integer = x.integer ^ y.integer};
    case OPERATOR_AND: return (Object){bits, .integer = x.integer & y.integer};
    case OPERATOR_SHL: return INT(narrow(t, a * ((__int128)1 << MIN(b, 64))));
    case OPERATOR_SHR: return INT(x.integer >> MIN(b, 63));
    case OPERATOR_ADD: return INT(narrow(t, a + b));
    case OPERATOR_SUB: return INT(narrow(t, a - b));
    case OPERATOR_MUL: return INT(narrow(t, a * b));
    case OPERATOR_FLOOR_DIV:
    case OPERATOR_MOD: {
        check_divisor(t, b == 0);
        __int128 quotient = a / b - (a % b != 0 && (a < 0) != (b < 0));
        return INT(narrow(t, op == OPERATOR_MOD ? a - quotient * b : quotient));
    }
    case OPERATOR_POW:
        return b < 0 ? float_binary(t, op, x, y) : INT(int_power(t, x.integer, y.integer));
    default: return float_binary(t, op, x, y);
    }
}

static Object repeated(Tracer *t, Object x, int64_t times) {
    int64_t length = x.kind == OBJ_STRING ? (int64_t)strlen(x.string) : length_of(t, x);
    int64_t count = narrow(t, (__int128)length * MAX(times, 0));
    Object result = new_tuple(t, count, NULL);
    if (x.kind == OBJ_STRING) {
        char *string = arena_alloc(t->arena, (size_t)count + 1);
        for (int64_t i = 0; i < count; i++)
            string[i] = x.string[i % length];
        return STRING(string);
    }
    for (int64_t i = 0; i < count; i++)
        result.sequence->items[i] = x.sequence->items[i % length];
    result.kind = x.kind;
    return result;
}

static Object joined(Tracer *t, Object x, Object y) {
    if (x.kind == OBJ_STRING) {
        spend(t, (int64_t)(strlen(x.string) + strlen(y.string)));
        return STRING(arena_printf(t->arena, "%s%s", x.string, y.string));
    }
    const Sequence *first = x.sequence, *second = y.sequence;
    Object result = new_tuple(t, length_of(t, x) + length_of(t, y), NULL);
    for (int i = 0; i < result.sequence->count; i++)
        result.sequence->items[i] =
            i < first->count ? first->items[i] : second->items[i - first->count];
    result.kind = x.kind;
    result.sequence->is_size = first->is_size;
    return result;
}

static bool is_same(Tracer *t, Object x, Object y) {
    require_settled(t, x);
    require_settled(t, y);
    if (x.kind != y.kind)
        return false;
    if (x.kind == OBJ_DEVICE && (x.beside || y.beside))
        reject(t, CODE_UNSUPPORTED, "write `.to(...)` with no test: it copies only where it must",
               "devices cannot be compared, since they are worked out after the statements");
    switch (x.kind) {
    case OBJ_NONE:
    case OBJ_ELLIPSIS: return true;
    case OBJ_BOOL:
    case OBJ_INT: return x.integer == y.integer;
    case OBJ_FLOAT:
    case OBJ_COMPLEX: return x.real == y.real && imag_part(x) == imag_part(y);
    case OBJ_STRING:
    case OBJ_NAMESPACE:
        spend(t, (int64_t)strlen(x.string) / 16);
        return !strcmp(x.string, y.string);
    case OBJ_TUPLE:
    case OBJ_LIST:
    case OBJ_SLICE: return x.sequence == y.sequence;
    case OBJ_DICT: return x.dict == y.dict;
    case OBJ_OPTIONAL: return false;
    case OBJ_OPTIMIZER: return x.optimizer == y.optimizer;
    case OBJ_RANGE:
        return x.range->start == y.range->start && x.range->step == y.range->step &&
               x.range->count == y.range->count && dim_equal(x.range->first, y.range->first) &&
               dim_equal(x.range->length, y.range->length);
    case OBJ_ITERATOR: return x.iterator == y.iterator;
    case OBJ_DTYPE: return x.dtype == y.dtype;
    case OBJ_DEVICE: return x.device == y.device;
    case OBJ_TENSOR: return x.tensor == y.tensor;
    case OBJ_MODULE: return x.module == y.module;
    case OBJ_CLASS: return x.class == y.class;
    case OBJ_FUNCTION: return x.callable == y.callable;
    case OBJ_SIZE: return dim_equal(x.dim, y.dim);
    case OBJ_RUNTIME_NUMBER: return x.runtime_number == y.runtime_number;
    }
    return false;
}

static bool holds(Operator op, long double a, long double b) {
    switch (op) {
    case OPERATOR_EQ: return a == b;
    case OPERATOR_NE: return a != b;
    case OPERATOR_LT: return a < b;
    case OPERATOR_LE: return a <= b;
    case OPERATOR_GT: return a > b;
    default: return a >= b;
    }
}

/* A long double holds any int64 as it is. */
static long double exact(Object x) {
    return is_integer(x) ? (long double)x.integer : x.real;
}

static Object compare_sequences(Tracer *t, Operator op, const Sequence *x, const Sequence *y) {
    int i = 0;
    descend(t);
    for (; i < x->count && i < y->count; i++) {
        spend(t, 1);
        if (!is_same(t, x->items[i], y->items[i]) &&
            !is_true(t, apply_binary(t, OPERATOR_EQ, x->items[i], y->items[i])))
            break;
    }
    Object result = i == x->count || i == y->count ? BOOL(holds(op, x->count, y->count))
                                                   : apply_binary(t, op, x->items[i], y->items[i]);
    t->at.depth--;
    return result;
}

static Object equate_sequences(Tracer *t, Operator op, const Sequence *x, const Sequence *y) {
    Dim all = DIM(x->count == y->count);
    descend(t);
    for (int i = 0; i < x->count && !dim_equal(all, 0); i++) {
        spend(t, 1);
        if (!is_same(t, x->items[i], y->items[i]))
            all = dim_and(all,
                          condition_of(t, apply_binary(t, OPERATOR_EQ, x->items[i], y->items[i])));
    }
    t->at.depth--;
    return condition_object(op == OPERATOR_EQ ? all : dim_not(all));
}

static Object compare(Tracer *t, Operator op, Object x, Object y) {
    if (is_real(x) && is_real(y))
        return BOOL(holds(op, exact(x), exact(y)));
    if (x.kind == OBJ_STRING && y.kind == OBJ_STRING) {
        int order = strcmp(x.string, y.string);
        return BOOL(holds(op, order, 0));
    }
    require_whole(t, x);
    require_whole(t, y);
    if (is_sequence(x) && x.kind == y.kind)
        return op == OPERATOR_EQ || op == OPERATOR_NE
                   ? equate_sequences(t, op, x.sequence, y.sequence)
                   : compare_sequences(t, op, x.sequence, y.sequence);
    if (op != OPERATOR_EQ && op != OPERATOR_NE)
        reject_operands(t, op, x, y);
    if (x.kind == OBJ_DICT && y.kind == OBJ_DICT)
        return BOOL(dicts_equal(t, x.dict, y.dict) == (op == OPERATOR_EQ));
    bool is_equal = is_number(x) && is_number(y)
                        ? real_part(x) == real_part(y) && imag_part(x) == imag_part(y)
                        : is_same(t, x, y);
    return BOOL(is_equal == (op == OPERATOR_EQ));
}

static Object contains(Tracer *t, Object container, Object x) {
    if (container.kind == OBJ_STRING && x.kind == OBJ_STRING)
        return BOOL(strstr(container.string, x.string));
    if (container.kind == OBJ_DICT)
        return BOOL(dict_find(t, container.dict, x));
    Object found = BOOL(false);
    Object items = iterator_over(t, container);
    for (Object item; next_item(t, items, &item);) {
        Object is_equal = is_same(t, x, item) ? BOOL(true) : apply_binary(t, OPERATOR_EQ, x, item);
        if (is_runtime_number(is_equal) || is_runtime_number(found))
            found = scheduled_choice(t, is_equal, is_equal, found);
        else if (is_equal.kind == OBJ_SIZE)
            found = apply_binary(t, OPERATOR_OR, found, is_equal);
        else if (is_true(t, is_equal))
            return BOOL(true);
    }
    return found;
}

void note_decision(Tracer *t, Operator op, Object x, Object y) {
    if (!is_real(x) || !is_real(y) || x.kind == OBJ_BOOL || !(in_user_code(t) || t->at.in_python) ||
        !(t->b->function->flags & ENTRY_INFERS))
        return;
    Decision decision = {t->at.span, .x = real_part(x), .y = real_part(y)};
    switch (op) {
    case OPERATOR_EQ:
    case OPERATOR_NE: decision.op = OP_EQ; break;
    case OPERATOR_LT:
    case OPERATOR_GE: decision.op = OP_LT; break;
    case OPERATOR_LE:
    case OPERATOR_GT: decision.op = OP_LE; break;
    case OPERATOR_FLOOR_DIV: decision.op = OP_DIV; break;
    case OPERATOR_MOD: decision.op = OP_REM; break;
    default: return;
    }
    VEC_PUSH(t->arena, t->b->function->decisions, decision);
}

static Object invoke_operator(Tracer *t, Operator op, int count, const Object *operands) {
    const char *subject = t->at.subject;
    t->at.subject = subject ? subject : operator_info(op)->spelling;
    Object result = invoke(t, operator_info(op)->operation, count, operands);
    t->at.subject = subject;
    return result;
}

static bool is_operand(Object x) {
    return is_tensor(x) || is_number(x) || is_varying(x);
}

static bool is_repeatable(Object x) {
    return is_sequence(x) || x.kind == OBJ_STRING;
}

Object apply_binary(Tracer *t, Operator op, Object x, Object y) {
    if (x.kind == OBJ_OPTIONAL || y.kind == OBJ_OPTIONAL) {
        if (op == OPERATOR_IS || op == OPERATOR_EQ)
            return condition_object(is_same_optional(t, x, y));
        if (op == OPERATOR_IS_NOT || op == OPERATOR_NE)
            return condition_object(dim_not(is_same_optional(t, x, y)));
        require_settled(t, x.kind == OBJ_OPTIONAL ? x : y);
    }
    if (op == OPERATOR_IS || op == OPERATOR_IS_NOT)
        return BOOL(is_same(t, x, y) == (op == OPERATOR_IS));
    if (op == OPERATOR_IN)
        return contains(t, y, x);
    if (op == OPERATOR_NOT_IN)
        return apply_binary(t, OPERATOR_EQ, contains(t, y, x), BOOL(false));
    /* PyTorch rounds twice in `2 / tensor`, which it takes for `tensor.reciprocal() * 2`. */
    if (op == OPERATOR_DIV && is_tensor(y) && !is_tensor(x) && is_operand(x) && in_user_code(t))
        return invoke_operator(t, OPERATOR_MUL,
                               OBJECTS(invoke_operator(t, op, OBJECTS(INT(1), y)), x));
    if ((is_tensor(x) || is_tensor(y)) && is_operand(x) && is_operand(y))
        return invoke_operator(t, op, OBJECTS(x, y));
    if ((is_varying(x) || is_varying(y)) && is_operand(x) && is_operand(y))
        return varying_binary(t, op, x, y);
    note_decision(t, op, x, y);
    if (is_comparison(op))
        return compare(t, op, x, y);
    if (is_integer(x) && is_integer(y))
        return int_binary(t, op, x, y);
    if (is_real(x) && is_real(y))
        return float_binary(t, op, x, y);
    if (is_number(x) && is_number(y))
        return complex_binary(t, op, x, y);
    if (op == OPERATOR_ADD && is_repeatable(x) && x.kind == y.kind)
        return joined(t, x, y);
    if (op == OPERATOR_OR && x.kind == OBJ_DICT && y.kind == OBJ_DICT)
        return apply_update(t, op, invoke(t, "python.dict", OBJECTS(x)), y);
    if (op == OPERATOR_MUL && is_repeatable(x) && is_integer(y))
        return repeated(t, x, y.integer);
    if (op == OPERATOR_MUL && is_integer(x) && is_repeatable(y))
        return repeated(t, y, x.integer);
    reject_operands(t, op, x, y);
}

Object apply_unary(Tracer *t, Operator op, Object x) {
    if (is_tensor(x))
        return invoke_operator(t, op, OBJECTS(x));
    if (op == OPERATOR_INVERT && is_integer(x))
        return INT(~x.integer);
    if (op == OPERATOR_INVERT && x.kind == OBJ_SIZE)
        return size_object(dim_sub(-1, x.dim));
    if (op == OPERATOR_INVERT || !(is_number(x) || is_varying(x)))
        reject(t, CODE_BAD_VALUE, NULL, "`%s` does not work on %s", operator_info(op)->spelling,
               kind_name(x));
    if (x.kind == OBJ_COMPLEX)
        return op == OPERATOR_NEG ? COMPLEX(-x.real, -x.imag) : x;
    return apply_binary(t, OPERATOR_MUL, x, INT(op == OPERATOR_NEG ? -1 : 1));
}

Object apply_update(Tracer *t, Operator op, Object x, Object y) {
    if (x.kind == OBJ_LIST && (op == OPERATOR_ADD || op == OPERATOR_MUL)) {
        Sequence *list = mutable_list(t, x);
        if (op == OPERATOR_ADD)
            splice(t, list, list->count, 0, list_of(t, y).sequence);
        else
            splice(t, list, 0, list->count, apply_binary(t, op, x, y).sequence);
        return x;
    }
    if (x.kind == OBJ_DICT && op == OPERATOR_OR) {
        dict_update(t, x.dict, y);
        return x;
    }
    Object result = apply_binary(t, op, x, y);
    if (!is_tensor(x) || op == OPERATOR_MATMUL)
        return result;
    const char *subject = t->at.subject;
    if (!subject)
        t->at.subject = arena_printf(t->arena, "%s=", operator_info(op)->spelling);
    write_in_place(t, x, result);
    t->at.subject = subject;
    return x;
}
