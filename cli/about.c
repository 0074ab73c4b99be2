/* The commands that describe the compiler and the machine: ops, passes and doctor. */
#include <llvm-c/Core.h>

#include "cli/cli.h"
#include "codegen/toolchain.h"

void command_ops(Request *request) {
    list_operations(&request->out);
}

void command_passes(Request *request) {
    for (int i = 0; i < pass_count(); i++)
        text_printf(&request->out, "%-12s %s\n", pass_at(i)->name, pass_at(i)->summary);
}

void command_doctor(Request *request) {
    Text *out = &request->out;
    unsigned major, minor, patch;
    LLVMGetVersion(&major, &minor, &patch);
    CpuTarget target = cpu_target(request->ctx);
    text_printf(out, "mlower: %s\nLLVM: %u.%u.%u\n", MLOWER_VERSION, major, minor, patch);
    text_printf(out, "CPU: %s, with %d-bit vectors\n", target.name, 8 * target.vector_bytes);
    bool can_link = describe_toolchain(request->ctx, out);
    cuda_describe_machine(out);
    if (!can_link)
        report_error(request->ctx, CODE_TOOLCHAIN, (Span){0},
                     "no model can be built without a linker");
}
