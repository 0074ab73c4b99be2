/* Runs NVRTC over a model's one program, with a thread for each architecture. */
#include "codegen/cuda/nvrtc.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda/nvidia.h"

enum { THREAD_STACK_BYTES = 64 << 20, FIRST_WITH_TF32_AND_BF16 = 80 };

typedef struct {
    const MlrtNvrtc *nvrtc;
    const char *source;
    int architecture;
    bool wants_cubin, wants_ptx;
    pthread_t thread;
    bool has_thread;
    nvrtcProgram program;
    nvrtcResult result;
} Compilation;

typedef VEC(Compilation) Compilations;

static MlrtNvrtc load_nvrtc(Context *ctx) {
    MlrtNvrtc nvrtc;
    MlrtError error = {0};
    if (mlrt_load_nvrtc(&nvrtc, &error))
        return nvrtc;
    Diagnostic *diagnostic = report_error(ctx, CODE_TOOLCHAIN, (Span){0}, "%s", error.message);
    add_help(ctx, diagnostic, MLRT_TOOLKIT_HELP);
    context_abandon(ctx);
}

static bool needs_narrow_matmuls(const Options *options) {
    return options->precision != PRECISION_FP32 || options->quantization;
}

/*
 * Each generation of GPUs gets a cubin, as a driver cannot compile PTX that is newer than itself.
 * One for X.0 serves every X.y.
 */
static bool is_default_architecture(int number, const Options *options) {
    return number == 80 || number == 90 || number == 100 || number == 120 ||
           (number == 75 && !needs_narrow_matmuls(options));
}

static Ints supported_architectures(Arena *arena, const MlrtNvrtc *nvrtc) {
    Ints known = {0};
    nvrtc->nvrtcGetNumSupportedArchs(&known.count);
    known.items = NEW_ARRAY(arena, int, known.count);
    nvrtc->nvrtcGetSupportedArchs(known.items);
    return known;
}

/* As nvcc spells them: `sm_90` is a cubin, and `compute_90` is PTX. */
static const char *architecture_name(Arena *arena, int number, bool is_cubin) {
    return arena_printf(arena, "%s_%d", is_cubin ? "sm" : "compute", number);
}

static bool is_named(Context *ctx, int number, bool is_cubin) {
    VEC_EACH (name, ctx->options.architectures)
        if (strcmp(*name, architecture_name(ctx->arena, number, is_cubin)) == 0)
            return true;
    return false;
}

static void check_architecture(Context *ctx, const MlrtNvrtc *nvrtc, Ints known, const char *name) {
    Text all = {.arena = ctx->arena};
    VEC_EACH (number, known) {
        const char *cubin = architecture_name(ctx->arena, *number, true);
        if (!strcmp(name, cubin) || !strcmp(name, architecture_name(ctx->arena, *number, false)))
            return;
        text_printf(&all, "%s%s", all.length ? ", " : "", cubin);
    }
    Diagnostic *diagnostic = report_error(
        ctx, CODE_TOOLCHAIN, (Span){0}, "NVRTC %d.%d cannot compile for the architecture `%s`",
        mlrt_cuda_major(nvrtc->version), mlrt_cuda_minor(nvrtc->version), name);
    add_help(ctx, diagnostic, "give `--arch` some of %s", text_string(&all));
    context_abandon(ctx);
}

/* Oldest first, as NVRTC lists them, and each once. */
static Compilations choose_jobs(Context *ctx, const MlrtNvrtc *nvrtc, const char *source) {
    const Options *options = &ctx->options;
    Ints known = supported_architectures(ctx->arena, nvrtc);
    VEC_EACH (name, options->architectures)
        check_architecture(ctx, nvrtc, known, *name);
    Compilations jobs = {0};
    VEC_EACH (number, known) {
        Compilation job = {.nvrtc = nvrtc, .source = source, .architecture = *number};
        job.wants_cubin = options->architectures.count ? is_named(ctx, *number, true)
                                                       : is_default_architecture(*number, options);
        job.wants_ptx = is_named(ctx, *number, false);
        if (job.wants_cubin || job.wants_ptx)
            VEC_PUSH(ctx->arena, jobs, job);
    }
    if (needs_narrow_matmuls(options) && jobs.items[0].architecture < FIRST_WITH_TF32_AND_BF16)
        fail_at(ctx, CODE_UNSUPPORTED, (Span){0}, "sm_%d has no tf32 or bf16: they need sm_%d",
                jobs.items[0].architecture, FIRST_WITH_TF32_AND_BF16);
    return jobs;
}

