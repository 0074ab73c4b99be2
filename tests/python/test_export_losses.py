"""Losses that read what forward returns in training alone, and losses with parameters."""

import collections
import copy
import warnings

import mlower
import pytest
import torch
import torch.nn.functional as F
from exporting import Function, described, follows_pytorch, plain_defaults
from support import DEVICE
from torch import nn

defaults = pytest.fixture(autouse=True)(plain_defaults)
Heads = collections.namedtuple("Heads", ["logits", "aux"])


def with_auxiliary_head(pack=tuple):
    def forward(self, h):
        h = self.norm(h)
        return pack([h.tanh(), self.aux(h)]) if self.training else h.tanh()

    return Function(forward, norm=nn.BatchNorm1d(6), aux=nn.Linear(6, 6))


def both_heads(logits, aux, y):
    return F.mse_loss(logits, y) + 0.4 * F.mse_loss(aux, y)


def examples(model):
    given = {"inputs": torch.ones(4, 6), "targets": {"y": torch.ones(4, 6)}}
    return given | {"optimizers": torch.optim.SGD(model.parameters())}


def test_an_auxiliary_head_trains(tmp_path):
    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return {
            "outputs": ["logits", "aux"],
            "loss": both_heads,
            "eager": lambda model, output, y: both_heads(*output, y),
            "optimizers": [optimizer],
            "schedulers": [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)],
            "total_steps": 3,
            "clip_grad_norm": 0.3,
        }

    with pytest.warns(UserWarning, match="reads `aux`, which forward returns in training alone"):
        follows_pytorch(with_auxiliary_head, tmp_path, training)


def test_a_loss_that_can_do_without_an_output_stays_for_evaluation(tmp_path):
    def loss(logits, y, aux=None):
        return F.mse_loss(logits, y) if aux is None else both_heads(logits, aux, y)

    model = with_auxiliary_head(Heads._make)
    with warnings.catch_warnings(action="error"):
        document = described(model, tmp_path, outputs=Heads._fields, loss=loss, **examples(model))
    assert document["outputs"] == ["logits"]
    assert "0.4" in str(document["train_step"]) and "0.4" not in str(document["loss"])
    with pytest.raises(mlower.ExportError, match="and no `third`"):
        described(model, tmp_path, outputs=["logits", "aux", "third"], loss=loss, **examples(model))


@pytest.mark.parametrize(
    ("in_training", "loss"),
    [
        (lambda h: {"a": h.sum(), "b": h.var()}, lambda a, b: a + b),
        (lambda h: h.square().sum(), "boxes / batch"),
    ],
)
def test_a_forward_that_returns_its_losses_in_training(in_training, loss, tmp_path):
    model = Function(lambda self, h: in_training(h) if self.training else h.sigmoid())
    with pytest.warns(UserWarning, match="in training alone"):
        document = described(model, tmp_path, outputs=["boxes"], loss=loss, **examples(model))
    assert document["outputs"] == ["boxes"] and "loss" not in document
    assert "sum()" in str(document["train_step"]) and "sigmoid" not in str(document["train_step"])


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance, self.head = nn.Parameter(torch.randn(6)), nn.Linear(6, 6)

    def forward(self, pred, y):
        return ((self.head(pred) - y).square() / self.log_variance.exp() + self.log_variance).mean()


def test_a_loss_module_trains_its_parameters():
    def adam(*modules):
        return torch.optim.Adam([{"params": each.parameters()} for each in modules], 0.05)

    model, loss = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), Weighted()
    twin, twin_loss = copy.deepcopy((model, loss))
    x, y, optimizer = torch.randn(4, 6), torch.randn(4, 6), adam(twin, twin_loss)
    given = {"targets": {"y": y}, "loss": loss, "optimizers": adam(model, loss), "verify": False}
    with warnings.catch_warnings(action="error"):
        net = mlower.compile(model, x, **given, device=DEVICE)
    assert not hasattr(model, "loss")
    for _ in range(3):
        optimizer.zero_grad()
        (expected := twin_loss(twin(x), y)).backward()
        optimizer.step()
        assert net.train_step(x, y) == pytest.approx(expected.item(), rel=1e-4)
    weights = {**twin.state_dict(), **twin_loss.state_dict(prefix="loss.")}
    torch.testing.assert_close(net.state_dict(), weights, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["loss", "train_step"])
def test_what_a_function_trains_is_named_after_its_variables(kind, tmp_path):
    def loss(output, y):
        return weighted(output / temperature, y)

    def step(model, input, y):
        optimizer.zero_grad()
        (value := loss(model(input), y)).backward()
        optimizer.step()
        return value

    model, weighted, temperature = nn.Linear(6, 6), Weighted(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), *weighted.parameters(), temperature])
    given = {kind: loss if kind == "loss" else step, "optimizers": optimizer}
    document = described(model, tmp_path, **examples(model) | given)
    root = document["modules"][document["model"]["type"]]
    assert [*root["parameters"], *root["layers"]] == ["weight", "bias", "temperature", "weighted"]
