"""One table of what PyTorch lets mix, for the check of Python programs and the `devices` pass."""

import contextlib
import json
import re

import mlower
import pytest
import torch
import torch.nn.functional as F
from support import MLOWER, attempt, write

# A name says its device (gpu, cpu, or the other GPU), and then if it is a scalar, a vector,
# indices or a mask.
DEVICES = {"g": "cuda:0", "c": "cpu", "o": "cuda:1"}
KINDS = {
    "": ([3, 3], "float32"),
    "s": ([], "float32"),
    "v": ([3], "float32"),
    "i": ([3], "int64"),
    "m": ([3, 3], "bool"),
}
GPU, CPU, STOPS = "cuda:0", "cpu", "stops"

# Statements, and the device of `y` after them.
TABLE = {
    # Elementwise operations take a CPU scalar, and nothing else from another device.
    "y = g + g": GPU,
    "y = g + c": STOPS,
    "y = g + o": STOPS,
    "y = g * cs": GPU,
    "y = cs - g": GPU,
    "y = gs / cs": GPU,
    "y = cs.exp() * 2 + g": GPU,
    "y = cs + cs": CPU,
    "y = g + cv[:1]": STOPS,
    "y = g + cv[0]": GPU,
    "y = g + cs.expand(3, 3)": STOPS,
    "y = c * gs": STOPS,
    "y = g * os": STOPS,
    "y = g > cs": GPU,
    "y = cs ** g": GPU,
    "y = torch.maximum(g, cs)": GPU,
    "y = torch.where(gm, g, cs)": GPU,
    "y = torch.where(cs > 0, g, g)": GPU,
    "y = torch.where(cm, g, g)": STOPS,
    "y = torch.lerp(g, g, cs)": GPU,
    "y = torch.addcmul(g, g, cs)": GPU,
    "y = F.l1_loss(gs, cs)": GPU,
    "y = F.binary_cross_entropy_with_logits(g, g, pos_weight=cs)": GPU,
    "y = F.binary_cross_entropy_with_logits(g, g, pos_weight=cv)": STOPS,
    "y = g.clone(); y += cs": GPU,
    "y = cs.clone(); y += gs": STOPS,
    "y = g.masked_fill(gm, cs)": GPU,
    "y = g.masked_fill(cm, 0.0)": STOPS,
    # These refuse even a scalar.
    "y = g.clamp(min=cs)": STOPS,
    "y = torch.logaddexp(g, cs)": STOPS,
    "y = torch.addcdiv(g, g, cs)": STOPS,
    "y = F.mse_loss(gs, cs)": STOPS,
    "y = torch.stack([gs, cs])": STOPS,
    # Subscripts take CPU indices, and the named functions do not.
    "y = g[ci]": GPU,
    "y = g[gi, ci]": GPU,
    "y = g[oi]": STOPS,
    "y = c[gi]": STOPS,
    "y = c[gi[0]]": CPU,
    "y = g.index_select(0, ci)": STOPS,
    "y = g.gather(0, ci[None])": STOPS,
    "y = g.index_add(0, ci, g)": STOPS,
    "y = F.embedding(ci, g)": STOPS,
    # A write into a slice is a copy. A write through indices is not.
    "y = g.clone(); y.copy_(c)": GPU,
    "y = g.clone(); y[0] = cv": GPU,
    "y = c.clone(); y[:, :] = g": CPU,
    "y = c.clone(); y[0, 0] = gs": CPU,
    "y = g.clone(); y[0] += cv": STOPS,
    "y = g.clone(); y[ci] = g": GPU,
    "y = g.clone(); y[gi] = cs": GPU,
    "y = g.clone(); y[gi] = c": STOPS,
    "y = g.clone(); y[cm] = 0.0": GPU,
    "y = c.clone(); y[gi] = g": STOPS,
    # Only a shape is read.
    "y = g.view_as(c)": GPU,
    "y = cv.expand_as(g)": CPU,
    # Moves, and tensors that follow another.
    "y = c.to(g)": GPU,
    "y = c.type_as(g)": GPU,
    "y = g.to(c.device)": CPU,
    "y = g.new_ones(3) + torch.zeros_like(g)": GPU,
    "y = torch.zeros_like(c) + g": STOPS,
    # Everything else.
    "y = g @ c": STOPS,
    "y = torch.cat([g, c])": STOPS,
    "y = F.linear(g, g, cv)": STOPS,
    "y = F.layer_norm(g, (3,), cv)": STOPS,
    "y = F.cross_entropy(g, ci)": STOPS,
    "y = F.cross_entropy(g, gi, weight=cv)": STOPS,
    "y = F.scaled_dot_product_attention(g[None, None], g[None, None], g[None, None], c)": STOPS,
}


def inputs_of(statements):
    for name in sorted(set(re.findall(r"\b[gco][svim]?\b", statements))):
        yield name, DEVICES[name[0]], *KINDS[name[1:]]


@pytest.mark.parametrize("statements", TABLE)
def test_the_check_of_python(statements):
    verdict = STOPS
    with contextlib.suppress(mlower.DeviceError):
        with mlower.check_devices():
            scope = {"torch": torch, "F": F}
            for name, device, shape, dtype in inputs_of(statements):
                scope[name] = torch.ones(shape, dtype=getattr(torch, dtype), device=device)
            exec(statements, scope)
            found = str(scope["y"].device)
        verdict = found
    assert verdict == TABLE[statements]


@pytest.mark.parametrize("statements", TABLE)
def test_the_devices_pass(statements, tmp_path):
    inputs = {
        name: {"shape": shape, "dtype": dtype, "device": device}
        for name, device, shape, dtype in inputs_of(statements)
    }
    forward = [*statements.split("; "), "result = y.clone()", "return result"]
    doc = {
        "mlower": 1,
        "device": "cuda",
        "modules": {"Net": {"inputs": list(inputs), "forward": forward}},
        "model": {"type": "Net"},
        "inputs": inputs,
        "outputs": ["out"],
    }
    done = attempt(MLOWER, "explain", write(doc, tmp_path), "forward.result", "--json")
    if "error[device-conflict]" in done.stderr:
        verdict = STOPS
    else:
        assert done.returncode == 0, done.stderr
        verdict = json.loads(done.stdout)["values"][0]["device"]
    assert verdict == TABLE[statements]
