"""What Python does beside the trace is carried over, or refused at its line."""

import copy
import dataclasses
import functools
import inspect
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import Function, described, follows_pytorch, plain_defaults
from mlower import Error, ExportError, export, load
from mlower.exporter.snapshot import Snapshot
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

defaults = pytest.fixture(autouse=True)(plain_defaults)


@dataclasses.dataclass(slots=True)
class Meter:
    mean: torch.Tensor


def keeps_tensors():
    total = torch.zeros(6)

    def forward(self, h):
        now = h.detach()
        self.mean = 0.5 * self.mean + now.mean(0)
        self.totals += now[:2]
        self.carry = (self.carry[1], now.sum(0))
        self.meter.mean = self.meter.mean.lerp(now[0], 0.5)
        self.table["top"][0].data = torch.maximum(self.table["top"][0].data, now[1])
        total.add_(now[2])
        if self.training:
            self.seen = now[3]
        kept = self.mean + self.start + self.first + self.carry[0] + self.meter.mean
        return h * self.tied[0] + 0.1 * (kept + self.table["top"][0] + total + self.last())

    model = Function(forward, start=nn.Buffer(torch.randn(6)), totals=nn.Buffer(torch.zeros(2, 6)))
    model.mean, model.first, model.tied = model.start, model.totals[0], model.fc.weight.t()
    model.carry, model.meter = (torch.zeros(6), torch.ones(6)), Meter(torch.zeros(6))
    model.table, model.seen = {"top": [torch.zeros(6)]}, torch.zeros(6)
    model.last = lambda: 0 if model.training else model.seen
    return model


def keeps_caches():
    def forward(self, h):
        if self.mask is None:
            self.mask = torch.ones(6)
            self.mask[::2] = 0.5
        ramp = self.ramps.setdefault(h.shape[1], torch.linspace(0, 1, h.shape[1]))
        self.width, self.note = h.shape[1], h.mean()
        parts = h.split(self.sizes.tolist(), 1)
        scale = 2 if (self.mask < 1).any() else 3
        skips = self.training and torch.rand([]) < 0.0
        return h if skips else torch.cat(parts[::-1], 1) * self.mask * scale + ramp + self.ones(6)

    members = {"ones": functools.cache(torch.ones), "sizes": nn.Buffer(torch.tensor([2, 4]))}
    return Function(forward, mask=None, ramps={}, width=0, **members)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain, limit):
        context.save_for_backward(x, gain)
        context.limit = limit
        return x.sign() * gain, x.abs()

    @staticmethod
    def backward(context, slope, other):
        x, gain = context.saved_tensors
        return slope * gain * (x.abs() < context.limit) + other / 2, slope * x, None


clipped = Clipped.apply


def has_gradients_of_its_own():
    def forward(self, h):
        early = h.tanh()
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient * self.gain.detach())
            h.register_hook(lambda gradient: gradient + 0.01)
        signs, sizes = clipped(h, self.gain, 0.7)
        return checkpoint(self.last, early + signs + sizes, use_reentrant=True)

    model = Function(forward, gain=nn.Parameter(torch.rand(6)), last=nn.Linear(6, 6))
    model.last.weight.register_hook(torch.triu)
    return model


def differentiates():
    def forward(self, h):
        self.energy.to(h.device)
        with torch.enable_grad():
            place = h.detach().requires_grad_()
            energy = self.energy(place).tanh().sum() * self.energy.weight.scale
            (force,) = torch.autograd.grad(energy, place, create_graph=self.training)
        self.note = force
        return F.linear(h, self.energy.weight.to(h.dtype)) + force

    model = Function(forward, energy=nn.Linear(6, 6))
    model.energy.weight.scale = 2.0
    return model


def has_hooks():
    layers = [nn.Linear(6, 6) for _ in range(4)]
    nn.utils.spectral_norm(layers[0])
    parametrizations.spectral_norm(layers[1])
    prune.l1_unstructured(layers[2], "weight", 0.5)
    layers[3].register_forward_hook(lambda layer, args, result: result + args[0])
    model = Function(lambda self, h: self.chain(h), chain=nn.Sequential(*layers))
    model.register_forward_pre_hook(lambda model, args: args[0] * 2)
    return model


def changes_its_layers():
    def forward(self, h):
        if self.training:
            with torch.no_grad():
                slow, fast = [*self.teacher.parameters()], [*self.fc.parameters()]
                torch._foreach_lerp_(slow, fast, 0.5)
        with torch.inference_mode():
            fixed = self.fc(h)
        self.fc.requires_grad_(False)
        h = h + self.fc(h) + fixed.clone()
        self.fc.requires_grad_(True)
        h = torch.func.functional_call(self.fc, {"weight": self.fc.weight * 2}, h)
        self.late.eval()
        h = self.encoder(h)
        return self.same(self.norm(h)) + self.late(h) + self.held(h) + self.teacher(h)

    norm, teacher = nn.BatchNorm1d(6, momentum=None), nn.Linear(6, 6).requires_grad_(False)
    others = {"late": nn.BatchNorm1d(6), "held": nn.BatchNorm1d(6).eval()}
    others["encoder"] = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.5)
    for part in others["encoder"].children():
        part.eval()
    return Function(forward, norm=norm, same=norm, teacher=teacher, **others)


