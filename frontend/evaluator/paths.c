/*
 * Joins the paths that conditions at run time have parted. A variable that they left different is
 * merged only when it is read, so one that served a single branch need not fit the other's.
 */
#include "frontend/evaluator/evaluator.h"
#include "frontend/tensor/storage.h"

/* `ways[0]` if the condition holds, else `ways[1]`. */
typedef struct Join {
    Guard guard; /* under which either path is taken */
    Dim condition;
    Variable ways[2];
    bool has_raised; /* the second way did, and has no variable */
    bool is_merged;
    Object merged;
} Join;

Path current_path(Tracer *t) {
    int count = t->at.frame->body->names.count;
    spend(t, count / 4);
    return (Path){guard_condition(t->b->guard),
                  arena_copy(t->arena, frame_slot(t, 0), sizeof(Variable) * (size_t)count)};
}

void resume_path(Tracer *t, Path path) {
    t->b->guard = (Guard){path.condition};
    for (int i = 0; i < t->at.frame->body->names.count; i++)
        *frame_slot(t, i) = path.variables[i];
}

static bool is_identical(Tracer *t, Object x, Object y) {
    if (x.kind == OBJ_OPTIONAL || y.kind == OBJ_OPTIONAL)
        return x.kind == y.kind && x.optional == y.optional && dim_equal(x.is_there, y.is_there);
    bool asks_device = x.kind == OBJ_DEVICE && y.kind == OBJ_DEVICE;
    if (asks_device)
        return x.device == y.device && x.beside == y.beside;
    return apply_binary(t, OPERATOR_IS, x, y).integer;
}

static bool is_unchanged(Tracer *t, Variable a, Variable b) {
    return a.state == b.state &&
           (a.state == SET ? is_identical(t, a.value, b.value)
                           : a.state != JOINED || a.value.join == b.value.join);
}

void join_paths(Tracer *t, Path *into, Path other, int count) {
    if (dim_equal(into->condition, 0) || dim_equal(other.condition, 0)) {
        *into = dim_equal(into->condition, 0) ? other : *into;
        return;
    }
    Guard either = {other.variables ? dim_or(into->condition, other.condition) : other.condition};
    Join join = {either, .condition = dim_given(into->condition, guard_condition(either)),
                 .has_raised = !other.variables};
    for (int i = 0; i < count; i++) {
        join.ways[0] = into->variables[i];
        join.ways[1] = join.has_raised ? (Variable){.state = UNSET} : other.variables[i];
        if (join.ways[0].state == FAILED || join.ways[1].state == FAILED)
            into->variables[i].state = FAILED;
        else if (!is_unchanged(t, join.ways[0], join.ways[1]))
            into->variables[i] =
                (Variable){JOINED, .value.join = arena_copy(t->arena, &join, sizeof join)};
    }
    into->condition = either.condition;
}

void restate_path(Path *path, Dim condition, int count) {
    for (int i = 0; i < count; i++) {
        Join *join = path->variables[i].state == JOINED ? path->variables[i].value.join : NULL;
        if (join && dim_equal(guard_condition(join->guard), path->condition))
            join->guard = (Guard){condition};
    }
    path->condition = condition;
}

static Object merge_numbers(Tracer *t, Dim condition, Object x, Object y) {
    if (is_condition(x) && is_condition(y))
        return condition_object(dim_or(dim_and(condition, dim_of_object(x)),
                                       dim_and(dim_not(condition), dim_of_object(y))));
    if (is_whole(x) && is_whole(y))
        return size_object(dim_select(condition, dim_of_object(x), dim_of_object(y)));
    Object ways[] = {x, y};
    Value *values[2];
    for (int i = 0; i < 2; i++) {
        Guard guard = exchange_guard(t, guard_and(t->b->guard, i ? dim_not(condition) : condition));
        values[i] = scheduled_value(t, ways[i]);
        t->b->guard = guard;
    }
    return chosen_number(t, ir_merge(t->b, condition, values[0], values[1]), x, y);
}

static bool is_any_real(Object x) {
    return is_real(x) || is_varying(x);
}

/* As in `total = 0`, and then `total = total + loss` under a condition. */
static Object number_as_scalar(Tracer *t, Dim condition, Object number, Object other) {
    if (!is_any_real(number) || !is_tensor(other) || other.tensor->shape.rank > 0 ||
        result_type(OBJECTS(number, other)) != other.tensor->dtype)
        return number;
    Guard guard = exchange_guard(t, guard_and(t->b->guard, condition));
    ScalarType dtype = other.tensor->dtype;
    Tensor *scalar = tensor_of_type(t, read_operand(t, number, dtype, SCALAR_SHAPE), dtype);
    t->b->guard = guard;
    return TENSOR(scalar);
}

static bool is_plain_sequence(Object x) {
    return is_sequence(x) && !x.sequence->item_guards.count;
}

static Object merge_sequences(Tracer *t, Dim condition, Object x, Object y) {
    Object result = new_named_tuple(t, x.sequence->fields, x.sequence->count, NULL);
    result.kind = x.kind;
    result.sequence->is_size = x.sequence->is_size;
    /* A change to the result would not reach the list that it stands for, nor the other way. */
    result.sequence->is_merged = x.sequence->is_merged = y.sequence->is_merged = true;
    for (int i = 0; i < x.sequence->count; i++)
        result.sequence->items[i] =
            merge_objects(t, condition, x.sequence->items[i], y.sequence->items[i]);
    return result;
}

