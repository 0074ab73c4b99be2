/* Evaluates expressions. */
#include <string.h>

#include "frontend/evaluator/iterator.h"
#include "frontend/evaluator/module.h"

Scope *new_scope(Tracer *t, const Scope *outer) {
    Scope *scope = NEW(t->arena, Scope);
    *scope = (Scope){.variables.arena = t->arena, .outer = outer};
    return scope;
}

void scope_set(Tracer *t, Scope *scope, const char *name, Variable variable) {
    table_set(&scope->variables, name, arena_copy(t->arena, &variable, sizeof variable));
    VEC_PUSH(t->arena, scope->names, name);
}

Variable *scope_find(const Scope *scope, const char *name) {
    Variable *variable = NULL;
    for (; scope && !variable; scope = scope->outer)
        variable = table_get(&scope->variables, name);
    return variable;
}

void point_at_node(Tracer *t, const Node *node) {
    if (in_user_code(t)) {
        t->at.span = node->span;
        t->at.focus = node->focus;
    }
}

static Object look_up(Tracer *t, const Node *node) {
    const Frame *frame = t->at.frame;
    const Variable *variable = frame_slot(t, node->slot);
    if (variable->state == UNSET)
        variable = scope_find(frame->scope, node->name);
    if (variable && variable->state == FAILED)
        abandon(t);
    if (variable && variable->state == JOINED)
        point_at_node(t, node);
    if (variable)
        return variable_value(t, variable, node->name);
    if (frame->self && !strcmp(node->name, "self"))
        return MODULE_OBJECT(frame->self);
    if (!strcmp(node->name, "device"))
        return (Object){.kind = OBJ_DEVICE, .device = t->program->home};
    const Object *found = in_user_code(t) ? NULL : library_find(t, "private", node->name);
    found = found ? found : library_find(t, "python", node->name);
    if (found)
        return *found;
    if (!in_user_code(t))
        internal_error(t->ctx, "%s:%d: `%s` is not defined", frame->body->file, node->span.line,
                       node->name);
    point_at_node(t, node);
    reject_unknown_variable(t, node->name);
}

bool is_new_way(const Tracer *t) {
    return in_user_code(t) && !guard_equal(t->b->guard, t->at.frame->guard) &&
           !guard_equal(t->b->guard, t->at.way);
}

/* A part of an expression that is evaluated under a condition of its own. */
typedef struct {
    const Node *node;
    bool is_condition;
    Object value;
} Part;

static void evaluate_part(Tracer *t, void *pointer) {
    Part *part = pointer;
    part->value = part->is_condition ? condition_object(evaluate_condition(t, part->node))
                                     : evaluate(t, part->node);
}

/* A comprehension that raises leaves its own variables in the frame. */
static bool try_part(Tracer *t, Part *part) {
    if (!is_new_way(t)) {
        evaluate_part(t, part);
        return true;
    }
    Path start = current_path(t);
    bool has_value = try_way(t, evaluate_part, part);
    if (!has_value)
        resume_path(t, start);
    return has_value;
}

bool try_evaluate(Tracer *t, const Node *node, Object *value) {
    Part part = {.node = node};
    bool has_value = try_part(t, &part);
    *value = part.value;
    return has_value;
}

Dim evaluate_condition(Tracer *t, const Node *node) {
    if (node->kind != NODE_NOT && node->kind != NODE_AND && node->kind != NODE_OR) {
        Object x = evaluate(t, node);
        point_at_node(t, node);
        return branch_condition(t, condition_of(t, x));
    }
    descend(t);
    Dim truth = evaluate_condition(t, node->left);
    Dim goes_on = node->kind == NODE_AND ? truth : dim_not(truth);
    if (node->kind == NODE_NOT) {
        truth = goes_on;
    } else if (!dim_equal(goes_on, 0)) {
        Guard guard = exchange_guard(t, guard_and(t->b->guard, goes_on));
        Part part = {node->right, .is_condition = true};
        Dim right = try_part(t, &part) ? dim_of_object(part.value) : DIM(0);
        t->b->guard = guard;
        truth = branch_condition(t, node->kind == NODE_AND ? dim_and(truth, right)
                                                           : dim_or(truth, right));
    }
    t->at.depth--;
    return truth;
}

