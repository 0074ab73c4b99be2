/* The statements that hold no others: assignments, `assert` and `raise`. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "frontend/evaluator/iterator.h"
#include "frontend/evaluator/module.h"
#include "frontend/tensor/storage.h"

void bind_tensor(Tracer *t, const char *name, const Tensor *x) {
    mark_origin(t);
    ir_bind(t->b, name, tensor_peek(t, x), t->at.span);
    VEC_LAST(t->b->function->bindings).is_complex = is_complex_type(x->dtype);
}

static void unpack(Tracer *t, const Node *target, Object value, bool binds) {
    int count = target->items.count, star = count;
    for (int i = 0; i < count; i++)
        if (target->items.items[i]->kind == NODE_STAR)
            star = i;
    point_at_node(t, target);
    value = listed(t, value);
    int64_t length = length_of(t, value);
    if (star == count ? length != count : length < count - 1)
        reject(t, CODE_BAD_VALUE, NULL, "%s has %" PRId64 " item%s, for %d targets",
               describe(t, value), length, length == 1 ? "" : "s", count);
    const Object *items = list_of(t, value).sequence->items;
    for (int i = 0; i < count; i++) {
        const Node *item = target->items.items[i];
        if (i == star)
            assign(t, item->left, new_list(t, length - count + 1, items + i), binds);
        else
            assign(t, item, items[i < star ? i : length - count + i], binds);
    }
}

void assign(Tracer *t, const Node *target, Object value, bool binds) {
    if (target->kind == NODE_NAME) {
        *frame_slot(t, target->slot) = (Variable){SET, value};
        if (binds && is_tensor(value) && t->at.frame->prefix) {
            point_at_node(t, target);
            bind_tensor(t, join_path(t, t->at.frame->prefix, target->name), value.tensor);
        }
    } else if (target->kind == NODE_ATTRIBUTE) {
        Object owner = evaluate(t, target->left);
        point_at_node(t, target);
        set_attribute(t, owner, target->name, value);
    } else if (target->kind == NODE_SUBSCRIPT) {
        Object container = evaluate(t, target->left), index = evaluate(t, target->right);
        point_at_node(t, target);
        set_subscript(t, container, index, value);
    } else {
        unpack(t, target, value, binds);
    }
}

void point_at_statement(Tracer *t, const Statement *statement) {
    if (in_user_code(t))
        point_at(t, statement->span);
}

static void update_item(Tracer *t, const Statement *statement, const Node *target) {
    Object container = evaluate(t, target->left), index = evaluate(t, target->right);
    point_at_node(t, target);
    Object old = is_tensor(container) ? NONE : subscript(t, container, index);
    Object operand = evaluate(t, statement->value);
    point_at_statement(t, statement);
    if (is_tensor(container))
        tensor_index_update(t, container.tensor, index, statement->op, operand);
    else
        set_subscript(t, container, index, apply_update(t, statement->op, old, operand));
}

void run_update(Tracer *t, const Statement *statement) {
    const Node *target = statement->targets.items[0];
    if (target->kind == NODE_SUBSCRIPT) {
        update_item(t, statement, target);
        return;
    }
    bool is_name = target->kind == NODE_NAME;
    Object owner = is_name ? NONE : evaluate(t, target->left);
    point_at_node(t, target);
    Object old = is_name ? evaluate(t, target) : get_attribute(t, owner, target->name);
    Object operand = evaluate(t, statement->value);
    point_at_statement(t, statement);
    Object value = apply_update(t, statement->op, old, operand);
    if (is_name)
        assign(t, target, value, true);
    else if (!is_tensor(old) || !is_tensor(value) || old.tensor != value.tensor)
        set_attribute(t, owner, target->name, value);
}

/* A condition; or a bool tensor, where `not`, `and` and `or` meet the contents of one. */
static Object asserted_truth(Tracer *t, const Node *node) {
    if (node->kind != NODE_NOT && node->kind != NODE_AND && node->kind != NODE_OR) {
        Object value = evaluate(t, node);
        point_at_node(t, node);
        return is_tensor(value) ? invoke(t, "_truth", OBJECTS(value))
                                : condition_object(settled(t, condition_of(t, value)));
    }
    descend(t);
    Object truth = asserted_truth(t, node->left);
    if (node->kind == NODE_NOT)
        truth = is_tensor(truth) ? apply_unary(t, OPERATOR_INVERT, truth)
                                 : condition_object(dim_not(dim_of_object(truth)));
    else if (truth.kind != OBJ_BOOL)
        truth = apply_binary(t, node->kind == NODE_AND ? OPERATOR_AND : OPERATOR_OR, truth,
                             asserted_truth(t, node->right));
    else if (truth.integer == (node->kind == NODE_AND))
        truth = asserted_truth(t, node->right);
    t->at.depth--;
    return truth;
}

void run_assert(Tracer *t, const Statement *statement) {
    Object truth = asserted_truth(t, statement->value);
    if (truth.kind == OBJ_BOOL && truth.integer)
        return;
    const char *message =
        statement->message ? clipped(t, object_text(t, evaluate(t, statement->message))) : NULL;
    point_at_node(t, statement->value);
    if (is_tensor(truth)) {
        invoke(t, "_assert_all", OBJECTS(truth, STRING(message ? message : "")));
        return;
    }
    const char *reason = message ? arena_printf(t->arena, ": %s", message) : "";
    if (!expect_condition(t, dim_of_object(truth),
                          arena_printf(t->arena, "an assertion fails%s", reason)))
        reject(t, CODE_ASSERTION, NULL, "this assertion fails%s", reason);
}

/* `ShapeMismatch` is shape-mismatch. */
static Code code_of_exception(Tracer *t, const char *name) {
    Text spelling = {.arena = t->arena};
    for (const char *letter = name; *letter; letter++)
        text_printf(&spelling, "%s%c", letter > name && isupper((unsigned char)*letter) ? "-" : "",
                    tolower((unsigned char)*letter));
    Code code;
    if (!code_from_name(text_string(&spelling), &code))
        internal_error(t->ctx, "%s raises `%s`, which is no code", t->at.frame->body->file, name);
    return code;
}

static bool is_plain_argument(const Node *node) {
    return node->kind != NODE_KEYWORD && node->kind != NODE_STAR && node->kind != NODE_UNPACK;
}

void run_raise(Tracer *t, const Statement *statement) {
    const Node *call = statement->value;
    const char *texts[2] = {NULL, NULL};
    for (int i = 0; call->kind == NODE_CALL && i < MIN(call->items.count, 2); i++)
        if (is_plain_argument(call->items.items[i]))
            texts[i] = object_text(t, evaluate(t, call->items.items[i]));
    point_at_statement(t, statement);
    bool is_users = in_user_code(t) || !texts[0] || call->left->kind != NODE_NAME;
    const char *message =
        is_users ? arena_printf(t->arena, "this `raise` is reached%s%s", texts[0] ? ": " : "",
                                texts[0] ? clipped(t, texts[0]) : "")
                 : with_subject(t, texts[0]);
    if (!guard_equal(t->b->guard, t->at.frame->guard) && expect_condition(t, DIM(0), message))
        return;
    if (is_users)
        reject(t, CODE_ASSERTION, NULL, "%s", message);
    fail_with_help(t, code_of_exception(t, call->left->name), texts[1], "%s", texts[0]);
}
