/* All that differs between processors. It is compiled for the baseline, like the whole runtime. */
#include "runtime/machine.h"

#include <string.h>

#include "runtime/base.h"

/* An extension that LLVM may use for the code that mlower gives it, and its bit in `read_words`. */
typedef struct {
    const char *name;
    int word, bit;
    uint32_t registers; /* the register sets that the system must also save */
} Feature;

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

enum {
    LEAF1_ECX,
    LEAF7_EBX,
    LEAF7_ECX,
    LEAF7_EDX,
    LEAF7_1_EAX,
    LEAF7_1_EDX,
    EXTENDED_ECX,
    AVX10_VERSIONS,
    WORDS
};
enum { YMM = 0x06, ZMM = 0xe6, APX = 1 << 19, OSXSAVE_BIT = 27, AVX10_BIT = 19, AVX10_LEAF = 0x24 };

static const Feature features[] = {
    {"sse3", LEAF1_ECX, 0, 0},
    {"ssse3", LEAF1_ECX, 9, 0},
    {"sse4.1", LEAF1_ECX, 19, 0},
    {"sse4.2", LEAF1_ECX, 20, 0},
    {"movbe", LEAF1_ECX, 22, 0},
    {"popcnt", LEAF1_ECX, 23, 0},
    {"avx", LEAF1_ECX, 28, YMM},
    {"fma", LEAF1_ECX, 12, YMM},
    {"f16c", LEAF1_ECX, 29, YMM},
    {"bmi", LEAF7_EBX, 3, 0},
    {"bmi2", LEAF7_EBX, 8, 0},
    {"avx2", LEAF7_EBX, 5, YMM},
    {"avx512f", LEAF7_EBX, 16, ZMM},
    {"avx512dq", LEAF7_EBX, 17, ZMM},
    {"avx512ifma", LEAF7_EBX, 21, ZMM},
    {"avx512cd", LEAF7_EBX, 28, ZMM},
    {"avx512bw", LEAF7_EBX, 30, ZMM},
    {"avx512vl", LEAF7_EBX, 31, ZMM},
    {"avx512vbmi", LEAF7_ECX, 1, ZMM},
    {"avx512vbmi2", LEAF7_ECX, 6, ZMM},
    {"gfni", LEAF7_ECX, 8, 0},
    {"avx512vnni", LEAF7_ECX, 11, ZMM},
    {"avx512bitalg", LEAF7_ECX, 12, ZMM},
    {"avx512vpopcntdq", LEAF7_ECX, 14, ZMM},
    {"avx512fp16", LEAF7_EDX, 23, ZMM},
    {"avxvnni", LEAF7_1_EAX, 4, YMM},
    {"avx512bf16", LEAF7_1_EAX, 5, ZMM},
    {"avxifma", LEAF7_1_EAX, 23, YMM},
    {"avxneconvert", LEAF7_1_EDX, 5, YMM},
    {"avxvnniint8", LEAF7_1_EDX, 4, YMM},
    {"avxvnniint16", LEAF7_1_EDX, 10, YMM},
    {"avx10.2", AVX10_VERSIONS, 2, ZMM},
    {"avx10.2-256", AVX10_VERSIONS, 2, ZMM},
    /* LLVM has a name for each part of APX. */
    {"egpr", LEAF7_1_EDX, 21, APX},
    {"ndd", LEAF7_1_EDX, 21, APX},
    {"push2pop2", LEAF7_1_EDX, 21, APX},
    {"ppx", LEAF7_1_EDX, 21, APX},
    {"ccmp", LEAF7_1_EDX, 21, APX},
    {"nf", LEAF7_1_EDX, 21, APX},
    {"cf", LEAF7_1_EDX, 21, APX},
    {"zu", LEAF7_1_EDX, 21, APX},
    {"lzcnt", EXTENDED_ECX, 5, 0},
    {"sse4a", EXTENDED_ECX, 6, 0},
    {"xop", EXTENDED_ECX, 11, YMM},
    {"fma4", EXTENDED_ECX, 16, YMM},
    {"tbm", EXTENDED_ECX, 21, 0},
};

