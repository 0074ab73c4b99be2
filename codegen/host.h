/* The host side of a model: its descriptor, its drivers, and `main` or the library's functions. */
#pragma once

#include "codegen/cpu/cpu.h"
#include "codegen/cuda/cuda.h"

typedef struct {
    const char *path;
    int64_t offset, bytes;
    const void *data; /* in place of a file's */
} Extent;

/* Bulk data. It goes around LLVM, which would copy it several times, straight to the link. */
typedef struct {
    const char *symbol;
    int64_t bytes;
    const void *data;
    VEC(Extent) extents; /* parts of files, which follow those bytes */
} Blob;

typedef struct {
    const Program *program; /* scheduled */
    const CpuTarget *target;
    const CpuCode *cpu;
    const CudaCode *cuda; /* NULL if the program uses no GPU */
    const Blob *weights;  /* to embed, or NULL */
    bool is_library;
} HostInput;

typedef struct {
    Text file;       /* in the format asked for */
    VEC(Blob) blobs; /* that `file` refers to */
    Strings exports; /* the only symbols that others may see */
} HostCode;

HostCode host_compile(const HostInput *input, CpuFormat format);

typedef VEC(MlrtGlobal) RuntimeGlobals;

/* The globals that the runtime knows of: all but gradients, totals and derived ones. */
RuntimeGlobals runtime_globals(const Program *program);
/* One for each of `Program.adapter_settings`. */
MlrtSetting *runtime_settings(const Program *program);

#define HEADER_MARK "compiled by mlower. This file is generated."

/* Each of the description's `entries`, at its first sizes. */
Functions named_entries(const Program *program);

/* The most that an input or output has, over all variants of its entry point. */
typedef struct {
    int rank;
    int64_t length; /* a complex number counts as two */
    bool is_from_data;
} PortBounds;

PortBounds port_bounds(const Function *function, const Port *port, bool is_output);
/* The library's function, without the model's prefix: "infer", or "run_decode" for an entry. */
const char *inference_function_name(const Function *function);

/* The C and C++ header of a library. */
void print_header(const Program *program, bool has_weights, Text *out);

/* Reports what a traced program asks for that a library cannot give. */
void check_library(const Program *program);
/* Refuses a name like `timer` for a library that programs link: libc has `timer_create`. */
void check_exports(const Program *program);
