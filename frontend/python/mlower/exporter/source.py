"""Finds the line of the user's Python that something happened at."""

import contextlib
import inspect
import io
import logging
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

from mlower.errors import Line

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def line_of(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    """The first of these frames that runs a model's code, and not machinery."""
    for frame, number in frames:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_layer = function == "forward" and file.startswith(TORCH_FOLDER + "nn")
        is_library = file.startswith((TORCH_FOLDER, OWN_FOLDER, "<frozen", "<eval_with_key"))
        if is_layer or not (is_library or os.path.basename(file) == "contextlib.py"):
            return Line(file, number)
    return None


def current_line() -> Line | None:
    return line_of(traceback.walk_stack(inspect.currentframe()))


def raising_line(error: BaseException) -> Line | None:
    return line_of(reversed(list(traceback.walk_tb(error.__traceback__))))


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
