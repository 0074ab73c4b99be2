"""The package's exceptions. This module needs no PyTorch."""

import linecache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mlower.devices.diagnostics import Diagnostic


class Line(NamedTuple):
    """A place in Python source."""

    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


class Error(Exception):
    """Any failure of mlower, with the compiler's or the runtime's message."""


class ExportError(Error):
    """The model cannot be written as a description. Nothing has been written."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line

    def __str__(self) -> str:
        if not self.line:
            return self.reason
        file = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in self.line.file)
        return f"{file}:{self.line.number}: {self.reason}\n    {self.line.text}".rstrip()


class DeviceError(Error):
    """The code under `check_devices` would have stopped on a GPU."""

    def __init__(self, diagnostics: "list[Diagnostic]") -> None:
        super().__init__(diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))
