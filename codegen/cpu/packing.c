/* Copies a matmul's `right` into panels, in which a tile finds its vectors one after another. */
#include "codegen/cpu/matmul.h"

#include <stdlib.h>

/* In inner points, where each is a jump that no prefetcher expects. */
enum { LOOKAHEAD = 4 };

void lay_out_panel(MatmulEmitter *p) {
    int64_t stride = p->t.panel_columns;
    p->packed_layout.strides[p->t.column_axis] = DIM(1);
    for (int axis = p->kernel->axis_count - 1; axis >= p->t.depth_axis; axis--) {
        p->packed_layout.strides[axis] = DIM(stride);
        stride *= dim_max(p->kernel->axes[axis].extent);
    }
}

static void pack_vector(const MatmulEmitter *p, const Point *point) {
    Emitter *e = p->e;
    const Tiling *t = &p->t;
    AxisSet all = ALL_AXES(p->kernel->axis_count);
    Block from = lanes_block(point->lanes, all, &t->right->index);
    Block to = lanes_block(point->lanes, all, &p->packed_layout);
    if (!dim_varies(t->column_extent))
        from.minor.width = to.minor.width = to.minor.count =
            (int)round_up(from.minor.count, t->lanes);

    Point local = *point;
    Ssa panel = column_in_unit(p, point);
    point_bind(&local, t->column_axis, index_take_digit(e, &panel, index_of(e, t->panel_columns)));
    if (t->depth_axis < p->kernel->axis_count)
        point_bind(&local, t->depth_axis,
                   index_subtract(e, point->positions[t->depth_axis], p->depth.begin));
    Ssa source = operand_address(p, point, t->right);
    if (t->right_ahead)
        prefetch_block(e, t->dtype, element_after(e, DT_U8, source, t->right_ahead), from, TO_READ);
    else if (dim_equal(from.minor.stride, 1) && is_scattered(t, t->right))
        prefetch_block(e, t->dtype,
                       element_after(e, DT_U8, source, LOOKAHEAD * step_bytes(t, t->right)), from,
                       TO_READ);
    Ssa start = moved(p, p->packed, panel, t->depth_block * t->panel_columns);
    store_block(e, t->dtype, point_address(&local, t->dtype, start, &p->packed_layout), to,
                load_block(e, t->dtype, source, from));
}

/* Reads `right` in the order in which it lies in memory. */
static void pack_axes(const MatmulEmitter *p, Point *point, AxisSet axes) {
    if (!axes) {
        pack_vector(p, point);
        return;
    }
    const Dim *strides = p->t.right->index.strides;
    int slowest = __builtin_ctz(axes);
    for (int axis = slowest; axis < p->kernel->axis_count; axis++)
        if (axes & AXIS(axis) && llabs(dim_hint(strides[axis])) > llabs(dim_hint(strides[slowest])))
            slowest = axis;
    for (Sweep sweep = sweep_in_block(p, point, p->columns, slowest); sweep_next(point, &sweep);)
        pack_axes(p, point, axes & ~AXIS(slowest));
}

void emit_packing(const MatmulEmitter *p) {
    Point point = p->point;
    point.lanes = point.full_lanes = packing_lanes(&p->t);
    AxisSet inner = ALL_AXES(p->kernel->axis_count) & ~ALL_AXES(p->t.depth_axis);
    Ssa has_terms = may_be_empty(p) ? index_less(p->e, p->depth.begin, p->depth.end) : always(p->e);
    Branch branch = branch_begin(p->e, has_terms, NOTHING_CARRIED);
    pack_axes(p, &point, inner | AXIS(p->t.column_axis) | slab_axes(&p->t));
    if (p->kernel->rounds_operands)
        pair_panels(p);
    branch_end(p->e, &branch);
}
