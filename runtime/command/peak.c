/* What the machine can do at best: multiplying and adding in registers, and streaming memory. */
#include <math.h>
#include <string.h>

#include "runtime/command/profile.h"
#include "runtime/machine.h"

enum { CHAINS = 12, ROUNDS = 1 << 19, TRIALS = 5, STREAM_TASKS = 64 };
#define STREAM_BYTES (256 * MLRT_MIB)

/* Enough independent chains to fill the pipelines. The result is stored so that they are run. */
#define DEFINE_ARITHMETIC(name, lanes, attributes)                                                 \
    attributes static void name(void *const *args, int64_t task, void *scratch) {                  \
        typedef float Vector __attribute__((vector_size(4 * (lanes))));                            \
        (void)scratch;                                                                             \
        float *results = args[0];                                                                  \
        Vector sums[CHAINS], factor = (Vector){0} + results[task];                                 \
        for (int i = 0; i < CHAINS; i++)                                                           \
            sums[i] = factor + (float)i;                                                           \
        for (int round = 0; round < ROUNDS; round++)                                               \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] =                    \
                sums[i] * factor + factor;                                                         \
        for (int i = 0; i < CHAINS; i++)                                                           \
            results[task] += sums[i][0] + sums[i][(lanes) - 1];                                    \
    }

DEFINE_ARITHMETIC(arithmetic_128, 4, )
#if defined(__x86_64__)
DEFINE_ARITHMETIC(arithmetic_256, 8, __attribute__((target("avx2,fma"))))
DEFINE_ARITHMETIC(arithmetic_512, 16, __attribute__((target("avx512f"))))
#endif

static double best_seconds(MlrtEngine *engine, const MlrtJob *job) {
    double best = INFINITY;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = mlrt_now();
        mlrt_pool_run(engine->pool, job, 1);
        best = fmin(best, mlrt_now() - start);
    }
    return best;
}

static double cpu_flops(MlrtEngine *engine) {
    float results[MLRT_MAX_THREADS] = {0};
    void *args[] = {results};
    MlrtJob job = {arithmetic_128, args, mlrt_pool_threads(engine->pool), 0};
    int lanes = 4;
#if defined(__x86_64__)
    if (mlrt_model_uses(engine->model, "avx512f")) {
        job.kernel = arithmetic_512;
        lanes = 16;
    } else if (mlrt_model_uses(engine->model, "avx2") && mlrt_model_uses(engine->model, "fma")) {
        job.kernel = arithmetic_256;
        lanes = 8;
    }
#endif
    return 2.0 * lanes * CHAINS * ROUNDS * (double)job.task_count / best_seconds(engine, &job);
}

static void increment(void *const *args, int64_t task, void *scratch) {
    const int64_t count = STREAM_BYTES / STREAM_TASKS / (int64_t)sizeof(uint32_t);
    uint32_t *words = (uint32_t *)args[0] + task * count;
    (void)scratch;
    for (int64_t i = 0; i < count; i++)
        words[i]++;
}

static double cpu_bytes(MlrtEngine *engine) {
    MlrtError no_room = {0};
    MlrtArena arena = {.error = &no_room};
    void *args[] = {mlrt_allocate_pages(&arena, STREAM_BYTES)};
    MlrtJob job = {increment, args, STREAM_TASKS, 0};
    double rate = args[0] ? 2.0 * STREAM_BYTES / best_seconds(engine, &job) : 0;
    mlrt_arena_free(&arena);
    return rate;
}

static double gpu_bytes(MlrtEngine *engine, int device) {
    const MlrtGpuBackend *backend = engine->model->gpu;
    MlrtGpu *gpu = engine->frame.gpu;
    int64_t bytes = MIN(STREAM_BYTES, backend->free_bytes(gpu, device) / 4);
    char *memory = bytes > 0 ? backend->allocate(gpu, device, 2 * bytes) : NULL;
    if (!memory)
        return 0;
    backend->clear(gpu, device, memory, bytes);
    double best = INFINITY;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = mlrt_now();
        backend->move(gpu, device, memory + bytes, memory, bytes);
        backend->mark(gpu, 0);
        backend->wait(gpu, 0);
        best = fmin(best, mlrt_now() - start);
    }
    backend->release(gpu, device, memory);
    return 2.0 * (double)bytes / best;
}

MlrtPeak mlrt_measure_peak(MlrtEngine *engine, int device) {
    if (device != MLRT_CPU)
        return (MlrtPeak){.bytes = gpu_bytes(engine, device)};
    return (MlrtPeak){.flops = cpu_flops(engine), .bytes = cpu_bytes(engine)};
}
