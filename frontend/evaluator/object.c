/* Objects as containers, and as text. */
#include <inttypes.h>
#include <string.h>

#include "frontend/evaluator/iterator.h"
#include "frontend/evaluator/module.h"

enum { MAX_TEXT_BYTES = 1000 };

static void check_item_count(Tracer *t, int64_t count) {
    if (count > MAX_ITEMS)
        reject(t, CODE_LIMIT, NULL, "a list may have %d items, and this has %" PRId64, MAX_ITEMS,
               count);
}

Object new_tuple(Tracer *t, int64_t count, const Object *items) {
    check_item_count(t, count);
    spend(t, count);
    Sequence *sequence = NEW(t->arena, Sequence);
    sequence->items = NEW_ARRAY(t->arena, Object, count);
    sequence->count = sequence->capacity = (int)count;
    sequence->owner = t->b->function;
    sequence->guard = t->b->guard;
    if (items)
        memcpy(sequence->items, items, (size_t)count * sizeof *items);
    return (Object){.kind = OBJ_TUPLE, .sequence = sequence};
}

Object new_list(Tracer *t, int64_t count, const Object *items) {
    return (Object){.kind = OBJ_LIST, .sequence = new_tuple(t, count, items).sequence};
}

Object new_named_tuple(Tracer *t, const char *fields, int count, const Object *items) {
    Object tuple = new_tuple(t, count, items);
    tuple.sequence->fields = fields;
    return tuple;
}

Object new_size(Tracer *t, Shape shape) {
    Object size = new_tuple(t, shape.rank, NULL);
    for (int i = 0; i < shape.rank; i++)
        size.sequence->items[i] = size_object(shape.dims[i]);
    size.sequence->is_size = true;
    return size;
}

Object new_range(Tracer *t, Range range) {
    return (Object){.kind = OBJ_RANGE, .range = arena_copy(t->arena, &range, sizeof range)};
}

void sequence_append(Tracer *t, Sequence *sequence, Object item) {
    check_item_count(t, sequence->count + 1);
    VEC_PUSH(t->arena, *sequence, item);
}

Sequence *mutable_list(Tracer *t, Object list) {
    if (list.kind != OBJ_LIST)
        reject(t, CODE_BAD_VALUE, is_sequence(list) ? "make it a list, with `list(...)`" : NULL,
               "%s cannot be changed", kind_name(list));
    if (list.sequence->owner != t->b->function)
        reject(t, CODE_UNSUPPORTED, "copy it with `list(...)`, or keep a tensor under `state`",
               "this list outlives the call, so forward cannot change it");
    if (list.sequence->is_merged)
        reject(t, CODE_UNSUPPORTED, "change a copy, made with `list(...)`",
               "a condition at run time chose between this list and another, so it cannot change");
    require_guard(t, list.sequence->guard, "whether this list is changed");
    require_whole(t, list);
    return list.sequence;
}

void splice(Tracer *t, Sequence *list, int64_t start, int64_t count, const Sequence *items) {
    if (items == list)
        items = new_tuple(t, list->count, list->items).sequence;
    int64_t tail = list->count - start - count, total = start + items->count + tail;
    spend(t, tail + items->count);
    while (list->count < total)
        sequence_append(t, list, NONE);
    memmove(list->items + start + items->count, list->items + start + count,
            (size_t)tail * sizeof(Object));
    for (int i = 0; i < items->count; i++)
        list->items[start + i] = items->items[i];
    list->count = (int)total;
}

bool is_iterable(Object x) {
    return is_sequence(x) || x.kind == OBJ_RANGE || x.kind == OBJ_STRING || x.kind == OBJ_DICT ||
           is_module_list(x) || (is_tensor(x) && x.tensor->shape.rank > 0);
}

static int64_t string_length(Tracer *t, const char *string) {
    int64_t length = 0;
    for (; string[length]; length++)
        if (string[length] & 0x80)
            reject(t, CODE_UNSUPPORTED, NULL, "only a string of ASCII can be taken apart");
    spend(t, length / 16);
    return length;
}

