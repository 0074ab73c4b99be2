"""Gathers steps into one forward for each module, good for both training and evaluation."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mlower.errors import Line
from mlower.exporter.reader import Members
from mlower.exporter.source import definition_line
from mlower.exporter.statements import CHECKPOINT, Statement, merge_modes
from mlower.exporter.steps import FORWARD, Call, Flow, Part, Step, Value, call_step
from mlower.exporter.tree import Kind, Place, free_name
from mlower.exporter.writer import Writer, spell_member


@dataclass
class Forward:
    inputs: list[str]
    body: list[Statement]


def write_forward(
    place: Place,
    inputs: Mapping[Value, str],
    steps: Sequence[Step],
    results: Sequence[Value],
    line: Line | None,
) -> Forward:
    writer = Writer(place, steps, results, line)
    names = [writer.declare(value, wish) for value, wish in inputs.items()]
    return Forward(names, writer.write(steps, results))


def write_scorer(root: Place, scope: Mapping[str, Value], part: Part) -> list[Statement]:
    """`scope` has the inputs, targets and outputs, which keep their names."""
    writer = Writer(root, part.steps, part.results, part.line)
    writer.names = {value: name for name, value in scope.items()}
    writer.reserved.update(scope)
    return writer.write(part.steps, part.results)


def write_root(root: Place, inputs: Mapping[str, Value], part: Part) -> Forward:
    """The description's inputs are passed by name, so these stay as they are."""
    writer = Writer(root, part.steps, part.results, part.line)
    writer.names = {value: name for name, value in inputs.items()}
    writer.declared.update(inputs)
    return Forward(list(inputs), writer.write(part.steps, part.results))


def add_method(root: Place, owner: Place, method: Forward) -> Value:
    """Gives `owner` the method, unless it has one like it."""
    name = next((name for name, other in owner.methods.items() if other == method), None)
    name = name or free_name("recomputed", owner.is_taken)
    places = [place for place in root.walk() if place.holder is owner.holder]
    for place in places:
        place.methods[name] = method
    return Value(name, [(*place.path, name) for place in places])


class Gatherer:
    """
    Writes the forwards of one mode. A call takes the values that it uses, and returns those that
    others use. A module whose calls do not all read the same is added to `inlined`: its steps
    belong to its callers the next time round.
    """

    def __init__(
        self,
        flow: Flow,
        members: Members,
        inlined: set[int],
        known: Mapping[int, Forward] | None = None,
    ) -> None:
        self.members, self.inlined = members, inlined
        self.forwards = dict(known or {})  # by the module's id
        self.positions = {step: position for position, step in enumerate(flow.steps)}
        self.last_uses = {
            v: position for step, position in self.positions.items() for v in step.inputs
        }
        self.last_uses |= dict.fromkeys(flow.results, len(self.positions))
        self.parts = {
            name: Part(self.gather(part.steps, 0), part.results, part.line)
            for name, part in flow.parts.items()
        }

    def gather(self, steps: Sequence[Step], depth: int, owner: Place | None = None) -> list[Step]:
        """Replaces the steps of each call at this depth by one. No `owner` is the root."""
        gathered = []
        for call, group in itertools.groupby(steps, lambda step: step.calls[depth : depth + 1]):
            inner = list(group)
            end = self.positions[inner[-1]]
            if not call:
                gathered += inner
            elif call[0].is_checkpoint:
                inner = self.gather(inner, depth + 1, owner)
                gathered += self.checkpointed(call[0], owner or call[0].place, inner, end)
            elif id(call[0].place.holder) in self.inlined:
                gathered += self.gather(inner, depth + 1, owner)
            else:
                inner = self.gather(inner, depth + 1, call[0].place)
                gathered.append(self.as_one_step(call[0], inner, end))
        return gathered

    def ports(
        self, call: Call, place: Place, steps: Sequence[Step], end: int
    ) -> tuple[dict[Value, str], list[Value]]:
        """What these steps of `place` take, with a name for each, and what they give."""
        made = dict.fromkeys(value for step in steps for value in step.outputs)
        used = dict.fromkeys(value for step in steps for value in step.inputs if not value.constant)
        free = {v: v.name for v in used if v not in made and not spell_member(place, v)}
        inputs = {value: name for value, name in call.arguments.items() if value in free}
        inputs |= {value: name for value, name in free.items() if value not in inputs}
        return inputs, [value for value in made if self.last_uses.get(value, 0) > end]

    def checkpointed(self, call: Call, owner: Place, steps: list[Step], end: int) -> list[Step]:
        """Unless the steps are one call of a layer, they become a method of their owner."""
        if not any(step.has_gradient for step in steps):
            return steps
        step = steps[0]
        if len(steps) > 1 or not step.source.startswith("_0("):
            inputs, outputs = self.ports(call, owner, steps, end)
            method = write_forward(owner, inputs, steps, outputs, call.line)
            step = call_step(add_method(call.place, owner, method), inputs, outputs)
            step.has_effect = any(inner.has_effect for inner in steps)
        words = filter(None, ["_0", step.source[len("_0(") : -1], "use_reentrant=False"])
        return [replace(step, source=f"{CHECKPOINT}({', '.join(words)})", line=call.line)]

    def as_one_step(self, call: Call, steps: Sequence[Step], end: int) -> Step:
        place, key = call.place, id(call.place.holder)
        inputs, outputs = self.ports(call, place, steps, end)
        if place.kind is Kind.SEQUENTIAL:
            is_sound = is_chain(place, list(inputs), steps, outputs)
        else:
            forward = write_forward(place, inputs, steps, outputs, definition_line(place.holder))
            is_sound = self.forwards.setdefault(key, forward) == forward
        if not is_sound or place.kind is Kind.LIST:
            self.inlined.add(key)

        step = call_step(self.members[key], inputs, outputs)
        step.line, step.has_effect = call.line, any(inner.has_effect for inner in steps)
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


