"""Gathers steps into one forward for each module, good for both training and evaluation."""

import difflib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlower.exporter.statements import Origins, indented, spell_member, write_body
from mlower.exporter.steps import Call, Flow, Step, Value
from mlower.exporter.tree import Kind, Place

CONSTANT = re.compile(r"(?<![\w.])(True|False|\d+\.\d+(?:e-?\d+)?)(?![\w.])")


@dataclass
class Forward:
    inputs: list[str]
    lines: list[str]


class Gatherer:
    """
    Writes the forwards of one mode. A call takes the values that it uses, and returns those that
    others use. A module whose calls do not all read the same is added to `inlined`: its steps
    belong to its callers the next time round.
    """

    def __init__(
        self, flow: Flow, tree: dict[object, Value], inlined: set[int], origins: Origins
    ) -> None:
        self.tree, self.inlined, self.origins = tree, inlined, origins
        self.forwards: dict[int, Forward] = {}  # by the module's id
        self.positions = {step: position for position, step in enumerate(flow.steps)}
        self.last_uses = {
            v: position for step, position in self.positions.items() for v in step.inputs
        }
        self.last_uses |= dict.fromkeys(flow.outputs, len(flow.steps))

    def gather(self, steps: Sequence[Step], depth: int) -> list[Step]:
        """Replaces the steps of each call at this depth by one."""
        gathered = []
        for call, group in itertools.groupby(steps, lambda step: step.calls[depth : depth + 1]):
            inner = list(group)
            if not call:
                gathered += inner
            elif id(call[0].place.holder) in self.inlined:
                gathered += self.gather(inner, depth + 1)
            else:
                end = self.positions[inner[-1]]
                gathered.append(self.call_step(call[0], self.gather(inner, depth + 1), end))
        return gathered

    def call_step(self, call: Call, steps: Sequence[Step], end: int) -> Step:
        place, key = call.place, id(call.place.holder)
        made = dict.fromkeys(value for step in steps for value in step.outputs)
        used = dict.fromkeys(value for step in steps for value in step.inputs)
        free = {v: v.name for v in used if v not in made and not spell_member(place, v)}
        inputs = {value: name for value, name in call.arguments.items() if value in free}
        inputs |= {value: name for value, name in free.items() if value not in inputs}
        outputs = [value for value in made if self.last_uses.get(value, 0) > end]

        if place.kind is Kind.SEQUENTIAL:
            is_sound = is_chain(place, list(inputs), steps, outputs)
        else:
            forward = Forward(*write_body(place, inputs, steps, outputs, self.origins))
            is_sound = self.forwards.setdefault(key, forward) == forward
        if not is_sound:
            self.inlined.add(key)

        arguments = ", ".join(f"_{i + 1}" for i in range(len(inputs)))
        targets = ", ".join(f"_{i}" for i in range(len(outputs)))
        step = Step(f"_0({arguments})", [self.tree[key], *inputs], outputs, targets, line=call.line)
        step.has_effect = any(inner.has_effect for inner in steps)
        step.has_gradient = place.kind is not Kind.SEQUENTIAL or steps[0].has_gradient
        return step


def is_chain(
    place: Place, inputs: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value]
) -> bool:
    """Whether the steps are just what a Sequential does."""
    if len(steps) != len(place.children) or len({step.has_gradient for step in steps}) != 1:
        return False
    for child, step in zip(place.children.values(), steps, strict=True):
        is_plain = (step.source, step.targets) == ("_0(_1)", "_0") and step.inputs[1:] == inputs
        if not is_plain or child.path not in step.inputs[0].paths:
            return False
        inputs = step.outputs
    return inputs == outputs


def merge_constants(training: str, evaluation: str) -> str | None:
    """One text for both, if they differ in nothing but flags and rates."""
    first, second = CONSTANT.split(training), CONSTANT.split(evaluation)
    if first[::2] != second[::2]:
        return None
    for i, pair in enumerate(zip(first, second, strict=True)):
        if pair == ("True", "False"):
            first[i] = "self.training"
        elif pair[0] != pair[1]:
            first[i] = f"({pair[0]} if self.training else {pair[1]})"
    return "".join(first)


def whole_statements(lines: Sequence[str]) -> list[str]:
    return re.split(r"\n(?! )", "\n".join(lines))


def merge_modes(training: Sequence[str], evaluation: Sequence[str]) -> list[str]:
    """In either mode, the result runs exactly that mode's statements."""
    first, second = whole_statements(training), whole_statements(evaluation)
    lines = []
    for _, a, a_end, b, b_end in difflib.SequenceMatcher(None, first, second, False).get_opcodes():
        ours, theirs = "\n".join(first[a:a_end]), "\n".join(second[b:b_end])
        if (merged := merge_constants(ours, theirs)) is not None:
            lines += merged.splitlines()
            continue
        if ours:
            lines += ["if self.training:", *indented(ours.splitlines())]
        if theirs:
            lines += ["else:" if ours else "if not self.training:", *indented(theirs.splitlines())]
    return [
        line.replace(", dropout_p=0.0)", ")").replace(", dropout_p=0.0,", ",") for line in lines
    ]


def write_forwards(
    root: Place, flows: Sequence[Flow], tree: dict[object, Value], origins: Origins
) -> dict[int, Forward]:
    """From the flows of training and evaluation. A root that is no plain chain becomes OWN."""
    inlined: set[int] = set()
    while True:
        count = len(inlined)
        modes = [Gatherer(flow, tree, inlined, origins) for flow in flows]
        tops = [mode.gather(flow.steps, 0) for mode, flow in zip(modes, flows, strict=True)]
        training, evaluation = (mode.forwards for mode in modes)
        inlined |= {
            k for k in training.keys() & evaluation if training[k].inputs != evaluation[k].inputs
        }
        if len(inlined) == count:
            break

    runs = list(zip(modes, flows, tops, strict=True))
    if root.kind is Kind.SEQUENTIAL and not all(
        is_chain(root, f.inputs, s, f.outputs) for _, f, s in runs
    ):
        root.kind = Kind.OWN
    for mode, flow, steps in runs:
        inputs = {value: value.name for value in flow.inputs}
        mode.forwards[id(root.holder)] = Forward(
            *write_body(root, inputs, steps, flow.outputs, origins)
        )

    forwards = training | evaluation
    for key in training.keys() & evaluation:
        forwards[key].lines = merge_modes(training[key].lines, evaluation[key].lines)
    return forwards
