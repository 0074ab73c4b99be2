"""Programs for the simulated GPU, each run in a process of its own: scenarios.py NAME IMAGE."""

import ctypes
import math
import random
import sys
import threading
from ctypes import byref, c_float
from pathlib import Path

import client
from client import Blas, Gpu

FAULTS: dict = {}
SOUND: dict = {}
RAMP = list(range(64))


def fault(*words):
    """A planted fault, whose report has these words."""
    return lambda scenario: FAULTS.setdefault(scenario.__name__, (scenario, words))


def sound(scenario):
    SOUND[scenario.__name__] = scenario


def floats_at(pointer, count):
    return list((ctypes.c_float * count).from_address(pointer))


def bf16(values):
    return list(memoryview(client.pack("f", values)).cast("H")[1::2])


def load_matrices(gpu, pitch=1, awaited=2):
    to, rows = gpu.empty(1024), gpu.upload(range(31 * 8), "H")
    gpu.launch("load_matrices", to, rows, pitch, awaited, threads=(32,), shared=512 * pitch)
    return gpu.download(to, 512, "H")


@fault("add_one: out of bounds: 4 bytes at offset 252 of an allocation (252 bytes", "thread 63")
def read_past_the_end(gpu):
    gpu.launch("add_one", gpu.empty(256), gpu.upload(RAMP[:63]))


@fault("out of bounds", "offset -4", "st.global")
def write_before_the_start(gpu):
    gpu.launch("add_one", gpu.empty(256) - 4, gpu.upload(RAMP))


@fault("out of bounds", "in no allocation")
def use_after_free(gpu):
    x = gpu.upload(RAMP)
    gpu.cuMemFree_v2(x)
    gpu.launch("add_one", gpu.empty(256), x)


@fault("out of bounds", "offset 260 of", "cells")
def shared_out_of_bounds(gpu):
    gpu.launch("exchange", gpu.upload(RAMP), 65, 2)


@fault("out of bounds", "offset 64 of __local_depot")
def local_out_of_bounds(gpu):
    gpu.launch("local_array", gpu.upload(RAMP), 16, 16)


@fault("cuMemcpyDtoHAsync", "out of bounds")
def copy_out_of_bounds(gpu):
    gpu.download(gpu.upload(RAMP), 65)


@fault("misaligned: 16 bytes at offset 4")
def misaligned_vector(gpu):
    gpu.launch("copy_vectors", gpu.empty(256), gpu.upload(RAMP) + 4, threads=(8,))


@fault("uninitialized read", "offset 512")
def read_of_a_gap_in_an_arena(gpu):
    arena = gpu.empty(1024)
    gpu.launch("add_one", arena + 256, gpu.upload(RAMP))
    gpu.launch("add_one", arena, arena + 260)


@fault("uninitialized read: 1 bytes at offset 1")
def read_of_the_next_byte(gpu):
    x = gpu.empty(256)
    gpu.launch("copy_bytes", x, gpu.upload(RAMP), 2)
    gpu.launch("copy_bytes", gpu.empty(256), x, 1)


@fault("add_one: uninitialized read")
def read_of_a_copy_of_nothing(gpu):
    x = gpu.upload(RAMP)
    gpu.cuMemcpyDtoDAsync_v2(x, gpu.empty(256), 256, gpu.stream)
    gpu.launch("add_one", x, x)


@fault("uninitialized read", "block (0, 0, 0)", "ld.shared")
def shared_memory_of_another_block(gpu):
    gpu.launch("stale_shared", gpu.empty(512), blocks=(2,), shared=256)


@fault("uninitialized read", "ld.local")
def uninitialized_local(gpu):
    gpu.launch("local_array", gpu.upload(RAMP), 5, 5)


@fault("a barrier is missing", "ld.shared")
def no_barrier_within_a_warp(gpu):
    gpu.launch("exchange", gpu.upload(RAMP), 1, 0)


@fault("uninitialized read", "thread 0", "ld.shared")
def warp_barrier_between_warps(gpu):
    gpu.launch("exchange", gpu.upload(RAMP), 32, 1)


@fault("a barrier is missing", "thread 63", "st.global")
def last_reader_writes(gpu):
    gpu.launch("read_then_write", gpu.upload([1]), gpu.empty(256), 63, 1)


@fault("a barrier is missing", "thread 0", "st.global")
def first_reader_writes(gpu):
    gpu.launch("read_then_write", gpu.upload([1]), gpu.empty(256), 0, 0, threads=(32,))


