"""Weights as libraries save them, weights of another model, and weights that must not be saved."""

import json
import struct

import pytest
import torch
from binaries import assert_equal, description, loaded, refused, saved
from reference import Reference
from support import MLOWER, attempt, build, run, write

LINEAR = {"type": "Linear", "in_features": 2, "out_features": 2}
DOC = description(
    {"x": {"shape": [4, 2]}},
    ["return self.norm(self.blocks[1](self.blocks[0](x))) * self.gamma + self.shift"],
    {
        "layers": {
            "blocks": LINEAR | {"bias": False, "requires_grad": False, "repeat": 2},
            "norm": {"type": "BatchNorm1d", "num_features": 2},
        },
        "parameters": {"gamma": "torch.ones(2)"},
        "buffers": {"shift": "torch.zeros(2)"},
    },
    loss="(output.square() + self.gamma.sqrt()).mean()",
    optimizers=[{"type": "SGD", "lr": 0.01}],
)
MARKED = DOC | {"needs_weights": True, "adapter": {"lora_alpha": 8, "alpha_pattern.q": 0.5}}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    return [build(MARKED, folder), "train", "--data", saved({"x": torch.randn(4, 2)}, folder)]


@pytest.fixture
def state():
    return {k: (torch.rand(v.shape) + 1).to(v.dtype) for k, v in Reference(DOC).state().items()}


def read_back(train, folder, *flags):
    said = run(*train, *flags, "--steps", 0, "--save", folder / "out").stderr
    return loaded(folder / "out"), said


def sharded(state, folder):
    """Each shard also has a stale copy of a tensor that the index finds in the other."""
    folder.mkdir()
    homes = {name: f"part{int('.' in name)}" for name in state}
    for shard, stale in (("part0", "norm.bias"), ("part1", "gamma")):
        own = {k: v.half() for k, v in state.items() if homes[k] == shard}
        saved(own | {stale: torch.zeros(2)}, folder, shard).rename(folder / shard)
    index = {"metadata": {"total_size": [1e3, None]}, "weight_map": homes}
    return write(index, folder, "model.safetensors.index")


def halved(state):
    return {k: v.half().to(v.dtype) for k, v in state.items()}


def test_an_index_and_its_folder(train, state, tmp_path):
    index = sharded(state, tmp_path / "model")
    for path in (index, index.parent):
        assert_equal(read_back(train, tmp_path, "--weights", path)[0], halved(state))
    infer = [train[0], "infer", *train[2:], "--weights", index.parent]
    refused(["would overwrite"], *infer, "--out", index.with_name("part1"))
    index.with_name("part1").unlink()
    refused(["part1", "No such file", index], *train, "--weights", index.parent)
    index.write_text(json.dumps({"weight_map": {"gamma": "../out"}}))
    refused(["outside its folder"], *train, "--weights", index)
    index.unlink()
    refused(["has no model.safetensors"], *train, "--weights", index.parent)


@pytest.mark.numeric
def test_what_is_trainable_goes_on_top_of_embedded_shards(train, state, tmp_path):
    index, part, whole = sharded(state, tmp_path / "model"), tmp_path / "part", tmp_path / "whole"
    run(*train, "--weights", index, "--steps", 2, "--save-trainable", part, "--save", whole)
    assert sorted(loaded(part)) == [k for k in sorted(state) if k.startswith(("gamma", "norm"))]
    refused(["missing `shift`", "other weights first"], *train, "--weights", part)
    refused(["frozen `shift`"], *train, "--weights", whole, "--save-trainable", whole)
    run(*train, "--weights", whole, "--weights", part, "--steps", 0, "--save-trainable", part)

    depfile = tmp_path / "model.d"
    binary = build(MARKED, tmp_path, "built", ["--embed", index.parent, "--depfile", depfile])
    assert "model/part1:" in depfile.read_text()
    assert_equal(read_back([binary, *train[1:]], tmp_path)[0], halved(state))
    assert_equal(read_back([binary, *train[1:]], tmp_path, "--weights", part)[0], loaded(whole))


