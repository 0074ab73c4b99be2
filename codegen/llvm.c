/* Makes LLVM modules for a machine, and turns them into objects or text. */
#include "codegen/llvm.h"

#include <llvm-c/Analysis.h>
#include <string.h>

const char *take_message(Arena *arena, char *message) {
    const char *copy = arena_string(arena, message, strlen(message));
    LLVMDisposeMessage(message);
    return copy;
}

LLVMModuleRef create_module(const char *name, LLVMContextRef context,
                            LLVMTargetMachineRef machine) {
    LLVMModuleRef module = LLVMModuleCreateWithNameInContext(name, context);
    char *triple = LLVMGetTargetMachineTriple(machine);
    LLVMSetTarget(module, triple);
    LLVMDisposeMessage(triple);
    LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine);
    LLVMSetModuleDataLayout(module, layout);
    LLVMDisposeTargetData(layout);
    return module;
}

Translation translate_module(LLVMModuleRef module, LLVMTargetMachineRef machine, CpuFormat format) {
    Translation result = {0};
    if (LLVMVerifyModule(module, LLVMReturnStatusAction, NULL)) {
        LLVMVerifyModule(module, LLVMReturnStatusAction, &result.error);
    } else if (format == CPU_LLVM_IR) {
        char *text = LLVMPrintModuleToString(module);
        result.output = LLVMCreateMemoryBufferWithMemoryRangeCopy(text, strlen(text), "");
        LLVMDisposeMessage(text);
    } else {
        LLVMCodeGenFileType type = format == CPU_OBJECT ? LLVMObjectFile : LLVMAssemblyFile;
        LLVMMemoryBufferRef output;
        if (LLVMTargetMachineEmitToMemoryBuffer(machine, module, type, &result.error, &output) == 0)
            result.output = output;
    }
    return result;
}

const char *take_translation(Translation translation, Text *out) {
    if (!translation.output)
        return take_message(out->arena, translation.error);
    text_append_bytes(out, LLVMGetBufferStart(translation.output),
                      LLVMGetBufferSize(translation.output));
    LLVMDisposeMemoryBuffer(translation.output);
    return NULL;
}
