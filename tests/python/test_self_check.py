"""The self-check: it finds each planted fault and names its place, and lets rounding pass."""

import json
import math
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from exporting import plain_defaults
from mlower import ExportError, export
from mlower.exporter.verify import compare
from mlower.exporter.verify.episode import Key, Kind
from torch import nn


@pytest.fixture(autouse=True)
def defaults():
    plain_defaults()


class TwoFaced(nn.Module):
    """`traced` is what the export gets, and `eager` what PyTorch computes."""

    def __init__(self, eager, traced=None):
        super().__init__()
        self.eager, self.traced = eager, traced or eager
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("last", torch.zeros(4), persistent=False)

    def forward(self, x):
        return (self.traced if torch.compiler.is_exporting() else self.eager)(self, x)


def exported(middle, folder, trains=False, **options):
    """Its example is not negative, and the first layer keeps it so."""
    layers = {"first": nn.PReLU(4), "middle": middle, "last": nn.Linear(4, 4)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    if trains:
        options |= {
            "loss": "output.sin().mean()",
            "optimizers": torch.optim.Adam(model.parameters()),
        }
    export(model, folder / "net.json", torch.rand(3, 4), **options)
    return model


def same(self, x):
    return x + 0


def tracking(name, share):
    def forward(self, x):
        out = x + self.last
        getattr(self, name).lerp_(x.detach().mean(0), share)
        return out

    return forward


# name: (in PyTorch, in the trace, whether it trains, words of the refusal)
FAULTS = {
    "slight": (same, lambda _, x: x * 1.001, False, ["the output `output`", "call 1"]),
    "other_contents": (same, lambda _, x: x.relu(), False, ["call 3"]),
    "state": (tracking("last", 0.5), tracking("last", 0.4), False, ["call 2"]),
    "buffer": (tracking("mean", 0.5), tracking("mean", 0.49), False, ["change of `middle.mean`"]),
    "training": (same, lambda m, x: F.dropout(x, 0.1, m.training), True, ["the loss", "step 1"]),
    "random": (lambda _, x: x * int.from_bytes(os.urandom(4)) / 2**32, None, False, ["random"]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused_at_its_module(name, tmp_path):
    eager, traced, trains, words = FAULTS[name]
    with pytest.raises(ExportError) as caught:
        exported(TwoFaced(eager, traced), tmp_path, trains)
    assert [w for w in [*words, "`middle` (TwoFaced)"] if w not in str(caught.value)] == []
    assert caught.value.line == (__file__, TwoFaced.forward.__code__.co_firstlineno)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("size", [1, 4])
def test_a_batch_that_matters_is_fixed(size, tmp_path):
    exported(TwoFaced(lambda _, x: -x if len(x) == size else x + 0, same), tmp_path)
    assert json.loads((tmp_path / "net.json").read_text())["inputs"]["input"]["shape"] == [3, 4]


def test_a_gradient_that_is_slightly_wrong(tmp_path):
    """Under Adam, which by itself would hide a gradient's size."""
    middle = TwoFaced(lambda _, x: x - 1, lambda _, x: x - 1 + (x - x.detach()) / 20)
    with pytest.raises(ExportError, match="the update of `first.weight`"):
        exported(middle, tmp_path, trains=True)


def test_a_metric_that_is_wrong(tmp_path):
    def metric(output):
        return output.mean() + torch.compiler.is_exporting()

    with pytest.raises(ExportError, match="the metric `off`"):
        exported(nn.Tanh(), tmp_path, metrics={"sound": "output.max()", "off": metric})


def test_rounding_that_a_model_magnifies_passes(tmp_path):
    """The two sides differ in their last bits, which cancel to noise, or decide a sign."""

    def eager(self, x):
        return (x * 3 + 4000) - 4000, x / 3 + self.mean - x * (1 / 3)

    def traced(self, x):
        return (x + 4000 + x + x) - 4000, x * (1 / 3) + self.mean - x / 3

    def joined(function):
        return lambda m, x: function(m, x)[0] + function(m, x)[1].sign()

    exported(TwoFaced(joined(eager), joined(traced)), tmp_path, trains=True)


def every_draw(self, x):
    chances = x.sigmoid().detach()
    draws = [
        F.dropout(x, 0.7, self.training) + F.alpha_dropout(x, 0.2, self.training),
        F.dropout1d(x, 0.5, self.training) + F.rrelu(x - 1, training=self.training),
        F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.3)[0],
        F.gumbel_softmax(x) + x * torch.randn_like(x) + torch.rand(4) + torch.normal(chances, 2),
        torch.empty_like(x).uniform_(-2, 3) + torch.empty_like(x).exponential_(2),
        torch.empty_like(x).bernoulli_(0.3) + torch.bernoulli(chances),
        torch.randint(-2, 9, (4,)) + x[:, torch.randperm(4)],
        x.gather(1, chances.multinomial(2)).repeat(1, 2) + chances.multinomial(4, True),
    ]
    return sum(draws)


def test_random_operations_are_held_equal(tmp_path):
    exported(TwoFaced(every_draw), tmp_path, trains=True)


def test_inputs_that_pytorch_rejects_are_left_out(tmp_path):
    model = nn.Sequential(nn.Embedding(1, 2), nn.Sigmoid())
    ids, optimizer = torch.zeros(1, dtype=torch.int64), torch.optim.SGD(model.parameters())
    given = {"loss": "F.binary_cross_entropy(output, y)", "optimizers": optimizer}
    export(model, tmp_path / "net.json", ids, targets={"y": torch.ones(1, 2)}, **given)
    with pytest.raises(ExportError, match="PyTorch fails on the examples with IndexError"):
        export(model, tmp_path / "net.json", ids - 5)


def test_a_backward_that_is_pending_still_works(tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)
    loss, address = model(x).sum(), model.weight.data_ptr()
    with torch.inference_mode():
        optimizer = torch.optim.SGD(model.parameters())
        export(model, tmp_path / "net.json", x, loss="output.sum()", optimizers=optimizer)
    loss.backward()
    assert model.weight.data_ptr() == address and model.weight.grad.tolist() == [[1, 1]] * 2
    torch.testing.assert_close(x.grad[0], model.weight.sum(0))


def test_without_a_c_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(ExportError, match=r"(?s)`cc`.*`verify=False`"):
        exported(nn.Tanh(), tmp_path)
    shutil.rmtree(tmp_path / "cache")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("got", "expected", "differs"),
    [
        ([1e-9, 2e-9], [1e-9, 2.001e-9], True),
        ([1e-8, 5.0], [-1e-8, 5.0], False),
        ([-3e38, 1.0], [-3e38, 1.01], True),
        ([-math.inf, math.nan, 1.0], [-math.inf, math.nan, 1.000001], False),
        ([math.nan, 1.0], [0.0, 1.0], True),
        ([1.0, 1.0], [math.inf, 1.0], True),
        ([1e-8], [0.0], False),
        ([1, 2**60], [1, 2**60 + 1], True),
        ([1.0], [1], True),
        ([1.0, 1.0], [1.0], True),
    ],
)
def test_what_counts_as_a_difference(got, expected, differs):
    key = Key(0, Kind.OUTPUT)
    got, expected = {key: torch.tensor(got)}, {key: torch.tensor(expected)}
    assert bool(compare.first_difference(got, expected, {}, lambda _: expected)) == differs
