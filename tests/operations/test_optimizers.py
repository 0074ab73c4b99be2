"""The optimizers against PyTorch. Each setting is one optimizer of a single model."""

import pytest
import torch
from libraries import SYSTEM, library
from safetensors.torch import load_file
from support import Case, build, run, write

pytestmark = pytest.mark.numeric

SETTINGS = {
    "sgd": {"type": "SGD", "lr": 0.1},
    "momentum": {"type": "SGD", "lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "nesterov": {"type": "SGD", "lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True},
    "schedule": {"type": "SGD", "lr": "0.2 * 0.5 ** (step // 2) if step > 0 else 0.01"},
    "adam": {"type": "Adam", "lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.1},
    "no_memory": {"type": "Adam", "lr": 0.01, "betas": [0.0, 0.0], "maximize": True},
    "decoupled": {"type": "Adam", "lr": "0.1 / (step + 1)", "weight_decay": 0.5, "decoupled_weight_decay": True},
    "adamw": {"type": "AdamW", "lr": 0.01},
    "amsgrad": {"type": "AdamW", "lr": 0.01, "betas": [0.5, 0.5], "amsgrad": True, "weight_decay": 0.5},
    "adamax": {"type": "Adamax", "lr": 0.01, "betas": [0.8, 0.5], "eps": 1e-3, "weight_decay": 0.1},
    "nadam": {"type": "NAdam", "lr": 0.01, "momentum_decay": 2, "weight_decay": 0.5, "decoupled_weight_decay": True},
    "radam": {"type": "RAdam", "lr": 0.1, "betas": [0.8, 0.99], "weight_decay": 0.1},
    "rmsprop": {"type": "RMSprop", "lr": 0.001, "weight_decay": 0.1},
    "centered": {"type": "RMSprop", "lr": 0.001, "momentum": 0.5, "centered": True, "alpha": 0.9},
    "adagrad": {"type": "Adagrad", "lr": 0.01, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "adadelta": {"type": "Adadelta", "lr": 1.0, "rho": 0.8, "weight_decay": 0.1},
}  # fmt: skip


def model(flags, **document):
    """`unused` would decay if it were stepped; `flat` does decay, as its gradient is zeros."""
    parameters = dict.fromkeys([*SETTINGS, "unused", "flat"], "torch.randn(5)")
    parameters["wide"] = "torch.randn(5, dtype=torch.float64)"
    parameters["pair"] = "torch.complex(torch.randn(5), torch.randn(5))"
    terms = [f"(x - self.{name}).square()" for name in SETTINGS]
    terms += ["self.flat.floor()", "(x * self.wide).sin().float()", "(x * self.pair).abs()"]
    optimizers = [{**setting, "params": [name], **flags} for name, setting in SETTINGS.items()]
    optimizers.append({"type": "AdamW", "weight_decay": 2, "exclude": [*SETTINGS], **flags})
    module = {"parameters": parameters, "inputs": ["x"], "forward": ["return " + " + ".join(terms)]}
    return {
        "mlower": 1,
        "modules": {"Terms": module},
        "model": {"type": "Terms"},
        "inputs": {"x": {"shape": [3, 5]}},
        "loss": "output.mean()",
        "optimizers": optimizers,
        **document,
    }


@pytest.mark.parametrize(
    "doc",
    [
        model({}),
        model({"foreach": True}),
        model({}, clip_grad_norm=0.5),
        model({}, clip_grad_norm=1e6),
    ],
    ids=["fused", "foreach", "clipped", "under_the_limit"],
)
def test_optimizer(doc, tmp_path):
    Case(doc, tmp_path).check_training(steps=6)


def test_a_checkpoint_moves_between_fused_and_foreach(tmp_path):
    case, foreach = Case(model({}), tmp_path), build(model({"foreach": True}), tmp_path, "foreach")
    checkpoint, resumed = tmp_path / "checkpoint", tmp_path / "resumed.safetensors"
    run(case.binary, "train", *case.files, "--steps", 3, "--checkpoint", checkpoint)
    run(
        foreach,
        "train",
        "--data",
        case.data_file,
        "--steps",
        6,
        "--resume",
        checkpoint,
        "--save",
        resumed,
    )
    unbroken, _ = case.train(case.binary, 6)
    torch.testing.assert_close(load_file(resumed), unbroken, rtol=1e-6, atol=1e-7)


# Prints each step's status and the weights after it: two good batches, with the bad ones between.
BAD_BATCHES = r"""
#include <math.h>
#include <stdio.h>
#include "net.h"
int main(int argc, char **argv) {
    const struct { float x[2]; int64_t y; } batches[] = {
        {{1, 2}, 1}, {{1, NAN}, 1}, {{1, 2}, 3}, {{2, -1}, 0}};
    net_model *model;
    if (net_create(&model, NULL))
        return 1;
    for (int i = 0; i < 4; i += i == 0 && argc > 1 ? 3 : 1) {
        float loss, bias[3];
        int status = net_train_step(model, batches[i].x, &batches[i].y, &loss);
        net_get(model, "bias", bias, sizeof bias);
        printf("%d %a %a %a\n", status, bias[0], bias[1], bias[2]);
    }
    net_destroy(model);
}
"""


def test_a_bad_batch_changes_nothing_in_a_library(tmp_path):
    doc = {
        "mlower": 1,
        "model": {"type": "Linear", "in_features": 2, "out_features": 3},
        "inputs": {"x": {"shape": [1, 2]}},
        "targets": {"y": {"shape": [1], "dtype": "int64"}},
        "loss": "F.cross_entropy(output, y)",
        "optimizers": [{"type": "Adam", "lr": 0.1}],
    }
    archive, app = library(write(doc, tmp_path, "net"), tmp_path / "libnet.a"), tmp_path / "app"
    (tmp_path / "app.c").write_text(BAD_BATCHES)
    run("cc", tmp_path / "app.c", archive, "-o", app, *SYSTEM)
    first, last = run(app, "skip the bad ones").stdout.splitlines()
    assert first != last
    assert run(app).stdout.splitlines() == [first, "1" + first[1:], "1" + first[1:], last]
