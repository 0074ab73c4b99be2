/* Brings values of the setup, such as consts, into the entry point that is being built. */
#include "frontend/tensor/storage.h"

static void import_one(Tracer *t, const Value *value) {
    if (value->op == OP_RANDOM && t->b->function->kind != ENTRY_INIT &&
        t->b->function->kind != ENTRY_RESET)
        reject(t, CODE_UNSUPPORTED, "declare it under `buffers`",
               "forward cannot use a random tensor that is a const or a module's argument");
    Value **args = NEW_ARRAY(t->arena, Value *, value->arg_count);
    for (int i = 0; i < value->arg_count; i++)
        args[i] = t->imported[value->args[i]->id];
    Builder builder = {.function = t->b->function, .origin = value->origin, .guard = value->guard};
    t->imported[value->id] = ir_clone(&builder, value, args);
}

void add_assertion(Tracer *t, Value *condition, const char *message) {
    Value *assertion = ir_assert(t->b, condition, message);
    if (t->b->function != t->setup)
        return;
    void **slot = table_slot(&t->setup_assertions, &assertion->origin, sizeof assertion->origin);
    Values *assertions = *slot = *slot ? *slot : NEW(t->arena, Values);
    VEC_PUSH(t->arena, *assertions, assertion);
}

/* An expression's assertions go wherever its values do. */
static void push_assertions(Tracer *t, const Origin *origin, Values *stack) {
    const Values *assertions = *table_slot(&t->setup_assertions, &origin, sizeof origin);
    for (int i = 0; assertions && i < assertions->count; i++)
        if (!t->imported[assertions->items[i]->id])
            VEC_PUSH(t->arena, *stack, assertions->items[i]);
}

/* Makes a value of the setup again, with all that it depends on, in the current entry point. */
static Value *import(Tracer *t, Value *root) {
    if (!t->imported)
        t->imported = NEW_ARRAY(t->arena, Value *, t->setup->values.count);
    if (t->imported[root->id])
        return t->imported[root->id];
    Values stack = {0};
    VEC_PUSH(t->arena, stack, root);
    while (stack.count) {
        const Value *value = VEC_LAST(stack);
        int height = stack.count;
        for (int i = value->arg_count - 1; i >= 0; i--)
            if (!t->imported[value->args[i]->id])
                VEC_PUSH(t->arena, stack, value->args[i]);
        if (stack.count > height)
            continue;
        stack.count--;
        if (t->imported[value->id])
            continue;
        import_one(t, value);
        push_assertions(t, value->origin, &stack);
    }
    return t->imported[root->id];
}

Value *value_here(Tracer *t, Value *value, const Function *function) {
    return function == t->b->function ? value : import(t, value);
}
