"""Finds the line of the user's Python that something happened at."""

import contextlib
import dis
import inspect
import io
import logging
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from mlower.errors import Line

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
NUMPY_FOLDER = os.path.dirname(np.__file__) + os.sep
STANDARD_FOLDER = os.path.dirname(contextlib.__file__)
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_in_pytorch(line: Line) -> bool:
    return line.file.startswith(TORCH_FOLDER)


def is_installed(file: str) -> bool:
    """Whether it is a library's, which may know of the tracer."""
    return f"{os.sep}site-packages{os.sep}" in file


def lines_of(frames: Iterable[tuple[FrameType, int]]) -> Iterator[Line]:
    """Of those frames that run a model's code or a layer's forward, and not machinery."""
    for frame, number in frames:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_layer = function == "forward" and file.startswith(TORCH_FOLDER + "nn")
        is_library = file.startswith((TORCH_FOLDER, OWN_FOLDER, NUMPY_FOLDER, "<frozen", "<eval_"))
        is_library |= (file, function) == ("<string>", "<lambda>")  # a wrapper of the tracer's
        if is_layer or not (is_library or os.path.dirname(file) == STANDARD_FOLDER):
            yield Line(file, number)


def user_line(lines: Iterable[Line | None]) -> Line | None:
    """The first that is outside PyTorch."""
    return next((line for line in lines if line and not is_in_pytorch(line)), None)


def current_lines() -> Iterator[Line]:
    return lines_of(traceback.walk_stack(inspect.currentframe()))


def current_line() -> Line | None:
    return user_line(current_lines())


def raising_line(error: BaseException) -> Line | None:
    return user_line(lines_of(reversed(list(traceback.walk_tb(error.__traceback__)))))


def raising_code(error: BaseException) -> CodeType | None:
    """The code that `raising_line` is in."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return next((each[0].f_code for each in frames if user_line(lines_of([each]))), None)


def definition_line(function: Any) -> Line | None:
    """Where a function, or a module's forward, is defined."""
    function = inspect.unwrap(getattr(function, "forward", function))
    code = getattr(getattr(function, "func", function), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code else None


def mentioning_line(name: str, functions: Iterable[FunctionType]) -> Line | None:
    """Where one of these functions assigns this name, or else where one reads it."""
    found = []
    for code in (function.__code__ for function in functions):
        if name in code.co_names + code.co_freevars:
            numbers = {at: n for start, end, n in code.co_lines() for at in range(start, end)}
            found += [
                (not each.opname.startswith("STORE"), Line(code.co_filename, number))
                for each in dis.get_instructions(code)
                if each.argval == name and (number := numbers[each.offset])
            ]
    return user_line(line for _, line in sorted(found, key=lambda item: item[0]))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps PyTorch's warnings, logs and partial graphs from the user's terminal."""
    level = logging.root.manager.disable
    with (
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        logging.disable()
        try:
            yield
        finally:
            logging.disable(level)
