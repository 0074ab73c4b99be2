"""Compiles many programs as one description, finds those that differ, and shrinks them."""

import dataclasses
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support import DEVICE, MLOWER, PROBE_RATE, agree, write

from differential.program import POINTS, execute, is_real_or_complex, loss_weights, results

# The last is for `chunk`, which gives fewer pieces at some sizes between the points.
REFUSAL = r"error\[(unsupported|data-dependent)\].*|has \d+ items?, for \d+ targets"

# A size from data that is 1 at every point is drawn as 1, so a loss may seem to broadcast its target.
ALLOWED = ["--allow", "loss-broadcast"]
# A size that varies is not broadcast, and a mask may happen to leave one element at every point.
NOT_BROADCAST = r"the sizes do not fit: .* == .*, and has (1 and \d+|\d+ and 1)$"
# Together, programs may cut the ranges into more parts than an entry point may have.
TOO_MANY_PARTS = "must be known while compiling"


class CommandError(Exception):
    pass


def command(*words, fuses=True):
    environment = os.environ | {"MLOWER_NO_FUSION": "0" if fuses else "1", "MLOWER_POISON": "1"}
    done = subprocess.run(
        [*map(str, words)], capture_output=True, text=True, env=environment, timeout=900
    )
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise CommandError(f"{words[1]}: exit {done.returncode}: {(errors or [done.stderr])[0]}")


class Pack:
    """A description with a module for each program, and the weights and data that go with it."""

    def __init__(self, programs):
        root = {"layers": {}, "parameters": {"spare": "torch.zeros(1)"}, "inputs": ["unused"]}
        self.doc = {
            "mlower": 1,
            "modules": {"Pack": root | {"forward": ["outputs = []"]}},
            "model": {"type": "Pack"},
            "inputs": {"unused": {"shape": [1]}},
            "outputs": [],
            "targets": {},
            "loss": ["loss = self.spare.sum()"],
            "optimizers": [{"type": "SGD", "lr": PROBE_RATE}],
        }
        self.weights, self.data = {"spare": torch.zeros(1)}, {"unused": torch.zeros(1)}
        self.points = POINTS if any(program.point for program in programs) else [{}]
        if self.points is POINTS:
            self.add_sizes()
        for i, program in enumerate(programs):
            self.add_module(f"p{i}", program)
            self.add_outputs(f"p{i}", program)
        self.doc["modules"]["Pack"]["forward"].append("return outputs")
        self.doc["loss"].append("return loss")

    def add_sizes(self):
        """The binary reads them from the shape of the unused input."""
        values = {name: [point[name] for point in POINTS] for name in POINTS[0]}
        self.doc["consts"] = POINTS[0]
        self.doc["sizes"] = {k: {"min": min(v), "max": max(v)} for k, v in values.items()}
        self.doc["inputs"]["unused"]["shape"] += values

    def add_data(self, section, name, tensor):
        self.doc[section][name] = {"shape": list(tensor.shape), "dtype": str(tensor.dtype)[6:]}
        self.data[name] = tensor

    def add_module(self, prefix, program):
        module = {"layers": {}, "parameters": {}, "buffers": {}, "inputs": [], "forward": []}
        for name, leaf in program.leaves.items():
            if leaf.requires_grad or leaf.dim() == 0:
                section = "parameters" if leaf.requires_grad else "buffers"
                module[section][name] = f"torch.zeros({list(leaf.shape)}, dtype={leaf.dtype})"
                # A program may reshape a leaf in place, which a buffer refuses.
                copy = "" if leaf.requires_grad else ".clone()"
                module["forward"].append(f"{name} = self.{name}{copy}")
                self.weights[f"{prefix}.{name}"] = leaf.detach().clone()
            else:
                module["inputs"].append(name)
                self.add_data("inputs", f"{prefix}_{name}", leaf.clone())
        for name, (spec, layer) in program.layers.items():
            module["layers"][name] = spec or {"type": f"{prefix}_{name}"}
            if not spec:
                self.doc["modules"][f"{prefix}_{name}"] = layer.module
            self.weights |= {
                f"{prefix}.{name}.{k}": v.clone() for k, v in layer.state_dict().items()
            }
        module["forward"] += [*program.lines, f"return [{', '.join(program.outputs)}]"]
        self.doc["modules"][prefix.upper()] = module
        root, inputs = self.doc["modules"]["Pack"], [f"{prefix}_{k}" for k in module["inputs"]]
        root["layers"][prefix] = {"type": prefix.upper()}
        root["inputs"] += inputs
        root["forward"].append(f"outputs += self.{prefix}({', '.join(inputs)})")

    def add_outputs(self, prefix, program):
        scopes = [execute(sized) for sized in program.at_each_point()]
        for name in program.outputs:
            outputs, flat = [scope[name] for scope in scopes], f"{prefix}_{name}_out"
            output = max(outputs, key=torch.numel)
            self.doc["outputs"].append(flat)
            if is_real_or_complex(output) and output.numel():
                self.add_data("targets", f"{prefix}_{name}_weights", loss_weights(name, output))
                flat = f"torch.view_as_real({flat}.resolve_conj())" if output.is_complex() else flat
                if any(x.isinf().any() for x in outputs):
                    flat = f"{flat}.masked_fill({flat}.isinf(), 0)"
                part = f"[:{flat}.numel()]" if program.point else ""
                term = f"({flat}.reshape(-1) * {prefix}_{name}_weights{part}).sum()"
                self.doc["loss"].append(f"loss = loss + {term}.float()")

    def run(self, folder, fuses):
        """For each point, a function from a program's place and a key of `results` to a tensor."""
        binary = folder / "model"
        flags = ["-o", binary, "--device", DEVICE, *ALLOWED]
        command(MLOWER, "build", write(self.doc, folder), *flags, fuses=fuses)
        save_file(self.weights, folder / "weights")
        return [self.run_at(point, binary, folder) for point in self.points]

    def run_at(self, point, binary, folder):
        out, saved = folder / "out", folder / "saved"
        save_file(self.data | {"unused": torch.zeros(1, *point.values())}, folder / "data")
        files = ["--weights", folder / "weights", "--data", folder / "data"]
        command(binary, "infer", *files, "--out", out)
        command(binary, "train", *files, "--steps", 1, "--save", saved)
        outputs, trained = ({k: v.clone() for k, v in load_file(f).items()} for f in (out, saved))

        def look_up(place, key):
            kind, name = key.split()
            if kind == "output":
                return outputs[f"p{place}_{name}_out"]
            after = trained[f"p{place}.{name}"]
            return (
                after
                if kind == "buffer"
                else (self.weights[f"p{place}.{name}"] - after) / PROBE_RATE
            )

        return look_up


