"""Times exported, pretrained models beside PyTorch and ONNX Runtime. The models are downloaded.

    python pretrained.py [distilgpt2] [minilm] [resnet18]

distilgpt2 is fine-tuned, and its losses are compared with PyTorch's first. The others infer at batch
1. The ratio is the fastest peer's time over mlower's.
"""

import argparse
import copy
import re
import tempfile
import time
from pathlib import Path

import mlower
import onnxruntime
import timm
import torch
import torch._inductor.config
import torch.nn.functional as F
from safetensors.torch import save_file
from support import MLOWER, losses, run
from transformers import AutoModel, AutoModelForCausalLM

BATCH, LENGTH, CHECKED_STEPS, RATE = 4, 128, 20, 5e-5


def build(folder):
    run(MLOWER, "build", folder / "net.json", "-o", folder / "net")
    return ["--weights", folder / "net.safetensors", "--threads", torch.get_num_threads()]


def binary_timer(folder, *flags):
    """By the binary's own clock: loading its weights varies by more than a step takes."""

    def seconds(count):
        report = run(folder / "net", "bench", *flags, "--steps", count + 1).stdout
        number, unit = re.search(r"then ([\d.]+) (m?s) a step", report).groups()
        return float(number) * {"s": 1, "ms": 1e-3}[unit]

    return seconds


def timer(steps):
    """It leaves out a first step, as `bench` does."""

    def seconds(count):
        steps(1)
        start = time.perf_counter()
        steps(count)
        return (time.perf_counter() - start) / count

    return seconds


def trainer(model, data, compiled):
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def loss_of(ids, labels):
        return F.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())

    function = torch.compile(loss_of) if compiled else loss_of

    def steps(count):
        curve = []
        for step in range(count):
            start = step % CHECKED_STEPS * BATCH
            loss = function(*(tensor[start : start + BATCH] for tensor in data.values()))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.item())
        return torch.tensor(curve)

    return steps


def distilgpt2(folder):
    no_dropout = {"resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout)
    tokens = torch.randint(0, 5000, (CHECKED_STEPS * BATCH, LENGTH + 1))
    data = {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}
    save_file(data, folder / "data.safetensors")
    mlower.export(
        model,
        folder / "net.json",
        inputs={"input_ids": data["input_ids"][:BATCH]},
        outputs=["logits"],
        targets={"labels": data["labels"][:BATCH]},
        loss="F.cross_entropy(logits.flatten(0, 1), labels.flatten())",
        optimizers=[torch.optim.AdamW(model.parameters(), lr=RATE)],
    )
    flags, eager = build(folder), trainer(model, data, compiled=False)
    files = ["--data", folder / "data.safetensors", "--log", folder / "log.jsonl"]
    run(folder / "net", "train", *flags, *files, "--steps", CHECKED_STEPS)
    gap = (losses(folder / "log.jsonl") - eager(CHECKED_STEPS)).abs().max()
    print(f"distilgpt2: over {CHECKED_STEPS} steps, losses differ by at most {gap:.1e}", flush=True)
    assert gap < 1e-3
    return {
        "eager": timer(eager),
        "compile": timer(trainer(model, data, compiled=True)),
        "mlower": binary_timer(folder, *flags),
    }


def repeater(function):
    def steps(count):
        with torch.inference_mode():
            for _ in range(count):
                function()

    return timer(steps)


def inference_runners(model, inputs, output, folder):
    mlower.export(model.eval(), folder / "net.json", inputs=inputs, outputs=[output])
    torch.onnx.export(model, (), folder / "net.onnx", kwargs=inputs, verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    onnx = onnxruntime.InferenceSession(folder / "net.onnx", settings)
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    compiled = torch.compile(model.to(memory_format=torch.channels_last))
    return {
        "eager": repeater(lambda: model(**inputs)),
        "compile": repeater(lambda: compiled(**inputs)),
        "onnxruntime": repeater(lambda: onnx.run(None, arrays)),
        "mlower": binary_timer(folder, "--infer", *build(folder)),
    }


def minilm(folder):
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", use_cache=False)
    model.pooler = None
    ids = torch.randint(1000, 9000, (1, LENGTH))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return inference_runners(model, inputs, "last_hidden_state", folder)


def resnet18(folder):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return inference_runners(model, {"x": torch.randn(1, 3, 224, 224)}, "logits", folder)


# With the steps of a round.
MODELS = {"distilgpt2": (distilgpt2, 3), "minilm": (minilm, 60), "resnet18": (resnet18, 60)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    for name in args.models:
        torch._inductor.config.freezing = name != "distilgpt2"
        with tempfile.TemporaryDirectory() as folder:
            make_timers, steps = MODELS[name]
            timers = make_timers(Path(folder))
            times = dict.fromkeys(timers, float("inf"))
            for _ in range(args.rounds):
                for side, seconds in timers.items():
                    time.sleep(0.3)  # lets the last one's threads stop spinning
                    times[side] = min(times[side], seconds(steps))
        ratio = min(best for side, best in times.items() if side != "mlower") / times["mlower"]
        row = "  ".join(f"{key} {value * 1e3:.2f} ms" for key, value in times.items())
        print(f"{name:12} ratio {ratio:.2f}  {row}", flush=True)


if __name__ == "__main__":
    main()
