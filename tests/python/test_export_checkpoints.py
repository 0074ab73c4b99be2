"""`torch.utils.checkpoint` through the exporter, and `memory` through a handle."""

import functools
import json
import re

import mlower
import pytest
import torch
from exporting import described, follows_pytorch, plain_defaults, squared_error
from support import MLOWER, run
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

defaults = pytest.fixture(autouse=True)(plain_defaults)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 48), nn.Linear(48, 6)

    def forward(self, x, gain=1.0):
        return x + self.down(self.up(x).tanh()) * gain


class Stack(nn.Module):
    def __init__(self, call, depth):
        super().__init__()
        self.blocks, self.call = nn.ModuleList(Block() for _ in range(depth)), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x, use_reentrant=False)
        return x


def by_closure(block, x, **settings):
    return checkpoint(lambda y: block(y.sin(), gain=0.5).tanh(), x, **settings)


def training(model):
    tensors = {"inputs": {"x": torch.randn(256, 6)}, "targets": {"y": torch.randn(256, 6)}}
    return tensors | {
        "loss": squared_error,
        "optimizers": [torch.optim.SGD(model.parameters(), 0.1)],
    }


def scratch_bytes(folder):
    dump = run(MLOWER, "dump", folder / "net.json", "--entry", "train").stdout
    return int(re.search(r"scratch cpu bytes=(\d+)", dump)[1])


def test_checkpoints_are_carried_over(tmp_path):
    model = Stack(checkpoint, 2)
    doc = described(model, tmp_path, **training(model))
    assert doc["modules"]["Stack"]["forward"][:2] == [
        "for each in self.blocks:",
        "    x = torch.utils.checkpoint.checkpoint(each, x, use_reentrant=False)",
    ]
    model = Stack(by_closure, 4)
    described(model, tmp_path, **training(model))
    lean = scratch_bytes(tmp_path)
    model.call = lambda block, x, **settings: block(x)
    described(model, tmp_path, **training(model))
    assert lean < 0.8 * scratch_bytes(tmp_path)

    with pytest.raises(mlower.Error, match=r"error\[limit\]: training needs at least"):
        mlower.load(tmp_path / "net.json", memory="1K")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.first = Stack(by_closure, 2), Block()
        self.chain = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())

    def pair(self, x, gain):
        h = checkpoint(self.first, x, use_reentrant=False)
        return h * gain, self.inner(h)

    def forward(self, x):
        a, b = checkpoint(self.pair, x, gain=2, use_reentrant=False)
        if self.training:
            a = checkpoint(functools.partial(self.first, gain=0.1), a, use_reentrant=True)
        return checkpoint_sequential(self.chain, 2, a + b, use_reentrant=False)


def test_every_kind_follows_pytorch(tmp_path):
    follows_pytorch(Mixed, tmp_path)
    assert (
        "recomputed"
        in json.loads((tmp_path / "net.json").read_text())["modules"]["Mixed"]["methods"]
    )


def test_statistics_that_pytorch_moves_twice_are_refused(tmp_path):
    model = Stack(checkpoint, 1)
    model.blocks[0] = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
    with pytest.raises(mlower.ExportError, match="changes it twice in a step"):
        mlower.export(model, tmp_path / "net.json", **training(model))
