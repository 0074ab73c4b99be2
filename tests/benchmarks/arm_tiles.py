"""How near the float32 microkernels come to an Arm core's peak, by llvm-mca. It needs no Arm machine.

    python arm_tiles.py [--verbose] [WORKLOAD...]

llvm-mca simulates a core's pipelines, and takes every load to hit L1. This exits with 1 if the loop
of a full-size tile is below the goal.
"""

import argparse
import re
import statistics
import subprocess
import sys

from support import ARM, MLOWER, MODELS, WORKLOADS, run, settings

# The multiply-adds of 128 bits that a core can issue in a cycle.
PEAKS = {"neoverse-n1": 2, "neoverse-v2": 4}
GOAL = 0.9
# Smaller tiles cover a matrix's edges, or a matrix that is narrow.
FULL_SIZE_SUMS = 20
# LLVM 16 has a model of neither core.
MCA = "llvm-mca-19"
ITERATIONS = 1000

TILE = re.compile(r"^(tile_f32_\d+x\d+)[.\d]*:$(.*?)^\.Lfunc_end", re.MULTILINE | re.DOTALL)
INNERMOST_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?\tb\.\w+\t\1\n)", re.MULTILINE)


def loops_of(workload, core):
    """The distinct loops of its tiles, each with the tile's name."""
    model, sizes = WORKLOADS[workload]
    command = [MODELS / f"{model}.json", *settings(sizes["cpu"]), "--target", ARM, "--cpu", core]
    assembly = run(MLOWER, "dump", *command, "--format", "asm").stdout
    return {
        body.replace(label, "."): name
        for name, function in TILE.findall(assembly)
        for label, body in INNERMOST_LOOP.findall(function)
        if "fmla" in body
    }


def sums_in(loop):
    return len(set(re.findall(r"fmla\t(v\d+)", loop)))


def shares_of_peak(loops, core):
    regions = "".join(f"# LLVM-MCA-BEGIN\n{loop}# LLVM-MCA-END\n" for loop in loops)
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    command += ["-instruction-info=false", "-resource-pressure=false"]
    report = subprocess.check_output(command, input=regions, text=True)
    cycles = map(int, re.findall(r"Total Cycles: +(\d+)", report))
    return {
        loop: loop.count("fmla") * ITERATIONS / total / PEAKS[core]
        for loop, total in zip(loops, cycles, strict=True)
    }


def report(workload, core, is_verbose):
    """Prints a line, and says whether the goal is met."""
    names = loops_of(workload, core)
    shares = shares_of_peak(names, core)
    full = [share for loop, share in shares.items() if sums_in(loop) >= FULL_SIZE_SUMS]
    small = [share for loop, share in shares.items() if sums_in(loop) < FULL_SIZE_SUMS]
    line = f"{workload:10} {core:12} {len(full):3} full-size loops: least {min(full):.0%}"
    line += f", median {statistics.median(full):.0%}"
    print(line + (f"; {len(small)} smaller: least {min(small):.0%}" if small else ""))
    if is_verbose:
        for loop, share in shares.items():
            print(f"    {names[loop]:16} {len(loop.splitlines()):3} instructions  {share:.0%}")
    return min(full) >= GOAL


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="a line for each loop")
    parser.add_argument("workloads", nargs="*", default=["mlp", "gpt", "resnet", "word_lm"])
    args = parser.parse_args()
    met = [report(workload, core, args.verbose) for workload in args.workloads for core in PEAKS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
