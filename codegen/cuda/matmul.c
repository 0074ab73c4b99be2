/*
 * A matmul whose operands are no plain matrices, such as a convolution's overlapping windows.
 * `multiply_tile` of matmul.cuh does the work; this picks its tile, and tells it where things lie.
 */
#include "codegen/cuda/matmul.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "codegen/cuda/epilogue.h"
#include "codegen/cuda/loop.h"

enum { THREADS = 128, SMALLEST_SIDE = 32, STAGES = 3, STEP_BYTES = 64, PADDING = 8 };
/* The sums of a tile fill half of each thread's registers, or a quarter without tensor cores. */
enum { LARGEST_TILE = 128 * 128, LARGEST_EXACT_TILE = 128 * 64, SMALL_TILE = 64 * 64 };
/* With fewer tiles than this, smaller ones keep more of a large GPU busy. */
enum { ENOUGH_TILES = 256 };
enum { EPILOGUE_UNROLL = 4 };

typedef struct {
    Source *source;
    const Kernel *kernel;
    bool has_int_indices;
    const char *index_type;
} Matmul;

static Dim role_count(const Kernel *kernel, AxisRole role) {
    return kernel_points(kernel, kernel_axes_of(kernel, role));
}

/* At the usual sizes, for which the tile is chosen. */
static int64_t role_points(const Kernel *kernel, AxisRole role) {
    return kernel_points_hint(kernel, kernel_axes_of(kernel, role));
}

static const char *role_text(const Matmul *p, AxisRole role) {
    return source_dim(p->source, role_count(p->kernel, role));
}

/* -1 if no axis has the role. */
static int fastest_axis(const Kernel *kernel, AxisRole role) {
    AxisSet axes = kernel_axes_of(kernel, role);
    return axes ? 31 - __builtin_clz(axes) : -1;
}

static int64_t step_along(const Kernel *kernel, const Access *access, AxisRole role) {
    int axis = fastest_axis(kernel, role);
    return axis >= 0 && dim_hint(access->index.strides[axis])
               ? llabs(dim_hint(access->index.strides[axis]))
               : INT64_MAX;
}

static DType dtype_at(const Kernel *kernel, const Access *access) {
    return kernel->params.items[access->param].dtype;
}

/* How many neighbours along the role's fastest axis can move at once: 16 bytes of them, or one. */
static int width_along(const Kernel *kernel, const Access *access, AxisRole role) {
    int axis = fastest_axis(kernel, role);
    int width = VECTOR_BYTES / dtype_bytes(dtype_at(kernel, access));
    return axis >= 0 && access_is_vectorized_along(kernel, access, axis, width) ? width : 1;
}

static bool has_dense_terms(const Kernel *kernel, const Access *access, AxisRole role) {
    return step_along(kernel, access, AXIS_INNER) <= step_along(kernel, access, role);
}

static const char *operand_type(const Matmul *p, const Access *access, AxisRole role, int lines) {
    return source_format(p->source, "Operand<%s, %d, %s>", source_type(dtype_at(p->kernel, access)),
                         lines, has_dense_terms(p->kernel, access, role) ? "true" : "false");
}

/* The size of the Operand above. */
static int operand_bytes(const Kernel *kernel, const Access *access, AxisRole role, int lines) {
    return has_dense_terms(kernel, access, role) ? lines * (STEP_BYTES + VECTOR_BYTES)
                                                 : (lines + PADDING) * STEP_BYTES;
}

static const char *const role_names[] = {
    [AXIS_OUTER] = "batch", [AXIS_ROW] = "m", [AXIS_COLUMN] = "n", [AXIS_INNER] = "k"};

/* The terms, such as " + m / 32 * 2176", that the axes of a role add to the access's index. */
static const char *offset_terms(const Matmul *p, const Access *access, AxisRole role) {
    const Kernel *kernel = p->kernel;
    AxisSet axes = kernel_axes_of(kernel, role);
    Text sum = {.arena = p->source->ctx->arena};
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        Dim stride = access->index.strides[axis];
        if (!(axes & AXIS(axis)) || dim_equal(stride, 0))
            continue;
        text_printf(&sum, " %c %s", dim_hint(stride) < 0 ? '-' : '+',
                    source_position(p->source, kernel, axes, axis, role_names[role]));
        if (!dim_equal(dim_abs(stride), 1))
            text_printf(&sum, " * %s", source_dim(p->source, dim_abs(stride)));
    }
    return text_string(&sum);
}

