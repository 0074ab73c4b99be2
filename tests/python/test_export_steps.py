"""`train_step` and `entries` of `mlower.export`, against the Python functions themselves."""

import copy
import json

import mlower
import pytest
import torch
import torch.nn.functional as F
from exporting import plain_defaults
from torch import nn


@pytest.fixture(autouse=True)
def defaults():
    plain_defaults()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh()).view(len(x))


class Rivals(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.critic = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), Critic()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("velocity", torch.zeros(3, 4))

    def forward(self, x):
        return self.net(x)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(context, slope):
        return slope * context.saved_tensors[0].cos() / 2


def adversarial(model, x, y, g, d):
    fake = Halved.apply(model(x))
    between = (y + fake.detach()).requires_grad_()
    (slope,) = torch.autograd.grad(model.critic(between).sin().sum(), between, create_graph=True)
    penalty = slope.square().mean()
    d.zero_grad()
    (model.critic(fake.detach()).square().mean() - model.critic(y)[0] + penalty).backward()
    d.step()
    for parameter in model.critic.parameters():
        parameter.data.clamp_(-0.4, 0.4)
    model.critic.requires_grad_(False)
    g.zero_grad()
    (loss := model.critic(fake).exp().mean()).backward()
    model.critic.requires_grad_(True)
    norm = nn.utils.clip_grad_norm_(model.net.parameters(), 0.01)
    g.step()
    return {"penalty": penalty, "loss": loss, "norm": norm}


def by_hand(model, x, y, g, d):
    """Sharpness-aware, on an update of its own, with an averaged teacher."""
    F.mse_loss(model(x), y).backward()
    trained = [each for each in model.parameters() if each.grad is not None]
    with torch.no_grad():
        nudges = [0.3 * each.grad for each in trained]
        torch._foreach_add_(trained, nudges)
    model.zero_grad()
    loss = F.mse_loss(model(x), y + model.teacher(x), reduction="none")
    loss.backward(torch.ones_like(loss) / 9)
    with torch.no_grad():
        model.velocity.lerp_(trained[0].grad, 0.5)
        trained[0].grad = model.velocity.clone()
        for each, nudge, slow in zip(trained, nudges, model.teacher.parameters(), strict=True):
            each -= nudge + 0.1 * each.grad
            slow.lerp_(each, 0.2)
            each.grad.zero_()
    return loss.mean()


def learning_to_learn(model, x, y, g, d):
    fast = dict(model.net.named_parameters())
    inner = F.mse_loss(torch.func.functional_call(model.net, fast, (x[:3],)), y[:3])
    slopes = torch.autograd.grad(inner, list(fast.values()), create_graph=True)
    fast = {name: each - slope for (name, each), slope in zip(fast.items(), slopes, strict=True)}

    def closure():
        g.zero_grad(set_to_none=False)
        outer = F.mse_loss(torch.func.functional_call(model.net, fast, (x[3:],)), y[3:])
        outer.backward(inputs=[model.net[0].weight])
        return outer

    return g.step(closure)


def skipping(model, x, y, g, d):
    model.zero_grad()
    (loss := F.mse_loss(model(x), y)).backward()
    if y[0, 0] > 0:
        g.zero_grad()
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    for parameter in model.net[0].parameters():
        if y[1, 0] > 0:
            parameter.grad = None
    nn.utils.clip_grad_norm_(model.parameters(), 0.08)
    g.step()
    return loss


def prepared(step, model):
    g = torch.optim.SGD(model.net.parameters(), 0.3, momentum=0.5)
    d = torch.optim.Adam(model.critic.parameters(), 0.02, eps=1e-3)
    return (lambda model, x, y: step(model, x, y, g, d)), [g, d]


def batch(rows=6):
    return {"x": torch.randn(rows, 4), "y": torch.randn(rows, 3)}


def export_step(step, model, path):
    (function, optimizers), (x, y) = prepared(step, model), batch().values()
    mlower.export(model, path, x, targets={"y": y}, optimizers=optimizers, train_step=function)
    return json.loads(path.read_text())


