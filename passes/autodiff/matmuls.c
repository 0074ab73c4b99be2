/*
 * The gradients of matrix multiplications. Each is computed in the layout of the tensor that its
 * operand views, so that no transpose follows it. When many matmuls of one shape share an operand,
 * as in an unrolled recurrence, its gradient is one matmul over their concatenated factors.
 */
#include <stdlib.h>

#include "passes/autodiff/gradients.h"

/* The uses of one view as the same operand of matmuls of one shape, in one branch. */
typedef struct {
    int count, waiting;
    Value **lefts, **rights; /* in forward order */
} Family;

struct Matmuls {
    Arena *arena;
    const Dim *reach;
    Sums *sums;
    Table families;
};

/* left^T x right. Both have their axes in the order batch, summed, free. */
typedef struct {
    Value *left, *right;
    int batch_rank, summed_rank;
    Viewed target;
} Matmul;

static Family *family_of(Matmuls *matmuls, const Value *matmul, int operand) {
    Viewed x = look_through_views(matmuls->sums, matmul->args[operand]);
    int64_t key[7 + 3 * MAX_RANK] = {x.base->id,
                                     operand,
                                     matmul->attr.matmul.batch_rank,
                                     matmul->attr.matmul.inner_rank,
                                     x.view.offset.bits,
                                     x.view.shape.rank,
                                     matmuls->reach[matmul->id].bits};
    size_t length = 7;
    for (int i = 0; i < x.view.shape.rank; i++) {
        key[length++] = x.view.shape.dims[i].bits;
        key[length++] = x.view.strides[i].bits;
    }
    for (int i = 0; i < matmul->type.shape.rank; i++)
        key[length++] = matmul->type.shape.dims[i].bits;
    void **family = table_slot(&matmuls->families, key, length * sizeof *key);
    if (!*family)
        *family = NEW(matmuls->arena, Family);
    return *family;
}

Matmuls *matmuls_create(Arena *arena, Function *function, const Dim *reach, Sums *sums) {
    Matmuls *matmuls = NEW(arena, Matmuls);
    *matmuls = (Matmuls){arena, reach, sums, {.arena = arena}};
    VEC_EACH (value, function->values)
        for (int i = 0; (*value)->op == OP_MATMUL && is_active(reach, *value) && i < 2; i++)
            if (is_active(reach, (*value)->args[i]))
                family_of(matmuls, *value, i)->count++;
    return matmuls;
}

static AxisSet axes_from(int first, int count) {
    return ALL_AXES(count) << first;
}

/* Only these axes: the first set's, then the second's, then the third's. */
static View regrouped(View view, AxisSet first, AxisSet second, AxisSet third) {
    View result = {.offset = view.offset};
    const AxisSet sets[] = {first, second, third};
    for (int set = 0; set < COUNT_OF(sets); set++) {
        for (int axis = 0; axis < view.shape.rank; axis++) {
            if (!(sets[set] & AXIS(axis)))
                continue;
            result.strides[result.shape.rank] = view.strides[axis];
            result.shape.dims[result.shape.rank++] = view.shape.dims[axis];
        }
    }
    return result;
}

static Value *as_factor(Builder *b, Value *x, AxisSet batch, AxisSet summed) {
    return ir_view(b, x, regrouped(view_whole(x->type.shape), batch, summed, ~(batch | summed)));
}

/* 0 if the view moves along none of these axes. */
static int64_t least_stride(View view, AxisSet axes) {
    int64_t least = 0;
    for (int axis = 0; axis < view.shape.rank; axis++) {
        int64_t stride =
            dim_may_step(view.shape.dims[axis]) ? llabs(dim_hint(view.strides[axis])) : 0;
        if (axes & AXIS(axis) && stride && (!least || stride < least))
            least = stride;
    }
    return least;
}

/* Batch axes along which the operand is broadcast are summed by the matmul itself. */
static Matmul plan_matmul(Builder *b, const Value *matmul, int operand, Viewed x, Value *gradient) {
    int batch_rank = matmul->attr.matmul.batch_rank, inner_rank = matmul->attr.matmul.inner_rank;
    int row_rank = matmul->args[0]->type.shape.rank - batch_rank - inner_rank;
    int column_rank = matmul->type.shape.rank - batch_rank - row_rank;
    AxisSet broadcast = 0;
    for (int axis = 0; axis < batch_rank; axis++)
        if (dim_equal(x.view.strides[axis], 0) && dim_may_step(x.view.shape.dims[axis]))
            broadcast |= AXIS(axis);
    AxisSet batch = ALL_AXES(batch_rank) & ~broadcast;
    AxisSet rows = axes_from(batch_rank, row_rank);
    AxisSet in_gradient = operand ? rows : axes_from(batch_rank + row_rank, column_rank);
    AxisSet in_other = operand ? rows : axes_from(batch_rank + inner_rank, column_rank);
    Value *own = as_factor(b, gradient, batch, broadcast | in_gradient);
    Value *other = as_factor(b, matmul->args[1 - operand], batch, broadcast | in_other);

    AxisSet inner = axes_from(batch_rank + (operand ? 0 : row_rank), inner_rank);
    AxisSet outer = ~(ALL_AXES(batch_rank) | inner);
    int64_t inner_stride = least_stride(x.view, inner), outer_stride = least_stride(x.view, outer);
    bool inner_first = inner_stride && outer_stride ? inner_stride > outer_stride : operand;
    x.view = inner_first ? regrouped(x.view, batch, inner, outer)
                         : regrouped(x.view, batch, outer, inner);
    return (Matmul){
        .left = inner_first ? other : own,
        .right = inner_first ? own : other,
        .batch_rank = __builtin_popcount(batch),
        .summed_rank = __builtin_popcount(broadcast | in_gradient),
        .target = x,
    };
}

