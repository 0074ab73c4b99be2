/* The LLVM module of the host side, while it is being written. */
#pragma once

#include "codegen/host.h"
#include "codegen/llvm.h"

typedef struct {
    const HostInput *input;
    const Program *program;
    Arena *arena;
    LLVMContextRef llvm;
    LLVMModuleRef module;
    LLVMBuilderRef builder;
    LLVMTypeRef word, pointer;
    Table strings, lines, quotes; /* caches: by contents, by line number and by span */
    Table dims;                   /* the function that gives each */
    HostCode code;
} Module;

LLVMValueRef module_word(const Module *m, int64_t value);
LLVMValueRef module_constant(Module *m, const char *name, LLVMValueRef contents);
LLVMValueRef module_string(Module *m, const char *string);
/* NULL if the blob is empty. */
LLVMValueRef module_blob(Module *m, Blob blob);

/*
 * A signature has a letter for the result, then one for each parameter: `v` is void, `i` an int,
 * `w` a 64-bit word, `d` a double and `p` a pointer.
 */

/* A function of the runtime, or a kernel. */
LLVMValueRef module_import(Module *m, const char *name, const char *signature);
/* Begins a function that this module alone sees. The last one begun must be complete. */
LLVMValueRef module_define(Module *m, const char *name, const char *signature);
LLVMValueRef module_call(Module *m, LLVMValueRef function, LLVMValueRef *args);

/* An array of words on the stack. */
LLVMValueRef module_stack_words(Module *m, int count);
LLVMValueRef module_offset(Module *m, LLVMValueRef address, size_t bytes);
void module_store(Module *m, LLVMValueRef address, size_t bytes, LLVMValueRef value);

/* A device's number in the runtime. */
static inline int runtime_device(Device device) {
    return device - DEVICE_CPU + MLRT_CPU;
}

/* descriptor.c: the runtime's name for a dtype that users can see. */
MlrtDType runtime_dtype(Context *ctx, DType dtype);
MlrtTensor runtime_tensor(Context *ctx, const char *name, const Type *type, bool is_complex);
/* globals.c: the MlrtGlobals. */
LLVMValueRef describe_globals(Module *m, int64_t *count);
/* driver.c: the MlrtDriver of an entry point. */
LLVMValueRef define_driver(Module *m, const Function *function);
/* descriptor.c: the MlrtModel, with all its drivers. */
LLVMValueRef define_descriptor(Module *m);
/* exports.c */
void define_main(Module *m, LLVMValueRef model);
void define_library(Module *m, LLVMValueRef model);
