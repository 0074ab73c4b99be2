"""Flash attention on the CPU, against PyTorch and against the plain form."""

import math
import re

import pytest
import torch
from binaries import assert_equal, description, loaded, saved
from reference import Reference
from support import DEVICE, MLOWER, PROBE_RATE, Case, agree, build, run, write

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="about CPU kernels")

ATTEND = "F.scaled_dot_product_attention(q, k, v, {})"
CAUSAL = ATTEND.format("is_causal=True, enable_gqa=True")
LEAST = "torch.finfo(torch.float32).min"
DOTS, LATER = "(q @ k.mT)", "torch.ones(t.shape, dtype=torch.bool).triu(1)"
REPEATED = "{0}[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)"
# Whole blocks of keys are hidden, both before the first that is seen and after it.
FAR = "((torch.arange(t.shape[1]) - 150).abs() > 20)"


def call(formula, queries, keys, size=8, heads=(2, 2), value_size=None, batch=1):
    shapes = {
        "q": (batch, heads[0], queries, size),
        "k": (batch, heads[1], keys, size),
        "v": (batch, heads[1], keys, value_size or size),
    }
    return shapes, formula


OPERATIONS = [
    call(CAUSAL, 130, 130, 64, heads=(4, 2)),
    call(CAUSAL, 200, 101, 13, heads=(1, 1), batch=2),
    call(ATTEND.format("(t > 0) & (t[:, :1] > -1), scale=-0.2"), 70, 200, 5, value_size=11),
    call(ATTEND.format(f"~{FAR}[None]"), 17, 300),
    call(ATTEND.format(f"t.masked_fill({FAR}, {LEAST})"), 140, 300),
    call(ATTEND.format("t > -1, enable_gqa=True"), 3, 300, 76, heads=(6, 2)),
]
SPELLED_OUT = [
    call(f"({DOTS} / 3).masked_fill({LATER}, -math.inf).softmax(-1) @ v", 110, 110),
    call(f"({DOTS}.masked_fill({FAR} | (t[:, :1] > 2), -1e4) / 2).softmax(-1) @ v", 140, 300),
    call(f"torch.where(~{LATER}, 0.3 * {DOTS} + t - t[0], -math.inf).softmax(-1) @ v", 5, 300),
    call(
        f"(q @ {REPEATED.format('k')}.mT).flatten(0, 1).softmax(-1)"
        f".bmm({REPEATED.format('v')}.flatten(0, 1))",
        *(40, 50, 8, (6, 2)),
    ),
]


@pytest.fixture(autouse=True)
def always_flash(monkeypatch):
    monkeypatch.setenv("MLOWER_ALWAYS_FLASH", "1")


def model(calls, **keys):
    """Queries, keys and values are parameters, so that each has a gradient."""
    parameters, forward, names = {}, [], [f"y{i}" for i in range(len(calls))]
    for i, (shapes, formula) in enumerate(calls):
        parameters |= {f"{name}{i}": f"torch.randn{shape}" for name, shape in shapes.items()}
        forward += [
            f"q, k, v = self.q{i} * x, self.k{i}, self.v{i}",
            "t = self.table[: q.shape[2], : k.shape[2]]",
            f"y{i} = {formula}",
        ]
    return description(
        {"x": {"shape": [1], "range": [1, 2]}},
        [*forward, f"return {', '.join(names)}"],
        {"parameters": parameters, "buffers": {"table": "torch.randn(200, 300)"}},
        outputs=names,
        loss=" + ".join(f"({name} + 1).square().sum()" for name in names),
        optimizers=[{"type": "SGD", "lr": PROBE_RATE}],
        **keys,
    )


def attentions(doc, folder, entry="infer"):
    """Those that are flash attention."""
    dump = run(MLOWER, "dump", write(doc, folder), "--after", "simplify").stdout
    return re.findall(r"= attention .*", dump.split(f"entry {entry}")[1].split("\nentry ")[0])


