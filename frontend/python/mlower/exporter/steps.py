"""A trace in the description's terms: flat lists of steps, each with the calls that it is inside."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlower.errors import Line
from mlower.exporter.tree import Path, Place, is_name

FORWARD = ""  # the name of the first part, beside those of the loss and the metrics


@dataclass(eq=False)
class Value:
    """A tensor that a step makes or, if it has `paths`, a tensor or a module of the tree."""

    name: str  # a suggestion
    paths: list[Path] = field(default_factory=list)
    constant: str | None = None  # the expression for a tensor that belongs to no module


@dataclass(eq=False)
class Call:
    """One call of a module that is not built in, or of `checkpoint`, whose place is the root."""

    place: Place
    line: Line | None
    arguments: dict[Value, str]  # forward's names for them
    is_checkpoint: bool = False


class Role(enum.Enum):
    """The steps of both ways of a condition lie between its `IF`, `ELSE` and `END`."""

    PLAIN = enum.auto()
    IF = enum.auto()  # Its source is the condition.
    ELSE = enum.auto()
    END = enum.auto()
    MERGE = enum.auto()  # Each way ends in one with the same output.


@dataclass(eq=False)
class Step:
    """`targets = source`. In both, `_0` and so on stand for `outputs` and for `inputs`."""

    source: str
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    targets: str = "_0"
    has_effect: bool = False
    has_gradient: bool = True
    line: Line | None = None
    calls: tuple[Call, ...] = ()
    role: Role = Role.PLAIN


@dataclass
class Part:
    """Forward, the loss or a metric."""

    steps: list[Step]
    results: list[Value]
    line: Line | None  # where its function is defined
    assigned: dict[Value, Value] = field(default_factory=dict)  # each variable's new value
    notes: dict[tuple[Value, str], Any] = field(default_factory=dict)  # by module and attribute


@dataclass
class Flow:
    """All that runs in one mode."""

    inputs: list[Value]
    targets: list[Value]
    parts: dict[str, Part]  # forward first

    @property
    def steps(self) -> list[Step]:
        return [step for part in self.parts.values() for step in part.steps]

    @property
    def results(self) -> list[Value]:
        return [value for part in self.parts.values() for value in part.results]

    @property
    def used(self) -> set[Value]:
        return {value for step in self.steps for value in step.inputs} | set(self.results)

    def scope(self, outputs: Sequence[str]) -> dict[str, Value]:
        """What the loss and the metrics see by name."""
        named = dict(zip(outputs, self.parts[FORWARD].results, strict=True))
        usable = {k: v for k, v in named.items() if is_name(k) and not (v.paths or v.constant)}
        return usable | {value.name: value for value in self.inputs + self.targets}


def placeholder(values: list[Value], value: Value) -> str:
    values.append(value)
    return f"_{len(values) - 1}"


def structure(contents: Any, write: Any) -> str:
    if isinstance(contents, tuple | list):
        return f"({''.join(f'{structure(item, write)}, ' for item in contents)})"
    return str(write(contents))


def call_step(callee: Value, arguments: Iterable[Value], outputs: Sequence[Value]) -> Step:
    inputs = [callee]
    words = ", ".join(placeholder(inputs, value) for value in arguments)
    targets = ", ".join(f"_{i}" for i in range(len(outputs)))
    return Step(f"_0({words})", inputs, list(outputs), targets)


def live_steps(steps: Sequence[Step], needed: set[Value]) -> list[Step]:
    """Those with an effect, and those that the needed values come from. Adds to `needed`."""
    live = []
    for step in reversed(steps):
        if step.has_effect or needed.intersection(step.outputs):
            needed.update(step.inputs)
            live.append(step)
    return live[::-1]
