"""What it costs to let the race's workloads take any batch and length, beside a fixed build.

    python varying_sizes.py [--threads N] [--rounds N] [WORKLOAD ...]

Each size varies from 1 to its value in the race, where both builds are timed, in alternating rounds.
"""

import argparse
import math
import re
import tempfile
import time
from pathlib import Path

from reference import load
from support import MODELS, WORKLOADS, build, run

ROUND_SECONDS = 0.2
SIZES = {
    "step_heads": ["batch"],
    "mlp": ["batch"],
    "gcn": ["nodes"],
    "word_lm": ["bptt"],  # its state has a row for each of the batch
    "prompt_tuning": ["batch", "length"],
    "complex_attention": ["batch"],
    "gpt": ["batch", "context"],
    "resnet": ["batch"],
}


def builds(name, folder):
    """The fixed and the varying program, each with the seconds that it took to build."""
    model, consts = WORKLOADS[name]
    doc = load(MODELS / f"{model}.json", **consts["cpu"])
    if name == "gpt":
        doc["modules"]["GPT"]["layers"]["position"]["num_embeddings"] = doc["consts"]["context"]
    doc.pop("sizes", None)
    sizes = {size: {"max": doc["consts"][size]} for size in SIZES[name]}
    for kind, description in (("fixed", doc), ("varying", doc | {"sizes": sizes})):
        start = time.perf_counter()
        yield build(description, folder, f"{name}_{kind}"), time.perf_counter() - start


def step_time(program, flags, steps):
    report = run(program, "bench", *flags, "--steps", steps).stdout
    return 1 / float(re.search(r"([\d.]+) steps/s", report)[1])


def ratio(programs, flags, rounds):
    steps = 2 + math.ceil(ROUND_SECONDS / step_time(programs[0], flags, 3))
    times = [[step_time(program, flags, steps) for program in programs] for _ in range(rounds)]
    fixed, varying = map(min, zip(*times, strict=True))
    return varying / fixed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(SIZES))
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    flags = ["--threads", args.threads] if args.threads else []
    print(f"{'varying over fixed':20}{'train':>8}{'infer':>8}{'build':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads:
            programs, seconds = zip(*builds(name, Path(folder)), strict=True)
            train, infer = (
                ratio(programs, flags + more, args.rounds) for more in ([], ["--infer"])
            )
            print(f"{name:20}{train:8.2f}{infer:8.2f}{seconds[1] / seconds[0]:8.2f}", flush=True)


if __name__ == "__main__":
    main()
