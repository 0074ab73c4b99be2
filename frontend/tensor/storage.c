/* Reads and writes of tensors, as operations on the SSA values that their storages hold. */
#include "frontend/tensor/storage.h"

#include "frontend/tensor/facts.h"
#include "frontend/tensor/stored.h"

/* A tensor's last read, which holds until its storage changes. */
typedef struct Reading {
    const Value *base;
    Value *value;
} Reading;

typedef struct Family {
    int64_t writes;
    Span link; /* of the last copy that joined */
} Family;

Shape stored_shape(Shape shape, ScalarType dtype) {
    return is_complex_type(dtype) ? shape_insert(shape, shape.rank, DIM(2)) : shape;
}

View stored_view(const Tensor *x) {
    View view = x->view;
    if (is_complex_type(x->dtype))
        view.strides[view.shape.rank] = DIM(1);
    view.shape = stored_shape(view.shape, x->dtype);
    return view;
}

static View without_pair_axis(View view) {
    return view_without_axes(view, AXIS(view.shape.rank - 1));
}

static Tensor *make_tensor(Tracer *t, Storage *storage, View view, ScalarType dtype) {
    check_shape(t, view.shape);
    spend(t, 1);
    Tensor *x = NEW(t->arena, Tensor);
    x->view = view;
    x->dtype = dtype;
    x->storage = storage;
    x->last_read = NEW(t->arena, Reading);
    x->number = t->tensor_count++;
    int64_t place = x->number - t->first_tensor;
    if (t->asked.count && table_find(&t->asked, &place, sizeof place)) {
        x->storage = NEW(t->arena, Storage);
        *x->storage = (Storage){storage->allocation, .parent = storage, .owner = x->number};
        x->storage->value = storage_value(t, x->storage);
    }
    return x;
}

static Storage *make_storage(Tracer *t, Allocation *allocation, Value *value) {
    Storage storage = {allocation, value, .seen = allocation->latest};
    return arena_copy(t->arena, &storage, sizeof storage);
}

void tensor_set_history(Tracer *t, Tensor *x, Value *value) {
    x->storage = make_storage(t, x->storage->allocation, value);
}

Tensor *tensor_of_type(Tracer *t, Value *value, ScalarType dtype) {
    Allocation *allocation = NEW(t->arena, Allocation);
    *allocation = (Allocation){.latest = value,
                               .function = t->b->function,
                               .number = t->allocation_count++,
                               .guard = t->b->guard};
    bool is_complex = is_complex_type(dtype);
    check_shape(t, is_complex ? shape_remove(value->type.shape, AXIS(value->type.shape.rank - 1))
                              : value->type.shape);
    View view = view_whole(value->type.shape);
    return make_tensor(t, make_storage(t, allocation, value),
                       is_complex ? without_pair_axis(view) : view,
                       is_complex ? complex_type(value->type.dtype) : (int)value->type.dtype);
}

Tensor *tensor_new(Tracer *t, Value *value) {
    return tensor_of_type(t, value, value->type.dtype);
}

Tensor *tensor_from_pairs(Tracer *t, Value *pairs) {
    return tensor_of_type(t, pairs, complex_type(pairs->type.dtype));
}

Tensor *tensor_from_parts(Tracer *t, Value *real, Value *imag) {
    Shape shape = real->type.shape, column = shape_insert(shape, shape.rank, DIM(1));
    Value *parts[] = {ir_reshape(t->b, real, column), ir_reshape(t->b, imag, column)};
    return tensor_from_pairs(t, ir_concat(t->b, 2, parts, shape.rank));
}

Tensor *tensor_load(Tracer *t, Stored *stored) {
    mark_origin(t);
    Value *load = ir_load(t->b, stored->global);
    Tensor *x = tensor_of_type(t, load, stored->first->dtype);
    x->storage->allocation->stored = stored;
    x->storage->allocation->guard = NO_GUARD;
    if (is_trainable(stored) && dtype_is_float(load->type.dtype))
        add_leaf(t, x, load);
    return x;
}

static Value *detached(Tracer *t, Value *value, const Origin *cut) {
    if (!is_tracked(t, value))
        return value;
    return ir_unary(&(Builder){.function = t->b->function, .origin = cut, .guard = value->guard},
                    OP_DETACH, value);
}

