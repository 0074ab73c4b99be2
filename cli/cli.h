/* The `mlower` command: what its files share. */
#pragma once

#include "codegen/host.h"
#include "frontend/frontend.h"
#include "passes/pipeline.h"

enum { EXIT_USAGE = 2 };

#define OWN_EXECUTABLE "/proc/self/exe"

/* `--after` takes this for the program as the frontend leaves it. */
#define FRONTEND_STAGE "frontend"

typedef enum { DIAGNOSTICS_TEXT, DIAGNOSTICS_JSON } DiagnosticsFormat;
typedef enum { FORMAT_IR, FORMAT_DOT, FORMAT_LLVM, FORMAT_ASM, FORMAT_CUDA, FORMAT_PTX } Format;

typedef struct Command Command;

/* One use of the command: what was asked for, and where the answer goes. */
typedef struct {
    Context *ctx; /* its path is the first operand */
    const Command *command;
    Strings operands;

    /* The options that do not change what is compiled. The others are the context's. */
    const char *output, *depfile, *after, *entry;
    int64_t depth; /* 0 unless it is given */
    Format format;
    Strings pass_names, allowed_codes;
    DiagnosticsFormat diagnostics;
    bool as_json;

    bool times_stages;
    double stage_start;
    Text out;           /* on its way to standard output */
    int output_failure; /* the errno of a write there, or 0 */
    Strings launch;     /* the program that takes this process over, and its arguments */
} Request;

enum { PASSES_ON = -1 };

struct Command {
    const char *name;
    void (*run)(Request *request);
    unsigned groups;
    /* With PASSES_ON as the most, all words from the last required one on are left unread. */
    int least_operands, most_operands;
    const char *synopsis, *summary;
};

/* options.c */

typedef enum { READ_DONE, READ_HELP, READ_FAILED } ReadResult;

/* `argv[0]` is the command's name. A failure has been printed. */
ReadResult read_options(Request *request, int argc, char **argv);
void print_options(Text *out, unsigned groups);
/* Prints a mistake in the command line. With NULL for `help`, it points to `--help`. */
void usage_error(const Request *request, const char *help, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* The help that names what was meant, or NULL if nothing was near. */
const char *did_you_mean(const Request *request, NearMiss near);

/* stages.c */

/* Ends the stage before, and prints its time if that was asked for. NULL begins none. */
void begin_stage(Request *request, const char *name);
Program *trace_description(Request *request);
void run_stage(Request *request, const Pass *pass, Program *program);
/* The passes up to LAST_CHECKING_PASS, and those after it. */
void run_checking_passes(Request *request, Program *program);
void run_lowering_passes(Request *request, Program *program);
bool uses_gpu(const Program *program);

typedef struct {
    CpuCode cpu;
    HostCode host;
} MachineCode;

/* Of a scheduled program. `weights` may be NULL. */
MachineCode generate_code(Request *request, const Program *program, const Blob *weights,
                          CpuFormat format);

/* build.c */

/* Takes a checked program to `request->output`, with no weights and no depfile. */
void build_output(Request *request, Program *program);

/* depfile.c */

Text depfile_text(Context *ctx, const char *output, Strings inputs);

/* embed.c */

typedef struct {
    Blob blob;
    Strings files; /* all that were read; none without `--embed` */
} Embedded;

Embedded embed_weights(const Program *program, bool warns);

/* manifest.c */

/* Of a checked program, whose shared library is at `path`. */
const char *library_manifest(const Program *program, const char *path);

/* main.c */

void flush_output(Request *request);

/* The commands, in build.c, run.c, inspect.c and about.c. */

void command_build(Request *request);
void command_run(Request *request);
void command_library(Request *request);
void command_check(Request *request);
void command_explain(Request *request);
void command_dump(Request *request);
void command_opt(Request *request);
void command_ops(Request *request);
void command_passes(Request *request);
void command_doctor(Request *request);
