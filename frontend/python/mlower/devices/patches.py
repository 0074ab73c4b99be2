"""Replaces attributes of PyTorch for the length of a check."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class Patches(contextlib.ExitStack):
    def set(self, owner: Any, **values: Any) -> None:
        """An attribute may be inherited, or absent as in a build of PyTorch without CUDA."""
        for name, value in values.items():
            if name in vars(owner):
                self.callback(setattr, owner, name, vars(owner)[name])
            else:
                self.callback(delattr, owner, name)
            setattr(owner, name, value)

    def wrap(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """A decorator for a replacement, which gets the original as its first argument."""

        def install(replacement: Callable[..., Any]) -> None:
            original = getattr(owner, name)

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            self.set(owner, **{name: wrapper})

        return install
