/* The device functions that kernels call. A model's source has those it uses, and no includes. */
#include "codegen/cuda/source.h"

typedef struct {
    const char *name, *definition;
} HelperText;

static const char types[] = "typedef unsigned char u8;\n"
                            "typedef long long i64;\n"
                            "typedef unsigned long long u64;\n"
                            "#define INF __int_as_float(0x7f800000)\n"
                            "#define NAN __int_as_float(0x7fc00000)\n"
                            "#define HELPER static __device__ __forceinline__\n";

/* A function of two numbers of any one type. */
#define BINARY(name, result)                                                                       \
    {name, "template <typename T> HELPER T " name "(T a, T b) {\n    return " result ";\n}\n"}

// clang-format off
static const HelperText helpers[HELPER_COUNT] = {
    [HELPER_PACK] = {"Pack",
        "// N neighbours, moved up to 16 bytes at a time.\n"
        "template <typename T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {\n"
        "    T at[N];\n"
        "};\n"},
    [HELPER_MAXIMUM] = BINARY("maximum", "a > b || a != a ? a : b"),
    [HELPER_MINIMUM] = BINARY("minimum", "a < b || a != a ? a : b"),
    [HELPER_WRAPPING_ADD] = BINARY("wrapping_add", "T(u64(a) + u64(b))"),
    [HELPER_WRAPPING_SUB] = BINARY("wrapping_sub", "T(u64(a) - u64(b))"),
    [HELPER_WRAPPING_MUL] = BINARY("wrapping_mul", "T(u64(a) * u64(b))"),
    [HELPER_WRAPPING_ABS] = {"wrapping_abs",
        "template <typename T> HELPER T wrapping_abs(T a) {\n"
        "    return a < 0 ? T(0 - u64(a)) : a;\n"
        "}\n"},
    [HELPER_QUOTIENT] = BINARY("quotient", "b == 0 ? 0 : b == -1 ? T(0 - u64(a)) : T(a / b)"),
    [HELPER_MODULO] = BINARY("modulo", "b == 0 || b == -1 ? 0 : T(a % b)"),
    [HELPER_SHIFT_LEFT] = BINARY("shift_left", "T(u64(a) << (b & (8 * sizeof(T) - 1)))"),
    [HELPER_SHIFT_RIGHT] = BINARY("shift_right",
        "T((u64(a) & ~0ull >> (64 - 8 * sizeof(T))) >> (b & (8 * sizeof(T) - 1)))"),
    [HELPER_TRUNCATE_I32] = {"truncate_i32",
        "HELPER int truncate_i32(float x) { return x != x ? 0 : __float2int_rz(x); }\n"
        "HELPER int truncate_i32(double x) { return x != x ? 0 : __double2int_rz(x); }\n"},
    [HELPER_TRUNCATE_I64] = {"truncate_i64",
        "HELPER i64 truncate_i64(float x) { return x != x ? 0 : __float2ll_rz(x); }\n"
        "HELPER i64 truncate_i64(double x) { return x != x ? 0 : __double2ll_rz(x); }\n"},
    [HELPER_CHECKED] = {"checked",
        "// An index out of range is left at `fault` for the host to report, and 0 stands for it.\n"
        "HELPER i64 checked(i64 index, i64 low, i64 high, i64 *fault) {\n"
        "    if (low <= index && index < high)\n"
        "        return index;\n"
        "    atomicExch((u64 *)fault, (u64)index);\n"
        "    return 0;\n"
        "}\n"},
    [HELPER_JOIN_LANES] = {"join_lanes",
        "// Folds x over LANES threads that are SPACING apart, in a fixed order. All get the result.\n"
        "template <int LANES, int SPACING, typename T, typename Fold>\n"
        "HELPER T join_lanes(T x, Fold fold) {\n"
        "    constexpr int SPAN = LANES * SPACING, WARPS = SPAN / 32;\n"
        "    #pragma unroll\n"
        "    for (int distance = SPACING; distance < SPAN && distance < 32; distance *= 2)\n"
        "        x = fold(x, T(__shfl_xor_sync(~0u, x, distance)));\n"
        "    if constexpr (WARPS > 1) {\n"
        "        __shared__ T partial[WARPS][SPACING];\n"
        "        if (threadIdx.x % 32 < SPACING)\n"
        "            partial[threadIdx.x / 32][threadIdx.x % 32] = x;\n"
        "        __syncthreads();\n"
        "        x = partial[0][threadIdx.x % SPACING];\n"
        "        #pragma unroll\n"
        "        for (int warp = 1; warp < WARPS; warp++)\n"
        "            x = fold(x, partial[warp][threadIdx.x % SPACING]);\n"
        "        __syncthreads();\n"
        "    }\n"
        "    return x;\n"
        "}\n"},
    [HELPER_SCAN_WARP] = {"scan_warp",
        "// Folds `total` with x of this thread and those before it. `total` moves past the warp.\n"
        "template <typename T, typename Fold> HELPER T scan_warp(T &total, T x, Fold fold) {\n"
        "    #pragma unroll\n"
        "    for (int distance = 1; distance < 32; distance *= 2) {\n"
        "        const T before = T(__shfl_up_sync(~0u, x, distance));\n"
        "        if (threadIdx.x % 32 >= distance)\n"
        "            x = fold(before, x);\n"
        "    }\n"
        "    x = fold(total, x);\n"
        "    total = T(__shfl_sync(~0u, x, 31));\n"
        "    return x;\n"
        "}\n"},
    [HELPER_PRECEDES] = {"precedes",
        "// Whether key i sorts before key j. NaN is the greatest, and equal keys keep their order.\n"
        "template <bool DESCENDING, typename T, typename Index>\n"
        "HELPER bool precedes(const T *keys, Index i, Index j) {\n"
        "    const T a = keys[DESCENDING ? j : i], b = keys[DESCENDING ? i : j];\n"
        "    if (a == b || (a != a && b != b))\n"
        "        return i < j;\n"
        "    return a < b || b != b;\n"
        "}\n"},
    [HELPER_SORT_BY_RANK] = {"sort_by_rank",
        "// Key i goes after all those that precede it.\n"
        "template <bool DESCENDING, typename T>\n"
        "HELPER void sort_by_rank(const T *keys, i64 *order, int length, int i) {\n"
        "    int rank = 0;\n"
        "    for (int j = 0; j < length; j++)\n"
        "        rank += precedes<DESCENDING>(keys, j, i);\n"
        "    order[rank] = i;\n"
        "}\n"},
    [HELPER_SORT_BY_NETWORK] = {"sort_by_network",
        "// A bitonic network, run by a block. Each merge starts by comparing mirrored places, so\n"
        "// every exchange goes the same way, and places past the end need never be touched.\n"
        "template <bool DESCENDING, typename T, typename Index>\n"
        "HELPER void sort_by_network(const T *keys, Index *order, Index length) {\n"
        "    for (Index i = threadIdx.x; i < length; i += blockDim.x)\n"
        "        order[i] = i;\n"
        "    __syncthreads();\n"
        "    for (Index run = 1; run < length; run *= 2) {\n"
        "        for (Index gap = run; gap > 0; gap /= 2) {\n"
        "            for (Index pair = threadIdx.x;; pair += blockDim.x) {\n"
        "                const Index low = 2 * pair - (pair & (gap - 1));\n"
        "                const Index high = gap == run ? low ^ (2 * gap - 1) : low + gap;\n"
        "                if (low >= length)\n"
        "                    break;\n"
        "                if (high >= length)\n"
        "                    continue;\n"
        "                const Index first = order[low], second = order[high];\n"
        "                if (precedes<DESCENDING>(keys, second, first))\n"
        "                    order[low] = second, order[high] = first;\n"
        "            }\n"
        "            __syncthreads();\n"
        "        }\n"
        "    }\n"
        "}\n"},
};
// clang-format on

const char *source_helper(Source *s, Helper helper) {
    s->uses[helper] = true;
    return helpers[helper].name;
}

void print_prelude(const Source *s, Text *out) {
    text_append(out, types);
    for (int helper = 0; helper < HELPER_COUNT; helper++)
        if (s->uses[helper])
            text_printf(out, "\n%s", helpers[helper].definition);
}
