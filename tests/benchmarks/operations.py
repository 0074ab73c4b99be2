"""Times every operation beside eager PyTorch, alone and with its gradient, at two sizes.

    python operations.py [--scales 1,10] [--all] [NAME ...]

The cases are in operations.txt. Each is an entry point of a description that it shares with its
neighbours, and gets a few milliseconds. Results are compared too. A row has PyTorch's time over
mlower's, then mlower's in milliseconds. Without `--all` or names, only slow cases get a row.
Both sides are called from Python, and allocate their results.
"""

import argparse
import math
import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import mlower
import torch
from reference import Reference
from support import MLOWER, run, write
from timing import seconds

SLOW, TOLERANCE, NOISE = 0.5, 1e-3, 1e-6
ROUNDS, MOST_ROUNDS, ROUND_SECONDS, SETTLING_SECONDS = 2, 8, 0.002, 0.03
# The first calls of a round fill the caches, and may take all of its time.
WARM_CALLS = 5

# These compute nothing, are not called in a step, or are layers that call a timed function.
UNTIMED = r"builtins|checks|constants|conversions|gradients|init|math|modules|tensors"
UNTIMED += r"|(?!recurrent|transformer)\w+ layers"


def operands(scale):
    """At a scale of 10, each has about ten times the elements, and so longer rows."""
    torch.manual_seed(0)
    matrix, side = (256, 1024 * scale), 2 * round(16 * scale**0.5)

    def definite(*shape):
        x = torch.randn(*shape, shape[-1]) / shape[-1] ** 0.5
        return x @ x.mT / 4 + torch.eye(shape[-1])

    return {
        "x": torch.randn(matrix),
        "y": torch.randn(matrix),
        "unit": torch.rand(matrix) * 0.98 + 0.01,
        "near_one": 1 + torch.randn(matrix) / 100,
        "mask": torch.rand(matrix) < 0.5,
        "ids": torch.randint(matrix[1], matrix),
        "small": torch.randint(8, matrix),
        "vector": torch.randn(65536 * scale),
        "table": torch.randn(8192 * scale, 64),
        "rows": torch.randint(8192 * scale, (4096 * scale,)),
        "vectors": torch.randn(4096 * scale, 64),
        "points": torch.randn(16 * side, 128),
        "weight": torch.randn(128, 128),
        "square": torch.randn(8 * side, 8 * side),
        "batch": torch.randn(16, 4 * side, 64),
        "definite": definite(2 * side),
        "many_definite": definite(1024 * scale, 4),
        "signal": torch.randn(8, 32, 1024 * scale),
        "image": torch.randn(8, 32, side, side),
        # Few bits, so that no rounding picks another pixel.
        "grid": torch.randint(-256, 256, (8, side, side, 2)) / 256,
        "volume": torch.randn(2, 8, 16, side, side),
        "filters": torch.randn(32, 32, 3, 3),
        "channels": torch.randn(32),
        "sequence": torch.randn(32 * scale, 8, 128),
        "heads": torch.randn(3, 2, 4, 4 * side, 64),
    }


def listed_operations():
    """Each name of `mlower ops` that is to be timed, with its first spelling; and the random ones."""
    spellings, random, family = {}, set(), ""
    for line in run(MLOWER, "ops").stdout.splitlines():
        if not line.startswith(" "):
            family = line
        elif not re.fullmatch(UNTIMED, family) and not line.endswith("_"):
            spelling = line.split()[0]
            spellings.setdefault(name := spelling.rpartition(".")[2], spelling)
            random |= {name} if family == "random" else set()
    return spellings, random


@dataclass
class Case:
    names: list
    text: str
    is_random: bool

    def layer(self):
        """The layer that it calls, as a description has it, and its text with that named `layer`."""
        made = re.match(r"(?:torch\.)?nn\.(\w+)\((.*?)\)(.*)", self.text)
        if not made:
            return None, self.text
        return {"type": made[1], **eval(f"dict({made[2]})")}, f"layer{made[3]}"


def read_cases(spellings, random):
    """The cases of each paragraph."""
    paragraphs = []
    for paragraph in Path(__file__).with_suffix(".txt").read_text().split("\n\n"):
        paragraphs.append([])
        for line in re.findall(r"^\w.*", paragraph, re.MULTILINE):
            words, text = line.split(": ", 1)
            for names in (word.split("/") for word in words.split()):
                spelled = text.replace(".OP", f".{names[0]}")
                spelled = spelled.replace("OP", spellings.get(names[0], ""))
                paragraphs[-1].append(Case(names, spelled, names[0] in random))
    return paragraphs


def statements(case, key, inputs, with_gradient):
    """The gradient is that of half the sum of the results' squares, to all that is a float."""
    layer, text = case.layer()
    setup = [f"layer = self.{key}"] if layer else []
    results = [
        f"results = {text}",
        "results = results if isinstance(results, tuple) else [results]",
    ]
    if not with_gradient:
        return [*setup, *results, "return tuple(results)"]
    floats = [name for name, tensor in inputs.items() if tensor.is_floating_point()]
    body = [
        *(f"{name} = {name}.detach().requires_grad_()" for name in floats),
        *results,
        f"leaves = [{', '.join(floats)}]" + (" + list(layer.parameters())" if layer else ""),
        "ends = [y for y in results if y.requires_grad]",
        "seeds = [y.detach() for y in ends]",
        "grads = torch.autograd.grad(ends, leaves, seeds, allow_unused=True) if ends else []",
    ]
    ending = "return tuple(grad for grad in grads if grad is not None)"
    return [*setup, "with torch.enable_grad():", *(f"    {line}" for line in body), ending]


