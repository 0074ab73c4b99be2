/* The operations that read and write a packed weight, whose layout ir/packing.h describes. */
#include <float.h>

#include "passes/pack/pack.h"
#include "passes/precision.h"

/* Rows `ids` [n] of a global in panels with this step, as [n, its columns]. */
static Value *rows_in_panels(Builder *b, Global *global, int64_t width, int64_t step, Value *ids) {
    Shape shape = global->type.shape;
    Dim count = ids->type.shape.dims[0];
    int64_t depth = dim_fixed(shape.dims[1]);
    Value *source = ir_load(b, global);
    if (width > 1) {
        /* Every element is the start of some row of this view, so one index finds a column. */
        int64_t starts = shape_count_max(shape) - (depth - step) * width - step + 1;
        View columns = {SHAPE(starts, depth / step, step),
                        .strides = {DIM(1), DIM(width * step), DIM(1)}};
        source = ir_view(b, source, columns);
        Value *panel = ir_binary_dim(b, OP_DIV, ids, DIM(width));
        ids = ir_add(b, ir_binary_dim(b, OP_MUL, ids, DIM(step)),
                     ir_binary_dim(b, OP_MUL, panel, DIM(width * (depth - step))));
    }
    View spread = {source->type.shape, .strides = {DIM(1)}};
    spread.shape.dims[0] = count;
    return ir_reshape(b, ir_gather(b, source, ir_view(b, ids, spread), 0), SHAPE(count, depth));
}

/* Those columns of the packed matrices, as rows in float32. */
static Value *unpacked_columns(Builder *b, const PackedWeight *packed, Value *ids) {
    const Packing *packing = packed->weight->packing;
    Value *rows =
        ir_cast(b, rows_in_panels(b, packed->values, packing->width, packing->step, ids), DT_F32);
    if (packed->scales) {
        Value *scales =
            ir_cast(b, rows_in_panels(b, packed->scales, packing->width, 1, ids), DT_F32);
        Shape blocks = shape_insert(scales->type.shape, 2, DIM(INT8_BLOCK));
        scales = ir_broadcast(b, ir_reshape(b, scales, shape_reduced(blocks, AXIS(2))), blocks);
        Value *numbers = ir_binary_number(b, OP_SUB, ir_reshape(b, rows, blocks), INT8_OFFSET);
        rows = ir_reshape(b, ir_mul(b, numbers, scales), rows->type.shape);
    }
    return ir_slice(b, rows, 1, DIM(0), DIM(packing->depth));
}

Value *packed_gather(Builder *b, const PackedWeight *packed, const Value *gather) {
    Value *index = gather->args[1];
    return unpacked_columns(
        b, packed, ir_view(b, index, view_without_axes(view_whole(index->type.shape), AXIS(1))));
}

Value *unpacked_weight(Builder *b, const PackedWeight *packed) {
    const Packing *packing = packed->weight->packing;
    Shape shape = packed->weight->type.shape;
    if (packing->form == QUANTIZE_BF16 && packing->width == 1)
        return ir_cast(b, ir_reshape(b, ir_load(b, packed->values), shape), DT_F32);
    Value *ids = ir_iota(b, (Type){DT_I64, SHAPE(packing->batches * packing->padded_columns)}, 0);
    Value *all = ir_reshape(b, unpacked_columns(b, packed, ids),
                            SHAPE(packing->batches, packing->padded_columns, packing->depth));
    all = ir_reshape(b, ir_slice(b, all, 1, DIM(0), DIM(packing->columns)), packing->order.shape);
    int order[MAX_RANK];
    view_axis_order(packing->order, order);
    return ir_reshape(b, ir_permute(b, all, order), shape);
}

/* From [columns, depth] to the same shape, in panels. */
static Value *in_panels(Builder *b, Value *x, int64_t width, int64_t step) {
    Shape shape = x->type.shape;
    x = ir_reshape(b, x,
                   SHAPE(dim_div(shape.dims[0], width), width, dim_div(shape.dims[1], step), step));
    return ir_reshape(b, ir_permute(b, x, (int[]){0, 2, 1, 3}), shape);
}

void store_quantized(Builder *b, const PackedWeight *packed, Value *weight) {
    const Packing *packing = packed->weight->packing;
    Dim before[MAX_RANK] = {0};
    Dim after[MAX_RANK] = {DIM(0), DIM(packing->padded_columns - packing->columns),
                           DIM(packing->padded_depth - packing->depth)};
    Value *x = ir_reshape(b, ir_view(b, weight, packing->order),
                          SHAPE(packing->batches, packing->columns, packing->depth));
    x = ir_pad(b, x, before, after, (Scalar){0});
    if (packed->scales) {
        x = ir_reshape(b, x, shape_insert(packed->scales->type.shape, 2, DIM(INT8_BLOCK)));
        Value *largest = ir_reduce(b, ir_unary(b, OP_ABS, x), AXIS(2), FOLD_MAX);
        Value *scales = ir_cast(b, ir_binary_number(b, OP_DIV, largest, INT8_MOST), DT_BF16);
        ir_store(
            b, packed->scales,
            in_panels(b, ir_reshape(b, scales, packed->scales->type.shape), packing->width, 1));
        Value *divisors = ir_binary_number(b, OP_MAX, ir_cast(b, scales, DT_F32), FLT_MIN);
        x = ir_unary(b, OP_ROUND, ir_div(b, x, ir_broadcast(b, divisors, x->type.shape)));
        x = ir_cast(b, ir_binary_number(b, OP_ADD, x, INT8_OFFSET), DT_I32);
    }
    x = ir_reshape(b, ir_cast(b, x, packed->values->type.dtype), packed->values->type.shape);
    ir_store(b, packed->values, in_panels(b, x, packing->width, packing->step));
}

