"""Each operation and built-in layer against PyTorch: values, result types, and two derivatives.

A case is a line of operations/*.txt. ` ;; ` separates its statements, and the last gives a tensor
or a tuple of them. A line may open with a layer in JSON, which the statements call as `f`. Several
cases share one build, each with parameters of its own. A line that ends in `  # torch 2.16` is left
out under an older PyTorch, which fails it or gives other numbers.
"""

import functools
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from binaries import SANITIZED
from operation_cases import describe
from reference import Reference
from safetensors.torch import load_file
from second_order import exact_derivatives, reals, with_second_order
from support import DEVICE, PROBE_RATE, TESTS, Case, agree, run

pytestmark = pytest.mark.numeric

CASES_IN_A_BUILD = 12
# These unroll into many kernels, of the kinds that the other families have too.
LARGE_FAMILIES = ("distributions", "fourier", "linalg")


def with_loss(doc):
    """Names the outputs, and adds a loss that weighs each of their elements at random.

    Also gives the case and the element count of each parameter and output that has a gradient.
    """
    reference = Reference(doc)
    batch = reference.batch(reference.sample(1), 0)
    outputs = {
        f"{name}_{i}": x
        for name, case in reference.model.named_children()
        for i, x in enumerate(case(**batch))
    }
    tracked = {name: x for name, x in outputs.items() if x.requires_grad}
    flat = [f"torch.view_as_real({k})" if x.is_complex() else k for k, x in tracked.items()]
    live = {k: p for k, p in sorted(reference.model.named_parameters()) if p.requires_grad}
    sizes = {name: len(reals(x)) for name, x in (live | tracked).items()}
    doc = doc | {"outputs": [*outputs]}
    if flat:
        size = 2 * max(x.numel() for x in outputs.values()) + len(flat)
        doc["targets"] = {"weight": {"shape": [size]}}
        doc["loss"] = [
            f"flat = [x.flatten() for x in [{', '.join(flat)}]]",
            "return sum((x * weight[i:i + len(x)]).sum() for i, x in enumerate(flat))",
        ]
        doc["optimizers"] = [{"type": "SGD", "name": "sgd", "lr": PROBE_RATE}]
    return doc, flat, sizes


def as_written_step(doc):
    """The same step, which needs no entry points to evaluate or to accumulate: a quicker build."""
    *weighing, total = doc["loss"]
    step = [
        f"{', '.join(doc['outputs'])}, = self({', '.join(doc['inputs'])})",
        *weighing,
        total.replace("return", "loss =", 1),
        "loss.backward()",
        "sgd.step()",
        "return loss",
    ]
    return {key: value for key, value in doc.items() if key != "loss"} | {"train_step": step}