/* The function from a position on the axes of a role to its part of the access's index. */
static const char *offset_function(const Matmul *p, const Access *access, AxisRole role) {
    /* Unsigned positions divide faster. A negative offset wraps around, and back in the cast. */
    return source_format(p->source, "[=](%s %s) { return %s(0%s); }",
                         p->has_int_indices ? "unsigned" : "u64", role_names[role], p->index_type,
                         offset_terms(p, access, role));
}

/* Whether the terms of each step lie as those of the first: no step wraps around an axis midway. */
static bool steps_are_alike(const Kernel *kernel, const Access *access) {
    int64_t terms = STEP_BYTES / dtype_bytes(dtype_at(kernel, access));
    for (int axis = kernel->axis_count - 1; axis > 0 && kernel->axes[axis - 1].role == AXIS_INNER;
         axis--) {
        Dim extent = kernel->axes[axis].extent;
        if (dim_alignment(extent, terms) == terms)
            break;
        if (dim_varies(extent) || terms % dim_fixed(extent))
            return false;
        terms /= dim_fixed(extent);
    }
    return true;
}

static const char *fetch_kind(const Kernel *kernel, const Access *access, AxisRole role) {
    if (width_along(kernel, access, has_dense_terms(kernel, access, role) ? AXIS_INNER : role) == 1)
        return "ONE_BY_ONE";
    View view = affine_view(kernel, &access->index);
    view.shape = shape_reduced(view.shape, ~affine_axes(&access->index));
    return view_is_injective(view) ? "VECTORIZED" : "VECTORIZED_AND_CACHED";
}

/* Declares the type of an operand's tile, `A` or `B`, and the function that fetches it. */
static void write_fetcher(const Matmul *p, const Access *access, AxisRole role, int lines) {
    const Kernel *kernel = p->kernel;
    Source *s = p->source;
    const char *type = role == AXIS_ROW ? "A" : "B";
    source_put(s, "typedef %s %s;", operand_type(p, access, role, lines), type);
    source_put(s, "const auto fetch_%s = fetcher<%s, %s, %s, %s>(", role == AXIS_ROW ? "a" : "b",
               type, fetch_kind(kernel, access, role),
               steps_are_alike(kernel, access) ? "true" : "false", p->index_type);
    source_put(s, "    %s + %s%s, first_%s, %s, %s,", source_param(s, kernel, access->param),
               source_dim(s, access->index.offset), offset_terms(p, access, AXIS_OUTER),
               role_names[role], role_text(p, role), role_text(p, AXIS_INNER));
    source_put(s, "    %s,", offset_function(p, access, role));
    source_put(s, "    %s);", offset_function(p, access, AXIS_INNER));
}

static int side_for(int64_t points, int most) {
    int side = SMALLEST_SIDE;
    while (side < points && side < most)
        side *= 2;
    return side;
}

typedef struct {
    int rows, columns;
    int64_t down, across; /* how many there are, at the usual sizes */
} Tile;

static Tile tile_of_area(const Kernel *kernel, int area) {
    int64_t rows = role_points(kernel, AXIS_ROW), columns = role_points(kernel, AXIS_COLUMN);
    Tile tile = {.columns = side_for(columns, area == LARGEST_TILE ? 128 : 64)};
    tile.rows = side_for(rows, area / MAX(tile.columns, 64));
    tile.down = ceil_div(rows, tile.rows);
    tile.across = ceil_div(columns, tile.columns);
    return tile;
}

/* Larger tiles fetch less, but may be too few, or hang far over the result's edge. */
static Tile choose_tile(const Kernel *kernel, bool is_exact) {
    double results =
        (double)role_points(kernel, AXIS_ROW) * (double)role_points(kernel, AXIS_COLUMN);
    for (int area = is_exact ? LARGEST_EXACT_TILE : LARGEST_TILE;; area /= 2) {
        Tile tile = tile_of_area(kernel, area);
        int64_t count = tile.down * tile.across;
        bool is_wasteful = (double)count * tile.rows * tile.columns > 1.25 * results;
        if (area == SMALL_TILE ||
            (count * role_points(kernel, AXIS_OUTER) >= ENOUGH_TILES && !is_wasteful))
            return tile;
    }
}