def test_values_and_gradients_on_any_threads(tmp_path):
    doc = model(OPERATIONS + SPELLED_OUT)
    assert len(attentions(doc, tmp_path)) == len(OPERATIONS + SPELLED_OUT)
    case = Case(doc, tmp_path, batches=1)
    case.check_outputs()
    case.check_gradients()
    trained = []
    for threads in (1, 2, 64):
        flags = ["--steps", 1, "--threads", threads, "--save", tmp_path / "trained"]
        run(case.binary, "train", *case.files, *flags)
        trained.append((tmp_path / "trained").read_bytes())
    assert len(set(trained)) == 1


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_vector_widths(vector_bytes, tmp_path, monkeypatch):
    monkeypatch.setenv("MLOWER_VECTOR_BYTES", str(vector_bytes))
    case = Case(model([OPERATIONS[1], OPERATIONS[5]]), tmp_path, batches=1)
    case.check_outputs()
    case.check_gradients()


def test_dropout_drops_what_the_plain_form_does(tmp_path, monkeypatch):
    calls = [
        call(ATTEND.format("dropout_p=0.3, enable_gqa=True"), 70, 100, heads=(4, 2), batch=2),
        call(f"F.dropout({DOTS}.softmax(-1), 0.6) @ v", 20, 100),
    ]
    case = Case(model(calls), tmp_path)
    assert len(attentions(case.doc, tmp_path)) == 2
    monkeypatch.delenv("MLOWER_ALWAYS_FLASH")
    assert attentions(case.doc, tmp_path, "train") == []
    binaries = build(case.doc, tmp_path, "plain"), case.binary
    plain, flash = (case.train(binary, 1)[0] for binary in binaries)
    for name in plain:
        agree(name, flash[name], plain[name], plain[name], 1e-5)


@pytest.mark.parametrize(("queries", "is_flash"), [(2, True), (40, True), (2, False)])
def test_what_is_not_finite_spreads_as_in_pytorch(queries, is_flash, tmp_path):
    formulas = [
        ATTEND.format("seen"),
        ATTEND.format("torch.where(seen, 0, -math.inf).to(q.dtype)"),
        f"{DOTS}.masked_fill(~seen, -math.inf).softmax(-1) @ v",
        f"({DOTS} + torch.where(seen, 0, -1e9)).softmax(-1) @ v",
    ]
    names, sizes = ["a", "b", "c", "d"], {"q": queries, "k": 300, "v": 300}
    inputs = {name: {"shape": [1, 6, length, 8]} for name, length in sizes.items()}
    inputs["seen"] = {"shape": [1, 6, queries, 300], "dtype": "bool"}
    start = [] if is_flash else ["q, k, v = q.double(), k.double(), v.double()"]
    doc = description(inputs, [*start, f"return {', '.join(formulas)}"], outputs=names)
    assert len(attentions(doc, tmp_path)) == len(formulas) * is_flash
    reference = Reference(doc)
    data = reference.sample(1)
    data["seen"][:] = torch.arange(300) < 50
    data["k"][0, 0, 250, 1] = data["v"][0, 1, 250, 2] = data["q"][0, 2, 1, 3] = math.nan
    data["v"][0, 3, 250, 4] = math.inf
    data["seen"][0, :5, 1] = False
    data["q"][0, 5] *= 1e15
    out = tmp_path / "out"
    run(build(doc, tmp_path), "infer", "--data", saved(data, tmp_path), "--out", out)
    assert_equal(loaded(out), reference.forward(data), rtol=1e-4, atol=1e-5)


