"""Programs that the simulated GPU must run without a report, and with the right results."""

import ctypes
import math
import random
import threading

import client
from client import Blas, Gpu

SOUND: dict = {}
RAMP = list(range(64))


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
