"""Modules: where each is made, who holds a tensor, and what `.to(device)` leaves behind."""

import ast
import gc
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mlower.devices.patches import Patches
from mlower.devices.placements import Placement, is_tracked, placement_of
from mlower.devices.sites import (
    Site,
    frames,
    here,
    receiver_of,
    site_of,
    site_of_node,
    syntax_of,
    user_frames,
)

# The attributes that every module has for its own bookkeeping.
BOOKKEEPING = frozenset(vars(nn.Module()))
CONTAINERS = (list, tuple, set, dict)


class Attribute(NamedTuple):
    """An attribute of a module that PyTorch does not know about."""

    holder: Any
    name: str

    @property
    def value(self) -> Any:
        return vars(self.holder).get(self.name)

    @property
    def assignment(self) -> tuple[Site, ast.expr] | None:
        """The first `self.name = ...` in a constructor of the holder, and its right side."""
        for kind in type(self.holder).__mro__:
            code = getattr(vars(kind).get("__init__"), "__code__", None)
            lines = {line for _, _, line in code.co_lines()} if code else set()
            for node in ast.walk(syntax_of(code.co_filename)) if code else ():
                if not isinstance(node, ast.Assign | ast.AnnAssign) or node.lineno not in lines:
                    continue
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if code and node.value and ast.unparse(target) == f"self.{self.name}":
                    return site_of_node(code.co_filename, node), node.value
        return None


class Owner(NamedTuple):
    """What a module has to do with a tensor on the wrong device."""

    name: str  # the tensor's
    # The outermost module around a parameter or buffer with nothing on the right device.
    unmoved: Any = None
    # The plain attribute that holds `unmoved`, or else the tensor itself.
    attribute: Attribute | None = None


def contents(value: Any, kind: type, depth: int = 3) -> Iterator[Any]:
    """The objects of a kind in nested plain containers."""
    if issubclass(type(value), kind):
        yield value
    elif depth and issubclass(type(value), CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from contents(item, kind, depth - 1)


def attributes_of(module: Any) -> Iterator[Attribute]:
    return (Attribute(module, name) for name in list(vars(module)) if name not in BOOKKEEPING)


def state_of(module: Any, recurse: bool = True) -> dict[str, Any]:
    """Parameters and buffers. A subclass may have redefined the methods that list them."""
    named = itertools.chain(
        nn.Module.named_parameters(module, recurse=recurse),
        nn.Module.named_buffers(module, recurse=recurse),
    )
    return {name: tensor for name, tensor in named if is_tracked(tensor)}


def devices_of(module: Any) -> set[Any]:
    return {placement_of(tensor).device for tensor in state_of(module).values()}


def _all_modules() -> list[Any]:
    """Those that are running come first, innermost first. Only a fault pays for this search."""
    candidates = itertools.chain(map(receiver_of, frames()), gc.get_objects())
    modules = (each for each in candidates if issubclass(type(each), nn.Module))
    return [module for module in modules if "_modules" in vars(module)]


def owner_of(placement: Placement, device: Any) -> Owner | None:
    """Finds the module that gave a tensor its placement, when `device` was needed."""
    modules = _all_modules()
    for module in modules:
        for name, tensor in state_of(module, recurse=False).items():
            if placement_of(tensor) is placement:
                return _registered_owner(module, name, modules, device)
    for attribute in itertools.chain.from_iterable(map(attributes_of, modules)):
        tensors = filter(is_tracked, contents(attribute.value, torch.Tensor))
        if any(placement_of(tensor) is placement for tensor in tensors):
            return Owner(f"self.{attribute.name}", attribute=attribute)
    return None


def _registered_owner(module: Any, name: str, modules: list[Any], device: Any) -> Owner:
    if device in devices_of(module):
        return Owner(name)
    parents = {
        id(child): (parent, key)
        for parent in reversed(modules)
        for key, child in parent._modules.items()
    }
    while id(module) in parents:
        parent, key = parents.pop(id(module))
        if device in devices_of(parent):
            return Owner(f"{key}.{name}", module)
        module, name = parent, f"{key}.{name}"
    for attribute in itertools.chain.from_iterable(map(attributes_of, modules)):
        if any(member is module for member in contents(attribute.value, nn.Module)):
            return Owner(name, module, attribute)
    return Owner(name, module)


class Move(NamedTuple):
    device: Any
    site: Site | None


class Modules:
    """Watches modules being made and moved."""

    def __init__(self) -> None:
        self.made = WeakIdKeyDictionary()  # a module's site
        # Attributes that hold modules which a move of their holder passed over. The program may
        # yet move those by hand, so the warning waits.
        self.passed_over: dict[tuple[int, str], tuple[Attribute, Move]] = {}

    def install(self, patches: Patches) -> None:
        def record_site(original: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            outside = (frame for frame in user_frames() if receiver_of(frame) is not module)
            self.made[module] = next(map(site_of, outside), None)

        def record_move(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(module, *args, **kwargs)
            where = kwargs.get("device", args[0] if args else None)
            if original.__name__ == "cuda":
                where = "cuda" if where is None else where
            if isinstance(where, str | int | torch.device):
                self._look_behind(module, torch.empty(0, device=where).device)
            return result

        for name in ("__init__", "__setstate__"):
            patches.wrap(nn.Module, name)(record_site)
        for name in ("to", "cuda"):
            patches.wrap(nn.Module, name)(record_move)

    def _look_behind(self, root: Any, device: Any) -> None:
        for attribute in itertools.chain.from_iterable(map(attributes_of, root.modules())):
            if device.type == "cuda" and left_behind(attribute):
                key = id(attribute.holder), attribute.name
                self.passed_over[key] = attribute, Move(device, here())

    def forget_those_moved_by_hand(self) -> None:
        self.passed_over = {
            key: entry for key, entry in self.passed_over.items() if left_behind(entry[0])
        }


def left_behind(attribute: Attribute) -> list[Any]:
    """The modules in a plain container that have tensors on the CPU."""
    if not issubclass(type(attribute.value), CONTAINERS):
        return []
    members = contents(attribute.value, nn.Module)
    return [each for each in members if any(d.type == "cpu" for d in devices_of(each))]
