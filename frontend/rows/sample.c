#include "frontend/rows/sample.h"

#include "frontend/tensor.h"

typedef struct {
    Arena *arena;
    const Function *original;
    Sample sample;
    int row_slot;
    const int *readers;
    int64_t *sizes;    /* by slot */
    bool *counts_mask; /* likewise */
    bool *is_checked;  /* likewise */
} Sampler;

int slot_count(const Function *function) {
    return function->program->size_names.count + function->data_size_count;
}

int *find_size_readers(const Function *function) {
    int *readers = NEW_ARRAY(function->program->ctx->arena, int, slot_count(function));
    VEC_EACH (value, function->values)
        if ((*value)->op == OP_SIZE)
            readers[dim_last_symbol((*value)->attr.dim)->slot] = (*value)->id;
    return readers;
}

static void add_slots(Arena *arena, Ints *slots, Dim d) {
    if (!dim_varies(d))
        return;
    DimNode node = dim_node(d);
    if (node.op == DIM_SYMBOL) {
        VEC_PUSH(arena, *slots, node.symbol->slot);
        return;
    }
    add_slots(arena, slots, node.a);
    add_slots(arena, slots, node.b);
}

Ints list_slots(Arena *arena, const Value *value) {
    Ints slots = {0};
    for (int axis = 0; axis < value->type.shape.rank; axis++)
        add_slots(arena, &slots, value->type.shape.dims[axis]);
    if (op_info(value->op)->form == FORM_VIEW) {
        add_slots(arena, &slots, value->attr.view.offset);
        for (int axis = 0; axis < value_view(value).shape.rank; axis++)
            add_slots(arena, &slots, value->attr.view.strides[axis]);
    } else if (value->op == OP_DIM || value->op == OP_MERGE) {
        add_slots(arena, &slots, value->attr.dim);
    }
    return slots;
}

static bool is_named(const Sampler *s, int slot) {
    return slot < s->original->program->size_names.count;
}

static int64_t evaluate(const Sampler *s, Dim d) {
    DimNode node = dim_node(d);
    if (node.op == DIM_CONSTANT)
        return d.bits;
    if (node.op != DIM_SYMBOL)
        return dim_op_evaluate(node.op, evaluate(s, node.a), evaluate(s, node.b));
    int slot = node.symbol->slot;
    return is_named(s, slot) || s->counts_mask[slot] ? s->sizes[slot] : node.symbol->usual;
}

/* Equal for two expressions that differ in nothing but their symbols. */
static uint64_t hash_form(Dim d) {
    DimNode node = dim_node(d);
    if (node.op == DIM_SYMBOL || node.op == DIM_CONSTANT)
        return node.op == DIM_SYMBOL ? 1 : 2 * (uint64_t)d.bits;
    const uint64_t odd = 0x9e3779b97f4a7c15;
    return ((hash_form(node.a) * odd + hash_form(node.b)) * odd + node.op) * odd;
}

static void fix_dims(Sampler *s, Value *copy) {
    Shape *shape = &copy->type.shape;
    for (int axis = 0; axis < shape->rank; axis++)
        shape->dims[axis] = DIM(MAX(evaluate(s, shape->dims[axis]), 0));
    if (op_info(copy->op)->form == FORM_VIEW) {
        copy->attr.view.offset = DIM(evaluate(s, copy->attr.view.offset));
        for (int axis = 0; axis < MAX_RANK; axis++)
            copy->attr.view.strides[axis] = DIM(evaluate(s, copy->attr.view.strides[axis]));
    } else if (copy->op == OP_CHECK) {
        copy->attr.range.low = DIM(evaluate(s, copy->attr.range.low));
        copy->attr.range.high = DIM(evaluate(s, copy->attr.range.high));
    }
}

static Value *copy_of(const Sampler *s, int id) {
    return s->sample.function->values.items[id];
}

/* The values that its sizes from data are read from become further operands. */
static void add_size_operands(Sampler *s, const Value *value, Value *copy, Values *args) {
    Ints slots = {0};
    add_slots(s->arena, &slots, value->attr.dim);
    VEC_EACH (slot, slots)
        if (!is_named(s, *slot))
            VEC_PUSH(s->arena, *args, copy_of(s, s->readers[*slot])->args[0]);
    copy->attr.site = hash_form(value->attr.dim);
}

const Value *named_number(const Value *value) {
    while (value->op == OP_VIEW || (value->op == OP_CAST && dtype_is_float(value->type.dtype)))
        value = value->args[0];
    return value->op == OP_DIM && !dim_comes_from_data(value->attr.dim) ? value : NULL;
}

