"""`torch.optim` objects as a description's `optimizers`."""

import glob
import inspect
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from mlower.errors import ExportError

TYPES = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta")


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


def plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def write_optimizer(
    optimizer: Any, parameters: Mapping[str, torch.Tensor]
) -> dict[str, Any] | None:
    """None if it has nothing to train. `parameters` are the model's trainable ones."""
    kind = type(optimizer).__name__
    if kind not in TYPES or type(optimizer) is not getattr(torch.optim, kind):
        raise ExportError(f"mlower has no optimizer `{kind}`; it has {', '.join(TYPES)}")
    signature = inspect.signature(type(optimizer)).parameters
    defaults = {name: plain(each.default) for name, each in signature.items() if name != "params"}

    groups = []
    for group in optimizer.param_groups:
        wanted = {id(tensor) for tensor in group["params"] if tensor.requires_grad}
        if not wanted <= set(map(id, parameters.values())):
            raise ExportError(f"`{kind}` trains a tensor that is not a parameter of the model")
        settings = {name: plain(group[name]) for name in defaults if name in group}
        settings = {k: v for k, v in settings.items() if v != defaults[k] or k == "lr"}
        if patterns := choose_patterns(wanted, parameters):
            groups.append(({} if patterns == ["*"] else {"params": patterns}) | settings)
    if not groups:
        return None
    common = {k: v for k, v in groups[0].items() if all(g.get(k, ...) == v for g in groups)}
    own = [{k: v for k, v in group.items() if k not in common} for group in groups]
    return {"type": kind} | common | ({"groups": own} if len(groups) > 1 else {})
