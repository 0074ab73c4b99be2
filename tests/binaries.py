"""For the tests of built binaries: small models, their files, and what a refusal looks like."""

import json
import os

import torch
from safetensors.torch import load_file, save_file
from support import attempt

SANITIZED = bool(os.environ.get("MLOWER_SANITIZED"))


def description(inputs, forward, module=(), **keys):
    """A model of one module, whose arguments are named as the inputs are."""
    root = {"inputs": list(inputs), "forward": forward, **dict(module)}
    return {"mlower": 1, "modules": {"M": root}, "model": {"type": "M"}, "inputs": inputs, **keys}


def saved(tensors, folder, name="file"):
    path = folder / f"{name}.safetensors"
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, path)
    return path


def loaded(path):
    """Its tensors, which outlive the file."""
    return {k: v.clone() for k, v in load_file(path).items()}


def lines(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def assert_equal(got, expected, **tolerances):
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(got, expected, **(exact | tolerances))


def refused(words, *command, status=1):
    done = attempt(*command)
    assert done.returncode == status, done.stderr
    assert [word for word in words if str(word) not in done.stderr] == [], done.stderr
    return done
