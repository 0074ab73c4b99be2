/* Describes the processor that kernels are made for: its vectors, registers and caches. */
#include "codegen/cpu/cpu.h"

#include <llvm-c/Target.h>
#include <regex.h>
#include <string.h>
#include <unistd.h>

#include "codegen/llvm.h"
#include "runtime/machine.h"

/*
 * LLVM's C API tells neither which processors it knows nor what they can do. So a name stands for
 * one of these levels, whose features a binary can check when it starts.
 */
typedef struct {
    const char *name, *features;
    const char *processors; /* separated by spaces */
} Level;

#define V2_FEATURES "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16"
#define V3_FEATURES V2_FEATURES ",+avx,+avx2,+fma,+bmi,+bmi2,+f16c,+lzcnt,+movbe"
#define V4_FEATURES V3_FEATURES ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"

static const Level x86_levels[] = {
    {"x86-64", "+sse2",
     "x86-64 generic nocona core2 penryn atom bonnell k8 k8-sse3 opteron opteron-sse3 athlon64 "
     "athlon64-sse3 athlon-fx amdfam10 barcelona btver1"},
    {"x86-64-v2", V2_FEATURES,
     "x86-64-v2 nehalem corei7 westmere sandybridge corei7-avx ivybridge core-avx-i silvermont "
     "slm goldmont goldmont-plus tremont btver2 bdver1 bdver2 bdver3"},
    {"x86-64-v3", V3_FEATURES,
     "x86-64-v3 haswell core-avx2 broadwell skylake knl knm bdver4 znver1 znver2 znver3"},
    {"alderlake", V3_FEATURES ",+avxvnni",
     "alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake gracemont "
     "sierraforest grandridge clearwaterforest"},
    {"x86-64-v4", V4_FEATURES, "x86-64-v4 skylake-avx512 skx cannonlake"},
    {"cascadelake", V4_FEATURES ",+avx512vnni",
     "cascadelake icelake-client icelake-server tigerlake rocketlake"},
    {"cooperlake", V4_FEATURES ",+avx512vnni,+avx512bf16",
     "cooperlake sapphirerapids emeraldrapids graniterapids graniterapids-d diamondrapids znver4 "
     "znver5"},
};

static const Level arm_levels[] = {
    {"generic", "+neon",
     "generic cortex-a34 cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 a64fx carmel "
     "falkor kryo thunderx thunderx2t99"},
    {"neoverse-n1", "+neon,+dotprod",
     "neoverse-n1 neoverse-e1 cortex-a55 cortex-a65 cortex-a75 cortex-a76 cortex-a76ae cortex-a77 "
     "cortex-a78 cortex-a78ae cortex-a78c cortex-x1 cortex-x1c apple-m1 tsv110"},
    {"neoverse-v1", "+neon,+dotprod,+bf16,+i8mm",
     "neoverse-v1 neoverse-v2 neoverse-v3 neoverse-v3ae neoverse-n2 neoverse-n3 cortex-a510 "
     "cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 cortex-x2 cortex-x3 cortex-x4 "
     "cortex-x925 ampere1 ampere1a ampere1b apple-m2 apple-m3 apple-m4 cobalt-100 grace oryon-1"},
};

typedef struct {
    const char *name;    /* as a triple begins */
    const Level *levels; /* from the oldest */
    int level_count;
} Family;

static const Family families[] = {
    [ARCH_X86_64] = {"x86_64", x86_levels, COUNT_OF(x86_levels)},
    [ARCH_AARCH64] = {"aarch64", arm_levels, COUNT_OF(arm_levels)},
};

enum { DEFAULT_L1_BYTES = 32 << 10, DEFAULT_L2_BYTES = 512 << 10 };

/* Toolchains put their own names in: aarch64-none-linux-gnu, aarch64-poky-linux. */
static Architecture architecture_of(Context *ctx, const char *triple) {
    regex_t pattern;
    regcomp(&pattern, "^(x86_64|aarch64)(-[[:alnum:]_]+)?-linux(-gnu)?$", REG_EXTENDED | REG_NOSUB);
    bool is_known = regexec(&pattern, triple, 0, NULL, 0) == 0;
    regfree(&pattern);
    if (is_known)
        return *triple == 'x' ? ARCH_X86_64 : ARCH_AARCH64;
    add_help(ctx, report_error(ctx, CODE_BAD_VALUE, (Span){0}, "unknown target `%s`", triple),
             "mlower builds for `aarch64-linux-gnu` and `x86_64-linux-gnu`");
    context_abandon(ctx);
}

/* NULL if the family has no such processor. */
static const Level *find_level(Arena *arena, const Family *family, NearMiss *name) {
    for (const Level *level = family->levels; level < family->levels + family->level_count;
         level++) {
        for (const char *rest = level->processors; *rest; rest += strspn(rest, " ")) {
            const char *processor = arena_string(arena, rest, strcspn(rest, " "));
            if (strcmp(processor, name->word) == 0)
                return level;
            near_miss_offer(name, processor);
            rest += strlen(processor);
        }
    }
    return NULL;
}

