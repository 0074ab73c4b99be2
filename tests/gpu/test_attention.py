"""Flash attention, as tf32 and bf16 get it, against PyTorch."""

import itertools
import json
import os
import re

import pytest
import torch
from binaries import description, loaded, saved
from reference import Reference
from simulation import SIMULATE, counters, with_settings
from support import DEVICE, MLOWER, Case, agree, build, run, write

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="about GPU kernels")

TOLERANCES = {"tf32": 2e-3, "bf16": 1.5e-2}


def attention(queries, keys, size, options="", heads=(2, 2), value_size=None, batch=(1,)):
    shapes = {
        "q": (*batch, heads[0], queries, size),
        "k": (*batch, heads[1], keys, size),
        "v": (*batch, heads[1], keys, value_size or size),
    }
    return shapes, options.format(scores=f"table[:{queries}, :{keys}]")


CAUSAL, GROUPED = "is_causal=True", "enable_gqa=True"
# Some queries see no key.
SOME_KEYS = "attn_mask=({scores} > 0) & ({scores}[:, :1] > -1)"
# Some queries see all keys alike.
HUGE_BIAS = "attn_mask={scores}.masked_fill({scores}[:, :1] > 1, torch.finfo(torch.float32).min)"

# Each case takes NVRTC a second or two, so the precisions share them out.
LENGTHS_AND_SIZES = {
    "bf16": [
        attention(1, 1, 128, CAUSAL),
        attention(65, 65, 64, CAUSAL, batch=(2,)),
        attention(65, 200, 128, f"{CAUSAL}, {GROUPED}", heads=(2, 1)),
        attention(200, 65, 24, f"{SOME_KEYS}, {GROUPED}", heads=(6, 2)),
        attention(150, 133, 40, f"{CAUSAL}, {GROUPED}", heads=(2, 1)),
        attention(33, 17, 5, f"{HUGE_BIAS}, scale=0.7", value_size=11, batch=(2, 3)),
    ],
    "tf32": [
        attention(1, 200, 64, f"{GROUPED}, scale=-0.2", heads=(4, 2)),
        attention(65, 1, 128, "attn_mask={scores}"),
        attention(200, 200, 24, CAUSAL),
    ],
}


def model(calls, table="torch.randn(200, 200)", learns_table=False):
    """Queries, keys and values are parameters, so that each has a gradient."""
    parameters, forward = {}, []
    for i, (shapes, options) in enumerate(calls):
        parameters |= {f"{name}{i}": f"torch.randn{shape}" for name, shape in shapes.items()}
        operands = f"self.q{i} * x, self.k{i}, self.v{i}"
        forward.append(f"y{i} = F.scaled_dot_product_attention({operands}, {options})")
    names = [f"y{i}" for i in range(len(calls))]
    module = {"parameters": parameters, "buffers": {}}
    module["parameters" if learns_table else "buffers"]["table"] = table
    return description(
        {"x": {"shape": [1], "range": [1, 2]}},
        ["table = self.table", *forward, f"return {', '.join(names)}"],
        module,
        outputs=names,
        loss=" + ".join(f"({name} + 1).square().sum()" for name in names),
        optimizers=[{"type": "SGD", "lr": 2.0**14}],
    )


def launches(doc, folder, *flags):
    """The attention kernels of a training step."""
    dump = run(MLOWER, "dump", write(doc, folder), *flags).stdout
    step = dump.split("entry train")[1].split("\nentry ")[0]
    return re.findall(r"\battend(?:_query_grad|_key_grad)?(?=_)", step)


def check_values_and_gradients(calls, precision, folder):
    doc = model(calls)
    case = Case(doc, folder, flags=["--precision", precision], batches=1)
    out = folder / "out.safetensors"
    counted = counters(case, "infer", *case.files, "--out", out)
    if counted:
        kinds = {kind for kind in ("matmuls", "mma_tf32", "mma_bf16") if counted[kind]}
        assert kinds == {f"mma_{precision}"}
    exact, single = case.references(doc, lambda r: r.forward(r.batch(case.data, 0)))
    for name, got in loaded(out).items():
        agree(name, got, exact[name].detach(), single[name].detach(), TOLERANCES[precision])
    case.check_gradients(TOLERANCES[precision])


@pytest.mark.numeric
@needs_gpu
@pytest.mark.parametrize("precision", TOLERANCES)
def test_values_and_gradients(precision, tmp_path):
    check_values_and_gradients(LENGTHS_AND_SIZES[precision], precision, tmp_path)


@pytest.mark.numeric
@needs_gpu
@pytest.mark.skipif("MLOWER_EXHAUSTIVE" not in os.environ, reason="takes minutes")
@pytest.mark.parametrize(
    ("precision", "length", "size"), [*itertools.product(TOLERANCES, (1, 65, 200), (24, 64, 128))]
)
def test_every_length_and_size(precision, length, size, tmp_path):
    kinds = [(CAUSAL, (1, 1)), (SOME_KEYS, (1, 1)), (GROUPED, (4, 2))]
    calls = [attention(length, length, size, options, heads) for options, heads in kinds]
    check_values_and_gradients(calls, precision, tmp_path)


