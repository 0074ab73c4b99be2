/*
 * The frame of a loop or sequence kernel: which row a thread has, the loop of each pass, and the
 * joining of the lanes' totals between passes.
 */
#include "codegen/cuda/loop.h"

#include <inttypes.h>

#include "codegen/cuda/point.h"
#include "codegen/cuda/scalar.h"

/* Whether a row's threads shuffle or meet at barriers. None of those may leave early. */
static bool lanes_cooperate(const Mapping *m) {
    return m->team != TEAM_ALONE && m->team != TEAM_SCATTERING && m->team != TEAM_SIFTING;
}

static int vectors_in_block(const Mapping *m) {
    return m->grid.threads / m->lanes;
}

static const char *team_summary(const KernelWriter *w) {
    const Mapping *m = &w->mapping;
    Source *s = w->source;
    switch (m->team) {
    case TEAM_ALONE: break;
    case TEAM_ADJACENT:
        return source_format(s, "%d neighbouring threads share %s", m->lanes,
                             m->piece_rows > 1 ? "each row of a piece in turn" : "a row");
    case TEAM_SPACED:
        return source_format(s, "A block takes %d neighbouring rows, with %d threads for each",
                             vectors_in_block(m) * m->width, m->lanes);
    case TEAM_SCANNING: return "A warp walks along each row";
    case TEAM_SCATTERING:
        return source_format(s, "%d threads walk along each row, and divide its targets", m->lanes);
    case TEAM_SIFTING:
        return source_format(s, "%d warps walk along each 32 rows, and divide their targets",
                             m->lanes);
    }
    if (m->patch_threads)
        return "A transposition: each warp takes a patch that is dense both ways";
    return m->inner ? "A thread for each row" : "Threads share nothing";
}

static void write_summary(const KernelWriter *w) {
    Source *s = w->source;
    int width = w->mapping.width;
    source_put(s, "// %s%s%s.", team_summary(w),
               width > 1 ? source_format(s, ", %d elements at a time", width) : "",
               w->plan.keeps_any ? ", kept in registers between passes" : "");
}

static void write_patch_place(const KernelWriter *w, const char *thread) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    const char *type = index_type(w);
    int last = w->kernel->axis_count - 1;
    const char *length = source_dim(s, w->kernel->axes[last].extent);
    const char *patches = source_dim(s, m->patches_across);
    source_put(s, "const %s patch = (%s) / %d;", type, thread, WARP_THREADS);
    source_put(s, "const %s down = patch / %s * %d + threadIdx.x %% %d / %d;", type, patches,
               WARP_THREADS / m->patch_threads, WARP_THREADS, m->patch_threads);
    source_put(s, "const %s across = (patch %% %s * %d + threadIdx.x %% %d) * %d;", type, patches,
               m->patch_threads, m->patch_threads, m->width);
    source_put(s, "if (down >= %s || across >= %s)",
               source_dim(s, kernel_points(w->kernel, ALL_AXES(last))), length);
    source_put(s, "    return;");
    source_put(s, "const %s row = down * %s + across;", type, length);
}

/* The same, for a thread that takes one element at a time. */
static KernelWriter scalar_writer(const KernelWriter *w) {
    KernelWriter single = *w;
    single.mapping.width = 1;
    single.guard = NULL;
    return single;
}

/* The expressions that are the same all along a row, and known after so many passes. */
static const bool *row_values(const KernelWriter *w, int passes) {
    const Kernel *kernel = w->kernel;
    bool *marked = NEW_ARRAY(w->source->ctx->arena, bool, kernel->exprs.count);
    for (int id = 0; id < kernel->exprs.count; id++) {
        const Expr *expr = &kernel->exprs.items[id];
        marked[id] = !(expr->axes & w->mapping.inner) && expr->passes == passes;
    }
    return marked;
}

/* In a loop over one axis, the threads after those with vectors take an element each. */
static void write_last_rows(const KernelWriter *w, const char *thread) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    KernelWriter single = scalar_writer(w);
    int64_t vectors = m->rows / m->width;
    source_put(s, "if (%s >= %" PRId64 ") {", thread, vectors);
    source_put(s, "const %s row = %s + %" PRId64 ";", index_type(w), thread,
               vectors * (m->width - 1));
    source_put(s, "if (row < %" PRId64 ") {", m->rows);
    write_point(&single, row_values(w, 0), 0);
    source_close(s);
    source_put(s, "return;");
    source_close(s);
}

