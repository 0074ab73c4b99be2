"""Replaces, for the time of a trace, the few functions that no `TorchFunctionMode` sees."""

import contextlib
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from mlower.errors import ExportError
from mlower.exporter.holders import global_names
from mlower.exporter.source import current_line

FAKE_TOLIST = FakeTensor.tolist


def tolist(tensor: Tensor) -> Any:
    """A traced tensor's own method is seen by no mode."""
    if torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(tolist, (tensor,), tensor)
    return FAKE_TOLIST(tensor) if is_fake(tensor) else tensor.tolist()


def symbolic_len(sized: Any) -> Any:
    """Python's own must give an int, which would fix the batch size."""
    return sized.shape[0] if torch.is_tensor(sized) and sized.dim() else len(sized)


def enter_inference_mode(context: Any) -> None:
    context.replacement = torch.set_grad_enabled(not context.mode)


def leave_inference_mode(context: Any, *exception: Any) -> None:
    context.replacement.__exit__(*exception)


def move_module(module: torch.nn.Module, convert: Any, recurse: bool = True) -> torch.nn.Module:
    """Stands for `to`, `cuda` and `float`. Devices are left to inference, so nothing changes."""
    for tensor in [*module.parameters(), *module.buffers()]:
        if convert(tensor).dtype != tensor.dtype:
            reason = "forward converts a module to another type; do that before the export"
            raise ExportError(reason, current_line())
    return module


def is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """`nn.Transformer` looks at a mask's contents, only to find a faster way to apply it."""
    return is_causal is True


@contextlib.contextmanager
def patched(functions: Iterable[FunctionType]) -> Iterator[None]:
    """`len` is replaced in the files of these functions."""
    replacements = [
        (torch.inference_mode, "__enter__", enter_inference_mode),
        (torch.inference_mode, "__exit__", leave_inference_mode),
        (FakeTensor, "tolist", tolist),
        (torch.nn.Module, "_apply", move_module),
        (torch.nn.modules.transformer, "_detect_is_causal_mask", is_declared_causal),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        for function in functions:
            namespace = function.__globals__
            if "len" in global_names(function.__code__) and "len" not in namespace:
                namespace["len"] = symbolic_len
                stack.callback(namespace.pop, "len")
        yield
