"""A small ctypes client of the driver, cuBLAS and NVRTC, for the simulated GPU's own tests."""

import ctypes
import struct
from ctypes import byref, c_double, c_float, c_size_t, c_void_p

THREAD_LOCAL, RELAXED = 1, 2
R_32F, R_64F, R_16BF = 0, 1, 14
COMPUTE_32F, COMPUTE_64F, FAST_16BF, FAST_TF32 = 68, 70, 75, 77


class CallError(Exception):
    """Its arguments are the call's name and its status."""


class Library:
    """Calls take Python's integers as 64 bits, which suits the narrower parameters too."""

    def __init__(self, name):
        self.library = ctypes.CDLL(name)

    def status(self, name, *arguments):
        words = [c_void_p(a) if isinstance(a, int) else a for a in arguments]
        return getattr(self.library, name)(*words)

    def __getattr__(self, name):
        def call(*arguments):
            if status := self.status(name, *arguments):
                raise CallError(name, status)

        return call

    def make(self, name, *arguments):
        """For the calls that return something through their first argument."""
        made = c_void_p()
        getattr(self, name)(byref(made), *arguments)
        return made.value or 0


def compile_cuda(nvrtc_path, source, architecture, *options):
    """The cubin, or the PTX for an architecture such as compute_80."""
    nvrtc = Library(str(nvrtc_path))
    program = nvrtc.make("nvrtcCreateProgram", source.encode(), b"test.cu", 0, 0, 0)
    words = [word.encode() for word in (f"-arch={architecture}", *options)]
    array = (ctypes.c_char_p * len(words))(*words)
    failed = nvrtc.status("nvrtcCompileProgram", program, len(words), array)
    part = "ProgramLog" if failed else "CUBIN" if architecture.startswith("sm") else "PTX"
    size = c_size_t()
    getattr(nvrtc, f"nvrtcGet{part}Size")(program, byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{part}")(program, result)
    assert not failed, result.value.decode()
    return result.raw


def pack(code, values):
    return struct.pack(f"{len(values)}{code}", *values)


class Gpu(Library):
    """One device with a stream, and a module if there is an image."""

    def __init__(self, image=None, device=0):
        super().__init__("libcuda.so.1")
        self.cuInit(0)
        self.context = self.make("cuDevicePrimaryCtxRetain", device)
        self.cuCtxSetCurrent(self.context)
        self.stream = self.new_stream()
        self.image = image
        self.module = image and self.make("cuModuleLoadData", image)

    def new_stream(self):
        return self.make("cuStreamCreate", 1)

    def empty(self, size):
        return self.make("cuMemAlloc_v2", size)

    def pinned(self, size):
        return self.make("cuMemHostAlloc", size, 1)

    def upload(self, values, code="f"):
        data = pack(code, values)
        address = self.empty(len(data))
        self.cuMemcpyHtoDAsync_v2(address, data, len(data), self.stream)
        return address

    def download(self, address, count, code="f"):
        data = ctypes.create_string_buffer(count * struct.calcsize(code))
        self.cuMemcpyDtoHAsync_v2(data, address, len(data), self.stream)
        return list(struct.unpack(f"{count}{code}", data.raw))

    def launch(self, name, *arguments, blocks=(1,), threads=(64,), shared=0, stream=None):
        function = self.make("cuModuleGetFunction", self.module, name.encode())
        values = [c_void_p(a) if isinstance(a, int) else a for a in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (*blocks, 1, 1)[:3] + (*threads, 1, 1)[:3]
        self.cuLaunchKernel(function, *shape, shared, stream or self.stream, pointers, 0)

    def record(self, stream=None):
        event = self.make("cuEventCreate", 0)
        self.cuEventRecord(event, stream or self.stream)
        return event

    def wait(self, stream=None):
        self.cuStreamSynchronize(stream or self.stream)

    def begin_capture(self, mode=THREAD_LOCAL):
        self.cuStreamBeginCapture_v2(self.stream, mode)

    def end_capture(self):
        graph = c_void_p()
        self.cuStreamEndCapture(self.stream, byref(graph))
        executable = self.make("cuGraphInstantiateWithFlags", graph, 0)
        self.cuGraphDestroy(graph)
        return executable


class Blas(Library):
    def __init__(self, gpu):
        super().__init__("libcublas.so.13")
        self.handle = self.make("cublasCreate_v2")
        self.cublasSetStream_v2(self.handle, gpu.stream)
        self.cublasSetWorkspace_v2(self.handle, gpu.empty(1024), 1024)

    def multiply(
        self, sizes, a, b, c, flips=(0, 0), scales=(1, 0), batch=1, compute=COMPUTE_32F, kinds=None
    ):
        """Each matrix is its address, its leading dimension and its batch stride.

        `kinds` are the types of the operands and of the result."""
        kind, scalar = (R_64F, c_double) if compute == COMPUTE_64F else (R_32F, c_float)
        alpha, beta = (byref(scalar(scale)) for scale in scales)
        given, result = kinds or (kind, kind)
        a, b, c = (
            (m[0], k, *m[1 : 2 if batch == 1 else 3])
            for m, k in ((a, given), (b, given), (c, result))
        )
        common = (self.handle, *flips, *sizes, alpha, *a, *b, beta, *c)
        if batch == 1:
            self.cublasGemmEx(*common, compute, -1)
        else:
            self.cublasGemmStridedBatchedEx(*common, batch, compute, -1)
