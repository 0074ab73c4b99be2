"""The arguments of `mlower.export`, and the files that it writes."""

import dataclasses
import functools
import json
import math
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import Function, described, follows_pytorch, plain_defaults, squared_error
from mlower import ExportError, export, load
from mlower.exporter.formulas import formula_for
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, run
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

defaults = pytest.fixture(autouse=True)(plain_defaults)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


class Structured(nn.Module):
    def forward(self, pair, many, scale=1.0, mask=None, **rest):
        total = pair.left - pair.right * many[0] + many[1]["key"] * scale
        return Pair(total + rest["b"], rest["a"] if mask is None else total)


def test_structured_inputs_come_in_the_order_of_forward(tmp_path):
    names = ["pair_left", "pair_right", "many_0", "many_1_key", "a", "b"]
    flat = {name: torch.randn(3, 2) for name in names}
    left, right, first, second, a, b = flat.values()
    inputs = {"b": b, "a": a, "scale": 2.5, "many": [first, {"key": second}], "mask": None}
    inputs["pair"] = Pair(left, right)
    (tmp_path / "net.json").write_text(json.dumps({"inputs": {"b": {}, "a": {}}}))
    with pytest.warns(UserWarning, match="order of the inputs .* from b, a to"):
        assert list(described(Structured(), tmp_path, inputs=inputs)["inputs"]) == names
    torch.testing.assert_close(load(tmp_path / "net.json")(**flat), vars(Structured()(**inputs)))


def test_half_weights_keep_their_type_and_compute_in_float32(tmp_path):
    model = Function(lambda self, h: h * self.gain, gain=nn.Parameter(torch.randn(6))).bfloat16()
    x = torch.randn(2, 6).bfloat16()
    export(model, tmp_path / "net.json", x, verify=False)
    torch.testing.assert_close(load_file(tmp_path / "net.safetensors"), dict(model.state_dict()))
    torch.testing.assert_close(load(tmp_path / "net.json")(x.float()), model.float()(x.float()))


def leaves_a_penalty():
    def forward(self, h):
        self.penalty = h.square().mean()
        return self.head(h)

    return Function(forward, head=nn.Linear(6, 6))


