"""
A list that a way of a condition, or a turn of a loop of varying length, appends to. Which items it
has is known only at run time, so the description fills the list itself, and Python may only join it.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mlower.errors import ExportError
from mlower.exporter.conversions import unknown_size
from mlower.exporter.loops import Turn
from mlower.exporter.marks import Marks, Moment
from mlower.exporter.source import current_line

JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)


class Item(NamedTuple):
    tensor: torch.Tensor
    is_certain: bool
    turn: Turn | None  # if nothing but that decides whether it is there


def total_size(items: Sequence[Item], sizes: Sequence[Any]) -> Any:
    """The tracer knows it where each turn of a loop adds one item, and all of those are alike."""
    total, by_loop = 0, dict[Any, list[tuple[Any, Any]]]()
    for item, size in zip(items, sizes, strict=True):
        if item.is_certain:
            total += size
        elif item.turn:
            by_loop.setdefault(item.turn.loop, []).append((item.turn.number, size))
        else:
            return unknown_size()
    for loop, added in by_loop.items():
        indices, (first, *others) = zip(*added, strict=True)
        are_alike = all(statically_known_true(size == first) for size in others)
        if not are_alike or list(indices) != list(range(loop.least, loop.most)):
            return unknown_size()
        total += (torch.sym_max(loop.count, 0) - loop.least) * first
    return total


class PartialList:
    def __init__(
        self, marks: Marks, original: list[Any], depth: int, inside: int, is_reversed: bool
    ) -> None:
        """The list was made in `depth` open conditions, and `inside` more have been opened since."""
        self.marks, self.depth = marks, depth
        self.original = original  # kept, so that no other list gets its id
        self.is_reversed = is_reversed  # Python's order is the opposite of the description's
        certain = original[::-1] if is_reversed else original
        self.items = [Item(tensor, True, None) for tensor in certain]
        self.token = torch.empty(0)  # stands for the list in the graph
        self.length_at_copy: int | None = None
        marks.add(Moment.LIST, inside, (self.token, certain))

    def add(self, item: Item, at_front: bool) -> None:
        if not torch.is_tensor(item.tensor) or at_front != self.is_reversed or self.length_at_copy:
            self.refuse()
        self.items.append(item)
        self.marks.add(Moment.APPEND, None, (self.token, item.tensor))

    def __getitem__(self, index: Any) -> "PartialList":
        """`items[::-1]`."""
        if not isinstance(index, slice) or index != slice(None, None, -1):
            self.refuse()
        other = copy.copy(self)
        other.is_reversed = not self.is_reversed
        other.length_at_copy = self.length_at_copy or len(self.items)
        return other

    def can_join(self, join: Any, dim: int) -> bool:
        """A copy shares its list in the description. A reversed one is joined, and then flipped."""
        if self.length_at_copy not in (None, len(self.items)):
            return False
        if not self.is_reversed or join is torch.stack:
            return True
        return all(statically_known_true(item.tensor.shape[dim] == 1) for item in self.items)

    def joined(self, join: Any, dim: int) -> torch.Tensor:
        """A stand-in, with the shape and the type of the result."""
        tensors = [item.tensor for item in self.items]
        shapes = [(x.unsqueeze(dim) if join is torch.stack else x).shape for x in tensors]
        shape = list(shapes[0])
        shape[dim] = total_size(self.items, [each[dim] for each in shapes])
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
        return torch.empty(shape, dtype=dtype) + torch.stack([x.sum() for x in tensors]).sum().to(
            dtype
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = dict(zip(("tensors", "dim"), args, strict=False)) | (kwargs or {})
        items, dim = given.pop("tensors", None), given.pop("dim", given.pop("axis", 0))
        if (
            function not in JOINS
            or given
            or not (isinstance(items, cls) and items.can_join(function, dim))
        ):
            cls.refuse()
        name = "torch.stack" if function is torch.stack else "torch.cat"
        items.marks.add(Moment.WHOLE_CALL, name, ((items.token, dim), {}))
        result = items.joined(function, dim)
        items.marks.add(Moment.WHOLE_RESULT, None, result)
        return result.flip(dim) if items.is_reversed else result

    @staticmethod
    def refuse(*operands: object) -> NoReturn:
        raise ExportError(
            "this list is filled under a condition, or by a loop of varying length, so it can only "
            "get tensors at one end there, and go whole into `torch.stack` or `torch.cat`; join it "
            "first, and keep its last item in a variable",
            current_line(),
        )

    __len__ = __iter__ = __reversed__ = __setitem__ = __contains__ = refuse
    __add__ = __radd__ = __mul__ = __eq__ = refuse
    append = extend = insert = pop = reverse = copy = refuse
