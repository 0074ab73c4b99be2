#include "codegen/runtime_archive.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "codegen/cache.h"
#include "ir/embed.h"
#include "ir/table.h"

EMBED(native_archive, CONTENTS_OF(MLOWER_RUNTIME_ARCHIVE));
extern const EmbeddedFile runtime_files[];

/* What runtime/CMakeLists.txt builds the native archive with. */
static const char *const flags[] = {MLOWER_RUNTIME_FLAGS, ("-DMLRT_VERSION=\"" MLOWER_VERSION "\""),
                                    NULL};

const char *runtime_source(const char *path) {
    const EmbeddedFile *file = runtime_files;
    while (file->path && strcmp(file->path, path) != 0)
        file++;
    return file->text;
}

/* MPI's transport is compiled with each program that needs it. */
static bool is_member(const char *path) {
    return strcmp(strrchr(path, '.'), ".c") == 0 && !strstr(path, "/mpi/");
}

static void compile_runtime(Workspace *workspace, void *argument) {
    const Toolchain *toolchain = argument;
    Arena *arena = workspace->ctx->arena;
    const char *archive = workspace_path(workspace, "runtime.a");
    Tool archiver = {.workspace = workspace};
    TOOL_ADD(&archiver, toolchain->ar, "rcsD", archive);
    VEC(Tool) compilers = {0};
    for (const EmbeddedFile *file = runtime_files; file->path; file++) {
        const char *source = workspace_write(workspace, file->path, file->text, strlen(file->text));
        if (!is_member(file->path))
            continue;
        const char *object =
            workspace_path(workspace, arena_printf(arena, "%d.o", compilers.count));
        Tool cc = begin_cc(workspace, toolchain);
        tool_add(&cc, flags);
        TOOL_ADD(&cc, "-w", "-I", workspace->folder, "-c", "-x", "c", source, "-o", object);
        VEC_PUSH(arena, compilers, cc);
        TOOL_ADD(&archiver, object);
    }
    tools_run(compilers.items, compilers.count);
    tool_run(&archiver);
    workspace_deliver(workspace, archive, workspace->output);
}

static uint64_t archive_key(Arena *arena, const Toolchain *toolchain) {
    Text key = {.arena = arena};
    text_append(&key, toolchain->identity);
    for (const char *const *flag = flags; *flag; flag++)
        text_quote(&key, *flag);
    for (const EmbeddedFile *file = runtime_files; file->path; file++) {
        text_quote(&key, file->path);
        text_append(&key, file->text);
    }
    return hash_bytes(key.data, key.length);
}

/* The lock only saves work: a parallel Make would compile the same runtime for each model. */
static const char *cached_archive(Context *ctx, Toolchain toolchain) {
    const char *folder = cache_folder(ctx, "runtime");
    const char *path =
        arena_printf(ctx->arena, "%s%016" PRIx64 ".a", folder, archive_key(ctx->arena, &toolchain));
    if (cache_has(ctx, path))
        return path;
    int lock = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock >= 0)
        flock(lock, LOCK_EX);
    if (!cache_has(ctx, path))
        with_workspace(ctx, path, compile_runtime, &toolchain);
    if (lock >= 0)
        close(lock);
    return path;
}

Text runtime_archive(Context *ctx, const Toolchain *toolchain) {
    Text archive = {.arena = ctx->arena};
    if (toolchain->is_native) {
        text_append_bytes(&archive, native_archive,
                          (uintptr_t)native_archive_end - (uintptr_t)native_archive);
        return archive;
    }
    const char *path = cached_archive(ctx, *toolchain);
    int error = text_append_file(&archive, path, SIZE_MAX);
    if (error)
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot read `%s`: %s", path, strerror(error));
    return archive;
}
