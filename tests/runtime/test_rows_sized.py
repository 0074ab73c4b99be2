"""Metrics over all rows where sizes vary, or come from data, against PyTorch on the same rows."""

import json

import pytest
import torch
import torch.nn.functional as F
from binaries import description, refused, saved
from support import build, run

HIT, RARE = "(output.argmax(-1) == y)", "(y == 2)"
OVER_ALL_ROWS = {
    "f1": f"2 * ({HIT} & {RARE}).sum() / ((output.argmax(-1) == 2).sum() + {RARE}.sum())",
    "rmse": "F.mse_loss(output[..., 1], y.float()).sqrt()",
    "perplexity": "F.cross_entropy(output.flatten(0, 1), y.flatten(), ignore_index=2).exp()",
    "by_row": "output.mean((1, 2)).square().mean().sqrt()",
    "picked": "output[torch.arange(len(y)), 0, y[:, 0]].sum().exp() / len(y)",
    "unbiased": "output.square().sum() / (output.numel() - 1)",
    "recall": f"{HIT}[{RARE}].float().mean()",
    "masked": "F.cross_entropy(output[y > 0], y[y > 0]).exp()",
    "some_rows": "output[y[:, 0] > 0][:, -1].mean().exp()",
    "counted": f"len(y[{RARE}]) / ({HIT}.sum().item() + 1)",
    "guarded": f"({HIT} & {RARE}).sum() / {RARE}.sum() if {RARE}.sum() > 0 else torch.zeros([])",
}
OVER_BATCHES = {
    "largest": "output.max()",
    "centred": "output[output > output.mean()].sum()",
    "prefix": f"output[:, : {RARE}.sum().item() % 2 + 1].sum()",
}
RANGE = {"min": 1, "max": 8}


def judged(metrics, sizes, forward=("return x * 1",), shape=("batch", "length")):
    doc = description({"x": {"shape": [*shape, 3]}}, list(forward), metrics=metrics)
    doc |= {"consts": {"batch": 4, "length": 5}, "sizes": sizes}
    return doc | {"targets": {"y": {"shape": list(shape), "dtype": "int64"}}}


def eagerly(text, x, y):
    return float(eval(text, {"torch": torch, "F": F, "output": x, "y": y}))


def sample(rows, length):
    """The first batch has none of the rare class."""
    torch.manual_seed(rows)
    y = torch.randint(3, (rows, length))
    y[:4] %= 2
    return torch.randn(rows, length, 3), y


def evaluated(binary, folder, *shards, flags=()):
    files = [saved({"x": x, "y": y}, folder, f"{i}") for i, (x, y) in enumerate(shards)]
    data = [word for file in files for word in ("--data", file)]
    return json.loads(run(binary, "eval", *data, *flags, "--json").stdout)


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("sizes", "shapes"),
    [
        ({"batch": RANGE, "length": {"min": 2, "max": 9}}, [(13, 5), (10, 2), (7, 9)]),
        ({"length": {"min": 2, "max": 9}}, [(12, 7)]),
        ({}, [(12, 5)]),
    ],
    ids=["batch", "length", "data"],
)
def test_evaluation_judges_every_row(sizes, shapes, tmp_path):
    forward = ["z = x.clone()", "if (x > 9).any():", "    z[x > 9] = x[x > 9] * 2", "return z"]
    binary = build(judged(OVER_ALL_ROWS | OVER_BATCHES, sizes, forward), tmp_path)
    for rows, length in shapes:
        x, y = sample(rows, length)
        expected = {name: eagerly(text, x, y) for name, text in OVER_ALL_ROWS.items()}
        parts = list(zip(x.split(4), y.split(4), strict=True))
        for name, text in OVER_BATCHES.items():
            expected[name] = sum(eagerly(text, *part) * len(part[1]) for part in parts) / rows
        assert evaluated(binary, tmp_path, (x, y)) == pytest.approx(expected, rel=3e-5, abs=1e-6)
    if "batch" not in sizes:
        short = saved(dict(zip("xy", sample(6, 5), strict=True)), tmp_path)
        refused(["2 of 4 rows", "range"], binary, "eval", "--data", short)


@pytest.mark.numeric
def test_totals_go_on_through_shards_of_other_lengths(tmp_path):
    metrics = {name: OVER_ALL_ROWS[name] for name in ("f1", "rmse", "recall", "unbiased")}
    binary = build(judged(metrics, {"batch": RANGE, "length": {"max": 9}}), tmp_path)
    shards = [sample(7, 3), sample(9, 8), sample(5, 1)]
    x, y = (torch.cat([shard[i].flatten(0, 1) for shard in shards]) for i in range(2))
    expected = {name: eagerly(text, x, y) for name, text in metrics.items()}
    assert evaluated(binary, tmp_path, *shards) == pytest.approx(expected, rel=3e-5)


@pytest.mark.numeric
def test_a_batch_that_cannot_add_to_the_totals_is_refused(tmp_path):
    metrics = {"rmse": "F.mse_loss(output[:, 0].squeeze(), y.float().squeeze()).sqrt()"}
    binary = build(judged(metrics, {"batch": RANGE}, shape=["batch"]), tmp_path)
    x, y = (each[:, 0] for each in sample(9, 1))
    data = saved({"x": x, "y": y}, tmp_path)
    refused(["`rmse`", "[1, 3]", "--size"], binary, "eval", "--data", data)
    report = evaluated(binary, tmp_path, (x, y), flags=["--size", "batch=7"])
    assert report["rmse"] == pytest.approx(eagerly(metrics["rmse"], x, y), rel=1e-5)
