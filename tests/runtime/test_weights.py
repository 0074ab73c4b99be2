"""Weights as PyTorch leaves them, and the files that earlier releases wrote."""

import json
import zlib

import pytest
import torch
from binaries import assert_equal, description, lines, loaded, refused, saved
from reference import Reference
from safetensors import safe_open
from safetensors.torch import save_file
from support import TESTS, build, run

KEPT = TESTS / "runtime"
NAMES = {"weights": "version1.safetensors", "checkpoint": "version1.checkpoint"}
LINEAR = {"type": "Linear", "in_features": 2, "out_features": 2}
PARTS = description(
    {"x": {"shape": [4, 2]}},
    ["return self.head(self.norm(self.module(self.fc(x)))) + self.weight * self.phase.abs()"],
    {
        "layers": {
            "fc": LINEAR,
            "module": LINEAR,
            "head": LINEAR,
            "norm": {"type": "BatchNorm1d", "num_features": 2},
        },
        "parameters": {"weight": "torch.empty(2)"},
        "buffers": {"phase": "torch.ones(2, dtype=torch.complex64)"},
        "tie": {"head.weight": "fc.weight"},
    },
    loss="output.square().mean()",
    optimizers=[{"type": "SGD", "lr": 0.1}],
)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return [build(PARTS, folder), "train", "--data", saved({"x": torch.ones(4, 2)}, folder)]


@pytest.fixture
def state():
    torch.manual_seed(0)
    tensors = {
        k: (torch.randn(v.shape) * 9).to(v.dtype) for k, v in Reference(PARTS).state().items()
    }
    return tensors | {"head.weight": tensors["fc.weight"]}


def without(tensors, *names):
    return {k: v for k, v in tensors.items() if k not in names}


def prefixed(prefix, tensors):
    return {prefix + k: v for k, v in tensors.items()}


def weights_flags(folder, *files):
    return [f"--weights={saved(tensors, folder, str(i))}" for i, tensors in enumerate(files)]


def read_back(command, folder, *files, flags=()):
    out = folder / "out"
    done = run(*command, *weights_flags(folder, *files), *flags, "--steps", 0, "--save", out)
    return loaded(out), done.stderr


@pytest.mark.numeric
def test_saved_weights_load_into_pytorch(parts, state, tmp_path):
    got, said = read_back(parts, tmp_path, state)
    Reference(PARTS).model.load_state_dict(got, strict=True)
    assert_equal(got, state)
    assert said == ""


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "module.module."])
def test_a_layer_named_like_a_wrapper(parts, state, prefix, tmp_path):
    wrapped = prefixed(prefix, without(state, "weight")) | {"_orig_mod.weight": state["weight"]}
    wrapped["norm._orig_mod.bias"] = wrapped.pop(f"{prefix}norm.bias")
    assert_equal(read_back(parts, tmp_path, wrapped)[0], state)


@pytest.mark.parametrize("absent", ["fc.weight", "head.weight"])
def test_one_tied_name_is_enough(parts, state, absent, tmp_path):
    assert_equal(read_back(parts, tmp_path, without(state, absent))[0], state)


def test_several_files_renames_and_fresh_names(parts, state, tmp_path):
    body = prefixed("module.net.", state | {"fc.bias": torch.ones(7), "head.bias": torch.ones(2)})
    later = {"head.bias": state["head.bias"], "unused": torch.ones(1)}
    flags = ["--rename", "net.=", "--rename", "old=new", "--fresh", "*c.b?as", "--fresh", "norm.r*"]
    got, said = read_back(parts, tmp_path, body, later, flags=flags)
    first = {"norm.running_mean": torch.zeros(2), "norm.running_var": torch.ones(2)}
    assert_equal(without(got, "fc.bias"), without(state, "fc.bias") | first)
    assert 0 < got["fc.bias"].abs().max() < 0.5**0.5
    assert "ignoring `unused`" in said
    assert "`old=new` matches no name" in said


def test_old_batch_norms_have_no_count(parts, state, tmp_path):
    got, _ = read_back(parts, tmp_path, without(state, "norm.num_batches_tracked"))
    assert_equal(got, state | {"norm.num_batches_tracked": torch.tensor(0)})


