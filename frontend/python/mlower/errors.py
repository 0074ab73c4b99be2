"""The package's exceptions. This module needs no PyTorch."""

import linecache
from typing import NamedTuple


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
