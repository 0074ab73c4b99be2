"""The forms that the passes choose only at some sizes, each against PyTorch."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, PROBE_RATE, Case, run

WIDE = {"x": [2, 32, 7, 10], "w": [40, 32, 3, 3]}

# name: (parameter shapes, expression, what the scheduled CPU program must hold)
CASES = {
    "winograd": (WIDE, "F.conv2d(x, w, padding=1).tanh()", "for i < 16, row"),
    "winograd_unpadded": (WIDE, "F.conv2d(x, w)", "for i < 16, row"),
    "winograd_uneven_padding": (WIDE, "F.conv2d(x, w, padding=(3, 0))", "for i < 16, row"),
    "winograd_float64": (WIDE, "F.conv2d(x.double(), w.double(), padding=2)", "for i < 16, row"),
    "winograd_transposed": (
        {"x": [2, 32, 7, 10], "w": [32, 40, 3, 3]},
        "F.conv_transpose2d(x, w)",
        "for i < 16, row",
    ),
    "strides_and_dilations": (
        {"x": [2, 4, 17, 19], "w": [6, 2, 4, 3]},
        "F.conv2d(x, w, stride=(3, 4), dilation=(2, 6), padding=(5, 1), groups=2)",
        "matmul",
    ),
    "sum_of_prime_length": ({"x": [70001]}, "(x * x).sum()", "inner j < 17500"),
    "narrow_columns": ({"x": [2048, 24]}, "x.tanh().amax(0) + x.mean(0)", "for i < 2, j < 24"),
    "wide_columns": ({"x": [256, 1100]}, "x.sum(0)", "for i < 2, j < 1100"),
    "deep_matmul": ({"x": [4096, 24], "w": [4096, 40]}, "x.T @ w", "for i < 8, row"),
    "packed_panels": ({"w": [96, 20]}, "F.linear(data.expand(9, 20).cumsum(0), w)", "derived"),
    "slice_of_a_reshape": (
        {"x": [4, 1, 6], "w": [1, 2, 6]},
        "(x * w).exp().view(8, 6)[:7] * 2",
        "kernel",
    ),
}


def describe(shapes, expression):
    module = {
        "parameters": {name: f"torch.randn({shape}) / 4" for name, shape in shapes.items()},
        "inputs": ["data"],
        "forward": [*(f"{name} = self.{name}" for name in shapes), f"return {expression}"],
    }
    return {
        "mlower": 1,
        "modules": {"Case": module},
        "model": {"type": "Case"},
        "inputs": {"data": {"shape": [20]}},
        "loss": "(output.flatten() * torch.arange(output.numel()).remainder(7).sub(2)).sum()",
        "optimizers": [{"type": "SGD", "lr": PROBE_RATE}],
    }


@pytest.mark.numeric
@pytest.mark.parametrize("name", CASES)
def test_form(name, tmp_path):
    if DEVICE != "cpu" and name.startswith("winograd"):
        pytest.skip("a form for the CPU")
    shapes, expression, mark = CASES[name]
    case = Case(describe(shapes, expression), tmp_path, batches=1)
    case.check_outputs()
    case.check_gradients()
    assert mark in run(MLOWER, "dump", tmp_path / "model.json").stdout


def test_winograd_keeps_a_nan_within_its_window(tmp_path):
    case = Case(describe(WIDE, "F.conv2d(x, w, padding=1)"), tmp_path, batches=1)
    case.start["x"][1, 5, 2, 5] = torch.nan
    save_file(case.start, case.weights_file)
    run(case.binary, "infer", *case.files, "--out", tmp_path / "out.safetensors")
    expected = torch.zeros(2, 40, 7, 10, dtype=torch.bool)
    expected[1, :, 1:4, 4:7] = True
    assert torch.equal(load_file(tmp_path / "out.safetensors")["output"].isnan(), expected)
