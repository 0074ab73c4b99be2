/*
 * Eliminates common subexpressions (CSE), folds constants, composes views, and removes what is dead
 * or empty. No rule loses a NaN or an infinity. Afterwards only a constant, or a sink of one, has
 * no elements.
 */
#include <math.h>

#include "ir/rewrite.h"
#include "passes/passes.h"

typedef struct {
    Builder *b;
    Arena arena;
    Table known;       /* a value's key to the value */
    Table part_starts; /* a concat to where each of its parts begins */
    Text key;
} Simplifier;

static Value *simplified(Simplifier *s, Value *value);

static Value *constant(Simplifier *s, Type type, Scalar scalar) {
    return simplified(s, ir_constant(s->b, type, scalar));
}

static Value *viewed(Simplifier *s, Value *x, View view) {
    Value *result = ir_view(s->b, x, view);
    return result == x ? x : simplified(s, result);
}

static Value *broadcast(Simplifier *s, Value *x, Shape shape) {
    return viewed(s, x, view_broadcast(view_whole(x->type.shape), shape));
}

static const Dim *part_starts(Simplifier *s, const Value *concat) {
    void **slot = table_slot(&s->part_starts, &concat, sizeof concat);
    if (!*slot) {
        Dim *starts = *slot = NEW_ARRAY(&s->arena, Dim, concat->arg_count + 1);
        for (int i = 0; i < concat->arg_count; i++)
            starts[i + 1] = dim_add(starts[i], concat->args[i]->type.shape.dims[concat->attr.axis]);
    }
    return *slot;
}

/* A view that stays within one part of a concat reads that part. Complex numbers go planar so. */
static Value *view_of_concat(Simplifier *s, Value *concat, View view) {
    int axis = concat->attr.axis, low = 0, high = concat->arg_count;
    Dim first, last;
    if (!view_range(view, concat->type.shape, axis, &first, &last))
        return NULL;
    const Dim *starts = part_starts(s, concat);
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(dim_usual(starts[middle]) <= dim_usual(first) ? &low : &high) = middle;
    }
    View part = view_whole(concat->args[low]->type.shape);
    part.shape = concat->type.shape;
    part.offset = dim_neg(dim_mul(starts[low], part.strides[axis]));
    if (!dim_known_le(starts[low], first) || !dim_known_lt(last, starts[high]) ||
        !view_compose(part, view, &view))
        return NULL;
    return viewed(s, concat->args[low], view);
}

static Value *simplify_view(Simplifier *s, Value *value) {
    Value *x = value->args[0];
    View view = value_view(value);
    if (view_equal(view, view_whole(x->type.shape)))
        return x;
    if (x->op == OP_CONSTANT)
        return constant(s, value->type, x->attr.scalar);
    if (x->op == OP_VIEW && view_compose(value_view(x), view, &view))
        return viewed(s, x->args[0], view);
    return x->op == OP_CONCAT ? view_of_concat(s, x, view) : NULL;
}

/* The axes along which a value only repeats itself. */
static AxisSet repeated_axes(const Value *value) {
    AxisSet axes = 0;
    for (int i = 0; i < value->type.shape.rank; i++) {
        bool repeats = value->op == OP_CONSTANT ||
                       (value->op == OP_VIEW && dim_equal(value->attr.view.strides[i], 0));
        axes |= repeats && dim_may_step(value->type.shape.dims[i]) ? AXIS(i) : 0;
    }
    return axes;
}

static Value *without_repeats(Simplifier *s, Value *value, AxisSet axes) {
    View view = view_whole(value->type.shape);
    view.shape = shape_reduced(view.shape, axes);
    return viewed(s, value, view);
}

