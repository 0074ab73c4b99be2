/* Turns drafts into launches. Offsets move into the arguments, so that equal kernels are one. */
#include <stdlib.h>
#include <string.h>

#include "passes/fuse/fuser.h"

enum { WORDS_IN_A_NAME = 3 };

static int by_position(const void *a, const void *b) {
    int64_t first = (*(Draft *const *)a)->position, second = (*(Draft *const *)b)->position;
    return (first > second) - (first < second);
}

/* False if the draft has nothing left to do. */
static bool drop_unread_stores(Fuser *f, Draft *draft, const bool *is_read) {
    Kernel *kernel = &draft->kernel;
    if (draft->is_copy || kernel->attention || kernel->kind == KERNEL_SORT ||
        kernel->kind == KERNEL_FFT || kernel->kind == KERNEL_WINOGRAD || !kernel_has_code(kernel))
        return true;
    int kept = 0;
    for (int i = 0; i < kernel->stores.count; i++) {
        const Buffer *buffer = draft->buffers.items[kernel->stores.items[i].access.param];
        if (buffer->region != REGION_SCRATCH || buffer->is_assertion_result || is_read[buffer->id])
            kernel->stores.items[kept++] = kernel->stores.items[i];
    }
    kernel->stores.count = kept;
    draft_prune(f->arena, draft, &f->spare);
    return kept > 0;
}

static void remove_dead_work(Fuser *f) {
    const Schedule *schedule = f->function->schedule;
    bool *is_read = NEW_ARRAY(f->arena, bool, schedule->buffers.count);
    VEC_EACH (output, schedule->outputs)
        is_read[(*output)->id] = true;
    for (int d = f->drafts.count - 1; d >= 0; d--) {
        Draft *draft = f->drafts.items[d];
        if (!drop_unread_stores(f, draft, is_read))
            f->drafts.items[d] = NULL;
        for (int i = 0; i < draft->buffers.count; i++)
            is_read[draft->buffers.items[i]->id] |= draft->kernel.params.items[i].is_read;
    }
}

/* Leaves the drafts in order, with NULL for those that have nothing to do. */
static void settle_drafts(Fuser *f) {
    if (f->drafts.count)
        qsort(f->drafts.items, (size_t)f->drafts.count, sizeof *f->drafts.items, by_position);
    remove_dead_work(f);
}

/* Makes the lowest offset into a parameter 0, and returns what it was. */
static Dim rebase(Kernel *kernel, int param) {
    Access *accesses[MOST_EXPRS + MOST_STORES];
    int count = 0;
    VEC_EACH (expr, kernel->exprs)
        if (expr_has_param(expr) && expr->access.param == param)
            accesses[count++] = &expr->access;
    VEC_EACH (store, kernel->stores)
        if (store->access.param == param)
            accesses[count++] = &store->access;
    Dim base = count ? accesses[0]->index.offset : DIM(0);
    for (int i = 1; i < count; i++)
        if (dim_usual(accesses[i]->index.offset) < dim_usual(base))
            base = accesses[i]->index.offset;
    for (int i = 0; i < count; i++)
        accesses[i]->index.offset = dim_sub(accesses[i]->index.offset, base);
    return base;
}

static int alignment_of(const Target *target, const Argument *argument, DType dtype) {
    if (!target->aligned_vector_bytes || argument->buffer->bytes == dtype_bytes(dtype))
        return dtype_bytes(dtype);
    Dim address = dim_add(argument->buffer->offset, argument->offset);
    return (int)dim_alignment(address, target->aligned_vector_bytes);
}

static void append_words(Text *key, const int64_t *words, int count) {
    text_append_bytes(key, words, sizeof *words * (size_t)count);
}

static void append_dims(Text *key, const Dim *dims, int count) {
    text_append_bytes(key, dims, sizeof *dims * (size_t)count);
}

#define APPEND_WORDS(key, ...)                                                                     \
    append_words(key, (int64_t[]){__VA_ARGS__}, COUNT_OF(((int64_t[]){__VA_ARGS__})))

static void append_access(Text *key, const Kernel *kernel, const Access *access) {
    APPEND_WORDS(key, access->param, access->dynamic, access->step.bits, access->index.offset.bits);
    append_dims(key, access->index.strides, kernel->axis_count);
}

