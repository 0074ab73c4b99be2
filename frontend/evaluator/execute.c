/* Runs statements. After a mistake in one of the user's, it goes on to look for independent ones.
 */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "frontend/evaluator/iterator.h"
#include "frontend/evaluator/module.h"
#include "frontend/tensor/storage.h"

typedef enum { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE, FLOW_RETURN } Flow;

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

static void point_at_statement(Tracer *t, const Statement *statement) {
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

static void run_update(Tracer *t, const Statement *statement) {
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

/* A bool; or a bool tensor, where `not`, `and` and `or` meet the contents of one. */
static Object asserted_truth(Tracer *t, const Node *node) {
    if (node->kind != NODE_NOT && node->kind != NODE_AND && node->kind != NODE_OR) {
        Object value = evaluate(t, node);
        point_at_node(t, node);
        return is_tensor(value) ? invoke(t, "_truth", OBJECTS(value)) : BOOL(is_true(t, value));
    }
    descend(t);
    Object truth = asserted_truth(t, node->left);
    if (node->kind == NODE_NOT)
        truth = is_tensor(truth) ? apply_unary(t, OPERATOR_INVERT, truth) : BOOL(!truth.integer);
    else if (is_tensor(truth))
        truth = apply_binary(t, node->kind == NODE_AND ? OPERATOR_AND : OPERATOR_OR, truth,
                             asserted_truth(t, node->right));
    else if (truth.integer == (node->kind == NODE_AND))
        truth = asserted_truth(t, node->right);
    t->at.depth--;
    return truth;
}

static void run_assert(Tracer *t, const Statement *statement) {
    Object truth = asserted_truth(t, statement->value);
    if (!is_tensor(truth) && truth.integer)
        return;
    const char *message =
        statement->message ? clipped(t, object_text(t, evaluate(t, statement->message))) : NULL;
    point_at_node(t, statement->value);
    if (is_tensor(truth)) {
        invoke(t, "_assert_all", OBJECTS(truth, STRING(message ? message : "")));
        return;
    }
    reject(t, CODE_ASSERTION, NULL, "this assertion fails%s%s", message ? ": " : "",
           message ? message : "");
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

static _Noreturn void run_raise(Tracer *t, const Statement *statement) {
    const Node *call = statement->value;
    const char *texts[2] = {NULL, NULL};
    for (int i = 0; call->kind == NODE_CALL && i < MIN(call->items.count, 2); i++)
        if (is_plain_argument(call->items.items[i]))
            texts[i] = object_text(t, evaluate(t, call->items.items[i]));
    point_at_statement(t, statement);
    if (in_user_code(t) || !texts[0] || call->left->kind != NODE_NAME)
        reject(t, CODE_ASSERTION, NULL, "this `raise` is reached%s%s", texts[0] ? ": " : "",
               texts[0] ? clipped(t, texts[0]) : "");
    fail_with_help(t, code_of_exception(t, call->left->name), texts[1], "%s", texts[0]);
}

static Flow run_block(Tracer *t, const Block *block);

static Flow run_loop(Tracer *t, const Statement *loop) {
    bool is_for = loop->kind == STATEMENT_FOR;
    Object iterable = is_for ? evaluate(t, loop->value) : NONE;
    point_at_node(t, loop->value);
    if (is_iterable(iterable) && !loop->may_leave && length_of(t, iterable) > MAX_STEPS)
        spend(t, MAX_STEPS);
    Object items = is_for ? iterator_over(t, iterable) : NONE, item;
    while (is_for ? next_item(t, items, &item) : evaluate_condition(t, loop->value)) {
        if (is_for)
            assign(t, loop->targets.items[0], item, true);
        Flow flow = run_block(t, &loop->body);
        if (flow == FLOW_RETURN)
            return flow;
        if (flow == FLOW_BREAK)
            break;
        point_at_node(t, loop->value);
    }
    return FLOW_NEXT;
}

static Flow run_with(Tracer *t, const Statement *statement) {
    Object mode = evaluate(t, statement->value);
    point_at_node(t, statement->value);
    bool is_off = mode.kind == OBJ_NAMESPACE && !strcmp(mode.string, "torch.no_grad()");
    if (!is_off && (mode.kind != OBJ_NAMESPACE || strcmp(mode.string, "torch.enable_grad()") != 0))
        reject(t, CODE_UNSUPPORTED, NULL, "`with` takes `torch.no_grad()`, not %s",
               describe(t, mode));
    mark_origin(t);
    const Origin *outer = t->at.no_grad;
    bool was_enabled = t->at.enables_grad;
    t->at.no_grad = is_off ? t->b->origin : NULL;
    t->at.enables_grad |= !is_off;
    Flow flow = run_block(t, &statement->body);
    t->at.no_grad = outer;
    t->at.enables_grad = was_enabled;
    return flow;
}

static Flow run_statement(Tracer *t, const Statement *statement) {
    point_at_statement(t, statement);
    spend(t, 1);
    switch (statement->kind) {
    case STATEMENT_PASS: break;
    case STATEMENT_EXPRESSION:
    case STATEMENT_ASSIGN: {
        Object value = evaluate(t, statement->value);
        VEC_EACH (target, statement->targets)
            assign(t, *target, value, true);
        break;
    }
    case STATEMENT_UPDATE: run_update(t, statement); break;
    case STATEMENT_RETURN:
        t->at.frame->result = evaluate(t, statement->value);
        t->at.frame->result_span = statement->value->span;
        return FLOW_RETURN;
    case STATEMENT_ASSERT: run_assert(t, statement); break;
    case STATEMENT_RAISE: run_raise(t, statement);
    case STATEMENT_BREAK: return FLOW_BREAK;
    case STATEMENT_CONTINUE: return FLOW_CONTINUE;
    case STATEMENT_IF:
        return run_block(t, evaluate_condition(t, statement->value) ? &statement->body
                                                                    : &statement->otherwise);
    case STATEMENT_FOR:
    case STATEMENT_WHILE: return run_loop(t, statement);
    case STATEMENT_WITH: return run_with(t, statement);
    }
    return FLOW_NEXT;
}

static Flow run_block(Tracer *t, const Block *block) {
    Flow flow = FLOW_NEXT;
    descend(t);
    for (int i = 0; i < block->count && flow == FLOW_NEXT; i++)
        flow = run_statement(t, block->items[i]);
    t->at.depth--;
    return flow;
}

/* Marks the variable at the root of a target, or of `parts.append(x)`, as failed. */
static void spoil_target(Tracer *t, const Node *target) {
    while (target->left)
        target = target->left;
    if (target->kind == NODE_NAME)
        frame_slot(t, target->slot)->state = FAILED;
    else if (target->kind == NODE_TUPLE || target->kind == NODE_LIST)
        VEC_EACH (item, target->items)
            spoil_target(t, *item);
}

/* Marks all that a failed statement might have set. False if what follows it means nothing. */
static bool spoil(Tracer *t, const Statement *statement) {
    bool can_go_on = statement->kind != STATEMENT_RETURN && statement->kind != STATEMENT_RAISE &&
                     statement->kind != STATEMENT_ASSERT;
    VEC_EACH (target, statement->targets)
        spoil_target(t, *target);
    if (statement->kind == STATEMENT_EXPRESSION)
        spoil_target(t, statement->value);
    VEC_EACH (inner, statement->body)
        can_go_on &= spoil(t, *inner);
    VEC_EACH (inner, statement->otherwise)
        can_go_on &= spoil(t, *inner);
    return can_go_on;
}

typedef struct {
    const Statement *statement;
    Flow flow;
} Step;

static void run_step(Tracer *t, void *pointer) {
    Step *step = pointer;
    step->flow = run_statement(t, step->statement);
}

static void run_with_recovery(Tracer *t, const Block *block) {
    bool has_failed = false;
    Step step = {.flow = FLOW_NEXT};
    for (int i = 0; i < block->count && step.flow == FLOW_NEXT; i++) {
        step.statement = block->items[i];
        if (attempt(t, run_step, &step))
            continue;
        has_failed = true;
        if (!spoil(t, step.statement))
            break;
    }
    if (has_failed)
        abandon(t);
}

void push_frame(Tracer *t, Frame *frame) {
    const Frame *outer = t->at.frame;
    if (!frame->path) {
        frame->path = outer ? outer->path : "";
        frame->caller = outer ? outer->caller : NULL;
    }
    descend(t);
    spend(t, frame->body->names.count / 8);
    frame->base = t->slots.count = t->at.slot_count;
    for (int i = 0; i < frame->body->names.count; i++)
        VEC_PUSH(t->arena, t->slots, (Variable){.state = UNSET});
    t->at.slot_count = t->slots.count;
    t->at.frame = frame;
}

Object run_frame(Tracer *t) {
    Frame *frame = t->at.frame;
    if (frame->prefix)
        run_with_recovery(t, &frame->body->statements);
    else
        run_block(t, &frame->body->statements);
    /* What a key of the description gives is read many times. */
    if (in_setup(t) && !frame->body->file)
        frame->result = listed(t, frame->result);
    if (frame->is_running)
        *frame->is_running = false;
    return frame->result;
}

Scope *frame_variables(Tracer *t) {
    const Frame *frame = t->at.frame;
    Scope *variables = new_scope(t, frame->scope);
    for (int i = 0; i < frame->body->names.count; i++)
        if (frame_slot(t, i)->state == SET)
            scope_set(t, variables, frame->body->names.items[i], *frame_slot(t, i));
    return variables;
}

Object run_body(Tracer *t, const Body *body, const Scope *scope) {
    Position before = t->at;
    Frame frame = {.body = body, .scope = scope};
    push_frame(t, &frame);
    Object result = run_frame(t);
    t->at = before;
    return result;
}
