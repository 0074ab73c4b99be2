/* What the CPU's kernels and the host driver both ask of LLVM. Safe on any thread. */
#pragma once

#include <llvm-c/Core.h>

#include "codegen/cpu/cpu.h"

/* Copies a message of LLVM's, and frees it. */
const char *take_message(Arena *arena, char *message);

LLVMModuleRef create_module(const char *name, LLVMContextRef context, LLVMTargetMachineRef machine);

/* One member is set. */
typedef struct {
    LLVMMemoryBufferRef output;
    char *error;
} Translation;

/* Verifies the module, and hands it straight to the back end: no optimizer runs. */
Translation translate_module(LLVMModuleRef module, LLVMTargetMachineRef machine, CpuFormat format);
/* Appends the output to `out`, or returns the error. Frees either. */
const char *take_translation(Translation translation, Text *out);