/* New contents under the history of the old: what a write does when autograd does not see it. */
static Value *with_history(Tracer *t, Value *contents, Value *old) {
    if (!is_tracked(t, old))
        return detached(t, contents, t->b->origin);
    return ir_binary(t->b, OP_SURROGATE, contents, old);
}

void tensor_link(Tracer *t, Tensor *copy, const Tensor *x) {
    Allocation *allocation = x->storage->allocation;
    if (allocation->function != t->b->function)
        return;
    if (!allocation->family)
        allocation->family = NEW(t->arena, Family);
    allocation->family->link = t->at.span;
    copy->storage->allocation->family = allocation->family;
    copy->storage->allocation->family_writes = allocation->family_writes;
}

bool tensor_is_linked(const Tensor *x) {
    return x->storage->allocation->family != NULL;
}

bool tensor_is_stale(const Tensor *x) {
    const Allocation *allocation = x->storage->allocation;
    return allocation->is_outdated ||
           (allocation->family && allocation->family_writes != allocation->family->writes);
}

static void check_family(Tracer *t, const Allocation *allocation) {
    if (allocation->is_outdated)
        reject(t, CODE_UNSUPPORTED,
               "`.clone()` it in the branch, or write `x = x + y` for `x += y`",
               "this reads a tensor after a write to what one way of a condition makes an alias of "
               "it");
    if (!allocation->family || allocation->family_writes == allocation->family->writes)
        return;
    Diagnostic *error =
        error_at(t, t->at.focus, CODE_UNSUPPORTED, "add `.clone()` there, to make it a copy",
                 "this reads a tensor after a write to what may be an alias of it");
    add_note(t->ctx, error, allocation->family->link,
             "PyTorch may give an alias here, mlower a copy");
    abandon(t);
}

static Value *value_over_parent(Tracer *t, Storage *storage) {
    Value *base = storage_value(t, storage->parent);
    if (base == storage->seen)
        return storage->value;
    if (storage->track && storage->version == storage->parent->version) {
        storage->value = ir_binary(t->b, OP_SURROGATE, base, storage->track);
    } else {
        Builder b = *t->b;
        b.origin = storage->seen ? base->origin : b.origin; /* the call that made it, or wrote it */
        storage->track = is_tracked(t, base) ? ir_unary(&b, OP_TRACK, base) : NULL;
        storage->value = storage->track ? storage->track : base;
    }
    storage->seen = base;
    storage->version = storage->parent->version;
    return storage->value;
}

static Value *current_value(Tracer *t, Storage *storage) {
    const Allocation *allocation = storage->allocation;
    if (storage->parent)
        return value_over_parent(t, storage);
    check_family(t, allocation);
    if (storage->seen != allocation->latest) {
        storage->value = with_history(t, allocation->latest, storage->value);
        storage->seen = allocation->latest;
    }
    return storage->value;
}

Value *storage_value(Tracer *t, Storage *storage) {
    const Allocation *allocation = storage->allocation;
    if (allocation->function != t->b->function)
        return value_here(t, allocation->latest, allocation->function);
    Guard guard = exchange_guard(t, allocation->guard);
    Value *value = current_value(t, storage);
    t->b->guard = guard;
    return value;
}

Value *tensor_peek(Tracer *t, const Tensor *x) {
    Value *base = storage_value(t, x->storage);
    if (x->last_read->base != base ||
        !dim_implies(guard_condition(t->b->guard), guard_condition(x->last_read->value->guard)))
        *x->last_read = (Reading){base, ir_view(t->b, base, stored_view(x))};
    return x->last_read->value;
}

Device tensor_device(Tracer *t, const Tensor *x) {
    Device device = value_facts(t, storage_value(t, x->storage))->device;
    return device == DEVICE_END ? DEVICE_NONE : device;
}

void tensor_pin(Tracer *t, Tensor *x, const char *spelling) {
    Storage *storage = x->storage;
    Guard guard = exchange_guard(t, storage->allocation->guard);
    if (!storage->allocation->stored)
        storage->value = ir_place(t->b, storage_value(t, storage), tensor_device(t, x), spelling);
    t->b->guard = guard;
}

Value *tensor_read(Tracer *t, const Tensor *x) {
    Value *value = tensor_peek(t, x);
    if (x->storage->allocation->stored && !t->at.no_grad)
        x->storage->allocation->stored->is_read = true;
    return t->at.no_grad ? detached(t, value, t->at.no_grad) : value;
}