static void append_attention(Text *key, const AttentionKernel *kernel) {
    const Attention *attention = &kernel->attention;
    APPEND_WORDS(key, kernel->part, attention->is_causal, (Scalar){attention->scale}.integer,
                 (Scalar){attention->dropout}.integer, attention->is_spelled_out,
                 (Scalar){attention->fill}.integer);
    for (int role = 0; role < ATTENTION_ROLES; role++) {
        const View *view = &kernel->roles[role].view;
        APPEND_WORDS(key, kernel->roles[role].param, view->offset.bits);
        append_dims(key, view->shape.dims, view->shape.rank);
        append_dims(key, view->strides, view->shape.rank);
    }
}

static void write_key(Text *key, const Kernel *kernel) {
    key->length = 0;
    APPEND_WORDS(key, kernel->kind, kernel->on_gpu, kernel->may_flush, kernel->rounds_operands,
                 kernel->is_sparse[0], kernel->is_sparse[1], kernel->descending, kernel->axis_count,
                 kernel->params.count, kernel->exprs.count);
    append_dims(key, kernel->unread, COUNT_OF(kernel->unread));
    for (int i = 0; i < kernel->axis_count; i++)
        APPEND_WORDS(key, kernel->axes[i].extent.bits, kernel->axes[i].role);
    if (kernel->attention)
        append_attention(key, kernel->attention);
    VEC_EACH (param, kernel->params)
        APPEND_WORDS(key, param->dtype, param->alignment);
    VEC_EACH (expr, kernel->exprs) {
        APPEND_WORDS(key, expr->kind, expr->dtype, expr->op, expr->fold, expr->args[0],
                     expr->args[1], expr->args[2], expr->scalar.integer, expr->low.bits,
                     expr->high.bits);
        append_access(key, kernel, &expr->access);
    }
    VEC_EACH (store, kernel->stores) {
        APPEND_WORDS(key, store->value, store->fold);
        append_access(key, kernel, &store->access);
    }
}

/* The word for an expression, and how much it says about its kernel. */
static const char *word_for(const Expr *expr, int *weight) {
    *weight = 100;
    switch (expr->kind) {
    case EXPR_MATMUL: return "matmul";
    case EXPR_PIECE_REDUCE:
    case EXPR_REDUCE: return expr->fold == FOLD_PRODUCT ? "prod" : fold_name(expr->fold);
    case EXPR_SCAN: return "scan";
    case EXPR_CHECK: return "check";
    case EXPR_LOAD: return expr->access.dynamic >= 0 ? "gather" : NULL;
    case EXPR_ELEMENTWISE: *weight = op_info(expr->op)->cost; return op_info(expr->op)->name;
    case EXPR_CONSTANT:
    case EXPR_INDEX: break;
    }
    return NULL;
}

/* Such as `matmul_max_add_line14_k3`. */
static const char *name_of(Arena *arena, const Kernel *kernel) {
    if (!kernel_has_code(kernel))
        return arena_printf(arena, "%s_k%d", kernel_kind_name(kernel->kind), kernel->index);
    Text name = {.arena = arena};
    if (kernel->attention)
        text_printf(&name, "%s_", attention_part_name(kernel->attention->part));
    else if (kernel->stores.count == 0)
        text_printf(&name, "%s_", kernel_kind_name(kernel->kind));
    else if (kernel->stores.items[0].access.dynamic >= 0)
        text_append(&name, "scatter_");
    for (int words = 0; words < WORDS_IN_A_NAME; words++) {
        const char *best = NULL;
        int best_weight = 0, weight;
        VEC_EACH (expr, kernel->exprs) {
            const char *word = word_for(expr, &weight);
            if (word && weight > best_weight && !strstr(text_string(&name), word)) {
                best = word;
                best_weight = weight;
            }
        }
        if (best)
            text_printf(&name, "%s_", best);
    }
    if (!name.length)
        text_append(&name, kernel->params.count > kernel->stores.count ? "move_" : "fill_");
    if (kernel->origin->span.line)
        text_printf(&name, "line%d_", kernel->origin->span.line);
    text_printf(&name, "k%d", kernel->index);
    return text_string(&name);
}

