#include "codegen/toolchain.h"

#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

/* A sanitized runtime needs the libraries of the compiler that built it. */
#ifdef MLOWER_SANITIZING_COMPILER
#define NATIVE_COMPILER MLOWER_SANITIZING_COMPILER
#else
#define NATIVE_COMPILER "cc"
#endif

static const struct {
    const char *name, *macro; /* which its compilers define */
    const char *packages;     /* of Debian's cross compiler */
} architectures[] = {
    [ARCH_X86_64] = {"x86-64", "__x86_64__", "gcc-x86-64-linux-gnu libc6-dev-amd64-cross"},
    [ARCH_AARCH64] = {"AArch64", "__aarch64__", "gcc-aarch64-linux-gnu libc6-dev-arm64-cross"},
};

static Toolchain name_tools(Context *ctx) {
    const Options *options = &ctx->options;
    Toolchain toolchain = {
        .architecture = cpu_target(ctx).architecture,
        .cc = options->is_distributed ? MPI_COMPILER : NATIVE_COMPILER,
        .flags = options->cc_flags,
        .is_native = !options->target && !options->cc && !options->cc_flags.count,
        .objcopy = "objcopy",
        .ar = "ar",
    };
    if (options->cc)
        toolchain.cc = options->cc;
    else if (options->target && options->is_distributed)
        fail_at(ctx, CODE_TOOLCHAIN, (Span){0},
                "`--distributed` with `--target` needs `--cc` to name the target's `mpicc`");
    else if (options->target)
        toolchain.cc = arena_printf(ctx->arena, "%s-gcc", options->target);
    return toolchain;
}

Tool begin_cc(Workspace *workspace, const Toolchain *toolchain) {
    Tool tool = {.workspace = workspace};
    TOOL_ADD(&tool, toolchain->cc);
    VEC_EACH (flag, toolchain->flags)
        TOOL_ADD(&tool, *flag);
    return tool;
}

static const char *how_to_install(Context *ctx, const Toolchain *toolchain) {
    if (ctx->options.is_distributed)
        return "load your cluster's MPI, or `apt install libopenmpi-dev` on Debian and Ubuntu";
    bool is_cross = toolchain->architecture != HOST_ARCHITECTURE;
    return arena_printf(
        ctx->arena, "`apt install %s` on Debian and Ubuntu, or name a compiler with `--cc`",
        is_cross ? architectures[toolchain->architecture].packages : "gcc libc6-dev");
}

static void require_compiler(Context *ctx, const Toolchain *toolchain) {
    if (tool_find(ctx->arena, toolchain->cc))
        return;
    add_help(ctx,
             report_error(ctx, CODE_TOOLCHAIN, (Span){0}, "cannot run `%s` to link the model: %s",
                          toolchain->cc,
                          strchr(toolchain->cc, '/') ? "there is no such program"
                                                     : "it is not on the PATH"),
             "%s", how_to_install(ctx, toolchain));
    context_abandon(ctx);
}

static const char *own_program(Workspace *workspace, const Toolchain *toolchain, const char *name) {
    Arena *arena = workspace->ctx->arena;
    Tool cc = begin_cc(workspace, toolchain);
    TOOL_ADD(&cc, arena_printf(arena, "-print-prog-name=%s", name));
    const char *line = tool_output(&cc);
    return arena_string(arena, line, strcspn(line, "\n"));
}

/* The compiler's macros give its processor, its version, and that of its C library. */
static void question_compiler(Workspace *workspace, void *argument) {
    static const char source[] = "#include <stdlib.h>\n";
    Context *ctx = workspace->ctx;
    Toolchain *toolchain = argument;
    Tool cc = begin_cc(workspace, toolchain);
    cc.help = how_to_install(ctx, toolchain);
    TOOL_ADD(&cc, "-E", "-dM", "-x", "c",
             workspace_write(workspace, "macros.c", source, strlen(source)));
    const char *macros = tool_output(&cc);
    const char *macro = architectures[toolchain->architecture].macro;
    if (!strstr(macros, arena_printf(ctx->arena, "#define %s ", macro))) {
        add_help(ctx,
                 report_error(ctx, CODE_TOOLCHAIN, (Span){0}, "`%s` does not compile for %s",
                              toolchain->cc, architectures[toolchain->architecture].name),
                 "`--target` and `--cc` must be for the same processor");
        context_abandon(ctx);
    }

    Text identity = {.arena = ctx->arena};
    text_quote(&identity, tool_find(ctx->arena, toolchain->cc));
    VEC_EACH (flag, toolchain->flags)
        text_quote(&identity, *flag);
    text_append(&identity, macros);
    toolchain->identity = text_string(&identity);
    toolchain->objcopy = own_program(workspace, toolchain, "objcopy");
    toolchain->ar = own_program(workspace, toolchain, "ar");
}

Toolchain find_toolchain(Context *ctx, const char *output) {
    Toolchain toolchain = name_tools(ctx);
    require_compiler(ctx, &toolchain);
    if (!toolchain.is_native)
        with_workspace(ctx, output, question_compiler, &toolchain);
    return toolchain;
}

void write_mpi_key(Text *key) {
    const char *wrapper = tool_find(key->arena, MPI_COMPILER);
    struct stat status;
    if (wrapper && stat(wrapper, &status) == 0)
        text_printf(key, "%s %jd %jd %jd.%ld ", wrapper, (intmax_t)status.st_ino,
                    (intmax_t)status.st_size, (intmax_t)status.st_mtim.tv_sec,
                    status.st_mtim.tv_nsec);
}

static bool describe_tool(Text *out, const char *label, const char *name, const char *remedy) {
    const char *path = tool_find(out->arena, name);
    if (path)
        text_printf(out, "%s: %s\n", label, path);
    else
        text_printf(out, "%s: `%s` is not on the PATH; %s\n", label, name, remedy);
    return path != NULL;
}

bool describe_toolchain(Context *ctx, Text *out) {
    Toolchain toolchain = name_tools(ctx);
    bool found = describe_tool(out, "linker", toolchain.cc, how_to_install(ctx, &toolchain));
    if (toolchain.is_native) {
        describe_tool(out, "objcopy", toolchain.objcopy, "for static libraries, install binutils");
        describe_tool(out, "archiver", toolchain.ar, "for static libraries, install binutils");
        describe_tool(out, "MPI", MPI_COMPILER, "only `--distributed` needs it");
    }
    return found;
}
