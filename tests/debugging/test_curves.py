"""Watched values, rates and the gradient's norm, in the log and for TensorBoard; and the trace."""

import json

import pytest
import torch
from binaries import description, lines, refused, saved
from support import build, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.numeric

GROUPS = [{"params": ["w"], "lr": "0.5 / (1 + step)"}, {"params": ["b", "c"]}]
MODEL = description(
    {"x": {"shape": [2]}},
    [
        "h = x * self.w + self.b",
        "if x[0] > 2:",
        "    rare = x * 2",
        "    h = h + rare * self.c",
        "return h",
    ],
    {"parameters": {"w": "torch.ones(2)", "b": "torch.zeros(1)", "c": "torch.ones(1)"}},
    loss="output.sum()",
    optimizers=[{"type": "SGD", "lr": 0.25, "groups": GROUPS}],
    clip_grad_norm=0.1,
)
X = torch.tensor([1.0, -2.0, 3.0, 4.0])


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    flags = ["--watch=forward.rare", "--watch=x", "--watch=[wc].grad"]
    return build(MODEL, tmp_path_factory.mktemp("curves"), flags=flags)


@pytest.fixture
def train(binary, tmp_path):
    return [binary, "train", "--data", saved({"x": X}, tmp_path), "--log", tmp_path / "log"]


def statistics(x, **others):
    found = {key: getattr(x, key)().item() for key in ("min", "max", "mean", "norm")}
    return pytest.approx(found | others)


def test_a_step(train, tmp_path):
    run(*train, "--lr-scale", 2)
    first, second = lines(tmp_path / "log")
    assert (first["lr"], second["lr"]) == ([1, 0.5], [0.5, 0.5])
    assert first["grad_norm"] == pytest.approx(3)
    assert first["watch"] == {"x": statistics(X[:2]), "w.grad": statistics(X[:2])}
    assert second["watch"]["forward.rare"] == statistics(X[2:] * 2)


def test_a_step_of_several_batches(train, tmp_path):
    run(*train, "--accumulate", 2)
    (line,) = lines(tmp_path / "log")
    assert line["grad_norm"] == pytest.approx((9 + 7**2) ** 0.5)
    assert line["watch"] == {
        "x": statistics(X, norm=15**0.5),
        "forward.rare": statistics(X[2:] * 2),
        "w.grad": statistics(X.view(2, 2).mean(0)),
        "c.grad": statistics(torch.tensor(7.0)),
    }


def test_a_gradient_that_no_batch_gave_is_left_out(train, tmp_path):
    train[3] = saved({"x": X - 9}, tmp_path, "low")
    run(*train, "--accumulate", 2)
    assert set(lines(tmp_path / "log")[0]["watch"]) == {"x", "w.grad"}


def test_tensorboard_follows_a_resumed_run(train, tmp_path):
    board, checkpoint = tmp_path / "runs" / "first", tmp_path / "checkpoint"
    train += ["--tensorboard", board, "--validate", train[3], "--every", 1]
    run(*train, "--steps", 2, "--checkpoint", checkpoint)
    run(*train, "--steps", 5, "--resume", checkpoint, "--lr-scale", 3)
    run(*train, "--steps", 4, "--resume", checkpoint)
    events, log = EventAccumulator(str(board)).Reload(), lines(tmp_path / "log")
    for tag, number in {
        "train/loss": lambda line: line["loss"],
        "train/lr": lambda line: line["lr"][0],
        "train/lr/1": lambda line: line["lr"][1],
        "train/grad_norm": lambda line: line["grad_norm"],
        "validation/loss": lambda line: line["validation"]["loss"],
        "watch/w.grad/norm": lambda line: line["watch"]["w.grad"]["norm"],
    }.items():
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3, 4]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([*map(number, log)])
    refused(["cannot write in", checkpoint], *train[:4], "--tensorboard", checkpoint)


def test_a_trace(binary, tmp_path):
    run(binary, "bench", "--steps", 2, "--trace", tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    launches = [event for event in events if "cat" in event]
    assert {event["cat"] for event in launches} >= {"forward", "update"}
    ends = [event["ts"] + event["dur"] for event in launches]
    assert [event["ts"] for event in launches] == pytest.approx([0, *ends[:-1]])
