/* Iterators over containers, and Python's built-in functions that make or advance one. */
#include "frontend/evaluator/iterator.h"

typedef struct {
    Iterator iterator;
    Object source;
    Dim index;
    int64_t step;
} Counter;

typedef struct {
    Iterator iterator;
    Object source, number;
} Numbering;

typedef struct {
    Iterator iterator;
    Sequence *sources;
    bool is_strict;
} Zip;

static Object as_object(Iterator *iterator) {
    return (Object){.kind = OBJ_ITERATOR, .iterator = iterator};
}

static Dim has_next_in_container(Tracer *t, Iterator *self) {
    const Counter *counter = (Counter *)self;
    if (counter->step < 0 && dim_varies(counter->index))
        return dim_le(0, counter->index);
    return dim_and(dim_le(0, counter->index),
                   dim_lt(counter->index, varying_length_of(t, counter->source)));
}

/* A list may change while it is read. */
static bool advance_in_container(Tracer *t, Iterator *self, Object *item) {
    Counter *counter = (Counter *)self;
    if (!decide(t, has_next_in_container(t, self), "the number of these items"))
        return false;
    *item = varying_item_at(t, counter->source, counter->index);
    counter->index = dim_add(counter->index, counter->step);
    return true;
}

static Object new_counter(Tracer *t, Object source, Dim first, int64_t step) {
    Counter counter = {
        {advance_in_container, .has_next = has_next_in_container}, source, first, step};
    return as_object(arena_copy(t->arena, &counter, sizeof counter));
}

/* An iterator has one position, which holds only on the paths that took it there. */
static Object resumed(Tracer *t, Object iterator) {
    const char *what = "how far this iterator has been read";
    if (!decide(t, branch_condition(t, guard_condition(iterator.iterator->guard)), what))
        reject(t, CODE_UNSUPPORTED, "make it a list, with `list(...)`",
               "this iterator is read on both ways of a condition at run time");
    return iterator;
}

Object iterator_over(Tracer *t, Object iterable) {
    if (iterable.kind == OBJ_ITERATOR)
        return resumed(t, iterable);
    varying_length_of(t, iterable); /* rejects what has no items */
    return new_counter(t, iterable, DIM(0), 1);
}

Dim may_have_next(Tracer *t, Object iterator) {
    Iterator *self = iterator.iterator;
    return self->is_used_up ? DIM(0) : branch_condition(t, self->has_next(t, self));
}

Dim next_guarded_item(Tracer *t, Object iterator, Object *item) {
    Dim exists = may_have_next(t, iterator);
    Guard guard = t->b->guard;
    if (dim_varies(exists))
        t->b->guard = guard_and(guard, exists);
    if (next_item(t, iterator, item))
        return exists;
    t->b->guard = guard;
    return DIM(0);
}

bool next_item(Tracer *t, Object iterator, Object *item) {
    Iterator *self = iterator.iterator;
    descend(t);
    if (!self->is_used_up)
        self->guard = t->b->guard;
    self->is_used_up = self->is_used_up || !self->advance(t, self, item);
    t->at.depth--;
    return !self->is_used_up;
}

Object listed(Tracer *t, Object x) {
    if (x.kind != OBJ_ITERATOR)
        return x;
    resumed(t, x);
    Object list = new_list(t, 0, NULL), item;
    for (Guard guard = t->b->guard; !dim_equal(next_guarded_item(t, x, &item), 0);
         t->b->guard = guard)
        append_to_list(t, list, item);
    return list;
}

static Object iter(Tracer *t) {
    return iterator_over(t, arg(t, "iterable"));
}

static Object next(Tracer *t) {
    Object iterator = arg(t, "iterator"), item;
    const Sequence *fallback = sequence_arg(t, "default");
    if (iterator.kind != OBJ_ITERATOR)
        fail_with_help(t, CODE_BAD_ARGUMENT, "make one with `iter(...)`",
                       "takes an iterator, not %s", kind_name(iterator));
    if (next_item(t, resumed(t, iterator), &item))
        return item;
    if (fallback->count == 0)
        fail(t, CODE_INDEX_OUT_OF_RANGE, "finds no item left");
    return fallback->items[0];
}

static Object reversed(Tracer *t) {
    Object source = listed(t, arg(t, "sequence"));
    if (is_tensor(source))
        return invoke(t, "torch.flip", OBJECTS(source, INT(0)));
    return new_counter(t, source, dim_sub(varying_length_of(t, source), 1), -1);
}

static Dim has_next_numbered(Tracer *t, Iterator *self) {
    return may_have_next(t, ((Numbering *)self)->source);
}

static bool advance_numbered(Tracer *t, Iterator *self, Object *item) {
    Numbering *numbering = (Numbering *)self;
    Object next;
    if (!next_item(t, numbering->source, &next))
        return false;
    *item = new_tuple(t, OBJECTS(numbering->number, next));
    numbering->number = apply_binary(t, OPERATOR_ADD, numbering->number, INT(1));
    return true;
}

static Object enumerate(Tracer *t) {
    Numbering numbering = {{advance_numbered, .has_next = has_next_numbered},
                           iterator_over(t, arg(t, "iterable")),
                           INT(int_arg(t, "start"))};
    return as_object(arena_copy(t->arena, &numbering, sizeof numbering));
}

static Dim has_next_zipped(Tracer *t, Iterator *self) {
    const Zip *zip = (Zip *)self;
    Dim all = DIM(1), any = DIM(0);
    VEC_EACH (source, *zip->sources) {
        Dim exists = may_have_next(t, *source);
        all = dim_and(all, exists);
        any = dim_or(any, exists);
    }
    return zip->is_strict ? any : all;
}

static bool advance_zip(Tracer *t, Iterator *self, Object *item) {
    const Zip *zip = (Zip *)self;
    int count = zip->sources->count, given = 0;
    Object row = new_tuple(t, count, NULL);
    for (int i = 0; i < count && (given == i || zip->is_strict); i++)
        given += next_item(t, zip->sources->items[i], &row.sequence->items[i]);
    if (zip->is_strict && given > 0 && given < count)
        reject(t, CODE_BAD_ARGUMENT, NULL, "`zip` is strict, and is given different lengths");
    *item = row;
    return count > 0 && given == count;
}

static Object zip(Tracer *t) {
    Zip zip = {{advance_zip, .has_next = has_next_zipped},
               list_of(t, arg(t, "iterables")).sequence,
               bool_arg(t, "strict")};
    VEC_EACH (source, *zip.sources)
        *source = iterator_over(t, *source);
    return as_object(arena_copy(t->arena, &zip, sizeof zip));
}

const Operation iterator_operations[] = {
    {"iter(iterable)", PYTHON, iter, 0},
    {"next(iterator, *default)", PYTHON, next, 0},
    {"reversed(sequence)", PYTHON, reversed, 0},
    {"enumerate(iterable, start: int = 0)", PYTHON, enumerate, 0},
    {"zip(*iterables, strict: bool = False)", PYTHON, zip, 0},
    {0},
};
