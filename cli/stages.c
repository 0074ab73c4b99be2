/* The stages from a description to machine code, each named for internal errors, and timed. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "cli/cli.h"

void begin_stage(Request *request, const char *name) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = (double)clock.tv_sec * 1e3 + (double)clock.tv_nsec / 1e6;
    if (request->times_stages && request->stage_start > 0)
        fprintf(stderr, "%-12s %9.1f ms\n", request->ctx->stage, now - request->stage_start);
    request->stage_start = name ? now : 0;
    if (name)
        request->ctx->stage = name;
}

Program *trace_description(Request *request) {
    Context *ctx = request->ctx;
    if (request->ctx->options.is_distributed && request->ctx->options.emit != EMIT_EXE) {
        add_help(
            ctx,
            report_error(ctx, CODE_UNSUPPORTED, (Span){0}, "a library cannot be `--distributed`"),
            "build an executable, and start it with `mpirun`");
        context_abandon(ctx);
    }
    begin_stage(request, FRONTEND_STAGE);
    return load_description(ctx);
}

void run_stage(Request *request, const Pass *pass, Program *program) {
    begin_stage(request, pass->name);
    run_pass(pass, program);
}

static int checking_pass_count(void) {
    int count = 1;
    while (strcmp(pass_at(count - 1)->name, LAST_CHECKING_PASS) != 0)
        count++;
    return count;
}

void run_checking_passes(Request *request, Program *program) {
    for (int i = 0; i < checking_pass_count(); i++)
        run_stage(request, pass_at(i), program);
}

void run_lowering_passes(Request *request, Program *program) {
    for (int i = checking_pass_count(); i < pass_count(); i++)
        run_stage(request, pass_at(i), program);
}

bool uses_gpu(const Program *program) {
    for (Device device = DEVICE_CUDA; device < DEVICE_END; device++)
        if (program->plan->uses_device[device])
            return true;
    return false;
}

MachineCode generate_code(Request *request, const Program *program, const Blob *weights,
                          CpuFormat format) {
    MachineCode code;
    CudaCode cuda;
    CpuTarget target = cpu_target(request->ctx);
    HostInput input = {program, &target, &code.cpu, .weights = weights,
                       .is_library = request->ctx->options.emit != EMIT_EXE};
    if (uses_gpu(program)) {
        begin_stage(request, "cuda");
        cuda = cuda_compile(program);
        input.cuda = &cuda;
    }
    begin_stage(request, "cpu");
    code.cpu = cpu_compile(program, &target, format);
    begin_stage(request, "host");
    code.host = host_compile(&input, format);
    return code;
}
