"""`compile`: `export` and `load` in one, with a handle that follows the user's optimizers."""

import difflib
import inspect
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from mlower.compiler import FilePath, build_library
from mlower.entry import Entry, bind
from mlower.errors import Error
from mlower.exporter import export, refusals, staged
from mlower.exporter.arguments import Arguments, gather_arguments
from mlower.exporter.calling import item_name, members
from mlower.exporter.files import Exported, check_description
from mlower.exporter.literals import BATCH
from mlower.fixed_values import FixedModes, FixedValues
from mlower.handle import Handle
from mlower.library import Library

COMPILE_AGAIN = "load the handle's `state_dict()` into the model, and compile again"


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
    parts = [flatten_like(wanted[key], given[key], item_name(name, key)) for key in wanted]
    return {key: tensor for part in parts for key, tensor in part.items()}


class FollowedGroup:
    """One of an optimizer's `param_groups`, with its settings as the compiled model has them."""

    def __init__(self, optimizer: torch.optim.Optimizer, index: int, number: int) -> None:
        self.optimizer, self.index, self.number = optimizer, index, number
        self.keys = [key for key in optimizer.defaults if key not in ("lr", "betas")]
        self.compiled = self.sent = self.read()

    def read(self) -> dict[str, Any]:
        """By way of the optimizer, whose `load_state_dict` replaces its groups."""
        group = self.optimizer.param_groups[self.index]
        settings = {key: group.get(key) for key in self.keys}
        settings["lr"] = float(group["lr"])
        if "betas" in group:
            settings["momentum"], settings["betas"] = map(float, group["betas"])
        return settings

    def forget_sent(self) -> None:
        """A checkpoint has brought its own, which those of `param_groups` must replace."""
        has_momentum = self.compiled.get("momentum") and not self.compiled.get("dampening")
        self.sent = self.sent | dict.fromkeys(["lr", "momentum"] if has_momentum else ["lr"])

    def send_changes(self, library: Library) -> None:
        present = self.read()
        for key in () if present == self.sent else present:
            if present[key] == self.sent[key]:
                continue
            if key not in ("lr", "momentum"):
                raise Error(
                    f"`{key}` of the {type(self.optimizer).__name__} has changed since `compile`, "
                    "and only learning rates and momenta may; compile again"
                )
            library.call(f"set_{key}", self.number, float(present[key]))
            self.sent = self.sent | {key: present[key]}


class CompiledHandle(Handle):
    """Takes inputs as the model's forward did, and learning rates from its optimizers."""

    _gives_tensors = True

    def __init__(
        self, manifest: Mapping[str, Any], arguments: Arguments, threads: int, seed: int
    ) -> None:
        super().__init__(manifest, threads, seed)
        inputs, targets = arguments.convention.examples, sorted(arguments.target_examples.items())
        structures = {"infer": inputs, "train_step": inputs | dict(targets)}
        structures |= {f"run_{k}": entry.examples for k, entry in arguments.entries.items()}
        self._structures = {
            function: examples
            for function, examples in structures.items()
            if not all(map(torch.is_tensor, examples.values()))
        }
        self._has_schedule = bool(arguments.schedulers)
        self._optimizers = [(each, len(each.param_groups)) for each in arguments.optimizers]
        # A `train_step` may set `requires_grad` itself.
        self._parameters = {} if arguments.train_step else dict(arguments.model.named_parameters())
        self._were_trainable = self._trainable()
        model, entries = arguments.model, [each.function for each in arguments.entries.values()]
        self._inference_values: FixedValues | None = FixedValues([model, *entries])
        self._training_values = FixedValues([model, arguments.loss, arguments.train_step])
        self._modes = FixedModes(model)
        # The description has only the groups with something to train.
        trained = [
            (optimizer, index)
            for optimizer in arguments.optimizers
            for index, group in enumerate(optimizer.param_groups)
            if any(parameter.requires_grad for parameter in group["params"])
        ]
        self._groups = [FollowedGroup(*each, number) for number, each in enumerate(trained)]

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters.values()]

    def _check_unchanged(self) -> None:
        if (trainable := self._trainable()) != self._were_trainable:
            states = zip(self._parameters, self._were_trainable, trainable, strict=True)
            name = next(name for name, before, now in states if before != now)
            raise Error(f"`requires_grad` of `{name}` has changed since `compile`; {COMPILE_AGAIN}")
        if change := self._modes.change():
            raise Error(f"{change}; {COMPILE_AGAIN}")
        if change := self._training_values.change():
            cure = "pass what varies as a tensor among the inputs or `targets`"
            raise Error(f"{change}; {cure}, or {COMPILE_AGAIN}")

    def _warn_of_change(self) -> None:
        """It is no error, as a program may keep a handle for each of several settings."""
        if self._inference_values and (change := self._inference_values.change()):
            self._inference_values = None
            warnings.warn(f"{change}; compile again for that value", stacklevel=4)

    def load_checkpoint(self, path: FilePath) -> None:
        with self._library.lock:
            super().load_checkpoint(path)
            for group in () if self._has_schedule else self._groups:
                group.forget_sent()

    def _run(self, entry: Entry, args: tuple[Any, ...], inputs: dict[str, Any]) -> dict[str, Any]:
        if examples := self._structures.get(entry.function):
            given, args, inputs = bind(list(examples), args, inputs), (), {}
            for name, value in given.items():
                is_known = name in examples
                inputs |= flatten_like(examples[name], value, name) if is_known else {name: value}
        if entry.function != "train_step":
            self._warn_of_change()
            return entry(args, inputs)
        with self._library.lock:
            for optimizer, group_count in self._optimizers:
                if len(optimizer.param_groups) != group_count:
                    raise Error("an optimizer has other groups than at `compile`; compile again")
                # Without this, a scheduler warns that it is stepped before its optimizer.
                optimizer._opt_called = True
            self._check_unchanged()
            for group in self._groups:
                group.send_changes(self._library)
            return entry(args, inputs)


def check_batch_option(exported: Exported, options: Mapping[str, Any]) -> None:
    consts = options.get("set")
    is_fixed = BATCH not in exported.description.get("consts", {})
    if is_fixed and isinstance(consts, Mapping) and BATCH in consts:
        raise Error(
            "`set` cannot change the batch size, as the model or the loss needs its value in "
            "Python, or `dynamic_shapes` leaves it fixed; give examples of the size that you want"
        )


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
    signature = inspect.signature(export)
    options = {k: keywords.pop(k) for k in list(keywords) if k not in signature.parameters}
    for name in options:
        if meant := difflib.get_close_matches(name, signature.parameters, cutoff=0.85):
            raise Error(f"`compile` has no argument `{name}`; did you mean `{meant[0]}`?")
    bound = signature.bind(model, None, inputs, *args, **keywords)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    if given.schedulers is None:
        given.schedulers = []  # any that is attached is the caller's to step
    with refusals():
        arguments = gather_arguments(given)
        with staged(arguments) as (path, exported):
            check_batch_option(exported, options)
            try:
                build = build_library(path, options)
            except Error:
                # The compiler's own message would name a temporary file.
                check_description(path, exported, defers=False)
                raise
            if build.warnings:
                warnings.warn(build.warnings, stacklevel=2)
            handle = CompiledHandle(build.manifest, arguments, threads, seed)
            handle.load_weights(path.with_suffix(".safetensors") if weights is None else weights)
    return handle
