"""Compares what an exported model computes with the PyTorch module itself."""

import copy
import json
import re

import pytest
import torch
from mlower import export, load
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, PROBE_RATE, agree, run
from torch import nn


def widen(tensor):
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def check(model, inputs, folder, key="output", loose=None, tolerance=1e-4, verify=False):
    """Outputs, gradients and buffers. `loose` names the layers kept outside the model's tree."""
    registered, loose = copy.deepcopy(model), nn.ModuleDict(loose)
    for name, layers in loose.items():
        setattr(registered, name, copy.deepcopy(layers))

    def result(wide, training):
        side, convert = copy.deepcopy(registered).train(training), widen if wide else torch.clone
        side._apply(convert)  # `.double()` skips complex parameters, and `.to` makes them real.
        torch.set_default_dtype(torch.float64 if wide else torch.float32)
        out = side(**{k: convert(v) for k, v in inputs.items()})
        torch.set_default_dtype(torch.float32)
        return side, out if torch.is_tensor(out) else out[key]

    def step(wide):
        side, out = result(wide, training=True)
        (out * weight).sum().backward()
        named = side.named_parameters()
        gradients = {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in named}
        return gradients, side.state_dict()

    exact, single = (result(wide, training=False)[1].detach() for wide in (True, False))
    weight, path, binary = torch.randn(single.shape), folder / "net.json", folder / "net"
    optimizer = torch.optim.SGD([*model.parameters(), *loose.parameters()], lr=PROBE_RATE)
    training = {"targets": {"weight": weight}, "loss": f"({key} * weight).sum()"}
    # The examples are not the data, so that a mask frozen into the description shows.
    examples = {k: v.roll(1, 0) for k, v in inputs.items()}
    mode, before = model.training, copy.deepcopy(model.state_dict())
    export(
        model,
        path,
        inputs=examples,
        outputs=[key],
        optimizers=[optimizer],
        **training,
        verify=verify,
    )
    assert model.training == mode, "export changed the model's mode"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    run(MLOWER, "build", path, "-o", binary, "--device", DEVICE)
    save_file(inputs | {"weight": weight}, folder / "data.safetensors")
    files = ["--weights", folder / "net.safetensors", "--data", folder / "data.safetensors"]

    run(binary, "infer", *files, "--out", folder / "out.safetensors")
    agree(key, load_file(folder / "out.safetensors")[key], exact, single, 2e-5)
    run(binary, "train", *files, "--steps", 1, "--save", folder / "trained.safetensors")
    trained, start = load_file(folder / "trained.safetensors"), registered.state_dict()
    (exact, exact_state), (single, single_state) = step(True), step(False)
    floor = 1e-6 * max(g.norm() for g in exact.values())
    for name in exact:
        got = (widen(start[name]) - trained[name]) / PROBE_RATE
        agree(f"gradient of {name}", got, exact[name], single[name], tolerance, floor)
    for name in sorted(start.keys() & dict(registered.named_buffers())):
        agree(name, trained[name], exact_state[name], single_state[name], 1e-4, floor=1e-6)
    return path


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def plain_defaults():
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(0)


class Function(nn.Module):
    """A linear layer, and then any function of the module and its result."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.fc = function, nn.Linear(6, 6)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, self.fc(x))


def described(model, folder, **options):
    """The description, without the origins of its statements."""
    export(model, folder / "net.json", **options, verify=False)
    return json.loads(re.sub(r'  # [\w.]+:\d+"', '"', (folder / "net.json").read_text()))


def squared_error(output, y):
    return (output - y).square().mean()


def follows_pytorch(make, folder, training=lambda model: {}, steps=3):
    """Trains and infers in turn beside a second model from `make`, since a copy would lose hooks.

    The model maps [4, 6] to [4, 6]. `training(model)` gives further arguments of `export`; `eager`
    among them is the loss as a function of the model, the output and the target.
    """

    def start():
        plain_defaults()
        model = make()
        usual = {"loss": squared_error, "optimizers": [torch.optim.SGD(model.parameters(), 0.02)]}
        return model, usual | training(model)

    def batch():
        return torch.randn(4, 6), torch.randn(4, 6)

    (model, given), (x, y) = start(), batch()
    given.pop("eager", None)
    export(model, folder / "net.json", {"x": x}, targets={"y": y}, **given, verify=False)
    net, (model, given) = load(folder / "net.json", device=DEVICE), start()
    score = given.get("eager", lambda model, output, y: squared_error(output, y))
    for step in range(steps):
        x, y = batch()
        model.zero_grad()
        loss = score(model, model(x.clone()), y)
        loss.backward()
        if "clip_grad_norm" in given:
            nn.utils.clip_grad_norm_(model.parameters(), given["clip_grad_norm"])
        for stepper in (*given["optimizers"], *given.get("schedulers", ())):
            stepper.step()
        assert net.train_step(x=x, y=y) == pytest.approx(loss.item(), rel=1e-4), f"step {step}"
    weights = {name: torch.from_numpy(array) for name, array in net.state_dict().items()}
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=1e-4, atol=1e-5)
    model.eval()
    for x in batch():
        torch.testing.assert_close(net(x), model(x.clone()).detach(), rtol=1e-4, atol=1e-5)
    return net