def test_an_adapter_must_have_the_settings_of_the_export(train, state, tmp_path):
    base, adapter = saved(state, tmp_path), tmp_path / "adapter"
    adapter.mkdir()
    saved({"gamma": torch.ones(2)}, adapter, "adapter_model")
    weights = ["--weights", base, "--weights", adapter]
    settings = {"r": 4, "lora_alpha": 8.0, "use_rslora": False, "alpha_pattern": {"q": 0.5}}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    assert_equal(read_back(train, tmp_path, *weights)[0], state | {"gamma": torch.ones(2)})
    for change, words in [
        ({"lora_alpha": 16}, "lora_alpha=16, but the model was exported with 8"),
        ({"use_rslora": True}, "use_rslora=1"),
        ({"lora_alpha": "8"}, "`lora_alpha` must be a number"),
        ({"alpha_pattern": {}}, "alpha_pattern.q=0, but"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(settings | change))
        refused([words], *train, *weights)
    embed = ["--embed", base, "--embed", adapter, "-o", tmp_path / "other"]
    refused(["alpha_pattern.q", "help: export"], MLOWER, "build", write(MARKED, tmp_path), *embed)
    for text, words in [("", "is empty"), ('{"r": 4,\n  // rank\n}', "JSON at line 2, column 3")]:
        (adapter / "adapter_config.json").write_text(text)
        refused([words], *train, *weights)


def test_old_names(train, state, tmp_path):
    old = {"norm.weight": "module.norm.gamma", "norm.bias": "norm.beta"}
    tensors = {old.get(k, k): v for k, v in state.items()}
    assert_equal(read_back(train, tmp_path, "--weights", saved(tensors, tmp_path))[0], state)
    both = saved(state | {"norm.beta": torch.zeros(2)}, tmp_path)
    got, said = read_back(train, tmp_path, "--weights", both)
    assert_equal(got, state)
    assert "ignoring `norm.beta`" in said


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("blocks.2.weight", "blocks.2."),
        ("module.blocks.10.attention.bias", "blocks.10."),
        ("blocks.1.bias", "blocks.1.bias"),
        ("blocks.0.lora_A.weight", "blocks.0.lora_A."),
    ],
)
def test_weights_of_another_model(train, state, name, prefix, tmp_path):
    weights, rule = saved(state | {name: torch.ones(2)}, tmp_path), f"{prefix}=unused.{prefix}"
    refused([f"`{name}`", f"--rename {rule}"], *train, "--weights", weights)
    assert_equal(read_back(train, tmp_path, "--weights", weights, "--rename", rule)[0], state)
    command = [MLOWER, "build", write(DOC, tmp_path), "-o", tmp_path / "m", "--embed", weights]
    assert "--rename" not in refused([f"`{name}`"], *command).stderr


def test_unused_names(train, state, tmp_path):
    forged = {"a\x1b[2J\x9b\nnote: forged": torch.ones(1)}
    weights, other = saved(state | forged, tmp_path), saved(forged, tmp_path, "other")
    command = [MLOWER, "build", write(DOC, tmp_path), "-o", tmp_path / "m", "--embed", weights]
    for said in (
        read_back(train, tmp_path, "--weights", weights)[1],
        refused([other, "none of the"], *train, "--weights", weights, "--weights", other).stderr,
        refused(["[unused-weights]"], *command, "--werror").stderr,
    ):
        assert r"`a\x1b[2J\u009b\nnote: forged`" in said


def with_entries(file, entries, more):
    """`entries` are `name: (dtype, shape, begin, end)`, counted from the file's end."""
    contents = file.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    header, size = json.loads(contents[8:start]), len(contents) - start
    for name, (dtype, shape, *ends) in entries.items():
        offsets = [size + end for end in ends]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets, "x": [{"y": 1}]}
    text = json.dumps(header | {"__metadata__": {"a\0": "b\0"}}).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + contents[start:] + bytes(more))
    return file


@pytest.mark.parametrize(
    ("entries", "more", "word"),
    [
        ({"spare": ("F4", [16], 0, 8), "none": ("F32", [0], 0, 0)}, 8, None),
        ({"spare": ("F32", [2], -4, 4)}, 4, "overlap"),
        ({"spare": ("F32", [2], 0, 8), "twin": ("F32", [2], 0, 8)}, 8, "overlap"),
        ({"spare": ("F32", [2], 8, 16)}, 16, "8 bytes of no tensor"),
        ({}, 1, "1 byte of no tensor"),
        ({"module.shift": ("F4", [2], 0, 1)}, 1, "the type `F4`"),
    ],
)
def test_ranges_and_types(train, state, entries, more, word, tmp_path):
    file = with_entries(saved(state, tmp_path), entries, more)
    if word:
        refused([file, word], *train, "--weights", file)
    else:
        assert_equal(read_back(train, tmp_path, "--weights", file)[0], state)


def test_a_model_that_needs_its_weights(train, tmp_path):
    refused(["needs its weights", "--weights"], *train)
    refused(["needs its weights"], *train, "--fresh", "blocks.*")
    got, _ = read_back(train, tmp_path, "--fresh", "*")
    assert got["gamma"].tolist() == [1, 1] and got["blocks.0.weight"].std() > 0
    run(train[0], "bench", "--steps", 1)


@pytest.mark.numeric
def test_only_what_training_spoiled_is_refused(train, state, tmp_path):
    """The gradient of the root is infinite at 0."""
    weights = saved(state | {"gamma": torch.zeros(2)}, tmp_path)
    refused(["`gamma` has become infinite"], *train, "--weights", weights, "--save", weights)
    assert loaded(weights)["gamma"].tolist() == [0, 0]
    given = state | {"gamma": torch.tensor([torch.nan, -torch.inf])}
    assert_equal(read_back(train, tmp_path, "--weights", saved(given, tmp_path))[0], given)


@pytest.mark.parametrize(
    "keys",
    [
        {"module": {"buffers": {"mlower": "torch.ones(1)"}}},
        {"module": {"parameters": {"__metadata__": "torch.ones(1)"}}},
        {"outputs": ["__metadata__"]},
    ],
)
def test_a_name_that_files_use(keys, tmp_path):
    doc = description({"x": {"shape": [1]}}, ["return x"], **keys)
    assert "error[duplicate-key]" in attempt(MLOWER, "check", write(doc, tmp_path)).stderr
