/* `--embed`. The runtime's own reader judges the weights, so that what builds will also load. */
#include <string.h>

#include "cli/cli.h"
#include "runtime/embed.h"

static void report_failure(Context *ctx, const MlrtError *failure) {
    const char *message = failure->message;
    Diagnostic *error = report_error(ctx, CODE_FILE, (Span){0}, "cannot embed the weights: %.*s",
                                     (int)strcspn(message, "\n"), message);
    for (const MlrtRemark *remark = failure->remarks;
         remark < failure->remarks + failure->remark_count; remark++) {
        const char *text = message + remark->start;
        if (remark->is_help)
            add_help(ctx, error, "%.*s", (int)strcspn(text, "\n"), text);
        else
            add_note(ctx, error, (Span){0}, "%.*s", (int)strcspn(text, "\n"), text);
    }
}

static Extent copy_extent(Arena *arena, const MlrtExtent *extent, MlrtError *error) {
    if (!extent->packing)
        return (Extent){arena_printf(arena, "%s", extent->path), extent->offset, extent->bytes,
                        NULL};
    char *packed = arena_alloc(arena, (size_t)extent->bytes);
    mlrt_pack(extent->packing, extent->array, packed, error);
    return (Extent){.bytes = extent->bytes, .data = packed};
}

static Embedded copy_plan(Arena *arena, MlrtEmbedding *plan) {
    Embedded embedded = {
        .blob = {"mlower.weights", plan->header_bytes,
                 .data = arena_copy(arena, plan->header, (size_t)plan->header_bytes)}};
    for (const MlrtExtent *extent = plan->extents; extent < plan->extents + plan->extent_count;
         extent++)
        VEC_PUSH(arena, embedded.blob.extents, copy_extent(arena, extent, &plan->error));
    for (int64_t i = 0; i < plan->file_count; i++)
        VEC_PUSH(arena, embedded.files, arena_printf(arena, "%s", plan->files[i]));
    return embedded;
}

Embedded embed_weights(const Program *program, bool warns) {
    Context *ctx = program->ctx;
    Embedded embedded = {0};
    if (!ctx->options.weights.count)
        return embedded;
    RuntimeGlobals globals = runtime_globals(program);
    MlrtModel model = {.global_count = globals.count,
                       .globals = globals.items,
                       .layer_count = program->layers.count,
                       .layers = program->layers.items,
                       .adapter_setting_count = program->adapter_settings.count,
                       .adapter_settings = runtime_settings(program)};
    MlrtEmbedding *plan = NEW(ctx->arena, MlrtEmbedding);
    if (mlrt_plan_embedding(plan, &model, ctx->options.weights.items, ctx->options.weights.count))
        embedded = copy_plan(ctx->arena, plan);
    mlrt_free_embedding(plan);
    if (plan->error.failed)
        report_failure(ctx, &plan->error);
    if (warns && plan->warning.failed)
        report_warning(ctx, CODE_UNUSED_WEIGHTS, (Span){0}, "%s", plan->warning.message);
    if (ctx->error_count)
        context_abandon(ctx);
    return embedded;
}
