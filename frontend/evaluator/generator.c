/*
 * Generators and comprehensions. One runs in the frame that made it, and sees that frame's
 * variables as they are when an item is asked for. Its own are swapped into their slots for that
 * time.
 */
#include "frontend/evaluator/iterator.h"

typedef struct {
    int slot;
    Variable variable;
} OwnVariable;

typedef struct {
    Iterator iterator;
    const Node *node;
    Position origin;         /* where it was made */
    Frame frame;             /* a copy of that place's, whose `is_running` is its own */
    const bool *is_in_scope; /* the `is_running` of the frame or generator that made it */
    VEC(OwnVariable) variables;
    Object *loops; /* by clause: the iterator of a `for` */
    int clause;    /* the `for` to advance next, or -1 after the last item */
} Generator;

static void add_variables(Tracer *t, Generator *g, const Node *target) {
    bool is_new = target->kind == NODE_NAME;
    VEC_EACH (own, g->variables)
        is_new = is_new && own->slot != target->slot;
    spend(t, g->variables.count / 8);
    if (is_new)
        VEC_PUSH(t->arena, g->variables, (OwnVariable){target->slot, *frame_slot(t, target->slot)});
    else if (target->kind == NODE_STAR)
        add_variables(t, g, target->left);
    VEC_EACH (item, target->items)
        add_variables(t, g, *item);
}

static void swap_variables(Tracer *t, Generator *g) {
    VEC_EACH (own, g->variables) {
        Variable other = *frame_slot(t, own->slot);
        *frame_slot(t, own->slot) = own->variable;
        own->variable = other;
    }
}

static Object start_loop(Tracer *t, const Node *clause) {
    Object iterable = evaluate(t, clause->right);
    point_at_node(t, clause->right);
    return iterator_over(t, iterable);
}

/* Whether the clause lets this pass go on to the next. */
static bool run_clause(Tracer *t, Generator *g, int index) {
    const Node *clause = g->node->items.items[index];
    if (clause->kind != NODE_FOR)
        return decide(t, evaluate_condition(t, clause), "which items this keeps");
    if (index > g->clause)
        g->loops[g->clause = index] = start_loop(t, clause);
    point_at_node(t, clause->right);
    Object item;
    if (next_item(t, g->loops[index], &item)) {
        assign(t, clause->left, item, false);
        return true;
    }
    do
        g->clause--;
    while (g->clause >= 0 && g->node->items.items[g->clause]->kind != NODE_FOR);
    return false;
}

static bool advance_generator(Tracer *t, Iterator *self, Object *item) {
    Generator *g = (Generator *)self;
    if (!*g->is_in_scope || *g->frame.is_running)
        reject(t, CODE_UNSUPPORTED, "make it a list, with `[...]`", "this reads a generator %s",
               *g->frame.is_running ? "from within itself" : "outside the code that made it");
    Position before = t->at;
    t->at.frame = &g->frame;
    t->at.subject = g->origin.subject;
    t->at.declaration = g->origin.declaration;
    *g->frame.is_running = true;
    swap_variables(t, g);
    for (int index = g->clause; index >= 0 && index < g->node->items.count;)
        index = run_clause(t, g, index) ? index + 1 : g->clause;
    if (g->clause >= 0 && !try_evaluate(t, g->node->left, item))
        g->clause = -1;
    swap_variables(t, g);
    *g->frame.is_running = false;
    t->at = before;
    return g->clause >= 0;
}

/* Only a lone `for` may run over a length that varies. */
static Dim has_next_generated(Tracer *t, Iterator *self) {
    const Generator *g = (Generator *)self;
    return g->node->items.count == 1 ? may_have_next(t, g->loops[0]) : DIM(1);
}

/* As in Python, the first iterable is evaluated at once. */
Object new_generator(Tracer *t, const Node *node) {
    Frame *frame = t->at.frame;
    if (!frame->is_running)
        frame->is_running = arena_copy(t->arena, &(bool){true}, sizeof(bool));
    Generator *g = NEW(t->arena, Generator);
    *g = (Generator){{advance_generator, .has_next = has_next_generated},
                     node,
                     t->at,
                     *frame,
                     frame->is_running,
                     .loops = NEW_ARRAY(t->arena, Object, node->items.count)};
    g->frame.is_running = NEW(t->arena, bool);
    g->loops[0] = start_loop(t, node->items.items[0]);
    VEC_EACH (clause, node->items)
        if ((*clause)->kind == NODE_FOR)
            add_variables(t, g, (*clause)->left);
    return (Object){.kind = OBJ_ITERATOR, .iterator = &g->iterator};
}
