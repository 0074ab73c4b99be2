"""Tensors that travel where no mode follows: through files, data loaders and `DataParallel`."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import _utils as loading
from torch.utils.data import dataloader

from mlower.devices.cuda import Generator, Gpus
from mlower.devices.faults import Faults
from mlower.devices.modules import state_of
from mlower.devices.patches import Patches
from mlower.devices.placements import (
    CPU,
    Cause,
    Placement,
    find,
    is_tracked,
    noting_gpu_uses,
    place,
    placement_of,
    tensors_in,
)
from mlower.devices.rules import operand
from mlower.devices.sites import here


def install_files(patches: Patches, gpus: Gpus) -> None:
    """`torch.save` and `pickle` record a tensor's GPU, and `torch.load` puts it back there."""

    def tag(storage: Any) -> str | None:
        placement = find(storage) if isinstance(storage, torch.UntypedStorage) else None
        return str(placement.device) if placement and placement.on_gpu else None

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith(("cpu", "cuda")):
            return None
        place(storage, Placement(gpus.resolve(location), here(), Cause.LOADED))
        return storage

    def to_gpu(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return restore(storage.clone(), str(gpus.resolve("cuda" if device is None else device)))

    registry = torch.serialization._package_registry
    patches.set(torch.serialization, _package_registry=[(0, tag, restore), *registry])
    patches.set(torch.UntypedStorage, cuda=to_gpu)  # for a `map_location` that is a function


def install_generator_states(patches: Patches, faults: Faults) -> None:
    """A checkpoint's `map_location` takes these to a GPU, along with the weights."""

    def check(state: Any) -> None:
        if is_tracked(state):
            faults.needs_host(operand(state), "a generator needs its state")

    def set_default_state(original: Any, new_state: Any) -> None:
        check(new_state)
        original(new_state)

    @patches.wrap(Generator, "set_state")
    def set_state(original: Any, generator: Any, state: Any) -> Any:
        check(state)
        return original(generator, state)

    for module in (torch, torch.random):
        patches.wrap(module, "set_rng_state")(set_default_state)


class FromWorker(NamedTuple):
    """A batch with the placements that its tensors had in the worker."""

    batch: Any
    placements: list[Placement]
    gpu_use: Placement | None  # the worker's first, which need not show in the batch

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, tuple(self)


# By way of this, since unpickling must give the batch alone, and may run in another thread.
_workers_gpu_uses: list[Placement] = []


def _arrive(batch: Any, placements: list[Placement], gpu_use: Placement | None) -> Any:
    for tensor, placement in zip(tensors_in(batch), placements, strict=False):
        place(tensor, placement)
    _workers_gpu_uses.extend([gpu_use] if gpu_use else [])
    return batch


def install_loaders(patches: Patches, faults: Faults) -> None:
    def fetch(original: Any, fetcher: Any, indices: Any) -> Any:
        if not loading.worker.get_worker_info():
            return original(fetcher, indices)
        with noting_gpu_uses() as uses:
            batch = original(fetcher, indices)
        placements = [placement_of(each) for each in tensors_in(batch)]
        on_gpu = (each for each in (*placements, *uses) if each.on_gpu)
        return FromWorker(batch, placements, next(on_gpu, None))

    patches.callback(_workers_gpu_uses.clear)
    for fetcher in (loading.fetch._MapDatasetFetcher, loading.fetch._IterableDatasetFetcher):
        patches.wrap(fetcher, "fetch")(fetch)

    @patches.wrap(torch.storage.TypedStorage, "_new_shared")
    def new_shared(original: Any, storage: Any, size: int, *, device: Any = None) -> Any:
        shared = original(storage, size, device=CPU)  # a worker collates into shared memory
        place(shared._untyped_storage, placement_of(storage._untyped_storage))
        return shared

    @patches.wrap(dataloader._BaseDataLoaderIter, "__next__")
    def next_batch(original: Any, iterator: Any) -> Any:
        batch, site = original(iterator), here()
        for position, tensor in enumerate(tensors_in(batch)):
            placement = placement_of(tensor)
            if not placement.on_gpu:
                placement.has_company = True
                place(tensor, placement.lend(site, Cause.BATCHED, position))
        while _workers_gpu_uses:
            faults.used_in_worker(_workers_gpu_uses.pop())
        return batch


def install_data_parallel(patches: Patches, faults: Faults) -> None:
    """`DataParallel` moves its inputs and outputs, but runs the whole batch on its first GPU."""

    def forward(parallel: Any, *args: Any, **kwargs: Any) -> Any:
        device = parallel.src_device_obj
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))
        state = map(operand, state_of(parallel.module).values())
        strays = [each for each in state if each.placement.device != device]
        if (first := next(tensors_in([args, kwargs]), None)) is not None:
            faults.mixed_operands(operand(first), strays)
        result = parallel.module(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda each: each.to(parallel.output_device), result)

    patches.set(torch.nn.DataParallel, forward=forward)
