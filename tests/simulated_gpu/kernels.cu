// Kernels for scenarios.py. Most are sound, and go wrong only with a planted fault's arguments.
#define KERNEL extern "C" __global__ void
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL add_one(float *to, const float *from) {
    to[THREAD] = from[THREAD] + 1;
}

KERNEL copy_vectors(float4 *to, const float4 *from) {
    to[THREAD] = from[THREAD];
}

KERNEL copy_bytes(char *to, const char *from, int step) {
    to[THREAD * step] = from[THREAD * step];
}

KERNEL scatter(float *to, const int *places, const float *from) {
    to[places[THREAD]] = from[THREAD];
}

// All threads read the first element, and one of them then writes it.
KERNEL read_then_write(float *x, float *seen, int writer, int barrier) {
    seen[THREAD] = x[0];
    if (barrier == 1)
        __syncwarp();
    if (barrier == 2)
        __syncthreads();
    if (THREAD == writer)
        x[0] = -1;
}

KERNEL exchange(float *x, int partner, int barrier) {
    __shared__ float cells[65];
    cells[threadIdx.x] = x[THREAD];
    if (barrier == 1)
        __syncwarp();
    if (barrier == 2)
        __syncthreads();
    x[THREAD] = cells[threadIdx.x ^ partner];
}

// Only the last block, which runs first, fills the shared memory.
KERNEL stale_shared(float *x) {
    extern __shared__ float dynamic[];
    if (blockIdx.x == gridDim.x - 1)
        dynamic[threadIdx.x] = 1;
    __syncthreads();
    x[THREAD] = dynamic[threadIdx.x];
}

KERNEL local_array(float *x, int filled, int place) {
    float array[16];
    for (int i = 0; i < filled; i++)
        array[i] = x[THREAD] + i;
    x[THREAD] = array[place];
}

KERNEL two_barriers(float *x) {
    if (threadIdx.x < 32)
        asm volatile("bar.sync 0; // one");
    else
        asm volatile("bar.sync 0; // another");
}

KERNEL shuffles(int *x, unsigned mask) {
    int lane = threadIdx.x;
    x[lane] = __shfl_xor_sync(mask, lane, 5);
    x[32 + lane] = __shfl_up_sync(mask, lane, 3, 16);
    x[64 + lane] = __shfl_down_sync(mask, lane, 2, 8);
    x[96 + lane] = __shfl_sync(mask, lane, 3, 4);
}

// Lanes leave the loop at different times, and must meet again for the shuffles.
KERNEL collatz_sum(int *sums) {
    __shared__ int parts[32];
    int steps = 0;
    for (long long n = THREAD + 1; n != 1; steps++)
        n = n % 2 ? 3 * n + 1 : n / 2;
    for (int offset = 16; offset; offset /= 2)
        steps += __shfl_xor_sync(~0u, steps, offset);
    if (threadIdx.x % 32)
        return;
    parts[threadIdx.x / 32] = steps;
    __syncthreads();
    for (int warp = 1; !threadIdx.x && warp < blockDim.x / 32; warp++)
        steps += parts[warp];
    if (!threadIdx.x)
        sums[blockIdx.x] = steps;
}

KERNEL atomics(unsigned long long *x) {
    atomicAdd(x, THREAD);
    atomicMax(x + 1, THREAD);
    atomicAdd(x + 3, atomicExch(x + 2, 7));
}

__device__ __noinline__ void put(float *anywhere, float value) {
    *anywhere = value;
}

struct Weights {
    float of[4];
};

KERNEL generic_addresses(float *x, Weights weights) {
    __shared__ float cells[64];
    float local;
    put(&local, weights.of[threadIdx.x % 4]);
    put(cells + threadIdx.x, local + 1);
    put(x + threadIdx.x, cells[threadIdx.x] * 2);
}

KERNEL places(int *x) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int place = block * blockDim.x * blockDim.y * blockDim.z + thread;
    x[place] = place;
}

KERNEL many_barriers(int count) {
    for (int i = 0; i < count; i++)
        __syncthreads();
}

KERNEL __launch_bounds__(32) bounded() {
}

KERNEL many_registers(volatile float *x) {
    float kept[100];
#pragma unroll
    for (int i = 0; i < 200; i++)
        if (i < 100)
            kept[i] = x[i];
        else
            x[i] = kept[199 - i];
}

KERNEL unknown_opcode() {
    asm volatile("nanosleep.u32 1;");
}

KERNEL unknown_modifier(int *x) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x[1]) : "l"(x));
}

KERNEL trapping() {
    __trap();
}

KERNEL votes(unsigned *x) {
    x[threadIdx.x] = __ballot_sync(~0u, threadIdx.x % 4 == 1);
    x[32 + threadIdx.x] = __any_sync(~0u, threadIdx.x == 7) + 2 * __all_sync(~0u, threadIdx.x) +
                          4 * __all_sync(~0u, x[threadIdx.x]);
}

#define MULTIPLY(name, shape, type)                                                                \
    KERNEL name(float4 *d, const uint4 *a, const uint2 *b) {                                       \
        float4 &c = d[THREAD];                                                                     \
        asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "      \
            "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                        \
            : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                           \
            : "r"(a[THREAD].x), "r"(a[THREAD].y), "r"(a[THREAD].z), "r"(a[THREAD].w),              \
              "r"(b[THREAD].x), "r"(b[THREAD].y));                                                 \
    }
MULTIPLY(multiply_bf16, "m16n8k16", "bf16")
MULTIPLY(multiply_tf32, "m16n8k8", "tf32")

// Row r of 16 bytes is copied to `pitch` times r, in two groups; the last row is zeros.
KERNEL load_matrices(uint4 *to, const uint4 *from, int pitch, int awaited) {
    extern __shared__ uint4 rows[];
    unsigned lane = threadIdx.x, row = __cvta_generic_to_shared(rows + lane * pitch);
    for (int half = 0; half < 2; half++) {
        if (lane / 16 == half)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(row),
                         "l"(from + lane), "r"(lane < 31 ? 16 : 0));
        asm volatile("cp.async.commit_group;");
    }
    if (awaited == 1)
        asm volatile("cp.async.wait_group 1;");
    else
        asm volatile("cp.async.wait_group 0;");
    __syncwarp();
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(row));
    to[lane] = v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y) : "r"(row));
    to[32 + lane] = v;
}

KERNEL narrow(unsigned *to, const float *x) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(to[0]) : "f"(x[0]), "f"(x[1]));
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(to[1]) : "f"(x[2]));
    unsigned short half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(x[3]));
    to[2] = half;
}
