"""The function mode: answers questions about devices, and carries out moves and `device=`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._device import DeviceContext, _device_constructors

from mlower.devices.cuda import Gpus
from mlower.devices.operators import Caller, Operators, unpinned
from mlower.devices.placements import (
    CPU,
    UNDECIDED,
    Cause,
    Placement,
    is_tracked,
    place,
    placement_of,
    settle,
    share_memory,
    tensors_in,
)
from mlower.devices.rules import operand
from mlower.devices.sites import here, is_called_by_user

Arguments = Sequence[Any]
Keywords = dict[str, Any]
Handler = Callable[..., Any]

# These are Python, and what they call must be seen too: hooks, recomputation, `.device`.
TRANSPARENT = {Tensor.backward, torch.autograd.backward, torch.autograd.grad, Tensor.__repr__}
# These take a device but make no tensor.
ABOUT_DEVICES = {torch.device, torch._C._nn._parse_to}
# These return their argument if it is where it should be, as `.to()` does.
CONVERTERS = {torch.as_tensor, torch.asarray}
# These move their own operands, in C++.
SELF_MOVING = {torch.nn.functional.ctc_loss, torch.ctc_loss}
LOW_PRECISION = {torch.float16, torch.bfloat16}


class Calls(TorchFunctionMode):
    """One for each thread. While a handler runs, this mode is off and `Operators` is on."""

    def __init__(self, operators: Operators, gpus: Gpus, handlers: dict[Any, Handler]) -> None:
        super().__init__()
        self.handlers = handlers
        self.operators, self.faults, self.gpus = operators, operators.faults, gpus
        # Where an undecided tensor is taken to be: during backward, beside the loss.
        self.surroundings = Placement(CPU)
        # The CPU devices that `.device` has returned, by identity, with whose they were.
        self.lent: weakref.WeakValueDictionary[int, Placement] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.faults.is_finished or func in ABOUT_DEVICES:
            return func(*args, **kwargs)
        if func in TRANSPARENT:
            return self._run_transparently(func, types, args, kwargs)
        if (handler := self.handlers.get(func)) and is_tracked(args[0]):
            with self.running(Caller.UNCHECKED):
                return handler(self, func, *args, **kwargs)
        if func is Tensor.to:
            return func(*args, **kwargs)  # from the meta device, which PyTorch refuses
        return self.run(func, args, kwargs)

    @contextlib.contextmanager
    def running(self, caller: Caller) -> Iterator[None]:
        outer, self.operators.caller = self.operators.caller, caller
        try:
            yield
        finally:
            self.operators.caller = outer

    def run(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Any function without a handler of its own."""
        kwargs = unpinned(kwargs)
        wanted = self._wanted_placement(func, args, kwargs)
        if wanted:
            result = self._make(func, args, kwargs, wanted)
        else:
            caller = Caller.UNCHECKED if func in SELF_MOVING else Caller.CHECKED
            with self.running(caller), _autocast_for(args):
                result = func(*args, **kwargs)
            self._settle_results(func, [args, kwargs], result)
        if (generator := kwargs.get("generator")) and is_tracked(result):
            self.faults.generator(generator, operand(result))
        return result

    def _wanted_placement(self, func: Any, args: Arguments, kwargs: Keywords) -> Placement | None:
        """Where `device=` or the default device puts the result, if either does."""
        device = kwargs.get("device")
        if device is None and func in _device_constructors() and kwargs.get("out") is None:
            device = self._default_device()
        return None if device is None else self.placement_for(device, Cause.MADE)

    def _default_device(self) -> Any:
        modes = torch.overrides._get_current_function_mode_stack()
        contexts = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
        return contexts[-1] if contexts else "cuda" if self.gpus.is_default_type else None

    def placement_for(self, device: Any, cause: Cause) -> Placement | None:
        """None for a device that is not the check's concern, such as `meta`."""
        if lender := self.lent.get(id(device)):
            return lender.lend(here(), cause) if is_called_by_user() else lender
        device = self.gpus.resolve(device)
        return Placement(device, here(), cause) if device.type in ("cpu", "cuda") else None

    def device_of(self, tensor: Any) -> Any:
        placement = self.placement(tensor)
        if not placement.on_gpu and self.lent.get(id(placement.device)) is not placement:
            # An object of its own, so that `device=x.device` can be traced back to `x`.
            placement.device = torch.device("cpu")
            self.lent[id(placement.device)] = placement
        return placement.device

    def _make(self, func: Any, args: Arguments, kwargs: Keywords, wanted: Placement) -> Any:
        with self.running(Caller.UNCHECKED):
            result = func(*args, **(kwargs | {"device": CPU}))
            if func in CONVERTERS:
                settle(result, Placement(CPU, wanted.site))
                return self.move(result, result, wanted)
            if is_tracked(result) and result.layout != torch.strided:
                result = result.clone()  # or it would share its arguments' memory
        for tensor in tensors_in(result):
            place(tensor, wanted)
        return result

    def _settle_results(self, func: Any, inputs: Any, result: Any) -> None:
        if func is torch._pad_packed_sequence:
            place(result[1], Placement(CPU, here()))  # the lengths
        name = getattr(func, "__name__", "")
        is_like = name.endswith("_like") or name.startswith("new_")
        for tensor in tensors_in(result):
            placement = placement_of(tensor)
            if placement is UNDECIDED:
                place(tensor, self._placement_beside(func, inputs))
            elif is_like and not placement.on_gpu and is_called_by_user():
                place(tensor, placement.lend(here()))

    def _placement_beside(self, func: Any, inputs: Any) -> Placement:
        """For a result that no operator has placed."""
        if func in _device_constructors():
            return Placement(CPU, here())
        known = [self.placement(tensor) for tensor in tensors_in(inputs)]
        return max(known, key=lambda each: each.on_gpu) if known else Placement(CPU, here())

    def placement(self, tensor: Any) -> Placement:
        placement = placement_of(tensor)
        return self.surroundings if placement is UNDECIDED else placement

    def _run_transparently(self, func: Any, types: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer, self.surroundings = self.surroundings, self._placement_beside(func, args[0])
        try:
            with self, self.running(Caller.UNCHECKED):
                result = redispatch_function(func, types, args, kwargs)
        finally:
            self.surroundings = outer
        if func is torch.autograd.grad:
            for gradient, tensor in zip(result, args[1], strict=False):
                self.place_gradient(gradient, tensor)
        return result

    def place_gradient(self, gradient: Any, tensor: Any) -> None:
        if is_tracked(gradient) and is_tracked(tensor):
            place(gradient, self.placement(tensor))

    def move(self, tensor: Any, converted: Any, target: Placement) -> Any:
        """Finishes a move of `tensor`, of which `converted` is itself or a cast."""
        source = self.placement(tensor)
        if source.device == target.device:
            return converted
        if torch.nn.parameter.is_lazy(tensor):
            converted.data = torch.empty(0, dtype=converted.dtype)  # it has nothing to copy
            moved = converted
        else:
            moved = converted.clone() if share_memory(converted, tensor) else converted
        place(moved, target)
        if is_called_by_user():
            source.last_move = target.site
        if moved.grad_fn is not None:
            moved.grad_fn.register_hook(lambda gradients, _: _moved_back(gradients, source))
        return moved


def _moved_back(gradients: Sequence[Any], source: Placement) -> tuple[Any, ...]:
    """The gradient of a move is a move."""
    if gradients[0] is None:
        return tuple(gradients)
    gradient = gradients[0].clone()
    place(gradient, source)
    return (gradient,)


def _autocast_for(args: Arguments) -> contextlib.AbstractContextManager[Any]:
    """CUDA's autocast leaves CPU tensors alone. The CPU's stands in where the types would clash."""
    if torch.is_autocast_enabled("cuda"):
        dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
        if len(dtypes) > 1 and dtypes & LOW_PRECISION:
            return torch.autocast("cpu", torch.get_autocast_dtype("cuda"))
    return contextlib.nullcontext()
