"""Marks where each module's call starts and ends."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from mlower.exporter.layers import depends_on_mode
from mlower.exporter.marks import Marks, Moment
from mlower.exporter.snapshot import is_same
from mlower.exporter.tree import MODULE_INTERNALS, Kind, Place


def named_tensors(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors of a call, each with the name of forward's argument, in forward's order."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    given = [*zip([*names, *["x"] * len(args)], args, strict=False), *kwargs.items()]
    given.sort(key=lambda item: names.index(item[0]) if item[0] in names else len(names))
    return [
        (name, leaf)
        for name, value in given
        for leaf in pytree.tree_leaves(value)
        if torch.is_tensor(leaf)
    ]


def settings(layer: nn.Module) -> Iterator[Any]:
    """All that decides what a built-in layer computes, but for its mode."""
    for part in layer.modules():
        yield part
        yield len(part._forward_hooks) + len(part._forward_pre_hooks) if part is not layer else 0
        for name, value in vars(part).items():
            if name not in MODULE_INTERNALS and not name.startswith("_"):
                yield value
        for tensor in (part._parameters | part._buffers).values():
            yield from (tensor, tensor is not None and tensor.requires_grad)


def declared_modules(place: Place) -> Iterator[Place]:
    """Without the parts of built-in layers, which have no settings of their own in a description."""
    if isinstance(place.holder, nn.Module):
        yield place
    for child in place.children.values() if place.kind is not Kind.BUILT_IN else ():
        yield from declared_modules(child)


class Watcher:
    """Wraps the modules' calls. A snapshot that was taken before takes the wrappers off again."""

    def __init__(self, marks: Marks, hooked: set[int]) -> None:
        self.marks = marks
        self.hooked = hooked  # the ids of the parameters that have gradient hooks
        self.training = True
        self.held: set[int] = set()  # the ids of the modules that do not train
        self.depth = 0  # of built-in layers and other things within which no call is marked
        self.is_in_one_call = False
        self.is_in_function = False  # in an `autograd.Function`

    def as_one_call(self, function: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For what the description has too: a layer, a function's name, or a method's `.name`."""
        if self.is_in_one_call:
            return function(*args, **kwargs)
        self.marks.add(Moment.WHOLE_CALL, callee, (args, kwargs))
        result = None
        try:
            with self.paused(), mock.patch.object(self, "is_in_one_call", True):
                result = function(*args, **kwargs)
        finally:
            self.marks.add(Moment.WHOLE_RESULT, None, result)
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def watch(self, root: Place) -> None:
        places = {id(place.holder): place for place in declared_modules(root)}
        for place in places.values():
            vars(place.holder)["_compiled_call_impl"] = None
            if isinstance(place.holder, nn.RNNBase):
                place.holder._init_flat_weights()
        for place in places.values():
            if place.kind is Kind.BUILT_IN:
                place.holder.forward = LayerCall(self, place)
            elif place is not root:
                place.holder._call_impl = ModuleCall(self, place)
        for place in places.values():
            if place.kind is Kind.BUILT_IN:
                place.holder.forward.settings = tuple(settings(place.holder))


class ModuleCall:
    """A module's call, with its hooks."""

    def __init__(self, watcher: Watcher, place: Place) -> None:
        self.watcher, self.place, self.call = watcher, place, place.holder._call_impl

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.watcher.depth:
            return self.call(*args, **kwargs)
        marks = self.watcher.marks
        marks.add(Moment.CALL, self.place, named_tensors(self.place.holder, args, kwargs))
        try:
            return self.call(*args, **kwargs)
        finally:
            marks.add(Moment.RETURN)


class LayerCall:
    """A built-in layer's forward. If the layer is not as declared, its operations are kept."""

    def __init__(self, watcher: Watcher, place: Place) -> None:
        self.watcher, self.place, self.__wrapped__ = watcher, place, place.holder.forward
        self.settings: tuple[Any, ...] = ()

    def is_as_declared(self) -> bool:
        layer, watcher = self.place.holder, self.watcher
        trains = watcher.training and id(layer) not in watcher.held
        return (
            all(part.training == trains for part in layer.modules() if depends_on_mode(part))
            and watcher.hooked.isdisjoint(map(id, layer.parameters()))
            and is_same(self.settings, tuple(settings(layer)))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_packed = any(isinstance(each, PackedSequence) for each in (*args, *kwargs.values()))
        if self.watcher.depth or is_packed or not self.is_as_declared():
            return self.__wrapped__(*args, **kwargs)
        return self.watcher.as_one_call(self.run, self.place, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        # If a layer returned its argument itself, the tracer would take the two for one.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.ops.aten.alias, (args, kwargs))
        is_batch_norm = isinstance(self.place.holder, nn.modules.batchnorm._BatchNorm)
        return (self.normalize if is_batch_norm else self.__wrapped__)(*args, **kwargs)

    def normalize(self, input: torch.Tensor) -> torch.Tensor:
        """
        Batch norm asks whether its input is empty and, with no momentum, reads its counter. Only
        the result's shape, and which buffers are written, matter here.
        """
        with mock.patch.object(self.place.holder, "momentum", 0.0):
            if not free_unbacked_symbols(input.shape):
                return self.__wrapped__(input)
            few = input.new_empty(2, input.shape[1], *[1] * (input.dim() - 2))
            return input + self.__wrapped__(few).sum()