/* Work on broadcast operands is done once, and its result is broadcast. */
static Value *before_broadcast(Simplifier *s, Value *value) {
    AxisSet axes = ALL_AXES(MAX_RANK);
    for (int i = 0; i < value->arg_count; i++)
        axes &= repeated_axes(value->args[i]);
    /* An index that is repeated no times must not fail its check. */
    for (int i = 0; value->op == OP_CHECK && i < value->type.shape.rank; i++)
        axes &= dim_min(value->type.shape.dims[i]) > 0 ? axes : ~AXIS(i);
    if (!axes)
        return NULL;
    Value *args[3];
    for (int i = 0; i < value->arg_count; i++)
        args[i] = without_repeats(s, value->args[i], axes);
    Type type = {value->type.dtype, shape_reduced(value->type.shape, axes)};
    Value *once = ir_value(s->b, value->op, type, value->attr, value->arg_count, args);
    return broadcast(s, simplified(s, once), value->type.shape);
}

static bool has_exact_reciprocal(const Value *value) {
    int exponent;
    return value->op == OP_CONSTANT && dtype_is_float(value->type.dtype) &&
           fabs(frexp(value->attr.scalar.real, &exponent)) == 0.5 && exponent > -100 &&
           exponent < 100;
}

static Value *apply_identity(Simplifier *s, Value *value) {
    Value *x = value->args[0], *y = value->args[value->arg_count - 1];
    bool is_real = dtype_is_float(value->type.dtype);
    switch (value->op) {
    case OP_CAST: return x->type.dtype == value->type.dtype ? x : NULL;
    case OP_NEG:
    case OP_NOT: return x->op == value->op ? x->args[0] : NULL;
    case OP_ADD: /* -0.0 + 0.0 is 0.0 */
        return value_is_constant(y, 0) && (!is_real || signbit(y->attr.scalar.real)) ? x : NULL;
    case OP_SUB: return value_is_constant(y, 0) && y->attr.scalar.integer == 0 ? x : NULL;
    case OP_MUL: return value_is_constant(y, 1) ? x : NULL;
    case OP_DIV:
        if (!has_exact_reciprocal(y))
            return NULL;
        y = constant(s, y->type, (Scalar){.real = 1 / y->attr.scalar.real});
        return simplified(s, ir_mul(s->b, x, y));
    case OP_SELECT:
        if (x->op == OP_CONSTANT)
            return x->attr.scalar.integer ? value->args[1] : y;
        return value->args[1] == y ? y : NULL;
    default: return NULL;
    }
}

static bool commutes(Op op) {
    return op == OP_ADD || op == OP_MUL || op == OP_AND || op == OP_OR || op == OP_XOR ||
           op == OP_EQ || op == OP_NE;
}

static Value *simplify_elementwise(Simplifier *s, Value *value) {
    Scalar scalars[3];
    int constants = 0;
    for (; constants < value->arg_count && value->args[constants]->op == OP_CONSTANT; constants++)
        scalars[constants] = value->args[constants]->attr.scalar;
    if (constants == value->arg_count) {
        DType operand = value->args[constants - 1]->type.dtype;
        return constant(s, value->type,
                        op_evaluate(value->op, value->type.dtype, operand, scalars));
    }
    if (constants && commutes(value->op))
        return simplified(s, ir_binary(s->b, value->op, value->args[1], value->args[0]));
    Value *simpler = apply_identity(s, value);
    return simpler ? simpler : before_broadcast(s, value);
}

/* A check may have fixed a size from data at 0. */
static bool has_no_elements(Shape shape) {
    return shape_count_max(shape) == 0;
}

static Value *simplify_reduce(Simplifier *s, Value *value) {
    Value *x = value->args[0];
    DType dtype = x->type.dtype;
    Fold fold = value->attr.fold;
    Dim terms = shape_count(shape_remove(x->type.shape, ~value->attr.axes));
    if (dim_max(terms) == 0)
        return constant(s, value->type, fold_identity(fold, dtype));
    if (dim_varies(terms))
        return NULL;
    int64_t count = dim_fixed(terms);
    if (count == 1)
        return x;
    if (x->op != OP_CONSTANT || fold == FOLD_PRODUCT)
        return NULL;
    Scalar factors[] = {x->attr.scalar, scalar_from_int(dtype, fold == FOLD_SUM ? count : 1)};
    return constant(s, value->type, op_evaluate(OP_MUL, dtype, dtype, factors));
}

