/* `mlower run` and `mlower library`, which build into the cache. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "codegen/cache.h"
#include "codegen/toolchain.h"

static uint64_t build_key(const Request *request) {
    Context *ctx = request->ctx;
    struct stat compiler;
    if (stat(OWN_EXECUTABLE, &compiler) != 0)
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot read `%s`: %s", OWN_EXECUTABLE, strerror(errno));
    CpuTarget target = cpu_target(ctx);

    Text key = {.arena = ctx->arena};
    text_printf(&key, "%jd %jd %jd.%ld %s %s ", (intmax_t)compiler.st_ino,
                (intmax_t)compiler.st_size, (intmax_t)compiler.st_mtim.tv_sec,
                compiler.st_mtim.tv_nsec, target.name, target.features);
    options_write_key(&ctx->options, &key);
    if (ctx->options.is_distributed)
        write_mpi_key(&key);
    text_quote(&key, basename(ctx->path));
    text_append(&key, ctx->source);
    return hash_bytes(key.data, key.length);
}

static const char *cached_path(const Request *request, const Program *program, const char *suffix) {
    return arena_printf(request->ctx->arena, "%s%.64s-%016" PRIx64 "%s",
                        cache_folder(request->ctx, "run"), program->name, build_key(request),
                        suffix);
}

static void build_unless_cached(Request *request, Program *program) {
    if (!cache_has(request->ctx, request->output))
        build_output(request, program);
}

void command_run(Request *request) {
    Arena *arena = request->ctx->arena;
    /* Even with a binary at hand, so that warnings show on every run. */
    Program *program = trace_description(request);
    run_checking_passes(request, program);
    request->output = cached_path(request, program, "");
    build_unless_cached(request, program);

    VEC_PUSH(arena, request->launch, request->output);
    VEC_PUSH(arena, request->launch, program->name);
    for (int i = 1; i < request->operands.count; i++)
        VEC_PUSH(arena, request->launch, request->operands.items[i]);
    VEC_PUSH(arena, request->launch, NULL);
}

void command_library(Request *request) {
    request->ctx->options.emit = EMIT_SHARED;
    Program *program = trace_description(request);
    check_library(program);
    run_checking_passes(request, program);
    request->output = cached_path(request, program, ".so");
    const char *manifest = library_manifest(program, request->output);
    build_unless_cached(request, program);
    text_append(&request->out, manifest);
}