@fault("race with another block")
def write_after_another_block_read(gpu):
    gpu.launch("read_then_write", gpu.upload([1]), gpu.empty(512), 0, 2, blocks=(2,))


@fault("race with another thread", "thread 63")
def two_threads_write_one_place(gpu):
    gpu.launch("scatter", gpu.empty(256), gpu.upload([*RAMP[:63], 40], "i"), gpu.upload(RAMP))


@fault("race with another block")
def shifted_in_place(gpu):
    x = gpu.upload(RAMP * 3)
    gpu.launch("add_one", x + 256, x, blocks=(2,))


@fault("uninitialized read", "thread 16", "ldmatrix")
def read_before_its_copy_is_awaited(gpu):
    load_matrices(gpu, awaited=1)


@fault("all 32 lanes must take part")
def multiply_by_half_a_warp(gpu):
    x = gpu.upload(RAMP)
    gpu.launch("multiply_tf32", gpu.upload(RAMP), x, x, threads=(16,))


@fault("divergent barrier")
def divergent_barrier(gpu):
    gpu.launch("two_barriers", 0)


@fault("shuffle from lane 21, which takes no part")
def shuffle_from_an_absent_lane(gpu):
    gpu.launch("shuffles", gpu.empty(512), 0xFFFFFFFF, threads=(20,))


@fault("not in its own mask")
def shuffle_outside_its_mask(gpu):
    gpu.launch("shuffles", gpu.empty(512), 0xFFFF, threads=(32,))


@fault("race with work in another stream")
def upload_over_what_a_kernel_reads(gpu):
    x, other = gpu.upload(RAMP), gpu.new_stream()
    gpu.wait()
    gpu.launch("add_one", gpu.empty(256), x)
    gpu.cuMemsetD8Async(x, 0, 256, other)
    gpu.cuStreamWaitEvent(gpu.stream, gpu.record(other), 0)


@fault("race with the host")
def pinned_source_reused_early(gpu):
    source = gpu.pinned(256)
    gpu.cuMemcpyHtoDAsync_v2(gpu.empty(256), source, 256, gpu.stream)
    ctypes.memset(source + 100, 1, 1)


@fault("host access to device memory, at offset 8")
def host_reads_device_memory(gpu):
    floats_at(gpu.empty(256) + 8, 1)


@fault("the memory of another device")
def kernel_reads_another_device(gpu):
    x = gpu.upload(RAMP)
    other = Gpu(gpu.image, device=1)
    other.launch("add_one", other.empty(256), x)
    other.wait()


@fault("the kernel belongs to device 0, but the context of device 1 is current")
def launch_in_the_wrong_context(gpu):
    Gpu(device=1)
    gpu.launch("bounded", threads=(1,))


@fault("no current context")
def thread_without_a_context(gpu):
    thread = threading.Thread(target=gpu.empty, args=[4])
    thread.start()
    thread.join()


def launch_fault(name, words, kernel="add_one", **shape):
    FAULTS[name] = (lambda gpu: gpu.launch(kernel, 0, 0, **shape), [words])


launch_fault("tall_grid", "launch limit: add_one has 65536 blocks along y", blocks=(1, 65536))
launch_fault("empty_grid", "launch limit: add_one has 0 blocks along x", blocks=(0,))
launch_fault("deep_block", "launch limit: add_one has 65 threads along z", threads=(1, 1, 65))
launch_fault("large_block", "2048 threads a block, and allows 1024", threads=(64, 32))
launch_fault("launch_bounds", "64 threads a block, and allows 32", "bounded")
launch_fault("registers", "a block has 65536 registers", "many_registers", threads=(1024,))
launch_fault("shared_memory", "49412 bytes of shared memory", "exchange", shared=48 << 10)
launch_fault("unknown_opcode", "unknown PTX: `nanosleep", "unknown_opcode")
launch_fault("unknown_modifier", "unknown PTX: `ld.acquire", "unknown_modifier")
launch_fault("trap", "trapping: trap", "trapping")


def capture_fault(name, call, misuse):
    def scenario(gpu):
        x, earlier = gpu.upload(RAMP), gpu.record()
        gpu.begin_capture()
        misuse(gpu, x, earlier)

    FAULTS[f"{name}_in_capture"] = (scenario, [call, "during", "capture"])