@pytest.mark.numeric
@needs_gpu
def test_dropout_drops_what_the_plain_form_does(tmp_path):
    doc = model([attention(65, 70, 24, f"dropout_p=0.3, {GROUPED}", heads=(4, 2), batch=(2,))])
    case = Case(doc, tmp_path, flags=["--precision", "tf32"])
    plain, _ = case.train(build(doc, tmp_path, "plain"), 1)
    first, again = (case.train(case.binary, 1)[0] for _ in range(2))
    for name in ("q0", "k0", "v0"):
        assert torch.equal(first[name], again[name])
        agree(name, first[name], plain[name], plain[name], TOLERANCES["tf32"])


@pytest.mark.numeric
@needs_gpu
def test_nan_spreads_as_in_pytorch(tmp_path):
    """One in a mask reaches only its query. One in a key passes a mask that hides the key."""
    inputs = {"q": [1, 2, 20, 8], "k": [1, 2, 20, 8], "bias": [20, 20]}
    calls = [
        f"F.scaled_dot_product_attention(q, k, q, {mask})" for mask in ("bias", "bias[:1] < 1")
    ]
    doc = description(
        {name: {"shape": shape} for name, shape in inputs.items()},
        [f"return {', '.join(calls)}"],
        outputs=["added", "hidden"],
    )
    data = {name: torch.rand(shape) for name, shape in inputs.items()}
    data["bias"][3, 5] = data["k"][0, 1, 7, 2] = torch.nan
    data["bias"][0, 7] = 2
    binary, out = build(doc, tmp_path, flags=["--precision", "bf16"]), tmp_path / "out"
    run(binary, "infer", "--data", saved(data, tmp_path), "--out", out)
    for name, expected in Reference(doc).forward(data).items():
        assert torch.equal(loaded(out)[name].isnan(), expected.isnan().cpu()), name


@pytest.mark.numeric
@needs_gpu
def test_the_largest_of_huge_scores_takes_all_the_weight(tmp_path):
    forward = ["y = x.view(1, 1, 8, 8)", "return F.scaled_dot_product_attention(y * 1e15, y, y)"]
    doc = description({"x": {"shape": [8, 8]}}, forward)
    binary, x = build(doc, tmp_path, flags=["--precision", "bf16"]), 3 * torch.eye(8) + 0.25
    run(binary, "infer", "--data", saved({"x": x}, tmp_path), "--out", tmp_path / "out")
    assert torch.equal(loaded(tmp_path / "out")["output"][0, 0], x)


@pytest.mark.parametrize(
    ("device", "precision", "size", "learns_table", "is_one_piece"),
    [
        ("cuda", "bf16", 128, False, True),
        ("cuda", "tf32", 128, False, True),
        ("cuda", "fp32", 128, False, False),
        ("cpu", "bf16", 128, False, False),
        ("cuda", "bf16", 136, False, False),
        ("cuda", "bf16", 128, True, False),
    ],
)
def test_when_it_is_one_piece(device, precision, size, learns_table, is_one_piece, tmp_path):
    doc = model([attention(9, 9, size, "attn_mask={scores}")], learns_table=learns_table)
    kernels = launches(doc, tmp_path, "--device", device, "--precision", precision)
    assert kernels == ["attend", "attend_query_grad", "attend_key_grad"] * is_one_piece


def test_memory_is_linear_in_the_length(tmp_path):
    doc = model([attention(1 << 16, 1 << 16, 64, CAUSAL)])
    flags = ["--device", "cuda", "--precision", "bf16"]
    dump = run(MLOWER, "dump", write(doc, tmp_path), *flags).stdout
    scratch = max(map(int, re.findall(r"scratch cuda:0 bytes=(\d+)", dump)))
    assert 1 << 24 < scratch < 1 << 29


def test_accesses_fill_their_sectors_and_miss_each_others_banks(tmp_path):
    doc = model([attention(128, 128, 64, CAUSAL, heads=(1, 1))])
    flags = ["--device", "cuda", "--precision", "bf16", "--arch", "sm_90"]
    case, file = Case(doc, tmp_path, flags=flags), tmp_path / "traffic.json"
    train = [SIMULATE, case.binary, "train", *case.files, "--steps", 1]
    run(*with_settings({"SIMULATED_GPU_TRAFFIC": file}, *train))
    kernels = [v for k, v in json.loads(file.read_text()).items() if k.startswith("attend")]
    assert [kernel["bank_conflicts"] for kernel in kernels] == [0, 0, 0]
    assert all(kernel["used_bytes"] >= 0.9 * kernel["sector_bytes"] for kernel in kernels)