static Object evaluate_format(Tracer *t, const Node *node) {
    Text text = {.arena = t->arena};
    VEC_EACH (item, node->items) {
        const char *part = object_text(t, evaluate(t, *item));
        spend(t, (int64_t)strlen(part));
        text_append(&text, part);
    }
    return STRING(text_string(&text));
}

static const Sequence *evaluate_star(Tracer *t, const Node *star) {
    Object iterable = evaluate(t, star->left);
    point_at_node(t, star);
    return list_of(t, iterable).sequence;
}

static Object evaluate_items(Tracer *t, const Node *node, ObjectKind kind) {
    Object result = new_tuple(t, node->items.count, NULL);
    Sequence *sequence = result.sequence;
    sequence->count = 0;
    VEC_EACH (item, node->items) {
        if ((*item)->kind == NODE_STAR)
            splice(t, sequence, sequence->count, 0, evaluate_star(t, *item));
        else
            sequence_append(t, sequence, evaluate(t, *item));
    }
    result.kind = kind;
    return result;
}

static Object evaluate_dictionary(Tracer *t, const Node *node) {
    Object result = new_dict(t);
    VEC_EACH (item, node->items) {
        bool is_unpacked = (*item)->kind == NODE_UNPACK;
        Object entries = evaluate(t, is_unpacked ? (*item)->left : *item);
        point_at_node(t, *item);
        if (is_unpacked && entries.kind != OBJ_DICT)
            reject(t, CODE_BAD_VALUE, NULL, "`**` takes a dictionary, not %s",
                   describe(t, entries));
        dict_update(t, result.dict,
                    (*item)->kind == NODE_PAIR ? new_tuple(t, 1, &entries) : entries);
    }
    return result;
}

static Object evaluate_call(Tracer *t, const Node *node) {
    Object callee = evaluate(t, node->left);
    Argument room[4];
    Arguments arguments = {room, 0, COUNT_OF(room)};
    VEC_EACH (item, node->items) {
        if ((*item)->kind == NODE_STAR) {
            const Sequence *values = evaluate_star(t, *item);
            VEC_EACH (value, *values)
                VEC_PUSH(t->arena, arguments, (Argument){.value = *value});
        } else if ((*item)->kind == NODE_UNPACK) {
            Object keywords = evaluate(t, (*item)->left);
            point_at_node(t, *item);
            add_keywords(t, &arguments, keywords);
        } else {
            bool is_keyword = (*item)->kind == NODE_KEYWORD;
            Object value = evaluate(t, is_keyword ? (*item)->left : *item);
            VEC_PUSH(t->arena, arguments,
                     (Argument){.keyword = is_keyword ? (*item)->name : NULL, .value = value});
        }
    }
    point_at_node(t, node);
    return call_object(t, callee, arguments);
}

static Object evaluate_comparison(Tracer *t, const Node *node) {
    Object left = evaluate(t, node->left), result = BOOL(true);
    VEC_EACH (link, node->items) {
        if (!is_varying(result) && !is_true(t, result))
            break;
        Object right = evaluate(t, (*link)->right);
        point_at_node(t, node);
        Object holds = apply_binary(t, (*link)->op, left, right);
        result = is_runtime_number(result) ? scheduled_choice(t, result, holds, result)
                 : is_varying(result)      ? merge_objects(t, result.dim, holds, BOOL(false))
                                           : holds;
        left = right;
    }
    return result;
}

/* The part that `and`, `or`, `not` or `a if c else b` evaluates if its test has this truth. */
static const Node *side_of(const Node *node, bool truth) {
    if (node->kind == NODE_CONDITIONAL)
        return truth ? node->left : node->right;
    return truth == (node->kind == NODE_AND) ? node->right : NULL;
}

static Object evaluate_side(Tracer *t, const Node *node, Object test, bool truth) {
    if (node->kind == NODE_NOT)
        return BOOL(!truth);
    return side_of(node, truth) ? evaluate(t, side_of(node, truth)) : test;
}

