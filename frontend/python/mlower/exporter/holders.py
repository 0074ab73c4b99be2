"""The kinds of Python object that hold state: how to read each, and how to put it back."""

import builtins
import collections
import contextlib
import dis
import functools
import logging
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mlower.exporter.graph import untraced

Items = dict[Any, Any]
LARGEST_ARRAY = 2**24  # bytes. A larger NumPy array is data, and is taken not to change.
RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MACHINERY = frozenset(sys.stdlib_module_names) | {"torch", "numpy", "mlower", "sympy"}
OUTSIDE_MODELS = (
    "_io.", "threading.", "queue.", "typing.", "weakref.", "_weakrefset.", "multiprocessing.",
    "inspect.", "torch._", "torch.fx.", "torch.utils.data.", "sympy.", "mlower.",
)  # fmt: skip


class Access(NamedTuple):
    read: Callable[[Any], Items]
    write: Callable[[Any, Items], object]


class Global(NamedTuple):
    """A global variable that some function names."""

    namespace: dict[str, Any]
    name: str


def is_machinery(thing: Any) -> bool:
    """Whether a class or a function is Python's or PyTorch's, and so has no state of a model."""
    is_function = type(thing) is types.FunctionType  # A wrapper copies another's `__module__`.
    name = thing.__globals__.get("__name__") if is_function else getattr(thing, "__module__", "")
    return str(name).partition(".")[0] in MACHINERY


def write_dictionary(dictionary: Any, items: Items) -> None:
    base: Any = collections.OrderedDict if isinstance(dictionary, collections.OrderedDict) else dict
    base.clear(dictionary)
    for key, value in items.items():
        base.__setitem__(dictionary, key, value)


def write_collection(collection: Any, items: Items) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items.values())


def read_global(variable: Global) -> Items:
    namespace, name = variable
    return {name: namespace[name]} if name in namespace else {}


def write_global(variable: Global, items: Items) -> None:
    variable.namespace.pop(variable.name, None)
    variable.namespace.update(items)


def read_cell(cell: types.CellType) -> Items:
    with contextlib.suppress(ValueError):
        return {"cell_contents": cell.cell_contents}
    return {}


def read_class(cls: type) -> Items:
    return {k: v for k, v in vars(cls).items() if not k.startswith("__") or k == "__call__"}


def read_slots(thing: Any) -> Items:
    items = {}
    for cls in type(thing).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    items[name] = slot.__get__(thing)
    return items


def by_attribute(read: Callable[[Any], Items]) -> Access:
    def write(thing: Any, items: Items) -> None:
        base: Any = type if isinstance(thing, type) else object
        present = read(thing)
        for name in present.keys() - items.keys():
            base.__delattr__(thing, name)
        for name, value in items.items():
            if name not in present or present[name] is not value:
                base.__setattr__(thing, name, value)

    return Access(read, write)


