/*
 * Evaluates a mask that is made of positions and constants, for all rows and columns at once:
 *
 *   iota(columns) - iota(rows)     the line  column - row
 *   0 < that                       triangles: false on and below the diagonal, true above
 *   select(that, -inf, 0)          triangles: 0 and -inf, which is the causal mask
 */
#include "passes/attention/attention.h"

enum { MOST_VISITS = 64 };

typedef struct {
    enum { UNKNOWN, TRIANGLES, LINE } kind;
    Triangles triangles;
    int64_t start, by_row, by_column; /* of a line */
} Pattern;

static bool is_wide_integer(DType dtype) {
    return dtype == DT_I32 || dtype == DT_I64;
}

/* Its numbers are so small that no step overflows. */
static Pattern line(int64_t start, int64_t by_row, int64_t by_column) {
    bool is_small =
        -64 <= start && start <= 64 && -1 <= MIN(by_row, by_column) && MAX(by_row, by_column) <= 1;
    return (Pattern){is_small ? LINE : UNKNOWN, .start = start, by_row, by_column};
}

static Pattern as_line(Pattern pattern, DType dtype) {
    Triangles sides = pattern.triangles;
    if (pattern.kind == TRIANGLES && is_wide_integer(dtype) &&
        sides.below.integer == sides.above.integer)
        return line(sides.below.integer, 0, 0);
    return pattern;
}

static Pattern of_iota(const Value *iota, View view) {
    View positions = {.shape = iota->type.shape};
    positions.strides[iota->attr.axis] = DIM(1);
    if (!view_compose(positions, view, &view) || dim_varies(view.offset))
        return (Pattern){0};
    int rank = view.shape.rank;
    for (int axis = 0; axis < rank; axis++)
        if (dim_varies(view.strides[axis]) ||
            (axis < rank - 2 && !dim_equal(view.strides[axis], 0)))
            return (Pattern){0};
    return line(dim_fixed(view.offset), dim_fixed(view.strides[rank - 2]),
                dim_fixed(view.strides[rank - 1]));
}

/* `0 < difference`, if that cuts just above the diagonal. */
static Pattern is_positive(Pattern difference) {
    bool is_above = difference.by_column == 1;
    if (difference.kind != LINE || difference.by_column == 0 ||
        difference.by_row != -difference.by_column || difference.start != !is_above)
        return (Pattern){0};
    return (Pattern){TRIANGLES, .triangles = {{.integer = !is_above}, {.integer = is_above}}};
}

static Pattern of_lines(Op op, Pattern x, Pattern y) {
    if (x.kind != LINE || y.kind != LINE)
        return (Pattern){0};
    if (op == OP_ADD)
        return line(x.start + y.start, x.by_row + y.by_row, x.by_column + y.by_column);
    if (op == OP_SUB)
        return line(x.start - y.start, x.by_row - y.by_row, x.by_column - y.by_column);
    if (op == OP_LT || op == OP_LE)
        return is_positive(
            of_lines(OP_SUB, line(y.start + (op == OP_LE), y.by_row, y.by_column), x));
    return (Pattern){0};
}

static Pattern of_elementwise(const Value *value, const Pattern *args) {
    DType operand = value->args[value->arg_count - 1]->type.dtype;
    Scalar below[3] = {0}, above[3] = {0};
    bool are_triangles = true;
    for (int i = 0; i < value->arg_count; i++) {
        are_triangles &= args[i].kind == TRIANGLES;
        below[i] = args[i].triangles.below;
        above[i] = args[i].triangles.above;
    }
    if (are_triangles)
        return (Pattern){TRIANGLES,
                         .triangles = {op_evaluate(value->op, value->type.dtype, operand, below),
                                       op_evaluate(value->op, value->type.dtype, operand, above)}};
    if (value->op == OP_CAST && is_wide_integer(value->type.dtype))
        return args[0];
    if (value->arg_count != 2)
        return (Pattern){0};
    return of_lines(value->op, as_line(args[0], operand), as_line(args[1], operand));
}

/* Of the elements that `view` takes from the value. */
static Pattern pattern_of(const Value *value, View view, int *visits) {
    if (++*visits > MOST_VISITS)
        return (Pattern){0};
    if (value->op == OP_CONSTANT)
        return (Pattern){TRIANGLES, .triangles = {value->attr.scalar, value->attr.scalar}};
    if (value->op == OP_IOTA)
        return of_iota(value, view);
    if (value->op == OP_DETACH ||
        (value->op == OP_VIEW && view_compose(value_view(value), view, &view)))
        return pattern_of(value->args[0], view, visits);
    if (!op_info(value->op)->is_elementwise)
        return (Pattern){0};
    Pattern args[3] = {0};
    for (int i = 0; i < value->arg_count; i++)
        args[i] = pattern_of(value->args[i], view, visits);
    return of_elementwise(value, args);
}

bool find_triangles(const Value *value, Triangles *triangles) {
    int visits = 0;
    Pattern pattern = pattern_of(value, view_whole(value->type.shape), &visits);
    *triangles = pattern.triangles;
    return pattern.kind == TRIANGLES;
}
