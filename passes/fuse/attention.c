/* The launches of flash attention, which merge with no others. */
#include "passes/fuse/fuser.h"

enum { PIECE_BYTES = 16 };

static bool has_dense_aligned_rows(View view, DType dtype) {
    int64_t steps = dim_alignment(view.offset, PIECE_BYTES);
    for (int axis = 0; axis < 3; axis++)
        if (dim_may_step(view.shape.dims[axis]))
            steps |= dim_alignment(view.strides[axis], PIECE_BYTES);
    return dim_equal(view.strides[3], 1) && steps * dtype_bytes(dtype) % PIECE_BYTES == 0;
}

static bool is_used(const Value *value, AttentionRole role) {
    if (role == ATTENTION_MASK)
        return value->args[role]->type.shape.rank > 0;
    return role != ATTENTION_NOISE || value->attr.attention.dropout > 0;
}

static BufferView operand_buffer_view(Fuser *f, Value *operand, AttentionRole role) {
    BufferView place = buffer_view_of(f, operand);
    bool suits = role == ATTENTION_MASK || role == ATTENTION_NOISE ||
                 has_dense_aligned_rows(place.view, operand->type.dtype);
    return suits ? place : store_row_major(f, operand);
}

/* The gradients of queries, keys and values that were cut from one tensor go back into one. */
static BufferView result_buffer_view(Fuser *f, const Value *value, const Value *result, Type type,
                                     bool is_by_head) {
    BufferView wanted;
    if (is_by_head && result && find_destination(f, result, &wanted) &&
        has_dense_aligned_rows(wanted.view, type.dtype))
        return wanted;
    View view = is_by_head ? layout_view(attention_layout(), type.shape) : view_whole(type.shape);
    return (BufferView){scratch_buffer(f, value->device, type), view};
}

static void give_role(Fuser *f, Draft *draft, AttentionKernel *kernel, AttentionRole role,
                      BufferView place, DType dtype) {
    int index = kernel->roles[role].param = draft_param(f->arena, draft, place.buffer, dtype);
    kernel->roles[role].view = place.view;
    Param *param = &draft->kernel.params.items[index];
    *(role >= ATTENTION_RESULT ? &param->is_written : &param->is_read) = true;
}

BufferView emit_attention(Fuser *f, const Value *value) {
    BufferView places[ATTENTION_GRADIENT_OPERANDS] = {0};
    for (int role = 0; role < value->arg_count; role++)
        if (is_used(value, role))
            places[role] = operand_buffer_view(f, value->args[role], role);

    AttentionKernel *kernel = NEW(f->sharing->program->ctx->arena, AttentionKernel);
    kernel->attention = value->attr.attention;
    kernel->part = value->op == OP_ATTENTION              ? ATTENTION_FORWARD
                   : value->op == OP_ATTENTION_QUERY_GRAD ? ATTENTION_QUERY_GRAD
                                                          : ATTENTION_KEY_GRAD;
    Draft *draft = new_draft(f, value, KERNEL_ATTENTION);
    draft->kernel.attention = kernel;
    for (int role = 0; role < ATTENTION_GRADIENT_OPERANDS; role++)
        if (places[role].buffer)
            give_role(f, draft, kernel, role, places[role], value->args[role]->type.dtype);
        else
            kernel->roles[role].param = -1;

    Type second = second_result_type(value);
    BufferView result = result_buffer_view(f, value, value, value->type, true);
    BufferView other = result_buffer_view(f, value, f->facts[value->id].second_result, second,
                                          kernel->part == ATTENTION_KEY_GRAD);
    give_role(f, draft, kernel, ATTENTION_RESULT, result, value->type.dtype);
    give_role(f, draft, kernel, ATTENTION_SECOND_RESULT, other, second.dtype);
    f->facts[value->id].second_buffer_view = arena_copy(f->arena, &other, sizeof other);
    schedule_draft(f, draft);
    return result;
}