/* A piece is as high as its tile. One warp must span the tile's width, to join its sums. */
static Tile tile_for_piece(const Kernel *kernel, bool is_exact, int width) {
    int64_t columns = role_points(kernel, AXIS_COLUMN);
    int area = is_exact ? LARGEST_EXACT_TILE : LARGEST_TILE;
    Tile tile = {.rows = side_for(role_points(kernel, AXIS_ROW), area / 64), .down = 1};
    tile.columns = side_for(columns, MIN(MIN(area / tile.rows, 128), WARP_THREADS * width));
    tile.across = ceil_div(columns, tile.columns);
    return tile;
}

/* The same matmul as a batch, with one member for each piece. */
static const Kernel *batch_of_pieces(Arena *arena, const Kernel *kernel) {
    Kernel *batch = arena_copy(arena, kernel, sizeof *kernel);
    for (int axis = 0; axis < batch->axis_count; axis++) {
        AxisRole *role = &batch->axes[axis].role;
        *role = *role == AXIS_ROW ? AXIS_OUTER : *role == AXIS_PIECE ? AXIS_ROW : *role;
    }
    return batch;
}

static KernelWriter epilogue_writer(const Matmul *p, const Kernel *loop) {
    Arena *arena = p->source->ctx->arena;
    AxisSet outer = kernel_axes_of(loop, AXIS_OUTER);
    Mapping mapping = {
        .kernel = loop,
        .outer = outer,
        .inner = kernel_axes_of(loop, AXIS_INNER),
        .piece_rows = 1,
        .width = 1,
        .vector_axis = kernel_axes_of(p->kernel, AXIS_COLUMN) ? __builtin_popcount(outer) - 1 : -1,
        .has_int_indices = p->has_int_indices};
    if (mapping.vector_axis >= 0)
        mapping.width = MIN(widest_vector(loop, mapping.vector_axis),
                            VECTOR_BYTES / dtype_bytes(kernel_matmul(loop)->dtype));
    return (KernelWriter){.source = p->source,
                          .kernel = loop,
                          .mapping = mapping,
                          .plan.is_kept = NEW_ARRAY(arena, bool, loop->exprs.count)};
}

static void write_epilogue(const Matmul *p, const KernelWriter *w, Tile tile) {
    Source *s = p->source;
    bool *all = NEW_ARRAY(s->ctx->arena, bool, w->kernel->exprs.count);
    memset(all, true, (size_t)w->kernel->exprs.count);
    source_put(s, "const auto finish = [=](%s m, %s n, const Vector<%s, %d> sums) {", p->index_type,
               p->index_type, source_type(kernel_matmul(w->kernel)->dtype), w->mapping.width);
    source_put(s, "const %s row = (batch * %s + m) * %s + n;", p->index_type,
               role_text(p, AXIS_ROW), role_text(p, AXIS_COLUMN));
    write_positions(w, w->mapping.outer);
    write_point(w, all, 0);
    s->depth--;
    source_put(s, "};");
    source_put(s, "finish_tile<%d, %d, %d, %s>(tile_sums, first_m, first_n, %s, %s, finish);",
               tile.rows, tile.columns, w->mapping.width, p->index_type, role_text(p, AXIS_ROW),
               role_text(p, AXIS_COLUMN));
}

/* An epilogue that reduces its piece is a loop down the tile's columns, each of which is a `row`.
 */
static void write_reducing_epilogue(const Matmul *p, KernelWriter *w, Tile tile) {
    Source *s = p->source;
    Mapping *m = &w->mapping;
    int vectors = tile.columns / m->width;
    int64_t columns = role_points(p->kernel, AXIS_COLUMN);
    m->team = TEAM_SPACED;
    m->grid.threads = THREADS;
    m->lanes = THREADS / vectors;
    m->column_count = role_count(p->kernel, AXIS_ROW);
    m->unroll = EPILOGUE_UNROLL;
    w->plan = plan_passes(s->ctx->arena, w->kernel, m);
    source_put(s, "const int across = threadIdx.x %% %d * %d, lane = threadIdx.x / %d;", vectors,
               m->width, vectors);
    source_put(s, "const %s row = batch * %" PRId64 " + first_n + across;", p->index_type, columns);
    if (columns % tile.columns) {
        source_put(s, "const bool live = first_n + across < %" PRId64 ";", columns);
        w->guard = "live";
    }
    source_put(s,
               "const auto sums_at = [=](int m) { return *(const Vector<%s, %d> "
               "*)&tile_sums[m][across]; };",
               source_type(kernel_matmul(w->kernel)->dtype), m->width);
    write_row(w);
}

