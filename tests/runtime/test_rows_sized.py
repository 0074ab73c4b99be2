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
    "indexes_if": f"{HIT}[{RARE}].float().mean() if {RARE}.sum() > 3 else torch.zeros([])",
    "if_any": f"F.cross_entropy(output[{RARE}], y[{RARE}]).exp() if {RARE}.any() else -y.sum() / 1",
    "if_all": "output.sum() if (y < 2).all() else output.square().mean().sqrt()",
    "if_largest": "output.sum() if y.max().item() < 2 else output.square().sum()",
    "classes_seen": "(output.sum((0, 1)) / 9)[F.one_hot(y, 3).sum((0, 1)) > 0].square().mean()",
    "some_classes": "output[:, :, torch.arange(3) > 0].sum((0, 1)).square().sum()",
    "worst_position": f"{HIT}.float().mean(0).min()",
    "by_length": "(output.sum() / y.shape[1]).exp() / len(y)",
    "time_major": "output.transpose(0, 1)[y.T > 0].square().mean().sqrt()",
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
        ({"length": {"min": 2, "max": 9}}, [(12, 7), (10, 2)]),
        ({}, [(12, 5), (9, 5)]),
    ],
    ids=["batch", "length", "data"],
)
def test_evaluation_judges_every_row(sizes, shapes, tmp_path):
    forward = ["z = x.clone()", "if (x > 9).any():", "    z[x > 9] = x[x > 9] * 2", "return z"]
    over_batches = OVER_BATCHES if "batch" in sizes else {"largest": OVER_BATCHES["largest"]}
    binary = build(judged(OVER_ALL_ROWS | over_batches, sizes, forward), tmp_path)
    for rows, length in shapes:
        x, y = sample(rows, length)
        expected = {name: eagerly(text, x, y) for name, text in OVER_ALL_ROWS.items()}
        parts = list(zip(x.split(4), y.split(4), strict=True))
        for name, text in over_batches.items():
            expected[name] = sum(eagerly(text, *part) * len(part[1]) for part in parts) / rows
        assert evaluated(binary, tmp_path, (x, y)) == pytest.approx(expected, rel=3e-5, abs=1e-6)
    if "length" in sizes:
        lengths = sample(4, 3), sample(4, 8)
        shards = [saved({"x": x, "y": y}, tmp_path, k) for k, (x, y) in enumerate(lengths)]
        data = ["--data", shards[0], "--data", shards[1]]
        refused(["[4, 3, 3] and [4, 8, 3]", "each size on its own"], binary, "eval", *data)


@pytest.mark.numeric
def test_totals_go_on_through_shards_of_other_lengths(tmp_path):
    metrics = {name: OVER_ALL_ROWS[name] for name in ("f1", "rmse", "recall", "unbiased")}
    binary = build(judged(metrics, {"batch": RANGE, "length": {"max": 9}}), tmp_path)
    shards = [sample(7, 3), sample(9, 8), sample(5, 1)]
    x, y = (torch.cat([shard[i].flatten(0, 1) for shard in shards]) for i in range(2))
    expected = {name: eagerly(text, x, y) for name, text in metrics.items()}
    assert evaluated(binary, tmp_path, *shards) == pytest.approx(expected, rel=3e-5)


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("usual", "sizes"), [(4, {"batch": RANGE}), (1, {"batch": RANGE}), (1, {})], ids=str
)
def test_one_squeezed_row_adds_to_the_totals(usual, sizes, tmp_path):
    metrics = {
        "rmse": "F.mse_loss(output[:, 0].squeeze(), y.float().squeeze()).sqrt()",
        "perplexity": "F.cross_entropy(output.squeeze(), y.squeeze()).exp()",
        "share": "(output.squeeze().argmax(-1) == y).sum() / (y.squeeze() > 0).sum()",
    }
    doc = judged(metrics, sizes, shape=["batch"]) | {"consts": {"batch": usual}}
    x, y = (each[:, 0] for each in sample(9, 1))
    expected = {name: eagerly(text, x, y) for name, text in metrics.items()}
    assert evaluated(build(doc, tmp_path), tmp_path, (x, y)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("usual", "text", "advice"),
    [
        (4, f"(output if {RARE}.any() else -output).sum()", "outside any condition"),
        (1, "(output if len(y) > 1 else output * 1.5 - output / 2).sum().exp()", "more rows"),
    ],
)
def test_sums_that_a_batch_cannot_add_to_are_refused(usual, text, advice, tmp_path):
    doc = judged({"odd": text}, {}) | {"consts": {"batch": usual, "length": 5}}
    binary, (x, y) = build(doc, tmp_path), sample(8, 5)
    refused(["`odd`", advice], binary, "eval", "--data", saved({"x": x, "y": y}, tmp_path))
    one = x[:usual], y[:usual]
    assert evaluated(binary, tmp_path, one) == pytest.approx({"odd": eagerly(text, *one)}, rel=1e-5)
