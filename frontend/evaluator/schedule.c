/*
 * Python's arithmetic on the numbers of a learning-rate schedule, which exist only at run time.
 * Each is an f64, which holds a step count, and a truth value as 0 or 1, exactly.
 */
#include "frontend/evaluator/evaluator.h"

Object scheduled(Value *value) {
    return (Object){.kind = OBJ_RUNTIME_NUMBER, .runtime_number = value};
}

Value *scheduled_value(Tracer *t, Object number) {
    mark_origin(t);
    if (!is_real(number) && !is_varying(number))
        reject(t, CODE_BAD_VALUE, NULL, "a number that varies works with real numbers, not with %s",
               kind_name(number));
    return number_value(t, number);
}

static Value *truth(Builder *b, Op op, Value *x, Value *y) {
    return ir_cast(b, ir_binary(b, op, x, y), DT_F64);
}

/* The remainder that has the divisor's sign. */
static Value *modulo(Builder *b, Value *x, Value *y) {
    Value *rest = ir_binary(b, OP_REM, x, y);
    Value *has_wrong_sign = ir_binary_number(b, OP_LT, ir_mul(b, rest, y), 0);
    return ir_select(b, has_wrong_sign, ir_add(b, rest, y), rest);
}

static Value *operate(Tracer *t, Operator op, Value *x, Value *y) {
    Builder *b = t->b;
    switch (op) {
    case OPERATOR_ADD: return ir_add(b, x, y);
    case OPERATOR_SUB: return ir_sub(b, x, y);
    case OPERATOR_MUL: return ir_mul(b, x, y);
    case OPERATOR_DIV: return ir_div(b, x, y);
    case OPERATOR_MOD: return modulo(b, x, y);
    case OPERATOR_FLOOR_DIV:
        return ir_unary(b, OP_ROUND, ir_div(b, ir_sub(b, x, modulo(b, x, y)), y));
    case OPERATOR_POW: return ir_binary(b, OP_POW, x, y);
    case OPERATOR_EQ: return truth(b, OP_EQ, x, y);
    case OPERATOR_NE: return truth(b, OP_NE, x, y);
    case OPERATOR_LT: return truth(b, OP_LT, x, y);
    case OPERATOR_LE: return truth(b, OP_LE, x, y);
    case OPERATOR_GT: return truth(b, OP_LT, y, x);
    case OPERATOR_GE: return truth(b, OP_LE, y, x);
    default:
        reject(t, CODE_UNSUPPORTED, "use arithmetic, `and` and `or`",
               "`%s` cannot be used on a number that varies at run time",
               operator_info(op)->spelling);
    }
}

Object scheduled_binary(Tracer *t, Operator op, Object x, Object y) {
    Value *left = scheduled_value(t, x);
    return scheduled(operate(t, op, left, scheduled_value(t, y)));
}

Object chosen_number(Tracer *t, Value *value, Object x, Object y) {
    ScalarType type = result_type(OBJECTS(x, y));
    NumberFacts facts = {t->b->function, .is_whole = type <= DT_I64, .is_bool = type == DT_BOOL};
    Object number = scheduled(value);
    number.about = arena_copy(t->arena, &facts, sizeof facts);
    return number;
}

Object scheduled_choice(Tracer *t, Object condition, Object if_true, Object if_false) {
    Value *holds = ir_cast(t->b, scheduled_value(t, condition), DT_BOOL);
    Value *first = scheduled_value(t, if_true);
    Value *chosen = ir_select(t->b, holds, first, scheduled_value(t, if_false));
    return chosen_number(t, chosen, if_true, if_false);
}

/*
 * An index out of range gives NaN, which stops the run if it reaches the rate. It must not stop it
 * from the side of a conditional expression that is not chosen.
 */
Object scheduled_item(Tracer *t, Object sequence, Object index) {
    int64_t length = length_of(t, sequence);
    Object result = FLOAT(__builtin_nan(""));
    for (int64_t i = -length; i < length; i++) {
        Object is_chosen = scheduled_binary(t, OPERATOR_EQ, index, INT(i));
        result =
            scheduled_choice(t, is_chosen, item_at(t, sequence, i < 0 ? i + length : i), result);
    }
    return result;
}
