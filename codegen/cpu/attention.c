/* Chooses the blocks and the tasks of an attention kernel; attention.h has the method. */
#include "codegen/cpu/attention.h"

enum {
    KEY_BLOCK = 96, /* whole tiles and whole vectors on every target */
    /* Queries share each copy of the keys. Backward has more blocks to keep in the cache. */
    FORWARD_QUERY_BLOCK = 256,
    BACKWARD_QUERY_BLOCK = 128,
    MASKED_QUERY_BLOCK = 128,
    CYCLES_A_WEIGHT = 1,
    LINE_FLOATS = CACHE_LINE_BYTES / sizeof(float),
};

bool has_role(const AttentionEmitter *a, AttentionRole role) {
    return a->kernel->attention->roles[role].param >= 0;
}

Ssa role_row(const AttentionEmitter *a, AttentionRole role, Ssa row) {
    Emitter *e = a->e;
    int param = a->kernel->attention->roles[role].param;
    const View *view = &a->kernel->attention->roles[role].view;
    Ssa index = index_dim(e, view->offset);
    if (view->shape.rank > 0) {
        Ssa head = index_divide(e, a->head, index_of(e, a->heads / dim_fixed(view->shape.dims[1])));
        Ssa positions[] = {a->batch, head, row};
        for (int axis = 0; axis < COUNT_OF(positions); axis++)
            index = index_add(e, index, index_times(e, positions[axis], view->strides[axis]));
    }
    return element_address(e, a->kernel->params.items[param].dtype, a->frame->params[param], index);
}

Ssa statistic_of(const AttentionEmitter *a, AttentionRole role, int kind, Ssa place) {
    return floats_after(a->e, role_row(a, role, index_of(a->e, kind)), query_at(a, place), 1);
}

Walk walk_units(const AttentionEmitter *a, Ssa units) {
    return walk_begin(a->e, share_of(a->e, a->frame->task, a->tasks, units, 1), 1, NOTHING_CARRIED);
}

Ssa reserve_floats(AttentionEmitter *a, int64_t count) {
    Ssa start = element_after(a->e, DT_F32, a->frame->scratch, a->scratch_floats);
    a->scratch_floats += round_up(count, LINE_FLOATS);
    return start;
}

Ssa reserve_rows(AttentionEmitter *a, int64_t count) {
    return reserve_floats(a, count * a->row_pitch);
}

Ssa reserve_columns(AttentionEmitter *a, int64_t count) {
    return reserve_floats(a, count * a->column_pitch);
}

/* An odd number of cache lines, so that the rows of a block fall in different cache sets. */
static int64_t pitch_for(int64_t floats) {
    return (ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS;
}

static void choose_blocks(AttentionEmitter *a) {
    const CpuTarget *target = a->e->target;
    bool has_many_registers = target->vector_registers > 16;
    a->lanes = native_lanes(target, DT_F32);
    a->panel = MAX(2 * a->lanes, has_many_registers ? 16 : 0);
    a->tile_rows = has_many_registers && a->panel == 2 * a->lanes ? 8 : 6;
    a->key_block = KEY_BLOCK;
    bool is_forward = a->kernel->attention->part == ATTENTION_FORWARD;
    int64_t most = is_forward ? FORWARD_QUERY_BLOCK : BACKWARD_QUERY_BLOCK;
    /* A mask must hide a block's keys from all of its queries for the block to be skipped. */
    most = has_mask(a) ? MIN(most, MASKED_QUERY_BLOCK) : most;
    a->query_block = MIN(most, round_up(MAX(dim_max(a->query_count), 1), a->panel));
    a->row_pitch = round_up(a->head_size, a->lanes);
    a->column_pitch = pitch_for(a->query_block);
}

static double usual_cycles(const AttentionEmitter *a) {
    double weights = (double)kernel_points_hint(a->kernel, ALL_AXES(MAX_AXES));
    return kernel_flops(a->kernel) / (4.0 * a->lanes) + weights * CYCLES_A_WEIGHT;
}

/* Each of the heads has from `least` to `most` units, as the threads need them. */
static CpuKernel plan_units(AttentionEmitter *a, int64_t heads, int64_t least, int64_t most) {
    Emitter *e = a->e;
    heads *= dim_max(a->batch_count);
    CpuKernel plan = plan_tasks(a->kernel, usual_cycles(a), MAX(heads * least, 1));
    int64_t most_tasks = plan_tasks(a->kernel, usual_cycles(a), heads * most).task_count;
    a->tasks = task_count_of(e, a->frame, plan);
    a->wanted_units = index_of(e, 1);
    if (most_tasks > plan.task_count || a->frame->task_count) {
        plan.most_tasks = MAX(most_tasks, plan.task_count);
        a->tasks = launch_word(e, a->frame, offsetof(MlrtLaunchShape, task_count));
        Ssa busy = launch_word(e, a->frame, offsetof(MlrtLaunchShape, busy_tasks));
        a->wanted_units = index_min(e, a->tasks, busy);
    }
    return plan;
}

/* Backward must find the very scores that the statistics came from, so training keeps to panels. */
static CpuKernel emit_forward(AttentionEmitter *a) {
    Emitter *e = a->e;
    bool may_go_by_rows = !has_role(a, ATTENTION_SECOND_RESULT) && !has_role(a, ATTENTION_NOISE);
    Dim is_few = may_go_by_rows ? dim_le(a->query_count, ATTENTION_FEW_QUERIES) : DIM(0);
    int64_t queries = dim_max(a->query_count),
            rows = dim_max(is_few) * MIN(queries, ATTENTION_FEW_QUERIES);
    CpuKernel plan = plan_units(a, a->heads, MAX(ceil_div(queries, a->query_block), rows),
                                ceil_div(queries, a->panel));
    for (int by_rows = (int)dim_min(is_few); by_rows <= dim_max(is_few); by_rows++) {
        Ssa is_chosen = index_compare(e, LLVMIntEQ, index_dim(e, is_few), by_rows);
        Branch branch = branch_begin(e, is_chosen, NOTHING_CARRIED);
        (by_rows ? emit_attention_by_rows : emit_attention_forward)(a);
        branch_end(e, &branch);
    }
    return plan;
}

static CpuKernel emit_backward(AttentionEmitter *a) {
    CpuKernel plan =
        plan_units(a, a->heads / a->group, 1, ceil_div(dim_max(a->query_count), a->query_block));
    emit_attention_backward(a);
    return plan;
}

CpuKernel emit_attention_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    const AttentionKernel *attention = kernel->attention;
    const Dim *queries = attention->roles[ATTENTION_QUERIES].view.shape.dims;
    const Dim *keys = attention->roles[ATTENTION_KEYS].view.shape.dims;
    AttentionEmitter a = {
        .e = e,
        .kernel = kernel,
        .frame = frame,
        .attention = attention->attention,
        .batch_count = queries[0],
        .query_count = queries[2],
        .key_count = keys[2],
        .heads = dim_fixed(queries[1]),
        .group = dim_fixed(queries[1]) / dim_fixed(keys[1]),
        .head_size = dim_fixed(queries[3]),
    };
    choose_blocks(&a);
    if (has_mask(&a)) {
        a.mask_rows = reserve_floats(&a, a.query_block * a.key_block);
        a.mask_columns = reserve_columns(&a, a.key_block);
    }
    CpuKernel plan = attention->part == ATTENTION_FORWARD ? emit_forward(&a) : emit_backward(&a);
    plan.scratch_bytes = a.scratch_floats * dtype_bytes(DT_F32);
    return plan;
}
