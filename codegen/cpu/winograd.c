/*
 * Repairs the sums of a Winograd convolution where an infinity has made them NaN.
 *
 * A tile has 4 x 4 sums for each output channel. Every pixel under it enters one of the four corner
 * sums, in every channel, and every weight enters the first sum of its channel, in every tile. So
 * a few sums tell whether a tile is spoiled. Its four outputs are then computed directly. The
 * output transform adds each corner to one output alone, so they go to the corners, and zeros
 * elsewhere.
 */
#include "codegen/cpu/kernels.h"
#include "codegen/cpu/point.h"
#include "codegen/cpu/vector.h"

enum { SPAN = 4, OUTPUTS = 4, CYCLES_A_TILE = 32 };

/* By output: the place of its corner among a tile's sums, and the sign with which that is added. */
static const int corners[OUTPUTS] = {0, SPAN - 1, SPAN *(SPAN - 1), SPAN *SPAN - 1};
static const int corner_signs[OUTPUTS] = {1, -1, -1, 1};

typedef struct {
    Emitter *e;
    const Kernel *kernel;
    Point point;
    DType dtype;
    Dim channels, plane; /* the elements from one tile to the next, and one sum to the next */
} Repair;

static Ssa load(const Repair *r, Ssa address, Dim offset) {
    return load_run(r->e, r->dtype, element_after(r->e, r->dtype, address, offset), SINGLE_RUN);
}

static Ssa real(const Repair *r, double number) {
    return real_constant(value_type(r->e, r->dtype, 1), number);
}

static Ssa is_not_finite(const Repair *r, Ssa x) {
    Ssa difference = LLVMBuildFSub(r->e->builder, x, x, "");
    return LLVMBuildFCmp(r->e->builder, LLVMRealUNO, difference, difference, "");
}

static Loop loop_along(Repair *r, WinogradAxis axis, Carried carried) {
    Loop loop = loop_begin(r->e, range_to(r->e, r->kernel->axes[axis].extent), 1, carried);
    point_bind(&r->point, axis, loop.index);
    return loop;
}

static Ssa operand_address(const Repair *r, int expr) {
    const Access *access = &r->kernel->exprs.items[expr].access;
    return point_address(&r->point, r->dtype, r->point.params[access->param], &access->index);
}

static void add_tap(Repair *r, Ssa *outputs) {
    const Dim *strides = r->kernel->exprs.items[0].access.index.strides;
    Loop in = loop_along(r, WINOGRAD_IN, (Carried){outputs, OUTPUTS});
    Ssa window = operand_address(r, 0), weight = load(r, operand_address(r, 1), DIM(0));
    for (int i = 0; i < OUTPUTS; i++) {
        Dim offset = dim_add(dim_mul(i / 2, strides[WINOGRAD_TAP_Y]),
                             dim_mul(i % 2, strides[WINOGRAD_TAP_X]));
        outputs[i] = multiply_add(r->e, load(r, window, offset), weight, outputs[i]);
    }
    loop_end(r->e, &in);
}

/* A NaN stays one, so that a model which has diverged is spared most of this work. */
static void compute_directly(Repair *r, Ssa *outputs) {
    Emitter *e = r->e;
    Carried carried = {outputs, OUTPUTS};
    for (int i = 0; i < OUTPUTS; i++)
        outputs[i] = real(r, 0);
    Loop y = loop_along(r, WINOGRAD_TAP_Y, carried), x = loop_along(r, WINOGRAD_TAP_X, carried);
    Ssa is_open = LLVMConstNull(value_type(e, DT_BOOL, 1));
    for (int i = 0; i < OUTPUTS; i++) {
        Ssa is_number = LLVMBuildFCmp(e->builder, LLVMRealORD, outputs[i], outputs[i], "");
        is_open = LLVMBuildOr(e->builder, is_open, is_number, "");
    }
    Branch open = branch_begin(e, is_open, carried);
    add_tap(r, outputs);
    branch_end(e, &open);
    loop_end(e, &x);
    loop_end(e, &y);
}

static void repair_tile(Repair *r, Ssa tile, Ssa sums) {
    Emitter *e = r->e;
    point_bind_digits(&r->point, ALL_AXES(WINOGRAD_OUT), &tile);
    Loop out = loop_along(r, WINOGRAD_OUT, NOTHING_CARRIED);
    Ssa outputs[OUTPUTS], repaired[SPAN * SPAN];
    compute_directly(r, outputs);
    for (int i = 0; i < SPAN * SPAN; i++)
        repaired[i] = real(r, 0);
    for (int i = 0; i < OUTPUTS; i++)
        repaired[corners[i]] = LLVMBuildFMul(e->builder, outputs[i], real(r, corner_signs[i]), "");
    Ssa first = element_address(e, r->dtype, sums, out.index);
    for (int i = 0; i < SPAN * SPAN; i++)
        store_run(e, r->dtype, element_after(e, r->dtype, first, dim_mul(i, r->plane)), SINGLE_RUN,
                  repaired[i]);
    loop_end(e, &out);
}

static Ssa sums_of(const Repair *r, Ssa tile) {
    return element_address(r->e, r->dtype, r->point.params[0],
                           index_times(r->e, tile, r->channels));
}

static Ssa total_of_channels(const Repair *r, Ssa sums) {
    Emitter *e = r->e;
    Ssa total = real(r, 0);
    Loop out = loop_begin(e, range_to(e, r->channels), 1, (Carried){&total, 1});
    Ssa sum = load(r, element_address(e, r->dtype, sums, out.index), DIM(0));
    total = LLVMBuildFAdd(e->builder, total, sum, "");
    loop_end(e, &out);
    return total;
}

CpuKernel emit_winograd_repair(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    Dim tiles = kernel_points(kernel, ALL_AXES(WINOGRAD_OUT));
    Dim channels = kernel->axes[WINOGRAD_OUT].extent;
    Point point = point_create(e, kernel, frame->params, (Lanes){NO_LANE_AXIS, NO_LANE_AXIS});
    Repair r = {
        e, kernel, point, kernel->params.items[0].dtype, channels, dim_mul(tiles, channels)};
    CpuKernel result = plan_tasks(kernel, (double)dim_hint(tiles) * CYCLES_A_TILE, dim_max(tiles));
    Range share = share_of(e, frame->task, task_count_of(e, frame, result), index_dim(e, tiles), 1);
    Branch branch = branch_begin(e, index_less(e, share.begin, share.end), NOTHING_CARRIED);
    Ssa of_weights = total_of_channels(&r, sums_of(&r, share.begin));

    Loop tile = loop_begin(e, share, 1, NOTHING_CARRIED);
    Ssa sums = sums_of(&r, tile.index), total = of_weights;
    for (int i = 0; i < OUTPUTS; i++)
        total = LLVMBuildFAdd(e->builder, total, load(&r, sums, dim_mul(corners[i], r.plane)), "");
    Branch spoiled = rare_branch_begin(e, is_not_finite(&r, total), NOTHING_CARRIED);
    repair_tile(&r, tile.index, sums);
    branch_end(e, &spoiled);
    loop_end(e, &tile);
    branch_end(e, &branch);
    return result;
}
