/* Chooses the blocks and the tasks of an attention kernel; attention.h has the method. */
#include "codegen/cpu/attention.h"

enum {
    KEY_BLOCK = 96, /* whole tiles and whole vectors on every target */
    QUERY_BLOCK = 64,
    /* Past this many, keys come from beyond L2, and twice the queries share each copy of them. */
    MANY_KEYS = 1024,
    FEW_QUERIES = 6,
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
    a->query_block = MIN(dim_hint(a->key_count) > MANY_KEYS ? 2 * QUERY_BLOCK : QUERY_BLOCK,
                         round_up(MAX(dim_max(a->query_count), 1), a->panel));
    a->row_pitch = round_up(a->head_size, a->lanes);
    a->column_pitch = pitch_for(a->query_block);
}

static double usual_cycles(const AttentionEmitter *a) {
    double weights = (double)kernel_points_hint(a->kernel, ALL_AXES(MAX_AXES));
    return kernel_flops(a->kernel) / (4.0 * a->lanes) + weights * CYCLES_A_WEIGHT;
}

/* Backward must find the very scores that the statistics came from, so training keeps to panels. */
static CpuKernel emit_forward(AttentionEmitter *a) {
    Emitter *e = a->e;
    bool may_go_by_rows = !has_role(a, ATTENTION_SECOND_RESULT) && !has_role(a, ATTENTION_NOISE);
    Dim is_few = may_go_by_rows ? dim_le(a->query_count, FEW_QUERIES) : DIM(0);
    int64_t units = MAX(ceil_div(dim_max(a->query_count), a->query_block),
                        dim_max(is_few) * MIN(dim_max(a->query_count), FEW_QUERIES));
    CpuKernel plan =
        plan_tasks(a->kernel, usual_cycles(a), MAX(dim_max(a->batch_count) * a->heads * units, 1));
    for (int by_rows = (int)dim_min(is_few); by_rows <= dim_max(is_few); by_rows++) {
        Ssa is_chosen = index_compare(e, LLVMIntEQ, index_dim(e, is_few), by_rows);
        Branch branch = branch_begin(e, is_chosen, NOTHING_CARRIED);
        Ssa tasks = task_count_of(e, a->frame, plan);
        (by_rows ? emit_attention_by_rows : emit_attention_forward)(a, tasks);
        branch_end(e, &branch);
    }
    return plan;
}

static CpuKernel emit_backward(AttentionEmitter *a) {
    Emitter *e = a->e;
    int64_t heads = MAX(dim_max(a->batch_count) * (a->heads / a->group), 1);
    CpuKernel plan = plan_tasks(a->kernel, usual_cycles(a), heads);
    emit_attention_backward(a, task_count_of(e, a->frame, plan), index_of(e, 1));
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