Grid write_matmul_kernel(Source *s, const Kernel *kernel, Precision precision) {
    const Kernel *loop = epilogue_of(s->ctx->arena, kernel);
    bool has_pieces = kernel_axes_of(kernel, AXIS_PIECE);
    kernel = has_pieces ? batch_of_pieces(s->ctx->arena, kernel) : kernel;
    const Expr *matmul = kernel_matmul(kernel);
    const Access *a = &kernel->exprs.items[matmul->args[0]].access;
    const Access *b = &kernel->exprs.items[matmul->args[1]].access;
    if (matmul->dtype == DT_F64 || !kernel_axes_of(kernel, AXIS_INNER))
        internal_error(s->ctx, "%s has strides that cuBLAS cannot take", kernel->name);
    Dim results = kernel_points(kernel, ~kernel_axes_of(kernel, AXIS_INNER));
    bool has_int_indices =
        indices_fit_int(kernel) &&
        MAX(dim_max(results), dim_max(role_count(kernel, AXIS_INNER))) <= INT32_MAX / 2;
    bool is_exact = dtype_at(kernel, a) == DT_F32 && precision != PRECISION_TF32;
    Matmul p = {s, kernel, has_int_indices, has_int_indices ? "int" : "i64"};
    KernelWriter epilogue = epilogue_writer(&p, loop);
    Tile tile = has_pieces ? tile_for_piece(kernel, is_exact, epilogue.mapping.width)
                           : choose_tile(kernel, is_exact);
    Dim across = dim_ceil_div(role_count(kernel, AXIS_COLUMN), tile.columns);
    Dim tiles = dim_mul(dim_ceil_div(role_count(kernel, AXIS_ROW), tile.rows), across);
    int shared_bytes = MAX(STAGES * (operand_bytes(kernel, a, AXIS_ROW, tile.rows) +
                                     operand_bytes(kernel, b, AXIS_COLUMN, tile.columns)),
                           tile.rows * (tile.columns + PADDING) * dtype_bytes(matmul->dtype));

    source_put(s, "// Batches %s of rows %s by columns %s, summed over %s.",
               source_extents(s, kernel, AXIS_OUTER), source_extents(s, kernel, AXIS_ROW),
               source_extents(s, kernel, AXIS_COLUMN), source_extents(s, kernel, AXIS_INNER));
    source_put(s, "// A block for each tile of %d x %d%s.", tile.rows, tile.columns,
               is_exact ? "" : ", on tensor cores");
    source_open_kernel(s, kernel, THREADS);
    source_put(s, "const %s batch = blockIdx.x / %s, tile = blockIdx.x %% %s;", p.index_type,
               source_dim(s, tiles), source_dim(s, tiles));
    source_put(s, "const %s first_m = tile / %s * %d, first_n = tile %% %s * %d;", p.index_type,
               source_dim(s, across), tile.rows, source_dim(s, across), tile.columns);
    write_fetcher(&p, a, AXIS_ROW, tile.rows);
    write_fetcher(&p, b, AXIS_COLUMN, tile.columns);
    source_put(s,
               "const auto tile_sums = multiply_tile<A, B, %s, %s, %d, %s>(%s, fetch_a, fetch_b);",
               is_exact ? "true" : "false", source_type(matmul->dtype), shared_bytes, p.index_type,
               role_text(&p, AXIS_INNER));
    if (has_pieces)
        write_reducing_epilogue(&p, &epilogue, tile);
    else
        write_epilogue(&p, &epilogue, tile);
    source_close(s);
    return (Grid){.blocks = dim_mul(role_count(kernel, AXIS_OUTER), tiles),
                  .threads = THREADS,
                  .shared_bytes = shared_bytes};
}