/* The distances in a packed global between neighbours along each kind of axis. */
typedef struct {
    int64_t batch, term;
} Strides;

/* The batch and inner axes of a matmul's operand, in a packed global. */
static View matrices_view(const Value *matmul, const WeightUse *use, Strides strides) {
    int batch = matmul->attr.matmul.batch_rank, end = batch + matmul->attr.matmul.inner_rank;
    View view = view_without_axes(use->view, ALL_AXES(use->view.shape.rank) & ~ALL_AXES(end));
    for (int axis = end - 1; axis >= 0; axis--) {
        int64_t *stride = axis < batch ? &strides.batch : &strides.term;
        if (dim_equal(view.strides[axis], 0))
            continue;
        view.strides[axis] = DIM(*stride);
        *stride *= dim_fixed(view.shape.dims[axis]);
    }
    return view;
}

static View with_last_axis(View view, int64_t count, int64_t stride) {
    return view_with_axis(view, view.shape.rank, DIM(count), DIM(stride));
}

/* An ordinary matmul, with an axis for the panels and one for their columns. */
static Value *matmul_on_panels(Builder *b, const PackedWeight *packed, const Value *matmul,
                               const WeightUse *use) {
    const Packing *packing = packed->weight->packing;
    int64_t width = packing->width, depth = packing->depth;
    View view = matrices_view(matmul, use, (Strides){packing->columns * depth, width});
    view = with_last_axis(with_last_axis(view, use->column_count / width, width * depth), width, 1);
    view.offset = DIM(use->first_column * depth);
    return ir_matmul(b, matmul->args[0], ir_view(b, ir_load(b, packed->values), view),
                     matmul->attr.matmul.batch_rank, matmul->attr.matmul.inner_rank);
}

/* The kernel starts on a whole panel, so a few columns may be computed and dropped. */
static Value *quantized_matmul(Builder *b, const PackedWeight *packed, const Value *matmul,
                               const WeightUse *use, Value *x) {
    const Packing *packing = packed->weight->packing;
    int64_t extra = use->first_column % packing->width;
    Global *parts[] = {packed->values, packed->scales};
    Value *args[3] = {x};
    int count = packed->scales ? 2 : 1;
    for (int i = 0; i < count; i++) {
        int64_t row = dim_fixed(parts[i]->type.shape.dims[1]);
        View view = matrices_view(matmul, use, (Strides){packing->padded_columns * row, i == 0});
        view = with_last_axis(view, extra + use->column_count, row);
        view.offset = DIM((use->first_column - extra) * row);
        args[i + 1] = ir_view(b, ir_load(b, parts[i]), view);
    }
    Shape shape =
        matmul_result_shape(x->type.shape, args[1]->type.shape, matmul->attr.matmul.batch_rank,
                            matmul->attr.matmul.inner_rank);
    Value *sums =
        ir_value(b, OP_QUANTIZED_MATMUL, (Type){DT_F32, shape}, matmul->attr, count + 1, args);
    return ir_slice(b, sums, shape.rank - 1, DIM(extra), DIM(use->column_count));
}

/* The `count` axes from `first` on go behind all the others. */
static Value *rotated(Builder *b, Value *x, int first, int count) {
    int order[MAX_RANK], rank = x->type.shape.rank;
    for (int i = 0; i < rank; i++)
        order[i] = i < first ? i : first + (i - first + count) % (rank - first);
    return ir_permute(b, x, order);
}

Value *packed_matmul(Builder *b, const PackedWeight *packed, const Value *matmul,
                     const WeightUse *use) {
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    if (!target_of(b->function, matmul)->packs_weights)
        return ir_matmul(b, cast_to_bf16(b, matmul->args[0]), cast_to_bf16(b, matmul->args[1]),
                         batch, inner);
    Value *sums;
    if (packed->weight->packing->form == QUANTIZE_NONE) {
        sums = matmul_on_panels(b, packed, matmul, use);
    } else if (use->operand == 1) {
        sums = quantized_matmul(b, packed, matmul, use, matmul->args[0]);
    } else { /* w @ x is (x.T @ w.T).T */
        sums = quantized_matmul(b, packed, matmul, use, rotated(b, matmul->args[1], batch, inner));
        sums = rotated(b, sums, batch, sums->type.shape.rank - batch - 1);
    }
    return ir_reshape(b, sums, matmul->type.shape);
}
