/* Describes the processor that kernels are made for: its vectors, registers and caches. */
#include "codegen/cpu/cpu.h"

#include <llvm-c/Target.h>
#include <string.h>
#include <unistd.h>

#include "codegen/llvm.h"

/*
 * LLVM's C API tells neither which processors it knows nor what they can do. So a name stands for
 * one of these levels, whose features a binary can check when it starts.
 */
typedef struct {
    const char *name, *features;
    const char *processors; /* separated by spaces */
} Level;

#if defined(__x86_64__)
#define V2_FEATURES "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16"
#define V3_FEATURES V2_FEATURES ",+avx,+avx2,+fma,+bmi,+bmi2,+f16c,+lzcnt,+movbe"
#define V4_FEATURES V3_FEATURES ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"

static const Level levels[] = {
    {"x86-64", "+sse2",
     "x86-64 generic nocona core2 penryn atom bonnell k8 k8-sse3 opteron opteron-sse3 athlon64 "
     "athlon64-sse3 athlon-fx amdfam10 barcelona btver1"},
    {"x86-64-v2", V2_FEATURES,
     "x86-64-v2 nehalem corei7 westmere sandybridge corei7-avx ivybridge core-avx-i silvermont "
     "slm goldmont goldmont-plus tremont btver2 bdver1 bdver2 bdver3"},
    {"x86-64-v3", V3_FEATURES,
     "x86-64-v3 haswell core-avx2 broadwell skylake knl knm alderlake raptorlake meteorlake "
     "arrowlake arrowlake-s lunarlake pantherlake gracemont sierraforest grandridge "
     "clearwaterforest bdver4 znver1 znver2 znver3"},
    {"x86-64-v4", V4_FEATURES,
     "x86-64-v4 skylake-avx512 skx cascadelake cooperlake cannonlake icelake-client "
     "icelake-server tigerlake rocketlake sapphirerapids emeraldrapids graniterapids "
     "graniterapids-d diamondrapids znver4 znver5"},
};
#else
static const Level levels[] = {
    {"generic", "+neon",
     "generic cortex-a53 cortex-a72 cortex-a76 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 "
     "apple-m1 apple-m2"},
};
#endif

enum { DEFAULT_L1_BYTES = 32 << 10, DEFAULT_L2_BYTES = 512 << 10 };

static const Level *level_named(Context *ctx, const char *name) {
    NearMiss miss = {.word = name};
    Text known = {.arena = ctx->arena};
    for (const Level *level = levels; level < levels + COUNT_OF(levels); level++) {
        for (const char *rest = level->processors; *rest; rest += strspn(rest, " ")) {
            const char *processor = arena_string(ctx->arena, rest, strcspn(rest, " "));
            if (strcmp(processor, name) == 0)
                return level;
            near_miss_offer(&miss, processor);
            rest += strlen(processor);
        }
        text_printf(&known, ", `%s`", level->name);
    }
    Diagnostic *error = report_error(ctx, CODE_BAD_VALUE, (Span){0}, "unknown CPU `%s`", name);
    if (miss.best)
        add_help(ctx, error, "did you mean `%s`?", miss.best);
    else
        add_help(ctx, error, "`--cpu` takes a processor's name, or one of `native`%s", known.data);
    context_abandon(ctx);
}

static bool has_feature(const CpuTarget *target, const char *feature) {
    size_t length = strlen(feature);
    for (const char *at = target->features; (at = strstr(at, feature)); at += length)
        if (at[length] == ',' || at[length] == '\0')
            return true;
    return false;
}

static void describe_host(Arena *arena, CpuTarget *target) {
    target->name = take_message(arena, LLVMGetHostCPUName());
    target->features = take_message(arena, LLVMGetHostCPUFeatures());
#ifdef _SC_LEVEL2_CACHE_SIZE
    target->l1_bytes = MAX(target->l1_bytes, sysconf(_SC_LEVEL1_DCACHE_SIZE));
    int64_t l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l2_bytes > target->l1_bytes)
        target->l2_bytes = l2_bytes;
#endif
}

static void describe_vectors(CpuTarget *target, int64_t bytes) {
    bool is_x86 = strncmp(target->triple, "x86", 3) == 0;
    target->has_fma = !is_x86 || has_feature(target, "+fma");
    target->vector_bytes = has_feature(target, "+avx512f") ? 64
                           : has_feature(target, "+avx")   ? 32
                                                           : 16;
    /* LLVM splits vectors that the machine lacks, so tests can run any width anywhere. */
    if (bytes == 16 || bytes == 32 || bytes == 64)
        target->vector_bytes = (int)bytes;
    target->vector_registers = is_x86 && target->vector_bytes < 64 ? 16 : 32;
}

CpuTarget cpu_target(Context *ctx) {
    const char *name = ctx->options.cpu;
    if (LLVMInitializeNativeTarget() || LLVMInitializeNativeAsmPrinter())
        fail_at(ctx, CODE_TOOLCHAIN, (Span){0}, "this LLVM cannot make code for this machine");
    CpuTarget target = {
        .triple = take_message(ctx->arena, LLVMGetDefaultTargetTriple()),
        .l1_bytes = DEFAULT_L1_BYTES,
        .l2_bytes = DEFAULT_L2_BYTES,
    };
    if (name && strcmp(name, "native") != 0) {
        const Level *level = level_named(ctx, name);
        target.name = level->name;
        target.features = level->features;
    } else {
        describe_host(ctx->arena, &target);
    }
    describe_vectors(&target, ctx->options.vector_bytes);
    return target;
}

LLVMTargetMachineRef cpu_target_machine(const CpuTarget *target, LLVMCodeGenOptLevel level) {
    LLVMTargetRef architecture;
    if (LLVMGetTargetFromTriple(target->triple, &architecture, NULL))
        architecture = LLVMGetFirstTarget();
    return LLVMCreateTargetMachine(architecture, target->triple, target->name, target->features,
                                   level, LLVMRelocPIC, LLVMCodeModelDefault);
}
