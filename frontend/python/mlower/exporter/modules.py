"""The tree as a description's `model` and `modules`: one module for all like instances."""

import itertools
import json
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mlower.exporter.forwards import Forward
from mlower.exporter.functions import FunctionModule
from mlower.exporter.layers import depends_on_mode, layer_class
from mlower.exporter.literals import computed_dtype, dtype_name, empty_like, literal, tensor_literal
from mlower.exporter.statements import print_statements
from mlower.exporter.tree import Kind, Path, Place, free_name

Json = dict[str, Any]


def layer_argument(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [layer_argument(item) for item in value]
    is_plain = isinstance(value, int | str) or isinstance(value, float) and math.isfinite(value)
    return value if is_plain else literal(value)


def with_repeats(layers: list[Any]) -> list[Any]:
    items = []
    for layer, group in itertools.groupby(layers):
        count = len(list(group))
        is_repeated = count > 1 and isinstance(layer, dict)
        items += [layer | {"repeat": count}] if is_repeated else [layer] * count
    return items


@dataclass
class ModuleWriter:
    forwards: dict[int, Forward]
    used: set[Path]  # the tensors and modules that some forward uses
    held: set[int]  # the ids of the modules that stay in evaluation mode
    written: set[int]  # the ids of the tensors that forward writes
    shared: list[list[Path]]  # the names of each tensor that has several
    modules: dict[str, Json] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # by class and definition
    parameters: set[str] = field(default_factory=set)  # those declared as such

    def layer(self, place: Place, is_frozen: bool = False) -> Any:
        """`is_frozen` says that a layer above has `"requires_grad": false`."""
        if place.kind is Kind.LIST:
            return with_repeats([self.layer(child, is_frozen) for child in place.children.values()])
        parameters = place.named("parameters")
        settings: Json = {}
        if parameters and not is_frozen and not any(p.requires_grad for p in parameters.values()):
            settings["requires_grad"], is_frozen = False, True
        if place.kind is Kind.BUILT_IN:
            self.parameters.update(parameters)
            return self.built_in(place) | settings
        children = {k: child for k, child in place.children.items() if not self.is_idle(child)}
        layers = {name: self.layer(child, is_frozen) for name, child in children.items()}
        if place.kind is Kind.SEQUENTIAL:
            return {"type": "Sequential", "layers": with_repeats(list(layers.values()))} | settings
        return {"type": self.define(place, layers, is_frozen)} | settings

    def is_idle(self, place: Place) -> bool:
        """A plain container with no weights, and nothing that a forward uses."""
        if isinstance(place.holder, nn.Module) or place.named("parameters", "buffers"):
            return False
        return not any(path[: len(place.path)] == place.path for path in self.used)

    def built_in(self, place: Place) -> Json:
        layer: Json = {"type": layer_class(place.holder).__name__}
        layer |= {name: layer_argument(value) for name, value in place.arguments.items()}
        for tensor in place.named("parameters", "buffers").values():
            if computed_dtype(tensor) not in (torch.float32, torch.int64):
                layer["dtype"] = dtype_name(tensor.dtype)
        if id(place.holder) in self.held and any(map(depends_on_mode, place.holder.modules())):
            layer["training"] = False
        return layer

    def ties(self) -> dict[str, str]:
        """A frozen parameter may be declared as one here, and as a buffer there. Those stay apart."""
        ties = {}
        for paths in self.shared:
            first: dict[bool, str] = {}
            for name in map(".".join, paths):
                if first.setdefault(name in self.parameters, name) != name:
                    ties[name] = first[name in self.parameters]
        return ties

    def define(self, place: Place, layers: Json, is_frozen: bool) -> str:
        # Only a whole layer can be frozen. A buffer has the same name, and is not trained either.
        parameters = {
            name: tensor
            for name, tensor in place.parameters.items()
            if tensor.requires_grad or (is_frozen and id(tensor) not in self.written)
        }
        buffers = {k: v for k, v in place.parameters.items() if k not in parameters} | place.buffers
        self.parameters.update(".".join((*place.path, name)) for name in parameters)
        functions = {k: {"type": self.define_function(v)} for k, v in place.functions.items()}
        forward = self.forwards.get(id(place.holder), Forward([], []))
        definition = {
            "layers": layers | functions,
            "parameters": {name: empty_like(tensor) for name, tensor in parameters.items()},
            "buffers": {name: empty_like(tensor) for name, tensor in buffers.items()},
            "state": {name: tensor_literal(tensor) for name, tensor in place.state.items()},
            "tie": {} if place.path else self.ties(),
            "inputs": forward.inputs,
            "forward": print_statements(forward.body),
            "methods": {
                name: {"inputs": method.inputs, "body": print_statements(method.body)}
                for name, method in place.methods.items()
            },
        }
        stem = type(place.holder).__name__
        if not isinstance(place.holder, nn.Module):
            stem = f"Own{stem[0].upper()}{stem[1:]}"
        return self.name(stem, {key: value for key, value in definition.items() if value})

    def define_function(self, function: FunctionModule) -> str:
        definition = {
            "inputs": function.inputs,
            "forward": print_statements(function.forward),
            "backward": {"inputs": function.gradients, "body": print_statements(function.backward)},
        }
        return self.name(function.name, definition)

    def name(self, stem: str, definition: Json) -> str:
        stem = f"Own{stem}" if hasattr(nn, stem) else stem
        key = stem + json.dumps(definition)
        if key not in self.names:
            self.names[key] = free_name(stem, self.modules.__contains__)
            self.modules[self.names[key]] = definition
        return self.names[key]
