/* Writes the objects, the blobs and the runtime to a workspace, and runs the tools on them. */
#include "codegen/link.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "codegen/runtime_archive.h"

enum { MOST_NEAR_BYTES = 2000000000 };

/* The native runtime has mlower's own sanitizers, and needs their libraries and its line tables. */
static bool is_sanitized(const LinkInput *input) {
    return *MLOWER_SANITIZE && input->toolchain->is_native;
}

static void append_extent(Text *out, Extent extent) {
    if (extent.bytes == 0) /* an assembler would take it to mean all the rest */
        return;
    text_append(out, ".incbin \"");
    for (const unsigned char *c = (const unsigned char *)extent.path; *c; c++)
        text_printf(out, isalnum(*c) ? "%c" : "\\%03o", *c);
    text_printf(out, "\", %" PRId64 ", %" PRId64 "\n", extent.offset, extent.bytes);
}

/* On x86-64, linkers put `.lrodata` last, where gigabytes of weights take no code out of its data's
 * reach. */
static const char *write_blobs(Workspace *workspace, const HostCode *host) {
    Text source = {.arena = workspace->ctx->arena};
    text_append(&source, ".file \"blobs\"\n"
                         ".section .note.GNU-stack,\"\",%progbits\n"
                         ".section .lrodata,\"a\",%progbits\n");
    VEC_EACH (blob, host->blobs) {
        text_printf(&source, ".balign %d\n.globl %s\n%s:\n", MLRT_ALIGNMENT, blob->symbol,
                    blob->symbol);
        const char *path = workspace_write(workspace, blob->symbol, blob->data, blob->bytes);
        append_extent(&source, (Extent){path, 0, blob->bytes, NULL});
        for (int i = 0; i < blob->extents.count; i++) {
            Extent extent = blob->extents.items[i];
            if (extent.data)
                extent.path =
                    workspace_write(workspace, arena_printf(source.arena, "%s.%d", blob->symbol, i),
                                    extent.data, extent.bytes);
            append_extent(&source, extent);
        }
    }
    return workspace_write_text(workspace, "blobs.s", &source);
}

/* On AArch64 they put it between the code and its unwind tables, which must be within 2 GiB. */
static bool blobs_need_moving(const LinkInput *input) {
    int64_t bytes = 0;
    VEC_EACH (blob, input->host->blobs) {
        bytes += blob->bytes;
        VEC_EACH (extent, blob->extents)
            bytes += extent->bytes;
    }
    return input->toolchain->architecture == ARCH_AARCH64 && bytes > MOST_NEAR_BYTES;
}

static void move_blobs_last(Tool *linker) {
    static const char script[] =
        "SECTIONS { .lrodata ALIGN(CONSTANT(MAXPAGESIZE)) : { *(.lrodata) } } INSERT AFTER .bss;\n";
    TOOL_ADD(linker, "-T", workspace_write(linker->workspace, "blobs.ld", script, strlen(script)));
}

static _Noreturn void refuse_far_blobs(Context *ctx) {
    add_help(ctx,
             report_error(ctx, CODE_LIMIT, (Span){0},
                          "on AArch64, an archive or an object file holds at most 2 GB of weights"),
             "build a program or `--emit shared`, or load the weights from a file");
    context_abandon(ctx);
}

/* The source that joins the runtime to the user's MPI, with its one header in place. */
static const char *write_transport(Workspace *workspace) {
    static const char include[] = "#include \"runtime/transport.h\"";
    Text source = {.arena = workspace->ctx->arena};
    text_printf(&source, "%s%s", runtime_source("runtime/transport.h"),
                strstr(runtime_source("runtime/mpi/transport.c"), include) + strlen(include));
    return workspace_write_text(workspace, "transport.c", &source);
}

/* The part of the linker's command that every kind of output shares. */
static Tool begin_link(Workspace *workspace, const LinkInput *input) {
    Arena *arena = workspace->ctx->arena;
    Tool linker = begin_cc(workspace, input->toolchain);
    TOOL_ADD(&linker, "-Wl,--gc-sections",
             workspace_write_text(workspace, "host.o", &input->host->file));
    for (int i = 0; i < input->cpu->files.count; i++) {
        const char *name = arena_printf(arena, "kernels%d.o", i);
        TOOL_ADD(&linker, workspace_write_text(workspace, name, &input->cpu->files.items[i]));
    }
    if (input->host->blobs.count)
        TOOL_ADD(&linker, write_blobs(workspace, input->host));
    TOOL_ADD(&linker, workspace_write_text(workspace, "runtime.a", input->runtime));
    TOOL_ADD(&linker, is_sanitized(input) ? "-g" : "-Wl,--strip-debug");
    return linker;
}

static const char *finish_link(Tool *linker, const LinkInput *input) {
    const char *output = workspace_path(linker->workspace, "linked");
    if (blobs_need_moving(input))
        move_blobs_last(linker);
    if (is_sanitized(input))
        TOOL_ADD(linker, MLOWER_SANITIZED_LINK_FLAGS);
    TOOL_ADD(linker, "-pthread", "-Wl,--as-needed", "-lm", "-ldl", "-o", output);
    tool_run(linker);
    return output;
}

static const char *link_shared(Tool *linker, const LinkInput *input) {
    Text script = {.arena = linker->workspace->ctx->arena};
    text_append(&script, "{ global:");
    VEC_EACH (symbol, input->host->exports)
        text_printf(&script, " %s;", *symbol);
    text_append(&script, " local: *; };\n");
    /* -Wl would split a path at its commas. */
    TOOL_ADD(linker, "-shared", "-Xlinker", "--version-script", "-Xlinker",
             workspace_write_text(linker->workspace, "exports", &script));
    /* With no soname, a program would look for the library at the path that it was linked by. */
    TOOL_ADD(linker, "-Xlinker",
             arena_printf(script.arena, "--soname=%s", basename(linker->workspace->output)));
    return finish_link(linker, input);
}

/* Each model has a private copy of the runtime, so that any two link into one program. */
static const char *link_object(Tool *linker, const LinkInput *input) {
    const char *output = workspace_path(linker->workspace, "model.o");
    Tool hider = {.workspace = linker->workspace};
    TOOL_ADD(linker, "-r", "-nostdlib", "-o", output);
    TOOL_ADD(&hider, input->toolchain->objcopy, output);
    VEC_EACH (symbol, input->host->exports) {
        TOOL_ADD(linker, "-u", *symbol);
        TOOL_ADD(&hider, "--keep-global-symbol", *symbol);
    }
    tool_run(linker);
    tool_run(&hider);
    return output;
}

static const char *archive(Workspace *workspace, const Toolchain *toolchain, const char *object) {
    const char *output = workspace_path(workspace, "model.a");
    Tool archiver = {.workspace = workspace};
    TOOL_ADD(&archiver, toolchain->ar, "rcsD", output, object);
    tool_run(&archiver);
    return output;
}

const char *link_model(Workspace *workspace, const LinkInput *input, LinkKind kind) {
    Tool linker = begin_link(workspace, input);
    if (kind == LINK_DISTRIBUTED)
        TOOL_ADD(&linker, "-O2", "-w", write_transport(workspace));
    if (kind == LINK_EXECUTABLE || kind == LINK_DISTRIBUTED)
        return finish_link(&linker, input);
    if (kind == LINK_SHARED)
        return link_shared(&linker, input);
    if (blobs_need_moving(input))
        refuse_far_blobs(workspace->ctx);
    const char *object = link_object(&linker, input);
    return kind == LINK_ARCHIVE ? archive(workspace, input->toolchain, object) : object;
}