def port(tensor):
    return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}


def both_sides(cases, tensors, folder):
    """For each case's text and whether it has a gradient: a call in PyTorch, and one in mlower."""
    keys = [f"case{i}" for i in range(len(cases))]
    layers = {key: case.layer()[0] for key, case in zip(keys, cases, strict=True)}
    root = {"inputs": ["x"], "forward": ["return x"]}
    root["layers"] = {key: layer for key, layer in layers.items() if layer}
    doc = {"mlower": 1, "modules": {"Root": root}, "model": {"type": "Root"}, "entries": {}}
    doc["inputs"] = {"x": {"shape": [1]}}
    reference, calls = Reference(doc), {}
    reference.model.eval()
    for key, case in zip(keys, cases, strict=True):
        words = set(re.findall(r"(?<![.\w])\w+(?![=\w])", case.text))
        inputs = {name: tensor for name, tensor in tensors.items() if name in words}
        for with_gradient in (False, True):
            body = statements(case, key, inputs, with_gradient)
            function = reference.function(["self", *inputs], body, reference.env)
            if count := len(function(reference.model, **inputs)):
                entry = f"{key}_{with_gradient:d}"
                ports = {name: port(tensor) for name, tensor in inputs.items()}
                outputs = [f"result{i}" for i in range(count)]
                doc["entries"][entry] = {"inputs": ports, "outputs": outputs, "body": body}
                calls[case.text, with_gradient] = function, entry, inputs
    net = mlower.load(write(doc, folder), threads=torch.get_num_threads())
    net.load_state_dict(reference.model.state_dict())
    eager = {k: lambda f=f, x=x: f(reference.model, **x) for k, (f, _, x) in calls.items()}
    return eager, {k: lambda e=e, x=x: net.run(e, **x) for k, (_, e, x) in calls.items()}


def agrees(got, expected):
    """Taken together, since a gradient that is 0 but for rounding has no scale of its own."""
    got = list(got.values()) if isinstance(got, dict) else [got]
    if [x.shape for x in got] != [x.shape for x in expected]:
        return False
    ours, theirs = (
        torch.cat(
            [(torch.view_as_real(x) if x.is_complex() else x).flatten().float() for x in side]
        )
        for side in (got, [x.resolve_conj() for x in expected])
    )
    allowed = TOLERANCE * theirs.nan_to_num(0, 0, 0).norm() + NOISE * len(theirs) ** 0.5
    return bool((ours - theirs).masked_fill(ours == theirs, 0).norm() <= allowed)


def best_times(eager, ours):
    """A side makes all its calls before the other starts, since idle threads spin for a while.

    A case that seems slow gets more and longer rounds, on both sides: a few milliseconds are easily
    disturbed.
    """
    theirs, own = dict.fromkeys(eager, math.inf), dict.fromkeys(ours, math.inf)
    for turn in range(MOST_ROUNDS):
        keys = [key for key in ours if turn < ROUNDS or theirs[key] < SLOW * own[key]]
        for calls, times in ((eager, theirs), (ours, own)) if keys else ():
            time.sleep(SETTLING_SECONDS)
            for key in keys:
                spent, calls_left = 0, 1 if turn < ROUNDS else WARM_CALLS
                while spent < ROUND_SECONDS or calls_left > 0:
                    took = seconds(calls[key])
                    spent, calls_left = spent + took, calls_left - 1
                    times[key] = min(times[key], took)
    return theirs, own


def measure(cases, tensors, folder):
    """By text and whether it has a gradient: the ratio, mlower's time, and whether results agree."""
    eager, ours = both_sides(cases, tensors, folder)
    random = {case.text for case in cases if case.is_random}
    sound = {key: key[0] in random or agrees(ours[key](), eager[key]()) for key in ours}
    theirs, own = best_times(eager, ours)
    return {key: (theirs[key] / own[key], own[key], sound[key]) for key in ours}


def cell(figures):
    if not figures:
        return " " * 16
    ratio, took, is_sound = figures
    return f"{ratio:7.2f}{took * 1e3:8.2f}{' ' if is_sound else '!'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--scales", default="1,10")
    parser.add_argument("--all", action="store_true", help="prints a row for every case")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    spellings, random = listed_operations()
    paragraphs = read_cases(spellings, random)
    timed = {name for cases in paragraphs for case in cases for name in case.names}
    if missing := sorted(set(spellings) - timed):
        sys.exit(f"operations.txt has no case for: {' '.join(missing)}")
    scales = {scale: operands(scale) for scale in map(int, args.scales.split(","))}
    print(*(f"{f'{way} x{scale}':>15}" for scale in scales for way in ("forward", "gradient")))
    found = []
    for cases in paragraphs:
        cases = [case for case in cases if not args.names or set(args.names) & set(case.names)]
        with tempfile.TemporaryDirectory() as folder:
            tables = [measure(cases, each, Path(folder)) for each in scales.values() if cases]
        for case in cases:
            row = [table.get((case.text, way)) for table in tables for way in (False, True)]
            found += (figures := list(filter(None, row)))
            if args.all or args.names or any(f[0] < SLOW or not f[2] for f in figures):
                print("".join(map(cell, row)), case.text, flush=True)
    ratios, differing = [f[0] for f in found], sum(not f[2] for f in found)
    print(
        f"{len(found)} timings: geometric mean {statistics.geometric_mean(ratios):.2f}, "
        f"{sum(ratio < SLOW for ratio in ratios)} below {SLOW}; {differing} results differ (!)"
    )
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