capture_fault("allocation", "cuMemAlloc", lambda gpu, *_: gpu.empty(4))
capture_fault("free", "cuMemFree", lambda gpu, x, _: gpu.cuMemFree_v2(x))
capture_fault("wait", "cuStreamSynchronize", lambda gpu, *_: gpu.wait())
capture_fault("query", "cuEventQuery", lambda gpu, *_: gpu.cuEventQuery(gpu.record()))
capture_fault("pageable_copy", "cuMemcpyDtoHAsync", lambda gpu, x, _: gpu.download(x, 1))
capture_fault("handle", "cublasCreate", lambda gpu, *_: Blas(gpu))
capture_fault(
    "outside_event", "cuStreamWaitEvent", lambda gpu, _, e: gpu.cuStreamWaitEvent(gpu.stream, e, 0)
)


@fault("has not rejoined")
def unjoined_fork(gpu):
    other = gpu.new_stream()
    gpu.begin_capture()
    gpu.cuStreamWaitEvent(other, gpu.record(), 0)
    gpu.launch("bounded", threads=(1,), stream=other)
    gpu.end_capture()


@fault("the default stream")
def capture_of_the_default_stream(gpu):
    gpu.cuStreamBeginCapture_v2(0, client.THREAD_LOCAL)


@fault("cublasSetStream discards")
def workspace_set_before_the_stream(gpu):
    blas, x = Blas(gpu), gpu.upload(RAMP)
    blas.cublasSetStream_v2(blas.handle, gpu.stream)
    gpu.begin_capture()
    blas.multiply((2, 2, 2), (x, 2), (x, 2), (x + 64, 2))


def matmul_fault(name, words, a=(0, 4, 0), c=(128, 4, 8), **options):
    """A 4 by 3 matrix times a 3 by 2, at offsets of an arena whose first half is written."""

    def scenario(gpu):
        x = gpu.empty(256)
        gpu.cuMemsetD8Async(x, 0, 128, gpu.stream)
        Blas(gpu).multiply((4, 2, 3), (x + a[0], *a[1:]), (x, 3, 0), (x + c[0], *c[1:]), **options)

    FAULTS[f"matmul_{name}"] = (scenario, [words])


matmul_fault("leading_dimension", "leading dimension of A is 3, but it has 4 rows", a=(0, 3))
matmul_fault("out_of_bounds", "out of bounds: C", c=(200, 4, 8), batch=2)
matmul_fault("misaligned", "misaligned: A", a=(2, 4))
matmul_fault("of_uninitialized", "uninitialized read: A", a=(84, 4), c=(160, 4))
matmul_fault("adds_to_uninitialized", "uninitialized read: C", scales=(1, 1))
matmul_fault("in_place", "C overlaps", c=(32, 4))
matmul_fault("outputs_overlap", "C overlaps", c=(128, 4, 7), batch=2)


@fault("misaligned: A")
def matmul_from_a_table_needs_aligned_matrices(gpu):
    x, z = gpu.upload([1] * 20), gpu.empty(16)
    a, b, c = (gpu.upload([address], "Q") for address in (x + 4, x, z))
    blas, one, zero, f32 = Blas(gpu), byref(c_float(1)), byref(c_float(0)), client.R_32F
    operands = (one, a, f32, 1, b, f32, 8, zero, c, f32, 1)
    blas.cublasGemmBatchedEx(blas.handle, 0, 0, 1, 1, 8, *operands, 1, client.COMPUTE_32F, -1)
    gpu.download(z, 1)


@fault("misaligned: an array of addresses")
def matmul_from_a_table_needs_an_aligned_table(gpu):
    x, z = gpu.upload([1]), gpu.empty(4)
    table = gpu.upload([x, x, z], "Q")
    blas, one, zero, f32 = Blas(gpu), byref(c_float(1)), byref(c_float(0)), client.R_32F
    operands = (one, table, f32, 1, table + 8, f32, 1, zero, table + 16, f32, 1)
    blas.cublasGemmBatchedEx(blas.handle, 0, 0, 1, 1, 1, *operands, 1, client.COMPUTE_32F, -1)