@pytest.mark.filterwarnings("ignore:these are in evaluation mode")
@pytest.mark.parametrize(
    "make",
    [
        keeps_tensors,
        keeps_caches,
        has_gradients_of_its_own,
        differentiates,
        has_hooks,
        changes_its_layers,
    ],
)
def test_carried_over(make, tmp_path):
    follows_pytorch(make, tmp_path)


def test_a_module_in_evaluation_mode_is_named(tmp_path):
    model = Function(lambda self, h: self.part(h), part=nn.Sequential(nn.Dropout()).eval())
    with pytest.warns(UserWarning, match="model trains: `part`;"):
        document = described(model, tmp_path, inputs=torch.ones(2, 6))
    assert document["modules"]["Function"]["layers"]["part"]["layers"][0]["training"] is False


def test_checks_are_carried_over(tmp_path):
    def forward(self, h):
        torch._assert_async((h.abs() < 50).all(), "too large")
        # By name, since any use of TorchDynamo in this process turns the default off.
        normal = torch.distributions.Normal(h, self.spread[: self.count.item()], validate_args=True)
        return normal.log_prob(h)

    buffers = {"spread": nn.Buffer(torch.ones(9)), "count": nn.Buffer(torch.tensor(6))}
    model, x = Function(forward, **buffers), torch.ones(2, 6)
    export(model, tmp_path / "net.json", x, verify=False)
    net, weights = load(tmp_path / "net.json"), model.state_dict()
    torch.testing.assert_close(net(x), model(x).detach())
    with pytest.raises(Error, match="too large"):
        net(x * 1e4)
    for change, words in (
        ({"spread": -model.spread}, "constraint"),
        ({"count": x[0, 0].long()}, "`count` differs"),
    ):
        net.load_state_dict(weights | change)
        with pytest.raises(Error, match=words):
            net(x)


HISTORY = []


def counts(self, h):
    self.helper.calls += 1  # here
    return h


def appends_to_a_global(self, h):
    HISTORY.append(h.detach())  # here
    return h / len(HISTORY)


def starts_from_none(self, h):
    if self.last is not None:
        h = h + self.last
    self.last = h.detach()  # here
    return h


def initializes_once(self, h):
    if self.last is None:
        self.shift.copy_(h.detach().mean(0))
        self.last = True  # here
    return h - self.shift


def tells_evaluation(self, h):
    if self.training:
        self.last = True  # here
    return h if self.last else -h


def replaces_a_parameter(self, h):
    self.fc.bias = nn.Parameter(h.detach().mean(0))  # here
    return h


def writes_through_an_alias(self, h):
    self.shift.add_(1)
    h = h + self.other
    self.other = h.detach().mean(0)  # here
    return h


def draws_in_python(self, h):
    return h * random.random()  # here


def draws_in_numpy(self, h):
    return h * self.helper.generator.normal()  # here


def seeds(self, h):
    torch.manual_seed(0)  # here
    return F.dropout(h)


def leaves_pytorch(self, h):
    return torch.from_numpy(np.unwrap(h.detach().numpy()))  # here


def does_not_fit(self, h):
    return self.fc(h[:, :2])  # here


REFUSED = {
    counts: "changes `helper.calls`, and does so at every call",
    appends_to_a_global: "changes `.*HISTORY.1`",
    starts_from_none: "changes `last`, and a later call depends on that",
    initializes_once: "changes `last`, and a later call depends on that",
    tells_evaluation: "changes `last`, and a later call depends on that",
    replaces_a_parameter: "changes `fc.bias`, which is a parameter",
    writes_through_an_alias: "`shift` shares its memory with `other`",
    draws_in_python: "random generator",
    draws_in_numpy: "random generator",
    seeds: "random generator",
    leaves_pytorch: "numpy",
    does_not_fit: "tracing failed",
}


def python_state(model):
    generators = (random.getstate(), model.helper.generator.bit_generator.state)
    attributes = [copy.copy(vars(module)) for module in model.modules()]
    tensors = {name: (id(v), v.tolist()) for name, v in model.state_dict(keep_vars=True).items()}
    return repr((generators, torch.get_rng_state().tolist(), attributes, tensors, HISTORY))


@pytest.mark.parametrize("forward", REFUSED)
def test_refused_at_its_line_with_all_left_as_it_was(forward, tmp_path, capfd):
    helper = types.SimpleNamespace(calls=0, generator=np.random.default_rng(0))
    model = Function(forward, helper=helper, last=None, shift=nn.Buffer(torch.zeros(6)))
    model.other = model.shift
    lines, first = inspect.getsourcelines(forward)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    before = python_state(model)
    with pytest.raises(ExportError, match=rf"state\.py:{line}: .*{REFUSED[forward]}"):
        export(model, tmp_path / "net.json", torch.ones(2, 6), loss="output.sum()", verify=False)
    assert python_state(model) == before
    assert (list(tmp_path.iterdir()), capfd.readouterr()) == ([], ("", ""))


def test_a_model_with_no_loss_need_not_trace_in_training(tmp_path):
    model = Function(lambda self, h: h * random.random() if self.training else h)
    forward = described(model, tmp_path, inputs=torch.ones(2, 6))["modules"]["Function"]["forward"]
    assert forward[0].startswith("assert not self.training") and forward[1:] == [
        "return self.fc(x)"
    ]


def test_a_rewritten_assert_does_not_lead_into_the_tool_that_rewrote_it():
    def checks(x):
        assert x > 0

    assert "@pytest_ar" in checks.__code__.co_names
    assert Snapshot([checks]).functions() == [checks]
