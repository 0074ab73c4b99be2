"""What the loss and the metrics need of forward, and what they have to return."""

import ast
import contextlib
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mlower.errors import ExportError
from mlower.exporter.arguments import LOSS, Arguments, as_list
from mlower.exporter.batches import example_size
from mlower.exporter.calling import is_flat
from mlower.exporter.literals import number_type
from mlower.exporter.snapshot import Snapshot
from mlower.exporter.source import definition_line, user_line
from mlower.exporter.tree import Place


def run_text(text: str | Sequence[str], names: dict[str, Any]) -> Any:
    """A loss or a metric in the description's language, a part of Python. `names` gets its own."""
    lines = [f"return {text.strip()}"] if isinstance(text, str) else text
    body = "\n".join(lines).replace("\n", "\n  ")
    scope: dict[str, Any] = {"torch": torch, "F": F, "nn": nn, "math": math}
    scope["device"] = torch.device("cpu")
    source = f"def run({', '.join(names)}):\n try:\n  {body}\n finally:\n  _names.update(locals())"
    exec(source, scope := scope | {"_names": names})
    return scope["run"](*names.values())


def text_nodes(text: str | Sequence[str]) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):  # The compiler explains those.
        return list(ast.walk(ast.parse(textwrap.dedent("\n".join(as_list(text))))))
    return []


def attribute_names(arguments: Arguments) -> set[str]:
    """All that those which are text may read from a module."""
    texts = [scorer for scorer in arguments.scorers.values() if not callable(scorer)]
    return {n.attr for text in texts for n in text_nodes(text) if isinstance(n, ast.Attribute)}


def find_notes(arguments: Arguments, root: Place, before: Snapshot) -> dict[tuple[Place, str], Any]:
    """The new tensors that forward has left in such attributes."""
    names, old = attribute_names(arguments), {id(slot.tensor) for slot in before.slots.values()}
    return {
        (place, name): value
        for place in root.walk()
        if isinstance(place.holder, nn.Module)
        for name, value in (vars(place.holder) | place.holder._buffers).items()
        if name in names and is_flat(value) and id(value) not in old
    }


def as_score(name: str, score: Any, scorer: Any) -> torch.Tensor:
    if number_type(score) and name != LOSS:
        return torch.scalar_tensor(score, dtype=torch.float64)
    found = type(score).__name__
    if torch.is_tensor(score):
        shape = [*map(example_size, score.shape)]
        if all(size == 1 for size in shape):
            return score
        found = f"shape {shape}"
    reason = f"`{name}` must return a tensor of one number, not {found}"
    raise ExportError(
        f"{reason}; reduce it, as with `.mean()`", user_line([definition_line(scorer)])
    )