int64_t length_of(Tracer *t, Object iterable) {
    if (iterable.kind == OBJ_ITERATOR)
        reject(t, CODE_BAD_VALUE, "make it a list, with `list(...)`",
               "an iterator has no length, and no index");
    if (!is_iterable(iterable))
        reject(t, CODE_BAD_VALUE, NULL, "%s has no items", describe(t, iterable));
    require_whole(t, iterable);
    switch (iterable.kind) {
    case OBJ_RANGE:
        return iterable.range->varies ? fixed_count(t, iterable.range->length)
                                      : iterable.range->count;
    case OBJ_DICT: return iterable.dict->keys.count;
    case OBJ_STRING: return string_length(t, iterable.string);
    case OBJ_TENSOR: return fixed_count(t, iterable.tensor->shape.dims[0]);
    case OBJ_MODULE: return iterable.module->members.count;
    default: return iterable.sequence->count;
    }
}

/* The result fits, though the product on the way to it may not. */
static int64_t range_item(const Range *range, int64_t index) {
    return (int64_t)(range->start + (__int128)index * range->step);
}

Object item_at(Tracer *t, Object iterable, int64_t index) {
    spend(t, 1);
    switch (iterable.kind) {
    case OBJ_DICT: return iterable.dict->keys.items[index];
    case OBJ_RANGE:
        return iterable.range->varies ? varying_item_at(t, iterable, DIM(index))
                                      : INT(range_item(iterable.range, index));
    case OBJ_STRING: return STRING(arena_string(t->arena, iterable.string + index, 1));
    case OBJ_TENSOR: return TENSOR(tensor_index(t, iterable.tensor, INT(index)));
    case OBJ_MODULE: return iterable.module->members.items[index]->variable.value;
    default: return iterable.sequence->items[index];
    }
}

Dim varying_length_of(Tracer *t, Object iterable) {
    if (is_tensor(iterable) && is_iterable(iterable))
        return iterable.tensor->shape.dims[0];
    bool varies = iterable.kind == OBJ_RANGE && iterable.range->varies;
    return varies ? iterable.range->length : DIM(length_of(t, iterable));
}

Object varying_item_at(Tracer *t, Object iterable, Dim index) {
    if (iterable.kind == OBJ_RANGE && iterable.range->varies)
        return size_object(dim_add(iterable.range->first, dim_mul(index, iterable.range->step)));
    if (is_tensor(iterable))
        return TENSOR(tensor_index(t, iterable.tensor, size_object(index)));
    return item_at(t, iterable, dim_fixed(index));
}

Object list_of(Tracer *t, Object iterable) {
    if (iterable.kind == OBJ_ITERATOR)
        return listed(t, iterable);
    Object list = new_list(t, length_of(t, iterable), NULL);
    for (int i = 0; i < list.sequence->count; i++)
        list.sequence->items[i] = item_at(t, iterable, i);
    return list;
}

int64_t index_number(Tracer *t, Object index) {
    if (is_tensor(index) || (index.kind == OBJ_SIZE && dim_comes_from_data(index.dim)))
        reject(t, CODE_DATA_DEPENDENT, "make the items one tensor, as in `torch.stack(items)[i]`",
               "this number depends on a tensor's contents, but must be known while compiling");
    if (index.kind == OBJ_SIZE)
        return fixed_count(t, index.dim);
    if (!is_integer(index))
        reject(t, CODE_BAD_VALUE,
               index.kind == OBJ_FLOAT ? "`/` gives a float, and `//` an int" : NULL,
               "an index is an int, not %s", describe(t, index));
    return index.integer;
}

int64_t wrap_index(Tracer *t, Object index, int64_t length) {
    int64_t number = index_number(t, index);
    if (number < -length || number >= length)
        reject(t, CODE_INDEX_OUT_OF_RANGE, NULL,
               "index %" PRId64 " is out of range for a length of %" PRId64, number, length);
    return number < 0 ? number + length : number;
}

