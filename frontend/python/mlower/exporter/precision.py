"""Autocast and `GradScaler`, which an export turns off: its precision is chosen when it is built."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

AUTOCAST_WARNING = (
    "autocast is left out, so the export computes in float32; for 16 bits, build it with "
    "`--precision bf16` for a GPU, or `--cpu-precision bf16`"
)


@contextlib.contextmanager
def full_precision() -> Iterator[list[str]]:
    """Gives a list, which gets a warning if the program turns autocast on."""
    warnings: list[str] = []

    def enter(region: Any) -> Any:
        if region._enabled:
            warnings[:] = [AUTOCAST_WARNING]
        return region

    with (
        torch.autocast("cpu", enabled=False),  # one that is around the export
        mock.patch.object(torch.autocast, "__enter__", enter),
        mock.patch.object(torch.autocast, "__exit__", lambda *_: False),
        mock.patch.object(torch.amp.GradScaler, "_enabled", Disabled(), create=True),
    ):
        yield warnings


class Disabled:
    """Hides an object's own `_enabled`, which stays in its `__dict__`."""

    def __get__(self, instance: object, owner: type | None = None) -> bool:
        return False

    def __set__(self, instance: object, value: bool) -> None:
        vars(instance)["_enabled"] = value
