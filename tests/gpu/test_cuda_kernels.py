"""GPU kernels against PyTorch, at shapes that reach each mapping, and against an interpreter."""

import re

import pytest
from needs import CHECKER, needs_checker
from support import DEVICE, MLOWER, PROBE_RATE, Case, attempt, run

pytestmark = [pytest.mark.numeric, pytest.mark.skipif(DEVICE == "cpu", reason="about GPU kernels")]


INPUTS = {
    "tiny": {"shape": [301, 3]},
    "short": {"shape": [37, 13]},
    "even": {"shape": [27, 6, 22]},
    "dense": {"shape": [11, 200]},
    "broad": {"shape": [3, 1028]},
    "long": {"shape": [2, 9001]},
    "tall": {"shape": [523, 45]},
    "wide": {"shape": [70, 268]},
    "precise": {"shape": [9, 260], "dtype": "float64"},
    "flags": {"shape": [11, 200], "dtype": "bool"},
    "octets": {"shape": [11, 200], "dtype": "uint8", "range": [0, 256]},
    "ints": {"shape": [11, 200], "dtype": "int32", "range": [-(2**31), 2**31 - 1]},
    "ties": {"shape": [3, 333], "dtype": "int64", "range": [0, 7]},
    "picks": {"shape": [523], "dtype": "int64", "range": [0, 11]},
}

# name: (expressions, what the source must then say)
FAMILIES = {
    "maps": (
        [
            "torch.where(flags, dense, dense[0]) + octets + dense[:, :1]",
            "(dense > 0) & flags",
            "dense[:, 1:197] * dense[:, 4:] + dense.flip(1)[:, 2:198]",
            "even * even[:, :1] + even[0]",
            "precise.exp() + precise.float()",
            "tall.T * tall[:, 0]",
            "dense[picks]",
            "broad.T.contiguous() + 1",
            "long[0] * 3",
            "torch.view_as_real(torch.view_as_complex(wide.view(70, 134, 2)).square())",
        ],
        [
            "A transposition",
            "4 elements at a time",
            "2 elements at a time",
            "Vector<bool, 4>",
            "Vector<double, 2>",
            "if (row < 9001)",
            "at[2 * v + 1] =",
        ],
    ),
    "integers": (
        [
            "ints * ints + ints - (-ints).abs()",
            "torch.div(ints, ints % 5 * 2 - 3, rounding_mode='trunc') + torch.fmod(ints, -1)",
            "octets * octets - 200 + octets // 7 + (~octets)",
            "(dense * 100).long() + (dense * 100).int()",
            "(dense.abs() * 40).to(torch.uint8)",
            "torch.stack([ints.amax(1), ints.amin(1), octets.amax(1).int(), flags.all(1).int()])",
        ],
        ["wrapping_mul", "quotient", "truncate_i64"],
    ),
    "rows": (
        [
            "tiny.softmax(1)",
            "tiny[:, :2].softmax(1)",
            "short.softmax(1)",
            "F.layer_norm(even, (6, 22))",
            "F.layer_norm(dense, (200,), dense[0], dense[1]).masked_fill(flags, -1e30).softmax(1)",
            "broad.log_softmax(1)",
            "long.softmax(1)",
            "precise.softmax(1)",
            "broad.argmax(1)",
            "even.sum((0, 2))",
            "dense.log().amax(1)",
            "(dense * 1e20 * dense[0]).softmax(1)",
            "long.sum()",
            "F.pad(long, (0, 3)).flip(0)[:, :4099].exp().log_softmax(1)",
        ],
        ["A thread for each row", "join_lanes<16, 1>", "join_lanes<256, 1>", "kept in registers"],
    ),
    "columns": (
        [
            "tall.sum(0)",
            "tall.softmax(0)",
            "tall.argmin(0)",
            "tiny.var(0)",
            "even.amax(1)",
            "(tall > 3).any(0)",
            "dense.mean(0)",
            "(wide * wide[3].exp()).softmax(0)",
            "wide.argmax(0) + wide[:, :1].expand(70, 268).sum(0)",
            "wide[:5].sum(0)",
            "(long.view(-1, 2) + 1000).var(0)",
        ],
        ["A block takes 8 neighbouring rows", "A block takes 4 neighbouring rows", ", 4>(sum_"],
    ),
    "windows": (
        [
            "F.avg_pool2d(wide[None], 3, stride=1)",
            "F.max_pool2d(wide[None], 3, stride=2)",
        ],
        ["A thread for each row", "#pragma unroll 9"],
    ),
    "sequences": (
        [
            "short.cumsum(1)",
            "dense.cumsum(1)",
            "long.cumsum(1)",
            "ties.cumsum(1)",
            "flags.cumsum(1)",
            "tall.cumsum(0)",
            "dense[:, :45].index_add(0, picks, tall)",
            "broad[:, :7].scatter_reduce(1, ties, broad[:, :333], 'amax')",
        ],
        ["A warp walks", "divide its targets", "divide their targets"],
    ),
    "sorts": (
        [
            "short.log().argsort(dim=1, stable=True)",
            "ties.argsort(dim=1, stable=True)",
            "ties.argsort(dim=1, descending=True, stable=True)",
            "dense.sqrt().argsort(dim=1, descending=True, stable=True)",
            "flags.to(torch.uint8).argsort(dim=0, stable=True)",
            "long[0].sort().values",
        ],
        ["sort_by_rank<", "__shared__ int order", "+ start, i64(9001"],
    ),
    "matmuls": (
        [
            "short @ tall[:13, :29]",
            "(short.T @ tall[5:42]).T",
            "short @ short[3]",
            "short[:, 0] @ short",
            "dense[0] @ dense[1]",
            "even @ even.mT",
            "even.transpose(0, 1) @ even.permute(1, 2, 0)",
            "precise @ precise[:5].T",
        ],
        ["gemm NN", "gemm TN", "a batch of 27", "in f64"],
    ),
}


