/*
 * Emits a Winograd convolution. A tile is 2 x 2 outputs over 4 x 4 pixels. Transformed, it has 16
 * places, and each place is a matmul of [tiles, in] by [in, out] of its own:
 *
 *     for each block of tiles of the task
 *         transform their pixels into scratch
 *         for each slab of output channels
 *             for each of the 16 places, run register tiles over the block
 *             transform the sums into outputs, and repair any that is not finite
 *
 * So the transformed tiles, which are four times the image, never leave the core's caches.
 */
#include "codegen/cpu/winograd.h"

#include "codegen/cpu/tile.h"
#include "codegen/cpu/tiling.h"

enum { SPAN = WINOGRAD_SPAN, TILE = WINOGRAD_TILE, PLACES = WINOGRAD_PLACES };
enum { SMALL_BLOCK_STRIPS = 2, LARGE_BLOCK_STRIPS = 10, MOST_PLANNED_TASKS = 32 };

static const int of_sums[TILE][SPAN] = {{1, 1, 1, 0}, {0, 1, -1, -1}};

/* Each term is taken with its sign. One of the signs is positive. */
static Ssa signed_sum(Emitter *e, const int *signs, const Ssa *terms) {
    Ssa sum = NULL;
    for (int sign = 1; sign >= -1; sign -= 2)
        for (int i = 0; i < SPAN; i++)
            if (signs[i] == sign)
                sum = sum ? LLVMBuildBinOp(e->builder, sign > 0 ? LLVMFAdd : LLVMFSub, sum,
                                           terms[i], "")
                          : terms[i];
    return sum;
}

/* Each row loads its pixels anew: all 16 would not stay in registers. */
static void transform_pixels(const Winograd *w, Ssa pixels, Ssa inputs, Run run) {
    Emitter *e = w->e;
    const Affine *layout = &winograd_access(w, WINOGRAD_PIXELS)->index;
    for (int row = 0; row < SPAN; row++) {
        Ssa halfway[SPAN], terms[SPAN] = {0};
        for (int x = 0; x < SPAN; x++) {
            for (int y = 0; y < SPAN; y++)
                if (winograd_of_pixels[row][y])
                    terms[y] = load_run(e, w->dtype, pixel_address(w, pixels, layout, y, x), run);
            halfway[x] = signed_sum(e, winograd_of_pixels[row], terms);
        }
        for (int x = 0; x < SPAN; x++)
            store_run(e, w->dtype,
                      element_after(e, w->dtype, inputs, (row * SPAN + x) * w->input_plane),
                      DENSE_RUN(w->lanes, w->lanes), signed_sum(e, winograd_of_pixels[x], halfway));
    }
}

static Ssa moved(const Winograd *w, Ssa address, Ssa position, int64_t stride) {
    return element_address(w->e, w->dtype, address, index_times(w->e, position, stride));
}

static void transform_block(Winograd *w, Range tiles) {
    Emitter *e = w->e;
    Loop tile = loop_begin(e, tiles, 1, NOTHING_CARRIED);
    bind_tile(w, tile.index);
    Ssa pixels = winograd_address(w, WINOGRAD_PIXELS);
    Ssa inputs = moved(w, w->inputs, index_subtract(e, tile.index, tiles.begin), w->input_pitch);
    int64_t rest = w->in % w->lanes, whole = w->in - rest;
    if (whole) {
        Loop in = loop_begin(e, range_to(e, whole), w->lanes, NOTHING_CARRIED);
        transform_pixels(w, moved(w, pixels, in.index, 1), moved(w, inputs, in.index, 1),
                         DENSE_RUN(w->lanes, w->lanes));
        loop_end(e, &in);
    }
    if (rest)
        transform_pixels(w, element_after(e, w->dtype, pixels, whole),
                         element_after(e, w->dtype, inputs, whole), DENSE_RUN(w->lanes, (int)rest));
    loop_end(e, &tile);
}

static int64_t weight_bytes(const Winograd *w) {
    return w->slabs * PLACES * w->in * w->slab * dtype_bytes(w->dtype);
}