bool tensor_requires_grad(Tracer *t, const Tensor *x) {
    return is_tracked(t, storage_value(t, x->storage));
}

void reject_parameter_write(Tracer *t, const Stored *parameter) {
    const char *dims = shape_text(t->arena, parameter->first->shape);
    const char *help = arena_printf(
        t->arena,
        "for scratch space, make a tensor in forward with `torch.empty(%s)`; to keep values "
        "between steps, declare it under `buffers` or `state`",
        dims);
    if (t->at.in_step)
        help =
            "change its contents in place, as with `p.copy_(...)`, under `with torch.no_grad():`";
    t->at.declaration = (Span){0};
    Diagnostic *error = error_at(t, t->at.focus, CODE_PARAMETER_WRITE, help,
                                 "this writes into the parameter `%s`%s", parameter->name,
                                 t->at.in_step ? "" : ", which only an optimizer may change");
    add_note(t->ctx, error, parameter->settings.span, "`%s` is declared here", parameter->name);
    abandon(t);
}

void check_changed_once(Tracer *t, const Stored *stored) {
    if (t->at.runs_twice)
        reject(t, CODE_UNSUPPORTED, "leave `checkpoint` out, and build with `--memory`",
               "`%s` changes within `checkpoint`, where PyTorch changes it twice in a step",
               stored->name);
}

static void check_writable(Tracer *t, const Tensor *x) {
    const Allocation *allocation = x->storage->allocation;
    if (t->at.first_writable && (allocation->stored || allocation->number < t->at.first_writable))
        reject(t, CODE_UNSUPPORTED, "`.clone()` it first, or return what is to be kept",
               "`backward` cannot write into a tensor from outside the call");
    if (allocation->stored && allocation->stored->kind == GLOBAL_PARAMETER &&
        (!t->at.in_step || (!t->at.no_grad && tensor_requires_grad(t, x))))
        reject_parameter_write(t, allocation->stored);
    if (allocation->stored)
        check_changed_once(t, allocation->stored);
    if (allocation->function != t->b->function)
        reject(t, CODE_UNSUPPORTED, "declare it under `buffers` or `state`",
               "forward cannot write into a tensor that is a const or a module's argument");
    if (!view_is_injective(stored_view(x)))
        reject(t, CODE_BAD_VALUE, "`.clone()` it first",
               "this writes into a tensor whose elements share memory, as after `expand`");
}

/* The view that lays `x`'s elements out as they lie in its storage, if they are all of it. */
static bool inverse_view(View view, Shape whole, View *inverse) {
    if (!dim_equal(shape_count(view.shape), shape_count(whole)) || shape_is_empty(whole))
        return false;
    int order[MAX_RANK];
    view_axis_order(view, order);
    *inverse = view_permute(view_whole(view.shape), order);
    return view_is_contiguous(view_permute(view, order));
}

void tensor_write(Tracer *t, Tensor *x, Value *value) {
    check_writable(t, x);
    Storage *storage = x->storage;
    while (storage->parent)
        storage = storage->parent;
    Allocation *allocation = storage->allocation;
    if (storage->is_data)
        note_data_write(t, allocation);
    Value *old = storage_value(t, storage);
    View view = stored_view(x), inverse;
    /* A write to all of it stays an insert, which ties the new contents to the old device. */
    if (inverse_view(view, old->type.shape, &inverse)) {
        value = ir_reshape(t->b, ir_view(t->b, value, inverse), old->type.shape);
        view = view_whole(old->type.shape);
    }
    value = ir_insert(t->b, old, view, value);
    Guard guard = exchange_guard(t, allocation->guard);
    value = ir_merge(t->b, settled(t, guard_condition(guard)), value, old);
    if (t->at.no_grad)
        value = with_history(t, value, old);
    else
        storage->version++;
    t->b->guard = guard;
    outdate_merged(allocation);
    storage->seen = storage->value = allocation->latest = value;
    allocation->is_empty = false;
    if (allocation->family)
        allocation->family_writes = ++allocation->family->writes;
}

