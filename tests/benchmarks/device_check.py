"""Two training steps of distilgpt2 under the device check, beside the same steps without it.

    python device_check.py

It prints CPU seconds, the best of three: of the steps alone, and of the whole command.
"""

import re
import resource
import sys
import tempfile
from pathlib import Path

from support import run

SCRIPT = """
import time, torch
from transformers import AutoModelForCausalLM
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
start = time.process_time()
for _ in range(2):
    ids = torch.randint(50257, (4, 128)).to(device)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("steps", time.process_time() - start)
"""
REPEATS, BAR = 3, 3.0


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(*command):
    runs = []
    for _ in range(REPEATS):
        start = children_seconds()
        printed = run("env", "CUDA_VISIBLE_DEVICES=", sys.executable, *command).stdout
        runs.append((float(re.search(r"steps (\S+)", printed)[1]), children_seconds() - start))
    return map(min, zip(*runs, strict=True))


def main():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / "train.py"
        script.write_text(SCRIPT)
        plain, checked = measure(script), measure("-m", "mlower", "check", script)
    for what, before, after in zip(("two steps", "whole command"), plain, checked, strict=True):
        print(
            f"{what}: {before:.1f} s, checked {after:.1f} s, {after / before:.2f} times (at most {BAR})"
        )


if __name__ == "__main__":
    main()
