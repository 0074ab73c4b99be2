"""The model as a tree of places, with what PyTorch overlooks in plain lists and dictionaries."""

import collections
import enum
import itertools
import keyword
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mlower.exporter.layers import built_in_arguments
from mlower.exporter.literals import BATCH

Path = tuple[str, ...]

RESERVED = {
    "self",
    "torch",
    "F",
    "nn",
    "math",
    "device",
    "getattr",
    "int",
    "float",
    "min",
    "max",
    BATCH,
}
MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Kind(enum.Enum):
    OWN = enum.auto()  # under `modules`
    BUILT_IN = enum.auto()
    SEQUENTIAL = enum.auto()
    LIST = enum.auto()


@dataclass(eq=False)
class Place:
    """A module, or a plain container that holds modules or parameters, at one of its paths."""

    path: Path
    holder: Any
    kind: Kind = Kind.OWN
    arguments: dict[str, Any] = field(default_factory=dict)  # of a built-in layer
    children: dict[str, "Place"] = field(default_factory=dict)
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    state: dict[str, torch.Tensor] = field(default_factory=dict)  # known after the trace
    functions: dict[str, Any] = field(default_factory=dict)  # layers with a backward; likewise
    methods: dict[str, Any] = field(default_factory=dict)  # what `checkpoint` is given; likewise

    def walk(self) -> Iterator["Place"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def named(self, *groups: str) -> dict[str, torch.Tensor]:
        """The "parameters", "buffers" or "state" from here down, under `state_dict` names."""
        return {
            ".".join((*place.path, name)): tensor
            for place in self.walk()
            for group in groups
            for name, tensor in getattr(place, group).items()
        }

    def is_taken(self, name: str) -> bool:
        members = (self.children, self.parameters, self.buffers, self.state, self.functions)
        return any(name in each for each in (*members, self.methods)) or name in dir(self.holder)

    def spell(self, path: Path) -> str:
        """How this module's forward reaches what is at `path`, which is under it."""
        text = "self"
        place: Place | None = self
        for name in path[len(self.path) :]:
            if place and place.kind in (Kind.LIST, Kind.SEQUENTIAL):
                text += f"[{name}]"
            else:
                text = f"{text}.{name}" if is_name(name) else f"getattr({text}, {name!r})"
            place = place.children.get(name) if place else None
        return text


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def free_name(wish: str, is_taken: Callable[[str], bool]) -> str:
    candidates = itertools.chain([wish], (f"{wish}_{i}" for i in itertools.count(2)))
    return next(name for name in candidates if not is_taken(name))


def members(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, nn.Module):
        yield from holder._parameters.items()
        yield from holder._buffers.items()
        yield from holder._modules.items()
        yield from (item for item in vars(holder).items() if item[0] not in MODULE_INTERNALS)
    elif isinstance(holder, dict):
        yield from ((str(key).replace(".", "_"), value) for key, value in holder.items())
    elif isinstance(holder, list | tuple):
        yield from ((str(index), value) for index, value in enumerate(holder))


def is_registered(holder: Any, name: str) -> bool:
    return isinstance(holder, nn.Module) and name not in vars(holder)


def classify(place: Place) -> None:
    holder, names = place.holder, list(place.children)
    arguments = built_in_arguments(holder) if isinstance(holder, nn.Module) else None
    if arguments is not None:
        place.kind, place.arguments = Kind.BUILT_IN, arguments
    elif place.parameters or place.buffers:
        return
    elif names and names == [str(index) for index in range(len(names))]:
        forward = getattr(type(holder), "forward", nn.Module.forward)
        if forward is nn.Sequential.forward:
            place.kind = Kind.SEQUENTIAL
        elif forward is nn.Module.forward and place.path:
            place.kind = Kind.LIST


def read_place(holder: Any, path: Path, known: set[int]) -> Place:
    """`known` has what PyTorch has registered, and what has been met in containers so far."""
    place = Place(path, holder)
    for name, member in members(holder):
        if not is_registered(holder, name):
            if id(member) in known or not isinstance(
                member, nn.Module | nn.Parameter | list | tuple | dict
            ):
                continue
            known.update(registered_in(member))
        if isinstance(member, nn.Parameter):
            place.parameters[name] = member
        elif isinstance(member, torch.Tensor):
            if name not in holder._non_persistent_buffers_set:
                place.buffers[name] = member
        elif member is not None:
            child = read_place(member, (*path, name), known)
            if isinstance(member, nn.Module) or child.children or child.parameters:
                place.children[name] = child
    classify(place)
    return place


def registered_in(holder: Any) -> Iterator[int]:
    yield id(holder)
    if isinstance(holder, nn.Module):
        yield from map(id, [*holder.modules(), *holder.parameters(), *holder.buffers()])


def read_tree(model: nn.Module) -> Place:
    return read_place(model, (), set(registered_in(model)))


def unregistered_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those in plain lists and dictionaries, which `model.modules()` misses, by their paths."""
    found, known, seen = {}, set(map(id, model.modules())), {id(model)}
    waiting: collections.deque[tuple[Path, Any]] = collections.deque([((), model)])
    while waiting:
        path, holder = waiting.popleft()
        for name, member in members(holder):
            if isinstance(member, nn.Module | list | tuple | dict) and id(member) not in seen:
                seen.add(id(member))
                waiting.append(((*path, name), member))
                if isinstance(member, nn.Module) and id(member) not in known:
                    found[".".join((*path, name))] = member
                    known.update(map(id, member.modules()))
    return found
