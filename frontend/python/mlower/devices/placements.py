"""The device that each tensor would have, and the line that decided it.

Every tensor is really on the CPU. Its placement is kept by its storage, so views, `.data` and
`detach()` share it. A result takes the very `Placement` object of the operand that it follows.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mlower.devices.sites import Site

CPU = torch.device("cpu")


class Cause(Enum):
    MADE = auto()
    MOVED = auto()
    LOADED = auto()
    BATCHED = auto()


@dataclass(eq=False)
class Placement:
    device: torch.device
    site: Site | None = None
    cause: Cause = Cause.MADE
    # What lent its device to this one: `x` in `zeros_like(x)`, or the data set of a batch.
    source: "Placement | None" = None
    # Tells apart the tensors of one batch, which share a site.
    position: int = 0
    # The latest `.to(device)` of a tensor with this placement, whose result may have been dropped.
    last_move: Site | None = None
    # Whether it has met NumPy, a data loader or another CPU tensor, and so must start on the CPU.
    has_company: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def lend(self, site: Site | None, cause: Cause = Cause.MADE, position: int = 0) -> "Placement":
        """For a new tensor that takes its device from this one. Chains stay two links long."""
        return Placement(self.device, site, cause, self.source or self, position)


# PyTorch's C++ makes temporaries "on the operand's device", which it takes for the CPU. They are
# undecided until they meet a tensor whose device is known.
UNDECIDED = Placement(CPU)

_by_storage: "weakref.WeakKeyDictionary[Any, Placement]" = weakref.WeakKeyDictionary()
_by_tensor = WeakIdKeyDictionary()  # for sparse and opaque tensors, which have no storage
_gpu_uses: list[list[Placement]] = []  # a list for each `noting_gpu_uses` that is open


def _entry(holder: Any) -> tuple[Any, Any]:
    """The table and the key for a tensor or an untyped storage."""
    if isinstance(holder, torch.UntypedStorage):
        return _by_storage, holder
    with torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(holder)
        if torch._C._has_storage(tensor):
            return _by_storage, torch._C.TensorBase.untyped_storage(tensor)
    return _by_tensor, tensor


def find(holder: Any) -> Placement | None:
    table, key = _entry(holder)
    return table.get(key)


def share_memory(first: Any, second: Any) -> bool:
    return _entry(first)[1] is _entry(second)[1]


@contextlib.contextmanager
def noting_gpu_uses() -> Iterator[list[Placement]]:
    """Gives a list, which gets the placement of each tensor that is made on a GPU meanwhile."""
    _gpu_uses.append([])
    try:
        yield _gpu_uses[-1]
    finally:
        _gpu_uses.pop()


def _note_use(placement: Placement) -> None:
    if _gpu_uses and placement.on_gpu:
        _gpu_uses[-1].append(placement)


def place(holder: Any, placement: Placement) -> None:
    table, key = _entry(holder)
    table[key] = placement
    _note_use(placement)


def placement_of(holder: Any) -> Placement:
    """A tensor that the check did not see being made is on the CPU."""
    table, key = _entry(holder)
    return table.get(key) or table.setdefault(key, Placement(CPU))


def settle(tensor: Any, placement: Placement) -> None:
    """Places a tensor, unless it has a device already, as a view has."""
    table, key = _entry(tensor)
    if table.get(key, UNDECIDED) is UNDECIDED:
        table[key] = placement
        _note_use(placement)


def is_tracked(value: Any) -> bool:
    """Whether this is a tensor with contents. One on the meta device is left to PyTorch."""
    if not isinstance(value, torch.Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return bool(value.is_cpu)


def tensors_in(value: Any) -> Iterator[Any]:
    """The tracked tensors in nested lists, tuples and mappings."""
    if isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                yield from tensors_in(item)
    elif is_tracked(value):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
