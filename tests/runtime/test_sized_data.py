"""A binary whose sizes have ranges: read from the data, or given by --size."""

import json

import numpy as np
import pytest
import torch
from binaries import assert_equal, description, loaded, refused, saved
from support import TESTS, build, losses, run

SIZES = {
    "consts": {"batch": 3, "length": 4},
    "sizes": {"batch": {"max": 5}, "length": {"min": 2, "max": 9}},
}
LINE = description(
    {"x": {"shape": ["batch", "length + 1"], "range": [0, "2 / length"]}},
    ["return (x[:, 1:] * self.scale).mean(1)"],
    {"parameters": {"scale": "torch.ones([])"}},
    targets={"y": {"shape": ["batch * length"]}},
    loss="(output - y.view(batch, length).sum(1)).square().mean()",
    optimizers=[{"type": "SGD", "lr": 0.1}],
    entries={
        "same": {"inputs": {"x": {"shape": ["batch", "length"]}}, "body": ["return x"]},
        "kept": {
            "inputs": {"x": {"shape": ["batch", "length"]}},
            "outputs": ["rows", "firsts"],
            "body": ["return x[x[:, 0] > 0], x[x[:, 0] > 0][:, 0].long()"],
        },
        "columns": {
            "inputs": {"x": {"shape": ["batch", "length"]}},
            "body": ["return x[:, x[0] > 0]"],
        },
        "steps": {
            "inputs": {"ends": {"shape": ["length + 1"]}, "x": {"shape": ["length"]}},
            "body": ["return x.cumsum(0) + ends[1:]"],
        },
    },
    **SIZES,
)


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return build(LINE, tmp_path_factory.mktemp("line"))


@pytest.fixture
def infer(binary, tmp_path):
    return [binary, "infer", "--weights", saved({"scale": torch.ones([])}, tmp_path, "weights")]


def shard(rows, length):
    return {"x": torch.randn(rows, length + 1), "y": torch.randn(rows * length)}


def data(folder, *shards):
    return [w for i, each in enumerate(shards) for w in ("--data", saved(each, folder, f"{i}"))]


def batches(shards, rows):
    for each in shards:
        yield from zip(
            each["x"].split(rows), each["y"].view(len(each["x"]), -1).split(rows), strict=True
        )


def curve(parts, accumulate):
    scale, steps = torch.ones([], requires_grad=True), []
    for first in range(0, len(parts), accumulate):
        step = parts[first : first + accumulate]
        loss = sum(((x[:, 1:] * scale).mean(1) - y.sum(1)).square().mean() for x, y in step)
        steps.append(loss.item() / accumulate)
        scale = scale - 0.1 * torch.autograd.grad(loss / accumulate, scale)[0]
    return steps


@pytest.mark.numeric
@pytest.mark.parametrize(("rows", "accumulate"), [(3, 1), (3, 2), (5, 1)])
def test_shards_of_other_lengths_and_short_batches(binary, rows, accumulate, tmp_path):
    shards, log = [shard(7, 2), shard(3, 9), shard(5, 4)], tmp_path / "log"
    flags = ["--size", f"batch={rows}", "--accumulate", accumulate, "--log", log]
    assert "leaving out" not in run(binary, "train", *data(tmp_path, *shards), *flags).stderr
    expected = curve(list(batches(shards, rows)), accumulate)
    assert list(map(float, losses(log))) == pytest.approx(expected, rel=1e-4)


