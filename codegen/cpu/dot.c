#include "codegen/cpu/dot.h"

#include <string.h>

#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/vector.h"

/* An intrinsic of the form (sums, right, left), for words of so many bytes. */
typedef struct {
    const char *feature;
    int vector_bytes;
    const char *intrinsic;
} Instruction;

static const Instruction bf16_dots[] = {
    {"+avx512bf16", 64, "llvm.x86.avx512bf16.dpbf16ps.512"},
    {"+bf16", 16, "llvm.aarch64.neon.bfdot"},
    {0},
};

static const Instruction int8_dots[] = {
    {"+avx512vnni", 64, "llvm.x86.avx512.vpdpbusd.512"},
    {"+avxvnni", 32, "llvm.x86.avx512.vpdpbusd.256"},
    {"+i8mm", 16, "llvm.aarch64.neon.usdot"},
    {"+dotprod", 16, "llvm.aarch64.neon.sdot"},
    {0},
};

/* Without those, x86 sums pairs of bytes into 16 bits, with saturation, and then pairs of those. */
static const Instruction byte_pair_sums[] = {
    {"+avx512bw", 64, "llvm.x86.avx512.pmaddubs.w.512"},
    {"+avx2", 32, "llvm.x86.avx2.pmadd.ub.sw"},
    {"+ssse3", 16, "llvm.x86.ssse3.pmadd.ub.sw.128"},
    {0},
};

static const Instruction half_pair_sums[] = {
    {"+avx512bw", 64, "llvm.x86.avx512.pmaddw.d.512"},
    {"+avx2", 32, "llvm.x86.avx2.pmadd.wd"},
    {"+sse2", 16, "llvm.x86.sse2.pmadd.wd"},
    {0},
};

static const char *find_intrinsic(const CpuTarget *target, const Instruction *table) {
    for (; table->feature; table++)
        if (table->vector_bytes == target->vector_bytes && cpu_has_feature(target, table->feature))
            return table->intrinsic;
    return NULL;
}

/* Their operands' types differ between versions of LLVM, though their bits do not. */
static Ssa call_on_bits(Emitter *e, const char *name, Ssa *args) {
    Ssa callee =
        LLVMGetIntrinsicDeclaration(e->module, LLVMLookupIntrinsicID(name, strlen(name)), NULL, 0);
    for (unsigned i = 0; i < LLVMCountParams(callee); i++)
        args[i] = LLVMBuildBitCast(e->builder, args[i], LLVMTypeOf(LLVMGetParam(callee, i)), "");
    return call_overloaded(e, name, NULL, 0, args);
}

/* NEON's are overloaded on the types of their sums and their terms. */
static Ssa call_dot(Emitter *e, const char *name, LLVMTypeRef terms, Ssa *args) {
    if (e->target->architecture == ARCH_X86_64)
        return call_on_bits(e, name, args);
    for (int i = 1; i <= 2; i++)
        args[i] = LLVMBuildBitCast(e->builder, args[i], terms, "");
    return call_overloaded(e, name, (LLVMTypeRef[]){LLVMTypeOf(args[0]), terms}, 2, args);
}

static Ssa with_number(Emitter *e, LLVMOpcode opcode, Ssa x, int64_t number) {
    return LLVMBuildBinOp(e->builder, opcode, x, integer_constant(LLVMTypeOf(x), number), "");
}

Ssa widen_half(Emitter *e, Ssa words, int half) {
    Ssa bits =
        half ? with_number(e, LLVMAnd, words, 0xffff0000) : with_number(e, LLVMShl, words, 16);
    return LLVMBuildBitCast(e->builder, bits, value_type(e, DT_F32, lanes_of(words)), "");
}

Ssa pair_up(Emitter *e, Ssa first, Ssa second) {
    LLVMTypeRef type = value_type(e, DT_I32, lanes_of(first));
    Ssa low = LLVMBuildBitCast(e->builder, round_to_bf16(e, first), type, "");
    Ssa high = LLVMBuildBitCast(e->builder, round_to_bf16(e, second), type, "");
    return LLVMBuildOr(e->builder, with_number(e, LLVMLShr, low, 16), high, "");
}

bool has_bf16_dot(const CpuTarget *target) {
    return target->emulates_dots || find_intrinsic(target, bf16_dots);
}

Ssa dot_bf16(Emitter *e, Ssa sums, Ssa left, Ssa right) {
    const char *intrinsic = find_intrinsic(e->target, bf16_dots);
    if (intrinsic)
        return call_dot(e, intrinsic,
                        widened_type(LLVMBFloatTypeInContext(e->context), 2 * lanes_of(sums)),
                        (Ssa[]){sums, right, left});
    for (int half = 1; half >= 0; half--) /* in the order of x86's instruction */
        sums = multiply_add(e, widen_half(e, left, half), widen_half(e, right, half), sums);
    return sums;
}

