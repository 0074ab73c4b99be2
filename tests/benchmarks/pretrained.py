"""Times published models beside PyTorch, ONNX Runtime and OpenVINO. They are downloaded.

    python pretrained.py [--precision bf16] [--no-compile] [WORKLOAD ...]

Each goes through `mlower.export`, and its result is first compared with eager PyTorch's in float32.
torch.compile takes minutes to start on these.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import mlower
import timm
import torch
import torch.nn.functional as F
import transformers
from peers import onnx_runners, torch_compiled
from shared_library import Compiled
from timing import best_step_times, conclude, cycling, report

RATE = 1e-5
TOLERANCES = {"fp32": 1e-4, "bf16": 0.05}


class OneOutput(torch.nn.Module):
    def __init__(self, inner, key):
        super().__init__()
        self.inner, self.key = inner.float(), key

    def forward(self, x):
        return self.inner(x)[self.key]


def encoder(name, part=""):
    model = transformers.AutoModel.from_pretrained(name)
    return OneOutput(model.get_submodule(part), "last_hidden_state")


def decoder(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return OneOutput(model, "logits")


def classifier(name):
    return timm.create_model(name, pretrained=True)


def tokens(*shape):
    return torch.randint(1000, 9000, shape)


# Each makes a model and its input.
INFERENCE = {
    "minilm": lambda: (encoder("sentence-transformers/all-MiniLM-L6-v2"), tokens(1, 128)),
    "bert": lambda: (encoder("google-bert/bert-base-uncased"), tokens(1, 384)),
    "resnet50": lambda: (classifier("resnet50.a1_in1k"), torch.randn(1, 3, 224, 224)),
    "whisper": lambda: (encoder("openai/whisper-tiny", "encoder"), torch.randn(1, 80, 3000)),
}
TRAINING = {
    "tune_distilgpt2": lambda: (decoder("distilbert/distilgpt2"), tokens(2, 256)),
    "tune_resnet18": lambda: (classifier("resnet18.a1_in1k"), torch.randn(8, 3, 224, 224)),
}


def torch_runner(model, batch, precision, compiled):
    trains = "label" in batch
    model = copy.deepcopy(model).train(trains).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def function(x, label=None):
        return F.cross_entropy(model(x).flatten(0, -2), label.flatten()) if trains else model(x)

    if compiled:
        function = torch_compiled(function, infers=not trains)

    def step(batch):
        with (
            torch.inference_mode(not trains),
            torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"),
        ):
            result = function(**batch)
        if trains:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()

    return cycling(step, [batch])


def exported(model, batch, folder, precision):
    training = {}
    if "label" in batch:
        training = {
            "targets": {"label": batch["label"]},
            "loss": "F.cross_entropy(output.flatten(0, -2), label.flatten())",
            "optimizers": [torch.optim.AdamW(model.parameters(), lr=RATE)],
        }
    path = folder / "net.json"
    mlower.export(model, path, inputs={"x": batch["x"]}, outputs=["output"], **training)
    return Compiled(path, folder / "net.safetensors", cpu_precision=precision == "bf16" and "bf16")


def race(name, args, folder):
    model, x = (INFERENCE | TRAINING)[name]()
    with torch.no_grad():
        expected = model.eval()(x)
    batch, got = {"x": x}, torch.empty(expected.shape)
    if name in TRAINING:
        batch["label"] = torch.randint(expected.shape[-1], expected.shape[:-1])
    compiled = exported(model, batch, folder, args.precision)
    infer = compiled.runner("infer", [batch], [got])
    infer(1)
    error = (got - expected).norm() / expected.norm()
    assert error < TOLERANCES[args.precision], f"{name}: off by {error}"

    sides = ["eager"] if args.no_compile else ["eager", "compile"]
    runners = {
        side: torch_runner(model, batch, args.precision, side == "compile") for side in sides
    }
    if name in TRAINING:
        others, remarks = {"mlower": compiled.trainer([batch])}, []
    else:
        others, remarks = onnx_runners(model, [batch], folder, args.precision)
        others["mlower"] = infer
    return report(name, best_step_times(runners | others, args.rounds), remarks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=[*INFERENCE, *TRAINING])
    parser.add_argument("--precision", choices=list(TOLERANCES), default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-compile", action="store_true", help="leaves out torch.compile")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as folder:
        conclude([race(name, args, Path(folder)) for name in args.workloads])


if __name__ == "__main__":
    main()
