"""
The Python values that `compile` has fixed, such as `self.beta` or a global `epoch`. A training loop
may go on to change one, and expect the model to follow as it does in PyTorch.
"""

import dis
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from mlower.exporter.holders import Global, nested_code
from mlower.exporter.modes import held_in_evaluation, named_modules, set_mode
from mlower.exporter.snapshot import Holder, Link, Snapshot, preserved, spell_keys
from mlower.exporter.source import is_installed


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str | np.number)


def is_librarys(kind: type) -> bool:
    return is_installed(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def names_read(functions: Sequence[types.FunctionType]) -> set[str]:
    """As variables, attributes or keys; less those that the functions assign."""
    codes = [code for each in {f.__code__ for f in functions} for code in nested_code(each)]
    texts = {c for code in codes for c in code.co_consts if type(c) is str}
    read = texts.union(*(code.co_names + code.co_freevars for code in codes))
    instructions = (each for code in codes for each in dis.get_instructions(code))
    assigned = {i.argval for i in instructions if i.opname in ("STORE_ATTR", "STORE_GLOBAL")}
    return read - assigned - {"training"}


def reader_of(holder: Holder, key: Any) -> Callable[[], Any] | None:
    thing = holder.thing
    if type(thing) is Global:
        is_users = not is_installed(thing.namespace.get("__file__") or "")
        return functools.partial(thing.namespace.get, key) if is_users else None
    if isinstance(thing, dict):
        return functools.partial(dict.get, thing, key)
    return functools.partial(getattr, thing, key, None) if type(key) is str else None


def watched_keys(holder: Holder, owner: Any, read: set[str]) -> list[Any]:
    """
    `owner` is the object whose attributes the holder has, if any. A library changes its own objects
    for its own ends, so of those only floats count: settings such as a dropout's `p`.
    """
    kind = owner if issubclass(type(owner), type) else type(owner)
    is_users = kind is Global or not is_librarys(kind)
    is_layer = issubclass(kind, nn.Module) and any(
        map(is_librarys, kind.__mro__[:-2])
    )  # not `Module`
    return [
        key
        for key, value in holder.items.items()
        if (isinstance(value, float) and (is_layer or key in read))
        or (key in read and is_users and is_plain(value))
    ]


def find_values(snapshot: Snapshot) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Those that the user's code may read, each with its name."""
    functions = [f for f in snapshot.functions() if not is_installed(f.__code__.co_filename)]
    cells = {id(cell) for function in functions for cell in function.__closure__ or ()}
    read = names_read(functions)
    for holder in snapshot.holders:
        thing, keys = holder.thing, holder.keys
        if "param_groups" in keys:  # the handle follows those
            continue
        is_attributes = type(thing) is dict and keys[-1] == Link(None)
        owner = snapshot.objects[keys[:-1]] if is_attributes else thing
        names = {"cell_contents"} if id(thing) in cells else read
        for key in watched_keys(holder, owner, names):
            if reader := reader_of(holder, key):
                path = spell_keys((*keys, key))[1:]
                yield ".".join(path[-1:] if type(thing) is Global else path[-3:]), reader


class FixedValues:
    def __init__(self, roots: Sequence[Any]) -> None:
        found = list(find_values(Snapshot(roots)))
        self.names, self.readers = [name for name, _ in found], [reader for _, reader in found]
        self.values = list(map(operator.call, self.readers))

    def change(self) -> str | None:
        """In words. This runs at every call of a handle, and takes about 50 ns for each value."""
        if all(map(operator.is_, map(operator.call, self.readers), self.values)):
            return None
        for name, reader, old in zip(self.names, self.readers, self.values, strict=True):
            if not (is_plain(new := reader()) and bool(new == old)):
                return f"`{name}` was {old!r} at `compile`, which has fixed it, and is {new!r}"
        return None


class FixedModes:
    """Which modules are in evaluation mode while the model trains."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.modules = model, named_modules(model)
        self.attributes = list(map(vars, self.modules.values()))
        self.at_compile = self.read()
        with preserved([model], copies=lambda _: False):
            set_mode(model, True, held_in_evaluation(model))
            self.compiled = self.read()

    def read(self) -> list[bool]:
        return list(map(operator.itemgetter("training"), self.attributes))

    def change(self) -> str | None:
        """A model in evaluation mode says nothing of how it is to train."""
        if not self.model.training or (modes := self.read()) in (self.compiled, self.at_compile):
            return None
        states = zip(self.modules, self.compiled, modes, strict=True)
        name, trains = next((name, now) for name, before, now in states if before != now)
        return (
            f"`{name}` has gone into {'training' if trains else 'evaluation'} mode since `compile`"
        )