/* The signed low (0) or high (1) half of each lane, in the lane's own type. */
static Ssa signed_half(Emitter *e, Ssa x, int half) {
    int bits = (int)LLVMGetIntTypeWidth(LLVMGetElementType(LLVMTypeOf(x))) / 2;
    return with_number(e, LLVMAShr, half ? x : with_number(e, LLVMShl, x, bits), bits);
}

static Ssa sum_byte_pairs(Emitter *e, Ssa left, Ssa right) {
    LLVMBuilderRef b = e->builder;
    const char *intrinsic = find_intrinsic(e->target, byte_pair_sums);
    if (intrinsic)
        return call_on_bits(e, intrinsic, (Ssa[]){right, left});
    LLVMTypeRef halves = widened_type(LLVMInt16TypeInContext(e->context), 2 * lanes_of(left));
    left = LLVMBuildBitCast(b, left, halves, "");
    right = LLVMBuildBitCast(b, right, halves, "");
    Ssa low = LLVMBuildMul(b, signed_half(e, left, 0), with_number(e, LLVMAnd, right, 0xff), "");
    Ssa high = LLVMBuildMul(b, signed_half(e, left, 1), with_number(e, LLVMLShr, right, 8), "");
    return LLVMBuildAdd(b, low, high, "");
}

static Ssa sum_half_pairs(Emitter *e, Ssa halves) {
    const char *intrinsic = find_intrinsic(e->target, half_pair_sums);
    if (intrinsic)
        return call_on_bits(e, intrinsic, (Ssa[]){halves, integer_constant(LLVMTypeOf(halves), 1)});
    Ssa words =
        LLVMBuildBitCast(e->builder, halves, value_type(e, DT_I32, lanes_of(halves) / 2), "");
    return LLVMBuildAdd(e->builder, signed_half(e, words, 0), signed_half(e, words, 1), "");
}

/* Before `usdot`, NEON multiplies only bytes that are both signed, or both unsigned. */
static bool needs_signed_bytes(const CpuTarget *target) {
    return cpu_has_feature(target, "+neon") && target->vector_bytes == 16 &&
           !cpu_has_feature(target, "+i8mm");
}

int dot_int8_offset(const CpuTarget *target) {
    return needs_signed_bytes(target) ? 0 : INT8_OFFSET;
}

/* Each half of the bytes is multiplied into 16 bits, and neighbours are then added, twice. */
static Ssa sum_signed_bytes(Emitter *e, Ssa left, Ssa right) {
    enum { HALF = 8 };
    LLVMTypeRef bytes = value_type(e, DT_U8, 2 * HALF);
    LLVMTypeRef halves = widened_type(LLVMInt16TypeInContext(e->context), HALF);
    Ssa products[2];
    for (int i = 0; i < 2; i++) {
        Ssa factors[] = {left, right};
        for (int j = 0; j < 2; j++)
            factors[j] =
                take_lanes(e, LLVMBuildBitCast(e->builder, factors[j], bytes, ""), i * HALF, HALF);
        products[i] = call_overloaded(e, "llvm.aarch64.neon.smull", &halves, 1, factors);
    }
    Ssa pairs = call_intrinsic(e, "llvm.aarch64.neon.addp", products);
    return call_overloaded(e, "llvm.aarch64.neon.saddlp", (LLVMTypeRef[]){LLVMTypeOf(left), halves},
                           2, &pairs);
}

Ssa dot_int8(Emitter *e, Ssa sums, Ssa left, Ssa right) {
    bool is_signed = needs_signed_bytes(e->target);
    if (is_signed)
        right = with_number(e, LLVMXor, right, INT8_OFFSET * INT64_C(0x01010101));
    const char *intrinsic = find_intrinsic(e->target, int8_dots);
    if (intrinsic)
        return call_dot(e, intrinsic, value_type(e, DT_U8, 4 * lanes_of(sums)),
                        (Ssa[]){sums, right, left});
    Ssa products = is_signed ? sum_signed_bytes(e, left, right)
                             : sum_half_pairs(e, sum_byte_pairs(e, left, right));
    return LLVMBuildAdd(e->builder, sums, products, "");
}

int products_per_cycle(const CpuTarget *target, Quantization form) {
    int floats = 2 * native_lanes(target, DT_F32);
    if (form == QUANTIZE_INT8)
        return floats * (find_intrinsic(target, int8_dots) ? 4 : 2);
    return floats * (has_bf16_dot(target) ? 2 : 1);
}
