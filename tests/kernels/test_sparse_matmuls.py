"""Matmuls that skip the zeros of a ReLU and of its gradient, against PyTorch."""

import math
from pathlib import Path

import pytest
import torch
from binaries import description, loaded, saved
from support import DEVICE, MLOWER, PROBE_RATE, Case, agree, build, run, write

AVX2 = ["--cpu", "x86-64-v3"]
pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or " avx2 " not in Path("/proc/cpuinfo").read_text(), reason="about AVX2"
)


def skipping_kernels(doc, folder):
    code = run(MLOWER, "dump", write(doc, folder), "--format", "llvm", *AVX2).stdout
    return sum("call i64 @llvm.cttz" in function for function in code.split("\ndefine "))


def test_values_and_gradients_on_any_threads(tmp_path):
    layers = {
        "conv": {"type": "Conv2d", "in_channels": 61, "out_channels": 128, "kernel_size": 3}
        | {"stride": 2, "padding": 1},
        "up": {"type": "Linear", "in_features": 128, "out_features": 251},
        "down": {"type": "Linear", "in_features": 251, "out_features": 190},
    }
    forward = [
        "pixels = F.relu(self.conv(F.relu(x))).flatten(2).mT",
        "return self.down(F.relu6(self.up(pixels)).square())",
    ]
    doc = description(
        {"x": {"shape": [2, 61, 13, 17]}},
        forward,
        {"layers": layers},
        loss="(output + 1).square().mean()",
        optimizers=[{"type": "SGD", "lr": PROBE_RATE}],
    )
    assert skipping_kernels(doc, tmp_path) >= 6
    case = Case(doc, tmp_path, AVX2, batches=1)
    case.check_outputs()
    case.check_gradients()
    trained = set()
    for threads in (1, 2, 64):
        flags = ["--steps", 1, "--threads", threads, "--save", tmp_path / "trained"]
        run(case.binary, "train", *case.files, *flags)
        trained.add((tmp_path / "trained").read_bytes())
    assert len(trained) == 1


@pytest.mark.parametrize("varies", [False, True])
def test_zero_times_infinity_is_nan(varies, tmp_path):
    shapes = {"x": {"shape": ["rows", "terms"]}, "w": {"shape": ["terms", 256]}}
    doc = description(shapes, ["return F.relu(x) @ w"], consts={"rows": 70, "terms": 120})
    if varies:
        doc["sizes"] = {name: {"min": 1, "max": 200} for name in doc["consts"]}
    assert skipping_kernels(doc, tmp_path) == 1
    binary = build(doc, tmp_path, flags=AVX2)
    for rows, terms in [(70, 120), *([(1, 1), (200, 129), (9, 64)] if varies else [])]:
        x, w = torch.randn(rows, terms), torch.randn(terms, 256)
        w[0, 3], w[-1, 70], w[terms // 2, 255] = math.inf, math.nan, -math.inf
        x[rows // 2], x[-1, -1] = 0, math.nan if rows > 1 else 0
        data, out = saved({"x": x, "w": w}, tmp_path), tmp_path / "out.safetensors"
        run(binary, "infer", "--data", data, "--out", out)
        exact = x.double().relu() @ w.double()
        agree("output", loaded(out)["output"], exact, exact, 1e-6)
