/* The loops along one axis, in whole steps and then narrower ones; point.h describes them. */
#include "codegen/cpu/point.h"

Sweep sweep_of(const Point *p, int axis) {
    return (Sweep){.axis = axis, .range = range_to(p->e, p->kernel->axes[axis].extent)};
}

static void enter_step(Point *p, Sweep *sweep, Ssa condition, Range range) {
    Carried carried = {p->accumulators, p->kernel->exprs.count};
    sweep->guard = branch_begin(p->e, condition, carried);
    sweep->loop = loop_begin(p->e, range, lanes_along(p->lanes, sweep->axis), carried);
    point_bind(p, sweep->axis, sweep->loop.index);
    p->depth++;
}

static void leave_step(Point *p, const Sweep *sweep) {
    loop_end(p->e, &sweep->loop);
    branch_end(p->e, &sweep->guard);
    p->bound &= ~AXIS(sweep->axis);
    p->lanes = sweep->lanes;
    p->depth--;
    for (int i = 0; i < p->kernel->exprs.count; i++)
        if (p->depths[i] > p->depth)
            p->values[i] = NULL;
}

static LaneAxis *lanes_of_axis(Point *p, int axis) {
    return axis == p->lanes.minor.axis ? &p->lanes.minor : &p->lanes.major;
}

/* What the whole steps leave is taken in narrower ones: 45 positions as 32 + 8 + 1 + 1 + 1 + 1 + 1.
 */
static bool sweep_varying(Point *p, Sweep *sweep, Dim extent) {
    enum { NARROWING = 4, LEAST_WIDTH = 4 };
    Emitter *e = p->e;
    if (sweep->phase == SWEEP_START) {
        sweep->width = lanes_along(p->lanes, sweep->axis);
    } else {
        int multiple = (int)dim_alignment(extent, sweep->width),
            narrower = sweep->width / NARROWING;
        if (multiple == sweep->width)
            return false;
        sweep->width = MAX(narrower < LEAST_WIDTH ? 1 : narrower, multiple);
        *lanes_of_axis(p, sweep->axis) = (LaneAxis){sweep->axis, sweep->width, sweep->width};
    }
    sweep->phase = SWEEP_WHOLE;
    Ssa left = index_subtract(e, sweep->range.end, sweep->range.begin);
    Ssa taken = LLVMBuildAnd(e->builder, left, index_constant(e, -sweep->width), "");
    Range steps = {sweep->range.begin, index_add(e, sweep->range.begin, taken)};
    sweep->range.begin = steps.end;
    enter_step(p, sweep, index_less(e, steps.begin, steps.end), steps);
    return true;
}

bool sweep_next(Point *p, Sweep *sweep) {
    Emitter *e = p->e;
    if (sweep->phase == SWEEP_START)
        sweep->lanes = p->lanes;
    else
        leave_step(p, sweep);
    if (dim_varies(p->kernel->axes[sweep->axis].extent))
        return sweep_varying(p, sweep, p->kernel->axes[sweep->axis].extent);
    int64_t extent = dim_fixed(p->kernel->axes[sweep->axis].extent);
    int rest = (int)(extent % lanes_along(p->lanes, sweep->axis));
    Ssa tail = index_constant(e, extent - rest);
    if (sweep->phase == SWEEP_START && rest < extent) {
        Range whole = {sweep->range.begin,
                       rest ? index_min(e, sweep->range.end, tail) : sweep->range.end};
        sweep->phase = SWEEP_WHOLE;
        enter_step(p, sweep,
                   rest ? index_compare(e, LLVMIntSLT, whole.begin, extent - rest) : always(e),
                   whole);
        return true;
    }
    if (sweep->phase == SWEEP_TAIL || rest == 0)
        return false;
    *lanes_of_axis(p, sweep->axis) = (LaneAxis){sweep->axis, power_of_two_above(rest), rest};
    sweep->phase = SWEEP_TAIL;
    enter_step(p, sweep, index_compare(e, LLVMIntEQ, sweep->range.end, extent),
               (Range){tail, index_constant(e, extent)});
    return true;
}