def difference(program, place, look_up):
    exact, single = results(program, wide=True), results(program, wide=False)
    sizes = [v.abs().nan_to_num(0, 0, 0).norm() for v in exact.values() if is_real_or_complex(v)]
    for key in exact:
        got, *wanted = map(torch.atleast_1d, (look_up(place, key), exact[key], single[key]))
        if got.dtype != single[key].dtype:
            return f"{key}: {got.dtype}, not {single[key].dtype}"
        try:
            agree(key, got, *wanted, 1e-4, floor=1e-5 + 1e-6 * max(sizes, default=0))
        except AssertionError as error:
            return str(error)[:300]
    return None


def first_difference(program, place, look_ups):
    for sized, look_up in zip(program.at_each_point(), look_ups, strict=False):
        if found := difference(sized, place, look_up):
            return f"at {sized.point}: {found}" if sized.point else found
    return None


def refusal(program):
    """The message with which mlower refuses a program, by name, for a size that must be fixed."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            command(MLOWER, "check", write(Pack([program]).doc, Path(folder)), *ALLOWED)
        except CommandError as error:
            return re.search(f"{REFUSAL}|$", str(error))[0]
    return ""


def faults(programs, folder, fuses=True):
    """For each program, None or what went wrong. A pack that fails as a whole is halved."""
    try:
        look_ups = Pack(programs).run(folder, fuses)
    except CommandError as error:
        if len(programs) == 1:
            return [None if re.search(NOT_BROADCAST, str(error)) else str(error)]
        half = len(programs) // 2
        found = faults(programs[:half], folder, fuses) + faults(programs[half:], folder, fuses)
        if not any(found) and not re.search(f"{NOT_BROADCAST}|{TOO_MANY_PARTS}", str(error)):
            names = ", ".join(program.name for program in programs)
            raise AssertionError(f"{names} fail only together: {error}") from error
        return found
    return [first_difference(program, i, look_ups) for i, program in enumerate(programs)]


def smaller_programs(program):
    """With one output, or less one statement, whose results become leaves unless sizes vary."""
    if len(program.outputs) > 1:
        yield from (dataclasses.replace(program, outputs=[name]) for name in program.outputs)
    statements = [statement.splitlines() for statement in program.statements()]
    for i in reversed(range(len(statements))):
        before, after = sum(statements[:i], []), sum(statements[i + 1 :], [])
        if program.point:
            lines = before + after
            outputs = [
                name for name in program.outputs if re.search(rf"\b{name}\b", " ".join(lines))
            ]
            yield dataclasses.replace(program, lines=lines, outputs=outputs)
            continue
        old = execute(dataclasses.replace(program, lines=before))
        new = execute(dataclasses.replace(program, lines=before + statements[i]))
        made = {
            name: value.detach()
            .resolve_conj()
            .contiguous()
            .clone()
            .requires_grad_(value.requires_grad and bool(value.isfinite().all()))
            for name, value in new.items()
            if name not in old and torch.is_tensor(value)
        }
        yield dataclasses.replace(program, leaves=program.leaves | made, lines=before + after)


def runs_in_pytorch(program):
    try:
        for sized in program.at_each_point():
            results(sized, wide=False)
    except (RuntimeError, NameError, IndexError, KeyError):
        return False
    return bool(program.outputs)


def shrink(program, fault, find_faults):
    """The smallest program found that still has a fault, and that fault."""
    while True:
        candidates = [p.without_unused() for p in smaller_programs(program) if runs_in_pytorch(p)]
        found = zip(candidates, find_faults(candidates) if candidates else [], strict=True)
        smaller = next(((p, f) for p, f in found if f), None)
        if smaller is None:
            return program, fault
        program, fault = smaller


def check(programs, folder, fuses):
    """A report on each program that differs from PyTorch."""
    reports = []
    for program, fault in zip(programs, faults(programs, folder, fuses), strict=True):
        if fault:
            small, fault = shrink(program, fault, lambda some: faults(some, folder, fuses))
            reports.append(f"{program.name}, {'fused' if fuses else 'unfused'}: {fault}\n{small}")
    return reports
