"""Python's own functions on traced numbers. They must give plain ones, so rewritten code calls these."""

import functools
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from mlower.errors import ExportError
from mlower.exporter.literals import SYMBOLIC
from mlower.exporter.source import current_line

MOST_TURNS = 1024
TORCH_CHECK = torch._check
ON_TENSORS = (math.exp, math.log, math.log2, math.log10, math.sin, math.cos, math.tanh)
# As the source spells those that `call_builtin` stands for.
BUILTINS = (
    "bool",
    "int",
    "float",
    "min",
    "max",
    "math.sqrt",
    *(f"math.{each.__name__}" for each in ON_TENSORS),
)


def is_traced(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) or (torch.is_tensor(value) and is_fake(value))


def as_int(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return value
    return value.detach().long().item() if torch.is_tensor(value) else torch.sym_int(value)


def as_float(value: Any) -> Any:
    return value.detach().double().item() if torch.is_tensor(value) else torch.sym_float(value)


def call_builtin(function: Any, *args: Any) -> Any:
    if not any(map(is_traced, args)):
        return function(*args)
    if function in (int, float) and len(args) == 1:
        return (as_int if function is int else as_float)(*args)
    if function is bool and torch.is_tensor(args[0]):
        return args[0].detach().bool().item()
    if function is bool:
        return args[0] if isinstance(args[0], torch.SymBool) else args[0] != 0
    if function in ON_TENSORS and len(args) == 1:
        number = torch.scalar_tensor(as_float(*args), dtype=torch.float64)
        return getattr(number, function.__name__)().item()
    if function is math.sqrt:
        return torch.sym_sqrt(as_float(*args))
    if function in (min, max) and all(isinstance(a, (int, torch.SymInt)) for a in args):
        return functools.reduce(torch.sym_min if function is min else torch.sym_max, args)
    return function(*args)


def disguised(number: int) -> Any:
    """A number from data to the tracer, and a constant to the compiler."""
    return torch.ops.aten.item.default(torch.full((), number))


def unknown_size() -> Any:
    size = torch.empty((), dtype=torch.int64).item()
    TORCH_CHECK(size >= 0)
    return size


class Turn(NamedTuple):
    is_taken: Any
    loop: "Turns"
    number: int
    value: Any

    def item(self) -> Any:
        """What the loop's variable gets. A row may be taken only where the turn is."""
        rows = self.loop.rows
        item = self.value if rows is None else rows.tensor.select(rows.dim, self.value)
        return (self.number, item) if self.loop.is_counted else item


@dataclass
class Rows:
    """`tensor.unbind(dim)`, where their number varies."""

    tensor: torch.Tensor
    dim: int


class Turns:
    """Of a loop over `function(*args)`, or with None over the one argument. If its end is traced, they go on to the most that it can be."""

    def __init__(self, function: Any, args: tuple[Any, ...], largest: Any) -> None:
        self.end: Any = None
        self.rows = args[0] if function in (None, enumerate) and isinstance(args[0], Rows) else None
        self.is_counted = self.rows is not None and function is enumerate
        if self.rows is not None:
            function, args = range, (self.rows.tensor.size(self.rows.dim),)
        place = min(len(args), 2) - 1
        others = args[:place] + args[place + 1 :]
        if (
            function is range
            and args
            and is_traced(args[place])
            and not any(map(is_traced, others))
        ):
            self.end = args[place].item() if torch.is_tensor(args[place]) else args[place]
            args = (*args[:place], bounded(largest(self.end)), *args[place + 1 :])
        self.values = args[0] if function is None else function(*args)
        if self.end is not None and self.values.step < 0:
            raise ExportError("a loop whose end varies must count upwards", current_line())

    def __iter__(self) -> Iterator[Turn]:
        """The tracer would hold a plain index against the example's length, which may be less."""
        follows_size = isinstance(self.end, torch.SymInt) and not free_unbacked_symbols(self.end)
        for number, value in enumerate(
            map(disguised, self.values) if follows_size else self.values
        ):
            yield Turn(self.end is None or value < self.end, self, number, value)

    def count(self) -> Any:
        start, step = self.values.start, self.values.step
        return torch.sym_max((self.end - start + step - 1) // step, 0)


def bounded(largest: Any) -> int:
    if not isinstance(largest, numbers.Integral) or int(largest) > MOST_TURNS:
        raise ExportError(
            f"this loop is unrolled, so its count needs a bound of at most {MOST_TURNS}; put "
            "`assert count <= 8` before it, or take `min(count, 8)`",
            current_line(),
        )
    return int(largest)