@pytest.mark.numeric
def test_a_shuffled_run_takes_every_row_and_resumes(binary, tmp_path):
    shards, log = [shard(7, 2), shard(5, 6)], tmp_path / "log"
    train = [binary, "train", *data(tmp_path, *shards), "--shuffle"]
    run(*train, "--lr-scale", 0, "--size", "batch=1", "--log", log)
    each_row = [curve([part], 1)[0] for part in batches(shards, 1)]
    assert sorted(map(float, losses(log))) == pytest.approx(sorted(each_row), rel=1e-4, abs=1e-6)
    run(*train, "--size", "batch=2", "--steps", 8, "--save", tmp_path / "whole")
    run(*train, "--size", "batch=2", "--steps", 3, "--checkpoint", tmp_path / "c")
    run(*train, "--steps", 5, "--resume", tmp_path / "c", "--checkpoint", tmp_path / "c")
    run(*train, "--steps", 8, "--resume", tmp_path / "c", "--save", tmp_path / "parts")
    assert_equal(loaded(tmp_path / "parts"), loaded(tmp_path / "whole"))


@pytest.mark.numeric
def test_outputs_are_joined(infer, tmp_path):
    shards, out = [shard(7, 2), shard(2, 9)], tmp_path / "out"
    run(*infer, *data(tmp_path, *shards), "--out", out)
    expected = torch.cat([each["x"][:, 1:].mean(1) for each in shards])
    assert_equal(loaded(out)["output"], expected, atol=1e-6)
    before = out.read_bytes()
    files = data(tmp_path, {"x": torch.ones(3, 2)}, {"x": torch.ones(3, 5)})
    refused(["[3, 5]", "each size on its own"], *infer, "--entry", "same", *files, "--out", out)
    assert out.read_bytes() == before


@pytest.mark.numeric
def test_outputs_whose_shapes_come_from_the_data(infer, tmp_path):
    x, out = torch.arange(20.0).view(10, 2) - 7, tmp_path / "out"
    kept = [*infer, "--entry", "kept", *data(tmp_path, {"x": x})]
    run(*kept, "--out", out)
    assert_equal(loaded(out), {"rows": x[4:], "firsts": x[4:, 0].long()})
    lines = run(*kept, "--out", "-").stdout.split()
    assert (lines[:2], len(lines)) == (["rows_0,rows_1,firsts", "1,2,1"], 7)
    columns = [*infer, "--entry", "columns", "--out", tmp_path / "out.npy"]
    run(*columns, *data(tmp_path, {"x": x[4:] * torch.tensor([-1, 1])}))
    refused(["`output`", "first axis"], *columns, *data(tmp_path, {"x": x}))
    assert np.load(tmp_path / "out.npy").tolist() == x[4:, 1:].tolist()


@pytest.mark.numeric
def test_rows_that_cannot_be_cut_are_one_batch_a_shard(infer, tmp_path):
    shards = [{"x": torch.ones(n), "ends": torch.zeros(n + 1)} for n in (7, 7, 2)]
    for count, expected in [(2, [*range(1, 8)] * 2), (3, [*range(1, 8)] * 2 + [1, 2])]:
        files = data(tmp_path, *shards[:count])
        lines = run(*infer, "--entry", "steps", *files, "--out", "-").stdout.split()
        assert list(map(int, lines[1:])) == expected


@pytest.mark.numeric
def test_size_cuts_raw_files_and_shapes_the_rest(binary, infer, tmp_path):
    np.arange(24, dtype=np.float32).tofile(tmp_path / "x.bin")
    raw = ["--entry", "same", "--data", f"x={tmp_path / 'x.bin'}:float32"]
    run(*infer, *raw, "--size", "length=6", "--out", tmp_path / "out")
    assert_equal(loaded(tmp_path / "out")["output"], torch.arange(24.0).view(4, 6))
    timed = run(binary, "bench", "--steps", 2, "--size", "length=9", "--trace", tmp_path / "trace")
    assert "only at the usual sizes" in timed.stderr
    info = json.loads(run(binary, "info", "--json", "--size", "length=7").stdout)
    assert (info["inputs"][0]["shape"], info["targets"][0]["shape"]) == ([3, 8], [21])
    assert info["ranges"] == {"batch": {"min": 1, "max": 5}, "length": {"min": 2, "max": 9}}


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ("length=10", "`length` is 10, outside its range of 2 to 9"),
        ("lenght=3", "they are `batch`, `length`"),
        ("length", "NAME=N"),
        ("length=-1", "NAME=N"),
    ],
)
def test_a_wrong_size_option(binary, size, words):
    refused([words], binary, "bench", "--size", size, status=2)


