/* Opens the host's LLVM module, has it filled, and emits it. Holds what its writers share. */
#include "codegen/module.h"

#include <string.h>

LLVMValueRef module_word(const Module *m, int64_t value) {
    return LLVMConstInt(m->word, (unsigned long long)value, true);
}

LLVMValueRef module_constant(Module *m, const char *name, LLVMValueRef contents) {
    LLVMValueRef global = LLVMAddGlobal(m->module, LLVMTypeOf(contents), name);
    LLVMSetInitializer(global, contents);
    LLVMSetGlobalConstant(global, true);
    LLVMSetLinkage(global, LLVMPrivateLinkage);
    return global;
}

LLVMValueRef module_string(Module *m, const char *string) {
    LLVMValueRef global = table_get(&m->strings, string);
    if (!global) {
        LLVMValueRef bytes = LLVMConstStringInContext(m->llvm, string, strlen(string), false);
        global = module_constant(m, "string", bytes);
        table_set(&m->strings, string, global);
    }
    return global;
}

LLVMValueRef module_blob(Module *m, Blob blob) {
    if (!blob.bytes)
        return NULL;
    VEC_PUSH(m->arena, m->code.blobs, blob);
    LLVMValueRef global = LLVMAddGlobal(m->module, LLVMInt8TypeInContext(m->llvm), blob.symbol);
    LLVMSetVisibility(global, LLVMHiddenVisibility);
    return global;
}

static LLVMTypeRef letter_type(const Module *m, char letter) {
    switch (letter) {
    case 'v': return LLVMVoidTypeInContext(m->llvm);
    case 'i': return LLVMInt32TypeInContext(m->llvm);
    case 'w': return m->word;
    case 'd': return LLVMDoubleTypeInContext(m->llvm);
    default: return m->pointer;
    }
}

static LLVMValueRef add_function(Module *m, const char *name, const char *signature) {
    unsigned count = strlen(signature);
    LLVMTypeRef *types = NEW_ARRAY(m->arena, LLVMTypeRef, count);
    for (unsigned i = 0; i < count; i++)
        types[i] = letter_type(m, signature[i]);
    return LLVMAddFunction(m->module, name, LLVMFunctionType(*types, types + 1, count - 1, false));
}

LLVMValueRef module_import(Module *m, const char *name, const char *signature) {
    LLVMValueRef function = LLVMGetNamedFunction(m->module, name);
    if (!function) {
        function = add_function(m, name, signature);
        LLVMSetVisibility(function, LLVMHiddenVisibility);
    }
    return function;
}

LLVMValueRef module_define(Module *m, const char *name, const char *signature) {
    LLVMValueRef function = add_function(m, name, signature);
    LLVMSetLinkage(function, LLVMInternalLinkage);
    LLVMPositionBuilderAtEnd(m->builder, LLVMAppendBasicBlockInContext(m->llvm, function, ""));
    return function;
}

LLVMValueRef module_call(Module *m, LLVMValueRef function, LLVMValueRef *args) {
    LLVMTypeRef type = LLVMGlobalGetValueType(function);
    return LLVMBuildCall2(m->builder, type, function, args, LLVMCountParamTypes(type), "");
}

LLVMValueRef module_stack_words(Module *m, int count) {
    return LLVMBuildAlloca(m->builder, LLVMArrayType(m->word, count), "");
}

LLVMValueRef module_offset(Module *m, LLVMValueRef address, size_t bytes) {
    if (!bytes)
        return address;
    LLVMValueRef offset = module_word(m, (int64_t)bytes);
    return LLVMBuildGEP2(m->builder, LLVMInt8TypeInContext(m->llvm), address, &offset, 1, "");
}

void module_store(Module *m, LLVMValueRef address, size_t bytes, LLVMValueRef value) {
    LLVMBuildStore(m->builder, value, module_offset(m, address, bytes));
}

static void open_module(Module *m, LLVMTargetMachineRef machine) {
    m->llvm = LLVMContextCreate();
    m->module = create_module("host", m->llvm, machine);
    m->builder = LLVMCreateBuilderInContext(m->llvm);
    m->word = LLVMInt64TypeInContext(m->llvm);
    m->pointer = LLVMPointerTypeInContext(m->llvm, 0);
}

HostCode host_compile(const HostInput *input, CpuFormat format) {
    Context *ctx = input->program->ctx;
    Module m = {.input = input, .program = input->program, .arena = ctx->arena};
    m.dims.arena = m.strings.arena = m.lines.arena = m.quotes.arena = m.code.file.arena =
        ctx->arena;

    /*
     * This code runs before the runtime has checked the CPU, so it may use no extension. It is
     * long and has no loop: optimising it would cost much, and gain nothing.
     */
    CpuTarget baseline = {.triple = input->target->triple, .llvm_cpu = "generic", .features = ""};
    LLVMTargetMachineRef machine = cpu_target_machine(&baseline, LLVMCodeGenLevelNone);
    open_module(&m, machine);

    LLVMValueRef model = define_descriptor(&m);
    (input->is_library ? define_library : define_main)(&m, model);
    const char *failure =
        take_translation(translate_module(m.module, machine, format), &m.code.file);

    LLVMDisposeBuilder(m.builder);
    LLVMDisposeModule(m.module);
    LLVMContextDispose(m.llvm);
    LLVMDisposeTargetMachine(machine);
    if (failure)
        internal_error(ctx, "LLVM cannot emit the host driver: %s", failure);
    return m.code;
}