static Value *simplify_concat(Value *value) {
    int kept = 0;
    for (int i = 0; i < value->arg_count; i++)
        if (!shape_is_empty(value->args[i]->type.shape))
            value->args[kept++] = value->args[i];
    value->arg_count = kept;
    return kept == 1 ? value->args[0] : NULL;
}

static Value *simplify_insert(Simplifier *s, Value *value) {
    Value *base = value->args[0], *part = value->args[1];
    View view = value_view(value);
    bool are_constants = base->op == OP_CONSTANT && part->op == OP_CONSTANT;
    if (has_no_elements(view.shape) ||
        (are_constants && base->attr.scalar.integer == part->attr.scalar.integer))
        return base;
    if (dim_equal(shape_count(view.shape), shape_count(base->type.shape)) &&
        view_is_contiguous(view))
        return viewed(s, part, view_whole(base->type.shape));
    return NULL;
}

/* A simpler value that has itself been simplified, or NULL. */
static Value *simpler_form(Simplifier *s, Value *value) {
    if (value->op != OP_CONSTANT && has_no_elements(value->type.shape))
        return constant(s, value->type, (Scalar){0});
    if (op_info(value->op)->is_elementwise)
        return simplify_elementwise(s, value);
    Value *x = value->arg_count ? value->args[0] : value;
    switch (value->op) {
    case OP_VIEW: return simplify_view(s, value);
    case OP_INSERT: return simplify_insert(s, value);
    case OP_CONCAT: return simplify_concat(value);
    case OP_CHECK: return before_broadcast(s, value);
    case OP_REDUCE: return simplify_reduce(s, value);
    case OP_MERGE: return x == value->args[1] ? x : NULL;
    case OP_COPY: return x->op == OP_CONSTANT ? constant(s, x->type, x->attr.scalar) : NULL;
    case OP_SCATTER: return has_no_elements(value->args[1]->type.shape) ? x : NULL;
    case OP_SCAN: return dim_equal(x->type.shape.dims[value->attr.axis], 1) ? x : NULL;
    case OP_IOTA:
    case OP_ARGSORT:
        return dim_equal(x->type.shape.dims[value->attr.axis], 1)
                   ? constant(s, value->type, (Scalar){0})
                   : NULL;
    case OP_MATMUL:
        return has_no_elements(x->type.shape) ? constant(s, value->type, (Scalar){0}) : NULL;
    default: return NULL;
    }
}

static Value *simplified(Simplifier *s, Value *value) {
    Value *simpler = simpler_form(s, value);
    if (simpler)
        return simpler;
    /* The key has one order of operands. The value keeps its own, as equal kernels then match. */
    bool swaps = commutes(value->op) && value->args[0]->id > value->args[1]->id;
    Value ordered = *value;
    Value *swapped[] = {swaps ? value->args[1] : NULL, swaps ? value->args[0] : NULL};
    ordered.args = swaps ? swapped : value->args;
    write_value_key(&s->key, &ordered);
    void **known = table_slot(&s->known, s->key.data, s->key.length);
    return *known = *known ? *known : value;
}

static Value *simplify_value(Builder *b, Value *value, void *state) {
    Simplifier *s = state;
    s->b = b;
    if (!value_is_sink(value))
        return simplified(s, value);
    const Value *x = value->args[0];
    if (value->op == OP_ASSERT)
        return value_is_constant(x, 1) ? NULL : simplified(s, value);
    bool stores_its_load =
        value->op == OP_STORE && x->op == OP_LOAD && x->attr.global == value->attr.global;
    return stores_its_load ? NULL : value;
}

void simplify_function(Function *function) {
    Simplifier s = {.known.arena = &s.arena, .part_starts.arena = &s.arena, .key.arena = &s.arena};
    rewrite_function(function, simplify_value, &s);
    remove_dead_values(function);
    arena_free(&s.arena);
}

void simplify(Program *program) {
    VEC_EACH (function, program->functions)
        simplify_function(*function);
}
