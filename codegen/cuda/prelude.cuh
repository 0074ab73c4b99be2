// The device functions that generated kernels call. A line `//@ NAME...` starts a section, which a
// model's source gets if one of the names occurs in it, or in a later section that it gets.

//@ __global__
typedef unsigned char u8;
typedef long long i64;
typedef unsigned long long u64;
#define INF __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define HELPER __device__ __forceinline__

//@ bf16 to_bf16 to_float
// Only stored, moved and given to tensor cores: these are the upper bits of a float.
typedef unsigned short bf16;

HELPER bf16 to_bf16(float x) {
    bf16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

HELPER float to_float(bf16 x) {
    return __uint_as_float(unsigned(x) << 16);
}

//@ Vector
// N neighbours that move in one access.
template <typename T, int N> struct alignas(N * sizeof(T)) Vector {
    T at[N];
};

//@ Arguments
// The addresses that the members of a joined kernel work on.
template <int N> struct Arguments {
    void *at[N];

    template <typename T> HELPER T *get(int i) const {
        __builtin_assume(__isGlobal(at[i]));
        return (T *)at[i];
    }
};

//@ maximum
template <typename T> HELPER T maximum(T a, T b) {
    return a > b || a != a ? a : b;
}

//@ minimum
template <typename T> HELPER T minimum(T a, T b) {
    return a < b || a != a ? a : b;
}

//@ wrapping_add
template <typename T> HELPER T wrapping_add(T a, T b) {
    return T(u64(a) + u64(b));
}

//@ wrapping_sub
template <typename T> HELPER T wrapping_sub(T a, T b) {
    return T(u64(a) - u64(b));
}

//@ wrapping_mul
template <typename T> HELPER T wrapping_mul(T a, T b) {
    return T(u64(a) * u64(b));
}

//@ wrapping_abs
template <typename T> HELPER T wrapping_abs(T a) {
    return a < 0 ? T(0 - u64(a)) : a;
}

//@ quotient
template <typename T> HELPER T quotient(T a, T b) {
    return b == 0 ? 0 : b == -1 ? T(0 - u64(a)) : T(a / b);
}

//@ modulo
template <typename T> HELPER T modulo(T a, T b) {
    return b == 0 || b == -1 ? 0 : T(a % b);
}

//@ shift_left
template <typename T> HELPER T shift_left(T a, T b) {
    return T(u64(a) << (b & (8 * sizeof(T) - 1)));
}

//@ shift_right
template <typename T> HELPER T shift_right(T a, T b) {
    return T((u64(a) & ~0ull >> (64 - 8 * sizeof(T))) >> (b & (8 * sizeof(T) - 1)));
}

//@ truncate_i32
HELPER int truncate_i32(float x) {
    return x != x ? 0 : __float2int_rz(x);
}

HELPER int truncate_i32(double x) {
    return x != x ? 0 : __double2int_rz(x);
}

//@ truncate_i64
HELPER i64 truncate_i64(float x) {
    return x != x ? 0 : __float2ll_rz(x);
}

HELPER i64 truncate_i64(double x) {
    return x != x ? 0 : __double2ll_rz(x);
}

//@ checked
// An index out of range is left at `fault` for the host to report, and 0 stands for it.
HELPER i64 checked(i64 index, i64 low, i64 high, i64 *fault) {
    if (low <= index && index < high)
        return index;
    atomicExch((u64 *)fault, (u64)index);
    return 0;
}

//@ join_lanes
// One for all the folds of a kernel.
__shared__ u64 partial_totals[512];

// Folds each of N totals over LANES threads that are SPACING apart, in a fixed order. All get the
// results.
template <int LANES, int SPACING, int N = 1, typename T, typename Fold>
HELPER void join_lanes(T *totals, Fold fold) {
    constexpr int SPAN = LANES * SPACING, WARPS = SPAN / 32;
#pragma unroll
    for (int distance = SPACING; distance < SPAN && distance < 32; distance *= 2)
#pragma unroll
        for (int i = 0; i < N; i++)
            totals[i] = fold(totals[i], T(__shfl_xor_sync(~0u, totals[i], distance)));
    if constexpr (WARPS > 1) {
        static_assert(WARPS * N * SPACING <= 512);
        T(*partial)[N][SPACING] = (T(*)[N][SPACING])partial_totals;
        const int first = threadIdx.x / SPAN * WARPS, slot = threadIdx.x % SPACING;
#pragma unroll
        for (int i = 0; i < N; i++)
            if (threadIdx.x % 32 < SPACING)
                partial[threadIdx.x / 32][i][slot] = totals[i];
        __syncthreads();
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
#pragma unroll
            for (int i = 0; i < N; i++) {
                const T part = partial[first + warp][i][slot];
                totals[i] = warp ? fold(totals[i], part) : part;
            }
        __syncthreads();
    }
}

//@ scan_warp
// Folds `total` with x of this thread and those before it. `total` moves past the warp.
template <typename T, typename Fold> HELPER T scan_warp(T &total, T x, Fold fold) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const T before = T(__shfl_up_sync(~0u, x, distance));
        if (threadIdx.x % 32 >= distance)
            x = fold(before, x);
    }
    x = fold(total, x);
    total = T(__shfl_sync(~0u, x, 31));
    return x;
}

