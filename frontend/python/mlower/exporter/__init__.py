"""`export`: gathers its arguments, describes the model, checks the files, and publishes them."""

import contextlib
import dataclasses
import os
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from mlower.errors import ExportError, Line
from mlower.exporter.arguments import Arguments, Scorer, gather_arguments
from mlower.exporter.description import describe
from mlower.exporter.files import Exported, write_files
from mlower.exporter.loss_parameters import with_loss_parameters
from mlower.exporter.loss_step import with_loss_step
from mlower.exporter.mode_outputs import ModesDiffer
from mlower.exporter.precision import full_precision
from mlower.exporter.publishing import check_destination, publish
from mlower.exporter.source import current_line
from mlower.exporter.verify import BatchMatters, check_against_pytorch


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """A refusal that has no line of its own gets that of the user's call."""
    try:
        yield
    except ExportError as error:
        raise ExportError(error.reason, error.line or current_line()) from None
    except (OSError, safetensors.SafetensorError) as error:
        raise ExportError(f"cannot write the export: {error}", current_line()) from None


def warn(messages: Sequence[str], line: Line | None) -> None:
    for message in messages:
        warnings.warn_explicit(message, UserWarning, *(line or Line("<unknown>", 0)))


def describe_modes(arguments: Arguments) -> tuple[Arguments, Exported]:
    """With the arguments that were described, which differ from these if the modes do."""
    try:
        return arguments, describe(arguments)
    except ModesDiffer as modes:
        arguments, messages = with_loss_step(arguments, modes)
    exported = describe(arguments)
    exported.warnings += messages
    return arguments, exported


def write_checked(given: Arguments, path: Path) -> Exported:
    with full_precision() as messages, with_loss_parameters(given) as arguments:
        arguments, exported = describe_modes(arguments)
        write_files(exported, path)
        if arguments.verify:
            check_against_pytorch(arguments, exported, path)
    exported.warnings += messages
    return exported


@contextlib.contextmanager
def staged(arguments: Arguments, parent: Path | None = None) -> Iterator[tuple[Path, Exported]]:
    """The checked description, beside its weights in a temporary folder under `parent`."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=".mlower-") as folder:
        path = Path(folder) / "model.json"
        try:
            exported = write_checked(arguments, path)
        except BatchMatters:
            exported = write_checked(dataclasses.replace(arguments, fixes_batch=True), path)
        yield path, exported
    warn(exported.warnings, arguments.line)


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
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
    train_step: Callable[..., Any] | None = None,
    entries: Mapping[str, tuple[Any, ...]] | None = None,
    dynamic_shapes: Any = None,
    cache: int | None = None,
    verify: bool = True,
) -> None:
    """
    Writes the description to `path`, and the weights beside it with the suffix `.safetensors`.

    `inputs` and `targets` are examples, for their shapes and types. `outputs` names what forward
    returns, or picks by key from a dictionary. The model is left as it was. If it cannot be
    described, this raises `ExportError` and writes nothing.
    """
    given = types.SimpleNamespace(**locals())
    with refusals():
        if not isinstance(path, str | os.PathLike):
            raise ExportError(f"the second argument is a path, not {type(path).__name__}")
        arguments = gather_arguments(given)
        check_destination(Path(path))
        with staged(arguments, Path(path).parent) as (description, _):
            messages = publish(description, Path(path))
    warn(messages, arguments.line)