/* Declares `row`, and `lane` where a row has several. Threads past the end leave, or lack `live`.
 */
static void write_thread_place(KernelWriter *w) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    const char *type = index_type(w), *block = m->is_member ? "block" : "blockIdx.x";
    if (!m->has_int_indices)
        block = source_format(s, "i64(%s)", block);
    const char *thread = source_format(s, "%s * %d + threadIdx.x", block, m->grid.threads);
    if (m->patch_threads) {
        write_patch_place(w, thread);
        return;
    }
    int vectors = vectors_in_block(m), row_width = rows_in_vector(m);
    bool has_excess = !dim_equal(dim_mul(m->grid.blocks, m->grid.threads), threads_needed(m));
    const char *rows = source_dim(s, m->row_count);

    switch (m->team) {
    case TEAM_ALONE:
        if (m->tail && !m->inner) {
            write_last_rows(w, thread);
            has_excess = false;
        }
        if (row_width > 1)
            thread = source_format(s, "(%s) * %d", thread, row_width);
        source_put(s, "const %s row = %s;", type, thread);
        break;
    case TEAM_ADJACENT:
    case TEAM_SCANNING:
        if (m->piece_rows > 1)
            source_put(s, "%s row = (%s) / %d * %" PRId64 ";", type, thread, m->lanes,
                       m->piece_rows);
        else
            source_put(s, "const %s row = (%s) / %d;", type, thread, m->lanes);
        source_put(s, "const int lane = threadIdx.x %% %d;", m->lanes);
        break;
    case TEAM_SPACED:
        source_put(s, "const %s row = %s * %d + threadIdx.x %% %d%s;", type, block,
                   vectors * row_width, vectors,
                   row_width > 1 ? source_format(s, " * %d", row_width) : "");
        source_put(s, "const int lane = threadIdx.x / %d;", vectors);
        break;
    case TEAM_SCATTERING:
        source_put(s, "const %s thread = %s;", type, thread);
        source_put(s, "const %s row = thread %% %s, lane = thread / %s;", type, rows, rows);
        break;
    case TEAM_SIFTING: {
        const char *padded = source_dim(s, dim_round_up(m->row_count, WARP_THREADS));
        source_put(s, "const %s thread = %s, lane = thread / %s;", type, thread, padded);
        source_put(s, "const bool has_row = thread %% %s < %s;", padded, rows);
        source_put(s, "const %s row = has_row ? thread %% %s : 0;", type, padded);
        break;
    }
    }

    if (has_excess && lanes_cooperate(m)) {
        source_put(s, "const bool live = row < %s;", rows);
        w->guard = "live";
    } else if (has_excess) {
        bool by_lane = m->team != TEAM_ALONE;
        source_put(s, "if (%s >= %s)", by_lane ? "lane" : "row",
                   by_lane ? source_dim(s, DIM(m->lanes)) : rows);
        source_put(s, "    return;");
    }
}

static const char *repeated(Source *s, const char *item, int count) {
    return count == 1 ? item : source_format(s, "%s, %s", item, repeated(s, item, count - 1));
}

/* The totals that a pass folds into, and the arrays that it fills for later ones. */
static void declare_pass_results(const KernelWriter *w, int pass) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    for (int id = 0; id < w->kernel->exprs.count; id++) {
        const Expr *expr = &w->kernel->exprs.items[id];
        bool is_computed = w->plan.computes[pass][id];
        bool is_scan = is_computed && expr->kind == EXPR_SCAN;
        if (is_scan || (expr->kind == EXPR_REDUCE && is_folded_in(expr, pass))) {
            DType dtype = total_dtype(expr);
            const char *name = is_scan ? source_format(s, "total_%d", id) : expr_variable(w, id);
            const char *first = scalar_literal(s, dtype, fold_identity(expr->fold, dtype));
            if (is_held_for_each_row(w, expr))
                source_put(s, "%s %s[%d] = {%s};", source_type(dtype), name, m->width,
                           repeated(s, first, m->width));
            else
                source_put(s, "%s %s = %s;", source_type(dtype), name, first);
        }
        if (is_computed && w->plan.is_kept[id])
            source_put(s, "%s %s[%" PRId64 "]%s;", source_type(expr->dtype), expr_variable(w, id),
                       m->steps,
                       differs_among_neighbours(w, expr->axes) ? source_format(s, "[%d]", m->width)
                                                               : "");
    }
}

