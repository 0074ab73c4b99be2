"""What the self-check has both sides do, and what it records of them."""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mlower.exporter.calling import Tensors
from mlower.exporter.literals import computed_dtype

SAMPLED_ELEMENTS = 2**18  # of each weight, which bounds the memory of a record


@dataclass
class Call:
    batch: Tensors  # inputs and targets
    trains: bool = False
    entry: str | None = None  # the one of `entries` that it runs
    sizes: dict[str, int] = field(default_factory=dict)  # where they are not the usual ones
    scores: bool = False  # gives the loss and the metrics, in evaluation mode
    rate_scale: float | None = None  # chosen by the first eager run, and kept for all others


@dataclass
class Episode:
    """
    Successive calls, from the exported weights and the initial state. If the last one trains, it
    takes a step so long that the weights end as all update, with nothing lost to their rounding.
    """

    calls: list[Call]
    consts: dict[str, int]
    has_own_optimizers: bool = True  # or else plain SGD at a rate of 1, on all parameters


class Kind(enum.Enum):
    OUTPUT = "the output `{}`"
    LOSS = "the loss"
    METRIC = "the metric `{}`"
    UPDATE = "the update of `{}`"  # a parameter that is trained
    CHANGE = "the change of `{}`"  # any other weight

    @property
    def is_of_weight(self) -> bool:
        return self in (Kind.UPDATE, Kind.CHANGE)


class Key(NamedTuple):
    call: int
    kind: Kind
    name: str = ""


Record = dict[Key, torch.Tensor]


def recorded(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, in which a complex number is a pair."""
    copy = tensor.detach().to("cpu", computed_dtype(tensor), copy=True)
    return torch.view_as_real(copy.resolve_conj()) if copy.is_complex() else copy


def sample(weight: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements, at a stride that meets every column."""
    flat = weight.detach().to_dense().reshape(-1)
    stride = max(1, math.ceil(len(flat) / SAMPLED_ELEMENTS))
    while stride > 1 and math.gcd(stride, len(flat)) > 1:
        stride += 1
    return recorded(flat[::stride])


def change(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Integers are compared as they are. An element that stays infinite has not changed."""
    if before.shape != after.shape or not after.is_floating_point():
        return after
    return torch.where(after == before, 0, after - before)
