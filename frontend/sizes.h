/* Sizes that vary at run time: what an operation demands of them, and what it asks about them. */
#pragma once

#include "frontend/tracer.h"

/*
 * Each is false if the demand fails whatever the data: the caller then reports its own error. One
 * that cannot be proved becomes a check that stops the run, and counts as met from here on.
 */
#define expect_equal(t, a, b) expect_relation(t, DIM(a), "==", DIM(b))
#define expect_le(t, a, b) expect_relation(t, DIM(a), "<=", DIM(b))
#define expect_lt(t, a, b) expect_relation(t, DIM(a), "<", DIM(b))
bool expect_relation(Tracer *t, Dim a, const char *relation, Dim b);
bool expect_shape(Tracer *t, Shape a, Shape b);
/* `message` is a whole sentence. */
bool expect_condition(Tracer *t, Dim condition, const char *message);
/* Demands that it is not negative, and gives a Dim that is known not to be. */
Dim natural_size(Tracer *t, Dim size);

/* An index that counts from the end if it is negative, counted from the front. */
Dim from_front(Dim index, Dim size);
/* A number of Python objects, such as a list's items. Fails if it varies. */
int64_t fixed_count(Tracer *t, Dim count);

/* For two sizes that must be equal: the one that says more. */
Dim plainer_size(Dim a, Dim b);
/* The value, in a shape that has been demanded to equal its own. */
Value *value_in_shape(Tracer *t, Value *value, Shape shape);

/* A new symbol for an integer scalar that lies in the range. `source` identifies it for reuse. */
Dim size_from_data(Tracer *t, const Value *source, Value *scalar, SizeRange range);
/* The symbol that this source was given, if it has been read on every way here; else 0. */
Dim known_size_from(const Tracer *t, const Value *source);

/* The condition, or 0 or 1 if the branches taken and the entry point's ranges settle it. */
Dim settled(Tracer *t, Dim condition);
/* Likewise, and 0 or 1 too if the guard of either way would be known to fail. */
Dim branch_condition(Tracer *t, Dim condition);
/*
 * Whether a condition holds, where no run-time check or branch can stand in for the answer. If it
 * is not settled, the entry point is traced again for each part of a named size's range. Failing
 * that, the error says that `what` depends on it.
 */
bool decide(Tracer *t, Dim condition, const char *what);
/* For a change that cannot be merged, to an object that was made under this guard. */
void require_guard(Tracer *t, Guard made_under, const char *what);

/* Gives the one that it replaces. */
static inline Guard exchange_guard(Tracer *t, Guard guard) {
    Guard old = t->b->guard;
    t->b->guard = guard;
    return old;
}