/* Opens the loop that gives a thread its columns. Gives the guard that holds inside it. */
static const char *open_column_loop(const KernelWriter *w) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    const char *type = index_type(w);
    const char *inside = source_format(s, "%scolumn < %s", w->guard ? "live && " : "",
                                       source_dim(s, dim_sub(m->column_count, m->tail)));
    int width = columns_in_vector(m), stride = lanes_cooperate(m) ? m->lanes * width : width;
    const char *first = !lanes_cooperate(m) ? "0"
                        : width > 1         ? source_format(s, "lane * %d", width)
                                            : "lane";
    if (m->team == TEAM_SCANNING) {
        source_put(s, "for (%s start = 0; start < %s; start += %d) {", type,
                   source_dim(s, m->column_count), stride);
        source_put(s, "const %s column = start + lane;", type);
        source_put(s, "const bool inside = %s;", inside);
        return "inside";
    }
    if (!w->plan.keeps_any && m->piece_rows == 1) {
        source_put(s, "#pragma unroll %d", m->unroll);
        source_put(s, "for (%s column = %s; %s; column += %d) {", type, first, inside, stride);
        return NULL;
    }
    source_put(s, "#pragma unroll");
    source_put(s, "for (int step = 0; step < %" PRId64 "; step++) {", m->steps);
    source_put(s, "const %s column = %s + step * %d;", type, first, stride);
    if (w->guard || !dim_equal(m->column_count, m->steps * stride)) {
        source_put(s, "if (!(%s))", inside);
        source_put(s, "    continue;");
    }
    return NULL;
}

static void write_last_columns(const KernelWriter *w, int pass) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    KernelWriter single = scalar_writer(w);
    source_put(s, "if (%slane < %d) {", w->guard ? "live && " : "", m->tail);
    source_put(s, "const %s column = %" PRId64 " + lane;", index_type(w), m->columns - m->tail);
    write_point(&single, w->plan.computes[pass], pass);
    source_close(s);
}

static void write_joins(const KernelWriter *w, int pass) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    for (int id = 0; id < w->kernel->exprs.count; id++) {
        const Expr *expr = &w->kernel->exprs.items[id];
        if (expr->kind != EXPR_REDUCE || !is_folded_in(expr, pass))
            continue;
        bool is_held = is_held_for_each_row(w, expr);
        const char *total = source_format(s, "%s%s", is_held ? "" : "&", expr_variable(w, id));
        source_put(s, "join_lanes<%d, %d%s>(%s, %s);", m->lanes,
                   m->team == TEAM_SPACED ? vectors_in_block(m) : 1,
                   is_held ? source_format(s, ", %d", m->width) : "", total,
                   scalar_fold_function(s, expr->fold, expr->dtype));
    }
}

/* Each thread tests one of 32 updates. Then the warp makes those that are its own, in order. */
static void write_sifting_loop(const KernelWriter *w, int pass) {
    Source *s = w->source;
    const char *type = index_type(w), *columns = source_dim(s, w->mapping.column_count), *share;
    source_put(s, "for (%s start = 0; start < %s; start += 32) {", type, columns);
    source_put(s, "bool is_own = false;");
    source_put(s, "if (const %s column = start + threadIdx.x %% 32; column < %s) {", type, columns);
    write_positions(w, w->mapping.inner);
    write_scatter_index(w, w->plan.computes[pass], &share);
    source_put(s, "is_own = %s == lane;", share);
    source_close(s);
    source_put(s,
               "for (unsigned own = __ballot_sync(~0u, is_own); own && has_row; own &= own - 1) {");
    source_put(s, "const %s column = start + __popc(~own & (own - 1));", type);
    write_positions(w, w->mapping.inner);
    write_point(w, w->plan.computes[pass], pass);
    source_close(s);
    source_close(s);
}

