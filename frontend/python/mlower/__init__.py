"""Writes a PyTorch model as a description for the mlower compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from mlower.errors import Error, ExportError

if TYPE_CHECKING:
    from mlower.exporter import export

__all__ = ["Error", "ExportError", "export"]

# These need PyTorch, so each is imported from its module when it is first used.
_LAZY = {"export": "mlower.exporter"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'mlower' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
