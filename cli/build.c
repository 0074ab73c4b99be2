/* `mlower build`: the names of the outputs, what they may replace, and the link. */
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cli.h"
#include "codegen/link.h"
#include "codegen/runtime_archive.h"
#include "runtime/files/output.h"

typedef struct {
    Request *request;
    const Program *program;
    Toolchain toolchain;
    Text runtime;
    MachineCode code;
    Text depfile;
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

static void check_output(Context *ctx, const char *path, Strings inputs) {
    VEC_EACH (input, inputs)
        if (mlrt_is_same_file(path, *input))
            fail_at(ctx, CODE_FILE, (Span){0}, "cannot write `%s`: the build reads that file",
                    path);
    check_target(ctx, path);
}

/* Whether a file starts with `magic` and has `mark` in it. One that is absent or empty counts. */
static bool is_marked(const char *path, const char *magic, const char *mark) {
    struct stat status;
    if (stat(path, &status) != 0 || status.st_size == 0)
        return true;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    size_t bytes = (size_t)status.st_size;
    char *contents = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    if (contents == MAP_FAILED)
        return false;
    bool is_found = bytes >= strlen(magic) && !memcmp(contents, magic, strlen(magic)) &&
                    memmem(contents, bytes, mark, strlen(mark));
    munmap(contents, bytes);
    return is_found;
}

/* A file whose name the user did not give is replaced only if a build wrote it. */
static void check_replaceable(Context *ctx, const char *path, const char *magic, const char *mark) {
    if (is_marked(path, magic, mark))
        return;
    add_help(ctx,
             report_error(ctx, CODE_FILE, (Span){0},
                          "cannot write `%s`: there is such a file, and mlower did not write it",
                          path),
             "move it away, or choose another name with `-o`");
    context_abandon(ctx);
}

static void check_outputs(Request *request, const Program *program, Strings inputs) {
    Context *ctx = request->ctx;
    Emit emit = ctx->options.emit;
    bool is_named = request->output != NULL;
    if (!is_named)
        request->output = default_output(request, program);
    check_output(ctx, request->output, inputs);
    /* The marks are symbols of the runtime. */
    if (!is_named)
        check_replaceable(ctx, request->output, emit == EMIT_LIB ? "!<arch>" : "\177ELF",
                          emit == EMIT_EXE ? "mlrt_main" : "mlrt_create");
    if (emit != EMIT_EXE) {
        check_output(ctx, header_path(request), inputs);
        check_replaceable(ctx, header_path(request), "/*", HEADER_MARK);
    }
    if (!request->depfile)
        return;
    check_output(ctx, request->depfile, inputs);
    if (mlrt_is_same_file(request->depfile, request->output) ||
        (emit != EMIT_EXE && mlrt_is_same_file(request->depfile, header_path(request))))
        fail_at(ctx, CODE_FILE, (Span){0}, "`--depfile` names `%s`, which is an output too",
                request->depfile);
}

static void write_depfile(Workspace *workspace, void *argument) {
    const Build *build = argument;
    workspace_deliver(workspace, workspace_write_text(workspace, "depfile", &build->depfile),
                      build->request->depfile);
}

static void write_outputs(Workspace *workspace, void *argument) {
    Build *build = argument;
    Request *request = build->request;
    LinkInput input = {&build->toolchain, &build->code.cpu, &build->code.host, &build->runtime};
    const char *file = link_model(workspace, &input, link_kind(request));
    if (request->ctx->options.emit != EMIT_EXE) {
        Text header = {.arena = request->ctx->arena};
        print_header(build->program, request->ctx->options.weights.count > 0, &header);
        workspace_deliver(workspace, workspace_write_text(workspace, "header", &header),
                          header_path(request));
    }
    workspace_deliver(workspace, file, request->output);
    if (request->depfile)
        with_workspace(request->ctx, request->depfile, write_depfile, build);
}

static void compile_and_link(Build *build, Program *program, Blob *weights) {
    Request *request = build->request;
    run_lowering_passes(request, program);
    /* The files were checked before the passes, but those choose what is quantized. */
    if (weights && request->ctx->options.quantization)
        *weights = embed_weights(program, false).blob;
    build->code = generate_code(request, program, weights, CPU_OBJECT);
    begin_stage(request, "link");
    build->toolchain = find_toolchain(request->ctx, request->output);
    build->runtime = runtime_archive(request->ctx, &build->toolchain);
    with_workspace(request->ctx, request->output, write_outputs, build);
}

void build_output(Request *request, Program *program) {
    compile_and_link(&(Build){request, .program = program}, program, NULL);
}

void command_build(Request *request) {
    Context *ctx = request->ctx;
    Program *program = trace_description(request);
    if (ctx->options.emit != EMIT_EXE) {
        check_library(program);
        check_exports(program);
    }
    run_checking_passes(request, program);

    Embedded embedded = embed_weights(program, true);
    Strings inputs = {0};
    char compiler[PATH_MAX];
    VEC_PUSH(ctx->arena, inputs, ctx->path);
    VEC_EACH (file, embedded.files)
        VEC_PUSH(ctx->arena, inputs, *file);
    if (realpath(OWN_EXECUTABLE, compiler))
        VEC_PUSH(ctx->arena, inputs, compiler);
    check_outputs(request, program, inputs);

    Build build = {request, .program = program};
    if (request->depfile)
        build.depfile = depfile_text(ctx, request->output, inputs);
    compile_and_link(&build, program, embedded.files.count ? &embedded.blob : NULL);
}
