"""A last short batch, and metrics over all rows, against PyTorch on the same rows."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from binaries import assert_equal, description, loaded, refused, saved
from reference import Reference
from support import MLOWER, MODELS, build, run, write

OVER_ALL_ROWS = {
    "f1": "2 * ((output[:, 0] > 1) & (y == 0)).sum() / ((output[:, 0] > 1).sum() + (y == 0).sum())",
    "rmse": "F.mse_loss(output[:, 1], y.float()).sqrt()",
    "perplexity": "F.cross_entropy(output, y, ignore_index=2).exp()",
    "accuracy": "(output.argmax(1) == y).sum() / len(y)",
    "hits": "(output.argmax(1) == y).sum()",
    "picked": "output[torch.arange(len(y)), y].sum() * (1 / len(y))",
    "largest_class": "F.one_hot(y, 3).sum(0).max() / y.numel()",
    "by_class": "torch.zeros(3).index_add(0, y, output[:, 0]).square().mean()",
    "unbiased": "output.T.flatten().square().sum() / (output.numel() - 1)",
}
OVER_BATCHES = {"variance": "output.var()", "largest": "output.max()"}
LOSS = "F.cross_entropy(output, y, weight=torch.tensor([1.0, 2, 3]))"


def judged(batch, metrics, **keys):
    doc = description({"x": {"shape": [batch, 3]}}, ["return x * 1"], loss=LOSS, metrics=metrics)
    return doc | {"targets": {"y": {"shape": [batch], "dtype": "int64"}}} | keys


def eagerly(text, x, y):
    return eval(text, {"torch": torch, "F": F, "output": x, "y": y}).item()


@pytest.mark.numeric
@pytest.mark.parametrize(("batch", "consts"), [("n", {"n": 8}), (8, {}), ("n", {"n": 1})])
def test_evaluation_judges_every_row(batch, consts, tmp_path):
    metrics = OVER_ALL_ROWS | OVER_BATCHES | {"gram": "(output.T @ output).trace().sqrt()"}
    size = consts.get("n", batch)
    if size == 1:
        del metrics["gram"]
    binary = build(judged(batch, metrics, consts=consts), tmp_path)
    torch.manual_seed(0)
    for rows in (43, 16, 3):
        x, y = torch.randn(rows, 3), torch.arange(rows) * 7 % 3
        data = saved({"x": x, "y": y}, tmp_path)
        expected = {name: eagerly(text, x, y) for name, text in metrics.items()}
        parts = list(zip(x.split(size), y.split(size), strict=True))
        for name, text in (OVER_BATCHES | {"loss": LOSS}).items():
            expected[name] = sum(eagerly(text, *part) * len(part[1]) for part in parts) / rows
        done = run(binary, "eval", "--data", data, "--json")
        assert json.loads(done.stdout) == pytest.approx(expected, rel=2e-5, abs=1e-6)
        noted = re.findall(r"`(\w+)` is a mean of batches", done.stderr)
        assert noted == (sorted(OVER_BATCHES) if rows > size else [])


@pytest.mark.numeric
def test_totals_go_on_at_another_size(tmp_path):
    """No padded batch could give `first`, so the last rows are taken one by one."""
    metrics = {"rmse": OVER_ALL_ROWS["rmse"], "first": "output[0, 0]"}
    doc = judged("batch", metrics, consts={"batch": 4})
    x, y = torch.randn(6, 3), torch.arange(6) % 3
    evaluate = ["eval", "--data", saved({"x": x, "y": y}, tmp_path), "--json"]
    refused(["2 of 4 rows", "`sizes`"], build(doc, tmp_path), *evaluate)
    report = json.loads(run(build(doc | {"sizes": {"batch": [1]}}, tmp_path), *evaluate).stdout)
    assert report["rmse"] == pytest.approx(eagerly(metrics["rmse"], x, y), rel=1e-5)
    assert report["first"] == pytest.approx((4 * x[0, 0] + x[4, 0] + x[5, 0]).item() / 6, abs=1e-6)


@pytest.mark.numeric
def test_state_goes_on_into_a_short_batch(tmp_path):
    forward = ["y = x + self.total", "self.total = self.total + x.sum()", "return y"]
    doc = description({"x": {"shape": ["batch"]}}, forward, {"state": {"total": "torch.zeros(1)"}})
    doc |= {"consts": {"batch": 4}, "sizes": {"batch": [1]}}
    infer = ["infer", "--data", saved({"x": torch.ones(5)}, tmp_path), "--out", tmp_path / "out"]
    run(build(doc, tmp_path), *infer)
    assert_equal(loaded(tmp_path / "out")["output"], torch.tensor([1.0, 1, 1, 1, 5]))
    forward[0] += " + x.flip(0)"
    refused(["`total` would start over"], build(doc, tmp_path), *infer)


SEPARATE = [
    "x.transpose(0, 1).reshape(-1, 4).softmax(1).view(6, -1, 4).transpose(0, 1)",
    "F.pad(x, (1, 1, 2, 0))[:, 1::2].flip(2)",
    "torch.cat([torch.ones(1, 1, 4).expand(len(x), -1, -1), x], 1).cumsum(1)",
    "F.scaled_dot_product_attention(x, x, x, is_causal=True)",
    "x[torch.arange(len(x)), x[:, :, 0].argmax(1)]",
    "x[range(len(x)), -1].flatten()",
    "F.max_pool1d(F.conv1d(x, torch.ones(2, 6, 3), padding=1), 2)",
    "F.embedding_bag((x[:, 0] > 0).long(), torch.ones(2, 3))",
    "torch.ones(3, 6) @ x.sort(1).values",
    "torch.linalg.cholesky(x.mT @ x) @ torch.linalg.qr(x).R.inverse()",
]
MASKED = [
    "x - x.mean(0)",
    "x / len(x)",
    "x / x.abs().max()",
    "x[x > 0]",
    "x[x[:, 0, 0] > 0] * 2",
    "x.transpose(0, 1)[(x[:, :, 0] > 0).T]",
    "x + 1 if (x > 0).sum() > 30 else x - 1",
    "x[:, torch.arange(6) % 2 > 0]",
    "x - x[x > 0].mean()",
]
MIXED = [
    "x[x > -99].view(len(x), -1)",
    "x[: int((x[:, 0, 0] > 0).sum())]",
    "x if (x > 0).sum().item() > len(x) else -x",
    "x * len(x) ** 0.5",
    "x.flip(0)",
    "x.roll(1, 0)",
    "x.cumsum(0)",
    "x.softmax(0)",
    "x + x[0]",
    "x.flatten(1) @ x.flatten(1).T",
    "x.transpose(0, 1)",
    "x.transpose(0, 1).reshape(x.shape)",
    "x[(x[:, 0, 0] > 0).long()]",
    "x[torch.arange(len(x)).flip(0), 0]",
    "x + torch.arange(9.0)[len(x)]",
    "x + torch.linspace(0, 1, len(x))[:, None, None]",
    "torch.stack([row + i for i, row in enumerate(x)][::-1])",
    "x.sum()",
]


def with_entries(texts):
    inputs = {"x": {"shape": ["batch", 6, 4]}}
    entries = {f"e{i}": {"inputs": inputs, "body": [f"return {k}"]} for i, k in enumerate(texts)}
    return description(inputs, ["return x * 1"], consts={"batch": 4}, entries=entries)


def test_inference_is_padded_only_where_that_changes_nothing(tmp_path):
    texts = SEPARATE + MASKED + MIXED
    dump = run(MLOWER, "dump", write(with_entries(texts), tmp_path), "--after", "frontend").stdout
    padded = re.findall(r'entry infer "e(\d+)" padded_rows=4', dump)
    assert [texts[i] for i in sorted(map(int, padded))] == SEPARATE + MASKED


# The most rows, of 4, at which each decides otherwise.
DECIDING = {
    "x if len(x) > 1 else -x": 1,
    "x if x.numel() >= 60 else -x": 2,
    "x * min(len(x), 4)": 3,
    "x / max(len(x) - 1, 1)": 1,
    "x * (len(x) in (2, 9))": 2,
    "x * (len(x) // 4)": 3,
    "x * math.ceil(len(x) / 10 + 0.75)": 2,
    "x if len(x) - 2 else -x": 2,
    "x * (x.numel() % 6 == 0 and len(x) == batch and len(x) > 0)": 0,
    "x * (x.numel() // len(x)) * sum(i > 3 for i in range(9))": 0,
}


def test_a_batch_that_would_take_another_way_is_not_padded(tmp_path):
    model = write(with_entries(DECIDING), tmp_path)
    dump = run(MLOWER, "dump", model, "--after", "frontend").stdout
    found = re.findall(r'entry infer "e(\d+)" padded_rows=4(?: too_few_rows=(\d+))?', dump)
    assert {int(i): int(rows or 0) for i, rows in found} == dict(enumerate(DECIDING.values()))

    doc = description({"x": {"shape": [4]}}, ["return x if len(x) > 1 else -x"])
    infer = [build(doc, tmp_path), "infer", "--out", tmp_path / "out", "--data"]
    refused(["1 of 4 rows"], *infer, saved({"x": torch.ones(5)}, tmp_path))
    run(*infer, saved({"x": torch.ones(6)}, tmp_path))
    assert_equal(loaded(tmp_path / "out")["output"], torch.ones(6))


@pytest.mark.numeric
def test_inference_sees_no_padding(tmp_path):
    torch.manual_seed(0)
    binary, x, out = build(with_entries(MASKED), tmp_path), torch.randn(6, 6, 4), tmp_path / "out"
    x[-1, 0, 0] = 1
    for i, text in enumerate(MASKED):
        run(binary, "infer", "--entry", f"e{i}", "--data", saved({"x": x}, tmp_path), "--out", out)
        expected = torch.cat([eval(text, {"torch": torch, "x": part}) for part in x.split(4)])
        torch.testing.assert_close(loaded(out)["output"], expected, msg=text)


@pytest.mark.numeric
def test_a_model_with_masks_takes_a_short_batch(tmp_path):
    doc = json.loads((MODELS / "prompt_tuning.json").read_text())
    doc["consts"] |= {"depth": 0, "prompts": 2, "width": 4, "vocab": 9, "length": 3}
    reference, out = Reference(doc), tmp_path / "out"
    data = {name: each[:6] for name, each in reference.sample(2).items()}
    weights = saved(reference.state(), tmp_path, "weights")
    files = ["--data", saved(data, tmp_path), "--weights", weights]
    binary, logits = build(doc, tmp_path), reference.model.eval()(data["ids"]).detach()
    run(binary, "infer", *files, "--out", out)
    torch.testing.assert_close(loaded(out)["logits"], logits)
    loss = F.cross_entropy(logits.flatten(0, 1), data["labels"].flatten()).item()
    assert json.loads(run(binary, "eval", *files, "--json").stdout) == pytest.approx({"loss": loss})


@pytest.mark.parametrize(("text", "is_padded"), [("* 2", True), (".cumsum(0)", False)])
def test_a_model_that_takes_no_other_batch(text, is_padded, tmp_path):
    doc = description({"x": {"shape": [4, 6]}}, [f"return x.view(4, 2, 3) {text}"])
    dump = run(MLOWER, "dump", write(doc, tmp_path), "--after", "frontend").stdout
    assert ("padded_rows=4" in dump) == is_padded


@pytest.mark.numeric
@pytest.mark.parametrize("batch", ["batch", 4])
def test_metrics_cover_all_rows_though_forward_fixes_the_batch(batch, tmp_path):
    doc = judged(batch, OVER_ALL_ROWS, consts={"batch": 4})
    doc["modules"]["M"]["forward"] = ["return (x.view(12) * 1).view(4, 3)"]
    x, y = torch.randn(12, 3), torch.arange(12) % 3
    evaluate = [build(doc, tmp_path), "eval", "--json", "--data"]
    report = json.loads(run(*evaluate, saved({"x": x, "y": y}, tmp_path)).stdout)
    expected = {name: eagerly(text, x, y) for name, text in OVER_ALL_ROWS.items()}
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=2e-5, abs=1e-6)
    refused(["1 of 4 rows"], *evaluate, saved({"x": x[:9], "y": y[:9]}, tmp_path))
