"""Traces the backward of an `autograd.Function` or a gradient hook, right after its forward."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import Function, FunctionCtx, _is_setup_context_defined

from mlower.errors import ExportError
from mlower.exporter.holders import is_machinery
from mlower.exporter.marks import Moment
from mlower.exporter.source import definition_line
from mlower.exporter.watching import Watcher


class Context(FunctionCtx):
    """Autograd's own gives the saved tensors only in a real backward."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(torch.is_tensor(a) and a.requires_grad for a in arguments)
        self.to_save = self.dirty_tensors = self.non_differentiable = ()

    @property
    def saved_tensors(self) -> Any:
        return self.to_save


def as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def fitted(gradient: Any, argument: torch.Tensor) -> Any:
    """Autograd sums a gradient over the axes that were broadcast, and converts its type."""
    if gradient is None or not argument.requires_grad:
        return None
    if gradient.shape != argument.shape:
        gradient = gradient.sum_to_size(argument.shape)
    return gradient.to(argument.dtype)


def trace_hook(watcher: Watcher, tensor: torch.Tensor, hook: Callable[[Any], Any]) -> None:
    marks = watcher.marks
    with watcher.paused():
        marks.add(Moment.FUNCTION, ("gradient_hook", definition_line(hook)), [tensor])
        gradient = torch.empty_like(tensor)
        marks.add(Moment.BACKWARD, None, ([tensor], [gradient]))
        changed = hook(gradient)
        marks.add(Moment.FUNCTION_END, True, ([gradient if changed is None else changed], []))


def run_forward(cls: Any, forward: Any, context: Context, arguments: Sequence[Any]) -> Any:
    if not _is_setup_context_defined(cls.setup_context):
        return forward(context, *arguments)
    result = forward(*arguments)
    cls.setup_context(context, tuple(arguments), result)
    return result


def trace_function(watcher: Watcher, cls: Any, forward: Any, *given: Any) -> Any:
    """Stands for `cls.forward`, within `apply`."""
    with mock.patch.object(watcher, "is_in_function", True):
        return trace_with_backward(watcher, cls, forward, given)


def trace_with_backward(watcher: Watcher, cls: Any, forward: Any, given: Sequence[Any]) -> Any:
    has_own_context = _is_setup_context_defined(cls.setup_context)
    arguments = given if has_own_context else given[1:]
    marks, context = watcher.marks, Context(arguments)
    if watcher.depth or not any(context.needs_input_grad):
        return forward(*given)
    tensors = [argument for argument in arguments if torch.is_tensor(argument)]
    with watcher.paused():
        marks.add(Moment.FUNCTION, (cls.__name__, definition_line(forward)), tensors)
        result = run_forward(cls, forward, context, arguments)
        results = as_tuple(result)
        if context.dirty_tensors:
            reason = f"`{cls.__name__}` writes into its argument; have it return a new tensor"
            raise ExportError(reason, definition_line(forward))
        incoming = [torch.empty_like(each) if torch.is_tensor(each) else None for each in results]
        marks.add(Moment.BACKWARD, None, (only_tensors(results), only_tensors(incoming)))
        outgoing = as_tuple(cls.backward(context, *incoming))
        pairs = zip(outgoing[: len(arguments)], arguments, strict=True)
        gradients = [
            fitted(each, argument) for each, argument in pairs if torch.is_tensor(argument)
        ]
        copies = tuple(each.clone() if torch.is_tensor(each) else each for each in results)
        marks.add(Moment.FUNCTION_END, False, (gradients, only_tensors(copies)))
    constants = set(map(id, context.non_differentiable))
    pairs = zip(copies, results, strict=True)
    copies = tuple(copy.detach() if id(each) in constants else copy for copy, each in pairs)
    return copies if isinstance(result, tuple) else copies[0]


def only_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if torch.is_tensor(value)]


def subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


@contextlib.contextmanager
def tracing_functions(watcher: Watcher) -> Iterator[None]:
    """It is `forward` that is replaced, since programs keep `apply` under other names."""
    classes = [cls for cls in dict.fromkeys(subclasses(Function)) if not is_machinery(cls)]
    forwards = {cls: cls.forward for cls in classes if cls.backward is not Function.backward}
    with contextlib.ExitStack() as stack:
        for cls, forward in forwards.items():
            traced = functools.partial(trace_function, watcher, cls, forward)
            functools.update_wrapper(traced, forward)
            stack.enter_context(mock.patch.object(cls, "forward", staticmethod(traced)))
        yield
