#include "codegen/cpu/point.h"

#include "codegen/cpu/arithmetic.h"

int lanes_along(Lanes lanes, int axis) {
    return axis == lanes.minor.axis   ? lanes.minor.width
           : axis == lanes.major.axis ? lanes.major.width
                                      : 1;
}

static bool is_among(LaneAxis lanes, AxisSet axes) {
    return lanes.axis >= 0 && axes & AXIS(lanes.axis);
}

static Run lane_run(LaneAxis lanes, AxisSet axes, const Affine *index) {
    if (!is_among(lanes, axes))
        return SINGLE_RUN;
    return (Run){lanes.width, lanes.count, index ? index->strides[lanes.axis] : DIM(0)};
}

Block lanes_block(Lanes lanes, AxisSet axes, const Affine *index) {
    return (Block){lane_run(lanes.major, axes, index), lane_run(lanes.minor, axes, index)};
}

AxisSet access_axes(const Kernel *kernel, const Access *access) {
    AxisSet dynamic = access->dynamic < 0 ? 0 : kernel->exprs.items[access->dynamic].axes;
    return affine_axes(&access->index) | dynamic;
}

Point point_create(Emitter *e, const Kernel *kernel, const Ssa *params, Lanes lanes) {
    int count = kernel->exprs.count;
    Point p = {.e = e, .kernel = kernel, .params = params, .lanes = lanes, .full_lanes = lanes};
    p.values = NEW_ARRAY(e->arena, Ssa, count);
    p.depths = NEW_ARRAY(e->arena, int, count);
    p.use_counts = NEW_ARRAY(e->arena, int, count);
    p.accumulators = NEW_ARRAY(e->arena, Ssa, count);
    VEC_EACH (expr, kernel->exprs)
        for (int i = 0; i < expr->arg_count; i++)
            p.use_counts[expr->args[i]]++;
    VEC_EACH (store, kernel->stores)
        p.use_counts[store->value]++;
    return p;
}

void point_bind(Point *p, int axis, Ssa position) {
    p->bound |= AXIS(axis);
    p->positions[axis] = position;
}

void point_bind_digits(Point *p, AxisSet axes, Ssa *number) {
    for (int axis = p->kernel->axis_count - 1; axis >= 0; axis--)
        if (axes & AXIS(axis))
            point_bind(
                p, axis,
                index_take_digit(p->e, number, index_dim(p->e, p->kernel->axes[axis].extent)));
}

void point_set(Point *p, int expr, Ssa value) {
    p->values[expr] = value;
    p->depths[expr] = p->depth;
}

/* A Dim as an integer of this type, in every lane. */
static Ssa dim_in_lanes(Emitter *e, DType dtype, int lanes, Dim d) {
    if (!dim_varies(d))
        return integer_constant(value_type(e, dtype, lanes), dim_fixed(d));
    Ssa number = emit_cast(e, dtype, DT_I64, index_dim(e, d));
    return broadcast(e, number, 1, (Block){SINGLE_RUN, DENSE_RUN(lanes, lanes)});
}

static Ssa point_offset(const Point *p, const Affine *index) {
    Ssa offset = index_dim(p->e, index->offset);
    for (int axis = 0; axis < p->kernel->axis_count; axis++)
        if (p->bound & AXIS(axis))
            offset = index_add(p->e, offset,
                               index_times(p->e, p->positions[axis], index->strides[axis]));
    return offset;
}

/* One step for each axis, so that those of outer loops can be hoisted. */
Ssa point_address(const Point *p, DType dtype, Ssa base, const Affine *index) {
    base = element_after(p->e, dtype, base, index->offset);
    for (int axis = 0; axis < p->kernel->axis_count; axis++)
        if (p->bound & AXIS(axis))
            base = element_address(p->e, dtype, base,
                                   index_times(p->e, p->positions[axis], index->strides[axis]));
    return base;
}

static const Expr *expr_at(const Point *p, int expr) {
    return &p->kernel->exprs.items[expr];
}

static Ssa spread(const Point *p, Ssa value, AxisSet from, AxisSet to) {
    return broadcast(p->e, value, lanes_block(p->lanes, from, NULL).major.width,
                     lanes_block(p->lanes, to, NULL));
}

