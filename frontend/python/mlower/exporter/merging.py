"""What stands for the two values that the ways of a condition leave in one place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from mlower.exporter.conversions import unknown_size
from mlower.exporter.literals import number_type
from mlower.exporter.snapshot import is_same


class Unmergeable(Exception):
    pass


def can_merge(first: Any, second: Any) -> bool:
    """A number may stand beside a float or a scalar tensor of floats, as in `loss = 0`."""
    tensors = [each for each in (first, second) if torch.is_tensor(each)]
    types = {number_type(each) for each in (first, second) if not torch.is_tensor(each)}
    if not types:
        return (first.dim(), first.dtype) == (second.dim(), second.dtype)
    is_scalar = all(each.dim() == 0 and each.is_floating_point() for each in tensors)
    return (is_scalar and types <= {torch.int64, torch.float64}) or (
        not tensors and types == {torch.bool}
    )


def stand_in(first: Any, second: Any) -> Any:
    """For either of the two. It has a gradient if one does, and is never taken for a constant."""
    if not (tensors := [each for each in (first, second) if torch.is_tensor(each)]):
        dtype = torch.promote_types(number_type(first), number_type(second))
        return torch.empty((), dtype=dtype).item()
    first, second = tensors[0], tensors[-1]
    pairs = zip(first.shape, second.shape, strict=True)
    shape = [a if statically_known_true(a == b) else unknown_size() for a, b in pairs]
    return torch.empty(shape, dtype=first.dtype) + (first.sum() + second.sum()).to(first.dtype)


class Pair:
    """What the two ways leave in one place, which may be a tuple, a list or a dictionary."""

    def __init__(self, first: Any, second: Any) -> None:
        self.first = first
        (self.leaves, self.structure), (others, structure) = map(
            pytree.tree_flatten, (first, second)
        )
        if structure != self.structure:
            raise Unmergeable
        pairs = enumerate(zip(self.leaves, others, strict=True))
        self.differing = {i: (a, b) for i, (a, b) in pairs if not is_same(a, b)}
        if not all(can_merge(a, b) for a, b in self.differing.values()):
            raise Unmergeable

    def merged(self, results: Iterator[Any]) -> Any:
        leaves = [next(results) if i in self.differing else v for i, v in enumerate(self.leaves)]
        return pytree.tree_unflatten(leaves, self.structure) if self.differing else self.first
