"""`--cpu-precision bf16`, against PyTorch on the rounded operands."""

import pytest
import torch
import torch.nn.functional as F
from binaries import saved
from reference import load
from safetensors.torch import load_file
from support import MODELS, Case, build, run

FLAGS = ["--cpu-precision", "bf16", "--device", "cpu"]
SHAPES = {
    "a": ["n", 1101],
    "b": [37, 1101],
    "c": [1101, 70],
    "image": [2, 5, 9, 9],
    "taps": [20, 5, 3, 3],
}
PRODUCTS = {
    "transposed": "a @ b.T",
    "with_epilogue": "(a @ c).relu()",
    "varying_depth": "a[:, :50].T @ a[:, 50:75]",
    "varying_columns": "b @ a.T",
    "one_row": "c[:, :1].T @ b.T",
    "convolution": "F.conv2d(image, taps, padding=1)",
}


@pytest.mark.parametrize("emulates", ["0", "1"], ids=["native", "pairs"])
def test_operands_are_rounded_and_sums_are_not(emulates, tmp_path, monkeypatch):
    monkeypatch.setenv("MLOWER_EMULATE_DOTS", emulates)
    forward = [f"return {', '.join(PRODUCTS.values())}"]
    doc = {
        "mlower": 1,
        "consts": {"n": 20},
        "sizes": {"n": {"min": 1, "max": 40}},
        "modules": {"Products": {"inputs": list(SHAPES), "forward": forward}},
        "model": {"type": "Products"},
        "inputs": {name: {"shape": shape} for name, shape in SHAPES.items()},
        "outputs": list(PRODUCTS),
    }
    binary = build(doc, tmp_path, flags=FLAGS)
    torch.manual_seed(0)
    for n in (1, 19):
        inputs = {k: torch.randn([n if d == "n" else d for d in s]) for k, s in SHAPES.items()}
        run(
            binary,
            "infer",
            "--data",
            saved(inputs, tmp_path),
            "--size",
            f"n={n}",
            "--out",
            tmp_path / "out",
        )
        got = load_file(tmp_path / "out")
        rounded = {name: value.bfloat16().double() for name, value in inputs.items()}
        for name, product in PRODUCTS.items():
            exact = eval(product, {"F": F}, rounded)
            torch.testing.assert_close(got[name].double(), exact, rtol=1e-5, atol=2e-4, msg=name)


def test_training_keeps_float32_weights(tmp_path):
    doc = load(MODELS / "digits.json")
    doc["optimizers"] = [{"type": "SGD", "lr": 2.0**14}]
    Case(doc, tmp_path, flags=FLAGS, batches=1).check_gradients(tolerance=0.1)
