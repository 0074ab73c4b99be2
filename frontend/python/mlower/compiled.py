"""`compile`: `export` and `load` in one, with a handle that follows the user's optimizers."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mlower.compiler import FilePath, build_library
from mlower.entry import Entry, bind
from mlower.errors import Error
from mlower.exporter import refusals, staged
from mlower.exporter.arguments import Arguments, gather_arguments
from mlower.exporter.calling import is_dataclass
from mlower.handle import Handle


def members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def flatten_like(example: Any, value: Any, name: str) -> dict[str, Any]:
    """The description's inputs in one argument, which must have the structure of its example."""
    if torch.is_tensor(example):
        return {name: value}
    wanted, given = members(example), members(value)
    if wanted is None:
        if (value == example) is not True:
            raise Error(f"`{name}` is fixed as {example!r}; compile again for another value")
        return {}
    if given is None or given.keys() != wanted.keys():
        raise Error(f"`{name}` must be a {type(example).__name__} with the items {list(wanted)}")
    parts = [flatten_like(wanted[key], given[key], f"{name}_{key}") for key in wanted]
    return {key: tensor for part in parts for key, tensor in part.items()}


class FollowedOptimizer:
    """The settings in an optimizer's `param_groups`, as the compiled model last had them."""

    def __init__(self, optimizer: torch.optim.Optimizer, first_number: int) -> None:
        self.optimizer = optimizer
        self.fixed_keys = [key for key in optimizer.defaults if key != "lr"]
        self.fixed = self.read_fixed()
        # The description has only the groups with something to train.
        groups = optimizer.param_groups
        trained = [i for i, g in enumerate(groups) if any(p.requires_grad for p in g["params"])]
        self.numbers = {index: first_number + i for i, index in enumerate(trained)}
        self.rates: dict[int, float] = {index: float(groups[index]["lr"]) for index in trained}

    def read_fixed(self) -> list[list[Any]]:
        return [[*map(group.get, self.fixed_keys)] for group in self.optimizer.param_groups]

    def send_changes(self, handle: Handle) -> None:
        if (present := self.read_fixed()) != self.fixed:
            raise Error(
                f"{self.name_change(present)} of the {type(self.optimizer).__name__} has changed "
                "since `compile`, and only learning rates may; compile again"
            )
        for index, number in self.numbers.items():
            rate = float(self.optimizer.param_groups[index]["lr"])
            if rate != self.rates.get(index):
                handle.set_lr(number, rate)
                self.rates[index] = rate
        # Without this, a scheduler warns that it is stepped before its optimizer.
        self.optimizer._opt_called = True

    def name_change(self, present: Sequence[Sequence[Any]]) -> str:
        for old, new in zip(self.fixed, present, strict=False):
            for key, before, after in zip(self.fixed_keys, old, new, strict=True):
                if before != after:
                    return f"`{key}`"
        return "the number of groups"


class CompiledHandle(Handle):
    """Takes inputs as the model's forward did, and learning rates from its optimizers."""

    _gives_tensors = True

    def __init__(
        self, manifest: Mapping[str, Any], arguments: Arguments, threads: int, seed: int
    ) -> None:
        super().__init__(manifest, threads, seed)
        inputs, targets = arguments.convention.examples, sorted(arguments.target_examples.items())
        structures = {"infer": inputs, "train_step": inputs | dict(targets)}
        self._structures = {
            function: examples
            for function, examples in structures.items()
            if not all(map(torch.is_tensor, examples.values()))
        }
        self._has_schedule = bool(arguments.schedulers)
        self._optimizers: list[FollowedOptimizer] = []
        for optimizer in arguments.optimizers:
            count = sum(len(each.numbers) for each in self._optimizers)
            self._optimizers.append(FollowedOptimizer(optimizer, count))

    def load_checkpoint(self, path: FilePath) -> None:
        with self._library.lock:
            super().load_checkpoint(path)
            for optimizer in () if self._has_schedule else self._optimizers:
                optimizer.rates.clear()  # those of `param_groups` replace the checkpoint's

    def _run(self, entry: Entry, args: tuple[Any, ...], inputs: dict[str, Any]) -> dict[str, Any]:
        if examples := self._structures.get(entry.function):
            given, args, inputs = bind(list(examples), args, inputs), (), {}
            for name, value in given.items():
                is_known = name in examples
                inputs |= flatten_like(examples[name], value, name) if is_known else {name: value}
        if entry.function != "train_step":
            return entry(args, inputs)
        with self._library.lock:
            for optimizer in self._optimizers:
                optimizer.send_changes(self)
            return entry(args, inputs)


def compile(
    model: nn.Module,
    inputs: Any,
    *args: Any,
    weights: FilePath | None = None,
    threads: int = 0,
    seed: int = 0,
    **keywords: Any,
) -> Handle:
    """
    Exports the model and loads the result, leaving no file.

    It takes the arguments of `export` but for the path, and the keywords of `load`. The handle has
    weights of its own. Each `train_step` reads the learning rates from the optimizers'
    `param_groups`, so a scheduler in the caller's loop works.
    """
    known = inspect.signature(gather_arguments).parameters
    given = {"schedulers": []} | {k: v for k, v in keywords.items() if k in known and v is not None}
    options = {k: v for k, v in keywords.items() if k not in known}
    with refusals():
        arguments = gather_arguments(model, inputs, *args, **given)
        with staged(arguments) as path:
            build = build_library(path, options)
            if build.warnings:
                warnings.warn(build.warnings, stacklevel=2)
            handle = CompiledHandle(build.manifest, arguments, threads, seed)
            handle.load_weights(path.with_suffix(".safetensors") if weights is None else weights)
    return handle