def multiply_with_bias(gpu, a_offset, bias_offset):
    x, z, blas = gpu.upload([1] * 8), gpu.empty(4), Blas(gpu)
    light, limits = blas.make("cublasLtCreate"), blas.make("cublasLtMatmulPreferenceCreate")
    operation = blas.make("cublasLtMatmulDescCreate", client.COMPUTE_32F, client.R_32F)
    blas.cublasLtMatmulDescSetAttribute(operation, 7, client.pack("I", [4]), 4)
    blas.cublasLtMatmulDescSetAttribute(operation, 8, client.pack("Q", [x + bias_offset]), 8)
    cell, best = blas.make("cublasLtMatrixLayoutCreate", client.R_32F, 1, 1, 1), (c_float * 24)()
    blas.cublasLtMatmulAlgoGetHeuristic(
        light, operation, *[cell] * 4, limits, 1, best, byref(c_float())
    )
    operands = (byref(c_float(1)), x + a_offset, cell, x, cell, byref(c_float(0)), z, cell, z, cell)
    blas.cublasLtMatmul(light, operation, *operands, best, 0, 0, gpu.stream)


@fault("misaligned: A")
def light_matmul_takes_256_bytes_of_alignment_for_granted(gpu):
    multiply_with_bias(gpu, 16, 0)


@fault("misaligned: the bias")
def light_matmul_needs_16_bytes_of_alignment_for_its_bias(gpu):
    multiply_with_bias(gpu, 0, 4)


@sound
def barriers_order_accesses(gpu):
    for partner, barrier in ((1, 1), (33, 2)):
        x = gpu.upload(RAMP)
        gpu.launch("exchange", x, partner, barrier)
        assert gpu.download(x, 64) == [i ^ partner for i in RAMP]
    for threads, barrier in ((32, 1), (64, 2)):
        x, seen = gpu.upload([5]), gpu.empty(256)
        gpu.launch("read_then_write", x, seen, 3, barrier, threads=(threads,))
        assert gpu.download(seen, threads) + gpu.download(x, 1) == [5] * threads + [-1]


@sound
def neighboring_bytes_and_equal_writes_do_not_race(gpu):
    x = gpu.empty(64)
    gpu.launch("copy_bytes", x, gpu.upload(RAMP, "b"), 1, blocks=(32,), threads=(2,))
    assert gpu.download(x, 64, "b") == RAMP
    gpu.launch("scatter", x, gpu.upload([2] * 128, "i"), gpu.upload([9] * 128), blocks=(2,))
    assert gpu.download(x + 8, 1) == [9]