static Object merge_dicts(Tracer *t, Dim condition, Dict *x, Dict *y) {
    Object result = new_dict(t);
    for (int i = 0; i < x->keys.count; i++)
        dict_set(t, result.dict, x->keys.items[i],
                 merge_objects(t, condition, x->values.items[i], y->values.items[i]));
    result.dict->is_merged = x->is_merged = y->is_merged = true;
    return result;
}

static bool have_equal_keys(Tracer *t, const Dict *x, const Dict *y) {
    bool are_equal = x->keys.count == y->keys.count;
    for (int i = 0; are_equal && i < x->keys.count; i++)
        are_equal = is_identical(t, x->keys.items[i], y->keys.items[i]);
    return are_equal;
}

static Object merge_different(Tracer *t, Dim condition, Object x, Object y) {
    x = number_as_scalar(t, condition, x, y);
    y = number_as_scalar(t, dim_not(condition), y, x);
    if (is_any_real(x) && is_any_real(y))
        return merge_numbers(t, condition, x, y);
    if (is_tensor(x) && is_tensor(y) && x.tensor->dtype == y.tensor->dtype &&
        x.tensor->shape.rank == y.tensor->shape.rank)
        return TENSOR(tensor_merge(t, condition, x.tensor, y.tensor));
    if (is_plain_sequence(x) && is_plain_sequence(y) && x.kind == y.kind &&
        x.sequence->count == y.sequence->count)
        return merge_sequences(t, condition, x, y);
    if (x.kind == OBJ_DICT && y.kind == OBJ_DICT && have_equal_keys(t, x.dict, y.dict))
        return merge_dicts(t, condition, x.dict, y.dict);
    if (dim_comes_from_data(condition))
        reject(t, CODE_DATA_DEPENDENT, "let both ways give it one rank and one type",
               "this is %s on one way of a condition, and %s on the other", describe(t, x),
               describe(t, y));
    const char *what =
        arena_printf(t->arena, "whether this is %s or %s", describe(t, x), describe(t, y));
    return decide(t, condition, what) ? x : y;
}

Object merge_objects(Tracer *t, Dim condition, Object x, Object y) {
    condition = settled(t, condition);
    if (!dim_varies(condition) || is_identical(t, x, y))
        return dim_equal(condition, 0) ? y : x;
    descend(t);
    mark_origin(t);
    Object merged = merge_different(t, condition, x, y);
    t->at.depth--;
    return merged;
}

Object merge_with_nothing(Tracer *t, Dim condition, Object x) {
    if (is_tensor(x) && !dim_implies(guard_condition(t->b->guard),
                                     guard_condition(x.tensor->storage->allocation->guard)))
        return TENSOR(tensor_merge(t, condition, x.tensor, NULL));
    if (is_runtime_number(x))
        return merge_numbers(t, condition, x, INT(0));
    if (!is_plain_sequence(x) || !is_guarded(x.sequence->guard))
        return x;
    Object result = merge_sequences(t, DIM(1), x, x);
    VEC_EACH (item, *result.sequence)
        *item = merge_with_nothing(t, condition, *item);
    return result;
}

static bool has_value(const Variable *variable) {
    return variable->state == SET || (variable->state == JOINED && variable->value.join->is_merged);
}

static Object known_value(const Variable *variable) {
    return variable->state == SET ? variable->value : variable->value.join->merged;
}

static _Noreturn void reject_unset(Tracer *t, const Join *join, const char *name) {
    if (!dim_comes_from_data(join->condition))
        decide(t, join->condition,
               arena_printf(t->arena, "whether `%s` has been set", clipped(t, name)));
    reject(t, CODE_DATA_DEPENDENT, "give it a value before the condition",
           "`%s` is set on only one way of a condition", clipped(t, name));
}

/* A loop leaves a chain of joins as long as itself, so this keeps a stack of its own. */
static void merge_join(Tracer *t, Join *root, const char *name) {
    Guard guard = t->b->guard;
    VEC(Join *) stack = {0};
    VEC_PUSH(t->arena, stack, root);
    while (stack.count) {
        Join *join = VEC_LAST(stack);
        int height = stack.count;
        t->b->guard = join->guard;
        for (int i = 0; i < 2 - join->has_raised; i++) {
            if (join->ways[i].state == UNSET)
                reject_unset(t, join, name);
            if (!has_value(&join->ways[i]))
                VEC_PUSH(t->arena, stack, join->ways[i].value.join);
        }
        if (stack.count > height)
            continue;
        Object first = known_value(&join->ways[0]);
        join->merged = join->has_raised
                           ? merge_with_nothing(t, join->condition, first)
                           : merge_objects(t, join->condition, first, known_value(&join->ways[1]));
        join->is_merged = true;
        stack.count--;
    }
    t->b->guard = guard;
}

Object variable_value(Tracer *t, const Variable *variable, const char *name) {
    /* Under a condition that was tested before, the variable is what that way left. */
    while (!has_value(variable)) {
        const Join *join = variable->value.join;
        Dim condition = settled(t, join->condition);
        if (dim_varies(condition) || join->ways[!dim_fixed(condition)].state == UNSET)
            merge_join(t, variable->value.join, name);
        else
            variable = &join->ways[!dim_fixed(condition)];
    }
    return known_value(variable);
}
