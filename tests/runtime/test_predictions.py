"""Builds for inference alone, and the formats that `infer` writes."""

import csv
import io
import json
import re

import mlower
import numpy as np
import pytest
import torch
from binaries import assert_equal, description, loaded, network, refused, saved
from support import DEVICE, MLOWER, attempt, build, run, write

DOC = description(
    {"x": {"shape": [2, 2]}, "labels": {"shape": [2], "dtype": "int64"}},
    [
        "assert (labels >= 0).all()",
        "assert (x != 7).all(), 'seven'",
        "picked = F.cross_entropy(x, labels)",
        "first = x[:, 0]",
        "return picked, x / 4, first.double() / 3, first > 0, torch.complex(first, -x[:, 1]), labels",
    ],
    outputs=["loss", "scores", 'a"b', "flag", "z", "given"],
)
X = torch.tensor([[0.1, 1e-30], [-torch.inf, 16777215], [1 / 3, -0.0], [3e38, 1e-8], [2.5, -1]])


def kept(folder, names):
    return build(DOC, folder, flags=["--keep-outputs", names])


@pytest.mark.numeric
def test_csv_reads_back_exactly_and_needs_no_labels(tmp_path):
    binary = kept(tmp_path, 'z,scores,a"b,flag')
    command = [binary, "infer", "--data", saved({"x": X}, tmp_path), "--out"]
    run(*command, tmp_path / "out.CSV")
    text = (tmp_path / "out.CSV").read_bytes().decode()
    assert text.replace("\r\n", "\n") == run(*command, "-").stdout
    header, *rows = csv.reader(io.StringIO(text, newline=""), strict=True)
    assert header == ["scores_0", "scores_1", 'a"b', "flag", "z"]
    assert rows[4] == ["0.625", "-0.25", "0.83333333333333337", "1", "2.5+1j"]
    assert_equal(torch.tensor([[float(a), float(b)] for a, b, *_ in rows]), X / 4)
    assert [float(row[2]) for row in rows] == (X[:, 0].double() / 3).tolist()
    assert_equal(torch.tensor([complex(row[4]) for row in rows]), torch.complex(X[:, 0], -X[:, 1]))

    refused(["can hold one output", "--keep-outputs"], *command, tmp_path / "out.npy")
    refused([".pt files", ".safetensors"], *command, tmp_path / "out.pt", status=2)
    command[3] = saved({"x": torch.full([2, 2], 7)}, tmp_path)
    refused(["seven"], *command, tmp_path / "seven.csv")
    assert sorted(path.name for path in tmp_path.glob("[os]*")) == ["out.CSV"]


def test_npy_and_a_kept_output_that_needs_only_the_labels(tmp_path):
    labels = torch.tensor([2**62 + 1, 0, 5])
    data = saved({"labels": labels}, tmp_path)
    run(kept(tmp_path, "given"), "infer", "--data", data, "--out", tmp_path / "out.npy")
    assert_equal(torch.from_numpy(np.load(tmp_path / "out.npy")), labels)


def test_csv_needs_the_same_rows_of_each_output(tmp_path):
    data = saved({"x": torch.ones(4, 2), "labels": torch.ones(4)}, tmp_path)
    command = [kept(tmp_path, "loss,scores"), "infer", "--data", data, "--out"]
    assert refused(["`loss` and `scores`"], *command, "-").stdout == ""
    run(*command, tmp_path / "out")
    assert sorted(loaded(tmp_path / "out")) == ["loss", "scores"]


def test_csv_needs_a_name_for_each_column(tmp_path):
    names = ["a_2", "a_01", "a_0", "a", "a_1"]
    forward = ["return x[:, 0], x[:, 0], x, x, x[:, 1]"]
    binary = build(description({"x": {"shape": [2, 2]}}, forward, outputs=names), tmp_path)
    command = [binary, "infer", "--data", saved({"x": X}, tmp_path), "--out"]
    refused(["`a` and `a_1`"], *command, tmp_path / "out.csv")
    assert not list(tmp_path.glob("out*"))


@pytest.mark.handle
def test_kept_outputs_in_python(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with mlower.load(write(DOC, tmp_path), keep_outputs=["scores"], inference=True) as net:
        assert_equal(net(X[:2]), X[:2] / 4)


def test_an_unknown_output(tmp_path):
    refused(["`scores`"], MLOWER, "check", write(DOC, tmp_path), "--keep-outputs", "score")


@pytest.mark.numeric
def test_an_inference_build_has_nothing_of_training(tmp_path):
    whole, alone = build(network(), tmp_path, "a"), build(network(), tmp_path, "b", ["--inference"])
    dump = [MLOWER, "dump", tmp_path / "a.json", "--device", DEVICE]
    signs = re.compile(r"\b(train|eval|grad|exp_avg)\b")
    assert len(set(signs.findall(run(*dump).stdout))) == 4
    assert signs.findall(run(*dump, "--inference").stdout) == []
    report = json.loads(run(alone, "info", "--json").stdout)
    assert not report["targets"] and not report.get("train_launches")
    for device in report["devices"]:
        assert "train" not in device
        assert device["infer"]["optimizer"] == device["infer"]["gradients"] == 0

    data = {"token": torch.arange(8), "x": torch.randn(8, 8), "y": torch.randn(8, 1)}
    files = ["--data", saved(data, tmp_path)]
    run(whole, "train", *files, "--save", tmp_path / "w")
    for binary in (whole, alone):
        run(binary, "infer", *files, "--weights", tmp_path / "w", "--out", f"{binary}.out")
    assert_equal(loaded(f"{alone}.out"), loaded(f"{whole}.out"))
    assert "train" not in run(alone, "--help").stdout.partition("commands:")[2]
    refused(["cannot train", "--inference"], alone, "train", *files)
    refused([".npz files"], whole, "train", *files, "--save", tmp_path / "w.npz", status=2)


def test_an_error_of_training_alone_names_the_option(tmp_path):
    doc = {"mlower": 1, "model": {"type": "BatchNorm1d", "num_features": 3}, "loss": "output.sum()"}
    doc |= {"inputs": {"x": {"shape": [1, 3]}}, "optimizers": [{"type": "SGD", "lr": 0.1}]}
    refused(["help: only training", "`--inference`"], MLOWER, "check", write(doc, tmp_path))
    run(MLOWER, "check", write(doc | {"loss": "nonsense("}, tmp_path), "--inference")
    doc["inputs"]["x"]["shape"] = [2, 4]
    assert "--inference" not in attempt(MLOWER, "check", write(doc, tmp_path)).stderr
