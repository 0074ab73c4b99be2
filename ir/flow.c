#include "ir/flow.h"

#include "ir/rewrite.h"

bool passes_gradient(const Value *value, int operand) {
    switch (value->op) {
    case OP_DETACH:
    case OP_PLACEHOLDER:
    case OP_UPDATE: return false;
    case OP_SURROGATE: return operand == 1;
    case OP_GRADIENT: return operand == 0;
    case OP_CUSTOM_GRADIENT:
        return operand >= CUSTOM_FIRST_INPUT && (operand - CUSTOM_FIRST_INPUT) % 2 == 0;
    default:
        return operand < read_count(value) && dtype_is_float(value->type.dtype) &&
               dtype_is_float(value->args[operand]->type.dtype);
    }
}

Dim operand_reach(const Value *value, int operand, Dim reach) {
    if (value->op != OP_MERGE)
        return reach;
    return dim_and(reach, operand ? dim_not(value->attr.dim) : value->attr.dim);
}

Value *custom_placeholder(const Value *custom, int operand) {
    Value *value = custom->args[operand];
    return value->op == OP_COPY ? value->args[0] : value;
}

bool has_backward(const Function *function) {
    VEC_EACH (value, function->values)
        if ((*value)->op == OP_BACKWARD)
            return true;
    return false;
}

/* By id: whether the value lies in the body of a custom gradient, which runs only as a copy. */
static bool *find_bodies(const Function *function) {
    bool *in_body = NEW_ARRAY(function->program->ctx->arena, bool, function->id_limit);
    int start = function->values.count;
    for (int id = start - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        in_body[id] = id > start;
        if (value->op == OP_CUSTOM_GRADIENT)
            start = MIN(start, custom_placeholder(value, CUSTOM_SEED)->id);
    }
    return in_body;
}

static Value *drop_marker(Builder *b, Value *value, void *state) {
    (void)b;
    const bool *in_body = state;
    switch (value->op) {
    case OP_DETACH:
    case OP_SURROGATE:
    case OP_TRACK:
    case OP_PLACEHOLDER:
    case OP_CUSTOM_GRADIENT: return value->args[0];
    case OP_ASSERT: return in_body[value->id] ? NULL : value;
    default: return value;
    }
}

void drop_gradient_markers(Function *function) {
    rewrite_function(function, drop_marker, find_bodies(function));
}