static void write_pass(const KernelWriter *w, int pass) {
    write_point(w, row_values(w, pass), -1);
    if (w->mapping.team == TEAM_SIFTING) {
        write_sifting_loop(w, pass);
        return;
    }
    declare_pass_results(w, pass);
    KernelWriter in_loop = *w;
    in_loop.guard = open_column_loop(w);
    write_positions(w, w->mapping.inner);
    write_point(&in_loop, w->plan.computes[pass], pass);
    source_close(w->source);
    if (w->mapping.tail)
        write_last_columns(w, pass);
    if (lanes_cooperate(&w->mapping))
        write_joins(w, pass);
}

/* What follows the last pass. Where lanes share a row, the first of them does it. */
static void write_row_results(const KernelWriter *w) {
    const Kernel *kernel = w->kernel;
    bool stores = false, overwrites = false;
    VEC_EACH (store, kernel->stores) {
        if (store_pass(kernel, store) == kernel->pass_count) {
            stores = true;
            overwrites |= kernel->params.items[store->access.param].is_read;
        }
    }
    if (!stores)
        return;
    if (lanes_cooperate(&w->mapping)) {
        if (overwrites)
            source_put(w->source, "__syncthreads(); // every lane has read the old contents");
        source_put(w->source, "if (%slane == 0) {", w->guard ? "live && " : "");
    }
    KernelWriter alone = *w;
    alone.guard = NULL;
    write_point(&alone, row_values(w, kernel->pass_count), kernel->pass_count);
    if (lanes_cooperate(&w->mapping))
        source_close(w->source);
}

void write_row(const KernelWriter *w) {
    write_positions(w, w->mapping.outer);
    for (int pass = 0; pass < w->kernel->pass_count; pass++)
        write_pass(w, pass);
    write_row_results(w);
}

/* Each thread folds its own columns of the piece's rows in registers, and then stores them. */
static void write_piece(const KernelWriter *w) {
    Source *s = w->source;
    const Mapping *m = &w->mapping;
    for (int id = 0; id < w->kernel->exprs.count; id++) {
        const Expr *expr = &w->kernel->exprs.items[id];
        if (expr->kind != EXPR_PIECE_REDUCE)
            continue;
        const char *first = scalar_literal(s, expr->dtype, fold_identity(expr->fold, expr->dtype));
        source_put(s, "%s %s[%" PRId64 "]%s = {%s};", source_type(expr->dtype),
                   expr_variable(w, id), m->steps,
                   m->width > 1 ? source_format(s, "[%d]", m->width) : "",
                   repeated(s, first, (int)m->steps * m->width));
    }
    source_put(s, "#pragma unroll 1");
    source_put(s, "for (int turn = 0; turn < %" PRId64 "; turn++, row++) {", m->piece_rows);
    write_row(w);
    source_close(s);
    source_put(s, "row--;");
    write_positions(w, m->outer);
    KernelWriter in_loop = *w;
    in_loop.guard = open_column_loop(w);
    write_positions(w, m->inner);
    write_point(&in_loop, NEW_ARRAY(s->ctx->arena, bool, w->kernel->exprs.count),
                w->kernel->pass_count + 1);
    source_close(s);
}

Grid write_loop_kernel(Source *s, const Kernel *kernel, bool is_member) {
    Mapping mapping = map_kernel(s->ctx->arena, kernel, is_member);
    kernel = mapping.kernel;
    KernelWriter w = {.source = s, .kernel = kernel, .mapping = mapping};
    w.plan = plan_passes(s->ctx->arena, kernel, &w.mapping);
    write_summary(&w);
    if (is_member)
        source_open_member(s, kernel);
    else
        source_open_kernel(s, kernel, w.mapping.grid.threads);
    write_thread_place(&w);
    (w.mapping.piece_rows > 1 ? write_piece : write_row)(&w);
    source_close(s);
    return w.mapping.grid;
}
