/* The C compiler that links a model: this machine's own, or that of `--target` and `--cc`. */
#pragma once

#include "codegen/cpu/cpu.h"
#include "codegen/tool.h"

#define MPI_COMPILER "mpicc"

typedef struct {
    Architecture architecture;
    const char *cc;
    Strings flags; /* the user's, which come first in each of its commands */
    /* The toolchain that mlower itself was built for, so the runtime inside mlower serves. */
    bool is_native;
    const char *objcopy, *ar;
    /* Unless it is native: text that differs for compilers that may give different code. */
    const char *identity;
} Toolchain;

/* Abandons if the compiler is missing, or is for another processor. It is tried beside `output`. */
Toolchain find_toolchain(Context *ctx, const char *output);

/* The start of a command of the compiler. */
Tool begin_cc(Workspace *workspace, const Toolchain *toolchain);

/* Appends text that differs for each installation of MPI, since they share no ABI. */
void write_mpi_key(Text *key);

/* Lines for `mlower doctor`. False if no executable can be linked. */
bool describe_toolchain(Context *ctx, Text *out);