static Kernel *shared_kernel(Fuser *f, const Draft *draft, Text *key) {
    Program *program = f->sharing->program;
    Arena *lasting = program->ctx->arena;
    write_key(key, &draft->kernel);
    void **slot = table_slot(&f->sharing->kernels, key->data, key->length);
    if (!*slot) {
        Draft *kept = NEW(lasting, Draft);
        draft_assign(lasting, kept, draft);
        Kernel *kernel = *slot = &kept->kernel;
        kernel->index = program->plan->kernels.count;
        kernel->name = name_of(lasting, kernel);
        VEC_PUSH(lasting, program->plan->kernels, kernel);
    }
    return *slot;
}

/* The sums in an update's kernel are those that gather its gradient. */
static bool may_flush(const Draft *draft) {
    if (draft->arithmetic & DOES_UPDATE)
        return !(draft->arithmetic & DOES_OTHER);
    return draft->kernel.attention || (draft->kernel.kind == KERNEL_MATMUL && !draft->arithmetic);
}

static const Origin *in_backward(Fuser *f, const Origin *origin) {
    Origin *copy = arena_copy(f->sharing->program->ctx->arena, origin, sizeof *origin);
    copy->phase = PHASE_BACKWARD;
    return copy;
}

static Launch launch_of(Fuser *f, Draft *draft, Text *key) {
    Kernel *kernel = &draft->kernel;
    Launch launch = {.device = draft->device,
                     .guard = draft->guard,
                     .symbol = draft->symbol,
                     .origin = draft->is_replay ? in_backward(f, kernel->origin) : kernel->origin,
                     .is_replay = draft->is_replay,
                     .why_unfused = draft->why_unfused,
                     .unfused_from = draft->unfused_from};
    for (int i = 0; i < draft->buffers.count; i++) {
        Param *param = &kernel->params.items[i];
        Argument argument = {.buffer = draft->buffers.items[i],
                             .offset = dim_mul(rebase(kernel, i), dtype_bytes(param->dtype))};
        param->alignment = alignment_of(draft->target, &argument, param->dtype);
        VEC_PUSH(f->sharing->program->ctx->arena, launch.args, argument);
    }
    if (draft->is_copy) {
        launch.copy_bytes = launch.args.items[0].buffer->exact_bytes;
        launch.args.items[1].offset = draft->source_offset;
    } else {
        if (kernel->kind == KERNEL_SIZE)
            launch.args.items[0].offset = draft->source_offset;
        kernel->may_flush = draft->target->is_host && may_flush(draft);
        launch.kernel = shared_kernel(f, draft, key);
    }
    return launch;
}

static void drop_unused_buffers(Fuser *f) {
    Schedule *schedule = f->function->schedule;
    bool *is_used = NEW_ARRAY(f->arena, bool, schedule->buffers.count);
    VEC_EACH (launch, schedule->launches)
        VEC_EACH (argument, launch->args)
            is_used[argument->buffer->id] = true;
    VEC_EACH (output, schedule->outputs)
        is_used[(*output)->id] = true;
    int kept = 0;
    for (int i = 0; i < schedule->buffers.count; i++) {
        if (is_used[i]) {
            schedule->buffers.items[i]->id = kept;
            schedule->buffers.items[kept++] = schedule->buffers.items[i];
        }
    }
    schedule->buffers.count = kept;
}

static void record_order(Fuser *f) {
    Schedule *schedule = f->function->schedule;
    AccessCount *counts = NEW_ARRAY(f->arena, AccessCount, schedule->buffers.count);
    VEC_EACH (launch, schedule->launches) {
        VEC_EACH (argument, launch->args)
            argument->follows = counts[argument->buffer->id];
        count_accesses(launch, counts);
    }
}

static void mark_outputs(const Function *function) {
    const Schedule *schedule = function->schedule;
    for (int port = 0; function->flags & ENTRY_INFERS && port < schedule->outputs.count; port++) {
        Buffer *buffer = schedule->outputs.items[port];
        buffer->output = function->program->ctx->targets[buffer->device].is_host ? port + 1 : 0;
    }
}

void finish_schedule(Fuser *f) {
    settle_drafts(f);
    if (merge_finished_sums(f))
        settle_drafts(f);
    add_replays(f);
    if (!f->options->no_fusion)
        overwrite_last_reads(f);
    Text key = {.arena = f->arena};
    VEC_EACH (draft, f->drafts)
        if (*draft)
            VEC_PUSH(f->sharing->program->ctx->arena, f->function->schedule->launches,
                     launch_of(f, *draft, &key));
    drop_unused_buffers(f);
    mark_outputs(f->function);
    record_order(f);
}
