/*
 * Runs bodies. After a mistake in a statement of the user's, it goes on to look for independent
 * ones.
 *
 * A condition that is known only at run time parts the path in two, and each is traced under its
 * guard. One that returns, breaks or continues waits where it arrives, and the other goes on:
 *
 *   for i in range(n):   turn 0 runs under 0 < n, and the other path waits at the end
 *       h = f(h)         turn 1 runs under 1 < n, on turn 0's `h` as it is; and so on
 *   return h             the paths that waited are joined, and `h` is merged from theirs
 */
#include <string.h>

#include "frontend/evaluator/iterator.h"

typedef enum {
    FLOW_NEXT,
    FLOW_BREAK,
    FLOW_CONTINUE,
    FLOW_RETURN,
    FLOW_RAISE,
    FLOW_GONE, /* every path is waiting somewhere */
} Flow;

/* The paths that wait for the end of a loop, and for the end of its turn. */
typedef struct Loop {
    Path finished, continued;
} Loop;

static Flow run_block(Tracer *t, const Block *block);

static void join_current_path(Tracer *t, Path *into) {
    join_paths(t, into, current_path(t), t->at.frame->body->names.count);
}

/* Lets the current path wait where this flow takes it. `next` is for one that goes straight on. */
static void leave_path(Tracer *t, Flow flow, Path *next) {
    Frame *frame = t->at.frame;
    Path path = {guard_condition(t->b->guard), NULL};
    switch (flow) {
    case FLOW_NEXT: join_current_path(t, next); break;
    case FLOW_BREAK: join_current_path(t, &frame->loop->finished); break;
    case FLOW_CONTINUE: join_current_path(t, &frame->loop->continued); break;
    case FLOW_RETURN:
        path.variables = arena_copy(t->arena, &(Variable){SET, frame->result}, sizeof(Variable));
        join_paths(t, &frame->returned, path, 1);
        break;
    case FLOW_RAISE: frame->raise_count++; break;
    case FLOW_GONE: break;
    }
}

/* Goes on with the paths that wait here, and with the current one if it arrives. */
static Flow rejoin(Tracer *t, Flow flow, Path *waiting) {
    if (dim_equal(waiting->condition, 0))
        return flow;
    leave_path(t, flow, waiting);
    resume_path(t, *waiting);
    waiting->condition = DIM(0);
    return FLOW_NEXT;
}

/* Where the paths stand before a statement that may part them. */
typedef struct {
    Guard guard;
    Dim waiting[4];
} Fork;

static Fork fork_here(const Tracer *t) {
    const Frame *frame = t->at.frame;
    Loop loop = frame->loop ? *frame->loop : (Loop){0};
    return (Fork){t->b->guard,
                  {frame->returned.condition, DIM(frame->raise_count), loop.finished.condition,
                   loop.continued.condition}};
}

/* If no path has left for another place, all have met again, though no proof may find that. */
static Flow close_fork(Tracer *t, Flow flow, Fork before) {
    Fork after = fork_here(t);
    if (flow == FLOW_NEXT && !guard_equal(before.guard, after.guard) &&
        !memcmp(before.waiting, after.waiting, sizeof after.waiting)) {
        Path path = current_path(t);
        restate_path(&path, guard_condition(before.guard), t->at.frame->body->names.count);
        resume_path(t, path);
    }
    return flow;
}

static bool ends_in_raise(const Block *block) {
    return block->count && VEC_LAST(*block)->kind == STATEMENT_RAISE;
}

/* A way that raises becomes a check, and the other then needs no guard. */
static Flow run_branches(Tracer *t, const Statement *statement, Dim condition) {
    const Block *ways[] = {&statement->body, &statement->otherwise};
    int first = ends_in_raise(ways[1]);
    Path start = current_path(t), after = {0};
    condition = first ? dim_not(condition) : condition;
    t->b->guard = guard_and(t->b->guard, condition);
    Guard guard = t->b->guard;
    Flow flow = run_block(t, ways[first]);
    bool only_raises = flow == FLOW_RAISE && guard_equal(guard, t->b->guard);
    if (!only_raises)
        leave_path(t, flow, &after);
    resume_path(t, start);
    if (!only_raises)
        t->b->guard = guard_and(t->b->guard, dim_not(condition));
    return rejoin(t, run_block(t, ways[!first]), &after);
}

static Flow run_if(Tracer *t, const Statement *statement) {
    Dim condition = evaluate_condition(t, statement->value);
    Fork before = fork_here(t);
    if (dim_varies(condition))
        return close_fork(t, run_branches(t, statement, condition), before);
    return run_block(t, dim_fixed(condition) ? &statement->body : &statement->otherwise);
}

static bool goes_on(Tracer *t, const Statement *loop) {
    Dim condition = evaluate_condition(t, loop->value);
    if (dim_comes_from_data(condition))
        reject(t, CODE_DATA_DEPENDENT,
               "write `for` over the most turns that it may take, and leave with `break`",
               "this loop's turns depend on a tensor's contents, and have no bound");
    return decide(t, condition, "the number of this loop's turns");
}

