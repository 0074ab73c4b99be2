/* Derives the facts of each value from those of its operands, on demand. */
#include "frontend/tensor/facts.h"

static Facts derive(const Function *function, const Value *value, const Facts *earlier) {
    Facts facts = {0};
    for (int i = 0; i < value->arg_count; i++) {
        Facts arg = earlier[value->args[i]->id];
        facts.is_tracked |= arg.is_tracked;
        if (arg.device != DEVICE_NONE && arg.device != facts.device)
            facts.device = facts.device == DEVICE_NONE ? arg.device : DEVICE_END;
    }
    if (value->op == OP_INPUT) {
        facts.device = function->inputs.items[value->attr.port].pin;
    } else if (value->op == OP_LOAD) {
        facts.is_tracked = function->kind == ENTRY_TRAIN && value->attr.global->group >= 0;
        facts.device = value->attr.global->device;
    } else if (value->op == OP_PLACE) {
        facts.is_tracked = earlier[value->args[0]->id].is_tracked;
        facts.device =
            value->arg_count == 1 ? value->attr.pin.device : earlier[value->args[1]->id].device;
    } else if (value->op == OP_SURROGATE) {
        facts.is_tracked = earlier[value->args[1]->id].is_tracked;
    }
    facts.is_tracked &= dtype_is_float(value->type.dtype) && value->op != OP_DETACH;
    return facts;
}

Facts value_facts(Tracer *t, const Value *value) {
    const Function *function = t->b->function;
    while (t->facts.count <= value->id)
        VEC_PUSH(t->arena, t->facts,
                 derive(function, function->values.items[t->facts.count], t->facts.items));
    return t->facts.items[value->id];
}
