/* `mlower build`: the names of the outputs, the depfile, and the link. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "codegen/link.h"
#include "runtime/library.h"

typedef struct {
    Request *request;
    const Program *program;
    MachineCode code;
} Build;

/* The file's name, without its folder and its last extension. */
static const char *stem(Arena *arena, const char *path) {
    const char *name = basename(path), *dot = strrchr(name, '.');
    return arena_string(arena, name, dot && dot > name ? (size_t)(dot - name) : strlen(name));
}

static const char *default_output(const Request *request, const Program *program) {
    Arena *arena = request->ctx->arena;
    if (request->ctx->options.emit == EMIT_EXE)
        return stem(arena, request->ctx->path);
    return arena_printf(arena, "lib%s.%s", program->name,
                        request->ctx->options.emit == EMIT_LIB ? "a" : "so");
}

static LinkKind link_kind(const Request *request) {
    const char *extension = strrchr(request->output, '.');
    bool is_object = extension && strcmp(extension, ".o") == 0;
    if (request->ctx->options.is_distributed && is_object)
        fail_at(request->ctx, CODE_UNSUPPORTED, (Span){0},
                "`--distributed` links a whole program through `mpicc`, and makes no object file");
    if (request->ctx->options.is_distributed)
        return LINK_DISTRIBUTED;
    if (request->ctx->options.emit == EMIT_SHARED)
        return LINK_SHARED;
    if (is_object)
        return LINK_OBJECT;
    return request->ctx->options.emit == EMIT_LIB ? LINK_ARCHIVE : LINK_EXECUTABLE;
}

/* DIR/NAME.h for DIR/libNAME.a, DIR/libNAME.so.1 and DIR/NAME.o: a build system can foretell it. */
static const char *header_path(const Request *request) {
    Arena *arena = request->ctx->arena;
    const char *name = basename(request->output), *version = strstr(name, ".so.");
    int folder_length = (int)(name - request->output);
    name = version ? arena_string(arena, name, version - name) : stem(arena, name);
    if (link_kind(request) != LINK_OBJECT && strncmp(name, "lib", 3) == 0 && name[3])
        name += 3;
    return arena_printf(arena, "%.*s%s.h", folder_length, request->output, name);
}

static bool is_same_file(const char *a, const char *b) {
    struct stat first, second;
    return a && b && stat(a, &first) == 0 && stat(b, &second) == 0 &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

static void check_output(const Request *request, const char *path) {
    Context *ctx = request->ctx;
    if (is_same_file(path, ctx->path) || is_same_file(path, request->ctx->options.weights))
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot write `%s`: the build reads that file", path);
    check_target(ctx, path);
}

/* The runtime's own reader judges the file, so that one that builds will also load. */
static const Blob *checked_weights(const Program *program, const char *path) {
    Context *ctx = program->ctx;
    struct stat status;
    if (stat(path, &status) != 0)
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot embed %s: %s", path, strerror(errno));
    if (!S_ISREG(status.st_mode))
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot embed %s: it is not a file", path);

    RuntimeGlobals globals = runtime_globals(program);
    MlrtModel model = {
        .name = program->name, .global_count = globals.count, .globals = globals.items};
    char message[4096];
    if (mlrt_check_weights(&model, path, message, sizeof message) != 0)
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot embed %s", message);
    Blob blob = {"mlower.weights", status.st_size, .path = path};
    return arena_copy(ctx->arena, &blob, sizeof blob);
}

static void append_make_word(Context *ctx, Text *out, const char *path) {
    if (strchr(path, '\n'))
        fail_at(ctx, CODE_FILE, (Span){0}, "a depfile cannot name a path with a line break");
    int backslashes = 0;
    for (const char *c = path; *c; c++) {
        /* The backslashes just before an escaped character must be escaped too. */
        for (int i = 0; strchr(" \t#:", *c) && i <= backslashes; i++)
            text_append(out, "\\");
        if (*c == '$')
            text_append(out, "$");
        text_append_bytes(out, c, 1);
        backslashes = *c == '\\' ? backslashes + 1 : 0;
    }
}

static void write_depfile(Workspace *workspace, void *argument) {
    const Request *request = argument;
    Context *ctx = request->ctx;
    char compiler[PATH_MAX];
    const char *needs[] = {ctx->path, request->ctx->options.weights,
                           realpath(OWN_EXECUTABLE, compiler)};
    Text rule = {.arena = ctx->arena};
    append_make_word(ctx, &rule, request->output);
    text_append(&rule, ":");
    for (int i = 0; i < COUNT_OF(needs); i++) {
        if (needs[i]) {
            text_append(&rule, " ");
            append_make_word(ctx, &rule, needs[i]);
        }
    }
    text_append(&rule, "\n");
    workspace_deliver(workspace, workspace_write_text(workspace, "depfile", &rule),
                      request->depfile);
}

static void write_outputs(Workspace *workspace, void *argument) {
    Build *build = argument;
    Request *request = build->request;
    const char *file =
        link_model(workspace, &build->code.cpu, &build->code.host, link_kind(request));
    if (request->ctx->options.emit != EMIT_EXE) {
        Text header = {.arena = request->ctx->arena};
        print_header(build->program, request->ctx->options.weights, &header);
        workspace_deliver(workspace, workspace_write_text(workspace, "header", &header),
                          header_path(request));
    }
    workspace_deliver(workspace, file, request->output);
    if (request->depfile)
        with_workspace(request->ctx, request->depfile, write_depfile, request);
}

void build_output(Request *request, Program *program) {
    const Blob *weights = request->ctx->options.weights
                              ? checked_weights(program, request->ctx->options.weights)
                              : NULL;
    run_lowering_passes(request, program);
    Build build = {request, program, generate_code(request, program, weights, CPU_OBJECT)};
    begin_stage(request, "link");
    with_workspace(request->ctx, request->output, write_outputs, &build);
}

void command_build(Request *request) {
    Program *program = trace_description(request);
    if (request->ctx->options.emit != EMIT_EXE)
        check_library(program);
    run_checking_passes(request, program);

    if (!request->output)
        request->output = default_output(request, program);
    check_output(request, request->output);
    if (request->ctx->options.emit != EMIT_EXE)
        check_output(request, header_path(request));
    if (request->depfile)
        check_output(request, request->depfile);
    build_output(request, program);
}
