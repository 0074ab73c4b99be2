/*
 * Winograd's transforms add and subtract the same pixel, which turns an infinity into a NaN. Every
 * pixel and tap of an output's window enters it, so an output that is finite is right as it is.
 */
#include "codegen/cpu/winograd.h"

static Loop loop_along(Winograd *w, WinogradAxis axis, Dim extent, Carried carried) {
    Loop loop = loop_begin(w->e, range_to(w->e, extent), 1, carried);
    point_bind(&w->point, axis, loop.index);
    return loop;
}

/* A NaN stays one, so that a model which has diverged is spared most of this work. */
static Ssa compute_directly(Winograd *w, Ssa window) {
    Emitter *e = w->e;
    Affine within = {0};
    for (int axis = WINOGRAD_TAP_Y; axis < WINOGRAD_AXES; axis++)
        within.strides[axis] = winograd_access(w, WINOGRAD_PIXELS)->index.strides[axis];
    Ssa sum = real_constant(value_type(e, w->dtype, 1), 0);
    Carried carried = {&sum, 1};
    Loop y = loop_along(w, WINOGRAD_TAP_Y, DIM(WINOGRAD_WINDOW), carried);
    Loop x = loop_along(w, WINOGRAD_TAP_X, DIM(WINOGRAD_WINDOW), carried);
    Branch is_number =
        branch_begin(e, LLVMBuildFCmp(e->builder, LLVMRealORD, sum, sum, ""), carried);
    Loop in = loop_along(w, WINOGRAD_IN, DIM(w->in), carried);
    Ssa pixel =
        load_run(e, w->dtype, point_address(&w->point, w->dtype, window, &within), SINGLE_RUN);
    sum = multiply_add(e, pixel,
                       load_run(e, w->dtype, winograd_address(w, WINOGRAD_TAPS), SINGLE_RUN), sum);
    loop_end(e, &in);
    branch_end(e, &is_number);
    loop_end(e, &x);
    loop_end(e, &y);
    return sum;
}

void emit_winograd_repair(Winograd *w, Range tiles, Ssa slab) {
    Emitter *e = w->e;
    Ssa first = index_times(e, slab, w->slab);
    Range channels = {first, index_min(e, index_plus(e, first, w->slab), index_of(e, w->out))};
    Loop tile = loop_begin(e, tiles, 1, NOTHING_CARRIED);
    bind_tile(w, tile.index);
    Loop y = loop_along(w, WINOGRAD_TAP_Y, DIM(WINOGRAD_TILE), NOTHING_CARRIED);
    Loop x = loop_along(w, WINOGRAD_TAP_X, DIM(WINOGRAD_TILE), NOTHING_CARRIED);
    Loop channel = loop_begin(e, channels, 1, NOTHING_CARRIED);
    point_bind(&w->point, WINOGRAD_OUT, channel.index);
    Ssa place = result_address(w), output = load_run(e, w->dtype, place, SINGLE_RUN);
    Ssa difference = LLVMBuildFSub(e->builder, output, output, "");
    Ssa is_spoiled = LLVMBuildFCmp(e->builder, LLVMRealUNO, difference, difference, "");
    Branch spoiled = branch_begin(e, is_spoiled, NOTHING_CARRIED);
    store_run(e, w->dtype, place, SINGLE_RUN,
              compute_directly(w, winograd_address(w, WINOGRAD_PIXELS)));
    branch_end(e, &spoiled);
    loop_end(e, &channel);
    loop_end(e, &x);
    loop_end(e, &y);
    loop_end(e, &tile);
}
