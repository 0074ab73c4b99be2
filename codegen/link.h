/* Links a model's code with the runtime, through the system's `cc` and binutils. */
#pragma once

#include "codegen/host.h"
#include "codegen/workspace.h"

typedef enum {
    LINK_EXECUTABLE,
    LINK_DISTRIBUTED, /* an executable, linked to MPI by `mpicc` */
    LINK_SHARED,
    LINK_OBJECT,  /* one object file, in which the exports are the only global symbols */
    LINK_ARCHIVE, /* of that object */
} LinkKind;

/* Returns the path of the result, in the workspace. */
const char *link_model(Workspace *workspace, const CpuCode *cpu, const HostCode *host,
                       LinkKind kind);

/* Appends text that differs for each installation of MPI, since they share no ABI. */
void write_mpi_key(Text *key);

/* Lines for `mlower doctor`. False if no executable can be linked. */
bool describe_linker(Text *out);