static bool has_far_weights(const Winograd *w) {
    return weight_bytes(w) > w->e->target->l2_bytes / 2;
}

/* The bytes by which each step of a register tile moves its prefetches on. */
static void plan_paces(Winograd *w) {
    int64_t bytes = dtype_bytes(w->dtype), panels = w->slab / w->panel_columns;
    int64_t steps = PLACES * w->slabs * panels * w->in, pixels = w->strip_rows * TILE * TILE;
    w->paces[0] = ceil_div(pixels * w->in * bytes * 9 / 8, steps);
    w->paces[1] = has_far_weights(w)
                      ? ceil_div(w->slab * bytes, MAX(1, w->block_strips - 1) * panels)
                      : ceil_div(pixels * w->slabs * w->slab * bytes, steps);
}

/* A row of tiles takes two new rows of pixels, fetched in order from `ahead` rows down. */
static Ssa rows_ahead(const Winograd *w, Ssa here, const Affine *layout, int ahead) {
    Ssa across =
        index_times(w->e, w->point.positions[WINOGRAD_TILE_X], layout->strides[WINOGRAD_TILE_X]);
    return pixel_address(w, element_address(w->e, w->dtype, here, across), layout, ahead, 0);
}

/* While a block is multiplied, the next one's pixels arrive, and the places of its outputs. */
static void aim_prefetches(Winograd *w, Range tiles) {
    bind_tile(w, tiles.end);
    w->upcoming[0] = rows_ahead(w, winograd_address(w, WINOGRAD_PIXELS),
                                &winograd_access(w, WINOGRAD_PIXELS)->index, SPAN);
    w->upcoming[1] = rows_ahead(w, result_address(w), &w->result_layout, TILE);
}

static Ssa tile_of_height(const Winograd *w, int64_t rows) {
    Tile tile = {
        .dtype = w->dtype,
        .rows = rows,
        .columns = w->panel_columns,
        .left_row_stride = DIM(w->input_pitch),
        .sums_row_stride = DIM(w->slab),
        .paces = {w->paces[0], w->paces[1]},
        .loop_count = 1,
        .loops = {{.extent = w->in, .left_stride = DIM(1), .right_stride = DIM(w->slab)}},
    };
    return tile_function(w->e, &tile);
}

/* Where the number of tiles varies, the last strip is whole too, and its spare rows go unread. */
static Ssa tile_for_strip(const Winograd *w, Ssa rows_left) {
    int64_t last = dim_varies(w->tiles) ? 0 : dim_fixed(w->tiles) % w->strip_rows;
    Ssa whole = tile_of_height(w, w->strip_rows);
    return last ? emit_select(w->e, index_compare(w->e, LLVMIntEQ, rows_left, last),
                              tile_of_height(w, last), whole)
                : whole;
}

static void multiply_block(Winograd *w, Ssa count, Ssa slab) {
    Emitter *e = w->e;
    int64_t matrix = w->in * w->slab;
    Ssa weights = moved(w, winograd_address(w, WINOGRAD_TRANSFORMED), slab, PLACES * matrix);
    Carried carried = {w->upcoming, 2};
    Loop place = loop_begin(e, range_to(e, PLACES), 1, carried);
    Ssa right = moved(w, weights, place.index, matrix);
    if (has_far_weights(w))
        w->upcoming[1] = element_after(e, w->dtype, right, matrix);
    Loop strip = loop_begin(e, (Range){index_constant(e, 0), count}, w->strip_rows, carried);
    Ssa function = tile_for_strip(w, index_subtract(e, count, strip.index));
    Ssa left =
        moved(w, moved(w, w->inputs, place.index, w->input_plane), strip.index, w->input_pitch);
    Ssa sums = moved(w, moved(w, w->sums, place.index, w->sums_plane), strip.index, w->slab);
    Loop panel = loop_begin(e, range_to(e, w->slab), w->panel_columns, carried);
    TileCall call = {
        .left = left,
        .right = moved(w, right, panel.index, 1),
        .sums = moved(w, sums, panel.index, 1),
        .copy = LLVMGetPoison(LLVMTypeOf(left)),
        .upcoming = {w->upcoming[0], w->upcoming[1]},
        .first_extent = index_of(e, w->in),
        .resumes = LLVMConstNull(value_type(e, DT_BOOL, 1)),
    };
    call_tile(e, function, &call);
    for (int i = 0; i < 2; i++)
        w->upcoming[i] = element_after(e, DT_U8, w->upcoming[i], w->paces[i] * w->in);
    loop_end(e, &panel);
    loop_end(e, &strip);
    loop_end(e, &place);
}

