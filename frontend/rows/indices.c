#include "frontend/rows/indices.h"

/* Small enough that no sum or product of two overflows. */
#define LARGEST_BOUND ((int64_t)INT32_MAX)

static RowIndex bounded(int64_t factor, int64_t low, int64_t high) {
    bool fits = factor >= 0 && factor <= LARGEST_BOUND && low >= -LARGEST_BOUND && low <= high &&
                high <= LARGEST_BOUND;
    return fits ? (RowIndex){true, factor, low, high, false} : (RowIndex){0};
}

const Value *wrapped_index(const Value *value) {
    if (value->op != OP_SELECT)
        return NULL;
    const Value *test = value->args[0], *sum = value->args[1], *index = value->args[2];
    bool wraps = test->op == OP_LT && test->args[0] == index &&
                 value_is_constant(test->args[1], 0) && sum->op == OP_ADD &&
                 sum->args[0] == index && sum->args[1]->op == OP_CONSTANT;
    return wraps ? index : NULL;
}

static RowIndex wrapped(const Value *value, const RowIndex *indices) {
    const Value *index = wrapped_index(value);
    if (!index || !indices[index->id].is_known)
        return (RowIndex){0};
    RowIndex x = indices[index->id], size = indices[value->args[1]->args[1]->id];
    if (x.low >= 0)
        return x;
    return size.is_known && !x.factor && x.low + size.low >= 0
               ? bounded(0, 0, MAX(x.high, size.low - 1))
               : (RowIndex){0};
}

static RowIndex checked(const Value *check, RowIndex x) {
    if (x.is_known && x.factor)
        return x;
    /* One that is out of range gives 0. */
    return bounded(0, MIN(dim_min(check->attr.range.low), 0),
                   MAX(dim_max(check->attr.range.high) - 1, 0));
}

static bool counts_rows(const Value *literal, int64_t rows) {
    bool counts = element_count(literal->type.shape) == rows;
    for (int64_t row = 0; counts && row < rows; row++)
        counts = scalar_read(DT_I64, literal->attr.data, row).integer == row;
    return counts;
}

static RowIndex places(const Value *value, const Layout *layouts, int64_t rows) {
    int64_t each = layouts[value->args[0]->id].most;
    RowIndex index = bounded(each, 0, each - 1);
    index.skips_blocks = each * rows != element_count(value->type.shape);
    return index;
}

static RowIndex divided(Op op, RowIndex x, RowIndex y) {
    if (!x.is_known || x.low < 0 || !y.is_known || y.factor || y.low != y.high || y.low < 1 ||
        x.factor % y.low)
        return (RowIndex){0};
    return op == OP_DIV ? bounded(x.factor / y.low, x.low / y.low, x.high / y.low)
                        : bounded(0, 0, y.low - 1);
}

RowIndex row_index(const Value *value, const Layout *layouts, const RowIndex *indices,
                   int64_t rows) {
    RowIndex unknown = {0};
    if (value->type.dtype != DT_I64)
        return unknown;
    RowIndex x = value->arg_count > 0 ? indices[value->args[0]->id] : unknown;
    RowIndex y = value->arg_count > 1 ? indices[value->args[1]->id] : unknown;
    if ((x.skips_blocks || y.skips_blocks) && op_info(value->op)->is_elementwise)
        return unknown;
    switch (value->op) {
    case OP_CONSTANT: return bounded(0, value->attr.scalar.integer, value->attr.scalar.integer);
    case OP_LITERAL: return counts_rows(value, rows) ? bounded(1, 0, 0) : unknown;
    case OP_DIV:
    case OP_REM: return divided(value->op, x, y);
    case OP_IOTA: {
        if (value->arg_count)
            return places(value, layouts, rows);
        int64_t count = extent(value->type.shape, value->attr.axis);
        return count == rows ? bounded(1, 0, 0) : bounded(0, 0, count - 1);
    }
    case OP_VIEW:
    case OP_PLACE: return x;
    case OP_CHECK: return checked(value, x);
    case OP_SELECT: return wrapped(value, indices);
    case OP_ADD:
        return x.is_known && y.is_known
                   ? bounded(x.factor + y.factor, x.low + y.low, x.high + y.high)
                   : unknown;
    case OP_MUL:
        return x.is_known && y.is_known && !y.factor && y.low == y.high && y.low >= 0
                   ? bounded(x.factor * y.low, x.low * y.low, x.high * y.low)
                   : unknown;
    default: return unknown;
    }
}

bool indexes_own_rows(const Value *value, const Layout *layouts, const RowIndex *indices,
                      int64_t rows) {
    if (value->op != OP_GATHER && value->op != OP_SCATTER)
        return false;
    const Value *source = value->args[0], *index = value->args[1];
    RowIndex at = indices[index->id];
    int64_t length = extent(source->type.shape, value->attr.axis);
    if (!at.is_known || at.low < 0 || at.high >= at.factor ||
        (at.skips_blocks ? length % (at.factor * rows) != 0 : length != at.factor * rows))
        return false;
    int64_t stride = row_stride(source->type.shape, (RowAxis){value->attr.axis, at.factor});
    Layout update = layouts[value->args[value->arg_count - 1]->id];
    return has_rows(common_layout(layouts[source->id], layout_with_stride(stride))) &&
           has_rows(common_layout(layouts[index->id], update));
}
