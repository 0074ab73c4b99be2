"""Places in the model's Python source, and the error that names one."""

import linecache
import os
from collections.abc import Iterable
from typing import NamedTuple

import torch

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(__file__) + os.sep


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


class ExportError(Exception):
    """The model cannot be written as a description. Nothing has been written."""

    def __init__(self, message: str, line: Line | None = None) -> None:
        if line:
            message = f"{line.file}:{line.number}: {message}\n    {line.text}"
        super().__init__(message)


def model_line(frames: Iterable[tuple[str, int, str]]) -> Line | None:
    """The first of these (file, line, function) that is a model's code, and not machinery."""
    for file, number, function in frames:
        is_layer = function == "forward" and file.startswith(TORCH_FOLDER + "nn")
        is_library = file.startswith((TORCH_FOLDER, OWN_FOLDER, "<frozen", "<eval_with_key"))
        if is_layer or not (is_library or os.path.basename(file) == "contextlib.py"):
            return Line(file, number)
    return None
