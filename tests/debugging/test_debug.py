"""`--debug`: the operation that first made a result not finite."""

import re

import mlower
import pytest
import torch
from binaries import assert_equal, description, refused, saved
from support import DEVICE, build, run
from torch import nn

pytestmark = pytest.mark.numeric

# Each row of `x` drives one statement, so that one build serves every case.
FORWARD = [
    "h = self.fc(x[0:1] * 0)",
    "unchosen = torch.where(x[1] > 5, (x[1] - 5).log(), x[1].log())",
    "big = x[2].masked_fill(torch.arange(2) == 0, float('-inf')).exp()",
    "shares = (h + x[3]).masked_fill(x[3] < 0, float('-inf')).softmax(1)",
    "root = (h * 0 + x[4]).sqrt()",
    "sliced = (x[5] * torch.tensor([1.0, -1.0])).sqrt()[0]",
    "if x[6, 0] > 1:",
    "    h = h + (x[6] - 3).log1p()",
    "return h + unchosen + big / big.sum() + shares + root + sliced, h.masked_fill(h < 9, float('-inf'))",
]
MODEL = description(
    {"x": {"shape": [7, 2]}},
    FORWARD,
    {"layers": {"fc": {"type": "Linear", "in_features": 2, "out_features": 2}}},
    outputs=["y", "masked"],
    loss="y.sum()",
    optimizers=[{"type": "SGD"}],
)


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return build(MODEL, tmp_path_factory.mktemp("debug"), flags=["--debug"])


def data(folder, row=0, number=1.0):
    """A sound batch, then one with this number in this row."""
    x = torch.ones(14, 2)
    x[7 + row] = number
    weights = {"fc.weight": torch.eye(2), "fc.bias": torch.zeros(2)}
    return ["--data", saved({"x": x}, folder), "--weights", saved(weights, folder, "weights")]


def test_what_reaches_no_result_stops_nothing(binary, tmp_path):
    run(binary, "train", *data(tmp_path))
    run(binary, "infer", *data(tmp_path), "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("row", "number", "statement", "words"),
    [
        (0, float("nan"), '"x"', ["the input `x` holds a NaN"]),
        (1, -2, "unchosen =", ["`log` made a NaN, in forward", "is -2 throughout"]),
        (2, 500, "big =", ["`exp` made an infinity", "from -inf to 500", "`div` then made a NaN"]),
        (3, -1, "shares =", ["`softmax` made a NaN"]),
        (4, 0, "root =", ["the gradient of `fc.", "made an infinity, in backward"]),
        (5, -1, "sliced =", ["`sqrt` made a NaN"]),
        (6, 1.5, "log1p", ["`log1p` made a NaN"]),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_cause_is_named(binary, row, number, statement, words, accumulate, tmp_path):
    train = [binary, "train", *data(tmp_path, row, number), "--accumulate", accumulate]
    said = refused([f"step {2 // accumulate}:", *words], *train).stderr
    assert statement in re.findall(r"model\.json:\d+:\d+: (.*)", said)[0]


def test_inference_and_evaluation(binary, tmp_path):
    files, words = data(tmp_path, 1, -2), ["batch 2", "`log` made a NaN"]
    refused([*words, "the output `y`"], binary, "infer", *files, "--out", tmp_path / "out")
    refused([*words, "the loss"], binary, "eval", *files)


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return (x * self.scale).sqrt()


@pytest.mark.handle
def test_a_handle_names_the_python_line_and_keeps_its_weights():
    model, x = nn.Sequential(Root()), torch.ones(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    training = {"targets": {"y": x}, "loss": nn.MSELoss(), "optimizers": optimizer}
    net = mlower.compile(model, x, **training, debug=True, device=DEVICE)
    line = Root.forward.__code__.co_firstlineno + 1
    with pytest.raises(mlower.Error, match=rf"in backward of `0`\n.*test_debug\.py:{line}\)"):
        net.train_step(x * 0, x)
    assert_equal(net.state_dict(), dict(model.state_dict()))
    assert net.train_step(x, x) == 0
