"""Finds the first module at which PyTorch and the export part, and its line of Python."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from mlower.errors import Error, Line
from mlower.exporter.calling import Tensors, leaves
from mlower.exporter.source import TORCH_FOLDER
from mlower.exporter.verify.compare import TOLERANCE, Difference, distance
from mlower.exporter.verify.compiled import TRAINING_KEYS, Compiled, Program, without
from mlower.exporter.verify.eager import Eager, member_at
from mlower.exporter.verify.episode import Call, Kind, recorded
from mlower.exporter.verify.sandbox import Variation


def eager_results(eager: Eager, paths: set[str], calls: Sequence[Call]) -> Tensors:
    """The first tensor of each module's last result, in the order in which they were returned."""
    results: Tensors = {}

    def keep(path: str, module: nn.Module, args: Any, result: Any) -> None:
        results.pop(path, None)
        if tensors := [each for each in leaves(result) if torch.is_tensor(each)]:
            results[path] = recorded(tensors[0])

    plain = Variation()
    with eager.lent(plain):
        for path in sorted(paths):
            if isinstance(module := member_at(eager.model, path), nn.Module):
                module.register_forward_hook(functools.partial(keep, path))
        for call in calls:
            results.clear()
            eager.infer(
                call, {k: plain.converted(v) for k, v in call.batch.items()}, calls[-1].trains
            )
    return results


def compiled_results(
    net: Compiled | Program, calls: Sequence[Call]
) -> dict[str, list[torch.Tensor]]:
    """All tensors of each module's last result, from a build that watches them."""
    description = without(net.description, *TRAINING_KEYS)
    mode = {"MLOWER_INFER_IN_TRAINING": "1"} if calls[-1].trains else {}
    with Compiled(description, net.weights, watch="*()*", **mode) as watching:
        watching.restart()
        outputs = [watching.infer(call) for call in calls][-1]
    results: dict[str, list[torch.Tensor]] = {}
    for name, value in outputs.items():
        path, is_result, _ = name.partition("()")
        if is_result:
            results.setdefault(path, []).append(recorded(value))
    return results


def parting_module(
    eager: Eager, net: Compiled | Program, calls: Sequence[Call], found: Difference
) -> str:
    """Its path; "" for the model's own forward."""
    if found.key.kind.is_of_weight:
        return found.key.name.rpartition(".")[0]
    calls = calls[: found.key.call + 1]
    if eager.arguments.train_step and any(call.trains for call in calls):
        return ""  # only inference can be watched
    threshold = max(TOLERANCE[Kind.OUTPUT], min(found.size, 1) / 100)
    with contextlib.suppress(Error):  # as for a model with no layer to watch
        watched = compiled_results(net, calls)
        for path, expected in eager_results(eager, set(watched), calls).items():
            # The description's module may return more or fewer tensors than Python's.
            alike = [each for each in watched[path] if each.shape == expected.shape]
            if alike and min(distance(each, expected) for each in alike) > threshold:
                return path
    return ""


def forward_line(model: nn.Module, path: str) -> Line | None:
    """Of the module at `path`, or of the nearest one around it that is not PyTorch's own."""
    parts = path.split(".") if path else []
    for count in range(len(parts), -1, -1):
        forward = getattr(member_at(model, ".".join(parts[:count])), "forward", None)
        code = getattr(inspect.unwrap(forward), "__code__", None) if forward else None
        if code and not code.co_filename.startswith(TORCH_FOLDER):
            return Line(code.co_filename, code.co_firstlineno)
    return None
