"""Counts what a training step of the race's workloads costs on a GPU. It needs NVRTC, and no GPU.

    python gpu_costs.py [--precision bf16] [--arch sm_80,sm_90,sm_100] [WORKLOAD...]

It exits with 1 if a kernel spills, or in bf16 if a figure is above its limit.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from machine_code import assemble, costs_of_an_mma
from support import MLOWER, MODELS, WORKLOADS, run, settings

OTHER, MOVED = "GB moved outside matmuls", "GB moved in all"
LAUNCHES, PLANNED = "launches", "GB planned"
ISSUED, LOADS = "instructions / mma", "shared loads / mma"
LIMITS = {
    "gpt": {OTHER: 14.2, MOVED: 27.5, LAUNCHES: 300, PLANNED: 5.6, ISSUED: 4.6, LOADS: 0.45},
    "resnet": {OTHER: 5.4, MOVED: 9.0, LAUNCHES: 175, PLANNED: 1.45, ISSUED: 3.2, LOADS: 0.3},
    "word_lm": {OTHER: 2.6, MOVED: 3.9, LAUNCHES: 315, PLANNED: 1.1},
}
# A launch with this many FLOPs for each byte is a matmul, a convolution or attention.
MATMUL_INTENSITY = 16
LOOPS_ARCHITECTURE = "sm_90"


def count(workload, args, folder):
    """The figures, and the bytes that are spilled on each architecture."""
    model, sizes = WORKLOADS[workload]
    command = [MODELS / f"{model}.json", *settings(sizes["cuda"])]
    command += ["--device", "cuda", "--precision", args.precision]
    run(MLOWER, "build", *command, "--arch", LOOPS_ARCHITECTURE, "-o", folder / "model")
    info = json.loads(run(folder / "model", "info", "--json").stdout)
    launches = info["train_launches"]
    others = [each for each in launches if each["flops"] < MATMUL_INTENSITY * each["bytes"]]
    gpus = [device for device in info["devices"] if device["name"] != "cpu"]
    figures = {
        OTHER: sum(launch["bytes"] for launch in others) / 1e9,
        MOVED: sum(launch["bytes"] for launch in launches) / 1e9,
        LAUNCHES: len(launches),
        PLANNED: sum(gpu["train"]["total"] for gpu in gpus) / 1e9,
    }
    spilled = {}
    for architecture in sorted({*args.arch.split(","), LOOPS_ARCHITECTURE}):
        ptx = run(MLOWER, "dump", *command, "--arch", architecture, "--format", "ptx").stdout
        cubin, spilled[f"bytes spilled on {architecture}"] = assemble(ptx, folder)
        if architecture == LOOPS_ARCHITECTURE and (costs := costs_of_an_mma(cubin, launches)):
            figures[ISSUED], figures[LOADS] = costs
    return figures, spilled


def report(workload, args, folder):
    """Prints a line for each figure, and gives how many are too high."""
    figures, spilled = count(workload, args, folder)
    limits = LIMITS.get(workload, {}) if args.precision == "bf16" else {}
    # A loop that cannot be found is no pass.
    figures = dict.fromkeys(limits, float("nan")) | figures | spilled
    limits = limits | dict.fromkeys(spilled, 0)
    too_high = [what for what, limit in limits.items() if not figures[what] <= limit]
    for what, figure in figures.items():
        limit = f"  (at most {limits[what]})" if what in limits else ""
        verdict = "  TOO HIGH" if what in too_high else ""
        print(f"{workload + ': ' + what:44} {figure:7.4g}{limit}{verdict}", flush=True)
    return len(too_high)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(LIMITS))
    parser.add_argument("--precision", default="bf16", choices=["fp32", "tf32", "bf16"])
    parser.add_argument("--arch", default="sm_80,sm_90,sm_100", help="to look for spills on")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return int(sum(report(name, args, Path(folder)) for name in args.workloads) > 0)


if __name__ == "__main__":
    sys.exit(main())
