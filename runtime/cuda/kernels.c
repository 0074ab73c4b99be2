/* Loads a model's kernels onto a GPU, and launches them. */
#include <stdlib.h>

#include "runtime/cuda/queue.h"

/* A cubin for X.y runs on X.z from z = y on. PTX runs on any GPU that is not older. */
static bool image_runs_on(const MlrtGpuImage *image, int architecture) {
    return image->architecture <= architecture &&
           (image->is_ptx || image->architecture / 10 == architecture / 10);
}

/* The newest cubin that runs, else the PTX, else NULL. */
static const MlrtGpuImage *choose_image(const MlrtModel *model, int architecture) {
    const MlrtGpuImage *cubin = NULL, *ptx = NULL;
    for (int64_t i = 0; i < model->gpu_image_count; i++) {
        const MlrtGpuImage *image = &model->gpu_images[i];
        const MlrtGpuImage **best = image->is_ptx ? &ptx : &cubin;
        if (image_runs_on(image, architecture) &&
            (!*best || image->architecture > (*best)->architecture))
            *best = image;
    }
    return cubin ? cubin : ptx;
}

/* A driver cannot compile PTX that is newer than itself. */
static bool check_image(MlrtGpu *gpu, const MlrtGpuImage *image) {
    const MlrtQueue *queue = gpu->current;
    int architecture = queue->facts.architecture;
    if (image && (!image->is_ptx || gpu->driver.version >= image->cuda_version))
        return true;
    return mlrt_fail(gpu->error,
                     "the model was not built for cuda:%d (%s, sm_%d)%s\n"
                     "help: build with `--arch sm_%d`",
                     queue->number, queue->facts.name, architecture,
                     image ? ", and the driver is too old to compile its PTX" : "", architecture);
}

void mlrt_open_kernels(MlrtGpu *gpu) {
    const MlrtModel *model = gpu->model;
    MlrtQueue *queue = gpu->current;
    const MlrtGpuImage *image = choose_image(model, queue->facts.architecture);
    if (model->gpu_image_count == 0 || !check_image(gpu, image) ||
        !MLRT_CUDA(gpu, cuModuleLoadData, &queue->module, image->data))
        return;
    queue->functions = calloc((size_t)model->gpu_kernel_count, sizeof *queue->functions);
    if (!queue->functions)
        mlrt_fail(gpu->error, "out of memory");
    for (int64_t i = 0; i < model->gpu_kernel_count; i++) {
        const MlrtGpuKernel *kernel = &model->gpu_kernels[i];
        if (kernel->name)
            MLRT_CUDA(gpu, cuModuleGetFunction, &queue->functions[i], queue->module, kernel->name);
        if (kernel->shared_bytes)
            MLRT_CUDA(gpu, cuFuncSetAttribute, queue->functions[i],
                      CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)kernel->shared_bytes);
    }
}

void mlrt_close_kernels(MlrtGpu *gpu) {
    MlrtQueue *queue = gpu->current;
    if (queue->module)
        gpu->driver.cuModuleUnload(queue->module);
    free(queue->functions);
}

static void queue_kernel(MlrtFrame *frame, int64_t index, const MlrtGpuKernel *kernel,
                         void *const *args, int64_t arg_count) {
    MlrtGpu *gpu = frame->gpu;
    void *places[MLRT_MOST_GPU_ARGUMENTS], **next = places;
    int64_t sizes[MLRT_MOST_GPU_ARGUMENTS]; /* an int parameter takes the low half of one */
    for (int64_t i = 0; i < (kernel->takes_table ? 1 : arg_count); i++)
        *next++ = (void *)&args[i];
    for (int64_t i = 0; i < kernel->size_count; i++) {
        sizes[i] = mlrt_dim(kernel->sizes[i], frame->sizes);
        *next++ = &sizes[i];
    }
    if (kernel->blocks > 0)
        MLRT_CUDA(gpu, cuLaunchKernel, gpu->current->functions[index], (unsigned)kernel->blocks, 1,
                  1, (unsigned)kernel->threads, 1, 1, (unsigned)kernel->shared_bytes,
                  mlrt_launch_stream(gpu), places, NULL);
}

static MlrtGpuKernel at_sizes(MlrtGpuKernel kernel, const int64_t *sizes) {
    for (int64_t i = 0; i < kernel.word_count; i++)
        *(int64_t *)((char *)&kernel + kernel.words[i].offset) =
            mlrt_dim(kernel.words[i].value, sizes);
    return kernel;
}

void mlrt_gpu_launch(MlrtFrame *frame, int64_t launch, int64_t kernel, void *const *args,
                     int64_t arg_count) {
    MlrtGpu *gpu = frame->gpu;
    MlrtGpuKernel sized = at_sizes(gpu->model->gpu_kernels[kernel], frame->sizes);
    double start = mlrt_start_timing(gpu);
    if (!sized.gemm.members || !mlrt_queue_matmul(gpu, kernel, &sized.gemm, args))
        queue_kernel(frame, kernel, &sized, args, arg_count);
    mlrt_count_launch(gpu);
    mlrt_stop_timing(gpu, launch, start);
}