/* Gives the sum of the outputs. */
static Ssa transform_sums(const Winograd *w, Ssa sums, Ssa outputs) {
    Emitter *e = w->e;
    Run run = DENSE_RUN(w->lanes, w->lanes);
    Ssa halfway[TILE][SPAN], terms[SPAN], total = NULL;
    for (int x = 0; x < SPAN; x++) {
        for (int y = 0; y < SPAN; y++)
            terms[y] = load_run(
                e, w->dtype, element_after(e, w->dtype, sums, (y * SPAN + x) * w->sums_plane), run);
        for (int y = 0; y < TILE; y++)
            halfway[y][x] = signed_sum(e, of_sums[y], terms);
    }
    for (int y = 0; y < TILE; y++) {
        for (int x = 0; x < TILE; x++) {
            Ssa output = signed_sum(e, of_sums[x], halfway[y]);
            store_run(e, w->dtype, pixel_address(w, outputs, &w->result_layout, y, x), run, output);
            total = total ? LLVMBuildFAdd(e->builder, total, output, "") : output;
        }
    }
    return total;
}

static void finish_block(Winograd *w, Range tiles, Ssa slab) {
    Emitter *e = w->e;
    /* Zero times a number is zero, unless that number is not finite. */
    Ssa zero = real_constant(value_type(e, w->dtype, w->lanes), 0), witness = zero;
    Carried carried = {&witness, 1};
    Loop tile = loop_begin(e, tiles, 1, carried);
    bind_tile(w, tile.index);
    Ssa sums = moved(w, w->sums, index_subtract(e, tile.index, tiles.begin), w->slab);
    Ssa outputs = moved(w, result_address(w), slab, w->slab);
    Loop out = loop_begin(e, range_to(e, w->slab), w->lanes, carried);
    Ssa total = transform_sums(w, moved(w, sums, out.index, 1), moved(w, outputs, out.index, 1));
    witness = multiply_add(e, total, zero, witness);
    loop_end(e, &out);
    loop_end(e, &tile);
    Ssa is_nan = LLVMBuildFCmp(e->builder, LLVMRealUNO, witness, witness, "");
    Branch spoiled =
        rare_branch_begin(e, call_intrinsic(e, "llvm.vector.reduce.or", &is_nan), NOTHING_CARRIED);
    emit_winograd_repair(w, tiles, slab);
    branch_end(e, &spoiled);
}

/* The slabs are shared out only if the blocks are too few, since each part transforms anew. */
static void emit_units(Winograd *w, Ssa task, Ssa tasks) {
    Emitter *e = w->e;
    Ssa tile_count = index_dim(e, w->tiles), slab_count = index_of(e, w->slabs);
    Ssa strips = index_divide_up(e, tile_count, index_of(e, w->strip_rows));
    Ssa blocks = index_divide_up(e, strips, index_of(e, w->block_strips));
    Ssa slab_parts = index_min(e, slab_count, index_divide_up(e, tasks, blocks));
    Ssa even = index_divide_up(e, tasks, slab_parts);
    blocks = index_min(e, strips, index_multiply(e, index_divide_up(e, blocks, even), even));
    Range units = share_of(e, task, tasks, index_multiply(e, blocks, slab_parts), 1);
    Branch has_units = branch_begin(e, index_less(e, units.begin, units.end), NOTHING_CARRIED);
    Loop unit = loop_begin(e, units, 1, NOTHING_CARRIED);
    Ssa block = unit.index;
    Range slabs = share_of(e, index_take_digit(e, &block, slab_parts), slab_parts, slab_count, 1);
    Range tiles = share_of(e, block, blocks, tile_count, w->strip_rows);
    transform_block(w, tiles);
    aim_prefetches(w, tiles);
    Loop slab = loop_begin(e, slabs, 1, (Carried){w->upcoming, 2});
    multiply_block(w, index_subtract(e, tiles.end, tiles.begin), slab.index);
    finish_block(w, tiles, slab.index);
    loop_end(e, &slab);
    loop_end(e, &unit);
    branch_end(e, &has_units);
}