@sound
def shuffles_keep_to_their_segments(gpu):
    x, lanes = gpu.empty(512), range(32)
    gpu.launch("shuffles", x, 0xFFFFFFFF, threads=(32,))
    assert gpu.download(x, 128, "i") == (
        [i ^ 5 for i in lanes]
        + [i - 3 if i % 16 >= 3 else i for i in lanes]
        + [i + 2 if i % 8 < 6 else i for i in lanes]
        + [i // 4 * 4 + 3 for i in lanes]
    )


@sound
def lanes_meet_again_after_a_loop(gpu):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    sums = gpu.empty(8)
    gpu.launch("collatz_sum", sums, blocks=(2,), threads=(96,))
    assert gpu.download(sums, 2, "i") == [sum(map(steps, range(n, n + 96))) for n in (1, 97)]


@sound
def atomics_do_not_race(gpu):
    x = gpu.upload([0] * 4, "Q")
    gpu.launch("atomics", x, blocks=(3,), threads=(40,))
    assert gpu.download(x, 4, "Q") == [sum(range(120)), 119, 7, 7 * 119]


@sound
def every_space_has_generic_addresses(gpu):
    x = gpu.empty(256)
    gpu.launch("generic_addresses", x, (ctypes.c_float * 4)(1, 2, 3, 4))
    gpu.launch("local_array", x, 16, 10)
    assert gpu.download(x, 64) == [14, 16, 18, 20] * 16


@sound
def grids_have_three_axes(gpu):
    x = gpu.empty(4 * 24 * 105)
    gpu.launch("places", x, blocks=(2, 3, 4), threads=(3, 5, 7))
    assert gpu.download(x, 24 * 105, "i") == list(range(24 * 105))


@sound
def ticks_are_reused(gpu):
    x = gpu.upload(RAMP)
    for _ in range(3):
        gpu.launch("add_one", x, x)
        gpu.launch("many_barriers", 1000, blocks=(700,), threads=(1,))
    assert gpu.download(x, 64) == [i + 3 for i in RAMP]


@sound
def unwritten_memory_reaches_the_host_as_nan(gpu):
    x = gpu.empty(12)
    gpu.cuMemsetD8Async(x + 4, 0, 4, gpu.stream)
    assert list(map(math.isnan, gpu.download(x, 3))) == [True, False, True]


@sound
def work_waits_for_the_host(gpu):
    x, seen = gpu.upload([1, 2]), gpu.pinned(8)
    gpu.cuMemcpyDtoHAsync_v2(seen, x, 4, gpu.stream)
    first = gpu.record()
    gpu.cuMemcpyDtoHAsync_v2(seen + 4, x + 4, 4, gpu.stream)
    assert gpu.status("cuEventQuery", first) == 600
    assert str(floats_at(seen, 2)) == "[nan, nan]"
    gpu.cuEventSynchronize(first)
    assert str(floats_at(seen, 2)) == "[1.0, nan]"
    gpu.wait()
    assert floats_at(seen, 2) == [1, 2]


@sound
def events_order_devices(gpu):
    x = gpu.upload(RAMP)
    gpu.launch("add_one", x, x)
    done, other = gpu.record(), Gpu(gpu.image, device=3)
    y = other.empty(256)
    other.cuStreamWaitEvent(other.stream, done, 0)
    other.cuMemcpyPeerAsync(y, other.context, x, gpu.context, 256, other.stream)
    other.launch("add_one", y, y)
    assert other.download(y, 64) == [i + 2 for i in RAMP]


@sound
def graph_replays(gpu):
    x, other = gpu.upload(RAMP), gpu.new_stream()
    gpu.begin_capture()
    gpu.launch("add_one", x, x)
    gpu.cuStreamWaitEvent(other, gpu.record(), 0)
    gpu.launch("add_one", x, x, stream=other)
    gpu.cuStreamWaitEvent(gpu.stream, gpu.record(other), 0)
    graph, previous = gpu.end_capture(), gpu.record()
    for _ in range(3):
        gpu.cuGraphLaunch(graph, gpu.stream)
        gpu.cuEventSynchronize(previous)
        previous = gpu.record()
    gpu.launch("add_one", x, x)
    assert gpu.download(x, 32) == [i + 7 for i in range(32)]


@sound
def threads_capture_side_by_side(gpu):
    results, everyone = [], threading.Barrier(3)

    def job():
        own = Gpu(gpu.image)
        x = own.upload(RAMP)
        own.begin_capture()
        everyone.wait()
        own.launch("add_one", x, x)
        own.cuGraphLaunch(own.end_capture(), own.stream)
        results.append(own.download(x, 64))

    threads = [threading.Thread(target=job) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[i + 1 for i in RAMP]] * 3


def check_matmul(gpu, sizes, flips, code, compute):
    """Two members that share B, with padded columns, and with the two C interleaved."""
    m, n, k = sizes
    lda, ldb = (k if flips[0] else m) + 1, (n if flips[1] else k) + 2
    stride = lda * (m if flips[0] else k)
    counts = (2 * stride, ldb * (k if flips[1] else n), 2 * m * n)
    a, b, c = ([random.randint(-8, 8) for _ in range(count + 1)] for count in counts)
    x, y, z = (gpu.upload(values, code) for values in (a, b, c))
    Blas(gpu).multiply(
        sizes, (x, lda, stride), (y, ldb, 0), (z, 2 * m, m), flips, (2, 3), 2, compute
    )
    for place in range(2 * m * n):
        i, member, j = place % m, place // m % 2, place // (2 * m)
        row = a[member * stride + i * lda :] if flips[0] else a[member * stride + i :: lda]
        column = b[j::ldb] if flips[1] else b[j * ldb :]
        c[place] = 3 * c[place] + 2 * sum(row[p] * column[p] for p in range(k))
    assert gpu.download(z, len(c), code) == c, (sizes, flips, code)


@sound
def matmuls_of_every_layout(gpu):
    random.seed(0)
    for sizes in ((19, 6, 3), (1, 5, 2), (3, 1, 300), (2, 261, 1), (3, 2, 0)):
        for flips in ((0, 0), (0, 1), (1, 0), (1, 1)):
            check_matmul(gpu, sizes, flips, "f", client.COMPUTE_32F)
            check_matmul(gpu, sizes, flips, "d", client.COMPUTE_64F)


@sound
def matmuls_round_their_inputs(gpu):
    values = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-12]
    x, y, z = gpu.upload(values), gpu.upload([1 + 2**-20]), gpu.empty(16)
    for compute, wanted in (
        (client.FAST_TF32, [*values[:2], 1 + 2**-10, 1]),
        (client.FAST_16BF, [1, 1 + 2**-6, 1, 1]),
    ):
        Blas(gpu).multiply((4, 1, 1), (x, 4), (y, 1), (z, 4), compute=compute)
        assert gpu.download(z, 4) == wanted


