/*
 * `mlower run` and `mlower library`, which build into a cache. A file there is named by a hash of
 * all that went into it, and arrives by a rename, so builds that race both succeed.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "cli/cli.h"
#include "codegen/link.h"

enum { KEPT_SECONDS = 30 * 24 * 60 * 60 };

static _Noreturn void no_cache(Context *ctx, const char *reason) {
    add_help(ctx,
             report_error(ctx, CODE_FILE, (Span){0}, "there is no cache to build in: %s", reason),
             "set XDG_CACHE_HOME to a folder that you can write, or use `mlower build`");
    context_abandon(ctx);
}

static const char *cache_folder(Context *ctx) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    char *path;
    if (cache && *cache == '/') /* the XDG specification has a relative path ignored */
        path = arena_printf(ctx->arena, "%s/mlower/run/", cache);
    else if (home && *home)
        path = arena_printf(ctx->arena, "%s/.cache/mlower/run/", home);
    else
        no_cache(ctx, "HOME is not set");

    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path, 0700) != 0 && errno != EEXIST)
            no_cache(ctx, arena_printf(ctx->arena, "`%s`: %s", path, strerror(errno)));
        *slash = '/';
    }
    return path;
}

static uint64_t build_key(const Request *request) {
    Context *ctx = request->ctx;
    struct stat compiler;
    if (stat(OWN_EXECUTABLE, &compiler) != 0)
        no_cache(ctx, arena_printf(ctx->arena, "`%s`: %s", OWN_EXECUTABLE, strerror(errno)));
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

/* A binary's time is that of its last use. */
static void remove_stale(const char *path) {
    DIR *folder = opendir(path);
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat status;
        if (fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 &&
            status.st_mtime < time(NULL) - KEPT_SECONDS)
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
}

static const char *cached_path(const Request *request, const Program *program, const char *suffix) {
    return arena_printf(request->ctx->arena, "%s%.64s-%016" PRIx64 "%s", cache_folder(request->ctx),
                        program->name, build_key(request), suffix);
}

static void build_unless_cached(Request *request, Program *program) {
    utimensat(AT_FDCWD, request->output, NULL, 0);
    if (access(request->output, X_OK) != 0) {
        remove_stale(cache_folder(request->ctx));
        build_output(request, program);
    }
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
