"""What Python asks of a traced number, and which of those questions are left to the run."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from mlower.errors import ExportError, Line
from mlower.exporter.conversions import follows_data
from mlower.exporter.literals import SIZE_NAMES
from mlower.exporter.sizes import Sizes
from mlower.exporter.source import OWN_FOLDER, is_installed, lines_of, user_line

CONVERSIONS = ("__int__", "__index__", "__float__")
UNBINDERS = ((torch.Tensor, "__iter__"), (torch.Tensor, "unbind"), (torch, "unbind"))


class Undecided(ExportError):
    """Python has asked what only the run can tell, in this code."""

    def __init__(self, reason: str, line: Line | None, code: CodeType | None) -> None:
        super().__init__(reason, line)
        self.code = code


@dataclass
class Questions:
    """What the traces so far have found."""

    functions: set[CodeType] = field(default_factory=set)  # those that are rewritten
    lines: set[Line] = field(default_factory=set)  # that ask about a size
    # Those that only tell 1 from more. The tracer can also pass them, and the self-check judge that.
    lines_about_one: set[Line] = field(default_factory=set)
    follows_one: bool = True
    is_size_oblivious: bool = False  # operations may not look at the sizes of the example

    @property
    def count(self) -> int:
        return len(self.functions) + len(self.lines | self.lines_about_one) + self.is_size_oblivious

    def leave_open(self, sizes: Sizes, number: Any, line: Line) -> bool:
        """Whether this number of named sizes is left to the run. If so, the line is kept."""
        may_follow_one = self.follows_one and not is_installed(line.file)
        if len(answers(sizes, number, least=2)) > 1:
            self.lines.add(line)
        elif may_follow_one and len(answers(sizes, number)) > 1:
            self.lines_about_one.add(line)
        else:
            return False
        return True

    def give_up_on_one(self) -> bool:
        """Whether that changes the next trace."""
        had_any, self.follows_one = bool(self.lines_about_one), False
        self.lines_about_one.clear()
        return had_any


def answers(sizes: Sizes, number: Any, least: int = 1) -> set[Any]:
    """The values that it takes, where each size is at least `least`; none if it follows the data."""
    expression, names = number.node.expr, SIZE_NAMES.get(number.node.shape_env, {})
    if not expression.free_symbols <= names.keys():
        return set()
    probes = sizes.probes({symbol: names[symbol] for symbol in expression.free_symbols})
    return {expression.xreplace(at) for at in probes if min(at.values(), default=least) >= least}


def asking_frame() -> FrameType | None:
    """The model's own, if it has called the conversion by itself and not through an operation."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith((OWN_FOLDER, torch.__file__)):
        frame = frame.f_back
    return frame if frame and user_line(lines_of([(frame, frame.f_lineno)])) else None


def is_caught_by_model(error: BaseException) -> bool:
    """A traceback starts at the frame that has caught it."""
    start = error.__traceback__
    return bool(start and user_line(lines_of([(start.tb_frame, start.tb_lineno)])))


@contextlib.contextmanager
def raising_swallowed_errors() -> Iterator[None]:
    """An `except` in the model may catch what only a trace raises, and take a way that no run does."""
    errors: list[Exception] = []

    def keeping(initialize: Callable[..., None]) -> Callable[..., None]:
        def keep(error: Exception, *args: Any, **kwargs: Any) -> None:
            initialize(error, *args, **kwargs)
            errors.append(error)

        return keep

    with contextlib.ExitStack() as stack:
        for kind in (ExportError, GuardOnDataDependentSymNode):
            stack.enter_context(mock.patch.object(kind, "__init__", keeping(kind.__init__)))
        try:
            yield
        finally:
            if swallowed := next(filter(is_caught_by_model, errors), None):
                raise swallowed


@contextlib.contextmanager
def noticing_one(note: Callable[[], None]) -> Iterator[None]:
    """
    Notes where the user's code tells a batch of 1 from a larger one. The tracer takes every batch
    for larger, and records no assumption.
    """
    decide = torch.SymBool.__bool__

    def noticed(test: Any) -> bool:
        answer, expression, frame = decide(test), test.node.expr, asking_frame()
        if frame and not is_installed(frame.f_code.co_filename) and not follows_data(test):
            at_one = expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.Integer(1)))
            if bool(at_one) != answer:
                note()
        return answer

    with mock.patch.object(torch.SymBool, "__bool__", noticed):
        yield


@contextlib.contextmanager
def noticing(questions: Questions, sizes: Sizes) -> Iterator[None]:
    """Stops the trace at each line that needs the value of a size, which would then be fixed."""

    def notice(number: Any) -> None:
        if not (frame := asking_frame()):
            return
        line = Line(frame.f_code.co_filename, frame.f_lineno)
        if not questions.leave_open(sizes, number, line):
            return
        raise Undecided(
            "this needs the value of a size that varies, which in a source file may decide an `if`, "
            "end a loop such as `for t in range(length)` or `for row in x`, and go into `int` and "
            "`float`; compute with it as it is, or fix the size",
            line,
            frame.f_code,
        )

    def noticed(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert(number: Any) -> Any:
            notice(number)
            return method(number)

        return convert

    def noticed_rows(function: Any) -> Any:
        def unbind(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            count = input.size(*args or kwargs.values() or [0]) if input.dim() else 0
            if isinstance(count, torch.SymInt):
                notice(count)
            return function(input, *args, **kwargs)

        return unbind

    methods = [(kind, name) for kind in (torch.SymInt, torch.SymFloat) for name in CONVERSIONS]
    with contextlib.ExitStack() as stack:
        for kind, name in [(torch.SymBool, "__bool__"), *methods] if sizes else []:
            if name in vars(kind):
                stack.enter_context(mock.patch.object(kind, name, noticed(vars(kind)[name])))
        for owner, name in UNBINDERS if sizes else []:
            stack.enter_context(mock.patch.object(owner, name, noticed_rows(getattr(owner, name))))
        yield