static const Level *level_named(Context *ctx, Architecture architecture, const char *name) {
    const Family *family = &families[architecture];
    const Family *other = &families[architecture == ARCH_X86_64 ? ARCH_AARCH64 : ARCH_X86_64];
    NearMiss miss = {.word = name};
    const Level *level = find_level(ctx->arena, family, &miss);
    if (level)
        return level;
    Text known = {.arena = ctx->arena};
    if (architecture == HOST_ARCHITECTURE)
        text_append(&known, "`native`, ");
    for (int i = 0; i < family->level_count; i++)
        text_printf(&known, "%s`%s`", i ? ", " : "", family->levels[i].name);
    Diagnostic *error =
        report_error(ctx, CODE_BAD_VALUE, (Span){0}, "unknown CPU `%s` for %s", name, family->name);
    if (find_level(ctx->arena, other, &(NearMiss){.word = name}))
        add_help(ctx, error, "it needs `--target %s-linux-gnu`", other->name);
    else if (miss.best)
        add_help(ctx, error, "did you mean `%s`?", miss.best);
    else
        add_help(ctx, error, "`--cpu` takes a processor's name, or one of %s", known.data);
    context_abandon(ctx);
}

bool cpu_has_feature(const CpuTarget *target, const char *feature) {
    size_t length = strlen(feature);
    for (const char *at = target->features; (at = strstr(at, feature)); at += length)
        if (at[length] == ',' || at[length] == '\0')
            return true;
    return false;
}

/*
 * An Arm core's name would let LLVM use all that the core was designed with, such as SVE, which the
 * system may have turned off. So it gets the features alone.
 */
static void describe_level(CpuTarget *target, const Level *level) {
    target->llvm_cpu = target->architecture == ARCH_X86_64 ? level->name : "generic";
    target->features = level->features;
    /* As have all servers with AVX-512, at the least. */
    if (cpu_has_feature(target, "+avx512f"))
        target->l2_bytes = 2 * (int64_t)DEFAULT_L2_BYTES;
}

static void describe_host(Arena *arena, CpuTarget *target) {
    target->name = take_message(arena, LLVMGetHostCPUName());
    if (target->architecture == ARCH_X86_64) {
        target->llvm_cpu = target->name;
        target->features = take_message(arena, LLVMGetHostCPUFeatures());
    } else {
        bool is_newest = mlrt_processor_has("bf16") && mlrt_processor_has("i8mm");
        int level = !mlrt_processor_has("dotprod") ? 0 : is_newest ? 2 : 1;
        describe_level(target, &arm_levels[level]);
    }
#ifdef _SC_LEVEL2_CACHE_SIZE
    target->l1_bytes = MAX(target->l1_bytes, sysconf(_SC_LEVEL1_DCACHE_SIZE));
    int64_t l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l2_bytes > target->l1_bytes)
        target->l2_bytes = l2_bytes;
#endif
}

static void describe_vectors(CpuTarget *target, int64_t bytes) {
    bool is_x86 = target->architecture == ARCH_X86_64;
    target->has_fma = !is_x86 || cpu_has_feature(target, "+fma");
    target->multiplies_by_lane = !is_x86;
    target->vector_bytes = cpu_has_feature(target, "+avx512f") ? 64
                           : cpu_has_feature(target, "+avx")   ? 32
                                                               : 16;
    /* LLVM splits vectors that the machine lacks, so tests can run any width anywhere. */
    if (bytes == 16 || bytes == 32 || bytes == 64)
        target->vector_bytes = (int)bytes;
    target->vector_registers = is_x86 && target->vector_bytes < 64 ? 16 : 32;
}

#define START_BACK_END(name)                                                                       \
    (LLVMInitialize##name##TargetInfo(), LLVMInitialize##name##Target(),                           \
     LLVMInitialize##name##TargetMC(), LLVMInitialize##name##AsmPrinter())

static void start_back_end(Context *ctx, Architecture architecture) {
    switch (architecture) {
#ifdef MLOWER_HAS_X86
    case ARCH_X86_64: START_BACK_END(X86); return;
#endif
#ifdef MLOWER_HAS_AARCH64
    case ARCH_AARCH64: START_BACK_END(AArch64); return;
#endif
    default:
        fail_at(ctx, CODE_TOOLCHAIN, (Span){0}, "this LLVM was built without the back end for %s",
                families[architecture].name);
    }
}

CpuTarget cpu_target(Context *ctx) {
    const char *triple = ctx->options.target, *name = ctx->options.cpu;
    Architecture architecture = triple ? architecture_of(ctx, triple) : HOST_ARCHITECTURE;
    start_back_end(ctx, architecture);
    if (!name)
        name = triple ? families[architecture].levels->name : "native";
    CpuTarget target = {
        .architecture = architecture,
        .name = name,
        .triple = arena_printf(ctx->arena, "%s-unknown-linux-gnu", families[architecture].name),
        .emulates_dots = ctx->options.emulates_dots,
        .l1_bytes = DEFAULT_L1_BYTES,
        .l2_bytes = DEFAULT_L2_BYTES,
    };
    if (strcmp(name, "native") == 0 && architecture == HOST_ARCHITECTURE)
        describe_host(ctx->arena, &target);
    else
        describe_level(&target, level_named(ctx, architecture, name));
    describe_vectors(&target, ctx->options.vector_bytes);
    return target;
}

LLVMTargetMachineRef cpu_target_machine(const CpuTarget *target, LLVMCodeGenOptLevel level) {
    LLVMTargetRef architecture;
    if (LLVMGetTargetFromTriple(target->triple, &architecture, NULL))
        architecture = LLVMGetFirstTarget();
    return LLVMCreateTargetMachine(architecture, target->triple, target->llvm_cpu, target->features,
                                   level, LLVMRelocPIC, LLVMCodeModelDefault);
}
