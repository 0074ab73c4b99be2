"""Calls one entry point of a library: binds its inputs, picks its sizes, and makes its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlower.errors import Error
from mlower.library import Library
from mlower.ports import Port, is_tensor


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "nothing"


def bind(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the first names to the values that came by position."""
    if len(args) > len(names):
        raise Error(f"{len(args)} inputs were given, but the model takes {quoted(names)}")
    values = dict(zip(names, args, strict=False))
    if kwargs and not values.keys().isdisjoint(kwargs):
        raise Error(f"{quoted([k for k in kwargs if k in values])} came by position and by name")
    values.update(kwargs)
    return values


class Variant:
    """An entry point at one combination of the description's `sizes`."""

    def __init__(self, listed: Mapping[str, Any]) -> None:
        self.sizes = [(name.encode(), value) for name, value in listed["sizes"].items()]
        self.inputs = [Port(each) for each in listed["inputs"]]
        self.outputs = [Port(each) for each in listed["outputs"]]


class Entry:
    def __init__(self, library: Library, listed: Sequence[Mapping[str, Any]]) -> None:
        self.library, self.function = library, listed[0]["function"]
        self.variants: dict[tuple[Any, ...], Variant] = {}  # by the inputs' shapes
        for variant in map(Variant, listed):
            self.variants.setdefault(tuple(port.shape for port in variant.inputs), variant)
        self.inputs = next(iter(self.variants.values())).inputs
        self.names = [port.name for port in self.inputs]
        self.name_set = set(self.names)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name: tensors if any input is one, and otherwise arrays."""
        values = args if len(args) == len(self.names) and not kwargs else self.order(args, kwargs)
        arrays, shapes, addresses = [], [], []  # the arrays keep the addresses valid
        for array, address in map(Port.dense, self.inputs, values):
            arrays.append(array)
            shapes.append(array.shape)
            addresses.append(address)
        variant = self.variants.get(tuple(shapes))
        if not variant:
            raise self.wrong_shapes(shapes)

        results, as_tensors = {}, self.function != "train_step" and any(map(is_tensor, values))
        for port in variant.outputs:
            results[port.name], address = port.empty(port.shape, as_tensors)
            addresses.append(address)
        with self.library.lock:
            for name, value in variant.sizes:
                self.library.call("set_size", name, value)
            self.library.call(self.function, *addresses)
        return results

    def order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        values = bind(self.names, args, kwargs) if args else kwargs
        if values.keys() == self.name_set:
            return [values[name] for name in self.names]
        if unknown := [name for name in values if name not in self.name_set]:
            raise Error(f"there is no input {quoted(unknown)}: this takes {quoted(self.names)}")
        missing = [name for name in self.names if name not in values]
        raise Error(f"missing {quoted(missing)}: this takes {quoted(self.names)}")

    def wrong_shapes(self, shapes: Sequence[Sequence[int]]) -> Error:
        for index, name in enumerate(self.names):
            known = list(dict.fromkeys(each[index] for each in self.variants))
            if tuple(shapes[index]) not in known:
                wanted = " or ".join(str(list(shape)) for shape in known)
                return Error(f"`{name}` has shape {list(shapes[index])}, but must have {wanted}")
        given = ", ".join(f"`{k}` {list(v)}" for k, v in zip(self.names, shapes, strict=True))
        return Error(f"none of the model's `sizes` has these shapes together: {given}")