@sound
def matmuls_of_bf16(gpu):
    blas, a, b = (
        Blas(gpu),
        gpu.upload(bf16([1, 3, 9, 256, 256, 9]), "H"),
        gpu.upload(bf16([1, 1]), "H"),
    )
    for kind, code, wanted in (
        (client.R_32F, "f", [257, 259]),
        (client.R_16BF, "H", bf16([256, 260])),
    ):
        c = gpu.empty(8)
        blas.multiply((2, 1, 2), (a, 3), (b, 2), (c, 2), kinds=(client.R_16BF, kind))
        assert gpu.download(c, 2, code) == wanted


@sound
def conversions_round_to_nearest(gpu):
    to = gpu.empty(12)
    x = gpu.upload([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-11, math.nan])
    gpu.launch("narrow", to, x, threads=(1,))
    assert gpu.download(to, 3, "I") == [0x3F803F82, 0xBF802000, 0x7FFF]


@sound
def lanes_vote(gpu):
    x = gpu.empty(256)
    gpu.launch("votes", x, threads=(32,))
    assert gpu.download(x, 64, "I") == [0x22222222] * 32 + [5] * 32


def fragments(matrix, count, place):
    """Element i of lane 4g + t is at place(g, t, i)."""
    places = (place(*divmod(lane, 4), i) for lane in range(32) for i in range(count))
    return [matrix[row][column] for row, column in places]


@sound
def multiply_has_nvidias_layouts(gpu):
    """The places are those of the PTX manual's sections on fragments for m16n8k16 and m16n8k8."""

    def in_c(g, t, i):
        return g + 8 * (i >= 2), 2 * t + (i & 1)

    for name, depth, in_a, in_b in (
        (
            "multiply_bf16",
            16,
            lambda g, t, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * t + (i & 1) + 8 * (i >= 4)),
            lambda g, t, i: (2 * t + (i & 1) + 8 * (i >= 2), g),
        ),
        (
            "multiply_tf32",
            8,
            lambda g, t, i: (g + 8 * (i in (1, 3)), t + 4 * (i >= 2)),
            lambda g, t, i: (t + 4 * i, g),
        ),
    ):
        a, b, c = (
            [random.choices(range(1, 99), k=n) for _ in range(m)]
            for m, n in ((16, depth), (depth, 8), (16, 8))
        )
        inputs = fragments(a, depth // 2, in_a), fragments(b, depth // 4, in_b)
        # The bits past a tf32's are ignored, not rounded.
        x, y = (
            gpu.upload(bf16(v), "H") if depth == 16 else gpu.upload([n + 0.0009 for n in v])
            for v in inputs
        )
        z = gpu.upload(fragments(c, 4, in_c))
        gpu.launch(name, z, x, y, threads=(32,))
        d = [
            [c[i][j] + sum(a[i][k] * b[k][j] for k in range(depth)) for j in range(8)]
            for i in range(16)
        ]
        assert gpu.download(z, 128) == fragments(d, 4, in_c)


@sound
def matrices_load_as_fragments(gpu):
    rows = [[8 * r + c for c in range(8)] for r in range(31)] + [[0] * 8]
    plain = fragments(rows, 8, lambda g, t, i: (i // 2 * 8 + g, 2 * t + i % 2))
    transposed = fragments(rows, 8, lambda g, t, i: (i // 2 * 8 + 2 * t + i % 2, g))
    mixed = [(transposed if i % 8 < 4 else plain)[i] for i in range(256)]
    function = gpu.make("cuModuleGetFunction", gpu.module, b"load_matrices")
    assert gpu.status("cuFuncSetAttribute", function, 8, 228 << 10) == 1
    gpu.cuFuncSetAttribute(function, 8, 512 * 130)
    assert load_matrices(gpu, pitch=1) == load_matrices(gpu, pitch=130) == plain + mixed


@sound
def strided_accesses(gpu):
    gpu.launch("copy_bytes", gpu.empty(256), gpu.upload(RAMP), 4)
    load_matrices(gpu, pitch=2)


if __name__ == "__main__":
    name, image = sys.argv[1:]
    device = Gpu(Path(image).read_bytes())
    (SOUND.get(name) or FAULTS[name][0])(device)
    device.wait()