Ssa point_value(const Point *p, int expr, AxisSet axes) {
    return spread(p, p->values[expr], expr_at(p, expr)->axes, axes);
}

/* Where an access stands, for lanes along `axes`. */
typedef struct {
    DType dtype;
    Block block;
    Ssa address;
    Ssa row_offsets, lane_offsets; /* a dynamic index that differs between rows, or within them */
} LaneAddresses;

static LaneAddresses place_of(const Point *p, const Access *access, AxisSet axes) {
    Emitter *e = p->e;
    LaneAddresses place = {.dtype = p->kernel->params.items[access->param].dtype,
                           .block = lanes_block(p->lanes, axes, &access->index)};
    place.address = point_address(p, place.dtype, p->params[access->param], &access->index);
    if (access->dynamic < 0)
        return place;
    AxisSet varying = expr_at(p, access->dynamic)->axes;
    Ssa index = p->values[access->dynamic];
    Ssa offsets =
        LLVMBuildMul(e->builder, index, dim_in_lanes(e, DT_I64, lanes_of(index), access->step), "");
    if (lanes_of(offsets) == 1)
        place.address = element_address(e, place.dtype, place.address, offsets);
    else if (is_among(p->lanes.minor, varying))
        place.lane_offsets = spread(p, offsets, varying, axes);
    else
        place.row_offsets = offsets;
    return place;
}

static Ssa row_address(Emitter *e, const LaneAddresses *place, int row) {
    Ssa start =
        element_after(e, place->dtype, place->address, dim_mul(row, place->block.major.stride));
    return element_address(e, place->dtype, start, take_lanes(e, place->row_offsets, row, 1));
}

static Ssa load_place(Emitter *e, const LaneAddresses *place) {
    Block block = place->block;
    if (place->lane_offsets)
        return gather_block(e, place->dtype, place->address, block, place->lane_offsets);
    if (!place->row_offsets)
        return load_block(e, place->dtype, place->address, block);
    Ssa rows[MAX_LANES];
    for (int i = 0; i < block.major.width; i++)
        rows[i] = i < block.major.count
                      ? load_run(e, place->dtype, row_address(e, place, i), block.minor)
                      : rows[0];
    return concatenate(e, rows, block.major.width);
}

static void store_place(Emitter *e, const LaneAddresses *place, Ssa value) {
    Block block = place->block;
    if (place->lane_offsets)
        scatter_block(e, place->dtype, place->address, block, place->lane_offsets, value);
    else if (!place->row_offsets)
        store_block(e, place->dtype, place->address, block, value);
    else
        for (int i = 0; i < block.major.count; i++)
            store_run(e, place->dtype, row_address(e, place, i), block.minor,
                      take_lanes(e, value, i * block.minor.width, block.minor.width));
}

/* Whether `second` writes the elements between those of `first`, as a complex number's parts do. */
static bool are_interleaved(const Kernel *kernel, Lanes lanes, const Store *first,
                            const Store *second) {
    const Access *a = &first->access, *b = &second->access;
    if (a->param != b->param || first->pass != second->pass || a->dynamic >= 0 || b->dynamic >= 0 ||
        first->fold != FOLD_REPLACE || second->fold != FOLD_REPLACE ||
        !dim_equal(dim_sub(b->index.offset, a->index.offset), 1))
        return false;
    for (int axis = 0; axis < kernel->axis_count; axis++)
        if (!dim_equal(a->index.strides[axis], b->index.strides[axis]))
            return false;
    return lanes.minor.width > 1 && dim_equal(a->index.strides[lanes.minor.axis], 2);
}

const Store *interleaved_store(const Kernel *kernel, Lanes lanes, const Store *store) {
    for (int i = 0; kernel->kind == KERNEL_LOOP && i < kernel->stores.count; i++) {
        const Store *other = &kernel->stores.items[i];
        if (are_interleaved(kernel, lanes, store, other) ||
            are_interleaved(kernel, lanes, other, store))
            return other;
    }
    return NULL;
}

