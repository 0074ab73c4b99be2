"""
Records all the Python state that can be reached from a model, to find and undo what a call changes.

The walk follows attributes, containers, classes, closures and the globals that functions name.
"""

import collections
import contextlib
import enum
import random
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from mlower.errors import Line
from mlower.exporter.holders import (
    CACHE,
    CLASS,
    Access,
    Global,
    Items,
    Opaque,
    find_access,
    is_ignored,
    is_machinery,
    links,
    mentioned_names,
)
from mlower.exporter.literals import SYMBOLIC
from mlower.exporter.source import mentioning_line

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
METHODS = (types.FunctionType, staticmethod, classmethod, property)
CALLED_BY_PYTORCH = ("__call__", "forward", "backward", "train", "step", "get_lr")
GENERATORS = (random._inst, np.random.mtrand._rand, torch.default_generator)
Keys = tuple[Any, ...]


class Link(NamedTuple):
    """A step that is no key of a container, such as from an object to its `__dict__`."""

    name: Any


@dataclass(eq=False)
class Holder:
    """An object that holds others, with what it held when it was recorded."""

    thing: Any
    access: Access
    keys: Keys  # the way to it from the roots, by which it was first reached
    items: Items

    def changed_keys(self) -> list[Any]:
        present, missing = self.access.read(self.thing), object()
        keys = (self.items | present).keys()
        return [k for k in keys if not is_same(self.items.get(k, missing), present.get(k, missing))]


class Slot(NamedTuple):
    """Where a tensor is kept: under `key` in a holder, then at `indices` in tuples."""

    holder: Holder | None  # None if it cannot be replaced there, as in a default argument
    key: Any
    indices: tuple[int, ...]
    tensor: torch.Tensor