Range slice_range(Tracer *t, Object slice, int64_t length) {
    const Object *parts = slice.sequence->items;
    int64_t step = is_none(parts[2]) ? 1 : index_number(t, parts[2]);
    if (step == 0)
        reject(t, CODE_BAD_VALUE, NULL, "a slice's step cannot be 0");
    step = step < 0 ? MAX(step, -MAX(length, 1)) : MIN(step, MAX(length, 1));
    int64_t low = step < 0 ? -1 : 0, high = low + length;
    int64_t ends[2] = {step < 0 ? high : low, step < 0 ? low : high};
    for (int i = 0; i < 2; i++) {
        if (is_none(parts[i]))
            continue;
        int64_t end = index_number(t, parts[i]);
        ends[i] = end < 0 ? MAX(end + length, low) : MIN(end, high);
    }
    int64_t distance = step < 0 ? ends[0] - ends[1] : ends[1] - ends[0];
    return (Range){ends[0], step, .count = distance > 0 ? (distance - 1) / imaxabs(step) + 1 : 0};
}

static Object slice_items(Tracer *t, Object container, Range range) {
    Object part = new_list(t, range.count, NULL);
    for (int i = 0; i < range.count; i++)
        part.sequence->items[i] = item_at(t, container, range_item(&range, i));
    if (container.kind == OBJ_MODULE) {
        Module *list = new_module_list(t, container.module->kind == MODULE_SEQUENTIAL);
        VEC_EACH (layer, *part.sequence)
            module_append(t, list, *layer);
        return MODULE_OBJECT(list);
    }
    if (container.kind == OBJ_STRING) {
        Text text = {.arena = t->arena};
        VEC_EACH (letter, *part.sequence)
            text_append(&text, letter->string);
        return STRING(text_string(&text));
    }
    if (container.kind == OBJ_TUPLE) {
        part.kind = OBJ_TUPLE;
        part.sequence->is_size = container.sequence->is_size;
    }
    return part;
}

Object subscript(Tracer *t, Object container, Object index) {
    if (is_tensor(container))
        return TENSOR(tensor_index(t, container.tensor, index));
    if (container.kind == OBJ_DICT)
        return dict_get(t, container.dict, index);
    int64_t length = length_of(t, container);
    if (is_runtime_number(index))
        return scheduled_item(t, container, index);
    if (index.kind == OBJ_SLICE)
        return slice_items(t, container, slice_range(t, index, length));
    return item_at(t, container, wrap_index(t, index, length));
}

void set_subscript(Tracer *t, Object container, Object index, Object value) {
    if (is_tensor(container)) {
        tensor_index_put(t, container.tensor, index, value, false);
        return;
    }
    if (container.kind == OBJ_DICT) {
        dict_set(t, container.dict, index, value);
        return;
    }
    Sequence *list = mutable_list(t, container);
    if (index.kind != OBJ_SLICE) {
        list->items[wrap_index(t, index, list->count)] = value;
        return;
    }
    Range range = slice_range(t, index, list->count);
    const Sequence *items = list_of(t, value).sequence;
    Object step = index.sequence->items[2];
    if (is_none(step) || step.integer == 1) {
        splice(t, list, range.start, range.count, items);
        return;
    }
    if (items->count != range.count)
        reject(t, CODE_BAD_VALUE, NULL, "%d items cannot fill a slice of %" PRId64, items->count,
               range.count);
    for (int i = 0; i < items->count; i++)
        list->items[range_item(&range, i)] = items->items[i];
}

const char *scalar_type_name(ScalarType type) {
    return type == DT_C64 ? "complex64" : type == DT_C128 ? "complex128" : dtype_torch_name(type);
}