@pytest.mark.parametrize("step", [adversarial, by_hand, learning_to_learn, skipping])
def test_a_step_trains_as_its_function_does(step, tmp_path):
    model = Rivals()
    if step is learning_to_learn:
        model.net[0].bias.register_hook(lambda slope: slope * 2)
    doc = export_step(step, model, tmp_path / "net.json")
    rows = {"batch": 8} if step is not learning_to_learn else {}
    net = mlower.load(tmp_path / "net.json", set=rows, allow="no-gradient")
    function, _ = prepared(step, model)
    for _ in range(4):
        data = batch(*rows.values())
        result = function(model, **data)
        loss = result["loss"] if isinstance(result, dict) else result
        assert net.train_step(**data) == pytest.approx(loss.item(), rel=1e-4)
    got = {name: torch.as_tensor(value) for name, value in net.state_dict().items()}
    torch.testing.assert_close(got, dict(model.state_dict()), rtol=1e-3, atol=1e-4)
    if step is adversarial:
        assert doc["train_step"][-1].startswith("return {'loss': ")
        assert "'penalty': penalty" in doc["train_step"][-1]
        assert "optimizer_1.step()  # test_export_steps.py:" in "\n".join(doc["train_step"])


def forgetful(model, x, y, g, d):
    (loss := F.mse_loss(model(x), y)).backward()
    g.step()
    return loss


def silent(model, x, y, g, d):
    forgetful(model, x, y, g, d)


def rate_dependent(model, x, y, g, d):
    return forgetful(model, x * g.param_groups[0]["lr"], y, g, d)


def accumulating(model, x, y, g, d):
    (loss := F.mse_loss(model(x), y)).backward()
    if loss > 1000:
        g.step()
        g.zero_grad()
    return loss


def setting_the_rate(model, x, y, g, d):
    g.param_groups[0]["lr"] = 0.01
    return forgetful(model, x, y, g, d)


def reading_the_state(model, x, y, g, d):
    for state in g.state.values():
        state["momentum_buffer"].mul_(0.5)
    return forgetful(model, x, y, g, d)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (forgetful, "clear every gradient"),
        (accumulating, "gradients that an earlier call has left"),
        (setting_the_rate, "changes an optimizer's `lr`"),
        (reading_the_state, "an optimizer's `state`"),
        (silent, "must return the loss"),
        (rate_dependent, "`lr`"),
    ],
)
def test_a_step_that_is_refused(step, words, tmp_path):
    with pytest.raises(mlower.ExportError, match=words) as caught:
        export_step(step, Rivals(), tmp_path / "net.json")
    assert caught.value.line.file == __file__ and list(tmp_path.iterdir()) == []


def test_a_hooked_parameter_that_is_used_after_its_update(tmp_path):
    (model := Rivals()).net[0].bias.register_hook(torch.neg)
    with pytest.raises(mlower.ExportError, match="`net.0.bias` has a gradient hook"):
        export_step(by_hand, model, tmp_path / "net.json")


class Coder(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.encoder, self.decoder, self.memory = Critic(), nn.Linear(1, 3), memory

    def remember(self, x):
        self.memory = self.encoder(x).mean() + (0 if self.memory is None else self.memory / 2)

    def decode(self, z, gains):
        image = self.decoder(z + (0 if self.memory is None else self.memory)) * gains["all"]
        return {"image": image, "size": image.norm(dim=1)}

    def forward(self, x):
        return self.decode(self.encoder(x)[:, None], {"all": 1})["image"]


def test_entries_share_weights_and_state():
    model, x = Coder(torch.zeros([])).eval(), torch.randn(4, 3)
    inputs = {"z": torch.randn(2, 1), "gains": {"all": torch.randn(3)}}
    entries = {
        "remember": (model.remember, x[:3]),
        "decode": (Coder.decode, inputs),
        "encode": (model.encoder, x, ["code"]),
        "recall": (lambda model: model.memory + 0, {}),
    }
    net = mlower.compile(model, x, entries=entries, set={"batch": 2})
    with torch.no_grad():
        for rows in (x[:3], x[1:]):
            assert net.run("remember", x=rows) == {}
            model.remember(rows)
            torch.testing.assert_close(net.run("decode", **inputs), model.decode(**inputs))
            torch.testing.assert_close(net(x[:2]), model(x[:2]))
        torch.testing.assert_close(net.run("encode", x=x[:2]), model.encoder(x[:2]))
    assert net.run("recall") == pytest.approx(model.memory.item(), rel=1e-5)


def test_state_that_an_entry_would_lose_is_refused(tmp_path):
    def remember(model, x):
        model.memory = model.encoder(x).mean()

    with pytest.raises(mlower.ExportError, match="differs from PyTorch's"):
        x = torch.randn(4, 3)
        mlower.export(Coder(None), tmp_path / "net.json", x, entries={"remember": (remember, x)})
