"""The arguments of `export`, in one form."""

import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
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
from mlower.exporter.literals import BATCH, number_type
from mlower.exporter.mode_outputs import ModeOutputs
from mlower.exporter.procedures import Entry, Function, bound_to, line_of, read_entries
from mlower.exporter.questions import Questions
from mlower.exporter.sizes import Sizes, read_sizes
from mlower.exporter.source import current_line
from mlower.exporter.statements import LOOP_VARIABLE
from mlower.exporter.tree import RESERVED, is_name

# A loss or a metric: an expression of the description, its statements, a function or a module.
Scorer = str | Sequence[str] | Callable[..., Any]
LOSS = "loss"
# Keras and scikit-learn take the target first, and the two must not be swapped in silence.
TARGET_WORDS = re.compile("true|truth|target|label|actual|gold|^gt|^y$")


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
    # None once the modes have proved to differ. Forward is then traced for evaluation alone.
    mode_outputs: ModeOutputs | None = field(default_factory=ModeOutputs)
    step_loss: Scorer | None = None  # that of a `LossStep`
    lent: Sequence[str] = ()  # the model's attributes that are the loss's

    @property
    def inputs(self) -> Tensors:
        return self.convention.inputs

    @property
    def targets(self) -> Tensors:
        return widened(flatten(self.target_examples))

    @property
    def port_names(self) -> list[str]:
        of_entries = [name for entry in self.entries.values() for name in entry.inputs]
        return [*self.inputs, *self.targets, *of_entries]

    @property
    def roots(self) -> list[Any]:
        """The user's objects, which an export leaves as they were."""
        return [*self.code, *self.optimizers, *(self.schedulers or ())]

    @property
    def code(self) -> list[Any]:
        """All that is traced."""
        functions = [entry.function for entry in self.entries.values()]
        kept = [vars(self.cache), vars(self.cache.reference)] if self.cache else []
        return [
            self.model,
            *self.scorers.values(),
            *functions,
            self.train_step,
            *kept,
            self.step_loss,
        ]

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
        known = {"model": model, **tensors, **unflatten(self.convention.examples, tensors)}
        known |= targets | outputs
        is_pair = (len(outputs), len(targets)) == (1, 1)
        if name := name_in_pytorch(scorer):
            if not is_pair:
                raise ExportError(
                    f"`{name}` needs one output and one target, and there are "
                    f"{len(outputs)} and {len(targets)}; give a function that takes them by name"
                )
        elif not (is_pair and takes_pair(scorer, known, *outputs, *targets)):
            return call_by_name(scorer, known)
        return scorer(*outputs.values(), *targets.values())

    def take_step(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Calls `train_step` on the inputs and the targets, and gives its scalars, the loss first."""
        assert self.train_step
        known = unflatten(self.convention.examples | self.target_examples, tensors)
        result = call_by_name(self.train_step, known)
        scalars = dict(result) if isinstance(result, Mapping) else {LOSS: result}
        for name, value in scalars.items():
            if number_type(value):
                scalars[name] = torch.scalar_tensor(value, dtype=torch.float64)
        if not torch.is_tensor(scalars.get(LOSS)) or not all(type(k) is str for k in scalars):
            raise ExportError(
                "`train_step` must return the loss as a tensor, or a dictionary of scalars with "
                '`"loss"` among them',
                line_of(self.train_step),
            )
        return {LOSS: scalars[LOSS]} | scalars


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function)


def name_in_pytorch(scorer: Any) -> str | None:
    """If it is a module of `torch.nn` or one of its functions, with or without further arguments."""
    owner = type(scorer) if isinstance(scorer, nn.Module) else getattr(scorer, "func", scorer)
    is_pytorchs = str(getattr(owner, "__module__", "")).startswith(("torch.nn.", "torch._C."))
    return owner.__name__ if is_pytorchs else None


def takes_pair(scorer: Any, known: Mapping[str, Any], output: str, target: str) -> bool:
    """Whether it has names of its own for an output and then a target, as `(pred, y)` has."""
    parameters = signature_of(scorer).parameters.values()
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    if len(required) != 2 or set(required) <= known.keys():
        return False
    first, second = required
    is_output = not (first in ("model", output, target) or TARGET_WORDS.search(first))
    return is_output and (second == target or second not in known)


def call_by_name(function: Callable[..., Any], known: Mapping[str, Any]) -> Any:
    signature = signature_of(function)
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
                f"its arguments after these: {', '.join(known)}",
                line_of(function),
            )
    return function(*positional, **keywords)


def as_list(given: Any) -> list[Any]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if is_several else [] if given is None else [given]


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


def check_types(given: SimpleNamespace) -> None:
    if not isinstance(given.model, nn.Module):
        raise ExportError(f"the model is {type(given.model).__name__}, not a `torch.nn.Module`")
    if not isinstance(given.targets, Mapping | None):
        raise ExportError('`targets` is a dictionary of examples, such as `{"label": label}`')
    if not isinstance(given.metrics, Mapping | None):
        raise ExportError('`metrics` is a dictionary, such as `{"accuracy": accuracy}`')
    if not all(isinstance(name, str) for name in as_list(given.outputs)):
        raise ExportError('`outputs` is a list of names, such as `["logits"]`')
    for name, scorer in {LOSS: given.loss, **(given.metrics or {})}.items():
        if isinstance(scorer, type):
            raise ExportError(f"`{name}` is a class; give an instance, as `{scorer.__name__}()`")
        if not callable(scorer) and not all(isinstance(text, str) for text in as_list(scorer)):
            kind = type(scorer).__name__
            raise ExportError(f"`{name}` is {kind}; give a function, a module or an expression")


def check_names(arguments: Arguments) -> None:
    for name in arguments.port_names:
        if (
            not is_name(name)
            or name in {*RESERVED, LOOP_VARIABLE} - {BATCH}
            or name.startswith("_")
        ):
            raise ExportError(f"`{name}` cannot be the name of an input or a target; rename it")
    if LOSS in arguments.metrics:
        raise ExportError("a metric cannot be called `loss`; give it another name")


def gather_arguments(given: SimpleNamespace) -> Arguments:
    """`given` has the arguments of `export`, with its defaults."""
    model, targets, train_step = given.model, given.targets, given.train_step
    check_types(given)
    convention, targets = read_convention(model, given.inputs, given.outputs), dict(targets or {})
    own_entries = read_entries(model, given.entries)
    examples = [convention.examples | targets, *(each.examples for each in own_entries.values())]
    arguments = Arguments(
        model=model,
        convention=convention,
        target_examples=targets,
        loss=given.loss,
        metrics=dict(given.metrics or {}),
        optimizers=(optimizers := as_list(given.optimizers)),
        optimizer_names=name_optimizers(optimizers),
        schedulers=None if given.schedulers is None else as_list(given.schedulers),
        total_steps=given.total_steps,
        clip_grad_norm=clipping_limit(given.clip_grad_norm),
        train_step=None if train_step is None else bound_to(model, train_step, "`train_step`"),
        entries=own_entries,
        sizes=read_sizes(given.dynamic_shapes, examples),
        verify=given.verify,
        line=current_line(),
    )
    if given.cache is not None:
        keep_cache(arguments, given.cache)
    # An input that is called `batch`, as graph networks have one, leaves no name for the const.
    arguments.fixes_batch = bool(
        arguments.sizes or arguments.cache or BATCH in arguments.port_names
    )
    if train_step is not None and arguments.clip_grad_norm:
        raise ExportError("`clip_grad_norm` cannot go with `train_step`; clip in the step")
    check_names(arguments)
    return arguments
