"""Loops whose count only the run knows. They are unrolled to the most that it can be."""

import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from mlower.errors import ExportError
from mlower.exporter.conversions import as_int, follows_data, is_traced
from mlower.exporter.questions import answers
from mlower.exporter.sizes import Sizes
from mlower.exporter.source import current_line

MOST_TURNS = 1024


@dataclass(eq=False)
class Varying:
    """A sequence of varying length."""

    count: Any  # a traced number. A negative one means none.
    least: int
    most: Any  # which may be infinite
    # From a turn's number, and the same as the tracer is to see it.
    item: Callable[[int, Any], Any]
    follows_size: bool


class Turn(NamedTuple):
    is_taken: Any
    loop: Any
    number: int
    item: Callable[[], Any]  # A row may be read only where its turn is taken.


def disguised(number: int) -> Any:
    """A number from data to the tracer, and a constant to the compiler."""
    return torch.ops.aten.item.default(torch.full((), number))


def bounded(most: Any) -> int:
    if not isinstance(most, numbers.Integral) or int(most) > MOST_TURNS:
        raise ExportError(
            f"this loop is unrolled, so its count needs a bound of at most {MOST_TURNS}; put "
            "`assert count <= 8` before it, or take `min(count, 8)`",
            current_line(),
        )
    return int(most)


def backwards(items: Varying) -> Varying:
    def item(number: int, index: Any) -> Any:
        return items.item(number, items.count - 1 - index)

    return replace(items, item=item)


def counted(items: Varying, start: int = 0) -> Varying:
    def item(number: int, index: Any) -> Any:
        return start + number, items.item(number, index)

    return replace(items, item=item)


class Loops:
    """What a rewritten `for` calls. Anything of fixed length passes through unchanged."""

    def __init__(self, sizes: Sizes, holds: Callable[[Any, str], bool]) -> None:
        self.sizes, self.holds = sizes, holds

    def turns(self, source: Any) -> Iterator[Turn]:
        items = self.rows(source)
        if not isinstance(items, Varying):
            for number, value in enumerate(items):
                yield Turn(True, items, number, itertools.repeat(value).__next__)
            return
        for number in range(bounded(items.most)):
            # The tracer would hold a plain index against the example's length, which may be less.
            is_certain = number < items.least
            index = disguised(number) if items.follows_size and not is_certain else number
            item = functools.partial(items.item, number, index)
            yield Turn(is_certain or index < items.count, items, number, item)

    def has_ended(self, turn: Turn, goes_on: Any) -> bool:
        """After a turn. If data decide a `break`, all further turns are traced."""
        if is_traced(goes_on):
            bounded(max(turn.number + 1, operator.length_hint(turn.loop)))
        return goes_on is False

    def varying(self, count: Any, item: Callable[[Any], Any]) -> Varying:
        bounds = count.node.shape_env.bound_sympy(count.node.expr)
        counts = answers(self.sizes, count) or (bounds.lower, bounds.upper)
        least = int(max(min(counts), 0))
        return Varying(count, least, max(counts), lambda _, i: item(i), not follows_data(count))

    def rows(self, source: Any, dim: int = 0) -> Any:
        count = source.size(dim) if torch.is_tensor(source) and source.dim() else 0
        if isinstance(count, torch.SymInt) and (
            follows_data(count) or len(answers(self.sizes, count)) > 1
        ):
            return self.varying(count, lambda index: source.select(dim, index))
        return source

    def unbind(self, source: Any, *args: Any, **kwargs: Any) -> Any:
        rows = self.rows(source, *args, **kwargs) if torch.is_tensor(source) else None
        return rows if isinstance(rows, Varying) else source.unbind(*args, **kwargs)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Of what the source names `range`, `reversed`, `enumerate` or `zip`."""
        if function is range and any(map(is_traced, args[:2])):
            return self.counting(*((0, *args) if len(args) == 1 else args))
        handler: Any = {reversed: backwards, enumerate: counted, zip: self.zipped}.get(function)
        if handler and any(isinstance(self.rows(each), Varying) for each in args):
            return handler(*map(self.rows, args), **kwargs)
        return function(*args, **kwargs)

    def counting(self, start: Any, end: Any, step: Any = 1) -> Any:
        start, end = (as_int(each) if is_traced(each) else each for each in (start, end))
        step = int(step)
        distance = end - start if step > 0 else start - end
        count = (distance + abs(step) - 1) // abs(step)
        if not isinstance(count, torch.SymInt):
            return [start + index * step for index in range(count)]
        return self.varying(count, lambda index: start + index * step)

    def zipped(self, *sources: Any, strict: bool = False) -> Varying:
        varying = [each for each in sources if isinstance(each, Varying)]
        most = min(each.most for each in varying)

        def listed(source: Any) -> Varying:
            lengths = [len(source)] if hasattr(source, "__len__") else []
            items = list(itertools.islice(source, bounded(min([most, *lengths])) + 1))
            count = len(items)
            return Varying(count, count, count, lambda number, _: items[number], False)

        parts = [each if isinstance(each, Varying) else listed(each) for each in sources]
        for first, second in itertools.pairwise(parts) if strict else ():
            message = "the arguments of `zip` differ in length"
            if not self.holds(first.count == second.count, message):
                raise ValueError(message)
        return Varying(
            functools.reduce(torch.sym_min, (each.count for each in parts)),
            min(each.least for each in parts),
            min(each.most for each in parts),
            lambda number, index: tuple(each.item(number, index) for each in parts),
            any(each.follows_size for each in parts),
        )