/* Returns the register sets that the system saves. */
static uint32_t read_words(uint32_t words[WORDS]) {
    uint32_t a, b, c, d, registers = 0;
    __get_cpuid(1, &a, &b, &words[LEAF1_ECX], &d);
    __get_cpuid(0x80000001, &a, &b, &words[EXTENDED_ECX], &d);
    if (__get_cpuid_count(7, 0, &a, &words[LEAF7_EBX], &words[LEAF7_ECX], &words[LEAF7_EDX]) && a)
        __get_cpuid_count(7, 1, &words[LEAF7_1_EAX], &b, &c, &words[LEAF7_1_EDX]);
    if (words[LEAF7_1_EDX] >> AVX10_BIT & 1 && __get_cpuid_count(AVX10_LEAF, 0, &a, &b, &c, &d))
        words[AVX10_VERSIONS] = (2U << MIN(b & 0xff, 30)) - 1; /* a bit for each, up to its own */
    if (words[LEAF1_ECX] >> OSXSAVE_BIT & 1)
        __asm__ volatile("xgetbv" : "=a"(registers), "=d"(d) : "c"(0));
    return registers;
}

MlrtFloatMode mlrt_enter_float_mode(void) {
    MlrtFloatMode old = {.control = _mm_getcsr()};
    _mm_setcsr(_MM_MASK_MASK);
    return old;
}

void mlrt_restore_float_mode(MlrtFloatMode mode) {
    _mm_setcsr((unsigned)mode.control);
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

enum { HWCAP, HWCAP2, WORDS };

static const Feature features[] = {
    {"dotprod", HWCAP, 20, 0},
    {"i8mm", HWCAP2, 13, 0},
    {"bf16", HWCAP2, 14, 0},
};

static uint32_t read_words(uint32_t words[WORDS]) {
    words[HWCAP] = (uint32_t)getauxval(AT_HWCAP);
    words[HWCAP2] = (uint32_t)getauxval(AT_HWCAP2);
    return 0;
}

MlrtFloatMode mlrt_enter_float_mode(void) {
    MlrtFloatMode old;
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(old.control), "=r"(old.status));
    __asm__ volatile("msr fpcr, xzr");
    return old;
}

void mlrt_restore_float_mode(MlrtFloatMode mode) {
    __asm__ volatile("msr fpcr, %0\n\tmsr fpsr, %1" : : "r"(mode.control), "r"(mode.status));
}

#else
#error "mlower's runtime supports x86-64 and AArch64"
#endif

bool mlrt_model_uses(const MlrtModel *model, const char *feature) {
    size_t length = strlen(feature);
    for (const char *at = model->cpu_features; at && (at = strchr(at, '+')); at++)
        if (strcspn(at + 1, ",") == length && !memcmp(at + 1, feature, length))
            return true;
    return false;
}

static bool is_there(const Feature *feature, const uint32_t words[WORDS], uint32_t registers) {
    return (words[feature->word] >> feature->bit & 1) &&
           (registers & feature->registers) == feature->registers;
}

bool mlrt_processor_has(const char *name) {
    uint32_t words[WORDS] = {0};
    uint32_t registers = read_words(words);
    for (const Feature *feature = features; feature < features + MLRT_COUNT_OF(features); feature++)
        if (strcmp(feature->name, name) == 0)
            return is_there(feature, words, registers);
    return false;
}

bool mlrt_check_processor(const MlrtModel *model, MlrtError *error) {
    uint32_t words[WORDS] = {0};
    uint32_t registers = read_words(words);
    for (const Feature *feature = features; feature < features + MLRT_COUNT_OF(features);
         feature++) {
        if (is_there(feature, words, registers) || !mlrt_model_uses(model, feature->name))
            continue;
        if (error->failed)
            mlrt_error_append(error, ", %s", feature->name);
        mlrt_fail(error, "the model was built for `%s`, and this processor lacks %s",
                  model->cpu_name, feature->name);
    }
    return !error->failed ||
           mlrt_error_append(error, "\nhelp: build it on this machine, or name an older "
                                    "processor with --cpu");
}
