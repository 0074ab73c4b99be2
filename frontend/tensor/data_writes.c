/*
 * A write through `.data` is hidden from PyTorch's autograd. If it comes between forward and
 * backward, the gradients there mix the tensor's new value with the old one's activations. A
 * graph of values cannot do that, so it is refused.
 */
#include "frontend/tensor/facts.h"
#include "frontend/tensor/storage.h"
#include "frontend/tensor/stored.h"
#include "ir/flow.h"

typedef struct {
    const Stored *stored; /* or NULL */
    int next_id;          /* of the first value after it */
    Span span;
} DataWrite;

/* The value whose memory it would share in PyTorch. */
static const Value *memory_of(const Value *value) {
    while (value->op == OP_VIEW || value->op == OP_DETACH || value->op == OP_SURROGATE ||
           value->op == OP_TRACK || value->op == OP_PLACE)
        value = value->args[0];
    return value;
}

void note_data_write(Tracer *t, const Allocation *allocation) {
    const Value *memory = memory_of(allocation->latest);
    DataWrite write = {allocation->stored, t->b->function->values.count, t->at.span};
    *table_slot(&t->data_writes, &memory, sizeof memory) =
        arena_copy(t->arena, &write, sizeof write);
}

static bool saves_result(Op op) {
    return op == OP_SQRT || op == OP_EXP || op == OP_EXPM1 || op == OP_TANH || op == OP_SIGMOID ||
           op == OP_RELU || op == OP_SOFTMAX || op == OP_LOG_SOFTMAX;
}

/* A factor is saved for the other one's gradient. */
static bool saves_operand(Tracer *t, const Value *value, int i) {
    Op op = value->op;
    if (op == OP_MUL || op == OP_MATMUL || op == OP_CONV || op == OP_CONV_IMAGE_GRAD ||
        (op == OP_DIV && i == 0))
        return is_tracked(t, value->args[!i]);
    if (op_info(op)->is_elementwise)
        return !saves_result(op) && op != OP_ADD && op != OP_SUB && op != OP_NEG && op != OP_CAST &&
               op != OP_SELECT;
    return op == OP_NORMALIZE;
}

static void check_saved(Tracer *t, const Value *value, const Value *saved) {
    const Value *memory = memory_of(saved);
    const DataWrite *write = table_find(&t->data_writes, &memory, sizeof memory);
    if (!write || value->id >= write->next_id)
        return;
    reject_at(t, write->span, CODE_UNSUPPORTED,
              "write it after `backward()`, or before forward; in between, PyTorch's gradient is "
              "that of neither value",
              "this writes %s through `.data`, and a later backward pass needs what it held",
              write->stored ? arena_printf(t->arena, "`%s`", write->stored->name) : "a tensor");
}

void check_data_writes(Tracer *t, Values outputs) {
    if (!t->data_writes.count)
        return;
    Values values = t->b->function->values;
    bool *is_reached = NEW_ARRAY(t->arena, bool, values.count);
    spend(t, values.count / 16);
    VEC_EACH (output, outputs)
        is_reached[(*output)->id] = true;
    for (int id = values.count - 1; id >= 0; id--) {
        const Value *value = values.items[id];
        if (!is_reached[id] || !is_tracked(t, value))
            continue;
        if (saves_result(value->op))
            check_saved(t, value, value);
        for (int i = 0; i < value->arg_count; i++) {
            is_reached[value->args[i]->id] |= passes_gradient(value, i);
            if (saves_operand(t, value, i))
                check_saved(t, value, value->args[i]);
        }
    }
}
