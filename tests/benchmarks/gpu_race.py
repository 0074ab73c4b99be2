"""Times mlower's binaries beside PyTorch on a GPU, on the same work.

    python gpu_race.py [--precision bf16] [--infer] [WORKLOAD ...]

mlower's time is the one that `bench` prints, since a library's step waits for its loss. PyTorch's
whole step is one CUDA graph if it can be. Each figure is the best round.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import torch
import torch._inductor.config
from cuda_graphs import captured
from peers import torch_step
from reference import Reference, load
from support import MLOWER, MODELS, WORKLOADS, run, settings
from timing import best_step_times, conclude, cycling, report, seconds

BATCHES = 8


def peer(doc, data, args, compiled):
    """A runner in PyTorch, and its name."""
    device = "cpu" if args.rehearse else "cuda"
    for optimizer in doc["optimizers"]:
        optimizer |= {"fused": True, "capturable": device == "cuda"}
    reference = Reference(doc, device)
    batches = [reference.batch(data, i) for i in range(BATCHES)]
    step = torch_step(reference, args.infer, args.precision, compiled)
    name = "compile" if compiled else "eager"
    if device == "cuda" and (replay := captured(step, reference.model, batches[0])):
        step, name = replay, f"{name}+graph"
    launch = cycling(step, batches)

    def run_steps(count):
        launch(count)
        if device == "cuda":
            torch.cuda.synchronize()

    run_steps(1)
    return name, run_steps


def binary_step_time(binary, args):
    """Each round lasts about a second."""

    def step_time(steps):
        printed = run(binary, "bench", "--steps", steps, *["--infer"] * args.infer).stdout
        number, unit = re.search(r"then ([\d.]+) (\w+) a step", printed).groups()
        return float(number) * {"s": 1, "ms": 1e-3, "us": 1e-6}[unit]

    steps = BATCHES + int(1 / step_time(BATCHES))
    return min(step_time(steps) for _ in range(args.rounds))


def race(name, args, folder):
    model, sizes = WORKLOADS[name]
    path, consts = MODELS / f"{model}.json", {} if args.rehearse else sizes["cuda"]
    data = Reference(load(path, **consts)).sample(BATCHES)
    runners, remarks = {}, []
    if not args.no_compile:
        start = time.perf_counter()
        try:
            runners.update([peer(load(path, **consts), data, args, compiled=True)])
            remarks.append(f"torch.compile starts in {time.perf_counter() - start:.1f} s")
        except RuntimeError as error:
            remarks.append(f"torch.compile fails: {type(error).__name__}")
    if args.only_compile:
        return None
    runners.update([peer(load(path, **consts), data, args, compiled=False)])
    binary = args.binaries / f"{name}-{args.precision}" if args.binaries else folder / "model"
    if not args.binaries:
        flags = ["--device", "cuda", "--precision", args.precision, *settings(consts)]
        took = seconds(run, MLOWER, "build", path, "-o", binary, *flags)
        remarks.append(f"mlower build {took:.1f} s")
    times = best_step_times(runners, args.rounds)
    return report(name, times | {"mlower": binary_step_time(binary, args)}, remarks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--infer", action="store_true")
    parser.add_argument("--binaries", type=Path, help="has a built WORKLOAD-PRECISION for each")
    parser.add_argument("--no-compile", action="store_true", help="leaves out torch.compile")
    parser.add_argument("--only-compile", action="store_true", help="fills torch.compile's cache")
    parser.add_argument("--rehearse", action="store_true", help="small sizes; PyTorch on the CPU")
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = args.precision != "fp32"
    torch.backends.cudnn.allow_tf32 = args.precision != "fp32"
    torch.backends.cudnn.benchmark = True
    # Launch sizes that were timed beside other compiling processes must not be kept.
    torch._inductor.config.autotune_local_cache = not args.only_compile
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as folder:
        ratios = [race(name, args, Path(folder)) for name in args.workloads]
    if not args.only_compile:
        conclude(ratios)


if __name__ == "__main__":
    main()
