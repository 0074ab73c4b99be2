#include "frontend/rows/sample.h"

#include "frontend/tensor.h"

typedef struct {
    Arena *arena;
    Sample sample;
    const int *sources;
    int64_t *sizes;    /* by slot */
    bool *counts_mask; /* likewise */
    bool
        *is_hoistable; /* by id: it can be computed where its guard fails, from the same operands */
    bool uses_other_data; /* the present value uses a size from data that counts no mask */
} Sampler;

bool follows_data(const Value *value) {
    const Symbol *last =
        value->op == OP_DIM || value->op == OP_MERGE ? dim_last_symbol(value->attr.dim) : NULL;
    return last && last->is_from_data;
}

static int slot_count(const Function *function) {
    return function->program->size_names.count + function->data_size_count;
}

int *find_size_sources(const Function *function) {
    int *sources = NEW_ARRAY(function->program->ctx->arena, int, slot_count(function));
    VEC_EACH (value, function->values)
        if ((*value)->op == OP_SIZE)
            sources[dim_last_symbol((*value)->attr.dim)->slot] = (*value)->args[0]->id;
    return sources;
}

void list_data_slots(Arena *arena, Dim d, Ints *slots) {
    DimNode node = dim_node(d);
    if (node.op == DIM_SYMBOL && node.symbol->is_from_data)
        VEC_PUSH(arena, *slots, node.symbol->slot);
    if (node.op == DIM_SYMBOL || node.op == DIM_CONSTANT)
        return;
    list_data_slots(arena, node.a, slots);
    list_data_slots(arena, node.b, slots);
}

static int64_t evaluate(Sampler *s, Dim d) {
    DimNode node = dim_node(d);
    if (node.op == DIM_CONSTANT)
        return d.bits;
    if (node.op != DIM_SYMBOL)
        return dim_op_evaluate(node.op, evaluate(s, node.a), evaluate(s, node.b));
    const Symbol *symbol = node.symbol;
    if (!symbol->is_from_data || s->counts_mask[symbol->slot])
        return s->sizes[symbol->slot];
    s->uses_other_data = true;
    return symbol->usual;
}

/* Equal for two expressions that differ in nothing but their symbols. */
static uint64_t hash_form(Dim d, bool *uses_named) {
    DimNode node = dim_node(d);
    *uses_named |= node.op == DIM_SYMBOL && !node.symbol->is_from_data;
    if (node.op == DIM_SYMBOL || node.op == DIM_CONSTANT)
        return node.op == DIM_SYMBOL ? 1 : 2 * (uint64_t)d.bits;
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t first = hash_form(node.a, uses_named);
    return ((first * odd + hash_form(node.b, uses_named)) * odd + node.op) * odd;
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
    list_data_slots(s->arena, value->attr.dim, &slots);
    VEC_EACH (slot, slots)
        VEC_PUSH(s->arena, *args, copy_of(s, s->sources[*slot]));
    copy->attr.site =
        hash_form(value->attr.dim, &s->sample.variations[value->id].is_varying_number);
}

static Value *copy_value(Sampler *s, const Value *value) {
    Value *copy = arena_copy(s->arena, value, sizeof *value);
    const Value *mask = mask_of_places(value),
                *base = value->op == OP_VIEW ? value->args[0] : value;
    Values args = {0};
    if (mask) {
        int slot = dim_last_symbol(value->type.shape.dims[0])->slot;
        s->sizes[slot] = evaluate(s, mask->type.shape.dims[0]);
        s->counts_mask[slot] = true;
        *copy = (Value){OP_IOTA, value->id, .type = value->type};
        VEC_PUSH(s->arena, args, copy_of(s, mask->id));
    } else if (base->op == OP_DIM && !follows_data(base)) {
        copy->op = OP_CONSTANT;
        copy->attr = (Attributes){.scalar.integer = evaluate(s, base->attr.dim)};
        s->sample.variations[value->id].is_varying_number = true;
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

/* Whether it reads only what is there and stops no run, even where its guard fails. */
static bool is_harmless(const Value *value) {
    switch (value->op) {
    case OP_VIEW:
        return !value_varies(value) ||
               is_known_inside(value_view(value), shape_count(value->args[0]->type.shape));
    case OP_CONSTANT:
    case OP_IOTA:
    case OP_DIM:
    case OP_MERGE:
    case OP_PLACE:
    case OP_REDUCE:
    case OP_RELU:
    case OP_SIGMOID:
    case OP_SOFTMAX:
    case OP_LOG_SOFTMAX: return true;
    default: return op_info(value->op)->is_elementwise;
    }
}

/* A total takes a share of every batch, so a sum under a condition is computed outside it too. */
static bool is_bound_to_guard(Sampler *s, const Value *value) {
    bool is_hoistable = is_harmless(value) && value->op != OP_MERGE && !follows_data(value);
    for (int i = 0; i < value->arg_count; i++)
        is_hoistable &= s->is_hoistable[value->args[i]->id];
    s->is_hoistable[value->id] = is_hoistable || !is_guarded(value->guard);
    return is_guarded(value->guard) &&
           !(value->op == OP_REDUCE ? is_hoistable : is_harmless(value));
}

Sample take_sample(const Function *function, int row_slot, int64_t rows) {
    Arena *arena = function->program->ctx->arena;
    Function *graph = arena_copy(arena, function, sizeof *function);
    Sampler s = {arena,
                 {graph, NEW_ARRAY(arena, Variation, function->id_limit)},
                 find_size_sources(function),
                 .sizes = NEW_ARRAY(arena, int64_t, slot_count(function)),
                 .counts_mask = NEW_ARRAY(arena, bool, slot_count(function)),
                 .is_hoistable = NEW_ARRAY(arena, bool, function->id_limit)};
    /* At a size of 1, too many layouts look alike. */
    SizeRanges ranges = function_ranges(function);
    for (int slot = 0; slot < ranges.count; slot++)
        s.sizes[slot] =
            slot == row_slot ? rows : MIN(MAX(ranges.items[slot].usual, 2), ranges.items[slot].max);
    graph->values = (Values){0};
    VEC_EACH (item, function->values) {
        const Value *value = *item;
        Variation *variation = &s.sample.variations[value->id];
        s.uses_other_data = false;
        Value *copy = copy_value(&s, value);
        VEC_PUSH(arena, graph->values, copy);
        variation->has_varying_shape = shape_varies(value->type.shape);
        variation->breaks_total = is_bound_to_guard(&s, value) || s.uses_other_data;
        variation->is_varying_number |= value->op == OP_VIEW && value_varies(value);
    }
    return s.sample;
}
