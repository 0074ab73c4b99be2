"""`torch.optim` objects as a description's `optimizers`."""

import glob
import inspect
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from mlower.errors import ExportError
from mlower.exporter.arguments import Arguments
from mlower.exporter.inspection import refuse_hooks
from mlower.exporter.modules import Json
from mlower.exporter.schedules import plain, scheduled_settings

TYPES = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")


def candidate_patterns(name: str) -> list[str]:
    """Widest first."""
    parts = [glob.escape(part) for part in name.split(".")]
    subtrees = [".".join([*parts[:count], "*"]) for count in range(len(parts))]
    endings = [".".join(["*", *parts[start:]]) for start in range(len(parts) - 1, 0, -1)]
    exact = ".".join(parts)
    return [*subtrees[:2], *endings, *subtrees[2:], re.sub(r"\.\d+\.", ".*.", exact), exact]


def choose_patterns(wanted: set[int], parameters: Mapping[str, torch.Tensor]) -> list[str]:
    """Few patterns that match the trainable parameters with these ids, and no others."""
    patterns: list[str] = []
    left = set(wanted)
    for name, tensor in parameters.items():
        if id(tensor) not in left:
            continue
        for pattern in candidate_patterns(name):
            matched = {id(v) for k, v in parameters.items() if fnmatchcase(k, pattern)}
            if matched <= wanted:
                patterns.append(pattern)
                left -= matched
                break
    return patterns


def check_optimizer(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        example = "`torch.optim.Adam(model.parameters())`"
        raise ExportError(f"`optimizers` is one such as {example}, or a list, and has a {kind}")
    if kind not in TYPES or type(optimizer) is not getattr(torch.optim, kind):
        raise ExportError(f"mlower has no optimizer `{kind}`; use one of {', '.join(TYPES)}")
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    refuse_hooks(hooks, f"`{kind}` has a step hook, which cannot be exported; remove it")
    # Adagrad makes its state at once, with a count of 0. SGD has no count.
    for state in optimizer.state.values():
        if any(value is not None for value in state.values()) and state.get("step", 1):
            raise ExportError(
                f"`{kind}` has taken steps, and its state cannot be carried over; export with a "
                "new optimizer, which starts from no state"
            )


def group_settings(optimizer: Any, group: Mapping[str, Any], scheduled: Json) -> Json:
    signature = inspect.signature(type(optimizer)).parameters
    defaults = {name: plain(each.default) for name, each in signature.items() if name != "params"}
    settings = {name: plain(group[name]) for name in defaults if name in group} | scheduled
    if "initial_accumulator_value" in settings:
        # Adagrad fills every sum with its constructor's value, whatever a group says.
        settings["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    return {
        name: value for name, value in settings.items() if value != defaults[name] or name == "lr"
    }


def write_optimizer(
    optimizer: Any, parameters: Mapping[str, torch.Tensor], scheduled: Mapping[int, Json]
) -> Json | None:
    """None if it has nothing to train. `parameters` are the model's trainable ones."""
    kind, groups = type(optimizer).__name__, []
    for group in optimizer.param_groups:
        wanted = {id(tensor) for tensor in group["params"] if tensor.requires_grad}
        if not wanted <= set(map(id, parameters.values())):
            reason = f"`{kind}` trains a tensor that is not a parameter of the model or the loss"
            raise ExportError(f"{reason}; register it in the model as an `nn.Parameter`")
        settings = group_settings(optimizer, group, scheduled.get(id(group), {}))
        if patterns := choose_patterns(wanted, parameters):
            groups.append(({} if patterns == ["*"] else {"params": patterns}) | settings)
    if not groups:
        return None
    common = {k: v for k, v in groups[0].items() if all(g.get(k, ...) == v for g in groups)}
    own = [{k: v for k, v in group.items() if k not in common} for group in groups]
    return {"type": kind} | common | ({"groups": own} if len(groups) > 1 else {})


def write_optimizers(arguments: Arguments, parameters: Mapping[str, torch.Tensor]) -> list[Json]:
    for optimizer in arguments.optimizers:
        check_optimizer(optimizer)
    scheduled = scheduled_settings(arguments)
    trainable = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
    written = [write_optimizer(each, trainable, scheduled) for each in arguments.optimizers]
    names = [{"name": name} if arguments.train_step else {} for name in arguments.optimizer_names]
    return [name | optimizer for name, optimizer in zip(names, written, strict=True) if optimizer]