static void store_interleaved(const Point *p, const Store *first, const Store *second) {
    AxisSet axes = access_axes(p->kernel, &first->access);
    LaneAddresses place = place_of(p, &first->access, axes);
    int lanes = block_lanes(place.block), picks[MAX_LANES];
    for (int i = 0; i < 2 * lanes; i++)
        picks[i] = i / 2 + i % 2 * lanes;
    place.block.minor = DENSE_RUN(2 * place.block.minor.width, 2 * place.block.minor.count);
    Ssa even = point_value(p, first->value, axes), odd = point_value(p, second->value, axes);
    store_place(p->e, &place, shuffle(p->e, even, odd, picks, 2 * lanes));
}

void point_store(const Point *p, const Store *store) {
    const Store *other = interleaved_store(p->kernel, p->lanes, store);
    if (other) {
        if (are_interleaved(p->kernel, p->lanes, store, other))
            store_interleaved(p, store, other);
        return;
    }
    AxisSet axes = access_axes(p->kernel, &store->access) | expr_at(p, store->value)->axes;
    LaneAddresses place = place_of(p, &store->access, axes);
    Ssa value = point_value(p, store->value, axes);
    if (store->fold != FOLD_REPLACE)
        value = emit_fold(p->e, store->fold, place.dtype, load_place(p->e, &place), value);
    store_place(p->e, &place, value);
}

static Ssa evaluate_index(const Point *p, const Expr *expr) {
    Emitter *e = p->e;
    Block block = lanes_block(p->lanes, expr->axes, &expr->access.index);
    Ssa first = emit_cast(e, expr->dtype, DT_I64, point_offset(p, &expr->access.index));
    if (block_lanes(block) == 1)
        return first;
    int lanes = block_lanes(block);
    Ssa index = broadcast(e, first, 1, block), positions[MAX_LANES];
    for (int side = 0; side < 2; side++) {
        for (int i = 0; i < lanes; i++)
            positions[i] = integer_constant(LLVMTypeOf(first),
                                            side ? i % block.minor.width : i / block.minor.width);
        Ssa stride = dim_in_lanes(e, expr->dtype, lanes, (side ? block.minor : block.major).stride);
        Ssa steps =
            LLVMBuildMul(e->builder, LLVMConstVector(positions, (unsigned)lanes), stride, "");
        index = LLVMBuildAdd(e->builder, index, steps, "");
    }
    return index;
}

/* Moves the lanes in use into a block that is at least as large, and `filler` into all others. */
static Ssa pad(Emitter *e, Ssa value, Block from, Block to, DType dtype, Scalar filler) {
    int lanes = block_lanes(from), picks[MAX_LANES];
    for (int i = 0; i < block_lanes(to); i++) {
        int row = i / to.minor.width, column = i % to.minor.width;
        bool is_used = row < from.major.count && column < from.minor.count;
        picks[i] = is_used ? row * from.minor.width + column : lanes + i % lanes;
    }
    return shuffle(e, value, scalar_constant(e, dtype, lanes, filler), picks, block_lanes(to));
}

static Ssa evaluate_check(const Point *p, const Expr *expr) {
    Emitter *e = p->e;
    Block block = lanes_block(p->lanes, expr->axes, NULL);
    Ssa index = point_value(p, expr->args[0], expr->axes);
    LLVMTypeRef type = LLVMTypeOf(index);
    Ssa distance =
        LLVMBuildSub(e->builder, index, dim_in_lanes(e, DT_I64, lanes_of(index), expr->low), "");
    Ssa size = dim_in_lanes(e, DT_I64, lanes_of(index), dim_sub(expr->high, expr->low));
    Ssa is_outside = LLVMBuildICmp(e->builder, LLVMIntUGE, distance, size, "");
    Ssa is_fault = pad(e, is_outside, block, block, DT_BOOL, (Scalar){.integer = 0});

    Branch rare = rare_branch_begin(e, any_lane(e, is_fault), NOTHING_CARRIED);
    Ssa culprit = index;
    if (lanes_of(index) > 1) {
        culprit = emit_select(e, is_fault, index, integer_constant(type, INT64_MIN));
        culprit = call_intrinsic(e, "llvm.vector.reduce.smax", &culprit);
    }
    Ssa site = element_after(e, DT_I64, p->params[expr->access.param], expr->access.index.offset);
    Ssa report = LLVMBuildStore(e->builder, culprit, site);
    LLVMSetAlignment(report, sizeof(int64_t));
    LLVMSetOrdering(report, LLVMAtomicOrderingMonotonic);
    branch_end(e, &rare);
    return emit_select(e, is_outside, LLVMConstNull(type), index);
}

