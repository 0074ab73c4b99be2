"""Places in the user's Python source: which frames are the user's, and what stands there."""

import ast
import functools
import inspect
import itertools
import linecache
import os
import sysconfig
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARY_STARTS = (OWN_FOLDER, sysconfig.get_path("stdlib") + os.sep, "<frozen", "<eval_with_key")
DATACLASS_CONSTRUCTOR = ("<string>", "__init__")
PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Site(NamedTuple):
    """An expression or statement. Columns count bytes from 0; Python 3.10 gives none."""

    file: str
    line: int
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None

    @property
    def node(self) -> ast.AST | None:
        """The syntax here. In a chain of methods, Python starts the site at the last name."""
        ending = [
            (site_of_node(self.file, node) != self, isinstance(node, ast.stmt), node)
            for node in ast.walk(syntax_of(self.file))
            if isinstance(node, ast.expr | ast.stmt)
            and (node.end_lineno, node.end_col_offset) == (self.end_line, self.end_column)
        ]
        return min(ending, key=lambda found: found[:2])[2] if ending else None

    @property
    def statement(self) -> ast.stmt | None:
        """The innermost statement that holds this line."""
        around = [
            node
            for node in ast.walk(syntax_of(self.file))
            if isinstance(node, ast.stmt) and node.lineno <= self.line <= (node.end_lineno or 0)
        ]
        return around[-1] if around else None

    def spell(self, node: ast.AST) -> str:
        """A node of this site's file, as it is written."""
        return ast.get_source_segment("".join(linecache.getlines(self.file)), node) or ""


THREAD_STARTS: "weakref.WeakKeyDictionary[Any, Site | None]" = weakref.WeakKeyDictionary()


def site_of_node(file: str, node: ast.expr | ast.stmt) -> Site:
    return Site(file, node.lineno, node.end_lineno, node.col_offset, node.end_col_offset)


def syntax_of(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # a notebook's cell, or a file that was edited after it began to run
        return ast.Module([], [])


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith(LIBRARY_STARTS) and PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))


def frames() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def user_frames() -> Iterator[FrameType]:
    for frame in frames():
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if is_users(file) and (file, function) != DATACLASS_CONSTRUCTOR:
            yield frame


def site_of(frame: FrameType) -> Site:
    return _site_at(frame.f_code.co_filename, frame.f_code, frame.f_lasti, frame.f_lineno)


@functools.lru_cache(4096)
def _site_at(file: str, code: CodeType, offset: int, line: int) -> Site:
    if not hasattr(code, "co_positions"):  # Python 3.10
        return Site(file, line)
    _, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return Site(file, line, end_line, column, end_column)


def here() -> Site | None:
    """Where the user's innermost frame stands. A library's thread has only where it was started."""
    return next(map(site_of, user_frames()), None) or THREAD_STARTS.get(threading.current_thread())


def is_called_by_user() -> bool:
    """Whether the user's code has made the running call itself, with no library in between."""
    files = (frame.f_code.co_filename for frame in frames())
    return is_users(next(file for file in files if not file.startswith(OWN_FOLDER)))


def receiver_of(frame: FrameType) -> Any:
    """The `self` of a method's frame."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
