"""Compares NVRTC's real output with the host's arithmetic: numerics.py NVRTC ARCHITECTURE."""

import ctypes
import math
import random
import struct
import sys
from fractions import Fraction

from client import Gpu, compile_cuda

COUNT = 256
C_TYPES = {"f": "float", "d": "double", "b": "signed char", "B": "unsigned char", "h": "short",
           "i": "int", "I": "unsigned", "q": "long long", "Q": "unsigned long long"}  # fmt: skip

# The units in the last place that each may be off by: CUDA's own error, and one for the host's.
UNARY = {"exp": 3, "expm1": 2, "exp2": 3, "log": 2, "log1p": 2, "log2": 2, "sin": 3, "cos": 3,
         "tan": 5, "tanh": 3, "asin": 3, "atan": 3, "erf": 3, "erfc": 6, "sqrt": 0, "floor": 0,
         "ceil": 0, "trunc": 0, "rint": 0, "round": 0, "fabs": 0}  # fmt: skip
BINARY = {"pow": 5, "atan2": 4, "hypot": 4, "fmod": 0, "fmin": 0, "fmax": 0, "copysign": 0}


def single(value):
    return ctypes.c_float(value).value


def wrapped(value, code):
    return struct.unpack_from(code, struct.pack("Q", value % 2**64))[0]