def gather_modes(root: Place, flows: Sequence[Flow], members: Members) -> list[Gatherer]:
    inlined: set[int] = set()
    while True:
        count = len(inlined)
        for place in root.walk():
            place.methods.clear()
        modes = [Gatherer(flow, members, inlined) for flow in flows]
        training, evaluation = modes[0].forwards, modes[-1].forwards
        inlined |= {
            k for k in training.keys() & evaluation if training[k].inputs != evaluation[k].inputs
        }
        if len(inlined) == count:
            return modes


def merged(bodies: Sequence[list[Statement]]) -> list[Statement]:
    """From the bodies of training and evaluation, or from the only one."""
    return merge_modes(bodies[0], bodies[-1])


def write_bodies(
    root: Place,
    flows: Sequence[Flow],
    members: Members,
    outputs: Sequence[str],
    add_others: Callable[[Gatherer, Gatherer], None],
) -> tuple[dict[int, Forward], dict[str, list[Statement]]]:
    """
    Each module's forward by its id, and the loss and the metrics by name. The flows are of training
    and evaluation, or of evaluation alone. A root that is no plain chain becomes OWN. `add_others` may
    add forwards to the gatherers of the two modes.
    """
    modes = gather_modes(root, flows, members)
    runs = [(mode, flow, mode.parts[FORWARD]) for mode, flow in zip(modes, flows, strict=True)]
    if len(modes) == 1:
        modes.insert(0, Gatherer(Flow([], [], {}), members, modes[0].inlined))
    add_others(*modes)
    if root.kind is Kind.SEQUENTIAL and not all(
        is_chain(root, flow.inputs, top.steps, top.results) and top.steps[0].has_gradient
        for _, flow, top in runs
    ):
        root.kind = Kind.OWN
    forwards: dict[int, list[Forward]] = {}
    scorers: dict[str, list[list[Statement]]] = {}
    for mode, flow, top in runs:
        inputs = {value.name: value for value in flow.inputs}
        mode.forwards[id(root.holder)] = write_root(root, inputs, top)
        for name, part in mode.parts.items():
            if name != FORWARD:
                scorers.setdefault(name, []).append(write_scorer(root, flow.scope(outputs), part))
    for mode in modes:
        for key, forward in mode.forwards.items():
            forwards.setdefault(key, []).append(forward)
    return (
        {k: Forward(v[0].inputs, merged([each.body for each in v])) for k, v in forwards.items()},
        {name: merged(bodies) for name, bodies in scorers.items()},
    )
