"""`mlower.compile`: a handle that is called as the model was, and follows its optimizers."""

import copy
import dataclasses
import re
import tomllib
import warnings

import mlower
import pytest
import torch
import torch.nn.functional as F
from exporting import plain_defaults
from support import ROOT
from torch import nn
from torch.optim import lr_scheduler


@pytest.fixture(autouse=True)
def defaults():
    plain_defaults()


def test_the_readmes_example(tmp_path, tmp_path_factory, monkeypatch, capsys):
    # A process's first optimizer makes this folder, by default among the temporary files.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert capsys.readouterr().out == "accuracy: 1.0\n"
    assert list(tmp_path.iterdir()) == []


def test_the_package_has_the_modules_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == mlower.__version__


def optimizers_and_schedulers(model):
    """The first group has nothing to train, so the description's groups have other numbers."""
    first = torch.optim.SGD([{"params": layer.parameters()} for layer in model[:2]], 0.1, 0.9)
    second = torch.optim.Adam(model[2].parameters(), 0.02)
    warm_up = lr_scheduler.LambdaLR(first, [lambda _: 1, lambda step: step / 2])
    return [first, second], [warm_up, lr_scheduler.OneCycleLR(second, 0.05, total_steps=8)]


def test_schedulers_in_the_users_own_loop(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4), nn.Linear(4, 2))
    reference, x, y = copy.deepcopy(model), torch.randn(5, 3), torch.randn(5, 2)
    optimizers, schedulers = optimizers_and_schedulers(model)
    own_optimizers, own_schedulers = optimizers_and_schedulers(reference)
    with warnings.catch_warnings(action="error"):
        net = mlower.compile(model, x, targets={"y": y}, loss=nn.MSELoss(), optimizers=optimizers)
        for step in range(6):
            reference.zero_grad()
            (loss := F.mse_loss(reference(x), y)).backward()
            assert net.train_step(x, y) == pytest.approx(loss.item(), rel=1e-5)
            for stepper in (*own_optimizers, *own_schedulers, *schedulers):
                stepper.step()
            if step == 2:
                net.set_lr(0, 99)
                net.save_checkpoint(tmp_path / "c")
                net.load_checkpoint(tmp_path / "c")
    torch.testing.assert_close(net.state_dict(), dict(reference.state_dict()))

    with pytest.raises(mlower.Error, match=r"must have \[5, 3\]\nhelp: .*`dynamic_shapes`"):
        net.train_step(x[:2], y[:2])
    model[0].requires_grad_()
    with pytest.raises(mlower.Error, match="`requires_grad` of `0.weight` has changed"):
        net.train_step(x, y)
    model[0].requires_grad_(False)
    optimizers[1].param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(mlower.Error, match="`weight_decay` of the Adam has changed"):
        net.train_step(x, y)


class Annealed(nn.Sequential):
    def forward(self, x):
        self.last_size = 1
        return super().forward(x) / self.temperature


def test_a_python_value_that_changes_is_not_ignored():
    def loss(output):
        return output.sum() * beta + settings["shift"]

    model, x = Annealed(nn.Linear(2, 2), nn.Dropout(0.0)), torch.ones(3, 2)
    model.temperature, model.last_size, model.best, beta, settings = 1.0, 0, 0, 1.0, {"shift": 0}
    optimizer = torch.optim.SGD(model.parameters())
    net = mlower.compile(model, x, loss=loss, optimizers=optimizer, verify=False)

    def is_refused(words):
        with pytest.raises(mlower.Error, match=words):
            net.train_step(x)

    beta = 0.5
    is_refused("`beta` was 1.0 at `compile`, which has fixed it, and is 0.5")
    beta, settings["shift"] = 1, 2
    is_refused("`settings.shift` was 0")
    settings["shift"], model[1].p = 0, 0.5
    is_refused("`1.p` was 0.0")
    model[1].eval().p = 0.0
    is_refused("`1` has gone into evaluation mode")
    model.best = model.eval()(x).sum().item()
    assert net.train_step(x) == pytest.approx(model.best, rel=1e-5)
    model.temperature = 2.0
    with pytest.warns(UserWarning, match="`temperature` was 1.0") as caught:
        net(x)
    assert caught[0].filename == __file__


def test_a_schedule_that_was_compiled_goes_on():
    model = nn.Linear(1, 1, bias=False)
    optimizer, start = torch.optim.SGD(model.parameters(), 1), model.weight.item()
    given = {"schedulers": lr_scheduler.ExponentialLR(optimizer, 0.5), "total_steps": 3}
    net = mlower.compile(model, torch.ones(1), loss="output.sum()", optimizers=optimizer, **given)
    for _ in range(4):
        net.train_step([1])
    assert net.state_dict()["weight"].item() == pytest.approx(start - 1 - 0.5 - 0.25 - 0.25)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


class Nested(nn.Module):
    def forward(self, pair, named, power=1):
        return (pair.left - pair.right) ** power + named["items"][1]


def test_inputs_have_the_structure_of_their_examples():
    a, b, c = torch.randn(3, 4)
    net = mlower.compile(Nested(), (Pair(a, b), {"items": [a, b]}, 2), verify=False)
    torch.testing.assert_close(net(Pair(b, c), named={"items": (c, a)}), (b - c) ** 2 + a)
    with pytest.raises(mlower.Error, match="`power` is fixed as 2"):
        net(Pair(b, c), {"items": (c, a)}, 3)
    with pytest.raises(mlower.Error, match=r"`named_items` must be a list with the items \[0, 1\]"):
        net(Pair(b, c), {"items": [c]})