class Results:
    """What mlower, PyTorch in float64 and PyTorch in float32 compute for some cases."""

    def __init__(self, lines):
        doc, flat, self.sizes = with_loss(describe(lines))
        # A second derivative is made of the same operations, so the slower runs leave it out.
        self.has_second_order = bool(flat) and DEVICE == "cpu" and not SANITIZED
        if self.has_second_order:
            built = with_second_order(doc, flat, self.sizes.values())
        else:
            built = as_written_step(doc) if flat else doc
        self.doc = doc | {"modules": built["modules"]}
        with TemporaryDirectory() as folder:
            self.case = case = Case(built, Path(folder), batches=1)
            run(case.binary, "infer", *case.files, "--out", case.folder / "out")
            outputs = {name: x.clone() for name, x in load_file(case.folder / "out").items()}
            trained = case.train(case.binary, 1)[0] if flat else None
        self.outputs = [outputs, *case.references(self.doc, self.infer)]
        self.states = trained and [trained, *case.references(self.doc, self.step)]
        if self.has_second_order:
            self.second_order = case.references(self.doc, self.second_derivatives)

    def infer(self, reference):
        reference.model.eval()
        with torch.no_grad():
            outputs = reference.forward(reference.batch(self.case.data, 0))
        return {name: torch.atleast_1d(x).resolve_conj() for name, x in outputs.items()}

    def step(self, reference):
        reference.train_step(reference.batch(self.case.data, 0))
        return reference.state()

    def second_derivatives(self, reference):
        """By the name of a parameter or an output."""
        inputs, derivatives = reference.batch(self.case.data, 0), {}
        weight, outputs = inputs.pop("weight"), [key for key in self.sizes if "." not in key]
        seeds = {key: weight[i : i + self.sizes[key]] for i, key in enumerate(outputs)}
        for name, case in reference.model.named_children():
            keys = [key for key in self.sizes if key.startswith((f"{name}.", f"{name}_"))]
            if own := [seeds[key] for key in keys if key in seeds]:
                found = exact_derivatives(case, inputs, own)
                derivatives |= {key: x.flatten() for key, x in zip(keys, found, strict=True)}
        return derivatives

    def check_second_order(self, name):
        got = dict(
            zip(self.sizes, self.states[0]["second"].split([*self.sizes.values()]), strict=True)
        )
        exact, single = self.second_order
        keys = [key for key in exact if key.startswith((f"{name}.", f"{name}_"))]
        largest = max((exact[key].nan_to_num(0, 0, 0).norm() for key in keys), default=0)
        for key in keys:
            what = f"second derivative for {key}"
            # PyTorch divides 0 by 0 at some points, such as a norm of 0.
            sides = [x[key][~exact[key].isnan()] for x in (got, exact, single)]
            agree(what, *sides, 2e-4, 1e-5 + 1e-6 * largest)

    def check_outputs(self, name):
        got, exact, single = self.outputs
        for key in exact:
            if key.startswith(f"{name}_"):
                assert got[key].dtype == single[key].dtype, key
                agree(key, got[key], exact[key], single[key], 2e-5, floor=1e-6)

    def check_step(self, name):
        """One step of SGD shows each parameter's gradient, and each buffer's update."""
        got, keys, _ = ([k for k in sorted(s) if k.startswith(f"{name}.")] for s in self.states)
        assert got == keys, "the saved names are not the state_dict's"
        moves = {key: [s[key].double() - self.case.start[key] for s in self.states] for key in keys}
        sizes = [exact.nan_to_num(0, 0, 0).norm() for _, exact, _ in moves.values()]
        for key, move in moves.items():
            is_buffer = "running" in key or "tracked" in key
            agree(f"change of {key}", *move, 1e-4, 1e-6 if is_buffer else 1e-5 + 1e-6 * max(sizes))


def attempted(cases):
    try:
        return Results(dict(cases))
    except AssertionError as error:
        return error


@functools.lru_cache(maxsize=1)
def shared_results(cases):
    """By name, its results or its error. A failed build is blamed on the cases that fail alone."""
    shared = attempted(cases)
    if isinstance(shared, AssertionError):
        alone = {name: attempted([(name, line)]) for name, line in cases}
        if any(isinstance(found, AssertionError) for found in alone.values()):
            return alone
    return {name: shared for name, _ in cases}


def all_cases():
    for path in sorted((TESTS / "operations").glob("*.txt")):
        lines = [line.partition("  # torch ") for line in path.read_text().splitlines()]
        cases = [
            (f"{path.stem}{number}", line)
            for number, (line, _, version) in enumerate(lines, 1)
            if torch.__version__ >= (version or "0")
        ]
        marks = [pytest.mark.large] if path.stem in LARGE_FAMILIES else []
        for i, (name, _) in enumerate(cases):
            first = i - i % CASES_IN_A_BUILD
            neighbours = tuple(cases[first : first + CASES_IN_A_BUILD])
            yield pytest.param(name, neighbours, id=name, marks=marks)


@pytest.mark.parametrize(("name", "neighbours"), list(all_cases()))
def test_operation(name, neighbours):
    results = shared_results(neighbours)[name]
    if isinstance(results, AssertionError):
        raise results
    results.check_outputs(name)
    if results.states:
        results.check_step(name)
    if results.has_second_order:
        results.check_second_order(name)