//@ precedes
// Whether key i sorts before key j. NaN is the greatest, and equal keys keep their order.
template <bool DESCENDING, typename T, typename Index>
HELPER bool precedes(const T *keys, Index i, Index j) {
    const T a = keys[DESCENDING ? j : i], b = keys[DESCENDING ? i : j];
    if (a == b || (a != a && b != b))
        return i < j;
    return a < b || b != b;
}

//@ sort_by_rank
// Key i goes after all those that precede it.
template <bool DESCENDING, typename T>
HELPER void sort_by_rank(const T *keys, i64 *order, int length, int i) {
    int rank = 0;
    for (int j = 0; j < length; j++)
        rank += precedes<DESCENDING>(keys, j, i);
    order[rank] = i;
}

//@ sort_by_network
// A bitonic network, run by a block. Each merge starts by comparing mirrored places, so every
// exchange goes the same way, and places past the end need never be touched.
template <bool DESCENDING, typename T, typename Index>
HELPER void sort_by_network(const T *keys, Index *order, Index length) {
    for (Index i = threadIdx.x; i < length; i += blockDim.x)
        order[i] = i;
    __syncthreads();
    for (Index run = 1; run < length; run *= 2) {
        for (Index gap = run; gap > 0; gap /= 2) {
            for (Index pair = threadIdx.x;; pair += blockDim.x) {
                const Index low = 2 * pair - (pair & (gap - 1));
                const Index high = gap == run ? low ^ (2 * gap - 1) : low + gap;
                if (low >= length)
                    break;
                if (high >= length)
                    continue;
                const Index first = order[low], second = order[high];
                if (precedes<DESCENDING>(keys, second, first))
                    order[low] = second, order[high] = first;
            }
            __syncthreads();
        }
    }
}

//@ computed_once
// Hides how an address was found. The compiler would otherwise find it again in each turn of a loop.
template <typename T> HELPER const T *computed_once(const T *address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

//@ shared_address
// A constant that is added last, in 32 bits, becomes a part of the instruction that uses it.
template <typename T> HELPER unsigned shared_address(const T *element, int offset) {
    return unsigned(__cvta_generic_to_shared(element)) + offset * unsigned(sizeof(T));
}

//@ copy_async commit_copies await_copies
// Starts a copy of 16 bytes to shared memory, or of zeros if they are not `wanted`. CACHED is for
// bytes that the block will want again. Before sm_80 the copy is done at once.
template <bool CACHED = false, typename T>
HELPER void copy_async(T *to, const T *from, bool wanted, int offset = 0) {
#if __CUDA_ARCH__ >= 800
#define COPY_ASYNC(level)                                                                          \
    asm volatile("cp.async." level ".shared.global [%0], [%1], 16, %2;"                            \
                 :                                                                                 \
                 : "r"(place), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)           \
                 : "memory")
    const unsigned place = shared_address(to, offset);
    if constexpr (CACHED)
        COPY_ASYNC("ca");
    else
        COPY_ASYNC("cg");
#else
    *(uint4 *)(to + offset) = wanted ? *(const uint4 *)from : uint4{};
#endif
}

// The copies that this thread has started since the last call become one group.
HELPER void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING> HELPER void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

//@ load_matrices
// A warp loads four 8 x 8 matrices of 16-bit numbers. Thread 8 * i + r points at row r of matrix i.
template <bool TRANSPOSE, typename T>
HELPER void load_matrices(unsigned (&to)[4], const T *row, int offset = 0) {
    const unsigned place = shared_address(row, offset);
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(place)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(place)
                     : "memory");
}

//@ to_tf32
HELPER unsigned to_tf32(float x) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}

//@ load_operands
// As load_matrices, of rows of 16 bytes: bf16, or floats that are rounded for tensor cores.
template <typename T> HELPER void load_operands(unsigned (&parts)[4], const T *row, int offset = 0) {
    load_matrices<false>(parts, row, offset);
    if constexpr (sizeof(T) == 4)
        for (unsigned &part : parts)
            part = to_tf32(__uint_as_float(part));
}

//@ multiply_add
// A warp adds a matmul to 16 x 8 sums: of 16 terms in bf16, or of 8 in tf32 if T is float.
template <typename T>
HELPER void multiply_add(float *sums, const unsigned (&a)[4], const unsigned *b) {
#define MULTIPLY_ADD(shape, type)                                                                  \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (sizeof(T) == 2)
        MULTIPLY_ADD("m16n8k16", "bf16");
    else
        MULTIPLY_ADD("m16n8k8", "tf32");
}
