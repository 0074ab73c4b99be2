/* Iterators over containers, and Python's built-in functions that make or advance one. */
#include "frontend/evaluator/iterator.h"

typedef struct {
    Iterator iterator;
    Object source;
    int64_t index, step;
} Counter;

typedef struct {
    Iterator iterator;
    Sequence *sources;
    bool is_strict;
} Zip;

static Object as_object(Iterator *iterator) {
    return (Object){.kind = OBJ_ITERATOR, .iterator = iterator};
}

static Object new_counter(Tracer *t, Counter counter) {
    return as_object(arena_copy(t->arena, &counter, sizeof counter));
}

/* A list may change while it is read. */
static bool advance_in_container(Tracer *t, Iterator *self, Object *item) {
    Counter *counter = (Counter *)self;
    if (counter->index < 0 || counter->index >= length_of(t, counter->source))
        return false;
    *item = item_at(t, counter->source, counter->index);
    counter->index += counter->step;
    return true;
}

Object iterator_over(Tracer *t, Object iterable) {
    if (iterable.kind == OBJ_ITERATOR)
        return iterable;
    length_of(t, iterable); /* rejects what has no items */
    return new_counter(t, (Counter){{advance_in_container, false}, iterable, 0, 1});
}

bool next_item(Tracer *t, Object iterator, Object *item) {
    Iterator *self = iterator.iterator;
    descend(t);
    self->is_used_up = self->is_used_up || !self->advance(t, self, item);
    t->at.depth--;
    return !self->is_used_up;
}

Object listed(Tracer *t, Object x) {
    if (x.kind != OBJ_ITERATOR)
        return x;
    Object list = new_list(t, 0, NULL);
    for (Object item; next_item(t, x, &item);)
        sequence_append(t, list.sequence, item);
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
    if (next_item(t, iterator, &item))
        return item;
    if (fallback->count == 0)
        fail(t, CODE_INDEX_OUT_OF_RANGE, "finds no item left");
    return fallback->items[0];
}

static Object reversed(Tracer *t) {
    Object source = listed(t, arg(t, "sequence"));
    if (is_tensor(source))
        return invoke(t, "torch.flip", OBJECTS(source, INT(0)));
    int64_t last = length_of(t, source) - 1;
    return new_counter(t, (Counter){{advance_in_container, false}, source, last, -1});
}

static bool advance_numbered(Tracer *t, Iterator *self, Object *item) {
    Counter *counter = (Counter *)self;
    Object next;
    if (!next_item(t, counter->source, &next))
        return false;
    *item = new_tuple(t, OBJECTS(INT(counter->index), next));
    counter->index = apply_binary(t, OPERATOR_ADD, INT(counter->index), INT(1)).integer;
    return true;
}

static Object enumerate(Tracer *t) {
    Object source = iterator_over(t, arg(t, "iterable"));
    return new_counter(t, (Counter){{advance_numbered, false}, source, int_arg(t, "start"), 1});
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
    Zip zip = {
        {advance_zip, false}, list_of(t, arg(t, "iterables")).sequence, bool_arg(t, "strict")};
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