def test_lengths_that_vary(tmp_path):
    sizes = {"b": {"min": 1, "max": 3}, "m": {"min": 1, "max": 150}, "n": {"min": 1, "max": 300}}
    inputs = {"x": {"shape": ["b", 4, "m", 12]}, "y": {"shape": ["b", 2, "n", 12]}}
    forward = [
        "q, k, v = x[:, :, 1:] * self.w[0], y[:, :, 1:] * self.w[1], y[:, :, 1:] + self.w[2]",
        f"return {CAUSAL} + {ATTEND.format('y[:, :1, None, 1:, 0] > -1, enable_gqa=True')}",
    ]
    doc = description(
        inputs,
        forward,
        {"parameters": {"w": "torch.randn(3, 12)"}},
        consts={"b": 2, "m": 20, "n": 30},
        sizes=sizes,
        loss="output.square().sum()",
        optimizers=[{"type": "SGD", "lr": PROBE_RATE}],
    )
    assert len(attentions(doc, tmp_path)) == 2
    case = Case(doc, tmp_path, batches=1)
    for b, m, n in [(1, 2, 300), (3, 150, 98), (2, 8, 2), (2, 9, 1), (1, 1, 5)]:
        case.data = {"x": torch.randn(b, 4, m, 12), "y": torch.randn(b, 2, n, 12)}
        case.doc = doc | {"consts": {"b": b, "m": m, "n": n}}
        case.files[3:] = [saved(case.data, tmp_path), "--size", f"b={b}"]
        case.check_outputs()
        case.check_gradients()


@pytest.mark.parametrize(
    ("formula", "attributes"),
    [
        (f"{DOTS}.softmax(-1) @ v", "scale=1.0 spelled_out=true"),
        (
            f"{DOTS}.masked_fill({LATER}, -8).softmax(-1) @ v",
            "causal=true spelled_out=true fill=-8",
        ),
        (f"({DOTS} + torch.full(t.shape, -math.inf).triu(1)).softmax(-1) @ v", "causal=true"),
        (f"({DOTS} + torch.full(t.shape, -math.inf).triu(2)).softmax(-1) @ v", "1.0 spelled_out"),
        (f"{DOTS}.masked_fill({LATER}.mT, -8).softmax(-1) @ v", "1.0 spelled_out"),
        (f"{DOTS}.softmax(-2) @ v", None),
        (f"{DOTS}.softmax(-1).mT @ v", None),
        (f"{DOTS}.tanh().softmax(-1) @ v", None),
        (f"({DOTS} * t).softmax(-1) @ v", None),
        (f"(t - {DOTS}).softmax(-1) @ v", None),
        (f"{DOTS}.masked_fill(t > 0, 0).softmax(-1) @ v", None),
        (f"({DOTS}.masked_fill(t > 0, -8) + t).softmax(-1) @ v", None),
        (f"{DOTS}.masked_fill(t > 0, -8).masked_fill(t < -1, -9).softmax(-1) @ v", None),
        (f"[w @ v + w.amax() for w in [{DOTS}.softmax(-1)]][0]", None),
    ],
)
def test_what_counts_as_spelled_out(formula, attributes, tmp_path):
    found = attentions(model([call(formula, 64, 64)]), tmp_path)
    assert [attributes in line for line in found] == ([True] if attributes else [])


@pytest.mark.parametrize(
    "formula", [CAUSAL, f"{DOTS}.masked_fill({LATER}, -math.inf).softmax(-1) @ v"]
)
def test_memory_is_linear_in_the_length(formula, tmp_path):
    formula = formula.replace("t.shape", "[q.shape[2]] * 2")
    dump = run(MLOWER, "dump", write(model([call(formula, 1 << 16, 1 << 16)]), tmp_path)).stdout
    assert 1 << 22 < max(map(int, re.findall(r"scratch cpu bytes=(\d+)", dump))) < 1 << 26


@pytest.mark.parametrize(
    ("options", "queries", "keys", "infers", "trains"),
    [
        ("", 16, 16, False, False),
        ("", 1, 300, True, False),
        ("", 128, 128, True, False),
        ("is_causal=True", 64, 64, True, True),
        ("", 1024, 1024, True, True),
        ("q[..., :1]", 1024, 1024, True, False),
    ],
)
def test_where_it_is_chosen(options, queries, keys, infers, trains, tmp_path, monkeypatch):
    monkeypatch.delenv("MLOWER_ALWAYS_FLASH")
    doc = model([call(ATTEND.format(options), queries, keys)])
    assert [len(attentions(doc, tmp_path, entry)) for entry in ("infer", "train")] == [
        infers,
        trains,
    ]
