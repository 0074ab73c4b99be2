"""`--memory` and `checkpoint`: less memory, and the same results."""

import json
import os
import random
import re

import pytest
import torch
from binaries import assert_equal, description, loaded, network, planned, refused, saved
from reference import Reference, load
from support import DEVICE, MLOWER, MODELS, PROBE_RATE, Case, attempt, build, run, write

pytestmark = pytest.mark.numeric

CHECKPOINT = "torch.utils.checkpoint.checkpoint"
WIDTH = 24

# Each turns x, of [3, length, WIDTH], into h.
BODIES = [
    ["h = F.dropout(F.gelu(self.a(x)), 0.2, self.training)"],
    ["h = self.batch(self.a(x).flatten(0, 1)).relu().view(x.shape)"],
    ["h = self.conv(x.mT).mT.sigmoid() * self.norm(x)"],
    ["h = self.a(x).tanh() * 2", "h[:, 1:] += h[:, :-1].sin()", "h[..., :5] = x[..., 5:10].cos()"],
    ["h = self.a(x)", "g = self.b(h).tanh()", "h = (h + 1).index_add_(2, self.order, g).sin()"],
    ["h = self.a(x)", "if h[0, 0, 0] > 0:", "    h = self.b(h.tanh())", "h = h.sin()"],
    ["h = self.a(x) + 1", "if h[1, 1, 1] > 1:", "    h[1] = self.b(x[2]).cos()", "h = h.tanh()"],
    ["h = self.a(x)", "h = h.tanh() * h[x[..., 0] > -1].sin().mean(0)"],
    ["h = torch.cat([self.a(x)[..., :9].sin(), self.norm(x)[..., 9:]], -1).softmax(-1)"],
    [
        "q = self.a(x)[:, None]",
        "h = F.scaled_dot_product_attention(q, q, q, None, 0.1, True)[:, 0]",
    ],
    ["h = self.a(x + self.last).tanh()", "self.last = h.detach()[0, 0]"],
    ["h = self.a(x).sort(-1).values.cumsum(1).tanh()[..., self.order]"],
]


def block(body):
    square = {"type": "Linear", "in_features": WIDTH, "out_features": WIDTH}
    window = {"in_channels": WIDTH, "out_channels": WIDTH, "kernel_size": 3, "padding": 1}
    layers = {
        "a": square,
        "b": square,
        "norm": {"type": "LayerNorm", "normalized_shape": WIDTH},
        "batch": {"type": "BatchNorm1d", "num_features": WIDTH},
        "conv": {"type": "Conv1d", **window},
    }
    return {
        "layers": {k: v for k, v in layers.items() if f"self.{k}(" in "".join(body)},
        "buffers": {"order": f"torch.arange({WIDTH}) * 3 % {WIDTH}"},
        "state": {"last": f"torch.zeros({WIDTH})"},
        "inputs": ["x"],
        "forward": [*body, "return x + h"],
    }


WRITTEN_STEP = [
    "first = self(x).square().mean()",
    "first.backward()",
    "sgd.step()",
    "sgd.zero_grad()",
    "second = self(x.flip(1)).abs().mean()",
    "second.backward()",
    "sgd.step()",
    "return first + second",
]


def random_model(seed):
    """Consecutive seeds go through all bodies, and through the kinds of step."""
    rng = random.Random(seed)
    bodies = [BODIES[(4 * seed + i) % len(BODIES)] for i in range(4)]
    rng.shuffle(bodies)
    forward = []
    for turn in range(3):
        for i in range(len(bodies)):
            layer = f"self.blocks[{4 * turn + i}]"
            changes_state = re.search(r"self\.(batch|last)", "".join(bodies[i]))
            is_by_hand = seed % 2 and rng.random() < 0.4 and not changes_state
            call = f"{CHECKPOINT}({layer}, x, use_reentrant=False)" if is_by_hand else f"{layer}(x)"
            forward += [f"x = {call}", *rng.choice([[], [], ["skip = x"], ["x = x + skip / 2"]])]
    doc = description(
        {"x": {"shape": [3, "length", WIDTH]}},
        ["skip = x", *forward, "return x"],
        {"layers": {"blocks": [{"type": f"Block{i}"} for i in range(len(bodies))] * 3}},
        consts={"length": rng.choice([40, 90])},
        optimizers=[{"type": "SGD", "name": "sgd", "lr": 1e-3, "momentum": 0.5}],
        **[
            {"loss": "output.square().mean()", "sizes": {"length": {"min": 8, "max": 100}}},
            {"loss": "output.square().mean()", "clip_grad_norm": 1},
            {"train_step": WRITTEN_STEP},
        ][rng.randrange(3) if seed > 2 else seed],
    )
    doc["modules"] |= {f"Block{i}": block(body) for i, body in enumerate(bodies)}
    return doc


def least_memory(path, budget="1K"):
    flags = ["--device", DEVICE, "--memory", budget]
    done = refused(["error[limit]"], MLOWER, "dump", path, *flags)
    return int(re.search(r"at least (\d+) bytes", done.stderr)[1])


def trained(binary, data, folder):
    run(binary, "train", "--data", data, "--steps", 3, "--save", folder / "trained")
    return loaded(folder / "trained")


SEEDS = range(60 if "MLOWER_EXHAUSTIVE" in os.environ else 3)


