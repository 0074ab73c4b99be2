"""
The self-check: runs the exported description beside eager PyTorch, and refuses it if they differ.

One build has the declared sizes, and a second has other batch sizes. Each infers, is reset, and
trains. A large model trains only in the build with the smaller batch.
"""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from mlower.errors import Error, ExportError
from mlower.exporter.arguments import Arguments
from mlower.exporter.files import Exported
from mlower.exporter.literals import BATCH
from mlower.exporter.procedures import line_of
from mlower.exporter.source import quiet, raising_line
from mlower.exporter.verify.blame import forward_line, parting_module
from mlower.exporter.verify.compare import Difference, first_difference
from mlower.exporter.verify.compiled import (
    TRAINING_KEYS,
    Compiled,
    Json,
    Program,
    Shapes,
    Stopped,
    without,
)
from mlower.exporter.verify.coverage import batches_for_ways, cache_calls, call_at, other_sizes
from mlower.exporter.verify.eager import Eager, Rejected, member_at
from mlower.exporter.verify.episode import Call, Episode, Kind, Record, sample
from mlower.exporter.verify.inputs import Batches, Contents
from mlower.exporter.verify.sandbox import Variation
from mlower.exporter.verify.stepping import smoothed

# Past either count of elements, a model is large, and has fewer calls.
LARGE_WEIGHTS, LARGE_INPUTS = 2**24, 2**20
PLAIN_SGD = [{"type": "SGD", "lr": 1}]
SKIP = "`verify=False` exports without this check"


def check_against_pytorch(arguments: Arguments, exported: Exported, path: Path) -> None:
    """`path` is the description, beside its weights, in a folder that may be written to."""
    with quiet(), torch.inference_mode(False), torch.device("cpu"):
        SelfCheck(arguments, exported, path.with_suffix(".safetensors")).run()


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


class Unbuilt(ExportError):
    """No variant of the description compiles."""


class BatchMatters(ExportError):
    """The export differs at another batch size. The tracer does not see a test for a size of 1."""