/* The path on which there is no further item waits for the end of the loop. */
static bool start_turn(Tracer *t, const Statement *loop, Object items) {
    point_at_node(t, loop->value);
    if (loop->kind == STATEMENT_WHILE)
        return goes_on(t, loop);
    Dim exists = may_have_next(t, items);
    if (dim_varies(exists)) {
        Guard guard = exchange_guard(t, guard_and(t->b->guard, dim_not(exists)));
        leave_path(t, FLOW_BREAK, NULL);
        t->b->guard = guard_and(guard, exists);
    }
    Object item;
    if (!next_item(t, items, &item))
        return false;
    assign(t, loop->targets.items[0], item, true);
    return true;
}

static Object loop_items(Tracer *t, const Statement *loop) {
    Object iterable = evaluate(t, loop->value);
    point_at_node(t, loop->value);
    Dim length = is_iterable(iterable) ? varying_length_of(t, iterable) : DIM(0);
    if (dim_max(length) > MAX_STEPS && dim_comes_from_data(length))
        reject(t, CODE_DATA_DEPENDENT, "give it one before this, as with `assert n <= 512`",
               "this loop's length comes from data, and has no bound");
    if (dim_max(length) > MAX_STEPS && !loop->may_leave)
        spend(t, MAX_STEPS);
    return iterator_over(t, iterable);
}

static Flow run_loop(Tracer *t, const Statement *statement) {
    Frame *frame = t->at.frame;
    Object items = statement->kind == STATEMENT_FOR ? loop_items(t, statement) : NONE;
    Fork before = fork_here(t);
    Loop *outer = frame->loop, *loop = frame->loop = NEW(t->arena, Loop);
    Flow flow = FLOW_NEXT;
    while (flow == FLOW_NEXT && start_turn(t, statement, items)) {
        flow = run_block(t, &statement->body);
        flow = rejoin(t, flow == FLOW_CONTINUE ? FLOW_NEXT : flow, &loop->continued);
    }
    frame->loop = outer;
    return close_fork(t, rejoin(t, flow == FLOW_BREAK ? FLOW_NEXT : flow, &loop->finished), before);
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
    case STATEMENT_RAISE: run_raise(t, statement); return FLOW_RAISE;
    case STATEMENT_BREAK: return FLOW_BREAK;
    case STATEMENT_CONTINUE: return FLOW_CONTINUE;
    case STATEMENT_IF: return run_if(t, statement);
    case STATEMENT_FOR:
    case STATEMENT_WHILE: return run_loop(t, statement);
    case STATEMENT_WITH: return run_with(t, statement);
    }
    return FLOW_NEXT;
}

typedef struct {
    const Statement *statement;
    Flow flow;
} Step;

static void run_to_end(Tracer *t, void *pointer) {
    Step *step = pointer;
    step->flow = run_statement(t, step->statement);
}

/* A statement of the user's that only some paths reach may raise, and leave the others. */
static void run_step(Tracer *t, void *pointer) {
    Frame *frame = t->at.frame;
    Loop *loop = frame->loop;
    if (!is_new_way(t)) {
        run_to_end(t, pointer);
    } else if (!try_way(t, run_to_end, pointer)) {
        frame->loop = loop;
        ((Step *)pointer)->flow = FLOW_RAISE;
    }
}

static Flow run_block(Tracer *t, const Block *block) {
    Step step = {.flow = FLOW_NEXT};
    descend(t);
    for (int i = 0; i < block->count && step.flow == FLOW_NEXT; i++) {
        step.statement = block->items[i];
        run_step(t, &step);
    }
    t->at.depth--;
    return step.flow;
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

static Flow run_with_recovery(Tracer *t, const Block *block) {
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
    return step.flow;
}

void push_frame(Tracer *t, Frame *frame) {
    const Frame *outer = t->at.frame;
    if (!frame->path) {
        frame->path = outer ? outer->path : "";
        frame->caller = outer ? outer->caller : NULL;
    }
    descend(t);
    finish_body(frame->body);
    spend(t, frame->body->names.count / 8);
    frame->guard = t->b->guard;
    frame->base = t->slots.count = t->at.slot_count;
    for (int i = 0; i < frame->body->names.count; i++)
        VEC_PUSH(t->arena, t->slots, (Variable){.state = UNSET});
    t->at.slot_count = t->slots.count;
    t->at.frame = frame;
}

/* The paths that do not return have raised, and count as returning anything. */
static void merge_results(Tracer *t, Flow flow) {
    Frame *frame = t->at.frame;
    if (flow == FLOW_NEXT)
        frame->result = NONE;
    leave_path(t, flow == FLOW_NEXT ? FLOW_RETURN : flow, NULL);
    if (dim_equal(frame->returned.condition, 0))
        reject(t, CODE_ASSERTION, NULL, "every way through this raises");
    if (!dim_equal(frame->returned.condition, guard_condition(frame->guard)))
        join_paths(t, &frame->returned, (Path){guard_condition(frame->guard), NULL}, 1);
    t->b->guard = frame->guard;
    frame->result = variable_value(t, frame->returned.variables, "the result");
}

Object run_frame(Tracer *t) {
    Frame *frame = t->at.frame;
    const Block *block = &frame->body->statements;
    Flow flow = frame->prefix ? run_with_recovery(t, block) : run_block(t, block);
    if (!guard_equal(t->b->guard, frame->guard) || !dim_equal(frame->returned.condition, 0))
        merge_results(t, flow);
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
        if (frame_slot(t, i)->state == SET || frame_slot(t, i)->state == JOINED)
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