def describe(expressions):
    words = set(re.findall(r"(?<![.\w])\w+", " ".join(expressions)))
    inputs = {name: spec for name, spec in INPUTS.items() if name in words}
    names = [f"result{i}" for i in range(len(expressions))]
    forward = [f"{name} = {text}" for name, text in zip(names, expressions, strict=True)]
    module = {"inputs": [*inputs], "forward": [*forward, f"return {', '.join(names)}"]}
    doc = {"mlower": 1, "modules": {"Family": module}, "model": {"type": "Family"}}
    return doc | {"inputs": inputs, "outputs": names}


def dump(folder, *flags):
    model = folder / "model.json"
    return run(MLOWER, "dump", model, "--device", DEVICE, "--format", "cuda", *flags).stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    expressions, marks = FAMILIES[family]
    Case(describe(expressions), tmp_path, batches=1).check_outputs()
    source = dump(tmp_path)
    assert [mark for mark in marks if mark not in source] == []


# image, weight, keywords
CONVOLUTIONS = [
    ([2, 16, 9, 7], [24, 16, 3, 3], "padding=1"),
    ([2, 8, 11, 10], [72, 8, 3, 2], "stride=2, padding=(1, 0), dilation=(1, 2)"),
    ([3, 16, 6, 6], [16, 8, 3, 3], "groups=2"),
    ([8, 3, 14, 14], [5, 3, 3, 3], "padding=1"),
    ([2, 2, 9, 8], [3, 2, 3, 3], "stride=2, padding=1"),
]


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_convolutions_on_tensor_cores(precision, tmp_path):
    """Every number is -1, 0 or 1, so rounding to either type loses nothing."""
    parameters, forward = {}, ["parts = []"]
    for i, (image, weight, keywords) in enumerate(CONVOLUTIONS):
        parameters[f"x{i}"] = f"torch.randint(-1, 2, {image}).float()"
        parameters[f"w{i}"] = f"torch.randint(-1, 2, {weight}).float()"
        forward.append(f"parts.append(F.conv2d(self.x{i}, self.w{i}, {keywords}).flatten())")
    module = {
        "parameters": parameters,
        "inputs": ["x"],
        "forward": [*forward, "return torch.cat(parts) + x"],
    }
    doc = {"mlower": 1, "modules": {"Convolutions": module}, "model": {"type": "Convolutions"}}
    doc["inputs"] = {"x": {"shape": [1]}}
    doc["loss"] = "(output * (torch.arange(len(output)) ** 2 % 7 % 3 - 1)).sum()"
    doc["optimizers"] = [{"type": "SGD", "lr": PROBE_RATE}]
    case = Case(doc, tmp_path, flags=["--precision", precision], batches=1)
    case.check_outputs()
    case.check_gradients(tolerance=1e-6)
    source = dump(tmp_path, *case.flags)
    element = "bf16" if precision == "bf16" else "float"
    for dense in ("true", "false"):
        for kind in ("VECTORIZED", "ONE_BY_ONE"):
            assert re.search(rf"Operand<{element}, \d+, {dense}> .;\s+.* fetcher<., {kind}", source)


@needs_checker
def test_every_operation_on_every_type():
    done = attempt(CHECKER, "cuda", "operations")
    assert done.returncode == 0, done.stdout + done.stderr


@needs_checker
def test_random_kernels_match_the_interpreter():
    done = attempt(CHECKER, "cuda", "random", 1, 100)
    assert done.returncode == 0, done.stdout + done.stderr
