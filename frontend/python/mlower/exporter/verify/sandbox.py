"""
Lends the user's own model to the self-check, on working copies of its tensors.

A deep copy of the model would not do: its hooks and closures would still reach the original.
"""

import contextlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mlower.exporter.literals import computed_dtype
from mlower.exporter.snapshot import preserved, put
from mlower.exporter.variables import is_ordinary
from mlower.exporter.ways import plain_cond, replacing_cond

WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
JITTER = 4e-6  # relative; some ten times the rounding error of a float32 layer


@dataclass(frozen=True)
class Variation:
    """How an eager run departs from the plain one, in ways that must not matter to a model."""

    is_wide: bool = False  # float64 in place of float32
    jitter: int = 0  # a seed; its negative moves every float the opposite way
    reseeds: bool = False  # the generators of Python and NumPy

    def converted(self, tensor: torch.Tensor, spare: torch.Tensor | None = None) -> torch.Tensor:
        """A copy on the CPU. `spare` is an earlier one, whose memory is used if it fits."""
        dtype = computed_dtype(tensor)
        dtype = WIDER.get(dtype, dtype) if self.is_wide else dtype
        if spare is not None and (spare.dtype, spare.shape) == (dtype, tensor.shape):
            copy = spare.copy_(tensor)
        else:
            copy = tensor.detach().to("cpu", dtype, copy=True)
        if self.jitter:
            real = torch.view_as_real(copy) if copy.is_complex() else copy
            if real.is_floating_point():
                self.shake(real)
        return copy

    def shake(self, floats: torch.Tensor) -> None:
        """Whole numbers stay, since they may be masks, counts or indices."""
        rng = torch.Generator().manual_seed(abs(self.jitter) + 16 * floats.numel())
        noise = torch.randn(floats.shape, generator=rng, dtype=floats.dtype)
        factors = 1 + noise.mul_(JITTER if self.jitter > 0 else -JITTER)
        floats.mul_(factors.masked_fill_(floats == floats.round(), 1))


class Widen(TorchDispatchMode):
    """Makes float64 of the float32 that a model asks for by name, as in `x.float()`."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            if torch.is_tensor(value) and not function._schema.is_mutable:
                return value.to(WIDER.get(value.dtype, value.dtype))
            return WIDER.get(value, value) if isinstance(value, torch.dtype) else value

        args, kwargs = pytree.tree_map(widen, (args, kwargs or {}))
        return function(*args, **kwargs)


class WorkingCopies:
    """Tensors that shared memory still do, since each storage is copied once."""

    def __init__(self) -> None:
        self.variation = Variation()
        self.storages: dict[tuple[Any, ...], torch.Tensor] = {}
        self.spares: dict[tuple[Any, ...], torch.Tensor] = {}

    def start_over(self, variation: Variation) -> None:
        """New memory costs several times as much as the copying, so the last run's is used."""
        self.variation, self.spares, self.storages = variation, self.storages, {}

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_conj() or tensor.is_neg():
            return self.variation.converted(tensor)
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes(), tensor.device, tensor.dtype)
        if key not in self.storages:
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
            self.storages[key] = self.variation.converted(whole, self.spares.pop(key, None))
        return self.storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@contextlib.contextmanager
def swapped(tensors: list[torch.Tensor], copies: WorkingCopies) -> Iterator[None]:
    """The versions are kept too, or a backward that the user has yet to call would fail."""
    originals = [tensor.data for tensor in tensors]
    with torch.autograd._unsafe_preserve_version_counter(tuple(tensors)):
        try:
            for tensor in tensors:
                if tensor.is_leaf:
                    tensor.grad = None
                tensor.data = copies.of(tensor)
            yield
        finally:
            for tensor, data in zip(tensors, originals, strict=True):
                tensor.data = data


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widen():
            yield
    finally:
        torch.set_default_dtype(default)


@contextlib.contextmanager
def sandbox(roots: Iterable[Any], copies: WorkingCopies, variation: Variation) -> Iterator[None]:
    """Nothing that is done inside to what the roots reach outlasts it."""
    with preserved(roots, copies=lambda _: False) as snapshot:
        # The trace has refused a model that computes with any other tensor.
        slots = [slot for slot in snapshot.slots.values() if is_ordinary(slot.tensor)]
        copies.start_over(variation)
        # One that was made under `inference_mode` cannot take other contents, and is replaced.
        put((slot, copies.of(slot.tensor)) for slot in slots if slot.tensor.is_inference())
        tensors = {id(s.tensor): s.tensor for s in slots if not s.tensor.is_inference()}
        if variation.reseeds:
            random.seed()
            np.random.seed()
        with (
            replacing_cond(snapshot.functions(), plain_cond),
            swapped(list(tensors.values()), copies),
            in_float64() if variation.is_wide else contextlib.nullcontext(),
        ):
            yield
