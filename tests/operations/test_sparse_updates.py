"""A step that looks up a few rows of a large table touches those alone, with PyTorch's results."""

import re

import mlower
import pytest
import torch
from binaries import assert_equal
from reference import Reference
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, Case, attempt, build, run, write

pytestmark = [pytest.mark.numeric, pytest.mark.filterwarnings("ignore:Sparse invariant checks")]

ROWS, WIDTH = 40_000, 8
SPARSE = {"type": "Embedding", "num_embeddings": ROWS, "embedding_dim": WIDTH, "sparse": True}
DENSE = SPARSE | {"sparse": False}


def model(layers, statements, optimizers, **document):
    """Its ids repeat, within a batch and between batches."""
    module = {"layers": layers, "inputs": ["ids"], "forward": ["ids = ids * 9999", *statements]}
    return {
        "mlower": 1,
        "modules": {"Tables": module},
        "model": {"type": "Tables"},
        "consts": {"batch": 6},
        "inputs": {"ids": {"shape": ["batch"], "dtype": "int64", "range": [0, 5]}},
        "loss": "output.square().mean()",
        "optimizers": optimizers,
        **document,
    }


SGD = {"type": "SGD", "lr": 0.1}
LOOKUPS = model(
    {"twice": SPARSE | {"padding_idx": 0}, "bag": SPARSE | {"type": "EmbeddingBag"}, "raw": DENSE},
    [
        "pairs = self.twice(ids) * self.twice(ids.flip(0))",
        "return pairs + self.bag(ids[None]) + self.raw.weight[-1 - ids]",
    ],
    [SGD | {"exclude": ["bag.*"]}, {"type": "Adagrad", "params": ["bag.*"], "lr_decay": 0.1}],
    sizes={"batch": {"max": 6}},
)
CLIPPED = model(
    {"a": DENSE, "b": DENSE}, ["return self.a(ids) * self.b(ids)"], [SGD], clip_grad_norm=0.5
)
# In each of these, rows that were not looked up change too.
NEAR_MISSES = model(
    dict.fromkeys(["momentum", "decay", "tied"], DENSE),
    ["return self.momentum(ids) + self.decay(ids) + self.tied(ids) * self.tied.weight[:, 0].std()"],
    [
        SGD | {"params": ["momentum.*"], "momentum": 0.9},
        {"type": "Adagrad", "params": ["decay.*"], "weight_decay": 0.1},
        SGD | {"params": ["tied.*"], "lr": 10},
    ],
)


@pytest.mark.parametrize(
    "doc", [LOOKUPS, CLIPPED, NEAR_MISSES], ids=["lookups", "clipped", "dense"]
)
def test_the_steps_are_pytorchs(doc, tmp_path):
    Case(doc, tmp_path).check_steps(steps=3)


@pytest.mark.parametrize("doc", [LOOKUPS, CLIPPED], ids=["lookups", "clipped"])
def test_no_launch_of_a_usual_step_moves_a_whole_table(doc, tmp_path):
    plan = run(MLOWER, "dump", write(doc, tmp_path), "--entry", "train", "--device", DEVICE).stdout
    unguarded = re.findall(r"bytes=(\d+)\b(?! if=)", plan)
    assert max(map(int, unguarded)) < ROWS


def test_a_bad_batch_changes_no_row(tmp_path):
    """The second batch has a logarithm of 0."""
    statements = ["return self.table(ids) * ids[:, None].log()"]
    binary = build(model({"table": SPARSE}, statements, [{"type": "Adagrad"}]), tmp_path)
    save_file({"ids": torch.tensor([1, 2, 2, 3, 1, 1, 1, 2, 0, 4, 4, 1])}, tmp_path / "data")
    states = []
    for steps in (1, 2):
        files = ["--data", tmp_path / "data", "--checkpoint", tmp_path / f"after{steps}"]
        assert bool(attempt(binary, "train", *files, "--steps", steps).returncode) == (steps == 2)
        states.append(load_file(files[-1]))
    tables = [name for name, tensor in states[0].items() if tensor.shape == (ROWS, WIDTH)]
    assert len(tables) == 2
    assert all(torch.equal(states[0][name], states[1][name]) for name in tables)


ADAGRAD = {"type": "Adagrad", "params": ["b.*"]}
TWO_TABLES = {"a": DENSE, "b": DENSE}
# In the second step, the loss is finite but the gradient's norm is NaN, or a rate is infinite.
NOT_FINITE = {
    "norm": model(
        TWO_TABLES,
        ["return self.a(ids) + (self.b(ids).square() * ids[0]).sqrt()"],
        [SGD | {"exclude": ["b.*"]}, ADAGRAD],
        clip_grad_norm=0.5,
    ),
    "rate": model(
        TWO_TABLES,
        ["return self.a(ids) + self.b(ids)"],
        [SGD | {"exclude": ["b.*"]}, ADAGRAD | {"lr": "0.1 + step * 1e308 * 1e308"}],
    ),
}


@pytest.mark.handle
@pytest.mark.parametrize("name", NOT_FINITE)
def test_a_factor_that_is_not_finite_spoils_every_row(name, tmp_path):
    reference = Reference(NOT_FINITE[name])
    net = mlower.load(write(NOT_FINITE[name], tmp_path), device=DEVICE)
    net.load_state_dict(reference.state())
    for ids in ([1, 2, 2, 3, 1, 4], [0, 1, 1, 2, 2, 3]):
        batch = {"ids": torch.tensor(ids)}
        if DEVICE == "cpu" or ids[0]:
            net.train_step(**batch)
            reference.train_step(batch)
        else:
            with pytest.raises(mlower.Error, match="the learning rate is not finite, or"):
                net.train_step(**batch)
        state = {k: torch.as_tensor(v) for k, v in net.state_dict().items()}
        assert_equal(state, reference.state(), rtol=1e-4, atol=1e-5)
    assert state["b.weight"][1].isnan().all() == (DEVICE == "cpu")
