"""Sees each call of PyTorch before the tracer does, and stands in where that would lose something."""

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from mlower.errors import ExportError
from mlower.exporter.constants import Constants
from mlower.exporter.draws import DRAWS
from mlower.exporter.gradients import trace_hook
from mlower.exporter.graph import is_same_view, untraced
from mlower.exporter.marks import nearest_lines
from mlower.exporter.packing import PACKING
from mlower.exporter.patches import tolist
from mlower.exporter.source import current_line
from mlower.exporter.substitutes import is_sparse_matmul, sparse_matmul, substitutes
from mlower.exporter.variables import is_ordinary
from mlower.exporter.watching import Watcher

WRITE = re.compile(r"[a-z]\w*_|__setitem__|__i(add|sub|mul|truediv)__")
VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}
READ_CONTENTS = {
    Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__contains__,
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.equal, Tensor.allclose,
    torch.equal, torch.allclose, tolist,
}  # fmt: skip
NOT_IN_A_DESCRIPTION = {
    Tensor.numpy: "`.numpy()` takes a tensor out of the trace; compute with PyTorch's functions",
    Tensor.__array__: "numpy cannot compute with a traced tensor; use PyTorch's functions",
    Tensor.backward: "forward cannot call `backward()`; return the loss, or give it as `loss`",
    Tensor.grad.__get__: "forward cannot read `.grad`, which a description does not keep",
    Tensor.register_post_accumulate_grad_hook: "use `register_hook` in place of this hook",
}


class OneDevice(torch.overrides.TorchFunctionMode):
    """Keeps every tensor on one device, so that a model traces whatever devices its code names."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.cuda, Tensor.cpu):
            return args[0]
        if function is Tensor.to and args[1:] and type(args[1]) in (str, int, torch.device):
            args = (args[0], self.device, *args[2:])
        keywords = {k: self.device if k == "device" else v for k, v in (kwargs or {}).items()}
        return function(*args, **keywords)


def writing(tensor: Any) -> Any:
    """
    At a write into a view, autograd takes the view again. If data decide its index, that makes a
    symbol for its offset, and the tracer would insist on finding the symbol in a result.
    """
    if not isinstance(tensor, FakeTensor):
        return contextlib.nullcontext()
    return tensor.fake_mode.shape_env.ignore_fresh_unbacked_symbols()


def for_each(function: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch._foreach_add_(tensors, others)` is `tensor.add_(other)` for each pair."""
    method = function.__name__.removeprefix("_foreach_")
    return [
        getattr(tensor, method)(
            *(a[i] if isinstance(a, list | tuple) else a for a in args), **kwargs
        )
        for i, tensor in enumerate(tensors)
    ]


def stand_in_gradients(outputs: Any, inputs: Sequence[Tensor], **options: Any) -> tuple[Any, ...]:
    """The tracer cannot follow a backward. It runs unseen, to raise and to say which are None."""
    with untraced():
        gradients = torch.autograd.grad(outputs, inputs, retain_graph=True, **options)
    with torch.set_grad_enabled(options.get("create_graph", False)):
        pairs = zip(gradients, inputs, strict=True)
        return tuple(None if gradient is None else each.clone() for gradient, each in pairs)


