/* Puts a model's GPU kernels into one CUDA program, and describes how each is launched. */
#include "codegen/cuda/cuda.h"

#include <ctype.h>
#include <inttypes.h>

#include "codegen/cuda/attention.h"
#include "codegen/cuda/epilogue.h"
#include "codegen/cuda/gemm.h"
#include "codegen/cuda/joined.h"
#include "codegen/cuda/loop.h"
#include "codegen/cuda/matmul.h"
#include "codegen/cuda/nvrtc.h"
#include "codegen/cuda/sort.h"

enum { LONGEST_QUOTE = 160 };

typedef struct {
    Source source;
    Precision precision;
    int64_t *member_blocks; /* by kernel: 0 until a joined kernel has needed it */
} ProgramWriter;

/* Quotes the model's line, without what could end the comment early or carry it on. */
static void write_origin(Source *s, const Kernel *kernel) {
    text_append(&s->text, "\n");
    int line = kernel->origin ? kernel->origin->span.line : 0;
    if (line == 0)
        return;
    const char *text = source_line(s->ctx, line);
    while (isspace((unsigned char)*text))
        text++;
    text_printf(&s->text, "// Line %d: ", line);
    for (int i = 0; text[i] && i < LONGEST_QUOTE; i++) {
        bool is_plain = text[i] >= ' ' && text[i] <= '~' && text[i] != '\\';
        text_append_bytes(&s->text, is_plain ? &text[i] : ".", 1);
    }
    text_append(&s->text, "\n");
}

static void write_domain(Source *s, const Kernel *kernel) {
    const char *rows = source_extents(s, kernel, AXIS_OUTER);
    if (kernel_axes_of(kernel, AXIS_PIECE))
        rows = source_format(s, "%s x %s", rows, source_extents(s, kernel, AXIS_PIECE));
    if (kernel_axes_of(kernel, AXIS_INNER))
        source_put(s, "// Rows %s of columns %s.", rows, source_extents(s, kernel, AXIS_INNER));
    else
        source_put(s, "// Each element of %s.", rows);
}

static void write_members(ProgramWriter *w, const Kernel *kernel) {
    VEC_EACH (item, kernel->members) {
        const Kernel *member = *item;
        if (w->member_blocks[member->index])
            continue;
        write_origin(&w->source, member);
        write_domain(&w->source, member);
        w->member_blocks[member->index] =
            dim_fixed(write_loop_kernel(&w->source, member, true).blocks);
    }
}

static Grid write_function(ProgramWriter *w, const Kernel *kernel, const MlrtGemm *call) {
    Source *s = &w->source;
    if (call->members)
        return write_loop_kernel(s, bias_addition(s->ctx->arena, kernel), false);
    if (kernel->kind == KERNEL_JOINED)
        return write_joined_kernel(s, kernel, w->member_blocks);
    if (kernel->kind == KERNEL_ATTENTION)
        return write_attention_kernel(s, kernel);
    if (kernel->kind == KERNEL_MATMUL)
        return write_matmul_kernel(s, kernel, w->precision);
    write_domain(s, kernel);
    return kernel->kind == KERNEL_SORT ? write_sort_kernel(s, kernel)
                                       : write_loop_kernel(s, kernel, false);
}

static void write_kernel(ProgramWriter *w, const Kernel *kernel, CudaKernel *out) {
    Source *s = &w->source;
    MlrtGpuKernel *launch = &out->launch;
    if (kernel->kind == KERNEL_JOINED)
        write_members(w, kernel);
    write_origin(s, kernel);
    if (describe_call(s->ctx, kernel, w->precision, out)) {
        print_call(kernel, &launch->gemm, &s->text);
        if (!launch->gemm.bias.element_bytes)
            return;
    }
    Grid grid = write_function(w, kernel, &launch->gemm);
    GpuSizes sizes = source_take_sizes(s);
    VEC_EACH (size, sizes)
        VEC_PUSH(s->ctx->arena, out->sizes, *size);
    if (kernel->params.count + sizes.count > MOST_GPU_PARAMS)
        internal_error(s->ctx, "%s has %d parameters", kernel->name,
                       kernel->params.count + sizes.count);
    if (dim_max(grid.blocks) > INT32_MAX)
        fail_at(s->ctx, CODE_LIMIT, kernel->origin->span,
                "this needs %" PRId64 " blocks of threads, and the limit on a GPU is %d",
                dim_max(grid.blocks), INT32_MAX);
    launch->name = kernel->name;
    launch->threads = grid.threads;
    launch->shared_bytes = grid.shared_bytes;
    launch->takes_table = kernel->kind == KERNEL_JOINED;
    set_word(s->ctx->arena, out, &launch->blocks, grid.blocks);
}

/* By kernel. One that only joined kernels run needs no entry of its own. */
static bool *find_launched(const Program *program) {
    bool *is_launched = NEW_ARRAY(program->ctx->arena, bool, program->plan->kernels.count);
    VEC_EACH (kernel, program->plan->kernels) {
        is_launched[(*kernel)->index] = true;
        VEC_EACH (member, (*kernel)->members)
            is_launched[(*member)->index] = false;
    }
    VEC_EACH (function, program->functions)
        VEC_EACH (launch, (*function)->schedule->launches)
            if (launch->kernel)
                is_launched[launch->kernel->index] = true;
    return is_launched;
}

/* Gives the launch of each kernel, by its index. */
static CudaKernel *write_program(const Program *program, Text *out) {
    Context *ctx = program->ctx;
    ctx->stage = "cuda";
    int count = program->plan->kernels.count;
    ProgramWriter w = {.source = {.ctx = ctx, .text = {.arena = ctx->arena}},
                       .precision = ctx->options.precision,
                       .member_blocks = NEW_ARRAY(ctx->arena, int64_t, count)};
    CudaKernel *launches = NEW_ARRAY(ctx->arena, CudaKernel, count);
    const bool *is_launched = find_launched(program);
    VEC_EACH (kernel, program->plan->kernels)
        if (is_launched[(*kernel)->index] && (*kernel)->on_gpu && !kernel_is_collective(*kernel))
            write_kernel(&w, *kernel, &launches[(*kernel)->index]);

    text_printf(out, "// The GPU kernels of %s. Compile them with --fmad=false.\n", program->name);
    print_prelude(&w.source, out);
    text_append(out, text_string(&w.source.text));
    return launches;
}

void cuda_print_source(const Program *program, Text *out) {
    write_program(program, out);
}

void cuda_print_ptx(const Program *program, Text *out) {
    Text source = {.arena = program->ctx->arena};
    write_program(program, &source);
    text_append(out, nvrtc_compile_ptx(program->ctx, source.data));
}

CudaCode cuda_compile(const Program *program) {
    Text source = {.arena = program->ctx->arena};
    CudaCode code = {.kernels = write_program(program, &source)};
    bool has_code = false;
    for (int i = 0; i < program->plan->kernels.count; i++)
        has_code |= code.kernels[i].launch.name != NULL;
    if (has_code)
        nvrtc_compile_images(program->ctx, source.data, &code);
    return code;
}