/* A matmul that sums one term, as behind a layer with one output. As a `mul`, it fuses. */
static Value *outer_product(Builder *b, Value *left, Value *right, int batch_rank, int inner_rank) {
    View rows = view_whole(left->type.shape), columns = view_whole(right->type.shape);
    Shape shape = matmul_result_shape(rows.shape, columns.shape, batch_rank, inner_rank);
    int first_column = rows.shape.rank - inner_rank;
    View x = {.shape = shape}, y = {.shape = shape};
    for (int axis = 0; axis < shape.rank; axis++) {
        if (axis < first_column)
            x.strides[axis] = rows.strides[axis];
        if (axis < batch_rank)
            y.strides[axis] = columns.strides[axis];
        else if (axis >= first_column)
            y.strides[axis] = columns.strides[axis - first_column + batch_rank + inner_rank];
    }
    Value *spread_left = ir_view(b, left, x);
    return ir_mul(b, spread_left, ir_view(b, right, y));
}

static void emit_matmul(Matmuls *matmuls, Builder *b, Matmul matmul) {
    AxisSet batch = ALL_AXES(matmul.batch_rank);
    AxisSet summed = axes_from(matmul.batch_rank, matmul.summed_rank);
    Value *left = as_factor(b, matmul.left, batch, ~(batch | summed));
    bool has_one_term = dim_equal(shape_count(shape_remove(matmul.right->type.shape, ~summed)), 1);
    Value *gradient = (has_one_term ? outer_product : ir_matmul)(
        b, left, matmul.right, matmul.batch_rank, matmul.summed_rank);
    contribute_to_view(matmuls->sums, b, matmul.target, gradient);
}

/* Joining copies the factors, and saves a launch and a pass over the result for each. */
static bool is_worth_joining(const Family *family, Matmul matmul) {
    enum { LEAST_COUNT = 3, FACTORS_PER_RESULT = 8, ALWAYS_SMALL = 1 << 16 };
    int64_t factors =
        shape_count_hint(matmul.left->type.shape) + shape_count_hint(matmul.right->type.shape);
    int64_t result = shape_count_hint(matmul.target.view.shape);
    return family->count >= LEAST_COUNT &&
           factors <= MAX(FACTORS_PER_RESULT * result, ALWAYS_SMALL);
}

static void join_family(Matmuls *matmuls, Builder *b, Family *family, Matmul matmul) {
    int axis = matmul.batch_rank;
    if (matmul.summed_rank == 0) {
        matmul.left =
            ir_reshape(b, matmul.left, shape_insert(matmul.left->type.shape, axis, DIM(1)));
        matmul.right =
            ir_reshape(b, matmul.right, shape_insert(matmul.right->type.shape, axis, DIM(1)));
        matmul.summed_rank = 1;
    }
    if (!family->lefts) {
        family->lefts = NEW_ARRAY(matmuls->arena, Value *, family->count);
        family->rights = NEW_ARRAY(matmuls->arena, Value *, family->count);
        family->waiting = family->count;
    }
    family->waiting--;
    family->lefts[family->waiting] = matmul.left;
    family->rights[family->waiting] = matmul.right;
    if (family->waiting > 0)
        return;
    matmul.left = ir_concat(b, family->count, family->lefts, axis);
    matmul.right = ir_concat(b, family->count, family->rights, axis);
    emit_matmul(matmuls, b, matmul);
}

/* The weight's gradient comes last, so that its update may overwrite the weight. */
void contribute_matmuls(Matmuls *matmuls, Builder *b, const Value *matmul, Value *gradient) {
    int first = look_through_views(matmuls->sums, matmul->args[0]).base->op == OP_LOAD;
    for (int i = 0; i < 2; i++) {
        int operand = first ^ i;
        if (!is_active(matmuls->reach, matmul->args[operand]))
            continue;
        Viewed x = look_through_views(matmuls->sums, matmul->args[operand]);
        Matmul planned = plan_matmul(b, matmul, operand, x, gradient);
        Family *family = family_of(matmuls, matmul, operand);
        if (is_worth_joining(family, planned))
            join_family(matmuls, b, family, planned);
        else
            emit_matmul(matmuls, b, planned);
    }
}
