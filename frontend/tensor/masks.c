/*
 * Where a mask is true: a scan, a scatter and a slice.
 *
 *   mask                 0 1 1 0 1
 *   running count        0 1 2 2 3     the last is the result's size
 *   slot                 0 1 2 0 3     the false elements all go to slot 0
 *   places, by slot      3 1 2 4       the result is what follows slot 0
 */
#include "frontend/tensor/storage.h"
#include "ir/rewrite.h"

enum { MOST_KEY_DEPTH = 4 };

/* Equal for masks that are spelled alike, as in `x[y > 0] - y[y > 0]`, so they share one size. */
static void write_mask_key(Text *key, const Value *value, int depth) {
    bool is_spelled =
        op_info(value->op)->is_elementwise || value->op == OP_VIEW || value->op == OP_CONSTANT;
    if (!is_spelled || depth == MOST_KEY_DEPTH) {
        text_append_bytes(key, &value, sizeof value);
        return;
    }
    Value bare = *value;
    bare.arg_count = 0;
    bare.guard = NO_GUARD;
    Text own = {.arena = key->arena};
    write_value_key(&own, &bare);
    text_append_bytes(key, own.data, own.length);
    for (int i = 0; i < value->arg_count; i++)
        write_mask_key(key, value->args[i], depth + 1);
}

Tensor *true_places(Tracer *t, const Tensor *mask) {
    Builder *b = t->b;
    Value *source = tensor_peek(t, mask);
    Text key = {.arena = t->arena};
    write_mask_key(&key, source, 0);
    Value **known = (Value **)table_slot(&t->true_places, key.data, key.length);
    if (*known && dim_implies(guard_condition(b->guard), guard_condition((*known)->guard)))
        return tensor_new(t, *known);
    mark_origin(t);
    Dim total = shape_count(mask->shape), slot_count = dim_add(total, 1);
    Value *is_true = ir_cast(b, ir_reshape(b, source, SHAPE(total)), DT_BOOL);
    Value *ones = ir_cast(b, is_true, DT_I64);
    /* The false places fill the slots from the end: on a GPU, writes to one slot take turns. */
    Value *rank = ir_scan(b, ones, 0, FOLD_SUM), *iota = ir_iota(b, ones->type, 0);
    Value *from_end = ir_add(b, ir_sub(b, rank, iota), ir_dim(b, ones->type, total));
    Value *slots = ir_select(b, ir_binary_number(b, OP_NE, ones, 0), rank, from_end);
    Value *places = ir_scatter(b, ir_full(b, (Type){DT_I64, SHAPE(slot_count)}, 0), slots, iota, 0,
                               FOLD_REPLACE);
    Value *sum = ir_reshape(b, ir_reduce(b, ones, AXIS(0), FOLD_SUM), SCALAR_SHAPE);
    Dim count =
        size_from_data(t, sum, sum, (SizeRange){0, dim_max(total), (dim_usual(total) + 1) / 2});
    dim_assume(dim_le(count, total));
    return tensor_new(t, *known = ir_slice(b, places, 0, DIM(1), count));
}

const Value *mask_of_places(const Value *value) {
    const Value *places = value->op == OP_VIEW ? value->args[0] : NULL;
    if (!places || places->op != OP_SCATTER || places->attr.fold != FOLD_REPLACE ||
        places->args[1]->op != OP_SELECT || places->args[2]->op != OP_IOTA ||
        value->type.shape.rank != 1)
        return NULL;
    DimNode count = dim_node(value->type.shape.dims[0]);
    const Value *is_one = places->args[1]->args[0], *scan = places->args[1]->args[1];
    return count.op == DIM_SYMBOL && count.symbol->is_from_data && scan->op == OP_SCAN &&
                   is_one->op == OP_NE && is_one->args[0] == scan->args[0]
               ? scan->args[0]
               : NULL;
}
