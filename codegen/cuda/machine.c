/* What `mlower doctor` says of CUDA. It loads each library as a build or a built model would. */
#include "codegen/cuda/cuda.h"

#include <string.h>

#include "runtime/cuda/nvidia.h"

static void print_failure(Text *out, const char *title, MlrtError *error) {
    text_printf(out, "%s: ", title);
    for (const char *line = error->message; *line;) {
        size_t length = strcspn(line, "\n");
        text_printf(out, "%s%.*s\n", line == error->message ? "" : "  ", (int)length, line);
        line += length + (line[length] == '\n');
    }
    error->failed = false;
}

static void describe_gpus(Text *out, const MlrtCudaDriver *driver, MlrtError *error) {
    for (int number = 0; number < driver->gpu_count; number++) {
        MlrtGpuFacts gpu;
        if (mlrt_query_gpu(driver, number, &gpu, error))
            text_printf(out, "GPU cuda:%d: %s, sm_%d, %zu MiB\n", number, gpu.name,
                        gpu.architecture, gpu.total_bytes >> 20);
        else
            print_failure(out, "GPU", error);
    }
}

void cuda_describe_machine(Text *out) {
    MlrtError error = {0};
    MlrtNvrtc nvrtc;
    if (mlrt_load_nvrtc(&nvrtc, &error)) {
        text_printf(out, "NVRTC: %d.%d, %s\n", mlrt_cuda_major(nvrtc.version),
                    mlrt_cuda_minor(nvrtc.version), nvrtc.path);
    } else {
        mlrt_error_append(&error, "\nhelp: " MLRT_TOOLKIT_HELP);
        print_failure(out, "NVRTC", &error);
    }

    MlrtCudaDriver driver;
    bool has_driver = mlrt_load_cuda_driver(&driver, &error);
    if (has_driver)
        text_printf(out, "driver: for CUDA %d.%d\n", mlrt_cuda_major(driver.version),
                    mlrt_cuda_minor(driver.version));
    else
        print_failure(out, "driver", &error);

    MlrtCublas cublas;
    if (mlrt_load_cublas(&cublas, has_driver ? driver.version : 1000 * MLRT_NEWEST_CUDA, &error))
        text_printf(out, "cuBLAS: %s\n", cublas.path);
    else
        print_failure(out, "cuBLAS", &error);

    if (has_driver)
        describe_gpus(out, &driver, &error);
}
