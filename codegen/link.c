/* Writes the objects, the blobs and the runtime to a workspace, and runs the tools on them. */
#include "codegen/link.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "codegen/tool.h"
#include "ir/embed.h"

EMBED(runtime_archive, CONTENTS_OF(MLOWER_RUNTIME_ARCHIVE));
EMBED(transport_header, CONTENTS_OF(MLOWER_RUNTIME_FOLDER "/transport.h"));
EMBED(transport_source, CONTENTS_OF(MLOWER_RUNTIME_FOLDER "/mpi/transport.c"));

/* A sanitized runtime needs the libraries of the compiler that built it, and its line tables. */
#ifdef MLOWER_SANITIZE
#define LINKER MLOWER_SANITIZING_COMPILER
#define DEBUG_FLAG "-g"
#define SANITIZER_FLAG "-fsanitize=" MLOWER_SANITIZE
#else
#define LINKER "cc"
#define DEBUG_FLAG "-Wl,--strip-debug"
#define SANITIZER_FLAG "-fno-sanitize=all"
#endif

#define MPI_LINKER "mpicc"

static void append_extent(Text *out, Extent extent) {
    if (extent.bytes == 0) /* an assembler would take it to mean all the rest */
        return;
    text_append(out, ".incbin \"");
    for (const unsigned char *c = (const unsigned char *)extent.path; *c; c++)
        text_printf(out, isalnum(*c) ? "%c" : "\\%03o", *c);
    text_printf(out, "\", %" PRId64 ", %" PRId64 "\n", extent.offset, extent.bytes);
}

/* Linkers put `.lrodata` last, where gigabytes of weights take no code out of its data's reach. */
static const char *write_blobs(Workspace *workspace, const HostCode *host) {
    Text source = {.arena = workspace->ctx->arena};
    text_append(&source, ".file \"blobs\"\n"
                         ".section .note.GNU-stack,\"\",%progbits\n"
                         ".section .lrodata,\"a\",%progbits\n");
    VEC_EACH (blob, host->blobs) {
        text_printf(&source, ".balign %d\n.globl %s\n%s:\n", MLRT_ALIGNMENT, blob->symbol,
                    blob->symbol);
        const char *path = workspace_write(workspace, blob->symbol, blob->data, blob->bytes);
        append_extent(&source, (Extent){path, 0, blob->bytes});
        VEC_EACH (extent, blob->extents)
            append_extent(&source, *extent);
    }
    return workspace_write_text(workspace, "blobs.s", &source);
}

/* The source that joins the runtime to the user's MPI, with its one header in place. */
static const char *write_transport(Workspace *workspace) {
    static const char include[] = "#include \"runtime/transport.h\"";
    Text source = {.arena = workspace->ctx->arena};
    text_printf(&source, "%s%s", transport_header,
                strstr(transport_source, include) + strlen(include));
    return workspace_write_text(workspace, "transport.c", &source);
}

static void require_mpi(Context *ctx) {
    if (tool_find(ctx->arena, MPI_LINKER))
        return;
    add_help(ctx,
             report_error(ctx, CODE_TOOLCHAIN, (Span){0},
                          "`--distributed` links through `" MPI_LINKER
                          "`, which is not on the PATH"),
             "load your cluster's MPI, or `apt install libopenmpi-dev` on Debian and Ubuntu");
    context_abandon(ctx);
}

void write_mpi_key(Text *key) {
    const char *wrapper = tool_find(key->arena, MPI_LINKER);
    struct stat status;
    if (wrapper && stat(wrapper, &status) == 0)
        text_printf(key, "%s %jd %jd %jd.%ld ", wrapper, (intmax_t)status.st_ino,
                    (intmax_t)status.st_size, (intmax_t)status.st_mtim.tv_sec,
                    status.st_mtim.tv_nsec);
}