def opaque(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Access:
    return Access(
        lambda x: {"state": Opaque(get(x))}, lambda x, items: put(x, items["state"].value)
    )


class Opaque:
    """State that is compared, and not looked into."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and is_equal(self.value, other.value)


def is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return is_equal(tuple(first.values()), tuple(second.values()))
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_equal, first, second))
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    return bool(first == second)


def generator_state(generator: torch.Generator) -> bytes:
    with untraced():
        return bytes(generator.get_state().numpy())


def set_generator_state(generator: torch.Generator, state: bytes) -> None:
    with untraced():
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def set_bit_state(bits: Any, state: Any) -> None:
    bits.state = state


DICTIONARY = Access(lambda dictionary: dict(dict.items(dictionary)), write_dictionary)
CLASS, SLOTS = by_attribute(read_class), by_attribute(read_slots)
# A cache cannot be put back, but it can be emptied of the tracer's tensors.
CACHE = opaque(lambda cached: cached.cache_info().misses, lambda cached, _: cached.cache_clear())
ACCESS: dict[Any, Access] = {
    Global: Access(read_global, write_global),
    collections.OrderedDict: Access(
        lambda d: dict(collections.OrderedDict.items(d)), write_dictionary
    ),
    dict: DICTIONARY,
    (list, set, collections.deque): Access(lambda items: dict(enumerate(items)), write_collection),
    types.CellType: by_attribute(read_cell),
    type: CLASS,
    functools._lru_cache_wrapper: CACHE,
    random.Random: opaque(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: opaque(
        lambda r: r.get_state(legacy=False), np.random.RandomState.set_state
    ),
    np.random.Generator: opaque(
        lambda g: g.bit_generator.state, lambda g, s: set_bit_state(g.bit_generator, s)
    ),
    torch.Generator: opaque(generator_state, set_generator_state),
}
ARRAY = opaque(np.ndarray.copy, np.copyto)


def access_for(kind: type) -> Access | None:
    for kinds, access in ACCESS.items():
        if issubclass(kind, kinds):
            return access
    return SLOTS if any(vars(cls).get("__slots__") for cls in kind.__mro__) else None


def find_access(thing: Any) -> Access | None:
    """None for what holds nothing itself. An object's attributes are held by its `__dict__`."""
    if issubclass(type(thing), np.ndarray):
        return ARRAY if thing.flags.writeable and thing.nbytes <= LARGEST_ARRAY else None
    if issubclass(type(thing), type) and is_machinery(thing):
        return None
    return access_for(type(thing))


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def mentioned_names(code: types.CodeType) -> list[str]:
    """Of globals and of attributes."""
    return [name for each in nested_code(code) for name in each.co_names]


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> list[str]:
    """Those that source can spell. A tool's own, as in a rewritten `assert`, lead into the tool."""
    instructions = (i for each in nested_code(code) for i in dis.get_instructions(each))
    names = dict.fromkeys(i.argval for i in instructions if i.opname.endswith("_GLOBAL"))
    return [name for name in names if name.isidentifier()]


def is_module(thing: Any) -> bool:
    return issubclass(type(thing), types.ModuleType)


def module_members(values: list[Any], code: types.CodeType) -> Iterator[Global]:
    """What the code may name in those values that are modules, as `torchvision.ops.box_iou`."""
    modules = list(filter(is_module, values))
    for module in modules:  # which grows
        is_followed = module.__name__.partition(".")[0] not in MACHINERY
        for name in mentioned_names(code) if is_followed else ():
            member = vars(module).get(name)
            if is_module(member):
                modules += [] if member in modules else [member]
            elif name in vars(module):
                yield Global(vars(module), name)


def function_links(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from (("default", function.__defaults__), ("keyword", function.__kwdefaults__))
    if is_machinery(function):
        return
    namespace, code = function.__globals__, function.__code__
    values = [value for cell in function.__closure__ or () for value in read_cell(cell).values()]
    for name in global_names(code):
        values.append(namespace.get(name))
        if not is_module(values[-1]) and (name in namespace or not hasattr(builtins, name)):
            yield None, Global(namespace, name)
    yield from ((None, each) for each in module_members(values, code))


def links(thing: Any) -> Iterator[tuple[Any, Any]]:
    """What is reached from `thing` in a way that does not change, each with a name or None."""
    kind = type(thing)
    if kind is types.FunctionType:
        yield from function_links(thing)
    elif kind is types.MethodType:
        yield from ((None, thing.__self__), ("method", thing.__func__))
    elif kind is functools.partial:
        yield from (("func", thing.func), ("args", thing.args), ("keywords", thing.keywords))
    elif kind is property:
        yield None, thing.fget
    elif kind in (staticmethod, classmethod):
        yield None, thing.__func__
    elif issubclass(kind, torch.Tensor):
        yield "hooks", thing._backward_hooks
    if not issubclass(kind, type | torch.Tensor):
        if kind.__dictoffset__ and not (kind is types.FunctionType and is_machinery(thing)):
            yield None, object.__getattribute__(thing, "__dict__")
        yield from ((cls.__name__, cls) for cls in kind.__mro__ if not is_machinery(cls))


def is_ignored(kind: type) -> bool:
    """Modules, loggers, files, locks and their kin belong to the process, and not to a model."""
    if issubclass(kind, types.ModuleType | logging.Logger):
        return True
    is_state = issubclass(kind, torch.Tensor | nn.Module | torch.Generator | Global)
    return not is_state and f"{kind.__module__}.".startswith(OUTSIDE_MODELS)
