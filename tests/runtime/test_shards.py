"""Data in several files, and tensors whose rows do not pair up."""

import json

import numpy as np
import pytest
import torch
from binaries import assert_equal, description, lines, loaded, refused, saved
from support import build, run


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    """Its loss is the sum of the batch's `x`, times `scale`, while `x` and `y` stay together."""
    inputs = {"x": {"shape": [4, "width"]}, "scale": {"shape": [1]}}
    doc = description(
        inputs,
        ["return x.sum(1) * scale + 0 * self.w"],
        {"parameters": {"w": "torch.zeros(1)"}},
        consts={"width": 1},
        sizes={"width": [2]},
        targets={"y": {"shape": [4]}},
        loss="output.sum() + 1e5 * (x[:, 0] - y).abs().sum()",
        optimizers=[{"type": "SGD", "lr": 0.0}],
    )
    return build(doc, tmp_path_factory.mktemp("tally"))


def flags(folder, *shards):
    files = [saved(shard, folder, f"part{i}") for i, shard in enumerate(shards)]
    weights = saved({"w": torch.zeros(1)}, folder, "w")
    return [*(f"--data={file}" for file in files), "--weights", weights]


def bits(*counts, scales=None):
    """Each row is a bit, so a loss shows the rows of its batch."""
    parts = (2.0 ** torch.arange(sum(counts))).split(counts)
    shards = [{"x": part[:, None], "y": part} for part in parts]
    for shard, scale in zip(shards, scales or [1], strict=False):
        shard["scale"] = torch.tensor([scale])
    return shards


def losses(binary, folder, shards, *options):
    run(binary, "train", *flags(folder, *shards), "--log", folder / "log", *options)
    found = [int(line["loss"]) for line in lines(folder / "log")]
    (folder / "log").unlink()
    return found


def inferred(binary, folder, shards):
    run(binary, "infer", *flags(folder, *shards), "--out", folder / "out")
    return loaded(folder / "out")["output"]


@pytest.mark.numeric
@pytest.mark.parametrize("counts", [(4, 4, 4), (5, 0, 1, 6), (1,) * 12], ids=str)
def test_rows_follow_each_other(tally, counts, tmp_path):
    shards = bits(*counts)
    shards[-1] = {name: value.double() for name, value in shards[-1].items()}
    assert losses(tally, tmp_path, shards, "--epochs", 2) == [0xF, 0xF0, 0xF00] * 2
    assert_equal(inferred(tally, tmp_path, shards), 2.0 ** torch.arange(12))


def test_tensors_may_be_sharded_differently(tally, tmp_path):
    shards = bits(3, 5)
    shards.append({"y": torch.cat([shard.pop("y") for shard in shards])})
    assert losses(tally, tmp_path, shards) == [0xF, 0xF0]


def test_shuffling_mixes_all_and_resumes(tally, tmp_path):
    shards, checkpoint = bits(7, 4, 5, scales=[1, 1, 1]), tmp_path / "c"
    whole = losses(tally, tmp_path, shards, "--shuffle", "--epochs", 3)
    assert [sum(whole[i : i + 4]) for i in (0, 4, 8)] == [0xFFFF] * 3
    assert any(batch & 0x7F and batch >> 11 for batch in whole)
    losses(tally, tmp_path, shards, "--shuffle", "--steps", 5, "--checkpoint", checkpoint)
    assert losses(tally, tmp_path, shards, "--steps", 12, "--resume", checkpoint) == whole[5:]


@pytest.mark.numeric
def test_a_batch_stays_with_its_constant(tally, tmp_path):
    shards = bits(9, 8, scales=[1, -1])
    assert losses(tally, tmp_path, shards) == [0xF, 0xF0, -(0xF << 9), -(0xF << 13)]
    seen = np.array(losses(tally, tmp_path, shards, "--shuffle", "--epochs", 12)).reshape(12, 4)
    assert all(0 < loss < 1 << 9 or -loss % (1 << 9) == 0 for loss in seen.flat)
    assert [-epoch[epoch < 0].sum() for epoch in seen] == [0xFF << 9] * 12
    assert len({tuple(epoch < 0) for epoch in seen}) > 1, "the shards never take turns"


@pytest.mark.numeric
def test_shards_of_other_sizes(tally, tmp_path):
    shards = bits(8, 4)
    shards[1]["x"] = shards[1]["x"].expand(-1, 2)
    expected = 2.0 ** torch.arange(12) * torch.tensor([1] * 8 + [2] * 4)
    assert_equal(inferred(tally, tmp_path, shards), expected)
    report = json.loads(run(tally, "eval", *flags(tmp_path, *shards), "--json").stdout)
    assert report["loss"] == pytest.approx(expected.sum().item() / 3)


def test_a_fault_names_its_shard_and_its_row_there(tally, tmp_path):
    shards = bits(5, 3)
    shards[1]["x"] = torch.tensor([[1.0], [torch.nan], [1.0]])
    refused(["part1.safetensors: `x` has nan in row 1"], tally, "train", *flags(tmp_path, *shards))


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([(9, 8)], ["`x` has 9 rows", "`y` has 8 rows"]),
        ([(12, 4)], ["`x` has 12 rows", "`y` has 4 rows", "an input or a buffer"]),
        ([(4, 12)], ["`x` has 4 rows", "`y` has 12 rows"]),
        ([(5, 6), (7, 6)], ["part0.safetensors: `x` has 5 rows", "`y` has 6 rows"]),
    ],
)
def test_rows_that_do_not_pair_up(tally, rows, words, tmp_path):
    shards = [{"x": torch.ones(x, 1), "y": torch.ones(y)} for x, y in rows]
    shards[0]["scale"] = torch.ones(1)
    refused(words, tally, "train", *flags(tmp_path, *shards))


def test_a_shard_with_other_names_is_not_left_out_in_silence(tally, tmp_path):
    said = run(tally, "train", *flags(tmp_path, *bits(8), {"X": torch.ones(4, 1)})).stderr
    assert "part1.safetensors, which has no input" in said


def test_each_stream_of_tokens_is_cut_by_itself(tmp_path):
    inputs = {"x": {"shape": [2, 3], "dtype": "int64"}, "y": {"shape": [6], "dtype": "int64"}}
    binary, data = build(description(inputs, ["return y.view(2, 3) * 1000 + x"]), tmp_path), []
    for name, stream in {"b": np.arange(11), "a": np.arange(100, 111)}.items():
        stream.astype("<u2").tofile(file := tmp_path / name)
        data += [f"--data=x={file}:uint16", f"--data=y={file}:uint16+1"]
    run(binary, "infer", *data, "--out", tmp_path / "out")
    x = torch.cat([torch.arange(9), torch.arange(100, 109)]).view(6, 3)
    assert_equal(loaded(tmp_path / "out")["output"], (x + 1) * 1000 + x)
