"""Counts how well generated GPU kernels use the 32-byte sectors that they touch. It needs no GPU.

    python gpu_sectors.py [--precision bf16] [WORKLOAD...]

The figures come from one step on the simulated GPU, at the race's widths and a small batch. It exits
with 1 if a workload uses less than 90% of its sectors' bytes.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from support import MLOWER, MODELS, ROOT, WORKLOADS, run, settings

SMALL = {
    "mlp": {"batch": 64},
    "word_lm": {"batch": 4, "bptt": 8},
    "prompt_tuning": {"batch": 1, "depth": 1},
    "complex_attention": {"batch": 1, "depth": 1},
    "gpt": {"batch": 1, "context": 128, "depth": 1},
    "resnet": {"batch": 4, "depth": 1},
}


def traffic(command, folder):
    """For each kernel, the bytes that it uses and those of their sectors."""
    binary, file = folder / "model", folder / "traffic.json"
    run(MLOWER, "build", *command, "--arch", "sm_90", "-o", binary)
    os.environ["SIMULATED_GPU_TRAFFIC"] = str(file)
    run(ROOT / "scripts" / "with-simulated-gpu", binary, "bench", "--steps", 1)
    step = run(MLOWER, "dump", *command).stdout.split("entry train")[1].split("\n}")[0]
    counted = json.loads(file.read_text())
    names = set(re.findall(r"launch (\w+)", step)) & set(counted)
    return {name: (counted[name]["used_bytes"], counted[name]["sector_bytes"]) for name in names}


def report(workload, precision, folder):
    model, sizes = WORKLOADS[workload]
    command = [MODELS / f"{model}.json", "--device", "cuda", "--precision", precision]
    command += settings(sizes["cuda"])
    kernels = traffic(command + settings(SMALL.get(workload, {})), folder)
    share = sum(used for used, _ in kernels.values()) / sum(all for _, all in kernels.values())
    worst = sorted(kernels, key=lambda name: kernels[name][0] - kernels[name][1])[:3]
    print(
        f"{workload:18} {precision}  {share:6.1%} of bytes used",
        *(
            f"\n    {name} uses {kernels[name][0]} of {kernels[name][1]}"
            for name in worst
            if share < 0.9
        ),
        flush=True,
    )
    return share >= 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--precision", default="bf16", choices=["fp32", "tf32", "bf16"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = [report(name, args.precision, Path(folder)) for name in args.workloads]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
