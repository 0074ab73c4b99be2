"""
The Python values that `compile` has fixed, such as `self.beta` or a global `epoch`. A training loop
may go on to change one, and expect the model to follow as it does in PyTorch.
"""

import dis
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from mlower.exporter.holders import Global, is_machinery, nested_code
from mlower.exporter.modes import held_in_evaluation, named_modules, set_mode
from mlower.exporter.snapshot import Holder, Snapshot, preserved, spell_keys
from mlower.exporter.source import is_installed


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str | np.number)


def names_read(snapshot: Snapshot) -> set[str]:
    """By the code that was reached, as variables, attributes or keys; less those that it assigns."""
    outermost = {function.__code__ for function in snapshot.functions()}
    codes = [code for each in outermost for code in nested_code(each)]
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


def find_values(snapshot: Snapshot) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each with its name. Of PyTorch's own layers, only floats, such as `p`, get changed."""
    read = names_read(snapshot)
    modules = (each for each in snapshot.objects.values() if issubclass(type(each), nn.Module))
    layers = {
        id(vars(module))
        for module in modules
        if any(map(is_machinery, type(module).__mro__[:-2]))  # those before `Module` and `object`
    }
    for holder in snapshot.holders:
        for key, value in holder.items.items() if "param_groups" not in holder.keys else ():
            is_read = key in read or type(holder.thing) is types.CellType
            is_setting = id(holder.thing) in layers and isinstance(value, float)
            if (is_read or is_setting) and is_plain(value) and (reader := reader_of(holder, key)):
                names = spell_keys((*holder.keys, key))[1:]
                yield ".".join(names[-1:] if type(holder.thing) is Global else names[-3:]), reader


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
