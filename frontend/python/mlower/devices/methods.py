"""The methods and properties of a tensor that tell or change its device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlower.devices import legacy
from mlower.devices.calls import Calls, Handler
from mlower.devices.operators import Caller
from mlower.devices.placements import CPU, Cause, Placement, is_tracked, place, placement_of
from mlower.devices.rules import Operand, operand
from mlower.devices.sites import here

HANDLERS: dict[Any, Handler] = {}


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    """Registers a handler, which gets the mode, the function and then the function's arguments."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@handles(Tensor.device.__get__)
def _device(calls: Calls, func: Any, tensor: Any) -> Any:
    return calls.device_of(tensor)


@handles(Tensor.is_cuda.__get__)
def _is_cuda(calls: Calls, func: Any, tensor: Any) -> bool:
    return calls.placement(tensor).on_gpu


@handles(Tensor.is_cpu.__get__)
def _is_cpu(calls: Calls, func: Any, tensor: Any) -> bool:
    return not calls.placement(tensor).on_gpu


@handles(Tensor.get_device, torch.get_device)
def _get_device(calls: Calls, func: Any, tensor: Any) -> int:
    placement = calls.placement(tensor)
    return int(placement.device.index) if placement.on_gpu else -1


@handles(Tensor.to)
def _to(calls: Calls, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    keyword = next((name for name in ("device", "other", "tensor") if name in kwargs), None)
    where = kwargs[keyword] if keyword else args[0] if args else None
    if is_tracked(where):
        target: Placement | None = calls.placement(where).lend(here(), Cause.MOVED)
        stand_in = where
    else:
        is_device = isinstance(where, str | int | torch.device)
        target, stand_in = calls.placement_for(where, Cause.MOVED) if is_device else None, CPU
    if not target:
        return func(tensor, *args, **kwargs)
    if keyword:
        return calls.move(tensor, func(tensor, *args, **(kwargs | {keyword: stand_in})), target)
    return calls.move(tensor, func(tensor, stand_in, *args[1:], **kwargs), target)


@handles(Tensor.cuda)
def _cuda(
    calls: Calls,
    func: Any,
    tensor: Any,
    device: Any = None,
    non_blocking: bool = False,
    **rest: Any,
) -> Any:
    return _to(calls, Tensor.to, tensor, "cuda" if device is None else device, **rest)


@handles(Tensor.cpu)
def _cpu(calls: Calls, func: Any, tensor: Any, **rest: Any) -> Any:
    return _to(calls, Tensor.to, tensor, CPU, **rest)


@handles(Tensor.type_as)
def _type_as(calls: Calls, func: Any, tensor: Any, other: Any) -> Any:
    return _to(calls, Tensor.to, tensor, other)


@handles(Tensor.type)
def _type(
    calls: Calls, func: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any
) -> Any:
    on_gpu = calls.placement(tensor).on_gpu
    if dtype is None:
        return func(tensor).replace("torch.", "torch.cuda.") if on_gpu else func(tensor)
    if isinstance(dtype, torch.dtype):
        return func(tensor, dtype, *args, **kwargs)
    cpu_name, to_gpu = legacy.parse_type(dtype, calls.gpus)
    converted = func(tensor, cpu_name, *args, **kwargs)
    if to_gpu == on_gpu:
        return converted
    device = calls.gpus.resolve("cuda" if to_gpu else CPU)
    return calls.move(tensor, converted, Placement(device, here(), Cause.MOVED))


@handles(Tensor.new_tensor)
def _new_tensor(calls: Calls, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device") is None:
        kwargs["device"] = calls.device_of(tensor)
    return calls.run(func, (tensor, *args), kwargs)


@handles(Tensor.grad.__get__)
def _get_grad(calls: Calls, func: Any, tensor: Any) -> Any:
    gradient = func(tensor)
    calls.place_gradient(gradient, tensor)
    return gradient


@handles(Tensor.grad.__set__)
def _set_grad(calls: Calls, func: Any, tensor: Any, gradient: Any) -> None:
    if is_tracked(gradient):
        owner, given = (Operand(each, calls.placement(each)) for each in (tensor, gradient))
        if owner.placement.device != given.placement.device:
            calls.faults.mixed_operands(owner, [given])
            gradient = gradient.clone()
    func(tensor, gradient)


@handles(Tensor.numpy, Tensor.__array__)
def _numpy(calls: Calls, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not placement_of(tensor).on_gpu:
        placement_of(tensor).has_company = True
        return func(tensor, *args, **kwargs)
    if not kwargs.get("force"):
        calls.faults.needs_host(operand(tensor), "NumPy needs it")
    return func(tensor.detach().clone(), *args, **kwargs)


@handles(Tensor.apply_, Tensor.map_)
def _apply(calls: Calls, func: Any, tensor: Any, *args: Any) -> Any:
    calls.faults.needs_host(operand(tensor), f"`{func.__name__}` needs it")
    return func(tensor, *args)


@handles(Tensor.tensor_split, torch.tensor_split)
def _tensor_split(calls: Calls, func: Any, *args: Any, **kwargs: Any) -> Any:
    if is_tracked(indices := args[1] if args[1:] else kwargs.get("tensor_indices_or_sections")):
        calls.faults.needs_host(operand(indices), "`tensor_split` needs its indices")
    return func(*args, **kwargs)


@handles(Tensor.pin_memory)
def _pin_memory(calls: Calls, func: Any, tensor: Any, device: Any = None) -> Any:
    calls.faults.pinned(operand(tensor))
    if tensor.untyped_storage() not in calls.gpus.pinned:
        tensor = tensor.clone()
        calls.gpus.pinned.add(tensor.untyped_storage())
    return tensor


@handles(Tensor.is_pinned)
def _is_pinned(calls: Calls, func: Any, tensor: Any, device: Any = None) -> bool:
    return tensor.untyped_storage() in calls.gpus.pinned


@handles(Tensor.__setitem__)
def _setitem(calls: Calls, func: Any, tensor: Any, index: Any, value: Any) -> None:
    # One value may be written through indices on any device. PyTorch would turn a mask that it
    # takes to be on the same device into `masked_fill_`, which is stricter.
    is_single = not isinstance(value, Tensor) or value.numel() == 1
    with calls.running(Caller.UNCHECKED if is_single else Caller.CHECKED):
        func(tensor, index, value)


@handles(Tensor.__deepcopy__)
def _deepcopy(calls: Calls, func: Any, tensor: Any, memo: Any) -> Any:
    copy, placement = func(tensor, memo), calls.placement(tensor)
    place(copy, placement if placement.on_gpu else placement.lend(here()))
    return copy


@handles(Tensor.__format__)
def _format(calls: Calls, func: Any, tensor: Any, spec: str) -> Any:
    if tensor.dim() == 0 or spec:
        return func(tensor, spec)
    with calls:
        return str(tensor)