static void lay_out_result(Winograd *w) {
    Dim *strides = w->result_layout.strides, stride = DIM(w->slabs * w->slab);
    strides[WINOGRAD_OUT] = DIM(1);
    for (int i = 1; i >= 0; i--) {
        strides[WINOGRAD_TAP_Y + i] = stride;
        strides[WINOGRAD_TILE_Y + i] = dim_mul(stride, TILE);
        stride = dim_mul(dim_mul(stride, TILE), w->kernel->axes[WINOGRAD_TILE_Y + i].extent);
    }
    strides[WINOGRAD_IMAGE] = stride;
}

/* Each block reads all weights. So blocks are large for large weights, and else stay in L1. */
static void plan_blocks(Winograd *w) {
    const CpuTarget *target = w->e->target;
    int64_t vectors = MIN(w->slab / w->lanes, target->vector_registers / 8);
    int64_t line = CACHE_LINE_BYTES / dtype_bytes(w->dtype);
    w->panel_columns = vectors * w->lanes;
    w->strip_rows = most_rows(target, (int)vectors);
    w->block_strips = weight_bytes(w) > target->l2_bytes ? LARGE_BLOCK_STRIPS : SMALL_BLOCK_STRIPS;
    w->block_strips = MIN(w->block_strips, ceil_div(dim_max(w->tiles), w->strip_rows));
    /* One more line keeps the places out of each other's cache sets. */
    w->input_pitch = round_up(w->in, w->lanes);
    w->input_plane = round_up(w->block_strips * w->strip_rows * w->input_pitch, 2 * line) + line;
    w->sums_plane = round_up(w->block_strips * w->strip_rows * w->slab, 2 * line) + line;
}

static CpuKernel plan_winograd_tasks(const Winograd *w) {
    double cycles = kernel_flops(w->kernel) / (4 * w->lanes);
    CpuKernel plan =
        plan_tasks(w->kernel, cycles, ceil_div(dim_max(w->tiles), w->strip_rows) * w->slabs);
    int64_t blocks = ceil_div(dim_hint(w->tiles), w->block_strips * w->strip_rows);
    plan.most_tasks = plan.task_count;
    plan.task_count =
        MIN(plan.task_count, MIN(power_of_two_above(blocks + 1) / 2, MOST_PLANNED_TASKS));
    plan.scratch_bytes = PLACES * (w->input_plane + w->sums_plane) * dtype_bytes(w->dtype);
    return plan;
}

CpuKernel emit_winograd_kernel(Emitter *e, const Kernel *kernel, const KernelFrame *frame) {
    Winograd w = {
        .e = e,
        .kernel = kernel,
        .point = point_create(e, kernel, frame->params, (Lanes){NO_LANE_AXIS, NO_LANE_AXIS}),
        .dtype = kernel->params.items[0].dtype,
        .in = dim_fixed(kernel->axes[WINOGRAD_IN].extent),
        .out = dim_fixed(kernel->axes[WINOGRAD_OUT].extent),
        .tiles = kernel_points(kernel, ALL_AXES(WINOGRAD_OUT)),
    };
    w.lanes = native_lanes(e->target, w.dtype);
    w.slab = winograd_slab(w.out);
    w.slabs = ceil_div(w.out, w.slab);
    lay_out_result(&w);
    plan_blocks(&w);
    plan_paces(&w);
    w.inputs = frame->scratch;
    w.sums = element_after(e, w.dtype, frame->scratch, PLACES * w.input_plane);
    emit_flush_mode(e, true);
    emit_units(&w, frame->task, launch_word(e, frame, offsetof(MlrtLaunchShape, task_count)));
    emit_flush_mode(e, false);
    return plan_winograd_tasks(&w);
}