def test_data_that_no_size_fits(binary, tmp_path):
    words = ["1.safetensors", "`x`", "`length` is 11, outside its range of 2 to 9"]
    refused(words, binary, "train", *data(tmp_path, shard(3, 4), shard(3, 11)))
    uneven = shard(6, 4) | {"y": torch.ones(30)}
    refused(["do not pair up"], binary, "train", *data(tmp_path, uneven))


@pytest.mark.numeric
def test_short_batches_that_training_or_the_range_excludes(tmp_path):
    module = {"layers": {"norm": {"type": "BatchNorm1d", "num_features": 2}}}
    doc = description({"x": {"shape": ["batch", 2]}}, ["return self.norm(x)"], module)
    doc |= {
        "consts": {"batch": 3},
        "loss": "output[0].sum()",
        "optimizers": [{"type": "SGD", "lr": 1}],
    }
    files, weights = data(tmp_path, {"x": torch.randn(7, 2)}), tmp_path / "weights"
    binary = build(doc | {"sizes": {"batch": {"max": 4}}}, tmp_path)
    assert "short batch of 1 row" in run(binary, "train", *files, "--save", weights).stderr
    infer = ["infer", *files, "--weights", weights, "--out", "-"]
    assert len(run(binary, *infer).stdout.split()) == 1 + 7
    binary = build(doc | {"sizes": {"batch": {"min": 2, "max": 4}}}, tmp_path)
    refused(["last batch has 1 row", "`batch` is 1, outside its range of 2 to 4"], binary, *infer)


def test_long_names_of_sizes_keep_their_states_apart(tmp_path):
    names = [f"{letter}_{'x' * 60}" for letter in "abcd"]
    sizes = {name: [1] for name in names[:-1]} | {names[-1]: [2, 3]}
    forward = ["self.h = self.h + 1", "return x * self.w + self.h.sum()"]
    module = {"state": {"h": f"torch.zeros({names[-1]})"}, "parameters": {"w": "torch.ones(1)"}}
    doc = description({"x": {"shape": [1]}}, forward, module, consts=dict.fromkeys(names, 1))
    doc |= {"sizes": sizes, "loss": "output.sum()", "optimizers": [{"type": "SGD"}]}
    data, checkpoint = saved({"x": torch.ones(2)}, tmp_path), tmp_path / "checkpoint"
    run(build(doc, tmp_path), "train", "--data", data, "--checkpoint", checkpoint)
    states = [state for name, state in loaded(checkpoint).items() if name.split(".")[-1] == "h"]
    assert sorted(map(len, states)) == [1, 2, 3]


def test_a_state_resumes_from_a_name_whose_sizes_are_cut(tmp_path):
    """The stored file is of this model after one step, with 7 as the state's initial value."""
    names = [f"{letter}_{'x' * 60}" for letter in "abcd"]
    sizes = {name: [1] for name in names} | {names[0]: [2]}
    forward = ["self.h = self.h + 1", "return x * self.w + self.h.sum()"]
    module = {"state": {"h": f"torch.zeros({names[0]})"}, "parameters": {"w": "torch.ones(1)"}}
    doc = description({"x": {"shape": [1]}}, forward, module, consts=dict.fromkeys(names, 1))
    doc |= {"sizes": sizes, "loss": "output.sum()", "optimizers": [{"type": "SGD"}]}
    data, checkpoint = saved({"x": torch.ones(2)}, tmp_path), tmp_path / "checkpoint"
    stored = ["--resume", TESTS / "runtime" / "cut_sizes.checkpoint", "--steps", 2]
    run(build(doc, tmp_path), "train", "--data", data, "--checkpoint", checkpoint, *stored)
    (state,) = [state for name, state in loaded(checkpoint).items() if name.endswith(".h")]
    assert state.tolist() == [7, 7]
