"""How a model is called: from flat, named tensors to its arguments, and back from its result."""

import copy
import dataclasses
import enum
import inspect
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from mlower.errors import ExportError
from mlower.exporter.literals import computed_dtype, number_type

Tensors = dict[str, torch.Tensor]
CONSTANTS = (type(None), bool, int, float, complex, str, enum.Enum, torch.dtype, torch.device)


def is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def item_name(name: str, key: Any) -> str:
    """`batch["image/left"]` is `batch_image_left`."""
    return f"{name}_{re.sub(r'[^0-9A-Za-z]', '_', str(key))}"


def map_tensors(value: Any, name: str, function: Callable[[str, torch.Tensor], Any]) -> Any:
    """A copy of an input, with `function(flat name, tensor)` in place of each tensor."""

    def inner(key: Any, item: Any) -> Any:
        return map_tensors(item, item_name(name, key), function)

    if torch.is_tensor(value):
        return function(name, value)
    if isinstance(value, tuple | list):
        items = [inner(index, item) for index, item in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in value.items():
            mapping[key] = inner(key, item)
        return mapping
    if is_dataclass(value):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, inner(field.name, getattr(value, field.name)))
        return instance
    if isinstance(value, CONSTANTS):
        return value
    raise ExportError(
        f"the example of `{name}` is {type(value).__name__}; give a tensor, a constant, or a "
        "tuple, list, dictionary or dataclass of those"
    )


def flatten(examples: Mapping[str, Any]) -> Tensors:
    """The tensors among the examples, as `NAME`, `NAME_0` and `NAME_key`."""
    tensors: Tensors = {}

    def add(name: str, tensor: torch.Tensor) -> None:
        if name in tensors:
            raise ExportError(f"two examples would both be called `{name}`; rename one")
        tensors[name] = tensor

    for name, example in examples.items():
        map_tensors(example, name, add)
    return tensors


def widened(tensors: Tensors) -> Tensors:
    return {name: tensor.to_dense().to(computed_dtype(tensor)) for name, tensor in tensors.items()}


def unflatten(examples: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The examples, with these tensors in place of their own."""
    return {k: map_tensors(v, k, lambda name, _: tensors[name]) for k, v in examples.items()}


def positional_names(parameters: Mapping[str, inspect.Parameter], count: int) -> list[str]:
    names = [k for k, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((k for k, each in parameters.items() if each.kind == each.VAR_POSITIONAL), None)
    if count > len(names) and not rest:
        raise ExportError(f"forward takes {len(names)} arguments, and `inputs` has {count}")
    return [*names, *(f"{rest}_{i}" for i in range(count - len(names)))][:count]


def leaves(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        result = list(result.values())
    elif is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in leaves(item)]
    return [] if result is None else [result]


def is_flat(result: Any) -> bool:
    """Whether it is tensors alone, in no dictionary or object."""
    is_sequence = isinstance(result, tuple | list) and len(result) > 0
    return torch.is_tensor(result) or (is_sequence and all(map(is_flat, result)))


def flatten_output(name: str, value: Any) -> dict[str, Any]:
    """A Transformers cache becomes an output for each layer's keys and values."""
    if hasattr(value, "layers"):
        value = [{"keys": layer.keys, "values": layer.values} for layer in value.layers]
    return flatten({name: value}) if isinstance(value, tuple | list | Mapping) else {name: value}


def as_output(name: str, value: Any) -> torch.Tensor:
    if dtype := number_type(value):
        return torch.scalar_tensor(value, dtype=dtype)
    if not torch.is_tensor(value):
        reason = f"the output `{name}` is {type(value).__name__}, not a tensor"
        raise ExportError(f"{reason}; wrap the model in a module that returns its tensors")
    return value


def name_results(result: Any, names: Sequence[str] | None) -> Tensors:
    if names and isinstance(result, tuple) and set(names) <= set(getattr(result, "_fields", ())):
        result = {name: getattr(result, name) for name in names}
    if is_dataclass(result) and not isinstance(result, Mapping):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        result = fields if set(names or ()) <= fields.keys() else result
    if isinstance(result, Mapping):
        if missing := [name for name in names or () if name not in result]:
            raise ExportError(f"forward returns {list(result)}, and no `{missing[0]}`")
        chosen = names or [name for name in result if torch.is_tensor(result[name])]
        named = {k: v for name in chosen for k, v in flatten_output(name, result[name]).items()}
    else:
        values = leaves(result)
        if not names:
            names = ["output"] if len(values) == 1 else [f"output_{i}" for i in range(len(values))]
        if len(names) != len(values):
            counts = f"{len(values)} values, and `outputs` has {len(names)}"
            raise ExportError(f"forward returns {counts}")
        named = dict(zip(names, values, strict=True))
    if not named:
        raise ExportError("forward returns no tensor; name what it returns in `outputs`")
    return {name: as_output(name, value) for name, value in named.items()}


@dataclasses.dataclass
class Convention:
    """How to call forward, on the model or on any copy of it."""

    examples: dict[str, Any]  # as they were given, in the order of forward's arguments
    by_position: int  # so many of the first ones; the rest go by keyword
    outputs: Sequence[str] | None  # as they were given

    @property
    def inputs(self) -> Tensors:
        """The description's inputs, in order, with their examples."""
        return widened(flatten(self.examples))

    def call(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Any:
        """What the model returns for these inputs."""
        keywords = unflatten(self.examples, tensors)
        positional = [keywords.pop(name) for name in list(keywords)[: self.by_position]]
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        if takes_cache and hasattr(getattr(model, "config", None), "use_cache"):
            keywords.setdefault("use_cache", "past_key_values" in (self.outputs or ()))
        return model(*positional, **keywords)

    def run(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        """The description's outputs for these inputs."""
        return name_results(self.call(model, tensors), self.outputs)


def read_convention(model: nn.Module, inputs: Any, outputs: Sequence[str] | None) -> Convention:
    parameters = inspect.signature(model.forward).parameters
    outputs = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(inputs, Mapping):
        values = inputs if type(inputs) in (tuple, list) else [inputs]
        names = positional_names(parameters, len(values))
        return Convention(dict(zip(names, values, strict=True)), len(values), outputs)
    order = [k for k, each in parameters.items() if each.kind != each.VAR_KEYWORD]
    names = [*(k for k in order if k in inputs), *sorted(k for k in inputs if k not in order)]
    takes_position = any(each.kind < each.KEYWORD_ONLY for each in parameters.values())
    if len(names) == 1 and takes_position and names[0] not in order[1:]:
        by_position = 1
    else:
        only = [k for k, each in parameters.items() if each.kind == each.POSITIONAL_ONLY]
        by_position = len(inputs.keys() & only)
    return Convention({name: inputs[name] for name in names}, by_position, outputs)
