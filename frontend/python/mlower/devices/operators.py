"""The dispatch mode: checks the operands of each ATen operator, and places its results."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mlower.devices.faults import Faults
from mlower.devices.placements import CPU, UNDECIDED, Placement, place, settle, tensors_in
from mlower.devices.rules import Operand, join, operand, rule_for
from mlower.devices.sites import here

aten = torch.ops.aten


class Caller(Enum):
    """What the operators of a thread are running for."""

    NONE = auto()  # a function that no mode can see, such as `torch.from_numpy`
    CHECKED = auto()
    UNCHECKED = auto()  # a function that moves its own operands, or the autograd engine


def unpinned(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Pinning memory needs a driver."""
    return kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else kwargs


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off, and hiding from it would slow every operator

    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults, self.caller = faults, Caller.NONE

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = unpinned(kwargs or {})
        with torch._C.DisableTorchFunction():
            if not isinstance(func, torch._ops.OpOverload):
                return func(*args, **kwargs)
            # `lift_fresh` hands over a tensor that was filled from a list or an array.
            groups = (
                [[]] if func is aten.lift_fresh.default else rule_for(func).groups(args, kwargs)
            )
            placements = [self._join(operands) for operands in groups]
            result = func(*args, **kwargs)
            self._place_results(func, args, result, placements)
        return result

    def _join(self, operands: list[Operand]) -> Placement:
        leader, strays = join(operands)
        if leader and strays and self.caller is not Caller.UNCHECKED:
            self.faults.mixed_operands(leader, strays)
        if leader and not leader.placement.on_gpu:
            _note_company(operands)
        if leader:
            return leader.placement
        return Placement(CPU, here()) if self.caller is Caller.NONE and not operands else UNDECIDED

    def _place_results(
        self, func: Any, args: Sequence[Any], result: Any, placements: list[Placement]
    ) -> None:
        rows = (result or ()) if rule_for(func).is_foreach else [result]
        for row, placement in zip(rows, placements, strict=False):
            for tensor in tensors_in(row):
                settle(tensor, placement)
        if func is aten._pack_padded_sequence.default:
            self.faults.needs_host(operand(args[1]), "`pack_padded_sequence` needs its lengths")
            place(result[1], Placement(CPU, here()))


def _note_company(operands: list[Operand]) -> None:
    placements = {each.placement for each in operands if not each.may_differ} - {UNDECIDED}
    if len({placement.source or placement for placement in placements}) > 1:
        for placement in placements:
            placement.has_company = True