@pytest.mark.parametrize(
    ("spoil", "flags", "words"),
    [
        (lambda t: t | {"head.weight": t["fc.weight"] + 1}, [], ["`fc.weight` and `head.weight`"]),
        (lambda t: without(t, "norm.running_var"), [], ["missing `norm.running_var`"]),
        (lambda t: prefixed("net.", t), [], ["`fc.bias`", "more", "`net.fc.bias`", "--rename"]),
        (lambda t: prefixed("my_module.", t), [], ["missing"]),
        (lambda t: t | {"fc.bias": t["fc.bias"][None]}, [], ["[1, 2]", "--fresh fc.bias"]),
        (lambda t: t | {"fc.bias": t["phase"]}, [], ["`fc.bias` is complex64"]),
        (lambda t: t | {"norm.num_batches_tracked": torch.tensor(0.5)}, [], ["0.5"]),
        (lambda t: t, ["--fresh", "fc3.*"], ["`fc3.*` matches no"]),
        (lambda t: t, ["--fresh", "weight"], ["`weight` starts as torch.empty"]),
    ],
)
def test_wrong_weights(parts, state, spoil, flags, words, tmp_path):
    refused(words, *parts, *weights_flags(tmp_path, spoil(state)), *flags)


def test_no_weights(parts):
    binary, _, *data = parts
    refused(["`weight` starts as torch.empty"], *parts)
    refused(["--weights"], binary, "eval", *data)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    doc = json.loads((KEPT / "kept.json").read_text())
    data = {"x": torch.arange(8.0).view(4, 2) / 4}
    return [build(doc, folder), "train", "--data", saved(data, folder)], doc, data


@pytest.mark.numeric
def test_files_of_version_1(kept, tmp_path):
    command, doc, data = kept
    reference, out, log = Reference(doc), tmp_path / "out", tmp_path / "log"
    for step in range(3):
        reference.train_step(reference.batch(data, step))
    for name in NAMES.values():
        said = run(*command, "--weights", KEPT / name, "--steps", 0, "--save", out).stderr
        assert_equal(loaded(out), reference.state(), atol=1e-6)
        assert said == ""
    curve = [reference.train_step(reference.batch(data, step)) for step in range(3, 6)]
    run(*command, "--resume", KEPT / NAMES["checkpoint"], "--steps", 6, "--save", out, "--log", log)
    assert [line["loss"] for line in lines(log)] == pytest.approx(curve, rel=1e-5)
    assert_equal(loaded(out), reference.state(), atol=1e-6)


def test_a_checkpoint_of_version_1_opens_whole(kept, tmp_path):
    old, new = KEPT / NAMES["checkpoint"], tmp_path / "c"
    run(*kept[0], "--resume", old, "--steps", 3, "--checkpoint", new)
    stored = {name: tensor for name, tensor in loaded(old).items() if name != "mlower.checksum"}
    assert_equal({name: loaded(new)[name] for name in stored}, stored)


def test_a_checkpoint_is_safetensors_with_a_crc(kept, tmp_path):
    run(*kept[0], "--steps", 3, "--checkpoint", file := tmp_path / "c")
    with safe_open(file, "pt") as opened:
        assert opened.metadata()["mlower.version"] == "1"
    assert loaded(file)["mlower.step"] == 3
    assert loaded(file)["mlower.checksum"].view(torch.uint32) == zlib.crc32(file.read_bytes()[:-4])


def test_every_damaged_checkpoint_is_refused(kept, tmp_path):
    whole, file = (KEPT / NAMES["checkpoint"]).read_bytes(), tmp_path / "damaged"
    for at in range(0, len(whole), 29):
        for contents in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            file.write_bytes(contents)
            refused([file], *kept[0], "--resume", file)


def test_files_of_another_kind(kept, parts, tmp_path):
    weights, checkpoint = (KEPT / name for name in NAMES.values())
    refused(["is not a checkpoint"], *kept[0], "--resume", weights)
    refused(["another model", "`fc.bias` is in this model"], *parts, "--resume", checkpoint)
    save_file(loaded(weights), tmp_path / "later", {"mlower.version": "2"})
    refused(["format version 2"], *kept[0], "--weights", tmp_path / "later")