void tensor_set_data(Tracer *t, Tensor *parameter, const Tensor *source) {
    Stored *stored = parameter->storage->allocation->stored;
    if (!t->at.in_step)
        reject_parameter_write(t, stored);
    if (source->storage->allocation->stored && source->storage->allocation->stored != stored)
        reject(t, CODE_UNSUPPORTED, "write `.data.copy_(...)`, or declare a `tie`",
               "this would make `%s` and `%s` share memory from here on", stored->name,
               source->storage->allocation->stored->name);
    require_guard(t, parameter->storage->allocation->guard, "whether `data` is replaced");
    note_data_write(t, parameter->storage->allocation);
    Value *value = with_history(t, tensor_peek(t, source), storage_value(t, parameter->storage));
    Tensor *replacement = tensor_of_type(t, value, parameter->dtype);
    tensor_link(t, replacement, source);
    replacement->storage->allocation->stored = stored;
    replacement->leaf = parameter->leaf;
    *parameter = *replacement;
}

static Storage *detached_storage(Tracer *t, Storage *storage, const Origin *cut) {
    if (storage->allocation->function != t->b->function)
        return storage;
    return make_storage(t, storage->allocation, detached(t, storage_value(t, storage), cut));
}

Tensor *tensor_detach(Tracer *t, const Tensor *x) {
    return make_tensor(t, detached_storage(t, x->storage, t->b->origin), x->view, x->dtype);
}

static Tensor *alias_of_type(Tracer *t, const Tensor *x, View view, ScalarType dtype) {
    Storage *storage = t->at.no_grad ? detached_storage(t, x->storage, t->at.no_grad) : x->storage;
    return make_tensor(t, storage, view, dtype);
}

Tensor *tensor_alias(Tracer *t, const Tensor *x, View view) {
    return alias_of_type(t, x, view, x->dtype);
}

Tensor *tensor_part(Tracer *t, const Tensor *x, int part) {
    View view = x->view;
    view.offset = dim_add(view.offset, part);
    return alias_of_type(t, x, view, real_type(x->dtype));
}

Tensor *tensor_as_real(Tracer *t, const Tensor *x) {
    return alias_of_type(t, x, stored_view(x), real_type(x->dtype));
}

Tensor *tensor_as_complex(Tracer *t, const Tensor *x) {
    if (!dim_equal(x->view.strides[x->shape.rank - 1], 1))
        x = tensor_copy(t, x);
    return alias_of_type(t, x, without_pair_axis(x->view), complex_type(x->dtype));
}

Tensor *tensor_copy(Tracer *t, const Tensor *x) {
    return tensor_of_type(t, tensor_read(t, x), x->dtype);
}

Tensor *tensor_in_shape(Tracer *t, Tensor *x, Shape shape) {
    if (shape_equal(x->shape, shape))
        return x;
    View view = x->view;
    view.shape = shape;
    return tensor_alias(t, x, view);
}

Tensor *tensor_reshape(Tracer *t, const Tensor *x, Shape shape) {
    View view;
    check_shape(t, shape);
    if (!dim_equal(shape_count(x->shape), shape_count(shape)))
        x = tensor_in_shape(t, tensor_reshape(t, x, SHAPE(shape_count(x->shape))),
                            SHAPE(shape_count(shape)));
    if (view_reshape(x->view, shape, &view))
        return tensor_alias(t, x, view);
    return tensor_of_type(t, ir_reshape(t->b, tensor_read(t, x), stored_shape(shape, x->dtype)),
                          x->dtype);
}

bool tensor_is_contiguous(const Tensor *x) {
    return view_is_contiguous(stored_view(x));
}

Tensor *tensor_contiguous(Tracer *t, Tensor *x) {
    return tensor_is_contiguous(x) ? x : tensor_copy(t, x);
}

bool tensor_has_order(const Tensor *x, const int *order) {
    Tensor permuted = *x;
    permuted.view = view_permute(x->view, order);
    return tensor_is_contiguous(&permuted);
}

Tensor *tensor_arrange(Tracer *t, Tensor *x, const int *order) {
    if (tensor_has_order(x, order))
        return x;
    int rank = x->shape.rank, with_pair[MAX_RANK], inverse[MAX_RANK];
    for (int i = 0; i < rank; i++)
        inverse[with_pair[i] = order[i]] = i;
    with_pair[rank] = rank;
    Value *value = tensor_read(t, x);
    Tensor *arranged = tensor_of_type(t, ir_permute(t->b, value, with_pair), x->dtype);
    arranged->view = view_permute(arranged->view, inverse);
    /* The permuted value is needed only if someone takes another view, or writes. */
    if (!arranged->storage->parent)
        *arranged->last_read = (Reading){arranged->storage->value, value};
    return arranged;
}
