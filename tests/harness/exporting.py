"""Holds what an exported model computes against the PyTorch module itself."""

import copy

import torch
from mlower import export
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, PROBE_RATE, agree, run
from torch import nn


def widen(tensor):
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def check(model, inputs, folder, key="output", loose=None, tolerance=1e-4):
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
    export(model, path, inputs=examples, outputs=[key], optimizers=[optimizer], **training)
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
