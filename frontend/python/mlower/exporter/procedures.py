"""What an export runs beside forward: the functions of `entries`, and `train_step`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from mlower.errors import ExportError, Line
from mlower.exporter.calling import Convention, Tensors, name_results, read_convention
from mlower.exporter.source import definition_line, user_line
from mlower.exporter.tree import is_name

Function = Callable[..., Any]


def bound_to(model: nn.Module, function: Any, what: str) -> Function:
    """A method or a module is called as it is. Any other function gets the model first."""
    if not callable(function):
        raise ExportError(f"{what} is {type(function).__name__}; give a method or a function")
    is_bound = inspect.ismethod(function) or isinstance(function, nn.Module)
    return function if is_bound else functools.partial(function, model)


def line_of(function: Function | None) -> Line | None:
    return user_line([definition_line(function)])


class Callee:
    """Passes for a model whose forward is the function."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.forward = function.forward if isinstance(function, nn.Module) else function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclasses.dataclass
class Entry(Convention):
    """How to call one of `entries`. It may return nothing."""

    function: Function = dataclasses.field(kw_only=True)

    def call(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Any:
        return super().call(Callee(self.function), tensors)

    def run(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        result = self.call(model, tensors)
        return {} if result is None else name_results(result, self.outputs)


def read_entry(model: nn.Module, name: Any, given: Any) -> Entry:
    if not (isinstance(name, str) and is_name(name)) or name == "infer":
        raise ExportError(f"an entry cannot be called {name!r}; use letters, digits and `_`")
    if not (isinstance(given, tuple | list) and len(given) in (2, 3)):
        raise ExportError(f"the entry `{name}` must be a pair: (a method or function, its inputs)")
    function = bound_to(model, given[0], f"the entry `{name}`")
    convention = read_convention(Callee(function), given[1], given[2] if given[2:] else None)
    return Entry(**vars(convention), function=function)


def read_entries(model: nn.Module, entries: Any) -> dict[str, Entry]:
    if not isinstance(entries, Mapping | None):
        raise ExportError('`entries` is a dictionary, such as `{"decode": (model.decode, z)}`')
    return {name: read_entry(model, name, given) for name, given in (entries or {}).items()}