static Value *copy_value(Sampler *s, const Value *value) {
    Value *copy = arena_copy(s->arena, value, sizeof *value);
    const Value *mask = mask_of_places(value), *number = named_number(value);
    Values args = {0};
    if (mask) {
        int slot = dim_last_symbol(value->type.shape.dims[0])->slot;
        s->sizes[slot] = evaluate(s, mask->type.shape.dims[0]);
        s->counts_mask[slot] = true;
        *copy = (Value){OP_IOTA, value->id, .type = value->type};
        VEC_PUSH(s->arena, args, copy_of(s, mask->id));
    } else if (number) {
        copy->op = OP_CONSTANT;
        copy->attr = (Attributes){
            .scalar = scalar_from_int(value->type.dtype, evaluate(s, number->attr.dim))};
    } else {
        for (int i = 0; i < value->arg_count; i++)
            VEC_PUSH(s->arena, args, copy_of(s, value->args[i]->id));
        if (value->op == OP_DIM || value->op == OP_MERGE)
            add_size_operands(s, value, copy, &args);
    }
    copy->args = args.items;
    copy->arg_count = args.count;
    fix_dims(s, copy);
    return copy;
}

static bool is_known_inside(View view, Dim count) {
    Dim last = view.offset;
    for (int axis = 0; axis < view.shape.rank; axis++) {
        if (!dim_known_le(0, view.strides[axis]))
            return false;
        last = dim_add(last, dim_mul(dim_sub(view.shape.dims[axis], 1), view.strides[axis]));
    }
    return dim_known_le(0, view.offset) && dim_known_lt(last, count);
}

/* Whether it touches only what is there, whatever its guard has let the tracer prove. */
static bool stays_inside(const Value *value) {
    for (int axis = 0; axis < value->type.shape.rank; axis++)
        if (!dim_known_le(0, value->type.shape.dims[axis]))
            return false;
    return op_info(value->op)->form != FORM_VIEW || !value_varies(value) ||
           is_known_inside(value_view(value), shape_count(value->args[0]->type.shape));
}

/* Proofs rely on a check of a size, which holds only where that size is read. */
static bool can_read_anywhere(const Sampler *s, int slot) {
    const Value *reader = s->original->values.items[s->readers[slot]];
    return !is_guarded(reader->guard) ||
           (!s->is_checked[slot] && s->sample.variations[reader->args[0]->id].is_hoistable);
}

static Variation vary(const Sampler *s, const Value *value) {
    bool is_number = value->op == OP_DIM || value->op == OP_MERGE;
    Variation variation = {.is_harmless = stays_inside(value)};
    for (int axis = 0; axis < value->type.shape.rank; axis++)
        if (dim_comes_from_data(value->type.shape.dims[axis]))
            variation.axes_from_data |= AXIS(axis);
    Ints slots = list_slots(s->arena, value);
    if (named_number(value))
        add_slots(s->arena, &slots, named_number(value)->attr.dim);
    VEC_EACH (slot, slots) {
        variation.uses_row_size |= *slot == s->row_slot;
        if (is_named(s, *slot) || is_number)
            continue;
        variation.uses_other_data |= !s->counts_mask[*slot];
        variation.is_harmless &= can_read_anywhere(s, *slot);
    }
    variation.is_hoistable = variation.is_harmless && value->op != OP_MERGE &&
                             !(value->op == OP_DIM && dim_comes_from_data(value->attr.dim));
    for (int i = 0; i < value->arg_count; i++)
        variation.is_hoistable &= s->sample.variations[value->args[i]->id].is_hoistable;
    variation.is_harmless |= !is_guarded(value->guard);
    variation.is_hoistable |= !is_guarded(value->guard);
    return variation;
}

static bool *find_checked_slots(Arena *arena, const Function *function) {
    bool *is_checked = NEW_ARRAY(arena, bool, slot_count(function));
    Ints slots = {0};
    VEC_EACH (check, function->size_checks)
        add_slots(arena, &slots, check->condition);
    VEC_EACH (slot, slots)
        is_checked[*slot] = true;
    return is_checked;
}

Sample take_sample(const Function *function, int row_slot, int64_t rows) {
    Arena *arena = function->program->ctx->arena;
    Function *graph = arena_copy(arena, function, sizeof *function);
    Sampler s = {arena,
                 function,
                 {graph, NEW_ARRAY(arena, Variation, function->id_limit)},
                 row_slot,
                 find_size_readers(function),
                 .sizes = NEW_ARRAY(arena, int64_t, slot_count(function)),
                 .counts_mask = NEW_ARRAY(arena, bool, slot_count(function)),
                 .is_checked = find_checked_slots(arena, function)};
    /* At a size of 1, too many layouts look alike. */
    SizeRanges ranges = function_ranges(function);
    for (int slot = 0; slot < ranges.count; slot++)
        s.sizes[slot] =
            slot == row_slot ? rows : MIN(MAX(ranges.items[slot].usual, 2), ranges.items[slot].max);
    graph->values = (Values){0};
    VEC_EACH (value, function->values) {
        VEC_PUSH(arena, graph->values, copy_value(&s, *value));
        s.sample.variations[(*value)->id] = vary(&s, *value);
    }
    return s.sample;
}
