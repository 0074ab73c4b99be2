"""Programs with one fault each, and the words that the simulated GPU must report it with."""

import ctypes
import threading
from ctypes import byref, c_float

import client
from client import Blas, Gpu
from sound_programs import RAMP, floats_at, load_matrices

FAULTS: dict = {}


def fault(*words):
    """A planted fault, whose report has these words."""
    return lambda scenario: FAULTS.setdefault(scenario.__name__, (scenario, words))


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