const char *kind_name(Object x) {
    static const char *const names[] = {
        [OBJ_NONE] = "None",
        [OBJ_BOOL] = "a bool",
        [OBJ_INT] = "an int",
        [OBJ_FLOAT] = "a float",
        [OBJ_COMPLEX] = "a complex number",
        [OBJ_STRING] = "a string",
        [OBJ_TUPLE] = "a tuple",
        [OBJ_LIST] = "a list",
        [OBJ_DICT] = "a dictionary",
        [OBJ_RANGE] = "a range",
        [OBJ_ITERATOR] = "an iterator",
        [OBJ_SLICE] = "a slice",
        [OBJ_ELLIPSIS] = "`...`",
        [OBJ_DTYPE] = "a dtype",
        [OBJ_DEVICE] = "a device",
        [OBJ_TENSOR] = "a tensor",
        [OBJ_OPTIONAL] = "a gradient that may be None",
        [OBJ_MODULE] = "a layer",
        [OBJ_OPTIMIZER] = "an optimizer",
        [OBJ_CLASS] = "a type of layer",
        [OBJ_NAMESPACE] = "a namespace",
        [OBJ_FUNCTION] = "a function",
        [OBJ_SIZE] = "an int that varies",
        [OBJ_RUNTIME_NUMBER] = "a number that changes from step to step",
    };
    return is_module_list(x) ? "a list of layers" : names[x.kind];
}

static void append_object(Tracer *t, Text *text, Object x);

static void append_items(Tracer *t, Text *text, Object x) {
    bool is_round = x.kind == OBJ_TUPLE && !x.sequence->is_size;
    text_append(text, is_round ? "(" : "[");
    for (int i = 0; i < x.sequence->count && text->length < MAX_TEXT_BYTES; i++) {
        Object item = x.sequence->items[i];
        text_append(text, i ? ", " : "");
        if (item.kind == OBJ_STRING)
            text_printf(text, "'%s'", clipped(t, item.string));
        else
            append_object(t, text, item);
    }
    text_append(text, !is_round ? "]" : x.sequence->count == 1 ? ",)" : ")");
}

static void append_object(Tracer *t, Text *text, Object x) {
    switch (x.kind) {
    case OBJ_BOOL: text_append(text, x.integer ? "True" : "False"); break;
    case OBJ_INT: text_printf(text, "%" PRId64, x.integer); break;
    case OBJ_SIZE: dim_print(x.dim, text); break;
    case OBJ_FLOAT: text_append_double(text, x.real); break;
    case OBJ_COMPLEX: text_printf(text, "(%g%+gj)", x.real, x.imag); break;
    case OBJ_STRING: text_append(text, x.string); break;
    case OBJ_TUPLE:
    case OBJ_LIST: append_items(t, text, x); break;
    case OBJ_DTYPE: text_append(text, scalar_type_name(x.dtype)); break;
    default: text_append(text, describe(t, x)); break;
    }
}

const char *object_text(Tracer *t, Object x) {
    Text text = {.arena = t->arena};
    append_object(t, &text, x);
    return text_string(&text);
}

const char *describe(Tracer *t, Object x) {
    if (x.kind == OBJ_TUPLE && x.sequence->is_size)
        return arena_printf(t->arena, "the shape %s", object_text(t, x));
    switch (x.kind) {
    case OBJ_BOOL: return object_text(t, x);
    case OBJ_INT:
    case OBJ_FLOAT:
    case OBJ_COMPLEX:
    case OBJ_TUPLE:
    case OBJ_LIST:
    case OBJ_DTYPE:
        return arena_printf(t->arena, "the %s %s", strchr(kind_name(x), ' ') + 1,
                            clipped(t, object_text(t, x)));
    case OBJ_SIZE:
        return arena_printf(t->arena, "`%s`, which varies", clipped(t, object_text(t, x)));
    case OBJ_STRING: return arena_printf(t->arena, "the string '%s'", clipped(t, x.string));
    case OBJ_TENSOR: {
        const char *dtype = scalar_type_name(x.tensor->dtype);
        return arena_printf(t->arena, "%s %s tensor of shape %s", *dtype == 'i' ? "an" : "a", dtype,
                            shape_text(t->arena, x.tensor->shape));
    }
    case OBJ_MODULE: return arena_printf(t->arena, "the layer `%s`", module_name(x.module));
    case OBJ_FUNCTION:
        return arena_printf(t->arena, "the function `%s`", x.callable->overloads->name);
    case OBJ_NAMESPACE: return arena_printf(t->arena, "`%s`", x.string);
    default: return kind_name(x);
    }
}
