/* The commands that look inside a compilation: check, explain, dump and opt. */
#include <string.h>

#include "cli/cli.h"
#include "frontend/syntax/source.h"
#include "ir/dot.h"
#include "ir/parse.h"
#include "ir/print.h"
#include "passes/explain.h"

enum { MAX_IR_BYTES = 1 << 30, CONFLICT_DEPTH = 2 };

/* A picture by modules shows the program as this pass leaves it. */
#define PLACEMENT_PASS "devices"

void command_check(Request *request) {
    run_checking_passes(request, trace_description(request));
    if (request->ctx->options.cpu || request->ctx->options.target)
        cpu_target(request->ctx);
}

void command_explain(Request *request) {
    Program *program = trace_description(request);
    run_checking_passes(request, program);
    const char *name = request->operands.count > 1 ? request->operands.items[1] : NULL;
    begin_stage(request, "explain");
    explain_program(program, name, request->as_json, &request->out);
}

/* The program with only the variants of one entry point, and the kernels that they launch. */
static Program narrowed(const Program *program, const char *entry) {
    Arena *arena = program->ctx->arena;
    Program part = *program;
    part.functions = (Functions){0};
    VEC_EACH (function, program->functions)
        if (strcmp((*function)->name, entry) == 0)
            VEC_PUSH(arena, part.functions, *function);
    if (!program->plan)
        return part;
    Table launched = {.arena = arena};
    VEC_EACH (function, part.functions)
        VEC_EACH (launch, (*function)->schedule->launches)
            *table_slot(&launched, &launch->kernel, sizeof launch->kernel) = launch;
    part.plan = NEW(arena, Plan);
    VEC_EACH (kernel, program->plan->kernels)
        if (table_find(&launched, kernel, sizeof *kernel))
            VEC_PUSH(arena, part.plan->kernels, *kernel);
    return part;
}

static _Noreturn void refuse_entry(const Program *program, const char *entry, const char *stage) {
    Context *ctx = program->ctx;
    Text names = {.arena = ctx->arena};
    Table listed = {.arena = ctx->arena};
    VEC_EACH (function, program->functions) {
        if (!table_get(&listed, (*function)->name))
            text_printf(&names, "%s`%s`", names.length ? ", " : "", (*function)->name);
        table_set(&listed, (*function)->name, *function);
    }
    add_help(ctx,
             report_error(ctx, CODE_UNKNOWN_NAME, (Span){0},
                          "there is no entry point `%s` after `%s`", entry, stage),
             "there are %s", text_string(&names));
    context_abandon(ctx);
}

/* Prints the program if this is a stage that was asked for. True when it is the only one. */
static bool dump_after(Request *request, const Program *program, const char *stage) {
    const char *last = pass_at(pass_count() - 1)->name;
    const char *wanted = request->after ? request->after : request->depth ? PLACEMENT_PASS : last;
    bool wants_all = strcmp(wanted, "all") == 0, is_dot = request->format == FORMAT_DOT;
    if (!wants_all && strcmp(wanted, stage) != 0)
        return false;
    const char *entry =
        !request->entry && request->depth ? entry_name(ENTRY_INFER) : request->entry;
    Program shown = entry ? narrowed(program, entry) : *program;
    if (entry && !shown.functions.count) {
        if (wants_all && stage != last)
            return false; /* a later pass may make it */
        refuse_entry(program, entry, stage);
    }
    if (wants_all)
        text_printf(&request->out, "%s after %s\n", is_dot ? "//" : ";", stage);
    if (request->depth)
        print_module_dot(shown.functions.items[0], request->depth, NULL, &request->out);
    else
        (is_dot ? print_dot : print_program)(&shown, &request->out);
    flush_output(request);
    return !wants_all;
}

typedef struct {
    Request *request;
    Program *program;
} Dump;

static void dump_stages(void *argument) {
    const Dump *dump = argument;
    bool is_done = dump_after(dump->request, dump->program, FRONTEND_STAGE);
    for (int i = 0; i < pass_count() && !is_done; i++) {
        run_stage(dump->request, pass_at(i), dump->program);
        is_done = dump_after(dump->request, dump->program, pass_at(i)->name);
    }
}

static void dump_graph(Request *request) {
    Program *program = trace_description(request);
    if (context_protect(request->ctx, dump_stages, &(Dump){request, program}))
        return;
    if (request->format == FORMAT_DOT && program->conflicting)
        print_module_dot(program->conflicting, request->depth ? request->depth : CONFLICT_DEPTH,
                         program->conflict_marks, &request->out);
    context_abandon(request->ctx);
}

static Program *scheduled_program(Request *request) {
    Program *program = trace_description(request);
    run_checking_passes(request, program);
    run_lowering_passes(request, program);
    return program;
}

static void dump_cpu_code(Request *request, CpuFormat format) {
    MachineCode code = generate_code(request, scheduled_program(request), NULL, format);
    VEC_EACH (file, code.cpu.files)
        text_printf(&request->out, "%s\n", text_string(file));
    text_append(&request->out, text_string(&code.host.file));
}

/* Whoever asks for the GPU code of a description that names no GPU means `--device cuda`. */
static Program *gpu_program(Request *request) {
    Program *program = scheduled_program(request);
    if (uses_gpu(program) || request->ctx->options.device)
        return program;
    request->ctx->options.device = "cuda";
    return scheduled_program(request);
}

void command_dump(Request *request) {
    switch (request->format) {
    case FORMAT_IR:
    case FORMAT_DOT: dump_graph(request); break;
    case FORMAT_LLVM: dump_cpu_code(request, CPU_LLVM_IR); break;
    case FORMAT_ASM: dump_cpu_code(request, CPU_ASSEMBLY); break;
    case FORMAT_CUDA: cuda_print_source(gpu_program(request), &request->out); break;
    case FORMAT_PTX: cuda_print_ptx(gpu_program(request), &request->out); break;
    }
}

static void read_ir(Context *ctx) {
    Text text = {.arena = ctx->arena};
    int error = text_append_file(&text, ctx->path, MAX_IR_BYTES);
    if (error)
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot read the file: %s", strerror(error));
    if (text.length > MAX_IR_BYTES)
        fail_at(ctx, CODE_LIMIT, (Span){0}, "the file has more than %d bytes", MAX_IR_BYTES);
    decode_source(ctx, text_string(&text), text.length);
}

void command_opt(Request *request) {
    Context *ctx = request->ctx;
    begin_stage(request, "parse");
    read_ir(ctx);
    Program *program = parse_program(ctx);
    VEC_EACH (name, request->pass_names)
        run_stage(request, pass_named(*name), program);
    print_program(program, &request->out);
}
