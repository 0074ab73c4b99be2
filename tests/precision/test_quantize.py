"""`--quantize`, against PyTorch on the rounded weights: so the rounding's own cost hides nothing."""

import json

import mlower
import pytest
import torch
import torch.nn.functional as F
import weight_uses as uses
from binaries import saved
from reference import load
from safetensors.torch import load_file, save_file
from support import MLOWER, MODELS, Case, attempt, build, run, write


def in_blocks(rows):
    return F.pad(rows, (0, -rows.shape[1] % 32)).unflatten(1, (-1, 32))


def rounded_rows(rows, form):
    if form != "int8":
        return rows.bfloat16().float() if form == "bf16" else rows
    blocks = in_blocks(rows)
    scales = (blocks.abs().amax(2, keepdim=True) / 127).bfloat16().float()
    return ((blocks / scales).round() * scales).flatten(1)[:, : rows.shape[1]]


def check_results(net, state, rows):
    inputs = uses.exact_inputs(rows)
    uses.check(net(**inputs), state, inputs)


def state_of(net):
    return {name: torch.from_numpy(value) for name, value in net.state_dict().items()}


@pytest.mark.parametrize("form", ["none", "bf16", "int8"])
@pytest.mark.handle
def test_every_use_of_a_weight(form, tmp_path):
    net = mlower.load(write(uses.description(), tmp_path), quantize=form)
    initial = state_of(net)
    assert all(0.9 < value.std() < 1.1 for value in initial.values())
    check_results(net, initial, 3)
    given = uses.weights()
    net.load_state_dict(given)
    kept = state_of(net)
    for name in "abdefghlmnpqrs":
        assert torch.equal(kept[name], rounded_rows(given[name], form)), name
    assert torch.equal(kept["c"].T, rounded_rows(given["c"].T, form))
    for name, value in kept.items():
        assert (value - given[name]).abs().max() <= given[name].abs().max() / 250, name
    for rows in (1, 2, 7, uses.MOST_ROWS):
        check_results(net, kept, rows)
    net.save_weights(tmp_path / "saved.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "saved.safetensors"), kept, rtol=0, atol=0)
    net.load_weights(tmp_path / "saved.safetensors")
    torch.testing.assert_close(state_of(net), kept, rtol=0, atol=0)


@pytest.mark.numeric
def test_bf16_on_either_device(tmp_path):
    binary = build(uses.description(varies=False), tmp_path, flags=["--quantize", "bf16"])
    weights, inputs = uses.weights(), uses.exact_inputs(5)
    files = ["--weights", saved(weights, tmp_path, "weights"), "--data", saved(inputs, tmp_path)]
    run(binary, "infer", *files, "--out", tmp_path / "out")
    rounded = {name: value.bfloat16().float() for name, value in weights.items()}
    uses.check(load_file(tmp_path / "out"), rounded, inputs)


def linear(rows, depth, columns):
    return {
        "mlower": 1,
        "model": {"type": "Linear", "in_features": depth, "out_features": columns, "bias": False},
        "inputs": {"x": {"shape": [rows, depth]}},
    }


def int8_activations(x):
    blocks = in_blocks(x)
    pairs = blocks.unflatten(2, (-1, 2)).sum(3)
    largest = torch.cat([blocks, pairs], 2).abs().amax(2, keepdim=True)
    return ((blocks * (127 / largest)).round() * largest / 127).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("form", "cpu", "variables"),
    [
        ("int8", "native", {}),
        ("int8", "native", {"MLOWER_VECTOR_BYTES": "64"}),
        ("int8", "generic", {}),
        ("bf16", "generic", {"MLOWER_EMULATE_DOTS": "1", "MLOWER_VECTOR_BYTES": "64"}),
    ],
)
@pytest.mark.handle
def test_activations_are_rounded_and_no_sum_saturates(form, cpu, variables, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    torch.manual_seed(0)
    x, weight = torch.randn(13, 100), torch.randn(40, 100)
    x[0], x[1], weight[0], weight[1] = 63.5, -63.5, 2.0, -2.0  # the largest sums of pairs
    x[2, 5], x[3, 99] = torch.nan, torch.inf
    net = mlower.load(write(linear(13, 100, 40), tmp_path), quantize=form, cpu=cpu)
    net.load_state_dict({"weight": weight})
    left = int8_activations(x) if form == "int8" else x.bfloat16().float()
    torch.testing.assert_close(
        net(x), left @ rounded_rows(weight, form).T, equal_nan=True, rtol=1e-5, atol=1e-4
    )
    assert torch.equal(net(torch.zeros(13, 100)), torch.zeros(13, 40))


@pytest.mark.handle
@pytest.mark.parametrize("form", ["none", "int8"])
def test_the_same_bits_on_any_number_of_threads(form, tmp_path):
    doc = linear("rows", 96, 1024) | {
        "consts": {"rows": 8},
        "sizes": {"rows": {"min": 1, "max": 150}},
    }
    nets = [mlower.load(write(doc, tmp_path), quantize=form, threads=n) for n in (1, 2, 64)]
    for x in (torch.randn(1, 96), torch.randn(150, 96)):
        assert all(torch.equal(nets[0](x), net(x)) for net in nets)


@pytest.mark.parametrize(("form", "share"), [("bf16", 0.52), ("int8", 0.29)])
def test_embedded_weights_shrink(form, share, tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(512, 512), torch.randn(3, 512)
    save_file({"weight": weight.half()}, tmp_path / "weights.safetensors")
    save_file({"x": x}, tmp_path / "x.safetensors")
    doc, flags = linear(3, 512, 512), ["--quantize", form, "--device", "cpu"]
    plain = build(doc, tmp_path, "plain", flags)
    whole = build(doc, tmp_path, "whole", [*flags, "--embed", tmp_path / "weights.safetensors"])
    assert whole.stat().st_size - plain.stat().st_size < share * weight.nbytes
    data = ["infer", "--data", tmp_path / "x.safetensors", "--out"]
    run(whole, *data, tmp_path / "embedded")
    run(plain, *data, tmp_path / "loaded", "--weights", tmp_path / "weights.safetensors")
    (embedded,), (loaded,) = (
        load_file(tmp_path / name).values() for name in ("embedded", "loaded")
    )
    assert torch.equal(embedded, loaded)
    assert (loaded - x @ weight.T).norm() < 0.02 * loaded.norm()


def test_it_evaluates_and_does_not_train(tmp_path):
    case = Case(
        load(MODELS / "digits.json"), tmp_path, ["--quantize=int8", "--device=cpu"], batches=1
    )
    loss = json.loads(run(case.binary, "eval", *case.files, "--json").stdout)["loss"]
    exact = case.references(case.doc, lambda side: side.loss(side.batch(case.data, 0)))[0]
    assert loss == pytest.approx(exact.item(), rel=0.01)
    done = attempt(case.binary, "train", *case.files)
    assert done.returncode != 0 and "--quantize" in done.stderr


@pytest.mark.parametrize(
    ("cpu", "option", "instruction"),
    [
        ("haswell", "--quantize=int8", "vpmaddubsw"),
        ("alderlake", "--quantize=int8", "vpdpbusd"),
        ("cascadelake", "--quantize=int8", "vpdpbusd"),
        ("znver4", "--quantize=bf16", "vdpbf16ps"),
        ("znver4", "--cpu-precision=bf16", "vdpbf16ps"),
    ],
)
def test_dot_instructions(cpu, option, instruction, tmp_path):
    flags = ["--format=asm", "--target=x86_64-linux-gnu", "--cpu", cpu, option]
    assert instruction in run(MLOWER, "dump", write(linear(8, 64, 32), tmp_path), *flags).stdout


def test_a_gpu_refuses_int8(tmp_path):
    done = attempt(
        MLOWER, "dump", write(linear(8, 64, 32), tmp_path), "--device=cuda", "--quantize=int8"
    )
    assert done.returncode == 1 and "error[unsupported]: `--quantize int8`" in done.stderr
