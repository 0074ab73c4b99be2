"""A diagnostic, and its text in the compiler's form."""

import linecache
import os
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from mlower.devices.sites import Site

# A longer line is shown as a window around the caret.
SHOWN_CHARACTERS, SHOWN_BEFORE_CARET = 140, 60


class Note(NamedTuple):
    message: str
    site: Site | None


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    code: str
    message: str
    site: Site | None
    notes: tuple[Note, ...]
    help: str

    def __str__(self) -> str:
        parts = [_located(self.site, f"{self.severity}[{self.code}]: {self.message}")]
        parts += [_located(note.site, f"note: {note.message}") for note in self.notes]
        return "\n".join([*parts, f"help: {self.help}"])


def _located(site: Site | None, text: str) -> str:
    if not site:
        return text
    line = linecache.getline(site.file, site.line).rstrip()
    start = len(line) - len(line.lstrip())
    if site.column is not None:
        start = _characters(line, site.column)
    end = len(line)
    if site.end_line == site.line and site.end_column is not None:
        end = _characters(line, site.end_column)
    file = site.file.removeprefix(os.getcwd() + os.sep)
    head = f"{_printable(file)}:{site.line}:{start + 1}: {text}"
    return f"{head}\n{_excerpt(site.line, _printable(line), start, end)}" if line else head


def _characters(line: str, byte_count: int) -> int:
    return len(line.encode()[:byte_count].decode(errors="ignore"))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _cells(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _excerpt(number: int, line: str, start: int, end: int) -> str:
    first = max(0, start - SHOWN_BEFORE_CARET) if len(line) > SHOWN_CHARACTERS else 0
    last = first + SHOWN_CHARACTERS
    before = ("..." if first else "") + line[first:start]
    shown = before + line[start:last] + ("..." if line[last:] else "")
    underline = " " * _cells(before) + "^".ljust(_cells(line[start : min(end, last)]), "~")
    gutter = f"{number:4}"
    return f"{gutter} | {shown}\n{' ' * len(gutter)} | {underline}"