/* Each side runs under its guard. One of them may raise. */
static Object evaluate_guarded_sides(Tracer *t, const Node *node, Object test, Dim truth) {
    Object sides[2];
    int raised = -1;
    for (int side = 1; side >= 0; side--) {
        Guard guard = exchange_guard(t, guard_and(t->b->guard, side ? truth : dim_not(truth)));
        if (!side_of(node, side) || raised >= 0)
            sides[side] = evaluate_side(t, node, test, side);
        else if (!try_evaluate(t, side_of(node, side), &sides[side]))
            raised = side;
        t->b->guard = guard;
    }
    point_at_node(t, node);
    return raised < 0 ? merge_objects(t, truth, sides[1], sides[0])
                      : merge_with_nothing(t, raised ? dim_not(truth) : truth, sides[!raised]);
}

/* A schedule computes both sides, and then chooses. Elsewhere each runs under its guard. */
static Object evaluate_choice(Tracer *t, const Node *node) {
    const Node *first = node->kind == NODE_CONDITIONAL ? node->items.items[0] : node->left;
    bool needs_value =
        node->kind == NODE_AND || node->kind == NODE_OR || t->b->function->kind == ENTRY_SCHEDULE;
    Object test = needs_value ? evaluate(t, first) : condition_object(evaluate_condition(t, first));
    point_at_node(t, first);
    bool is_scheduled = is_runtime_number(test) && t->b->function->kind == ENTRY_SCHEDULE;
    Dim truth = is_scheduled ? DIM(1) : branch_condition(t, condition_of(t, test));
    if (dim_varies(truth))
        return evaluate_guarded_sides(t, node, test, truth);
    Object side = evaluate_side(t, node, test, dim_fixed(truth));
    if (!is_scheduled)
        return side;
    Object other = evaluate_side(t, node, test, false);
    point_at_node(t, node);
    return scheduled_choice(t, test, side, other);
}

/* A node that works on the values of `left`, and of `right` if it has one. */
static Object evaluate_operation(Tracer *t, const Node *node) {
    Object left = evaluate(t, node->left), right = node->right ? evaluate(t, node->right) : NONE;
    point_at_node(t, node);
    switch (node->kind) {
    case NODE_ATTRIBUTE: return get_attribute(t, left, node->name);
    case NODE_SUBSCRIPT: return subscript(t, left, right);
    case NODE_PAIR: return new_tuple(t, OBJECTS(left, right));
    case NODE_UNARY: return apply_unary(t, node->op, left);
    default: return apply_binary(t, node->op, left, right);
    }
}

static Object evaluate_node(Tracer *t, const Node *node) {
    switch (node->kind) {
    case NODE_CONSTANT: return node->constant;
    case NODE_NAME: return look_up(t, node);
    case NODE_FORMAT: return evaluate_format(t, node);
    case NODE_TUPLE: return evaluate_items(t, node, OBJ_TUPLE);
    case NODE_LIST: return evaluate_items(t, node, OBJ_LIST);
    case NODE_SLICE: return evaluate_items(t, node, OBJ_SLICE);
    case NODE_COMPREHENSION: return listed(t, new_generator(t, node));
    case NODE_GENERATOR: return new_generator(t, node);
    case NODE_DICT: return evaluate_dictionary(t, node);
    case NODE_CALL: return evaluate_call(t, node);
    case NODE_COMPARE: return evaluate_comparison(t, node);
    case NODE_PAIR:
    case NODE_ATTRIBUTE:
    case NODE_SUBSCRIPT:
    case NODE_UNARY:
    case NODE_BINARY: return evaluate_operation(t, node);
    case NODE_NOT:
    case NODE_AND:
    case NODE_OR:
    case NODE_CONDITIONAL: return evaluate_choice(t, node);
    case NODE_FOR:
    case NODE_STAR:
    case NODE_UNPACK:
    case NODE_KEYWORD: break;
    }
    internal_error(t->ctx, "a part of an expression is evaluated by itself");
}

Object evaluate(Tracer *t, const Node *node) {
    descend(t);
    Object result = evaluate_node(t, node);
    if (result.kind == OBJ_OPTIONAL)
        result = optional_tensor(t, result.optional, result.is_there);
    if (result.kind == OBJ_STRING) /* pays for whatever will read it */
        spend(t, (int64_t)strlen(result.string) / 16);
    t->at.depth--;
    return result;
}
