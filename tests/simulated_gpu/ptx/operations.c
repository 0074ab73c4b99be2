/* Expands operations.def into a loop over the lanes for each row, and a table of them. */
#include "tests/simulated_gpu/ptx/operations.h"

#include "ir/table.h"
#include "tests/simulated_gpu/driver/formats.h"

#include <float.h>
#include <string.h>
#include <tgmath.h>

/* Each type, and the lane that holds it. */
typedef uint8_t u8;
typedef int8_t s8;
typedef uint16_t u16, bf16;
typedef int16_t s16;
typedef uint32_t none, pred, u32, lane_none, lane_pred, lane_u8, lane_u16, lane_u32;
typedef int32_t s32, lane_s8, lane_s16, lane_s32;
typedef uint64_t u64, lane_u64;
typedef int64_t s64, lane_s64;
typedef float f32, lane_f32;
typedef double f64, lane_f64;
typedef uint32_t tf32, bf16x2, lane_tf32, lane_bf16, lane_bf16x2;

static u64 low_bits(u32 count) {
    return count < 64 ? (1ULL << count) - 1 : UINT64_MAX;
}

static u64 extracted(u64 value, u32 position, u32 length) {
    return (u8)position < 64 ? value >> (u8)position & low_bits((u8)length) : 0;
}

static s64 extracted_signed(s64 value, u32 position, u32 length) {
    u32 unused = 64 - MIN((u8)length, 64);
    return unused < 64 ? (s64)((u64)(value >> MIN((u8)position, 63)) << unused) >> unused : 0;
}

static u64 inserted(u64 field, u64 value, u32 position, u32 length) {
    if (position >= 64)
        return value;
    u64 mask = low_bits(length) << position;
    return (value & ~mask) | (field << position & mask);
}

static u64 reversed(u64 value) {
    u64 result = 0;
    for (int i = 0; i < 64; i++)
        result |= (value >> i & 1) << (63 - i);
    return result;
}

/* Each nibble picks a byte, or with its top bit that byte's sign. */
static u32 permuted(u64 bytes, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        u8 byte = (u8)(bytes >> 8 * (selector & 7));
        result |= (u32)(selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return result;
}

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-signed-char-misuse)
#define OP(name, To, A, B, C, value)                                                               \
    static void name(void *to, const void *as, const void *bs, const void *cs) {                   \
        _Pragma("omp simd") for (int i = 0; i < LANES; i++) {                                      \
            __attribute__((unused)) A a = (A)((const lane_##A *)as)[i];                            \
            __attribute__((unused)) B b = (B)((const lane_##B *)bs)[i];                            \
            __attribute__((unused)) C c = (C)((const lane_##C *)cs)[i];                            \
            ((lane_##To *)to)[i] = (To)(value);                                                    \
        }                                                                                          \
    }
#include "tests/simulated_gpu/ptx/operations.def"
#undef OP
// NOLINTEND(bugprone-macro-parentheses,bugprone-signed-char-misuse)

static const Operation operations[] = {
#define OP(name, To, A, B, C, value) {#name, name, TYPE_##To, {TYPE_##A, TYPE_##B, TYPE_##C}},
#include "tests/simulated_gpu/ptx/operations.def"
#undef OP
};

const Operation *find_operation(const char *name) {
    static Arena arena;
    static Table table = {.arena = &arena};
    if (!table.count)
        for (int i = 0; i < COUNT_OF(operations); i++)
            table_set(&table, operations[i].name, (void *)&operations[i]);
    return table_get(&table, name);
}

static const struct {
    const char *name;
    uint32_t bytes;
} types[] = {
#define X(name, bytes) {#name, bytes},
    TYPES(X)
#undef X
};

Type find_type(const char *word, int length) {
    int letter = *word == 'b' && word[1] != 'f' ? 'u' : *word;
    for (int i = 1; i < COUNT_OF(types); i++) {
        const char *name = types[i].name;
        if (*name == letter && !strncmp(name + 1, word + 1, (size_t)length - 1) && !name[length])
            return (Type)i;
    }
    return TYPE_none;
}

const char *type_name(Type type) {
    return types[type].name;
}

uint32_t type_bytes(Type type) {
    return types[type].bytes;
}
