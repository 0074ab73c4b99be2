/* Python's iterators: each item is made when it is asked for, and only once. */
#pragma once

#include "frontend/evaluator/evaluator.h"

/* The head of each kind of iterator. */
typedef struct Iterator {
    bool (*advance)(Tracer *t, struct Iterator *self, Object *item);
    bool is_used_up;
    Guard guard; /* under which it last advanced */
    /* Fails where a length that varies has run out. `advance` may still find no item. */
    Dim (*has_next)(Tracer *t, struct Iterator *self);
} Iterator;

/* Python's `iter`: an iterator is its own. */
Object iterator_over(Tracer *t, Object iterable);
/* False once there is no more. */
bool next_item(Tracer *t, Object iterator, Object *item);
Dim may_have_next(Tracer *t, Object iterator);
/* Gives the condition that the item exists, which it adds to the guard; 0 once there is no more. */
Dim next_guarded_item(Tracer *t, Object iterator, Object *item);
/* An iterator's items as a list, and any other object itself. */
Object listed(Tracer *t, Object x);

/* Of a NODE_GENERATOR or a NODE_COMPREHENSION, in the current frame. */
Object new_generator(Tracer *t, const Node *node);
