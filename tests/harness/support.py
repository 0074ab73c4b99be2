"""Drives mlower from outside, and compares what its binaries compute with the reference."""

import json
import os
import subprocess
from pathlib import Path

import torch
from reference import Reference
from safetensors.torch import load_file, save_file

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
MODELS, DATA = ROOT / "examples" / "models", ROOT / "examples" / "data"
MLOWER = Path(os.environ.get("MLOWER") or ROOT / "build" / "bin" / "mlower").resolve()
os.environ["MLOWER"] = str(MLOWER)  # for the exporter
DEVICE = os.environ.get("MLOWER_DEVICE", "cpu")
TARGET = os.environ.get("MLOWER_TARGET")
ARM = "aarch64-linux-gnu"
EMULATOR = ["qemu-aarch64", "-L", f"/usr/{ARM}"]

# name: (model, consts for each device)
WORKLOADS = {
    "step_heads": ("step_heads", {"cpu": {}, "cuda": {}}),
    "mlp": ("digits", {
        "cpu": {"batch": 128, "pixels": 784, "hidden": 512},
        "cuda": {"batch": 1024, "pixels": 784, "hidden": 2048}}),
    "gcn": ("gcn", {
        "cpu": {"nodes": 2708, "features": 1433},
        "cuda": {"nodes": 2708, "features": 1433}}),
    "word_lm": ("word_lm", {
        "cpu": {"batch": 20, "bptt": 35, "vocab": 10000, "width": 200},
        "cuda": {"batch": 64, "bptt": 35, "vocab": 33278, "width": 650}}),
    "prompt_tuning": ("prompt_tuning", {
        "cpu": {"batch": 8, "length": 48, "vocab": 2000, "width": 128},
        "cuda": {"batch": 32, "length": 128, "vocab": 32128, "width": 512, "depth": 6}}),
    "complex_attention": ("complex_attention", {
        "cpu": {"batch": 8, "patches": 32, "width": 64},
        "cuda": {"batch": 32, "patches": 128, "width": 256, "depth": 4}}),
    "gpt": ("gpt", {
        "cpu": {"batch": 12, "context": 64, "width": 128, "depth": 4},
        "cuda": {"batch": 8, "context": 1024, "vocab": 50304, "width": 768, "heads": 12, "depth": 12}}),
    "resnet": ("resnet", {
        "cpu": {"batch": 32, "side": 32, "width": 16, "depth": 3},
        "cuda": {"batch": 256, "side": 32, "width": 64, "depth": 3}}),
    "gan": ("gan", {
        "cpu": {"batch": 128, "features": 32, "latent": 16, "width": 64},
        "cuda": {"batch": 512, "features": 128, "latent": 128, "width": 256}}),
    "physics": ("physics", {
        "cpu": {"batch": 512, "known": 64, "depth": 8},
        "cuda": {"batch": 10000, "known": 100, "depth": 8}}),
}  # fmt: skip

# Open MPI's settings for ranks that talk through shared memory and the loopback alone.
ON_ONE_MACHINE = {"plm": "isolated", "pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo"}

# Powers of two keep the gradient recoverable from one step of plain SGD.
PROBE_RATE = 2.0**14


def settings(consts):
    return [word for name, value in consts.items() for word in ("--set", f"{name}={value}")]


def attempt(*command, timeout=900):
    words = [*map(str, command)]
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, check=False)


def run(*command):
    done = attempt(*command)
    assert done.returncode == 0, f"{' '.join(done.args)}: exit {done.returncode}\n{done.stderr}"
    return done


def write(doc, folder, name="model"):
    path = folder / f"{name}.json"
    path.write_text(json.dumps(doc, indent=1))
    return path


def build(doc, folder, name="model", flags=()):
    """With `--target`, the result is a script that runs the program under QEMU."""
    binary, flags = folder / name, [*(["--target", TARGET] if TARGET else []), *flags]
    output = f"{binary}.arm" if "--target" in flags else binary
    run(MLOWER, "build", write(doc, folder, name), "-o", output, "--device", DEVICE, *flags)
    if output != binary:
        binary.write_text(f'#!/bin/sh\nexec {" ".join(EMULATOR)} "$0.arm" "$@"\n')
        binary.chmod(0o755)
    return binary


def probed(doc):
    """With a step that shows the gradients. `check_gradients` then needs no second build."""
    unclipped = {key: value for key, value in doc.items() if key != "clip_grad_norm"}
    return unclipped | {"optimizers": [{"type": "SGD", "lr": PROBE_RATE}]}


def losses(log):
    return torch.tensor([json.loads(line)["loss"] for line in log.read_text().splitlines()])


def agree(what, got, exact, single, tolerance, floor=0.0):
    """`got` is within `tolerance` of float64, or within 20 times PyTorch's own float32 error."""
    assert got.shape == exact.shape, f"{what}: shape {list(got.shape)}, not {list(exact.shape)}"
    if not (exact.is_floating_point() or exact.is_complex()):
        assert torch.equal(got, exact), f"{what}:\n{got}\nis not\n{exact}"
        return
    if exact.is_complex():
        got, exact, single = (torch.view_as_real(t) for t in (got, exact, single))
    got, single, finite = got.to(exact.dtype), single.to(exact.dtype), exact.isfinite()
    torch.testing.assert_close(got[~finite], exact[~finite], equal_nan=True, msg=f"{what}: inf/nan")
    error, noise = (got - exact)[finite].norm(), (single - exact)[finite].nan_to_num().norm()
    size = exact[finite].norm()
    assert error <= tolerance * size + 20 * noise + floor, (
        f"{what}: off by {error:.3g} of {size:.3g}"
    )


