"""Python's own functions on traced numbers. They must give plain ones, so rewritten code calls these."""

import functools
import math
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from mlower.exporter.literals import SYMBOLIC, number_type

TORCH_CHECK = torch._check
ON_TENSORS = (math.exp, math.log, math.log2, math.log10, math.sin, math.cos, math.tanh)
# As the source spells those that `call_builtin` stands for.
BUILTINS = (
    "bool",
    "int",
    "float",
    "min",
    "max",
    "math.sqrt",
    *(f"math.{each.__name__}" for each in ON_TENSORS),
)


def is_traced(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) or (torch.is_tensor(value) and is_fake(value))


def follows_data(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) and bool(free_unbacked_symbols(value))


def as_int(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return value
    return value.detach().long().item() if torch.is_tensor(value) else torch.sym_int(value)


def as_float(value: Any) -> Any:
    return value.detach().double().item() if torch.is_tensor(value) else torch.sym_float(value)


def call_builtin(function: Any, *args: Any) -> Any:
    if not any(map(is_traced, args)):
        return function(*args)
    if function in (int, float) and len(args) == 1:
        return (as_int if function is int else as_float)(*args)
    if function is bool and torch.is_tensor(args[0]):
        return args[0].detach().bool().item()
    if function is bool:
        return args[0] if isinstance(args[0], torch.SymBool) else args[0] != 0
    if function in ON_TENSORS and len(args) == 1:
        number = torch.scalar_tensor(as_float(*args), dtype=torch.float64)
        return getattr(number, function.__name__)().item()
    if function is math.sqrt:
        return torch.sym_sqrt(as_float(*args))
    if function in (min, max) and all(map(number_type, args)):
        return functools.reduce(torch.sym_min if function is min else torch.sym_max, args)
    return function(*args)


def unknown_size() -> Any:
    size = torch.empty((), dtype=torch.int64).item()
    TORCH_CHECK(size >= 0)
    return size