static Ssa evaluate_elementwise(const Point *p, const Expr *expr) {
    Ssa args[COUNT_OF(expr->args)];
    for (int i = 0; i < expr->arg_count; i++)
        args[i] = point_value(p, expr->args[i], expr->axes);
    DType operand = expr_at(p, expr->args[expr->arg_count - 1])->dtype;
    return emit_elementwise(p->e, expr->op, expr->dtype, operand, args);
}

/* Like PyTorch's, a running sum or product of float32 is kept in float64. */
static DType accumulator_dtype(const Expr *expr) {
    return expr->kind == EXPR_SCAN && fold_rounds(expr) ? DT_F64 : expr->dtype;
}

/* A scan carries one number for each row. Other folds carry one for each lane. */
static AxisSet accumulator_axes(const Point *p, const Expr *expr) {
    AxisSet inner = kernel_axes_of(p->kernel, AXIS_INNER);
    return expr->kind == EXPR_SCAN ? expr->axes & ~inner : expr->axes | inner;
}

void point_start_fold(Point *p, int expr) {
    const Expr *fold = expr_at(p, expr);
    DType dtype = accumulator_dtype(fold);
    int lanes = block_lanes(lanes_block(p->lanes, accumulator_axes(p, fold), NULL));
    p->accumulators[expr] = scalar_constant(p->e, dtype, lanes, fold_identity(fold->fold, dtype));
}

/* The accumulator's lanes, all of which count along inner axes, even in a tail. */
static Run accumulator_run(const Point *p, Run run, LaneAxis lanes, int width) {
    bool is_inner = is_among(lanes, kernel_axes_of(p->kernel, AXIS_INNER));
    return is_inner ? (Run){width, width, {0}} : run;
}

/* A product that has another use is rounded for that use, and so for the sum too. */
static bool is_private_product(const Point *p, int term) {
    const Expr *expr = expr_at(p, term);
    return expr->kind == EXPR_ELEMENTWISE && expr->op == OP_MUL && p->use_counts[term] == 1;
}

static Ssa matmul_term(const Point *p, Ssa x, Ssa y) {
    Emitter *e = p->e;
    return p->kernel->rounds_operands
               ? LLVMBuildFMul(e->builder, round_to_bf16(e, x), round_to_bf16(e, y), "")
               : LLVMBuildFMul(e->builder, x, y, "");
}

void point_fold(Point *p, int expr) {
    Emitter *e = p->e;
    const Expr *fold = expr_at(p, expr);
    DType dtype = fold->dtype;
    AxisSet axes = accumulator_axes(p, fold);
    Ssa *total = &p->accumulators[expr];
    Ssa term = point_value(p, fold->args[0], axes);
    bool is_matmul = fold->kind == EXPR_MATMUL;
    if (is_matmul)
        term = matmul_term(p, term, point_value(p, fold->args[1], axes));
    Block here = lanes_block(p->lanes, axes, NULL);
    Block whole = {accumulator_run(p, here.major, p->lanes.major, p->full_lanes.major.width),
                   accumulator_run(p, here.minor, p->lanes.minor, p->full_lanes.minor.width)};
    if (here.major.count < whole.major.count || here.minor.count < whole.minor.count)
        term = pad(e, term, here, whole, dtype, fold_identity(fold->fold, dtype));
    bool contracts = fold->fold == FOLD_SUM && (is_matmul || is_private_product(p, fold->args[0]));
    Ssa sum = contracts ? contract_product(e, term, *total) : NULL;
    *total = sum ? sum : emit_fold(e, fold->fold, dtype, *total, term);
}

/* Folds the two halves of each group of `group` lanes into one. */
static Ssa fold_halves(Emitter *e, const Expr *fold, Ssa value, int group) {
    int lanes = lanes_of(value) / 2, half = group / 2, low[MAX_LANES], high[MAX_LANES];
    for (int i = 0; i < lanes; i++) {
        low[i] = i / half * group + i % half;
        high[i] = low[i] + half;
    }
    return emit_fold(e, fold->fold, fold->dtype, shuffle(e, value, NULL, low, lanes),
                     shuffle(e, value, NULL, high, lanes));
}

