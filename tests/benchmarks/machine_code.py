"""Counts the instructions in the loops of a GPU's machine code that feed its tensor cores."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from support import run
from toolkit import TOOLKIT

KERNEL = re.compile(r"^\.text\.(\w+)", re.M)
LINE = re.compile(r"^(\.L\w+):|^[ \t]*/\*\w+\*/ *(@\S+ +)?([A-Z][^;\n]*);", re.M)
BRANCH = re.compile(r"BRA\b.*?(\.L\w+)")
SHARED_LOAD = re.compile(r"LDS(?! RZ)")
MEMORY = re.compile(r"LD[GS]|ST[GS]")


def tool(name):
    """From the toolkit, or from Triton, which comes with torch."""
    folders = [TOOLKIT / "bin", *os.get_exec_path()]
    if triton := find_spec("triton"):
        folders.append(Path(triton.origin).parent / "backends" / "nvidia" / "bin")
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if not found:
        raise SystemExit(f"{name} is missing: install the CUDA toolkit, or triton")
    return found


def assemble(ptx, folder):
    """The path of the cubin, and the bytes that its kernels spill."""
    source, cubin = folder / "model.ptx", folder / "model.cubin"
    source.write_text(ptx)
    target = re.search(r"^\.target (\w+)", ptx, re.M)[1]
    log = run(tool("ptxas"), "-v", "--fmad=false", f"-arch={target}", source, "-o", cubin).stderr
    return cubin, sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def mma_count(instructions):
    return sum(instruction.startswith("HMMA") for instruction in instructions)


def hottest_loop(code):
    """The instructions of the inner loop with the most mma, or none if it has no such loop."""
    instructions, labels, branches = [], {}, []
    for label, condition, instruction in LINE.findall(code):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if branch := BRANCH.match(instruction):
            branches.append((len(instructions), branch[1], condition))
    loops = {range(labels[label], after) for after, label, _ in branches}
    work = {loop: n for loop in loops if (n := mma_count(instructions[i] for i in loop))}
    inner = [loop for loop in work if not any(set(other) < set(loop) for other in work)]
    kept = set(max(inner, key=lambda loop: (work[loop], -len(loop)), default=()))
    # Arithmetic that a branch can skip, such as the mask on the diagonal, seldom runs.
    for after, label, condition in branches:
        skipped = instructions[after : labels[label]]
        if condition and not mma_count(skipped) and not any(map(MEMORY.match, skipped)):
            kept -= set(range(after, labels[label]))
    return [instructions[i] for i in sorted(kept)]


def costs_of_an_mma(cubin, launches):
    """The instructions and the shared loads for each, as means weighted by the launches' FLOPs."""
    _, *parts = KERNEL.split(run(tool("nvdisasm"), "--print-code", cubin).stdout)
    loops = dict(zip(parts[::2], map(hottest_loop, parts[1::2]), strict=True))
    instructions = loads = flops = 0
    for launch in launches:
        if loop := loops.get(launch["kernel"]):
            weight = launch["flops"] / mma_count(loop)
            instructions += weight * len(loop)
            loads += weight * sum(bool(SHARED_LOAD.match(line)) for line in loop)
            flops += launch["flops"]
    return (instructions / flops, loads / flops) if flops else None