def is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in SYMBOLIC:  # `==` would tie the trace to the sizes of the examples
        return bool(old.node.expr == new.node.expr)
    if issubclass(type(old), tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return type(old) in (*ATOMS, Opaque, types.BuiltinFunctionType) and bool(old == new)


def is_alike(old: Any, new: Any) -> bool:
    """What two objects hold is compared apart, under its own keys."""
    if type(old) is not type(new):
        return all(issubclass(type(each), torch.Tensor) for each in (old, new))
    if type(old) is types.FunctionType:
        return old.__code__ is new.__code__
    is_plain = type(old) in (*ATOMS, *SYMBOLIC, Opaque, types.BuiltinFunctionType)
    return is_same(old, new) if is_plain or issubclass(type(old), type | enum.Enum) else True


def with_item(value: Any, indices: tuple[int, ...], item: Any) -> Any:
    if not indices:
        return item
    items = list(value)
    items[indices[0]] = with_item(items[indices[0]], indices[1:], item)
    return getattr(type(value), "_make", type(value))(items)


def put(replacements: Iterable[tuple[Slot, torch.Tensor]]) -> None:
    """Puts other tensors in these slots."""
    contents: dict[Holder, Items] = {}
    for (holder, key, indices, _), tensor in replacements:
        if holder:
            if holder not in contents:
                contents[holder] = holder.access.read(holder.thing)
            contents[holder][key] = with_item(contents[holder][key], indices, tensor)
    for holder, items in contents.items():
        holder.access.write(holder.thing, items)


class Snapshot:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.holders: list[Holder] = []
        self.slots: dict[Keys, Slot] = {}
        self.first_keys: dict[Any, Keys] = {}  # by the id of each object that was reached
        self.objects: dict[Keys, Any] = {}  # by every way that ends at an object, or a plain value
        self.waiting: collections.deque[tuple[Keys, Any]] = collections.deque()
        self.code: collections.deque[tuple[Keys, Any]] = collections.deque()
        # A method is followed once some code names it. To follow all would walk whole libraries.
        self.called = set(CALLED_BY_PYTORCH)
        self.uncalled: dict[str, list[tuple[Keys, Any]]] = collections.defaultdict(list)
        for index, root in enumerate(roots):
            self.reach((index,), root)
            # Breadth first, and code last, so that an attribute is the first way to its value.
            while self.waiting:
                self.visit(*self.waiting.popleft())
        while self.waiting or self.code:
            self.visit(*(self.waiting or self.code).popleft())

    def reach(self, keys: Keys, thing: Any, place: tuple[Any, ...] = (None, None, ())) -> None:
        kind = type(thing)
        if issubclass(kind, tuple) and kind is not Global:
            holder, key, indices = place
            for index, item in enumerate(thing):
                self.reach((*keys, index), item, (holder, key, (*indices, index)))
            return
        self.objects[keys] = thing
        if kind in ATOMS or is_ignored(kind):
            return
        if issubclass(kind, torch.Tensor):
            self.slots[keys] = Slot(place[0], place[1], place[2], thing)
        identity = (id(thing.namespace), thing.name) if kind is Global else id(thing)
        if identity not in self.first_keys:
            self.first_keys[identity] = keys
            is_code = kind is Global or issubclass(kind, type)
            (self.code if is_code else self.waiting).append((keys, thing))

    def visit(self, keys: Keys, thing: Any) -> None:
        if access := find_access(thing):
            holder = Holder(thing, access, keys, access.read(thing))
            self.holders.append(holder)
            for key, item in holder.items.items():
                way = (*keys, plain_key(key))
                if access is CLASS and isinstance(item, METHODS) and key not in self.called:
                    self.uncalled[key].append((way, item))
                else:
                    self.reach(way, item, (holder, key, ()))
        if type(thing) is types.FunctionType and not is_machinery(thing):
            for name in mentioned_names(thing.__code__):
                self.called.add(name)
                for way, method in self.uncalled.pop(name, ()):
                    self.reach(way, method)
        for name, item in links(thing) if type(thing) is not Global else ():
            step = (id(item.namespace), item.name) if type(item) is Global else name
            self.reach((*keys, Link(step)), item)

    def differences(self, later: "Snapshot") -> list[Keys]:
        """The ways that end at something else later. All tensors count as alike."""
        ours, theirs, missing = self.objects, later.objects, Opaque(None)
        caches = {holder.keys for holder in self.holders + later.holders if holder.access is CACHE}
        return [
            keys
            for keys in ours | theirs
            if not is_alike(ours.get(keys, missing), theirs.get(keys, missing))
            and keys[:-1] not in caches
        ]

    def line_of(self, name: str) -> Line | None:
        """Where the code that was reached most likely changes what has this name."""
        return mentioning_line(name, self.functions())

    def functions(self) -> list[types.FunctionType]:
        """The model's own code, as far as it was reached."""
        functions = (each for each in self.objects.values() if type(each) is types.FunctionType)
        return [each for each in functions if not is_machinery(each)]

    def restore(self) -> None:
        for holder in self.holders:
            if holder.changed_keys():
                holder.access.write(holder.thing, holder.items)


def plain_key(key: Any) -> Any:
    """Comparing tensors, as the keys of an optimizer's state are, would compute."""
    return id(key) if isinstance(key, torch.Tensor) else key


def spell_keys(keys: Keys) -> list[str]:
    """The names among these keys, without those of PyTorch's own dictionaries."""
    names = [key.name if type(key) is Link else key for key in keys]
    hidden = ("_modules", "_parameters", "_buffers", "cell_contents")
    return [str(name) for name in names if type(name) in (str, int) and name not in hidden]


def tensor_restorer(tensor: torch.Tensor, copies: bool) -> Callable[[], None]:
    data, requires_grad = tensor.data, tensor.requires_grad
    gradient = tensor.grad if tensor.is_leaf else None
    kept = [(each, each.clone()) for each in (data, gradient) if each is not None and copies]

    def restore() -> None:
        with torch.inference_mode(data.is_inference()), torch.no_grad():
            for target, contents in kept:
                if target.layout != torch.strided or not torch.equal(target, contents):
                    target.copy_(contents)
            if tensor.grad_fn is not None and not requires_grad:
                tensor.detach_()
            if tensor.is_leaf:
                tensor.data, tensor.requires_grad = data, requires_grad
                tensor.grad = gradient

    return restore


@contextlib.contextmanager
def preserved(
    roots: Iterable[Any], copies: Callable[[torch.Tensor], bool] = lambda _: True
) -> Iterator[Snapshot]:
    """
    On leaving, all that the roots reach is as it was, and so are the random generators.
    `copies` says which tensors may be written meanwhile, and need their contents kept.
    """
    snapshot = Snapshot([*roots, *GENERATORS])
    tensors = {id(slot.tensor): slot.tensor for slot in snapshot.slots.values()}.values()
    restorers = [
        tensor_restorer(tensor, copies(tensor) and not tensor.is_meta)
        for tensor in tensors
        if not torch.nn.parameter.is_lazy(tensor)
    ]
    try:
        yield snapshot
    finally:
        snapshot.restore()
        for restore in restorers:
            restore()
