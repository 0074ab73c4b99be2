"""Marks the calls of `torch.utils.checkpoint.checkpoint`, which programs import under any name."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from mlower.exporter.marks import Moment
from mlower.exporter.watching import Watcher

# It runs around the function of a call that is not reentrant. Newer releases have the first name.
GENERATORS = (
    "_checkpoint_without_reentrant_generator_impl",
    "_checkpoint_without_reentrant_generator",
)


@contextlib.contextmanager
def marked(watcher: Watcher) -> Iterator[None]:
    if watcher.depth:
        yield
        return
    watcher.marks.add(Moment.CHECKPOINT)
    try:
        yield
    finally:
        watcher.marks.add(Moment.RETURN)


@contextlib.contextmanager
def marking_checkpoints(watcher: Watcher) -> Iterator[None]:
    name = next(name for name in GENERATORS if hasattr(checkpoint, name))
    signature = inspect.signature(getattr(checkpoint, name))

    def run_around(*args: Any, **kwargs: Any) -> Iterator[None]:
        """Without PyTorch's hooks, which in a nested call leave the tracer under `no_grad`."""
        given = signature.bind(*args, **kwargs).arguments
        context, _ = given.get("context_fn", checkpoint.noop_context_fn)()
        only_selects = isinstance(context, TorchDispatchMode)  # what is to be recomputed
        with marked(watcher), contextlib.nullcontext() if only_selects else context:
            yield

    def run_reentrant(function: Any, preserve_rng_state: bool, *arguments: Any) -> Any:
        """With no argument that needs a gradient, none flows."""
        needs_gradient = any(torch.is_tensor(each) and each.requires_grad for each in arguments)
        with torch.set_grad_enabled(torch.is_grad_enabled() and needs_gradient), marked(watcher):
            return function(*arguments)

    with (
        mock.patch.object(checkpoint, name, run_around),
        mock.patch.object(checkpoint.CheckpointFunction, "apply", run_reentrant),
    ):
        yield
