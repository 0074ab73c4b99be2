/* A module of PTX. Loading only finds its names; a kernel is decoded at its first launch. */
#pragma once

#include "ir/table.h"
#include "tests/simulated_gpu/ptx/kernel.h"

typedef struct CUmod_st {
    Arena arena;
    Device *device;
    int version, target; /* 90 for PTX 9.0, and for sm_90 */
    Table functions, globals;
    VEC(Memory *) memories;
} Module;

typedef struct CUfunc_st {
    const char *name;
    Module *module;
    const char *text; /* what follows .entry or .func */
    bool is_kernel;
    int registers; /* a thread, if the module came from a cubin */
    Kernel *kernel;
    size_t allowed_dynamic_bytes; /* of shared memory, if cuFuncSetAttribute has said */
} Function;

typedef struct {
    const char *text;
    Memory *memory; /* of a .global or .const, once a kernel has named it */
} Global;

/* `text` must live as long as the module. */
void module_read(Module *module, const char *text);
void module_free(Module *module);

Kernel *decode_kernel(const Function *function);