def samples(code):
    """Awkward values first, then random ones of every size."""
    if code not in "fd":
        edges = [0, 1, -1, 2, 31, 32, 33, 64, 2**31, 2**31 - 1, 2**63, 2**63 - 1]
        draws = [random.getrandbits(random.randint(1, 64)) for _ in range(COUNT // 2)]
        return [wrapped(v, code) for v in edges + draws + [-v for v in draws]][:COUNT]
    tiny, reach = (1e-40, 38) if code == "f" else (1e-310, 300)
    values = [0.0, -0.0, 1, -1, 0.5, 2.5, 3e9, -3e9, tiny, math.inf, -math.inf, math.nan, math.pi]
    while len(values) < COUNT:
        values += [random.uniform(-4, 4), random.uniform(-100, 100)]
        values.append(random.choice([-1, 1]) * 10 ** random.uniform(-reach, reach))
    return [single(v) if code == "f" else float(v) for v in values[:COUNT]]


def host(name, arity):
    function = getattr(ctypes.CDLL("libm.so.6"), name)
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * arity
    return lambda *values: function(*values[:arity])


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def saturated(a, _):
    return 0 if math.isnan(a) else int(max(-(2**31), min(2**31 - 1, a)))


def rounded_down(a, b):
    """The largest float32 that is not above the product; None outside the normal range."""
    if not 1e-37 < abs(a * b) < 1e37:
        return None
    unit = Fraction(2) ** (math.frexp(a * b)[1] - 24)
    return float(Fraction(a) * Fraction(b) // unit * unit)


def permuted(a, b):
    picks = [((b << 32 | a) >> 8 * (b >> 4 * i & 7) & 255, b >> 4 * i & 8) for i in range(4)]
    return sum(
        (byte // 128 * 255 if sign else byte) << 8 * i for i, (byte, sign) in enumerate(picks)
    )


def dot(width, first, signs="uu"):
    """a's fields of `width` bits times b's bytes from the `first` on, added to a."""

    def field(number, bits, place, sign):
        value = (number >> bits * place) % 2**bits
        return value - 2**bits if sign == "s" and value >> bits - 1 else value

    return lambda a, b: (
        a
        + sum(
            field(a, width, i, signs[0]) * field(b, 8, first + i, signs[1])
            for i in range(32 // width)
        )
    )


def assembly(text):
    return f'[&] {{ unsigned c; asm("{text};" : "=r"(c) : "r"(a), "r"(b)); return c; }}()'


def cases():
    """Each is: input type, result type, an expression of a and b, its value, and the ulps allowed."""
    for code, suffix in (("f", "f"), ("d", "")):
        for name, ulps in UNARY.items():
            yield code, code, f"{name}{suffix}(a)", host(name, 1), ulps
        for name, ulps in BINARY.items():
            yield code, code, f"{name}{suffix}(a, b)", host(name, 2), ulps
        yield code, code, "a / b", lambda a, b: a / b if b else None, 0
        yield code, code, f"rsqrt{suffix}(a)", lambda a, _: a**-0.5 if a > 0 else None, 2
        yield code, "B", "!(a < b) + 2 * (a != b)", lambda a, b: (not a < b) + 2 * (a != b), 0
    yield "f", "i", "(int)a", saturated, 0
    yield "f", "f", "__fmul_rd(a, b)", rounded_down, 0
    yield "d", "f", "(float)a", lambda a, _: a, 0
    yield "q", "d", "(double)a", lambda a, _: float(a), 0
    for code in "bhiIqQ":
        yield code, code, "b ? a / b : 0", lambda a, b: b and quotient(a, b), 0
        yield code, code, "b ? a % b : 0", lambda a, b: b and a - b * quotient(a, b), 0
        yield code, code, "a / 7 + (a >> (b & 7))", lambda a, b: quotient(a, 7) + (a >> (b & 7)), 0
        yield code, "q", "a < b ? a : b", min, 0
    yield "i", "q", "(long long)a * b", lambda a, b: a * b, 0
    yield (
        "q",
        "q",
        "(int)a + (long long)(signed char)b",
        lambda a, b: wrapped(a, "i") + wrapped(b, "b"),
        0,
    )
    yield "Q", "Q", "__umul64hi(a, b)", lambda a, b: a * b >> 64, 0
    yield "Q", "i", "__popcll(a) + __clzll(b)", lambda a, b: a.bit_count() + 64 - b.bit_length(), 0
    yield "I", "I", "__brev(a)", lambda a, _: int(f"{a:032b}"[::-1], 2), 0
    yield "I", "I", "a << 13 | a >> 19", lambda a, _: a << 13 | a >> 19, 0
    yield "I", "I", assembly("shl.b32 %0, %1, %2"), lambda a, b: a << min(b, 32), 0
    yield "I", "I", assembly("shr.s32 %0, %1, %2"), lambda a, b: wrapped(a, "i") >> b, 0
    yield "I", "I", assembly("bfe.s32 %0, %1, 5, 8"), lambda a, _: wrapped(a >> 5, "b"), 0
    yield (
        "I",
        "I",
        assembly("bfi.b32 %0, %1, %2, 4, 8"),
        lambda a, b: b & ~0xFF0 | a << 4 & 0xFF0,
        0,
    )
    yield "I", "I", assembly("dp2a.lo.u32.u32 %0, %1, %2, %1"), dot(16, 0), 0
    yield "I", "I", assembly("dp2a.hi.u32.u32 %0, %1, %2, %1"), dot(16, 2), 0
    yield "I", "I", assembly("dp4a.u32.u32 %0, %1, %2, %1"), dot(8, 0), 0
    yield "I", "I", assembly("dp2a.lo.u32.s32 %0, %1, %2, %1"), dot(16, 0, "us"), 0
    yield "I", "I", assembly("dp2a.hi.s32.u32 %0, %1, %2, %1"), dot(16, 2, "su"), 0
    yield "I", "I", assembly("dp4a.s32.s32 %0, %1, %2, %1"), dot(8, 0, "ss"), 0
    yield "I", "I", assembly("prmt.b32 %0, %1, %2, %2"), permuted, 0


def agrees(got, wanted, code, ulps):
    if code not in "fd":
        return got == wrapped(wanted, code)
    wanted = single(wanted) if code == "f" else wanted
    if not math.isfinite(wanted):
        return str(got) == str(wanted)
    unit = max(math.ulp(wanted) * 2**29, 2**-149) if code == "f" else math.ulp(wanted)
    return abs(got - wanted) <= ulps * unit


def kernel(number, given, result, expression):
    return f"""
    extern "C" __global__ void case{number}({result} *to, const {given} *x, const {given} *y) {{
        {given} a = x[threadIdx.x], b = y[threadIdx.x];
        to[threadIdx.x] = {expression};
    }}"""


def main(nvrtc, architecture):
    random.seed(0)
    rows = list(cases())
    source = "".join(kernel(i, C_TYPES[r[0]], C_TYPES[r[1]], r[2]) for i, r in enumerate(rows))
    gpu = Gpu(compile_cuda(nvrtc, source, architecture, "-lineinfo", "--fmad=false"))
    wrong = []
    for number, (given, result, expression, reference, ulps) in enumerate(rows):
        xs, ys, to = samples(given), random.sample(samples(given), COUNT), gpu.empty(8 * COUNT)
        inputs = gpu.upload(xs, given), gpu.upload(ys, given)
        gpu.launch(f"case{number}", to, *inputs, threads=(COUNT,))
        for a, b, got in zip(xs, ys, gpu.download(to, COUNT, result), strict=True):
            wanted = reference(a, b)
            if wanted is not None and not agrees(got, wanted, result, ulps):
                wrong.append(f"{expression} of {C_TYPES[given]} {a}, {b}: {got}, not {wanted}")
    assert not wrong, "\n".join(wrong[:40])


if __name__ == "__main__":
    main(*sys.argv[1:])
