"""
Finds a `train_step` that leaves gradients for a later call's update, under a condition on data.

    loss.backward()
    if model.count % 8 == 0:        the other way leaves the gradients, and this update adds them
        optimizer.step()
        optimizer.zero_grad()

A compiled step starts with none, and the self-check may end before the first such update.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlower.errors import ExportError, Line
from mlower.exporter.marks import Marks, Moment
from mlower.exporter.source import current_line


class Action(enum.Enum):
    ADD = enum.auto()
    CLEAR = enum.auto()
    UPDATE = enum.auto()


class Touch(NamedTuple):
    action: Action
    tensors: frozenset[int]  # by their ids
    line: Line | None


def left_after(history: Sequence[Moment | Touch], start: frozenset[int]) -> frozenset[int]:
    """The tensors that may have a gradient in the end. An update of one of `start` is refused."""
    present, forks = start, []
    for each in history:
        match each:
            case Moment.IF:
                forks.append(present)
            case Moment.ELSE:
                present, forks[-1] = forks[-1], present
            case Moment.END_IF:
                present |= forks.pop()
            case Touch(Action.CLEAR, tensors, _):
                present -= tensors
            case Touch(Action.ADD, tensors, _) if not start:
                present |= tensors
            case Touch(Action.UPDATE, tensors, line) if start and present & tensors:
                raise ExportError(
                    "this update may take gradients that an earlier call has left, and a compiled "
                    "step starts with none; clear every gradient in each step, and accumulate over "
                    "the parts of a larger batch in one step",
                    line,
                )
    return present


class GradientHistory:
    def __init__(self, marks: Marks) -> None:
        self.marks, self.seen = marks, len(marks.events)
        self.history: list[Moment | Touch] = []

    def catch_up(self) -> None:
        self.history += [event.moment for event in self.marks.events[self.seen :]]
        self.seen = len(self.marks.events)

    def add(self, action: Action, tensors: Iterable[object]) -> None:
        self.catch_up()
        line = current_line() if action is Action.UPDATE else None
        self.history.append(Touch(action, frozenset(map(id, tensors)), line))

    def check(self) -> None:
        """Plays two calls. Without a condition, the self-check sees all, and judges by values."""
        self.catch_up()
        if Moment.IF in self.history:
            left_after(self.history, left_after(self.history, frozenset()))
