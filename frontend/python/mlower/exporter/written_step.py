"""
Traces a `train_step`. The description differentiates and updates by itself, so `backward()`,
`.grad` and the optimizers' calls become its statements, and none of them runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from mlower.errors import ExportError
from mlower.exporter.accumulation import Action, GradientHistory
from mlower.exporter.graph import storage_id, untraced
from mlower.exporter.marks import Event
from mlower.exporter.reader import Reader, first_line
from mlower.exporter.snapshot import is_same
from mlower.exporter.source import current_line
from mlower.exporter.steps import Step, Value
from mlower.exporter.watching import Watcher

SCHEDULE_OUTSIDE = "give `schedulers`, or schedule in your loop around the handle of `compile`"


class Template(NamedTuple):
    """A statement, with `{}` for each argument."""

    text: str
    has_effect: bool = True


def updates(step: Step, parameter: Value) -> bool:
    """Whether it may."""
    is_write = step.has_effect and step.inputs[:1] == [parameter] and ".grad = " not in step.source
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
        self.holders: dict[int, Tensor] = {}  # the tensors that have a gradient, by their ids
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
        self.holders |= {id(leaf): leaf for leaf in leaves}
        self.history.add(Action.ADD, leaves)

    def backward_all(self, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
        gradients = [grad_tensors] if torch.is_tensor(grad_tensors) else grad_tensors
        for index, tensor in enumerate([tensors] if torch.is_tensor(tensors) else tensors):
            self.backward(tensor, gradients[index] if gradients else None, **options)

    def get(self, tensor: Tensor) -> Tensor | None:
        if id(tensor) not in self.holders:
            self.history.add(Action.CLEAR, [tensor])  # as `Module.zero_grad` would, if it had one
            return None
        if self.are_scaled:
            reason = "the step reads gradients that `GradScaler` has scaled, and an export does not"
            raise ExportError(f"{reason}; call `scaler.unscale_(optimizer)` first", current_line())
        gradient = self.watcher.as_one_call(torch.empty_like, Template("{}.grad", False), tensor)
        self.read[storage_id(gradient)] = gradient, tensor
        return gradient

    def zero(self, tensor: Tensor) -> Tensor:
        if found := self.read.get(storage_id(tensor)):
            self.history.add(Action.CLEAR, found[1:])
        return tensor.zero_()

    def set(self, tensor: Tensor, gradient: Tensor | None) -> None:
        self.history.add(Action.CLEAR, [tensor])
        if gradient is not None:
            self.holders[id(tensor)] = tensor
        elif self.holders.pop(id(tensor), None) is None:
            return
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

    @contextlib.contextmanager
    def following(self, optimizers: Sequence[Any], names: Sequence[str | None]) -> Iterator[None]:
        """An optimizer with nothing to train has no name in the description."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.following_scalers())
            stack.enter_context(mock.patch.object(LRScheduler, "step", refuse_scheduler))
            for optimizer, name in zip(optimizers, names, strict=True):
                for group in optimizer.param_groups:
                    stack.callback(group.update, dict(group))
                    group["lr"] = UnknownRate()
                calls = OptimizerCalls(self, optimizer, name)
                stack.enter_context(mock.patch.object(optimizer, "step", calls.step))
                stack.enter_context(mock.patch.object(optimizer, "zero_grad", calls.zero_grad))
                stack.push(calls.check_on_leaving)
            yield
        self.history.check()


def refuse_scheduler(scheduler: Any, *args: Any) -> NoReturn:
    raise ExportError(f"the step calls a scheduler; {SCHEDULE_OUTSIDE}", current_line())


class UnknownRate:
    """Stands for a learning rate, which a schedule or the caller may change after the export."""

    def refuse(self, *others: Any) -> NoReturn:
        reason = "the step reads an optimizer's `lr`, which the export would freeze"
        raise ExportError(f"{reason}; use a number, or a buffer", current_line())

    __float__ = __bool__ = __neg__ = __pow__ = __lt__ = __gt__ = __le__ = __ge__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = refuse


class OptimizerCalls:
    def __init__(self, gradients: Gradients, optimizer: Any, name: str | None) -> None:
        self.gradients, self.optimizer, self.name = gradients, optimizer, name
        self.settings = [dict(group) for group in optimizer.param_groups]
        self.parameters = [gradients.traced(p) for group in self.settings for p in group["params"]]

    def check_settings(self) -> None:
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=False):
            for key in self.optimizer.defaults:
                if not is_same(settings.get(key), group.get(key)):
                    reason = f"the step changes an optimizer's `{key}`; {SCHEDULE_OUTSIDE}"
                    raise ExportError(reason, current_line())

    def check_on_leaving(self, failure: Any, *details: Any) -> None:
        if not failure:
            self.check_settings()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.check_settings()
        self.gradients.are_scaled = False
        self.gradients.history.add(Action.UPDATE, self.parameters)
        if self.name:
            self.gradients.write(f"{self.name}.step()")
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.name:
            self.gradients.write(f"{self.name}.zero_grad({'' if set_to_none else 'False'})")
        self.gradients.history.add(Action.CLEAR, self.parameters)
        for parameter in self.parameters if set_to_none else ():
            self.gradients.holders.pop(id(parameter), None)
