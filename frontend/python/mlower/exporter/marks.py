"""
Marks in the traced graph, for what it does not show: where a module's call starts, which tensors
are the outputs, and so on. A mark is an operation that does nothing, and refers to an `Event`.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlower.errors import ExportError, Line
from mlower.exporter.source import current_line, current_lines, is_in_pytorch


@torch.library.custom_op("mlower::mark", mutates_args=())
def mark(event: int, tensors: list[torch.Tensor]) -> None:
    """Does nothing, and stays in the graph."""


mark.register_fake(lambda event, tensors: None)
MARK = torch.fx.node.has_side_effect(torch.ops.mlower.mark.default)


class Moment(enum.Enum):
    """Each with the subject and the contents of its event."""

    VARIABLES = enum.auto()  # at the start of the trace: none; the tensors by `Variable`
    INPUTS = enum.auto()  # a call of the model starts: the mode; (inputs, renewed variables)
    TARGETS = enum.auto()  # none; the targets by name
    RESULTS = enum.auto()  # of forward or a scorer: (name, line); (results, assigned, notes)
    CALL = enum.auto()  # of a module that is not built in: its place; the tensors, with names
    CHECKPOINT = enum.auto()  # a call of a function that is to be recomputed
    RETURN = enum.auto()  # from either
    WHOLE_CALL = enum.auto()  # one step, as of a built-in layer: the callee; (args, kwargs)
    WHOLE_RESULT = enum.auto()  # none; what it returns
    FUNCTION = enum.auto()  # an `autograd.Function` or a hook: (name, line); its tensors
    BACKWARD = enum.auto()  # none; (its results, a gradient for each)
    FUNCTION_END = enum.auto()  # whether it is a hook; (a gradient for each argument, its results)
    IF = enum.auto()  # on data: none; the condition, a tensor or a number
    ELSE = enum.auto()
    END_IF = enum.auto()  # their names; the pairs of what the two ways leave
    MERGED = enum.auto()  # none; what stands for each pair from here on
    LIST = enum.auto()  # that ways append to: how many of them are open; (its token, its items)
    APPEND = enum.auto()  # none; (the token, the item)
    ASSERT = enum.auto()  # on data: the message; the condition


@dataclass
class Operand:
    index: int  # among the mark's tensors


@dataclass
class Event:
    moment: Moment
    subject: Any
    contents: Any  # tuples, lists and dictionaries, with an `Operand` for each tensor
    lines: Sequence[Line]


def map_leaves(contents: Any, kind: type, function: Any) -> Any:
    if isinstance(contents, tuple | list):
        return tuple(map_leaves(item, kind, function) for item in contents)
    if isinstance(contents, dict):
        return {key: map_leaves(item, kind, function) for key, item in contents.items()}
    return function(contents) if isinstance(contents, kind) else contents


def nearest_lines() -> list[Line]:
    """The present line, and then its callers up to the first outside PyTorch."""
    lines = []
    for line in current_lines():
        lines.append(line)
        if not is_in_pytorch(line):
            break
    return lines


class Marks:
    def __init__(self) -> None:
        self.events: list[Event] = []

    def add(self, moment: Moment, subject: Any = None, contents: Any = None) -> None:
        if torch._C._are_functorch_transforms_active():
            reason = "mlower cannot follow the gradient transforms of `torch.func`"
            cure = "differentiate with `torch.autograd.grad`"
            raise ExportError(f"{reason}; {cure}", current_line())
        tensors: list[torch.Tensor] = []

        def to_operand(tensor: torch.Tensor) -> Operand:
            tensors.append(tensor)
            return Operand(len(tensors) - 1)

        contents = map_leaves(contents, torch.Tensor, to_operand)
        self.events.append(Event(moment, subject, contents, nearest_lines()))
        # The tracer sees only the calls that have a tensor.
        mark(len(self.events) - 1, tensors or [torch.empty(0)])

    def read(self, node: Any) -> tuple[Event, Any]:
        """A mark's event, and its contents with nodes for the tensors."""
        event, nodes = self.events[node.args[0]], node.args[1]
        return event, map_leaves(event.contents, Operand, lambda operand: nodes[operand.index])