void point_finish_fold(Point *p, int expr) {
    const Expr *fold = expr_at(p, expr);
    Ssa total = p->accumulators[expr];
    p->accumulators[expr] = NULL;
    if (fold->kind == EXPR_SCAN)
        return;
    AxisSet inner = kernel_axes_of(p->kernel, AXIS_INNER);
    Block folded = lanes_block(p->lanes, inner, NULL);
    for (int rows = folded.major.width; rows > 1; rows /= 2)
        total = fold_halves(p->e, fold, total, lanes_of(total));
    for (int columns = folded.minor.width; columns > 1; columns /= 2)
        total = fold_halves(p->e, fold, total, columns);
    point_set(p, expr, total);
}

/* Folds each lane with those before it in its row:  a b c d -> a ab bc cd -> a ab abc abcd. */
static Ssa scan_lanes(Emitter *e, const Expr *scan, Ssa terms, int row_width) {
    int lanes = lanes_of(terms), picks[MAX_LANES];
    Ssa identity = scalar_constant(e, scan->dtype, lanes, fold_identity(scan->fold, scan->dtype));
    for (int reach = 1; reach < row_width; reach *= 2) {
        for (int i = 0; i < lanes; i++)
            picks[i] = i % row_width < reach ? lanes + i : i - reach;
        Ssa earlier = shuffle(e, terms, identity, picks, lanes);
        terms = emit_fold(e, scan->fold, scan->dtype, earlier, terms);
    }
    return terms;
}

static Ssa evaluate_scan(Point *p, int expr) {
    Emitter *e = p->e;
    const Expr *scan = expr_at(p, expr);
    DType dtype = accumulator_dtype(scan);
    Run row = lanes_block(p->lanes, kernel_axes_of(p->kernel, AXIS_INNER), NULL).minor;
    Ssa terms = scan_lanes(e, scan, point_value(p, scan->args[0], scan->axes), row.width);
    terms = emit_cast(e, dtype, scan->dtype, terms);
    Ssa *carry = &p->accumulators[expr];
    Ssa before = spread(p, *carry, accumulator_axes(p, scan), scan->axes);
    Ssa totals = emit_fold(e, scan->fold, dtype, before, terms);
    int rows = lanes_of(terms) / row.width, last[MAX_LANES];
    for (int i = 0; i < rows; i++)
        last[i] = i * row.width + row.count - 1;
    /* Not from `totals`: the next step would then wait for two shuffles. */
    *carry = emit_fold(e, scan->fold, dtype, *carry, shuffle(e, terms, NULL, last, rows));
    return emit_cast(e, scan->dtype, dtype, totals);
}

static bool can_evaluate(const Point *p, const Expr *expr) {
    for (int i = 0; i < expr->arg_count; i++)
        if (!p->values[expr->args[i]])
            return false;
    if (expr->kind == EXPR_LOAD && expr->access.dynamic >= 0 && !p->values[expr->access.dynamic])
        return false;
    return !(expr->axes & ~p->bound);
}

/* NULL for the sums, which take a pass. */
static Ssa evaluate(Point *p, int index) {
    const Expr *expr = expr_at(p, index);
    switch (expr->kind) {
    case EXPR_CONSTANT: return scalar_constant(p->e, expr->dtype, 1, expr->scalar);
    case EXPR_INDEX: return evaluate_index(p, expr);
    case EXPR_LOAD: {
        LaneAddresses place = place_of(p, &expr->access, expr->axes);
        return load_place(p->e, &place);
    }
    case EXPR_ELEMENTWISE: return evaluate_elementwise(p, expr);
    case EXPR_CHECK: return evaluate_check(p, expr);
    case EXPR_SCAN: return evaluate_scan(p, index);
    case EXPR_REDUCE:
    case EXPR_PIECE_REDUCE:
    case EXPR_MATMUL: break;
    }
    return NULL;
}

void point_evaluate(Point *p, const bool *wanted) {
    for (int i = 0; i < p->kernel->exprs.count; i++)
        if (!p->values[i] && (!wanted || wanted[i]) && can_evaluate(p, expr_at(p, i)))
            point_set(p, i, evaluate(p, i));
}