/* The part of the linker's command that every kind of output shares. */
static Tool begin_link(Workspace *workspace, const char *tool, const CpuCode *cpu,
                       const HostCode *host) {
    Arena *arena = workspace->ctx->arena;
    Tool linker = {.workspace = workspace};
    TOOL_ADD(&linker, tool, DEBUG_FLAG, "-Wl,--gc-sections",
             workspace_write_text(workspace, "host.o", &host->file));
    for (int i = 0; i < cpu->files.count; i++) {
        const char *name = arena_printf(arena, "kernels%d.o", i);
        TOOL_ADD(&linker, workspace_write_text(workspace, name, &cpu->files.items[i]));
    }
    if (host->blobs.count)
        TOOL_ADD(&linker, write_blobs(workspace, host));
    size_t runtime_bytes = (uintptr_t)runtime_archive_end - (uintptr_t)runtime_archive;
    TOOL_ADD(&linker, workspace_write(workspace, "runtime.a", runtime_archive, runtime_bytes));
    return linker;
}

static const char *finish_link(Tool *linker) {
    const char *output = workspace_path(linker->workspace, "linked");
    TOOL_ADD(linker, SANITIZER_FLAG, "-pthread", "-Wl,--as-needed", "-lm", "-ldl", "-o", output);
    tool_run(linker);
    return output;
}

static const char *link_shared(Tool *linker, Strings exports) {
    Text script = {.arena = linker->workspace->ctx->arena};
    text_append(&script, "{ global:");
    VEC_EACH (symbol, exports)
        text_printf(&script, " %s;", *symbol);
    text_append(&script, " local: *; };\n");
    /* -Wl would split a path at its commas. */
    TOOL_ADD(linker, "-shared", "-Xlinker", "--version-script", "-Xlinker",
             workspace_write_text(linker->workspace, "exports", &script));
    /* With no soname, a program would look for the library at the path that it was linked by. */
    TOOL_ADD(linker, "-Xlinker",
             arena_printf(script.arena, "--soname=%s", basename(linker->workspace->output)));
    return finish_link(linker);
}

/* Each model has a private copy of the runtime, so that any two link into one program. */
static const char *link_object(Tool *linker, Strings exports) {
    const char *output = workspace_path(linker->workspace, "model.o");
    Tool hider = {.workspace = linker->workspace};
    TOOL_ADD(linker, "-r", "-nostdlib", "-o", output);
    TOOL_ADD(&hider, "objcopy", output);
    VEC_EACH (symbol, exports) {
        TOOL_ADD(linker, "-u", *symbol);
        TOOL_ADD(&hider, "--keep-global-symbol", *symbol);
    }
    tool_run(linker);
    tool_run(&hider);
    return output;
}

static const char *archive(Workspace *workspace, const char *object) {
    const char *output = workspace_path(workspace, "model.a");
    Tool archiver = {.workspace = workspace};
    TOOL_ADD(&archiver, "ar", "rcsD", output, object);
    tool_run(&archiver);
    return output;
}

const char *link_model(Workspace *workspace, const CpuCode *cpu, const HostCode *host,
                       LinkKind kind) {
    if (kind == LINK_DISTRIBUTED) {
        require_mpi(workspace->ctx);
        Tool linker = begin_link(workspace, MPI_LINKER, cpu, host);
        TOOL_ADD(&linker, "-O2", "-w", write_transport(workspace));
        return finish_link(&linker);
    }
    Tool linker = begin_link(workspace, LINKER, cpu, host);
    if (kind == LINK_EXECUTABLE)
        return finish_link(&linker);
    if (kind == LINK_SHARED)
        return link_shared(&linker, host->exports);
    const char *object = link_object(&linker, host->exports);
    return kind == LINK_ARCHIVE ? archive(workspace, object) : object;
}

static bool describe_tool(Text *out, const char *label, const char *name, const char *remedy) {
    const char *path = tool_find(out->arena, name);
    if (path)
        text_printf(out, "%s: %s\n", label, path);
    else
        text_printf(out, "%s: `%s` is not on the PATH; %s\n", label, name, remedy);
    return path != NULL;
}

bool describe_linker(Text *out) {
    bool found = describe_tool(out, "linker", LINKER, "install gcc or clang");
    describe_tool(out, "objcopy", "objcopy", "for static libraries, install binutils");
    describe_tool(out, "archiver", "ar", "for static libraries, install binutils");
    describe_tool(out, "MPI", MPI_LINKER, "only `--distributed` needs it");
    return found;
}
