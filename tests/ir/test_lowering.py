"""The forms that the passes choose only at some sizes, each against PyTorch."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, PROBE_RATE, Case, build, run

WIDE = {"x": [2, 32, 7, 10], "w": [40, 32, 3, 3]}

# name: (parameter shapes, expression, what the scheduled CPU program must hold)
CASES = {
    "winograd": (WIDE, "F.conv2d(x, w, padding=1).tanh()", "kernel winograd"),
    "winograd_unpadded": (WIDE, "F.conv2d(x, w)", "kernel winograd"),
    "winograd_uneven_padding": (WIDE, "F.conv2d(x, w, padding=(3, 0))", "kernel winograd"),
    "winograd_float64": (WIDE, "F.conv2d(x.double(), w.double(), padding=2)", "kernel winograd"),
    "winograd_transposed": (
        {"x": [2, 19, 7, 10], "w": [19, 32, 3, 3]},
        "F.conv_transpose2d(x, w)",
        "kernel winograd",
    ),
    "winograd_weight_gradient": (
        {"x": [3, 64, 11, 13], "w": [130, 64, 3, 3]},
        "F.conv2d(x, w, padding=1)",
        "for i < 16, row",
    ),
    "strides_and_dilations": (
        {"x": [2, 4, 17, 19], "w": [6, 2, 4, 3]},
        "F.conv2d(x, w, stride=(3, 4), dilation=(2, 6), padding=(5, 1), groups=2)",
        "matmul",
    ),
    "sum_of_prime_length": ({"x": [70001]}, "(x * x).sum()", "inner j < 17500"),
    "narrow_columns": ({"x": [2048, 24]}, "x.tanh().amax(0) + x.mean(0)", "for i < 8, j < 24"),
    "wide_columns": ({"x": [256, 1100]}, "x.sum(0)", "for i < 2, j < 1100"),
    "deep_matmul": ({"x": [4096, 24], "w": [4096, 40]}, "x.T @ w", "for i < 8, row"),
    "packed_panels": ({"w": [96, 20]}, "F.linear(data.expand(9, 20).cumsum(0), w)", "w.values"),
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


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_winograd_on_any_batch_keeps_what_is_not_finite_within_its_window(
    vector_bytes, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLOWER_VECTOR_BYTES", str(vector_bytes))
    doc = describe({"w": [40, 21, 3, 3]}, "F.conv2d(data, w)")
    doc |= {
        "consts": {"n": 3},
        "sizes": {"n": {"min": 1, "max": 9}},
        "inputs": {"data": {"shape": ["n", 21, 19, 16]}},
    }
    binary = build(doc, tmp_path)
    torch.manual_seed(0)
    x, w = torch.randn(5, 21, 19, 16), torch.randn(40, 21, 3, 3)
    x[1, 5, 2, 5], x[2, 20, 9, 9], x[4, 0, 18, 15], w[39, 3, 1, 2] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.inf,
    )
    x[3, 7, 8, 8] = 1e30
    save_file({"data": x}, data := tmp_path / "x.safetensors")
    save_file({"w": w}, weights := tmp_path / "w.safetensors")
    flags = ["--size", "n=5", "--data", data, "--weights", weights]
    outputs = []
    for threads in (1, 64):
        run(
            binary,
            "infer",
            *flags,
            "--threads",
            threads,
            "--out",
            out := tmp_path / f"{threads}.safetensors",
        )
        outputs.append(load_file(out)["output"])
    torch.testing.assert_close(*outputs, rtol=0, atol=0, equal_nan=True)
    expected = torch.conv2d(x.double(), w.double()).float()
    torch.testing.assert_close(outputs[0], expected, rtol=1e-3, atol=1e-4, equal_nan=True)
