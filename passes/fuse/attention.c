/* The launches of flash attention, which merge with no others. */
#include <string.h>

#include "passes/fuse/fuser.h"

static bool has_dense_aligned_rows(const Target *target, View view, DType dtype) {
    int piece = MAX(target->aligned_vector_bytes, 1);
    int64_t steps = dim_alignment(view.offset, piece);
    for (int axis = 0; axis < 3; axis++)
        if (dim_may_step(view.shape.dims[axis]))
            steps |= dim_alignment(view.strides[axis], piece);
    return dim_equal(view.strides[3], 1) && steps * dtype_bytes(dtype) % piece == 0;
}

static bool is_used(const Value *value, AttentionRole role) {
    if (role == ATTENTION_MASK)
        return value->args[role]->type.shape.rank > 0;
    return role != ATTENTION_NOISE || value->attr.attention.dropout > 0;
}

static BufferView operand_buffer_view(Fuser *f, Value *operand, AttentionRole role) {
    BufferView place = buffer_view_of(f, operand);
    bool suits =
        role == ATTENTION_MASK || role == ATTENTION_NOISE ||
        has_dense_aligned_rows(target_of(f->function, operand), place.view, operand->type.dtype);
    return suits ? place : store_row_major(f, operand);
}

/* The gradients of queries, keys and values that were cut from one tensor go back into one. */
static BufferView result_buffer_view(Fuser *f, const Value *value, const Value *result, Type type,
                                     bool is_by_head) {
    BufferView wanted;
    if (is_by_head && result && find_destination(f, result, &wanted) &&
        has_dense_aligned_rows(target_of(f->function, value), wanted.view, type.dtype))
        return wanted;
    View view = is_by_head ? layout_view(attention_layout(), type.shape) : view_whole(type.shape);
    return (BufferView){scratch_buffer(f, value->device, type), view};
}

typedef struct {
    Fuser *f;
    Draft *draft;
    AttentionKernel *kernel;
} AttentionDraft;

static void give_role(const AttentionDraft *a, AttentionRole role, BufferView place, DType dtype) {
    int index = draft_param(a->f->arena, a->draft, place.buffer, dtype);
    a->kernel->roles[role].param = index;
    a->kernel->roles[role].view = place.view;
    Param *param = &a->draft->kernel.params.items[index];
    *(role >= ATTENTION_RESULT ? &param->is_written : &param->is_read) = true;
}

/* The driver counts a launch's tasks by its points. */
static void give_axes(Kernel *kernel, const Value *value) {
    const Dim *queries = value->args[ATTENTION_QUERIES]->type.shape.dims;
    Axis axes[] = {{dim_mul(queries[0], queries[1]), AXIS_OUTER},
                   {queries[2], AXIS_INNER},
                   {value->args[ATTENTION_KEYS]->type.shape.dims[2], AXIS_INNER}};
    for (int i = 0; i < COUNT_OF(axes); i++)
        if (dim_may_step(axes[i].extent))
            kernel->axes[kernel->axis_count++] = axes[i];
}

static AttentionDraft draft_with_operands(Fuser *f, const Value *value, AttentionPart part) {
    BufferView places[ATTENTION_GRADIENT_OPERANDS] = {0};
    for (int role = 0; role < value->arg_count; role++)
        if (is_used(value, role))
            places[role] = operand_buffer_view(f, value->args[role], role);

    AttentionDraft a = {f, new_draft(f, value, KERNEL_ATTENTION),
                        NEW(f->sharing->program->ctx->arena, AttentionKernel)};
    *a.kernel = (AttentionKernel){.part = part, .attention = value->attr.attention};
    a.draft->kernel.attention = a.kernel;
    for (int role = 0; role < ATTENTION_ROLES; role++)
        if (role < value->arg_count && places[role].buffer)
            give_role(&a, role, places[role], value->args[role]->type.dtype);
        else
            a.kernel->roles[role].param = -1;
    if (a.draft->target->is_host)
        give_axes(&a.draft->kernel, value);
    return a;
}

/* From this role on. A GPU's kernels write their second result even if nothing reads it. */
static void give_results(const AttentionDraft *a, const Value *value, AttentionRole role) {
    Fuser *f = a->f;
    ValueFacts *facts = &f->facts[value->id];
    bool is_of_keys = value->op == OP_ATTENTION_KEY_GRAD;
    set_buffer_view(f, value, result_buffer_view(f, value, value, value->type, true));
    give_role(a, role, *facts->place, value->type.dtype);
    if (!is_of_keys && !facts->second_result && a->draft->target->is_host)
        return;
    Type type = second_result_type(value);
    BufferView second = result_buffer_view(f, value, facts->second_result, type, is_of_keys);
    give_role(a, role + 1, second, type.dtype);
    facts->second_buffer_view = arena_copy(f->arena, &second, sizeof second);
}

/* The other gradient of the same attention and backward pass, if it is still to come; or NULL. */
static const Value *other_gradient(const Fuser *f, const Value *value) {
    const Value *other = f->facts[value->args[ATTENTION_STATISTICS]->id]
                             .attention_grads[value->op == OP_ATTENTION_QUERY_GRAD];
    bool matches = other && other->id > value->id && guard_equal(other->guard, value->guard) &&
                   !memcmp(other->args, value->args, sizeof value * ATTENTION_GRADIENT_OPERANDS);
    return matches ? other : NULL;
}

static void emit_joined_gradients(Fuser *f, const Value *value) {
    AttentionDraft a = draft_with_operands(f, value, ATTENTION_JOINED_GRADS);
    const Value *gradients[] = {value, other_gradient(f, value)};
    for (int i = 0; i < COUNT_OF(gradients) && gradients[i]; i++)
        give_results(&a, gradients[i],
                     gradients[i]->op == OP_ATTENTION_QUERY_GRAD ? ATTENTION_RESULT
                                                                 : ATTENTION_SECOND_RESULT);
    schedule_draft(f, a.draft);
}

BufferView emit_attention(Fuser *f, const Value *value) {
    if (value->op == OP_ATTENTION || !target_of(f->function, value)->flash.joins_gradients) {
        AttentionPart part = value->op == OP_ATTENTION              ? ATTENTION_FORWARD
                             : value->op == OP_ATTENTION_QUERY_GRAD ? ATTENTION_QUERY_GRAD
                                                                    : ATTENTION_KEY_GRAD;
        AttentionDraft a = draft_with_operands(f, value, part);
        give_results(&a, value, ATTENTION_RESULT);
        schedule_draft(f, a.draft);
    } else if (!f->facts[value->id].place) {
        emit_joined_gradients(f, value);
    }
    return *f->facts[value->id].place;
}