@pytest.mark.parametrize(
    "seed", [pytest.param(k, marks=[pytest.mark.large] * (k > 0)) for k in SEEDS]
)
def test_any_budget_gives_the_same_bits(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("MLOWER_ALWAYS_FLASH", str(seed % 2))
    doc = random_model(seed)
    unmarked = json.loads(re.sub(rf"{CHECKPOINT}\((\S+), x, \S+\)", r"\1(x)", json.dumps(doc)))
    plain = build(unmarked, tmp_path, "plain")
    least, most = least_memory(write(doc, tmp_path)), planned(plain)
    assert least < 0.8 * most
    budget = least + int(random.Random(seed).choice([0, 0.1, 0.4]) * (most - least))
    lean = build(doc, tmp_path, "lean", ["--memory", budget])
    assert planned(lean) <= budget
    torch.manual_seed(seed)
    data = saved(Reference(doc).sample(3), tmp_path)
    expected = trained(plain, data, tmp_path)
    assert all(each.isfinite().all() for each in expected.values())
    # A GPU joins launches in other groups, and may then add in another order.
    tolerances = {} if DEVICE == "cpu" else {"rtol": 1e-4, "atol": 1e-5}
    assert_equal(trained(lean, data, tmp_path), expected, **tolerances)


def training_plan(path, *flags):
    """Its scratch bytes, and its replays."""
    dump = run(MLOWER, "dump", path, "--device", DEVICE, "--entry", "train", *flags).stdout
    return sum(map(int, re.findall(r"scratch \S+ bytes=(\d+)", dump))), dump.count(" replay")


def deep_gpt():
    doc = load(MODELS / "gpt.json", batch=4, context=48, width=16, vocab=20, depth=6, heads=2)
    doc["optimizers"] = [{"type": "SGD", "lr": PROBE_RATE}]
    del doc["clip_grad_norm"]
    return doc


@pytest.mark.large
def test_a_larger_budget_recomputes_less(tmp_path):
    path = write(deep_gpt(), tmp_path)
    least, (scratch, _) = least_memory(path), training_plan(path, "--memory", "1G")
    assert least < 0.5 * scratch
    replays = [training_plan(path, "--memory", b)[1] for b in (least, scratch * 3 // 4, "1G")]
    assert replays[0] > replays[1] > replays[2] == 0


def test_the_budget_counts_what_the_runtime_does(tmp_path):
    path = write(network(), tmp_path)
    least = least_memory(path)
    assert least_memory(path, least - 1) == least
    assert planned(build(network(), tmp_path, flags=["--memory", least])) == least


def test_checkpoint_by_hand(tmp_path):
    doc = deep_gpt()
    plain, _ = training_plan(write(doc, tmp_path))
    doc = json.loads(json.dumps(doc).replace("= block(x)", f"= {CHECKPOINT}(block, x)"))
    assert training_plan(write(doc, tmp_path))[0] < 0.5 * plain


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpoint_calls_as_pytorch_does(tmp_path):
    linear = {"type": "Linear", "in_features": 5, "out_features": 5}
    body = [f"return {CHECKPOINT}(self.b, x.sin(), use_reentrant=False).tanh() * gain"]
    module = {
        "layers": {"a": linear, "b": linear, "cut_off": linear},
        "methods": {"inner": {"inputs": ["x", "gain"], "body": body}},
    }
    forward = [
        f"h = {CHECKPOINT}(self.inner, self.a(x), gain=3, use_reentrant=False, debug=False)",
        f"h = {CHECKPOINT}(F.gelu, h, use_reentrant=True)",
        f"return h + {CHECKPOINT}(self.cut_off, x, use_reentrant=True)",
    ]
    training = {"loss": "output.square().sum()", "optimizers": [{"type": "SGD", "lr": PROBE_RATE}]}
    Case(
        description({"x": {"shape": [4, 5]}}, forward, module, **training), tmp_path
    ).check_gradients()


@pytest.mark.parametrize(("body", "name"), [(1, "running_mean|num_batches_tracked"), (10, "last")])
def test_a_change_that_pytorch_would_make_twice_is_refused(body, name, tmp_path):
    doc = description(
        {"x": {"shape": [3, 4, WIDTH]}},
        [f"return {CHECKPOINT}(self.block, x, use_reentrant=False)"],
        {"layers": {"block": {"type": "Block"}}},
    )
    doc["modules"]["Block"] = block(BODIES[body])
    run(MLOWER, "check", write(doc, tmp_path))
    doc |= {"loss": "output.sum()", "optimizers": [{"type": "SGD", "lr": 1}]}
    done = refused(["twice in a step", "--memory"], MLOWER, "check", write(doc, tmp_path))
    assert re.search(name, done.stderr)


@pytest.mark.parametrize(
    ("forward", "flags", "words"),
    [
        ("x", ["--memory", "1G"], "`--memory` limits training"),
        ("x", ["--memory", "0"], "--memory"),
        ("x", ["--memory", "2GB"], "--memory"),
        (f"{CHECKPOINT}(F.gelu, x, approximate='tanh')", [], "use_reentrant=False"),
        (f"{CHECKPOINT}(F.gelu, x, use_reentrant=False, context_fn=F.gelu)", [], "`context_fn`"),
        (f"{CHECKPOINT}(x, x)", [], "cannot be called"),
    ],
)
def test_refusals(forward, flags, words, tmp_path):
    path = write(description({"x": {"shape": [2]}}, [f"return {forward}"]), tmp_path)
    done = attempt(MLOWER, "dump", path, *flags)
    assert done.returncode != 0 and words in done.stderr
