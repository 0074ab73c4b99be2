"""Compiles PyTorch models ahead of time, and calls compiled models with NumPy alone."""

import importlib
from typing import TYPE_CHECKING, Any

from mlower.compiler import VERSION
from mlower.errors import DeviceError, Error, ExportError
from mlower.handle import Handle, load

if TYPE_CHECKING:
    from mlower.compiled import compile
    from mlower.devices import check_devices
    from mlower.exporter import export

__all__ = [
    "DeviceError",
    "Error",
    "ExportError",
    "Handle",
    "check_devices",
    "compile",
    "export",
    "load",
]
__version__ = VERSION

# These need PyTorch, so each is imported from its module when it is first used.
_LAZY = {
    "check_devices": "mlower.devices",
    "compile": "mlower.compiled",
    "export": "mlower.exporter",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'mlower' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
