/* The temporary folder of a build, and the renaming of its results into place. */
#include "codegen/workspace.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const int ending_signals[] = {SIGHUP, SIGINT, SIGTERM};

static _Noreturn void cannot_write(Context *ctx, const char *path, const char *reason) {
    fail_at(ctx, CODE_FILE, (Span){0}, "cannot write `%s`: %s", path, reason);
}

const char *folder_of(Arena *arena, const char *path) {
    /* The leading dot also keeps a tool from reading `-x/` or `@x/` as an option. */
    return arena_printf(arena, "%s%.*s", *path == '/' ? "" : "./", (int)(basename(path) - path),
                        path);
}

void check_target(Context *ctx, const char *target) {
    struct stat status;
    if (stat(target, &status) == 0 && !S_ISREG(status.st_mode))
        cannot_write(ctx, target, S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a file");
    if (access(folder_of(ctx->arena, target), W_OK | X_OK) != 0)
        cannot_write(ctx, target, strerror(errno));
}

const char *workspace_path(const Workspace *workspace, const char *name) {
    return arena_printf(workspace->ctx->arena, "%s/%s", workspace->folder, name);
}

const char *workspace_write(Workspace *workspace, const char *name, const void *data,
                            size_t bytes) {
    Arena *arena = workspace->ctx->arena;
    for (const char *slash = name; (slash = strchr(slash, '/')); slash++)
        mkdir(workspace_path(workspace, arena_string(arena, name, slash - name)), 0700);
    const char *path = workspace_path(workspace, name);
    FILE *file = fopen(path, "wb");
    bool is_whole = file && fwrite(data, 1, bytes, file) == bytes;
    if (!file || fclose(file) != 0 || !is_whole)
        cannot_write(workspace->ctx, workspace->output, strerror(errno));
    return path;
}

const char *workspace_write_text(Workspace *workspace, const char *name, const Text *text) {
    return workspace_write(workspace, name, text_string(text), text->length);
}

/* What replaces a private file stays private. A program runs for whoever may read it. */
static void keep_permissions(const char *file, const char *target) {
    struct stat old, made;
    if (stat(target, &old) != 0 || stat(file, &made) != 0)
        return;
    mode_t mode = old.st_mode & 0777;
    if (made.st_mode & S_IXUSR && !(mode & S_IXUSR))
        mode |= (mode & 0444) >> 2;
    /* Another group must not get what the old one had. */
    if (made.st_gid != old.st_gid && chown(file, (uid_t)-1, old.st_gid) != 0)
        mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    chmod(file, mode); /* some file systems have no permissions */
}

void workspace_deliver(Workspace *workspace, const char *file, const char *target) {
    check_target(workspace->ctx, target);
    keep_permissions(file, target);
    VEC_PUSH(workspace->ctx->arena, workspace->deliveries, (Delivery){file, target});
}

bool is_interrupted(void) {
    sigset_t pending;
    sigpending(&pending);
    for (int i = 0; i < COUNT_OF(ending_signals); i++) {
        struct sigaction action;
        sigaction(ending_signals[i], NULL, &action);
        if (sigismember(&pending, ending_signals[i]) && action.sa_handler != SIG_IGN)
            return true;
    }
    return false;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_folder(const char *path) {
    enum { OPEN_FOLDERS = 4 };
    nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}

typedef struct {
    Workspace workspace;
    void (*body)(Workspace *, void *);
    void *argument;
} Work;

static void do_work(void *argument) {
    Work *work = argument;
    Workspace *workspace = &work->workspace;
    work->body(workspace, work->argument);
    if (is_interrupted())
        fail_at(workspace->ctx, CODE_FILE, (Span){0}, "interrupted");
    VEC_EACH (delivery, workspace->deliveries)
        if (rename(delivery->file, delivery->target) != 0)
            cannot_write(workspace->ctx, delivery->target, strerror(errno));
}

void with_workspace(Context *ctx, const char *output, void (*body)(Workspace *, void *),
                    void *argument) {
    char *folder = arena_printf(ctx->arena, "%s.mlower-XXXXXX", folder_of(ctx->arena, output));
    Work work = {{.ctx = ctx, .folder = folder, .output = output}, body, argument};
    sigset_t held;
    sigemptyset(&held);
    for (int i = 0; i < COUNT_OF(ending_signals); i++)
        sigaddset(&held, ending_signals[i]);
    sigprocmask(SIG_BLOCK, &held, &work.workspace.outer_mask);

    int error = mkdtemp(folder) ? 0 : errno;
    bool is_done = !error && context_protect(ctx, do_work, &work);
    if (!error)
        remove_folder(folder);

    sigprocmask(SIG_SETMASK, &work.workspace.outer_mask, NULL);
    if (error)
        cannot_write(ctx, output, strerror(error));
    if (!is_done)
        context_abandon(ctx);
}
