/* Finds and runs the programs of the toolchain, and reports their failures. */
#include "codegen/tool.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_QUOTED_LINES = 12 };

void tool_add(Tool *tool, const char *const *words) {
    for (; *words; words++)
        VEC_PUSH(tool->workspace->ctx->arena, tool->words, *words);
}

const char *tool_find(Arena *arena, const char *name) {
    if (strchr(name, '/'))
        return access(name, X_OK) == 0 ? name : NULL;
    const char *folders = getenv("PATH");
    for (folders = folders ? folders : "/usr/bin:/bin"; *folders;) {
        int length = (int)strcspn(folders, ":");
        const char *path = arena_printf(arena, "%.*s/%s", length, folders, name);
        if (length && access(path, X_OK) == 0)
            return path;
        folders += length + (folders[length] == ':');
    }
    return NULL;
}

/* Returns 0 or an error number. The child gets the signals that the workspace holds back. */
static int spawn(Tool *tool, const char *log, pid_t *child) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC,
                                     0600);
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawnattr_setsigmask(&attributes, &tool->workspace->outer_mask);

    VEC_PUSH(tool->workspace->ctx->arena, tool->words, NULL);
    char *const *words = (char *const *)tool->words.items;
    int error = posix_spawnp(child, words[0], &files, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

static void add_log(Context *ctx, Diagnostic *error, const char *log) {
    FILE *file = fopen(log, "r");
    if (!file)
        return;
    char line[500];
    for (int i = 0; i < MAX_QUOTED_LINES && fgets(line, sizeof line, file); i++)
        add_note(ctx, error, (Span){0}, "%.*s", (int)strcspn(line, "\n"), line);
    fclose(file);
}

void tool_run(Tool *tool) {
    Context *ctx = tool->workspace->ctx;
    const char *name = tool->words.items[0], *log = workspace_path(tool->workspace, "log");
    pid_t child;
    int status, error = spawn(tool, log, &child);
    if (error) {
        add_help(ctx,
                 report_error(ctx, CODE_TOOLCHAIN, (Span){0},
                              "cannot run `%s` to link the model: %s", name, strerror(error)),
                 "install a C toolchain: `apt install gcc libc6-dev` on Debian and Ubuntu");
        context_abandon(ctx);
    }
    if (waitpid(child, &status, 0) < 0)
        fail_at(ctx, CODE_TOOLCHAIN, (Span){0}, "cannot wait for `%s`: %s", name, strerror(errno));
    if (status != 0) {
        add_log(ctx, report_error(ctx, CODE_TOOLCHAIN, (Span){0}, "`%s` failed", name), log);
        context_abandon(ctx);
    }
}
