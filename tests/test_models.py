"""Whole models against PyTorch: outputs, gradients, and weights after training."""

import json

import pytest
from reference import load
from safetensors.torch import load_file
from support import DATA, DEVICE, MODELS, WORKLOADS, Case, build, probed, run

pytestmark = pytest.mark.numeric


def without_dropout(name, **consts):
    doc = load(MODELS / f"{name}.json", **consts)
    for source_of_chance in {"dropout", "noise"} & set(doc["consts"]):
        doc["consts"][source_of_chance] = 0
    return doc


def smoothed(doc):
    """Rounding carries some ReLU inputs across zero, and each of those moves a whole gradient."""
    text = json.dumps(doc).replace("F.relu(", "F.silu(").replace(".relu()", ".tanh()")
    layer = '"type": "TransformerEncoderLayer"'
    return json.loads(text.replace(layer, f'{layer}, "activation": "gelu"'))


DEFAULT_STEPS = [path.stem for path in sorted(MODELS.glob("*.json")) if "loss" in load(path)]


@pytest.mark.parametrize("name", DEFAULT_STEPS)
def test_model(name, tmp_path):
    case = Case(without_dropout(name), tmp_path)
    case.check_outputs()
    case.check_gradients()
    case.check_training()


def test_gan(tmp_path):
    doc = load(MODELS / "gan.json")
    for optimizer in doc["optimizers"]:
        optimizer |= {"lr": 0.01, "eps": 1e-3}
    case = Case(doc, tmp_path)
    case.check_outputs()
    case.check_steps()


@pytest.mark.large
@pytest.mark.parametrize("name", [k for k, v in WORKLOADS.items() if v[0] in DEFAULT_STEPS])
def test_model_at_race_size(name, tmp_path):
    model, sizes = WORKLOADS[name]
    case = Case(probed(smoothed(without_dropout(model, **sizes["cpu"]))), tmp_path)
    case.check_outputs()
    case.check_gradients(tolerance=1e-4)


def test_frozen_backbone_with_one_live_layer(tmp_path):
    doc = load(MODELS / "resnet.json")
    doc["modules"]["ResNet"]["layers"]["blocks"] |= {"requires_grad": False, "training": False}
    doc["modules"]["Residual"]["layers"]["second"]["requires_grad"] = True
    Case(doc, tmp_path).check_training()


# For bf16, about twice the worst error of PyTorch's autocast, over parameters and seeds. tf32 has
# three more bits. Batch norms make a ResNet's gradients six times as sensitive.
@pytest.mark.skipif(DEVICE == "cpu", reason="`--precision` is of a GPU's matmuls")
@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        ("gpt", "tf32", 0.0025),
        ("gpt", "bf16", 0.02),
        ("resnet", "bf16", 0.12),
        ("word_lm", "bf16", 0.02),
    ],
)
def test_low_precision(name, precision, tolerance, tmp_path):
    doc = without_dropout(name, **({"width": 64, "heads": 2} if name == "gpt" else {}))
    case = Case(probed(smoothed(doc)), tmp_path, flags=["--precision", precision])
    case.check_gradients(tolerance)


@pytest.mark.quick
def test_learns_handwritten_digits(tmp_path):
    binary, weights = build(load(MODELS / "digits.json"), tmp_path), tmp_path / "w.safetensors"
    train, test = DATA / "digits-train.safetensors", DATA / "digits-test.safetensors"
    run(binary, "train", "--data", train, "--epochs", 30, "--shuffle", "--save", weights)
    run(
        binary, "infer", "--data", test, "--weights", weights, "--out", tmp_path / "out.safetensors"
    )
    right = load_file(tmp_path / "out.safetensors")["logits"].argmax(1) == load_file(test)["label"]
    assert right.float().mean() > 0.88
    report = json.loads(run(binary, "eval", "--data", test, "--weights", weights, "--json").stdout)
    assert report["accuracy"] == pytest.approx(right.float().mean().item(), abs=1e-5)