static void *compile(void *argument) {
    Compilation *job = argument;
    const MlrtNvrtc *nvrtc = job->nvrtc;
    char target[32];
    snprintf(target, sizeof target, "-arch=%s_%d", job->wants_cubin ? "sm" : "compute",
             job->architecture);
    /*
     * A value that is computed twice must round alike both times, or `x * s - max(x * s)` is not
     * zero at the maximum. Contraction into fused multiply-adds does not promise that.
     */
    const char *options[8] = {target, "--fmad=false", "--std=c++17", "--disable-warnings"};
    int count = 4;
    /* This lets NVIDIA's tools name a line, and keeps the PTX in the cubin. The code is the same.
     */
    if (job->wants_cubin)
        options[count++] = "-lineinfo";
    if (nvrtc->version >= 12040)
        options[count++] = "--minimal";
    /* The cache would start the driver, and write to the user's home. */
    if (nvrtc->version >= 12090)
        options[count++] = "--no-cache";

    job->result = nvrtc->nvrtcCreateProgram(&job->program, job->source, "model.cu", 0, NULL, NULL);
    if (job->result == NVRTC_SUCCESS)
        job->result = nvrtc->nvrtcCompileProgram(job->program, count, options);
    return NULL;
}

static void compile_all(Compilation *jobs, int count) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
    for (int i = 1; i < count; i++)
        jobs[i].has_thread = pthread_create(&jobs[i].thread, &attributes, compile, &jobs[i]) == 0;
    pthread_attr_destroy(&attributes);
    for (int i = 0; i < count; i++) {
        if (jobs[i].has_thread)
            pthread_join(jobs[i].thread, NULL);
        else
            compile(&jobs[i]);
    }
}

/* One of a program's results: its cubin, PTX or log. The last two count their NUL. */
static Text fetch(Arena *arena, nvrtcProgram program, nvrtcResult (*size)(nvrtcProgram, size_t *),
                  nvrtcResult (*get)(nvrtcProgram, char *)) {
    Text text = {.arena = arena};
    size(program, &text.length);
    text.capacity = text.length + 1;
    text.data = arena_alloc(arena, text.capacity);
    get(program, text.data);
    return text;
}

static CudaImage fetch_image(Arena *arena, const Compilation *job, bool is_ptx) {
    const MlrtNvrtc *nvrtc = job->nvrtc;
    Text bytes = is_ptx
                     ? fetch(arena, job->program, nvrtc->nvrtcGetPTXSize, nvrtc->nvrtcGetPTX)
                     : fetch(arena, job->program, nvrtc->nvrtcGetCUBINSize, nvrtc->nvrtcGetCUBIN);
    return (CudaImage){.architecture = job->architecture,
                       .is_ptx = is_ptx,
                       .cuda_version = nvrtc->version,
                       .bytes = bytes};
}

static const char *describe_failure(Arena *arena, const Compilation *job) {
    const MlrtNvrtc *nvrtc = job->nvrtc;
    Text log = fetch(arena, job->program, nvrtc->nvrtcGetProgramLogSize, nvrtc->nvrtcGetProgramLog);
    return arena_printf(arena, "NVRTC failed for sm_%d: %s\n%.4000s", job->architecture,
                        nvrtc->nvrtcGetErrorString(job->result), log.data);
}

/*
 * The newest whose PTX runs on every later GPU that no cubin serves: of sm_75, sm_80, sm_90 and
 * sm_120, that is sm_90, for the sake of sm_100. Older PTX would lack instructions such as
 * cp.async.
 */
static Compilation *job_for_ptx(Compilation *jobs, int count) {
    Compilation *job = jobs;
    while (job + 1 < jobs + count && job[1].architecture <= (job->architecture / 10 + 1) * 10)
        job++;
    return job;
}

static void run_nvrtc(Context *ctx, const char *source, bool wants_cubins, CudaCode *code) {
    MlrtNvrtc nvrtc = load_nvrtc(ctx);
    Compilations chosen = choose_jobs(ctx, &nvrtc, source);
    Compilation *jobs = chosen.items;
    int count = wants_cubins ? chosen.count : 1;
    jobs[0].wants_cubin &= wants_cubins;
    job_for_ptx(jobs, count)->wants_ptx = true;
    compile_all(jobs, count);

    const char *failure = NULL;
    for (int i = 0; i < count && !failure; i++)
        if (jobs[i].result != NVRTC_SUCCESS)
            failure = describe_failure(ctx->arena, &jobs[i]);
    for (int i = 0; i < count && !failure; i++) {
        if (jobs[i].wants_cubin)
            VEC_PUSH(ctx->arena, code->images, fetch_image(ctx->arena, &jobs[i], false));
        if (jobs[i].wants_ptx)
            VEC_PUSH(ctx->arena, code->images, fetch_image(ctx->arena, &jobs[i], true));
    }
    for (int i = 0; i < count; i++)
        nvrtc.nvrtcDestroyProgram(&jobs[i].program);
    if (failure)
        fail_at(ctx, CODE_TOOLCHAIN, (Span){0}, "%s", failure);
}

void nvrtc_compile_images(Context *ctx, const char *source, CudaCode *code) {
    run_nvrtc(ctx, source, true, code);
}

const char *nvrtc_compile_ptx(Context *ctx, const char *source) {
    CudaCode code = {0};
    run_nvrtc(ctx, source, false, &code);
    return code.images.items[0].bytes.data;
}
