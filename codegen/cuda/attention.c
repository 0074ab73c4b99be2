/* Chooses the tiles of an attention kernel, and instantiates its template from attention.cuh. */
#include "codegen/cuda/attention.h"

#include <inttypes.h>

enum {
    MOST_WARPS = 4,
    MOST_SHARED_BYTES = 99 << 10, /* what a block can have on every GPU from sm_80 on */
    ROW_PADDING_BYTES = 16,
};

typedef struct {
    int warps;
    int step; /* the rows of the other sequence that a block takes at a time */
    int shared_bytes;
    int64_t blocks;
} Tiling;

/* A block keeps its own rows, of one or two operands, and two steps of the two others. */
static Tiling choose_tiling(const AttentionKernel *kernel, DType dtype) {
    bool owns_keys = kernel->part == ATTENTION_KEY_GRAD,
         is_forward = kernel->part == ATTENTION_FORWARD;
    Shape own = kernel->roles[owns_keys ? ATTENTION_KEYS : ATTENTION_QUERIES].view.shape;
    Shape other = kernel->roles[owns_keys ? ATTENTION_QUERIES : ATTENTION_KEYS].view.shape;
    int width = (int)round_up(dim_fixed(own.dims[3]), 16);
    int row_bytes = width * dtype_bytes(dtype) + ROW_PADDING_BYTES;
    Tiling tiling = {
        .warps = (int)MIN(ceil_div(dim_fixed(own.dims[2]), ATTENTION_WARP_ROWS), MOST_WARPS)};
    int rows = tiling.warps * ATTENTION_WARP_ROWS;
    tiling.blocks =
        dim_fixed(own.dims[0]) * dim_fixed(own.dims[1]) * ceil_div(dim_fixed(own.dims[2]), rows);
    /* The gradients hold two tiles of scores beside their sums, in 255 registers. */
    tiling.step = is_forward ? 64 : width <= 64 ? 32 : 16;
    for (;; tiling.step /= 2) {
        tiling.shared_bytes = ((is_forward ? 1 : 2) * rows + 4 * tiling.step) * row_bytes;
        bool fits =
            tiling.shared_bytes <= MOST_SHARED_BYTES && tiling.step < 2 * dim_fixed(other.dims[2]);
        if (fits || tiling.step == ATTENTION_WARP_ROWS)
            return tiling;
    }
}

static const char *operand_text(Source *s, const Kernel *kernel, AttentionRole role) {
    int param = kernel->attention->roles[role].param;
    if (param < 0)
        return "nullptr";
    const View *view = &kernel->attention->roles[role].view;
    const char *start =
        source_format(s, "%s + %" PRId64, source_param(s, kernel, param), dim_fixed(view->offset));
    if (role == ATTENTION_NOISE)
        return start;
    return source_format(s, "strided<%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ">(%s)",
                         dim_fixed(view->strides[0]), dim_fixed(view->strides[1]),
                         dim_fixed(view->strides[2]), dim_fixed(view->strides[3]), start);
}

Grid write_attention_kernel(Source *s, const Kernel *kernel) {

    const AttentionKernel *attention = kernel->attention;
    Shape queries = attention->roles[ATTENTION_QUERIES].view.shape;
    Shape keys = attention->roles[ATTENTION_KEYS].view.shape;
    DType dtype = kernel->params.items[attention->roles[ATTENTION_QUERIES].param].dtype;
    Tiling tiling = choose_tiling(attention, dtype);

    source_put(s, "// Queries %s and keys %s.", shape_text(s->ctx->arena, queries),
               shape_text(s->ctx->arena, keys));
    source_open_kernel(s, kernel, tiling.warps * WARP_THREADS);
    source_put(s,
               "typedef Attention<%s, %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
               ", %d, %d, %s> A;",
               source_type(dtype), dim_fixed(queries.dims[1]), dim_fixed(keys.dims[1]),
               dim_fixed(queries.dims[2]), dim_fixed(keys.dims[2]), dim_fixed(queries.dims[3]),
               tiling.warps, tiling.step, attention->attention.is_causal ? "true" : "false");
    source_put(s, "%s<A>(%a, %a,", attention_part_name(attention->part), attention->attention.scale,
               attention->attention.dropout);
    for (AttentionRole role = 0; role < ATTENTION_ROLES; role++)
        if (role <= ATTENTION_NOISE || attention->roles[role].param >= 0)
            source_put(s, "    %s%s", operand_text(s, kernel, role),
                       role + 1 < ATTENTION_ROLES ? "," : ");");
    source_close(s);
    return (Grid){tiling.blocks, tiling.warps * WARP_THREADS, tiling.shared_bytes};
}
