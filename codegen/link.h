/* Links a model's code with the runtime, through a toolchain's C compiler and binutils. */
#pragma once

#include "codegen/host.h"
#include "codegen/toolchain.h"

typedef enum {
    LINK_EXECUTABLE,
    LINK_DISTRIBUTED, /* an executable, linked to MPI by `mpicc` */
    LINK_SHARED,
    LINK_OBJECT,  /* one object file, in which the exports are the only global symbols */
    LINK_ARCHIVE, /* of that object */
} LinkKind;

typedef struct {
    const Toolchain *toolchain;
    const CpuCode *cpu;
    const HostCode *host;
    const Text *runtime; /* its archive */
} LinkInput;

/* Returns the path of the result, in the workspace. */
const char *link_model(Workspace *workspace, const LinkInput *input, LinkKind kind);