class Interceptor(torch.overrides.TorchFunctionMode):
    def __init__(
        self, watcher: Watcher, constants: Constants, stand_ins: dict[int, Tensor], has_loss: bool
    ) -> None:
        super().__init__()
        self.watcher, self.constants, self.has_loss = watcher, constants, has_loss
        self.stand_ins = stand_ins  # by the id of each variable's real tensor
        self.trainable = {id(tensor) for tensor in stand_ins.values() if tensor.requires_grad}
        self.variables = set(map(id, stand_ins.values()))
        self.frozen: set[int] = set()  # the ids of the trainable ones that forward has frozen
        self.uniform: list[Tensor] = []  # scalars from `torch.rand`
        self.handlers: dict[Any, Callable[..., Any]] = {
            Tensor.data.__get__: Tensor.detach,
            Tensor.data.__set__: self.set_data,
            Tensor.requires_grad.__set__: self.set_requires_grad,
            Tensor.requires_grad_: self.set_requires_grad,
            Tensor.register_hook: self.register_hook,
            torch.autograd.grad: self.differentiate,
            torch._C._set_grad_enabled: self.set_grad_enabled,
            torch.rand: self.rand,
            Tensor.lt: self.less_than,
            F.one_hot: self.one_hot,
            **substitutes(watcher),
            **PACKING,
            **{getattr(torch, name): draw for name, draw in DRAWS.items()},
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        computes = name not in ("__get__", "__set__", "requires_grad_") or function in VIEWS
        with torch.fx.traceback.annotate({"lines": nearest_lines()}):
            if not kwargs and is_sparse_matmul(function, args):
                return sparse_matmul(args[0], self.operand(args[1], computes))
            args = self.operand(tuple(args), computes)
            keywords = {k: self.operand(v, computes) for k, v in (kwargs or {}).items()}
            if function in READ_CONTENTS and (known := self.contents(args)):
                with untraced():
                    return function(*known, **keywords)
            if function in NOT_IN_A_DESCRIPTION:
                raise ExportError(NOT_IN_A_DESCRIPTION[function], current_line())
            if keywords.pop("generator", None) is not None:
                reason = "mlower cannot follow a random generator of the model's own"
                raise ExportError(f"{reason}; leave `generator` out", current_line())
            if name.startswith("_foreach_"):
                return for_each(function, *args, **keywords)
            if torch.is_tensor(keywords.get("out")):
                out = keywords.pop("out")
                return out.copy_(function(*args, **keywords))
            with writing(args[0]) if args and WRITE.fullmatch(name) else contextlib.nullcontext():
                return self.handlers.get(function, function)(*args, **keywords)

    def operand(self, value: Any, computes: bool) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self.operand(item, computes) for item in value)
        if not isinstance(value, Tensor):
            return value
        value = self.stand_ins.get(id(value), value)
        if computes and not is_fake(value) and not is_ordinary(value):
            reason = "mlower has only dense tensors that hold their values"
            raise ExportError(f"{reason}; convert this one, as with `.to_dense()`", current_line())
        return value.detach() if computes and id(value) in self.frozen else value

    def contents(self, args: tuple[Any, ...]) -> list[Any] | None:
        """The arguments with real tensors, if all come from constants."""
        known = [self.constants.evaluate(a) if isinstance(a, Tensor) else a for a in args]
        unknown = (k is None and a is not None for k, a in zip(known, args, strict=True))
        return None if any(unknown) else known

    def set_data(self, tensor: Tensor, contents: Tensor) -> None:
        if (tensor.shape, tensor.dtype) != (contents.shape, contents.dtype):
            reason = "`.data` gets another shape or type here; assign to the attribute instead"
            raise ExportError(reason, current_line())
        if not is_same_view(tensor, contents):
            tensor.detach().copy_(contents.detach())

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        if id(tensor) not in self.variables:
            if tensor.requires_grad != requires_grad:
                self.watcher.as_one_call(
                    Tensor.requires_grad_, ".requires_grad_", tensor, requires_grad
                )
            return tensor
        if id(tensor) in self.trainable:
            (self.frozen.discard if requires_grad else self.frozen.add)(id(tensor))
        elif requires_grad and self.has_loss:
            reason = "forward makes a frozen tensor trainable; do that before the export"
            raise ExportError(reason, current_line())
        tensor.requires_grad = requires_grad
        return tensor

    def set_grad_enabled(self, mode: bool) -> None:
        """
        `apply` turns gradients off for a function, and on again, unseen by the tracer. That would
        take the end of a `no_grad` in the function for the start of one around all that follows.
        """
        with untraced() if self.watcher.is_in_function else contextlib.nullcontext():
            torch._C._set_grad_enabled(mode)

    def register_hook(self, tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
        if id(tensor) in self.variables:
            reason = "each call adds a hook to a parameter; register it once, outside forward"
            raise ExportError(reason, current_line())
        tensor.register_hook(lambda gradient: None)  # raises where PyTorch would
        if self.has_loss and not self.watcher.depth:
            with self:
                trace_hook(self.watcher, tensor, hook)
        return HookHandle()

    def differentiate(self, outputs: Any, inputs: Any, **options: Any) -> Any:
        """The description differentiates by itself, so PyTorch's backward is left out."""
        defaults = inspect.signature(torch.autograd.grad).parameters
        given = {
            k: v for k, v in options.items() if v is not defaults[k].default and v is not False
        }
        given.pop("retain_graph", None)
        return self.watcher.as_one_call(
            stand_in_gradients, "torch.autograd.grad", outputs, inputs, **given
        )

    def one_hot(self, tensor: Tensor, num_classes: Any = -1) -> Tensor:
        if type(num_classes) is int and num_classes == -1:
            if not (known := self.contents((tensor,))):
                reason = "the shape of `one_hot` depends on the tensor's contents here"
                raise ExportError(f"{reason}; pass `num_classes`", current_line())
            with untraced():
                num_classes = int(known[0].max()) + 1
        return F.one_hot(tensor, num_classes)

    def rand(self, *args: Any, **kwargs: Any) -> Tensor:
        result = torch.rand(*args, **kwargs)
        if not result.dim():
            self.uniform.append(result)
        return result

    def less_than(self, tensor: Tensor, other: Any) -> Tensor:
        """LayerDrop asks `if torch.rand([]) < rate`, even where the rate is 0."""
        is_zero = type(other) in (int, float) and other <= 0
        if is_zero and any(tensor is each for each in self.uniform):
            return torch.tensor(False)
        return tensor.lt(other)


class HookHandle:
    def remove(self) -> None:
        reason = "a gradient hook cannot be removed again; register it only where it is wanted"
        raise ExportError(reason, current_line())
