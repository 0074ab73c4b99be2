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

#include "runtime/cpus.h"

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

typedef struct {
    Tool *tool;
    const char *log, *output; /* the files of its standard error and output */
    pid_t id;
    int error;  /* the number of one in starting or awaiting it, or 0 */
    int status; /* as `waitpid` gives it */
} Process;

/* The child gets the signals that the workspace holds back. */
static Process start(Tool *tool, int number) {
    enum { MODE = O_WRONLY | O_CREAT | O_TRUNC };
    Workspace *workspace = tool->workspace;
    Arena *arena = workspace->ctx->arena;
    Process process = {
        .tool = tool,
        .log = workspace_path(workspace, arena_printf(arena, "log%d", number)),
        .output = workspace_path(workspace, arena_printf(arena, "output%d", number)),
    };
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, process.output, MODE, 0600);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, process.log, MODE, 0600);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawnattr_setsigmask(&attributes, &workspace->outer_mask);

    VEC_PUSH(arena, tool->words, NULL);
    char *const *words = (char *const *)tool->words.items;
    process.error = posix_spawnp(&process.id, words[0], &files, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return process;
}

/* Whether it succeeded. */
static bool await(Process *process) {
    if (!process->error && waitpid(process->id, &process->status, 0) < 0)
        process->error = errno;
    return !process->error && process->status == 0;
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

static _Noreturn void report_failure(const Process *process) {
    Context *ctx = process->tool->workspace->ctx;
    const char *name = process->tool->words.items[0], *help = process->tool->help;
    Diagnostic *error;
    if (process->error) {
        error =
            report_error(ctx, CODE_TOOLCHAIN, (Span){0}, "cannot run `%s` to link the model: %s",
                         name, strerror(process->error));
        help =
            help ? help : "install a C toolchain: `apt install gcc libc6-dev` on Debian and Ubuntu";
    } else {
        error = report_error(ctx, CODE_TOOLCHAIN, (Span){0}, "`%s` failed", name);
        add_log(ctx, error, process->log);
        add_log(ctx, error, process->output);
    }
    if (help)
        add_help(ctx, error, "%s", help);
    context_abandon(ctx);
}

/* After a failure none is started, but all are awaited: the workspace must outlive them. */
void tools_run(Tool *tools, int count) {
    Workspace *workspace = tools->workspace;
    Process *processes = NEW_ARRAY(workspace->ctx->arena, Process, count);
    const Process *failed = NULL;
    int started = 0, cores = mlrt_cpu_count();
    for (int done = 0; done < count; done++) {
        for (; started < MIN(count, done + cores) && !failed && !is_interrupted(); started++)
            processes[started] = start(&tools[started], started);
        if (done < started && !await(&processes[done]) && !failed)
            failed = &processes[done];
    }
    if (failed)
        report_failure(failed);
    if (started < count)
        fail_at(workspace->ctx, CODE_FILE, (Span){0}, "interrupted");
}

void tool_run(Tool *tool) {
    tools_run(tool, 1);
}

const char *tool_output(Tool *tool) {
    Process process = start(tool, 0);
    Text output = {.arena = tool->workspace->ctx->arena};
    if (await(&process))
        process.error = text_append_file(&output, process.output, SIZE_MAX);
    if (process.error || process.status != 0)
        report_failure(&process);
    return text_string(&output);
}
