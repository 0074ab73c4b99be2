/* Compiles and runs the bench's kernels with the CUDA back end, through its own runtime. */
#include "tests/kernels/bench.h"

#include "codegen/cuda/cuda.h"
#include "runtime/gpu.h"

enum { DEVICE = 1, WIDEST_ACCESS = 16 };

typedef struct GpuBench {
    MlrtModel model;
    MlrtError error;
    MlrtFrame frame; /* its `inputs` are the arguments of `kernel` */
    const Kernel *kernel;
} GpuBench;

static void require_success(Bench *bench) {
    if (bench->gpu->error.failed)
        fail_at(bench->ctx, CODE_TOOLCHAIN, (Span){0}, "%s", bench->gpu->error.message);
}

static void move_to_gpu(Bench *bench, Kernel *kernel) {
    kernel->on_gpu = true;
    for (int i = 0; i < kernel->params.count; i++) {
        Param *param = &kernel->params.items[i];
        param->alignment = random_below(bench, 6)   ? WIDEST_ACCESS
                           : random_below(bench, 2) ? WIDEST_ACCESS / 2
                                                    : dtype_bytes(param->dtype);
        param->is_read |= kernel->kind == KERNEL_SORT && i == 0;
        param->is_written |= kernel->kind == KERNEL_SORT && i == 1;
    }
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_CHECK)
            kernel->params.items[expr->access.param].is_written = true;
}

void compile_gpu_trials(Bench *bench) {
    Arena *arena = bench->ctx->arena;
    Plan plan = {0};
    VEC_EACH (trial, bench->trials) {
        move_to_gpu(bench, &(*trial)->kernel);
        VEC_PUSH(arena, plan.kernels, &(*trial)->kernel);
    }
    Program program = {.ctx = bench->ctx, .name = "trials", .plan = &plan};
    /* The random kernels' numbers are small enough for tf32 to hold exactly. */
    bench->ctx->options.precision = random_below(bench, 2) ? PRECISION_TF32 : PRECISION_FP32;
    CudaCode code = cuda_compile(&program);

    MlrtGpuImage *images = NEW_ARRAY(arena, MlrtGpuImage, code.images.count);
    for (int i = 0; i < code.images.count; i++) {
        const CudaImage *image = &code.images.items[i];
        images[i] = (MlrtGpuImage){.architecture = image->architecture,
                                   .is_ptx = image->is_ptx,
                                   .data = image->bytes.data,
                                   .cuda_version = image->cuda_version};
    }
    MlrtGpuKernel *kernels = NEW_ARRAY(arena, MlrtGpuKernel, plan.kernels.count);
    for (int i = 0; i < plan.kernels.count; i++)
        kernels[i] = code.kernels[i].launch;
    GpuBench *gpu = bench->gpu = NEW(arena, GpuBench);
    gpu->model = (MlrtModel){.devices[DEVICE].is_used = true,
                             .gpu_kernel_count = plan.kernels.count,
                             .gpu_kernels = kernels,
                             .gpu_image_count = code.images.count,
                             .gpu_images = images};
    gpu->frame.gpu = mlrt_cuda_backend.open(&gpu->model, MLRT_ALONE, &gpu->error);
    require_success(bench);
}

static void launch(MlrtFrame *frame) {
    const Kernel *kernel = ((GpuBench *)((char *)frame - offsetof(GpuBench, frame)))->kernel;
    mlrt_gpu_launch(frame, 0, kernel->index, (void *const *)frame->inputs, kernel->params.count);
}

/* Each buffer is no better aligned than its parameter says, and ends where its allocation does. */
void run_gpu_trial(Bench *bench, const Trial *trial) {
    const MlrtGpuBackend *backend = &mlrt_cuda_backend;
    MlrtFrame *frame = &bench->gpu->frame;
    const Param *params = trial->kernel.params.items;
    char **args = NEW_ARRAY(bench->ctx->arena, char *, trial->buffers.count);
    for (int i = 0; i < trial->buffers.count; i++) {
        const Guarded *buffer = &trial->buffers.items[i];
        int64_t bytes = (int64_t)buffer->bytes;
        args[i] = backend->allocate(frame->gpu, DEVICE, params[i].alignment + bytes);
        require_success(bench);
        args[i] += params[i].alignment;
        backend->write(frame->gpu, DEVICE, args[i], buffer->data, bytes);
    }
    frame->inputs = (const void *const *)args;
    bench->gpu->kernel = &trial->kernel;
    /* One body launches every trial, so it must not become a graph; a profile sees to that. */
    double seconds = 0;
    backend->profile(frame->gpu, &seconds);
    mlrt_gpu_segment(frame, DEVICE, launch, NULL, 0);
    backend->profile(frame->gpu, NULL);
    for (int i = 0; i < trial->buffers.count; i++) {
        const Guarded *buffer = &trial->buffers.items[i];
        backend->read(frame->gpu, DEVICE, buffer->data, args[i], (int64_t)buffer->bytes);
        backend->release(frame->gpu, DEVICE, args[i] - params[i].alignment);
    }
    require_success(bench);
}

void release_gpu_trials(Bench *bench) {
    mlrt_cuda_backend.close(bench->gpu->frame.gpu);
}
