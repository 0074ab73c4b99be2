/* Chooses the tiles of an attention kernel, and instantiates its template from attention.cuh. */
#include "codegen/cuda/attention.h"

#include <float.h>
#include <inttypes.h>

enum {
    MOST_WARPS = 4,
    MOST_SHARED_BYTES = 99 << 10, /* what a block can have on every GPU from sm_80 on */
    ROW_PADDING_BYTES = 16,
};

typedef struct {
    int warps, warp_rows;
    int step; /* the rows of the other sequence that a block takes at a time */
    int shared_bytes;
    Dim blocks;
} Tiling;

/* Masks and dropout need registers for their addresses and hashes. */
static bool has_work_for_each_score(const AttentionKernel *kernel) {
    return kernel->roles[ATTENTION_MASK].param >= 0 || kernel->roles[ATTENTION_NOISE].param >= 0;
}

/*
 * With 32 rows, a warp uses each operand that it loads twice. Its sums then fill its registers, so
 * the heads must be small.
 */
static int choose_warp_rows(const AttentionKernel *kernel, Shape own, DType dtype, bool varies) {
    int most = 2 * ATTENTION_STRIP_ROWS;
    bool has_room =
        dim_fixed(own.dims[3]) <= 64 && dtype == DT_BF16 && !has_work_for_each_score(kernel);
    /* The keys' gradient has not one to spare for lengths and strides that vary. */
    has_room &= !(kernel->part == ATTENTION_KEY_GRAD && varies);
    return has_room && dim_hint(own.dims[2]) >= MOST_WARPS * most ? most : ATTENTION_STRIP_ROWS;
}

/*
 * A block keeps its own rows, of one or two operands, and two steps of the two others. The queries'
 * gradient begins with its rows of the output in the steps' place.
 */
static Tiling choose_tiling(const AttentionKernel *kernel, DType dtype, bool varies) {
    bool owns_keys = kernel->part == ATTENTION_KEY_GRAD,
         is_forward = kernel->part == ATTENTION_FORWARD;
    Shape own = kernel->roles[owns_keys ? ATTENTION_KEYS : ATTENTION_QUERIES].view.shape;
    Shape other = kernel->roles[owns_keys ? ATTENTION_QUERIES : ATTENTION_KEYS].view.shape;
    int width = (int)round_up(dim_fixed(own.dims[3]), 16);
    int row_bytes = width * dtype_bytes(dtype) + ROW_PADDING_BYTES;
    Tiling tiling = {.warp_rows = choose_warp_rows(kernel, own, dtype, varies)};
    tiling.warps = (int)MIN(ceil_div(MAX(dim_max(own.dims[2]), 1), tiling.warp_rows), MOST_WARPS);
    int rows = tiling.warps * tiling.warp_rows;
    tiling.blocks = dim_mul(dim_mul(own.dims[0], own.dims[1]), dim_ceil_div(own.dims[2], rows));
    /* The gradients hold two tiles of scores beside their sums, in 255 registers. */
    tiling.step = is_forward ? 64 : width <= 64 ? 32 : 16;
    for (;; tiling.step /= 2) {
        tiling.shared_bytes =
            ((is_forward ? 1 : 2) * rows + MAX(4 * tiling.step, rows)) * row_bytes;
        bool fits =
            tiling.shared_bytes <= MOST_SHARED_BYTES && tiling.step < 2 * dim_max(other.dims[2]);
        if (fits || tiling.step == ATTENTION_STRIP_ROWS)
            return tiling;
    }
}

/* A float mask is added to scaled scores, and only a positive scale keeps their order. */
static bool scales_first(const Kernel *kernel) {
    int mask = kernel->attention->roles[ATTENTION_MASK].param;
    return !((float)kernel->attention->attention.scale >= FLT_MIN) ||
           (mask >= 0 && kernel->params.items[mask].dtype != DT_BOOL);
}

static const char *operand_text(Source *s, const Kernel *kernel, AttentionRole role) {
    int param = kernel->attention->roles[role].param;
    if (param < 0)
        return "nullptr";
    const View *view = &kernel->attention->roles[role].view;
    const char *text =
        source_format(s, "%s + %s", source_param(s, kernel, param), source_dim(s, view->offset));
    if (role == ATTENTION_NOISE)
        return text;
    for (int axis = 0; axis < view->shape.rank; axis++)
        text = source_format(s, "%s, %s", text, source_dim(s, view->strides[axis]));
    return source_format(s, "strided(%s)", text);
}

Grid write_attention_kernel(Source *s, const Kernel *kernel) {
    const AttentionKernel *attention = kernel->attention;
    Shape queries = attention->roles[ATTENTION_QUERIES].view.shape;
    Shape keys = attention->roles[ATTENTION_KEYS].view.shape;
    DType dtype = kernel->params.items[attention->roles[ATTENTION_QUERIES].param].dtype;
    Tiling tiling = choose_tiling(attention, dtype, kernel_varies(kernel));

    source_put(s, "// Queries %s and keys %s.", shape_text(s->ctx->arena, queries),
               shape_text(s->ctx->arena, keys));
    source_open_kernel(s, kernel, tiling.warps * WARP_THREADS);
    source_put(s, "typedef Attention<%s, %" PRId64 ", %" PRId64 ", %" PRId64 ", %d, %d, %d, %s> A;",
               source_type(dtype), dim_fixed(queries.dims[1]), dim_fixed(keys.dims[1]),
               dim_fixed(queries.dims[3]), tiling.warps, tiling.warp_rows, tiling.step,
               attention->attention.is_causal ? "true" : "false");
    source_put(s, "%s<A>(Lengths{%s, %s},", attention_part_name(attention->part),
               source_dim(s, queries.dims[2]), source_dim(s, keys.dims[2]));
    source_put(s, "    Softmax<%s>{float(%a)}, %a,", scales_first(kernel) ? "true" : "false",
               attention->attention.scale, attention->attention.dropout);
    for (AttentionRole role = 0; role < ATTENTION_ROLES; role++)
        if (role <= ATTENTION_NOISE || attention->roles[role].param >= 0)
            source_put(s, "    %s%s", operand_text(s, kernel, role),
                       role < ATTENTION_SECOND_RESULT ? "," : ");");
    source_close(s);
    return (Grid){tiling.blocks, tiling.warps * WARP_THREADS, tiling.shared_bytes};
}
