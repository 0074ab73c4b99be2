"""GPU kernels, cuBLAS calls and graphs with sizes that are known only at run time."""

import json

import pytest
import torch
from binaries import description, loaded, saved
from reference import Reference
from simulation import counters
from support import DEVICE, MLOWER, PROBE_RATE, Case, agree, run, write

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="about GPU kernels")

SIZES = {"consts": {"batch": 2, "length": 40}}
SIZES["sizes"] = {"batch": {"min": 1, "max": 3}, "length": {"min": 1, "max": 150}}


def sized_case(shapes, forward, folder, precision):
    """`t` is [batch, length, 16]."""
    doc = description(
        {"x": {"shape": ["batch", "length", 16]}},
        [*(f"{name} = self.{name}" for name in shapes), "t = x * self.gain", *forward],
        {"parameters": {k: f"torch.randn({v}) / 2" for k, v in (shapes | {"gain": [16]}).items()}},
        loss="(output + 1).square().sum()",
        optimizers=[{"type": "SGD", "lr": PROBE_RATE}],
        **SIZES,
    )
    return Case(doc, folder, flags=["--precision", precision], batches=1)


def check_gradients_at(case, batch, length, tolerance):
    case.doc = case.doc | {"consts": {"batch": batch, "length": length}}
    case.data = Reference(case.doc).sample(1)
    saved(case.data, case.folder, "data")
    case.files = [
        "--weights",
        case.weights_file,
        "--data",
        case.data_file,
        "--size",
        f"batch={batch}",
    ]
    case.check_gradients(tolerance)


# Between them: each team of threads, a transposition, both sorts, and a bias.
LOOPS = [
    "y = F.linear(t, w, b) @ w",
    "y = y.softmax(1) + y.cumsum(1) / length + y.mean((0, 1)) + t.sort(1).values",
    "z = (y @ t.mT).log_softmax(-1).mT.contiguous().flatten(1).roll(1, 1)",
    "places = (torch.arange(length) % 2)[:, None].expand_as(t[0])",
    "return z.mean() + y + torch.zeros(2, 16).scatter_add(0, places, t[0]).sum(0) / length",
]
TENSOR_CORES = [
    "q = F.conv1d(t.mT, w, padding=1).mT.reshape(batch, length, 2, 8).transpose(1, 2) / 2",
    "return F.scaled_dot_product_attention(q, q.flip(2), q, is_causal=True)",
]


@pytest.mark.numeric
@needs_gpu
@pytest.mark.parametrize(
    ("shapes", "forward", "precision", "tolerance"),
    [
        ({"w": [24, 16], "b": [24]}, LOOPS, "fp32", 1e-4),
        ({"w": [16, 16, 3]}, TENSOR_CORES, "bf16", 4e-2),
    ],
    ids=["loops", "tensor_cores"],
)
def test_one_binary_serves_every_size(shapes, forward, precision, tolerance, tmp_path):
    case = sized_case(shapes, forward, tmp_path, precision)
    for batch, length in ((2, 40), (1, 1), (1, 33), (2, 150)):
        check_gradients_at(case, batch, length, tolerance)


def masked():
    forward = [
        "kept = x[x[:, 0] * self.fc.bias.norm() > 0]",
        "return self.fc(kept).T @ kept + self.fc.bias[:, None]",
    ]
    layers = {"fc": {"type": "Linear", "in_features": 4, "out_features": 8}}
    return description({"x": {"shape": [6, 4]}}, forward, {"layers": layers})


@pytest.mark.numeric
@needs_gpu
def test_a_graph_serves_only_the_sizes_that_it_was_captured_at(tmp_path):
    """Each count of kept rows comes three times: plain, captured and replayed. One count is 0."""
    case, out = Case(masked(), tmp_path), tmp_path / "out"
    x = torch.rand(9, 6, 4) + 0.5
    for batch, kept in enumerate([2, 0, 6] * 3):
        x[batch, kept:, 0] *= -1
    data = saved({"x": x.flatten(0, 1)}, tmp_path)
    counted = counters(case, "infer", "--weights", case.weights_file, "--data", data, "--out", out)
    expected = case.references(
        case.doc, lambda r: torch.cat([r.model(b.to(r.dtype("float32"))) for b in x])
    )
    agree("output", loaded(out)["output"], *(each.detach() for each in expected), 2e-5)
    assert not counted or counted["graph_launches"] >= 8 + 6


def test_explain_lists_the_hosts_waits(tmp_path):
    def waits(device):
        explain = [MLOWER, "explain", write(masked(), tmp_path), "--device", device]
        return json.loads(run(*explain, "--json").stdout)["waits"], run(*explain).stdout

    (wait,), text = waits("cuda")
    assert wait["device"] == "cuda:0" and f"line {wait['line']}, for cuda:0" in text
    assert waits("cpu")[0] == []
