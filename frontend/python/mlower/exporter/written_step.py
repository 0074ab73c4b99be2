"""
Traces a `train_step`. The description differentiates and updates by itself, so `backward()`,
`.grad` and the optimizers' calls become its statements, and none of them runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from mlower.errors import ExportError
from mlower.exporter.accumulation import Action, GradientHistory
from mlower.exporter.graph import storage_id, untraced
from mlower.exporter.marks import Event
from mlower.exporter.reader import Reader, first_line
from mlower.exporter.source import current_line
from mlower.exporter.steps import Step, Value
from mlower.exporter.watching import Watcher


class Template(NamedTuple):
    """A statement, with `{}` for each argument."""

    text: str
    has_effect: bool = True


def updates(step: Step, parameter: Value) -> bool:
    """Whether it may."""
    is_of_gradient = ".grad = " in step.source or "clip_grad_norm_" in step.source
    is_write = step.has_effect and step.inputs[:1] == [parameter] and not is_of_gradient
    return is_write or step.source.endswith(".step()")


class StepReader(Reader):
    """A parameter with a hook has a stand-in, made at the start, for its gradient to flow through."""

    def value_of(self, node: Any) -> Any:
        value = self.values.get(node)
        if not (isinstance(value, Value) and value.paths and value in self.hooked):
            return super().value_of(node)
        if not self.has_gradient:
            return value
        if any(updates(step, value) for step in self.steps):
            reason = (
                f"`{'.'.join(value.paths[0])}` has a gradient hook, and is used after an update"
            )
            raise ExportError(f"{reason}; remove the hook, and change its `.grad` in the step")
        return self.hooked[value]

    def read_whole_call(self, event: Event, contents: Any) -> None:
        """What asks for a parameter's gradient names the parameter itself."""
        is_template, has_gradient = isinstance(event.subject, Template), self.has_gradient
        self.has_gradient &= not (is_template or event.subject == "torch.autograd.grad")
        if is_template:
            step = self.whole = self.add_step(Step("", []), first_line(event.lines))
            words = [self.write(argument, step.inputs) for argument in contents[0]]
            step.source = event.subject.text.format(*words)
            step.has_effect = event.subject.has_effect
        else:
            super().read_whole_call(event, contents)
        self.steps[-1].has_gradient = has_gradient or self.function is not None

    def read_whole_result(self, event: Event, result: Any) -> None:
        if result is not None:
            return super().read_whole_result(event, result)
        self.whole = None


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    """Those that its backward would give a gradient."""
    with untraced():
        waiting, seen = [tensor.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) and node not in seen:
                seen.add(node)
                waiting += [each for each, _ in node.next_functions]
        leaves = [node.variable for node in seen if hasattr(node, "variable")]
        return [leaf for leaf in leaves or [tensor] if leaf.requires_grad]


class Gradients(torch.overrides.TorchFunctionMode):
    """Knows which `.grad` is None, as Python may ask that."""

    def __init__(self, watcher: Watcher, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.watcher, self.stand_ins = watcher, stand_ins
        self.history = GradientHistory(watcher.marks)
        self.read: dict[Any, tuple[Tensor, Tensor]] = {}  # each `.grad` and its holder, by storage
        self.are_scaled = False  # in PyTorch, by a `GradScaler`
        self.handlers: dict[Any, Callable[..., Any]] = {
            Tensor.backward: self.backward,
            torch.autograd.backward: self.backward_all,
            Tensor.grad.__get__: self.get,
            Tensor.grad.__set__: self.set,
            Tensor.zero_: self.zero,
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in self.handlers:
            return function(*args, **kwargs or {})
        return self.handlers[function](self.traced(args[0]), *args[1:], **kwargs or {})

    def traced(self, tensor: Any) -> Any:
        return self.stand_ins.get(id(tensor), tensor)

    def write(self, text: str, *arguments: Any) -> None:
        self.watcher.as_one_call(lambda *_: None, Template(text), *arguments)

    def backward(
        self,
        tensor: Tensor,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        leaves = leaves_behind(tensor)
        if not leaves:
            reason = "`backward()` is called on a tensor that requires no gradient"
            raise ExportError(f"{reason}; compute it from a parameter", current_line())
        options: dict[str, Any] = {"gradient": gradient, "create_graph": create_graph or None}
        if inputs is not None:
            options["inputs"] = [*map(self.traced, [inputs] if torch.is_tensor(inputs) else inputs)]
            leaves = [leaf for leaf in leaves if any(leaf is each for each in options["inputs"])]
        given = {name: value for name, value in options.items() if value is not None}
        words = ", ".join(f"{name}={{}}" for name in given)
        self.write(f"{{}}.backward({words})", tensor, *given.values())
        self.history.set_holding(leaves, True)
        self.history.add(Action.ADD, leaves)

    def backward_all(self, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
        gradients = [grad_tensors] if torch.is_tensor(grad_tensors) else grad_tensors
        for index, tensor in enumerate([tensors] if torch.is_tensor(tensors) else tensors):
            self.backward(tensor, gradients[index] if gradients else None, **options)

    def get(self, tensor: Tensor) -> Tensor | None:
        if not self.history.may_hold(tensor):
            self.history.add(Action.CLEAR, [tensor])  # as `Module.zero_grad` would, if it had one
            return None
        self.check_unscaled()
        gradient = self.watcher.as_one_call(torch.empty_like, Template("{}.grad", False), tensor)
        self.read[storage_id(gradient)] = gradient, tensor
        return gradient

    def check_unscaled(self) -> None:
        if self.are_scaled:
            reason = "the step reads gradients that `GradScaler` has scaled, and an export does not"
            raise ExportError(f"{reason}; call `scaler.unscale_(optimizer)` first", current_line())

    def clip(
        self,
        parameters: Any,
        max_norm: Any,
        norm_type: Any = 2.0,
        error_if_nonfinite: bool = False,
        foreach: Any = None,
    ) -> Tensor:
        """`clip_grad_norm_`. The description's own skips a gradient that a condition leaves None."""
        given = map(self.traced, [parameters] if torch.is_tensor(parameters) else parameters)
        if not (holders := list(filter(self.history.may_hold, given))):
            return torch.tensor(0.0)
        self.check_unscaled()
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in holders)).to_real()
        template = Template("nn.utils.clip_grad_norm_({}, {}, {}, {})")
        arguments = holders, max_norm, float(norm_type), error_if_nonfinite
        return self.watcher.as_one_call(
            lambda *_: torch.empty((), dtype=dtype), template, *arguments
        )

    def zero(self, tensor: Tensor) -> Tensor:
        if found := self.read.get(storage_id(tensor)):
            self.history.add(Action.CLEAR, found[1:])
        return tensor.zero_()

    def set(self, tensor: Tensor, gradient: Tensor | None) -> None:
        self.history.add(Action.CLEAR, [tensor])
        if gradient is not None or self.history.may_hold(tensor):
            self.history.set_holding([tensor], gradient is not None)
            self.write("{}.grad = {}", tensor, gradient)

    @contextlib.contextmanager
    def following_scalers(self) -> Iterator[None]:
        """They scale nothing in an export (see `precision.py`), which only `.grad` could tell."""

        def scale(scaler: Any, outputs: Any) -> Any:
            self.are_scaled |= vars(scaler)["_enabled"]
            return outputs

        def unscale(scaler: Any, optimizer: Any) -> None:
            self.are_scaled = False

        with mock.patch.multiple(torch.amp.GradScaler, scale=scale, unscale_=unscale):
            yield
