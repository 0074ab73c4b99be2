"""Inference keeps each weight once, in an order that training and files never see."""

import json
import sys

import mlower
import pytest
import torch
from binaries import SANITIZED, saved
from support import build, run, write

WIDTH, DEPTH = 1024, 12
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def stack(width, depth):
    layer = {"type": "Linear", "in_features": width, "out_features": width, "bias": False}
    return {
        "mlower": 1,
        "model": {"type": "Sequential", "layers": [layer] * depth},
        "inputs": {"x": {"shape": [4, width]}},
        "targets": {"y": {"shape": [4, width]}},
        "loss": "F.mse_loss(output, y)",
        "optimizers": [{"type": "SGD", "lr": 0.1}],
    }


def peak_bytes(*command):
    """A child starts with its parent's peak, so a small process stands between."""
    script = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    return 1024 * int(run(sys.executable, "-S", "-c", script, *command).stdout.split()[-1])


@pytest.mark.skipif(SANITIZED, reason="a sanitizer has memory of its own")
@pytest.mark.parametrize(("form", "share"), [("none", 1), ("int8", 17 / 64)])
def test_loading_adds_one_tensor(form, share, tmp_path):
    binary = build(stack(WIDTH, DEPTH), tmp_path, flags=["--quantize", form, "--device", "cpu"])
    kept = share * DEPTH * WEIGHT_BYTES
    planned = json.loads(run(binary, "info", "--json").stdout)["devices"][0]["infer"]
    assert planned["weights"] + planned["derived"] == kept
    file = saved({f"{i}.weight": torch.ones(WIDTH, WIDTH) / WIDTH for i in range(DEPTH)}, tmp_path)
    for weights in ([], ["--weights", file]):
        peak = peak_bytes(binary, "bench", "--infer", "--steps", 1, *weights)
        assert kept < peak < kept + 2 * WEIGHT_BYTES + (12 << 20)


@pytest.mark.handle
def test_training_and_inference_take_turns(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(96, 96, bias=False) for _ in range(2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    net = mlower.load(write(stack(96, 2), tmp_path))
    x, y = torch.randn(4, 96), torch.randn(4, 96)
    net(x)
    net.load_state_dict(model.state_dict())
    for step in range(3):
        torch.testing.assert_close(net(x), model(x))
        if step == 1:
            net.save_checkpoint(tmp_path / "checkpoint")
            net.train_step(x, y)
            net.load_checkpoint(tmp_path / "checkpoint")
        state = {name: torch.from_numpy(value) for name, value in net.state_dict().items()}
        torch.testing.assert_close(state, dict(model.state_dict()))
        net.train_step(x, y)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
