"""
The tensors that outlive a call, wherever Python keeps them: parameters, buffers, and all that a
snapshot finds in attributes, containers, helper objects, closures and globals.
"""

import collections
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from mlower.exporter.graph import storage_id
from mlower.exporter.literals import computed_dtype
from mlower.exporter.snapshot import Keys, Snapshot, spell_keys
from mlower.exporter.tree import Path, Place


@dataclass(eq=False)
class Variable:
    tensor: torch.Tensor
    slots: list[Keys] = field(default_factory=list)  # the ways to it in a snapshot
    paths: list[Path] = field(default_factory=list)  # its names in `state_dict`, if it is saved
    base: "Variable | None" = None  # that which it is a view of
    may_be_constant: bool = True  # until a trace shows that forward changes it

    @property
    def name(self) -> str:
        return ".".join(self.paths[0] if self.paths else spell_keys(self.slots[0])[1:])

    @property
    def short_name(self) -> str:
        """The last part of its name that is no index."""
        return next((part for part in reversed(self.name.split(".")) if not part.isdigit()), "")

    @property
    def is_trainable(self) -> bool:
        return (
            isinstance(self.tensor, nn.Parameter) and self.tensor.requires_grad and bool(self.paths)
        )

    def example(self) -> torch.Tensor:
        """What the tracer is given in its place. Its memory is never touched."""
        empty = torch.empty(self.tensor.shape, dtype=computed_dtype(self.tensor), device="cpu")
        is_parameter = isinstance(self.tensor, nn.Parameter)
        return nn.Parameter(empty, self.tensor.requires_grad) if is_parameter else empty

    def view(self, base: torch.Tensor) -> torch.Tensor:
        """The same view of what stands for its base."""
        assert self.base
        tensor, offset = (
            self.tensor,
            self.tensor.storage_offset() - self.base.tensor.storage_offset(),
        )
        base = base.detach() if base.requires_grad and tensor.grad_fn is None else base
        if not tensor.is_contiguous():
            return base.as_strided(tensor.shape, tensor.stride(), offset)
        return base.view(-1)[offset : offset + tensor.numel()].view(tensor.shape)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Dense, with contents, and with no behaviour of its own."""
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or has_own_dispatch
    return tensor.layout == torch.strided and not (is_special or nn.parameter.is_lazy(tensor))


def extent(tensor: torch.Tensor) -> range:
    """The bytes of its storage, from its first to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset(), tensor.element_size()
    return range(start * size, (start + last + 1) * size)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Of two tensors in one storage."""
    ours, theirs = extent(first), extent(second)
    if ours.start >= theirs.stop or theirs.start >= ours.stop:
        return False
    if first.element_size() != second.element_size():
        return True
    covered = torch.zeros(max(ours.stop, theirs.stop) // first.element_size(), dtype=torch.bool)
    covered.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(covered.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def by_storage(variables: Iterable[Variable]) -> list[list[Variable]]:
    """The groups of two or more that lie in one storage."""
    groups = collections.defaultdict(list)
    for variable in variables:
        if variable.tensor.numel():
            groups[storage_id(variable.tensor)].append(variable)
    return [group for group in groups.values() if len(group) > 1]


def can_be_base(base: torch.Tensor, view: torch.Tensor) -> bool:
    outer, inner = extent(base), extent(view)
    covers = outer.start <= inner.start and inner.stop <= outer.stop
    return covers and base.is_contiguous() and base.dtype == view.dtype and not view.is_conj()


def find_bases(group: Sequence[Variable]) -> None:
    """What is saved is never a view, since a weights file gives it contents of its own."""
    bases: list[Variable] = []
    for variable in sorted(group, key=lambda each: (not each.paths, -len(extent(each.tensor)))):
        if not variable.paths:
            variable.base = next((b for b in bases if can_be_base(b.tensor, variable.tensor)), None)
        if not variable.base:
            bases.append(variable)


def read_variables(root: Place, snapshot: Snapshot, apart: Collection[Keys]) -> list[Variable]:
    """One for each tensor, but each slot in `apart` gets its own, as forward assigns to it."""
    variables: dict[object, Variable] = {}
    own: dict[tuple[int, object], Variable] = {}  # those apart, by their holder's id and their key
    for keys, slot in snapshot.slots.items():
        if is_ordinary(slot.tensor):
            identity = keys if keys in apart else id(slot.tensor)
            variable = variables.setdefault(identity, Variable(slot.tensor))
            variable.slots.append(keys)
            if keys in apart and slot.holder:
                own[id(slot.holder.thing), slot.key] = variable
    for place in root.walk():
        buffers = id(getattr(place.holder, "_buffers", None))
        for name, tensor in (place.parameters | place.buffers).items():
            variable = own.get((buffers, name)) or variables[id(tensor)]
            variable.paths.append((*place.path, name))
    for group in by_storage(v for identity, v in variables.items() if identity not in apart):
        find_bases(group)
    return list(variables.values())
