"""The arguments of `export`, in one form."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mlower.errors import ExportError, Line
from mlower.exporter.cache import Cache, add_cache
from mlower.exporter.calling import (
    Convention,
    Tensors,
    flatten,
    read_convention,
    unflatten,
    widened,
)
from mlower.exporter.literals import SYMBOLIC
from mlower.exporter.procedures import Entry, Function, bound_to, line_of, read_entries
from mlower.exporter.questions import Questions
from mlower.exporter.sizes import Sizes, read_sizes
from mlower.exporter.source import current_line
from mlower.exporter.tree import RESERVED, is_name

# A loss or a metric: an expression of the description, its statements, a function or a module.
Scorer = str | Sequence[str] | Callable[..., Any]
LOSS = "loss"


@dataclass
class Arguments:
    model: nn.Module
    convention: Convention
    target_examples: dict[str, Any]  # as they were given
    loss: Scorer | None
    metrics: dict[str, Scorer]
    optimizers: list[torch.optim.Optimizer]
    optimizer_names: list[str | None]  # for a written step; None if one has nothing to train
    schedulers: list[Any] | None  # None if the argument was left out
    total_steps: int | None
    clip_grad_norm: float | None
    train_step: Function | None  # with the model bound to it
    entries: dict[str, Entry]
    sizes: Sizes
    verify: bool
    line: Line | None  # of the user's call
    cache: Cache | None = None
    questions: Questions = field(default_factory=Questions)
    fixes_batch: bool = False  # the first axis stays a number, even if the trace would let it vary

    @property
    def inputs(self) -> Tensors:
        return self.convention.inputs

    @property
    def targets(self) -> Tensors:
        return widened(flatten(self.target_examples))

    @property
    def roots(self) -> list[Any]:
        """The user's objects, which an export leaves as they were."""
        return [*self.code, *self.optimizers, *(self.schedulers or ())]

    @property
    def code(self) -> list[Any]:
        """All that is traced."""
        functions = [entry.function for entry in self.entries.values()]
        kept = [vars(self.cache), vars(self.cache.reference)] if self.cache else []
        return [self.model, *self.scorers.values(), *functions, self.train_step, *kept]

    @property
    def needs_gradients(self) -> bool:
        return self.loss is not None or self.train_step is not None

    @property
    def scorers(self) -> dict[str, Scorer]:
        """The loss, as `loss`, and then the metrics."""
        return ({} if self.loss is None else {LOSS: self.loss}) | self.metrics

    def score(
        self,
        scorer: Callable[..., Any],
        model: nn.Module,
        tensors: Mapping[str, torch.Tensor],
        outputs: Tensors,
    ) -> Any:
        """Calls a loss or a metric that is not text. `tensors` are the inputs and the targets."""
        targets = unflatten(self.target_examples, tensors)
        if isinstance(scorer, nn.Module) and type(scorer).__module__.startswith("torch.nn."):
            if (len(outputs), len(targets)) != (1, 1):
                raise ExportError(
                    f"`{type(scorer).__name__}` needs one output and one target, and there are "
                    f"{len(outputs)} and {len(targets)}; give a function that takes them by name"
                )
            return scorer(*outputs.values(), *targets.values())
        known = {"model": model, **tensors, **unflatten(self.convention.examples, tensors)}
        return call_by_name(scorer, known | targets | outputs)

    def take_step(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Calls `train_step` on the inputs and the targets, and gives its scalars, the loss first."""
        assert self.train_step
        known = unflatten(self.convention.examples | self.target_examples, tensors)
        result = call_by_name(self.train_step, known)
        scalars = dict(result) if isinstance(result, Mapping) else {LOSS: result}
        for name, value in scalars.items():
            if isinstance(value, (int, float, *SYMBOLIC)):
                scalars[name] = torch.scalar_tensor(value, dtype=torch.float64)
        if not torch.is_tensor(scalars.get(LOSS)) or not all(type(k) is str for k in scalars):
            raise ExportError(
                "`train_step` must return the loss as a tensor, or a dictionary of scalars with "
                '`"loss"` among them',
                line_of(self.train_step),
            )
        return {LOSS: scalars[LOSS]} | scalars


def call_by_name(function: Callable[..., Any], known: Mapping[str, Any]) -> Any:
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    positional = []
    keywords: dict[str, Any] = {}
    for name, each in signature.parameters.items():
        if each.kind == each.VAR_KEYWORD:
            keywords |= {k: v for k, v in known.items() if k not in signature.parameters}
        elif name in known and each.kind == each.POSITIONAL_ONLY:
            positional.append(known[name])
        elif name in known:
            keywords[name] = known[name]
        elif each.default is each.empty and each.kind != each.VAR_POSITIONAL:
            raise ExportError(
                f"a function takes `{name}`, which is no input, output or target; name "
                f"its arguments after these: {', '.join(known)}"
            )
    return function(*positional, **keywords)


def as_list(given: Any) -> list[Any]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if is_several else [given]


def clipping_limit(given: Any) -> float | None:
    if given is not None and not (isinstance(given, numbers.Real) and float(given) > 0):
        raise ExportError(f"`clip_grad_norm` must be a number above 0, or None, not {given!r}")
    return None if given is None or math.isinf(given) else float(given)


def name_optimizers(optimizers: Sequence[Any]) -> list[str | None]:
    names: list[str | None] = []
    for index, optimizer in enumerate(optimizers):
        groups = getattr(optimizer, "param_groups", ())
        trains = any(each.requires_grad for group in groups for each in group["params"])
        names.append((f"optimizer_{index}" if optimizers[1:] else "optimizer") if trains else None)
    return names


def keep_cache(arguments: Arguments, length: int) -> None:
    if arguments.scorers or arguments.train_step or arguments.optimizers:
        raise ExportError("`cache` is for inference; export the model for training without it")
    convention, entries = add_cache(arguments.model, length, arguments.convention, arguments.sizes)
    if taken := sorted(entries.keys() & arguments.entries):
        raise ExportError(f"`cache` brings an entry `{taken[0]}`; give yours another name")
    arguments.convention, arguments.cache = convention, convention.cache
    arguments.entries |= entries


def gather_arguments(
    model: nn.Module,
    inputs: Any,
    outputs: Sequence[str] | None = None,
    targets: Mapping[str, Any] | None = None,
    loss: Scorer | None = None,
    metrics: Mapping[str, Scorer] | None = None,
    optimizers: Any = (),
    *,
    schedulers: Any = None,
    total_steps: int | None = None,
    clip_grad_norm: float | None = None,
    train_step: Function | None = None,
    entries: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    cache: int | None = None,
    verify: bool = True,
) -> Arguments:
    """Takes what `export` does, but for the path."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"the model is {type(model).__name__}, not a `torch.nn.Module`")
    if not isinstance(targets, Mapping | None):
        raise ExportError('`targets` is a dictionary of examples, such as `{"label": label}`')
    convention, targets = read_convention(model, inputs, outputs), dict(targets or {})
    own_entries = read_entries(model, entries)
    examples = [convention.examples | targets, *(each.examples for each in own_entries.values())]
    arguments = Arguments(
        model=model,
        convention=convention,
        target_examples=targets,
        loss=loss,
        metrics=dict(metrics or {}),
        optimizers=(optimizers := as_list(optimizers)),
        optimizer_names=name_optimizers(optimizers),
        schedulers=None if schedulers is None else as_list(schedulers),
        total_steps=total_steps,
        clip_grad_norm=clipping_limit(clip_grad_norm),
        train_step=None if train_step is None else bound_to(model, train_step, "`train_step`"),
        entries=own_entries,
        sizes=read_sizes(dynamic_shapes, examples),
        verify=verify,
        line=current_line(),
    )
    if cache is not None:
        keep_cache(arguments, cache)
    arguments.fixes_batch = bool(arguments.sizes or arguments.cache)
    if train_step is not None and arguments.clip_grad_norm:
        raise ExportError("`clip_grad_norm` cannot go with `train_step`; clip in the step")
    of_entries = [name for entry in arguments.entries.values() for name in entry.inputs]
    for name in [*arguments.inputs, *arguments.targets, *of_entries]:
        if not is_name(name) or name in RESERVED or name != name.strip("_"):
            raise ExportError(f"`{name}` cannot be the name of an input or a target")
    if LOSS in arguments.metrics:
        raise ExportError("a metric cannot be called `loss`; give it another name")
    for name, scorer in arguments.scorers.items():
        if not callable(scorer) and not all(isinstance(text, str) for text in as_list(scorer)):
            kind = type(scorer).__name__
            raise ExportError(f"`{name}` is {kind}; give a function, a module or an expression")
    return arguments
