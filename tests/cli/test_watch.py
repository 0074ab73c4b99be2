"""`--watch`: named values as further outputs of inference."""

import pytest
import torch
from binaries import assert_equal, description, loaded, refused, saved
from support import MLOWER, build, run, write

LAYER = {"type": "Linear", "in_features": 2, "out_features": 2}
MODEL = description(
    {"x": {"shape": [2, 2]}},
    ["gate = x * 0", "gate = self.fc(x).sigmoid()", "unused = x * 1j", "return x * gate"],
    {"layers": {"fc": LAYER}},
    loss="output.sum()",
    optimizers=[{"type": "SGD"}],
)


@pytest.mark.numeric
def test_watched_values_are_outputs(tmp_path):
    patterns = ["*.gate", "forward.unused", "fc.weight", "*()", "x", "fc.bias.grad"]
    binary = build(MODEL, tmp_path, flags=[f"--watch={pattern}" for pattern in patterns])
    x, weights = torch.randn(3, 2), {"fc.weight": torch.randn(2, 2), "fc.bias": torch.zeros(2)}
    files = ["--data", saved({"x": x}, tmp_path), "--weights", saved(weights, tmp_path, "w")]
    run(binary, "infer", *files, "--out", tmp_path / "out")
    h = x @ weights["fc.weight"].T
    expected = {"output": x * h.sigmoid(), "forward.gate": h.sigmoid(), "forward.unused": x * 1j}
    expected |= {"fc.weight": weights["fc.weight"].repeat(2, 1), "fc()": h, "x": x}
    assert_equal(loaded(tmp_path / "out"), expected, rtol=1e-5, atol=1e-6)


SEQUENCES = description(
    {"x": {"shape": [2, 4]}},
    [
        "by_time, flat, first = x.T * 2, x.flatten() * 2, torch.ones(len(x), 3)",
        "centred, turned = x - x.mean(0), x.flip(0)",
        "return x + 1",
    ],
)


def test_a_short_batch_gives_watched_values_without_its_padding(tmp_path):
    flags = [f"--watch=*.{name}" for name in ("flat", "first", "centred")]
    x = torch.randn(5, 4)
    files = ["--data", saved({"x": x}, tmp_path), "--out", tmp_path / "out"]
    run(build(SEQUENCES, tmp_path, flags=flags), "infer", *files)
    expected = {"output": x + 1, "forward.flat": x.flatten() * 2, "forward.first": torch.ones(5, 3)}
    expected["forward.centred"] = torch.cat([batch - batch.mean(0) for batch in x.split(2)])
    assert_equal(loaded(tmp_path / "out"), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["by_time", "turned"])
def test_a_short_batch_is_refused_where_padding_cannot_be_cut(name, tmp_path):
    binary = build(SEQUENCES, tmp_path, flags=[f"--watch=*.{name}"])
    files = ["--data", saved({"x": torch.randn(3, 4)}, tmp_path), "--out", tmp_path / "out"]
    refused(["the last batch has 1 of 2 rows"], binary, "infer", *files)


@pytest.mark.parametrize("pattern", ["forward.gaet", "gate"])
def test_a_pattern_that_matches_nothing(pattern, tmp_path):
    words = ["error[unknown-name]", pattern, "did you mean `forward.gate`"]
    refused(words, MLOWER, "check", write(MODEL, tmp_path), "--watch", pattern)