class Case:
    """One description, with the starting weights and data that every side gets."""

    def __init__(self, doc, folder, flags=(), batches=2):
        self.doc, self.folder, self.flags, self.batches = doc, folder, flags, batches
        torch.manual_seed(1)
        reference = Reference(doc)
        self.start, self.data = reference.state(), reference.sample(batches)
        self.weights_file, self.data_file = (
            folder / "start.safetensors",
            folder / "data.safetensors",
        )
        save_file(self.start, self.weights_file)
        save_file(self.data, self.data_file)
        self.files = ["--weights", self.weights_file, "--data", self.data_file]
        self.binary = build(doc, folder, flags=flags)

    def references(self, doc, job):
        """`job` done in float64, then in float32."""
        results = []
        for wide in (True, False):
            reference = Reference(doc, wide=wide)
            reference.model.load_state_dict(self.start)
            results.append(job(reference))
        return results

    def gradients(self, reference):
        reference.loss(reference.batch(self.data, 0)).backward()
        named = reference.model.named_parameters()
        return {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in named}

    def train(self, binary, steps):
        saved, log = self.folder / "trained.safetensors", self.folder / "log.jsonl"
        log.unlink(missing_ok=True)
        run(binary, "train", *self.files, "--steps", steps, "--save", saved, "--log", log)
        return {k: v.clone() for k, v in load_file(saved).items()}, losses(log)

    def check_outputs(self):
        def job(reference):
            reference.model.eval()
            with torch.no_grad():
                runs = [
                    reference.forward(reference.batch(self.data, i)) for i in range(self.batches)
                ]
            return {k: torch.cat([torch.atleast_1d(r[k]) for r in runs]) for k in reference.outputs}

        out = self.folder / "out.safetensors"
        run(self.binary, "infer", *self.files, "--out", out)
        got, (exact, single) = load_file(out), self.references(self.doc, job)
        assert {k: v.dtype for k, v in got.items()} == {k: v.dtype for k, v in single.items()}
        for name in exact:
            agree(f"output {name}", got[name], exact[name], single[name], 2e-5, floor=1e-6)

    def check_gradients(self, tolerance=1e-4):
        doc, binary = probed(self.doc), self.binary
        if doc != self.doc:
            binary = build(doc, self.folder, "probe", self.flags)
        trained, _ = self.train(binary, 1)
        exact, single = self.references(doc, self.gradients)
        floor = 1e-9 + 1e-6 * max(g.abs().nan_to_num(0, 0, 0).norm() for g in exact.values())
        for name in exact:
            got = (self.start[name].to(exact[name].dtype) - trained[name]) / PROBE_RATE
            agree(f"gradient of {name}", got, exact[name], single[name], tolerance, floor)

    def check_training(self, steps=5):
        def job(reference):
            curve = [reference.train_step(reference.batch(self.data, i)) for i in range(steps)]
            return reference.state(), torch.tensor(curve)

        trained, curve = self.train(self.binary, steps)
        (exact, exact_curve), (single, single_curve) = self.references(self.doc, job)
        agree("losses", curve, exact_curve, single_curve, 1e-4)
        assert sorted(trained) == sorted(exact), "the saved names are not the state_dict's"
        gradients = self.references(self.doc, self.gradients)[0]
        largest = max(g.abs().max() for g in gradients.values())
        for name, start in self.start.items():
            keep = torch.ones_like(start, dtype=torch.bool)
            if name in gradients:
                # Adam scales a gradient that is zero but for rounding up to a full step.
                size = gradients[name].abs()
                keep = (size > 1e-7 * largest) | ((size == 0) & (not name.endswith("bias")))
            moves = [(state[name] - start)[keep] for state in (trained, exact, single)]
            agree(f"change of {name}", *moves, 5e-3)

    def check_steps(self, steps=5):
        """Every logged figure and all that is saved. For optimizers that do not magnify rounding."""

        def job(reference):
            log = [reference.logged_step(reference.batch(self.data, i)) for i in range(steps)]
            return reference.state(), log

        trained, _ = self.train(self.binary, steps)
        (exact, exact_log), (single, single_log) = self.references(self.doc, job)
        log = [json.loads(line) for line in (self.folder / "log.jsonl").read_text().splitlines()]
        for name in exact_log[0]:
            sides = (log, exact_log, single_log)
            curves = [torch.tensor([float(line[name]) for line in side]).double() for side in sides]
            agree(name, *curves, 1e-4, floor=1e-6)
        assert sorted(trained) == sorted(exact), "the saved names are not the state_dict's"
        for name, start in self.start.items():
            moves = [state[name] - start for state in (trained, exact, single)]
            agree(f"change of {name}", *moves, 1e-3, floor=1e-6)
