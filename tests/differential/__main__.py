"""PYTHONPATH=tests:tests/harness python -m differential FIRST_SEED COUNT; MLOWER_DEVICE picks the back end."""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from differential.compare import check
from differential.generator import generate, generate_varying


def draw(seed, options):
    if not options.varying:
        return generate(seed)[0]
    program, refusals = generate_varying(seed)
    for refusal in refusals if options.refusals else []:
        print(f"refused: {refusal}")
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--pack", type=int, default=10, help="programs in one build")
    parser.add_argument("--only", choices=["fused", "unfused"])
    parser.add_argument("--varying", action="store_true", help="sizes, masks and conditions")
    parser.add_argument("--refusals", action="store_true", help="print what `--varying` set aside")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    end, failures = options.first_seed + options.count, 0
    for first in range(options.first_seed, end, options.pack):
        programs = [draw(seed, options) for seed in range(first, min(first + options.pack, end))]
        for fuses in [options.only == "fused"] if options.only else [True, False]:
            with tempfile.TemporaryDirectory() as folder:
                reports = check(programs, Path(folder), fuses)
            failures += len(reports)
            for report in reports:
                print(report, flush=True)
        done = first + len(programs) - options.first_seed
        print(f"{done} programs, {failures} differences", flush=True)
    return failures > 0


sys.exit(main())