class Centred(nn.Module):
    """Has state of its own, and reads the model's."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, model, output, y):
        self.centre = self.centre.lerp(y.mean(0), 0.5)
        error = squared_error(output, y - self.centre) + model.head(y).mean()
        return error + model.penalty + sum(each.square().sum() for each in model.parameters()) / 50


def test_a_loss_that_is_a_module(tmp_path):
    def training(model):
        return {"loss": Centred(), "eager": Centred(), "clip_grad_norm": 0.3}

    follows_pytorch(leaves_a_penalty, tmp_path, training)


def test_text_reads_what_forward_set_and_metrics_may_be_functions(tmp_path):
    def hits(output, y):
        signs = output.sign()
        signs[:, 0] = 1
        return (signs == y.sign()).sum().item() / y.numel()

    model, data = leaves_a_penalty(), {"x": torch.randn(4, 6), "y": torch.rand(4, 6)}
    weighted = nn.BCEWithLogitsLoss(pos_weight=torch.rand(6))
    scorers = {"loss": "output.mean() + self.penalty", "metrics": {"hits": hits, "bce": weighted}}
    described(model, tmp_path, inputs=data["x"], targets={"y": data["y"]}, **scorers)
    save_file(data, tmp_path / "data")
    run(MLOWER, "build", tmp_path / "net.json", "-o", tmp_path / "net", "--device", DEVICE)
    files = ["--weights", tmp_path / "net.safetensors", "--data", tmp_path / "data"]
    report, output = (
        json.loads(run(tmp_path / "net", "eval", *files, "--json").stdout),
        model(data["x"]),
    )
    expected = [output.mean() + model.penalty, hits(output, data["y"]), weighted(output, data["y"])]
    got = [report[name] for name in ("loss", "hits", "bce")]
    assert got == pytest.approx([torch.as_tensor(each).item() for each in expected], rel=1e-5)


def test_schedulers_go_on_from_where_they_stand(tmp_path):
    def make():
        return nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)))

    def training(model):
        kinds = (functools.partial(SGD, momentum=0.5, nesterov=True), AdamW, RMSprop)
        optimizers = [kind(layer.parameters()) for kind, layer in zip(kinds, model, strict=True)]
        schedulers = [lr_scheduler.OneCycleLR(each, 0.02, 12) for each in optimizers[:2]]
        cycle = {"step_size_up": 2, "base_momentum": 0.0}
        schedulers.append(lr_scheduler.CyclicLR(optimizers[2], 0.001, 0.01, **cycle))
        with pytest.warns(UserWarning, match="before `optimizer.step"):
            schedulers[1].step()
        return {"optimizers": optimizers, "schedulers": schedulers, "total_steps": 8}

    follows_pytorch(make, tmp_path, training, steps=8)


SCHEDULES = {
    "warm-up and cosine": lambda t: min(t / 500, (1 + math.cos(math.pi * t / 100_000)) / 2),
    "inverse root": lambda t: min((t + 1) ** -0.5, (t + 1) * 4000**-1.5),
    "stairs": lambda t: 0.1 * 0.5 ** (t // 30_000),
    "cycles": lambda t: 0.01 + abs(t % 20 - 10) / 100,
    "decay": lambda t: 0.9999**t,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_long_schedule_is_a_short_formula_whose_last_value_holds(name):
    values = [SCHEDULES[name](step) for step in range(100_000)]
    formula = formula_for(values)
    assert len(formula) < 3000
    steps, code = [*range(0, 100_000, 97), 99_999], compile(formula, "lr", "eval")
    got = [eval(code, {"step": step}) for step in [*steps, 123_456]]
    np.testing.assert_allclose(got, [values[step] for step in [*steps, -1]], 3e-8, 2e-12)


def stepped(optimizer):
    optimizer.param_groups[0]["params"][0].grad = torch.ones(6, 6)
    optimizer.step()
    return {}


def kept(thing, holder=[]):  # noqa: B006
    holder[:] = [thing]
    return {}


MISTAKES = {
    "schedulers=\\[\\]": lambda optimizer: kept(lr_scheduler.StepLR(optimizer, 2)),
    "was not given": lambda optimizer: kept(lr_scheduler.ReduceLROnPlateau(optimizer)),
    "needs a value": lambda optimizer: {"schedulers": lr_scheduler.ReduceLROnPlateau(optimizer)},
    "need `total_steps`": lambda optimizer: {"schedulers": lr_scheduler.StepLR(optimizer, 2)},
    "its state": stepped,
    "step hook": lambda optimizer: kept(optimizer.register_step_post_hook(lambda *_: None)),
    "takes `wanted`": lambda optimizer: {"loss": lambda output, wanted: output.sum()},
    "`wanted`": lambda optimizer: {"loss": "F.mse_loss(output, wanted)"},
    "one number": lambda optimizer: {"loss": lambda output: F.relu(output)},
    "a class": lambda optimizer: {"loss": nn.MSELoss},
    "list of names": lambda optimizer: {"outputs": [0]},
    "is a dictionary": lambda optimizer: {"metrics": [F.mse_loss]},
    "is one such as": lambda optimizer: {"optimizers": Adam},
    "above 0": lambda optimizer: {"clip_grad_norm": 0},
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_are_refused(words, tmp_path):
    model = nn.Linear(6, 6)
    optimizer = Adam(model.parameters())
    given = {"loss": "output.sum()", "optimizers": optimizer} | MISTAKES[words](optimizer)
    with pytest.raises(ExportError, match=rf"arguments\.py:\d+: .*{words}"):
        export(model, tmp_path / "net.json", torch.ones(2, 6), **given)
    assert list(tmp_path.iterdir()) == []


def test_only_an_exports_weights_are_replaced(tmp_path):
    def run_export():
        export(nn.Linear(2, 2), tmp_path / "model.json", torch.ones(1, 2), verify=False)
        return {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}

    for kept_as in ("model.safetensors.old", "model.safetensors.old2"):
        save_file({kept_as: torch.ones(1)}, tmp_path / "model.safetensors")
        with pytest.warns(UserWarning, match=f"kept as .*{kept_as}`"):
            names = run_export()
        assert list(load_file(tmp_path / kept_as)) == [kept_as]
    for name in names:
        (tmp_path / name).chmod(0o600)
    assert run_export() == dict.fromkeys(names, 0o600)


ODD_SOURCE = """def forward(self, h):
    h = h.tanh()
    return h + h.clone().uniform_(-2, 3) if self.training else h * h
"""


def test_each_statement_ends_in_its_origin(tmp_path):
    (source := tmp_path / 'a\n"b # c.py').write_text(ODD_SOURCE)
    model = Function(runpy.run_path(str(source))["forward"])
    export(model, tmp_path / "net.json", torch.ones(2, 6), verify=False)
    first, *rest = json.loads((tmp_path / "net.json").read_text())["modules"]["Function"]["forward"]
    assert first.endswith("tanh()  # a__b___c.py:2")
    assert rest and all(statement.endswith("  # a__b___c.py:3") for statement in rest)
