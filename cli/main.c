/* The `mlower` command: picks the subcommand, runs it, and prints its diagnostics. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

static const Command commands[] = {
    {"build", command_build, GROUP_COMPILE | GROUP_BUILD | GROUP_CROSS, 1, 1,
     "MODEL.json [OPTIONS]", "compile a description to a program or a library"},
    {"run", command_run, GROUP_COMPILE, 2, PASSES_ON, "MODEL.json [OPTIONS] COMMAND ...",
     "build (cached), then train, infer, eval, bench or info"},
    {"library", command_library, GROUP_COMPILE, 1, 1, "MODEL.json [OPTIONS]",
     "build (cached) a shared library for Python, and describe it"},
    {"check", command_check, GROUP_COMPILE | GROUP_CROSS, 1, 1, "MODEL.json [OPTIONS]",
     "report mistakes, and build nothing"},
    {"explain", command_explain, GROUP_COMPILE | GROUP_EXPLAIN, 1, 2, "MODEL.json [NAME] [OPTIONS]",
     "show each value's device, and why"},
    {"dump", command_dump, GROUP_COMPILE | GROUP_DUMP | GROUP_CROSS, 1, 1, "MODEL.json [OPTIONS]",
     "print the IR, a Graphviz picture or generated code"},
    {"opt", command_opt, GROUP_OPT, 1, 1, "FILE.ir --passes A,B",
     "parse dumped IR, run passes on it, and print it"},
    {"ops", command_ops, 0, 0, 0, "", "list the operations and built-in layers"},
    {"passes", command_passes, 0, 0, 0, "", "list the passes, in their order"},
    {"doctor", command_doctor, GROUP_CROSS, 0, 0, "[OPTIONS]",
     "show the linker, CUDA libraries and GPUs found here"},
};

static void print_overview(Text *out) {
    text_append(out, "mlower compiles a JSON model description to a program or a library that\n"
                     "trains and infers, on CPUs and CUDA GPUs, with no Python. For a PyTorch\n"
                     "model, Python's `mlower.export` writes the description.\n\n"
                     "usage: mlower COMMAND ...\n\ncommands:\n");
    for (int i = 0; i < COUNT_OF(commands); i++)
        text_printf(out, "  %-9s %s\n", commands[i].name, commands[i].summary);
    text_append(out, "\noptions of every command that takes a description:\n");
    print_options(out, GROUP_COMPILE);
    text_append(out,
                "\n`mlower COMMAND --help` has the rest, and `mlower --version` the version.\n");
}

static void print_command_help(Text *out, const Command *command) {
    text_printf(out, "usage: mlower %s%s%s\n\n%s\n", command->name, *command->synopsis ? " " : "",
                command->synopsis, command->summary);
    if (command->groups)
        text_append(out, "\noptions:\n");
    print_options(out, command->groups);
}

/* For a word that is a command elsewhere: of a built program, or in Python. */
static const char *command_elsewhere(Arena *arena, const char *name) {
    static const char *const of_programs[] = {"train", "infer", "eval", "bench", "info"};
    for (int i = 0; i < COUNT_OF(of_programs); i++)
        if (strcmp(name, of_programs[i]) == 0)
            return arena_printf(arena, "a built program has it: `mlower run MODEL.json %s`", name);
    if (strcmp(name, "export") == 0 || strcmp(name, "compile") == 0)
        return arena_printf(arena,
                            "for a PyTorch model, call `mlower.%s` in Python; for a description, "
                            "use `mlower build`",
                            name);
    return NULL;
}

static const Command *find_command(Request *request, const char *name) {
    NearMiss near = {.word = name};
    near_miss_offer(&near, "--help");
    near_miss_offer(&near, "--version");
    for (int i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return &commands[i];
        near_miss_offer(&near, commands[i].name);
    }
    const char *elsewhere = command_elsewhere(request->ctx->arena, name);
    usage_error(request, elsewhere ? elsewhere : did_you_mean(request, near),
                "there is no command `%s`", name);
    return NULL;
}

void flush_output(Request *request) {
    size_t length = request->out.length;
    if (fwrite(text_string(&request->out), 1, length, stdout) < length || fflush(stdout))
        request->output_failure = errno;
    request->out.length = 0;
}

static bool wants_colour(void) {
    const char *no_colour = getenv("NO_COLOR"), *terminal = getenv("TERM");
    return isatty(STDERR_FILENO) && !(no_colour && *no_colour) &&
           !(terminal && strcmp(terminal, "dumb") == 0);
}

static void print_diagnostics(Request *request) {
    Context *ctx = request->ctx;
    Text text = {.arena = ctx->arena};
    if (request->diagnostics == DIAGNOSTICS_TEXT) {
        render_diagnostics(ctx, &text, wants_colour());
        fflush(stdout);
        fputs(text_string(&text), stderr);
        return;
    }
    /* An empty array would only spoil the output of the commands that have one. */
    bool has_output =
        request->command->run != command_check && request->command->run != command_build;
    if (ctx->diagnostics.count || !has_output)
        render_diagnostics_as_json(ctx, &request->out);
}

static void run_command(void *argument) {
    Request *request = argument;
    request->command->run(request);
}

static int answer(Request *request, int argc, char **argv) {
    if (argc < 2) {
        Text overview = {.arena = request->ctx->arena};
        print_overview(&overview);
        fputs(text_string(&overview), stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_overview(&request->out);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        text_append(&request->out, "mlower " MLOWER_VERSION "\n");
        return EXIT_SUCCESS;
    }
    request->command = find_command(request, argv[1]);
    if (!request->command)
        return EXIT_USAGE;
    switch (read_options(request, argc - 1, argv + 1)) {
    case READ_FAILED: return EXIT_USAGE;
    case READ_HELP: print_command_help(&request->out, request->command); return EXIT_SUCCESS;
    case READ_DONE: break;
    }
    if (request->operands.count)
        request->ctx->path = request->operands.items[0];
    bool is_done = context_protect(request->ctx, run_command, request);
    begin_stage(request, NULL);
    flush_output(request);
    print_diagnostics(request);
    return is_done && !request->ctx->error_count ? EXIT_SUCCESS : EXIT_FAILURE;
}

static void set_signals(void) {
    signal(SIGXFSZ, SIG_IGN); /* a write past the limit then fails like any other */
    signal(SIGCHLD, SIG_DFL); /* if a parent ignores it, the linker's status would be lost */
}

/* Returns only if it fails. The first word is the path, and the rest is `argv`. */
static int launch(Arena *arena, Strings words) {
    execv(words.items[0], (char *const *)words.items + 1);
    const char *reason = strerror(errno);
    fprintf(stderr, "mlower: error: cannot run `%s`: %s\n", escape_controls(arena, words.items[0]),
            reason);
    return EXIT_FAILURE;
}

int main(int argc, char **argv) {
    set_signals();
    Context *ctx = context_create("mlower");
    Request request = {.ctx = ctx, .out = {.arena = ctx->arena}};
    int status = answer(&request, argc, argv);
    flush_output(&request);
    if (request.output_failure) {
        fprintf(stderr, "mlower: error: cannot write to standard output: %s\n",
                strerror(request.output_failure));
        status = EXIT_FAILURE;
    }
    if (status == EXIT_SUCCESS && request.launch.count)
        status = launch(ctx->arena, request.launch);
    context_destroy(ctx);
    return status;
}
