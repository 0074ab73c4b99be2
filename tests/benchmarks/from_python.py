"""Times what Python adds to a call of a handle, and what the self-check adds to an export.

    python from_python.py [calls] [export]

`export` downloads distilgpt2, and exports it as examples/finetune does, with an empty cache.
"""

import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

import mlower
import torch

BATCH, LENGTH = 4, 128


def calls(folder):
    """The model does next to nothing, so the whole time of a call is what the handle adds."""
    model, x, y = torch.nn.Linear(4, 4), torch.ones(1, 4), torch.ones(1, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    training = {"targets": {"y": y}, "loss": "F.mse_loss(output, y)", "optimizers": optimizer}
    net, array = mlower.compile(model, x, threads=1, **training), x.numpy()
    for label, call in {
        "inference on an array": lambda: net(array),
        "inference on a tensor": lambda: net(x),
        "a training step on two tensors": lambda: net.train_step(x, y),
    }.items():
        seconds = min(timeit.repeat(call, number=200, repeat=100)) / 200
        print(f"{label}: {seconds * 1e6:.1f} us a call")


def export(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH))

    def seconds(verify):
        """By the clock, and of the processors, with the compiler's."""
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)
        start, used = time.perf_counter(), sum(os.times()[:4])
        mlower.export(
            model,
            folder / "gpt.json",
            inputs={"input_ids": ids},
            outputs=["logits"],
            targets={"next_ids": ids},
            loss="F.cross_entropy(logits.flatten(0, 1), next_ids.flatten())",
            optimizers=torch.optim.AdamW(model.parameters(), lr=5e-5),
            verify=verify,
        )
        return time.perf_counter() - start, sum(os.times()[:4]) - used

    # A process's first export also imports PyTorch's tracer, as most users' only one does.
    first, plain, checked = seconds(False), seconds(False), seconds(True)
    for index, clock in enumerate(("by the clock", "of the processors")):
        without, added = first[index], checked[index] - plain[index]
        print(
            f"exporting distilgpt2, in seconds {clock}: {without:.1f} without the self-check "
            f"({plain[index]:.1f} the second time), and {added:.1f} more with it: "
            f"{1 + added / without:.2f} times as long ({1 + added / plain[index]:.2f})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for part in sys.argv[1:] or ["calls", "export"]:
            {"calls": calls, "export": export}[part](Path(name))
