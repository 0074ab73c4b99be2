"""For the tests of built binaries: small models, their files, and what a refusal looks like."""

import json
import os
import subprocess
import time

import torch
from reference import Reference
from safetensors.torch import load_file, save_file
from support import attempt, build, run

SANITIZED = bool(os.environ.get("MLOWER_SANITIZED"))


def description(inputs, forward, module=(), **keys):
    """A model of one module, whose arguments are named as the inputs are."""
    root = {"inputs": list(inputs), "forward": forward, **dict(module)}
    return {"mlower": 1, "modules": {"M": root}, "model": {"type": "M"}, "inputs": inputs, **keys}


def network(**optimizer):
    """It has all that a run must carry: state, buffers that evaluation changes, random numbers."""
    module = {
        "layers": {
            "embed": {"type": "Embedding", "num_embeddings": 10, "embedding_dim": 8},
            "norm": {"type": "BatchNorm1d", "num_features": 8},
            "fc": {"type": "Linear", "in_features": 8, "out_features": 1},
        },
        "buffers": {"calls": "torch.zeros(1)"},
        "state": {"last": "torch.zeros(8)"},
    }
    forward = [
        "h = self.norm(self.embed(token) * x) + self.last",
        "self.last = h.detach()[0] / 2",
        "self.calls = self.calls + 1",
        "return self.fc(F.dropout(h, 0.25, self.training))",
    ]
    return description(
        {"token": {"shape": [4], "dtype": "int64", "range": [0, 10]}, "x": {"shape": [4, 8]}},
        forward,
        module,
        targets={"y": {"shape": [4, 1]}},
        loss="F.mse_loss(output, y)",
        metrics={"largest": "output.max()"},
        optimizers=[{"type": "AdamW", "lr": 0.05, **optimizer}],
    )


def saved(tensors, folder, name="file"):
    path = folder / f"{name}.safetensors"
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, path)
    return path


def loaded(path):
    """Its tensors, which outlive the file."""
    return {k: v.clone() for k, v in load_file(path).items()}


def planned(binary):
    """The bytes that it plans to train, over all devices."""
    devices = json.loads(run(binary, "info", "--json").stdout)["devices"]
    return sum(device["train"]["total"] for device in devices)


def lines(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def wait_for_a_line(log, process, count=1):
    while not (log.exists() and log.read_text().count("\n") >= count):
        assert process.poll() is None
        time.sleep(0.005)


def assert_equal(got, expected, **tolerances):
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(got, expected, **(exact | tolerances))


def refused(words, *command, status=1):
    done = attempt(*command)
    assert done.returncode == status, done.stderr
    assert [word for word in words if str(word) not in done.stderr] == [], done.stderr
    return done


class Trainer:
    """A binary, and five batches for it."""

    def __init__(self, doc, folder):
        self.binary, self.data = build(doc, folder), Reference(doc).sample(5)
        self.file = saved(self.data, folder, "data")
        self.train = [self.binary, "train", "--data", self.file]

    def weights(self, folder, *flags):
        run(*self.train, *flags, "--save", folder / "weights")
        return (folder / "weights").read_bytes()

    def start(self, *flags, **options):
        return subprocess.Popen([*map(str, [*self.train, *flags])], **options)