class SelfCheck:
    def __init__(self, arguments: Arguments, exported: Exported, weights: Path) -> None:
        self.arguments, self.description, self.weights = arguments, exported.description, weights
        differentiates = "torch.autograd.grad" in json.dumps(
            without(self.description, *TRAINING_KEYS)
        )
        self.eager = Eager(arguments, exported.weights, differentiates)
        # By entry; None is forward.
        self.batches: dict[str | None, Batches] = {
            None: Batches(arguments.inputs, arguments.targets)
        }
        self.batches |= {name: Batches(each.inputs, {}) for name, each in arguments.entries.items()}
        self.start = {name: sample(weight) for name, weight in exported.weights.items()}
        self.is_written = "train_step" in self.description
        self.trains = self.is_written or {"loss", "optimizers"} <= self.description.keys()
        self.is_large = (
            sum(each.numel() for each in exported.weights.values()) > LARGE_WEIGHTS
            or sum(each.numel() for each in arguments.inputs.values()) > LARGE_INPUTS
        )
        self.contents = [Contents.DRAWN, Contents.EXAMPLE, Contents.WIDE][: 3 - self.is_large]
        self.has_state = any("state" in m for m in self.description.get("modules", {}).values())
        self.has_conditions = exported.has_conditions
        self.rejection: Exception | None = None  # PyTorch's last

    def run(self) -> None:
        if self.arguments.cache:
            return self.check_cache()
        self.check_libraries()
        has_new_loss = "loss" in self.description and (self.is_written or not self.trains)
        if "metrics" in self.description or has_new_loss:
            shapes = {name: tuple(each.shape) for name, each in self.batches[None].examples.items()}
            calls = [Call(self.batches[None].make(Contents.DRAWN, shapes), scores=True)]
            episode = Episode(calls, self.description.get("consts", {}))
            self.judge(Program(self.description, self.weights), episode)

    def check_cache(self) -> None:
        calls = cache_calls(self.arguments, self.batches, self.is_large)
        with self.build_first([self.description]) as net:
            self.judge(net, Episode(calls, self.arguments.sizes.usual))
        self.require(any(call.entry is None for call in calls))

    def check_libraries(self) -> None:
        batch = 0 if self.arguments.sizes else self.description.get("consts", {}).get(BATCH, 0)
        if self.is_large and batch > 1:
            self.check_declared(self.contents if self.has_state else [Contents.EXAMPLE], [])
            if any(self.check_other(size, self.contents) for size in (1, 2) if size < batch):
                return
        self.check_declared(self.contents, self.contents)
        # Over several steps, ReLUs that rounding flips widen the tolerance. One step keeps it tight.
        steps = [] if self.is_large else [Contents.DRAWN]
        if not (batch and self.check_other(batch + 1, steps)) and steps and self.trains:
            with self.build_first(self.variants(self.description, trains=True)) as net:
                self.judge_training(net, steps)

    def check_declared(self, calls: Sequence[Contents], steps: Sequence[Contents]) -> None:
        trains = self.trains and bool(steps)
        with self.build_first(self.variants(self.description, trains)) as net:
            consts, shapes = net.shapes("infer")[0]
            self.require(self.judge(net, Episode(self.calls(calls, shapes), consts)))
            self.require(self.judge_entries(net, calls))
            if trains:
                self.require(self.judge_training(net, steps))
            elif self.has_state:
                self.judge(net, Episode(self.calls([Contents.WIDE], shapes), consts))
            self.judge_sizes(net, trains)
            if self.has_conditions:
                self.judge_ways(net, trains)

    def judge_sizes(self, net: Compiled, trains: bool) -> None:
        for values in other_sizes(self.arguments, self.is_large):
            calls = [
                call_at(self.arguments, v, values, k) for k, v in reversed(self.batches.items())
            ]
            self.judge_with_step(net, calls, trains)

    def judge_ways(self, net: Compiled, trains: bool) -> None:
        for batch in batches_for_ways(self.eager, self.batches[None], self.is_large, trains):
            self.judge_with_step(net, [Call(batch)], trains)

    def judge_with_step(self, net: Compiled, calls: list[Call], trains: bool) -> None:
        """The step is on the last call's batch. Optimizers go on from step to step, so start anew."""
        consts = self.description.get("consts", {})
        if trains:
            net.start_over()
            calls.append(dataclasses.replace(calls[-1], trains=True))
        self.judge(net, Episode(calls, consts, net.description.get("optimizers") != PLAIN_SGD))

    def check_other(self, batch: int, steps: Sequence[Contents]) -> bool:
        """False if PyTorch rejects that size, or it does not compile, and so cannot be wrong."""
        description = self.description | {"consts": self.description["consts"] | {BATCH: batch}}
        trains = self.trains and bool(steps)
        variants = self.variants(description, trains)
        if not self.is_large and self.description["consts"][BATCH] > 1:
            variants.insert(0, variants[0] | {"sizes": {BATCH: [batch, 1]}})
        try:
            with self.build_first(variants) as net:
                self.judge_entries(net, [Contents.DRAWN])
                calls = self.contents if self.is_large else [Contents.DRAWN]
                judged = [
                    self.judge(net, Episode(self.calls(calls, shapes), consts))
                    for consts, shapes in net.shapes("infer")[trains:]  # training infers too
                ]
                return self.judge_training(net, steps) if trains else judged[0]
        except Unbuilt:
            return False
        except ExportError as error:
            raise BatchMatters(error.reason, error.line) from None

    def variants(self, description: Json, trains: bool) -> list[Json]:
        """Plain SGD stands in for optimizers at rest, and for groups that `mlower check` faults."""
        if not trains:
            return [without(description, *TRAINING_KEYS)]
        if self.is_written:
            optimizers = smoothed(description.get("optimizers", []))
            return [without(description, "metrics", "loss") | {"optimizers": optimizers}]
        rates = [g["lr"] for each in self.arguments.optimizers for g in each.param_groups]
        own = (
            [smoothed(description["optimizers"])] if any(rates) or self.arguments.schedulers else []
        )
        return [
            without(description, "metrics") | {"optimizers": each} for each in [*own, PLAIN_SGD]
        ]

    def calls(
        self, contents: Iterable[Contents], shapes: Shapes, trains: bool = False
    ) -> list[Call]:
        return [Call(self.batches[None].make(each, shapes), trains) for each in contents]

    def judge_entries(self, net: Compiled, contents: Sequence[Contents]) -> bool:
        """In rounds with forward, as one may leave state for another. False if one never ran."""
        if not self.arguments.entries:
            return True
        shapes = {name: net.shapes(f"run_{name}")[0][1] for name in self.arguments.entries}
        consts, forward_shapes = net.shapes("infer")[0]
        calls = []
        for each in contents:
            calls += [Call(self.batches[k].make(each, v), entry=k) for k, v in shapes.items()]
            calls += self.calls([each], forward_shapes)
        self.judge(net, Episode(calls, consts))
        return shapes.keys() <= {call.entry for call in calls}

    def judge_training(self, net: Compiled, contents: Sequence[Contents]) -> bool:
        """It infers before the last step, after which the weights are of no more use."""
        consts, shapes = net.shapes("train_step")[0]
        *first, last = self.calls(contents[: self.arguments.total_steps], shapes, trains=True)
        inference = self.calls([Contents.DRAWN], net.shapes("infer")[0][1])
        episode = Episode(
            [*first, *inference, last], consts, net.description["optimizers"] != PLAIN_SGD
        )
        return self.judge(net, episode) and any(call.trains for call in episode.calls)

    def build_first(self, variants: Sequence[Json]) -> Compiled:
        for description in variants:
            try:
                return Compiled(description, self.weights)
            except Error as error:
                reason = first_line(error).removeprefix(f"{self.weights.parent}/")
        raise Unbuilt(f"the export cannot be built, and so cannot be checked: {reason}\n{SKIP}")

    def require(self, was_judged: bool) -> None:
        if not was_judged and (error := self.rejection):
            raise ExportError(
                f"PyTorch fails on the examples with {type(error).__name__}: {first_line(error)}\n"
                f"give examples on which the model works; {SKIP}",
                raising_line(error),
            )

    def accepted(self, episode: Episode) -> Record:
        """Plays it eagerly. A call that PyTorch rejects gets gentler contents, or is left out."""
        replaced = set()
        while episode.calls:
            try:
                return self.eager.play(episode, Variation())
            except Rejected as rejected:
                self.rejection, call = rejected.cause, episode.calls[rejected.call]
                shapes: Shapes = {name: tuple(each.shape) for name, each in call.batch.items()}
                call.batch, call.rate_scale = (
                    self.batches[call.entry].make(Contents.GENTLE, shapes),
                    None,
                )
                if id(call) in replaced:
                    del episode.calls[rejected.call]
                replaced.add(id(call))
        return {}

    def replay(self, episode: Episode, variation: Variation) -> Record:
        with contextlib.suppress(Rejected):
            return self.eager.play(episode, variation)
        return {}

    def judge(self, net: Compiled | Program, episode: Episode) -> bool:
        """Raises if the two differ. False if PyTorch rejects every call."""
        expected = self.accepted(episode)
        if not expected:
            return False
        try:
            got = net.play(episode, expected, self.start)
        except Stopped as stopped:
            when = self.occasion(episode, stopped.call)
            raise ExportError(
                f"the export stops {when}, and PyTorch does not: {stopped.cause}\n{SKIP}",
                forward_line(self.arguments.model, ""),
            ) from None
        replay = functools.partial(self.replay, episode)
        if found := first_difference(got, expected, self.start, replay):
            when = self.occasion(episode, found.key.call)
            path = parting_module(self.eager, net, episode.calls, found)
            raise self.refusal(found, when, path, episode)
        return True

    def occasion(self, episode: Episode, index: int) -> str:
        steps = sum(call.trains for call in episode.calls[:index])
        if episode.calls[index].trains:
            when = f"in training step {steps + 1}"
        elif steps:
            when = "after training"
        else:
            when = f"in call {index + 1} in evaluation mode"
        if entry := episode.calls[index].entry:
            when += f", which is of the entry `{entry}`"
        declared = self.description.get("consts", {})
        consts = episode.consts | episode.calls[index].sizes
        return when + "".join(f" at {k}={v}" for k, v in consts.items() if v != declared[k])

    def refusal(self, found: Difference, when: str, path: str, episode: Episode) -> ExportError:
        model, what = self.arguments.model, found.key.kind.value.format(found.key.name)
        kind = type(member_at(model, path)).__name__
        place = f"`{path}` ({kind})" if path else f"the forward of {kind}"
        line, cure = forward_line(model, path), "and keep its state in buffers"
        entry = episode.calls[found.key.call].entry
        if self.is_written and any(each.trains for each in episode.calls):
            line, cure = line_of(self.arguments.train_step), "and clear every gradient in each step"
            place = place if path else "`train_step`"
        elif entry and not path:
            place, line = "the entry itself", line_of(self.arguments.entries[entry].function)
        elif not path and found.key.kind in (Kind.LOSS, Kind.METRIC):
            place += f", or {what} itself"
        if found.is_random:
            reason = (
                f"{what} differs between two runs of PyTorch, from {place} on: the model draws "
                "random numbers that an export would freeze\ndraw them with PyTorch, as in "
                "`torch.rand_like(x)`"
            )
        else:
            size = "" if math.isinf(found.size) else f" by {found.size:.2g} of its size"
            reason = (
                f"{what} differs from PyTorch's{size} {when}, which rounding does not explain; "
                f"they first part at {place}\nsomething there acts otherwise while it is traced: "
                f"write it with tensor operations, {cure}; {SKIP}"
            )
        return ExportError(reason, line)
