/*
 * A product whose operands are no plain matrices, such as a convolution's overlapping windows.
 * `multiply_tile` of the prelude does the work; this picks its tile, and tells it where things lie.
 */
#include "codegen/cuda/product.h"

#include <inttypes.h>
#include <stdlib.h>

#include "codegen/cuda/mapping.h"

enum { THREADS = 128, SMALLEST_SIDE = 32, MOST_TILE_ROWS = 128, MOST_TILE_COLUMNS = 64 };
/* With fewer tiles than this, smaller ones keep more of a large GPU busy. */
enum { ENOUGH_TILES = 256 };

typedef struct {
    Source *source;
    const Kernel *kernel;
    const char *index_type;
} Product;

static int64_t role_points(const Kernel *kernel, AxisRole role) {
    return kernel_points(kernel, kernel_axes_of(kernel, role));
}

/* -1 if no axis has the role. */
static int fastest_axis(const Kernel *kernel, AxisRole role) {
    AxisSet axes = kernel_axes_of(kernel, role);
    return axes ? 31 - __builtin_clz(axes) : -1;
}

static int64_t step_along(const Kernel *kernel, const Access *access, AxisRole role) {
    int axis = fastest_axis(kernel, role);
    return axis >= 0 && access->index.strides[axis] ? llabs(access->index.strides[axis])
                                                    : INT64_MAX;
}

static DType dtype_at(const Kernel *kernel, const Access *access) {
    return kernel->params.items[access->param].dtype;
}

/* How many neighbours along the role's fastest axis can move at once: 16 bytes of them, or one. */
static int width_along(const Kernel *kernel, const Access *access, AxisRole role) {
    int axis = fastest_axis(kernel, role);
    int width = PACK_BYTES / dtype_bytes(dtype_at(kernel, access));
    return axis >= 0 && access_is_packed_along(kernel, access, axis, width) ? width : 1;
}

static const char *operand_type(const Product *p, const Access *access, AxisRole role, int lines) {
    const Kernel *kernel = p->kernel;
    bool terms_are_dense =
        step_along(kernel, access, AXIS_INNER) <= step_along(kernel, access, role);
    bool is_packed = width_along(kernel, access, terms_are_dense ? AXIS_INNER : role) > 1;
    return source_format(p->source, "Operand<%s, %d, %s, %s>",
                         source_type(dtype_at(kernel, access)), lines,
                         terms_are_dense ? "true" : "false", is_packed ? "true" : "false");
}

static const char *const role_names[] = {
    [AXIS_OUTER] = "batch", [AXIS_ROW] = "m", [AXIS_COLUMN] = "n", [AXIS_INNER] = "k"};

/* The function from two positions to the address of their element. */
static const char *finder(const Product *p, const Access *access, AxisRole first, AxisRole second) {
    const Kernel *kernel = p->kernel;
    Source *s = p->source;
    Text sum = {.arena = s->ctx->arena};
    text_append(&sum, source_param(s, kernel, access->param));
    if (access->index.offset)
        text_printf(&sum, " + %" PRId64, access->index.offset);
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        int64_t stride = access->index.strides[axis];
        AxisRole role = kernel->axes[axis].role;
        if (!stride)
            continue;
        text_printf(
            &sum, " %c %s", stride < 0 ? '-' : '+',
            source_position(s, kernel, kernel_axes_of(kernel, role), axis, role_names[role]));
        if (llabs(stride) != 1)
            text_printf(&sum, " * %lld", llabs(stride));
    }
    return source_format(s, "[=](%s %s, %s %s) { return %s; }", p->index_type, role_names[first],
                         p->index_type, role_names[second], sum.data);
}

static int side_for(int64_t points, int most) {
    int side = SMALLEST_SIDE;
    while (side < points && side < most)
        side *= 2;
    return side;
}

Grid write_product_kernel(Source *s, const Kernel *kernel) {
    const Expr *product = kernel_product(kernel);
    const Access *a = &kernel->exprs.items[product->args[0]].access;
    const Access *b = &kernel->exprs.items[product->args[1]].access;
    const Access *result = &kernel->stores.items[0].access;
    int64_t batch = role_points(kernel, AXIS_OUTER), terms = role_points(kernel, AXIS_INNER);
    int64_t rows = role_points(kernel, AXIS_ROW), columns = role_points(kernel, AXIS_COLUMN);
    bool is_narrow = indices_fit_int(kernel) && MAX(rows, MAX(columns, terms)) <= INT32_MAX / 2;
    Product p = {s, kernel, is_narrow ? "int" : "i64"};

    int tile_columns = side_for(columns, MOST_TILE_COLUMNS);
    int64_t across = ceil_div(columns, tile_columns);
    bool is_large = batch * across * ceil_div(rows, MOST_TILE_ROWS) >= ENOUGH_TILES;
    int tile_rows = side_for(rows, is_large ? MOST_TILE_ROWS : MOST_TILE_ROWS / 2);
    int64_t down = ceil_div(rows, tile_rows);

    source_put(s, "// Batches %s of rows %s by columns %s, summed over %s.",
               source_extents(s, kernel, AXIS_OUTER), source_extents(s, kernel, AXIS_ROW),
               source_extents(s, kernel, AXIS_COLUMN), source_extents(s, kernel, AXIS_INNER));
    source_put(s, "// A block for each tile of %d x %d, on tensor cores.", tile_rows, tile_columns);
    source_open_kernel(s, kernel, THREADS);
    source_put(s, "const %s batch = blockIdx.x / %" PRId64 ", tile = blockIdx.x %% %" PRId64 ";",
               p.index_type, down * across, down * across);
    source_put(s, "multiply_tile<%s, %s, %s, %d, %s>(", operand_type(&p, a, AXIS_ROW, tile_rows),
               operand_type(&p, b, AXIS_COLUMN, tile_columns), source_type(product->dtype),
               width_along(kernel, result, AXIS_COLUMN), p.index_type);
    source_put(s,
               "    tile / %" PRId64 " * %d, tile %% %" PRId64 " * %d, %" PRId64 ", %" PRId64
               ", %" PRId64 ",",
               across, tile_rows, across, tile_columns, rows, columns, terms);
    source_put(s, "    %s,", finder(&p, a, AXIS_ROW, AXIS_INNER));
    source_put(s, "    %s,", finder(&p, b, AXIS_COLUMN, AXIS_INNER));
    source_put(s, "    %s);", finder(&p, result, AXIS_ROW, AXIS_COLUMN));
    source_close(s);
    return (Grid){.blocks = batch * down * across, .threads = THREADS};
}
