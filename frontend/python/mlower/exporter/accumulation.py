"""
Follows which tensors have gradients through the conditions of a `train_step`, and finds a step that
leaves some for a later call's update.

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


class Possible:
    """The ids of those tensors that have a gradient in some way that leads to the present point."""

    def __init__(self, ids: frozenset[int] = frozenset()) -> None:
        self.ids, self.forks = ids, list[frozenset[int]]()

    def follow(self, moment: Moment) -> None:
        if moment is Moment.IF:
            self.forks.append(self.ids)
        elif moment is Moment.ELSE:
            self.ids, self.forks[-1] = self.forks[-1], self.ids
        elif moment is Moment.END_IF:
            self.ids |= self.forks.pop()


def left_after(history: Sequence[Moment | Touch], start: frozenset[int]) -> frozenset[int]:
    """The tensors that may have a gradient in the end. An update of one of `start` is refused."""
    present = Possible(start)
    for each in history:
        match each:
            case Moment():
                present.follow(each)
            case Touch(Action.CLEAR, tensors, _):
                present.ids -= tensors
            case Touch(Action.ADD, tensors, _) if not start:
                present.ids |= tensors
            case Touch(Action.UPDATE, tensors, line) if start and present.ids & tensors:
                raise ExportError(
                    "this update may take gradients that an earlier call has left, and a compiled "
                    "step starts with none; clear every gradient in each step, and accumulate over "
                    "the parts of a larger batch in one step",
                    line,
                )
    return present.ids


class GradientHistory:
    def __init__(self, marks: Marks) -> None:
        self.marks, self.seen = marks, len(marks.events)
        self.history: list[Moment | Touch] = []
        self.holders = Possible()  # those whose `.grad` is not None
        self.kept: list[object] = []  # so that no other tensor gets the id of one

    def catch_up(self) -> None:
        for event in self.marks.events[self.seen :]:
            self.history.append(event.moment)
            self.holders.follow(event.moment)
        self.seen = len(self.marks.events)

    def may_hold(self, tensor: object) -> bool:
        self.catch_up()
        return id(tensor) in self.holders.ids

    def set_holding(self, tensors: Sequence[object], holds: bool) -> None:
        self.catch_up()
        self.kept += tensors
        ids = frozenset(map(id, tensors))
        self.holders.ids = self.holders.ids | ids if holds else self.holders.ids - ids

    def add(self, action: Action, tensors: Iterable[object]) -> None:
        self.catch_up()
        line = current_line() if action is Action.UPDATE else None
        self.history.append(Touch(action, frozenset(map(id, tensors)), line))

    def check(self) -> None:
        """Plays two calls. Without a condition, the self-check sees all, and judges by values."""
        self.catch_up()
        if Moment.IF in self.history:
            left_after(self.history, left_after(self.history, frozenset()))
